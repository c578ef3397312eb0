"""A bundle's records as a dict, read and written as docs/formats.md describes them."""

import struct
import zlib

_MAGIC = b"\xa4\x66format\x6crocke.bundle\x67version"


def read_records(file):
    index = len(_MAGIC) + 16
    end = index + int.from_bytes(file[index - 8 : index], "big")
    data, records = file[end + 14 :], {}
    for at, name, value, _, _ in struct.iter_unpack(">QIIII", file[index:end]):
        records[data[at : at + name].decode()] = data[at + name : at + name + value]
    return records


def write_records(records, version=2):
    index = data = b""
    for position, (name, value) in enumerate(sorted((k.encode(), v) for k, v in records.items())):
        fields = struct.pack(">QIII", len(data), len(name), len(value), zlib.crc32(value))
        index += fields + struct.pack(">I", zlib.crc32(fields + name, position))
        data += name + value
    parts = (b"\x65index\x5b", index), (b"\x64data\x5b", data)
    return _MAGIC + bytes([version]) + b"".join(a + struct.pack(">Q", len(b)) + b for a, b in parts)
