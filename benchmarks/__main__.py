"""Run the benchmarks: `python -m benchmarks [PART ...]`."""

import argparse
import dataclasses
import json
import sys
from pathlib import Path

from benchmarks import (
    accelerator,
    certificates,
    classical,
    compression,
    coverage,
    curves,
    data,
    dictionaries,
    fields,
    first_calls,
    harness,
    learning_coverage,
    learning_jobs,
    neural,
    outliers,
    pipelines,
    searches,
    sparse,
    streams,
    tables,
    theory,
    transport,
)
from benchmarks.gauntlet import report

# A part takes the training and test images, and yields rows.
MODULES = (
    neural,
    fields,
    classical,
    dictionaries,
    compression,
    first_calls,
    searches,
    learning_jobs,
    outliers,
    curves,
    pipelines,
    tables,
    sparse,
    streams,
    accelerator,
    theory,
    transport,
    certificates,
    coverage,
    learning_coverage,
    report,
)
PARTS = {name: part for module in MODULES for name, part in module.PARTS.items()}


def main(arguments: list[str] | None = None) -> int:
    """Run the named parts, and return 1 if any result was wrong."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"any of: {', '.join(PARTS)}")
    add("--quick", action="store_true", help="check results on small inputs; times mean nothing")
    add("--once", action="store_true", help="time each side once, not at least three times")
    add("--fashion-mnist", type=Path, default=data.DEBIAN_FOLDER, metavar="FOLDER")
    add("--output", type=Path, default=harness.Settings.output, metavar="FOLDER")
    options = parser.parse_args(arguments)
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no part is named {', '.join(unknown)}; the parts are {', '.join(PARTS)}")
    harness.Settings.quick, harness.Settings.output = options.quick, options.output
    harness.Settings.once = options.once
    try:
        train, test = (
            data.large_digits() if options.quick else data.fashion_mnist(options.fashion_mnist)
        )
        options.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.exit(2, f"{error}\n")

    environment, rows = harness.environment() | {"quick": options.quick, "once": options.once}, []
    print(environment, harness.table([]), sep="\n", flush=True)
    for name in options.parts or PARTS:
        for row in PARTS[name](train, test):
            print(harness.table([row]).splitlines()[-1], flush=True)
            derived = {"ratio": row.ratio, "cold_ratio": row.cold_ratio, "failed": row.failed}
            rows.append(dataclasses.asdict(row) | derived)
            report = json.dumps(environment | {"rows": rows}, indent=1, default=float)
            (options.output / "results.json").write_text(report)
    if failed := [row["job"] for row in rows if row["failed"]]:
        print("Wrong results:", *failed, sep="\n  ", file=sys.stderr)
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
