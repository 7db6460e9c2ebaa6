"""`fit` for a linear scheme: the alternating loop, with nothing asked of the atoms."""

import numpy as np
from jaxtyping import ArrayLike, Float

from jaxcode._code_radius import is_on_ball
from jaxcode._learning.alternating.atom_rule import AtomRule
from jaxcode._learning.alternating.least_squares import factorise
from jaxcode._learning.models.kmeans import learn_centres
from jaxcode._learning.result import Fit
from jaxcode._learning.run import Run
from jaxcode._rows import Rows
from jaxcode._scheme import Scheme, affine_parts
from jaxcode.decoders import Linear
from jaxcode.sets._set import structure


def fit_linear(scheme: Scheme, data: Rows, random: np.random.Generator, run: Run) -> Fit:
    """Train from the present atoms and bias."""
    weight, bias = (np.array(part, data.dtype) for part in affine_parts(scheme))
    biased = scheme.decoder.as_layers()[0].bias is not None

    def with_own_decoder(learned: Scheme) -> Scheme:
        decoder = scheme.decoder.with_layers(learned.decoder.as_layers())
        # Random members of a wide ball would not do for starts.
        return learned.replace(
            decoder=decoder, starts=scheme.starts if is_on_ball(scheme) else None
        )

    if structure(scheme.codebook).is_one_hot and data.mask is None:

        def with_centres(centres: Float[ArrayLike, "k d"]) -> Scheme:
            decoder = Linear(np.asarray(centres) - bias, bias if biased else None)
            return with_own_decoder(Scheme(scheme.codebook, decoder, row_shape=data.row_shape))

        free = np.zeros(len(weight), bool)
        centres, _ = learn_centres(data, weight + bias, free, random, run, with_centres)
        return run.result(with_centres(centres), data)
    # No code would ever use an atom that is all zeros, so it would never move.
    if (idle := ~weight.any(1)).any():
        rows = data.read(data.draw(random, len(weight) + 1))
        weight[idle] = np.asarray(rows[1:] - rows[:1] if biased else rows[1:])[idle]
    atoms = np.vstack([weight, bias]) if biased else weight
    start = AtomRule(), atoms, np.zeros(len(atoms), bool)
    return factorise(
        data, scheme.codebook, *start, random, run, biased=biased, finish=with_own_decoder
    )
