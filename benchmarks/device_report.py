"""Check and time jaxcode on this machine's device: `python -m benchmarks.device_report`."""

import argparse
import re
import subprocess
import sys
from pathlib import Path

from benchmarks import harness

SLICE = 48
PARTS = (
    "main_jobs kmeans product_rate pca nmf sparse quantizer encoding one_row training distances "
    "sinkhorn"
)
# Each runs in a process of its own, since JAX takes most of a GPU's memory and keeps it.
_DESCRIBE = """
from benchmarks import harness
for name, value in harness.environment().items():
    print(f"- {name}: {value}")
"""


def _run(*arguments: str) -> tuple[int, list[str]]:
    """Python's exit status and lines, which are also shown as they come."""
    lines = []
    with subprocess.Popen(
        [sys.executable, *arguments], stdout=subprocess.PIPE, encoding="utf-8"
    ) as process:
        for line in process.stdout:
            print(line, end="", flush=True)
            lines.append(line.rstrip())
    return process.returncode, lines


def main(arguments: list[str] | None = None) -> int:
    """Write the report, and return 1 if anything in it failed."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.device_report")
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"benchmarks to run, in place of: {PARTS}")
    add("--quick", action="store_true", help="a few small problems, whose times mean nothing")
    add("--fashion-mnist", metavar="FOLDER", help="as for the benchmarks")
    add("--output", type=Path, default=harness.Settings.output, metavar="FOLDER")
    options = parser.parse_args(arguments)

    status, facts = _run("-c", _DESCRIBE)
    if status:
        return 1
    name = facts[0].removeprefix("- device: ")
    folder = options.output / re.sub(r"\W+", "-", name).lower()
    folder.mkdir(parents=True, exist_ok=True)
    flags = ["--quick"] if options.quick else []
    flags += ["--fashion-mnist", options.fashion_mnist] if options.fashion_mnist else []
    problems = [
        "--slice",
        str(1 if options.quick else SLICE),
        "--output",
        str(folder / "gauntlet.json"),
    ]
    runs = {"A slice of the gauntlet": ["benchmarks.gauntlet", *problems]} | {
        f"Benchmark: {part}": ["benchmarks", part, *flags, "--output", str(folder / part)]
        for part in options.parts or PARTS.split()
    }

    report, failures = [f"# jaxcode on {name}", "", *facts], 0
    for title, command in runs.items():
        status, lines = _run("-m", *command)
        failures += bool(status)
        verdict = f"**Failed**, with the exit status {status}." if status else "Passed."
        table = [line for line in lines if line.startswith("|")]
        missed = {f"- {line}": None for line in lines if line.startswith(("MISS", "not run"))}
        report += ["", f"## {title}", "", verdict, "", *table, *([""] if missed else []), *missed]
        (folder / "report.md").write_text("\n".join(report) + "\n", "utf-8")
    print(f"Wrote {folder / 'report.md'}")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
