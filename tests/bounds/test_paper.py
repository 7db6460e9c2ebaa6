"""The paper's bounds against 40-digit arithmetic, and the counterexamples to its early version."""

import functools
import itertools
import json
import math
import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxcode as jc
from jaxcode import bounds, sets
from jaxcode.bounds import paper
from jaxcode.decoders import MLP, Linear, Norms

mp.mp.dps = 40
VALUES = json.loads((Path(__file__).parents[1] / "data" / "paper_values.json").read_text())
NET = dict(code_norm=1.5, widths=[3, 20, 7], norms=[2.0, 0.7], lipschitz=[1.13, 0.25])
FORMULAS = {
    "wasserstein_rate": dict(dim=5, q=2.5, moment=1.2),
    "wide_net": NET,
    "deep_net": NET,
    "bounded_net": NET | dict(output_norms=[4.0, math.inf]),
    "conv_net": dict(code_norm=1.5, filters=[(3, 2), (5, 5)], channels=[2, 6, 3], norms=[2.0, 0.7]),
}


def exact(name, n, delta, diameter, **own):
    """The theorems as printed, with the corrections, and with no logarithms to avoid overflow."""
    n, delta, diameter = map(mp.mpf, (n, delta, diameter))
    if name == "wasserstein_rate":
        d, q = mp.mpf(own["dim"]), mp.mpf(own["q"])
        t = q * (d - 1) / d
        constant = 18 * d * 2**d * 2**t / (0.5 - 2**-t)
        constant += 6 * d * 2 ** (d / 2) * 2 ** (q / 2) / (1 - 2 ** (1 - q / 2))
        rest = diameter**2 * mp.sqrt(2 * mp.log(1 / delta) / n)
        return constant * diameter * own["moment"] * n ** (-1 / d) + rest
    rest, depth = diameter**2 * mp.sqrt(2 * mp.log(2 / delta) / n), len(own["norms"])
    factors = [mp.mpf(m) * own.get("lipschitz", [1] * depth)[j] for j, m in enumerate(own["norms"])]
    sizes = [a * b for a, b in itertools.pairwise(own.get("widths") or own["channels"])]
    reach = own["code_norm"] * mp.fprod(factors)
    if name in ("deep_net", "conv_net"):
        count = np.dot(sizes, np.prod(own.get("filters", [[1]] * depth), 1))
        root = mp.sqrt(2 * int(count) / n * max(0, mp.log(3 * depth * mp.sqrt(n) * reach)))
        return diameter**2 * root + rest + 4 / mp.sqrt(n)
    reach *= depth
    if name == "bounded_net":
        inputs = [own["code_norm"], *own["output_norms"]]
        reach = sum(inputs[j] * mp.fprod(factors[j:]) for j in range(depth))
    root = mp.sqrt(2 * sum(mp.log(2 * size + 1) for size in sizes) / n)
    return 48 * mp.log(n) * diameter * reach * root + 8 * diameter**2 / mp.sqrt(n) + rest


def ball(p, radius):
    return lambda u: p * jnp.log1p(2 * radius / u)


@pytest.mark.parametrize("double", [False, True])
@pytest.mark.slow_after_first
def test_reference_values(double):
    with jax.enable_x64(double):
        for case in VALUES:
            arguments, wanted = dict(case["arguments"]), case["value"]
            rtol = 1e-6 if double else 1e-3
            if "p" in arguments:
                arguments["log_covering"] = ball(arguments.pop("p"), arguments.pop("radius"))
                rtol = 5e-3
            value = float(getattr(paper, case["function"])(**arguments))
            assert wanted <= value <= (wanted * (1 + rtol) if double or wanted < 3e38 else math.inf)


@pytest.mark.parametrize("name", FORMULAS)
@pytest.mark.parametrize(("double", "rtol"), [(False, 1e-3), (True, 1e-10)])
def test_curves_lie_just_above_the_exact_values(name, double, rtol):
    random = np.random.default_rng(0)
    n = np.append(1, 10 ** random.uniform(0, 45, 49))
    delta, diameter = 10 ** -random.uniform(1e-9, 60, 50), 10 ** random.uniform(-12, 12, 50)
    wanted = np.array([exact(name, *x, **FORMULAS[name]) for x in zip(n, delta, diameter)], float)  # noqa: B905
    with jax.enable_x64(double):
        values = getattr(paper, name)(n=n, delta=delta, diameter=diameter, **FORMULAS[name])
    assert (np.asarray(values) >= wanted).all()
    assert_allclose(values, wanted, rtol=rtol, atol=1e-37)


