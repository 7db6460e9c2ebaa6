"""Learning a quantizer, and using it as any other scheme."""

import functools
import pickle

import numpy as np
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize

import jaxcode as jc
from jaxcode._certificates.rounding_allowance import decode_with_drift
from tests.examples import assert_same_tree, normal

DEVIATIONS = np.geomspace(1, 0.2, 16, dtype=np.float32)
ROTATION = np.linalg.qr(normal(16, 16, seed=7))[0]
TRAIN, TEST = np.split(normal(3500, 16) * DEVIATIONS[None] @ ROTATION, [3000])
SLOW = pytest.mark.slow


def gaussian_limit(nbytes):
    """D(R) of the rows' law, which no code beats."""
    variances = np.float64(DEVIATIONS) ** 2
    spare = lambda log: np.maximum(np.log2(variances) - log, 0).sum() / 2 - 8 * nbytes  # noqa: E731
    return np.minimum(variances, 2 ** optimize.brentq(spare, -200, 1)).sum()


@functools.cache
def learned(method, nbytes=3, effort="fast"):
    return jc.quantizer(TRAIN, nbytes, key=0, method=method, effort=effort)


@pytest.mark.parametrize(
    ("method", "effort", "excess"),
    [
        ("trellis", "fast", 1.45),
        ("product", "fast", 1.7),
        ("residual", "fast", 1.9),
        pytest.param("neural", "fast", 1.45, marks=SLOW),
        pytest.param("trellis", "balanced", 1.35, marks=SLOW),
    ],
)
@pytest.mark.slow
def test_each_method_nears_the_gaussian_limit_in_its_bytes(method, effort, excess):
    fit = learned(method, 3, effort)
    assert fit.scheme.decoder.method == method and repr(method) in repr(fit)
    assert jc.compress(fit.scheme, TEST).shape == (500, 3)
    risk = jc.risk(fit.scheme, TEST)
    assert 1 < risk / gaussian_limit(3) < excess
    assert_allclose(fit.history[-1], risk, rtol=0.1)
    assert_allclose(fit.risk, jc.risk(fit.scheme, TRAIN), rtol=1e-5)


@SLOW
def test_sixteen_bits_an_entry_are_all_put_to_use():
    scheme = learned(None, 32).scheme
    assert jc.compress(scheme, TEST).shape == (500, 32)
    assert np.median(jc.encode(scheme, TEST).errors) < 4**3.5 * gaussian_limit(32)  # Bits lost.


@SLOW
@pytest.mark.parametrize(("scale", "offset"), [(1e-12, 0), (1e12, 0), (1, 1e3)])
def test_units_and_offsets_do_not_matter(scale, offset):
    scheme = jc.quantizer(scale * TRAIN + offset, 3, key=0, effort="fast").scheme
    risk = jc.risk(scheme, scale * TEST + offset) / scale**2
    assert_allclose(risk, jc.risk(learned("trellis").scheme, TEST), rtol=0.05)


@SLOW
def test_rows_of_unequal_lengths_get_a_gain():
    lengths = np.exp(normal(3500, 1, seed=1))
    train, test = np.split(np.vstack([TRAIN, TEST]) * lengths, [3000])
    scheme = jc.quantizer(train, 8, key=0, effort="fast").scheme
    errors = jc.encode(scheme, test).errors / lengths[3000:, 0] ** 2
    assert len(scheme.decoder.trellises[0].gains) == 16
    assert np.median(errors) < 2 * gaussian_limit(6)  # Two bytes may go to gains and to overload.


@SLOW
def test_the_default_finds_independent_discrete_columns_and_the_ends_of_pixels():
    discrete = np.random.default_rng(0).integers(4, size=(3000, 8))
    fit = jc.quantizer(discrete, 2, key=0)
    assert fit.scheme.decoder.trellises[0].branches == 256 and fit.risk < 0.05
    train, test = np.split(np.random.default_rng(0).permutation(jc.datasets.digits()), [1500])
    chosen, plain = (jc.quantizer(train, 4, key=0, method=own).scheme for own in (None, "trellis"))
    assert chosen.decoder.method == "neural" and jc.risk(chosen, test) < 0.97 * jc.risk(plain, test)


@SLOW
@pytest.mark.parametrize("method", [None, "product", "residual", "neural"])
@pytest.mark.parametrize("rows", [np.ones((1, 2)), np.full((30, 2), 7), np.eye(2)[[0, 1, 1]]])
def test_few_or_constant_rows_are_kept_whole(rows, method):
    fit = jc.quantizer(rows, 2, key=0, method=method, effort="fast")
    assert fit.risk < 1e-3 and jc.compress(fit.scheme, rows).shape == (len(rows), 2)


