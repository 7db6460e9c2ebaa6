"""Every function that takes rows gives the clean result from every container.

The clean result is that of a float32 array near 0, with any gaps given as `mask=`.
"""

import functools
import inspect
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import jaxcode as jc
from jaxcode.sklearn import SchemeImputer, SchemeOutlierDetector, SchemeTransformer
from tests import interface
from tests.extend.own_parts import Means
from tests.rows.containers import CONTAINERS, ORDER, frame

COUNT = 120
OFFSET = np.array([1.7e9, 0, -3e11, 2.0**40 + 1])  # Float32 holds no digit of a row beside it.
SEEN = np.arange(4) != np.random.default_rng(0).integers(12, size=(COUNT, 1))


def table(seed):
    """Three clusters near a line, on a grid that the offset does not round."""
    noise = np.random.default_rng(seed).normal(size=(COUNT, 4))
    return np.round((1 + np.arange(COUNT)[:, None] % 3 + noise / 8) * [1, 2, 3, 4] * 256) / 256


TRAIN, FRESH = table(1), table(2)


@functools.cache
def learned(kind, labels, is_far):
    rows = TRAIN + OFFSET if is_far else np.float32(TRAIN)
    rows = rows if labels is None else frame(rows, list(labels))
    if kind == "network":
        return jc.autodecoder(rows, 1, key=0, hidden=(8,), steps=300).scheme
    return (jc.pca(rows, 1) if kind == "line" else jc.kmeans(rows, 3, key=0)).scheme


class Case:
    """The arguments of a call. Without a container, they are the clean ones."""

    def __init__(self, container=None, *, is_far=False, has_gaps=False):
        self.container, self.has_gaps = container, has_gaps
        self.labels = container and container.labels
        self.offset = OFFSET * is_far
        self.mask = {"mask": SEEN} if has_gaps and not container else {}
        self.scheme = lambda kind: learned(kind, self.labels and tuple(self.labels), is_far)
        low, high = self.offset - 1, self.offset + 16
        if self.labels:
            low, high = (pd.Series(end, pd.Index(self.labels)).iloc[::-1] for end in (low, high))
        self.box = jc.sets.Box(4, low, high)

    def held(self, values, order=slice(None), seen=True):
        if self.container is None:
            return np.float32(values)
        values = np.where(seen, values + self.offset, np.nan)[:, order if self.labels else slice(4)]
        labels = self.labels and [self.labels[place] for place in np.arange(4)[order]]
        return self.container.hold(np.ascontiguousarray(values), labels)

    line = property(lambda self: self.scheme("line"))
    centres = property(lambda self: self.scheme("centres"))
    network = property(lambda self: self.scheme("network"))
    train = property(lambda self: self.held(TRAIN, seen=SEEN | (not self.has_gaps)))
    # Where the container has labels, these come with their columns in another order.
    fresh = property(lambda self: self.held(FRESH, ORDER, SEEN | (not self.has_gaps)))
    shuffled_train = property(lambda self: self.held(TRAIN, ORDER, SEEN | (not self.has_gaps)))

    @property
    def masked(self):
        """`fresh`, for a function that has no `mask=` and yet takes gaps."""
        return np.ma.array(self.fresh, mask=~SEEN) if self.mask else self.fresh

    @property
    def masked_train(self):
        return np.ma.array(self.train, mask=~SEEN) if self.mask else self.train

    def judged(self, scheme):
        """A learned scheme's risk on new rows, which shows that it kept their labels and origin."""
        return jc.risk(scheme, self.held(FRESH, ORDER))

    def fitted(self, fit):
        return [fit.risk, self.judged(fit.scheme)]

    def certified(self, found):
        return [found.upper, found.empirical, found.trivial, self.judged(found.scheme)]

    def numbers(self, result):
        """Rows that a function gave back, in the scheme's order and less the offset."""
        if hasattr(result, "columns") and len(result.columns) == 1:
            return np.array([list(cell) for cell in result["row"]]) - self.offset
        if self.labels:
            return (
                np.stack([np.asarray(result[own], float) for own in self.labels], 1) - self.offset
            )
        return np.asarray(result) - self.offset


