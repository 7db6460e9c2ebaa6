"""What `help` and a notebook show."""

import html
import inspect
import re
import typing

import jax
import numpy as np
import pytest

import jaxcode as jc
from tests.interface import public

ROWS = np.random.default_rng(0).random((200, 4))
CUBE = jc.sets.Box(4)


def cells(result):
    lines = re.findall(r"<tr>(.*?)</tr>", result._repr_html_())
    return [[html.unescape(x) for x in re.findall(r">([^<>]*)</t[dh]>", line)] for line in lines]


@pytest.fixture(scope="module")
def fit():
    return jc.pca(ROWS[:100], 2)


def test_no_public_signature_is_expanded_or_quoted():
    values = [value for _, value in public() if callable(value)]
    methods = [
        method
        for kind in values
        for name, method in inspect.getmembers(kind, inspect.isfunction)
        if isinstance(kind, type) and name[0] != "_" and method.__module__.startswith("jaxcode")
    ]
    for value in values + methods:
        shown = str(inspect.signature(value))
        assert not re.search(r"typing\.|ForwardRef|(:|->) ['\"]", shown), shown


def test_a_signature_reads_like_its_source_and_can_be_evaluated():
    source = inspect.getsource(jc.encode).split('"""')[0].removeprefix("@public\ndef encode")
    source = re.sub(r"\s|,(?=\s*\))|:\s*$", "", source).replace('"', "'")
    assert str(inspect.signature(jc.encode)).replace(" ", "") == source
    assert typing.get_type_hints(jc.encode)["scheme"] is jc.Scheme


def test_an_encoding_counts_its_faulty_rows_apart():
    segment = jc.Scheme(jc.sets.Box(1), jc.decoders.Linear([[3.0, 4.0]]))
    shown = dict(cells(jc.encode(segment, [[3.0, 4.0], [6.0, 8.0], [np.nan, 0.0]])))
    assert (shown["rows"], shown["converged"], shown["nonfinite_row"]) == ("3", "2", "1")
    assert (shown["mean finite error"], shown["largest finite error"]) == ("12.5", "25")


def test_a_table_rounds_its_bounds_outwards(fit):
    ends = np.float32([0.12345678, 0.12345711, 0.123457])
    shown = dict(cells(jc.Bracket(*ends, True)))
    assert (shown["lower"], shown["upper"]) == ("0.123456", "0.123458")
    certificate = jc.certify(fit.scheme, ROWS[100:], domain=CUBE).replace(upper=0.50001)
    assert dict(cells(certificate))["upper"] == "0.5001"
    assert html.escape(certificate.assumptions) in certificate._repr_html_()


def test_a_users_text_stays_text():
    class Named(jc.decoders.Decoder):
        name: str

        def __call__(self, code):
            return code

    scheme = jc.Scheme(jc.sets.Ball(2), Named("<script>&"))
    assert "<script>" not in scheme._repr_html_()
    assert dict(cells(scheme))["decoder"] == "Named(name='<script>&')"


def test_each_result_shows_its_own_numbers(fit):
    centres = jc.Scheme(jc.sets.Basis(3), jc.decoders.Linear([[0.0], [5.0], [9.0]]))
    index = jc.Index(centres).add([[9.0], [0.0], [5.0]])
    assert dict(cells(index))["rows"] == "3"
    assert cells(index.search([[6.0]], 2)) == [["index", "score"], ["2", "1"], ["0", "9"]]
    assert dict(cells(jc.layer(centres, np.float32([[[6.0]]]))))["mean error"] == "1"
    assert dict(cells(fit))["risk"] == f"{fit.risk:.4g}"
    assert dict(cells(jc.posterior(fit.scheme, ROWS[:2], key=0)))["rows"] == "2"
    table = jc.paper_bounds(fit.scheme, ROWS[:100], domain=CUBE)
    assert [line[1] for line in cells(table)[1:]] == list(table)
    floors = jc.rate_distortion.floors(fit.scheme, ROWS[:100], key=0)
    assert [line[1] for line in cells(floors)[1:]] == [floor.method for floor in floors]


def test_a_long_table_is_cut_short_and_says_so():
    counts = np.arange(100)
    estimate = jc.CoveringEstimate(counts / 4, counts, counts)
    assert cells(estimate)[-1] == ["2.75", "11", "11"]
    assert "The first 12 of 100" in estimate._repr_html_()


def test_a_result_with_other_leaves_shows_their_shapes(fit):
    encoding = jc.encode(fit.scheme, ROWS[:5])
    assert dict(cells(jax.eval_shape(lambda: encoding)))["errors"] == "float32[5]"
    assert dict(cells(jax.tree.map(lambda x: np.stack([x, x]), fit)))["risk"] == "float32[2]"
