"""A linear decoder's problem in at most k dimensions, after one pass over the rows."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxcode._core import Scalar, divide, epsilon, magnitude, namespace, norm
from jaxcode._scheme import Scheme, affine_parts, is_linear
from jaxcode.sets import Set
from jaxcode.sets._codes import factor_atoms
from jaxcode.sets._set import affine_dim, structure

ROUNDINGS = 4  # Rounding a row, or the atoms, moves it by about this many eps.
_EVEN = 0.1  # With no gain under this, a finish would not lessen the rounding of an exact fit.


class Regression(NamedTuple):
    """The code that minimises |target - code @ F|^2 + ridge |code|^2."""

    scores: Float[Array, " n"]  # The code, in an orthonormal basis.
    length: Float[Array, ""]  # The code's norm.
    error: Float[Array, ""]  # Without the ridge's term.
    shrinkage: Float[Array, ""]  # The derivative of -log |code| in the ridge.
    excess: Float[Array, ""]  # A bound on the error that is added by solving inexactly.


class Atoms(Protocol):
    """A matrix F whose norm is about 1, with which a row's error is |target - code @ F|^2 + rest.

    Attributes:
        gains: about its singular values, and exactly 0 where rounding is all there is.
        lengths: those of the decoder's atoms.
        backward_error: how far F may lie from the real atoms, in the spectral norm.
    """

    @property
    def gains(self) -> Float[Array, " m"]: ...

    @property
    def lengths(self) -> Float[Array, " k"]: ...

    @property
    def backward_error(self) -> Float[Array, ""]: ...

    def decode(self, code: Float[Array, " k"]) -> Float[Array, " m"]:
        """code @ F."""

    def correlate(self, residual: Float[Array, " m"]) -> Float[Array, " k"]:
        """F @ residual, which is minus half the gradient of the error."""

    def resolvent(self, ridge: Float[Array, ""]) -> Callable[[Array], Float[Array, " m"]]:
        """Multiplication by the inverse of F'F + ridge."""

    def regress(self, target: Float[Array, " m"], ridge: Float[Array, ""] | None) -> Regression:
        """Ridge regression; without a ridge, the least-squares code of least norm."""

    def code_of(self, scores: Float[Array, " n"]) -> Float[Array, " k"]:
        """The code of a regression."""

    def least_gain(self, rank: int) -> Float[Array, ""]:
        """A lower bound on the least of the first `rank` singular values."""

    def possible_gain(
        self, residual: Float[Array, " m"], normal: Float[Array, " k"], diameter: Scalar
    ) -> Float[Array, ""]:
        """A bound on 2 <F residual - normal, s> - |s F|^2 over |s| <= diameter, if k <= m."""


class Reduction(NamedTuple):
    """The `Atoms` that unmasked rows share, by an SVD: weight = unit * left * gains @ right.T.

    In units of `unit`, the error of a code h is |target - gains * (h @ left)|^2 + rest. Unlike the
    normal equations, this neither squares the condition number nor expands the square.
    """

    left: Float[Array, "k m"]
    gains: Float[Array, " m"]
    right: Float[Array, "d m"]
    origin: Float[Array, " d"]
    unit: Float[Array, ""]
    lengths: Float[Array, " k"]
    backward_error: Float[Array, ""]

    def targets(
        self, rows: Float[Array, "rows d"]
    ) -> tuple[Float[Array, "rows m"], Float[Array, " rows"]]:
        """Each row's `target`, and an estimate of `rest` that is fit for scaling a tolerance."""
        centred = (rows - self.origin[None]) / self.unit
        targets = centred @ self.right
        whole = jnp.sum(centred**2, 1)
        if len(self.right) == len(self.gains):
            return targets, jnp.zeros_like(whole)
        # The difference cancels, so the estimate errs on the low side.
        rest = whole - jnp.sum(targets**2, 1)
        doubt = 16 * epsilon(rows) * whole
        lost = rest < 2 * doubt

        def direct() -> Array:
            outside = jnp.sum((centred - targets @ self.right.T) ** 2, 1)
            return jnp.where(lost, outside - 16 * epsilon(rows) * doubt, rest - doubt)

        return targets, jnp.maximum(lax.cond(jnp.any(lost), direct, lambda: rest - doubt), 0)

    def decode(self, code: Float[Array, " k"]) -> Float[Array, " m"]:
        return self.gains * (code @ self.left)

    def correlate(self, residual: Float[Array, " m"]) -> Float[Array, " k"]:
        return self.code_of(self.gains * residual)

    def resolvent(self, ridge: Float[Array, ""]) -> Callable[[Array], Float[Array, " m"]]:
        inverse = 1 / (self.gains**2 + ridge)
        return lambda residual: inverse * residual

    def regress(self, target: Float[Array, " m"], ridge: Float[Array, ""] | None) -> Regression:
        curvatures = self.gains**2 + (0 if ridge is None else ridge)
        scores = divide(self.gains * target, curvatures)
        length, error = norm(scores), jnp.sum((target - self.gains * scores) ** 2)
        shrinkage = jnp.sum(divide(divide(scores, length) ** 2, curvatures))
        return Regression(scores, length, error, shrinkage, jnp.zeros_like(error))

    def code_of(self, scores: Float[Array, " m"]) -> Float[Array, " k"]:
        return scores @ self.left.T

    def least_gain(self, rank: int) -> Float[Array, ""]:
        return self.gains[rank - 1]

    def possible_gain(
        self, residual: Float[Array, " m"], normal: Float[Array, " k"], diameter: Scalar
    ) -> Float[Array, ""]:
        # A singular direction gives at most (slope / gain)^2, and at most 2 slope diameter.
        slopes = jnp.abs(self.gains * residual - normal @ self.left)
        curved = jnp.where(self.gains > 0, divide(slopes, self.gains) ** 2, jnp.inf)
        return jnp.sum(jnp.minimum(curved, 2 * slopes * diameter))


