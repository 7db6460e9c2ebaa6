"""How far a sparse row's error may lie above the one that is measured on its dense copy.

`encode` has methods of its own for a sparse matrix, which round and stop in other ways.
"""

import math

import numpy as np
from jaxtyping import Float
from scipy import sparse

from jaxcode._core import epsilon
from jaxcode._encoding import COUNTS_TOLERANCE, Problem
from jaxcode._origin import origin_of
from jaxcode._rows import Rows, Sparse
from jaxcode._scheme import Scheme, affine_parts, is_linear
from jaxcode._union import parts_of
from jaxcode.losses._loss import column_weights, family

_ROUNDINGS = 8  # Of the row and the bias, as they are cast in the atoms' own coordinates.


def past_sparse(
    errors: Float[np.ndarray, " rows"], scheme: Scheme, rows: Rows
) -> Float[np.ndarray, " rows"]:
    """Raise the errors of dense rows, or with a prior their scores, past those of sparse ones."""
    if origin_of(scheme) is not None and rows.mask is None:
        matrix = sparse.csr_array(rows.values.reshape(len(rows), rows.width))
        scheme, rows = Problem(scheme, rows.holding(Sparse(matrix))).centred()
    linear = [part for part in parts_of(scheme) or [scheme] if is_linear(part)]
    if not linear:
        return errors
    if family(scheme.loss) == "poisson":
        return errors / (1 - COUNTS_TOLERANCE)
    if rows.mask is not None:  # Under any other loss, such rows are encoded as dense ones.
        return errors
    weights = column_weights(scheme.loss)
    scales = np.sqrt(1.0 if weights is None else np.asarray(weights, float))
    scales /= math.sqrt(float(scheme.prior.noise)) if scheme.prior else 1.0
    flat = (block.reshape(len(block), -1) for _, block in rows.source.blocks())
    sizes = np.concatenate([np.linalg.norm(scales * block, axis=1) for block in flat])
    sizes += max(np.linalg.norm(scales * np.asarray(affine_parts(part)[1])) for part in linear)
    # What a row has outside the atoms' span is a difference of two float64 sums of squares.
    outside = _ROUNDINGS * math.sqrt(scheme.width) * np.finfo(float).eps * sizes**2
    return (np.sqrt(errors) + _ROUNDINGS * epsilon(rows.dtype) * sizes) ** 2 + outside
