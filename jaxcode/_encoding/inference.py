"""What a prior is for: `impute` and `anomaly_scores`."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PyTree

from jaxcode._core import cast_floats, is_integer, is_traced, is_tracing, kernel, namespace, public
from jaxcode._encoding.decode import decode
from jaxcode._encoding.encode import encoding_of
from jaxcode._encoding.problem import Problem
from jaxcode._encoding.result import Encoding, kept_codes
from jaxcode._rows import (
    Rows,
    Table,
    context_arrays,
    gathered,
    is_array,
    is_table,
    map_rows,
    repeated,
    with_fills,
    working_type,
)
from jaxcode._scheme import Scheme
from jaxcode.losses._standard import rows_for
from jaxcode.sets._codes import Codes, as_vectors, code_type


@public
def impute(
    scheme: Scheme,
    data: Float[ArrayLike, "rows ..."],
    *,
    mask: ArrayLike | None = None,
    context: PyTree = None,
) -> Any:
    """Keep the observed entries, and fill the others from each row's likeliest code.

    The prior pulls a code towards the usual one wherever the observed entries say little of it. So
    a row with no observed entry gets about the training rows' mean. Under `losses.Bernoulli`, a gap
    gets the chance of a 1.

    Args:
        scheme: one with a `prior`, as the learners give.
        data: an array or a table, with gaps as for `encode`. In an array with no mask, NaN is a gap
            too. Under `jit`, a row with an observed entry that is not finite is filled with NaN.
        mask, context: as for `encode`.

    Returns:
        The rows, in their own shape: NumPy's for NumPy's, with the observed entries exactly as they
        were. A table gives a table, in which only the scheme's columns that had gaps have changed.
        Integers become floats; but those that floats cannot hold stay integers, with rounded fills.

    >>> import jaxcode as jc
    >>> line = jc.pca([[0.0, 0.0], [1.0, 2.0], [2.0, 4.0]], 1).scheme
    >>> jc.impute(line, [[3.0, np.nan], [np.nan, np.nan]]).round(2).tolist()
    [[3.0, 6.0], [1.0, 2.0]]
    """
    searched, rows = Problem.of(scheme, data, prior=True, mask=mask, context=context)
    if not (is_array(rows.values) or rows.matrix is not None):
        raise ValueError("impute takes one array or table; call it on each batch, before any shard")
    context = context_arrays(context, rows.index)
    rows = rows.whole(gaps=True) if rows.matrix is not None else rows
    rows = with_nan_as_gaps(rows, always=True) if mask is None else rows
    values = rows.values
    encoding = encoding_of(Problem(searched, rows))
    seen = repeated(rows.mask, values.shape[0]).reshape(values.shape) > 0
    decoded = rows_for(scheme.loss, decode(scheme, encoding, context=context)).reshape(values.shape)
    if is_traced((decoded, seen)) or is_tracing():
        return jnp.where(seen, values, decoded.astype(rows.dtype))
    if not (finite := np.isfinite(encoding.errors)).all():
        raise ValueError(
            f"row {np.argmin(finite)} of data has an observed entry that is not finite or too large"
        )
    if is_table(data):
        return Table(data, "data", scheme.columns).filled(np.asarray(decoded), np.asarray(seen))
    if is_integer(values) or namespace(decoded) is np:  # Neither is filled where it is sharded.
        values, seen, decoded = map(gathered, (values, seen, decoded))
    return with_fills(values, namespace(values).asarray(seen), decoded)


def with_nan_as_gaps(rows: Rows, *, always: bool = False) -> Rows:
    """One array of rows, whose mask leaves NaN out. Unless `always`, one with no NaN gains none."""
    known = ~namespace(rows.values).isnan(rows.values)
    if not (always or is_traced(known)) and known.all():
        return rows
    return rows.carrying(
        mask=known if rows.mask is None else known & rows.mask
    ).with_finite_padding()


@public
def anomaly_scores(
    scheme: Scheme,
    data: Float[ArrayLike, "rows ..."],
    *,
    mask: ArrayLike | None = None,
    context: PyTree = None,
) -> Float[Array | np.ndarray, " rows"]:
    """How strange each row is: the least, over codes, of its error / noise + the code's surprise.

    The error alone misses a row that the decoder fits well, but only with a code unlike any other.
    For PCA the score is the squared Mahalanobis distance of probabilistic PCA, and a usual row has
    about its number of observed entries. `error_threshold(..., prior=True)` calibrates it.

    Args:
        scheme: one with a `prior`, as the learners give.
        data, mask, context: as for `encode`.

    Returns:
        A number for each row; higher is stranger. It is NaN for a row that is not finite. A frame
        gives a NumPy array, so that a comparison with it can select the frame's rows.

    >>> import jaxcode as jc
    >>> line = jc.pca([[0.0, 0.1], [1.0, 0.9], [2.0, 2.1], [3.0, 2.9]], 1).scheme
    >>> (jc.anomaly_scores(line, [[1.5, 1.5], [1.0, 2.0], [9.0, 9.0]]) > 10).tolist()
    [False, True, True]
    """
    problem = Problem.of(scheme, data, prior=True, mask=mask, context=context)
    scores = scores_of(problem.scheme, encoding_of(problem))
    return np.asarray(scores) if is_table(data) and not is_traced(scores) else scores


def scores_of(scheme: Scheme, encoding: Encoding) -> Float[Array, " rows"]:
    """The anomaly scores of rows that were encoded with the prior."""
    dtype = working_type(encoding.errors)
    codes = kept_codes(encoding)
    shared = scheme.codebook, scheme.prior
    types = code_type(codes, dtype), dtype
    return map_rows(_score_chunk, shared, [codes, encoding.errors], types, scheme.codebook.dim)


@kernel
def _score_chunk(shared: Any, count: Array, codes: Codes, errors: Float[Array, "rows 1"]) -> Array:
    codebook, prior = cast_floats(shared, errors.dtype)
    return errors[:, 0] / prior.noise + prior.surprise(as_vectors(codebook, codes, errors.dtype))
