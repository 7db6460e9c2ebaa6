"""Small quantizers built by hand, and a decoder for them written from the manual alone."""

import numpy as np

import jaxcode as jc
from jaxcode.decoders._trellis import Trellis
from tests.examples import normal

WIDTH = 6
AXES = np.linalg.qr(normal(WIDTH, WIDTH, seed=9))[0]


def trellis(steps, span, branches=16, gains=(1.0,), seed=0):
    tables = normal(steps, branches**span, WIDTH // steps, seed=seed)
    return Trellis(tables, AXES, np.float32(gains), branches)


def scheme_of(stages=0, trellises=(), **more):
    centres = normal(stages, 16, WIDTH, seed=5)
    decoder = jc.decoders.Quantizer(normal(WIDTH, seed=6), centres, trellises, **more)
    return jc.Scheme(jc.sets.Grid(decoder.sizes), decoder)


def mixed():
    """Every kind of part, in 5 bytes."""
    layers = trellis(3, 2, gains=np.geomspace(0.1, 2, 16)), trellis(1, 3, gains=[0.1], seed=1)
    network = jc.decoders.MLP([2, 4, WIDTH], key=0)
    limits = np.full((2, WIDTH), 4) * np.array([[-1], [1]])
    return scheme_of(2, layers, features=normal(WIDTH, 2) / 9, network=network, limits=limits)


def fields(packed, sizes):
    """Each row's indices, by Python's own integers."""
    rows = []
    for row in np.asarray(packed):
        number = int.from_bytes(row.tobytes(), "little")
        rows.append([])
        for size in sizes:
            number, index = divmod(number, 2 ** (size - 1).bit_length())
            rows[-1].append(index)
        assert number == 0
    return np.array(rows)


def by_hand(decoder, indices):
    indices = list(indices)
    y = sum(np.float64(stage[indices.pop(0)]) for stage in np.asarray(decoder.centres))
    for own in decoder.trellises:
        tables = np.float64(own.tables)
        span = round(np.log(tables.shape[1]) / np.log(own.branches))
        symbols = [indices.pop(0) for _ in range(len(tables) + span - 1)]
        gain = own.gains[indices.pop(0) if len(own.gains) > 1 else 0]
        shape = [own.branches] * span
        entries = [
            table[np.ravel_multi_index(symbols[step : step + span], shape)]
            for step, table in enumerate(tables)
        ]
        y = y + float(gain) * np.concatenate(entries) @ np.float64(own.axes)
    if decoder.network is not None:
        y = y + decoder.network(np.float32(y @ decoder.features))
    row = y + decoder.mean
    return row if decoder.limits is None else np.clip(row, *decoder.limits)
