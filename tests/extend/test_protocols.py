"""A user's own parts work wherever the built-in ones do."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import lsq_linear
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans

import jaxcode as jc
from jaxcode import sets, solvers
from jaxcode.decoders import MLP, Linear, Norms
from tests.examples import assert_same_tree, normal
from tests.extend.own_parts import Constant, Cube, Means, Signs, Squashed, SupportedCube, Symmetric

WEIGHT, ROWS = normal(3, 6), 2 * normal(40, 6, seed=1)


@pytest.mark.parametrize(
    ("codebook", "solver"), [(Cube(3), solvers.QuasiNewton), (SupportedCube(3), solvers.ADMM)]
)
def test_a_set_of_ones_own_reaches_scipys_optimum(codebook, solver):
    scheme = jc.Scheme(codebook, Linear(WEIGHT))
    assert type(solvers.default(scheme)) is solver
    found = jc.encode(scheme, ROWS)
    assert found.converged.all()
    best = [2 * lsq_linear(WEIGHT.T, row, (-1, 1), "bvls").cost for row in ROWS.astype(float)]
    assert_allclose(found.errors, best, rtol=1e-3)


def test_a_method_for_one_point_is_checked_cast_and_mapped():
    x = np.arange(-6, 6).reshape(2, 2, 3)
    assert_array_equal(Cube(3, 2.0).project(x), np.float32(x.clip(-2, 2)), strict=True)
    assert_allclose(SupportedCube(3).support(v=x), np.abs(x).sum(-1))
    with pytest.raises(ValueError, match="last axis of 3"):
        Cube(3).project([1.0])


def test_a_set_of_ones_own_serves_as_a_factor_and_a_domain_and_loads(tmp_path):
    def scheme(half):
        return jc.Scheme(sets.Product(Cube(2, half), sets.Ball(1)), Linear(WEIGHT), Cube(6, 9.0))

    certificate = jc.certify(scheme(0.5), ROWS)
    assert jc.risk(scheme(0.5), ROWS) < certificate.upper <= certificate.trivial
    jc.save(scheme(0.5), tmp_path / "file")
    assert_same_tree(jc.load(tmp_path / "file", like=scheme(7.0)), scheme(0.5))


def test_a_finite_set_of_ones_own_is_searched_exactly():
    scheme = jc.Scheme(Signs(3), Linear(WEIGHT))
    found, members = jc.encode(scheme, ROWS), np.array(list(itertools.product([-1, 1], repeat=3)))
    assert_array_equal(found.codes, members[cdist(ROWS, members @ WEIGHT).argmin(1)])
    decoded = np.asarray(found.codes) @ WEIGHT
    assert_allclose(jc.decode(scheme, indices=found.indices), decoded, atol=1e-6)


@pytest.mark.parametrize(
    ("protocol", "member"),
    [
        (sets.Set, "project"),
        (jc.decoders.Decoder, "__call__"),
        (solvers.Solver, "solve"),
        (jc.extend.LocalSearch, "step"),
        (jc.extend.Learner, "statistics"),
    ],
)
def test_a_missing_required_member_is_named(protocol, member):
    with pytest.raises(TypeError, match=member):
        type("Empty", (protocol,), {"__module__": __name__})()


def test_a_missing_optional_member_is_named():
    scheme = jc.Scheme(Cube(3), Linear(WEIGHT))
    with pytest.raises(ValueError, match="`support`"):
        jc.encode(scheme, ROWS, solver=solvers.ADMM())
    with pytest.raises(NotImplementedError, match="`support`"):
        jc.certify_encoding(scheme, ROWS)
    with pytest.raises(ValueError, match="`as_layers`"):
        _ = Symmetric(WEIGHT).lipschitz


def test_a_field_that_should_be_static_is_pointed_out():
    class Applied(jc.decoders.Decoder):
        function: object

        def __call__(self, code):
            return self.function(code)

    with pytest.raises(ValueError, match=r"extend\.static"):
        jc.Scheme(sets.Ball(2), Applied(jnp.tanh))


def test_an_empty_subclass_keeps_its_solver_and_its_class():
    class Atoms(Linear): ...

    class Round(sets.Ball): ...

    scheme = jc.Scheme(Round(3), Atoms(WEIGHT))
    assert type(solvers.default(scheme)) is solvers.ClosedForm
    plain = jc.fit(jc.Scheme(sets.Ball(3), Linear(WEIGHT)), ROWS, key=0, steps=3).scheme
    trained = jc.fit(scheme, ROWS, key=0, steps=3).scheme
    assert type(trained.decoder) is Atoms
    assert_allclose(trained.decoder.weight, plain.decoder.weight, atol=1e-6)


def test_an_override_drops_what_described_the_parent():
    class Doubling:
        def __call__(self, code):
            return 2 * super().__call__(code)

    class Doubled(Doubling, Linear): ...

    class Positive(sets.Ball):
        convex, max_norm = True, 1.0

        def project(self, x):
            return super().project(jnp.maximum(x, 0))

    found = jc.encode(jc.Scheme(sets.Basis(3), Doubled(WEIGHT)), ROWS)
    assert_allclose(found.errors, cdist(ROWS, 2 * WEIGHT, "sqeuclidean").min(1), rtol=1e-5)
    with pytest.raises(ValueError, match="`as_layers`"):
        _ = Doubled(WEIGHT).lipschitz
    jc.extend.check_set(Positive(3))
    assert type(solvers.default(jc.Scheme(Positive(3), Linear(WEIGHT)))) is solvers.QuasiNewton


def test_a_set_that_changes_its_members_must_describe_itself_again():
    class Wider(sets.Ball):
        def project(self, x):
            return 3 * super().project(x / 3)

    class Farther(sets.Finite):
        def members(self, indices, dtype):
            return 3 * super().members(indices, dtype)

    class Larger(SupportedCube):
        convex, max_norm = True, 9.0

        def project(self, x):
            return x.clip(-3, 3)

    class Scaled(sets.Basis):
        convex, max_norm = False, 2.0

        def project(self, x):
            return 2 * super().project(x)

    for build in lambda: Wider(3), lambda: Farther(WEIGHT):
        with pytest.raises(TypeError, match=r"convex.*max_norm"):
            build()
    with pytest.raises(NotImplementedError, match="`support`"):
        Larger(3).support(WEIGHT.T)
    assert Scaled(2).project([0.0, 1.0]).tolist() == [0, 2]


def test_an_override_of_ones_own_decoder_drops_its_affine_form():
    class Bent(Symmetric):
        def __call__(self, code):
            return jnp.tanh(code @ self.half)

    assert Bent(WEIGHT).affine_form() is None


def test_a_subclass_with_no_new_field_keeps_its_constructor():
    class Network(MLP): ...

    assert Network([3, 4, 5], key=0).widths == (3, 4, 5)


def test_a_wrong_support_is_not_passed_off_as_a_duality_gap():
    class Understated(Cube):
        def support(self, v):
            return jnp.abs(v).sum() / 3

    with pytest.raises(ValueError, match="`support` or an `affine_form`"):
        jc.certify_encoding(jc.Scheme(Understated(3), Linear(WEIGHT)), ROWS)


def test_flags_in_place_of_a_status_are_refused():
    class Flagging(Constant):
        def solve(self, scheme, prepared, batch):
            return super().solve(scheme, prepared, batch)._replace(status=~batch.wanted)

    with pytest.raises(ValueError, match=r"Solution\.of"):
        jc.encode(jc.Scheme(sets.Box(3), Linear(WEIGHT)), ROWS, solver=Flagging())


def test_integers_that_could_be_codes_or_indices_are_refused():
    with pytest.raises(ValueError, match="codes or indices"):
        jc.encode(jc.Scheme(Signs(3), Linear(WEIGHT)), ROWS, init=np.ones((40, 3), int))


@pytest.mark.slow
def test_a_decoder_with_a_string_and_layers_trains_within_a_budget():
    scheme, rows = jc.Scheme(sets.Ball(3), Squashed(WEIGHT)), np.tanh(ROWS)
    trained = jc.fit(scheme, rows, key=0, steps=40, budget=Norms(spectral=2.0)).scheme.decoder
    assert trained.activation == "tanh"
    assert np.linalg.norm(trained.weight, 2) <= trained.lipschitz <= 2.001


def test_an_affine_form_gives_the_exact_solver_and_training_keeps_its_ties():
    scheme = jc.Scheme(sets.Ball(2, 99.0), Symmetric(WEIGHT[:2, :3]))
    assert type(solvers.default(scheme)) is solvers.ClosedForm
    weight = np.asarray(scheme.decoder.affine_form()[0])
    assert_allclose(jc.encode(scheme, ROWS).errors, np.linalg.lstsq(weight.T, ROWS.T)[1], rtol=1e-4)
    trained = jc.fit(scheme, ROWS, key=0, steps=600)
    assert type(trained.scheme.decoder) is Symmetric
    assert trained.risk < jc.risk(scheme, ROWS)


@pytest.mark.parametrize("codebook", [sets.Box(3), sets.Basis(3)])
def test_a_solvers_stray_codes_become_members_with_true_errors(codebook):
    found = jc.encode(jc.Scheme(codebook, Linear(WEIGHT)), ROWS, solver=Constant(5.0))
    assert codebook.contains(found.codes).all()
    assert not found.converged.any()
    decoded = np.asarray(found.codes) @ WEIGHT
    assert_allclose(found.errors, np.sum((ROWS - decoded) ** 2, 1), rtol=1e-5)


@pytest.mark.parametrize("form", [np.asarray, lambda rows: np.array_split(rows, 7), jc.shard])
@pytest.mark.slow_after_first
def test_a_learner_agrees_with_scikit_learn_on_rows_in_any_form(form):
    rows, weights = normal(300, 6) + np.tile(3 * WEIGHT, (100, 1)), np.arange(300) % 4
    scheme = Means().scheme(rows[:3])
    result = jc.fit(scheme, form(rows), key=0, weights=weights, learner=Means())
    peer = KMeans(3, init=rows[:3], n_init=1, tol=0).fit(rows, sample_weight=weights)
    assert result.converged
    assert_allclose(result.scheme.decoder.weight, peer.cluster_centers_, atol=1e-4)
    assert_allclose([result.risk, result.history[-1]], peer.inertia_ / weights.sum(), rtol=1e-5)


def test_a_learners_history_is_the_true_risk_after_each_update():
    seen, scheme = [], Means().scheme(ROWS[:3])
    result = jc.fit(scheme, ROWS, key=0, learner=Means(0.3), steps=3, callback=seen.append)
    assert_allclose(result.history, [jc.risk(now.scheme, ROWS) for now in seen], rtol=1e-5)
    assert len(seen) == 3
    assert result.risk < result.history[0] < jc.risk(scheme, ROWS)
    assert not result.converged


def test_an_unstable_learner_gives_its_best_round_and_has_not_converged():
    result = jc.fit(Means().scheme(ROWS[:1]), ROWS, key=0, learner=Means(2.5))
    assert not result.converged
    assert_allclose(result.risk, min(result.history), rtol=1e-5)
    with pytest.raises(ValueError, match="learner of your own diverged"):
        jc.fit(Means().scheme(ROWS[:1]), ROWS, key=0, learner=Means(np.nan))


def test_bad_learners_are_refused():
    scheme = jc.Scheme(sets.Ball(3), MLP([3, 6], key=0))
    with pytest.raises(ValueError, match="learner must be an instance"):
        jc.fit(scheme, ROWS, key=0, learner=Means)
    with pytest.raises(ValueError, match="no optimizer and no budget"):
        jc.fit(scheme, ROWS, key=0, learner=Means(), budget=Norms(l1=1.0))
