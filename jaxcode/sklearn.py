"""jaxcode's schemes as a scikit-learn transformer, imputer and outlier detector."""

from __future__ import annotations

import contextlib
import copy
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import jax
import numpy as np
from jaxtyping import ArrayLike, Bool, Float, Int

import jaxcode as jc
from jaxcode._core import in_float64, profile
from jaxcode._origin import keeping_digits
from jaxcode._rows import Labels, Rows, Sparse, is_array, is_table, places_of
from jaxcode._scheme import trained_on, training_hashes
from jaxcode._signatures import unquote_annotations
from jaxcode.losses._loss import family
from jaxcode.losses._standard import as_loss, rows_for

try:
    from sklearn.base import (
        BaseEstimator,
        ClassNamePrefixFeaturesOutMixin,
        OneToOneFeatureMixin,
        OutlierMixin,
        TransformerMixin,
    )
    from sklearn.utils import check_array, check_random_state, get_tags
    from sklearn.utils.validation import check_is_fitted, validate_data
except ImportError as error:  # An older release has no `validate_data`.
    raise type(error)(
        'jaxcode.sklearn needs scikit-learn 1.6 or later, from the extra "jaxcode[sklearn]": '
        'pip install "scikit-learn>=1.6"',
        name=error.name,
    ) from error

__all__ = ["SchemeImputer", "SchemeOutlierDetector", "SchemeTransformer"]

_NAMES = "pca", "kmeans", "nmf", "dictionary", "archetypes", "product_quantizer", "autodecoder"
_OPTION_PREFIX = "options__"
_FEW_COMPONENTS = 2
_FOLDS = 5
_GROSS = 10  # A row with so many times the threshold's score is left out of training.
_DEVIATIONS = 3  # Of a binomial count. With more false alarms than that, the scheme overfits.
_MOST_AXES, _ROWS_PER_AXIS = 32, 4  # By default, for filling gaps.


