"""`posterior`: draws of each row's code, by randomised maximum a posteriori searches."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, PyTree

from jaxcode._arguments import as_key, whole
from jaxcode._core import (
    BLOCK_NUMBERS,
    MOST_NUMBERS,
    Fixed,
    Mask,
    cast_floats,
    is_traced,
    is_tracing,
    kernel,
    public,
)
from jaxcode._encoding.encode import encoding_of
from jaxcode._encoding.inference import with_nan_as_gaps
from jaxcode._encoding.intervals import Posterior
from jaxcode._encoding.least_squares_form import extended_rows, least_squares_form
from jaxcode._encoding.operators import Operator
from jaxcode._encoding.problem import Problem
from jaxcode._encoding.result import Encoding
from jaxcode._rows import Rows, context_arrays, map_rows, repeated
from jaxcode._scheme import Scheme
from jaxcode.losses._loss import family


@public
def posterior(
    scheme: Scheme,
    data: Float[ArrayLike, "rows ..."],
    *,
    key: PRNGKeyArray | int,
    draws: int = 64,
    noise: float | None = None,
    mask: ArrayLike | None = None,
    operator: Operator | None = None,
    context: PyTree = None,
) -> Posterior:
    """Draw each row's code from an estimate of its law, given what was measured of the row.

    A draw is the search of `encode(..., prior=True)`, after normal noise has been added to the
    measurements and to the prior's mean. For a linear scheme whose codebook does not bind, that
    gives the exact posterior. For a network it is an estimate, whose draws can reach separate
    modes. It works under `jit`.

    Args:
        scheme: one with a `prior`, as the learners give, continuous codes and squared error.
        data: the measurements, with gaps as for `impute`.
        key: a JAX key or an integer.
        draws: how many for each row; at least 2.
        noise: the variance of a measurement about the decoder's output; by default, the prior's.
            Give it if sensors add noise that the training rows lacked, or if an operator changes
            the units. A weight in `mask` divides it.
        mask, operator, context: as for `encode`.

    Returns:
        A `Posterior`, with `codes` of shape (rows, draws, k), which gives intervals for the rows.

    References:
        - Oliver, He and Reynolds (1996), Conditioning permeability fields to pressure data.
        - Papandreou and Yuille (2010), Gaussian sampling by local perturbations.

    >>> import jaxcode as jc
    >>> line = jc.Scheme(jc.sets.Ball(1, 99.0), jc.decoders.Linear([[1.0, 2.0]]))
    >>> line = line.replace(prior=jc.Prior(0.01))
    >>> low, high = jc.posterior(line, [[1.0, np.nan]], key=0, draws=999).interval()
    >>> f"{low[0, 1]:.1f} to {high[0, 1]:.1f}"
    '1.6 to 2.3'
    """
    key, draws = as_key(key), whole("draws", draws, 2)
    problem = Problem.of(scheme, data, operator=operator, prior=True, mask=mask, context=context)
    if family(scheme.loss) != "squared" or scheme.codebook.sizes is not None:
        raise ValueError(
            "posterior perturbs normal noise and a normal prior, so it takes squared error and "
            "a codebook that is not finite"
        )
    searched, rows = problem
    context = context_arrays(context, rows.index)
    index = None if rows.index is None else Fixed(rows.index)
    rows = rows.whole(gaps=True)
    if not 0 < len(rows) * draws * scheme.codebook.dim <= MOST_NUMBERS:
        raise ValueError(
            "posterior takes at least one row, and keeps at most 2^28 entries of codes"
        )
    if mask is None:
        rows = with_nan_as_gaps(rows)
    if noise is not None:
        assert searched.prior is not None
        searched = searched.replace(prior=searched.prior.replace(noise=noise))
    found = _draws(Problem(searched, rows).centred(), key, draws)
    codes, status = (x.reshape(len(rows), draws, *x.shape[1:]) for x in (found.codes, found.status))
    hidden = None if rows.mask is None or operator is not None else rows.mask == 0
    return Posterior(codes, status, scheme, context, hidden, index)


def _draws(problem: Problem, key: PRNGKeyArray, draws: int) -> Encoding:
    """Encode so many perturbed copies of each row, a block of them at a time."""
    scheme, rows = problem
    rows = rows.whole(gaps=True)
    plain = least_squares_form(scheme, rows.dtype)
    count = len(rows) * draws
    traced = is_traced((scheme, rows, key)) or is_tracing()
    width = plain.width + (rows.form.width if rows.form else 0)
    size = count if traced else max(1, BLOCK_NUMBERS // width)

    def encode(numbers: Int[np.ndarray, " few"]) -> Encoding:
        def copies(array: Any) -> Any:
            whole = repeated(array if traced else np.asarray(array), len(rows))
            return whole[numbers // draws]

        values, mask, context = jax.tree.map(copies, (rows.values, rows.mask, rows.context))
        shared, types = (scheme.replace(starts=None), key), (rows.dtype, rows.dtype, np.int32)
        targets, weights = map_rows(_perturbed, shared, [values, mask, numbers], types, width)
        perturbed = Rows(targets, form=rows.form).carrying(mask=weights, context=context)
        return encoding_of(Problem(plain, perturbed))

    blocks = [encode(np.arange(start, min(start + size, count))) for start in range(0, count, size)]
    if traced:
        return blocks[0]
    return jax.device_put(jax.tree.map(lambda *parts: np.concatenate(parts), *blocks))


@kernel
def _perturbed(
    shared: tuple[Scheme, PRNGKeyArray],
    count: Array,
    rows: Float[Array, "rows d"],
    mask: Mask,
    numbers: Int[Array, "rows 1"],
) -> tuple[Float[Array, "rows extended"], Mask]:
    """As least squares, the prior is further measurements, so one noise perturbs both."""
    scheme, key = cast_floats(shared[0], rows.dtype), shared[1]
    assert scheme.prior is not None
    targets, weights = extended_rows(scheme, rows, mask)

    def normal(number: Array) -> Array:
        return jax.random.normal(jax.random.fold_in(key, number), targets.shape[1:], rows.dtype)

    precisions = 1 if weights is None else jnp.sqrt(jnp.where(weights > 0, weights, 1))
    return targets + jnp.sqrt(scheme.prior.noise) / precisions * jax.vmap(normal)(
        numbers[:, 0]
    ), weights
