"""The rows about their mean, and their principal variances, in float64."""

import numpy as np
from jaxtyping import Float

from jaxcode._rows import Rows


def centred(data: Rows) -> tuple[Float[np.ndarray, "rows d"], Float[np.ndarray, " rows"]]:
    """A float64 copy of the rows that have a share, less their mean, and those shares."""
    used = data.shares > 0
    rows = np.asarray(data.values).reshape(len(used), -1)[used].astype(np.float64, copy=False)
    rows -= rows[0].copy()  # A large offset would cost the mean its digits.
    rows -= data.shares[used] @ rows
    return rows, data.shares[used]


def principal(
    rows: Float[np.ndarray, "rows d"], shares: Float[np.ndarray, " rows"]
) -> tuple[Float[np.ndarray, " rank"], Float[np.ndarray, "d rank"]]:
    """The variances of centred rows along their principal axes, falling, and those axes."""
    if len(rows) < rows.shape[1]:
        _, values, axes = np.linalg.svd(np.sqrt(shares)[:, None] * rows, full_matrices=False)
        return values**2, axes.T
    # Blocks of rows keep the weighted copy small.
    blocks = (slice(start, start + 4096) for start in range(0, len(rows), 4096))
    variances, axes = np.linalg.eigh(sum((rows[i].T * shares[i]) @ rows[i] for i in blocks))
    return np.maximum(variances[::-1], 0), axes[:, ::-1]
