"""The main job, by the `jaxcode` command."""

import re

import numpy as np
import pytest

import jaxcode as jc
from jaxcode.__main__ import main

pytestmark = pytest.mark.usefixtures("own_cache")


def figure(label, text):
    return float(re.search(rf"{label} +([\d.e+-]+)", text).group(1))


def test_digits(capsys, tmp_path):
    assert main(["--save", str(tmp_path / "digits.safetensors")]) == 0
    text = capsys.readouterr().out
    assert figure("PCA", text) > 2.5 * figure("  jaxcode", text)
    assert figure("  jaxcode", text) < figure("risk <=", text) < figure("PCA", text)
    assert jc.load(tmp_path / "digits.safetensors").row_shape == (8, 8)


@pytest.mark.slow
def test_own_rows_without_a_range(capsys, tmp_path):
    angles = np.linspace(0, 3, 50)
    np.save(tmp_path / "arc.npy", np.stack([np.cos(angles), np.sin(angles)], 1))
    assert main([str(tmp_path / "arc.npy"), "-k", "1", "--seed", str(10**30)]) == 0
    text = capsys.readouterr().out
    assert figure("PCA", text) > 10 * figure("  jaxcode", text)
    assert "certificate: none, because no range was declared" in text


@pytest.mark.slow
def test_a_quantizer_with_its_files(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = np.random.default_rng(0).random((300, 2, 3)).astype(np.float16)
    np.save("rows.npy", rows)
    arguments = "rows.npy --bytes 3 --effort fast --save scheme --packed codes --range 0 1"
    assert main(arguments.split()) == 0
    text = capsys.readouterr().out
    assert "'trellis'" in text and "3 in place of 12, a ratio of 4" in text
    errors = np.sum((jc.decompress(jc.load("scheme"), np.load("codes")) - rows) ** 2, (1, 2))
    held = np.random.default_rng(0).permutation(300)[:60]
    assert figure("held-out error", text) == pytest.approx(float(errors[held].mean()), rel=1e-3)
    assert figure("held-out error", text) < figure("risk <=", text)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.npy"], "No such file"),
        (["text.npy"], "not a whole .npy file"),
        (["rows.npy", "--range", "-1e3", "1"], "row 1 of rows.npy lies outside"),
        (["rows.npy", "-k", "3"], "k = 3 needs"),
        (["rows.npy", "--save", "rows.npy"], "overwrite the data"),
        (["rows.npy", "--save", "nowhere/scheme"], "writable folder"),
        (["rows.npy", "--save", "text.npy/scheme"], "writable folder"),
        (["rows.npy", "--bytes", "0"], "--bytes must be a whole number"),
        (["rows.npy", "--bytes", "3", "--method", "product"], "needs an entry for each"),
        (["rows.npy", "--bytes", "1", "-k", "1"], "pass one of them"),
        (["rows.npy", "--packed", "codes.npy"], "pass --bytes too"),
        (["rows.npy", "--bytes", "1", "--packed", "codes.npy"], "pass --save too"),
        (["rows.npy", "--bytes", "1", "--save", "s", "--packed", "rows.npy"], "overwrite the data"),
        (["rows.npy", "--bytes", "1", "--save", "s", "--packed", "s"], "the file of --save"),
    ],
)
def test_bad_input(arguments, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("rows.npy", np.arange(20).reshape(10, 2))
    (tmp_path / "text.npy").write_text("1,2\n3,4\n")
    assert main(arguments) == 2
    printed = capsys.readouterr()
    assert message in printed.err and not printed.out
