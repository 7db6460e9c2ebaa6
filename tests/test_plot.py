"""What each plot draws, read back from its axes; and the reprs."""

import math

import jax
import numpy as np
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose

import jaxcode as jc
from jaxcode import plot, sets
from jaxcode.decoders import Linear, from_function
from tests.examples import affine, network, normal

# It keeps the first two of an image's four pixels.
HALF = jc.Scheme(sets.Ball(2, 9.0), Linear(np.eye(2, 4)), row_shape=(2, 2))
ROWS = np.float32([[0, 1, 1, 0.5], [1, 0.25, 0, 1]])


@pytest.fixture(autouse=True)
def figures():
    yield
    for number in pyplot.get_fignums():
        pyplot.figure(number).canvas.draw()
    pyplot.close("all")


def cells(ax):
    """The colours of a grid of 2 x 2 images, by line, column and pixel."""
    sheet = np.asarray(ax.images[0].get_array())
    grid = sheet.reshape(len(sheet) // 3, 3, -1, 3, 4).swapaxes(1, 2)[:, :, :2, :2]
    return grid.reshape(*grid.shape[:2], 4, 4)


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


NAMES = ["$x^$", "_base", 7, ("a", 1), None, r"\$5 or $6"]
TEXTS = ["$x^$", "_base", "7", "('a', 1)", "None", r"\$5 or $6"]
CENTRES = jc.Scheme(sets.Basis(2), Linear(ROWS))


def named(value):
    return dict.fromkeys(NAMES, value)


@pytest.mark.parametrize(
    "draw",
    [
        lambda: plot.history(named(jc.Fit(HALF, np.ones(2), True, None, 1.0))),
        lambda: plot.errors(named([1.0, 2.0])),
        lambda: plot.bounds([1, 2], named([2.0, 1.0]), trivial=3),
        lambda: plot.rate_distortion(ROWS, named(CENTRES), key=0, rates=[0.0]),
        lambda: plot.error_against_bytes(ROWS, named(CENTRES)),
        lambda: plot.latent_map(HALF, normal(6, 4), labels=np.fromiter(NAMES, object), count=2),
        lambda: plot.gallery(named(ROWS)),
    ],
)
def test_names_are_plain_text_and_the_warning_filters_are_left_alone(draw, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr("warnings.catch_warnings")
        ax = draw()
    texts = ax.get_legend().get_texts() if ax.get_legend() else ax.get_yticklabels()
    ax.figure.canvas.draw()
    assert {text.get_text() for text in texts if not text.get_parse_math()} >= set(TEXTS)


def test_a_legend_keeps_what_the_axes_already_show():
    ax = pyplot.subplots()[1]
    ax.plot([1], label="$x^2$")
    plot.errors({"_first $x^$": [1.0]}, ax=ax)
    plot.errors({"second": [2.0]}, ax=ax)
    assert legend(ax) == ["$x^2$", "_first $x^$", "second"]
    assert [text.get_parse_math() for text in ax.get_legend().get_texts()] == [True, False, False]


def test_originals_stand_above_their_reconstructions():
    given = pyplot.subplots()[1]
    assert plot.reconstructions(HALF, ROWS, ax=given) is given
    assert_allclose(cells(given)[..., 0], [ROWS, ROWS * [1, 1, 0, 0]], atol=0.01)
    assert [text.get_text() for text in given.get_yticklabels()] == ["original", "decoded"]
    hidden = cells(plot.reconstructions(HALF, ROWS, mask=[0, 1, 1, 1], count=1))
    assert hidden.shape[1] == 1 and hidden[0, 0, 0, 2] > hidden[0, 0, 0, 0]


def test_atoms_of_both_signs_are_red_and_blue():
    scheme = HALF.replace(decoder=Linear([[2, -2, 0, 0], [0, 0, 0, 1e-3]]))
    red, _, blue, _ = np.moveaxis(cells(plot.atoms(scheme))[0], -1, 0)
    assert np.sign((red - blue).round(1)).tolist() == [[1, -1, 0, 0], [0, 0, 0, 1]]


def test_centres_keep_their_brightness_and_pairs_are_points():
    centres = jc.Scheme(sets.Basis(2), Linear(ROWS * [[1], [0.5]]), row_shape=(2, 2))
    assert_allclose(cells(plot.atoms(centres))[0, ..., 0], ROWS * [[1], [0.5]], atol=0.01)
    (points,) = plot.atoms(jc.Scheme(sets.Basis(4), Linear(ROWS.T))).collections
    assert_allclose(points.get_offsets(), ROWS.T)


def test_a_latent_map_is_blank_off_the_codebook():
    scheme = jc.Scheme(sets.Simplex(3), Linear(np.eye(3, 4)), starts=np.eye(3), row_shape=(2, 2))
    drawn = cells(plot.latent_map(scheme, count=4))
    assert_allclose(drawn[..., 3].max(2), np.tri(4))
    assert_allclose(drawn[3, :, :3, 0].sum(1), 1 / 0.875, atol=0.02)


def test_decoded_curves_have_their_originals_behind_them():
    lines = plot.reconstructions(HALF, ROWS[:1], row_shape=4).lines
    _, behind, original, decoded = (line.get_ydata() for line in lines)
    assert_allclose(np.diff(behind), np.diff(original))
    assert_allclose(behind[:2], decoded[:2], atol=1e-5)


def test_interpolations_run_from_one_code_to_the_other():
    ax = plot.interpolations(HALF, ROWS[:1], ROWS[1:], count=3)
    assert_allclose(cells(ax)[0, :, :2, 0], [[0, 1], [0.5, 0.625], [1, 0.25]], atol=0.01)


def test_a_latent_map_puts_each_image_at_its_code():
    ax = plot.latent_map(HALF, ROWS * 3, labels=["a", "b"], count=2)
    assert_allclose(ax.images[0].get_extent(), [0, 3, 0.75, 3], atol=1e-5)
    codes = [[[x, y] for x in (0.75, 2.25)] for y in (2.4375, 1.3125)]
    assert_allclose(cells(ax)[:, :, :2, 0] * 2.4375, codes, atol=0.02)
    assert_allclose([dots.get_offsets()[0] for dots in ax.collections], 3 * ROWS[:, :2], atol=1e-5)
    assert legend(ax) == ["a", "b"]


def test_curves_colour_images_and_spare_places():
    assert len(plot.latent_map(network(), count=3).lines) == 9
    (line,) = plot.gallery([[0, 4, 2]]).lines
    assert_allclose(np.diff(line.get_ydata()) / np.ptp(line.get_ydata()), [1, -0.5])
    colours = np.random.default_rng(0).integers(256, size=(11, 2, 2, 3), dtype=np.uint8)
    colours[0, 0, 0, :2] = 0, 255
    drawn = cells(plot.gallery(colours)).reshape(12, 2, 2, 4)
    assert_allclose(drawn[:11, ..., :3], colours / 255)
    assert drawn[:11, ..., 3].all() and not drawn[11].any()


def test_history():
    fit = jc.pca(ROWS, 1).replace(history=np.float32([100, 2, 1]))
    ax = plot.history({"PCA": fit})
    assert ax.lines[0].get_xydata().tolist() == [[1, 100], [2, 2], [3, 1]]
    assert ax.get_yscale() == "log" and legend(ax) == ["PCA"]


def test_every_error_is_in_a_bar_or_is_counted():
    ax = plot.errors({"near": [1, 2, 3, np.nan], "far": [2, 1e4]}, threshold=2.5)
    assert sum(bar.get_height() for bar in ax.patches) == 5
    assert legend(ax) == ["near (33.3% above, 1 not finite)", "far (50.0% above)", "threshold"]
    assert ax.lines[0].get_xdata()[0] == 2.5 and ax.get_xscale() == "log"
    assert sum(bar.get_height() for bar in plot.errors(jc.encode(HALF, ROWS)).patches) == 2


def test_the_trivial_bound_is_always_in_view():
    ax = plot.bounds([10, 100], {"low": [0.1, 0.01], "vast": [np.inf, 1]}, trivial=784)
    assert ax.lines[-1].get_ydata()[0] == 784 < ax.get_ylim()[1]
    assert ax.lines[0].get_xydata().tolist() == [[10, 0.1], [100, 0.01]]


def test_schemes_are_placed_on_the_rate_distortion_curve():
    pair = jc.Scheme(sets.Basis(2), Linear([[-0.5], [0.5]]))
    schemes = {"pair": pair, "segment": pair.replace(codebook=sets.Ball(2, 0.0))}
    curve, point, level = plot.rate_distortion([[-1], [1]], schemes, key=0, rates=[1, 0]).lines
    assert_allclose(curve.get_xydata(), [[0, 1], [1, 0]], atol=1e-5)
    assert_allclose(point.get_xydata(), [[math.log(2), 0.25]])
    assert level.get_ydata()[0] == 1


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: plot.atoms(network()), "only a linear decoder"),
        (lambda: plot.reconstructions(HALF, ROWS * [[1], [np.nan]]), "row 1 of data.*mask="),
        (lambda: plot.gallery(normal(2, 3, 8, 8)), "channels last"),
        (lambda: plot.gallery(ROWS, row_shape=(3, 2)), "does not hold"),
        (lambda: plot.gallery({"a": ROWS, "b": ROWS.T}), "one shape"),
        (lambda: plot.latent_map(HALF, coordinates=(0, 2)), "two of the code's 2"),
        (lambda: plot.latent_map(HALF, ROWS, labels=[1]), "one entry for each row"),
        (lambda: plot.interpolations(HALF, ROWS, ROWS[:1]), "last has 1"),
        (lambda: plot.latent_map(HALF.replace(codebook=sets.Basis(2))), "finite codebook"),
        (lambda: plot.gallery(ROWS, ax=np.empty(2, object)), "one matplotlib Axes"),
        (lambda: jc.decode(HALF, jc.transport.nearest_law(HALF, ROWS)), "pass its .codes"),
        (lambda: jc.pca(ROWS * np.nan, 1), "take mask="),
        (lambda: plot.history(HALF), "must be the Fit"),
        (lambda: plot.errors([np.nan]), "no finite errors"),
        (lambda: plot.bounds([1, 2], {"a": [1]}, trivial=1), "shape"),
    ],
)
def test_bad_input_leaves_no_figure(draw, message):
    with pytest.raises(ValueError, match=message):
        draw()
    assert not pyplot.get_fignums()


def test_reprs_are_short():
    rows = np.vstack([ROWS, ROWS[:1] * np.nan])
    certificate = jc.Certificate(1.23401, 1.0, 0.05, 4.0, "betting", "assumptions", HALF)
    shown = {
        "Scheme(codebook=Ball(dim=2, radius=9.0), decoder=Linear(weight=float32[2, 4]), "
        "row_shape=(2, 2))": HALF,
        "Encoding(2 rows, mean error 1.125, 2 converged)": jc.encode(HALF, ROWS),
        "Encoding(3 rows, mean error nan, 2 converged, 1 nonfinite_row)": jc.encode(HALF, rows),
        "Product(*[Basis(dim=4)] * 16)": sets.Product(*[sets.Basis(4)] * 16),
        "Function(fn='affine', weights=8)": from_function(affine, ROWS),
        "Certificate(upper=1.235, empirical=1.0, delta=0.05, trivial=4.0, "
        "method='betting')": certificate,
    }
    for text, value in shown.items():
        assert repr(value) == text
        assert repr(jax.tree.map(lambda leaf: object(), value)).startswith(text.split("(")[0])
