"""What `encode` returns."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from jaxcode._core import Pytree, is_integer, is_traced, kernel, namespace, profile
from jaxcode._core.display import Tabulated, is_readable
from jaxcode._rows import map_rows
from jaxcode.sets import Set
from jaxcode.sets._codes import NO_INDEX, Codes, lacks_code
from jaxcode.sets._sparse_codes import SparseCodes, as_dense, as_matrix
from jaxcode.solvers._status import Status


class Encoding(Pytree, Tabulated):
    """One code per row, and how good it is.

    Attributes:
        errors: |z - f(h)|^2, computed afresh from each code.
        status: a `Status` per row.
        steps: the solver's steps per row.
        indices: for a finite codebook, which member each code is, with one column per factor if
            there are several; otherwise None. A row with no finite error has -1, and NaN codes.
    """

    errors: Float[Array, " rows"]
    status: Int[Array, " rows"]
    steps: Int[Array, " rows"]
    indices: Int[Array, " rows *factors"] | None
    _codes: Float[Array, "rows k"] | SparseCodes | Set  # A set, where `indices` name its members.

    @property
    def support(self) -> Int[Array, "rows nonzeros"] | None:
        """For a `SparseBall`, the atoms of each code, with -1 in a spare slot; otherwise None."""
        return self._codes.support if isinstance(self._codes, SparseCodes) else None

    @property
    def values(self) -> Float[Array, "rows nonzeros"] | None:
        """The entries of each code on its `support`: 0 in a spare slot, and NaN if it has none."""
        return self._codes.values if isinstance(self._codes, SparseCodes) else None

    @property
    def codes(self) -> Float[Array, "rows k"]:
        """A member of the codebook per row. For a finite or sparse one, built when asked for."""
        if isinstance(self._codes, SparseCodes):
            return _dense(self._codes)
        if not isinstance(self._codes, Set):
            return self._codes
        if _is_plain(self.errors) and self.errors.ndim == 1:
            shared = self._codes, np.zeros((), self.errors.dtype)
            return map_rows(_select_chunk, shared, [self.indices], np.int32, self._codes.dim)

        def select(codebook: Set, indices: Array) -> Array:
            return _members(
                codebook,
                indices.reshape(indices.shape[0], len(codebook.sizes or ())),
                self.errors.dtype,
            )

        for _ in range(self.errors.ndim - 1):  # `vmap` or `scan` stacked the codebook as well.
            select = jax.vmap(select)
        return select(self._codes, jnp.asarray(self.indices))

    @property
    def converged(self) -> Bool[Array, " rows"]:
        """Whether each row's status is `Status.CONVERGED`."""
        if _is_plain(self.status):
            return jax.device_put(np.asarray(self.status) == Status.CONVERGED)
        return self.status == int(Status.CONVERGED)

    def _lines(self) -> dict[str, Any]:
        if not self._is_readable():
            return self._summary()
        errors, steps = jax.device_get((self.errors, self.steps))
        lines: dict[str, Any] = {"rows": errors.size} | status_counts(self.status)
        if (finite := errors[np.isfinite(errors)]).size:
            kind = "error" if finite.size == errors.size else "finite error"
            lines |= {f"mean {kind}": finite.mean(dtype=float), f"largest {kind}": finite.max()}
        return lines | {"mean steps": steps.mean()}

    def __repr__(self) -> str:
        if not self._is_readable():
            return super().__repr__()
        errors = np.asarray(self.errors)
        counts = ", ".join(f"{n:,} {name}" for name, n in status_counts(self.status).items())
        return f"Encoding({errors.size:,} rows, mean error {errors.mean():.4g}, {counts})"

    def _is_readable(self) -> bool:
        return (
            is_readable(self.errors, getattr(self.errors, "ndim", 1)) and np.size(self.errors) > 0
        )


def status_counts(status: Int[Array, "..."]) -> dict[str, int]:
    """How many searches ended in each way, for the ways that occur."""
    found = np.asarray(status)
    return {kind.name.lower(): n for kind in Status if (n := int((found == kind).sum()))}


def stored_codes(encoding: Encoding) -> Any:
    """The codes as the solver left them: vectors, indices or `SparseCodes`."""
    return encoding._codes if encoding.indices is None else encoding.indices


def kept_codes(encoding: Encoding) -> Codes:
    """The codes as they are kept: for a finite codebook, indices with an axis of factors.

    A row that has no code gets zeros, so that what is computed for all rows stays finite.
    """
    codes: Any = encoding.codes if encoding.indices is None else encoding.indices
    # On the host, a new number of rows compiles nothing.
    codes = np.asarray(codes) if _is_plain(codes) else codes
    codes = namespace(codes).where(
        codes == NO_INDEX if is_integer(codes) else codes != codes, 0, codes
    )
    return codes if codes.ndim == 2 else codes[:, None]


def _is_plain(array: Array) -> bool:
    """Whether an array is in the host's memory, and free to move. NumPy can then work on it."""
    free = not is_traced(array) and not getattr(array, "committed", False)
    return free and profile().shares_host_memory


def _dense(codes: SparseCodes) -> Float[Array, "*rows k"]:
    if not (_is_plain(codes.values) and codes.values.ndim == 2):
        return as_dense(codes)
    dense = as_matrix(codes).toarray()  # On the host, a new number of rows compiles nothing.
    dense[np.isnan(np.asarray(codes.values)).any(1)] = np.nan
    return jax.device_put(dense)


@kernel
def _select_chunk(shared: tuple[Set, Array], count: Array, indices: Array) -> Array:
    codebook, zero = shared
    return _members(codebook, indices, zero.dtype)


def _members(codebook: Set, indices: Int[Array, "rows factors"], dtype: DTypeLike) -> Array:
    members = codebook.members(jnp.maximum(indices, 0), dtype)
    return jnp.where(lacks_code(indices)[:, None], jnp.nan, members)
