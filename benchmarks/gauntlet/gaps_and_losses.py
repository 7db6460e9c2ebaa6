"""Imputation against column means, and other losses against SciPy and scikit-learn."""

import functools
import itertools
import statistics
import warnings
from collections.abc import Callable, Iterator

import jax
import numpy as np
from jaxtyping import Array
from scipy import optimize, sparse, special
from sklearn import datasets, decomposition

import jaxcode as jc
from benchmarks.gauntlet import judge
from benchmarks.gauntlet.judge import Rows, Verdict, float64
from benchmarks.gauntlet.problem import SEEDS, Problem
from benchmarks.gauntlet.tables import generator, table

HIDDEN_SHARES = 0.1, 0.3, 0.5
IMPUTED = {"iris": range(1, 4), "wine": range(1, 13), "digits": (1, 4, 16, 32)}
ENCODED_ROWS = 48
ROBUST_GAIN = 10
Entrywise = Callable[[Rows, Rows], tuple[Rows, Rows]]  # Each entry's loss, and its slope.


def _by_one_atom(rows: Rows, seen: np.ndarray) -> Rows:
    """Multiples of the whole table's best atom, each fitted to a row's observed entries."""
    atom = np.abs(np.linalg.svd(rows, full_matrices=False)[2][0])
    sizes = seen @ atom**2
    codes = (seen * rows) @ atom / np.where(sizes > 0, sizes, 1)
    return np.where(sizes > 0, codes, np.mean(rows @ atom))[:, None] * atom


def _imputation(learner: str, name: str, k: int) -> Verdict:
    """The worst ratio of root mean square errors, on a table whose columns have the spread 1."""
    rows = getattr(datasets, f"load_{name}")().data
    origin = rows.mean(0) if learner == "pca" else rows.min(0)
    rows = judge.representable((rows - origin) / np.where(rows.std(0) > 0, rows.std(0), 1))
    ratios = []
    for share in HIDDEN_SHARES:
        seen = generator(f"{name} {share}").random(rows.shape) > share
        given = np.float32(np.where(seen, rows, np.nan))
        options = {"key": 0} if learner == "nmf" else {}
        filled = jc.impute(getattr(jc, learner)(given, k, mask=seen, **options).scheme, given)
        guessed = _by_one_atom(rows, seen) if (learner, k) == ("nmf", 1) else np.nanmean(given, 0)
        errors = (np.linalg.norm((own - rows)[~seen]) for own in (filled, guessed))
        ratios.append(next(errors) / next(errors))
    return Verdict(float(max(ratios)), judge.NO_WORSE)


def _poisson(rates: Rows, counts: Rows) -> tuple[Rows, Rows]:
    rates = np.maximum(rates, 1e-300)
    return special.kl_div(counts, rates), 1 - counts / rates


def _huber(outputs: Rows, rows: Rows) -> tuple[Rows, Rows]:
    return 2 * special.huber(1.0, outputs - rows), 2 * np.clip(outputs - rows, -1, 1)


def _parts(kind: str, k: int, width: int) -> Rows:
    rng = generator(f"{kind} parts")
    atoms = rng.gamma(0.3, size=(k, width))
    changed = {
        "plain": atoms,
        "parallel": atoms[:1] + 0.05 * atoms,
        "mixed-lengths": atoms * np.geomspace(1e-2, 1e2, k)[:, None],
        "disjoint": atoms * (np.arange(width) % k == np.arange(k)[:, None]),
    }
    return judge.representable(changed[kind])


def _counts(kind: str, count: int, k: int, width: int, mean: float) -> tuple[Rows, Rows]:
    atoms = _parts(kind, k, width)
    rng = generator(f"{kind} counts")
    rates = rng.gamma(0.5, size=(count, k)) / atoms.sum(1) @ atoms
    return atoms, float64(rng.poisson(mean * rates / rates.mean()))


