"""PCA of rows with missing entries.

Filling the gaps with means adds noise in proportion to the largest axes, which buries the small
ones. So the subspace is grown instead: each new group of axes is read off what the earlier ones
leave of the observed entries.
"""

import jax
import numpy as np

from jaxcode._core import epsilon
from jaxcode._encoding import encode, risk
from jaxcode._learning.alternating.atom_rule import AtomRule
from jaxcode._learning.alternating.least_squares import factorise, require_room_for_masks
from jaxcode._learning.principal_axes import sample_size, signed
from jaxcode._learning.result import Fit
from jaxcode._learning.run import Round, Run
from jaxcode._learning.subspace.matrix_completion import (
    Completion,
    Plane,
    complete,
    extended,
    residual_rows,
)
from jaxcode._learning.subspace.normal_equations import leading_group
from jaxcode._rows import Rows
from jaxcode._scheme import Scheme, affine_parts
from jaxcode.decoders import Linear

_GROUP_TOLERANCE = 0.05  # Earlier groups need only be fitted well enough to uncover the next.
_GROUP_ROUNDS = 15
_WINDOW = 3  # Momentum makes gains uneven, so they are judged over this many rounds.
_SAMPLE_ROWS = 2048
_SAMPLE_ROWS_PER_AXIS = 32
_FEW_SAMPLES = 4  # Rows are few if they would make no more samples than this.
_STEEP = 1e-3  # An axis or a risk below this share of the variance is too small for the device.


def refine_masked(filled: Scheme, data: Rows, run: Run) -> Fit:
    """Fit the observed entries alone. `filled` is the PCA of the rows with their gaps filled."""
    k = filled.codebook.dim
    random = np.random.default_rng(0)
    require_room_for_masks(data, k + 1)
    size = max(_SAMPLE_ROWS, _SAMPLE_ROWS_PER_AXIS * k)
    few = data.count <= _FEW_SAMPLES * size
    grown = _grow(filled, data if few else data.sample(random, size), random)
    if few:
        return _finish_on_host(grown.principal(), filled, data, run)
    # The sample may have missed rare rows, which the filled rows' PCA has seen.
    start = min(
        (with_plane(filled, grown.principal(), data), filled),
        key=lambda scheme: float(risk(scheme, data)),
    )
    variances = np.linalg.eigvalsh(grown.code_covariance)
    if min(variances[0], grown.risk) < _STEEP * variances.sum():
        return _finish_on_host(_plane_of(start), filled, data, run)
    return _finish_on_device(start, data, run, random)


def _grow(like: Scheme, data: Rows, random: np.random.Generator) -> Completion:
    """A plane of `like`'s dimension, by a group of axes at a time."""
    k = like.codebook.dim
    radius = float(like.codebook.max_norm)
    plane = Plane(np.zeros((0, data.width)), _plane_of(like).mean)
    few = data.sample(random, max(sample_size(data.count, data.width), 2 * k))
    while True:
        residuals = residual_rows(plane, few, radius)
        plane = extended(plane, leading_group(residuals, k - len(plane.axes), random))
        group = Run(_GROUP_TOLERANCE, _GROUP_ROUNDS, progress=False)
        found = _complete(plane, like, data, group)
        if len(plane.axes) == k:
            return found
        plane = found.principal()


def _complete(plane: Plane, like: Scheme, data: Rows, run: Run) -> Completion:
    """Alternate on the host until the risk levels off."""

    def judged(found: Completion) -> Round:
        rounding = epsilon(data.dtype) ** 2 * np.trace(found.code_covariance)
        earlier = run.history[-_WINDOW] if len(run.history) >= _WINDOW else np.inf
        level = earlier - found.risk <= run.tolerance * found.risk + rounding
        return Round(found.risk, bool(level), found)

    rounds = map(judged, complete(plane, data, float(like.codebook.max_norm)))
    return run.take(rounds, data, lambda found: with_plane(like, found.principal(), data)).state


def _finish_on_host(plane: Plane, like: Scheme, data: Rows, run: Run) -> Fit:
    return run.result(with_plane(like, _complete(plane, like, data, run).principal(), data), data)


def _finish_on_device(start: Scheme, data: Rows, run: Run, random: np.random.Generator) -> Fit:
    def principal(scheme: Scheme) -> Scheme:
        """The same subspace, with orthonormal axes by the falling variance of the imputed rows."""
        weight, bias = _plane_of(scheme)
        basis, lift = np.linalg.qr(weight.T)
        scores = data.source.everyones(encode(scheme, data).codes) @ lift.T
        mean = data.shares @ scores
        covariance = ((scores - mean).T * data.shares) @ (scores - mean)
        found = Completion(Plane(basis.T, bias), run.history[-1], mean, covariance)
        return with_plane(scheme, found.principal(), data)

    atoms = np.vstack(jax.device_get(affine_parts(start)))
    free = np.zeros(len(atoms), bool)
    return factorise(
        data, start.codebook, AtomRule(), atoms, free, random, run, biased=True, finish=principal
    )


def _plane_of(scheme: Scheme) -> Plane:
    return Plane(*(np.asarray(part, np.float64) for part in jax.device_get(affine_parts(scheme))))


def with_plane(like: Scheme, plane: Plane, data: Rows) -> Scheme:
    """The scheme with these axes and this mean, and no prior."""
    parts = (np.ascontiguousarray(x, data.dtype) for x in (signed(plane.axes), plane.mean))
    return like.replace(decoder=Linear(*jax.device_put(tuple(parts))), prior=None)
