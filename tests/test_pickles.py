"""Pickles: the names that they hold, what they leave out, and those of earlier releases."""

import copy
import io
import lzma
import os
import pickle
import pickletools
import re
import shutil
import subprocess
import sys
from pathlib import Path

import cloudpickle
import jax
import joblib
import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose

import jaxcode as jc
from jaxcode import pickles
from jaxcode._scheme import training_hashes
from jaxcode._storage import legacy
from tests import releases
from tests.examples import assert_same_tree
from tests.releases import FRESH, MANY, ROWS

DATA = Path(__file__).parent / "data"
RELEASES = {
    commit: pickle.loads(lzma.decompress((DATA / f"{commit}.pickle.xz").read_bytes()))
    for commit in ("dc1fe70", "8464c57", "61b9ba4", "4486ddd")
}
BOX = jc.sets.Box(4)

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")


def samples(kind, commits=RELEASES):
    return [
        pytest.param(sample, id=f"{commit}-{name}")
        for commit in commits
        for name, sample in RELEASES[commit][kind].items()
    ]


def jaxcode_names(content):
    texts = (own for _, own, _ in pickletools.genops(content) if isinstance(own, str))
    return {text.split()[0] for text in texts if text.startswith("jaxcode")}


def reopened(value, protocol=None):
    """The value after a pickle, which must name no private module."""
    content = pickle.dumps(value, protocol)
    assert not [name for name in jaxcode_names(content) if "._" in name]
    return pickle.loads(content)


def by_joblib(value):
    joblib.dump(value, file := io.BytesIO())
    return file.getvalue()


@pytest.fixture(scope="module")
def fit():
    return jc.pca(ROWS, 2)


class Renamed(jc.Scheme):
    note = "the class's"


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_classes_go_by_their_public_names(protocol):
    scheme = jc.Scheme(jc.sets.Ball(3), jc.decoders.Linear(ROWS[:3]))
    held = scheme, jc.sklearn.SchemeTransformer(solver=jc.solvers.ADMM()), jc.Status.MAX_STEPS
    assert jaxcode_names(pickle.dumps(held, protocol)) == {
        *("jaxcode.pickles", "jaxcode.Scheme", "jaxcode.sets.Ball", "jaxcode.decoders.Linear"),
        *("jaxcode.sklearn", "jaxcode.solvers.ADMM", "jaxcode.Status"),
    }
    again, _, status = reopened(held, protocol)
    assert_same_tree(again, scheme)
    assert status is jc.Status.MAX_STEPS


def test_a_class_from_a_newer_release_is_named():
    with pytest.raises(ValueError, match=r"jaxcode\.sets\.Cone, from a newer jaxcode"):
        pickle.loads(pickle.dumps(jc.sets.Ball(3)).replace(b"Ball", b"Cone"))


@pytest.mark.parametrize("sample", samples("schemes", ["4486ddd"]))
def test_no_scheme_names_a_private_module(sample):
    scheme = pickle.loads(sample["pickle"])
    assert_same_tree(reopened(scheme), scheme)


def test_an_nnx_module_and_a_users_subclass():
    if jax.__version_info__ >= (0, 12, 2):
        # flax 0.12.12's nnx imports a private name that jax no longer has.
        pytest.importorskip("flax.nnx", exc_type=ImportError)
    from tests.nnx_module import Product

    scheme = Renamed(jc.sets.Ball(3), jc.decoders.from_flax(Product(ROWS[:3])))
    scheme._set(note="its own")
    again = reopened(scheme)
    assert type(again) is Renamed and again.note == "its own"
    assert_allclose(jc.decode(again, [0.0, 1.0, 0.0]), ROWS[1])


def test_a_lambda_needs_only_cloudpickle():
    scheme = jc.Scheme(jc.sets.Ball(1), jc.decoders.from_function(lambda a, h: a * h, 3))
    assert jc.decode(pickle.loads(cloudpickle.dumps(scheme)), [0.5]) == 1.5


def test_no_solver_names_a_private_module():
    kinds = [getattr(jc.solvers, name) for name in set(jc.solvers.__all__) - {"Solver", "default"}]
    for kind in kinds:
        assert_same_tree(reopened(kind()), kind())


