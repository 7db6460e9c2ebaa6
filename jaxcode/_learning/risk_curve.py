"""Choosing k, by the error on entries that neither training nor encoding has seen."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray
from scipy import sparse

from jaxcode._arguments import as_key, generator, whole
from jaxcode._core import CACHE_NUMBERS, Mask, Pytree, kernel, public, require_concrete, static
from jaxcode._core.display import columns_table
from jaxcode._encoding import Problem, decode, encode
from jaxcode._learning.result import Fit
from jaxcode._rows import (
    Rows,
    Sparse,
    in_own_container,
    map_rows,
    require_finite,
    working_type,
)
from jaxcode._scheme import require_columns
from jaxcode.losses import Loss
from jaxcode.losses._loss import total_loss

_HELD_OUT = 5  # One row in so many.
_MOST_ROWS = 1024
_FOLDS = 10  # A row's entries are dealt into so many, which are hidden in turn.


class RiskCurve(Pytree):
    """Held-out error against the length of a code.

    Attributes:
        sizes: the values of k.
        errors: for each, the mean over held-out rows of the loss summed over a row's entries.
        standard_errors: of each error's difference from the least.
    """

    sizes: tuple[int, ...] = static()
    errors: Float[Array, " sizes"]
    standard_errors: Float[Array, " sizes"]

    @property
    def best(self) -> int:
        """The size with the least error."""
        return self.sizes[int(np.argmin(self.errors))]

    def _repr_html_(self) -> str | None:
        errors = {"error": self.errors, "standard error": self.standard_errors}
        return columns_table("RiskCurve", {"k": np.array(self.sizes)} | errors)


@public
def risk_curve(
    learner: Callable[[Any, int, PRNGKeyArray], Fit],
    data: Float[ArrayLike, "rows ..."],
    sizes: Sequence[int],
    *,
    key: PRNGKeyArray | int,
) -> RiskCurve:
    """Estimate how well each k predicts entries that were not seen.

    The risk on held-out rows only falls with k, since each row chooses its own code. So a fifth of
    the rows are held out, at most 1,024, and a tenth of each one's entries is hidden in turn. The
    row is encoded from the rest, without the prior, and judged on the hidden ones.

    Args:
        learner: called as `learner(rows, k, key)`, and gives a `Fit`. The rows are some of
            those of `data`, in the same kind of container; of batches or shards, in an array.
        data: at least five rows of two entries.
        sizes: the values of k to try.
        key: a JAX key or an integer.

    Returns:
        A `RiskCurve`, whose `best` is the k to choose. `plot.risk_curve` draws it.

    References:
        Bro, Kjeldahl, Smilde and Kiers (2008), Cross-validation of component models.

    >>> import jaxcode as jc
    >>> random = np.random.default_rng(0)
    >>> rows = random.normal(size=(200, 2)) @ random.normal(size=(2, 12))
    >>> rows += 0.3 * random.normal(size=rows.shape)
    >>> jc.risk_curve(lambda rows, k, key: jc.pca(rows, k), rows, [1, 2, 6], key=0).best
    2
    """
    if not callable(learner):
        raise ValueError(f"learner must be a function of (rows, k, key), not {learner!r}")
    if not hasattr(sizes, "__len__") or not len(sizes):
        raise ValueError(f"sizes must list the values of k, such as range(1, 9), not {sizes!r}")
    sizes = tuple(whole("each of sizes", size) for size in sizes)
    require_concrete("risk_curve", data, key)
    random = generator(key)
    train, held = _split(data, random)
    test = held.values
    seen = np.ones(test.shape, bool) if held.mask is None else held.mask
    count, width = len(test), held.width
    folds = random.permuted(np.tile(np.arange(width) % _FOLDS, (count, 1)), axis=1)
    folds = folds.reshape(test.shape)
    searched = held.holding(Sparse(sparse.csr_array(test))) if sparse.issparse(train) else held
    table = np.zeros((len(sizes), count))
    for errors, size in zip(table, sizes, strict=True):
        if not isinstance(fit := learner(train, size, as_key(key)), Fit):
            raise ValueError(f"learner must give a Fit, not {type(fit).__name__}")
        require_columns(fit.scheme, held)
        scheme, near = Problem(fit.scheme, searched).centred()
        for fold in range(min(_FOLDS, width)):
            encoding = encode(scheme, near.carrying(mask=seen & (folds != fold)))
            arrays = [decode(scheme, encoding), near.values, seen & (folds == fold)]
            losses = map_rows(_hidden_loss, scheme.loss, arrays, held.dtype, width)
            errors += np.asarray(losses)
    excess = table - table[np.argmin(table.mean(1))]
    found = table.mean(1), excess.std(1) / np.sqrt(max(count - 1, 1))
    return RiskCurve(sizes, *jax.device_put([part.astype(working_type(test)) for part in found]))


def _split(data: Any, random: np.random.Generator) -> tuple[Any, Rows]:
    """The training rows, for the user's learner, and the held-out ones."""
    rows = Rows.of(data)
    rows = rows if rows.matrix is not None else rows.whole(gaps=True)
    if len(rows) < _HELD_OUT or rows.width < 2:
        raise ValueError(
            f"risk_curve needs five rows of two entries, not shape {rows.values.shape}"
        )
    require_finite(rows)
    count = min(len(rows) // _HELD_OUT, _MOST_ROWS, max(16, CACHE_NUMBERS // rows.width))
    held, rest = map(np.sort, np.split(random.permutation(len(rows)), [count]))
    return in_own_container(data, rows, rest), rows.take(held)


@kernel
def _hidden_loss(
    loss: Loss | None, count: Array, decoded: Array, rows: Array, mask: Mask
) -> Float[Array, " rows"]:
    return total_loss(loss, decoded, rows, mask)
