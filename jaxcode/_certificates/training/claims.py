"""What the methods of `certify_training` are given, and what they give back."""

import dataclasses
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxcode._certificates.errors import Errors, measured_errors, worst_error
from jaxcode._core import in_float64
from jaxcode._origin import uncentred
from jaxcode._rows import Origin, Rows, for_training, less, sample_hashes
from jaxcode._scheme import Scheme, trained_on
from jaxcode.sets import Set
from jaxcode.sets._domain import centre_of, centred_domain, domain_origin, domain_slack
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
        rows, domain: less `origin`, which depends on the declared domain alone.
        to_beat: the best bound so far. A method need not measure what cannot be under it.
    """

    rows: Rows
    domain: Set
    delta: float
    solver: Solver | None
    dtype: np.dtype  # The rows' working type, read before x64 is turned on for the bounds.
    declared: Set
    origin: Origin | None
    to_beat: float = np.inf

    @classmethod
    def of(
        cls, rows: Rows, domain: Set, delta: float, solver: Solver | None = None, *, movable: bool
    ) -> "Setting":
        """`movable` says whether the schemes can follow the rows to another origin."""
        origin = domain_origin(domain, rows) if movable else None
        near = less(rows, origin), centred_domain(domain, origin)
        return cls(*near, delta, solver, rows.dtype, domain, origin)

    @property
    def n(self) -> int:
        return len(self.rows)

    def errors(self, scheme: Scheme) -> Errors:
        """Upper bounds on the rows' least errors, by the user's solver if it suits the scheme."""
        return measured_errors(scheme, self.rows, self.solver_for(scheme))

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

    def finished(self, scheme: Scheme, given: Rows) -> Scheme:
        """The scheme for the rows as they were given, remembering that they helped to make it."""
        scheme = uncentred(scheme, self.origin)
        scheme = scheme.replace(columns=scheme.columns or given.columns)
        return trained_on(scheme, sample_hashes(for_training(given)))