RESULTS = {
    "fit": lambda scheme: jc.kmeans(ROWS, 3, key=0),
    "encoding": lambda scheme: jc.encode(jc.kmeans(ROWS, 3, key=0).scheme, FRESH),
    "certificate": lambda scheme: jc.certify(scheme, FRESH, domain=BOX),
    "state": lambda scheme: jc.training.init(scheme, ROWS, key=0, steps=3, batch_size=4),
    "paper": lambda scheme: jc.paper_bounds(scheme, ROWS, domain=BOX),
    "covering": lambda scheme: jc.estimate_covering(ROWS, [0.1]),
    "curve": lambda scheme: jc.risk_curve(lambda rows, k, key: jc.pca(rows, k), ROWS, [1], key=0),
    "transport": lambda scheme: jc.certify_transport(ROWS, ROWS + np.float32(0.01), domain=BOX),
    "sinkhorn": lambda scheme: jc.transport.sinkhorn(ROWS, FRESH),
    "nearest law": lambda scheme: jc.transport.nearest_law(scheme, ROWS),
    "smooth law": lambda scheme: jc.transport.smooth_law(scheme, ROWS, key=0, components=2),
    "channel": lambda scheme: jc.rate_distortion.blahut_arimoto([0.5, 0.5], 1 - np.eye(2), 1.0),
    "floors": lambda scheme: jc.rate_distortion.floors(scheme, ROWS, key=0),
    "neighbours": lambda scheme: jc.Neighbours(np.arange(2), np.ones(2)),
}


@pytest.mark.slow_after_first
@pytest.mark.parametrize("name", RESULTS)
def test_no_result_names_a_private_module(name, fit):
    result = RESULTS[name](fit.scheme)
    again = reopened(result)
    assert type(again) is type(result) and repr(again) == repr(result)


@pytest.mark.parametrize("dumps", [pickle.dumps, cloudpickle.dumps, by_joblib])
def test_no_pickle_holds_hashes(dumps, fit):
    scheme = fit.scheme
    (sample,) = training_hashes(scheme)
    hashes = sample.hashes
    assert hashes.tobytes() in dumps(hashes)
    holders = [
        *(scheme, fit, jc.certify(scheme, FRESH, domain=BOX), jc.sklearn.SchemeTransformer(scheme)),
        jc.training.init(scheme, ROWS, key=0, steps=3, batch_size=4),
        Renamed(scheme.codebook, scheme.decoder)._remember((sample,)),
    ]
    for holder in holders:
        assert hashes.tobytes() not in dumps(holder), holder
    assert training_hashes(scheme)[0] is sample


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, jc.Scheme.replace])
def test_copies_keep_hashes(duplicate, fit):
    with pytest.raises(ValueError, match="holds training rows"):
        jc.certify(duplicate(fit.scheme), ROWS, domain=BOX)


def test_the_pickle_of_a_fit_holds_no_rows():
    fit = jc.pca(MANY, 2, standardize=True)
    content = pickle.dumps(fit)
    assert len(content) < MANY.nbytes / 10
    assert pickle.loads(content).risk == pytest.approx(float(jc.risk(fit.scheme, MANY)), rel=1e-3)


