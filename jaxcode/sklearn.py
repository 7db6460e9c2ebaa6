"""jaxcode's schemes as a scikit-learn transformer."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import jax
import numpy as np
from jaxtyping import ArrayLike, Float

import jaxcode as jc
from jaxcode._core import in_float64, profile

try:
    from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
    from sklearn.utils import check_array, check_random_state
    from sklearn.utils.validation import check_is_fitted, validate_data
except ImportError as error:  # An older release has no `validate_data`.
    raise type(error)(
        'jaxcode.sklearn needs scikit-learn 1.6 or later, from the extra "jaxcode[sklearn]": '
        'pip install "scikit-learn>=1.6"',
        name=error.name,
    ) from error

__all__ = ["SchemeTransformer"]

_NAMES = "pca", "kmeans", "nmf", "dictionary", "archetypes", "product_quantizer", "autodecoder"
_OPTION_PREFIX = "options__"


class SchemeTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Learn a scheme, and transform rows into their codes.

    Float64 rows are computed in float64, whether or not JAX's x64 is on. Float32 is faster.

    Args:
        scheme: the name of one of jaxcode's learners, such as "kmeans" or "autodecoder"; or a
            `Scheme`, which `jaxcode.fit` trains from its present decoder.
        n_components: the learner's k. A `Scheme` has its own.
        options: further arguments for the learner, such as {"nonzeros": 8} or {"blocks": 4}.
            A parameter grid names one as "options__nonzeros".
        solver: as for `jaxcode.encode`.
        allow_nan: whether NaN marks a missing entry, and is not an error. To train on such rows,
            the learner must take a mask.
        random_state: as elsewhere in scikit-learn.

    Attributes:
        scheme_: the trained `Scheme`. Its float64 arrays are NumPy's.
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
        self.scheme = scheme
        self.n_components = n_components
        self.options = options
        self.solver = solver
        self.allow_nan = allow_nan
        self.random_state = random_state

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The constructor's arguments; if `deep`, also each option as `options__name`."""
        params = super().get_params(deep)
        if deep and isinstance(self.options, Mapping):
            params |= {_OPTION_PREFIX + name: value for name, value in self.options.items()}
        return params

    def set_params(self, **params: Any) -> Self:
        """Set the constructor's arguments, or one option as `options__name`."""
        nested = [name for name in params if name.startswith(_OPTION_PREFIX)]
        options = {name.removeprefix(_OPTION_PREFIX): params.pop(name) for name in nested}
        super().set_params(**params)
        if options:
            self.options = {**(self.options or {}), **options}
        return self

    def fit(
        self,
        X: Float[ArrayLike, "rows d"],
        y: Any = None,
        sample_weight: Float[ArrayLike, " rows"] | None = None,
    ) -> Self:
        """Train on the rows of X. A weight of 2 acts as the row given twice."""
        self.__dict__.pop("scheme_", None)  # So that a failure leaves no earlier model in use.
        learner, arguments = self._learner()
        rows, mask = self._checked(X, reset=True)
        if self.scheme == "nmf" and (rows < 0).any():
            raise ValueError("Negative values in data cannot be passed to NMF")
        takes = inspect.signature(learner).parameters
        if mask is not None and "mask" not in takes:
            raise ValueError(f"X holds NaN, and {self.scheme} cannot train on missing entries")
        if sample_weight is not None and "weights" in arguments:
            raise ValueError("pass either sample_weight or the option weights, not both")
        key = int(check_random_state(self.random_state).randint(2**31 - 1))
        usual = {"key": key, "progress": False, "mask": mask, "weights": _weights(sample_weight)}
        arguments = {name: value for name, value in usual.items() if name in takes} | arguments
        with _precision(rows.dtype):
            result = learner(data=rows, **arguments)
        self.scheme_ = jax.tree.map(_keeping_digits, result.scheme)
        self.n_iter_ = len(result.history)
        self._n_features_out = result.scheme.codebook.dim
        return self

    def transform(self, X: Float[ArrayLike, "rows d"]) -> Float[np.ndarray, "rows k"]:
        """The code of each row. For k-means it is one-hot."""
        check_is_fitted(self)
        rows, mask = self._checked(X, reset=False)
        with self._widened(rows) as wide:
            encoding = jc.encode(self.scheme_, wide, mask=mask, solver=self.solver)
            return np.array(encoding.codes, rows.dtype)

    def inverse_transform(self, X: Float[ArrayLike, "rows k"]) -> Float[np.ndarray, "rows d"]:
        """The flat row that each code decodes to."""
        check_is_fitted(self)
        codes = check_array(X, dtype=[np.float64, np.float32])
        with self._widened(codes) as wide:
            return np.array(jc.decode(self.scheme_, wide), codes.dtype).reshape(len(codes), -1)

    def score(
        self,
        X: Float[ArrayLike, "rows d"],
        y: Any = None,
        sample_weight: Float[ArrayLike, " rows"] | None = None,
    ) -> float:
        """Minus the risk on the rows of X, so that higher is better."""
        check_is_fitted(self)
        rows, mask = self._checked(X, reset=False)
        weights = _weights(sample_weight)
        with self._widened(rows) as wide:
            risk = jc.risk(self.scheme_, wide, weights=weights, mask=mask, solver=self.solver)
            return -float(risk)

    def _learner(self) -> tuple[Callable[..., jc.Fit], dict[str, Any]]:
        """The function that trains, and the arguments that the user chose for it."""
        learner: Callable[..., jc.Fit]
        if isinstance(self.scheme, jc.Scheme):
            learner = jc.fit
            arguments = dict[str, Any](scheme=self.scheme)
        elif self.scheme in _NAMES:
            learner = getattr(jc, self.scheme)
            arguments = {"k": self.n_components}
        else:
            raise ValueError(f"scheme must be a Scheme or one of {_NAMES}, not {self.scheme!r}")
        arguments |= dict(self.options or {})
        known = [name for name in inspect.signature(learner).parameters if name != "data"]
        if unknown := [name for name in arguments if name not in known]:
            raise ValueError(f"{learner.__name__} has no option {unknown[0]!r}; it has {known}")
        if learner is jc.product_quantizer and "blocks" not in arguments:
            raise ValueError(
                'product_quantizer needs its number of blocks, as in options={"blocks": 4}'
            )
        return learner, arguments

    @contextlib.contextmanager
    def _widened(self, array: np.ndarray) -> Iterator[np.ndarray]:
        """The array in the wider of its own type and the scheme's, with JAX set to match."""
        double = any(map(_is_double, jax.tree.leaves(self.scheme_)))
        dtype = np.dtype(np.float64) if double else array.dtype
        with _precision(dtype):
            yield array.astype(dtype, copy=False)

    def _checked(self, X: Any, *, reset: bool) -> tuple[np.ndarray, np.ndarray | None]:
        finite = "allow-nan" if self.allow_nan else True
        rows = validate_data(
            self, X, reset=reset, dtype=[np.float64, np.float32], ensure_all_finite=finite
        )
        return rows, ~np.isnan(rows) if self.allow_nan and np.isnan(rows).any() else None

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "scheme_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self.allow_nan
        tags.input_tags.positive_only = self.scheme == "nmf"
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def _precision(dtype: np.dtype) -> contextlib.AbstractContextManager[Any]:
    """A context in which JAX computes in this type, whatever the program's own setting."""
    if dtype != np.float64:
        return contextlib.nullcontext()
    return jax.enable_x64(True) if profile().has_float64 else in_float64()


def _is_double(leaf: object) -> bool:
    return hasattr(leaf, "dtype") and leaf.dtype == np.float64


def _keeping_digits(leaf: Any) -> Any:
    """A float64 leaf as a NumPy array. A JAX array would be narrowed when it is unpickled."""
    return jax.device_get(leaf) if _is_double(leaf) else leaf


def _weights(sample_weight: Any) -> Float[np.ndarray, " rows"] | None:
    if sample_weight is None:
        return None
    return check_array(sample_weight, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
