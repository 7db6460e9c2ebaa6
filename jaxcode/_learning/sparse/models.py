"""The results of `pca` and of Poisson NMF, from the methods for sparse rows."""

import functools
from collections.abc import Callable, Iterator

import numpy as np
from jaxtyping import Bool, Float

from jaxcode._core import normalised
from jaxcode._learning.code_law import law_of_axes
from jaxcode._learning.principal_axes import signed
from jaxcode._learning.radius import with_radius
from jaxcode._learning.result import Fit
from jaxcode._learning.run import Round, Run
from jaxcode._learning.sparse import krylov, poisson
from jaxcode._rows import ROOM, Products, Rows, row_sums, spooled
from jaxcode._scheme import Scheme
from jaxcode.decoders import Linear
from jaxcode.losses import Poisson
from jaxcode.sets import Ball, NonnegativeBall


def follows_nonzeros(data: Rows, k: int) -> bool:
    """Whether the rows are sparse, and so long and many that k axes leave most of them out."""
    return data.matrix is not None and krylov.has_room(data, k)


def sparse_pca(data: Rows, k: int, run: Run, finish: Callable[[Scheme], Scheme]) -> Fit:
    """`pca`, for arguments that have been checked."""
    # Empty columns are left out, but for any that the method needs as room.
    is_used = np.bincount(data.matrix.indices, minlength=data.width) > 0
    is_used[np.flatnonzero(~is_used)[: max(krylov.least_side(k) - is_used.sum(), 0)]] = True
    products = Products(data.matrix if is_used.all() else data.matrix[:, is_used], data.dtype)
    farthest = float(np.sqrt(products.squares[data.shares > 0].max())) or 1.0

    def reach_of(found: krylov.Axes) -> float:
        return farthest + float(np.linalg.norm(found.centre))

    def scheme(found: krylov.Axes) -> Scheme:
        weights = np.zeros((k + 1, data.width), data.dtype)
        weights[:, is_used] = np.vstack([signed(found.axes), found.centre])
        ball = Ball(k, ROOM * reach_of(found))
        return finish(Scheme(ball, Linear(weights[:k], weights[k]), row_shape=data.row_shape))

    def rounds() -> Iterator[Round]:
        """In the working type; and again in float64, once the risk is too small for that."""
        for found in krylov.rounds(products, data, k, run.tolerance):
            if not krylov.is_clear(found.risk, products, data):
                break
            yield found
        run.history.clear()
        yield from krylov.rounds(Products(products.matrix, float), data, k, run.tolerance)

    with np.errstate(all="ignore"):
        last = run.take(rounds(), data, scheme)
    prior = law_of_axes(data, last.state.variances, last.risk)
    # Where the radius cannot bind, the risk is the variance that the axes leave.
    found = scheme(last.state).replace(prior=prior)
    is_free = found.codebook.max_norm >= reach_of(last.state)
    plain = is_free and krylov.is_clear(last.risk, products, data)
    return run.result(found, data, known_risk=last.risk if plain else None)


def poisson_nmf(
    data: Rows,
    given: Float[np.ndarray, "given d"],
    held: Bool[np.ndarray, " k"],
    random: np.random.Generator,
    run: Run,
) -> Fit:
    """`nmf` under Poisson's loss, for arguments that have been checked."""
    if data.source.axes:
        raise ValueError("Poisson NMF takes an array, a sparse matrix or batches, but not shards")
    data = data if data.mask is None else spooled(data)
    counts = poisson.Counts(data, len(held))
    # The best rates sum to the counts, and an atom of norm 1 sums to at least 1.
    largest = float(row_sums(counts.matrix, counts.matrix.data.astype(float)).max()) or 1.0
    scheme = functools.partial(_parts, data, given, held, largest)
    last = run.take(poisson.rounds(counts, given, held, random, run.tolerance), data, scheme)
    return run.result(scheme(last.state), data)


def _parts(
    data: Rows,
    given: Float[np.ndarray, "given d"],
    held: Bool[np.ndarray, " k"],
    farthest: float,
    atoms: Float[np.ndarray, "k d"],
) -> Scheme:
    """An NMF scheme whose atoms have norm 1, but for those that were held."""
    atoms = np.array(normalised(atoms), data.dtype)  # type: ignore[arg-type]
    atoms[held] = given[held[: len(given)]]
    lengths = np.linalg.norm(atoms[held].astype(float), axis=1)
    codebook = NonnegativeBall(len(held), ROOM * farthest / np.min(lengths[lengths > 0], initial=1))
    scheme = Scheme(codebook, Linear(atoms), row_shape=data.row_shape, loss=Poisson())
    return with_radius(scheme, None)
