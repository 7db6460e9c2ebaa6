"""What training returns."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from jaxcode._core import Pytree, epsilon
from jaxcode._core.display import Tabulated, is_readable
from jaxcode._encoding import Encoding, encode, kept_codes, mean_error, risk, stored_codes
from jaxcode._learning.code_law import law_of_codes
from jaxcode._rows import Rows, longest, overflow_message
from jaxcode._scheme import Scheme
from jaxcode.decoders._quantizer import as_quantizer

_ROUNDINGS = 1e4  # One changes a residual of so many by 0.01% at most.


class Fit(Pytree, Tabulated):
    """A trained scheme, and how training went.

    Attributes:
        scheme: the result.
        history: an estimate of the training risk after each round, from the codes in hand. Early
            rounds may work on a sample or a sketch of the rows.
        converged: whether the risk had levelled off when training ended.
        used: for a finite codebook, how many members the training rows use, with an entry per
            factor if there are several; otherwise, and from `quantizer`, None.
        risk: the mean error of the training rows, with their weights. It is `jaxcode.risk` of the
            scheme, or within 1% of that where a learner measures it from its own codes. After
            gradient steps on many rows it is an estimate, with a standard error of at most 0.4%.
            For a dictionary from one pass over a long stream, it is that of a uniform sample.
        rows: from `quantizer`, how many there were, over which printing spreads the weights.
    """

    scheme: Scheme
    history: Float[Array, " rounds"]
    converged: bool
    used: int | tuple[int, ...] | None
    risk: Float[Array, ""]
    rows: int | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        """In a pickle of release 4486ddd or earlier, the risk may be a call that measures it."""
        if (released := state.pop("_risk", None)) is not None:
            state["risk"] = released() if callable(released) else released
        self._set(**state)

    def _lines(self) -> dict[str, Any]:
        if not is_readable(self.risk, 0):
            return self._summary()
        lines = {"risk": self.risk, "converged": self.converged, "rounds": len(self.history)}
        parts = {"codebook": self.scheme.codebook, "decoder": self.scheme.decoder}
        return lines | {"used": self.used, "size": self._size()} | parts

    def __repr__(self) -> str:
        shown = f"{self.risk:.4g}" if is_readable(self.risk, 0) else self.risk
        used = "" if self.used is None else f"used={self.used}, "
        size = "" if self._size() is None else f"{self._size()}, "
        return f"Fit(risk={shown}, converged={self.converged}, {used}{size}scheme={self.scheme})"

    def _size(self) -> str | None:
        is_counted = is_readable(self.risk, 0) and isinstance(self.rows, int)
        if not (is_counted and self.rows and (sizes := self.scheme.codebook.sizes)):
            return None
        bits = math.log2(math.prod(sizes)) / self.scheme.width
        weights = sum(8 * leaf.nbytes for leaf in jax.tree.leaves(self.scheme.decoder))
        whole = bits + weights / self.rows / self.scheme.width
        return f"{bits:.3g} bits per entry and {whole:.3g} with the weights"


def fit_of(
    scheme: Scheme,
    data: Rows,
    history: Sequence[float] | Float[Array | np.ndarray, " rounds"],
    converged: bool,
    *,
    encoding: Encoding | None = None,
    known_risk: float | None = None,
    count_used: bool = True,
) -> Fit:
    """The result of training, with a prior if the scheme has none yet."""
    used: Any = None
    value: Any
    source = data.source
    counted = scheme.codebook.sizes is not None and count_used
    lacks_prior = scheme.prior is None and not as_quantizer(scheme.decoder)
    if known_risk is not None:
        value = jax.device_put(data.dtype.type(known_risk))
    elif not (counted or lacks_prior):
        value = risk(scheme, data)
    else:
        encoding = encoding or encode(scheme, data)
        value = mean_error(source.everyones(encoding.errors), data.shares)
        codes = kept_codes(encoding) if encoding.support is None else stored_codes(encoding)
        codes = jax.tree.map(source.everyones, codes)
        if counted:
            used = tuple(len(np.unique(column)) for column in codes[data.shares > 0].T)
            used = used[0] if len(used) == 1 else used
        if lacks_prior and np.isfinite(value):
            scheme = scheme.replace(prior=law_of_codes(scheme, data, codes, float(value)))
    if not np.isfinite(value):
        raise ValueError(overflow_message(data.dtype))
    return Fit(
        scheme, jax.device_put(np.asarray(history, data.dtype)), bool(converged), used, value
    )


def is_clear_of_rounding(risk: float, data: Rows) -> bool:
    """Whether rounding the rows' outputs would leave a squared error's first digits as they are."""
    return risk > (_ROUNDINGS * epsilon(data.dtype) * longest(data)) ** 2