@pytest.mark.parametrize("name", [*FORMULAS, "chaining"])
def test_transformations_and_ranges(name, x64):
    own = FORMULAS.get(name, dict(log_covering=ball(6, 1.0)))

    def bound(x):
        return getattr(paper, name)(n=x[0], delta=x[1], diameter=x[2], **own)

    point = np.array([1e4, 0.05, 2.0])
    nudged = point + 1e-6 * np.diag(point)
    edges = [[1, 0.05, 2], [9, 0.5, 0], [0.5, 0.05, 2], [9, 0, 2], [9, 1, 2], [9, 0.5, -1]]
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(bound)))(np.vstack([point, nudged, edges]))
    assert_allclose(slopes[0], (values[1:4] - values[0]) / (1e-6 * point), rtol=1e-3)
    assert np.isfinite(values[4:6]).all() and np.isfinite(slopes[4:6]).all()
    assert np.isnan(values[6:]).all()
    for bad, cause in zip(edges[2:], ["n", "delta", "delta", "diameter"], strict=True):
        with pytest.raises(ValueError, match=f"^{cause} must be"):
            bound(bad)


def test_huge_and_zero_constants():
    sample = dict(n=1000, delta=0.05, diameter=1.0)
    for own in (dict(dim=5000, q=2 + 1e-12, moment=3.0), dict(dim=3, q=500.0, moment=1e-20)):
        wanted = mp.log(exact("wasserstein_rate", **sample, **own))
        assert wanted <= float(paper.wasserstein_rate(**sample, **own, log=True)) < wanted * 1.001
    assert paper.wasserstein_rate(**sample, dim=5000, q=3.0, moment=3.0) == np.inf
    for norms in ([1e30, 1e30], [1e60, 1e-60], [0.0, 1e60]):
        own = NET | dict(norms=norms)
        assert_allclose(
            paper.deep_net(**sample, **own), float(exact("deep_net", **sample, **own)), 1e-3
        )


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("wasserstein_rate", dict(dim=2), "dim must be"),
        ("wasserstein_rate", dict(q=2.0), "q must be"),
        ("wide_net", dict(norms=[1.0, 2.0, 3.0]), "one per layer"),
        ("wide_net", dict(norms=[1.0, np.nan]), "norms must be"),
        ("deep_net", dict(widths=[3]), "widths must list"),
        ("conv_net", dict(filters=[(3,)]), "a shape for each"),
        ("chaining", dict(log_covering=3.0), "a function"),
        ("chaining", dict(log_covering=lambda u: math.log(u)), "jax.numpy"),
    ],
)
def test_bad_arguments(name, changes, message):
    with pytest.raises(ValueError, match=message):
        getattr(paper, name)(n=9, delta=0.1, diameter=1.0, **FORMULAS.get(name, {}) | changes)


def test_entropy_integrals_of_every_shape():
    def by_quadrature(n, log_covering, jumps=()):
        cap = mp.sqrt(n) / 6
        places = sorted({0, *jumps, *(mp.mpf(2) ** -j for j in range(45))})
        with mp.workdps(15):
            return mp.quad(lambda u: min(cap, mp.sqrt(log_covering(u))), places, maxdegree=3)

    # Each has a form for JAX and one for mpmath: smooth, tiny, steep, a jump, infinite, and zero.
    cases = [
        (1e9, ball(3, 50.0), lambda u: 3 * mp.log1p(100 / u), ()),
        (1e12, lambda u: jnp.where(u < 1e-7, 9.0, 0), lambda u: 9 * (u < 1e-7), (1e-7,)),
        (1e12, lambda u: 1 / u**2, lambda u: 1 / u**2, (6e-6,)),
        (3600, lambda u: jnp.where(u < 0.3, jnp.inf, 1), lambda u: 1e9 if u < 0.3 else 1, (0.3,)),
    ]
    for n, traced, plain, jumps in cases:
        value = float(paper.entropy_integral(n=n, diameter=2.0, log_covering=traced))
        assert 1 <= value / by_quadrature(n, plain, jumps) <= 1.005
    # The lower limit stays within the upper, so the result is never negative.
    assert 0 <= paper.entropy_integral(n=100, diameter=2.0, log_covering=lambda u: 0 * u) < 1e-30


def test_excess_risk(x64):
    for name, (n, diameter) in itertools.product(
        ["wide_net", "deep_net"], [(50, 2.0), (1e8, 1e-3)]
    ):
        hoeffding = diameter**2 * mp.sqrt(mp.log(2 / 0.1) / (2 * n))
        gap = functools.partial(exact, name, n, diameter=diameter, **NET)
        value = paper.excess_risk(
            getattr(paper, name), n=n, delta=0.1, diameter=diameter, suboptimality=0.25, **NET
        )
        assert_allclose(value, float(min(2 * gap(0.1), gap(0.05) + hoeffding) + 0.25), 1e-10)


