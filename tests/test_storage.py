"""Saving and loading."""

import json
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose

import jaxcode as jc
from jaxcode import sets
from jaxcode.decoders import MLP, Linear, from_function
from tests.examples import SETS, affine, assert_same_tree, network, normal

FORMAT_1 = Path(__file__).parent / "data" / "format1.safetensors"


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
        (lambda _: safetensors.numpy.save({}, {"jaxcode": json.dumps({"version": 2})}), "newer"),
    ],
)
def test_bad_files(path, spoil, message):
    jc.save(network(), path)
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(ValueError, match=message):
        jc.load(path)
