"""`certify_learning`, and the union of schemes that it gives."""

import itertools
import math

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, stats

import jaxcode as jc
from benchmarks import coverage, learning_coverage
from jaxcode import sets
from jaxcode._certificates.ladder import _scores
from jaxcode._encoding import Problem, encode_one_by_one
from jaxcode._union import union
from jaxcode.bounds._ladder import sequential_bound
from jaxcode.decoders import Linear
from tests.examples import assert_same_tree, network, normal

BOX = sets.Box(6, -1, 1)
ROWS = np.float32(np.tanh(normal(400, 2) @ normal(2, 6, seed=1) + normal(400, 6, seed=2) / 10))
POINTS = jc.Scheme(sets.Finite(ROWS[:5, :2]), Linear(normal(2, 6, seed=3) / 2))
LINE = jc.Scheme(sets.Ball(1, 3.0), Linear(normal(1, 6, seed=4)))


def by_pca(rows, key, **options):
    return jc.pca(rows, 2, **options)


def test_exact_failure_rate_for_coins_whose_bias_follows_the_past():
    """Every path of ten tosses, so no sampling. The bound is on the average of the biases."""
    delta, failure = 0.3, 0.0
    for path in itertools.product([0.0, 1.0], repeat=10):
        biases = np.where(np.append(0, path[:-1]), 0.3, 0.55)
        chance = np.prod(np.where(path, biases, 1 - biases))
        bound = sequential_bound(np.split(np.array(path), [4]), 1.0, -math.log(delta))
        failure += chance * (bound < biases.mean())
    assert delta / 100 < failure <= delta


def test_the_scores_average_to_the_last_levels_error():
    unseen = [18, 10, 3]
    levels = [np.full(count, error) for count, error in zip(unseen, [7.0, 4.0, 2.5], strict=True)]
    segments = _scores(levels, levels, unseen)
    assert [len(own) for own in segments] == [8, 7, 3]
    assert_allclose(np.concatenate(segments).mean(), 2.5)


@pytest.mark.slow
def test_each_bound_holds_where_a_leaky_one_fails():
    law, draws, delta = learning_coverage.laws()["a long tail"], 15, 0.2
    trials = learning_coverage.ladders, learning_coverage.held_out
    counts = {kind: bad for kind, (bad, _) in coverage.failures(law, draws, delta, trials).items()}
    leaky = [counts.pop(kind) for kind in list(counts) if kind.startswith(learning_coverage.LEAKY)]
    # A threshold fails nearly delta of the time, so its count needs the binomial law's allowance.
    assert len(counts) == 9 and max(counts.values()) <= stats.binom.isf(0.01, draws, delta)
    assert min(leaky[:2]) > 0.8 * draws


def test_a_level_sees_only_the_rows_before_its_cut_and_whole_groups():
    seen = []

    def learner(rows, key):
        seen.append(rows[:, 0].copy())
        rows[:] = 0  # It has a copy.
        return LINE

    numbered = np.repeat(np.arange(40, dtype="f") / 40, 3)[:, None].repeat(6, 1)
    labels = [f"patient {number}" for number in numbered[:, 0]]
    found = jc.certify_learning(learner, numbered, key=0, domain=BOX, groups=labels)
    assert [len(own) for own in seen] == [12, 60, 111] and "the 40 groups" in str(found)
    for earlier, later in itertools.pairwise(seen):
        assert_array_equal(earlier, later[: len(earlier)])
        assert not np.isin(later[len(earlier) :], earlier).any()
    assert numbered.any()


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("scheme", [network(), LINE.replace(codebook=sets.Box(1))])
@pytest.mark.slow_after_first
def test_shuffling_rows_changes_no_bit_of_a_code(scheme, masked):
    rows = ROWS[:100]
    mask = normal(100, 6, seed=5) > -1 if masked else None
    order = np.random.default_rng(0).permutation(100)
    first = encode_one_by_one(Problem.of(scheme, rows, mask=mask))
    second = encode_one_by_one(
        Problem.of(scheme, rows[order], mask=mask[order] if masked else None)
    )
    assert_array_equal(np.asarray(first.codes)[order], second.codes)
    batched = jc.encode(scheme, rows, mask=mask).errors
    assert_allclose(np.median(first.errors), np.median(batched), rtol=0.01)


@pytest.mark.slow
def test_the_certified_scheme_is_an_ordinary_one(tmp_path):
    found = jc.certify_learning(by_pca, ROWS[:300], key=0, domain=BOX)
    scheme, new = found.scheme, ROWS[300:]
    assert found.method == "ladder" and found.useful and not found.changed
    assert_allclose(found.trivial, 6, rtol=1e-4)
    assert_allclose(found.baseline, ROWS[:300].var(0).sum(), rtol=1e-5)
    encoding = jc.encode(scheme, new)
    assert_allclose(encoding.errors, np.sum((jc.decode(scheme, encoding) - new) ** 2, 1), rtol=1e-4)
    assert scheme.codebook.contains(encoding.codes).all() and encoding.converged.all()
    assert encoding.errors.mean() < found.upper < 1
    assert_allclose(found.empirical, encoding.errors.mean(), rtol=0.3)
    assert encoding.errors.mean() < jc.certify(scheme, new, domain=BOX).upper

    jc.save(scheme, tmp_path / "ladder")
    assert_same_tree(jc.load(tmp_path / "ladder"), scheme)
    with pytest.raises(ValueError, match="holds training rows"):
        jc.certify(scheme, ROWS[:300], domain=BOX)


