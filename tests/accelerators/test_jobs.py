"""Every public job under an accelerator's profile: its result, and its kernels for CUDA and TPU."""

import re

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxcode as jc
from jaxcode import sets
from jaxcode._core import compilation, device
from jaxcode.decoders import Blockwise, Conv, Linear
from tests.examples import SETS, network, normal

PARTS = np.abs(normal(3, 6, seed=2))
ROWS = np.abs(normal(200, 3)) @ PARTS + 0.3 * np.abs(normal(200, 6, seed=1))
WIDE = np.abs(normal(200, 16))
MASK = normal(200, 6, seed=3) > -1
BOX = sets.Box(6, 0, 30)


def linear(name, **options):
    return lambda z: jc.risk(jc.Scheme(SETS[name], Linear(PARTS)), z, **options)


def searched(name):
    return lambda z: jc.risk(network().replace(codebook=SETS[name]), z)


def centres():
    return jc.Scheme(sets.Basis(8), Linear(1.01 * ROWS[:8]))


def convolutional():
    return jc.Scheme(sets.Ball(2), Conv(2, (6,), key=0, channels=2))


def laws(z):
    scheme = jc.pca(z, 2).scheme
    drawn = jc.transport.smooth_law(scheme, z, key=0, components=1).sample(1, 200)
    return jc.transport.nearest_law(scheme, z).risk, drawn.mean()


def training_steps(z):
    state = jc.training.init(network().replace(starts=z[:9, :3]), z, key=0)
    return jc.training.step(state, z[state.batch], state.batch)[1]


def field(z):
    values, points = np.tile(z[:30], 24), jax.device_put(normal(30, 144, 1))
    scheme = jc.neural_field(values, 2, points=points, key=0, hidden=(8,), steps=20).scheme
    drawn = jc.posterior(scheme, values[:2], context=points[:2], key=0, draws=2)
    return drawn.interval()[1].mean()


def quantized(method):
    return lambda z: jc.quantizer(z, 2, key=0, method=method, effort="fast").history[-1]


def search(z):
    scheme = jc.Scheme(sets.Product(*[sets.Basis(8)] * 2), Blockwise(1.01 * ROWS[:8], 2))
    packed = jc.compress(scheme, z)
    found = jc.search(scheme, packed, z[:20], 3)
    return found.scores.mean(), jc.decompress(scheme, packed).mean()


def index(z):
    scheme = jc.quantizer(ROWS, 2, key=0, method="trellis", effort="fast").scheme
    found = jc.Index(scheme, np.tile(jc.compress(scheme, z), (21, 1)))
    return found.search(z[:1] + 1, 3).scores.mean()


def layers(z):
    state = jc.training.update_centres(jc.training.init_centres(centres()), z)
    steps = jc.dictionary(z, 3, key=0, nonzeros=2, nonnegative=True, steps=60).risk
    return jc.layer(state.scheme, z).errors.mean(), steps


def distance(p):
    return lambda z: jc.transport.wasserstein(z[:120], z[120:], p=p).estimate


