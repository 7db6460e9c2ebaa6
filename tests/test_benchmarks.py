"""The benchmark harness's bookkeeping. Nothing here depends on a time."""

import json

import pytest

from benchmarks import __main__ as command
from benchmarks import data, device_report, harness


def test_a_race_reports_missing_peers_and_higher_errors(monkeypatch):
    monkeypatch.setattr(harness.jax, "clear_caches", lambda: None)
    peers = {"better": lambda: 1.0, "equal": lambda: 1.999, "absent": None}
    rows = harness.race("job", lambda: 2.0, peers, float)
    assert [row.note for row in rows] == ["jaxcode's error is higher", "", "peer not installed"]
    assert rows[2].ratio is None
    assert [row.failed for row in rows] == [True, False, False]
    assert "| 0.5 | 3 |" in harness.table([harness.Row("job", time=2, first_call=12, peer_time=6)])


def test_a_peer_gets_its_cheapest_setting():
    def error(rate, steps):
        return abs(rate - 2) + 10 / steps

    assert harness.cheapest(error, [1, 2, 3], [1, 10, 100], goal=1) == (2, 10)
    assert harness.cheapest(error, [1, 2, 3], [1, 10, 100], goal=0) == (2, 100)


def test_missing_data_says_how_to_get_it(tmp_path):
    with pytest.raises(FileNotFoundError, match="apt-get install dataset-fashion-mnist"):
        data.fashion_mnist(tmp_path)


@pytest.mark.parametrize(
    ("error", "holds", "status"), [(1, True, 0), (1, False, 1), ("nan", True, 1)]
)
def test_a_wrong_result_fails_the_run(error, holds, status, tmp_path, monkeypatch):
    monkeypatch.setattr(harness, "Settings", type("Settings", (harness.Settings,), {}))
    row = harness.Row("job", error=float(error), holds=holds)
    monkeypatch.setattr(command, "PARTS", {"part": lambda train, test: [row]})
    assert command.main(["--quick", "--output", str(tmp_path)]) == status
    assert json.loads((tmp_path / "results.json").read_text())["rows"][0]["failed"] == status


def test_a_devices_report_bears_its_name_and_shows_a_failure(tmp_path, monkeypatch):
    def run(*arguments):
        if arguments[0] == "-c":
            return 0, ["- device: Some GPU/80"]
        return (1, ["| nmf | 1 |", "MISS nmf/parts"]) if "--slice" in arguments else (0, ["| a |"])

    monkeypatch.setattr(device_report, "_run", run)
    assert device_report.main(["pca", "--output", str(tmp_path)]) == 1
    report = (tmp_path / "some-gpu-80" / "report.md").read_text()
    assert report.startswith("# jaxcode on Some GPU/80") and "- MISS nmf/parts" in report
    assert report.index("**Failed**") < report.index("Benchmark: pca") < report.index("Passed")
    assert set(device_report.PARTS.split()) <= set(command.PARTS)
