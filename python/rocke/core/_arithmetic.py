"""IRBuilder's constants, functions, conversions, vectors and work across lanes."""

import operator
from collections.abc import Callable, Sequence
from functools import partialmethod, reduce

from rocke.core._builder import Operand, type_name
from rocke.core._table_ops import TableOps
from rocke.core._values import Value
from rocke.core.arch import ArchTarget
from rocke.core.types import (
    BF8E5M2,
    BF16,
    F16,
    F32,
    F64,
    FP8E4M3,
    I1,
    I8,
    I32,
    I64,
    TF32,
    Type,
    VectorType,
)

_Unary = Callable[["Arithmetic", Operand], Value]
_COMPARISONS = {name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")}


def _constant(type: Type) -> Callable[["Arithmetic", float], Value]:
    return lambda self, value: self.const(value, type)


def _conversion(to: Type, saturate: bool = False) -> _Unary:
    return lambda self, v: self.convert(v, to, saturate=saturate)


def _function(name: str) -> _Unary:
    """A function of f32 that keeps subnormals, and also takes vectors and 16-bit floats."""

    def method(self: "Arithmetic", a: Operand) -> Value:
        x = self.operand(a, F32)
        if x.type.elem not in (F16, BF16, F32):
            raise TypeError(f"{name} takes f32, f16 or bf16, not {x.type}. Convert it first.")
        wide = self.convert(x, F32)
        return self.convert(self._wrap(self._writer().function(name, wide.native)), x.type)

    return method


class Arithmetic(TableOps):
    const_i32 = _constant(I32)
    const_i64 = _constant(I64)
    const_f32 = _constant(F32)
    const_f64 = _constant(F64)

    exp = _function("exp")
    exp2 = _function("exp2")
    log = _function("log")
    log2 = _function("log2")
    rsqrt = _function("rsqrt")
    sin = _function("sin")
    cos = _function("cos")
    tanh = _function("tanh")
    erf = _function("erf")
    sigmoid = _function("sigmoid")

    def rcp(self, a: Operand) -> Value:
        """1 / a, correctly rounded. rcp_fast is the hardware's approximation."""
        return self.value("fdiv", 1.0, a)

    def fmax3(self, a: Operand, b: Operand, c: Operand) -> Value:
        return self.fmax(self.fmax(a, b), c)

    def fmin3(self, a: Operand, b: Operand, c: Operand) -> Value:
        return self.fmin(self.fmin(a, b), c)

    def clamp_f32(self, v: Operand, lo: Operand, hi: Operand) -> Value:
        return self.fmin(self.fmax(v, lo), hi)

    def lnot(self, a: Operand) -> Value:
        return ~self.operand(a)

    def fcmp(self, pred: str, a: Operand, b: Operand) -> Value:
        """By LLVM's predicates: olt, ole, ogt, oge, oeq, one, une, ord or uno."""
        if pred in ("olt", "ole", "ogt", "oge", "oeq", "une"):
            return self.value(f"fcmp_{pred[1:]}", a, b)
        if pred == "one":
            return self.fcmp_lt(a, b) | self.fcmp_gt(a, b)
        if pred in ("ord", "uno"):
            ordered = self.fcmp_le(a, b) | self.fcmp_gt(a, b)
            return ordered if pred == "ord" else ~ordered
        raise ValueError(f"fcmp takes olt, ole, ogt, oge, oeq, one, une, ord or uno, not {pred!r}.")

    def convert(self, v: Operand, target: Type, *, saturate: bool = False) -> Value:
        """The same numbers as another element type. Integers are signed.

        With `saturate`, what is out of range becomes the nearest end, and an integer is rounded
        to nearest even.
        """
        name = type_name(target)
        if not target.is_data:
            raise TypeError(f"a number cannot be converted to {target}.")
        return self._wrap(self._writer().convert(self.operand(v).native, name, saturate))

    cast_f32_to = vec_cast_f32_to = convert
    cast_to_f32 = sitofp_f32 = cvt_f64_to_f32 = _conversion(F32)
    cvt_fp8_to_f32 = cvt_bf8_to_f32 = cvt_pk_f32_fp8x4 = cvt_pk_f32_bf8x4 = cast_to_f32
    trunc_f32_to_f16 = vec_trunc_f32_to_f16 = _conversion(F16)
    trunc_f32_to_bf16 = vec_trunc_f32_to_bf16 = _conversion(BF16)
    cvt_f32_to_f64 = _conversion(F64)
    cvt_f32_to_tf32 = _conversion(TF32)
    cvt_f32_to_fp8 = cvt_pk_fp8_f32x4 = _conversion(FP8E4M3)
    cvt_f32_to_bf8 = cvt_pk_bf8_f32x4 = _conversion(BF8E5M2)
    cvt_f32_to_i8_sat = cvt_pk_i8_f32x4 = _conversion(I8, saturate=True)

    def fp16_zero(self) -> Value:
        return self.const(0, F16)

    def zero_vec(self, elem: Type, n: int) -> Value:
        return self.const(0, VectorType(elem, n))

    zero_vec_f16 = partialmethod(zero_vec, F16)
    zero_vec_f32 = partialmethod(zero_vec, F32)
    zero_vec_f32_4 = partialmethod(zero_vec, F32, 4)

    def undef_vec(self, elem: Type, n: int) -> Value:
        return self.undefined(VectorType(elem, n))

    def vec_extract(self, v: Value, i: int) -> Value:
        return self.operand(v)[i]

    def vec_slice(self, v: Value, first: int, n: int) -> Value:
        """`n` consecutive elements."""
        return self.value("slice", v, first, type=VectorType(self.operand(v).type.elem, n))

    def vec_pack(self, components: Sequence[Operand], elem: Type | None = None) -> Value:
        """Values of one type, end to end."""
        like = elem or next((x.type for x in components if isinstance(x, Value)), None)
        parts = [self.operand(each, like) for each in components]
        packed = parts[0] if len(parts) == 1 else self.value("pack", *parts)
        if elem not in (None, packed.type.elem):
            raise TypeError(f"vec_pack was given {packed.type.elem}, but elem is {elem}.")
        return packed

    def vec_concat(self, a: Value, b: Value) -> Value:
        return self.vec_pack([a, b] if a.type == b.type else [*_elements(a), *_elements(b)])

    def vec_insert(self, v: Value, scalar: Operand, i: int) -> Value:
        parts: list[Operand] = [*_elements(v)]
        parts[i] = scalar
        return self.vec_pack(parts, v.type.elem)

    def vector_splat(self, scalar: Operand, n: int) -> Value:
        return self.vec_pack([self.operand(scalar)] * n)

    def vector_add(self, a: Value, b: Operand) -> Value:
        return a + b

    def vector_sub(self, a: Value, b: Operand) -> Value:
        return a - b

    def vector_mul(self, a: Value, b: Operand) -> Value:
        return a * b

    def vector_max(self, a: Value, b: Operand) -> Value:
        return self.value("fmax" if a.type.is_float else "smax", a, b)

    def vector_cmp(self, pred: str, a: Value, b: Operand) -> Value:
        if pred not in _COMPARISONS:
            raise ValueError(f"vector_cmp takes {', '.join(_COMPARISONS)}, not {pred!r}.")
        result: Value = _COMPARISONS[pred](a, b)
        return result

    def vector_sum(self, v: Value) -> Value:
        return reduce(self.vector_add, _elements(v))

    def vector_reduce_max(self, v: Value) -> Value:
        return reduce(self.vector_max, _elements(v))

    def warp_shuffle_xor(self, v: Value, lane_xor: int) -> Value:
        """The v of lane `lane ^ lane_xor`. v is any whole number of 32-bit words."""
        lanes = ArchTarget.from_gfx(self.arch).wave_size if self.arch else 64
        if not 1 <= lane_xor < lanes:
            raise ValueError(f"lane_xor is {lane_xor}, but must be from 1 to {lanes - 1}.")
        if v.type.bits % 32 != 0:
            raise TypeError(f"lanes exchange 32-bit words, which {v.type} does not fill.")
        words = _elements(self.bitcast(v, VectorType(I32, v.type.bits // 32)))
        if lane_xor < 32:
            moved = [self.butterfly(word, lane_xor) for word in words]
        else:
            moved = [self.shuffle(word, self.lane_id() ^ lane_xor) for word in words]
        return self.bitcast(self.vec_pack(moved), v.type)

    def ds_bpermute(self, addr: Operand, data: Operand) -> Value:
        """The `data` of lane `addr` / 4."""
        return self.shuffle(data, self.lshr(addr, 2))

    def permlane32_swap(self, lo: Operand, hi: Operand) -> tuple[Value, Value]:
        both = self.swap_lanes(lo, hi, 32)
        return both[0], both[1]

    def wave_ballot(self, predicate: Operand) -> Value:
        return self.ballot(self.convert(predicate, I1))

    def wave_any(self, predicate: Operand) -> Value:
        """1 as an i32 if the predicate holds in some lane, else 0."""
        return self.zext(self.wave_ballot(predicate) != 0, I32)

    def wave_all(self, predicate: Operand) -> Value:
        return self.wave_any(~self.convert(predicate, I1)) ^ 1


def _elements(vector: Value) -> list[Value]:
    return [vector[index] for index in range(vector.type.count)]