def test_equation_3_3_was_too_small():
    # [-1, 1] needs 8 intervals of radius 1/8, and the printed bound allows 7.17.
    assert 64 * math.log1p(2 / 64) < math.log(8) <= bounds.maurey_covering(1 / 8, dim=1)


def test_theorem_4_5_lacked_a_diameter():
    # A clipped layer holds 1,000 vertices of a cube of side 1e6, and misses fresh ones by this.
    n, side = 1000, 1e6
    diameter, gap = side * n**0.5, (0.5 - math.sqrt(math.log(n) / (2 * n))) * side**2 * n
    layer = dict(code_norm=1.0, widths=[n, n], norms=[side * n * n], lipschitz=[1.0])
    value = paper.bounded_net(n=n, delta=0.05, diameter=diameter, output_norms=diameter, **layer)
    rest = diameter**2 * (8 + math.sqrt(2 * math.log(40))) / n**0.5
    assert (float(value) - rest) / diameter + rest < gap < value


def test_theorem_4_2_had_the_root_of_a_negative_number():
    layer = dict(code_norm=1e-3, widths=[2, 5], norms=[1.0], lipschitz=[1.0])
    assert math.log(3 * 100 * 1e-3) < 0
    value = paper.deep_net(n=1e4, delta=0.05, diameter=1e-3, **layer)
    assert_allclose(value, 1e-6 * math.sqrt(2e-4 * math.log(40)) + 0.04, 1e-4)


def test_theorem_3_2_needs_outputs_in_the_domain():
    # For a fair coin and the constant 1000, every sample of 101 has a gap of at least 9.9.
    rows = (np.arange(101) % 2)[:, None]
    far = jc.Scheme(sets.Basis(1), Linear([[1000.0]]))
    gap = abs(float(jc.risk(far, rows)) - (1000**2 + 999**2) / 2)
    assert paper.chaining(n=101, delta=0.05, diameter=1.0, log_covering=lambda u: 0 * u) < 9 < gap
    assert all("domain" in line.objection for line in jc.paper_bounds(far, rows).values())


def test_the_printed_proof_of_theorem_3_2_integrates_from_below_alpha():
    alpha = 0.2
    assert 2.0 ** (-math.ceil(math.log2(1 / (2 * alpha))) - 1) < alpha
    # So the theorem keeps 96, and not the 48 that this step would give.
    own = dict(n=1e6, diameter=1.0, log_covering=ball(6, 1.0))
    rest = paper.chaining(delta=0.05, **own) - math.sqrt(2e-6 * math.log(40))
    assert_allclose(rest * 1000 / paper.entropy_integral(**own), 96, 1e-3)


def test_a_fractional_stride_in_equation_4_8_is_no_transposed_convolution():
    signal = {1: 1.0, 2: 1.0, 3: 1.0}
    printed = [sum(signal.get(t + i / 2 - 1, 0) for t in (1, 2, 3)) for i in range(6)]
    step = jc.decoders.ConvLayer(1, 3, 2, transposed=True)
    ours = step._convolve({"kernel": jnp.ones((3, 1, 1))}, jnp.ones((3, 1)))
    assert printed[1::2] == [0, 0, 0] and (ours > 0).all()


def test_equation_4_9_needs_zero_padding():
    # The filter (1, 0, 0) has norm 1. With edge padding it would copy the first entry.
    spike, step = np.eye(5, 1, dtype="f"), jc.decoders.ConvLayer(1)
    assert np.linalg.norm(np.pad(spike[:, 0], 1, "edge")[:5]) > 1.41
    assert (
        np.linalg.norm(step._convolve({"kernel": np.eye(3, 1, dtype="f")[..., None]}, spike)) == 1
    )


ROWS = np.random.default_rng(0).random((50, 3)).astype("f")


