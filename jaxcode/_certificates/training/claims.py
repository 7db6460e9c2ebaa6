"""What the methods of `certify_training` are given, and what they give back."""

import dataclasses
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxcode._certificates.errors import Errors, measured_errors, worst_error
from jaxcode._core import in_float64
from jaxcode._rows import Rows, as_weights, sample_hashes, working_type
from jaxcode._scheme import Scheme, trained_on
from jaxcode.sets import Set
from jaxcode.sets._domain import centre_of, domain_slack
from jaxcode.solvers import Solver
from jaxcode.solvers._solver import applies


class Claim(NamedTuple):
    """A bound on one scheme's risk."""

    upper: float
    empirical: float
    scheme: Scheme
    method: str
    message: str | None = None


@dataclasses.dataclass(frozen=True)
class Setting:
    """Checked rows, and one method's share of delta.

    Attributes:
        to_beat: the best bound so far. A method need not measure what cannot be under it.
    """

    rows: Rows
    domain: Set
    delta: float
    solver: Solver | None
    dtype: np.dtype  # The rows' working type, read before x64 is turned on for the bounds.
    to_beat: float = np.inf

    @classmethod
    def of(cls, rows: Rows, domain: Set, delta: float, solver: Solver | None = None) -> "Setting":
        return cls(rows, domain, delta, solver, working_type(rows))

    @property
    def n(self) -> int:
        return len(self.rows)

    def errors(self, scheme: Scheme) -> Errors:
        """Upper bounds on the rows' least errors, by the user's solver if it suits the scheme."""
        return measured_errors(scheme, self.rows, "train", self.solver_for(scheme))

    def solver_for(self, scheme: Scheme) -> Solver | None:
        return self.solver if self.solver is not None and applies(self.solver, scheme) else None

    def worst(self, scheme: Scheme) -> float:
        """A bound on every row's error. The starts came from the rows, so they play no part."""
        return worst_error(scheme.replace(starts=None), self.domain, self.dtype)

    def ball(self) -> tuple[Float[np.ndarray, " d"], float]:
        """A centre, and a radius that reaches every row. They depend on the domain alone."""
        centre = centre_of(self.domain)
        with in_float64(self.domain) as (domain,):
            return centre, float(domain.farthest(centre) + domain_slack(domain, self.dtype))

    def projected(self, scheme: Scheme) -> Scheme:
        """The scheme with its outputs projected onto the domain, which no row of it loses by."""
        return scheme.replace(domain=self.domain) if self.domain.convex else scheme

    def marked(self, scheme: Scheme) -> Scheme:
        """The scheme, remembering that these rows helped to make it."""
        return trained_on(
            scheme, sample_hashes(self.rows, np.asarray(as_weights(None, self.n)), None)
        )
