"""Least squares over a convex set, exact to rounding, by a primal active-set method.

It follows Lawson and Hanson's NNLS: minimise on the present face, step there or to the first bound
in the way, and free the variable that gains most. Each face is factored afresh, on atoms scaled to
length 1, so the atoms' lengths do not matter and their condition number is never squared.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxcode._core import LoopState, choose, divide, epsilon, magnitude, norm, where
from jaxcode.solvers._constraints import Constraints, Groups
from jaxcode.solvers._factorisations import back_substitute, invert

_DEPENDENT = 6  # An atom within this many eps of the span of others is taken to lie in it.
_NEGLIGIBLE = 1e-6  # A share of the error.
_PATIENCE = 8  # Faces solved in a row without a gain, after which only rounding is being chased.
_THRESHOLD = 0.25  # A pivot is at least this share of the longest candidate's length.
_NEAR = 1e-3  # A norm this close to a ball's radius is corrected to first order.


class Solved(NamedTuple):
    """A member of the set, and the share of the first error that it saves."""

    code: Float[Array, " k"]
    gain: Float[Array, ""]
    optimal: Bool[Array, ""]
    steps: Int[Array, ""]


class _Face(NamedTuple):
    """A pivoted QR factorisation of the free atoms, and what it leaves of all the others."""

    atoms: Float[Array, "n m"]  # Their parts outside the span of the pivots.
    target: Float[Array, " m"]  # Likewise.
    size: Int[Array, ""]  # The number of pivots.
    pivots: Int[Array, " rank"]  # Padded with n.
    triangle: Float[Array, "rank rank"]
    scores: Float[Array, " rank"]  # The target, in the orthonormal basis.

    def solve(self, scores: Float[Array, " rank"]) -> Float[Array, " n"]:
        """The coefficients of the atoms that make up these scores."""
        values = back_substitute(self.triangle, scores, self.size)
        return jnp.zeros(len(self.atoms), scores.dtype).at[self.pivots].set(values, mode="drop")

    def whiten(self, vectors: Float[Array, "count n"]) -> Float[Array, "count rank"]:
        """Vectors whose inner products are those of these in the inverse Gram matrix."""
        pivotal = vectors.at[:, self.pivots].get(mode="fill", fill_value=0)
        # In reverse order, the transposed triangle is an upper one.
        upper = self.triangle.T[::-1, ::-1]
        solve = jax.vmap(lambda values: back_substitute(upper, values[::-1], len(upper))[::-1])
        return solve(pivotal)


class _State(NamedTuple):
    x: Float[Array, " n"]
    ridges: Float[Array, " balls"]  # The balls' Lagrange multipliers.
    entering: Int[Array, ""]  # A variable that is free although it is on a bound, or -1.
    barred: Bool[Array, " n"]  # Those that entered and could not move.
    best: Float[Array, " n"]
    best_error: Float[Array, ""]
    stalls: Int[Array, ""]  # Faces solved since the last gain.
    idle: Int[Array, ""]  # Steps since then.
    steps: Int[Array, ""]
    optimal: Bool[Array, ""]


def least_squares(
    limits: Constraints,
    atoms: Float[Array, "k m"],
    residual: Float[Array, " m"],
    code: Float[Array, " k"],
    max_steps: Int[Array, ""] | int,
) -> Solved:
    """Minimise |residual - (h - code) @ atoms|^2 over the set, from its member `code`."""
    # In these units, the longest atom and the residual are both about 1.
    reach = magnitude(residual) / magnitude(atoms)
    residual = residual / magnitude(residual)
    atoms = limits.of_variables(atoms / magnitude(atoms))
    start = limits.variables(code)
    lengths = norm(atoms)
    eps = epsilon(code)
    numbers = jnp.arange(len(start), dtype=jnp.int32)

    def residual_at(x: Array) -> Array:
        return residual - ((x - start) / reach) @ atoms

    def is_exact(x: Array, error: Array) -> Array:
        return jnp.sqrt(error) <= eps / 2 * norm(x * lengths) / reach

    def iterate(now: _State) -> _State:
        x = now.x
        free = ((x > limits.low) & (x < limits.high)) | (numbers == now.entering)
        columns = atoms
        target = residual_at(x)
        sizes = lengths
        if len(now.ridges):
            roots = limits.balls.spread(jnp.sqrt(now.ridges))
            columns = jnp.concatenate([columns, jnp.diag(roots)], 1)
            target = jnp.concatenate([target, -roots * x / reach])
            sizes = jnp.hypot(sizes, roots)
        # A fixed sum is kept by one variable, which gives up what the others take.
        room = jnp.minimum(x - limits.low, limits.high - x)
        if has_sums := len(limits.sums.sizes):
            able = where(limits.sums.members & free[None], lengths[None], jnp.inf)
            short = able <= 2 * jnp.min(able, 1, keepdims=True)
            keepers = jnp.argmax(where(short, room[None], -1), 1)
            summed = jnp.any(limits.sums.members, 0)
            keeper = limits.sums.spread(keepers)
            columns -= where(summed[:, None], columns[keeper], 0)
            sizes = jnp.maximum(sizes, where(summed, sizes[keeper], 0))
        face = _factor(divide(columns, sizes[:, None]), target, free, room * sizes)

        def step_for(scores: Array) -> Array:
            step = divide(face.solve(scores), sizes) * reach
            return step.at[keepers].add(-limits.sums.split(step).sum(1)) if has_sums else step

        step = step_for(face.scores)
        ridges = now.ridges
        excess = jnp.zeros(1, x.dtype)
        if len(ridges):
            ridges, shift, excess = _fit_balls(limits.balls, face, sizes, ridges, x + step, reach)
            step -= where(jnp.max(jnp.abs(excess)) <= _NEAR, step_for(shift), 0)
        mismatch = jnp.max(jnp.abs(excess))

        bound = where(step > 0, limits.high, limits.low)
        rooms = where(step == 0, jnp.inf, (bound - x) / where(step == 0, 1, step))
        share = jnp.minimum(jnp.min(rooms), 1)
        moved = limits.restored(where(rooms <= share, bound, x + share * step))
        # While the ridges are still wrong, a step is taken only if it helps, or reaches a bound.
        error = jnp.sum(residual_at(moved) ** 2)
        allowed = now.best_error * (1 + where(share < 1, _NEGLIGIBLE, -_NEGLIGIBLE))
        moves = (mismatch <= _NEAR) | (error < allowed)
        moved, error = where(moves, moved, x), where(moves, error, jnp.inf)
        ridges = where(moves & (share < 1) & (jnp.max(excess) > _NEAR), now.ridges, ridges)
        arrived = moves & (share == 1) & (jnp.max(excess) <= _NEAR)

        gained = error < now.best_error * (1 - _NEGLIGIBLE)
        stuck = moves & (numbers == now.entering) & (moved == x)
        barred = (now.barred & ~gained) | stuck
        gains = where(free | barred, 0, _entering_gains(limits, face, moved))
        enters = arrived & (jnp.max(gains) > 0)
        entering = where(enters, jnp.argmax(gains), where(moves, -1, now.entering))

        stalls = where(gained, 0, now.stalls + (arrived & ~jnp.any(stuck)))
        optimal = (arrived & ~enters & (mismatch <= _NEAR**2)) | (stalls >= _PATIENCE)
        best, least = choose(error < now.best_error, (moved, error), (now.best, now.best_error))
        return _State(
            x=moved,
            ridges=ridges,
            entering=entering.astype(jnp.int32),
            barred=barred,
            best=best,
            best_error=least,
            stalls=stalls,
            idle=where(gained, 0, now.idle + 1),
            steps=now.steps + 1,
            optimal=optimal | is_exact(best, least),
        )

    def is_going(now: _State) -> Array:
        return ~now.optimal & (now.steps < max_steps) & (now.idle < len(start) + _PATIENCE**2)

    error = jnp.sum(residual**2)
    ridges = jnp.zeros_like(limits.balls.sizes)
    barred = numbers < 0
    first = _State(
        x=start,
        ridges=ridges,
        entering=jnp.int32(-1),
        barred=barred,
        best=start,
        best_error=error,
        stalls=jnp.int32(0),
        idle=jnp.int32(0),
        steps=jnp.int32(0),
        optimal=is_exact(start, error),
    )
    last = lax.while_loop(is_going, iterate, first)
    change = residual - residual_at(last.best)
    gain = divide(change @ (2 * residual - change), error)  # This form does not cancel.
    return Solved(limits.code(last.best), gain, last.optimal, last.steps)


def _factor(
    atoms: Float[Array, "n m"],
    target: Float[Array, " m"],
    free: Bool[Array, " n"],
    room: Float[Array, " n"],
) -> _Face:
    """Modified Gram-Schmidt, pivoting among the free atoms, none of which is longer than 2.

    Where the free atoms are dependent, only the pivots will move. Threshold pivoting prefers those
    with `room` to move, since any that meets a bound costs another factorisation.
    """
    n = len(atoms)
    rank = min(atoms.shape)
    least = (_DEPENDENT * epsilon(atoms)) ** 2

    def squares(tableau: Array, waiting: Array) -> Array:
        # At this size, XLA's product is several times faster than its sum.
        return where(waiting, (tableau**2 @ jnp.ones_like(target))[:n], 0)

    def has_pivot(state: LoopState) -> Array:
        place, _, sizes, _, _ = state
        return (place < rank) & (jnp.max(sizes) > least)

    def eliminate(state: LoopState) -> LoopState:
        place, tableau, sizes, pivots, upper = state
        sound = (sizes >= _THRESHOLD**2 * jnp.max(sizes)) & (sizes > least)
        pivot = jnp.argmax(where(sound, room * jnp.sqrt(sizes), -1)).astype(jnp.int32)
        direction = tableau[pivot] * lax.rsqrt(jnp.maximum(sizes[pivot], least))
        parts = tableau @ direction
        tableau -= parts[:, None] * direction[None]
        sizes = squares(tableau, (sizes > 0) & (jnp.arange(n) != pivot))
        return place + 1, tableau, sizes, pivots.at[place].set(pivot), upper.at[place].set(parts)

    tableau = jnp.concatenate([atoms, target[None]])
    unused = jnp.full(rank, n, jnp.int32), jnp.zeros((rank, n + 1), atoms.dtype)
    size, tableau, _, pivots, upper = lax.while_loop(
        has_pivot,
        eliminate,
        (jnp.int32(0), tableau, squares(tableau, free), *unused),
    )
    triangle = where((pivots < n)[None], upper[:, pivots], jnp.eye(rank, dtype=atoms.dtype))
    return _Face(tableau[:n], tableau[n], size, pivots, triangle, upper[:, n])


def _entering_gains(limits: Constraints, face: _Face, x: Float[Array, " n"]) -> Float[Array, " n"]:
    """What each variable on a bound would gain by leaving it, where that is more than rounding."""
    slopes = face.atoms @ face.target
    squares = jnp.sum(face.atoms**2, 1)
    inwards = where(slopes > 0, x < limits.high, x > limits.low)
    real = jnp.abs(slopes) > 2 * epsilon(x) * norm(face.target)
    independent = squares > (_DEPENDENT * epsilon(x)) ** 2
    # The two halves of a split entry would only cancel each other.
    opposed = (x == 0) & (limits.of_variables(limits.code(x)[:, None])[:, 0] < 0)
    return where(inwards & real & independent & ~opposed, divide(slopes**2, squares), 0)


def _fit_balls(
    balls: Groups,
    face: _Face,
    sizes: Float[Array, " n"],
    ridges: Float[Array, " balls"],
    point: Float[Array, " n"],
    reach: Float[Array, ""],
) -> tuple[Float[Array, " balls"], Float[Array, " rank"], Float[Array, " balls"]]:
    """A Newton step on the secular equations 1 / |point| = 1 / radius (Moré and Sorensen, 1983).

    Returns:
        New ridges; the scores by which they move the face's minimiser `point`; and by what share of
        its radius `point` lies outside each ball that binds.
    """
    parts = balls.split(point)
    lengths = norm(parts)
    excess = where(balls.sizes > 0, divide(lengths, balls.sizes) - 1, 0)
    # A ridge on a point inside its ball costs at most this much, by duality.
    price = (jnp.sqrt(ridges) * balls.sizes / reach) ** 2 * -excess * (2 + excess)
    negligible = _NEGLIGIBLE * jnp.sum(face.target**2) + epsilon(point) ** 2
    binds = (excess > 0) | (price > negligible)

    normals = face.whiten(divide(divide(parts, lengths[:, None]), sizes[None]))
    responses = norm(normals)
    normals = where(binds[:, None], divide(normals, responses[:, None]), 0)
    coupling = where(jnp.eye(len(ridges), dtype=bool), 1 + _NEGLIGIBLE, normals @ normals.T)
    pulls = divide(where(binds, lengths * excess, 0), responses)
    pulls = invert(coupling) @ pulls if len(ridges) > 1 else pulls
    # A ridge never returns to 0, where dependent atoms make the norm jump.
    changed = jnp.maximum(ridges + divide(pulls, responses * lengths), ridges / 100)
    pulls = jnp.maximum(pulls, -ridges * responses * lengths)
    return changed, (pulls / reach) @ normals, where(binds, excess, 0)
