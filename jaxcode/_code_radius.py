"""How long a linear scheme's codes need to be, which is often far less than its radius."""

import math

import numpy as np
from jaxtyping import Float

from jaxcode._core import FLOAT32_MARGIN, epsilon
from jaxcode._rows import ROOM
from jaxcode._scheme import Scheme, affine_parts
from jaxcode.decoders._decoder import has_affine_form
from jaxcode.sets._set import structure


def is_on_ball(scheme: Scheme) -> bool:
    """Whether the decoder is affine, and the codebook a ball or its nonnegative or sparse part."""
    return structure(scheme.codebook).radius is not None and has_affine_form(scheme.decoder)


def best_code_ratio(scheme: Scheme) -> float:
    """A bound on a best code's norm over its row's distance from the bias; or infinity.

    It holds on a ball and on its nonnegative part. docs/theory/encoding.md has the proof.
    """
    form = structure(scheme.codebook)
    is_nonnegative = form.has_only("low", "radius")
    if not (is_nonnegative or form.has_only("radius")):
        return math.inf
    weight = np.asarray(affine_parts(scheme)[0], float)
    gain = np.linalg.svd(weight, compute_uv=False)[-1] if len(weight) <= weight.shape[1] else 0
    if is_nonnegative and weight.any():
        atoms = weight[weight.any(1)]
        direction = np.sum(atoms / _lengths(atoms)[:, None], 0)
        gain = max(gain, np.min(atoms @ direction) / (np.linalg.norm(direction) or 1))
    gain -= 4 * sum(weight.shape) * epsilon(weight) * np.linalg.norm(weight)
    return FLOAT32_MARGIN / float(gain) if gain > 0 else math.inf


def narrowed(scheme: Scheme, farthest: float) -> Scheme:
    """A linear scheme whose radius is far more than rows of this norm need, with what they need.

    A smaller codebook has no smaller errors, so a bound on its risk holds for the scheme too.
    """
    if not is_on_ball(scheme):
        return scheme
    form = structure(scheme.codebook)
    weight, bias = (np.asarray(part, float) for part in affine_parts(scheme))
    if not (np.isfinite(weight).all() and weight.any()):
        return scheme
    ratio = best_code_ratio(scheme)
    if form.nonzeros is not None:  # Only nearly parallel atoms that cancel would need more.
        ratio = ROOM / float(np.min(_lengths(weight[weight.any(1)])))
    needed = ratio * (farthest + float(np.linalg.norm(bias)))
    if not 0 < ROOM * needed < float(scheme.codebook.max_norm):
        return scheme
    radius = 2.0 ** math.ceil(math.log2(needed))  # It takes few bits to describe.
    return scheme.replace(codebook=scheme.codebook.replace(radius=radius))


def _lengths(atoms: Float[np.ndarray, "k d"]) -> Float[np.ndarray, " k"]:
    return np.linalg.norm(atoms, axis=1)
