"""LLVM's spelling of types, constants and names, and how its flavors differ."""

import re
import struct
from functools import cache

from rocke.core.types import I8, I16, I32, Type, VectorType


def _data_layout(mangling: str, buffer_index: str) -> str:
    pointers = ["p:64:64", *(f"p{i}:{n}:{n}" for i, n in enumerate((64, 32, 32, 64, 32, 32), 1))]
    pointers += ["p7:160:256:256:32", f"p8:128:128{buffer_index}", "p9:192:256:256:32"]
    sizes = (16, 24, 32, 48, 96, 192, 256, 512, 1024, 2048)
    vectors = [f"v{size}:{1 << (size - 1).bit_length()}" for size in sizes]
    return "-".join([f"e{mangling}", *pointers, "i64:64", *vectors, "n32:64-S32-A5-G1-ni:7:8:9"])


_FROM_22 = {
    "data_layout": _data_layout("-m:e", ":128:48"),
    "no_agprs": '"amdgpu-agpr-alloc"="0"',
    "buffer_suffix": "p8.p1",
    "size_cast": "zext",
    "size_type": "i64",
    "fence_tag": "amdgpu-synchronize-as",
    "mark": "since 22: ",
}
FLAVORS = {
    "llvm20": {
        "data_layout": _data_layout("", ""),
        "no_agprs": '"amdgpu-no-agpr"',
        "buffer_suffix": "p1",
        "size_cast": "bitcast",
        "size_type": "i32",
        "fence_tag": "amdgpu-as",
        "mark": "before 22: ",
    },
    "llvm22": _FROM_22,
    "llvm23": _FROM_22,
}

_FLOATS = {"f16": "half", "bf16": "bfloat", "f32": "float", "f64": "double"}


def _address_space(pointer: Type) -> int:
    return {"buffer": 8, "tensormap": 0}.get(pointer.name, 3 if "lds" in pointer.name else 1)


@cache
def spell(given: Type) -> str:
    if not given.is_data:
        space = _address_space(given)
        return f"ptr addrspace({space})" if space else "ptr"
    scalar = _FLOATS.get(given.elem.name) or f"i{given.elem.bits}"
    return scalar if given.count == 1 else f"<{given.count} x {scalar}>"


def mangle(given: Type) -> str:
    if not given.is_data:
        return f"p{_address_space(given)}"
    scalar = given.elem.name if given.is_float else spell(given.elem)
    return scalar if given.count == 1 else f"v{given.count}{scalar}"


def as_words(given: Type) -> Type:
    return {8: I8, 16: I16}.get(given.bits) or VectorType(I32, given.bits // 32)


def constant(given: Type, pattern: int) -> str:
    width = given.elem.bits
    bits = pattern % 2**width
    match given.elem.name:
        case "i1":
            scalar = "true" if bits else "false"
        case "f16" | "bf16":
            scalar = f"0x{'H' if given.elem.name == 'f16' else 'R'}{bits:04X}"
        case "f32" | "f64":
            scalar = f"0x{bits if width == 64 else _widened(bits):016X}"
        case _:
            scalar = str(bits - (bits >> width - 1 << width))
    if given.count == 1:
        return scalar
    return f"splat ({spell(given.elem)} {scalar})" if bits else "zeroinitializer"


def _widened(single: int) -> int:
    """The bits of the double with a float's value. A NaN keeps its payload."""
    if single >> 23 & 0xFF == 0xFF:
        return single >> 31 << 63 | 0x7FF << 52 | (single & 0x7FFFFF) << 29
    (value,) = struct.unpack("<f", single.to_bytes(4, "little"))
    return int.from_bytes(struct.pack("<d", value), "little")


def quote(text: bytes) -> str:
    return '"' + re.sub(rb'[^ -~]|["\\]', lambda c: b"\\%02X" % c[0][0], text).decode() + '"'


def symbol(name: bytes) -> str:
    plain = re.sub(rb"\W", lambda c: b"_%02X" % c[0][0], name).decode()
    return plain if plain.isidentifier() and plain not in ("_", "WARP_SZ") else f"kernel_{plain}"


_CALL = re.compile(r"call (?:nnan )?(.*?) ?(@llvm\.[^(]*)\(")
_LEADING_TYPE = re.compile(r"<[^>]*>|ptr addrspace\(\d+\)|[^ ]+")


def declaration(line: str) -> tuple[str, str] | None:
    """The intrinsic that a line calls, and its declaration."""
    if (call := _CALL.search(line)) is None:
        return None
    types, depth, starts = [], 0, True
    for at in range(call.end(), len(line)):
        if line[at] == ")" and depth == 0:
            break
        if starts and (found := _LEADING_TYPE.match(line, at)):
            types.append(found[0])
            starts = False
        depth += (line[at] in "(<") - (line[at] in ")>")
        starts |= line[at] == "," and depth == 0
    return call[2], f"declare {call[1]} {call[2]}({', '.join(types)})"