@pytest.mark.slow
def test_a_table_evaluates_the_theorems_for_the_budget():
    network = MLP([2, 4, 3], key=0, activation="tanh", bias=False)
    scheme, budget = (
        jc.Scheme(sets.Ball(2, 1.5), network, sets.Box(3)),
        Norms(l1=[9, 8], spectral=3),
    )
    table = jc.paper_bounds(scheme, ROWS, budget=budget, delta=0.1)
    own = dict(code_norm=1.5, widths=[2, 4, 3], output_norms=[2.0, math.inf])
    for name, norms in dict(wide_net=[9, 8], bounded_net=[9, 8], deep_net=[3, 3]).items():
        wanted = exact(name, 50, 0.1, 3**0.5, norms=norms, **own)
        assert wanted <= table[name].gap <= wanted * 1.0001 and table[name].vacuous
        assert_allclose(table[name].trivial, 3, 1e-4)
    # The moment is the domain's, and so above the rows'.
    orders = 2 + np.geomspace(0.01, 3, 50)
    least = min(
        exact("wasserstein_rate", 50, 0.1, 3**0.5, dim=3, q=q, moment=3**0.5) for q in orders
    )
    assert_allclose(table["wasserstein_rate"].gap, float(least), 1e-3)
    assert table["conv_net"].objection == "needs a convolutional decoder"
    assert_allclose(table.empirical, jc.risk(scheme, ROWS), 1e-5)
    assert "vacuous" in str(table)

    free = jc.paper_bounds(scheme, ROWS, delta=0.1)["deep_net"]
    read = np.asarray(network.norms.spectral, float)
    low, high = (
        exact("deep_net", 50, free.delta, 3**0.5, norms=read * r, **own) for r in (1, 1.19)
    )
    assert free.delta <= 0.1 / 4 and low <= free.gap <= high
    with pytest.raises(ValueError, match="layer 0 is outside the budget"):
        jc.paper_bounds(scheme, ROWS, budget=Norms(spectral=0.999 * read))
    with pytest.raises(ValueError, match="row 0 of train lies outside"):
        jc.paper_bounds(scheme, ROWS + 1)


@pytest.mark.parametrize(
    ("decoder", "broken"),
    [
        (MLP([2, 4, 3], key=0), dict(wide_net="biases", bounded_net="biases")),
        (MLP([2, 4, 3], key=0, bias=False), dict(bounded_net="bounded")),
        (MLP([2, 4, 3], key=0, bias=False, activation="sigmoid"), dict(wide_net="0 at 0")),
        (MLP([2, 4, 3], key=0).replace(shift=np.ones(3, "f")), dict(chaining="shift")),
        (
            jc.decoders.from_function(lambda _, h: h[jnp.array([0, 1, 1])]),
            dict(chaining="built-in"),
        ),
    ],
)
@pytest.mark.slow_after_first
def test_a_table_names_the_broken_assumption(decoder, broken, monkeypatch):
    monkeypatch.setattr("jaxcode._certificates.paper_table._by_chaining", lambda *_: 1.0)
    table = jc.paper_bounds(jc.Scheme(sets.Finite(np.eye(2)), decoder, sets.Box(3)), ROWS)
    assert table["wasserstein_rate"].gap > 0
    for name, cause in broken.items():
        assert cause in table[name].objection and table[name].gap is None and table[name].vacuous


def test_radii_past_the_float_type_spoil_neither_value_nor_gradient():
    def integral(scale):
        return paper.entropy_integral(n=1e6, diameter=2.0, log_covering=lambda u: scale**2 / u**2)

    # The integral is s (1 + log(cap / s)), for the cap sqrt(n) / 6.
    assert_allclose(jax.jit(jax.grad(integral))(0.5), math.log(1000 / 6 / 0.5), 1e-2)

    def printed(u):
        return jnp.ceil(1 / u**2) * jnp.log1p(200 * u**2)

    assert 1 < paper.entropy_integral(n=1e6, diameter=2.0, log_covering=printed) < 200**0.5
    assert paper.entropy_integral(n=1e6, diameter=1e39, log_covering=ball(2, 1e38)) == np.inf


def test_a_table_gives_its_class_and_other_sizes():
    scheme = jc.Scheme(sets.Ball(2), MLP([2, 4, 3], key=0, bias=False), sets.Box(3))
    table = pickle.loads(pickle.dumps(jc.paper_bounds(scheme, ROWS[:50])))
    larger = table.at(n=len(ROWS))
    assert dict(larger) == dict(jc.paper_bounds(scheme, ROWS)) and larger.n == len(ROWS)
    huge = table.at(n=1e9)
    line = huge["chaining"]
    sample = {"n": 1e9, "delta": line.delta, "diameter": table.diameter}
    assert_allclose(paper.chaining(**sample, log_covering=table.log_covering), line.gap, 1e-2)
    assert jc.bounds.uniform_gap(**sample, log_covering=table.log_covering) < line.gap
    assert "only the integral's cap" in repr(table) and "integral's cap" not in repr(huge)
    with pytest.raises(ValueError, match="needs a declared domain"):
        _ = jc.paper_bounds(scheme.replace(domain=None), ROWS).log_covering
