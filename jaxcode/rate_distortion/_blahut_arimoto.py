"""A point of the rate-distortion curve, for finite alphabets."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxcode._arguments import float_array, nonnegative, step_limit
from jaxcode._core import Pytree, Scalar, choose, divide, epsilon, is_traced, kernel, public
from jaxcode._core.display import Tabulated
from jaxcode._rows import Rows

_FORBIDDEN = 1e30  # An infinite cost. Unlike infinity, it keeps differences finite.


class Channel(Pytree, Tabulated):
    """A channel from source symbols to reproductions, close to the best for its distortion.

    Attributes:
        rate: its mutual information, in nats.
        distortion: its mean distortion.
        gap: no channel has a rate + beta distortion that is lower by more than this. So the
            rate-distortion function at `distortion` lies between `rate - gap` and `rate`.
        converged: whether the gap met the tolerance.
        marginal: the law of the reproductions.
    """

    rate: Float[Array, ""]
    distortion: Float[Array, ""]
    gap: Float[Array, ""]
    converged: Bool[Array, ""]
    marginal: Float[Array, " reproductions"]
    steps: Int[Array, ""]


class _Search(NamedTuple):
    logs: Float[Array, " reproductions"]  # Of the present marginal.
    move: Float[Array, " reproductions"]
    run: Float[Array, ""]  # Steps since the momentum was last dropped.
    best: Float[Array, " reproductions"]
    best_gap: Float[Array, ""]
    steps: Int[Array, ""]


@public
def blahut_arimoto(
    probabilities: Float[ArrayLike, " symbols"],
    distortions: Float[ArrayLike, "symbols reproductions"],
    beta: Scalar,
    *,
    tolerance: Scalar = 1e-5,
    max_steps: int = 20_000,
) -> Channel:
    """Minimise rate + beta distortion over channels, by the Blahut-Arimoto algorithm.

    It works in the log domain. Unlike the plain iteration, it has momentum with restarts, and takes
    longer steps where the objective is flat. `jax.vmap` over `beta` gives a whole curve.

    Args:
        probabilities: the source's law. It is scaled to sum to 1.
        distortions: the cost of giving each reproduction for each symbol; it may be infinite.
        beta: minus the slope of the curve, in nats per unit of distortion.
        tolerance: the gap to reach, in nats. Where beta times the distortion of the best single
            reproduction, less the least possible, is under 1, it is a share of that, so the
            distortion is accurate too.
        max_steps: the most iterations.

    Returns:
        The `Channel` of least duality gap that was found. Converged or not, the rate-distortion
        function at its `distortion` lies between `rate - gap` and `rate`. It has no gradient.

    References:
        - Blahut (1972), Computation of channel capacity and rate-distortion functions.
        - Arimoto (1972), An algorithm for computing the capacity of arbitrary discrete
          memoryless channels.

    >>> point = blahut_arimoto([0.75, 0.25], [[0.0, 1.0], [1.0, 0.0]], 1e4)
    >>> round(float(point.rate), 4), float(point.distortion)
    (0.5623, 0.0)
    """
    table = float_array("distortions", distortions, finite=False)
    if table.ndim != 2 or table.size == 0:
        raise ValueError(f"distortions must have shape (symbols, reproductions), not {table.shape}")
    if not is_traced(table) and not np.isfinite(np.min(np.asarray(table), 1)).all():
        raise ValueError("distortions must not be NaN, and each symbol needs a finite least one")
    symbols = Rows.of(table, "distortions", weights=probabilities, weights_name="probabilities")
    law = jnp.asarray(symbols.shares, table.dtype)
    beta, tolerance = nonnegative("beta", beta), nonnegative("tolerance", tolerance)
    return _solve(law, table, beta, tolerance, step_limit(max_steps))


@kernel
def _solve(
    law: Float[Array, " symbols"],
    table: Float[Array, "symbols reproductions"],
    beta: Array,
    tolerance: Array,
    max_steps: Array,
) -> Channel:
    law, table, beta, tolerance = lax.stop_gradient((law, table, beta, tolerance))
    beta = jnp.where(beta >= 0, beta, jnp.nan).astype(table.dtype)
    least = jnp.where(law == 0, 0, jnp.min(table, 1))
    excess = jnp.where(law[:, None] == 0, 0, table - least[:, None])
    costs = jnp.where(jnp.isinf(excess), _FORBIDDEN, jnp.minimum(beta * excess, _FORBIDDEN))
    excess = jnp.minimum(excess, jnp.finfo(excess.dtype).max / 2)
    constant = law @ excess
    allowed = tolerance * jnp.minimum(1, beta * jnp.min(constant))

    def observe(logs: Array) -> tuple[Array, Array, Array]:
        """log(channel / marginal), the log of the factor that a plain step gives, and the gap."""
        tilts = -costs - _log_mean_exp(-costs, logs[None], 1)[:, None]
        gains = _log_mean_exp(tilts, jnp.log(law)[:, None], 0)
        return tilts, gains, jnp.max(gains) - jnp.exp(logs + gains) @ gains

    def step(now: _Search) -> _Search:
        tilts, gains, gap = observe(now.logs)
        # A channel that says little has a flat objective, and a plain step would barely move.
        strength = law @ jnp.expm1(jnp.minimum(tilts, 20)) ** 2 @ jnp.exp(now.logs)
        stride = jnp.maximum(divide(1, strength + jnp.abs(gap)), 1)
        plain = jnp.clip(stride * gains, jnp.minimum(gains, -1), jnp.maximum(gains, 1))
        run = jnp.where(jnp.exp(now.logs) @ (gains * now.move) >= 0, now.run + 1, 0)
        move = run / (run + 3) * (now.move + jnp.clip(plain, -1, 1))
        move = jnp.clip(move, -1, 1)
        logs = jnp.maximum(jax.nn.log_softmax(now.logs + plain + move), floor)
        best = choose(gap < now.best_gap, (now.logs, gap), (now.best, now.best_gap))
        return _Search(logs, jnp.where(logs > floor, move, 0), run, *best, now.steps + 1)

    # A reproduction under this mass changes nothing, and from there it can return quickly.
    floor = jnp.log(epsilon(law) * jnp.min(jnp.where(law > 0, law, 1))) - 5
    # One reproduction alone is the answer for every beta up to some size, and at 0 too.
    single = jnp.full_like(law, -jnp.inf, shape=constant.shape).at[jnp.argmin(constant)].set(0)
    flat = jax.nn.log_softmax(0 * constant)
    start = _Search(flat, 0 * flat, 0 * beta, single, observe(single)[2], jnp.int32(0))
    end = lax.while_loop(
        lambda now: (now.best_gap > allowed) & (now.steps < max_steps), step, start
    )

    tilts, gains, gap = observe(end.best)
    joint = jnp.exp(jnp.log(law)[:, None] + end.best[None] + tilts)
    rate = jnp.maximum(jnp.sum(joint * (tilts - gains[None])), 0)
    added = jnp.sum(joint * excess)
    # Sums of many terms round, and the gap vouches for the two numbers as they are returned.
    margin = 8 * epsilon(law) * (rate + beta * (added + law @ jnp.abs(least)))
    return Channel(
        rate,
        law @ least + added,
        jnp.maximum(gap, 0) + margin,
        gap <= allowed,
        joint.sum(0),
        end.steps,
    )


def _log_mean_exp(values: Array, logs: Array, axis: int) -> Array:
    """log sum exp(logs + values), for logs of a law. Results near 0 keep their digits."""
    whole = jax.nn.logsumexp(logs + values, axis)
    terms = jnp.where(
        values < 1, jnp.exp(logs) * jnp.expm1(values), jnp.exp(logs + values) - jnp.exp(logs)
    )
    return jnp.where(jnp.abs(whole) < 0.5, jnp.log1p(jnp.sum(terms, axis)), whole)
