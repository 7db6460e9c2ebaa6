"""Lower bounds on the risk of every decoder in a class."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import ArrayLike, Float, PRNGKeyArray

from jaxcode._arguments import generator, nonnegative
from jaxcode._binding import with_rows
from jaxcode._core import (
    FLOAT64_MARGIN,
    FORMULA_MARGIN,
    LEAST_POSITIVE,
    epsilon,
    in_float64,
    public,
    require_concrete,
)
from jaxcode._core.display import rounded_down, table
from jaxcode._encoding import risk
from jaxcode._learning.principal_axes import water_filling
from jaxcode._rows import Rows, as_array, require_finite
from jaxcode._scheme import Scheme, is_affine, require_squared
from jaxcode.decoders._decoder import has_layers
from jaxcode.rate_distortion._search import Search
from jaxcode.rate_distortion._semidefinite import centres_floor
from jaxcode.rate_distortion._spectrum import centred, principal
from jaxcode.sets._set import affine_dim
from jaxcode.solvers import Solver

TOLERANCE = 0.05
MAX_STEPS = 1000
_HEADER = "Floor", "Method", "On", "For"


class Floor(NamedTuple):
    """No decoder of a class, on the scheme's codebook, has a risk under `value`.

    Attributes:
        method: "rate-distortion", "Shannon", "semidefinite" or "PCA tail".
        decoders: the class: "all", "Lipschitz" or "affine", which means with no projection.
        concerns: "sample" for the risk on the given rows, or "law" for the risk on their law.
        lipschitz: the constant of a Lipschitz class.
    """

    value: float
    method: str
    decoders: str
    concerns: str
    lipschitz: float | None = None


class Floors(tuple[Floor, ...]):
    """The floors that apply to a scheme. It prints as a table.

    Attributes:
        risk: the scheme's own, on the given rows.
    """

    risk: float

    def __repr__(self) -> str:
        lines = ["{:>10}  {:16} {:7} {}".format(*line) for line in [_HEADER, *self._cells()]]
        return "\n".join([f"Risk {self.risk:.4g} on the sample", *lines])

    def _repr_html_(self) -> str:
        return table(f"Risk {self.risk:.4g} on the sample", self._cells(), _HEADER)

    def _cells(self) -> Iterator[tuple[str, ...]]:
        for floor in self:
            kind = "unprojected affine" if floor.decoders == "affine" else floor.decoders
            kind = kind if floor.lipschitz is None else f"{rounded_down(floor.lipschitz)}-{kind}"
            yield rounded_down(floor.value), floor.method, floor.concerns, f"{kind} decoders"


@public
def floors(
    scheme: Scheme,
    data: Float[ArrayLike, "rows ..."],
    *,
    key: PRNGKeyArray | int,
    entropy: float | None = None,
    lipschitz: float | None = None,
    weights: Float[ArrayLike, " rows"] | None = None,
    solver: Solver | None = None,
    tolerance: float = TOLERANCE,
    max_steps: int = MAX_STEPS,
) -> Floors:
    """List the floors under a scheme's risk, which say how much a better decoder could gain.

    They are the lower end of `distortion_rate` at the log of the codebook's size (the paper's
    Proposition 2.2), the Shannon lower bound at that rate, and the variance that PCA leaves. For a
    continuous codebook, the first two go through a cover of it, and hold for Lipschitz decoders.
    A finite one also gets the semidefinite relaxation of k-means, which is the highest for tens of
    centres, and so proves how near a clustering is to the best.

    Args:
        scheme: its codebook is kept, and its decoder decides which classes are listed.
        data: one row per entry of the first axis.
        key: a JAX key or an integer.
        entropy: the differential entropy of the rows' law in nats, if it has a density and you
            know it. It gives the Shannon lower bound.
        lipschitz: for a continuous codebook, the class's constant; by default the decoder's
            own. Without it, a decoder that has no `as_layers` gets no Lipschitz floor.
        weights: a weight per row.
        solver: as for `encode`. It only affects the result's `risk`.
        tolerance, max_steps: as for `distortion_rate`. Fewer steps give a lower floor sooner.

    Returns:
        `Floors`: a tuple of each `Floor` that applies, with the scheme's own `risk`. Each holds
        with certainty for its own class of decoders, and for the sample or the law as it says. So
        no maximum is taken: a floor for affine decoders says nothing of a network.

    References:
        - Lee and Raginsky (2018), Learning finite-dimensional coding schemes, arXiv:1812.09658.
        - Shannon (1959), Coding theorems for a discrete source with a fidelity criterion.
        - Peng and Wei (2007), Approximating k-means-type clustering via semidefinite programming.

    >>> import jaxcode as jc
    >>> line = jc.Scheme(jc.sets.Ball(1, 9.0), jc.decoders.Linear([[1.0, 0.0]]))
    >>> floor = floors(line, [[-2.0, -1.0], [-2.0, 1.0], [2.0, -1.0], [2.0, 1.0]], key=0)[-1]
    >>> round(floor.value, 4), floor.method, floor.decoders, floor.concerns
    (1.0, 'PCA tail', 'affine', 'sample')
    """
    require_squared(scheme, "floors")
    require_concrete("floors", scheme, entropy, lipschitz)
    scheme, source = with_rows(scheme, data, weights=weights)
    source = source.whole()
    require_finite(source)
    if entropy is not None and (as_array(entropy, "entropy").ndim or not math.isfinite(entropy)):
        raise ValueError(f"entropy must be one finite number of nats, not {entropy}")
    if lipschitz is not None:
        lipschitz = float(nonnegative("lipschitz", lipschitz))
    elif has_layers(scheme.decoder):
        lipschitz = float(scheme.decoder.lipschitz)
    search = Search(source.dtype, generator(key), tolerance, max_steps)
    result = Floors(applying_floors(scheme, source, search, entropy, lipschitz))
    result.risk = float(risk(scheme, source, solver=solver))
    return result


def applying_floors(
    scheme: Scheme, source: Rows, search: Search, entropy: float | None, slope: float | None
) -> Iterator[Floor]:
    """The floors on these rows. Without a `slope`, there is none for a Lipschitz class."""
    rows, shares = centred(source)
    variances, axes = principal(rows, shares)
    d = source.width
    # A scheme may attain a floor, and its risk in the working type may round down.
    attained = 1 - 64 * epsilon(source.dtype)

    def sampled(rate: float) -> float:
        return search.bracket(rows, shares, rate)[0]

    def shannon(rate: float) -> float:
        assert entropy is not None
        return d / (2 * math.pi) * math.exp(min(2 * (entropy - rate) / d - 1, 700)) / FLOAT64_MARGIN

    def tail(dimensions: int) -> float:
        value = float(variances[dimensions:].sum()) * attained
        return max(0.0, value - 1e-13 * (d + 100) * float(variances.sum()))

    if (choices := scheme.codebook.sizes) is not None:
        rate = math.log(math.prod(choices)) * FORMULA_MARGIN
        yield Floor(sampled(rate), "rate-distortion", "all", "sample")
        if entropy is not None:
            yield Floor(shannon(rate), "Shannon", "all", "law")
        effort = search.random, search.tolerance, search.max_steps
        if (value := centres_floor(rows, shares, axes, math.prod(choices), *effort)) is not None:
            yield Floor(value * attained, "semidefinite", "all", "sample")
        yield Floor(tail(min(d, math.prod(choices) - 1)), "PCA tail", "all", "sample")
    elif slope is not None:

        def guess(rate: float) -> float:
            return water_filling(variances, rate)[0] if rate < math.log(len(rows)) else 0.0

        value = _by_covering(scheme, slope, sampled, guess)
        yield Floor(value, "rate-distortion", "Lipschitz", "sample", slope)
        if entropy is not None:
            value = _by_covering(scheme, slope, shannon, shannon)
            yield Floor(value, "Shannon", "Lipschitz", "law", slope)
    if is_affine(scheme):
        yield Floor(tail(affine_dim(scheme.codebook)), "PCA tail", "affine", "sample")


def _by_covering(
    scheme: Scheme, slope: float, floor: Callable[[float], float], guess: Callable[[float], float]
) -> float:
    """(sqrt(D(log N(eps))) - slope eps)^2, at the radius where a cheap guess at D makes it most.

    Moving each code to a cover's nearest member moves its image by at most slope eps.
    """
    with in_float64(scheme.codebook) as (codebook,):
        radii = float(codebook.diameter) * FLOAT64_MARGIN * 2.0 ** -np.arange(0, 40, 0.125)
        rates = np.asarray(codebook.log_covering(radii + LEAST_POSITIVE))
    reaches = np.sqrt([guess(rate) for rate in rates]) - slope * radii
    best = int(np.argmax(reaches))
    if not reaches[best] > 0:
        return 0.0
    return max(0.0, math.sqrt(floor(float(rates[best]))) - slope * float(radii[best])) ** 2
