"""Which entries of the rows were observed, and how much each counts."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike

from jaxcode._core import is_traced
from jaxcode._rows.inputs import Rows, as_array, row_shape, same_shape, working_type
from jaxcode._rows.source import Source, block_rows


def as_mask(mask: ArrayLike, count: int | None, shape: tuple[int, ...]) -> Rows:
    """A mask with an entry for each entry of `count` rows, or with one row that serves for all.

    `count` is None if it is not known yet.
    """
    array = as_array(mask, "mask")
    if array.ndim <= len(shape) and same_shape(array.shape, shape):
        array = array.reshape(1, *shape)
    elif array.ndim > 1 and same_shape(array.shape[1:], shape):
        array = array.reshape(len(array), *shape)
    array = array.reshape((1,) * (len(shape) + 1 - array.ndim) + array.shape)
    wanted = (len(array) if count is None or len(array) == 1 else count, *shape)
    if array.ndim != len(wanted) or any(a not in (1, b) for a, b in zip(array.shape, wanted)):  # noqa: B905
        raise ValueError(
            f"mask must have the data's shape {(count or 'rows', *shape)}, or broadcast to it, "
            f"but has shape {np.shape(mask)}{_missing_axis(np.shape(mask), count, shape)}"
        )
    if isinstance(array, np.ndarray) and array.dtype != bool:
        size = block_rows(shape)
        for start in range(0, len(array), size):
            part = array[start : start + size].reshape(-1, math.prod(array.shape[1:]))
            if not (fine := ((part >= 0) & (part < np.inf)).all(1)).all():
                raise ValueError(
                    f"mask must be finite and not negative; row {start + np.argmin(fine)} is not"
                )
    return array if array.shape == wanted else _module(array).broadcast_to(array, wanted)


def _missing_axis(given: tuple[int, ...], count: int | None, shape: tuple[int, ...]) -> str:
    """Advice for a mask that would fit but for one axis of the rows, if it is such a mask."""
    for axis in reversed(range(len(shape))):
        rest = shape[:axis] + shape[axis + 1 :]
        per_row = given[1:] == rest and (count is None or given[0] in (1, count))
        if given and (given == rest or per_row):
            back = axis - len(shape)
            mended = "mask[..., None]" if back == -1 else f"numpy.expand_dims(mask, {back})"
            is_channel = len(shape) > 1 and shape[axis] == min(shape)
            lacks = "the channel axis" if is_channel else "an axis"
            return f"; it lacks {lacks}, of length {shape[axis]}, so pass {mended}"
    return ""


def repeated(mask: Any, count: int) -> Any:
    """A mask for `count` rows, with no copy of one that serves for all."""
    if mask is None or len(mask) == count:
        return mask
    return _module(mask).broadcast_to(
        mask if is_traced(mask) else np.asarray(mask), (count, *mask.shape[1:])
    )


def _module(array: Any) -> Any:
    return jnp if is_traced(array) else np


class Filled(Source):
    """Rows with each unobserved entry replaced by its column's mean, for a first guess at them."""

    def __init__(self, rows: Rows, mask: Rows, shares: np.ndarray) -> None:
        self._rows, self._mask = np.asarray(rows), np.asarray(mask)
        self.row_shape = row_shape(rows)
        self.dtype = working_type(rows)
        self._means = np.zeros(self.row_shape)
        sums, masses = np.zeros((2, *self.row_shape))
        for start, block in self.blocks():
            own = slice(start, start + len(block))
            with np.errstate(invalid="ignore"):
                sums += np.einsum("n,n...,n...->...", shares[own], self._mask[own], block)
            masses += np.einsum("n,n...->...", shares[own], self._mask[own])
        if not masses.any():
            raise ValueError("mask leaves no entry observed")
        # A column that is never observed gets the mean of all entries.
        sums = np.where(np.isfinite(sums), sums, 0)
        self._means = np.where(masses > 0, sums, sums.sum()) / np.where(
            masses > 0, masses, masses.sum()
        )

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, which: slice | np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            rows = self._rows[which].astype(self.dtype, copy=False)
        return np.where(self._mask[which] > 0, rows, self._means.astype(self.dtype))
