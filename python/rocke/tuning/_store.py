"""Writes the tuning store. The engine reads it."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from rocke import _native
from rocke._files import locked, native_path

_START = b'{"rocke_tuning":'
_HEAD_BYTES = 1 << 20
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"

Place = str | os.PathLike[str] | None  # a Store is a path too


class Store:
    """A file of tuning results; by default the one that the dispatcher reads.

    Records are only ever added, each in one locked write, so processes may share it.
    """

    def __init__(self, path: Place = None) -> None:
        self._active = os.fsdecode(_native.tuning_store_path())
        if path is None and not self._active:
            raise ValueError("there is no tuning store. Name a file, or set ROCKE_TUNING to one.")
        self.path = Path(self._active if path is None else path)

    def __fspath__(self) -> str:
        return str(self.path)

    def read(self) -> _native.TuningStore:
        """Its `.problems`, and `.notes` on the lines that cannot be used."""
        return _native.TuningStore.open(native_path(self.path))

    def check_writable(self) -> None:
        with self._locked():
            pass

    def append(self, record: dict[str, Any]) -> _native.TuningStore:
        """Gives the record as the engine reads it."""
        whole = {"rocke_tuning": _native.TUNING_FORMAT} | record
        text = json.dumps(whole, separators=(",", ":"), allow_nan=False)
        alone = _native.TuningStore(text)
        if alone.notes:
            raise ValueError(f"the store could not read this record back: {alone.notes[0]}.")
        with self._locked() as file:
            # A write that was cut off must not take this record with it.
            file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
            lead = b"" if file.read(1) in (b"", b"\n") else b"\n"
            file.write(lead + text.encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())
        if self._active and self.path.resolve() == Path(self._active).resolve():
            _native.reload_tuning()
        return alone

    @contextmanager
    def _locked(self) -> Iterator[BinaryIO]:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with locked(self.path, os.O_APPEND) as held, open(held, "a+b", closefd=False) as file:
                file.seek(0)
                head = file.read(_HEAD_BYTES).removeprefix(_BYTE_ORDER_MARK).strip()
                if b'"rocke_tuning"' not in head and not _START.startswith(head):
                    raise ValueError(f"{self.path} is not a tuning store. Name another file.")
                yield file
        except OSError as error:
            reason = error.strerror or error
            raise OSError(f"cannot write the tuning store {self.path}: {reason}") from None
