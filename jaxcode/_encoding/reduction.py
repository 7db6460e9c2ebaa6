"""A linear decoder's problem in at most k dimensions, after one pass over the rows."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxcode._numerics import epsilon, magnitude
from jaxcode._scheme import Scheme
from jaxcode.decoders import Blockwise, Linear


class Reduction(NamedTuple):
    """The singular value decomposition of the atoms: weight = unit * left * gains @ right.T.

    In units of `unit`, the error of a code h is |target - gains * (h @ left)|^2 + rest. Unlike the
    normal equations, this neither squares the condition number nor expands the square.
    """

    left: Float[Array, "k rank"]
    gains: Float[Array, " rank"]  # At most 1, and exactly 0 where rounding is all there is.
    right: Float[Array, "d rank"]
    origin: Float[Array, " d"]
    unit: Float[Array, ""]

    def targets(
        self, rows: Float[Array, "rows d"]
    ) -> tuple[Float[Array, "rows rank"], Float[Array, " rows"]]:
        """Each row's `target`, and an estimate of `rest` that is fit for scaling a tolerance."""
        centred = (rows - self.origin[None]) / self.unit
        targets, whole = centred @ self.right, jnp.sum(centred**2, 1)
        if len(self.right) == len(self.gains):
            return targets, jnp.zeros_like(whole)
        # The difference cancels, so the estimate errs on the low side.
        return targets, jnp.maximum(whole * (1 - 16 * epsilon(rows)) - jnp.sum(targets**2, 1), 0)


def is_linear(scheme: Scheme) -> bool:
    """Whether the scheme is an affine map. Projection onto a domain would bend it."""
    return type(scheme.decoder) is Linear and scheme.domain is None


def is_affine(scheme: Scheme) -> bool:
    """As `is_linear`, but the matrix may also be stored in blocks."""
    return type(scheme.decoder) in (Linear, Blockwise) and scheme.domain is None


def not_linear(solver: object, scheme: Scheme) -> str | None:
    """The objection of a solver that needs an affine map, if the scheme is not one."""
    if is_linear(scheme):
        return None
    return f"{type(solver).__name__} needs a Linear decoder and a scheme without a domain"


def affine_parts(scheme: Scheme) -> tuple[Float[Array, "k d"], Float[Array, " d"]]:
    """A linear scheme's atoms and bias."""
    decoder = scheme.decoder
    assert isinstance(decoder, Linear)
    bias = jnp.zeros_like(decoder.weight[0]) if decoder.bias is None else decoder.bias
    return decoder.weight, bias


def reduce(scheme: Scheme) -> Reduction:
    """Decompose a linear scheme."""
    weight, bias = affine_parts(scheme)
    atoms, common = scheme.codebook._centre(weight)
    return decompose(atoms, bias + common)


def decompose(atoms: Float[Array, "k d"], origin: Float[Array, " d"]) -> Reduction:
    """Decompose the map h -> h @ atoms + origin."""
    unit = magnitude(atoms)
    right, values, left = jnp.linalg.svd(atoms.T / unit, full_matrices=False)
    largest = magnitude(values)
    gains = jnp.where(values > 4 * epsilon(values) * largest, values / largest, 0)
    return Reduction(left.T, gains, right, origin, unit * largest)
