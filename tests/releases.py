"""Samples of what a release writes: pickles, files and packed bytes, with what they should give.

The samples in `tests/data` were written by the releases themselves. To add a release, put its
`jaxcode` folder and this file in an empty folder `OLD`, as `OLD/jaxcode` and
`OLD/tests/releases.py`, and run there:

    python -c "from tests.releases import write; write('COMMIT.pickle.xz')"
"""

import lzma
import pickle
import tempfile
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd
from flax import linen

import jaxcode as jc
import jaxcode.sklearn
from jaxcode import decoders, sets

ROWS = np.float32(
    (1 + np.arange(60)[:, None] % 3 + 0.1 * np.sin(np.arange(240).reshape(60, 4) ** 2)) / 4
) * np.float32([0.4, 0.6, 0.8, 1])
FRESH = ROWS[:6] + np.float32(0.01)
# More than a `Fit` measures at once. They repeat, so that their pickle compresses.
MANY = np.tile(ROWS, (140, 1))


def scaled(params, code):
    return params["times"] * jnp.matmul(code, params["weight"])


class Matrix(linen.Module):
    @linen.compact
    def __call__(self, codes):
        return codes @ self.param("weight", lambda key: ROWS[:3])


def format_1_schemes():
    codebooks = [
        *(sets.Ball(3, 1.5), sets.Sphere(3), sets.NonnegativeBall(3), sets.SparseBall(3, 2)),
        *(sets.Box(3), sets.Simplex(3), sets.L1Ball(3), sets.Basis(3), sets.Finite(ROWS[:4, :3])),
        sets.Product(sets.Ball(2), sets.Box(1)),
    ]
    functions = [
        decoders.MLP([3, 5, 4], key=0, activation="tanh"),
        decoders.Shallow(3, 4, 2, key=0),
        decoders.Conv(3, (2, 2), key=0, plan=[decoders.ConvLayer(2)]),
        decoders.from_function(scaled, {"weight": ROWS[:3], "times": 2}),
        decoders.from_flax(Matrix(), {"params": {"weight": ROWS[:3]}}),
    ]
    return {
        **{type(own).__name__: jc.Scheme(own, decoders.Linear(ROWS[:3])) for own in codebooks},
        **{type(own).__name__: jc.Scheme(sets.Ball(3), own, sets.Box(4)) for own in functions},
        "kmeans": jc.kmeans(ROWS, 3, key=0).scheme,
        "pca": jc.pca(ROWS, 2).scheme,
        "product_quantizer": jc.product_quantizer(ROWS, 2, 3, key=0).scheme,
    }


def format_4_schemes():
    linear = jc.Scheme(sets.Ball(3), decoders.Linear(ROWS[:3]))
    grid = jc.Scheme(sets.Grid([3, 1, 2]), linear.decoder)
    return {
        "Grid": grid,
        "Huber": linear.replace(loss=jc.losses.Huber(0.1, [1.0, 2, 3, 4])),
        "Poisson": linear.replace(codebook=sets.NonnegativeBall(3), loss="poisson"),
        "table": jc.pca(pd.DataFrame(ROWS, columns=list("abcd")), 2, standardize=True).scheme,
        "quantizer": jc.quantizer(ROWS, 1, key=0, method="trellis", effort="fast").scheme,
    }


def schemes():
    """One of every kind that the imported release has."""
    found = format_1_schemes()
    if hasattr(jc, "prepare"):
        found["prepared"] = jc.prepare(found["MLP"], ROWS, key=0)
    if hasattr(jc, "_union"):
        found["union"] = jc._union.union([found["Ball"], found["kmeans"]])
    return found | (format_4_schemes() if hasattr(jc, "losses") else {})


def estimators():
    found = {name: getattr(jc.sklearn, name)("pca", 2) for name in jc.sklearn.__all__}
    found["from a scheme"] = jc.sklearn.SchemeTransformer(
        jc.kmeans(ROWS, 3, key=0).scheme, solver=jc.solvers.Exhaustive(), random_state=0
    )
    return {name: estimator.fit(np.float64(ROWS)) for name, estimator in found.items()}


def fits():
    found = {"measured": jc.pca(ROWS, 2)}
    if hasattr(jc, "losses"):
        found["yet to be measured"] = jc.pca(MANY, 2, standardize=True)
    return found


def decoded(scheme):
    codes = scheme.codebook.project(jnp.cos(jnp.arange(2.0 * scheme.codebook.dim)).reshape(2, -1))
    return np.asarray(jc.decode(scheme, codes))


def answer(estimator):
    rows = np.float64(FRESH)
    if hasattr(estimator, "decision_function"):
        return estimator.decision_function(rows)
    if not hasattr(estimator, "inverse_transform"):
        rows[0, 1] = np.nan
    return estimator.transform(rows)


def scheme_sample(scheme):
    sample = {"pickle": pickle.dumps(scheme), "decoded": decoded(scheme)}
    sample["errors"] = np.asarray(jc.encode(scheme, FRESH).errors)
    with tempfile.TemporaryDirectory() as folder:
        jc.save(scheme, path := Path(folder, "scheme"))
        sample["file"] = path.read_bytes()
    if hasattr(jc, "compress") and scheme.codebook.sizes is not None:
        sample["packed"] = np.asarray(jc.compress(scheme, FRESH))
        sample["unpacked"] = np.asarray(jc.decompress(scheme, sample["packed"]))
    return sample


def fit_sample(fit):
    return {"pickle": pickle.dumps(fit), "risk": float(fit.risk)}


def write(path):
    """Each object is pickled apart, so that the outer pickle names nothing of jaxcode's."""
    samples = {
        "schemes": {name: scheme_sample(own) for name, own in schemes().items()},
        "estimators": {
            name: {"pickle": pickle.dumps(own), "answer": answer(own)}
            for name, own in estimators().items()
        },
        "fits": {name: fit_sample(own) for name, own in fits().items()},
    }
    Path(path).write_bytes(lzma.compress(pickle.dumps(samples)))
