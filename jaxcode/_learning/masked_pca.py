"""PCA of rows with missing entries."""

import numpy as np

from jaxcode._encoding.encode import encode
from jaxcode._encoding.reduction import affine_parts
from jaxcode._learning.alternation import Run
from jaxcode._learning.factorisation import AtomRule, factorise
from jaxcode._learning.result import Fit
from jaxcode._learning.training_set import TrainingSet
from jaxcode._scheme import Scheme
from jaxcode.decoders import Linear


def refine_masked(start: Scheme, data: TrainingSet, run: Run) -> Fit:
    """Fit the observed entries alone, from the PCA of the rows with their gaps filled."""

    def principal(scheme: Scheme) -> Scheme:
        """The same subspace, with orthonormal axes by the falling variance of the imputed rows."""
        weight, bias = (np.asarray(part, np.float64) for part in affine_parts(scheme))
        basis, lift = np.linalg.qr(weight.T)
        scores = np.asarray(encode(scheme, data.rows, mask=data.mask).codes) @ lift.T
        mean = data.shares @ scores
        turn = np.linalg.eigh(((scores - mean).T * data.shares) @ (scores - mean))[1]
        axes = (basis @ turn).T[::-1]
        axes *= np.sign(np.take_along_axis(axes, np.abs(axes).argmax(1, keepdims=True), 1))
        parts = (part.astype(data.dtype) for part in (axes, bias + basis @ mean))
        return scheme.replace(decoder=Linear(*parts))

    atoms, random = np.vstack(affine_parts(start)), np.random.default_rng(0)
    free = np.zeros(len(atoms), bool)
    return factorise(
        data, start.codebook, AtomRule(), atoms, free, random, run, biased=True, finish=principal
    )
