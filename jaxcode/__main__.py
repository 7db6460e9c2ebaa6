"""The `jaxcode` command: learn a scheme, measure it on held-out rows, and certify it."""

import argparse
import contextlib
import io
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np

import jaxcode as jc
from jaxcode._arguments import probability, whole
from jaxcode._learning.models.quantizer import METHODS, checked_effort
from jaxcode._learning.quantizers.effort import EFFORTS
from jaxcode._rows import Rows, require_finite, rows_at
from jaxcode._storage.files import serialised
from jaxcode._storage.writing import writable_target, write_files
from jaxcode.sets._domain import require_inside

_MOST_HELD_OUT = 2**15  # For a quantizer, whose data may be huge.
_NO_CERTIFICATE = (
    "none, because no range was declared. Without one a rare row could have any error, and the "
    "rows seen cannot rule that out. Pass --range LOW HIGH if you know it in advance."
)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="jaxcode",
        description="Learn a neural coding scheme on four fifths of the rows, then measure it "
        "beside PCA and certify it on the other fifth. With --bytes, learn a quantizer.",
    )
    # Before Python 3.13, argparse takes -1e3 for an option.
    parser._negative_number_matcher = re.compile(r"-\.?\d")
    add = parser.add_argument
    add("data", nargs="?", type=Path, metavar="DATA.npy", help="your rows (default: UCI digits)")
    add("-k", "--k", type=int, help="the length of a code (default: 8, or half a row if less)")
    add("--bytes", type=int, metavar="N", help="learn a quantizer with N bytes a row instead")
    add("--method", choices=METHODS, help="the quantizer's (default: the best on rows set aside)")
    add("--effort", choices=EFFORTS, help="the quantizer's (default: balanced)")
    add("--packed", type=Path, metavar="FILE.npy", help="write every row's bytes to this file")
    add("--index", type=Path, metavar="FILE", help="write the scheme and those bytes as one file")
    add(
        "--range",
        nargs=2,
        type=float,
        metavar=("LOW", "HIGH"),
        help="bounds on every entry, known in advance",
    )
    add("--save", type=Path, metavar="FILE", help="write the scheme to this file")
    add("--force", action="store_true", help="let --save, --packed and --index overwrite files")
    add("--delta", type=float, default=0.05, help="the certificate's chance of failing (0.05)")
    add("--seed", type=int, default=0, help="for the split and for training (default: 0)")
    return parser


def _read(path: Path) -> np.ndarray:
    try:
        array = np.lib.format.open_memmap(path, "r")
    except ValueError as error:
        raise ValueError(f"{path} is not a whole .npy file of numbers ({error})") from error
    return Rows.of(array, str(path)).values


