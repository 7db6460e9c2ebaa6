"""jaxcode's schemes as a scikit-learn transformer."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np
from jaxtyping import ArrayLike, Float

import jaxcode as jc

try:
    from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
    from sklearn.utils import check_array, check_random_state
    from sklearn.utils.validation import check_is_fitted, validate_data
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        'jaxcode.sklearn needs the extra "jaxcode[sklearn]": pip install scikit-learn',
        name=error.name,
    ) from error

__all__ = ["SchemeTransformer"]

_NAMES = "pca", "kmeans", "nmf", "dictionary", "archetypes", "product_quantizer", "autodecoder"


class SchemeTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Learn a scheme, and transform rows into their codes.

    Args:
        scheme: the name of one of jaxcode's learners, such as "kmeans" or "autodecoder"; or a
            `Scheme`, which `jaxcode.fit` trains from its present decoder.
        n_components: the learner's k. A `Scheme` has its own.
        options: further arguments for the learner, such as {"nonzeros": 8} or {"blocks": 4}.
        solver: as for `jaxcode.encode`.
        allow_nan: whether NaN marks a missing entry, and is not an error. To train on such rows,
            the learner must take a mask.
        random_state: as elsewhere in scikit-learn.

    Attributes:
        scheme_: the trained `Scheme`.
        n_iter_: the rounds that training took.

    >>> rows = np.array([[0.0], [1.0], [10.0], [11.0]])
    >>> SchemeTransformer("kmeans", 2, random_state=0).fit(rows).score(rows)
    -0.25
    """

    def __init__(
        self,
        scheme: str | jc.Scheme = "pca",
        n_components: int = 2,
        *,
        options: Mapping[str, Any] | None = None,
        solver: jc.solvers.Solver | None = None,
        allow_nan: bool = False,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.scheme, self.n_components, self.options = scheme, n_components, options
        self.solver, self.allow_nan, self.random_state = solver, allow_nan, random_state

    def fit(self, X: Float[ArrayLike, "rows d"], y: Any = None) -> Self:
        """Train on the rows of X."""
        learner: Callable[..., jc.Fit]
        if isinstance(self.scheme, jc.Scheme):
            learner, arguments = jc.fit, dict[str, Any](scheme=self.scheme)
        elif self.scheme in _NAMES:
            learner, arguments = getattr(jc, self.scheme), {"k": self.n_components}
        else:
            raise ValueError(f"scheme must be a Scheme or one of {_NAMES}, not {self.scheme!r}")
        rows, mask = self._checked(X, reset=True)
        if self.scheme == "nmf" and (rows < 0).any():
            raise ValueError("Negative values in data cannot be passed to NMF")
        takes = inspect.signature(learner).parameters
        if mask is not None and "mask" not in takes:
            raise ValueError(f"X holds NaN, and {self.scheme} cannot train on missing entries")
        key = int(check_random_state(self.random_state).randint(2**31 - 1))
        usual = {"key": key, "progress": False, "mask": mask}
        arguments |= {name: value for name, value in usual.items() if name in takes}
        result = learner(data=rows, **arguments | dict(self.options or {}))
        self.scheme_, self.n_iter_ = result.scheme, len(result.history)
        self._n_features_out = result.scheme.codebook.dim
        return self

    def transform(self, X: Float[ArrayLike, "rows d"]) -> Float[np.ndarray, "rows k"]:
        """The code of each row. For k-means it is one-hot."""
        check_is_fitted(self)
        rows, mask = self._checked(X, reset=False)
        return np.array(
            jc.encode(self.scheme_, rows, mask=mask, solver=self.solver).codes, rows.dtype
        )

    def inverse_transform(self, X: Float[ArrayLike, "rows k"]) -> Float[np.ndarray, "rows d"]:
        """The flat row that each code decodes to."""
        check_is_fitted(self)
        codes = check_array(X, dtype=[np.float64, np.float32])
        return np.array(jc.decode(self.scheme_, codes), codes.dtype).reshape(len(codes), -1)

    def score(self, X: Float[ArrayLike, "rows d"], y: Any = None) -> float:
        """Minus the risk on the rows of X, so that higher is better."""
        check_is_fitted(self)
        rows, mask = self._checked(X, reset=False)
        return -float(jc.risk(self.scheme_, rows, mask=mask, solver=self.solver))

    def _checked(self, X: Any, *, reset: bool) -> tuple[np.ndarray, np.ndarray | None]:
        finite = "allow-nan" if self.allow_nan else True
        rows = validate_data(
            self, X, reset=reset, dtype=[np.float64, np.float32], ensure_all_finite=finite
        )
        return rows, ~np.isnan(rows) if self.allow_nan and np.isnan(rows).any() else None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self.allow_nan
        tags.input_tags.positive_only = self.scheme == "nmf"
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags
