"""Tell training rows that are passed as held out from the repeats that discrete data has.

If two samples come from one law, then given their pooled rows, every way of dealing those rows
back into two samples is equally likely. Both tests here ask how likely the deal in hand was.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Float

from jaxcode._rows import Hashes, Origin, Rows, Trained, for_training, gather_on_host, row_hashes

FALSE_ALARM = 1e-4  # The most often that independent rows are taken for training rows.
UNSEEN_ROWS = (
    "Pass rows that played no part in training. If they did not, and repeats were dropped from "
    "discrete training rows, train with the counts as weights"
)
# A value with more held-out copies than this to its share is common, and is left out of the test.
_MOST_EXPECTED_COPIES = 2
_TILTS = np.geomspace(1e-3, 30, 128)  # Chernoff's bound holds at each.


def require_unseen(
    training: Sequence[Trained], hashes: Sequence[Hashes], name: str, advice: str
) -> None:
    """Raise if the rows repeat those of a training sample more often than independent ones would.

    The rows' `hashes` are as `hashes_for` gives them.
    """
    for (sample, _), own in zip(_samples(training), hashes, strict=True):
        if log_chance_of_overlap(sample, own) < math.log(FALSE_ALARM / len(hashes)):
            raise ValueError(
                f"{name} holds training rows, so no guarantee would hold: "
                f"{np.isin(own, sample).sum():,} of its {len(own):,} rows are among "
                f"{len(sample):,} that were trained on, which is too many for chance. {advice}"
            )


def require_apart(first: Rows, second: Rows) -> None:
    """Raise if two arrays of rows share more than independent samples would."""
    name = second.name
    first, second = (for_training(x.holding(np.asarray(x.values))) for x in (first, second))
    hashes = row_hashes(first, first.origin), row_hashes(second, first.origin)
    is_copy = np.array_equal(*hashes) and np.array_equal(first.values, second.values)
    if (is_copy and np.any(first.values != first.values[:1])) or is_reordering(*hashes):
        raise ValueError(f"{name} holds the same rows as train, but must be independent of them")
    require_unseen([Trained(hashes[0])], hashes[1:], name, UNSEEN_ROWS)


def hashes_for(training: Sequence[Trained], rows: Rows) -> list[Hashes]:
    """One array of rows, hashed as each sample's were."""
    origins = {id(origin): origin for _, origin in _samples(training)}
    hashes = {key: row_hashes(rows, origin) for key, origin in origins.items()}
    return [hashes[id(origin)] for _, origin in _samples(training)]


def _samples(training: Sequence[Trained]) -> list[tuple[Hashes, Origin | None]]:
    centred = [(own.centred, own.origin) for own in training if own.centred is not None]
    return [*((own.hashes, None) for own in training), *centred]


def log_chance_of_overlap(train: Hashes, held_out: Hashes) -> float:
    """An upper bound on the log chance that two samples of one law share so many rare values.

    Deal each pooled row to `held_out` by a coin of bias q, its share of them. A value with t copies
    then lands in both samples with chance 1 - q^t - (1 - q)^t, independently of the others, so
    Chernoff's bound applies to their number. Dividing by the chance that the coins give the samples
    their true sizes makes it a bound for those sizes.
    """
    n, m = len(train), len(held_out)
    if not n or not m:
        return 0.0
    share = m / (n + m)
    values, copies = np.unique(np.concatenate([train, held_out]), return_counts=True)
    tested = (copies > 1) & (copies * share <= _MOST_EXPECTED_COPIES)
    shared = np.isin(values[tested], np.intersect1d(train, held_out)).sum()
    sizes, numbers = np.unique(copies[tested], return_counts=True)
    chances = 1 - share**sizes - (1 - share) ** sizes
    log_tail = np.min(np.log1p(np.outer(np.expm1(_TILTS), chances)) @ numbers - _TILTS * shared)
    log_sizes = _log_choose(n + m, m) + m * math.log(share) + n * math.log1p(-share)
    return min(0.0, float(log_tail) - log_sizes)


def is_reordering(first: Hashes, second: Hashes) -> bool:
    """Whether two samples hold the same rows, and repeats within them cannot explain that."""
    if len(first) < 2 or not np.array_equal(np.sort(first), np.sort(second)):
        return False
    _, counts = np.unique(first, return_counts=True)
    even_deals = sum(_log_choose(2 * count, count) for count in counts.tolist())
    log_chance = even_deals - _log_choose(2 * len(first), len(first))
    return len(counts) == len(first) or log_chance < math.log(FALSE_ALARM)


def _log_choose(total: int, part: int) -> float:
    return math.lgamma(total + 1) - math.lgamma(part + 1) - math.lgamma(total - part + 1)


def measure_held_out(
    measure: Callable[[Rows], Sequence[np.ndarray]],
    figures: int,
    rows: Rows,
    training: Sequence[Trained],
) -> tuple[Float[np.ndarray, "figures rows"], bool]:
    """`gather_on_host`, for rows that must not be `training` rows; and if any had gaps."""

    def with_hashes(block: Rows) -> Sequence[np.ndarray]:
        is_masked = np.full(len(block), block.mask is not None)
        return *measure(block), is_masked, *hashes_for(training, block)

    table = gather_on_host(with_hashes, figures + 1 + len(_samples(training)), rows)
    require_unseen(training, list(table[figures + 1 :].astype(np.uint32)), rows.name, UNSEEN_ROWS)
    return table[:figures], bool(table[figures].any())
