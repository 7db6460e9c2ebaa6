"""The gauntlet: that its judge catches wrong answers, that its references are right, a slice."""

import json
import types

import numpy as np
import pytest
from scipy import optimize

import jaxcode as jc
from benchmarks.gauntlet import __main__ as command
from benchmarks.gauntlet import (
    catalogue,
    judge,
    learners,
    linear,
    networks,
    optima,
    report,
    transport,
)
from benchmarks.gauntlet.atoms import atoms_and_rows
from benchmarks.gauntlet.membership import strays
from benchmarks.gauntlet.models import MODELS
from benchmarks.gauntlet.problem import Problem, require

PROBLEMS = catalogue.problems()
SLICE = 12


def named(name):
    (problem,) = [problem for problem in PROBLEMS if problem.name == name]
    return problem


@pytest.mark.slow
@pytest.mark.parametrize("problem", catalogue.seeded_slice(PROBLEMS, SLICE), ids=lambda p: p.name)
def test_a_seeded_slice(problem):
    outcome = problem.run()
    if outcome.status == "not run":
        pytest.skip(outcome.notes[0])
    assert outcome.status == "ok", outcome


@pytest.mark.slow
def test_searches_cross_the_plateaus_of_a_trained_network():
    outcome = named("network/from-zero/cancer-scaled").run()
    assert outcome.status == "ok", outcome


def test_the_catalogue_is_wide_and_can_be_divided():
    assert len({problem.name for problem in PROBLEMS}) == len(PROBLEMS) >= 300
    assert len(MODELS) >= 20
    assert [own for i in (1, 2, 3) for own in catalogue.shard(PROBLEMS, i, 3)] == PROBLEMS
    drawn = catalogue.seeded_slice(PROBLEMS, SLICE)
    assert drawn == catalogue.seeded_slice(PROBLEMS, SLICE)
    assert len({problem.family for problem in drawn}) == SLICE


def judge_answer(monkeypatch, change, understate=1.0, converged=True):
    """The verdict on the optimal codes after `change`, as if `encode` had returned them."""
    atoms, rows = atoms_and_rows("parts", 8)
    scheme = jc.Scheme(jc.sets.NonnegativeBall(8, 100), jc.decoders.Linear(atoms))
    codes = np.float32(change(optima.best_codes(scheme.codebook, atoms, rows)))
    errors = np.sum((np.float32(rows) - codes @ np.float32(atoms)) ** 2, 1)
    answer = types.SimpleNamespace(
        codes=codes, errors=understate * errors, converged=np.full(len(rows), converged)
    )
    monkeypatch.setattr(jc, "encode", lambda *_, **__: answer)
    return linear.against_optimum(scheme, atoms, rows)


def test_the_rounded_optimum_passes_with_little_to_spare(monkeypatch):
    verdict = judge_answer(monkeypatch, lambda codes: codes)
    assert not verdict.missed
    assert verdict.ratio == pytest.approx(1, abs=1e-4)


def test_codes_that_are_slightly_off_miss(monkeypatch):
    verdict = judge_answer(monkeypatch, lambda codes: 1.001 * codes, converged=False)
    assert verdict.missed and not verdict.faults and verdict.ratio < 1.1


def test_one_bad_row_misses_only_if_it_was_called_converged(monkeypatch):
    def spoil(codes):
        codes[5] *= 1.005
        return codes

    assert not judge_answer(monkeypatch, spoil, converged=False).missed
    assert judge_answer(monkeypatch, spoil).faults == ("a polish improves 1 of 128 converged rows",)


def test_untrue_errors_stray_codes_and_nan_miss(monkeypatch):
    assert "untrue" in judge_answer(monkeypatch, lambda codes: codes, understate=0.99).faults[0]
    assert "outside" in judge_answer(monkeypatch, lambda codes: codes - 1e-6).faults[0]
    assert judge_answer(monkeypatch, lambda codes: codes * np.nan, converged=False).missed


@pytest.mark.parametrize("name", linear.CODEBOOKS)
def test_the_optimum_is_a_member_and_a_longer_code_is_not(name):
    atoms, rows = atoms_and_rows("parts", 8)
    codebook = linear.CODEBOOKS[name](8)
    codes = optima.best_codes(codebook, atoms, rows[:4])
    assert not strays(codebook, codes)
    assert strays(codebook, 1e6 * codes)


