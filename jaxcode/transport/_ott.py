"""ott-jax's Sinkhorn solver and divergence, on costs that are centred, safe and bounded in memory.

Its own `PointCloud` cannot be used: the tiles fail with recent versions of JAX, and the Euclidean
cost is wrong where two points coincide, once it is differentiated.
"""

import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxcode._core import profile
from jaxcode._rows import in_blocks
from jaxcode.transport._entropic import Targets, costs
from jaxcode.transport._problem import Cloud

# ott imports JAXopt, which announces its own retirement: an error, to a program that runs under
# `-W error`. `catch_warnings` would undo what other threads do to the filters meanwhile, so one
# filter, which matches nothing else, is added and taken away again.
warnings.filterwarnings("ignore", "JAXopt is no longer", DeprecationWarning, r"jaxopt\Z")
_FILTER = warnings.filters[0]
try:
    from ott.geometry.epsilon_scheduler import Epsilon
    from ott.geometry.geometry import Geometry
    from ott.solvers import linear
    from ott.solvers.linear.acceleration import Momentum
    from ott.tools.sinkhorn_divergence import sinkhorn_divergence
finally:
    warnings.filters[:] = [own for own in warnings.filters if own is not _FILTER]  # type: ignore[index]

_MATRICES = 8  # About how many arrays of a cost matrix's size a divergence holds.
_THRESHOLD = 1e-3  # The mass that may be out of place.
_MOST_ITERATIONS = 2000
_START_ITERATIONS = 200  # For potentials that are only a start.
# Epsilon falls to its target from this multiple, by this factor per iteration: in 44 of them.
_FIRST_MULTIPLE = 100.0
_DECAY = 0.9
# ott measures the error every ten iterations. If the least were a multiple of ten, it would take
# the missing error there for divergence, and stop.
_LEAST_ITERATIONS = 45
_MOMENTUM_FROM = 80  # Lehmann's over-relaxation is tuned to the last two errors before this.


@jax.tree_util.register_pytree_node_class
class _Tiled(Geometry):
    """A geometry whose costs are computed again in each iteration, a tile at a time."""

    def __init__(self, x: Array, y: Array, schedule: Epsilon, p: int) -> None:
        super().__init__(epsilon=schedule)
        self.x, self.y, self.schedule, self.p = x, y, schedule, p

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.x), len(self.y)

    @property
    def dtype(self) -> jnp.dtype:
        return self.x.dtype

    def apply_lse_kernel(
        self, f: Array, g: Array, eps: Array, vec: None = None, axis: int = 0
    ) -> tuple[Array, None]:
        sides = (self.x, f), (self.y, g)
        own, (others, potential) = sides if axis == 1 else sides[::-1]

        def tile(part: tuple[Array, Array]) -> Array:
            dense = Geometry(costs(part[0], others, self.p))
            return dense.apply_lse_kernel(part[1], potential, eps, axis=1)[0]

        return in_blocks(tile, own, len(others)), None

    def tree_flatten(self) -> tuple[tuple[Any, ...], int]:
        return (self.x, self.y, self.schedule), self.p

    @classmethod
    def tree_unflatten(cls, p: int, children: tuple[Array, Array, Epsilon]) -> "_Tiled":
        return cls(*children, p)

    @classmethod
    def prepare_divergences(
        cls, x: Array, y: Array, p: int, epsilon: Array, static_b: bool
    ) -> tuple[Geometry, ...]:
        return tuple(_geometry(*pair, p, epsilon) for pair in [(x, y), (x, x), (y, y)])


def _geometry(x: Array, y: Array, p: int, epsilon: Array) -> Geometry:
    """With the whole cost matrix, if there is room for that."""
    schedule = Epsilon(epsilon, _FIRST_MULTIPLE, _DECAY)
    if _MATRICES * len(x) * len(y) <= profile().held_numbers:
        return Geometry(costs(x, y, p), epsilon=schedule)
    return _Tiled(x, y, schedule, p)


def _settings(most: int) -> dict[str, Any]:
    return {
        "threshold": _THRESHOLD,
        "min_iterations": _LEAST_ITERATIONS,
        "max_iterations": most,
        "momentum": Momentum(start=_MOMENTUM_FROM),
    }


class Divergence(NamedTuple):
    """The debiased cost, and ott's two potentials for x with y, x with x, and y with y."""

    value: Float[Array, ""]
    potentials: tuple[tuple[Array, Array], ...]
    converged: Bool[Array, ""]
    steps: Int[Array, ""]


def divergence(x: Cloud, y: Cloud, p: int, epsilon: Float[Array, ""]) -> Divergence:
    """OT(x, y) - OT(x, x) / 2 - OT(y, y) / 2, for entropic transport at this epsilon."""
    with jax.numpy_rank_promotion("allow"):
        value, found = sinkhorn_divergence(
            _Tiled,
            x.points,
            y.points,
            p,
            epsilon,
            a=x.masses,
            b=y.masses,
            share_epsilon=False,
            solve_kwargs=_settings(_MOST_ITERATIONS),
        )
    # ott's own flag is also true after an early stop on an infinite error.
    met = [jnp.any((errors >= 0) & (errors < _THRESHOLD)) for errors in found.errors]
    converged = jnp.stack(met).all() & jnp.isfinite(value)
    return Divergence(value, found.potentials, converged, jnp.int32(found.n_iters[0]))


def dense_potentials(
    x: Cloud, y: Cloud, p: int, epsilon: Float[Array, ""]
) -> tuple[Float[Array, " n"], Float[Array, " m"]]:
    """Finite potentials from iterations over all pairs, which need not have converged."""
    geometry = _geometry(x.points, y.points, p, epsilon)
    with jax.numpy_rank_promotion("allow"):
        found = linear.solve(geometry, x.masses, y.masses, **_settings(_START_ITERATIONS))
    f = Targets(y.points, found.g, epsilon).soft_least(x.points, p)
    g = Targets(x.points, found.f, epsilon).soft_least(y.points, p)
    return f, g
