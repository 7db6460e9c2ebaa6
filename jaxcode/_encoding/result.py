"""What `encode` returns."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxcode._core import Pytree, is_traced, kernel, profile
from jaxcode._rows import map_rows
from jaxcode.sets import Set
from jaxcode.sets._codes import Codes, as_vectors
from jaxcode.solvers._status import Status


class Encoding(Pytree):
    """One code per row, and how good it is.

    Attributes:
        errors: |z - f(h)|^2, computed afresh from each code.
        status: a `Status` per row.
        steps: the solver's steps per row.
        indices: for a finite codebook, which member each code is, with one column per factor if
            there are several; otherwise None.
    """

    errors: Float[Array, " rows"]
    status: Int[Array, " rows"]
    steps: Int[Array, " rows"]
    indices: Int[Array, " rows *factors"] | None
    _codes: Float[Array, "rows k"] | Set  # The finite codebook, where `indices` name the codes.

    @property
    def codes(self) -> Float[Array, "rows k"]:
        """A member of the codebook per row. For a finite codebook, built when asked for."""
        if not isinstance(self._codes, Set):
            return self._codes
        if _is_plain(self.errors) and self.errors.ndim == 1:
            shared = self._codes, np.zeros((), self.errors.dtype)
            return map_rows(_select_chunk, shared, [self.indices], np.int32, self._codes.dim)

        def select(codebook: Set, indices: Array) -> Array:
            return as_vectors(codebook, indices, self.errors.dtype)

        for _ in range(self.errors.ndim - 1):  # `vmap` or `scan` stacked the codebook as well.
            select = jax.vmap(select)
        return select(self._codes, jnp.asarray(self.indices))

    @property
    def converged(self) -> Bool[Array, " rows"]:
        """Whether each row's status is `Status.CONVERGED`."""
        if _is_plain(self.status):
            return jax.device_put(np.asarray(self.status) == Status.CONVERGED)
        return self.status == int(Status.CONVERGED)

    def __repr__(self) -> str:
        if (
            is_traced(self)
            or not getattr(self.errors, "is_fully_addressable", False)
            or not self.errors.size
        ):
            return super().__repr__()
        errors, status = jax.device_get((self.errors, self.status))
        counts = [f"{n:,} {own.name.lower()}" for own in Status if (n := (status == own).sum())]
        return (
            f"Encoding({errors.size:,} rows, mean error {errors.mean():.4g}, {', '.join(counts)})"
        )


def kept_codes(encoding: Encoding) -> Codes:
    """The codes as they are kept: for a finite codebook, indices with an axis of factors."""
    indices: Any = encoding.indices
    if indices is None:
        return encoding.codes
    # On the host, a new number of rows compiles nothing.
    indices = np.asarray(indices) if _is_plain(indices) else indices
    return indices if indices.ndim == 2 else indices[:, None]


def _is_plain(array: Array) -> bool:
    """Whether an array is in the host's memory, and free to move. NumPy can then work on it."""
    free = not is_traced(array) and not getattr(array, "committed", False)
    return free and profile().shares_host_memory


@kernel
def _select_chunk(shared: tuple[Set, Array], count: Array, indices: Array) -> Array:
    codebook, zero = shared
    return codebook.members(indices, zero.dtype)
