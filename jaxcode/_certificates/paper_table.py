"""What each of the paper's theorems says about one scheme."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxcode._arguments import probability, whole
from jaxcode._certificates.errors import measured_errors
from jaxcode._certificates.inputs import checked_domain, checked_rows
from jaxcode._certificates.network_class import NetworkClass
from jaxcode._code_radius import narrowed
from jaxcode._core import LEAST_POSITIVE, in_float64, public, require_concrete
from jaxcode._core.display import rounded_up, table
from jaxcode._scheme import Scheme, require_squared
from jaxcode.bounds import network_covering, paper
from jaxcode.decoders import Norms
from jaxcode.decoders._decoder import has_layers, has_output_units, output_units
from jaxcode.sets import Set
from jaxcode.sets._domain import centred_domain, domain_for, domain_origin, reach_of
from jaxcode.sets._set import structure
from jaxcode.solvers import Solver

_THEOREMS = {
    "wasserstein_rate": "3.1",
    "chaining": "3.2",
    "wide_net": "4.1",
    "deep_net": "4.2",
    "conv_net": "4.3, 4.4",
    "bounded_net": "4.5",
}
_HEADER = "Theorem", "Function", "Gap", "Trivial", "Verdict"
_CONDITIONS = (
    "Gaps hold for exact encoding, if the architecture, the domain, any budget and the "
    "codebook's shape were fixed before the rows were seen. So must a finite codebook's "
    "members have been, and the codebook's radius if a budget limits the first layer."
)
_UNKNOWN_NORMS = "needs a built-in decoder, whose norms are known"
_UNKNOWN_CLASS = f"{_UNKNOWN_NORMS}; or give bounds.paper.chaining your class's covering number"
_FROM_OLD_PICKLE = "this table was pickled without its class, so call paper_bounds again"


class Verdict(NamedTuple):
    """One theorem's line in a `PaperBounds`.

    Attributes:
        theorem: its number in the paper.
        gap: its bound on how far the true risk is from the training risk, or None.
        trivial: the gap that holds with no data, the domain's squared diameter, or None.
        delta: what the theorem was given, after paying for norms that were read off the weights.
        objection: the assumption that the scheme breaks, or None.
    """

    theorem: str
    gap: float | None
    trivial: float | None
    delta: float | None
    objection: str | None

    @property
    def vacuous(self) -> bool:
        """Whether the theorem says nothing beyond `trivial`, or does not apply."""
        return self.gap is None or self.trivial is None or self.gap >= self.trivial


# The delta that a theorem is given, and its other arguments for each class that holds the scheme.
_Theorem: TypeAlias = tuple[float, list[dict[str, Any]]]


class PaperBounds(Mapping[str, Verdict]):
    """A `Verdict` for each theorem of `jaxcode.bounds.paper`, by name. It prints as a table.

    Each line fails with probability at most `delta`. The least of several lines may fail as many
    times as often.

    Attributes:
        empirical: the training risk. The true risk under exact encoding is at most this plus a
            gap. A local solver may do worse.
        n, delta: the number of training rows, and the chance allowed for each line.
        diameter: that of the domain, or None without one.
    """

    empirical: float
    n: int
    delta: float

    diameter: float | None = None
    _theorems: Mapping[str, _Theorem | str] | None = None  # An older pickle has only the lines.
    _covering: dict[str, Any] | None = None  # The arguments of `network_covering`.

    def __init__(
        self,
        theorems: Mapping[str, _Theorem | str],
        empirical: float,
        n: int,
        delta: float,
        diameter: float | None,
    ) -> None:
        """Each theorem comes with its arguments, or with the objection to it."""
        self._theorems, self.empirical, self.n, self.delta = theorems, empirical, n, delta
        self.diameter = diameter
        trivial = None if diameter is None else diameter**2
        self._lines: dict[str, Verdict] = {}
        for name, theorem in theorems.items():
            if isinstance(theorem, str):
                self._lines[name] = Verdict(_THEOREMS[name], None, trivial, None, theorem)
                continue
            level, choices = theorem
            sample = {"n": n, "delta": level, "diameter": diameter}
            with in_float64():
                gaps = [_gap(name, sample, arguments) for arguments in choices]
            self._lines[name] = Verdict(_THEOREMS[name], min(gaps), trivial, level, None)
            if name == "chaining":
                self._covering = choices[int(np.argmin(gaps))]

    @property
    def log_covering(self) -> Callable[[ArrayLike], Array]:
        """From a radius to a bound on the log covering number of the class of Theorem 3.2's line.

        `entropy_integral`, `chaining` and `uniform_gap` take it. Give them the table's `diameter`
        and `table["chaining"].delta`, which has paid for norms that were read off the weights.
        """
        if self._covering is None:
            reason = self["chaining"].objection or f"is missing: {_FROM_OLD_PICKLE}"
            raise ValueError(f"the class's covering number {reason}")
        return functools.partial(network_covering, **self._covering)

    def at(self, *, n: int | float) -> PaperBounds:
        """The table for the same class, had there been n training rows. `empirical` is kept."""
        if self._theorems is None:
            raise ValueError(_FROM_OLD_PICKLE)
        count = whole("n", int(n) if isinstance(n, float) and n.is_integer() else n)
        return PaperBounds(self._theorems, self.empirical, count, self.delta, self.diameter)

    def __getitem__(self, name: str) -> Verdict:
        return self._lines[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._lines)

    def __len__(self) -> int:
        return len(self._lines)

    def __repr__(self) -> str:
        lines = ["{:9} {:17} {:>11} {:>9}  {}".format(*line) for line in [_HEADER, *self._cells()]]
        return "\n".join([self._title(), *lines, _CONDITIONS])

    def _repr_html_(self) -> str:
        return table(self._title(), self._cells(), _HEADER, _CONDITIONS)

    def _title(self) -> str:
        return (
            f"Training risk {self.empirical:.4g} on {self.n:,} rows; delta = {self.delta} per line"
        )

    def _cells(self) -> Iterator[tuple[str, ...]]:
        for name, line in self.items():
            gap, trivial = ("-" if x is None else rounded_up(x) for x in (line.gap, line.trivial))
            verdict = line.objection or ("vacuous" if line.vacuous else "informative")
            if name == "chaining" and self._is_only_its_cap():
                verdict += ": only the integral's cap, which any class has"
            yield line.theorem, name, gap, trivial, verdict

    def _is_only_its_cap(self) -> bool:
        """Whether the entropy integral's integrand is sqrt(n) / 6 at every radius."""
        if self._covering is None or not self.diameter:
            return False
        with in_float64():
            return bool(self.log_covering(self.diameter / 2) >= self.n / 36)


