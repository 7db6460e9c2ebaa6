"""Saving and loading."""

import contextlib
import json
import os
import socket
import stat
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose

import jaxcode as jc
from jaxcode import sets
from jaxcode._registry import BY_NAME
from jaxcode._scheme import training_hashes
from jaxcode._storage.structure import describe, rebuild
from jaxcode._storage.writing import write_files
from jaxcode.decoders import MLP, Linear, from_function
from tests.examples import SETS, affine, assert_same_tree, network, normal

FORMAT_1 = Path(__file__).parent / "data" / "format1.safetensors"
# With the optional keys: k-means of TRAINING_ROWS.
FORMAT_1_IN_FULL = FORMAT_1.with_name("format1_in_full.safetensors")
TRAINING_ROWS = np.arange(150).reshape(50, 3) / 7


@pytest.fixture
def path(tmp_path):
    return tmp_path / "scheme.safetensors"


@pytest.mark.parametrize(
    "scheme",
    [
        *(jc.Scheme(codebook, Linear(normal(4, 3).T)) for codebook in SETS.values()),
        jc.Scheme(
            sets.SparseBall(16, 3, 0.1),
            MLP([16, 5, 6], key=0, activation="tanh", final_activation="sigmoid", bias=False),
            sets.Box(6, -0.1, np.arange(6)),
            normal(4, 16),
            (3, 2),
        ),
    ],
)
def test_every_field_survives(scheme, path):
    jc.save(scheme, path)
    assert_same_tree(jc.load(str(path)), scheme)
    assert os.listdir(path.parent) == [path.name]


def test_float64_survives_without_x64(path):
    with jax.enable_x64(True):
        scheme = jc.Scheme(sets.Ball(1), Linear(np.array([[1 / 3]])))
    jc.save(scheme, path)
    loaded = jc.load(path)
    assert_same_tree(loaded, scheme)
    assert_allclose(jc.decode(loaded, [0.75]), [0.25])


def test_format_1_opens():
    scheme = jc.load(FORMAT_1)
    kinds = [type(factor).__name__ for factor in scheme.codebook.sets]
    assert kinds == [
        *("Ball", "Sphere", "Box", "Simplex", "L1Ball"),
        *("NonnegativeBall", "SparseBall", "Basis", "Finite"),
    ]
    assert scheme.codebook.sets[6].nonzeros == 1
    assert scheme.row_shape == (2, 2)
    wanted = [[0.0654334, 0.1838523], [0.0659628, -0.1458306]]
    assert_allclose(jc.decode(scheme, scheme.starts[0]), wanted, rtol=1e-5)


def test_a_field_that_a_file_lacks_takes_its_default():
    scheme = jc.Scheme(sets.Ball(2), Linear(normal(2, 3)))
    arrays = {}
    structure = describe(scheme, arrays)
    fields = structure["fields"]
    del fields["starts"], fields["codebook"]["fields"]["radius"]
    assert_same_tree(rebuild(structure, arrays, None), scheme)
    del fields["codebook"]["fields"]["dim"]
    with pytest.raises(ValueError, match="Ball has the fields"):
        rebuild(structure, arrays, None)


def test_every_exported_set_and_decoder_is_registered():
    exported = {
        name
        for module in (sets, jc.decoders, jc.losses)
        for name in module.__all__
        if isinstance(getattr(module, name), type)
    }
    others = {"Scheme", "Encoder", "Trellis", "Prior", "Tagged", "Union"}
    assert exported - {"Set", "Decoder", "Norms", "Loss"} == set(BY_NAME) - others


def test_a_file_holds_no_hashes(path):
    scheme = jc.pca(TRAINING_ROWS, 1).scheme
    jc.save(scheme, path)
    content = path.read_bytes()
    assert training_hashes(scheme) and not training_hashes(jc.load(path))
    jc.save(jax.tree.map(lambda leaf: leaf, scheme), path)
    assert path.read_bytes() == content


