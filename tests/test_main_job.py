"""The main job, by the `jaxcode` command."""

import os
import re
from pathlib import Path

import numpy as np
import pytest

import jaxcode as jc
from jaxcode.__main__ import main

pytestmark = pytest.mark.usefixtures("own_cache")
QUANTIZE = ["rows.npy", "--bytes", "1", "--method", "product", "--effort", "fast"]


def contents():
    return {path.name: path.is_file() and path.read_bytes() for path in Path().iterdir()}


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
    arguments += " --index index"
    assert main(arguments.split()) == 0
    text = capsys.readouterr().out
    assert "'trellis'" in text and "3 in place of 12, a ratio of 4" in text
    errors = np.sum((jc.decompress(jc.load("scheme"), np.load("codes")) - rows) ** 2, (1, 2))
    assert np.array_equal(jc.load("index").packed, np.load("codes"))
    held = np.random.default_rng(0).permutation(300)[:60]
    assert figure("held-out error", text) == pytest.approx(float(errors[held].mean()), rel=1e-3)
    assert figure("held-out error", text) < figure("risk <=", text)


def test_the_scheme_and_its_bytes_are_replaced_together(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = np.float32(np.arange(600).reshape(300, 2) % 7)
    np.save("rows.npy", rows)
    for name in "scheme", "codes", "codes.npy":
        Path(name).write_text("old")
    before = contents() | {"cache": False}
    arguments = [*QUANTIZE, "--save", "scheme", "--packed", "codes", "--force"]
    rename = os.replace

    def refuse_codes(source, target):
        if Path(target).name == "codes":
            raise OSError("No space left on device")
        rename(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", refuse_codes)
        assert main(arguments) == 2
    assert contents() == before and "saved" not in capsys.readouterr().out
    assert main(arguments) == 0
    np.testing.assert_allclose(jc.decompress(jc.load("scheme"), np.load("codes")), rows, atol=0.1)
    assert contents().keys() == before.keys() and Path("codes.npy").read_text() == "old"


def test_a_file_that_appears_during_training_is_kept(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("rows.npy", np.arange(20.0).reshape(10, 2))

    def learn(rows, *_, **__):
        Path("scheme").write_text("another run's")
        return jc.pca(rows, 1)

    monkeypatch.setattr(jc, "autodecoder", learn)
    assert main(["rows.npy", "--save", "scheme"]) == 2
    assert Path("scheme").read_text() == "another run's"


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
        (["rows.npy", "--index", "index"], "pass --bytes too"),
        (["--bytes", "1", "--index", "index"], "needs a DATA.npy"),
        (["rows.npy", "--bytes", "1", "--index", "rows.npy"], "overwrite the data"),
        (["rows.npy", "--packed", "codes.npy"], "pass --bytes too"),
        (["rows.npy", "--bytes", "1", "--packed", "codes.npy"], "pass --save too"),
        (["rows.npy", "--bytes", "1", "--save", "s", "--packed", "rows.npy"], "overwrite the data"),
        (["rows.npy", "--bytes", "1", "--save", "s", "--packed", "s"], "the file of --save"),
        (["--bytes", "1", "--save", "s", "--packed", "rows.npy", "--force"], "needs a DATA.npy"),
        (["rows.npy", "--save", "text.npy"], "text.npy exists; pass --force"),
        (["rows.npy", "--save", "~/text.npy"], "text.npy exists; pass --force"),
        (["rows.npy", "--save", "dangling"], "dangling exists; pass --force"),
        (["rows.npy", "--save", "pipe", "--force"], "only a regular file"),
        (["rows.npy", "--save", "loop", "--force"], "symbolic links"),
        (["rows.npy", "--save", "soft", "--force"], "overwrite the data"),
        (["soft", "--save", "hard", "--force"], "overwrite the data"),
        ([*QUANTIZE, "--save", "s", "--packed", "text.npy"], "text.npy exists; pass --force"),
        ([*QUANTIZE, "--save", "s", "--packed", "dangling", "--force"], "the file of --save"),
        ([*QUANTIZE, "--save", "twin", "--packed", "text.npy", "--force"], "the file of --save"),
    ],
)
def test_bad_input(arguments, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("rows.npy", np.arange(20).reshape(10, 2))
    (tmp_path / "text.npy").write_text("1,2\n3,4\n")
    monkeypatch.setenv("HOME", str(tmp_path))
    os.mkfifo("pipe")
    os.link("rows.npy", "hard")
    os.link("text.npy", "twin")
    for link, target in {"soft": "rows.npy", "dangling": "s", "loop": "loop"}.items():
        os.symlink(target, link)
    before = contents()
    assert main(arguments) == 2
    assert contents() == before
    printed = capsys.readouterr()
    assert message in printed.err and not printed.out