def rounding_error(
    atoms: Atoms, code: Float[Array, " k"], target: Float[Array, " m"]
) -> Float[Array, ""]:
    """An error that is put down to rounding the row and the terms that decode it."""
    terms = jnp.sum((code * atoms.lengths) ** 2) + jnp.sum(target**2)
    return (ROUNDINGS * epsilon(code)) ** 2 * terms


def within_reach(
    codebook: Set, atoms: Atoms, target: Float[Array, " m"], code: Float[Array, " k"]
) -> Set:
    """A part of a nonnegative ball that holds this code and a best one; any other set whole.

    If every atom goes at least g along a unit vector, an output goes at least g |h| along it. And
    a best output is no longer than its target.
    """
    if not structure(codebook).has_only("low", "radius"):
        return codebook
    direction = atoms.decode(divide(1, atoms.lengths))
    least = jnp.min(atoms.correlate(direction)) - atoms.backward_error * norm(direction)
    # The factor of 2 allows for rounding.
    reach = jnp.where(least > 0, 2 * norm(target) * norm(direction) / least, jnp.inf)
    return codebook.replace(radius=jnp.fmin(codebook.max_norm, jnp.maximum(reach, norm(code))))


def holds_for_real_atoms(
    atoms: Atoms,
    codebook: Set,
    code: Float[Array, " k"],
    target: Float[Array, " m"],
    error: Float[Array, ""],
    share: Scalar,
) -> Bool[Array, ""]:
    """Whether the best code for the reduced atoms is within `share` of the best for the real ones.

    Changing the atoms by E shifts the output for a code h by hE, and tilts the error between h
    and the true best code g by at most 2 |residual| |(h - g) E|. The codebook's diameter bounds
    |h - g|, and so does the root of the excess error over the weakest gain.
    """
    span = affine_dim(codebook)
    least = atoms.least_gain(max(min(span, len(target)), 1))
    weakest = least if span <= len(target) else 0
    level = (2 * atoms.backward_error) ** 2 <= share * weakest**2
    level |= atoms.backward_error * codebook.diameter <= share * jnp.sqrt(error)
    shift = atoms.backward_error**2 * jnp.sum(code**2)
    rounding = jnp.where(least >= _EVEN, rounding_error(atoms, code, target), 0)
    level |= error < rounding  # No code can do better than 0.
    return level & (shift <= share * error + 4 * rounding)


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
    unit, gains = unit * largest, values / largest
    # An SVD's accuracy differs a hundredfold between libraries and devices, so it is measured.
    # The second residual also shows how far `right` is from orthonormal.
    scaled, reduced = atoms / unit, left.T * gains[None]
    residuals = scaled - reduced @ right.T, scaled @ right - reduced
    measured = xp.maximum(*map(_spectral_norm_bound, residuals))
    error = xp.maximum(measured + epsilon(atoms), ROUNDINGS * epsilon(atoms))
    gains = xp.where(gains > error, gains, 0)
    return Reduction(left.T, gains, right, origin, unit, norm(atoms) / unit, error)


def _spectral_norm_bound(matrix: Float[Array, "k d"]) -> Float[Array, ""]:
    """The Schatten 8-norm, which exceeds the spectral norm by at most the rank's eighth root."""
    unit = magnitude(matrix)
    wide = (matrix if len(matrix) <= matrix.shape[1] else matrix.T) / unit
    gram = wide @ wide.T
    return unit * norm((gram @ gram).ravel()) ** 0.25