def test_an_earlier_releases_file_knows_its_training_rows():
    scheme = jc.load(FORMAT_1_IN_FULL)
    jc.error_threshold(scheme, TRAINING_ROWS + 0.01, coverage=0.9)
    with pytest.raises(ValueError, match="50 of its 50 rows"):
        jc.error_threshold(scheme, TRAINING_ROWS, coverage=0.9)


@pytest.mark.parametrize("label", [b'"I32"', b'"U32"'])
def test_a_changed_type_is_refused_even_without_its_checksum(path, label):
    parts = FORMAT_1.read_bytes().split(b'"F32"')
    assert len(parts) > 4
    for place in range(1, len(parts)):
        path.write_bytes(b'"F32"'.join(parts[:place]) + label + b'"F32"'.join(parts[place:]))
        try:
            loaded = jc.load(path)
        except ValueError as error:
            assert "damaged" in str(error)
        else:  # Zeros read the same in either type.
            jax.tree.map(np.testing.assert_array_equal, loaded, jc.load(FORMAT_1))


def test_no_changed_bit_changes_the_scheme(path):
    scheme, content = jc.load(FORMAT_1_IN_FULL), FORMAT_1_IN_FULL.read_bytes()
    for place, byte in enumerate(content):
        path.write_bytes(content[:place] + bytes([byte ^ 1 << place % 8]) + content[place + 1 :])
        with contextlib.suppress(ValueError):
            assert_same_tree(jc.load(path), scheme)


@pytest.mark.parametrize(("old", "new"), [(b'"F32"', b'"I32"'), (b"[2,3]", b"[3,2]")])
def test_the_checksum_covers_types_and_shapes(path, old, new):
    jc.save(jc.Scheme(sets.Ball(1), from_function(ignoring, normal(2, 3))), path)
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(ValueError, match="checksum of its types and shapes"):
        jc.load(path)


def ignoring(params, code):
    return code


def test_parameters_of_every_type_survive(path):
    types = ["float8_e4m3fn", "float8_e5m2", "float8_e3m4", "float4_e2m1fn", "bfloat16", "int4"]
    arrays = {name: np.array([1, -2]).astype(name) for name in [*types, "bool", "complex64"]}
    keys = [jax.random.key(1), jax.random.split(jax.random.key(2, impl="rbg"))]
    scheme = jc.Scheme(sets.Ball(1), from_function(ignoring, (arrays, keys)))
    jc.save(scheme, path)
    loaded_arrays, loaded_keys = jc.load(path, like=scheme).decoder.params
    assert_same_tree(loaded_arrays, arrays)
    assert all((old == new).all() for old, new in zip(keys, loaded_keys, strict=True))


def test_a_type_that_no_file_holds_is_named(path, x64):
    scheme = jc.Scheme(sets.Ball(1), from_function(ignoring, np.ones(2, complex)))
    with pytest.raises(ValueError, match="no arrays of type complex128"):
        jc.save(scheme, path)
    assert not os.listdir(path.parent)


def test_own_function_needs_like(path):
    scheme = jc.Scheme(sets.Ball(3, 2), from_function(affine, normal(3, 6)), starts=normal(2, 3))
    jc.save(scheme, path)
    with pytest.raises(ValueError, match="like="):
        jc.load(path)
    like = jc.Scheme(sets.Ball(3), from_function(affine, jnp.zeros((3, 6))))
    assert_same_tree(jc.load(path, like=like), scheme)
    with pytest.raises(ValueError, match="in the file, but"):
        jc.load(path, like=like.replace(decoder=from_function(affine, jnp.zeros((3, 5)))))


