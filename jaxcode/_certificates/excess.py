"""`certify_excess`: a bound on the risk, less a floor under that of the class's best scheme.

docs/theory/certificates.md has the proof.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import ArrayLike, Float, PRNGKeyArray

from jaxcode._arguments import generator, probability
from jaxcode._certificates.certificate import Certificate
from jaxcode._certificates.held_out.certify import certify
from jaxcode._certificates.inputs import checked_domain, checked_rows
from jaxcode._certificates.overlap import require_apart
from jaxcode._core import FLOAT64_MARGIN, in_float64, public, require_concrete
from jaxcode._core.display import rounded_down
from jaxcode._rows import Rows, require_finite
from jaxcode._scheme import Scheme, is_affine, require_squared
from jaxcode.bounds._means import mean_floor
from jaxcode.decoders._decoder import has_layers
from jaxcode.rate_distortion._floors import MAX_STEPS, TOLERANCE, applying_floors
from jaxcode.rate_distortion._search import Search
from jaxcode.sets import Set
from jaxcode.sets._domain import centre_of, centred_domain, domain_origin, domain_slack
from jaxcode.sets._set import affine_dim

# The shares of delta: for the scheme's risk, for the floor, and for where the law's mean lies.
_FOR_RISK, _FOR_FLOOR, _FOR_MEAN = 0.4, 0.58, 0.02


class _Class(NamedTuple):
    """The schemes that one is compared with. `decoders` is as for `Floor`."""

    decoders: str
    words: str
    lipschitz: float | None = None


@public
def certify_excess(
    scheme: Scheme,
    held_out: Float[ArrayLike, "rows ..."],
    *,
    key: PRNGKeyArray | int,
    domain: Set | None = None,
    train: Float[ArrayLike, "rows ..."] | None = None,
    delta: float = 0.05,
) -> Certificate:
    """Bound the excess risk: the scheme's risk on new rows, less the least risk in its class.

    The risk is bounded as by `certify`. The best of `rate_distortion.floors` on the sample is
    turned into a floor for the law, by the kl inequality for the class's best scheme.

    With a finite codebook, the class is all sets of as many centres. With an affine decoder, it is
    all affine subspaces of the codebook's dimension. With a built-in network, it is all decoders on
    the same codebook with no larger a Lipschitz constant, whose floor is often 0.

    Args:
        scheme: the scheme to certify, under squared error.
        held_out, domain, delta: as for `certify`. The rows may have no gaps.
        key: a JAX key or an integer, for the floor's search. Any key gives a valid bound.
        train: the other rows of the sample, which may have been trained on. They raise the floor,
            and must be independent draws from the same law. The codebook's size or dimension must
            then have been fixed before they were seen. A network's floor does not use them, since
            its class comes from its weights.

    Returns:
        A `Certificate`. With probability at least 1 - delta, no scheme of the class has a risk
        under its `floor`, and this scheme's risk is at most `floor + upper`. `empirical` is the
        mean error on the held-out rows.

    References:
        - Lee and Raginsky (2018), Learning finite-dimensional coding schemes, arXiv:1812.09658.
        - Hoeffding (1963), Probability inequalities for sums of bounded random variables.

    >>> import jaxcode as jc
    >>> train, held_out = np.random.default_rng(0).random((2, 20_000, 2))
    >>> line = jc.pca(train, 1).scheme
    >>> found = jc.certify_excess(line, held_out, key=0, domain=jc.sets.Box(2), train=train)
    >>> found.floor < 1 / 12 and found.upper < 0.01
    True
    """
    require_squared(scheme, "certify_excess")
    require_concrete("certify_excess", key, delta)
    delta, random = probability("delta", delta), generator(key)
    ordered, held = checked_rows(scheme, held_out, "held_out")
    rivals = _class_of(ordered)
    known = checked_domain(ordered.domain if domain is None else domain, held)
    samples = [held]
    if train is not None:
        like: Any = {"shape": held.row_shape, "columns": held.columns, "like": "held_out"}
        samples.append(Rows.of(train, "train", **like).whole())
        require_concrete("certify_excess", samples[1])
        require_finite(samples[1])
        checked_domain(known, samples[1])
        require_apart(samples[1], held)
    if rivals.lipschitz is not None:
        samples = [held]
    risk = certify(ordered, held, delta=_FOR_RISK * delta, domain=known)  # type: ignore[arg-type]

    pooled = np.concatenate([np.asarray(rows.values).reshape(len(rows), -1) for rows in samples])
    search = Search(held.dtype, random, TOLERANCE, MAX_STEPS)
    floors = applying_floors(ordered, Rows(pooled), search, None, rivals.lipschitz)
    best = max(floor for floor in floors if floor.decoders == rivals.decoders)  # By its value.
    worst = _largest_error(rivals, known, samples, pooled, -math.log(_FOR_MEAN * delta))
    floor = float(mean_floor(best.value, len(pooled), worst, -math.log(_FOR_FLOOR * delta)))

    assumptions = risk.assumptions
    if len(samples) > 1:
        assumptions += (
            f", the {len(samples[1]):,} training rows are further such draws, and the class was "
            "chosen before any were seen"
        )
    return Certificate(
        upper=max(0.0, risk.upper * FLOAT64_MARGIN - floor),
        empirical=risk.empirical,
        delta=delta,
        trivial=risk.trivial,
        method=f"{risk.method} and {best.method}",
        assumptions=assumptions,
        scheme=risk.scheme,
        floor=floor,
        _rivals=rivals.words,
    )


def _class_of(scheme: Scheme) -> _Class:
    codebook = scheme.codebook
    if codebook.sizes is not None:
        count = math.prod(codebook.sizes)
        counted = f"{count:,}" if count < 2**32 else " x ".join(map(str, codebook.sizes))
        return _Class("all", f"all sets of {counted} centres")
    if is_affine(scheme):
        return _Class("affine", f"all affine subspaces of dimension {affine_dim(codebook)}")
    if not has_layers(scheme.decoder):
        raise ValueError(
            "no floor is known for this scheme's class: with a continuous codebook, the floor of "
            "a decoder that is not affine needs its Lipschitz constant, and so its as_layers. "
            "Of a union, pass decoder.parts[-1]. certify bounds the risk itself"
        )
    slope = float(scheme.decoder.lipschitz)
    return _Class("Lipschitz", f"all {rounded_down(slope)}-Lipschitz decoders on {codebook}", slope)


def _largest_error(
    rivals: _Class,
    domain: Set,
    samples: list[Rows],
    rows: Float[np.ndarray, "rows d"],
    surprise: float,
) -> float:
    """A bound on any row's error under the class's best scheme, but with chance exp(-surprise).

    The best subspace passes through the law's mean, and the best centres average to it.
    """
    centre, mean = centre_of(domain), rows.mean(0, dtype=float)
    # Each sample was checked against the domain in its own type, and about its own origin.
    checks = [(domain_origin(domain, sample), sample.dtype) for sample in samples]
    with in_float64(domain) as (domain,):
        slack = max(float(domain_slack(centred_domain(domain, at), kind)) for at, kind in checks)
        diameter = float(domain.diameter) * FLOAT64_MARGIN + 2 * slack
        radius, from_mean = (float(domain.farthest(point)) + slack for point in (centre, mean))
    if rivals.decoders == "Lipschitz":
        return diameter**2
    doubt = radius * (1 + math.sqrt(2 * surprise)) / math.sqrt(len(rows))
    doubt += len(rows) * np.finfo(float).eps * (float(np.linalg.norm(centre)) + radius)  # Rounding.
    worst = (from_mean + doubt) ** 2
    if rivals.decoders == "all":  # This is at least the law's variance.
        worst += radius**2 - max(0.0, float(np.linalg.norm(mean - centre)) - doubt) ** 2
    return min(worst * FLOAT64_MARGIN, diameter**2)
