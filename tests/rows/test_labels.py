"""Whatever goes with labelled rows is matched by label."""

import decimal
import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
import safetensors
from numpy.testing import assert_allclose, assert_array_equal

import jaxcode as jc
from jaxcode.sklearn import SchemeImputer, SchemeTransformer
from tests.rows.containers import ORDER, TEXT

RANDOM = np.random.default_rng(0)
ROWS = np.float32((1 + np.arange(90)[:, None] % 3 + RANDOM.normal(size=(90, 4)) / 9) * [1, 2, 5, 9])
SEEN = np.arange(4) != RANDOM.integers(8, size=(90, 1))
FRAME, MASK = pd.DataFrame(ROWS, columns=TEXT), pd.DataFrame(SEEN, columns=TEXT)
TURNED = FRAME.iloc[:, ORDER]


@pytest.fixture(scope="module")
def scheme():
    return jc.pca(FRAME, 1).scheme


def halves(table):
    return lambda: (table[:50], table[50:])


@pytest.mark.parametrize(
    "arguments",
    [
        lambda: (TURNED, SEEN[:, ORDER]),
        lambda: (TURNED, MASK),
        lambda: (TURNED, pd.DataFrame(SEEN[:, ORDER])),
        lambda: (ROWS, MASK.iloc[:, ORDER]),
        lambda: (TURNED, MASK.iloc[::-1, ::-1]),
        lambda: (TURNED.assign(note="text"), np.c_[SEEN[:, ORDER], np.zeros(90, bool)]),
        lambda: (FRAME.assign(note="text"), SEEN),
        lambda: (halves(TURNED), SEEN[:, ORDER]),
        lambda: (halves(TURNED), halves(SEEN[:, ORDER])),
        lambda: ([FRAME[:7], TURNED[7:]], halves(MASK.iloc[:, ::-1])),
        lambda: (jc.shard(TURNED), SEEN[:, ORDER]),
        lambda: (jc.shard(TURNED), jc.shard(SEEN[:, ORDER])),
        lambda: (jc.shard(TURNED.where(MASK | (np.arange(4) < 2))), jc.shard(MASK)),
    ],
)
def test_masks(scheme, arguments):
    data, mask = arguments()
    assert_allclose(
        jc.encode(scheme, data, mask=mask).errors,
        jc.encode(scheme, ROWS, mask=SEEN).errors,
        1e-3,
        1e-6,
    )


def test_a_series_masks_columns(scheme):
    seen = pd.Series([True, True, False, True], TEXT)
    wanted = jc.risk(scheme, ROWS, mask=seen.to_numpy())
    assert jc.risk(scheme, TURNED, mask=seen[::-1]) == wanted


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (TURNED.assign(e=0), {"mask": SEEN}, "must have all 5 columns"),
        ([FRAME[:7], TURNED[7:]], {"mask": SEEN}, "batch 1 of data has its columns in another"),
        (FRAME, {"mask": MASK.drop(columns="b")}, "mask lacks the column 'b'"),
        (FRAME, {"mask": MASK.astype("boolean").where(MASK)}, "mask has gaps of its own"),
        (FRAME.set_axis(list("caba"), axis=1), {}, "label 'a' more than once"),
        (FRAME[30:], {"weights": pd.Series(1.0, range(1, 61))}, "the index of weights"),
        (np.int64(ROWS).astype("m8[s]"), {}, "real numbers, but holds timedelta"),
    ],
)
def test_what_is_ambiguous_is_refused(scheme, data, options, message):
    with pytest.raises(ValueError, match=message):
        jc.risk(scheme, data, **options)


def test_the_index_matches_weights_starts_and_groups(scheme):
    weights, shuffled = pd.Series(np.arange(90.0)), FRAME.sample(frac=1, random_state=0)
    wanted = jc.risk(scheme, ROWS, weights=np.arange(90))
    assert_allclose(jc.risk(scheme, shuffled, weights=weights), wanted, rtol=1e-6)
    assert_allclose(jc.risk(scheme, FRAME, weights=weights[::-1]), wanted, rtol=1e-6)
    starts = pd.DataFrame(np.where(np.arange(90) == 3, np.nan, 0))[::-1]
    assert np.flatnonzero(~jc.encode(scheme, FRAME, init=starts).converged).tolist() == [3]
    groups, plain = pd.Series(np.arange(90) ** 2 % 7), jc.Scheme(scheme.codebook, scheme.decoder)
    shares = [
        jc.certify_tail(plain, own, 0.2, groups=groups).empirical for own in (FRAME, shuffled)
    ]
    assert_allclose(*shares)