class Entry(NamedTuple):
    call: object
    takes_gaps: bool = False
    tolerance: float = 2e-3
    is_movable: bool = True  # Whether the result is the same for rows with an offset.
    needs_whole: bool = False
    is_slow: bool = False


def drawn(plot, *arguments, **options):
    """The points and the pixels of a plot."""
    ax = plot(*arguments, ax=Figure().subplots(), **options)
    parts = [line.get_xydata() for line in ax.lines] + [own.get_offsets() for own in ax.collections]
    parts += [segment for own in ax.collections for segment in getattr(own, "get_segments", list)()]
    parts += [image.get_array() for image in ax.images]
    return np.concatenate(
        [np.ma.masked_invalid(np.float64(own)).filled(-1).ravel() for own in parts]
    )


def searched(case):
    packed = jc.compress(case.centres, case.held(TRAIN))
    plain = jc.search(case.centres, packed, case.fresh, 1).scores
    options = {"originals": case.held(TRAIN, ORDER[::-1]), "shortlist": COUNT}
    return np.c_[plain, *jc.search(case.centres, packed, case.fresh, 2, **options)]


def stepped(case):
    start = jc.Scheme(jc.sets.Ball(1), jc.decoders.MLP([1, 4], key=0))
    state = jc.training.init(start, case.train, key=0, steps=50, **case.mask)
    for _ in range(3):
        state, error = jc.training.step(state, case.shuffled_train, np.arange(COUNT), **case.mask)
    return [error, case.judged(state.scheme)]


def estimator(kind, case, **options):
    return kind("pca", 1, random_state=0, **options).fit(case.masked_train)


def by_pca(rows, *_, **options):
    return jc.pca(rows, 1, **options)


def checked(result):
    """For a function that gives nothing, and raises if the rows were misread."""
    return [result is None]


def transported(case):
    found = jc.certify_transport(case.shuffled_train, case.held(FRESH), domain=case.box)
    return [found.upper, *case.certified(found.certify(case.line))]


