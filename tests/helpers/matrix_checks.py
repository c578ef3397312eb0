"""The suites of op_checks that multiply matrices. Their inputs make every sum exact."""

from functools import cache

import ml_dtypes
import numpy as np

from rocke.core.ir import F32, I32, VectorType
from rocke.core.types import parse_type

_OTHER_FP8 = {"fp8e4m3": "bf8e5m2", "fp8e4m3fnuz": "bf8e5m2fnuz"}
_FORMATS = ("float8_e4m3fn", "float8_e5m2", "float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn")


@cache
def _places(layout):
    at = [[layout.at(t, s) for s in range(layout.slot_count)] for t in range(layout.thread_count)]
    return tuple(np.moveaxis(np.array(at), -1, 0))


def _held(k, matrix, layout, element):
    return k.load(VectorType(parse_type(element), layout.slot_count), matrix[_places(layout)])


def atoms(k):
    for atom in k.target.atoms:
        if atom.b is None:
            continue
        most = 127 if atom.input == "i8" else 4
        a, b = (k.random.integers(-most, most + 1, (rows, atom.k)) for rows in (atom.m, atom.n))
        c = k.random.integers(-99, 99, (atom.m, atom.n))
        for other in {atom.input: None, _OTHER_FP8.get(atom.input, atom.input): None}:
            operands = _held(k, a, atom.a, atom.input), _held(k, b, atom.b, other)
            extra = ()
            if atom.scaled:
                operands = [k.b.bitcast(each, VectorType(I32, 8)) for each in operands]
                extra = (127, 127, *(int(kind == "bf8e5m2") for kind in (atom.input, other)), 0, 0)
            product = k.b.mma(atom, *operands, _held(k, c, atom.c, atom.accumulator), *extra)
            k.expect(
                f"{atom.op_id} of {atom.input} and {other}", product, (a @ b.T + c)[_places(atom.c)]
            )


def _packed(k, matrix, form):
    """Lane l holds 32 elements of row l % side. Those of 8 bits are two runs, half a row apart."""
    side, depth = matrix.shape
    codes = matrix.astype(getattr(ml_dtypes, _FORMATS[form])).view(np.uint8)
    lane, slot, width = np.arange(64)[:, None], np.arange(32), int(_FORMATS[form][5])
    along = lane // side * 32 + slot
    if width == 8:
        along = lane // side * 16 + slot % 16 + slot // 16 * depth // 2
    bits = np.unpackbits(codes[lane % side, along][..., None], -1, width, "little")
    words = np.packbits(bits.reshape(64, -1), -1, "little").view(np.int32)
    return k.load(VectorType(I32, width), words)


def scaled_atoms(k):
    if not k.has("mfma_scaled"):
        return NotImplemented
    lane = np.arange(64)
    for side, depth in ((16, 128), (32, 64)):
        sums = next(atom.c for atom in k.target.atoms if atom.m == side)
        for forms in ((0, 1), (2, 3), (4, 4), (1, 4)):
            operands, scales, scaled, chosen = [], [], [], k.random.integers(0, 4, 2)
            for form, byte in zip(forms, chosen):
                matrix = k.random.choice([0, 1, -1, 2, 3, -0.5], (side, depth))
                powers = k.random.integers(-1, 2, (side, depth // 32, 4))
                word = (powers + 127).astype(np.uint8).view(np.int32)[lane % side, lane // side]
                operands.append(_packed(k, matrix, form))
                scales.append(k.load(I32, word))
                scaled.append(matrix * np.repeat(2.0 ** powers[..., byte], 32, 1))
            name, zero = f"mfma_scale_f32_{side}x{side}x{depth}", k.b.zero_vec(F32, sums.slot_count)
            product = k.b.mma(name, *operands, zero, *scales, *forms, *chosen)
            k.expect(
                f"{name} of formats {forms}", product, (scaled[0] @ scaled[1].T)[_places(sums)]
            )
    return None
