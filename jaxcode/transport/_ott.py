"""ott-jax's Sinkhorn iteration, on costs that are centred, safe and bounded in memory.

Its own `PointCloud` cannot be used: the tiles fail with recent versions of JAX, and the Euclidean
cost is wrong where two points coincide, once it is differentiated.
"""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxcode._core import profile
from jaxcode._rows import in_blocks
from jaxcode.transport._entropic import costs
from jaxcode.transport._problem import Cloud

# ott imports JAXopt, which announces its own retirement: an error, to a program that runs under
# `-W error`. `catch_warnings` would undo what other threads do to the filters meanwhile, so one
# filter, which matches nothing else, is added and taken away again.
warnings.filterwarnings("ignore", "JAXopt is no longer", DeprecationWarning, r"jaxopt\Z")
_FILTER = warnings.filters[0]
try:
    from ott.geometry.geometry import Geometry
    from ott.problems.linear.linear_problem import LinearProblem
    from ott.solvers.linear.acceleration import Momentum
    from ott.solvers.linear.sinkhorn import Sinkhorn, SinkhornState
finally:
    warnings.filters[:] = [kept for kept in warnings.filters if kept is not _FILTER]  # type: ignore[index]

_MATRICES = 8  # About how many arrays of a cost matrix's size a divergence holds.

# From two potentials, epsilon and the over-relaxation, to the next two potentials.
Iteration = Callable[[Array, Array, Array, Array], tuple[Array, Array]]


def iteration(x: Cloud, y: Cloud, p: int, *, symmetric: bool) -> Iteration:
    """One update of each potential: in turn, or for a `symmetric` problem, both at once.

    The whole cost matrix is kept if there is room for it.
    """
    fits = _MATRICES * len(x.points) * len(y.points) <= profile().held_numbers
    matrix = costs(x.points, y.points, p) if fits else None

    def iterate(
        f: Float[Array, " n"], g: Float[Array, " m"], epsilon: Array, relaxation: Any
    ) -> tuple[Array, Array]:
        geometry = Geometry(matrix, epsilon=epsilon) if fits else _Tiled(x, y, epsilon, p)
        solver = Sinkhorn(momentum=Momentum(value=relaxation), parallel_dual_updates=symmetric)
        with jax.numpy_rank_promotion("allow"):
            problem = LinearProblem(geometry, x.masses, y.masses)
            state = solver.lse_step(problem, SinkhornState((f, g)), 0)
        return state.fu, state.gv

    return iterate


class _Tiled(Geometry):
    """A geometry whose costs are computed again in each iteration, a tile at a time."""

    def __init__(self, x: Cloud, y: Cloud, epsilon: Array, p: int) -> None:
        super().__init__(epsilon=epsilon)
        self.x, self.y, self.p = x.points, y.points, p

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
        updated, (others, potential) = sides if axis == 1 else sides[::-1]

        def tile(part: tuple[Array, Array]) -> Array:
            dense = Geometry(costs(part[0], others, self.p))
            return dense.apply_lse_kernel(part[1], potential, eps, axis=1)[0]

        return in_blocks(tile, updated, len(others)), None
