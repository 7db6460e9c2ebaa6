"""What every solver offers."""

from typing import Any, NamedTuple

from jaxtyping import Array, Bool, Float, Int

from jaxcode._pytree import Pytree
from jaxcode._scheme import Scheme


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
    ) -> Solution:
        """Encode a chunk. All rows are finite, and `init` lies in the codebook.

        Results for rows that are not `wanted` are thrown away, so they should cost no steps.
        """
        raise NotImplementedError
