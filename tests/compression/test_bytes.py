"""`compress` and `decompress`."""

from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxcode as jc
from jaxcode._compression.packing import Packing
from jaxcode.decoders import Blockwise, Linear
from jaxcode.sets import Basis, Product
from tests.compression.schemes import by_hand, fields, mixed
from tests.examples import normal

ROWS = normal(40, 6, seed=3)
DATA = Path(__file__).parent.parent / "data"
SCHEMES = {
    "centres": (jc.Scheme(Basis(300), Linear(normal(300, 6))), 2),
    "one centre": (jc.Scheme(Basis(1), Linear(normal(1, 6))), 1),
    "blocks": (jc.Scheme(Product(*[Basis(5)] * 3), Blockwise(normal(5, 6), 3)), 2),
    "quantizer": (mixed(), 5),
}
BLOCKS = SCHEMES["blocks"][0]


@pytest.mark.parametrize(("scheme", "nbytes"), SCHEMES.values(), ids=SCHEMES)
@pytest.mark.slow_after_first
def test_bytes_hold_the_indices_and_decode_alike_under_jit(scheme, nbytes):
    packed = jc.compress(scheme, ROWS)
    encoding = jc.encode(scheme, ROWS)
    assert (packed.dtype, packed.shape) == (np.uint8, (40, nbytes))
    assert_array_equal(fields(packed, scheme.codebook.sizes), encoding.indices.reshape(40, -1))
    rows = jc.decompress(scheme, packed)
    assert_allclose(np.sum((rows - ROWS) ** 2, 1), encoding.errors, rtol=1e-4)
    assert_allclose(jc.decompress(scheme, packed[7]), rows[7], atol=1e-5)
    assert_array_equal(jax.jit(jc.compress)(scheme, ROWS), packed)
    assert_allclose(jax.jit(jc.decompress)(scheme, packed), rows, atol=1e-5)


@pytest.mark.parametrize("seed", range(20))
def test_any_sizes_pack_tightly(seed):
    random = np.random.default_rng(seed)
    sizes = [int(2 ** random.uniform(0, 31)) for _ in range(random.integers(1, 9))]
    packing = Packing(tuple(sizes))
    indices = np.vstack([random.integers(sizes, size=(30, len(sizes))), np.array(sizes) - 1])
    packed = packing.pack(np.int32(indices))
    assert packed.shape[1] == max(1, np.ceil(np.ceil(np.log2(sizes)).sum() / 8))
    assert_array_equal(fields(packed, sizes), indices)
    assert_array_equal(packing.unpack(packed), indices)
    assert packing.names_member(packed).all()


def test_bytes_and_a_file_of_format_3_still_give_their_rows():
    scheme = jc.load(DATA / "format3.safetensors")
    sample = np.load(DATA / "layout1.npz")
    assert_allclose(jc.decompress(scheme, sample["packed"]), sample["rows"], atol=1e-5)
    indices = fields(sample["packed"], scheme.codebook.sizes)
    assert_allclose([by_hand(scheme.decoder, own) for own in indices], sample["rows"], atol=1e-5)


def test_memory_maps_streams_and_no_rows(tmp_path):
    packed = np.asarray(jc.compress(BLOCKS, ROWS))
    np.save(tmp_path / "rows.npy", ROWS.astype(">f8"))
    np.save(tmp_path / "packed.npy", packed)
    rows = jc.decompress(BLOCKS, packed)
    for data in np.load(tmp_path / "rows.npy", "r"), iter(np.array_split(ROWS, 3)):
        assert_array_equal(jc.compress(BLOCKS, data), packed)
    for data in np.load(tmp_path / "packed.npy", "r"), iter(np.array_split(packed, 3)):
        assert_array_equal(jc.decompress(BLOCKS, data), rows)
    assert jc.decompress(BLOCKS, jc.compress(BLOCKS, ROWS[:0])).shape == (0, 6)


@pytest.mark.parametrize("value", [np.nan, -np.inf, 1e30])
def test_a_row_that_is_not_finite_is_refused_by_number(value):
    rows = ROWS.copy()
    rows[23, 2] = value
    for data in rows, jax.device_put(rows), iter(np.array_split(rows, 3)):
        with pytest.raises(ValueError, match="row 23 of data is not finite"):
            jc.compress(BLOCKS, data)


@pytest.mark.parametrize("batched", [False, True])
def test_it_is_refused_under_jit_too(batched):
    rows = ROWS.copy()
    rows[23, 2] = np.nan
    call = jax.jit(jax.vmap(jc.compress, (None, 0)) if batched else jc.compress)
    good, bad = (own[None] if batched else own for own in (ROWS, rows))
    assert_array_equal(call(BLOCKS, good).reshape(40, 2), jc.compress(BLOCKS, ROWS))
    with pytest.raises(Exception, match="row 23 of data is not finite"):
        np.asarray(call(BLOCKS, bad))


@pytest.mark.parametrize(
    ("packed", "message"),
    [
        (np.zeros((3, 2), np.int8), "must hold uint8"),
        (iter([np.zeros((3, 2), np.float32)]), "batch 0 of packed must hold uint8"),
        (np.zeros((3, 3), np.uint8), "must have 2 bytes in each row"),
        (b"\0\0", "frombuffer"),
        (np.uint8([[0, 0], [5, 0]]), "row 1 of packed names no member"),
        (np.uint8([[0, 0], [0, 0], [0, 2]]), "row 2 of packed names no member"),
        ([np.zeros((3, 2), np.uint8), np.uint8([[7, 0]])], "row 3 of packed names no member"),
    ],
)
def test_bad_bytes(packed, message):
    with pytest.raises(ValueError, match=message):
        jc.decompress(BLOCKS, packed)


def test_under_jit_bad_bytes_give_nan():
    rows = jax.jit(jc.decompress)(BLOCKS, np.uint8([[0, 0], [5, 0], [0, 2]]))
    assert np.isnan(rows).all(1).tolist() == [False, True, True]


def test_a_continuous_codebook_has_no_bytes():
    with pytest.raises(ValueError, match="only a finite codebook"):
        jc.compress(jc.Scheme(jc.sets.Ball(2), Linear(normal(2, 6))), ROWS)
