"""The `jaxcode` command: learn a scheme, compare it with PCA, and certify it."""

import argparse
import contextlib
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import jaxcode as jc
from jaxcode._arguments import probability, whole
from jaxcode._rows import Rows, as_rows, require_finite, row_width
from jaxcode._storage.files import writable_target
from jaxcode.sets._domain import require_inside

_NO_CERTIFICATE = (
    "none, because no range was declared. Without one a rare row could have any error, and the "
    "rows seen cannot rule that out. Pass --range LOW HIGH if you know it in advance."
)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="jaxcode",
        description="Learn a neural coding scheme on four fifths of the rows, then measure it "
        "beside PCA and certify it on the other fifth.",
    )
    # Before Python 3.13, argparse takes -1e3 for an option.
    parser._negative_number_matcher = re.compile(r"-\.?\d")
    add = parser.add_argument
    add("data", nargs="?", type=Path, metavar="DATA.npy", help="your rows (default: UCI digits)")
    add("-k", "--k", type=int, help="the length of a code (default: 8, or half a row if less)")
    add("--range", nargs=2, type=float, metavar=("LOW", "HIGH"), help="bounds on every entry")
    add("--save", type=Path, metavar="FILE", help="write the scheme to this file")
    add("--delta", type=float, default=0.05, help="the certificate's chance of failing (0.05)")
    add("--seed", type=int, default=0, help="for the split and for training (default: 0)")
    return parser


def _read(path: Path) -> Rows:
    try:
        array = np.lib.format.open_memmap(path, "r")
    except ValueError as error:
        raise ValueError(f"{path} is not a whole .npy file of numbers ({error})") from error
    return as_rows(array, str(path))


def _run(options: argparse.Namespace) -> None:
    if options.data is None:
        name = "UCI digits (Alpaydin and Kaynak, CC BY 4.0)"
        rows = as_rows(jc.datasets.digits())
        ends = options.range or (0, 1)
    else:
        name = str(options.data)
        rows = _read(options.data)
        ends = options.range
    width = row_width(rows)
    k = max(1, min(8, width // 2)) if options.k is None else whole("k", options.k)
    delta = probability("delta", options.delta)
    seed = whole("seed", options.seed, 0)
    held = max(1, len(rows) // 5)
    if k > min(width, len(rows) - held):
        raise ValueError(
            f"k = {k} needs at least that many entries in a row and rows to train on, "
            f"but there are {width} and {len(rows) - held}"
        )
    if options.save is not None:
        target = writable_target(options.save)
        if options.data is not None and target == options.data.resolve():
            raise ValueError(f"--save would overwrite the data in {options.data}")
    require_finite(rows, name)
    domain = None if ends is None else jc.sets.Box(width, *ends)
    if domain is not None:
        require_inside(domain, rows, name)

    with contextlib.suppress(OSError):  # With no cache, it is only slower.
        jc.enable_cache()
    order = np.random.default_rng(seed).permutation(len(rows))
    train, test = rows[np.sort(order[held:])], rows[np.sort(order[:held])]
    print(f"{name}: rows of shape {rows.shape[1:]}, {len(train):,} to train on, {held:,} held out")
    scheme = jc.autodecoder(train, k, key=seed, domain=domain).scheme
    if options.save is not None:
        jc.save(scheme, options.save)
        print(f"saved the scheme to {options.save}")
    print(f"held-out error at k = {k}")
    print(f"  jaxcode  {float(jc.risk(scheme, test)):.4g}")
    print(f"  PCA      {float(jc.risk(jc.pca(train, k).scheme, test)):.4g}")
    print("certificate:", jc.certify(scheme, test, delta=delta) if domain else _NO_CERTIFICATE)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    options = _parser().parse_args(arguments)
    try:
        _run(options)
    except (OSError, ValueError) as error:
        print(f"jaxcode: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