def test_a_failed_write_leaves_the_old_file(path, monkeypatch):
    jc.save(network(0), path)
    with pytest.raises(ValueError, match="not finite"):
        jc.save(jax.tree.map(lambda leaf: leaf * np.nan, network(1)), path)
    with pytest.raises(ValueError, match="radius must be"):
        jc.save(jax.tree.map(lambda leaf: -leaf, network(1)), path)

    def full(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        jc.save(network(1), path)
    assert_same_tree(jc.load(path), network(0))
    assert os.listdir(path.parent) == [path.name]


def make_socket(path):
    with socket.socket(socket.AF_UNIX) as own, contextlib.chdir(path.parent):
        own.bind(path.name)


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir, make_socket])
def test_only_a_regular_file_is_replaced(path, make):
    make(path)
    (link := path.with_name("link")).symlink_to(path)
    before = path.stat().st_mode
    for target in path, link:
        with pytest.raises(ValueError, match="only a regular file"):
            jc.save(network(), target)
    assert path.stat().st_mode == before and link.is_symlink()
    assert len(os.listdir(path.parent)) == 2


def test_a_link_is_followed_and_a_mode_is_kept(path):
    (link := path.with_name("link")).symlink_to(path)
    jc.save(network(0), link)
    path.chmod(0o640)
    jc.save(network(1), link)
    assert link.is_symlink() and stat.S_IMODE(path.stat().st_mode) == 0o640
    assert_same_tree(jc.load(path), network(1))


def fail_at(monkeypatch, name, calls, error, *, after=False):
    """Have these calls of a function of `os` raise, in place of their work or after it."""
    function, count = getattr(os, name), iter(range(1, 99))

    def failing(*arguments):
        fails = next(count) in calls
        if after or not fails:
            function(*arguments)
        if fails:
            raise error

    monkeypatch.setattr(os, name, failing)


def contents(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("old", [{}, {"a": b"old a", "b": b"old b"}])
@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
@pytest.mark.parametrize("name", ["fsync", "replace"])
@pytest.mark.parametrize("call", [1, 2])
@pytest.mark.parametrize("after", [False, True])
def test_files_are_written_all_or_none(old, error, name, call, after, tmp_path, monkeypatch):
    for own, content in old.items():
        (tmp_path / own).write_bytes(content)
    new = {"a": b"new a", "b": b"new b"}
    fail_at(monkeypatch, name, [call], error, after=after)
    with pytest.raises(error):
        write_files({tmp_path / own: content for own, content in new.items()})
    assert contents(tmp_path) == (new if (name, call, after) == ("replace", 2, True) else old)


def test_an_old_file_that_cannot_be_put_back_is_kept(tmp_path, monkeypatch):
    (tmp_path / "a").write_bytes(b"old a")
    fail_at(monkeypatch, "replace", [2, 3], OSError)
    with pytest.raises(OSError):
        write_files({tmp_path / "a": b"new a", tmp_path / "b": b"new b"})
    assert [path.read_bytes() for path in tmp_path.glob(".jaxcode-*/old")] == [b"old a"]


def test_files_get_the_usual_permissions(path):
    jc.save(network(), path)
    (path.parent / "other").touch()
    assert path.stat().st_mode == (path.parent / "other").stat().st_mode


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda content: content[:-9], "truncated"),
        (lambda content: b"", "truncated"),
        (lambda content: b"some other kind of file", "not a jaxcode file"),
        (lambda content: content[:-1] + bytes([content[-1] ^ 1]), "damaged"),
        (lambda content: content.replace(b"Ball", b"eval"), "damaged"),
        (lambda content: safetensors.numpy.save({"x": np.ones(1)}), "not a jaxcode one"),
        (lambda content: safetensors.numpy.save({}, {"jaxcode": "["}), "damaged"),
        (
            lambda _: safetensors.numpy.save({}, {"jaxcode": json.dumps({"version": 99})}),
            "from a newer jaxcode",
        ),
    ],
)
def test_bad_files(path, spoil, message):
    jc.save(network(), path)
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(ValueError, match=message):
        jc.load(path)