# For each job, how far the two profiles may differ. Learners may end in another local minimum.
EXACT, SEARCHED, LEARNED = 1e-3, 1e-2, 3e-2
JOBS = {
    **{name: (linear(name), EXACT) for name in ("ball", "l1", "sparse", "finite product")},
    "mask": (linear("simplex", mask=MASK), EXACT),
    **{f"network on {name}": (searched(name), SEARCHED) for name in ("ball", "box", "simplex")},
    "decode": (lambda z: jc.decode(convolutional(), z[:, :2]).mean(), EXACT),
    "prepare": (lambda z: jc.risk(jc.prepare(network(), z, key=0), z), SEARCHED),
    "kmeans": (lambda z: jc.kmeans(z, 3, key=0, weights=np.arange(200) % 3).risk, LEARNED),
    "cosine": (lambda z: jc.kmeans(z, 3, key=0, metric="cosine").risk, LEARNED),
    "pca": (lambda z: jc.pca(z, 2).risk, EXACT),
    "pca with a mask": (lambda z: jc.pca(z, 2, mask=MASK).risk, SEARCHED),
    "nmf": (lambda z: jc.nmf(WIDE, 10, key=0).risk, LEARNED),
    "nmf with a mask": (lambda z: jc.nmf(z, 2, key=0, mask=MASK).risk, LEARNED),
    "poisson": (lambda z: jc.nmf(z, 2, key=0, loss="poisson").risk, LEARNED),
    "huber": (lambda z: jc.pca(z, 2, loss="huber", standardize=True).risk, LEARNED),
    "impute": (lambda z: jc.impute(jc.pca(z, 2).scheme, z, mask=MASK).mean(), EXACT),
    "anomalies": (lambda z: jc.anomaly_scores(jc.pca(z, 2).scheme, z).mean(), EXACT),
    "dictionary": (lambda z: jc.dictionary(WIDE, 10, key=0, radius=3.0).risk, LEARNED),
    "archetypes": (lambda z: jc.archetypes(z, 3, key=0).risk, LEARNED),
    "quantizer": (lambda z: jc.product_quantizer(z, 2, 3, key=0).risk, LEARNED),
    **{
        f"{method} bytes": (quantized(method), LEARNED)
        for method in ("product", "residual", "trellis", "neural")
    },
    "search": (search, EXACT),
    "fit": (
        lambda z: jc.fit(network().replace(starts=z[:9, :3]), z, key=0, steps=40).risk,
        LEARNED,
    ),
    "autodecoder": (lambda z: jc.autodecoder(z, 2, key=0, hidden=(8,), steps=40).risk, LEARNED),
    "field": (field, LEARNED),
    "training": (training_steps, LEARNED),
    "certify": (lambda z: jc.certify(centres(), z, domain=BOX).upper, EXACT),
    "certify_training": (lambda z: jc.certify_training(centres(), z, domain=BOX).upper, SEARCHED),
    "certify_encoding": (
        lambda z: jc.certify_encoding(jc.Scheme(SETS["l1"], Linear(PARTS)), z).upper.mean(),
        EXACT,
    ),
    "certify_transport": (
        lambda z: jc.certify_transport(z[:120], z[120:], domain=BOX).upper,
        SEARCHED,
    ),
    "threshold": (lambda z: jc.error_threshold(centres(), z), EXACT),
    "covering": (lambda z: jc.estimate_covering(z, 2.0).covering, EXACT),
    "wasserstein": (distance(1), SEARCHED),
    "sinkhorn": (lambda z: jc.transport.sinkhorn(z[:120], z[120:]).estimate, EXACT),
    "laws": (laws, LEARNED),
    "distortion": (
        lambda z: jc.rate_distortion.distortion_rate(z[:, :2], 1.0, key=0).estimate,
        LEARNED,
    ),
    "index": (index, LEARNED),
    "layers": (layers, LEARNED),
}
QUICK = "l1", "kmeans", "pca", "nmf"


@pytest.fixture
def programs(monkeypatch):
    """The text of each outermost kernel that is called, as lowered for CUDA and TPU."""
    texts = {}

    def lower(function, arguments, options):
        traced = function.trace(*arguments, **options)
        if traced.jaxpr not in texts:
            texts[traced.jaxpr] = traced.lower(lowering_platforms=("cuda", "tpu")).as_text()

    def watched(function, arguments, options):
        on_accelerator = not (device.profile().shares_host_memory or jax.default_device.value)
        if (
            on_accelerator
            and not compilation.is_traced((arguments, options))
            and not compilation.is_tracing()
        ):
            lower(function, arguments, options)
        return function(*arguments, **options)

    monkeypatch.setattr(compilation, "_run", watched)
    return texts.values()


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in JOBS]
)
def test_a_job_agrees_with_the_cpus_and_lowers_at_full_precision(name, programs):
    job, tolerance = JOBS[name]
    with device.using_profile(device.GPU):
        found = job(jax.device_put(ROWS))
    with device.using_profile(device.CPU):
        assert_allclose(found, job(ROWS), rtol=tolerance)
    assert programs
    for text in programs:
        products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", text)
        assert all("HIGHEST" in line for line in products) and "callback" not in text
