"""Sets, schemes and oracles that several test files share."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize

import jaxcode as jc
from jaxcode import sets

CONVEX = {
    "ball": sets.Ball(3, 1.5),
    "box": sets.Box(3, [-1.0, 0.0, 0.25], [0.5, 2.0, 1.0]),
    "simplex": sets.Simplex(3),
    "l1": sets.L1Ball(3, 1.5),
    "nonnegative": sets.NonnegativeBall(3, 1.5),
    "product": sets.Product(sets.Ball(2, 0.5), sets.Box(1)),
}
NONCONVEX = {
    "sphere": sets.Sphere(3, 1.5),
    "sparse": sets.SparseBall(3, 2, 1.5),
    "sparse nonnegative": sets.SparseBall(3, 2, 1.5, nonnegative=True),
    "basis": sets.Basis(3),
    "finite": sets.Finite(np.random.default_rng(0).normal(size=(7, 3))),
    "grid": sets.Grid([3, 1, 2]),
    "finite product": sets.Product(sets.Basis(2), sets.Finite([[-1.0], [0.5], [2.0]])),
}
SETS = CONVEX | NONCONVEX


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def network(seed=0):
    """A smooth 3-16-6 scheme. Tests share its shape, and so its compilations."""
    return jc.Scheme(sets.Ball(3, 1.5), jc.decoders.MLP([3, 16, 6], key=seed, activation="tanh"))


def affine(params, code):
    """A linear map that jaxcode cannot see through."""
    return jnp.matmul(code, params)


def grid(codebook, points=41):
    """Members that come near every member of a set in three dimensions, by brute force."""
    axis = np.linspace(-2.5, 2.5, points)
    return np.asarray(codebook.project(np.array(list(itertools.product(axis, repeat=3)))), float)


def constraints(codebook):
    """The set as smooth inequalities c(h) >= 0, written without its projection."""
    match codebook:
        case sets.Product():
            cuts = np.cumsum([factor.dim for factor in codebook.sets])[:-1]
            return lambda h: np.concatenate(
                [constraints(f)(x) for f, x in zip(codebook.sets, np.split(h, cuts), strict=True)]
            )
        case sets.Ball():
            return lambda h: np.array([codebook.radius**2 - h @ h])
        case sets.NonnegativeBall():
            return lambda h: np.append(h, codebook.radius**2 - h @ h)
        case sets.Box():
            low, high = np.asarray(codebook.low, float), np.asarray(codebook.high, float)
            return lambda h: np.concatenate([h - low, high - h])
        case sets.Simplex():
            return lambda h: np.append(h, [h.sum() - 1, 1 - h.sum()])
        case sets.L1Ball():
            signs = np.array(list(itertools.product([-1, 1], repeat=codebook.dim)))
            return lambda h: codebook.radius - signs @ h


def least_squares(codebook, weight, row):
    """SciPy's minimum of |row - h @ weight|^2 over a convex set, and its code."""
    weight, row = np.asarray(weight, float), np.asarray(row, float)
    unit = np.linalg.norm(weight) ** 2 + row @ row
    result = optimize.minimize(
        lambda h: np.sum((h @ weight - row) ** 2) / unit,
        np.full(codebook.dim, 1 / codebook.dim),
        jac=lambda h: 2 * weight @ (h @ weight - row) / unit,
        constraints={"type": "ineq", "fun": constraints(codebook)},
        method="SLSQP",
        options={"ftol": 1e-14, "maxiter": 1000},
    )
    assert constraints(codebook)(result.x).min() > -1e-6
    return result.fun * unit, result.x


def assert_same_tree(first, second):
    assert jax.tree.structure(first) == jax.tree.structure(second)
    for a, b in zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True):
        np.testing.assert_array_equal(a, b, strict=True)
