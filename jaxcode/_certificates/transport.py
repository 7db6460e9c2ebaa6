"""A certificate for all decoders at once, from the distance between the rows and their law."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, Self

import numpy as np
from jaxtyping import ArrayLike, Float

from jaxcode._arguments import probability
from jaxcode._certificates.certificate import Certificate, confidence
from jaxcode._certificates.errors import measured_errors, worst_error
from jaxcode._certificates.inputs import checked_domain, checked_rows
from jaxcode._certificates.overlap import require_apart
from jaxcode._certificates.usefulness import Baseline
from jaxcode._core import (
    FLOAT32_MARGIN,
    FLOAT64_MARGIN,
    Bracket,
    entries,
    in_float64,
    public,
    require_concrete,
)
from jaxcode._core.display import Tabulated, rounded_up
from jaxcode._rows import (
    Labels,
    Origin,
    Rows,
    fingerprint,
    for_training,
    is_narrowed,
    places_of,
    require_shape,
)
from jaxcode._scheme import Scheme, require_squared
from jaxcode.sets import Set
from jaxcode.sets._domain import centred_domain, domain_origin, reach_of
from jaxcode.sets._set import domain_in_columns, structure
from jaxcode.solvers import Solver
from jaxcode.transport import wasserstein


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class TransportCertificate(Tabulated):
    """With probability at least 1 - `delta`, the training rows are within `upper` of their law.

    Attributes:
        upper: the bound on W_p.
        measured: W_p between the training rows and the fresh ones.
        trivial: the bound that holds with no data, the domain's diameter.
    """

    upper: float
    measured: Bracket
    p: int
    delta: float
    trivial: float
    assumptions: str
    _domain: Set
    _dtype: np.dtype
    _train: Rows | None = None
    _fingerprint: int | None = None
    _origin: Origin | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the bound, and nothing that was read from the training rows."""
        return vars(self) | dict.fromkeys(["_train", "_fingerprint", "_origin"])

    def __copy__(self) -> Self:
        return dataclasses.replace(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Nothing in it can change, so a copy shares the rows."""
        return dataclasses.replace(self)

    @property
    def vacuous(self) -> bool:
        """Whether the rows added nothing to `trivial`."""
        return self.upper >= self.trivial

    def certify(self, scheme: Scheme, *, solver: Solver | None = None) -> Certificate:
        """Bound a scheme's risk under exact encoding, from its risk on the training rows.

        The root of the error is 1-Lipschitz in the row. So sqrt(R) <= sqrt(R_n) + W2, and
        R <= R_n + 2 sqrt(B) W1, where B bounds the scheme's error on the domain.

        Args:
            scheme: the scheme to certify.
            solver: as for `encode`.

        Returns:
            A `Certificate`. All such bounds hold together, with probability at least 1 - `delta`,
            for any number of schemes, however they were chosen.
        """
        require_squared(scheme, "a transport certificate")
        if not isinstance(self._train, Rows):
            raise ValueError(
                "this certificate came from a pickle, and is without its training rows; "
                "call certify_transport again"
            )
        if fingerprint(self._train.values)[0] != self._fingerprint:
            raise ValueError("the training rows were changed after certify_transport read them")
        rows, domain, origin = self._in_columns(self._train, scheme.columns)
        require_shape(rows.values, "train", scheme.decoded_shape)
        scheme, rows = checked_rows(scheme, rows, "train")
        errors = measured_errors(scheme, rows, solver)
        empirical = errors.empirical
        worst = worst_error(scheme, domain, self._dtype, origin)
        # The root of the error is 1-Lipschitz in the row, and at most sqrt(worst) on the domain.
        if self.p == 2:
            upper = (math.sqrt(empirical) + self.upper) ** 2
        else:
            upper = empirical + 2 * math.sqrt(worst) * self.upper
        return Certificate(
            upper=min(worst, errors.with_rounding(upper) * FLOAT32_MARGIN),
            empirical=empirical,
            delta=self.delta,
            trivial=worst,
            method=f"W{self.p} transport",
            assumptions=f"{self.assumptions}, and encoding is exact; a local solver may do worse",
            scheme=scheme,
            baseline=float(Baseline(scheme).errors(rows).mean()),
            _cause="it holds for all schemes at once, which certify on the fresh rows need not",
        )

    def _in_columns(self, rows: Rows, columns: Labels | None) -> tuple[Rows, Set, Origin | None]:
        """The training rows, the domain and its origin, with their columns in this order."""
        domain, origin = self._domain, self._origin
        if (places := places_of(columns, rows.columns, "train")) is None:
            return rows, domain, origin
        form = structure(domain)
        if form.is_box:
            domain = domain_in_columns(domain.replace(columns=rows.columns), columns)
        elif len(places) < rows.width or form.factors or form.has_only():
            raise ValueError(f"{domain} is for the columns of train, which are not the scheme's")
        return Rows.of(rows, columns=columns), domain, entries(origin, places)

    def _summary(self) -> dict[str, Any]:
        upper, trivial = rounded_up(self.upper), rounded_up(self.trivial)
        return {"upper": upper, "p": self.p, "delta": self.delta, "trivial": trivial}

    def _note(self) -> str:
        return str(self)

    def __repr__(self) -> str:
        shown = ", ".join(f"{name}={value}" for name, value in self._summary().items())
        return f"TransportCertificate({shown})"

    def __str__(self) -> str:
        return (
            f"W{self.p}(training rows, their law) <= {rounded_up(self.upper)} with probability "
            f"{confidence(self.delta)}, if {self.assumptions} (measured "
            f"{float(self.measured.estimate):.4g}; {rounded_up(self.trivial)} holds with no data)."
        )


@public
def certify_transport(
    train: Float[ArrayLike, "rows ..."],
    fresh: Float[ArrayLike, "others ..."],
    *,
    domain: Set,
    p: int = 2,
    delta: float = 0.05,
    tolerance: float = 0.01,
) -> TransportCertificate:
    """Bound the Wasserstein distance between the training rows and the law of the fresh ones.

    By Jensen's and McDiarmid's inequalities, W_p^p to the law is at most W_p^p to the m fresh rows
    plus diameter^p sqrt(log(1 / delta) / (2 m)). In many dimensions the bound is at least a fresh
    row's distance from its nearest training row, so `jaxcode.certify` is far lower.

    Args:
        train: the rows that schemes are measured on.
        fresh: independent draws from the law, which played no part in choosing `train`.
        domain: a set that holds every row that the law can give, known in advance.
        p: 1 or 2.
        delta: the chance allowed for the bound to be wrong.
        tolerance: as for `transport.wasserstein`.

    Returns:
        A `TransportCertificate`. With probability at least 1 - delta over the fresh rows, W_p is at
        most its `upper`. Its `certify` then bounds the risk of any scheme.

    References:
        McDiarmid (1989), On the method of bounded differences.

    >>> import jaxcode as jc
    >>> train, fresh = np.random.default_rng(0).random((2, 10_000, 1))
    >>> bound = jc.certify_transport(train, fresh, domain=jc.sets.Box(1), p=1)
    >>> scheme = jc.Scheme(jc.sets.Basis(1), jc.decoders.Linear([[0.5]]))
    >>> bound.upper < 0.02, 1 / 12 < bound.certify(scheme).upper < 0.11
    (True, True)
    """
    first = Rows.of(train, "train").whole()
    like: Any = {"shape": first.row_shape, "columns": first.columns, "like": "train"}
    second = Rows.of(fresh, "fresh", **like).whole()
    delta = probability("delta", delta)
    require_concrete("certify_transport", first, second)
    first, second = (for_training(own.holding(np.asarray(own.values))) for own in (first, second))
    require_apart(first, second)
    domain = checked_domain(domain, first)
    checked_domain(domain, second)
    measured = wasserstein(first, second, p=p, tolerance=tolerance)
    dtype = min(first.dtype, second.dtype)
    origin = domain_origin(domain, first) if is_narrowed(second.values) else None
    with in_float64(centred_domain(domain, origin)) as (wide,):
        diameter, _ = reach_of(wide, dtype)
    # W_p^p is convex in the fresh rows' law, and one of them moves it by at most diameter^p / m.
    chance = diameter**p * math.sqrt(-math.log(delta) / (2 * len(second)))
    upper = min(diameter, (float(measured.upper) ** p + chance) ** (1 / p) * FLOAT64_MARGIN)
    assumptions = f"the {len(second):,} fresh rows are independent draws from a law on {domain}"
    kept = domain, dtype, first, first.fingerprint[0], origin
    return TransportCertificate(upper, measured, int(p), delta, diameter, assumptions, *kept)