NEURAL = {"tolerance": 0.25, "is_slow": True}
SKLEARN = {"takes_gaps": True}
PICTURE = {"takes_gaps": True, "is_movable": False}
ENTRIES = {
    "encode": Entry(lambda c: jc.encode(c.line, c.fresh, **c.mask).codes, True),
    "risk": Entry(lambda c: jc.risk(c.centres, c.fresh, weights=np.arange(COUNT), **c.mask), True),
    "impute": Entry(
        lambda c: c.numbers(jc.impute(c.line, c.fresh, **c.mask)), True, needs_whole=True
    ),
    "anomaly_scores": Entry(lambda c: jc.anomaly_scores(c.line, c.fresh, **c.mask), True),
    "posterior": Entry(
        lambda c: jc.posterior(c.line, c.fresh, key=0, draws=2, **c.mask).codes, True
    ),
    "compress": Entry(
        lambda c: jc.decompress(c.centres, jc.compress(c.centres, c.masked)) - c.offset[None], True
    ),
    "search": Entry(searched),
    "Index.add": Entry(lambda c: jc.Index(c.centres).add(c.masked).packed, True),
    "Index.search": Entry(
        lambda c: jc.Index(c.centres, np.uint8([[0], [2]])).search(c.fresh, 1).scores
    ),
    "shard": Entry(lambda c: jc.risk(c.line, jc.shard(c.fresh), **c.mask), True, needs_whole=True),
    "pca": Entry(lambda c: c.fitted(jc.pca(c.train, 1, standardize=True, **c.mask)), True, 0.02),
    "kmeans": Entry(lambda c: c.fitted(jc.kmeans(c.train, 3, key=0))),
    "nmf": Entry(lambda c: c.fitted(jc.nmf(c.train, 1, key=0, **c.mask)), True, 0.02, False),
    "dictionary": Entry(
        lambda c: c.fitted(jc.dictionary(c.train, 1, key=0, nonzeros=1, **c.mask)),
        True,
        0.02,
        False,
    ),
    "archetypes": Entry(
        lambda c: c.fitted(jc.archetypes(c.train, 2, key=0)), False, 0.02, is_slow=True
    ),
    "product_quantizer": Entry(lambda c: c.fitted(jc.product_quantizer(c.train, 2, 3, key=0))),
    "quantizer": Entry(
        lambda c: c.fitted(jc.quantizer(c.train, 1, key=0, effort="fast")), **NEURAL
    ),
    "autodecoder": Entry(
        lambda c: c.fitted(jc.autodecoder(c.train, 1, key=0, hidden=(8,), steps=100, **c.mask)),
        True,
        **NEURAL,
    ),
    "fit": Entry(lambda c: c.fitted(jc.fit(c.line, c.shuffled_train, key=0, **c.mask)), True, 0.02),
    "prepare": Entry(lambda c: c.judged(jc.prepare(c.network, c.masked, key=0)), True, **NEURAL),
    "risk_curve": Entry(
        lambda c: jc.risk_curve(by_pca, c.masked_train, [1], key=0).errors, True, 0.02
    ),
    "training.init": Entry(stepped, True, 0.02, is_slow=True),
    "training.step": None,
    "certify": Entry(
        lambda c: c.certified(jc.certify(c.line, c.fresh, domain=c.box, **c.mask)), True
    ),
    "certify_excess": Entry(
        lambda c: jc.certify_excess(c.line, c.fresh, key=0, domain=c.box, train=c.train).upper
    ),
    "certify_tail": Entry(lambda c: jc.certify_tail(c.line, c.fresh, 0.2, **c.mask).upper, True),
    "error_threshold": Entry(
        lambda c: jc.error_threshold(c.line, c.fresh, coverage=0.9, **c.mask), True
    ),
    "certify_encoding": Entry(lambda c: jc.certify_encoding(c.line, c.fresh).lower),
    "certify_training": Entry(
        lambda c: c.certified(jc.certify_training(c.centres, c.shuffled_train, domain=c.box)),
        tolerance=0.1,
        is_slow=True,
    ),
    "certify_learning": Entry(
        lambda c: c.certified(jc.certify_learning(by_pca, c.train, key=0, domain=c.box, **c.mask)),
        True,
        0.02,
        is_slow=True,
    ),
    "certify_transport": Entry(transported, tolerance=0.02, is_slow=True),
    "fit_certified": Entry(
        lambda c: c.certified(jc.fit_certified(c.train, 1, key=0, domain=c.box, steps=20)), **NEURAL
    ),
    "paper_bounds": Entry(lambda c: jc.paper_bounds(c.line, c.shuffled_train).empirical),
    "estimate_covering": Entry(lambda c: jc.estimate_covering(c.fresh, [0.5, 1, 4]).covering),
    "bounds.estimate_covering": None,  # The same function.
    "transport.wasserstein": Entry(
        lambda c: jc.transport.wasserstein(c.train, c.fresh).estimate, tolerance=0.02, is_slow=True
    ),
    "transport.sinkhorn": Entry(
        lambda c: jc.transport.sinkhorn(c.train, c.held(2 * FRESH, ORDER)).estimate, is_slow=True
    ),
    "transport.nearest_law": Entry(lambda c: jc.transport.nearest_law(c.centres, c.fresh).risk),
    "transport.smooth_law": Entry(
        lambda c: jc.transport.smooth_law(c.line, c.fresh, key=0).sample(0, 5) - c.offset[None],
        is_slow=True,
    ),
    "transport.Law.distance": Entry(
        lambda c: (
            jc.transport.nearest_law(c.centres, c.held(TRAIN)).distance(c.fresh, key=0).estimate
        ),
        tolerance=0.02,
        is_slow=True,
    ),
    "transport.NearestLaw.distance": None,
    "rate_distortion.distortion_rate": Entry(
        lambda c: jc.rate_distortion.distortion_rate(c.train, 0.0, key=0).upper, is_slow=True
    ),
    "rate_distortion.floors": Entry(
        lambda c: jc.rate_distortion.floors(c.line, c.fresh, key=0, max_steps=5).risk, is_slow=True
    ),
    "plot.gallery": Entry(
        lambda c: drawn(jc.plot.gallery, {"a": c.masked_train, "b": c.masked}), **PICTURE
    ),
    "plot.reconstructions": Entry(
        lambda c: drawn(jc.plot.reconstructions, c.line, c.fresh, **c.mask), **PICTURE
    ),
    "plot.interpolations": Entry(
        lambda c: drawn(jc.plot.interpolations, c.line, c.masked_train, c.masked, count=2),
        **PICTURE,
        is_slow=True,
    ),
    "plot.latent_map": Entry(
        lambda c: drawn(jc.plot.latent_map, jc.pca(c.held(TRAIN), 2).scheme, c.masked, count=2),
        **PICTURE,
        is_slow=True,
    ),
    "plot.error_against_bytes": Entry(
        lambda c: drawn(jc.plot.error_against_bytes, c.masked, {"k-means": c.centres}), True
    ),
    "plot.rate_distortion": Entry(
        lambda c: drawn(
            jc.plot.rate_distortion, c.fresh, {"k-means": c.centres}, key=0, rates=[0.0]
        ),
        is_slow=True,
    ),
    "extend.check_loss": Entry(
        lambda c: checked(jc.extend.check_loss(jc.losses.Huber(), c.fresh)), is_movable=False
    ),
    "extend.check_solver": Entry(
        lambda c: checked(jc.extend.check_solver(jc.solvers.ClosedForm(), c.line, c.fresh)),
        is_slow=True,
    ),
    "extend.check_learner": Entry(
        lambda c: checked(jc.extend.check_learner(Means(), c.centres, c.fresh)), is_slow=True
    ),
    "sklearn.SchemeTransformer": Entry(
        lambda c: estimator(SchemeTransformer, c, allow_nan=True).transform(c.masked), **SKLEARN
    ),
    "sklearn.SchemeImputer": Entry(
        lambda c: estimator(SchemeImputer, c).transform(c.masked) - c.offset, **SKLEARN
    ),
    "sklearn.SchemeOutlierDetector": Entry(
        lambda c: estimator(SchemeOutlierDetector, c, allow_nan=True).score_samples(c.masked),
        **SKLEARN,
    ),
}  # None marks a function that the entry before it calls as well.
# Containers that a function refuses, beyond those that are not whole. Sparse rows have no NaN.
REFUSED = {("sklearn.SchemeImputer", "sparse")}


