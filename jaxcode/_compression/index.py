"""`Index`: a scheme with its bytes, which can grow and answer one query at a time."""

from __future__ import annotations

import threading
from typing import Any, Self

import numpy as np
from jaxtyping import ArrayLike, Float, Int, UInt8

from jaxcode._compression.compress import compress
from jaxcode._compression.lookup import has_sums, sum_norms
from jaxcode._compression.packing import Packing, packed_rows
from jaxcode._compression.search import Neighbours, searched
from jaxcode._core import public, require_concrete
from jaxcode._core.display import Tabulated
from jaxcode._rows import blocks, is_array, on_host
from jaxcode._scheme import Scheme
from jaxcode.solvers import Solver


class _Store:
    """Arrays with an entry for each row and room for more, of which several indexes see a part."""

    def __init__(self, arrays: list[np.ndarray], used: int) -> None:
        self.arrays, self._used, self._lock = arrays, used, threading.Lock()

    def extended(self, count: int, new: list[np.ndarray]) -> _Store:
        """A store that holds the first `count` rows, and then the new. No row ever changes."""
        end = count + len(new[0])
        with self._lock:
            fits = count == self._used and end <= len(self.arrays[0])
            self._used = end if fits else self._used
        store = self
        if not fits:  # The room doubles, so that a run of additions copies each row about once.
            store = _Store([np.empty((2 * end, *x.shape[1:]), x.dtype) for x in new], end)
            for array, old in zip(store.arrays, self.arrays, strict=True):
                array[:count] = old[:count]
        for array, part in zip(store.arrays, new, strict=True) if end > count else ():
            array[count:end] = part
        return store


class Index(Tabulated):
    """A scheme and the bytes of some rows, which `save` and `load` keep in one file.

    For a quantizer it also holds a norm of 4 bytes for each row, so that a few queries are answered
    by look-up tables. An index never changes. Its arrays stay on the host.

    Args:
        scheme: one with a finite codebook.
        packed: what `compress` gave for that scheme, or an iterable of such batches; by default, no
            rows. It is copied, unless it is a memory map.

    Attributes:
        scheme: the one by which the bytes are decoded.

    >>> import jaxcode as jc
    >>> scheme = jc.Scheme(jc.sets.Basis(3), jc.decoders.Linear([[0.0], [5.0], [9.0]]))
    >>> index = jc.Index(scheme).add([[9.0], [0.0]]).add([[5.0]])
    >>> len(index), index.search([[6.0]], 2).indices.tolist()
    (3, [[2, 0]])
    """

    @public
    def __init__(
        self, scheme: Scheme, packed: UInt8[ArrayLike, "rows nbytes"] | None = None
    ) -> None:
        packing = Packing.of(scheme)
        none = np.zeros((0, packing.nbytes), np.uint8)
        given: Any = packed_rows(packing, none if packed is None else packed)
        require_concrete("Index", scheme, given)
        if not is_array(given):
            given = np.concatenate([none, *(block.astype(np.uint8) for _, block in blocks(given))])
        elif given.ndim != 2:
            raise ValueError(f"packed must have shape (rows, nbytes), not {given.shape}")
        elif not isinstance(packed, np.memmap):
            given = np.array(on_host(given), order="C")
        self.__setstate__({"scheme": scheme, "arrays": _with_norms(scheme, given)})

    @property
    def scheme(self) -> Scheme:
        """The scheme by which the bytes are decoded."""
        return self._scheme

    @property
    def packed(self) -> UInt8[np.ndarray, "rows nbytes"]:
        """Each row's bytes, read-only, for `decompress`."""
        return arrays_of(self)[0]

    def __len__(self) -> int:
        return self._count

    @public
    def add(self, rows: Float[ArrayLike, "rows ..."], *, solver: Solver | None = None) -> Self:
        """A longer index, in which these rows follow the others. This one stays as it is.

        Args:
            rows, solver: as for `compress`.
        """
        require_concrete("add", packed := compress(self._scheme, rows, solver=solver))
        new = _with_norms(self._scheme, on_host(packed))
        longer = object.__new__(type(self))
        longer._scheme, longer._count = self._scheme, self._count + len(new[0])
        longer._store = self._store.extended(self._count, new)
        return longer

    @public
    def search(
        self,
        queries: Float[ArrayLike, "queries ..."],
        count: int = 10,
        *,
        metric: str = "euclidean",
        candidates: Int[ArrayLike, "queries m"] | None = None,
        originals: Float[ArrayLike, "rows ..."] | None = None,
        shortlist: int | None = None,
    ) -> Neighbours:
        """`jaxcode.search` of this index's bytes.

        For a quantizer with a network, a few queries rank only the rows whose table sums are best:
        100 times `count` of them, or `shortlist` if that is more. So a row is missed if the network
        moves it ahead of that many. For other schemes the result is that of brute force.
        """
        packed, *norms = arrays_of(self)
        options = metric, candidates, originals, shortlist
        return searched(self._scheme, packed, norms[0] if norms else None, queries, count, *options)

    def __getstate__(self) -> dict[str, Any]:
        return {"scheme": self._scheme, "arrays": [np.asarray(x) for x in arrays_of(self)]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._scheme: Scheme = state["scheme"]
        self._count = len(state["arrays"][0])
        self._store = _Store(state["arrays"], self._count)

    def _summary(self) -> dict[str, Any]:
        sizes = {"rows": len(self), "bytes per row": self.packed.shape[1]}
        return sizes | {"codebook": self._scheme.codebook, "decoder": self._scheme.decoder}

    def __repr__(self) -> str:
        return f"Index({len(self):,} rows of {self.packed.shape[1]} bytes, scheme={self._scheme})"


def arrays_of(index: Index) -> list[np.ndarray]:
    """The bytes, and any norms."""
    views = [array[: len(index)] for array in index._store.arrays]
    for view in views:
        view.flags.writeable = False
    return views


def restored(scheme: Scheme, packed: np.ndarray, norms: np.ndarray | None) -> Index:
    """The index that had these arrays."""
    packed_rows(Packing.of(scheme), packed)
    if packed.ndim != 2 or (norms is not None and norms.shape != packed.shape[:1]):
        raise ValueError("an index has one row of bytes and at most one norm for each row")
    usable = norms is not None and has_sums(scheme)
    index = object.__new__(Index)
    arrays = [packed, norms] if usable else _with_norms(scheme, packed)
    index.__setstate__({"scheme": scheme, "arrays": arrays})
    return index


def _with_norms(scheme: Scheme, packed: np.ndarray) -> list[np.ndarray]:
    return [packed, sum_norms(scheme, packed)] if has_sums(scheme) else [packed]
