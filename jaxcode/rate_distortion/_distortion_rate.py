"""The distortion-rate function of real rows, in a bracket."""

from __future__ import annotations

import numpy as np
from jaxtyping import ArrayLike, Float, PRNGKeyArray

from jaxcode._arguments import generator, nonnegative
from jaxcode._core import Bracket, public, require_concrete, rounded_outwards
from jaxcode._rows import Rows, require_finite
from jaxcode.rate_distortion._search import Search
from jaxcode.rate_distortion._spectrum import centred


@public
def distortion_rate(
    data: Float[ArrayLike, "rows ..."],
    rate: float,
    *,
    key: PRNGKeyArray | int,
    weights: Float[ArrayLike, " rows"] | None = None,
    tolerance: float = 0.05,
    max_steps: int = 1000,
) -> Bracket:
    """Bracket D(rate) of the rows' empirical law: the least mean squared error at that information.

    The upper end is from a channel found by Blahut-Arimoto steps with reproduction points that
    move, as in Rose's mapping approach but with no annealing; or from reverse water-filling for the
    rows' covariance, if that is lower. The lower end is a dual bound, from the Donsker-Varadhan
    inequality, and holds for reproduction points anywhere.

    The bracket closes for rows in up to about four dimensions; in more, the lower end is a little
    over half of the upper at a few bits, and falls to 0 by 10 bits. It runs outside `jit`.

    Args:
        data: one row per entry of the first axis.
        rate: in nats. A codebook of k members has a rate of at most log(k).
        key: a JAX key or an integer.
        weights: a weight per row.
        tolerance: the width to reach, as a share of the upper end.
        max_steps: the most passes over the rows that move the reproduction points.

    Returns:
        A `Bracket` that holds for any key, however early the search stops. Its upper end is the
        estimate too. A distortion that the working type cannot hold is not `converged`.

    References:
        - Blahut (1972), Computation of channel capacity and rate-distortion functions.
        - Rose (1994), A mapping approach to rate-distortion computation and analysis.

    >>> bracket = distortion_rate([[-1.0], [1.0]], 0.0, key=0)
    >>> round(float(bracket.lower), 4), round(float(bracket.upper), 4)
    (1.0, 1.0)
    """
    require_concrete("distortion_rate", rate, tolerance)
    source = Rows.of(data, weights=weights).whole()
    require_finite(source)
    rate = float(nonnegative("rate", rate))
    search = Search(source.dtype, generator(key), tolerance, max_steps)
    lower, upper = search.bracket(*centred(source), rate)
    narrow = upper - lower <= search.tolerance * upper
    # Outside the working type's range the ends round to 0 or to infinity, and are far apart.
    limits = np.finfo(source.dtype)
    held = upper == 0 or float(limits.tiny) < upper <= float(limits.max)
    return rounded_outwards(lower, upper, upper, narrow and held, source.dtype)
