"""`prepare`, and prepared schemes whose decoder has changed since."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxcode as jc
from jaxcode._encoding.chunk import prepare as prepare_solver
from jaxcode.extend import BatchSpec
from tests.examples import SETS, assert_same_tree, network, normal

FORMAT_2 = Path(__file__).parents[1] / "data" / "format2.safetensors"


def noisy_outputs(scheme, count, seed=0):
    codes = scheme.codebook.project(0.6 * normal(count, scheme.codebook.dim, seed=seed))
    rows = np.asarray(jc.decode(scheme, codes))
    return rows + 0.02 * normal(*rows.shape, seed=seed + 1)


ROWS, OTHERS = noisy_outputs(network(), 200), noisy_outputs(network(), 2000, seed=2)


@pytest.fixture(scope="module")
def prepared():
    return jc.prepare(network(), OTHERS, key=0)


@pytest.mark.parametrize("data", [OTHERS, None], ids=["data", "own outputs"])
@pytest.mark.slow_after_first
def test_its_starts_are_better_and_its_ends_no_worse(data):
    scheme = jc.prepare(network(), data, key=0)
    still = jc.solvers.QuasiNewton(max_steps=0)
    nearest = jnp.min(((ROWS[:, None] - jc.decode(scheme, scheme.starts)[None]) ** 2).sum(2), 1)
    assert jc.risk(scheme, ROWS, solver=still) < 0.5 * nearest.mean()
    encoding = jc.encode(scheme, ROWS)
    assert encoding.converged.all()
    assert encoding.errors.mean() <= 1.005 * jc.risk(network(), ROWS)
    true = ((ROWS - jc.decode(scheme, encoding)) ** 2).sum(1)
    assert_allclose(encoding.errors, true, rtol=1e-3, atol=1e-7)


def test_it_keeps_no_table_of_decoded_starts(prepared):
    def numbers(scheme):
        shared = prepare_solver(scheme, jc.solvers.default(scheme), BatchSpec(np.dtype("f")))
        return sum(np.size(leaf) for leaf in jax.tree.leaves(shared))

    assert numbers(prepared) < 30 and numbers(network()) > 6000


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.slow_after_first
def test_a_changed_scheme_is_encoded_as_if_it_had_no_encoder(prepared, wrap):
    encode = wrap(jc.encode)
    assert_allclose(encode(prepared, ROWS).errors, jc.encode(network(), ROWS).errors, atol=1e-4)
    rescaled = jax.tree.map(lambda leaf: 3 * leaf, prepared.decoder)
    changes = {"decoder": network(1).decoder}, {"decoder": rescaled}, {"starts": -prepared.starts}
    for change in changes:
        stale = prepared.replace(**change)
        assert jax.tree.structure(stale) == jax.tree.structure(prepared)
        found, wanted = encode(stale, ROWS), encode(stale.replace(encoder=None), ROWS)
        assert_allclose(found.errors, wanted.errors, rtol=1e-3)
        assert np.mean(np.asarray(found.steps) == np.asarray(wanted.steps)) > 0.9


def test_it_is_dropped_with_the_starts_or_the_sizes(prepared):
    wider = jc.decoders.MLP([3, 16, 7], key=0)
    for change in {"starts": None}, {"starts": prepared.starts[:5]}, {"decoder": wider}:
        assert prepared.replace(**change).encoder is None
    with pytest.raises(ValueError, match="encoder must come from"):
        prepared.replace(encoder=lambda rows: rows)


@pytest.mark.slow
def test_gradients_reach_the_decoder_and_not_the_encoder(prepared):
    found, wanted = (jax.grad(jc.risk)(own, ROWS[:9] + 0.3) for own in (prepared, network()))
    assert not any(leaf.any() for leaf in jax.tree.leaves(found.encoder))
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=0.01), found.decoder, wanted.decoder)


@pytest.mark.slow
def test_masks_restarts_inits_and_other_solvers_still_work(prepared):
    mask, init = np.arange(6) > 0, np.zeros((200, 3), "f")
    solvers = jc.solvers.QuasiNewton(restarts=1), jc.solvers.ProjectedGradient()
    for options in {"mask": mask}, {"init": init}, *({"solver": own} for own in solvers):
        assert jc.risk(prepared, ROWS) * 1.02 > jc.encode(prepared, ROWS, **options).errors.mean()


def test_a_guess_between_two_codes_that_decode_alike_is_not_taken():
    def folded(_, code):
        return jnp.array([code[0] ** 2, jnp.cos(3 * code[0]), jnp.log(4 - code[0] ** 2)])

    # A third of the codebook decodes to NaN.
    scheme = jc.Scheme(jc.sets.Box(1, -3.0, 3.0), jc.decoders.from_function(folded))
    rows = jc.decode(scheme, np.linspace(0.5, 1.9, 20)[:, None])
    assert jc.encode(jc.prepare(scheme, key=0), rows).errors.max() < 1e-8


@pytest.mark.parametrize("name", ["simplex", "sphere"])
@pytest.mark.slow_after_first
def test_it_takes_other_codebooks_and_any_units(name):
    decoder = network().decoder.replace(scale=1e8, shift=1e10)
    scheme = jc.Scheme(SETS[name], decoder)
    rows = jc.decode(scheme, scheme.codebook.project(normal(30, 3)))
    assert jc.risk(jc.prepare(scheme, rows[:1], key=0).replace(starts=None), rows) < 1e10
    assert jc.risk(jc.prepare(scheme, key=0), rows) < 1e10


@pytest.mark.slow
def test_few_rows_leave_the_whole_codebook_within_reach():
    assert jc.risk(jc.prepare(network(), ROWS[:1], key=0), ROWS) <= 1.005 * jc.risk(network(), ROWS)


def test_a_scheme_that_needs_no_start_is_returned_as_it_is():
    linear = jc.Scheme(jc.sets.Simplex(3), jc.decoders.Linear(normal(3, 6)))
    for scheme in linear, network().replace(codebook=SETS["finite"]):
        assert jc.prepare(scheme, ROWS, key=0) is scheme


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="rows of data have shape"):
        jc.prepare(network(), normal(5, 7), key=0)
    with pytest.raises(ValueError, match="row 0 of data is not finite"):
        jc.prepare(network(), np.full((5, 6), np.nan), key=0)
    with pytest.raises(ValueError, match="outside jit"):
        jax.jit(lambda scheme: jc.prepare(scheme, key=0))(network())


def test_its_rows_count_as_training_rows(prepared):
    with pytest.raises(ValueError, match="of its 2,000 rows"):
        jc.error_threshold(prepared, OTHERS, coverage=0.9)


def test_it_is_saved_with_the_scheme(prepared, tmp_path):
    jc.save(prepared, tmp_path / "prepared")
    assert_same_tree(jc.load(tmp_path / "prepared"), prepared)
    jc.save(prepared.replace(encoder=None), tmp_path / "plain")
    assert b"encoder" not in (tmp_path / "plain").read_bytes()


def test_format_2_opens():
    scheme = jc.load(FORMAT_2)
    codes = np.array([[0.3, -0.2], [-0.5, 0.1]], "f")
    guesses, _ = scheme.encoder(jc.decode(scheme, codes))
    assert_allclose(guesses, codes, atol=0.05)


@pytest.mark.slow
def test_autodecoder_prepares_and_fit_prepares_again():
    scheme = jc.autodecoder(ROWS, 3, key=0, hidden=(16,), activation="tanh", steps=200).scheme
    again = jc.fit(scheme, ROWS + 1, key=0, steps=200).scheme
    assert jax.tree.structure(again) == jax.tree.structure(scheme)
    for own in scheme, again:
        assert_allclose(own.encoder.witnesses[0], jc.decode(own, own.starts[0]), atol=1e-5)


def test_one_start_is_joined_by_others():
    scheme = jc.prepare(network().replace(starts=[[1.0, 1.0, 0.0]]), key=0)
    assert scheme.starts[0].tolist() == [1, 1, 0] and scheme.encoder.unit > 0.1
    assert jc.risk(scheme, ROWS) <= 1.005 * jc.risk(network(), ROWS)


@pytest.mark.slow
def test_preparing_again_and_again_forgets_no_fit():
    scheme = jc.fit(network(), ROWS, key=0, steps=20).scheme
    for part in np.split(OTHERS, 5):
        scheme = jc.prepare(scheme, part, key=0)
    with pytest.raises(ValueError, match="of its 200 rows"):
        jc.error_threshold(scheme, ROWS, coverage=0.9)
