"""How often the ladder, tails and thresholds are wrong, with groups too, beside leaky versions."""

import functools
import zlib
from collections.abc import Iterator

import numpy as np
from scipy import stats

import jaxcode as jc
from benchmarks.coverage import BOX, WIDTH, Law, Trial, failures
from benchmarks.coverage import laws as small_laws
from benchmarks.harness import Row, each, sized
from jaxcode.decoders import Linear

MEMORY = 128  # The most rows that a learner memorises.
COPIES = 10  # Each group is so many copies of one row.
COVERAGE, TOLERANCE = 0.9, 0.5
LEAKY = "leaky: "


def laws() -> dict[str, Law]:
    corners = small_laws()["a memorised sample"].atoms
    zipf = 1 / np.arange(1, len(corners) + 1)
    return {
        "rare large errors": small_laws()["rare large errors"]._replace(n=200),
        "a long tail": Law(corners, zipf / zipf.sum(), 200),
    }


def _memorised(rows: np.ndarray) -> np.ndarray:
    distinct, counts = np.unique(rows, axis=0, return_counts=True)
    return np.resize(distinct[np.argsort(-counts)], (MEMORY, WIDTH))


def memoriser(rows: np.ndarray, key: object = None) -> jc.Scheme:
    """As plain centres, which the ladder merges into one list."""
    return jc.Scheme(jc.sets.Basis(MEMORY), Linear(_memorised(rows)))


def erratic(rows: np.ndarray, key: object = None) -> jc.Scheme:
    """It keeps a half that changes wholly with any row. The ladder searches it level by level."""
    kept = np.random.default_rng(zlib.crc32(rows.tobytes())).permutation(rows)[len(rows) // 2 :]
    return jc.Scheme(jc.sets.Finite(_memorised(kept)), Linear(np.eye(WIDTH, dtype="f")))


def _errors(law: Law, scheme: jc.Scheme) -> np.ndarray:
    """As `encode` gives them, so a union's early stops count against it."""
    return np.asarray(jc.encode(scheme, law.atoms).errors, float)


def _fails(law: Law, found: jc.Certificate) -> bool:
    errors = _errors(law, found.scheme)
    return bool(found.upper < law.chances @ (errors > TOLERANCE if found.tolerance else errors))


@functools.cache
def _tail_bounds(n: int, delta: float) -> np.ndarray:
    """`certify_tail`'s bound, for each number of the n rows that may be above the tolerance."""
    origin = jc.Scheme(jc.sets.Basis(1), Linear([[0.0]]))
    samples = np.tri(n + 1, n, -1, dtype="f")
    return np.array([jc.certify_tail(origin, own, TOLERANCE, delta=delta).upper for own in samples])


def _chance_that_tail_fails(law: Law, scheme: jc.Scheme, delta: float) -> float:
    """The bound uses nearly all of delta, so a count of failures would pass it by chance."""
    share = min(law.chances @ (_errors(law, scheme) > TOLERANCE), 1.0)
    chances = stats.binom.pmf(np.arange(law.n + 1), law.n, share)
    return float(chances @ (_tail_bounds(law.n, delta) < share))


def _grouped(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.repeat(rows, COPIES, 0), np.repeat(np.arange(len(rows)), COPIES)


def ladders(law: Law, random: np.random.Generator, delta: float) -> Trial:
    rows = law.draw(random)
    copies, labels = _grouped(rows)
    own = {"key": int(random.integers(2**31)), "domain": BOX, "delta": delta}
    runs = {
        "ladder, memoriser": (memoriser, rows, None),
        "ladder, erratic": (erratic, rows, None),
        "ladder, groups": (memoriser, copies, labels),
        LEAKY + "a learner that sees all rows": (lambda *_: memoriser(rows), rows, None),
        LEAKY + "a ladder blind to groups": (memoriser, copies, None),
    }
    for name, (learner, data, groups) in runs.items():
        yield name, _fails(law, jc.certify_learning(learner, data, groups=groups, **own))


def held_out(law: Law, random: np.random.Generator, delta: float) -> Trial:
    scheme, rows = memoriser(law._replace(n=50).draw(random)), law.draw(random)
    copies, labels = _grouped(rows)
    own = {"domain": BOX, "delta": delta}
    yield "fallback", _fails(law, jc.certify(scheme, rows, fallback=True, **own))
    yield "groups", _fails(law, jc.certify(scheme, copies, groups=labels, **own))
    yield LEAKY + "certify blind to groups", _fails(law, jc.certify(scheme, copies, **own))

    # Unequal errors give a threshold no ties to hide behind.
    point = jc.Scheme(jc.sets.Basis(1), Linear(random.random((1, WIDTH), "f") / 4))
    forms = {"": (rows, None), ", groups": (copies, labels), " blind to groups": (copies, None)}
    for form, (data, groups) in forms.items():
        lead = LEAKY * ("blind" in form)
        if form:
            tail = jc.certify_tail(scheme, data, TOLERANCE, groups=groups, delta=delta)
            yield f"{lead}tail{form}", _fails(law, tail)
        else:
            yield "tail", _chance_that_tail_fails(law, scheme, delta)
        threshold = jc.error_threshold(point, data, coverage=COVERAGE, groups=groups, delta=delta)
        yield f"{lead}threshold{form}", law.chances @ (_errors(law, point) <= threshold) < COVERAGE


def learning_coverage(train: np.ndarray, test: np.ndarray) -> Iterator[Row]:
    """A thousand draws from each law, at delta = 0.05."""
    for name, law in each(laws().items()):
        counts = failures(law, draws := sized(1000, 3), 0.05, (ladders, held_out))
        note = "; ".join(f"{kind}: {bad:.4g}" for kind, (bad, _) in counts.items())
        sound = [bad for kind, (bad, _) in counts.items() if not kind.startswith(LEAKY)]
        job = f"Failures in {draws} draws with {name}, n = {law.n}"
        yield Row(job, note=note, holds=max(sound) <= max(1, 0.05 * draws))


PARTS = {"learning_coverage": learning_coverage}
