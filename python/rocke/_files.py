"""Saving a file so that nobody meets half of it, and locking one."""

import fcntl
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import rocke
from rocke._fork import delay_fork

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
    if number := rocke._native.try_replace_file(native_path(path), contents):
        raise OSError(number, os.strerror(number), os.fspath(path))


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
