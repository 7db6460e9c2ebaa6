"""Whether a code is stationary in its row's own curvature: a quick test that can only say yes."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxcode._core import Mask, Scalar, entries, epsilon, magnitude, masked, norm, profile
from jaxcode._scheme import Scheme, activations
from jaxcode.solvers._local.projected_newton import RIDGE, as_metric, linearise
from jaxcode.solvers._pool import on_wanted_rows


def stationary(
    scheme: Scheme,
    rows: Float[Array, "rows d"],
    mask: Mask,
    codes: Float[Array, "rows k"],
    wanted: Bool[Array, " rows"],
    share: Scalar,
) -> Bool[Array, " rows"]:
    """For which wanted rows the Gauss-Newton model promises under `share` on a convex codebook."""

    def block(which: Int[Array, " slots"]) -> Array:
        test = jax.vmap(_promises_little, (None, 0, 0, 0, None))
        return test(scheme, rows[which], entries(mask, which), codes[which], share)

    tangents = profile().fitting(activations(scheme), profile().tangents.count(scheme.width))
    slots = max(1, tangents // scheme.codebook.dim)
    return on_wanted_rows(block, wanted, slots, jnp.zeros_like(wanted))


def rounding(
    row: Float[Array, " d"], mask: Mask, code: Float[Array, " k"], lengths: Float[Array, " k"]
) -> Float[Array, ""]:
    """How far rounding the output and the code moves a residual, given each derivative's length."""
    return epsilon(row) * jnp.hypot(norm(masked(row, mask)), norm(code * lengths))


def _promises_little(
    scheme: Scheme, row: Float[Array, " d"], mask: Mask, code: Float[Array, " k"], share: Scalar
) -> Bool[Array, ""]:
    """With Jacobian J and residual r, a move m gains 2 <J r, m> - |m J|^2 in the model.

    For any vector n and v = J r - n, that is at most 2 <n, m> + v' (J J')^-1 v, and the support
    function bounds the first term. A good n is the part of J r that points out of the codebook.
    """
    codebook = scheme.codebook
    output, jacobian = linearise(scheme, code)
    residual = masked(row - output, mask)
    unit = magnitude(residual)
    residual = residual / unit
    jacobian = masked(jacobian, entries(mask, None))
    gram = jacobian @ jacobian.T / unit / unit
    pull = jacobian @ residual / unit
    metric = as_metric(gram)
    stiffness = jnp.maximum(jnp.trace(gram), jnp.finfo(row.dtype).tiny)
    beyond = code + pull / stiffness
    normal = (beyond - codebook.project(beyond)) * stiffness
    slack = codebook.support(normal) - normal @ code
    promised = 2 * slack + (pull - normal) @ metric.inverse @ (pull - normal)

    # The Gram matrix counts only if its ridge is small beside its least eigenvalue.
    conditioned = jnp.diag(gram) @ jnp.diag(metric.inverse) * RIDGE * len(code) * epsilon(row) < 0.5
    # A square that underflowed would pass for an entry that does nothing.
    whole = jnp.all((jnp.diag(gram) > 0) | (pull == 0))
    error = residual @ residual
    noise = rounding(row / unit, mask, code, jnp.sqrt(jnp.diag(gram)))
    allowed = share * error + noise**2
    fits = (error <= allowed) | (conditioned & whole & (promised <= allowed))
    return (error == 0) | (fits & jnp.isfinite(allowed))
