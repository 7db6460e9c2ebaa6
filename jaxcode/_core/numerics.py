"""Floating-point building blocks that keep their meaning at any scale and on any device."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, Int, PyTree, Shaped

from jaxcode._core.device import profile, using_profile

Scalar: TypeAlias = float | Float[Array, ""]
LoopState: TypeAlias = Any  # A tuple that a loop carries, and unpacks in its first line.
T = TypeVar("T")


def is_traced(tree: PyTree) -> bool:
    """Whether any leaf belongs to a running JAX transformation."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def require_concrete(job: str, *arguments: PyTree) -> None:
    """Raise if any argument belongs to a running JAX transformation."""
    if is_traced(arguments):
        raise ValueError(f"{job} runs outside jit, vmap and grad, but an argument is traced")


def is_tracing() -> bool:
    """Whether this runs inside `jit`, even if every argument of the caller is a constant."""
    return is_traced(_probe())


@jax.jit
def _probe() -> Array:
    return jnp.zeros(())


def is_float(leaf: object) -> bool:
    """Whether a leaf is a Python float or an array of floats."""
    return isinstance(leaf, float) or (
        hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.floating)
    )


def is_integer(array: Shaped[Array | np.ndarray, "..."]) -> bool:
    """Whether an array holds integers."""
    return jnp.issubdtype(array.dtype, jnp.integer)


def cast_floats(tree: T, dtype: DTypeLike) -> T:
    """Give every floating-point leaf one type."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype) if is_float(leaf) else leaf, tree)


def choose(condition: Array, if_true: T, if_false: T) -> T:
    """`jnp.where` over pytrees, with the condition along the leading axes of each leaf."""

    def pick(first: Array, second: Array) -> Array:
        trailing = max(jnp.ndim(first), jnp.ndim(second)) - jnp.ndim(condition)
        axes = condition.shape + (1,) * trailing if condition.ndim else ()
        return where(jnp.reshape(condition, axes), first, second)

    return jax.tree.map(pick, if_true, if_false)


def where(condition: ArrayLike, if_true: ArrayLike, if_false: ArrayLike) -> Array:
    """`jnp.where` in half as many equations, for the steps of solvers, which are full of it."""
    if isinstance(if_true, int | float) and isinstance(if_false, int | float):
        return jnp.where(condition, if_true, if_false)  # Its type stays weak.
    dtype = jnp.result_type(if_true, if_false)
    shape = lax.broadcast_shapes(*map(jnp.shape, (condition, if_true, if_false)))
    cases = (
        jnp.broadcast_to(np.array(x, dtype) if isinstance(x, int | float) else x, shape)
        for x in (if_true, if_false)
    )
    condition = jnp.broadcast_to(condition, shape) if jnp.ndim(condition) else condition
    return lax.select(condition, *(lax.convert_element_type(case, dtype) for case in cases))


def entries(array: Any, which: Any) -> Any:
    """`array[which]`, for an array that may be None."""
    return None if array is None else array[which]


def epsilon(x: ArrayLike | DTypeLike) -> float:
    """The spacing of floats of `x`'s type at 1."""
    return float(jnp.finfo(jnp.result_type(x)).eps)


def widen(bound: ArrayLike, terms: int = 0) -> Array:
    """Raise a nonnegative bound past the rounding of a few operations and a sum of `terms`."""
    return jnp.asarray(bound) * (1 + (8 + terms / 2) * epsilon(bound))


def namespace(*arrays: object) -> Any:
    """NumPy if none of these is a JAX array, and otherwise `jax.numpy`."""
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np


def divide(numerator: ArrayLike, denominator: Array | Scalar) -> Array:
    """The quotient where the denominator is positive, and 0 elsewhere."""
    pick: Any = np.where if namespace(numerator, denominator) is np else where
    positive = denominator > 0
    return pick(positive, numerator / pick(positive, denominator, 1), 0)


def magnitude(x: Array, axis: int | None = None) -> Array:
    """A unit for `x`: its largest absolute entry, or 1 if all are 0. It has no derivative."""
    xp = namespace(x)
    largest = xp.max(abs(x if xp is np else lax.stop_gradient(x)), axis, keepdims=axis is not None)
    # XLA may divide by multiplying with the reciprocal, so that must not underflow.
    tiny = jnp.finfo(x.dtype).tiny
    pick: Any = np.where if xp is np else where
    return pick(largest >= tiny, xp.minimum(largest, 0.5 / tiny), 1)


