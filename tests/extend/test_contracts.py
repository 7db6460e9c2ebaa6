"""Every built-in kind passes its contract check, and each check catches what it is there for."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcode as jc
from jaxcode import decoders, sets, solvers
from jaxcode._learning.alternating.least_squares import Factorisation
from jaxcode._learning.alternating.lloyd import Lloyd
from jaxcode.extend import check_decoder, check_learner, check_set, check_solver
from tests.examples import SETS, affine, network, normal
from tests.extend.own_parts import Constant, Cube, Means, Signs, Squashed, SupportedCube, Symmetric

WEIGHT = normal(3, 6)
PRODUCT = sets.Product(sets.Basis(3), sets.Basis(3))
DECODERS = [
    (decoders.Linear(WEIGHT, WEIGHT[0]), sets.Basis(3)),
    (decoders.Blockwise(WEIGHT, 2), PRODUCT),
    (network().decoder, None),
    (decoders.Conv(3, (6,), key=0), None),
    (decoders.Shallow(3, 6, 2, key=0), None),
    (decoders.from_function(affine, WEIGHT), sets.Ball(3)),
    (Squashed(WEIGHT), Signs(3)),
    (Symmetric(WEIGHT), sets.Ball(3)),
]


def linear(codebook):
    return jc.Scheme(codebook, decoders.Linear(WEIGHT))


SOLVERS = [
    (solvers.Exhaustive(), linear(sets.Basis(3))),
    (solvers.BlockByBlock(), jc.Scheme(PRODUCT, decoders.Blockwise(WEIGHT, 2))),
    (solvers.ClosedForm(), linear(sets.Ball(3))),
    (solvers.ADMM(), linear(sets.Simplex(3))),
    (solvers.MatchingPursuit(), linear(sets.SparseBall(3, 2))),
    (solvers.QuasiNewton(), network()),
    (solvers.ProjectedGradient(), network()),
    (solvers.Newton(), linear(sets.Ball(3)).replace(loss="huber")),
    (solvers.Beam(), jc.Scheme(sets.Grid((3,)), decoders.Quantizer(WEIGHT[0], WEIGHT[None]))),
]


def altered(kind, **members):
    return type("Altered", (kind,), {"__module__": __name__, **members})


@pytest.mark.parametrize(
    "codebook", [*SETS.values(), Cube(3), SupportedCube(20), Signs(3)], ids=str
)
@pytest.mark.slow_after_first
def test_sound_sets_pass(codebook):
    assert check_set(codebook) is None


@pytest.mark.parametrize(("decoder", "codebook"), DECODERS)
@pytest.mark.slow_after_first
def test_sound_decoders_pass(decoder, codebook):
    assert check_decoder(decoder, codebook) is None


@pytest.mark.slow
@pytest.mark.parametrize(("solver", "scheme"), SOLVERS)
def test_sound_solvers_pass(solver, scheme):
    assert check_solver(solver, scheme) is None


def test_every_built_in_solver_is_checked():
    checked = {type(solver).__name__ for solver, _ in SOLVERS}
    assert checked == set(solvers.__all__) - {"Solver", "default"}


@pytest.mark.parametrize(
    ("learner", "codebook"),
    [
        (Means(), sets.Basis(3)),
        (Lloyd(), sets.Basis(3)),
        (Factorisation(sets.Ball(3)), sets.Ball(3)),
    ],
)
@pytest.mark.slow_after_first
def test_sound_learners_pass(learner, codebook):
    assert check_learner(learner, linear(codebook)) is None


@pytest.mark.parametrize(
    ("kind", "members", "named"),
    [
        (Cube, {"project": lambda self, x: jnp.tanh(x)}, "leave a member"),
        (Cube, {"project": lambda self, x: x / jnp.maximum(abs(x).max(), 1)}, "nearest"),
        (Cube, {"project": lambda self, x: jax.lax.stop_gradient(x.clip(-1, 1))}, "derivative"),
        (Cube, {"max_norm": 1.0}, "max_norm"),
        (Cube, {"diameter": 2.0}, "diameter"),
        (Cube, {"support": lambda self, v: jnp.linalg.norm(v)}, "support"),
        (Cube, {"farthest": lambda self, x: jnp.linalg.norm(x)}, "farthest"),
        (Cube, {"log_covering": lambda self, eps: 1.0}, "log_covering"),
        (Cube, {"sample": lambda self, key, n: jax.random.normal(key, (n, 3))}, "sample"),
        (Cube, {"project": lambda self, x: jnp.where(x > 0, 1.0, -1.0)}, "convex"),
        (Cube, {"support": lambda self, v: 5 * abs(v).sum()}, "support` is too large"),
        (Cube, {"project": lambda self, x: np.asarray(x).clip(-1, 1)}, "written in JAX"),
        (Signs, {"sizes": (2, 2, 3)}, "every index"),
        (Signs, {"locate": lambda self, x: jnp.argmax(x)}, "an index per size"),
        (Signs, {"locate": lambda self, x: (x < 0).astype(int)}, "undo"),
        (Signs, {"locate": lambda self, x: 1 + (x > 0)}, "under `sizes`"),
    ],
)
def test_a_faulty_set_is_caught(kind, members, named):
    claims = {"convex": True} if kind is Cube else {}
    with pytest.raises(AssertionError, match=named):
        check_set(altered(kind, **{"max_norm": 3**0.5} | claims | members)(3))


@pytest.mark.parametrize(
    ("members", "named"),
    [
        ({"__call__": lambda self, code: jnp.log(code @ self.weight)}, "finite on"),
        ({"__call__": lambda self, code: jnp.sqrt(code - code)}, "derivative"),
        ({"affine_form": lambda self: (self.weight, jnp.zeros(6))}, "affine_form"),
        ({"as_layers": lambda self: (jc.extend.dense_layer(self.weight),)}, "as_layers"),
        ({"with_layers": lambda self, layers: self}, "with_layers"),
        ({"with_weights": lambda self, trainable: self}, "with_weights"),
        ({"decode_member": lambda self, codebook, indices, dtype: self.weight[0]}, "decode_member"),
    ],
)
def test_a_faulty_decoder_is_caught(members, named):
    with pytest.raises(AssertionError, match=named):
        check_decoder(altered(Squashed, **members)(WEIGHT), sets.Basis(3))


def test_wrong_layers_on_a_built_in_decoder_are_caught():
    kind = altered(
        decoders.Linear, as_layers=lambda self: (jc.extend.dense_layer(self.weight / 9),)
    )
    with pytest.raises(AssertionError, match="`as_layers` must agree"):
        check_decoder(kind(WEIGHT))


def exhaustive_on(change):
    def solve(self, scheme, prepared, batch):
        return solvers.Exhaustive.solve(self, scheme, prepared, change(batch))

    return altered(solvers.Exhaustive, solve=solve)()


def following_the_last_row(self, scheme, prepared, batch):
    found = solvers.Exhaustive.solve(self, scheme, prepared, batch._replace(rows=batch.rows[::-1]))
    return jc.extend.Solution.of(found.codes, False, 0)


@pytest.mark.parametrize(
    ("solver", "named"),
    [
        (Constant(5.0), "members"),
        (exhaustive_on(lambda batch: batch._replace(rows=-batch.rows)), "improved$"),
        (exhaustive_on(lambda batch: batch._replace(mask=None)), "improved, with a mask"),
        (altered(solvers.Exhaustive, solve=following_the_last_row)(), "other rows"),
    ],
)
@pytest.mark.slow_after_first
def test_a_faulty_solver_is_caught(solver, named):
    with pytest.raises(AssertionError, match=named):
        check_solver(solver, linear(sets.Basis(3)), normal(64, 6))


def unweighted(self, state, batch):
    return Means.statistics(self, state, batch._replace(shares=jnp.ones_like(batch.shares)))


def averaged(self, state, batch):
    return Means.statistics(self, state, batch._replace(shares=batch.shares / batch.shares.sum()))


@pytest.mark.parametrize(
    ("learner", "named"),
    [
        (altered(Means, statistics=unweighted)(), "share"),
        (altered(Means, statistics=averaged)(), "add over batches"),
        (altered(Means, update=lambda self, state, statistics: state[:2])(), "shapes"),
        (altered(Means, statistics=lambda self, state, batch: batch.rows)(), "add over batches"),
        (Means(-1.0), "raise the risk"),
        (Means("fast"), "static"),
    ],
)
def test_a_faulty_learner_is_caught(learner, named):
    with pytest.raises(AssertionError, match=named):
        check_learner(learner, linear(sets.Basis(3)))