def _least_loss(loss: Entrywise, atoms: Rows, row: Rows, starts: list[np.ndarray]) -> float:
    """By L-BFGS-B over nonnegative codes, for atoms that are scaled to one length."""
    lengths = np.linalg.norm(atoms, axis=1)

    def objective(code: np.ndarray) -> tuple[float, np.ndarray]:
        values, slopes = loss(code / lengths @ atoms, row)
        return values.sum(), atoms @ slopes / lengths

    settings = {"jac": True, "bounds": [(1e-12, None)] * len(atoms), "tol": 1e-12}
    return min(optimize.minimize(objective, own * lengths, **settings).fun for own in starts)


def _encoding(name: str, kind: str, mean: float) -> Verdict:
    atoms, rows = _counts(kind, ENCODED_ROWS, 8, 200, mean)
    if name == "huber":
        rng = generator("outliers")
        rows = judge.representable(
            rows + 1e3 * rng.normal(size=rows.shape) * (rng.random(rows.shape) < 0.05)
        )
    loss = _huber if name == "huber" else _poisson
    codebook = jc.sets.NonnegativeBall(len(atoms), 1e8)
    scheme = jc.Scheme(codebook, jc.decoders.Linear(np.float32(atoms)), loss=name.split("-")[0])
    given = np.float32(rows)
    masked = name.endswith("masked")
    seen = generator("seen counts").random(rows.shape) >= HIDDEN_SHARES[1] * masked
    found = jc.encode(
        scheme,
        sparse.csr_array(given) if "sparse" in name else given,
        mask=seen if masked else None,
    )
    codes = float64(found.codes)
    ours = np.sum(loss(codes @ atoms, rows)[0], 1, where=seen)
    even = 1 / np.linalg.norm(atoms, axis=1)
    best = np.array(
        [
            _least_loss(loss, atoms[:, own], row[own], [even, code])
            for row, own, code in zip(rows, seen, codes, strict=True)
        ]
    )
    rounding = judge.SUM_ROUNDINGS * judge.EPS * np.abs(rows).sum(1)
    untrue = np.abs(float64(found.errors) - ours) > 1e-4 * ours + rounding
    early = np.asarray(found.converged) & (ours > (1 + judge.POLISH_GAIN) * best + rounding)
    faults = [f"{untrue.sum()} reported errors are untrue"] * bool(untrue.any())
    faults += [f"{early.sum()} converged rows had not"] * bool(early.any())
    faults += ["a code is negative"] * bool((codes < 0).any())
    return Verdict(float(ours.mean() / best.mean()), judge.CONVEX, tuple(faults))


class _Logistic(jc.losses.Loss):
    def __call__(self, output: Array, row: Array) -> Array:
        return jax.nn.softplus(output) - row * output


def _logistic(logits: Rows, rows: Rows) -> tuple[Rows, Rows]:
    return np.logaddexp(0, logits) - rows * logits, special.expit(logits) - rows


def _logits(kind: str, size: float, loss: jc.losses.Loss) -> Verdict:
    """A loss that is not least where the output is the row."""
    rng = generator(f"{kind} logits")
    atoms = judge.representable(_parts(kind, 8, 200) * rng.choice([-1, 1], 200))
    logits = rng.gamma(0.5, size=(ENCODED_ROWS, 8)) / np.linalg.norm(atoms, axis=1) @ atoms
    rows = float64(rng.random(logits.shape) < special.expit(size * logits / logits.std()))
    decoder = jc.decoders.Linear(np.float32(atoms))
    found = jc.encode(
        jc.Scheme(jc.sets.NonnegativeBall(8, 1e8), decoder, loss=loss), np.float32(rows)
    )
    codes = float64(found.codes)
    ours = _logistic(codes @ atoms, rows)[0].sum(1)
    best = np.array(
        [_least_loss(_logistic, atoms, *pair) for pair in zip(rows, codes[:, None], strict=True)]
    )
    early = np.asarray(found.converged) & (ours > (1 + judge.POLISH_GAIN) * best)
    faults = [f"{early.sum()} converged rows had not"] * bool(early.any())
    return Verdict(float(ours.mean() / best.mean()), judge.CONVEX, tuple(faults))