@public
def paper_bounds(
    scheme: Scheme,
    train: Float[ArrayLike, "rows ..."],
    *,
    budget: Norms | None = None,
    delta: float = 0.05,
    solver: Solver | None = None,
    domain: Set | None = None,
) -> PaperBounds:
    """List what each of the paper's theorems says about a scheme, or the assumption that it breaks.

    The theorems need the architecture, the domain and the codebook to have been fixed before the
    rows were seen. The codebook's scale may have been learned, unless the budget limits the first
    layer's weights: that limit is for the codebook as it is.

    Args:
        scheme: the scheme to judge.
        train: its training rows, which are independent draws from a law on the domain.
        budget: the norm budget that was fixed before training. The weights are checked against it.
            Norms that it does not limit are read off the weights, and paid for in delta. A budget
            that was read off the trained weights makes the table invalid.
        delta: the chance allowed for each line to be wrong.
        solver: as for `encode`. It only affects `empirical`.
        domain: a convex set that holds every row that the law can give; by default, the scheme's.
            The table is for the scheme with its outputs projected onto it. With no budget, a
            linear scheme's radius is cut to what the domain needs, if it is over ten times that.

    Returns:
        A `PaperBounds`, from each theorem's name in `jaxcode.bounds.paper` to its `Verdict`. Each
        `gap`, taken alone, bounds the distance between the true and the training risk under exact
        encoding, with probability at least 1 - delta.

    References:
        Lee and Raginsky (2018), Learning finite-dimensional coding schemes, arXiv:1812.09658.

    >>> import jaxcode as jc
    >>> scheme = jc.Scheme(jc.sets.Box(1), jc.decoders.Linear([[1.0, 1.0]]), jc.sets.Box(2))
    >>> table = jc.paper_bounds(scheme, np.random.default_rng(0).random((10_000, 2)))
    >>> table["deep_net"].vacuous, table["wasserstein_rate"].objection
    (False, 'needs rows of at least 3 entries')
    """
    require_squared(scheme, "paper_bounds")
    scheme, rows = checked_rows(scheme, train, "train")
    require_concrete("a certificate", delta)
    delta = probability("delta", delta)
    scheme = (
        scheme if domain is None else scheme.replace(domain=domain_for(domain, rows, convex=True))
    )
    lines: dict[str, Any] = dict.fromkeys(_THEOREMS, "needs a declared domain; pass domain=")
    diameter = None
    dtype = rows.dtype  # Before x64 is turned on.
    origin = None if scheme.domain is None else domain_origin(scheme.domain, rows)
    if scheme.domain is not None:
        checked_domain(scheme.domain, rows)
        if budget is None:
            scheme = narrowed(scheme, float(scheme.domain.max_norm))
    with in_float64(scheme) as (wide,):
        network = (
            NetworkClass(wide, budget) if budget is not None or has_layers(wide.decoder) else None
        )
        if wide.domain is not None:
            _, moment = reach_of(wide.domain, dtype)
            diameter, _ = reach_of(centred_domain(wide.domain, origin), dtype)
            for name in _THEOREMS:
                if name == "wasserstein_rate":
                    lines[name] = _for_all_decoders(delta, wide.width, moment)
                elif network is None:
                    lines[name] = _UNKNOWN_CLASS if name == "chaining" else _UNKNOWN_NORMS
                else:
                    lines[name] = _objection(name, scheme, network) or _theorem(
                        name, delta, network
                    )
    empirical = measured_errors(scheme, rows, solver).empirical
    return PaperBounds(lines, empirical, len(rows), delta, diameter)


