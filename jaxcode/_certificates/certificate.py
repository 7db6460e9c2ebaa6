"""What `certify` returns."""

import decimal
from typing import Any

from jaxcode._core import Pytree, static
from jaxcode._scheme import Scheme

_LEAST_IN_DIGITS = 1e-6  # Nobody can count the nines that a smaller delta would print.


class Certificate(Pytree):
    """With probability at least 1 - `delta` over the rows, the risk on new rows is at most `upper`.

    Attributes:
        upper: the bound.
        empirical: the mean error measured on the rows.
        delta: the chance that the rows were unlucky enough for the bound to be wrong.
        trivial: the bound that holds with no data: no row of the domain has a larger error.
        method: the name of the inequality.
        assumptions: what the proof takes for granted.
        scheme: the scheme whose risk is bounded.
    """

    upper: float
    empirical: float
    delta: float
    trivial: float
    method: str = static()
    assumptions: str = static()
    scheme: Scheme
    _message: str | None = static(default=None)

    @property
    def bits(self) -> int | None:
        """For a description-length certificate, how many bits the scheme was written in."""
        return None if self._message is None else len(self._message)

    @property
    def vacuous(self) -> bool:
        """Whether the rows added nothing to `trivial`."""
        return self.upper >= self.trivial

    def _summary(self) -> dict[str, Any]:
        if not isinstance(self.upper, float):  # JAX has put something else in the leaves.
            return super()._summary()
        upper, trivial = (float(rounded_up(bound)) for bound in (self.upper, self.trivial))
        shown = {"upper": upper, "empirical": float(f"{self.empirical:.4g}"), "delta": self.delta}
        return shown | {"trivial": trivial, "method": self.method}

    def __str__(self) -> str:
        verdict = " This is vacuous." if self.vacuous else ""
        return (
            f"risk <= {rounded_up(self.upper)} with probability {confidence(self.delta)}, "
            f"if {self.assumptions} ({self.method} bound; measured {self.empirical:.4g}; "
            f"{rounded_up(self.trivial)} holds with no data).{verdict}"
        )


def confidence(delta: float) -> str:
    """1 - delta, in as many digits as delta has; or as that difference, if delta is tiny."""
    return f"1 - {delta}" if delta < _LEAST_IN_DIGITS else str(1 - decimal.Decimal(str(delta)))


def rounded_up(bound: float) -> str:
    """Four digits that are still a bound."""
    context = decimal.Context(prec=4, rounding=decimal.ROUND_CEILING)
    return f"{float(context.create_decimal(float(bound))):.4g}"