def test_a_losss_weights_and_a_domain_follow_the_columns(scheme, tmp_path):
    weights, high = pd.Series([1.0, 2, 3, 4], TEXT), pd.Series([5.0, 9, 20, 35], TEXT)
    plain = {
        "loss": jc.losses.Squared(weights.to_numpy()),
        "domain": jc.sets.Box(4, 0, high.to_numpy()),
    }
    labelled = {
        "loss": jc.losses.Squared(weights[::-1]),
        "domain": jc.sets.Box(4, 0 * high.iloc[ORDER], high),
    }
    wanted = jc.risk(scheme.replace(**plain), 2 * ROWS)
    unnamed = scheme.replace(columns=None, **labelled)
    jc.save(unnamed, tmp_path / "scheme")
    for own in scheme.replace(**labelled), unnamed, jc.load(tmp_path / "scheme"):
        assert jc.risk(own, 2 * FRAME) == wanted
    assert jc.pca(FRAME, 1, loss=labelled["loss"]).risk == jc.pca(ROWS, 1, loss=plain["loss"]).risk


def test_an_operator_and_starting_atoms_follow_the_columns(scheme):
    matrix = pd.DataFrame(RANDOM.normal(size=(4, 2)), TEXT, ["x", "y"])
    found = jc.encode(scheme, (FRAME @ matrix)[["y", "x"]], operator=matrix[::-1])
    wanted = jc.encode(scheme, ROWS @ matrix.to_numpy(), operator=matrix.to_numpy())
    assert_allclose(found.codes, wanted.codes, rtol=1e-5)
    held = jc.kmeans(FRAME, 3, key=0, init=TURNED[:1], fixed=[0]).scheme
    assert_array_equal(held.decoder.weight[0], ROWS[0])


@pytest.mark.parametrize(
    "labels",
    [
        [7, 3, 5, 1],
        [0.5, 1.5, None, "x"],
        [("a", 1), ("a", 2), ("b", 1), ("b", 2)],
        pd.date_range("2020", periods=4),
    ],
)
def test_labels_of_any_kind_outlast_a_file_and_a_pickle(labels, tmp_path):
    table = pd.DataFrame(ROWS, columns=pd.Index(labels))
    fit = jc.pca(table, 1)
    jc.save(fit.scheme, tmp_path / "scheme")
    for own in jc.load(tmp_path / "scheme"), pickle.loads(pickle.dumps(fit.scheme)):
        assert own.columns == fit.scheme.columns
        assert_allclose(jc.risk(own, table.iloc[:, ORDER]), fit.risk, rtol=1e-4)


def test_an_estimator_that_starts_from_a_scheme_with_another_order(scheme):
    model = SchemeTransformer(scheme, random_state=0).fit(TURNED)
    assert_allclose(model.scheme_.decoder.bias, ROWS.mean(0), rtol=1e-2)
    decoded = jc.decode(model.scheme_, jc.encode(model.scheme_, ROWS))
    assert_allclose(model.inverse_transform(model.transform(FRAME)), decoded[:, ORDER], rtol=1e-5)
    imputer = SchemeImputer(scheme, random_state=0).set_output(transform="pandas").fit(TURNED)
    assert_allclose(imputer.transform(FRAME.where(MASK))[TEXT], ROWS, rtol=0.5)


@pytest.mark.parametrize("kind", ["pandas", "polars", "array", "objects"])
def test_impute_changes_no_observed_value(kind):
    stamps = (2**53 + 1 + 2 * np.int64(1e12 * np.float64(ROWS[:, 0]))).tolist()
    if kind == "objects":
        stamps = [decimal.Decimal(stamp) / 7 for stamp in stamps]
    cells = [stamp if seen else None for stamp, seen in zip(stamps, SEEN[:, 0], strict=True)]
    if kind == "array":
        data = np.ma.array(np.c_[stamps, np.int64(1e3 * ROWS[:, 1:])], mask=~SEEN)
    elif kind == "polars":
        data = pl.DataFrame({"a": cells, "b": ROWS[:, 1]})
    else:
        data = FRAME.assign(a=pd.array(cells, object if kind == "objects" else "Int64"))
    filled = jc.impute(jc.pca(data, 1, standardize=True).scheme, data)
    column = (
        (filled[:, 0] if kind == "array" else filled["a"]).tolist()
        if kind != "polars"
        else filled["a"].to_list()
    )
    assert all(new == old for new, old in zip(column, cells, strict=True) if old is not None)
    assert_allclose(np.float64(column), np.float64(stamps), rtol=1e-3)


