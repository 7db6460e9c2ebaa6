"""A linear decoder's problem in at most k dimensions, after one pass over the rows."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxcode._core import Scalar, epsilon, magnitude, namespace, norm
from jaxcode._scheme import Scheme, affine_parts, is_linear
from jaxcode.sets import Set
from jaxcode.sets._codes import factor_atoms
from jaxcode.sets._set import affine_dim, structure

_BLUR = 4  # The decomposition is that of atoms within this many eps of the largest gain.
_EVEN = 0.1  # With no gain under this, a finish would not lessen the rounding of an exact fit.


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
    lengths: Float[Array, " k"]  # Of the decoder's own atoms.
    blur: Float[Array, ""]  # How far the atoms that were decomposed may lie from those.
    beyond: Scalar = 0.0  # The error outside of rows that were already reduced to k entries.

    def targets(
        self, rows: Float[Array, "rows d"]
    ) -> tuple[Float[Array, "rows rank"], Float[Array, " rows"]]:
        """Each row's `target`, and an estimate of `rest` that is fit for scaling a tolerance."""
        centred = (rows - self.origin[None]) / self.unit
        targets = centred @ self.right
        whole = jnp.sum(centred**2, 1)
        if len(self.right) == len(self.gains):
            return targets, jnp.full_like(whole, self.beyond)
        # The difference cancels, so the estimate errs on the low side.
        rest = whole - jnp.sum(targets**2, 1)
        doubt = 16 * epsilon(rows) * whole
        lost = rest < 2 * doubt

        def direct() -> Array:
            outside = jnp.sum((centred - targets @ self.right.T) ** 2, 1)
            return jnp.where(lost, outside - 16 * epsilon(rows) * doubt, rest - doubt)

        return targets, jnp.maximum(lax.cond(jnp.any(lost), direct, lambda: rest - doubt), 0)

    def rounding(
        self, codes: Float[Array, "rows k"], targets: Float[Array, "rows rank"]
    ) -> Float[Array, " rows"]:
        """An error that is put down to rounding the row and the terms that decode it."""
        terms = jnp.sum((codes * self.lengths[None]) ** 2, 1) + jnp.sum(targets**2, 1)
        return (_BLUR * epsilon(codes)) ** 2 * terms

    def vouches(
        self,
        codebook: Set,
        codes: Float[Array, "rows k"],
        targets: Float[Array, "rows rank"],
        errors: Float[Array, " rows"],
        share: Scalar,
    ) -> Bool[Array, " rows"]:
        """Whether the best codes here are within `share` of the best for the real atoms.

        Changing the atoms by E shifts the output for a code h by hE, and tilts the error between h
        and the true best code g by at most 2 |residual| |(h - g) E|. The codebook's diameter bounds
        |h - g|, and so does the root of the excess error over the weakest gain.
        """
        span = affine_dim(codebook)
        least = self.gains[max(min(span, len(self.gains)), 1) - 1]
        weakest = least if span <= len(self.gains) else 0
        level = (2 * self.blur) ** 2 <= share * weakest**2
        level |= self.blur * codebook.diameter <= share * jnp.sqrt(errors)
        shift = self.blur**2 * jnp.sum(codes**2, 1)
        rounding = jnp.where(least >= _EVEN, self.rounding(codes, targets), 0)
        level |= errors < rounding  # No code can do better than 0.
        return level & (shift <= share * errors + 4 * rounding)


def not_linear(solver: object, scheme: Scheme) -> str | None:
    """The objection of a solver that needs an affine map, if the scheme is not one."""
    needs = "a Linear decoder, or one with an affine_form, and a scheme without a domain"
    return None if is_linear(scheme) else f"{type(solver).__name__} needs {needs}"


def reduce(scheme: Scheme) -> Reduction:
    """Decompose a linear scheme."""
    weight, bias = affine_parts(scheme)
    atoms, common = centred_atoms(scheme.codebook, weight)
    reduction = decompose(atoms, bias + common)
    return reduction._replace(lengths=norm(weight) / reduction.unit)


def centred_atoms(
    codebook: Set, atoms: Float[Array, "k d"]
) -> tuple[Float[Array, "k d"], Float[Array, " d"]]:
    """Smaller atoms and a row c, such that h @ atoms = h @ smaller + c for every member h."""
    xp = namespace(atoms)
    form = structure(codebook)
    if form.factors:
        pairs = map(centred_atoms, form.factors, factor_atoms(form.factors, atoms))
        smaller, common = zip(*pairs, strict=True)
        return xp.concatenate(smaller), xp.stack(common).sum(0)
    if not form.is_simplex:
        return atoms, xp.zeros_like(atoms[0])
    mean = atoms.mean(0)
    centred = atoms - mean[None]
    # A second pass removes the rounding of a large mean, which would pass for a direction.
    rest = centred.mean(0)
    return (centred if xp is np else lax.optimization_barrier(centred)) - rest[None], mean + rest


def decompose(atoms: Float[Array, "k d"], origin: Float[Array, " d"]) -> Reduction:
    """Decompose the map h -> h @ atoms + origin."""
    xp = namespace(atoms)
    unit = magnitude(atoms)
    right, values, left = xp.linalg.svd(atoms.T / unit, full_matrices=False)
    largest = magnitude(values)
    blur = xp.asarray(_BLUR * epsilon(atoms), atoms.dtype)
    gains = xp.where(values > blur * largest, values / largest, 0)
    unit = unit * largest
    return Reduction(left.T, gains, right, origin, unit, norm(atoms) / unit, blur)
