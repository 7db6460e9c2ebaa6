"""Saving and loading."""

import contextlib
import json
import os
import subprocess
import sys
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
from jaxcode._storage.structure import describe, rebuild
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


def test_a_pickle_from_a_release_opens_in_a_fresh_process():
    program = """
import pickle, sys
with open(sys.argv[1], "rb") as file:
    held = pickle.load(file)
import jaxcode as jc, numpy as np
assert all(type(own) is getattr(jc.solvers, type(own).__name__) for own in held["solvers"])
assert held["status"] is jc.Status.MAX_STEPS
assert type(held["bracket"]) is jc.Bracket and type(held["transport"]) is jc.TransportCertificate
risk = jc.risk(held["fit"].scheme, held["rows"], solver=held["solvers"][0])
np.testing.assert_allclose(risk, held["fit"].risk, rtol=1e-3)
"""
    sample = FORMAT_1.with_name("version_0_1.pickle")
    subprocess.run([sys.executable, "-c", program, sample], check=True)


def test_a_stored_file_knows_its_training_rows():
    scheme = jc.load(FORMAT_1_IN_FULL)
    jc.error_threshold(scheme, TRAINING_ROWS + 0.01, coverage=0.9)
    with pytest.warns(UserWarning, match="50 of its 50 rows"):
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
        (lambda _: safetensors.numpy.save({}, {"jaxcode": json.dumps({"version": 4})}), "newer"),
    ],
)
def test_bad_files(path, spoil, message):
    jc.save(network(), path)
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(ValueError, match=message):
        jc.load(path)