@pytest.mark.parametrize(
    ("name", "bounds", "constraints"),
    [
        ("tight-ball", None, [("ineq", lambda h: 0.25 - h @ h)]),
        ("tight-nonnegative", [(0, None)] * 8, [("ineq", lambda h: 0.25 - h @ h)]),
        ("box", [(-0.125, 0.75)] * 8, []),
        ("simplex", [(0, None)] * 8, [("eq", lambda h: h.sum() - 1)]),
        ("l1", None, [("ineq", lambda h: 1 - (1 - 2 * np.indices([2] * 8).reshape(8, -1).T) @ h)]),
        ("product", [(0, None)] * 4 + [(-0.5, 0.5)] * 4, [("eq", lambda h: h[:4].sum() - 1)]),
    ],
)
def test_the_optima_agree_with_a_general_solver(name, bounds, constraints):
    atoms, rows = atoms_and_rows("parts", 8)
    rows = 1.5 * rows[:3] - 0.2
    codes = optima.best_codes(linear.CODEBOOKS[name](8), atoms, rows)
    for row, code in zip(rows, codes, strict=True):
        found = optimize.minimize(
            lambda h, row=row: np.sum((h @ atoms - row) ** 2),
            np.full(8, 0.1),
            method="SLSQP",
            bounds=bounds,
            constraints=[{"type": kind, "fun": function} for kind, function in constraints],
            tol=1e-10,
        )
        assert np.sum((code @ atoms - row) ** 2) == pytest.approx(found.fun, rel=1e-5)


def test_a_learner_that_stops_early_or_understates_its_risk_misses(monkeypatch):
    def learn(rows, k, seed):
        fit = jc.pca(rows[:10], k)
        return types.SimpleNamespace(scheme=fit.scheme, risk=fit.risk)

    hasty = learners.Learner(learn, learners.LEARNERS["pca"].peer, seeds=[0])
    monkeypatch.setitem(learners.LEARNERS, "pca", hasty)
    monkeypatch.setattr(learners, "_learned", learners._learned.__wrapped__)
    verdict = named("pca/low-rank/k4").attempt()
    assert verdict.ratio > verdict.margin
    assert "reported risk" in verdict.faults[0]


@pytest.mark.slow
def test_a_search_that_stops_early_misses(monkeypatch):
    encode = jc.encode

    def hasty(*arguments, **options):
        found = encode(*arguments, **options, solver=jc.solvers.QuasiNewton(max_steps=1))
        return found.replace(status=0 * found.status)

    monkeypatch.setattr(jc, "encode", hasty)
    monkeypatch.setattr(networks, "POLISHED_ROWS", 8)
    for name in ("curve-fit/rosenbrock/tight", "network/from-zero/random-tanh"):
        verdict = named(name).attempt()
        assert verdict.ratio > verdict.margin
        assert "a polish improves" in verdict.faults[0]


def test_a_bracket_must_hold_and_be_close():
    missed = lambda *ends: transport.against_exact(jc.Bracket(*ends, True), 1.0).missed  # noqa: E731
    assert not missed(0.99, 1.01, 1.005)
    assert missed(1.001, 1.002, 1.001)
    assert missed(0.5, 2.0, 0.98)


@pytest.mark.parametrize(
    ("attempt", "status", "code"),
    [
        (lambda: judge.Verdict(1.01, 1.02), "ok", 0),
        (lambda: judge.Verdict(1.03, 1.02), "MISS", 1),
        (lambda: judge.Verdict(float("nan"), 1.02), "MISS", 1),
        (lambda: 1 / 0, "MISS", 1),
        (lambda: require("an_absent_peer"), "not run", 0),
    ],
)
@pytest.mark.slow_after_first
def test_the_command_reports_each_outcome(attempt, status, code, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(catalogue, "problems", lambda: [Problem("family", "case", attempt)])
    monkeypatch.setattr("jax.clear_caches", lambda: None)
    assert command.main(["case", "--output", str(tmp_path / "out.json")]) == code
    assert json.loads((tmp_path / "out.json").read_text())["problems"][0]["status"] == status
    printed = capsys.readouterr().out
    assert printed.startswith(f"{status:<7} family/case")
    assert f"{int(status == 'ok')} passed" in printed


@pytest.mark.parametrize("arguments", [["no-such-name"], ["--shard", "0/2"], ["--slice", "0"]])
def test_the_command_refuses_to_run_nothing(arguments):
    with pytest.raises(SystemExit, match="2"):
        command.main(arguments)


@pytest.mark.slow
def test_two_processes_give_every_outcome_in_order():
    problems = catalogue.matching(catalogue.problems(), report.QUICK)
    outcomes = [(outcome.name, outcome.status) for outcome in report.run(problems, jobs=2)]
    assert outcomes == [(problem.name, "ok") for problem in problems]