@pytest.mark.slow
def test_a_union_stops_at_a_part_that_is_good_enough():
    own = [np.asarray(jc.encode(part, ROWS).errors) for part in (POINTS, LINE)]
    enough = float(np.median(own[1]))
    scheme = union([POINTS, LINE], [0.0, enough])
    expected = np.where(own[1] <= enough, own[1], np.minimum(*own))
    assert (expected > np.minimum(*own)).any() and (expected < own[1]).any()
    for encoding in (
        jc.encode(scheme, ROWS),
        jax.jit(jc.encode)(scheme, ROWS),
        jc.encode(scheme, sparse.csr_array(ROWS)),
        jc.encode(scheme, np.array_split(ROWS, 3)),
    ):
        assert_allclose(encoding.errors, expected, rtol=1e-4)
        assert_allclose(np.sum((jc.decode(scheme, encoding) - ROWS) ** 2, 1), expected, rtol=1e-4)
    assert jc.encode(scheme, ROWS[:0]).codes.shape == (0, 2)


@pytest.mark.slow
def test_a_union_takes_masks_operators_solvers_and_gradients():
    scheme, rows = union([POINTS, LINE]), ROWS[:20]
    for options in ({"mask": normal(20, 6) > 0}, {"operator": normal(6, 6)}):
        own = [jc.encode(part, rows, **options).errors for part in (POINTS, LINE)]
        assert_allclose(jc.encode(scheme, rows, **options).errors, np.minimum(*own), 1e-4, 1e-6)
    searched = jc.risk(scheme, rows, solver=jc.solvers.ADMM())
    assert_allclose(searched, jc.risk(scheme, rows), rtol=1e-3)
    residuals = rows - jc.decode(scheme, jc.encode(scheme, rows))
    assert_allclose(jax.grad(jc.risk, 1)(scheme, rows), 2 * residuals / 20, atol=1e-6)
    faulty = jc.encode(scheme, np.full((1, 6), np.nan))
    assert faulty.status == jc.Status.NONFINITE_ROW and np.isnan(faulty.errors)
    for job in (jc.fit, jc.prepare, jc.training.init):
        with pytest.raises(ValueError, match=r"pass scheme.decoder.parts\[-1\]"):
            job(scheme, rows, key=0)


def test_centres_are_merged_and_counted_and_small_shares_are_passed_over():
    def learner(rows, key):
        if len(rows) < 50:
            raise ValueError("too few rows")
        return jc.kmeans(rows, 50, key=key)

    found = jc.certify_learning(learner, ROWS, key=0, domain=BOX)
    assert found.scheme.codebook.sizes == (101,) and "101 centres" in str(found)
    with pytest.raises(ValueError, match="gave the learner 37 rows"):
        jc.certify_learning(learner, ROWS[:40], key=0, domain=BOX)


def test_few_rows_are_held_out():
    found = jc.certify_learning(by_pca, ROWS[:12], key=0, domain=BOX)
    assert found.method == "betting" and len(found.scheme.decoder.parts) == 2


@pytest.mark.slow
def test_frames_masks_and_fitted_weights():
    frame = pd.DataFrame(ROWS, columns=list("abcdef")).mask(normal(400, 6, seed=6) > 1.3)

    def standardised(rows, key):
        assert list(rows.columns) == list("abcdef")
        return jc.pca(rows, 2, standardize=True)

    found = jc.certify_learning(standardised, frame, key=0, domain=BOX)
    assert found.scheme.columns == tuple("abcdef") and found.scheme.loss.weights.shape == (6,)
    assert jc.risk(found.scheme, frame.convert_dtypes()[list("fedcba")]) < found.upper
    mask = frame.notna().to_numpy()
    masked = jc.certify_learning(by_pca, frame.to_numpy(), key=0, domain=BOX, mask=mask)
    assert jc.risk(masked.scheme, ROWS, mask=mask) < masked.upper < masked.baseline


@pytest.mark.parametrize(
    ("learner", "rows", "options", "message"),
    [
        (by_pca, ROWS, {"domain": None}, "needs a domain"),
        (by_pca, 2 * ROWS, {}, "row 1 of data lies outside"),
        (by_pca, ROWS[:1], {}, "at least 2 rows"),
        (by_pca, ROWS, {"groups": np.zeros(400)}, "at least 2 groups"),
        (LINE, ROWS, {}, "learner must be a function"),
        (lambda rows, key: rows, ROWS, {}, "learner must return a Fit"),
    ],
)
def test_bad_input(learner, rows, options, message):
    with pytest.raises(ValueError, match=message):
        jc.certify_learning(learner, rows, **{"key": 0, "domain": BOX} | options)
