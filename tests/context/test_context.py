"""A decoder that is given each row's context. The oracle is a loop over the rows in NumPy."""

import pickle

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxcode as jc

RANDOM = np.random.default_rng(0)
ROWS, POINTS = 40, 6
TIMES = np.float32(RANDOM.uniform(-1, 1, (ROWS, POINTS)))
VALUES = np.float32(RANDOM.normal(size=(ROWS, 1)) * TIMES + RANDOM.normal(size=(ROWS, POINTS)) / 10)
SEEN = np.arange(POINTS) < RANDOM.integers(3, POINTS + 1, (ROWS, 1))


def line(gain, code, times):
    return code[0] + gain * code[1] * times


LINES = jc.Scheme(jc.sets.Ball(2, 10.0), jc.decoders.from_function(line, 1.0))


def least_squares(values=VALUES, times=TIMES, seen=True, ridge=0.0):
    """Each row's code and error."""
    design = np.stack([np.ones_like(times, float), times], -1) * np.asarray(seen)[..., None]
    targets = (values * seen)[..., None]
    codes = np.linalg.solve(design.mT @ design + ridge * np.eye(2), design.mT @ targets)
    return codes[..., 0], np.sum((design @ codes - targets) ** 2, (1, 2))


@pytest.mark.parametrize(
    "solver",
    [
        None,
        jc.solvers.QuasiNewton(restarts=1),
        pytest.param(jc.solvers.ProjectedGradient(), marks=pytest.mark.slow),
    ],
    ids=repr,
)
def test_each_row_is_fitted_at_its_own_points_whatever_its_padding(solver):
    values, times = (np.where(SEEN, own, np.nan) for own in (VALUES, TIMES))
    found = jc.encode(LINES, values, context=times, mask=SEEN, solver=solver)
    assert found.converged.all()
    assert_allclose(found.errors, least_squares(seen=SEEN)[1], rtol=7e-3, atol=1e-9)
    decoded = jc.decode(LINES, found, context=TIMES)
    assert_allclose(decoded, found.codes[:, :1] + found.codes[:, 1:] * TIMES, atol=1e-6)


def test_a_context_is_any_pytree_and_keeps_its_integers():
    def read(_, code, context):
        labels, flag = context["labels"], context["more"][0]
        assert (labels.dtype, flag.dtype) == (jnp.int32, bool)
        return jnp.r_[labels % 7, flag, context["more"][1] * code]

    scheme = jc.Scheme(jc.sets.Ball(1), jc.decoders.from_function(read))
    labels = np.array([[2**31 - 1, -3], [2**24 + 1, -(2**31) + 1]])
    context = {"labels": labels, "more": ([True, False], np.array([[2.0]]))}
    wanted = np.c_[labels % 7, [1, 0], [1, -1]]
    assert_array_equal(jc.decode(scheme, [[0.5], [-0.5]], context=context), wanted)


def test_a_context_goes_with_the_first_axis_of_the_codes(random):
    codes = np.float32(random.normal(size=(ROWS, 3, 2)))
    wanted = codes[..., :1] + codes[..., 1:] * TIMES[:, None]
    assert_allclose(jc.decode(LINES, codes, context=TIMES), wanted, atol=1e-6)
    assert_allclose(
        jc.decode(LINES, codes[5, 0], context=TIMES[5].tolist()), wanted[5, 0], atol=1e-6
    )
    assert_allclose(jc.decode(LINES, codes, context=TIMES[:1])[0], wanted[0], atol=1e-6)


def test_batches_and_labelled_rows_keep_their_contexts():
    errors = least_squares()[1]
    batches = [VALUES[:7], VALUES[7:]]
    assert_allclose(jc.encode(LINES, batches, context=TIMES).errors, errors, rtol=1e-3)
    shuffled = pd.DataFrame(TIMES).sample(frac=1, random_state=0)
    assert_allclose(jc.risk(LINES, pd.DataFrame(VALUES), context=shuffled), errors.mean(), 1e-3)
    scheme = LINES.replace(prior=jc.Prior(0.01))
    codes, _ = least_squares(seen=SEEN, ridge=0.01)
    filled = jc.impute(scheme, pd.DataFrame(np.where(SEEN, VALUES, np.nan)), context=shuffled)
    wanted = np.where(SEEN, VALUES, codes[:, :1] + codes[:, 1:] * TIMES)
    assert_allclose(filled, wanted, atol=2e-3)


def test_a_row_whose_context_is_not_finite_harms_no_other():
    times = TIMES.copy()
    times[0, 1] = np.nan
    found = jc.encode(LINES, VALUES, context=times)
    assert found.status[0] == jc.Status.NONFINITE_ROW and np.isnan(found.codes[0]).all()
    assert_allclose(found.errors[1:], least_squares()[1][1:], rtol=1e-3)
    with pytest.raises(ValueError, match="row 0 of context is not finite"):
        jc.fit(LINES, VALUES, context=times, key=0)


@pytest.mark.slow
def test_codes_and_errors_have_their_derivatives_in_the_context(random):
    times = TIMES.copy()
    times[0] = np.nan

    def summary(codes, errors):
        return (codes[1:] ** 2).sum() + errors[1:].sum()

    def ours(gain, times):
        scheme = LINES.replace(decoder=jc.decoders.from_function(line, gain))
        found = jc.encode(scheme, VALUES, context=times)
        return summary(found.codes, found.errors)

    in_gain, in_times = jax.jit(jax.grad(ours, (0, 1)))(1.0, times)
    step = 1e-6 * random.normal(size=TIMES.shape)
    ends = [summary(*least_squares(times=TIMES + sign * step)) for sign in (1, -1)]
    assert_allclose(np.sum(in_times * step), (ends[0] - ends[1]) / 2, rtol=5e-3)
    assert_allclose(in_gain, -2 * np.sum(least_squares()[0][1:, 1] ** 2), rtol=5e-3)
    stacked = jax.vmap(lambda times: jc.risk(LINES, VALUES, context=times))
    wanted = [least_squares(times=own)[1].mean() for own in (TIMES, TIMES**2)]
    assert_allclose(stacked(np.stack([TIMES, TIMES**2])), wanted, rtol=1e-3)


