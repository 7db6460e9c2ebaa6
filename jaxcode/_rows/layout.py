"""How the rows of an array are cut over a mesh, and running a function on each part."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree

from jaxcode._core import is_traced, static_kernel


class Layout(NamedTuple):
    """The axes of a mesh along which rows are cut into equal parts."""

    mesh: Mesh | jax.sharding.AbstractMesh
    axes: tuple[str, ...]

    @classmethod
    def of(cls, rows: object) -> "Layout | None":
        """The layout of an array, if its rows are cut at all."""
        if not isinstance(rows, jax.Array):
            return None
        sharding = jax.typeof(rows).sharding if is_traced(rows) else rows.sharding
        if not isinstance(sharding, NamedSharding):
            return None
        mesh = sharding.mesh
        axes = (*sharding.spec, None)[0]
        if axes is None and is_traced(rows):
            # A trace does not show how automatic axes are used, so the rows are cut along all.
            kinds = zip(mesh.axis_names, mesh.axis_types, strict=True)
            axes = tuple(name for name, kind in kinds if kind == AxisType.Auto)
        layout = cls(mesh, (axes,) if isinstance(axes, str) else tuple(axes or ()))
        return layout if layout.parts > 1 and len(rows) and len(rows) % layout.parts == 0 else None

    @property
    def parts(self) -> int:
        return math.prod(self.mesh.shape[axis] for axis in self.axes)

    def place(self, array: Any) -> Array:
        """An array cut along its first axis. A NumPy array must be the same in every process."""
        sharding = NamedSharding(self.mesh, PartitionSpec(self.axes))
        if is_traced(array) or not isinstance(self.mesh, Mesh):
            explicit = set(self.axes) <= set(self.mesh.explicit_axes)
            return jax.sharding.reshard(array, sharding) if explicit else array
        if isinstance(array, jax.Array) and array.committed:
            return jax.device_put(array, sharding)
        host = np.asarray(array)
        return jax.make_array_from_callback(host.shape, sharding, lambda index: host[index])

    def copy(self, array: Any) -> Array:
        """An array on every device, as `apply` gives what is shared."""
        return array if getattr(array, "committed", False) else self._replace(axes=()).place(array)

    def apply(self, function: Callable[..., Any], shared: PyTree, *cut: Any) -> tuple[Any, Any]:
        """Run `function(shared, *parts)` on each device, which must be hashable.

        It returns a pair: what is the same on all devices, and what is joined along the first axis.
        """
        return _apply(self, function, shared, *jax.tree.map(self.place, cut))


@static_kernel("layout", "function")
def _apply(layout: Layout, function: Callable[..., Any], shared: PyTree, *cut: Any) -> Any:
    whole, part = PartitionSpec(), PartitionSpec(layout.axes)
    specs = {"in_specs": (whole, *[part] * len(cut)), "out_specs": (whole, part)}
    return jax.shard_map(function, mesh=layout.mesh, check_vma=False, **specs)(shared, *cut)  # type: ignore[call-overload]


def on_host(array: Any) -> np.ndarray:
    """The whole of an array, even if other processes hold some of it."""
    if isinstance(array, jax.Array) and not (
        array.is_fully_addressable or array.is_fully_replicated
    ):
        return multihost_utils.process_allgather(array, tiled=True)
    return np.asarray(array)


def gathered(array: Any) -> Any:
    """An array that is not cut over a mesh: one that was is brought to the host, or replicated."""
    if not isinstance(array, jax.Array):
        return array
    if not is_traced(array):
        return on_host(array) if len(array.devices()) > 1 else array
    sharding = jax.typeof(array).sharding
    is_cut = any(axis is not None for axis in sharding.spec)
    return jax.sharding.reshard(array, sharding.update(spec=PartitionSpec())) if is_cut else array
