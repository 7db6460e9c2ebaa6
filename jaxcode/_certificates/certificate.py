"""What `certify` returns."""

from __future__ import annotations

import decimal
from typing import Any

from jaxcode._core import Pytree, static
from jaxcode._core.display import Tabulated, rounded_down, rounded_up
from jaxcode._scheme import Scheme

_LEAST_IN_DIGITS = 1e-6  # Nobody can count the nines that a smaller delta would print.
_FOUR_DIGITS_UP = decimal.Context(prec=4, rounding=decimal.ROUND_CEILING)

GAPS = ", their gaps are like those to come, and only observed entries count"


class Certificate(Pytree, Tabulated):
    """With probability at least 1 - `delta` over the rows, the risk on new rows is at most `upper`.

    Attributes:
        upper: the bound.
        empirical: the mean error measured on the rows.
        delta: the chance that the rows were unlucky enough for the bound to be wrong.
        trivial: the bound that holds with no data: no row of the domain has a larger error.
        method: the name of the inequality.
        assumptions: what the proof takes for granted.
        scheme: the scheme whose risk is bounded.
        baseline: the mean error of answering every row with the rows' mean.
        rows_needed: if `upper` is above `baseline` and `empirical` is under it, an estimate of how
            many rows, or groups, would bring `upper` down to it.
        changed: whether `scheme` differs from the one that was passed in.
        tolerance: from `certify_tail`, whose `upper`, `empirical` and `trivial` are no errors, but
            shares of the rows with an error above this.
        floor: from `certify_excess`, a lower confidence limit on the least risk in the scheme's
            class. `upper` then bounds the scheme's risk less that least one.
    """

    upper: float
    empirical: float
    delta: float
    trivial: float
    method: str = static()
    assumptions: str = static()
    scheme: Scheme
    _message: str | None = static(default=None)
    baseline: float | None = None
    rows_needed: int | None = static(default=None)
    changed: bool = static(default=False)
    tolerance: float | None = None
    _cause: str | None = static(default=None)  # Of the distance from `empirical` to `upper`.
    _counted: str = static(default="rows")  # What `rows_needed` counts.
    floor: float | None = None
    _rivals: str | None = static(default=None)  # The class that has that floor.

    @property
    def bits(self) -> int | None:
        """For a description-length certificate, how many bits the scheme was written in."""
        return None if self._message is None else len(self._message)

    @property
    def vacuous(self) -> bool:
        """Whether the rows added nothing to `trivial`."""
        return self.upper >= self.trivial

    @property
    def useful(self) -> bool:
        """Whether it proves more than holds with no data, and an error under `baseline`."""
        return not self.vacuous and (self.baseline is None or self.upper < self.baseline)

    def _summary(self) -> dict[str, Any]:
        if not isinstance(self.upper, float):  # JAX has put something else in the leaves.
            return super()._summary()
        upper, trivial = (float(rounded_up(bound)) for bound in (self.upper, self.trivial))
        empirical = float(f"{self.empirical:.4g}")
        shown: dict[str, Any] = {"upper": upper, "empirical": empirical, "delta": self.delta}
        baseline = None if self.baseline is None else float(f"{self.baseline:.4g}")
        shown |= {"tolerance": self.tolerance, "baseline": baseline, "trivial": trivial}
        shown["floor"] = None if self.floor is None else float(rounded_down(self.floor))
        return shown | {"method": self.method, "changed": self.changed or None}

    def _note(self) -> str:
        return str(self) if isinstance(self.upper, float) else ""

    def __str__(self) -> str:
        measured = "measured" if self.floor is None else "measured risk"
        claim = (
            f"{self._subject()} <= {rounded_up(self.upper)} with probability "
            f"{confidence(self.delta)}, if {self.assumptions} ({self.method} bound; {measured} "
            f"{self.empirical:.4g}; {rounded_up(self.trivial)} holds with no data)."
        )
        change = "The bound is for this certificate's own scheme, which is not the one given."
        notes = ["This is vacuous."] * self.vacuous + self._verdict() + [change] * self.changed
        return " ".join([claim, *notes])

    def _subject(self) -> str:
        """What is bounded."""
        if self.floor is not None:
            return f"excess risk over the best of {self._rivals}"
        what = "risk" if self.tolerance is None else f"P(error > {self.tolerance})"
        if self.scheme.loss is not None:
            what += f" under the loss {self.scheme.loss}"
        return what + ", with each group counted equally," * self._counted.endswith("groups")

    def _verdict(self) -> list[str]:
        if self.floor is not None:
            return [f"With it, none of them has a risk under {rounded_down(self.floor)}."]
        if self.baseline is None:
            return []
        plain = f"Predicting the mean has an error of {self.baseline:.4g}"
        if self.upper < self.baseline:
            return [f"{plain}."]
        if self.empirical >= self.baseline:
            return [f"{plain}, and the scheme does no better, so no number of rows would help."]
        notes = [f"{plain}, so the bound is of no use: {self._cause or 'it is too loose'}."]
        if self.rows_needed is not None:
            notes.append(f"About {self.rows_needed:,} {self._counted} would bring it under that.")
        return notes


def confidence(delta: float) -> str:
    """1 - delta, with delta rounded up to four digits; or that difference, if delta is tiny."""
    if delta < _LEAST_IN_DIGITS:
        return f"1 - {delta}"
    return str(1 - _FOUR_DIGITS_UP.create_decimal(str(delta)))
