"""Neural fields: their derivatives, their memory, and what they learn."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal

import jaxcode as jc
from jaxcode.decoders import _field


def untrained(dim=2, channels=None):
    field = jc.decoders.Field(3, dim, key=0, channels=channels, hidden=(8, 8))
    return jc.Scheme(jc.sets.Ball(3), field, prior=jc.Prior(0.01))


def discs(random, rows, count):
    """Signed distances to discs, at points in units that are far from 0 and 1."""
    points = random.uniform(-1, 1, (rows, count, 2))
    centres, radii = random.uniform(-0.3, 0.3, (rows, 1, 2)), random.uniform(0.3, 0.6, (rows, 1))
    return np.linalg.norm(points - centres, axis=2) - radii, 50 * points + 300


def test_the_features_are_sines():
    turns = np.linspace(-20, 20, 9001, dtype=np.float32)
    assert_allclose(_field._sine(turns), np.sin(2 * np.pi * np.float64(turns)), atol=1.2e-5)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("channels", [2, None, 5])
def test_the_derivatives_are_those_of_the_plain_network(channels, monkeypatch, random):
    field = untrained(channels=channels).decoder
    code, points = np.float32([0.1, -0.2, 0.3]), np.float32(random.normal(size=(5, 2)))

    def total(field, code, points):
        return jnp.sum(field(code, points) ** 2)

    def derivatives():
        every = jax.jacfwd(field), jax.hessian(total, 1), jax.grad(total, (0, 1, 2))
        return every[0](code, points), every[1](field, code, points), every[2](field, code, points)

    ours = jax.jit(lambda: derivatives())()
    monkeypatch.setattr(_field, "_network", _field._outputs)
    close = functools.partial(assert_allclose, rtol=1e-3, atol=1e-5)
    jax.tree.map(close, ours, jax.jit(lambda: derivatives())())


@pytest.mark.slow
def test_a_million_points_stay_within_the_working_memory():
    scheme = jc.Scheme(jc.sets.Ball(4), jc.decoders.Field(4, 3, key=0), prior=jc.Prior(0.01))
    values, points = (jax.ShapeDtypeStruct((2, 10**6, *axis), "f") for axis in ((), (3,)))
    encode = jax.jit(functools.partial(jc.encode, prior=True))
    with jc.working_memory(400e6):
        compiled = encode.lower(scheme, values, context=points).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 400e6


def test_many_points_are_decoded_in_blocks_as_few_are(random):
    scheme, points = untrained(), random.normal(size=(2500, 2))
    whole = jc.decode(scheme, np.ones(3) / 4, context=points)
    assert_allclose(whole[-9:], jc.decode(scheme, np.ones(3) / 4, context=points[-9:]), atol=1e-6)


def test_a_field_is_saved_and_pickled(tmp_path, random):
    scheme, points = untrained(channels=2), random.normal(size=(9, 2))
    jc.save(scheme, tmp_path / "field")
    wanted = jc.decode(scheme, np.ones((1, 3)), context=points)
    for copy in jc.load(tmp_path / "field"), pickle.loads(pickle.dumps(scheme)):
        assert_array_equal(jc.decode(copy, np.ones((1, 3)), context=points), wanted)
    assert "Field(k=3, dim=2, channels=2, hidden=(8, 8))" in repr(scheme)


def test_a_plot_shows_a_field_over_its_own_range(random):
    codes, scheme = np.float32(random.normal(size=(2, 3)) / 4), untrained(1)
    x, y = jc.plot.field(scheme, codes, ax=Figure().subplots()).lines[1].get_data()
    assert (x[0], x[-1]) == (-1, 1)
    assert_allclose(y, jc.decode(scheme, codes, context=x[:, None])[1], atol=1e-6)
    assert len(jc.plot.field(untrained(), codes, ax=Figure().subplots()).images) == 1
    with pytest.raises(ValueError, match="one or two dimensions"):
        jc.plot.field(untrained(3), codes)


def test_a_plot_shows_the_channel_that_is_asked_for(random):
    codes = np.float32(random.normal(size=(1, 3)) / 4)
    line, plane = untrained(1, 2), untrained(2, 2)
    (curve,) = jc.plot.field(line, codes, channel=1, ax=Figure().subplots()).lines
    x, y = curve.get_data()
    assert_allclose(y, jc.decode(line, codes, context=x[:, None])[0, :, 1], atol=1e-6)
    assert len(jc.plot.field(plane, codes, channel=0, ax=Figure().subplots()).images) == 1
    for channel, message in (None, "choose one with channel="), (2, "under the field's 2"):
        with pytest.raises(ValueError, match=message):
            jc.plot.field(plane, codes, channel=channel)


@pytest.mark.slow
def test_ragged_rows_with_channels_are_learned_and_rebuilt_at_new_points(random):
    distances, points = discs(random, 200, 150)
    values = np.stack([1000 + 10 * distances, 5 * distances**2], -1)
    seen = np.arange(150) < random.integers(20, 140, (200, 1))
    padded = [np.where(seen[..., None], own, np.nan)[:160] for own in (values, points)]
    fit = jc.neural_field(
        padded[0], 4, points=padded[1], mask=seen[:160], key=0, hidden=(32, 32), steps=800
    )
    measured = jc.risk(fit.scheme, padded[0], context=padded[1], mask=seen[:160])
    assert_allclose(fit.risk, measured, rtol=0.01)
    found = jc.posterior(fit.scheme, values[160:, :12], context=points[160:, :12], key=0, draws=16)
    low, high = np.array(found.interval(context=points[160:]))
    errors = np.std((low + high) / 2 - values[160:], (0, 1)) / np.std(values, (0, 1))
    assert (errors < [0.1, 0.2]).all()
    assert 0.82 < np.mean((low < values[160:]) & (values[160:] < high)) < 0.97


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        (((4, 6), (4, 6)), r"pass points\[..., None\]"),
        (((6, 6), (6, 6)), r"pass points\[..., None\]"),
        (((4, 6), (4, 5, 2)), r"points must have shape \(4, 6, dim\)"),
        (((4,), (4, 1)), "values must have shape"),
    ],
)
def test_points_that_do_not_match_are_refused(shapes, message):
    with pytest.raises(ValueError, match=message):
        jc.neural_field(np.ones(shapes[0]), 2, points=np.ones(shapes[1]), key=0)


def test_a_fields_context_must_be_its_points():
    with pytest.raises(ValueError, match=r"of shape \(rows, m, 2\)"):
        jc.encode(untrained(), np.ones((4, 6)), context=np.ones((4, 6, 3)))
