"""Networks: `autodecoder` and `fit` against PCA, and their codes against a polish by SLSQP.

A network is evaluated by its own decoder under JAX's x64, which gives it in float64.
"""

import functools
import warnings
from collections.abc import Callable, Iterator

import jax
import numpy as np
from jaxtyping import Array, Float
from scipy import optimize

import jaxcode as jc
from benchmarks.gauntlet import judge, peers
from benchmarks.gauntlet.judge import Codes, Mask, Residuals, Rows, Verdict, float64
from benchmarks.gauntlet.membership import strays
from benchmarks.gauntlet.optima import Code, Row
from benchmarks.gauntlet.problem import SEEDS, Problem
from benchmarks.gauntlet.tables import STANDARD, STANDARD_TABLES, generator, random_mask, table

K = 4
HELD_OUT_SHARE = 0.25
POLISHED_ROWS = 256
POLISH = {"maxiter": 100, "ftol": 1e-9}
# SLSQP's first step is the gradient. Measuring codes in this unit keeps that step short, so that
# the polish descends in the basin where it starts.
POLISH_UNIT = 0.01


def _flat(scheme: jc.Scheme, code: Float[Array, " k"]) -> Float[Array, " d"]:
    return jc.decode(scheme, code).ravel()


@jax.jit
def _outputs_and_jacobians(scheme: jc.Scheme, codes: Float[Array, "rows k"]) -> tuple[Array, Array]:
    decode = functools.partial(_flat, scheme)
    return jax.vmap(decode)(codes), jax.vmap(jax.jacfwd(decode))(codes)


@jax.jit
@functools.partial(jax.value_and_grad, argnums=1)
def _error_and_gradient(scheme: jc.Scheme, code: Array, row: Array, seen: Array) -> Array:
    return (seen * (_flat(scheme, code) - row) ** 2).sum()


def _residuals(scheme: jc.Scheme, rows: Rows, codes: Codes, mask: Mask = None) -> Residuals:
    rounded = float64(jc.decode(scheme, np.float32(codes)))
    with jax.enable_x64(True):
        outputs, jacobians = map(float64, _outputs_and_jacobians(scheme, codes))
    return judge.nonlinear_residuals(rows, codes, outputs, rounded, jacobians, mask)


def _polish(scheme: jc.Scheme, row: Row, seen: Row, start: Code, error: float) -> Code:
    """A local minimum near `start`, in the scheme's ball."""
    radius = float(scheme.codebook.radius)
    unit = POLISH_UNIT * radius

    def objective(point: Code) -> tuple[float, Code]:
        value, gradient = _error_and_gradient(scheme, unit * point, row, seen)
        return float(value) / error, unit * float64(gradient) / error

    ball = {
        "type": "ineq",
        "fun": lambda point: 1 - POLISH_UNIT**2 * point @ point,
        "jac": lambda point: -2 * POLISH_UNIT**2 * point,
    }
    found = optimize.minimize(
        objective, start / unit, method="SLSQP", jac=True, constraints=ball, options=POLISH
    )
    code = unit * found.x
    code *= radius / max(radius, np.linalg.norm(code))
    return code if objective(code / unit)[0] < 1 else start


def against_polish(scheme: jc.Scheme, rows: Rows, mask: Mask = None, **options: object) -> Verdict:
    """Judge `encode` by what a float64 search from its own codes gains."""
    encoding = jc.encode(scheme, np.float32(rows), mask=mask, **options)
    codes = float64(encoding.codes)
    found = _residuals(scheme, rows, codes, mask)
    seen = np.ones_like(rows) if mask is None else float64(mask)
    with jax.enable_x64(True), warnings.catch_warnings(action="ignore"):
        polish = functools.partial(_polish, jax.device_put(scheme))
        better = np.array(list(map(polish, rows, seen, codes, found.errors)))
    polished = _residuals(scheme, rows, better, mask)
    faults = [
        *strays(scheme.codebook, codes),
        *judge.misreported_errors(encoding.errors, found),
        *judge.false_convergence(encoding.converged, found, polished, judge.NETWORK_SHARE),
    ]
    return judge.compare([found], [polished], judge.NONCONVEX, faults)


