"""The scikit-learn estimators."""

import pickle
import subprocess
import sys

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.base import clone
from sklearn.decomposition import PCA
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import jaxcode as jc
from jaxcode.sklearn import SchemeImputer, SchemeOutlierDetector, SchemeTransformer
from tests.examples import normal

ROWS = normal(48, 6).astype(float) * [6, 5, 4, 3, 2, 1]


def test_a_transformer_in_a_pipeline_and_a_grid_search():
    rows = normal(48, 2) @ normal(2, 6, seed=1) + 100
    pipeline = make_pipeline(StandardScaler(), SchemeTransformer("pca"))
    search = GridSearchCV(pipeline, {"schemetransformer__n_components": [1, 2]}, cv=2).fit(rows)
    best = pickle.loads(pickle.dumps(search.best_estimator_))
    assert best.get_feature_names_out().tolist() == ["schemetransformer0", "schemetransformer1"]
    assert_allclose(best.inverse_transform(best.transform(rows)), rows, atol=1e-3)
    with pytest.raises(ValueError, match="cannot train on missing"):
        SchemeTransformer("kmeans", allow_nan=True).fit([[0.0], [np.nan]])


def test_one_option_can_be_searched():
    options = {"radius": 0.1, "max_steps": 50}
    pipeline = make_pipeline(SchemeTransformer(options=options))
    grid = {"schemetransformer__options__radius": [0.1, 100.0, 1.0]}
    best = GridSearchCV(pipeline, grid, cv=2).fit(ROWS).best_estimator_[0]
    assert best.scheme_.codebook.radius == best.get_params()["options__radius"] == 100
    assert clone(best).options == {"radius": 100, "max_steps": 50}
    assert pipeline[0].set_params(options__radius=2).options["radius"] == 2
    assert options["radius"] == 0.1
    assert SchemeTransformer().set_params(options__radius=2).options == {"radius": 2}


def test_float64_rows_keep_their_digits_through_a_pickle():
    rows = ROWS + 1e7
    peer = PCA(2, svd_solver="full").fit(rows)
    wanted = peer.inverse_transform(peer.transform(rows))
    model = pickle.loads(pickle.dumps(SchemeTransformer().fit(rows)))
    assert_allclose(model.inverse_transform(model.transform(rows)), wanted, rtol=0, atol=1e-6)
    assert_allclose(-model.score(rows), np.sum((rows - wanted) ** 2, 1).mean(), rtol=1e-8)
    rounded = np.float32(rows)
    codes = model.transform(rounded)
    assert codes.dtype == np.float32
    assert_allclose(abs(codes), abs(peer.transform(rounded.astype(float))), atol=1e-5)
    assert not jax.config.jax_enable_x64


def test_a_float64_scheme_works_outside_the_transformer(tmp_path):
    model = SchemeTransformer().fit(ROWS)
    jc.save(model.scheme_, tmp_path / "scheme.safetensors")
    for scheme in (model.scheme_, jc.load(tmp_path / "scheme.safetensors")):
        assert_allclose(jc.encode(scheme, ROWS).codes, model.transform(ROWS), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scheme", "options"),
    [
        ("kmeans", {}),
        ("nmf", {}),
        ("dictionary", {"nonzeros": 1}),
        ("archetypes", {}),
        ("product_quantizer", {"blocks": 2}),
        ("autodecoder", {"hidden": (8,), "steps": 50}),
        (jc.Scheme(jc.sets.Ball(2), jc.decoders.MLP([2, 8, 6], key=0)), {"steps": 50}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_learner_scores_in_float64(scheme, options):
    rows, weights = abs(ROWS), 1 + np.arange(48) % 3
    model = SchemeTransformer(scheme, options=options, random_state=0)
    decoded = model.inverse_transform(model.fit_transform(rows, sample_weight=weights))
    assert_allclose(-model.score(rows), np.sum((rows - decoded) ** 2, 1).mean(), rtol=1e-12)


def test_a_sample_weight_of_2_is_the_row_given_twice():
    weights = np.arange(48) % 3
    repeated = ROWS.repeat(weights, 0)
    peer = PCA(2).fit(repeated)
    errors = np.sum((repeated - peer.inverse_transform(peer.transform(repeated))) ** 2, 1)
    model = SchemeTransformer().fit(ROWS, sample_weight=weights.tolist())
    assert_allclose(-model.score(ROWS, sample_weight=weights), errors.mean(), rtol=1e-9)
    with pytest.raises(ValueError, match="not both"):
        SchemeTransformer(options={"weights": weights}).fit(ROWS, sample_weight=weights)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(scheme="product_quantizer"), 'options={"blocks": 4}'),
        (dict(options__nonzeros=3), "pca has no option 'nonzeros'; it has .*'radius'"),
        (dict(scheme="nmf", options={"loss": "poisson"}), "Negative values"),
        (dict(n_components=7), "k"),
    ],
)
def test_a_failed_fit_names_its_cause_and_leaves_no_model(changes, message):
    for model in (SchemeTransformer(), SchemeTransformer().fit(ROWS)):
        with pytest.raises(ValueError, match=message):
            model.set_params(**changes).fit(ROWS)
        with pytest.raises(NotFittedError):
            model.transform(ROWS)


@pytest.mark.slow
def test_an_old_scikit_learn_is_named():
    program = "import sklearn.base, sklearn.utils.validation as v; del v.validate_data; "
    program += "import jaxcode.sklearn"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "needs scikit-learn 1.6 or later" in result.stderr.splitlines()[-1]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["pca", "kmeans"])
def test_scikit_learns_own_checks(name):
    seeded = {
        f"check_sample_weight_equivalence_on_{kind}_data": "repeats change the random seeds"
        for kind in ("dense", "sparse")
    }
    excused = seeded if name == "kmeans" else None
    check_estimator(SchemeTransformer(name), expected_failed_checks=excused, on_skip=None)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [SchemeImputer, SchemeOutlierDetector])
def test_the_imputer_and_the_detector_pass_the_estimator_checks(kind):
    check_estimator(kind(n_components=1), on_skip=None)


def test_frames_come_out_and_sparse_rows_go_in():
    table = pd.DataFrame(np.where(np.eye(48, 6), np.nan, ROWS), columns=list("abcdef"))
    steps = SchemeImputer(options={"standardize": True}), SchemeTransformer()
    pipeline = make_pipeline(*steps).set_output(transform="pandas")
    assert list(pipeline.fit_transform(table)) == ["schemetransformer0", "schemetransformer1"]
    filled = pipeline[0].transform(table)
    assert filled.notna().all(axis=None) and filled[table.notna()].equals(table)
    model = SchemeTransformer().fit(sparse.csr_matrix(ROWS))
    assert_allclose(model.transform(sparse.csc_array(ROWS)), model.transform(ROWS), atol=1e-8)
