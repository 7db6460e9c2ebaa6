"""Data frames, masked arrays and columns in mixed units."""

import datetime
import functools
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxcode as jc
from tests.examples import normal

ROWS = np.float64(normal(120, 2) @ normal(2, 4, seed=1) + 0.2 * normal(120, 4, seed=2)) + 9
NAMES = "age", "^b.*$", "$x_1$", "*"  # Names are text, whatever a library could read into them.
UNITS = np.array([1e-4, 1, 1e3, 1e6])
LIBRARIES = pytest.mark.parametrize("library", [pd, pl], ids=["pandas", "polars"])


def frame(library, rows, names=NAMES, **others):
    return library.DataFrame(others | dict(zip(names, np.transpose(rows), strict=True)))


@LIBRARIES
def test_columns_are_matched_by_name_and_saved(library, tmp_path):
    jc.save(jc.pca(frame(library, ROWS), 2).scheme, tmp_path / "scheme")
    scheme = jc.load(tmp_path / "scheme")
    assert scheme.columns == NAMES
    wanted = jc.encode(scheme, ROWS).errors
    turned = frame(library, ROWS[:, ::-1], NAMES[::-1], label=["text"] * 120)
    assert_allclose(jc.encode(scheme, turned).errors, wanted)
    assert_allclose(jc.encode(scheme, iter([turned[:50], turned[50:]])).errors, wanted, atol=1e-5)
    with pytest.raises(ValueError, match="lacks the column 'age'"):
        jc.risk(scheme, frame(library, ROWS[:, 1:], NAMES[1:]))


@LIBRARIES
@pytest.mark.parametrize("entry", ["1.5", datetime.date(2020, 1, 1)])
def test_a_column_that_is_not_numbers_is_named(library, entry):
    with pytest.raises(ValueError, match="column 'odd' of data must hold real numbers"):
        jc.pca(frame(library, ROWS, odd=[entry] * 120), 2)


@LIBRARIES
@pytest.mark.slow
def test_nulls_are_gaps_and_impute_gives_a_frame(library):
    whole = np.round(10 * ROWS)
    seen = (normal(120, 4, seed=3) > -1) | (np.arange(4) == 0)
    columns = {
        name: [int(x) if own else None for x, own in zip(*pair, strict=True)]
        for name, *pair in zip(NAMES, whole.T, seen.T, strict=True)
    }
    table = library.DataFrame(columns)
    table = table.convert_dtypes().set_index(np.arange(120)[::-1]) if library is pd else table
    fit = jc.pca(table, 2)
    plain = jc.pca(whole, 2, mask=seen)
    masked = np.ma.array(whole, mask=~seen)
    assert_allclose(
        [fit.risk, jc.risk(fit.scheme, table), jc.pca(masked, 2).risk], plain.risk, rtol=1e-4
    )
    filled = jc.impute(fit.scheme, table)
    assert type(filled) is type(table) and filled["age"].dtype == table["age"].dtype
    assert_allclose(np.float64(filled.to_numpy()), jc.impute(plain.scheme, masked), rtol=1e-4)
    assert library is pl or filled.index.equals(table.index)


def test_frames_that_go_by_position_and_columns_of_objects():
    wanted = jc.pca(ROWS, 2).risk
    numbered, named = pd.DataFrame(ROWS), frame(pd, ROWS)
    for train, test in (numbered, named), (named, numbered), (numbered, numbered[[2, 0, 3, 1]]):
        assert_allclose(jc.risk(jc.pca(train, 2).scheme, test), wanted, rtol=1e-5)
    assert jc.pca(frame(pd, ROWS).astype(object), 2).risk == wanted


def test_nan_in_a_plain_frame_is_a_gap_and_in_an_array_a_fault():
    table = frame(pd, np.where(np.eye(120, 4), np.nan, ROWS))
    scheme = jc.pca(table, 2).scheme
    assert jc.encode(scheme, table.to_numpy()).status[0] == jc.Status.NONFINITE_ROW
    assert jc.risk(scheme, table) == jc.risk(scheme, table.to_numpy(), mask=table.notna())
    assert np.isfinite(jc.anomaly_scores(scheme, table)).all()


def linear_fit(rows, k, **options):
    start = jc.Scheme(jc.sets.Ball(k, 100.0), jc.decoders.Linear(rows[:k] - rows[k], rows.mean(0)))
    return jc.fit(start, rows, key=0, **options)