def _split(name: str) -> tuple[Rows, Rows]:
    rows = table(name)
    count = int(HELD_OUT_SHARE * len(rows))
    return rows[count:], rows[:count]


def _encoded(scheme: jc.Scheme, rows: Rows) -> tuple[Residuals, list[str]]:
    encoding = jc.encode(scheme, np.float32(rows))
    codes = float64(encoding.codes)
    found = _residuals(scheme, rows, codes)
    return found, strays(scheme.codebook, codes) + judge.misreported_errors(encoding.errors, found)


@functools.cache
def _autodecoder(name: str, k: int) -> jc.Fit:
    return jc.autodecoder(np.float32(_split(name)[0]), k, key=0)


def _against_pca(name: str, k: int) -> Verdict:
    train, held_out = _split(name)
    fit = _autodecoder(name, k)
    found, faults = _encoded(fit.scheme, held_out)
    faults += judge.misreported_risk(fit.risk, _encoded(fit.scheme, train)[0])
    return judge.compare([found], [peers.svd(train, k, held_out)], judge.NO_WORSE, faults)


def _fit_network(name: str) -> Verdict:
    """Gradient training of a network that can imitate any affine map, on its training rows."""
    rows = table(name)
    runs, faults = [], []
    for seed in SEEDS:
        decoder = jc.decoders.MLP([K, 64, rows.shape[1]], key=seed, activation="gelu")
        fit = jc.fit(jc.Scheme(jc.sets.Ball(K), decoder), np.float32(rows), key=seed)
        found, own_faults = _encoded(fit.scheme, rows)
        runs.append(found)
        faults += own_faults + judge.misreported_risk(fit.risk, found)
    return judge.compare(runs, [peers.svd(rows, K)], judge.NONCONVEX, faults)


def _trained(name: str, k: int) -> tuple[jc.Scheme, Rows]:
    return _autodecoder(name, k).scheme, table(name)[:POLISHED_ROWS]


def _untrained(activation: str) -> tuple[jc.Scheme, Rows]:
    """A random network, and noisy outputs of it."""
    decoder = jc.decoders.MLP([K, 32, 32, STANDARD[1]], key=0, activation=activation)
    scheme, rng = jc.Scheme(jc.sets.Ball(K, 3.0), decoder), generator(activation)
    rows = float64(jc.decode(scheme, np.float32(rng.normal(size=(POLISHED_ROWS, K)))))
    return scheme, judge.representable(rows + 0.05 * rows.std(0) * rng.normal(size=rows.shape))


def _search(build: Callable[[], tuple[jc.Scheme, Rows]], manner: str) -> Verdict:
    scheme, rows = build()
    options = {
        "default": {},
        "from-zero": {"init": np.zeros((len(rows), scheme.codebook.dim), np.float32)},
        "masked": {"mask": random_mask(rows)},
        "projected-gradient": {"solver": jc.solvers.ProjectedGradient()},
        "newton": {"solver": jc.solvers.Newton()},
    }
    return against_polish(scheme, rows, **options[manner])


def problems() -> Iterator[Problem]:
    trained = [*((name, K) for name in STANDARD_TABLES), ("digits-raw", 8), ("wide-steep", 16)]
    for name, k in trained:
        yield Problem("autodecoder", f"{name}/k{k}", functools.partial(_against_pca, name, k))

    searched = {
        name: functools.partial(_trained, name, K)
        for name in ("cancer-raw", "cancer-scaled", "camera-raw", "steep")
    }
    searched["digits-raw"] = functools.partial(_trained, "digits-raw", 8)
    for activation in ("tanh", "relu"):
        searched[f"random-{activation}"] = functools.partial(_untrained, activation)
    for manner in ("default", "from-zero"):
        for name, build in searched.items():
            yield Problem("network", f"{manner}/{name}", functools.partial(_search, build, manner))
    for manner in ("masked", "projected-gradient", "newton"):
        for name in ("cancer-scaled", "camera-raw"):
            attempt = functools.partial(_search, searched[name], manner)
            yield Problem("network", f"{manner}/{name}", attempt)

    for name in ("cancer-raw", "cancer-scaled", "camera-raw", "offset"):
        yield Problem("fit-network", f"{name}/k{K}", functools.partial(_fit_network, name))
