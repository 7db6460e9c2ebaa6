"""JAX's persistent cache of compiled programs, set up for jaxcode's many small ones."""

from __future__ import annotations

import os
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache


def enable_cache(path: str | os.PathLike[str] | None = None) -> Path:
    """Keep compiled programs on disk, so that later processes need not compile them again.

    This turns on JAX's own cache, for all of the process's programs. It keeps even those that
    compile quickly, which JAX would leave out. The folder may be deleted at any time, and is never
    pruned. JAX runs what it finds there, so nobody whom you do not trust may write to it.

    Args:
        path: the folder, which is made if need be. By default it is the one that JAX already has,
            or else `jaxcode` in `$XDG_CACHE_HOME` or `~/.cache`.

    Returns:
        The folder.

    Raises:
        OSError: if the folder cannot be made or written to. No setting is changed then.
    """
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "jaxcode")
    present = jax.config.values["jax_compilation_cache_dir"]
    folder = Path(path or present or usual).expanduser()
    if path or not present:  # JAX's own may be a URL, which is not ours to make.
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if not os.access(folder, os.W_OK | os.X_OK):
            raise PermissionError(f"cannot keep a cache in {folder}: it is not a writable folder")
        jax.config.update("jax_compilation_cache_dir", str(folder.resolve()))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # JAX decides once whether it has a cache, and may have compiled something already.
    compilation_cache.reset_cache()
    return folder
