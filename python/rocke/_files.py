"""Saving a file so that neither a failure nor a reader of the old one meets half of it."""

import errno
import os
import stat
from contextlib import suppress
from pathlib import Path

_MOST_LINKS = 40
# The folder is read-only or sticky, or the file is a mount point.
_FORBIDS_RENAMING = (errno.EACCES, errno.EPERM, errno.EROFS, errno.EBUSY)


def replace_file(path: str | os.PathLike[str], contents: bytes) -> None:
    """Writes a new file beside `path` and renames it, as src/support/files.h describes."""
    try:
        if not _replaced(Path(path), contents):
            Path(path).write_bytes(contents)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


def _replaced(path: Path, contents: bytes) -> bool:
    old = path.stat() if path.exists() else None
    # Renaming would get round a file's being read-only.
    if old and not (stat.S_ISREG(old.st_mode) and os.access(path, os.W_OK)):
        return False
    if (name := _name_to_replace(path)) is None:
        return False
    try:
        _write_and_rename(name, old, contents)
    except OSError as error:
        if error.errno in _FORBIDS_RENAMING:
            return False
        raise
    return True


def _name_to_replace(path: Path) -> Path | None:
    """Where the links end. None if one is in /proc, as /dev/stdout's is: that is an open file."""
    for _ in range(_MOST_LINKS + 1):
        if not path.is_symlink():
            return path
        if (folder := path.parent.resolve()).is_relative_to("/proc"):
            break
        path = folder / path.readlink()
    return None


def _write_and_rename(name: Path, old: os.stat_result | None, contents: bytes) -> None:
    partial = name.with_name(f".rocke-{os.urandom(6).hex()}")
    descriptor = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if old else 0o666)
    try:
        with os.fdopen(descriptor, "wb") as file:
            if old:  # as far as this user and this file system allow
                with suppress(OSError):
                    os.fchown(descriptor, -1, old.st_gid)
                with suppress(OSError):
                    os.fchmod(descriptor, old.st_mode & 0o777)
                    os.fchown(descriptor, old.st_uid, -1)
            file.write(contents)
            file.flush()
            try:
                os.fsync(descriptor)
            except OSError as error:
                if error.errno != errno.EINVAL:
                    raise
        partial.replace(name)
    finally:
        partial.unlink(missing_ok=True)
