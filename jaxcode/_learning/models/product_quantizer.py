"""Product quantization."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from jaxcode._arguments import generator, whole
from jaxcode._core import public
from jaxcode._learning.alternating.seeding import atom_count, held_atoms
from jaxcode._learning.models.kmeans import learn_centres
from jaxcode._learning.progress import Callback
from jaxcode._learning.result import Fit, fit_of
from jaxcode._learning.run import Run
from jaxcode._learning.units import Units
from jaxcode._rows import Rows, columns_of, expect_atoms, for_training
from jaxcode._scheme import Scheme
from jaxcode.decoders import Blockwise
from jaxcode.decoders._blockwise import runs
from jaxcode.sets import Basis, Product


@public
def product_quantizer(
    data: Float[ArrayLike, "rows ..."],
    blocks: int,
    k: int,
    *,
    key: PRNGKeyArray | int,
    weights: Float[ArrayLike, " rows"] | None = None,
    init: Float[ArrayLike, "given ..."] | None = None,
    fixed: ArrayLike | Sequence[int] | None = None,
    tolerance: float = 1e-3,
    max_steps: int = 1000,
    callback: Callback | None = None,
    progress: bool | None = None,
) -> Fit:
    """Cut each flattened row into `blocks` runs of coordinates, and learn k centres for each run.

    This is product quantization. Blocks are trained in turn, by the method of `kmeans`.

    Args:
        data: one row per entry of the first axis; or a re-iterable source of such batches.
        blocks: at most the d entries of a row, which are cut as by `numpy.array_split`.
        k: the number of centres in each block.
        init, fixed: as for `kmeans`. Row j of `init` joins centre j of every block.
        max_steps: the most rounds for each block.
        callback: as for `kmeans`, but it hears of one block at a time.
        key, weights, tolerance, progress: as for `kmeans`.

    Returns:
        A `Fit` whose history adds up the blocks' risks round by round. `scheme.decoder.atoms` has
        shape (k, d) and is laid out as `init` is. With several blocks, `encode(...).indices` has a
        column for each.

    References:
        Jégou, Douze and Schmid (2011), Product quantization for nearest neighbor search.

    >>> import jaxcode as jc
    >>> corners = [[0.0, 0.0], [0.0, 1.0], [5.0, 0.0], [5.0, 1.0]]
    >>> float(jc.product_quantizer(corners, 2, 2, key=0).risk)
    0.0
    """
    units = Units(for_training(Rows.of(data, weights=weights)), movable=True)
    rows = units.rows
    random = generator(key)
    blocks, k = whole("blocks", blocks), atom_count(k, rows, gram=False)
    if blocks > rows.width:
        raise ValueError(f"blocks must be at most the {rows.width} entries of a row, not {blocks}")
    expect_atoms(rows, k)
    given = units.atoms(init)
    held = held_atoms(given, k, fixed)
    atoms = np.concatenate([given, rows.read(rows.draw(random, k))[len(given) :]])
    codebook = Product(*[Basis(k)] * blocks)

    def scheme(atoms: Float[Array | np.ndarray, "k d"]) -> Scheme:
        return Scheme(codebook, Blockwise(atoms, blocks), row_shape=rows.row_shape)

    done: list[Run] = []
    for columns in runs(rows.width, blocks):
        span = slice(int(columns[0]), int(columns[-1]) + 1)
        run = Run(tolerance, max_steps, units.callback(callback), progress)

        def with_block(centres: Float[Array | np.ndarray, "k d"], span: slice = span) -> Scheme:
            atoms[:, span] = centres
            return scheme(atoms)

        part = columns_of(rows, span.start, span.stop)
        atoms[:, span], _ = learn_centres(part, given[:, span], held, random, run, with_block)
        done.append(run)
        if rows.anywhere(run.stopped):
            break
    rounds = max(len(run.history) for run in done)
    history = np.sum(
        [np.pad(run.history, (0, rounds - len(run.history)), "edge") for run in done], 0
    )
    converged = len(done) == blocks and all(run.converged for run in done)
    return units.result(fit_of(scheme(atoms), rows, history, converged), held=held)
