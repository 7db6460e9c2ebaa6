"""Run by `test_devices.py`: the same jobs on sharded rows and on one device must agree.

With no arguments it simulates four devices. With a port and a rank, it is one of two processes.
"""

import re
import sys

import jax
import numpy as np
import pandas as pd
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from numpy.testing import assert_allclose

import jaxcode as jc
from jaxcode._core import device, in_float64


def main(port=None, rank=0):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2 if port else 4)
    if port:
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)
    random = np.random.default_rng(0)
    rows = np.sin(random.uniform(0, 3, (203, 2)) @ random.normal(size=(2, 6))).astype("f")
    weights, mesh = random.integers(1, 4, 203), Mesh(np.array(jax.devices()), "data")
    mine = [slice(0, 150), slice(150, None)][int(rank)] if port else slice(None)
    uneven = jc.shard(rows[mine])
    sharding = NamedSharding(mesh, PartitionSpec("data"))
    even = jax.make_array_from_callback((200, 6), sharding, lambda index: rows[:200][index])
    scheme = jc.Scheme(jc.sets.Ball(2), jc.decoders.MLP([2, 8, 6], key=0, activation="tanh"))

    errors = np.asarray(jc.encode(scheme, rows).errors)
    assert_allclose(jc.encode(scheme, uneven).errors, errors[mine], rtol=1e-3)
    assert_allclose(jc.risk(scheme, even), errors[:200].mean(), rtol=1e-4)
    wanted = np.average(errors, weights=weights)
    assert_allclose(jc.risk(scheme, uneven, weights=weights[mine]), wanted, rtol=1e-4)

    learners = [
        lambda data, **own: jc.kmeans(data, 4, key=0, **own),
        lambda data, **own: jc.pca(data, 2, **own),
        lambda data, **own: jc.fit(scheme, data, key=0, steps=40, batch_size=64, **own),
    ]
    for learn in learners:
        alone, together = learn(rows, weights=weights), learn(uneven, weights=weights[mine])
        assert_allclose(together.history, alone.history, rtol=1e-3)
        assert_allclose(together.risk, alone.risk, rtol=1e-3)
    shifted = jc.decoders.from_function(lambda f, code, own: f(code) + own["shift"], scheme.decoder)
    shifted, shifts = scheme.replace(decoder=shifted), random.normal(size=(203, 1))
    moved = jc.shard((rows + shifts)[mine])
    found = jc.encode(shifted, moved, context={"shift": shifts[mine]})
    assert_allclose(found.errors, errors[mine], rtol=0.01)
    together, alone = (
        jc.fit(shifted, data, key=0, steps=40, context={"shift": own}).risk
        for data, own in ((moved, shifts[mine]), (rows + shifts, shifts))
    )
    assert_allclose(together, alone, rtol=0.05)
    positive, seen = rows + 1, random.random(rows.shape) < 0.8
    gappy = jc.shard(np.where(seen, positive, np.nan)[mine])
    for learn, given in [
        (lambda data, mask: jc.nmf(data, 2, key=0, mask=mask), seen[mine]),
        (lambda data, mask: jc.pca(data, 2, mask=mask), jc.shard(seen[mine])),
        (lambda data, mask: jc.fit(scheme, data, key=0, steps=40, mask=mask), seen[mine]),
    ]:
        assert_allclose(learn(gappy, given).risk, learn(positive, seen).risk, rtol=0.02)
    for learn in [
        lambda data: jc.dictionary(data, 3, key=0, nonzeros=2),
        lambda data: jc.archetypes(data, 3, key=0),
        lambda data: jc.product_quantizer(data, 2, 3, key=0),
    ][slice(2, None) if port else slice(None)]:
        assert_allclose(learn(uneven).risk, learn(rows).risk, rtol=0.02)
    # A row with no weight does no harm, even where a device's part of a batch is padded.
    spoiled, idle = np.r_[np.full((1, 6), 1e30, "f"), rows[1:]], np.arange(203) > 0
    own = {"key": 0, "hidden": (8,), "steps": 60}
    alone = jc.autodecoder(rows, 2, weights=idle, **own)
    together = jc.autodecoder(jc.shard(spoiled[mine]), 2, weights=idle[mine], **own)
    assert_allclose(together.history, alone.history, rtol=1e-2)
    assert_allclose(together.risk, alone.risk, rtol=1e-2)
    assert_allclose(jc.pca(even, 2).risk, jc.pca(rows[:200], 2).risk, rtol=1e-4)
    centres, box = learners[0](rows).scheme, jc.sets.Box(6, -1, 1)
    for trained, data in [(centres, uneven), (learners[0](uneven).scheme, rows)]:
        with pytest.raises(ValueError, match="training rows"):
            jc.certify(trained, data, domain=box)
    centres = jc.Scheme(centres.codebook, centres.decoder)
    bounds = [jc.certify(centres, data, domain=box).upper for data in (uneven, rows)]
    assert_allclose(*bounds, rtol=1e-5)
    seen = rows > -0.5
    assert_allclose(
        jc.error_threshold(centres, uneven, mask=seen[mine]),
        jc.error_threshold(centres, rows, mask=seen),
        rtol=1e-5,
    )
    assert_allclose(
        jc.error_threshold(centres, even, mask=seen[:200]),
        jc.error_threshold(centres, rows[:200], mask=seen[:200]),
        rtol=1e-5,
    )
    with np.testing.assert_raises_regex(ValueError, "outside the domain|another process"):
        jc.certify(centres, jc.shard(rows[mine] + int(rank == "1" or not port)), domain=box)
    far = pd.DataFrame(1.7e9 + np.float64(rows), columns=list("abcdef"))
    far.iloc[160:170, 1] = np.nan  # Only one process has gaps.
    together, alone = (jc.pca(own, 2, standardize=True) for own in (jc.shard(far[mine]), far))
    assert_allclose(together.risk, alone.risk, rtol=1e-2)
    assert_allclose(jc.risk(alone.scheme, jc.shard(far[mine].iloc[:, ::-1])), alone.risk, rtol=1e-3)
    if port:
        with np.testing.assert_raises_regex(ValueError, "the same columns"):
            jc.shard(far[mine].iloc[:, :: 1 - 2 * int(rank)])
        with np.testing.assert_raises_regex(ValueError, "the same key"):
            jc.fit(scheme, uneven, key=int(rank))
        return

    explicit = jax.device_put(
        rows[:200], NamedSharding(jax.make_mesh((2, 2), ("a", "b")), jax.P("a"))
    )
    for data in (even, explicit):
        program = jax.jit(jc.encode).lower(scheme, data).compile()
        assert not re.search("all-|collective|reduce-scatter", program.as_text())
        found = program(scheme, data)
        assert_allclose(found.errors, errors[:200], rtol=1e-3)
        assert not found.codes.is_fully_replicated

    def loss(decoder, data):
        return jc.risk(centres.replace(decoder=decoder), data, mask=np.arange(6))

    slopes = [
        jax.jit(jax.grad(loss))(centres.decoder, data).weight for data in (explicit, rows[:200])
    ]
    assert_allclose(*slopes, atol=1e-5)
    with jax.set_mesh(explicit.sharding.mesh):
        assert_allclose(jc.kmeans(explicit, 4, key=0).risk, jc.risk(centres, rows), rtol=0.1)
        queries = jax.device_put(rows[:8], jax.P("a"))
        packed = np.asarray(jc.compress(centres, rows))
        for job in (
            lambda own: jc.search(centres, packed, own, 2).scores,
            lambda own: jc.transport.sinkhorn(own, 2 * own).estimate,
            lambda own: jc.training.init(scheme, own, key=0).codes,
            lambda own: jc.impute(alone.scheme, own + 1.7e9, mask=np.arange(6) > 0),
            lambda own: jc.estimate_covering(own, [0.5]).covering,
        ):
            assert_allclose(job(queries), job(rows[:8]), rtol=1e-5, atol=1e-5)
        with in_float64(rows) as (wide,):
            assert (wide + 1).devices() == {jax.devices()[0]} and wide.dtype == np.float64
        assert_allclose(jc.certify(centres, rows, domain=box).upper, bounds[1], rtol=1e-6)

    check_layers(rows[:200].reshape(4, 50, 6), centres, alone.scheme)
    last = jax.devices()[-1]
    packed = jc.compress(centres, rows)
    wanted = jc.search(centres, packed, rows[:3], 2).scores
    elsewhere, asked = jax.device_put(packed, jax.devices()[1]), jax.device_put(rows[:3], last)
    for profile in (device.CPU, device.GPU):
        with device.using_profile(profile):
            for found in (
                jc.search(centres, elsewhere, asked, 2),
                jc.search(centres, elsewhere, asked, 2, candidates=np.tile(np.arange(203), (3, 1))),
                jc.Index(centres, elsewhere).search(asked, 2),
            ):
                assert_allclose(found.scores, wanted, rtol=1e-5)
            there = jax.device_put(rows, last)
            learned = jc.pca(there, 2).scheme
            found = jc.encode(jax.device_put(learned, jax.devices()[1]), there)
            named = jc.encode(centres, there)
            results = (
                learned,
                found,
                named.codes,
                jc.decode(learned, found),
                jc.decode(centres, named),
            )
            arrays = [leaf for leaf in jax.tree.leaves(results) if isinstance(leaf, jax.Array)]
            assert all(array.devices() == {last} for array in arrays)