@pytest.mark.parametrize("has_gaps", [False, True], ids=["whole", "gaps"])
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * own.is_slow)
        for name, own in ENTRIES.items()
        if own
    ],
)
def test_every_container_gives_the_clean_result(name, has_gaps):
    entry = ENTRIES[name]
    refuses_gaps = has_gaps and not entry.takes_gaps
    clean = None if refuses_gaps else np.asarray(entry.call(Case(has_gaps=has_gaps)), float)
    for kind, container in CONTAINERS.items():
        if has_gaps and not container.has_gaps:
            continue
        case = Case(container, is_far=entry.is_movable and container.has_digits, has_gaps=has_gaps)
        if (entry.needs_whole and not container.is_whole) or (name, kind) in REFUSED:
            with pytest.raises((ValueError, TypeError), match=r"one array|[Ss]parse"):
                entry.call(case)
        elif refuses_gaps:
            with pytest.raises(ValueError, match="has a gap"):
                entry.call(case)
        else:
            near_zero = entry.tolerance * np.median(np.abs(clean)) * (clean.size > 8)
            assert_allclose(entry.call(case), clean, entry.tolerance, near_zero, err_msg=kind)


def takes_rows(function):
    names = {"data", "held_out", "train", "queries", "rows", "sample", "first", "X"}
    parameters = inspect.signature(function).parameters
    return bool(names & set(parameters)) or {"x", "y"} <= set(parameters)


def test_no_public_function_that_takes_rows_is_left_out():
    found = set()
    for name, value in interface.public():
        name = name.removeprefix("jaxcode.")
        if inspect.isfunction(value) and takes_rows(value):
            found.add(name)
        elif inspect.isclass(value) and not name.startswith("extend."):  # Those are protocols.
            methods = inspect.getmembers(value, inspect.isfunction)
            own = [key for key, method in methods if key[0] != "_" and takes_rows(method)]
            found |= {name if name.startswith("sklearn.") else f"{name}.{key}" for key in own}
    assert found == set(ENTRIES)
