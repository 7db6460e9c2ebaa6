"""The prior that a learner records: the law of its codes, and the level of the noise."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from jaxcode._core import BLOCK_NUMBERS, divide, from_fields
from jaxcode._prior import Prior
from jaxcode._rows import Rows, masks_of
from jaxcode._scheme import Scheme, affine_parts, is_linear
from jaxcode.decoders._quantizer import as_quantizer
from jaxcode.losses._loss import column_weights
from jaxcode.losses._standard import takes_logits
from jaxcode.sets._codes import as_vectors
from jaxcode.sets._set import structure
from jaxcode.sets._sparse_codes import SparseCodes, as_matrix

_MOST_CODES = 8192
_RIDGE = 1e-4  # On the correlations, since codes may lie in a plane or leave an atom unused.
_LEAST_NOISE = 1e-8  # A share of an entry's variance. With less, float32 could not heed the prior.
_LEAST_SIGNAL = 1e-3  # Of a principal axis, as a share of the noise.
_CALIBRATING_ROWS = 1024
_MORE_NOISE = 2.0 ** np.arange(8)
_OVERCOMPLETE = 3  # With more atoms for each entry, the correlations would dwarf them.
_LIKELIHOOD = 0.5  # The noise with which a negative log-likelihood gives the likeliest code.
_TINY = 1e-30


def law_of_codes(scheme: Scheme, data: Rows, codes: Any, risk: float) -> Prior | None:
    """From every row's code as it is kept, and the mean error. A quantizer has none."""
    if as_quantizer(scheme.decoder):
        return None
    law = _law_of_codes(scheme, data, codes, risk)
    return law.replace(noise=_LIKELIHOOD) if takes_logits(scheme.loss) else law


def _law_of_codes(scheme: Scheme, data: Rows, codes: Any, risk: float) -> Prior:
    codebook = scheme.codebook
    factors = structure(codebook).factors or (codebook,)
    if all(structure(factor).is_one_hot for factor in factors):
        return _prior(data, risk / _freedom(data, 0), None, _frequencies(scheme, data, codes))
    which = np.flatnonzero(data.shares)
    shares = data.shares[which]
    if len(which) > _MOST_CODES:
        which, shares = data.draw(np.random.default_rng(0), _MOST_CODES), np.ones(_MOST_CODES)
    shares = shares / shares.sum()
    if isinstance(codes, SparseCodes):
        return _law_of_sparse_codes(scheme, data, as_matrix(codes)[which], shares, risk)
    vectors: Any = np.asarray(as_vectors(codebook, codes[which], data.dtype)).astype(float)
    mean = shares @ vectors
    covariance = ((vectors - mean).T * shares) @ (vectors - mean)
    used = 0 if codebook.sizes else float(shares @ np.count_nonzero(vectors, axis=1))
    noise = risk / _freedom(data, used)
    if is_linear(scheme):
        atoms = np.asarray(affine_parts(scheme)[0], float)
        weights = column_weights(scheme.loss)
        squares = np.sum(atoms * (covariance @ atoms), 0) * (
            1 if weights is None else np.asarray(weights)
        )
        noise = max(noise, _LEAST_NOISE * squares.mean())
    sizes = np.sqrt(np.diag(covariance))
    sizes = np.maximum(sizes, max(_RIDGE * sizes.max(), _TINY**0.5))
    if is_linear(scheme) and codebook.dim > _OVERCOMPLETE * scheme.width:
        return _prior(data, noise, mean, 1 / sizes)
    correlations = covariance / np.outer(sizes, sizes) + _RIDGE * np.eye(len(sizes))
    return _prior(data, noise, mean, (np.linalg.inv(np.linalg.cholesky(correlations)) / sizes).T)


def _law_of_sparse_codes(
    scheme: Scheme, data: Rows, codes: Any, shares: Float[np.ndarray, " rows"], risk: float
) -> Prior:
    """Each atom's value has its own mean, and as its variance the mean square of its uses."""
    codes = codes.astype(float)
    uses, squares = shares @ (codes != 0), shares @ codes.power(2)
    usual = max(float(divide(squares.sum(), uses.sum())), _TINY)
    # One more use of the usual size keeps a rare atom's variance from being nearly 0.
    variances = (squares + usual / len(shares)) / (uses + 1 / len(shares))
    noise = risk / _freedom(data, uses.sum())
    if is_linear(scheme):
        weights = column_weights(scheme.loss)
        atoms = np.asarray(affine_parts(scheme)[0], float) ** 2
        outputs = squares @ atoms * (1 if weights is None else np.asarray(weights))
        noise = max(noise, _LEAST_NOISE * outputs.mean())
    return _prior(data, noise, shares @ codes, variances**-0.5)


