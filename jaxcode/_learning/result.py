"""What training returns."""

import zlib
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from jaxcode._encoding.encode import risk
from jaxcode._learning.training_set import TrainingSet
from jaxcode._pytree import Pytree
from jaxcode._rows import chunk_rows, chunks
from jaxcode._scheme import Scheme

# Encoding more rows than this with a nonlinear decoder can take longer than training it.
_MEASURED_AT_ONCE = 8192


class _Deferred:
    """A risk that is measured when it is first read."""

    def __init__(self, scheme: Scheme, data: TrainingSet) -> None:
        self.scheme, self.data, self.checksum = scheme, data, _checksum(data)

    def measure(self) -> Float[Array, ""]:
        if _checksum(self.data) != self.checksum:
            raise ValueError(
                "the training rows were changed before Fit.risk was first read; "
                "call jaxcode.risk on the rows that you mean"
            )
        with jax.ensure_compile_time_eval():
            return risk(self.scheme, self.data.rows, weights=self.data.shares)


def _checksum(data: TrainingSet) -> int:
    total = 0
    for which, _ in chunks(len(data.rows), chunk_rows(data.width)):
        total = zlib.crc32(np.ascontiguousarray(data.read(which)).data, total)
    return total


class Fit(Pytree):
    """A trained scheme, and how training went.

    Attributes:
        scheme: the result.
        history: an estimate of the training risk after each round, from the codes in hand.
        converged: whether the risk had levelled off when training ended.
    """

    scheme: Scheme
    history: Float[Array, " rounds"]
    converged: bool
    _risk: Any

    @classmethod
    def _of(
        cls, scheme: Scheme, data: TrainingSet, history: Any, converged: Any, *, defer: bool = False
    ) -> "Fit":
        if defer and len(data.rows) > _MEASURED_AT_ONCE:
            value: Any = _Deferred(scheme, data)
        else:
            value = risk(scheme, data.rows, weights=data.shares)
        return cls(scheme, jax.device_put(np.asarray(history, data.dtype)), bool(converged), value)

    def __getattribute__(self, name: str) -> Any:
        # Flattening reads `_risk` too, so JAX only ever sees a number.
        value = object.__getattribute__(self, name)
        if isinstance(value, _Deferred):
            value = vars(self)[name] = value.measure()
        return value

    @property
    def risk(self) -> Float[Array, ""]:
        """`jaxcode.risk` of the scheme on all the training rows, with their weights.

        After gradient training on more than 8,192 rows it is measured when first read, since that
        can take longer than the training did. Until then the rows are kept, and must not change.
        """
        return self._risk

    def __repr__(self) -> str:
        value = vars(self)["_risk"]
        shown = "<measured when read>" if isinstance(value, _Deferred) else value
        return f"Fit(risk={shown}, converged={self.converged}, scheme={self.scheme})"
