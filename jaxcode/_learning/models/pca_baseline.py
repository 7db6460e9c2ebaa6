"""PCA as the rival of a network: the error to beat, a start for training, and a last resort."""

import functools
from typing import cast

import jax
import numpy as np
from jaxtyping import Float

from jaxcode._encoding import encode
from jaxcode._learning.alternating.least_squares import masks_fit
from jaxcode._learning.gradient.affine_network import as_network
from jaxcode._learning.gradient.validation import Sample, checked_rows
from jaxcode._learning.models.pca import principal_subspace
from jaxcode._learning.run import Run
from jaxcode._learning.starts import mean_starts, random_rows, rows_for_starts, start_count
from jaxcode._prior import Prior
from jaxcode._rows import ROOM, Rows, sample_with_far_rows
from jaxcode._scheme import Scheme, affine_parts
from jaxcode.decoders import MLP

_TOLERANCE = 1e-3
_MAX_STEPS = 100
MANY_ROWS = 8192  # With more, a network is compared with PCA on a sample.
_MASKED_ROWS = 2048  # Masked PCA of all of a large set would cost more than the network.
_LEAST_DEVIATION = 1e-6  # As a share of the first axis's. Smaller axes are rounding.


class Baseline:
    """The principal subspace of some rows, with as many as it can have of k axes.

    With `rough`, that of many rows with gaps is fitted to a sample, and `complete` is false.
    """

    def __init__(
        self, data: Rows, k: int, random: np.random.Generator, *, rough: bool = False
    ) -> None:
        self._data, self._k, self._random = data, k, random
        rank = min(k, data.count, data.width)
        rows = data
        if not masks_fit(data, rank + 1):
            rows = data.carrying(mask=None)
        if rough and rows.mask is not None and len(data) > MANY_ROWS:
            rows = sample_with_far_rows(data, random, max(_MASKED_ROWS, rank))
        self.complete = rows.values is data.values
        run = Run(_TOLERANCE, _MAX_STEPS, progress=False)
        self.fit = principal_subspace(rows, rank, run, lambda scheme: scheme, prior=False)
        self.scheme = self.fit.scheme.replace(row_shape=data.row_shape)

    @property
    def risk(self) -> float:
        return float(jax.device_get(self.fit.history)[-1])

    @property
    def prior(self) -> Prior:
        """The law of the codes of `exactly`."""
        prior = self.scheme.prior
        assert prior is not None and prior.whitening is not None
        radius = float(jax.device_get(self.scheme.codebook.max_norm))
        spare = self._k - len(prior.whitening)
        whitening = radius * np.pad(np.asarray(prior.whitening), (0, spare))
        mean = None if prior.mean is None else np.pad(np.asarray(prior.mean), (0, spare)) / radius
        return prior.replace(mean=mean, whitening=whitening)

    def exactly(self, like: Scheme) -> Scheme:
        """The same set of outputs, from a network like this scheme's on its unit ball."""
        radius = float(jax.device_get(self.scheme.codebook.max_norm))
        scheme = self._as_scheme(like, np.full(self._k, radius), 1.0)
        kept = random_rows(self._data, self._random, rows_for_starts(scheme))
        codes = (self._scores[kept] / radius).astype(self._data.dtype)
        starts = mean_starts(scheme.codebook, codes, min(start_count(scheme), len(kept)))
        return scheme.replace(starts=starts, row_shape=self._data.row_shape)

    def as_start(self, like: Scheme) -> tuple[Scheme, Float[np.ndarray, "rows k"]]:
        """The subspace as such a network, and the rows' codes, whitened as training likes them."""
        longest = float(np.linalg.norm(self._whitened, axis=1).max()) or 1.0
        size = 1 / (ROOM * longest)
        codes = (size * self._whitened).astype(self._data.dtype)
        return self._as_scheme(like, self._deviations / size, size), codes

    def excess(self, network: Scheme) -> float:
        """An estimate of how far a network's risk on many rows lies above the subspace's.

        A sample would miss rare far rows, which PCA fits and a network may not. So the rows with
        the most leverage are all counted, and the sample stands for the others.
        """
        data = self._data
        leverage = np.where(data.shares > 0, np.sum(self._whitened**2, 1), -1)
        far = np.sort(np.argsort(leverage)[-min(checked_rows(data), data.count) :])
        drawn = np.sort(data.draw(self._random, checked_rows(data)))

        def differences(numbers: np.ndarray) -> np.ndarray:
            sample = Sample.of(data, numbers)
            return sample.score(network)[0].errors - sample.score(self.scheme)[0].errors

        others = np.mean(np.where(np.isin(drawn, far), 0, differences(drawn)))
        return float(data.shares[far] @ differences(far) + others)

    def _as_scheme(self, like: Scheme, units: Float[np.ndarray, " k"], code_size: float) -> Scheme:
        axes, mean = jax.device_get(affine_parts(self.scheme))
        weight = units[:, None] * np.pad(axes, ((0, self._k - len(axes)), (0, 0)))
        return like.replace(decoder=as_network(cast(MLP, like.decoder), weight, mean, code_size))

    @functools.cached_property
    def _scores(self) -> Float[np.ndarray, "rows k"]:
        """Each row's code in the subspace, or 0 for a row with no weight."""
        data = self._data
        codes = data.source.everyones(encode(self.scheme, data).codes)
        codes = np.where(data.shares[:, None] > 0, codes, 0).astype(float)
        return np.pad(codes, ((0, 0), (0, self._k - codes.shape[1])))

    @functools.cached_property
    def _deviations(self) -> Float[np.ndarray, " k"]:
        deviations = np.sqrt(self._data.shares @ self._scores**2)
        return np.maximum(deviations, _LEAST_DEVIATION * deviations.max() or 1.0)

    @property
    def _whitened(self) -> Float[np.ndarray, "rows k"]:
        return self._scores / self._deviations