def test_a_finite_codebook_is_searched_exactly_in_each_context(random):
    members = np.float32(random.normal(size=(9, 2)))
    scheme = LINES.replace(codebook=jc.sets.Finite(members))
    outputs = members[:, :1] + members[:, 1:] * TIMES[:, None]
    wanted = np.sum((outputs - VALUES[:, None]) ** 2, 2).argmin(1)
    assert_array_equal(jc.encode(scheme, VALUES, context=TIMES).indices, wanted)


@pytest.mark.slow
def test_an_operator_measures_what_is_decoded_in_the_context():
    found = jc.encode(LINES, VALUES[:, :4], context=TIMES, operator=np.eye(POINTS)[:, :4])
    assert_allclose(found.errors, least_squares(VALUES[:, :4], TIMES[:, :4])[1], rtol=1e-3)


class Conditional(nn.Module):
    @nn.compact
    def __call__(self, codes, labels, train):
        assert not train
        return nn.Dense(5)(codes) + nn.Embed(3, 5)(labels)


@pytest.mark.slow
def test_a_conditional_module_is_trained_by_fit_and_by_steps(random):
    labels = np.arange(300) % 3
    rows = random.normal(size=(3, 5))[labels] + random.normal(size=(300, 1)) * np.arange(5) / 4
    variables = Conditional().init(jax.random.key(0), np.zeros((1, 1)), labels[:1], False)
    scheme = jc.Scheme(jc.sets.Ball(1), jc.decoders.from_flax(Conditional(), variables))
    seen = []
    fit = jc.fit(scheme, lambda: [rows], context=labels, key=0, steps=600, callback=seen.append)
    assert fit.risk < 0.01 * rows.var(0).sum()
    assert_allclose(jc.risk(fit.scheme, rows, context=labels), fit.risk, rtol=0.01)
    assert type(seen[0].scheme.decoder) is type(fit.scheme.decoder) is type(scheme.decoder)

    def step(state, _):
        which = state.batch
        return jc.training.step(state, jnp.asarray(rows)[which], which, context=which % 3)

    state = jc.training.init(scheme, rows, context=labels, key=0, steps=600)
    state = pickle.loads(pickle.dumps(jax.lax.scan(step, state, length=600)[0]))
    assert jc.risk(state.scheme, rows, context=labels) < 0.01 * rows.var(0).sum()


@pytest.mark.slow
@pytest.mark.parametrize("loss", [None, jc.losses.Huber(10.0)], ids=["squared", "huber"])
def test_held_out_certificates_measure_each_row_in_its_context(loss):
    scheme, errors = LINES.replace(loss=loss), least_squares()[1]
    found = jc.certify(scheme, VALUES, context=TIMES, domain=jc.sets.Box(POINTS, -4, 4))
    assert_allclose(found.empirical, errors.mean(), rtol=1e-3)
    assert_allclose(found.trivial, POINTS * 8**2, rtol=1e-4)
    assert found.changed and found.empirical < found.upper < found.trivial
    assert abs(jc.decode(found.scheme, [0.0, 9.0], context=np.ones(POINTS))).max() == 4
    threshold = jc.error_threshold(scheme, VALUES, context=TIMES, coverage=0.8)
    assert_allclose(threshold, np.sort(errors)[32], rtol=5e-3)
    tail = jc.certify_tail(scheme, VALUES, np.median(errors), context=TIMES)
    assert tail.empirical == 0.5


class OwnSolver(jc.solvers.Solver):
    prepare = solve = None


PLAIN = jc.Scheme(jc.sets.Ball(2), jc.decoders.Linear(np.ones((2, POINTS))))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jc.encode(LINES, VALUES), "takes a context beside the code"),
        (lambda: jc.decode(LINES, np.zeros(2)), "takes a context beside the code"),
        (lambda: jc.fit(LINES, VALUES, key=0), "takes a context beside the code"),
        (lambda: jc.prepare(LINES, key=0), "takes a context beside the code"),
        (lambda: jc.encode(PLAIN, VALUES, context=TIMES), "takes a code alone"),
        (lambda: jc.encode(LINES, VALUES, context=TIMES[1:]), r"context must have shape \(40,"),
        (lambda: jc.encode(LINES, VALUES, context=TIMES[:, 1:]), r"context is float\[5\]"),
        (lambda: jc.encode(LINES, VALUES, context={"t": TIMES}), r"context is \{t: float\[6\]"),
        (lambda: jc.encode(LINES, VALUES, context=3.0), "leading axis of rows"),
        (lambda: jc.encode(LINES, VALUES, context=1.7e9 + np.float64(TIMES)), "offset"),
        (
            lambda: jc.encode(LINES, VALUES, context=np.c_[1.7e9 + np.arange(ROWS), TIMES[:, 1:]]),
            "offset",
        ),
        (lambda: jc.encode(LINES, VALUES, context=np.full(TIMES.shape, 2**40)), "offset"),
        (lambda: jc.encode(LINES, VALUES, context=TIMES, solver=OwnSolver()), "takes no context"),
    ],
)
def test_a_missing_or_misshapen_context_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.usefixtures("x64")
def test_float32_rows_do_not_round_a_float64_context_unnoticed():
    with pytest.raises(ValueError, match="offset"):
        jc.encode(LINES, VALUES, context=1.7e9 + np.float64(TIMES))
