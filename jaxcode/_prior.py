"""A law for a scheme's codes, and the level of the noise around its outputs."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxcode._arguments import float_array, nonnegative
from jaxcode._core import Pytree, Scalar, is_traced, namespace


class Prior(Pytree):
    """Codes are normal, and a row is its code's output plus independent noise in each entry.

    The likeliest code for a row then minimises its error plus `noise` times `surprise`.

    Args:
        noise: the variance of an entry about the output, in the units of the error.
        mean, covariance: those of the codes; by default, the standard normal law's.

    Attributes:
        whitening: a matrix A with A A' the inverse covariance, or None for the identity. For
            centres, it is one column that holds the root of -2 log of each centre's frequency. For
            learned atoms that outnumber a row's entries over three times, and for sparse codes, it
            is A's diagonal alone.

    References:
        Tipping and Bishop (1999), Probabilistic principal component analysis.

    >>> Prior(0.01, covariance=[[4.0, 0.0], [0.0, 1.0]]).surprise([[2.0, 3.0]]).tolist()
    [10.0]
    """

    noise: Scalar
    mean: Float[Array, " k"] | None = None
    whitening: Float[Array, "k ..."] | None = None

    def __init__(
        self,
        noise: Scalar,
        mean: Float[ArrayLike, " k"] | None = None,
        covariance: Float[ArrayLike, "k k"] | None = None,
    ) -> None:
        whitening = None if covariance is None else _whitening(covariance)
        self._set(noise=noise, mean=mean, whitening=whitening)
        self.__post_init__()

    def __post_init__(self) -> None:
        self._set(noise=nonnegative("noise", self.noise))
        if not is_traced(self.noise) and self.noise == 0:
            raise ValueError("noise must be positive, not 0")
        for name, axes in (("mean", (1,)), ("whitening", (1, 2))):
            if (value := getattr(self, name)) is not None:
                self._set(**{name: (array := float_array(name, value))})
                if array.ndim not in axes or len(array) != self.dim:
                    raise ValueError(
                        f"a prior's {name} has shape {array.shape}, which does not fit"
                    )

    @property
    def dim(self) -> int | None:
        """The length of a code, unless the prior is for codes of any length."""
        known = self.whitening if self.mean is None else self.mean
        return None if known is None else known.shape[0]

    def surprise(self, codes: Float[ArrayLike, "*batch k"]) -> Float[Array, " *batch"]:
        """Each code's squared Mahalanobis distance from the mean."""
        return jnp.sum(whitened(self, jnp.asarray(codes)) ** 2, -1)


def whitened(prior: Prior, codes: Float[Any, "*batch k"]) -> Float[Any, "*batch rank"]:
    """Codes in the coordinates in which their law is standard normal. NumPy's stay NumPy's."""
    xp = namespace(codes)
    if prior.mean is not None:
        codes = codes - xp.broadcast_to(xp.asarray(prior.mean), codes.shape)
    if prior.whitening is None:
        return codes
    if prior.whitening.ndim == 1:
        return codes * xp.broadcast_to(xp.asarray(prior.whitening), codes.shape)
    precise = {} if xp is np else {"precision": "highest"}
    return xp.matmul(codes, xp.asarray(prior.whitening), **precise)


def _whitening(covariance: Float[ArrayLike, "k k"]) -> Float[Any, "k k"]:
    matrix = float_array("covariance", covariance)
    if matrix.ndim != 2 or matrix.shape != matrix.shape[::-1]:
        hint = "; for variances, pass numpy.diag(variances)" * (matrix.ndim == 1)
        raise ValueError(f"covariance must have shape (k, k), not {matrix.shape}{hint}")
    if is_traced(matrix):
        return jnp.linalg.inv(jnp.linalg.cholesky(matrix)).T
    try:
        return np.linalg.inv(np.linalg.cholesky(np.asarray(covariance, float))).T.astype(
            matrix.dtype
        )
    except np.linalg.LinAlgError as error:
        raise ValueError("covariance must be positive definite") from error