def _for_all_decoders(delta: float, dim: int, moment: float) -> _Theorem | str:
    if dim < 3:
        return "needs rows of at least 3 entries"
    # The domain bounds every moment alike, so the order with the least constant is free to take.
    return delta, [{"dim": dim, "q": 2 + np.geomspace(1e-9, 4, 200), "moment": moment}]


def _objection(name: str, scheme: Scheme, network: NetworkClass) -> str | None:
    layers = network.layers
    if name != "chaining" and any(layer.bias is not None for layer in layers):
        return "needs layers with no biases"
    if has_output_units(scheme.decoder) and name != "chaining":
        return "needs outputs with no scale or shift"
    if has_output_units(scheme.decoder) and not _has_the_domains_units(scheme):
        return "needs the scale and shift of the domain's box, not ones read off the rows"
    if name == "bounded_net" and math.inf in network.output_norms[:-1]:
        return "needs bounded activations in the hidden layers"
    if name not in ("chaining", "bounded_net") and any(x.activation.at_zero for x in layers):
        return "needs activations that are 0 at 0"
    if name == "conv_net" and network.dense:
        return "needs a convolutional decoder"
    return None


def _has_the_domains_units(scheme: Scheme) -> bool:
    """Whether the output's scale and shift take the unit cube to the domain, as it is cast."""
    scale, shift = output_units(scheme.decoder)
    if scale is None or shift is None or scheme.domain is None:
        return False
    if not (form := structure(scheme.domain)).is_box:
        return False
    low, high = (np.asarray(end, scale.dtype) for end in (form.low, form.high))
    return bool((np.asarray(shift) == low).all() and (np.asarray(scale) == high - low).all())


def _theorem(name: str, delta: float, network: NetworkClass) -> _Theorem | str:
    sparse = name in ("wide_net", "bounded_net")
    limits = network.limits("l1" if sparse else "filters" if name == "conv_net" else "spectral")
    if (delta := delta * limits.share) < LEAST_POSITIVE:
        return "needs a budget: there are too many norms to pay for"
    if name == "chaining":
        classes = [network.covering_arguments(limits, l1=False)]
        if network.dense and network.budgets("l1"):
            classes.append(network.covering_arguments(network.limits("l1"), l1=True))
        return delta, classes

    arguments: dict[str, Any] = {"code_norm": limits.code_norm, "norms": limits.norms}
    arguments["lipschitz"] = network.gains
    if name == "conv_net":
        # The theorem uses the shapes only to count each layer's weights.
        arguments["filters"] = [(layer.kernel.size,) for layer in network.layers]
        arguments["channels"] = [1] * (len(network.layers) + 1)
    else:
        arguments["widths"] = network.widths
    if name == "bounded_net":
        arguments["output_norms"] = network.output_norms
    return delta, [arguments]


def _gap(name: str, sample: dict[str, Any], arguments: dict[str, Any]) -> float:
    if name == "chaining":
        return _by_chaining(sample, arguments)
    return float(getattr(paper, name)(**sample, **arguments).min())


def _by_chaining(sample: dict[str, Any], arguments: dict[str, Any]) -> float:
    covering = functools.partial(network_covering, **arguments)
    return float(paper.chaining(**sample, log_covering=covering))
