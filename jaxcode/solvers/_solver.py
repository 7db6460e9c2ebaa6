"""What every solver offers."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxcode._arguments import nonnegative, step_limit
from jaxcode._core import Mask, Pytree, Scalar
from jaxcode._scheme import Scheme

_FEW_STEPS = 64


class Solution(NamedTuple):
    """A solver's answer for a chunk. It has no errors: `encode` computes those itself."""

    codes: Float[Array, "rows k"] | Int[Array, "rows factors"]  # Indices, if it searched by them.
    status: Int[Array, " rows"]
    steps: Int[Array, " rows"]


class Solver(Pytree):
    """A method for minimising |z - f(h)|^2 over the codebook."""

    def _objection(self, scheme: Scheme) -> str | None:
        """Why the method does not apply to this scheme, if it does not."""
        return None

    def _applies(self, scheme: Scheme) -> bool:
        return self._objection(scheme) is None

    def _for_masks(self) -> "Solver":
        """The solver to use when each row weighs its entries in its own way."""
        return self

    def _width(self, scheme: Scheme) -> int:
        """About how many numbers the method holds for each row of a chunk."""
        return max(scheme._width, scheme.codebook.dim if scheme.codebook._choices is None else 1)

    def _prepare(self, scheme: Scheme, dtype: Any, warm: bool) -> Any:
        """The work that depends on the scheme alone, done once for all chunks.

        `warm` says whether `_solve` will be given `init`.
        """
        raise NotImplementedError

    def _solve(
        self,
        scheme: Scheme,
        prepared: Any,
        rows: Float[Array, "rows d"],
        init: Float[Array, "rows k"] | None,
        wanted: Bool[Array, " rows"],
        mask: Mask = None,
    ) -> Solution:
        """Encode a chunk. Rows that are `wanted` are finite, and `init` lies in the codebook.

        Results for the other rows are thrown away, so they should cost no steps. A `mask` is
        only given to the result of `_for_masks`. Each of its rows has the mean 1, or is all 0.
        """
        raise NotImplementedError

    def _approach(self, *arguments: Any) -> Solution:
        """`_solve`, without any work that only serves to check the result."""
        return self._solve(*arguments)

    def _finish(
        self,
        scheme: Scheme,
        prepared: Any,
        rows: Float[Array, "rows d"],
        init: Float[Array, "rows k"] | None,
        wanted: Bool[Array, " rows"],
        mask: Mask,
        found: Solution,
    ) -> Solution:
        """Go on, by a slower and surer method, with the `wanted` rows: those left at `MAX_STEPS`.

        Outside `jit`, it is only compiled once some row needs it.
        """
        return found


class Rough(Solver):
    """Another solver's first method alone, for codes that are only a start."""

    solver: Solver

    def _for_masks(self) -> Solver:
        return Rough(self.solver._for_masks())

    def _width(self, scheme: Scheme) -> int:
        return self.solver._width(scheme)

    def _prepare(self, scheme: Scheme, dtype: Any, warm: bool) -> Any:
        return self.solver._prepare(scheme, dtype, warm)

    def _solve(self, *arguments: Any) -> Solution:
        return self.solver._approach(*arguments)


class Iterative(Solver):
    """A solver with a cap on its steps and a relative tolerance. Both are leaves."""

    max_steps: int
    tolerance: Scalar

    def __post_init__(self) -> None:
        self._set(
            max_steps=step_limit(self.max_steps), tolerance=nonnegative("tolerance", self.tolerance)
        )


def first_share(max_steps: Int[Array, ""] | int) -> Int[Array, ""]:
    """The steps that `_solve` may take: half, so that `_finish` has some, unless they are few."""
    return jnp.maximum(max_steps // 2, jnp.minimum(max_steps, _FEW_STEPS))