def law_of_axes(data: Rows, variances: Float[np.ndarray, " k"], risk: float) -> Prior:
    """Probabilistic PCA, from the rows' variance along each axis, and what the axes leave."""
    spare = data.width - len(variances)
    # With no dimension to spare, any noise under the least variance gives the same law of rows.
    noise = risk / spare if spare else variances.min() / 2
    return law_of_signals(data, variances - noise, noise)


def law_of_signals(data: Rows, variances: Float[np.ndarray, " k"], noise: float) -> Prior:
    """For orthonormal axes, along which centred codes are independent, with these variances."""
    noise = max(noise, least_noise(variances, data.width))
    whitening = np.diag(np.maximum(variances, _LEAST_SIGNAL * noise) ** -0.5)
    # With a mean of zeros, further training leaves the scheme's pytree structure as it is.
    return _prior(data, noise, np.zeros(len(variances)), whitening)


def least_noise(variances: Float[np.ndarray, " k"], width: int) -> float:
    """The floor on the noise of a prior whose axes have these variances."""
    return max(_LEAST_NOISE * float(variances.sum()) / width, _TINY)


def calibrated(scheme: Scheme, data: Rows) -> Prior:
    """A linear scheme's prior, with as much more noise as best predicts each entry from the others.

    Atoms that fit badly leave residuals that are correlated, and so say less than their size
    suggests. The errors of leaving an entry out have a closed form, if the codebook is ignored.
    """
    prior = scheme.prior
    assert prior is not None and prior.whitening is not None and prior.mean is not None
    atoms, bias, whitening, mean = (
        np.asarray(part, float) for part in (*affine_parts(scheme), prior.whitening, prior.mean)
    )
    whitening = np.diag(whitening) if whitening.ndim == 1 else whitening
    size = int(np.clip(BLOCK_NUMBERS // atoms.size, 16, _CALIBRATING_ROWS))
    few = data.sample(np.random.default_rng(0), size)
    counted = np.flatnonzero(few.shares)
    weights = column_weights(scheme.loss)
    roots = np.sqrt(few.read_mask(counted) * np.asarray(1.0 if weights is None else weights, float))
    targets = roots * (few.read(counted) - bias - mean @ atoms)
    seen = roots[:, None] * np.linalg.solve(whitening, atoms)
    gains, turn = np.linalg.eigh(seen @ seen.mT)
    seen = turn.mT @ seen
    pulls = seen @ targets[..., None]

    def error(noise: float) -> float:
        shrunk = seen / (np.maximum(gains, 0) + noise)[..., None]
        left = np.maximum(1 - np.sum(shrunk * seen, 1), _RIDGE**2)
        return few.shares[counted] @ np.sum(((targets - np.sum(shrunk * pulls, 1)) / left) ** 2, 1)

    return prior.replace(noise=min(float(prior.noise) * _MORE_NOISE, key=error))


def _freedom(data: Rows, fitted: float) -> float:
    """The mean number of a row's observed entries, less those that its code uses up; at least 1."""
    if data.mask is None:
        return max(data.width - fitted, 1)
    seen = masks_of(data).each(lambda mask: (mask > 0).sum(1))
    return max(float(data.shares @ np.maximum(seen - fitted, 0)), 1)


def _frequencies(scheme: Scheme, data: Rows, indices: Any) -> Float[np.ndarray, "k factors"]:
    """The whitening under which a one-hot code's surprise is -2 log of its frequency."""
    sizes = scheme.codebook.sizes or ()
    whitening = np.zeros((sum(sizes), len(sizes)))
    for factor, (size, end) in enumerate(zip(sizes, np.cumsum(sizes), strict=True)):
        shares = np.bincount(np.asarray(indices)[:, factor], data.shares, size)
        shares = np.clip(shares, 0.5 / data.count, 1)  # An unused centre counts as half a row.
        whitening[end - size : end, factor] = np.sqrt(-2 * np.log(shares))
    return whitening


def _prior(data: Rows, noise: float, mean: Any, whitening: np.ndarray) -> Prior:
    arrays = {"mean": mean, "whitening": whitening}
    arrays = jax.tree.map(lambda array: array.astype(data.dtype), arrays)
    return from_fields(Prior, {"noise": max(float(noise), _TINY), **arrays})
