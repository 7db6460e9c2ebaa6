"""What training returns."""

import math
from collections.abc import Sequence
from typing import Any, cast

import jax
import numpy as np
from jaxtyping import Array, Float

from jaxcode._core import Pytree, is_traced
from jaxcode._encoding import Encoding, encode, kept_codes, mean_error, risk
from jaxcode._learning.code_law import law_of_codes
from jaxcode._rows import (
    Rows,
    fingerprint,
    overflow_message,
)
from jaxcode._scheme import Scheme
from jaxcode.decoders._quantizer import as_quantizer

MEASURED_AT_ONCE = 8192


@jax.tree_util.register_static
class _Deferred:
    """A risk that is measured when it is first read. Until then JAX sees it as structure."""

    value: Float[Array, ""] | None = None
    fingerprint: tuple[int, int | None] | None = None  # Of rows that could be changed in place.

    def __init__(self, scheme: Scheme, data: Rows) -> None:
        self.scheme, self.data = scheme, data
        self.fingerprint = None if isinstance(data.values, jax.Array) else data.fingerprint

    def measure(self) -> Float[Array, ""]:
        if self.value is None:
            if self.fingerprint and self.fingerprint != fingerprint(self.data.values):
                raise ValueError(
                    "the training rows were changed before Fit.risk was first read; "
                    "call jaxcode.risk on the rows that you mean"
                )
            with jax.core.eval_context():
                self.value = risk(self.scheme, self.data)
            del self.data  # JAX's caches may hold this object for ever.
        return self.value

    def __repr__(self) -> str:
        return "<measured when read>" if self.value is None else f"{self.value:.4g}"


class Fit(Pytree):
    """A trained scheme, and how training went.

    Attributes:
        scheme: the result.
        history: an estimate of the training risk after each round, from the codes in hand. Early
            rounds may work on a sample or a sketch of the rows.
        converged: whether the risk had levelled off when training ended.
        used: for a finite codebook, how many members the training rows use, with an entry per
            factor if there are several; otherwise, and from `quantizer`, None.
    """

    scheme: Scheme
    history: Float[Array, " rounds"]
    converged: bool
    used: int | tuple[int, ...] | None
    _risk: Float[Array, ""] | _Deferred

    @property
    def risk(self) -> Float[Array, ""]:
        """`jaxcode.risk` of the scheme on all the training rows, with their weights.

        For PCA, `quantizer` and gradient training, that can take longer than the training did. So
        on more than 8,192 rows of one array they measure it when it is first read. Until then, the
        rows must not change, and the risk is no leaf of the pytree: read it before you stack fits.
        """
        if isinstance(self._risk, _Deferred):
            self._set(_risk=self._risk.measure())
        return cast(Array, self._risk)

    def __getstate__(self) -> dict[str, Any]:
        """A risk that is yet to be measured would take the training rows into the pickle."""
        return super().__getstate__() | {"_risk": self.risk}

    def __repr__(self) -> str:
        is_number = not is_traced(self._risk) and getattr(self._risk, "shape", None) == ()
        shown = f"{self._risk:.4g}" if is_number else self._risk
        used = "" if self.used is None else f"used={self.used}, "
        return f"Fit(risk={shown}, converged={self.converged}, {used}scheme={self.scheme})"


def fit_of(
    scheme: Scheme,
    data: Rows,
    history: Sequence[float] | Float[Array | np.ndarray, " rounds"],
    converged: bool,
    *,
    at_once: float = math.inf,
    encoding: Encoding | None = None,
    known_risk: float | None = None,
    count_used: bool = True,
) -> Fit:
    """The result of training, with a prior if the scheme has none yet.

    The risk of more than `at_once` rows is measured when it is read.
    """
    used: Any = None
    value: Any
    source = data.source
    counted = scheme.codebook.sizes is not None and count_used
    lacks_prior = scheme.prior is None and not as_quantizer(scheme.decoder)
    if known_risk is not None:
        value = jax.device_put(data.dtype.type(known_risk))
    elif len(source) > at_once and source.lasting and not (counted or lacks_prior):
        value = _Deferred(scheme, data)
    elif not (counted or lacks_prior):
        value = risk(scheme, data)
    else:
        encoding = encoding or encode(scheme, data)
        value = mean_error(source.everyones(encoding.errors), data.shares)
        codes = source.everyones(kept_codes(encoding))
        if counted:
            used = tuple(len(np.unique(column)) for column in codes[data.shares > 0].T)
            used = used[0] if len(used) == 1 else used
        if lacks_prior and np.isfinite(value):
            scheme = scheme.replace(prior=law_of_codes(scheme, data, codes, float(value)))
    if not isinstance(value, _Deferred) and not np.isfinite(value):
        raise ValueError(overflow_message(data.dtype))
    return Fit(
        scheme, jax.device_put(np.asarray(history, data.dtype)), bool(converged), used, value
    )


def risk_in_hand(fit: Fit) -> float:
    """The risk; or if that is yet to be measured, the last estimate of it."""
    value = np.asarray(fit.history)[-1] if isinstance(fit._risk, _Deferred) else fit._risk
    return float(jax.device_get(value))
