"""The results of `pca`, `kmeans` and `nmf` from the methods for sparse rows."""

import functools
from collections.abc import Callable, Iterator

import numpy as np
from jaxtyping import Bool, Float

from jaxcode._core import normalised
from jaxcode._learning.alternating.kmeans_plus_plus import greedy_kmeans_plus_plus
from jaxcode._learning.code_law import law_of_axes
from jaxcode._learning.principal_axes import signed
from jaxcode._learning.radius import with_radius
from jaxcode._learning.result import Fit
from jaxcode._learning.run import Round, Run
from jaxcode._learning.sparse import hals, krylov, lloyd, poisson
from jaxcode._rows import ROOM, Products, Rows, longest, row_sums, spooled, with_entries
from jaxcode._scheme import Scheme
from jaxcode.decoders import Linear
from jaxcode.losses import Poisson
from jaxcode.sets import Ball, Basis, NonnegativeBall

_CHEAP_ROUNDS = 0.1  # Lloyd's rounds on sparse rows are worth taking for this share of the gain.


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

    last = _run(data, run, scheme, lambda own: krylov.rounds(own, data, k, run.tolerance), products)
    prior = law_of_axes(data, last.state.variances, last.risk)
    # Where the radius cannot bind, the risk is the variance that the axes leave.
    found = scheme(last.state).replace(prior=prior)
    is_free = found.codebook.max_norm >= reach_of(last.state)
    plain = is_free and krylov.is_clear(last.risk, products, data)
    return run.result(found, data, known_risk=last.risk if plain else None)


def sparse_kmeans(
    data: Rows,
    given: Float[np.ndarray, "given d"],
    held: Bool[np.ndarray, " k"],
    random: np.random.Generator,
    run: Run,
    spherical: bool,
) -> Fit:
    """`kmeans`, for arguments that have been checked."""

    def scheme(centres: Float[np.ndarray, "k d"]) -> Scheme:
        decoder = Linear(centres.astype(data.dtype))
        return Scheme(Basis(len(held)), decoder, row_shape=data.row_shape)

    def rounds(products: Products) -> Iterator[Round]:
        matrix = products.matrix
        chosen = greedy_kmeans_plus_plus(matrix, data.shares, given, len(held), random, rays=False)
        centres = np.vstack([given, matrix[chosen].toarray()], dtype=float)
        tolerance = _CHEAP_ROUNDS * run.tolerance
        return lloyd.rounds(products, data.shares, centres, held, tolerance, spherical, random)

    matrix = data.matrix
    if spherical:
        lengths = np.sqrt(Products(matrix, float).squares)
        matrix = with_entries(matrix, matrix.data / np.repeat(lengths, np.diff(matrix.indptr)))
    products = Products(matrix, data.dtype)
    return run.result(scheme(_run(data, run, scheme, rounds, products).state), data)


def sparse_nmf(
    data: Rows,
    given: Float[np.ndarray, "given d"],
    held: Bool[np.ndarray, " k"],
    random: np.random.Generator,
    run: Run,
) -> Fit:
    """`nmf` with the default radius, for arguments that have been checked."""

    def rounds(products: Products) -> Iterator[Round]:
        atoms = np.vstack(
            [given, hals.first_atoms(products, data, len(held), random)[len(given) :]]
        )
        return hals.rounds(products, data, np.asarray(normalised(atoms)), held, run.tolerance)  # type: ignore[arg-type]

    scheme = functools.partial(_parts, data, given, held, longest(data), None)
    last = _run(data, run, scheme, rounds, Products(data.matrix, data.dtype))
    return run.result(scheme(last.state), data)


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
    scheme = functools.partial(_parts, data, given, held, largest, Poisson())
    last = run.take(poisson.rounds(counts, given, held, random, run.tolerance), data, scheme)
    return run.result(scheme(last.state), data)


def _parts(
    data: Rows,
    given: Float[np.ndarray, "given d"],
    held: Bool[np.ndarray, " k"],
    farthest: float,
    loss: Poisson | None,
    atoms: Float[np.ndarray, "k d"],
) -> Scheme:
    """An NMF scheme whose atoms have norm 1, but for those that were held."""
    atoms = np.array(normalised(atoms), data.dtype)  # type: ignore[arg-type]
    atoms[held] = given[held[: len(given)]]
    lengths = np.linalg.norm(atoms[held].astype(float), axis=1)
    codebook = NonnegativeBall(len(held), ROOM * farthest / np.min(lengths[lengths > 0], initial=1))
    return with_radius(Scheme(codebook, Linear(atoms), row_shape=data.row_shape, loss=loss), None)


def _run(
    data: Rows,
    run: Run,
    scheme: Callable[..., Scheme],
    rounds: Callable[[Products], Iterator[Round]],
    products: Products,
) -> Round:
    """Take rounds in the working type; and again in float64, once the risk is too small for it."""

    def checked() -> Iterator[Round]:
        for found in rounds(products):
            if not krylov.is_clear(found.risk, products, data):
                break
            yield found
        run.history.clear()
        yield from rounds(Products(products.matrix, float))

    with np.errstate(all="ignore"):
        return run.take(checked(), data, scheme)