class _SchemeEstimator(BaseEstimator):
    """What the estimators share: their options, their training and their checks."""

    scheme: str | jc.Scheme
    n_components: int | None
    options: Mapping[str, Any] | None
    random_state: int | np.random.RandomState | None
    _columns: Labels | None = None  # Those of X in training,
    _places: Int[np.ndarray, " d"] | None = None  # and where the scheme's are among them.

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

    def _train(self, rows: Rows, kept: Bool[np.ndarray, " rows"] | None = None) -> None:
        """Set `scheme_` from the rows, or from those that are `kept`."""
        learner, arguments = self._learner(rows)
        entries = rows.values if rows.matrix is None else rows.matrix.data
        if get_tags(self).input_tags.positive_only and np.fmin.reduce(entries, None, initial=0) < 0:
            raise ValueError("Negative values in data cannot be passed to Poisson NMF")
        takes = inspect.signature(learner).parameters
        if rows.mask is not None and "mask" not in takes:
            raise ValueError(f"X holds NaN, and {self.scheme} cannot train on missing entries")
        if "weights" in rows.extras and "weights" in arguments:
            raise ValueError("pass either sample_weight or the option weights, not both")
        if kept is not None:
            weighted = Rows.of(rows, weights=arguments.pop("weights", None))
            rows = Rows.of(weighted, weights=weighted.shares * kept)
        key = int(check_random_state(self.random_state).randint(2**31 - 1))
        usual = {"key": key, "progress": False}
        arguments = {name: value for name, value in usual.items() if name in takes} | arguments
        with _precision(rows.values.dtype):
            scheme = (result := learner(data=rows, **arguments)).scheme
        self.scheme_ = trained_on(jax.tree.map(keeping_digits, scheme), *training_hashes(scheme))
        self.n_iter_ = len(result.history)

    def _learner(self, rows: Rows) -> tuple[Callable[..., jc.Fit], dict[str, Any]]:
        """The function that trains, and the arguments that the user chose for it."""
        learner: Callable[..., jc.Fit]
        if isinstance(self.scheme, jc.Scheme):
            learner = jc.fit
            arguments = dict[str, Any](scheme=self.scheme)
        elif self.scheme in _NAMES:
            learner = getattr(jc, self.scheme)
            arguments = {
                "k": self._usual_k(rows) if self.n_components is None else self.n_components
            }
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

    def _usual_k(self, rows: Rows) -> int:
        return (
            min(_FEW_COMPONENTS, rows.width, len(rows)) if self.scheme == "pca" else _FEW_COMPONENTS
        )

    def _type_for(self, array: Any) -> np.dtype:
        """The wider of the array's own type and the scheme's."""
        double = any(map(_is_double, jax.tree.leaves(self.scheme_)))
        return np.dtype(np.float64) if double else array.dtype

    @contextlib.contextmanager
    def _widened(self, rows: Rows) -> Iterator[Any]:
        """The rows in that type, with JAX set to match."""
        dtype = self._type_for(rows.values)
        with _precision(dtype):
            yield _cast(rows, dtype)

    def _checked(self, X: Any, sample_weight: Any = None, *, reset: bool) -> Rows:
        """The rows, with their columns in the order that they had in training."""
        if reset:  # So that a failure leaves no earlier model in use.
            for name in "scheme_", "feature_names_in_", "_columns", "_places":
                self.__dict__.pop(name, None)
        else:
            check_is_fitted(self)
        tags = get_tags(self).input_tags
        rules = {
            "dtype": [np.float64, np.float32],
            "accept_sparse": tags.sparse and "csr",
            "ensure_all_finite": "allow-nan" if tags.allow_nan else True,
        }
        columns = self._columns or tuple(getattr(self, "feature_names_in_", ())) or None
        if is_table(X) or np.ma.isMaskedArray(X) or callable(X) or not is_array(X):
            shape = None if reset else (self.n_features_in_,)
            rows = Rows.of(X, "X", shape=shape, columns=columns, weights=sample_weight)
            rows = rows.whole(gaps=True)
            values = rows.values if rows.mask is None else np.where(rows.mask, rows.values, np.nan)
            rows = rows.holding(check_array(values, estimator=self, input_name="X", **rules))
        else:
            values = validate_data(self, X, reset=reset, **rules)
            rows = Rows.of(values, "X", columns=columns, weights=_weights(sample_weight))
        if reset:
            self._remember_columns(rows)
        if not np.isnan(
            np.min(rows.values if rows.matrix is None else rows.matrix.data, initial=0)
        ):
            return rows
        rows = rows.whole(gaps=True)
        return rows.carrying(mask=~np.isnan(rows.values))

    def _remember_columns(self, rows: Rows) -> None:
        self.n_features_in_, self._columns = rows.width, rows.columns
        if rows.columns and all(isinstance(label, str) for label in rows.columns):
            self.feature_names_in_ = np.array(rows.columns, object)
        self._places = places_of(getattr(self.scheme, "columns", None), rows.columns, "X")

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "scheme_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.positive_only = self.scheme == "nmf" and (
            family(as_loss((self.options or {}).get("loss"))) == "poisson"
        )
        return tags


class SchemeTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, _SchemeEstimator):
    """Learn a scheme, and transform rows into their codes.

    Float64 rows are computed in float64, whether or not JAX's x64 is on. Float32 is faster.
    Sparse rows stay sparse, unless they hold NaN.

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

    def fit(
        self,
        X: Float[ArrayLike, "rows d"],
        y: Any = None,
        sample_weight: Float[ArrayLike, " rows"] | None = None,
    ) -> Self:
        """Train on the rows of X. A weight of 2 acts as the row given twice."""
        self._train(self._checked(X, sample_weight, reset=True))
        return self

    def transform(self, X: Float[ArrayLike, "rows d"]) -> Float[np.ndarray, "rows k"]:
        """The code of each row. For k-means it is one-hot."""
        rows = self._checked(X, reset=False)
        with self._widened(rows) as wide:
            encoding = jc.encode(self.scheme_, wide, solver=self.solver)
            return np.array(encoding.codes, rows.values.dtype)

    def inverse_transform(self, X: Float[ArrayLike, "rows k"]) -> Float[np.ndarray, "rows d"]:
        """The flat row that each code decodes to."""
        check_is_fitted(self)
        codes = check_array(X, dtype=[np.float64, np.float32])
        with _precision(dtype := self._type_for(codes)):
            outputs = jc.decode(self.scheme_, codes.astype(dtype))
            rows = np.array(rows_for(self.scheme_.loss, outputs), codes.dtype)
        order = slice(None) if self._places is None else np.argsort(self._places)
        return rows.reshape(len(codes), -1)[:, order]

    def score(
        self,
        X: Float[ArrayLike, "rows d"],
        y: Any = None,
        sample_weight: Float[ArrayLike, " rows"] | None = None,
    ) -> float:
        """Minus the risk on the rows of X, so that higher is better."""
        with self._widened(self._checked(X, sample_weight, reset=False)) as wide:
            return -float(jc.risk(self.scheme_, wide, solver=self.solver))

    @property
    def _n_features_out(self) -> int:
        return self.scheme_.codebook.dim

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self.allow_nan
        tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


class SchemeImputer(OneToOneFeatureMixin, TransformerMixin, _SchemeEstimator):
    """Learn a scheme from rows in which NaN marks a gap, and fill gaps as `jaxcode.impute` does.

    Args:
        scheme, n_components, options, random_state: as for `SchemeTransformer`. For columns in
            mixed units, pass `options={"standardize": True}`. With no `n_components`, PCA takes up
            to 32 axes, of which its prior keeps those that the rows support, and other learners 2.

    Attributes:
        scheme_, n_iter_: as for `SchemeTransformer`.

    >>> imputer = SchemeImputer("pca", 1).fit([[0.0, 0.0], [1.0, 2.0], [2.0, 4.0]])
    >>> imputer.transform([[3.0, np.nan]]).round(2).tolist()
    [[3.0, 6.0]]
    """

    def __init__(
        self,
        scheme: str | jc.Scheme = "pca",
        n_components: int | None = None,
        *,
        options: Mapping[str, Any] | None = None,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.scheme = scheme
        self.n_components = n_components
        self.options = options
        self.random_state = random_state

    def fit(self, X: Float[ArrayLike, "rows d"], y: Any = None) -> Self:
        """Train on the observed entries of X."""
        self._train(self._checked(X, reset=True))
        return self

    def transform(self, X: Float[ArrayLike, "rows d"]) -> Float[np.ndarray, "rows d"]:
        """A copy of X with no gaps."""
        rows = self._checked(X, reset=False)
        filled = rows.values.copy()
        if rows.mask is not None:
            with self._widened(rows) as wide:
                own = slice(None) if self._places is None else self._places
                filled[:, own] = jc.impute(self.scheme_, wide)
        return filled

    def _usual_k(self, rows: Rows) -> int:
        axes = max(min(_MOST_AXES, rows.width - 1, len(rows) // _ROWS_PER_AXIS), 1)
        return axes if self.scheme == "pca" else _FEW_COMPONENTS

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


class SchemeOutlierDetector(OutlierMixin, _SchemeEstimator):
    """Learn a scheme, and call the rows with the highest `jaxcode.anomaly_scores` outliers.

    A scheme fits its own rows best, so training is checked by five-fold cross-fitting, which takes
    five more fits, or eleven. Gross outliers are left out of it. If the training rows' threshold
    would flag clearly too many new rows, the out-of-fold scores set it, and the scheme is a fold's.

    Args:
        scheme, n_components, options, allow_nan, random_state: as for `SchemeTransformer`. With no
            `n_components`, k is 2, or for PCA of one column 1.
        contamination: the share of rows like those of training to call outliers, at most a half.
            For a threshold with a guarantee on new rows, see `jaxcode.error_threshold`.

    Attributes:
        scheme_, n_iter_: as for `SchemeTransformer`.
        offset_: the `score_samples` under which a row is an outlier.

    >>> rows = np.random.default_rng(0).normal(size=(100, 1)) * [1.0, 2.0]
    >>> rows += np.random.default_rng(1).normal(0, 0.1, rows.shape)
    >>> SchemeOutlierDetector("pca", 1).fit(rows).predict([[0.5, 1.0], [1.0, -1.0]]).tolist()
    [1, -1]
    """

    def __init__(
        self,
        scheme: str | jc.Scheme = "pca",
        n_components: int | None = None,
        *,
        options: Mapping[str, Any] | None = None,
        contamination: float = 0.1,
        allow_nan: bool = False,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.scheme = scheme
        self.n_components = n_components
        self.options = options
        self.contamination = contamination
        self.allow_nan = allow_nan
        self.random_state = random_state

    def fit(self, X: Float[ArrayLike, "rows d"], y: Any = None) -> Self:
        """Train on the rows of X, and set the threshold from their scores."""
        if not (isinstance(self.contamination, float) and 0 < self.contamination <= 0.5):
            raise ValueError(f"contamination must lie in (0, 0.5], not {self.contamination!r}")
        self._train(rows := self._checked(X, reset=True))
        unseen, partial = self._cross_fit(rows)
        # A gross outlier may take a centre or an axis for itself, and then look ordinary.
        usual = min(np.quantile(unseen, self.contamination), -rows.width)
        if (is_gross := unseen < _GROSS * usual).any():
            self._train_if_possible(rows, ~is_gross)
            unseen, partial = self._cross_fit(rows, ~is_gross)
        self.offset_ = float(np.quantile(self._scores(rows), self.contamination))
        expected = self.contamination * len(rows)
        deviation = (expected * (1 - self.contamination)) ** 0.5
        if np.sum(unseen < self.offset_) > expected + _DEVIATIONS * deviation:
            # Such a scheme's scores depend on its number of rows, so one like the folds' is kept.
            self.scheme_, self.n_iter_ = partial.scheme_, partial.n_iter_
            self.offset_ = float(np.quantile(unseen, self.contamination))
        return self

    def _cross_fit(self, rows: Rows, kept: Any = True) -> tuple[Float[np.ndarray, " rows"], Self]:
        """Each row's score under a scheme that has not seen it, and the last fold's detector."""
        folds = check_random_state(self.random_state).permutation(len(rows)) % _FOLDS
        scores = np.empty(len(rows))
        for fold in np.unique(folds):
            other = copy.copy(self)
            other._train_if_possible(rows, kept & (folds != fold))
            scores[folds == fold] = other._scores(rows)[folds == fold]
        return scores, other

    def _train_if_possible(self, rows: Rows, kept: Bool[np.ndarray, " rows"]) -> None:
        """These rows may be too few, or lack a column. The scheme of all rows then stays."""
        with contextlib.suppress(ValueError):
            self._train(rows, kept)

    def score_samples(self, X: Float[ArrayLike, "rows d"]) -> Float[np.ndarray, " rows"]:
        """Minus each row's anomaly score, so that lower is stranger."""
        return self._scores(self._checked(X, reset=False))

    def decision_function(self, X: Float[ArrayLike, "rows d"]) -> Float[np.ndarray, " rows"]:
        """`score_samples` less `offset_`: negative for an outlier."""
        return self.score_samples(X) - self.offset_

    def predict(self, X: Float[ArrayLike, "rows d"]) -> Int[np.ndarray, " rows"]:
        """1 for an ordinary row, and -1 for an outlier."""
        return np.where(self.decision_function(X) >= 0, 1, -1)

    def _scores(self, rows: Rows) -> Float[np.ndarray, " rows"]:
        with self._widened(rows) as wide:
            return -np.array(jc.anomaly_scores(self.scheme_, wide), float)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self.allow_nan
        tags.input_tags.sparse = True
        return tags


def _precision(dtype: np.dtype) -> contextlib.AbstractContextManager[Any]:
    """A context in which JAX computes in this type, whatever the program's own setting."""
    if dtype != np.float64:
        return contextlib.nullcontext()
    return jax.enable_x64(True) if profile().has_float64 else in_float64()


def _cast(rows: Rows, dtype: np.dtype) -> Rows:
    if rows.matrix is None:
        return rows.holding(rows.values.astype(dtype, copy=False))
    return rows.holding(Sparse(rows.matrix.astype(dtype, copy=False)))


def _is_double(leaf: object) -> bool:
    return hasattr(leaf, "dtype") and leaf.dtype == np.float64


def _weights(sample_weight: Any) -> Float[np.ndarray, " rows"] | None:
    if sample_weight is None:
        return None
    return check_array(sample_weight, ensure_2d=False, dtype=np.float64, input_name="sample_weight")


unquote_annotations(sys.modules[__name__])