def test_a_file_of_format_5_opens(scheme, tmp_path):
    path = Path(__file__).parents[1] / "data" / "format5.safetensors"
    stored = jc.load(path)
    assert stored.columns == (2020, ("a", 1), "b")
    assert sorted(stored.decoder.weight.tolist()) == [[1.7e9 + 0.25, 0, 1], [1.7e9 + 20.25, 1, 3]]
    for own, version in (stored, 5), (scheme, 4):
        jc.save(own, tmp_path / "scheme")
        with safetensors.safe_open(tmp_path / "scheme", "numpy") as file:
            assert json.loads(file.metadata()["jaxcode"])["version"] == version


def test_the_index_counts_for_shards_batches_and_options(scheme):
    spoilt, turned = FRAME.where(MASK, -999), MASK[::-1]
    wanted = jc.risk(scheme, ROWS, mask=SEEN)
    assert_allclose(jc.risk(scheme, jc.shard(spoilt), mask=turned), wanted, rtol=1e-4)
    for batches in [spoilt[:50], spoilt[50:]], [spoilt[:50], spoilt[50:].reset_index(drop=True)]:
        assert_allclose(jc.risk(scheme, batches, mask=MASK), wanted, rtol=1e-4)
    for batches in [spoilt[:50], spoilt[50:]], [spoilt]:
        with pytest.raises(ValueError, match="the index of mask differs"):
            jc.risk(scheme, batches, mask=turned)
    gappy = spoilt.assign(a=spoilt["a"].where(np.arange(90) > 0))
    model = SchemeImputer("pca", 1, options={"mask": turned}).fit(gappy)
    assert_allclose(model.scheme_.decoder.bias, ROWS.mean(0), rtol=0.02)


def test_labels_in_a_list_of_rows_and_after_a_text_file(scheme):
    assert jc.risk(scheme, [row for _, row in TURNED.iterrows()]) == jc.risk(scheme, ROWS)
    numbered = scheme.replace(columns=range(4))
    assert jc.risk(numbered, TURNED.set_axis(list(map(str, ORDER)), axis=1)) == jc.risk(
        scheme, ROWS
    )
    with pytest.raises(ValueError, match="low has no labels"):
        jc.sets.Box(4, np.arange(4), pd.Series(9, TEXT))


def test_impute_gives_back_the_kind_of_table(scheme):
    assert jc.impute(scheme, FRAME[:0]).shape == (0, 4)
    vectors = pl.DataFrame({"row": np.where(SEEN, ROWS, np.nan)})
    assert jc.impute(scheme, vectors).schema == vectors.schema


def test_batches_of_a_mask_keep_in_step_with_the_datas(scheme, monkeypatch):
    monkeypatch.setattr("jaxcode._rows.source.BLOCK_NUMBERS", 64 * 16)
    spoilt, wanted = FRAME.where(MASK, -999), jc.risk(scheme, ROWS, mask=SEEN)
    named = spoilt.rename(index=str)
    for data, mask in [
        (halves(spoilt), [MASK[:7], MASK[7:]]),
        (halves(spoilt[::-1]), halves(MASK[::-1])),
        (halves(named), halves(MASK)),
        (halves(named), [MASK[:7], MASK[7:].reset_index(drop=True)]),
    ]:
        assert_allclose(jc.risk(scheme, data, mask=mask), wanted, rtol=1e-4)
    for data, mask in [
        (halves(spoilt), halves(MASK[::-1])),
        (halves(spoilt), [MASK[50:], MASK[:50]]),
        (halves(named), halves(MASK.rename(index=str)[::-1])),
        (halves(spoilt.sample(frac=1, random_state=0)), lambda: [MASK]),
    ]:
        with pytest.raises(ValueError, match="the index of mask differs"):
            jc.risk(scheme, data, mask=mask)