def check_layers(x, centres, plane):
    """A sharded batch gives the gradients and the centres of a whole one."""

    def step(state, plane, x, axis_name=None):
        def loss(schemes):
            found = jc.layer(schemes[0], x if plane is None else jc.layer(schemes[1], x).output)
            return (found.output * x).sum() + found.errors.sum()

        new = jc.training.update_centres(state, x, axis_name=axis_name)
        new = jc.training.update_centres(new, x, axis_name=axis_name)
        return new, jax.grad(loss)((state.scheme, plane))

    atoms = np.array(centres.decoder.weight)
    atoms[:2] += 99
    state = jc.training.init_centres(centres.replace(decoder=jc.decoders.Linear(atoms)))
    cut, whole = PartitionSpec("data"), PartitionSpec()
    by_hand = jax.shard_map(
        lambda *own: step(*own, "data"), in_specs=(whole, whole, cut), out_specs=whole
    )
    for kind, call, other in [
        (AxisType.Auto, step, None),
        (AxisType.Explicit, step, plane),
        (AxisType.Explicit, by_hand, None),
    ]:
        wanted = jax.jit(step)(state, other, x)
        assert np.abs(wanted[0].scheme.decoder.weight).max() < 9
        mesh = Mesh(np.array(jax.devices()), "data", axis_types=(kind,))
        with jax.set_mesh(mesh):
            found = jax.jit(call)(state, other, jax.device_put(x, NamedSharding(mesh, cut)))
        jax.tree.map(lambda *pair: assert_allclose(*pair, rtol=1e-3, atol=1e-3), found, wanted)


if __name__ == "__main__":
    main(*sys.argv[1:])