@pytest.mark.parametrize("sample", samples("schemes"))
def test_a_released_scheme_opens(sample, tmp_path):
    scheme = pickle.loads(sample["pickle"])
    assert_allclose(releases.decoded(scheme), sample["decoded"], atol=1e-5)
    (tmp_path / "scheme").write_bytes(sample["file"])
    assert_same_tree(jc.load(tmp_path / "scheme", like=scheme), scheme)
    if "packed" in sample:
        assert_allclose(jc.decompress(scheme, sample["packed"]), sample["unpacked"], atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("sample", samples("schemes"))
def test_a_released_scheme_encodes_as_well_as_it_did(sample):
    errors = jc.encode(pickle.loads(sample["pickle"]), FRESH).errors
    assert_allclose(errors, sample["errors"], rtol=1e-2, atol=1e-5)


@pytest.mark.parametrize("sample", samples("estimators"))
def test_a_released_estimator_opens(sample):
    estimator = pickle.loads(sample["pickle"])
    assert_allclose(releases.answer(estimator), sample["answer"], atol=1e-5)
    assert_allclose(releases.answer(reopened(estimator)), sample["answer"], atol=1e-5)
    assert len(estimator.get_params()) == len(type(estimator)().get_params())


@pytest.mark.parametrize("sample", samples("fits"))
def test_a_released_fit_opens(sample):
    assert pickle.loads(sample["pickle"]).risk == pytest.approx(sample["risk"], rel=1e-2)


def test_fields_that_a_pickle_lacks_take_their_defaults():
    scheme = pickle.loads(RELEASES["dc1fe70"]["schemes"]["Ball"]["pickle"])
    assert "loss" not in vars(scheme)
    for own in scheme, scheme.replace(), jax.tree.map(np.asarray, scheme), reopened(scheme):
        assert_same_tree(own, jc.Scheme(jc.sets.Ball(3, 1.5), jc.decoders.Linear(ROWS[:3])))


def test_released_hashes_are_not_written_again(tmp_path):
    sample = RELEASES["4486ddd"]["schemes"]["pca"]
    (path := tmp_path / "scheme").write_bytes(sample["file"])
    hashes = safetensors.numpy.load(sample["file"])["training.0"].tobytes()
    for scheme in pickle.loads(sample["pickle"]), jc.load(path):
        assert training_hashes(scheme)[0].hashes.tobytes() == hashes
        jc.save(scheme, path)
        assert hashes in sample["file"] and hashes in sample["pickle"]
        assert hashes not in path.read_bytes() + pickle.dumps(scheme)


def test_a_released_transport_certificate_keeps_its_bound_and_certifies_nothing():
    held = pickle.loads((DATA / "version_0_1.pickle").read_bytes())
    assert reopened(held["transport"]).upper == held["transport"].upper
    with pytest.raises(ValueError, match="call certify_transport again"):
        held["transport"].certify(held["fit"].scheme)


def test_every_released_name_finds_its_class():
    for module, names in legacy._MODULES.items():
        for name in names:
            content = f"c{module}\n{name.split('.')[-1]}\n.".encode()
            assert pickle.loads(content) is pickles.CLASSES[name]
    with pytest.raises(ModuleNotFoundError):
        pickle.loads(b"cjaxcode._brack\nBracket\n.")


def test_pickles_open_in_a_fresh_process_after_their_modules_move(tmp_path):
    package = shutil.copytree(Path(jc.__file__).parent, tmp_path / "jaxcode")
    (package / "_certificates").rename(package / "_moved")
    for path in package.rglob("*.py"):
        if path.name != "legacy.py":
            path.write_text(
                re.sub(r"\b_certificates\b", "_moved", path.read_text("utf-8")), "utf-8"
            )
    (tmp_path / "new").write_bytes(pickle.dumps(jc.Certificate(2, 1, 0.1, 3, "", "", None)))
    program = """
import pathlib, pickle, sys
new, held = (pickle.loads(pathlib.Path(name).read_bytes()) for name in sys.argv[1:])
import jaxcode as jc, numpy as np
assert jc.Certificate.__module__.startswith("jaxcode._moved")
assert type(new) is jc.Certificate and new.upper == 2
assert all(type(own) is getattr(jc.solvers, type(own).__name__) for own in held["solvers"])
assert held["status"] is jc.Status.MAX_STEPS
assert type(held["bracket"]) is jc.Bracket and type(held["transport"]) is jc.TransportCertificate
risk = jc.risk(held["fit"].scheme, held["rows"], solver=held["solvers"][0])
np.testing.assert_allclose(risk, held["fit"].risk, rtol=1e-3)
"""
    command = [sys.executable, "-c", program, "new", DATA / "version_0_1.pickle"]
    subprocess.run(command, check=True, cwd=tmp_path, env=os.environ | {"PYTHONPATH": ""})


@pytest.mark.slow
def test_a_transport_certificate_leaves_its_training_rows_out_of_a_pickle(fit):
    certificate = RESULTS["transport"](fit.scheme)
    assert ROWS[0].tobytes() not in pickle.dumps(certificate)
    assert reopened(certificate).upper == certificate.upper
    with pytest.raises(ValueError, match="without its training rows"):
        reopened(certificate).certify(fit.scheme)
    for own in copy.copy(certificate), copy.deepcopy(certificate):
        assert own.certify(fit.scheme).upper == certificate.certify(fit.scheme).upper