def _run(options: argparse.Namespace) -> None:
    if options.data is None:
        name = "UCI digits (Alpaydin and Kaynak, CC BY 4.0)"
        rows = np.asarray(jc.datasets.digits())
        ends = options.range or (0, 1)
    else:
        name = str(options.data)
        rows = _read(options.data)
        ends = options.range
    width = rows[0].size
    delta = probability("delta", options.delta)
    seed = whole("seed", options.seed, 0)
    held = max(1, len(rows) // 5)
    if options.bytes is None:
        k = _code_length(options, width, len(rows) - held)
    else:
        held = min(held, _MOST_HELD_OUT)
        _check_quantizer(options, width, len(rows) - held)
    _check_targets(options)
    require_finite(Rows(rows, name=name))
    domain = None if ends is None else jc.sets.Box(width, *ends)
    if domain is not None:
        require_inside(domain, Rows(rows, name=name))

    with contextlib.suppress(OSError):  # With no cache, it is only slower.
        jc.enable_cache()
    order = np.random.default_rng(seed).permutation(len(rows))
    # A quantizer learns from a sample, so a large file need not be read into memory.
    end = None if options.bytes is None else held + EFFORTS[options.effort or "balanced"].rows
    train, test = (rows_at(rows, np.sort(own)) for own in (order[held:end], order[:held]))
    print(f"{name}: rows of shape {rows.shape[1:]}, {len(train):,} to train on, {held:,} held out")
    if options.bytes is None:
        scheme = jc.autodecoder(train, k, key=seed, domain=domain).scheme
    else:
        settings = {"method": options.method, "effort": options.effort or "balanced"}
        scheme = jc.quantizer(train, options.bytes, key=seed, domain=domain, **settings).scheme
    if options.save is not None or options.index is not None:
        _write(options, scheme, rows)
    if options.bytes is None:
        print(f"held-out error at k = {k}")
        print(f"  jaxcode  {float(jc.risk(scheme, test)):.4g}")
        print(f"  PCA      {float(jc.risk(jc.pca(train, k).scheme, test)):.4g}")
    else:
        _report_quantizer(scheme, options.bytes, rows, test)
    print("certificate:", jc.certify(scheme, test, delta=delta) if domain else _NO_CERTIFICATE)


def _code_length(options: argparse.Namespace, width: int, count: int) -> int:
    if options.packed or options.index or options.method or options.effort:
        raise ValueError(
            "--index, --packed, --method and --effort are for a quantizer; pass --bytes too"
        )
    k = max(1, min(8, width // 2)) if options.k is None else whole("k", options.k)
    if k > min(width, count):
        raise ValueError(
            f"k = {k} needs at least that many entries in a row and rows to train on, "
            f"but there are {width} and {count}"
        )
    return k


def _check_quantizer(options: argparse.Namespace, width: int, count: int) -> None:
    if options.k is not None:
        raise ValueError("-k is for a neural scheme and --bytes for a quantizer; pass one of them")
    if count < 1:
        raise ValueError("one row is too few to train on some and hold out others")
    if (options.packed or options.index) and options.data is None:
        flag = "--packed" if options.packed else "--index"
        raise ValueError(f"{flag} names the file to write, and needs a DATA.npy with rows to pack")
    if options.packed is not None and options.save is None:
        raise ValueError("the packed rows are of no use without their scheme; pass --save too")
    checked_effort(
        whole("--bytes", options.bytes), options.method, options.effort or "balanced", width
    )


def _check_targets(options: argparse.Namespace) -> None:
    given = {"--save": options.save, "--packed": options.packed, "--index": options.index}
    outputs = {flag: path for flag, path in given.items() if path is not None}
    taken = {} if options.data is None else {_identity(options.data): f"the data in {options.data}"}
    for flag, path in outputs.items():
        if (file := _identity(writable_target(path))) in taken:
            raise ValueError(f"{flag} would overwrite {taken[file]}")
        taken[file] = f"the file of {flag}"
    for flag, path in outputs.items():
        if os.path.lexists(path.expanduser()) and not options.force:
            raise ValueError(f"{path} exists; pass --force to let {flag} overwrite it")


def _identity(path: Path) -> tuple[int, int] | Path:
    """What all the names of one file share. The path of a file to come must be resolved."""
    return (path.stat().st_dev, path.stat().st_ino) if path.exists() else path


def _write(options: argparse.Namespace, scheme: jc.Scheme, rows: np.ndarray) -> None:
    """The scheme and the bytes are written as one, since bytes mean nothing to another scheme."""
    contents = {} if options.save is None else {options.save: serialised(scheme)}
    packed = jc.compress(scheme, rows) if options.packed or options.index else None
    if options.packed is not None:
        np.save(buffer := io.BytesIO(), np.asarray(packed))
        contents[options.packed] = buffer.getvalue()
    if options.index is not None:
        contents[options.index] = serialised(jc.Index(scheme, packed))
    _check_targets(options)  # A file may have appeared during training.
    write_files(contents)
    if options.save is not None:
        print(f"saved the scheme to {options.save}")
    if options.index is not None:
        print(f"wrote an index of all {len(rows):,} rows to {options.index}")
    if options.packed is not None:
        print(f"wrote the bytes of all {len(rows):,} rows to {options.packed}")


def _report_quantizer(scheme: jc.Scheme, nbytes: int, rows: np.ndarray, test: np.ndarray) -> None:
    error = float(jc.risk(scheme, test))
    variance = np.var(test, 0, dtype=float).sum()
    share = f", {error / variance:.1%} of the variance" if variance else ""
    raw = rows[0].size * rows.itemsize
    total = len(rows) * nbytes + sum(leaf.nbytes for leaf in jax.tree.leaves(scheme.decoder))
    print(f"learned {scheme.decoder}")
    print(f"held-out error  {error:.4g}{share}")
    print(f"bytes per row   {nbytes:,} in place of {raw:,}, a ratio of {raw / nbytes:.3g}")
    print(f"bytes in all    {total:,} with the weights, in place of {rows.nbytes:,}")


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
