"""Convolutional and shallow decoders, every decoder's norms, and training within a budget."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from numpy.testing import assert_allclose
from scipy import optimize

import jaxcode as jc
from jaxcode import sets
from jaxcode.decoders import ACTIVATIONS, MLP, Blockwise, Conv, ConvLayer, Linear, Norms, Shallow
from jaxcode.decoders._budget import limits_of, project
from jaxcode.decoders._norms import per_layer
from tests.examples import assert_same_tree, normal


def single(step, extent, kernel, **options):
    """A decoder that is one convolution of its code, with this kernel and no bias."""
    extent = step._needs(step._result(extent))
    shape, channels = (*step._result(extent), step.channels), kernel.shape[-2]
    options |= dict(plan=[step], dense=False, spatial=len(extent), channels=channels, bias=False)
    decoder = Conv(int(np.prod(extent)) * channels, shape, key=0, **options)
    return decoder.replace(layers=({"kernel": kernel},))


def matrix_of(decoder):
    return np.asarray(jax.jit(jax.vmap(decoder))(np.eye(decoder.code_dim, dtype="f")), float)


def random_layer(seed):
    random = np.random.default_rng(seed)
    axes = 1 + seed % 3
    size, stride = (tuple(random.integers(1, top, axes).tolist()) for top in (7 - axes, 4))
    inputs, outputs = random.integers(1, 4, 2).tolist()
    kernel = normal(*size, inputs, outputs, seed=seed)
    step = ConvLayer(outputs, size, stride, transposed=seed % 2)
    return step, (9, 5, 3)[axes - 1 : axes] * axes, [kernel, abs(kernel), kernel**7][seed // 6 % 3]


@pytest.mark.parametrize("seed", range(18))
@pytest.mark.slow_after_first
def test_a_convolution_is_flaxs_and_its_norms_bound_its_matrix(seed):
    step, extent, kernel = random_layer(seed)
    decoder = single(step, extent, kernel)
    kind = linen.ConvTranspose if step.transposed else linen.Conv
    module = kind(step.channels, step.size, step.stride, use_bias=False)
    units = np.eye(decoder.code_dim, dtype="f").reshape(-1, *decoder.grid)
    wanted = jax.jit(module.apply)({"params": decoder.layers[0]}, units)
    matrix = matrix_of(decoder)
    assert_allclose(matrix, wanted, atol=1e-6 * abs(kernel).max())

    matrix, norms = matrix.reshape(len(matrix), -1), jax.device_get(decoder.norms)
    assert np.linalg.norm(matrix, 2) <= norms.spectral[0] <= norms.filters[0] * 1.0001
    assert abs(matrix).sum() <= norms.l1[0]
    filters = abs(kernel).reshape(-1, step.channels).sum(0, dtype=float)
    assert np.linalg.norm(filters) <= norms.filters[0] <= np.linalg.norm(filters) * 1.0001


def test_the_convolution_bounds_are_sharp():
    ones = single(ConvLayer(1), (32,), np.ones((3, 1, 1), "f"))
    assert 2.991 <= ones.lipschitz <= 3.001
    # With a window for each position, the bound is that of the dense matrix.
    kernel = normal(2, 2, 5, 3)
    blocks = single(ConvLayer(3, 2, 2, transposed=True), (2, 2), kernel)
    assert_allclose(blocks.lipschitz, np.linalg.norm(matrix_of(blocks).reshape(20, -1), 2), 1e-4)


@pytest.mark.parametrize(
    ("settings", "axes", "factor"),
    [
        (dict(pool="max", window=3, pool_stride=2), 1, 2**0.5),
        (dict(pool="max", window=3, pool_stride=2), 2, 2.0),
        (dict(pool="max"), 3, 1.0),
        (dict(pool="average"), 2, 0.5),
        (dict(pool="average", window=3, pool_stride=1), 1, 1.0),
        (dict(upsample=3), 2, 3.0),
    ],
)
def test_pooling_and_upsampling_have_their_factors(settings, axes, factor):
    step = ConvLayer(1, 1, **settings)
    decoder = single(step, (5,) * axes, np.ones((1,) * (axes + 2), "f"))
    assert_allclose(decoder.gains, [factor])
    # The paper's Remark 4.2 gives max pooling the constant 1, which a spike refutes.
    moves = np.vstack([np.eye(decoder.code_dim), np.ones(decoder.code_dim)]).astype("f")
    outputs = np.asarray(jax.jit(jax.vmap(decoder))(moves)).reshape(len(moves), -1)
    stretch = np.max(np.linalg.norm(outputs, axis=1) / np.linalg.norm(moves, axis=1))
    assert (0.75 if factor == 1 else 0.999) * factor <= stretch <= decoder.lipschitz


@pytest.mark.parametrize(
    ("shape", "spatial", "axes"),
    [
        ((1,), None, 1),
        ((101,), None, 1),
        ((50, 3), None, 1),
        ((28, 28), None, 2),
        ((27, 5, 3), None, 2),
        ((9, 9, 8), 2, 2),
        ((7, 9, 11), None, 3),
        ((5, 6, 7, 8), None, 3),
    ],
)
def test_one_call_suits_any_row_shape(shape, spatial, axes):
    decoder = jax.eval_shape(lambda: Conv(4, shape, key=0, spatial=spatial))
    assert len(decoder.grid) == axes + 1
    assert jax.eval_shape(Conv.__call__, decoder, jnp.zeros(4)).shape == shape


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_state_the_truth(name, x64):
    function, lipschitz, at_zero, (low, high) = ACTIVATIONS[name]
    x = np.linspace(-30, 30, 600_001)
    y = np.asarray(function(jnp.asarray(x)))
    assert 0.995 * lipschitz < np.max(abs(np.diff(y) / np.diff(x))) <= lipschitz + 1e-9
    assert function(jnp.zeros(1))[0] == at_zero
    assert low <= y.min() and y.max() <= high


DECODERS = {
    "linear": Linear(normal(4, 6), normal(6)),
    "blockwise": Blockwise(normal(2, 7), 2),
    "mlp": MLP([4, 9, 6], key=0, activation="gelu").replace(scale=3 * normal(6)),
    "shallow": Shallow(4, 6, 3, key=0, activation="tanh"),
    "conv": Conv(
        4, (5,), key=0, channels=2, plan=[ConvLayer(2, upsample=3), ConvLayer(1, pool="max")]
    ),
}


@pytest.mark.parametrize("decoder", DECODERS.values(), ids=DECODERS)
def test_no_jacobian_is_above_the_lipschitz_bound(decoder):
    codes = normal(200, 4) * np.geomspace(0.01, 3, 200, dtype="f")[:, None]
    jacobians = np.asarray(jax.jit(jax.vmap(jax.jacobian(decoder)))(codes), float)
    steepest = np.linalg.norm(jacobians, 2, (1, 2)).max()
    assert steepest <= decoder.lipschitz <= 30 * steepest


def test_dense_norms_at_any_scale():
    weight, bias = normal(4, 6).astype(float), normal(6).astype(float)
    filters = np.linalg.norm(abs(weight).sum(0))
    exact = [abs(weight).sum(), np.linalg.norm(weight, 2), filters, np.linalg.norm(bias)]
    for scale in (1, 2.0**-100, 2.0**100, 0):
        norms = np.concatenate(jax.tree.leaves(Linear(scale * weight, scale * bias).norms))
        assert (norms >= np.multiply(exact, scale)).all()
        assert_allclose(norms, np.multiply(exact, scale), rtol=1e-5)
    layers = tuple({"kernel": np.full((1, 1), x, "f")} for x in (1e-30, 1e-30, 1e30, 1e30))
    assert 1 <= MLP([1] * 5, key=0).replace(layers=layers).lipschitz < 1.0001


def test_shallow_is_equation_2_6():
    decoder, code = DECODERS["shallow"], normal(4)
    first = {"kernel": decoder.layers[0]["kernel"], "bias": normal(18)}
    decoder = decoder.replace(layers=(first, {"kernel": normal(3, 1, seed=1)}))
    terms = zip(normal(3, seed=1), np.split(first["kernel"].T, 3), normal(3, 6), strict=True)
    assert_allclose(decoder(code), sum(c * np.tanh(a @ code + b) for c, a, b in terms), atol=1e-6)


def nearest_by_scipy(weight, kind, limit):
    """The projection, with each entry split into a size and the sign that it keeps."""
    size = {"l1": np.sum, "filters": lambda x: np.linalg.norm(x.reshape(weight.shape).sum(0))}[kind]
    found = optimize.minimize(
        lambda x: np.sum((x - abs(weight).ravel()) ** 2),
        np.full(weight.size, 0.01),
        bounds=[(0, None)] * weight.size,
        constraints={"type": "ineq", "fun": lambda x: limit - size(x)},
        options={"ftol": 1e-12},
    )
    return np.sign(weight) * found.x.reshape(weight.shape)


@pytest.mark.parametrize("kind", ["l1", "spectral", "filters"])
def test_a_budget_projects_to_the_nearest_weights(kind):
    def nearest(weight, limit):
        decoder = Linear(weight)
        return jax.jit(project)(decoder, limits_of(Norms(**{kind: limit}), decoder)).weight

    weight = normal(4, 6).astype(float)
    left, values, right = np.linalg.svd(weight, full_matrices=False)
    for limit in (0.2, 2.0):
        clipped = left * np.minimum(values, limit) @ right
        wanted = clipped if kind == "spectral" else nearest_by_scipy(weight, kind, limit)
        assert_allclose(nearest(weight, limit), wanted, atol=2e-5)
    assert_allclose(nearest(weight, 100.0), weight, rtol=1e-6)
    assert not nearest(0 * weight, 1.0).any()
    assert not nearest(weight, 0.0).any()


@pytest.mark.slow
def test_training_stays_in_its_class_and_saves(tmp_path):
    phases = np.random.default_rng(0).uniform(0, 3, (64, 1))
    rows = (0.5 + 0.4 * np.sin(phases + np.arange(9) / 2)).astype("f")
    plan = [ConvLayer(4, 4, 2, transposed=True), ConvLayer(1)]
    decoder = Conv(2, (9,), key=0, plan=plan, channels=4)
    scheme = jc.Scheme(sets.Ball(2), decoder, sets.Box(9))
    budget = Norms(l1=[20.0, None, None], spectral=[4, 2, 2], filters=[None, None, 1.5], bias=2.0)
    limits, seen = per_layer(budget, 3), []
    result = jc.fit(scheme, rows, key=0, budget=budget, steps=600, callback=seen.append)
    for trained, kind in itertools.product([seen[0].scheme, result.scheme], limits):
        assert (getattr(trained.decoder.norms, kind) <= limits[kind]).all()
    assert result.scheme.decoder.norms.filters[2] > 1.4
    assert result.risk < 0.05 * rows.var(0).sum()

    table = jc.paper_bounds(result.scheme, rows, budget=budget)
    assert table["chaining"].delta == 0.05
    for own in (result.scheme, jc.Scheme(sets.Ball(4), DECODERS["shallow"])):
        jc.save(own, tmp_path / "scheme")
        assert_same_tree(jc.load(tmp_path / "scheme"), own)


@pytest.mark.slow
def test_outputs_that_start_outside_the_domain_are_trained_back():
    rows = np.random.default_rng(0).uniform(0.2, 0.8, (64, 1)).astype("f") * np.ones((1, 3), "f")
    scheme = jc.Scheme(sets.Box(1, 0.1, 1), Linear([[1.0, -1.0, -1.0]]), sets.Box(3))
    assert jc.fit(scheme, rows, key=0, steps=300).risk < 1e-4


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Conv(4, (3,) * 5, key=0), "1, 2 or 3 spatial axes"),
        (lambda: Conv(4, (8, 8, 3), key=0, plan=[ConvLayer(2)]), "have 3 channels"),
        (lambda: Conv(4, (8, 8), key=0, plan=[ConvLayer(1, (3, 3, 3))]), "does not suit"),
        (lambda: Conv(5, (8,), key=0, dense=False), "k must be 4"),
        (lambda: Conv(4, (8,), key=0, plan=[]), "plan must list"),
        (lambda: ConvLayer(1, stride=0), "stride must be"),
        (lambda: ConvLayer(1, pool="mean"), "pool must be"),
        (lambda: Shallow(2, 3, 0, key=0), "terms must be"),
        (lambda: Norms(l1=[1.0, -1.0]), "must not be negative"),
        (lambda: limits_of(Norms(l1=[1, 2, 3]), DECODERS["mlp"]), "has 2 layers"),
        (lambda: limits_of([1, 2], DECODERS["mlp"]), "budget must be like"),
        (lambda: jc.decoders.from_function(lambda _, h: h).norms, "your own code"),
    ],
)
def test_bad_arguments(build, message):
    with pytest.raises(ValueError, match=message):
        build()
