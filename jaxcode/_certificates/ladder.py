"""`certify_learning`: train on growing shares of the rows, and score each row before it is used.

The early schemes measure most of the risk on many rows. The last few rows then only have to
measure how much better the last scheme is. docs/theory/certificates.md has the proof.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import ArrayLike, Float, PRNGKeyArray

from jaxcode._arguments import as_key, generator, probability
from jaxcode._certificates.certificate import GAPS, Certificate
from jaxcode._certificates.errors import finite_errors
from jaxcode._certificates.fallback import centre_scheme
from jaxcode._certificates.overlap import hashes_for, require_unseen
from jaxcode._certificates.rounding_allowance import past_solver
from jaxcode._certificates.shuffled import Shuffled
from jaxcode._certificates.sparse_allowance import past_sparse
from jaxcode._certificates.usefulness import Baseline, rows_by_entropy
from jaxcode._core import FLOAT64_MARGIN, epsilon, in_float64, public, require_concrete
from jaxcode._core.display import rounded_up
from jaxcode._encoding import Problem, encode, encode_one_by_one, solver_for
from jaxcode._learning.result import Fit
from jaxcode._origin import origin_of
from jaxcode._scheme import Scheme, require_columns, training_hashes, unannotated
from jaxcode._union import is_centres, merged
from jaxcode.bounds._ladder import sequential_bound
from jaxcode.bounds._means import risk_bound
from jaxcode.sets import Set

_CUTS = 0.1, 0.5, 0.925  # The shares of the rows on which the levels are trained.
_FEWEST = 20  # With fewer rows or groups, a third are held out: the first level would have none.
_RECENTRING = 16  # In roundings of the diameter: twice the most that any entry is from an origin.
_MOST = 250_000  # With more, a fifth are: those bound the risk about as well, with one training.


@public
def certify_learning(
    learner: Callable[..., Fit],
    data: Float[ArrayLike, "rows ..."],
    *,
    key: PRNGKeyArray | int,
    domain: Set,
    delta: float = 0.05,
    groups: ArrayLike | None = None,
    mask: ArrayLike | None = None,
) -> Certificate:
    """Learn a scheme and bound its risk on new rows, from one sample, with any learner.

    It shuffles the rows, and trains on the first 10%, 50% and 92.5% of them. Each row is scored by
    the schemes that have not seen it, and a betting bound joins the scores. With under 20 rows or
    over 250,000, it trains once and holds the rest out.

    Args:
        learner: called as `learner(rows, key)`, and returns a `Fit`. It must use no other rows of
            `data`, which raises an error if its scheme shows that it has, its settings must
            be chosen without them. If it refuses the smallest shares with a `ValueError`, as if
            they are too few, they are passed over.
        data: independent draws from the law in question. The learner gets its rows in the same
            kind of container; those of batches or shards, in an array.
        key: a JAX key or an integer. Do not try several and keep the lowest bound.
        domain, delta, groups: as for `certify`.
        mask: as for `certify`. The learner is then called with `mask=` too. Without it, the gaps of
            a table or a masked array reach the learner as they are.

    Returns:
        A `Certificate`. With probability at least 1 - delta, the risk of its `scheme` is at most
        `upper`. That scheme encodes, decodes and saves like any other. It is the union of the
        domain's centre and the trained schemes, which are its `decoder.parts`; or if they are all
        plain centres, one list of those.

    References:
        - Waudby-Smith and Ramdas (2024), Estimating means of bounded random variables by betting.
        - Giles (2008), Multilevel Monte Carlo path simulation.

    >>> import jaxcode as jc
    >>> rows = np.random.default_rng(0).random((2000, 1))
    >>> def learner(rows, key):
    ...     return jc.kmeans(rows, 2, key=key)
    >>> found = jc.certify_learning(learner, rows, key=0, domain=jc.sets.Box(1))
    >>> found.empirical < found.upper < 0.025 < found.baseline, found.scheme.codebook
    (True, Basis(dim=7))
    """
    if not callable(learner):
        raise ValueError(f"learner must be a function of (rows, key), not {type(learner).__name__}")
    require_concrete("certify_learning", key, delta)
    delta = probability("delta", delta)
    sample = Shuffled(data, mask, groups, domain, generator(key))
    levels = _train(learner, sample, as_key(key))
    # A loss that a learner fits, such as column weights, must be fixed before any row is scored.
    loss = levels[0].scheme.loss
    schemes = [level.scheme.replace(loss=loss) for level in levels]
    centre, ceiling = centre_scheme(sample.domain, schemes[0], sample.rows)
    unseen = [sample.count - level.cut for level in levels]
    # One search goes through all centres. Any other level stops it at as high an error as it may.
    stops = [
        ceiling * count / unseen[0]
        if level and not all(map(is_centres, schemes[: level + 1]))
        else 0.0
        for level, count in enumerate(unseen)
    ]

    cuts = [level.cut for level in levels]
    lower, measured, upper = _level_errors([centre, *schemes], cuts, stops, sample)
    segments = [np.minimum(scores, ceiling) for scores in _scores(upper, lower, unseen)]
    surprise = -math.log(delta)
    if len(levels) == 1 or not ceiling:
        bound = risk_bound(np.concatenate(segments), ceiling, surprise)
    else:
        bound = sequential_bound(segments, ceiling, surprise)
    # This estimate has no bias, and less noise than the last level's own rows would give.
    empirical = max(0.0, float(np.concatenate(_scores(measured, measured, unseen)).mean()))
    plain = Baseline(schemes[0]).errors(sample.after(0), sample.weights())
    baseline = float(sample.means(0, plain).mean())

    noun = sample.groups.noun
    scheme = merged([centre, *schemes], [0.0, *stops])
    scheme = scheme.replace(columns=scheme.columns or sample.rows.columns)
    parts = f"{scheme.codebook.dim:,} centres" if is_centres(scheme) else f"{len(levels) + 1} parts"
    fitted = f", with the loss that the learner gave for the first {cuts[0]:,} {noun}"
    fitted *= loss is not None
    sizes = {"empirical": empirical, "upper": bound, "worst": ceiling, "least": surprise}
    return Certificate(
        upper=bound,
        empirical=empirical,
        delta=delta,
        trivial=ceiling,
        method="ladder" if len(levels) > 1 else "betting",
        assumptions=(
            f"the {sample.count:,} {noun} are independent draws from a law on {sample.domain}, the "
            f"learner used only those that it was given, and the certificate's scheme of {parts} "
            f"is the one used{fitted}" + GAPS * (sample.rows.mask is not None)
        ),
        scheme=scheme,
        baseline=baseline,
        rows_needed=rows_by_entropy(baseline, count=sample.count, **sizes),
        _cause=(
            f"a rare row of the domain could have an error of {rounded_up(ceiling)}, which "
            f"{sample.count:,} {noun} cannot rule out"
        ),
        _counted=noun,
    )


class _Level(NamedTuple):
    """A scheme that was made from the first `cut` groups alone."""

    scheme: Scheme
    cut: int


def _cuts(count: int) -> list[int]:
    if count < _FEWEST:
        return [count - math.ceil(count / 3)]
    return [count - count // 5] if count > _MOST else [int(share * count) for share in _CUTS]


def _train(learner: Callable[..., Fit], sample: Shuffled, key: PRNGKeyArray) -> list[_Level]:
    levels: list[_Level] = []
    cuts = _cuts(sample.count)
    for place, cut in enumerate(cuts):
        rows, options = sample.for_learner(cut)
        try:
            fit: Any = learner(rows, jax.random.fold_in(key, place), **options)
        except ValueError as error:
            # Only before any row is scored may the plan still change.
            if levels or cut == cuts[-1]:
                error.add_note(f"certify_learning gave the learner {np.shape(rows)[0]:,} rows")
                raise
            continue
        scheme = getattr(fit, "scheme", fit)
        if not isinstance(scheme, Scheme):
            raise ValueError(f"learner must return a Fit, not {type(fit).__name__}")
        require_columns(scheme, sample.rows)
        if training := training_hashes(scheme):
            advice = "The learner must use only the rows that it is given, and start from no others"
            later = hashes_for(training, sample.after(cut))
            require_unseen(training, later, "the part of data that scores the learner", advice)
        levels.append(_Level(scheme, cut))
    return levels


def _level_errors(
    schemes: Sequence[Scheme], cuts: Sequence[int], stops: Sequence[float], sample: Shuffled
) -> list[list[Float[np.ndarray, " unseen"]]]:
    """Each level's error on each group after its cut: rounded down, as measured, and rounded up.

    The first scheme is the centre. A level's error is at least that of the union's encoder, which
    goes on to the level before unless the scheme's own error is at most its stop.
    """
    centre, *trained = schemes
    before = _row_errors(centre, sample, cuts[0], is_exact=True)
    levels = []
    for scheme, cut, stop in zip(trained, cuts, stops, strict=True):
        own = _row_errors(scheme, sample, cut, is_exact=False)
        before = np.minimum(own, np.maximum(stop, before[:, -own.shape[1] :]))
        levels.append([sample.means(cut, errors) for errors in before])
    return [list(kind) for kind in zip(*levels, strict=True)]


def _row_errors(
    scheme: Scheme, sample: Shuffled, cut: int, *, is_exact: bool
) -> Float[np.ndarray, "3 rows"]:
    rows = sample.after(cut)
    encoding = encode(scheme, rows) if is_exact else encode_one_by_one(Problem.of(scheme, rows))
    errors = finite_errors(scheme, rows, encoding)
    upper = past_solver(errors.upper, errors.drift, solver_for(scheme, None, rows.dtype))
    if sample.is_sparse:
        upper = past_sparse(upper, unannotated(scheme), rows)
    if origin_of(scheme) is not None:  # One list of all centres is cast about another origin.
        with in_float64(sample.domain) as (domain,):
            diameter = float(domain.diameter)
        upper = (np.sqrt(upper) + _RECENTRING * epsilon(rows.dtype) * diameter) ** 2
    return np.stack([errors.exact / FLOAT64_MARGIN, errors.measured, upper])


def _scores(
    gains: Sequence[Float[np.ndarray, " unseen"]],
    losses: Sequence[Float[np.ndarray, " unseen"]],
    unseen: Sequence[int],
) -> list[Float[np.ndarray, " segment"]]:
    """The scores between each cut and the next: l_1 + the sum of a_j (l_j - l_{j-1}).

    Level j is seen by 1 / a_j of the scores, so on average they give the last level's risk. With
    the terms collected, only the newest level is added, from `gains`; the others are subtracted,
    from `losses`.
    """
    factors = [unseen[0] / count for count in unseen]
    segments = []
    for newest, (count, later) in enumerate(zip(unseen, [*unseen[1:], 0], strict=True)):
        scores = factors[newest] * gains[newest][: count - later]
        for level in range(newest):
            step = factors[level + 1] - factors[level]
            scores = scores - step * losses[level][-count:][: count - later]
        segments.append(scores)
    return segments
