"""Writing files so that a failure leaves no half of one."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def check_writable(path: Path) -> None:
    """Raises ValueError now if `replacing` would fail later for want of a place, or do harm."""
    if path.is_dir():
        raise ValueError(f"cannot write {path}: it is a folder")
    if path.is_symlink():
        raise ValueError(f"cannot write {path}: it is a link; name the file that it points to")
    if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
        raise ValueError(f"cannot write {path}: it is not a plain, writable file")
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise ValueError(f"cannot write {path}: {path.parent} is not a writable folder")


def copy_permissions(old: Path, new: Path) -> None:
    """Gives `new` the mode of `old`, if that exists, and its owners where we may."""
    if old.exists():
        with suppress(PermissionError):
            os.chown(new, old.stat().st_uid, old.stat().st_gid)
        shutil.copymode(old, new)


def replace(draft: Path, path: Path) -> None:
    """Moves a file into place once it is on the disk."""
    with draft.open("rb") as file:
        os.fsync(file.fileno())
    copy_permissions(path, draft)
    draft.replace(path)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a temporary path with the same suffix, which becomes `path` if the block succeeds."""
    temporary = path.with_name(f".{path.stem}.{os.getpid()}{path.suffix}")
    try:
        yield temporary
        replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)