LEARNERS = {
    "pca": jc.pca,
    "kmeans": functools.partial(jc.kmeans, key=0),
    "nmf": functools.partial(jc.nmf, key=0),
    "dictionary": functools.partial(jc.dictionary, key=0, nonzeros=1),
    "archetypes": functools.partial(jc.archetypes, key=0),
    "autodecoder": functools.partial(jc.autodecoder, key=0, hidden=(8,), steps=100),
    "fit": linear_fit,
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "pca")) for name in LEARNERS]
)
def test_standardize_takes_out_the_units_and_answers_in_them(name):
    rows, heard = ROWS * UNITS, []
    fit = LEARNERS[name](rows, 2, standardize=True, callback=heard.append)
    assert_allclose(fit.scheme.loss.weights, 1 / rows.var(0), rtol=1e-5)
    assert_allclose(fit.risk, LEARNERS[name](ROWS / ROWS.std(0), 2).risk, rtol=0.03)
    decoded = np.asarray(jc.decode(fit.scheme, jc.encode(fit.scheme, rows)))
    assert_allclose(np.mean((decoded - rows) ** 2 / rows.var(0), 0).sum(), fit.risk, rtol=1e-3)
    assert jc.risk(heard[-1].scheme, rows) < 2 * fit.risk


@pytest.mark.slow
def test_standardize_on_batches_with_gaps_and_a_constant_column():
    rows = np.c_[ROWS * UNITS, np.full(120, 0.1)]
    seen = normal(120, 5, seed=3) > -1
    whole = jc.pca(rows, 2, mask=seen, standardize=True)
    parts = jc.pca(lambda: np.array_split(rows, 3), 2, mask=seen, standardize=True)
    assert whole.scheme.loss.weights[-1] == 1
    assert_allclose(parts.risk, whole.risk, rtol=1e-3)
    errors = (jc.impute(whole.scheme, rows, mask=seen) - rows)[:, :4] / rows.std(0)[:4]
    assert np.sqrt(np.mean(errors[~seen[:, :4]] ** 2)) < 0.7


def test_a_file_of_format_4_opens_whole():
    scheme = jc.load(Path(__file__).parents[1] / "data" / "format4.safetensors")
    assert scheme.columns == ("größe", "b") and scheme.loss.delta == 2 and scheme.prior.noise == 0.5
    assert_array_equal(scheme.loss.weights, [1, 4])
    assert_allclose(scheme.prior.surprise([[3.0]]), [1.0])
    assert_allclose(jc.decode(scheme, [[1.0]]), [[1, 2]])


def test_scores_select_the_rows_of_a_frame():
    table = frame(pd, ROWS)
    scheme = jc.pca(table, 2).scheme
    table.iloc[7, 0] = 1000
    assert table[~(jc.anomaly_scores(scheme, table) <= 100)].index.tolist() == [7]


@LIBRARIES
def test_filled_columns_keep_their_precision(library):
    rows = np.float32(ROWS)
    rows[0, 1] = np.nan
    filled = jc.impute(jc.pca(frame(library, ROWS), 2).scheme, frame(library, rows)).to_numpy()
    assert filled.dtype == np.float32
    assert_array_equal(filled[1:], rows[1:])


def test_advice_for_a_frame_works():
    table = frame(pd, ROWS)
    scheme, held_out = jc.pca(table[:60], 2).scheme, table[60:].copy()
    with pytest.raises(ValueError, match=r"frame\.iloc\[\[i\]\]"):
        jc.impute(scheme, table.iloc[0])
    assert_array_equal(jc.impute(scheme, table.iloc[[0]]), ROWS[:1])

    held_out.iloc[3, 2] = np.nan
    box = jc.sets.Box(4, 0, [30, 31, 32, 33.5])
    for call in (
        functools.partial(jc.certify_tail, scheme, tolerance=5.0),
        functools.partial(jc.certify, scheme, domain=box, delta=0.05 / 3),
    ):
        with pytest.raises(ValueError, match=r"row 3 .* mask="):
            call(held_out.to_numpy())
        found = call(held_out)
        assert str(found) == str(call(held_out.to_numpy(), mask=held_out.notna()))
    assert "with probability 0.98333, if" in str(found)
    assert "Box(dim=4, low=0.0, high=(30.0, 31.0, 32.0, 33.5))" in str(found)
