"""Writing files so that a failure leaves the old ones as they were."""

import contextlib
import os
import shutil
import stat
import tempfile
from collections.abc import Mapping
from pathlib import Path


def writable_target(path: str | os.PathLike[str]) -> Path:
    """Where a path leads through any links. It must be a regular file, or a place for a new one."""
    given = Path(path).expanduser()
    target = Path(os.path.realpath(given))
    if not target.parent.is_dir():
        raise ValueError(
            f"cannot save to {path}: it must name a file in a writable folder that exists"
        )
    with contextlib.suppress(FileNotFoundError):
        if not stat.S_ISREG(given.stat().st_mode):
            raise ValueError(
                f"cannot save to {path}: it is a folder, a pipe, a device or a socket, "
                "and only a regular file is replaced"
            )
    if not os.access(target.parent, os.W_OK | os.X_OK):
        raise PermissionError(f"cannot save to {path}: {target.parent} is not a writable folder")
    return target


def write_files(contents: Mapping[Path, bytes]) -> None:
    """Create or replace all of these files or, after any exception, none of them.

    Each is written in full beside its target before the first is renamed, and the last rename
    settles the matter. Until then the other old files are kept as copies, so put the largest last.
    """
    with contextlib.ExitStack() as cleanup:
        drafts = {}
        for path, content in contents.items():
            target = writable_target(path)
            folder = tempfile.mkdtemp(dir=target.parent, prefix=".jaxcode-")
            cleanup.callback(shutil.rmtree, folder)
            drafts[target] = Path(folder, "new")
            _write_draft(drafts[target], content, target)
        *earlier, last = drafts
        for target in filter(Path.exists, earlier):
            shutil.copy2(target, drafts[target].with_name("old"))
        try:
            for target, draft in drafts.items():
                os.replace(draft, target)
        finally:
            if drafts[last].exists():
                # If an old file cannot be put back, its copy stays, and the error says where.
                folders = cleanup.pop_all()
                for target in earlier:
                    _undo(drafts[target], target)
                folders.close()


def _write_draft(draft: Path, content: bytes, target: Path) -> None:
    with draft.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    if target.exists():
        shutil.copymode(target, draft)


def _undo(draft: Path, target: Path) -> None:
    if draft.exists():
        return
    if (old := draft.with_name("old")).exists():
        os.replace(old, target)
    else:
        target.unlink()