def test_a_stream_gives_the_same_scheme_and_another_key_does_not():
    again = jc.quantizer(
        lambda: np.array_split(TRAIN, 7), 3, key=0, effort="fast", method="trellis"
    )
    assert_same_tree(again.scheme, learned("trellis").scheme)
    other = jc.quantizer(TRAIN, 3, key=1, effort="fast")
    assert other.risk != again.risk


@SLOW
def test_very_wide_rows_are_cut_down_to_their_principal_axes(monkeypatch):
    monkeypatch.setattr("jaxcode._learning.models.quantizer._WIDEST", 16)
    mixing = np.linalg.qr(normal(40, 16))[0].T
    scheme = jc.quantizer(TRAIN @ mixing, 3, key=0, effort="fast").scheme
    assert jc.risk(scheme, TEST @ mixing) < 1.45 * gaussian_limit(3)


def test_files_and_pickles(tmp_path):
    scheme = learned("trellis").scheme
    jc.save(scheme, tmp_path / "scheme")
    assert rb"\"version\": 3" in (tmp_path / "scheme").read_bytes()
    for copy in jc.load(tmp_path / "scheme"), pickle.loads(pickle.dumps(scheme)):
        assert_same_tree(copy, scheme)
        assert_array_equal(jc.compress(copy, TEST), jc.compress(scheme, TEST))


@SLOW
def test_certificates_floors_plots_and_gradient_training_take_it_as_it_is():
    scheme = learned("trellis").scheme
    risk = float(jc.risk(scheme, TEST))
    certificate = jc.certify(scheme, TEST, domain=jc.sets.Ball(16, 6.0))
    assert certificate.empirical == pytest.approx(risk, rel=1e-4) and risk < certificate.upper < 2
    _, drift = decode_with_drift(scheme, jc.encode(scheme, TEST).indices, np.float32)
    assert 0 < drift.min() < drift.max() < 1e-5
    floors = jc.rate_distortion.floors(
        scheme, TEST, key=0, entropy=float(np.log(4.13 * DEVIATIONS).sum())
    )
    assert 0.8 * gaussian_limit(3) < max(floor.value for floor in floors) < risk
    assert jc.plot.reconstructions(scheme, TEST).lines and jc.plot.atoms(scheme).lines
    assert jc.fit(scheme, TRAIN, key=0, steps=50).risk < 1.02 * learned("trellis").risk
    pyplot.close("all")


def test_the_plot_of_error_against_bytes():
    centres = jc.Scheme(jc.sets.Basis(4), jc.decoders.Linear(TRAIN[:4]))
    schemes = [learned("trellis").scheme, centres]
    ax = jc.plot.error_against_bytes(TEST, {"_cost in $a_$": schemes, "one": centres})
    ax.figure.canvas.draw()
    assert ax.lines[0].get_xdata().tolist() == [1, 3]
    assert_allclose(ax.lines[0].get_ydata(), [jc.risk(own, TEST) for own in schemes[::-1]])
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["_cost in $a_$", "one"]
    pyplot.close("all")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"nbytes": 0}, "nbytes must be a whole number"),
        ({"nbytes": 1025}, "at most 1,024"),
        ({"nbytes": 17, "method": "product"}, "a row has 16"),
        ({"method": "opq"}, "method must be None or one of"),
        ({"effort": 3}, "effort must be one of"),
        ({"domain": jc.sets.Ball(16)}, "lies outside the domain"),
        ({"data": [[0.0], [np.nan]]}, "row 1 of data is not finite"),
        ({"data": 1e30 * TRAIN}, "overflow float32"),
    ],
)
def test_bad_input(changes, message):
    with pytest.raises(ValueError, match=message):
        jc.quantizer(**{"data": TRAIN, "nbytes": 2, "key": 0} | changes)


def test_a_far_row_is_coded_well_wherever_the_shuffle_puts_it():
    rows = np.random.default_rng(0).normal(size=(400, 4)).astype(np.float32)
    for place in range(0, 400, 25):  # Two or so of these land among the rows set aside.
        spoiled = rows.copy()
        spoiled[place] = 1000
        scheme = jc.quantizer(spoiled, 2, key=0, method="residual", effort="fast").scheme
        assert jc.encode(scheme, spoiled).errors[place] < 100
