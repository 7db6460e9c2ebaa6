"""A scheme as a generative model: a law on its codebook, and that law's image under its decoder."""

from __future__ import annotations

from abc import ABC, abstractmethod

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from jaxcode._arguments import as_key, whole
from jaxcode._binding import with_rows
from jaxcode._core import Bracket, Pytree, is_float, is_integer, public, static_kernel
from jaxcode._encoding import decode_kept, encode, kept_codes, mean_error
from jaxcode._rows import require_finite, working_type
from jaxcode._scheme import Scheme, require_squared
from jaxcode.sets._codes import Codes, as_vectors
from jaxcode.solvers import Solver
from jaxcode.transport._mixture import Mixture, fit_mixture
from jaxcode.transport._wasserstein import wasserstein


class Law(Pytree, ABC):
    """A law on a scheme's codebook, from which the scheme generates rows."""

    scheme: Scheme

    def sample_codes(self, key: PRNGKeyArray | int, n: int) -> Float[Array, "n k"]:
        """Draw codes from the law.

        Args:
            key: a JAX key or an integer.
            n: how many.

        Returns:
            Independent members of the codebook, one per row.
        """
        drawn = _draw(self, as_key(key), whole("n", n, 0))
        return as_vectors(self.scheme.codebook, drawn, self._dtype)

    def sample(self, key: PRNGKeyArray | int, n: int) -> Float[Array, "n ..."]:
        """Generate new rows.

        Args:
            key, n: as for `sample_codes`.

        Returns:
            Independent rows: the images of the codes that `sample_codes` gives for this key.
        """
        drawn = _draw(self, as_key(key), whole("n", n, 0))
        return decode_kept(self.scheme, drawn, self._dtype)

    def distance(
        self,
        data: Float[ArrayLike, "rows ..."],
        *,
        key: PRNGKeyArray | int,
        tolerance: float = 0.01,
    ) -> Bracket:
        """Compare `data` with as many new rows. Two samples of one law are not at distance 0.

        Args:
            data: one row per entry of the first axis.
            key: a JAX key or an integer, for the new rows.
            tolerance: as for `wasserstein`.

        Returns:
            A `Bracket` on W2 between the two samples, not on the distance to the law itself.
        """
        rows = with_rows(self.scheme, data)[1].whole()
        return wasserstein(self.sample(key, len(rows)), rows, tolerance=tolerance)

    @abstractmethod
    def _draw(self, key: PRNGKeyArray, n: int) -> Codes:
        """Codes as they are kept."""

    @property
    def _dtype(self) -> np.dtype:
        """The type of the law's own floats, which come last among its leaves."""
        return working_type([leaf for leaf in jax.tree.leaves(self) if is_float(leaf)][-1])


class NearestLaw(Law):
    """A law on finitely many codes.

    Attributes:
        weights: the mass of each of `codes`.
        risk: the scheme's risk on the data, as its solver reported it.
    """

    weights: Float[Array, " atoms"]
    risk: Float[Array, ""]
    _atoms: Float[Array, "atoms k"] | Int[Array, "atoms factors"]  # Indices, in a finite codebook.

    @property
    def codes(self) -> Float[Array, "atoms k"]:
        """The members of the codebook that have mass."""
        return as_vectors(self.scheme.codebook, self._atoms, self.risk.dtype)

    @property
    def rows(self) -> Float[Array, "atoms ..."]:
        """The images of `codes`."""
        return decode_kept(self.scheme, self._atoms, self.risk.dtype)

    def _draw(self, key: PRNGKeyArray, n: int) -> Codes:
        return self._atoms[jax.random.choice(key, len(self.weights), (n,), p=self.weights)]


class SmoothLaw(Law):
    """A mixture of Gaussians, projected onto the codebook."""

    _mixture: Mixture

    def _draw(self, key: PRNGKeyArray, n: int) -> Float[Array, "n k"]:
        return self.scheme.codebook.project(self._mixture.draw(key, n))


