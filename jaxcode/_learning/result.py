"""What training returns."""

import math
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from jaxcode._core import Pytree, is_traced
from jaxcode._encoding.encode import encode, mean_error, risk
from jaxcode._encoding.result import Encoding
from jaxcode._learning.training_set import TrainingSet
from jaxcode._rows import Shards, Stream, all_entries, fingerprint, sample_hashes
from jaxcode._rows.precision import harmful_noise, overflow_message, warn_of_cast
from jaxcode._scheme import Scheme

MEASURED_AT_ONCE = 8192


class _Deferred:
    """A risk that is measured when it is first read."""

    def __init__(self, scheme: Scheme, data: TrainingSet) -> None:
        self.scheme, self.data = scheme, data

    def measure(self) -> Float[Array, ""]:
        if fingerprint(self.data.rows)[0] != self.data.fingerprint:
            raise ValueError(
                "the training rows were changed before Fit.risk was first read; "
                "call jaxcode.risk on the rows that you mean"
            )
        with jax.core.eval_context():
            return _risk(self.scheme, self.data)


def _risk(scheme: Scheme, data: TrainingSet) -> Float[Array, ""]:
    return risk(scheme, data.rows, weights=data.weights, mask=data.mask)


class Fit(Pytree):
    """A trained scheme, and how training went.

    Attributes:
        scheme: the result.
        history: an estimate of the training risk after each round, from the codes in hand. Early
            rounds may work on a sample or a sketch of the rows.
        converged: whether the risk had levelled off when training ended.
        used: for a finite codebook, how many members the training rows use, with an entry per
            factor if there are several; otherwise None.
    """

    scheme: Scheme
    history: Float[Array, " rounds"]
    converged: bool
    used: int | tuple[int, ...] | None
    _risk: Any

    @classmethod
    def _of(
        cls,
        scheme: Scheme,
        data: TrainingSet,
        history: Any,
        converged: Any,
        *,
        at_once: float = math.inf,
        encoding: Encoding | None = None,
    ) -> "Fit":
        """The risk of more than `at_once` rows is measured only when it is read."""
        used: Any = None
        if scheme.codebook._choices is not None:
            encoding = encoding or encode(scheme, data.rows, mask=data.mask)
            errors, indices = (
                all_entries(x, data.rows) for x in (encoding.errors, encoding.indices)
            )
            value: Any = mean_error(errors, data.shares)
            indices = indices.reshape(len(data.rows), -1)[data.shares > 0]
            used = tuple(len(np.unique(column)) for column in indices.T)
            used = used[0] if len(used) == 1 else used
        elif len(data.rows) > at_once and not isinstance(data.rows, Stream | Shards):
            value = _Deferred(scheme, data)
        else:
            value = _risk(scheme, data)
        # Measuring the risk warns of the cast, unless it is put off or a mask has hidden that.
        if isinstance(value, _Deferred):
            warn_of_cast(data.noise or harmful_noise(data.rows, None), float(history[-1]))
        elif np.isfinite(value):
            warn_of_cast(data.noise, float(value))
        else:
            raise ValueError(overflow_message(data.dtype))
        history = jax.device_put(np.asarray(history, data.dtype))
        scheme = scheme._trained_on(sample_hashes(data.rows, data.shares, data.mask))
        return cls(scheme, history, bool(converged), used, value)

    def _continuing(self, start: Scheme) -> "Fit":
        """This result, with a scheme that also remembers the rows that `start` was trained on."""
        hashes = (*start._training_hashes, *self.scheme._training_hashes)
        return self.replace(scheme=self.scheme._trained_on(*hashes))

    def __getattribute__(self, name: str) -> Any:
        # Flattening reads `_risk` too, so JAX only ever sees a number.
        value = object.__getattribute__(self, name)
        if isinstance(value, _Deferred):
            value = vars(self)[name] = value.measure()
        return value

    @property
    def risk(self) -> Float[Array, ""]:
        """`jaxcode.risk` of the scheme on all the training rows, with their weights.

        For PCA and gradient training, that can take longer than the training did. So on more than
        8,192 rows of one array they measure it when it is first read. Until then, the rows must
        not change.
        """
        return self._risk

    def __repr__(self) -> str:
        value = vars(self)["_risk"]
        shown = "<measured when read>" if isinstance(value, _Deferred) else value
        if not is_traced(value) and getattr(value, "shape", None) == ():
            shown = f"{value:.4g}"
        used = "" if self.used is None else f"used={self.used}, "
        return f"Fit(risk={shown}, converged={self.converged}, {used}scheme={self.scheme})"
