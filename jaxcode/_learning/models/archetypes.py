"""Archetypal analysis."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from jaxcode._arguments import generator
from jaxcode._core import divide, public
from jaxcode._learning.alternating.archetype_exchanges import exchanged
from jaxcode._learning.alternating.atom_rule import AtomRule
from jaxcode._learning.alternating.least_squares import factorise
from jaxcode._learning.alternating.seeding import atom_count, extreme_atoms, held_atoms, seed_atoms
from jaxcode._learning.progress import Callback
from jaxcode._learning.result import Fit
from jaxcode._learning.run import Run
from jaxcode._learning.units import Units
from jaxcode._rows import Leaders, Rows, for_training, sample_with_far_rows
from jaxcode._scheme import Scheme, affine_parts
from jaxcode.sets import Simplex

_CORNERS = 32
_FRESH = 4
_SAMPLE = 4096  # Rows on which exchanges are judged.
_TRIAL_ROUNDS = 32  # For the other atoms to follow an exchange.


@public
def archetypes(
    data: Float[ArrayLike, "rows ..."],
    k: int,
    *,
    key: PRNGKeyArray | int,
    weights: Float[ArrayLike, " rows"] | None = None,
    init: Float[ArrayLike, "given ..."] | None = None,
    fixed: ArrayLike | Sequence[int] | None = None,
    tolerance: float = 5e-4,
    max_steps: int = 1000,
    callback: Callback | None = None,
    progress: bool | None = None,
    standardize: bool = False,
) -> Fit:
    """Learn k atoms in the convex hull of the rows, for codes on the simplex.

    This is archetypal analysis by alternating least squares: ADMM steps on the codes, then
    Frank-Wolfe steps on the atoms. It starts from k-means++ or from successive projection,
    whichever leads after a few rounds, and ends by trying badly fitted rows as atoms. The result
    may still be only a local minimum.

    Args:
        data: one row per entry of the first axis; or a re-iterable source of such batches.
        k: the number of atoms.
        init: starting atoms, as for `kmeans`. They may lie outside the hull; those that are not
            fixed are inside it after the first round.
        key, weights, fixed, tolerance, max_steps, callback, progress, standardize: as for `kmeans`.

    Returns:
        A `Fit` whose scheme has the codebook `Simplex(k)` and the atoms in `decoder.weight`, of
        shape (k, d).

    References:
        Cutler and Breiman (1994), Archetypal analysis.

    >>> import jaxcode as jc
    >>> result = jc.archetypes([[0.0], [1.0], [2.0], [4.0]], 2, key=0)
    >>> sorted(result.scheme.decoder.weight.round(2).ravel().tolist())
    [0.0, 4.0]
    """
    units = Units(for_training(Rows.of(data, weights=weights)), standardize, movable=True)
    rows = units.rows
    k = atom_count(k, rows)
    random = generator(key)
    run = Run(tolerance, max_steps, units.callback(callback), progress)
    rows.keep_on_device()
    given = units.atoms(init)
    held = held_atoms(given, k, fixed)
    return units.result(_learn(rows, given, held, random, run), held=held)


def _atoms(scheme: Scheme) -> Float[np.ndarray, "k d"]:
    return np.asarray(affine_parts(scheme)[0])


def _learn(
    rows: Rows,
    given: Float[np.ndarray, "given d"],
    held: Bool[np.ndarray, " k"],
    random: np.random.Generator,
    run: Run,
) -> Fit:
    k = len(held)

    def start(
        atoms: Float[np.ndarray, "k d"], inside: int = len(given)
    ) -> tuple[Hull, Float[np.ndarray, "k d"]]:
        """A rule for atoms that lie in the hull from number `inside` on."""
        corners = np.array(rows.read(rows.draw(random, k * _CORNERS))).reshape(k, _CORNERS, -1)
        corners[inside:, 0] = atoms[inside:]
        mixtures = np.eye(1, _CORNERS, dtype=rows.dtype).repeat(k, 0)
        hull = Hull(*jax.device_put((corners, mixtures, atoms, atoms - corners.mean((0, 1)))))
        return hull, atoms

    # Local minima differ widely here, and neither kind of start finds the best on all data.
    spread = start(seed_atoms(rows, k, given, random))
    rivals = [start(extreme_atoms(rows, k, given, random))] if len(given) < k else []
    fit = factorise(rows, Simplex(k), *spread, held, random, run, rivals=rivals)

    sample = sample_with_far_rows(rows, random, max(_SAMPLE, 32 * k))

    def refit(atoms: Float[np.ndarray, "k d"]) -> Float[np.ndarray, "k d"]:
        trial = Run(run.tolerance, _TRIAL_ROUNDS, progress=False)
        return _atoms(factorise(sample, Simplex(k), *start(atoms, 0), held, random, trial).scheme)

    while not run.stopped and len(run.history) < run.max_steps:
        atoms = exchanged(_atoms(fit.scheme), held, sample, refit)
        if atoms is None:
            break
        other = factorise(rows, Simplex(k), *start(atoms, 0), held, random, run, exact=True)
        if not other.risk < (1 - run.tolerance) * fit.risk:
            break
        fit = other
    return fit


class Hull(AtomRule):
    """Each atom is a mixture of a few corners, which are points of the hull.

    Every round, the rows that lie farthest in the direction in which an atom is pulled replace
    its least used corners, and the mixture is optimised: a fully corrective Frank-Wolfe method.
    Corner 0 is the atom as it was, so dropping a corner never loses ground.
    """

    corners: Float[Array, "k corners d"]
    mixtures: Float[Array, "k corners"]
    anchors: Float[Array, "k d"]  # Near the atoms; scores are measured from them.
    pulls: Float[Array, "k d"]

    @property
    def learns(self) -> bool:
        return True

    @property
    def most_sweeps(self) -> int:
        return 12  # More would only polish mixtures of corners that the next round replaces.

    def scout(
        self, rows: Float[Array, "rows d"], residuals: Float[Array, "rows d"], shares: Array
    ) -> Leaders:
        scores = self.pulls @ (rows - self.anchors[:1]).T
        return Leaders.of(jnp.where(shares[None] > 0, scores, -jnp.inf), rows, _FRESH)

    def absorb(self, leaders: Leaders) -> Self:
        atoms = self.corners[:, 0] + jnp.einsum(
            "kc,kcd->kd", self.mixtures, self.corners - self.corners[:, :1]
        )
        order = jnp.argsort(-self.mixtures[:, 1:], 1)[:, :-_FRESH] + 1
        kept = jnp.take_along_axis(self.corners, order[..., None], 1)
        fresh = jnp.where(jnp.isfinite(leaders.scores)[..., None], leaders.rows, atoms[:, None])
        corners = jnp.concatenate([atoms[:, None], kept, fresh], 1)
        mixtures = jnp.zeros_like(self.mixtures).at[:, 0].set(1)
        return self.replace(corners=corners, mixtures=mixtures, anchors=atoms)

    def constrain(
        self, index: Array, target: Float[Array, " d"]
    ) -> tuple[Float[Array, " d"], Self]:
        origin = self.corners[index, 0]
        edges = self.corners[index] - origin[None]
        gram = edges @ edges.T
        linear = edges @ (target - origin)
        diagonal = jnp.diag(gram)

        # Each step moves weight between the pair of corners that gains most from it.
        def shift(_: Array, mixture: Array) -> Array:
            slopes = gram @ mixture - linear
            best = jnp.argmin(slopes)
            drops = slopes - slopes[best]
            curvatures = diagonal + diagonal[best] - 2 * gram[best]
            amounts = jnp.minimum(divide(drops, curvatures), mixture)
            donor = jnp.argmax(amounts * (2 * drops - amounts * curvatures))
            return mixture.at[donor].add(-amounts[donor]).at[best].add(amounts[donor])

        mixture = lax.fori_loop(0, _CORNERS, shift, self.mixtures[index])
        atom = origin + mixture @ edges
        mixtures = self.mixtures.at[index].set(mixture)
        pulls = self.pulls.at[index].set(target - atom)
        return atom, self.replace(mixtures=mixtures, pulls=pulls)