@static_kernel("n")
def _draw(law: Law, key: PRNGKeyArray, n: int) -> Float[Array, "n k"]:
    return law._draw(key, n)


@public
def nearest_law(
    scheme: Scheme,
    data: Float[ArrayLike, "rows ..."],
    *,
    weights: Float[ArrayLike, " rows"] | None = None,
    solver: Solver | None = None,
) -> NearestLaw:
    """The law on the codebook whose image is nearest to the data in W2: the law of their codes.

    By the paper's Proposition 2.1, that W2 squared lies between the risk under exact encoding and
    the risk that the solver reports. For k-means the three are equal, which is Pollard's identity.

    Args:
        scheme, solver: as for `encode`.
        data: one row per entry of the first axis.
        weights: a weight per row.

    Returns:
        A `NearestLaw` with an atom for each row of positive weight. In a finite codebook, rows with
        the same code share one.

    References:
        - Lee and Raginsky (2018), Learning finite-dimensional coding schemes, arXiv:1812.09658.
        - Pollard (1982), Quantization and the method of k-means.

    >>> import jaxcode as jc
    >>> scheme = jc.Scheme(jc.sets.Basis(2), jc.decoders.Linear([[0.0], [10.0]]))
    >>> law = nearest_law(scheme, [[-1.0], [1.0], [1.0], [9.0]])
    >>> law.weights.tolist(), float(law.risk)
    ([0.75, 0.25], 1.0)
    >>> bracket = wasserstein([-1.0, 1.0, 1.0, 9.0], law.rows, y_weights=law.weights)
    >>> round(float(bracket.estimate), 4)
    1.0
    """
    require_squared(scheme, "a law of codes")
    scheme, rows = with_rows(scheme, data, weights=weights)
    rows = rows.whole()
    require_finite(rows)
    encoding = encode(scheme, rows, solver=solver)
    used = rows.shares > 0
    if not (fine := np.isfinite(encoding.errors) | ~used).all():
        raise ValueError(f"the decoder's output is not finite for row {np.argmin(fine)} of data")
    atoms = np.asarray(kept_codes(encoding))[used]
    masses = rows.shares[used]
    if is_integer(atoms):
        atoms, which = np.unique(atoms, axis=0, return_inverse=True)
        masses = np.bincount(which.ravel(), masses)
    risk = mean_error(encoding.errors, rows.shares)
    return NearestLaw(scheme, jnp.asarray(masses, risk.dtype), risk, jnp.asarray(atoms))


@public
def smooth_law(
    scheme: Scheme,
    data: Float[ArrayLike, "rows ..."],
    *,
    key: PRNGKeyArray | int,
    components: int | None = None,
    weights: Float[ArrayLike, " rows"] | None = None,
    solver: Solver | None = None,
) -> Law:
    """Fit a mixture of Gaussians to the data's codes, so that the scheme can draw new rows.

    It uses expectation-maximisation from k-means++ seeds, on a sample if there are very many rows.
    Each full covariance is given a small share of that of all the codes, so that none collapses.

    Args:
        scheme, data, weights, solver: as for `nearest_law`.
        key: a JAX key or an integer.
        components: how many Gaussians; by default one for every 5 (k + 1) rows, and at most 32,
            for codes of length k.

    Returns:
        A `Law` that draws from the mixture and projects onto the codebook. A finite codebook has no
        smooth law, and gets `nearest_law`.

    References:
        Dempster, Laird and Rubin (1977), Maximum likelihood from incomplete data.
    """
    key = as_key(key)
    components = None if components is None else whole("components", components)
    law = nearest_law(scheme, data, weights=weights, solver=solver)
    if scheme.codebook.sizes is not None:
        return law
    if components is None:
        components = int(np.clip(len(law.weights) // (5 * scheme.codebook.dim + 5), 1, 32))
    return SmoothLaw(scheme, fit_mixture(law.codes, law.weights, components, key))