def binary_magnitude(x: Array, axis: int | None = None) -> Array:
    """`magnitude`, rounded down to a power of 2, by which `x` divides without rounding."""
    unit = jnp.asarray(magnitude(x, axis))
    # The mantissa is cleared, since `jnp.ldexp` is inexact in float64 on a GPU.
    bits = lax.bitcast_convert_type(unit, f"uint{8 * unit.dtype.itemsize}")
    mantissa = jnp.finfo(unit.dtype).nmant
    return lax.bitcast_convert_type(bits >> mantissa << mantissa, unit.dtype)


def norm(x: Float[Array, "*batch k"]) -> Float[Array, " *batch"]:
    """The Euclidean norm, safe from overflow and underflow, with derivative 0 at 0."""
    xp = namespace(x)
    unit = magnitude(x, -1)
    squared = xp.sum((x / unit) ** 2, -1)
    zero = squared == 0
    return unit[..., 0] * xp.where(zero, 0, xp.sqrt(xp.where(zero, 1, squared)))


def normalised(x: Float[Array, "*batch k"]) -> Float[Array, "*batch k"]:
    """Each vector over its norm, with 0 for 0."""
    return divide(x, norm(x)[..., None])


def argmin(x: Float[Array, "*batch m"]) -> Int[Array, " *batch"]:
    """The first least entry. Two plain reductions are several times faster than XLA's own.

    XLA may compute `x` anew for each, and fuse a product with a sum in only one of them. So if
    entrywise steps that made `x` add something to a product, use `jax.numpy.argmin`.
    """
    last = x.shape[-1] - 1
    positions = jnp.arange(last + 1, dtype=jnp.float32 if last < 2**24 else jnp.int32)
    least = x == jnp.min(x, -1, keepdims=True)
    return jnp.min(jnp.where(least, jnp.broadcast_to(positions, x.shape), last), -1).astype("int32")


@contextlib.contextmanager
def in_float64(*trees: PyTree) -> Iterator[Any]:
    """Give float64 copies on the CPU, since not every accelerator has float64."""
    with on_cpu(*trees) as copies, jax.enable_x64(True):
        yield cast_floats(copies, jnp.float64)


@contextlib.contextmanager
def on_cpu(*trees: PyTree) -> Iterator[Any]:
    """A context in which JAX computes on the CPU and off any mesh. It gives copies on the host."""
    try:
        cpu = jax.local_devices(backend="cpu")[0]
    except RuntimeError as error:
        raise RuntimeError(
            "this is computed on the CPU, but JAX has no CPU back end; "
            "add it to JAX_PLATFORMS, as in JAX_PLATFORMS=cuda,cpu"
        ) from error
    host = jax.device_get(trees)
    meshless = jax.sharding.get_abstract_mesh().empty or is_tracing()
    with (
        contextlib.nullcontext() if meshless else jax.set_mesh(None),
        jax.default_device(cpu),
        using_profile(None),
    ):
        yield host


def viewed(array: Any) -> Any:
    """A concrete array as NumPy's if that moves nothing. Work on it then compiles nothing."""
    return np.asarray(array) if profile().shares_host_memory else array


def pairwise_sum(x: Float[Array, "n ..."]) -> Float[Array, "..."]:
    """The sum over the first axis, in an order that rounds each term only log2(n) times."""
    while len(x) > 1:
        half = -(-len(x) // 2)
        x = x[:half] + jnp.pad(x[half:], [(0, len(x) % 2)] + [(0, 0)] * (x.ndim - 1))
    return x[0]


def branch(condition: bool | Array, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
    """`lax.cond`, which traces only one side if the condition is a Python bool."""
    if isinstance(condition, bool):
        return if_true() if condition else if_false()
    return lax.cond(condition, if_true, if_false)


def while_loop(xp: Any, going: Callable[[T], Any], step: Callable[[T], T], state: T) -> T:
    """`lax.while_loop`; or Python's own, if the `namespace` is NumPy."""
    if xp is not np:
        return lax.while_loop(going, step, state)
    while going(state):
        state = step(state)
    return state


def moving_jvp(
    function: Callable[..., Array], primals: PyTree, tangents: PyTree
) -> tuple[Array, Array]:
    """`jax.jvp`, which spends nothing on the leaves whose tangent is a symbolic zero."""
    leaves, tree = jax.tree.flatten(primals)
    pairs = enumerate(jax.tree.leaves(tangents))
    moving = {place: leaf for place, leaf in pairs if not isinstance(leaf, SymbolicZero)}

    def of_moving(values: dict[int, Any]) -> Array:
        return function(
            *jax.tree.unflatten(tree, [values.get(*pair) for pair in enumerate(leaves)])
        )

    return jax.jvp(of_moving, ({place: leaves[place] for place in moving},), (moving,))