def _poisson_nmf(name: str, k: int) -> Verdict:
    rows = table(name) if name == "digits-raw" else _counts(name, 400, 8, 200, 0.5)[1]
    given = sparse.csr_array(np.float32(rows))
    ours, theirs, faults = [], [], []
    for seed in SEEDS:
        fit = jc.nmf(given, k, key=seed, loss="poisson")
        rates = float64(jc.encode(fit.scheme, given).codes) @ float64(fit.scheme.decoder.weight)
        ours.append(_poisson(rates, rows)[0].sum(1).mean())
        faults += ["the reported risk is untrue"] * bool(abs(float(fit.risk) / ours[-1] - 1) > 1e-4)
        peer = decomposition.NMF(
            k, beta_loss="kullback-leibler", solver="mu", max_iter=1000, random_state=seed
        )
        with warnings.catch_warnings(action="ignore"):  # It warns when its iterations run out.
            theirs.append(
                _poisson(peer.fit_transform(rows) @ peer.components_, rows)[0].sum(1).mean()
            )
    ratio = statistics.median(ours) / statistics.median(theirs)
    return Verdict(float(ratio), judge.NONCONVEX, tuple(set(faults)))


def _robust_pca(size: float, noise: float, offset: float) -> Verdict:
    """Ten times the error on the clean matrix, over that of the corrupted matrix's SVD."""
    rng = generator("robust")
    clean = rng.normal(size=(400, 5)) @ rng.normal(size=(5, 60)) + offset
    wrong = size * rng.normal(size=clean.shape) * (rng.random(clean.shape) < 0.05)
    rows = np.float32(clean + wrong + noise * rng.normal(size=clean.shape))
    scheme = jc.pca(rows, 5, loss="huber").scheme
    ours = float64(jc.decode(scheme, jc.encode(scheme, rows)))
    peer = decomposition.PCA(5, svd_solver="full").fit(float64(rows))
    theirs = peer.inverse_transform(peer.transform(float64(rows)))
    ratio = ROBUST_GAIN * np.sum((ours - clean) ** 2) / np.sum((theirs - clean) ** 2)
    return Verdict(float(ratio), judge.NO_WORSE)


def problems() -> Iterator[Problem]:
    for learner, (name, sizes) in itertools.product(("pca", "nmf"), IMPUTED.items()):
        for k in sizes:
            attempt = functools.partial(_imputation, learner, name, k)
            yield Problem(f"impute-{learner}", f"{name}/k{k}", attempt)
    kinds = "plain", "parallel", "mixed-lengths", "disjoint"
    names = "poisson", "poisson-sparse", "poisson-sparse-masked", "huber"
    for name, kind, mean in itertools.product(names, kinds, (0.1, 100)):
        attempt = functools.partial(_encoding, name, kind, mean)
        yield Problem("any-loss", f"{name}/{kind}/mean-{mean}", attempt)
    losses = {"logistic": _Logistic(), "bernoulli": jc.losses.Bernoulli()}
    for name, kind, size in itertools.product(losses, kinds, (1, 5)):
        attempt = functools.partial(_logits, kind, size, losses[name])
        yield Problem("any-loss", f"{name}/{kind}/size-{size}", attempt)
    for name, k in itertools.product(("plain", "parallel", "disjoint", "digits-raw"), (4, 12)):
        yield Problem("nmf-poisson", f"{name}/k{k}", functools.partial(_poisson_nmf, name, k))
    for case in (10, 0, 0), (10, 0.1, 0), (1e4, 0.1, 0), (30, 0.1, 1e3):
        attempt = functools.partial(_robust_pca, *case)
        yield Problem("pca-huber", "size-{:g}/noise-{:g}/offset-{:g}".format(*case), attempt)
