"""Saving a file so that nobody meets half of it, and locking one."""

import errno
import fcntl
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rocke._fork import delay_fork

_MOST_LINKS = 40
# The folder is read-only or sticky, or the file is a mount point.
_FORBIDS_RENAMING = (errno.EACCES, errno.EPERM, errno.EROFS, errno.EBUSY)

_lock_descriptors: set[int] = set()


def as_utf8(name: str) -> str:
    """A file's name as text that can be stored and printed: a byte that is not UTF-8 is \\xNN."""
    return name if name.isascii() else re.sub("[\ud800-\udfff]", _escape, name)


def shown(name: str | os.PathLike[str]) -> str:
    """As as_utf8, and with no character that would break a line or steer a terminal."""
    return re.sub(r"[\0-\x08\n-\x1f\x7f]", _escape, as_utf8(os.fspath(name)))


def _escape(found: re.Match[str]) -> str:
    return f"\\x{ord(found[0]) & 0xFF:02x}"


def native_path(path: str | os.PathLike[str]) -> bytes:
    """For the engine, which would take a zero byte for the name's end."""
    if b"\0" in (name := os.fsencode(path)):
        raise ValueError(f"a file's name cannot hold a zero byte, but {shown(path)} does.")
    return name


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


@contextmanager
def locked(path: Path, flags: int = 0, mode: int = 0o666) -> Iterator[int]:
    """A descriptor of the file, made if need be, which no other thread or process has locked."""
    with delay_fork():
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | flags, mode)
        _lock_descriptors.add(descriptor)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield descriptor
    finally:
        with delay_fork():
            if descriptor in _lock_descriptors:
                _lock_descriptors.remove(descriptor)
                os.close(descriptor)


def _drop_inherited_locks() -> None:
    """A lock lasts until every copy of its descriptor is closed, and a fork makes copies."""
    while _lock_descriptors:
        os.close(_lock_descriptors.pop())


os.register_at_fork(after_in_child=_drop_inherited_locks)
