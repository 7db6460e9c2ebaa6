"""`save` and `load`: one safetensors file, with the structure as JSON metadata."""

import json
import os
import shutil
import tempfile
import zlib
from pathlib import Path

import jax
import numpy as np
import safetensors
import safetensors.numpy

from jaxcode._numerics import require_concrete
from jaxcode._scheme import Scheme, check_scheme
from jaxcode._storage.structure import NeedsTemplate, describe, rebuild

FORMAT_VERSION = 1


def save(scheme: Scheme, path: str | os.PathLike[str]) -> None:
    """Write a scheme to one file. If the write fails, a file that was there stays whole."""
    check_scheme(scheme)
    require_concrete("save", scheme)
    arrays: dict[str, np.ndarray] = {}
    structure = describe(scheme, arrays)
    if not all(np.isfinite(array).all() for array in arrays.values()):
        bad = next(name for name, array in arrays.items() if not np.isfinite(array).all())
        raise ValueError(f"{bad} is not finite, so the scheme was not saved")
    try:  # Pytrees that JAX has stacked or mapped over were never checked, and may not load.
        rebuild(structure, arrays, scheme)
    except ValueError as error:
        raise ValueError(f"the scheme is not valid, so it was not saved: {error}") from error
    header = {"version": FORMAT_VERSION, "scheme": structure, "crc32": _checksum(structure, arrays)}
    content = safetensors.numpy.save(arrays, {"jaxcode": json.dumps(header)})

    target = Path(path).expanduser().resolve()
    if target.is_dir() or not target.parent.is_dir():
        raise ValueError(f"cannot save to {path}: it must name a file in a folder that exists")
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".jaxcode-") as folder:
        draft = Path(folder, "draft")
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        os.replace(draft, target)


def load(path: str | os.PathLike[str], *, like: Scheme | None = None) -> Scheme:
    """Read a scheme that `save` wrote. Nothing in the file is ever run or imported.

    Args:
        path: the file.
        like: for a scheme around your own function, one built around the same function. It gives
            the code; every number comes from the file.
    """
    if like is not None:
        check_scheme(like)
    source = Path(path).expanduser()
    if source.is_dir():
        raise ValueError(f"{path} is a folder, not a jaxcode file")
    try:
        with safetensors.safe_open(source, "numpy") as file:
            text = (file.metadata() or {}).get("jaxcode")
            if text is None:
                raise ValueError(f"{path} is a safetensors file, but not a jaxcode one")
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated, or is not a jaxcode file ({error})") from error

    try:
        header = json.loads(text)
        if not header["version"] > FORMAT_VERSION:
            if header["crc32"] != _checksum(header["scheme"], arrays):
                raise ValueError("its checksum does not match")
            # With x64 off, float64 arrays would be narrowed here, and lost if saved again.
            with jax.enable_x64(True):
                scheme = rebuild(header["scheme"], jax.device_put(arrays), like)
            check_scheme(scheme)
            return scheme
    except NeedsTemplate as error:
        raise ValueError(f"cannot load {path}: {error}") from None
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: {error}") from error
    raise ValueError(
        f"{path} has format {header['version']}, from a newer jaxcode; "
        f"this one reads up to format {FORMAT_VERSION}, so upgrade it"
    )


def _checksum(structure: object, arrays: dict[str, np.ndarray]) -> int:
    total = zlib.crc32(json.dumps(structure, sort_keys=True).encode())
    for name in sorted(arrays):
        total = zlib.crc32(arrays[name].tobytes(), total)
    return total
