"""Reads a finished kernel where the extension cannot load. The bytes are untrusted."""

import json
import zlib
from collections.abc import Iterator
from typing import Any

from rocke.errors import Error

MAX_BYTES = 64 << 20
_VERSION = 1
_FIELDS = {"format": str, "version": int, "name": str, "arch": str, "text": str}
_UNSIGNED, _BYTES, _TEXT, _MAP = 0, 2, 3, 5  # CBOR's major types


def read_finished(file: bytes, why_no_engine: str) -> tuple[str, str, str]:
    """Its name, target and text."""
    if len(file) > MAX_BYTES:
        raise ValueError(f"the file is over the limit of {MAX_BYTES} bytes.")
    fields: dict[Any, Any] = {}
    try:
        for key, value in _cbor_fields(file) if file and file[0] >> 5 == _MAP else _json(file):
            if key == "format" and value in ("rocke.recipe", "rocke.bundle"):
                raise Error(f"a {value} needs the C++ engine, which cannot load: {why_no_engine}")
            fields[key] = value
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the file is damaged: {error}.") from None
    if fields.get("format") != "rocke.kernel":
        raise ValueError("this is not a rocke kernel. Files of AMD's rocKE cannot be read.")
    if (checksum := fields.pop("crc32", None)) not in (None, _checksum(file[:-4])):
        raise ValueError(f"the file is damaged: its checksum {checksum!r:.24} does not match.")
    if (version := fields.get("version")) != _VERSION:
        raise ValueError(f"the file has format version {version!r:.24}, not {_VERSION}.")
    if {key: type(value) for key, value in fields.items()} != _FIELDS:
        raise ValueError(f"the file is damaged: a kernel has the fields {', '.join(_FIELDS)}.")
    return fields["name"], fields["arch"], fields["text"]


def _checksum(contents: bytes) -> bytes:
    return zlib.crc32(contents).to_bytes(4, "big")


def _json(file: bytes) -> Iterator[tuple[Any, Any]]:
    root = json.loads(file.decode("utf-8-sig"))
    yield from root.items() if isinstance(root, dict) else ()


def _cbor_fields(file: bytes) -> Iterator[tuple[Any, Any]]:
    """A finished kernel is a flat map, so nothing here nests."""
    at = 0

    def take(count: int) -> bytes:
        nonlocal at
        if (at := at + count) > len(file):
            raise ValueError("it is cut short")
        return file[at - count : at]

    def head(*allowed: int) -> tuple[int, int]:
        major, minor = divmod(take(1)[0], 32)
        if major not in allowed or minor > 27:
            raise ValueError("it has an item that no finished kernel has")
        return major, minor if minor < 24 else int.from_bytes(take(1 << (minor - 24)), "big")

    def item() -> int | bytes | str:
        major, number = head(_UNSIGNED, _BYTES, _TEXT)
        if major == _UNSIGNED:
            return number
        return take(number) if major == _BYTES else take(number).decode()

    for _ in range(min(head(_MAP)[1], 23)):
        yield item(), item()
    if at != len(file):
        raise ValueError("bytes follow its end")
