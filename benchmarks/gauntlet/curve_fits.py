"""Classical curve fits, against SciPy's `least_squares` from the same start in the same box."""

import functools
import warnings
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float
from scipy import optimize

import jaxcode as jc
from benchmarks.gauntlet import judge
from benchmarks.gauntlet.judge import Codes, Residuals, Rows, Verdict, float64, representable
from benchmarks.gauntlet.membership import strays
from benchmarks.gauntlet.models import MANY_BASINS, MODELS, Model
from benchmarks.gauntlet.optima import Code
from benchmarks.gauntlet.problem import SEEDS, Problem
from benchmarks.gauntlet.tables import generator

ROWS = 12
SPREAD = 0.01  # How much the rows' parameters vary, relatively.
BOXES = {"tight": 2.0, "generous": 100.0}  # How many times the parameters' size a box reaches.
SCATTERED_ROWS = 100
WRONG_BASINS = 0.05  # The share of them that may end with twice the best error.
COMPLEX_STEP = 1e-30
POLISH = {"x_scale": "jac", "ftol": 1e-12, "xtol": 1e-14, "gtol": None, "max_nfev": 300}


def _box(model: Model, reach: float) -> tuple[Code, Code]:
    """A box around the start and the solution. A parameter that has one sign in both keeps it."""
    low, high = np.sort([model.start, model.solution], 0).astype(float)
    size = np.maximum(-low, high)
    size[size == 0] = 1
    lower = np.where(low > 0, low / reach, np.where(low == 0, -size / reach, -size * reach))
    upper = np.where(high < 0, high / reach, size * reach)
    return representable(lower), representable(upper)


def _simulate(name: str, seed: int) -> Rows:
    model, rng = MODELS[name], generator(name, seed)
    codes = model.solution * (1 + SPREAD * rng.normal(size=(ROWS, len(model.solution))))
    rows = np.array([model(np, code) for code in codes])
    return representable(rows + model.noise * rng.normal(size=rows.shape))


def _jacobian(model: Model, code: Code) -> Float[np.ndarray, "d k"]:
    """By complex steps, which subtract nothing and so are exact to rounding."""
    moved = code + 1j * COMPLEX_STEP * np.eye(len(code))
    return np.nan_to_num([model(np, point).imag / COMPLEX_STEP for point in moved]).T


def _residuals(model: Model, rows: Rows, codes: Codes) -> Residuals:
    with np.errstate(all="ignore"):
        outputs = np.array([model(np, code) for code in codes])
        rounded = np.array([model(np, code) for code in np.float32(codes)])
        jacobians = np.array([_jacobian(model, code) for code in codes])
        return judge.nonlinear_residuals(rows, codes, outputs, rounded, jacobians)


def _least_squares(
    model: Model, rows: Rows, starts: Codes, box: tuple[Code, Code], **options: Any
) -> Residuals:
    def solve(row: np.ndarray, start: Code) -> Code:
        gaps = lambda code: model(np, code) - row
        jacobian = functools.partial(_jacobian, model)
        return optimize.least_squares(gaps, np.clip(start, *box), jacobian, box, **options).x

    with warnings.catch_warnings(action="ignore"):  # Trial steps may overflow.
        return _residuals(model, rows, np.array(list(map(solve, rows, starts))))


@functools.cache
def _decoder(model: Model) -> jc.decoders.Decoder:
    """One decoder for both of a model's boxes, so that it is compiled once."""
    return jc.decoders.from_function(lambda _, code: model(jnp, code))


def _attempt(name: str, reach: float) -> Verdict:
    model = MODELS[name]
    box = _box(model, reach)
    scheme = jc.Scheme(jc.sets.Box(len(model.start), *np.float32(box)), _decoder(model))
    starts = np.tile(representable(model.start), (ROWS, 1))
    ours, theirs, polished, converged, faults = [], [], [], [], []
    for seed in SEEDS:
        rows = _simulate(name, seed)
        encoding = jc.encode(scheme, np.float32(rows), init=np.float32(starts))
        codes = float64(encoding.codes)
        found = _residuals(model, rows, codes)
        polished.append(_least_squares(model, rows, codes, box, **POLISH))
        converged.append(encoding.converged)
        faults += strays(scheme.codebook, codes)
        faults += judge.misreported_errors(encoding.errors, found)
        ours.append(found)
        theirs.append(_least_squares(model, rows, starts, box))
    joined = lambda runs: Residuals(*np.concatenate(runs, axis=1))
    faults += judge.false_convergence(np.concatenate(converged), joined(ours), joined(polished))
    return judge.compare(ours, theirs, judge.NONCONVEX, faults)


def _from_no_start(name: str) -> Verdict:
    """Rows from all over a box with many basins, against SciPy from each row's true parameters."""
    model, low, high = MANY_BASINS[name]
    box, rng = (representable(low), representable(high)), generator(name)
    scheme = jc.Scheme(jc.sets.Box(len(low), *np.float32(box)), _decoder(model))
    truth = box[0] + rng.uniform(0.1, 0.9, (SCATTERED_ROWS, len(low))) * (box[1] - box[0])
    rows = np.array([model(np, code) for code in truth])
    rows = representable(rows + model.noise * rng.normal(size=rows.shape))
    encoding = jc.encode(scheme, np.float32(rows))
    found, best = (
        _residuals(model, rows, float64(encoding.codes)),
        _least_squares(model, rows, truth, box),
    )
    stuck = found.errors > 2 * best.errors
    faults = judge.misreported_errors(encoding.errors, found)
    faults += [f"{stuck.sum()} rows end in a wrong basin"] * bool(stuck.mean() > WRONG_BASINS)
    kept = lambda run: Residuals(*np.array(run)[:, ~stuck])
    return judge.compare([kept(found)], [kept(best)], judge.NONCONVEX, faults)


def problems() -> Iterator[Problem]:
    for name in MANY_BASINS:
        yield Problem("curve-fit", f"{name}/no-start", functools.partial(_from_no_start, name))
    for name in MODELS:
        for box, reach in BOXES.items():
            yield Problem("curve-fit", f"{name}/{box}", functools.partial(_attempt, name, reach))
