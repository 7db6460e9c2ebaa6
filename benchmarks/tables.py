"""Filling gaps and ranking anomalies in real tables, against scikit-learn."""

from collections.abc import Iterator

import numpy as np
from sklearn import datasets, ensemble, impute, metrics

import jaxcode as jc
from benchmarks.harness import Row, each, timed

HIDDEN = 0.2
TABLES = {
    "Wine": datasets.load_wine,
    "Breast cancer": datasets.load_breast_cancer,
    "Digits": datasets.load_digits,
}


def _imputation(name: str, table: np.ndarray) -> Row:
    """The error is the root mean square on the hidden cells, in standard deviations."""
    table = table[:, table.std(0) > 0]
    table = np.float32(table / table.std(0))
    seen = np.random.default_rng(0).random(table.shape) > HIDDEN
    rows, k = np.where(seen, table, np.nan), table.shape[1] // 2

    def error(filled: np.ndarray) -> float:
        return float(np.sqrt(np.mean((np.asarray(filled) - table)[~seen] ** 2)))

    filled, seconds = timed(lambda: jc.impute(jc.pca(rows, k, mask=seen).scheme, rows))
    neighbours, theirs = timed(lambda: impute.KNNImputer().fit_transform(rows))
    means = error(np.nanmean(rows, 0))
    note = f"KNNImputer {error(neighbours):.3f} in {theirs:.3f} s; column means {means:.3f}"
    job = f"Impute {name}, k = {k}, first call"
    return Row(job, None, seconds, error(filled), note=note, holds=error(filled) < means)


def _anomalies() -> Row:
    """Trained on half of the benign rows. The error column holds the area under the ROC curve."""
    table, benign = datasets.load_breast_cancer(return_X_y=True)
    trained = (benign == 1) & (np.random.default_rng(0).random(len(table)) < 0.5)
    train, test, strange = table[trained], table[~trained], benign[~trained] == 0
    scores, seconds = timed(
        lambda: jc.anomaly_scores(jc.pca(train, 5, standardize=True).scheme, test)
    )
    forest, theirs = timed(
        lambda: -ensemble.IsolationForest(random_state=0).fit(train).score_samples(test)
    )
    area, rival = (metrics.roc_auc_score(strange, own) for own in (scores, forest))
    note = f"IsolationForest {rival:.3f} in {theirs:.3f} s"
    return Row("Rank tumours, k = 5, first call", None, seconds, area, note=note, holds=area > 0.5)


def tables(train: np.ndarray, test: np.ndarray) -> Iterator[Row]:
    for name, load in each(TABLES.items()):
        yield _imputation(name, load().data)
    yield _anomalies()


PARTS = {"tables": tables}
