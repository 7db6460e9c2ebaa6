"""Run the benchmarks: `python -m benchmarks [PART ...]`."""

import argparse
import dataclasses
import json
from pathlib import Path

from benchmarks import (
    certificates,
    classical,
    coverage,
    data,
    harness,
    neural,
    pipelines,
    theory,
    transport,
)

# A part takes the training and test images, and yields rows.
MODULES = neural, classical, pipelines, theory, transport, certificates, coverage
PARTS = {name: part for module in MODULES for name, part in module.PARTS.items()}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of: {', '.join(PARTS)}")
    parser.add_argument("--fashion-mnist", type=Path, default=data.DEBIAN_FOLDER, metavar="FOLDER")
    parser.add_argument("--json", type=Path, default=Path("benchmarks/results.json"))
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no part is named {', '.join(unknown)}; the parts are {', '.join(PARTS)}")
    try:
        train, test = (data.fashion_mnist(options.fashion_mnist, p) for p in ("train", "t10k"))
    except FileNotFoundError as error:
        parser.exit(2, f"{error}\n")

    environment, rows = harness.environment(), []
    print(environment, harness.table([]), sep="\n", flush=True)
    for name in options.parts or PARTS:
        for row in PARTS[name](train, test):
            print(harness.table([row]).splitlines()[-1], flush=True)
            rows.append(dataclasses.asdict(row) | {"ratio": row.ratio})
            options.json.write_text(json.dumps(environment | {"rows": rows}, indent=1))


if __name__ == "__main__":
    main()
