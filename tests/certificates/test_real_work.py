"""Tails, groups, masks, the centre as a fallback, and what a certificate says of its own use."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse, stats

import jaxcode as jc
from jaxcode import sets
from jaxcode._certificates.rounding_allowance import decode_with_drift
from jaxcode._union import union
from jaxcode.decoders import Linear, Quantizer
from tests.examples import network, normal

# The one codeword is 0, so a row z has the error |z|^2.
ORIGIN, UNIT = jc.Scheme(sets.Basis(1), Linear([[0.0]])), sets.Box(1)


@pytest.mark.parametrize("above", [0, 7, 199, 200])
def test_a_tail_is_clopper_and_pearsons(above):
    found = jc.certify_tail(ORIGIN, 3.0 * (np.arange(200) < above), 4.0)
    exact = stats.binomtest(above, 200, alternative="less").proportion_ci(0.95).high
    assert found.empirical == above / 200 and exact - 1e-10 <= found.upper <= exact + 1e-8
    assert str(found).startswith("P(error > 4.0) <= ") and found.vacuous == (above == 200)


@pytest.mark.parametrize(("count", "rank"), [(299, 299), (1000, 996)])
def test_a_threshold_with_delta_takes_the_least_safe_rank(count, rank):
    assert jc.error_threshold(ORIGIN, np.arange(1.0, count + 1), delta=0.05) == rank**2
    # A continuous law's coverage at that rank is a beta variable.
    misses = stats.beta.cdf(0.99, [rank, rank - 1], [count + 1 - rank, count + 2 - rank])
    assert misses[0] <= 0.05 < misses[1]
    with pytest.raises(ValueError, match="at least 299 held-out rows, not 298"):
        jc.error_threshold(ORIGIN, np.arange(298.0), delta=0.05)


def test_a_group_counts_as_one_row_whatever_its_size():
    random = np.random.default_rng(0)
    rows, sizes = random.random(100), random.integers(1, 9, 100)
    order = random.permutation(sizes.sum())
    copies = np.repeat(rows, sizes)[order]
    labels = np.repeat([f"image {number}" for number in range(100)], sizes)[order]
    grouped = jc.certify(ORIGIN, copies, domain=UNIT, groups=labels)
    assert_allclose(grouped.upper, jc.certify(ORIGIN, rows, domain=UNIT).upper, rtol=1e-6)
    assert "the 100 held-out groups" in str(grouped)
    assert_allclose(
        jc.certify_tail(ORIGIN, copies, 0.25, groups=labels).empirical, np.mean(rows > 0.5)
    )
    plain = jc.error_threshold(ORIGIN, rows, coverage=0.9)
    assert jc.error_threshold(ORIGIN, copies, coverage=0.9, groups=labels) == plain
    sure = jc.error_threshold(ORIGIN, copies, coverage=0.9, groups=labels, delta=0.05)
    assert sure >= jc.error_threshold(ORIGIN, rows, coverage=0.9, delta=0.05) > plain
    with pytest.raises(ValueError, match="at least 999 held-out groups, not 100"):
        jc.error_threshold(ORIGIN, copies, coverage=0.999, groups=labels)


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ([1, 2], "2 labels, but there are 3 rows"),
        ([[1, 2, 3]], "one label for each row"),
        ([1.0, np.nan, 2.0], "must label every row"),
        (["a", None, "b"], "must label every row"),
    ],
)
def test_bad_groups(groups, message):
    with pytest.raises(ValueError, match=message):
        jc.certify(ORIGIN, [0.1, 0.2, 0.3], domain=UNIT, groups=groups)


@pytest.mark.parametrize("loss", [None, "huber"])
@pytest.mark.slow_after_first
def test_a_mask_bounds_the_error_of_the_observed_entries(loss):
    scheme = jc.Scheme(sets.Basis(1), Linear([[0.0, 0.0]]), loss=loss)
    random = np.random.default_rng(0)
    rows, mask = random.random((5000, 2)), random.random((5000, 2)) < [0.9, 0.3]
    found = jc.certify(scheme, np.where(mask, rows, np.nan), domain=sets.Box(2), mask=mask)
    assert_allclose(found.empirical, np.mean(np.sum(mask * rows**2, 1)), rtol=1e-5)
    assert 1.2 / 3 < found.upper < 0.43
    assert_allclose(found.baseline, 1.2 / 12, rtol=0.05)
    hidden = jc.certify(scheme, np.ma.masked_array(rows, ~mask), domain=sets.Box(2))
    assert hidden.upper == found.upper
    with pytest.raises(ValueError, match="at most 1"):
        jc.certify(scheme, rows, domain=sets.Box(2), mask=2.0 * mask)
    with pytest.raises(ValueError, match="row 1 of held_out lies outside"):
        jc.certify(scheme, [[9, 0], [0, 9]], domain=sets.Box(2), mask=[False, True])


@pytest.mark.slow
def test_the_centre_lowers_the_largest_error_and_the_result_says_so():
    scheme = jc.Scheme(sets.Box(1, 0.0, 0.1), Linear([[1.0]]))
    rows = np.random.default_rng(0).random(50) / 10
    plain, capped = (jc.certify(scheme, rows, domain=UNIT, fallback=own) for own in (False, True))
    assert plain.scheme is scheme and not plain.changed and "with fallback=True" in str(plain)
    assert capped.changed and "not the one given" in str(capped)
    assert_allclose(capped.trivial, 0.25, rtol=1e-5)
    assert capped.upper < plain.upper / 3
    assert_allclose(jc.encode(capped.scheme, [0.05, 0.2, 1.0]).errors, [0, 0.01, 0.25], atol=1e-6)
    again = jc.certify(capped.scheme, rows, domain=UNIT, fallback=True)
    assert again.scheme is capped.scheme and not again.changed


def test_a_certificate_of_no_use_says_why_and_how_many_rows_would_mend_it():
    def certify(count):
        rows = np.resize([[-1.0], [-0.8], [0.8], [1.0]], (count, 1))
        scheme = jc.Scheme(sets.Basis(2), Linear([[-0.9], [0.9]]))
        return jc.certify(scheme, rows, domain=sets.Box(1, -30, 30))

    loose = certify(100)
    assert not (loose.useful or loose.vacuous)
    assert_allclose(loose.baseline, 0.82)
    assert "error of 0.82, so the bound is of no use: a rare row" in str(loose)
    assert f"About {loose.rows_needed:,} held-out rows" in str(loose)
    assert not certify(loose.rows_needed * 3 // 4).useful
    enough = certify(loose.rows_needed * 5 // 4)
    assert enough.useful and enough.rows_needed is None and "no use" not in str(enough)
    poor = jc.certify(ORIGIN, np.linspace(0.5, 1, 100), domain=UNIT)
    assert poor.rows_needed is None and "no number of rows would help" in str(poor)


def test_the_dictionary_gap_is_its_formula_and_covers_a_real_gap():
    n, k, reach = 400, 3, 2.0
    cover = k * k * np.log1p(8 * reach * n**0.5 / 1.5)
    formula = 2.25 * ((8 * np.pi) ** 0.5 * k + 1 + ((cover + np.log(20)) / 2) ** 0.5) / n**0.5
    gap = jc.bounds.dictionary_gap(n=n, delta=0.05, radius=1.5, k=k, reach=reach)
    assert formula <= gap <= formula * 1.001


@pytest.mark.parametrize(
    ("codebook", "method"),
    [(sets.NonnegativeBall(2), "NMF"), (sets.L1Ball(2), "dictionary")],
)
@pytest.mark.slow_after_first
def test_atoms_are_certified_where_their_bits_would_cost_more(codebook, method, monkeypatch):
    monkeypatch.setattr(
        "jaxcode._certificates.training.certify.METHODS",
        {jc._certificates.training.uniform_bounds.by_atoms: 0.1},
    )
    atoms = np.float32(np.linalg.qr(normal(8, 2))[0].T)
    rows = np.float32(np.random.default_rng(0).dirichlet([1, 1, 1], 8000)[:, :2] @ atoms)
    scheme = jc.Scheme(codebook, Linear(atoms))
    found = jc.certify_training(scheme, rows, domain=sets.Ball(8))
    least = jc.bounds.dictionary_gap(n=8000, delta=0.005, radius=1.0, k=2, reach=1.0)
    assert found.method == method and not found.changed and least < found.upper < 1.2 * least
    shifted = scheme.replace(decoder=Linear(atoms, np.full(8, 0.01)))
    assert jc.certify_training(shifted, rows, domain=sets.Ball(8)).method == "trivial"


@pytest.mark.slow
def test_theorem_3_2_takes_the_domains_own_scale_and_shift():
    box, rows = sets.Box(6, -1, 1), np.float32(np.tanh(normal(200, 6)))
    scheme = jc.autodecoder(rows, 2, key=0, domain=box, hidden=(8,), callback=lambda _: True).scheme
    assert scheme.decoder.final_activation == "sigmoid"
    line = jc.paper_bounds(scheme, rows)["chaining"]
    assert line.gap > 0 and line.trivial == pytest.approx(24, 1e-4)
    wider = jc.paper_bounds(scheme, rows, domain=sets.Box(6, -2, 2))["chaining"]
    assert "scale and shift of the domain" in wider.objection
    assert "pass domain=" in jc.paper_bounds(network(), rows)["chaining"].objection
    assert jc.paper_bounds(network(), rows, domain=box)["chaining"].gap > 0


@pytest.mark.parametrize("loss", [None, "poisson"])
def test_sparse_rows_that_tie_stay_under_their_threshold(loss):
    atoms = np.zeros((2, 20), np.float32) + (loss is not None) / 10
    atoms[0, :3], atoms[1, 2:5] = (100, 200, 300), (300, 100, 700)
    codebook = sets.Basis(2) if loss is None else sets.NonnegativeBall(2, 10.0)
    scheme = jc.Scheme(codebook, Linear(atoms), loss=loss)
    for row in np.floor(atoms) + np.eye(20, dtype=np.float32)[2]:
        rows = sparse.csr_array(np.tile(row, (40, 1)))
        errors = np.asarray(jc.encode(scheme, rows).errors)
        assert errors.max() <= jc.error_threshold(scheme, rows, coverage=0.9) < 1.02 * errors.max()


def test_every_sentence_says_that_only_observed_entries_count():
    scheme, box = jc.Scheme(sets.Basis(1), Linear([[0.0, 0.0]])), sets.Box(2)
    whole = np.random.default_rng(0).random((30, 2))
    for rows in whole, np.ma.masked_less(whole, 0.2):
        for found in (
            jc.certify(scheme, rows, domain=box),
            jc.certify_tail(scheme, rows, 1.0),
            jc.certify_learning(lambda *_: scheme, rows, key=0, domain=box),
        ):
            assert ("only observed entries count" in str(found)) == (rows is not whole)


def test_any_domain_refuses_a_row_that_no_filling_of_its_gaps_brings_inside():
    scheme, seen = jc.Scheme(sets.Basis(1), Linear([[0.0] * 3])), [True, True, False]
    rows = np.tile(np.float16([0.5, 0.25, 9]), (30, 1))
    for domain in sets.Ball(3), sets.Simplex(3):
        assert_allclose(jc.certify(scheme, rows, domain=domain, mask=seen).empirical, 5 / 16)
    rows[7, 0] = 1
    with pytest.raises(ValueError, match=r"row 7 .* whatever stands in its gaps"):
        jc.certify_learning(lambda *_, mask: scheme, rows, key=0, domain=sets.Ball(3), mask=seen)


def test_merged_centres_are_those_that_were_measured(x64):
    rows = 1e7 + np.tile([[0.4], [1.4]], (150, 1))
    scheme = jc.Scheme(sets.Basis(2), Linear(np.float32([[0.4], [1.4]]), np.float32([1e7])))
    found = jc.certify_learning(lambda *_: scheme, rows, key=0, domain=sets.Box(1, 1e7, 1e7 + 2))
    assert jc.risk(found.scheme, rows) < 1e-12 < found.upper


def test_a_quantizer_in_a_union_keeps_its_allowance_and_says_why_it_has_no_bytes():
    part = jc.Scheme(sets.Grid((4, 4)), Quantizer(normal(1, 3)[0], normal(2, 4, 3)))
    both = union([jc.Scheme(sets.Basis(1), Linear([[0.0] * 3])), part])
    drift = jax.jit(lambda scheme, codes: decode_with_drift(scheme, codes, np.float32)[1])
    (alone,) = drift(part, np.int32([[3, 1]]))
    assert alone > 0
    assert_allclose(drift(both, np.float32([[0, 0, 0], [1, 3, 1]])), [0, alone], rtol=0.01)
    with pytest.raises(ValueError, match="no layout in bytes"):
        jc.compress(both, normal(2, 3))


def test_the_baseline_counts_each_group_once():
    rows, groups = np.repeat([0.0, 1.0], [199, 600]), np.minimum(np.arange(799), 199)
    scheme = jc.Scheme(sets.Basis(1), Linear([[0.3]]))
    for found in (
        jc.certify(scheme, rows, domain=UNIT, groups=groups),
        jc.certify_learning(lambda *_: scheme, rows, key=0, domain=UNIT, groups=groups),
    ):
        assert_allclose(found.baseline, 199 / 200**2)
        assert not found.useful


@pytest.mark.parametrize("options", [{"groups": ["a", np.nan]}, {"fallback": "no"}])
def test_a_missing_label_and_a_word_for_a_switch_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        jc.certify(ORIGIN, [0.0, 1.0], domain=UNIT, **options)


def test_sparse_counts_get_their_allowance_under_a_mask_too():
    atoms = np.random.default_rng(0).uniform(0.1, 1, (2, 6)).astype(np.float32)
    scheme = jc.Scheme(sets.NonnegativeBall(2, 100.0), Linear(atoms), loss="poisson")
    rows = np.tile(np.float32([3, 0, 1, 7, 0, 2]), (40, 1))
    seen = np.arange(6) != 2
    dense, kept = (
        jc.error_threshold(scheme, given, coverage=0.9, mask=seen)
        for given in (rows, sparse.csr_array(rows))
    )
    assert kept == pytest.approx(dense / 0.995, rel=1e-5)
    assert jc.encode(scheme, sparse.csr_array(rows), mask=seen).errors.max() <= kept
