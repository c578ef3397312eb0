"""IRBuilder's accesses to global memory, buffers and LDS. Indices count elements."""

import enum
import math
from collections.abc import Sequence
from functools import partialmethod

from rocke.core._arithmetic import Arithmetic
from rocke.core._builder import Operand, type_name
from rocke.core._values import Value
from rocke.core.types import (
    BF8E5M2,
    BF16,
    F16,
    F32,
    F64,
    FP8E4M3,
    I1,
    I8,
    I16,
    I32,
    I64,
    PtrType,
    SmemType,
    Type,
    VectorType,
)

_ORDERINGS = ("monotonic", "acquire", "release", "acq_rel", "seq_cst")


class TemporalHint(enum.Enum):
    DEFAULT = "default"
    STREAMING = "streaming"  # caches need not keep the data


def _bytes(given: Type) -> int:
    type_name(given)
    if given.elem == I1:
        raise TypeError("memory holds no i1. Convert it to I8.")
    return given.bits // 8


def _alignment(given: Type, stated: int | None) -> int:
    """What is stated; else the size of the access if that is a power of two; else an element's."""
    if stated is not None:
        return min(stated, 16)
    size = _bytes(given)
    return min(size, 16) if size & (size - 1) == 0 else _bytes(given.elem)


def _with_count(value: Value, count: int) -> Value:
    if value.type.count != count:
        raise TypeError(f"the access is of {count} elements, but the value is {value.type}.")
    return value


class Memory(Arithmetic):
    def _pointer(self, ptr: Value) -> PtrType:
        given = self.operand(ptr).type
        if not isinstance(given, PtrType):
            raise TypeError(f"expected a pointer, not {given}.")
        return given

    def _index(self, idx: Operand, like: Type) -> Value:
        index = self.operand(idx, like)
        if index.type not in (I32, I64):
            raise TypeError(f"an index is i32 or i64, not {index.type}.")
        return self.convert(index, like)

    def element_ptr(self, ptr: Value, idx: Operand, dtype: Type | None = None) -> Value:
        """The address of element `idx`. In global memory the offset has 64 bits."""
        pointer = self._pointer(ptr)
        index = self._index(idx, I64 if pointer.space == "global" else I32)
        return self.advance(ptr, index * _bytes((dtype or pointer.pointee).elem))

    def _stored(self, ptr: Value, value: Operand) -> Value:
        return self.operand(value, self._pointer(ptr).pointee)

    def global_load(
        self, ptr: Value, idx: Operand, dtype: Type | None = None, *, align: int | None = None
    ) -> Value:
        """Element `idx` of an array of `dtype`, which defaults to what `ptr` points to."""
        dtype = dtype or self._pointer(ptr).pointee
        type_name(dtype)
        at = self.element_ptr(ptr, idx, dtype)
        return self.load(at, 0, _alignment(dtype.elem, align), dtype)

    global_load_f16 = partialmethod(global_load, dtype=F16)
    global_load_bf16 = partialmethod(global_load, dtype=BF16)
    global_load_f32 = partialmethod(global_load, dtype=F32)
    global_load_f64 = partialmethod(global_load, dtype=F64)
    global_load_i8 = partialmethod(global_load, dtype=I8)
    global_load_i16 = partialmethod(global_load, dtype=I16)
    global_load_i32 = partialmethod(global_load, dtype=I32)
    global_load_i64 = partialmethod(global_load, dtype=I64)
    global_load_fp8e4m3 = partialmethod(global_load, dtype=FP8E4M3)
    global_load_bf8e5m2 = partialmethod(global_load, dtype=BF8E5M2)

    def global_store(
        self, ptr: Value, idx: Operand, value: Operand, *, align: int | None = None
    ) -> None:
        stored = self._stored(ptr, value)
        at = self.element_ptr(ptr, idx, stored.type)
        self.store(at, stored, 0, _alignment(stored.type.elem, align))

    def global_load_vN(
        self,
        ptr: Value,
        idx: Operand,
        dtype: Type,
        n: int,
        *,
        align: int | None = None,
        temporal_hint: TemporalHint = TemporalHint.DEFAULT,
    ) -> Value:
        """`n` elements from `idx` on. Unless `align` says less, they are aligned to their size."""
        vector = VectorType(dtype, n)
        once = TemporalHint(temporal_hint) is TemporalHint.STREAMING
        load = self.load_once if once else self.load
        return load(self.element_ptr(ptr, idx, dtype), 0, _alignment(vector, align), vector)

    def global_load_vN_f16(
        self, ptr: Value, idx: Operand, n: int, *, align: int | None = None
    ) -> Value:
        return self.global_load_vN(ptr, idx, F16, n, align=align)

    def global_store_vN(
        self,
        ptr: Value,
        idx: Operand,
        value: Value,
        n: int,
        *,
        align: int | None = None,
        temporal_hint: TemporalHint = TemporalHint.DEFAULT,
    ) -> None:
        once = TemporalHint(temporal_hint) is TemporalHint.STREAMING
        store = self.store_once if once else self.store
        at = self.element_ptr(ptr, idx, value.type)
        store(at, _with_count(value, n), 0, _alignment(value.type, align))

    global_store_vN_f16 = global_store_vN

    def global_ptr_to_i64(self, ptr: Value) -> Value:
        return self.address(ptr, I64)

    def fence(self, *, scope: str = "agent", ordering: str = "acq_rel") -> None:
        """Orders this thread's accesses, both ways, as all workgroups of the GPU see them."""
        if scope not in ("workgroup", "agent") or ordering not in _ORDERINGS[1:4]:
            raise ValueError(
                f"rocke cannot honour scope={scope!r} with ordering={ordering!r}. A fence is at "
                "most scope='agent', ordering='acq_rel'."
            )
        self.op("fence")

    def _atomic_add(self, at: Value, value: Value, ordering: str) -> Value:
        if ordering not in _ORDERINGS:
            raise ValueError(f"ordering is one of {', '.join(_ORDERINGS)}, not {ordering!r}.")
        if ordering not in ("monotonic", "acquire"):
            self.fence()
        old = self.value("atomic_fadd" if value.type.is_float else "atomic_add", at, value)
        if ordering not in ("monotonic", "release"):
            self.fence()
        return old

    def global_atomic_add(
        self, ptr: Value, idx: Operand, value: Operand, *, ordering: str = "monotonic"
    ) -> Value:
        """Gives the old value."""
        added = self._stored(ptr, value)
        return self._atomic_add(self.element_ptr(ptr, idx, added.type), added, ordering)

    global_atomic_add_pk_f16 = global_atomic_add_pk_bf16 = global_atomic_add

    def smem_alloc(
        self, elem: Type, shape: Sequence[int], name_hint: str = "smem", exclusive: bool = False
    ) -> Value:
        """A row-major array in LDS, aligned to 16 bytes. It never shares its bytes with another.

        The sanitizer reports an access outside it, and calls it by `name_hint`.
        """
        array = SmemType(elem, shape)
        size = min(math.prod(array.shape) * _bytes(elem), 2**62)
        name = repr(name_hint) if name_hint else ""
        return Value(self, self._writer().allocate_array(size, elem.name, name), array)

    smem_alloc_f32 = partialmethod(smem_alloc, F32)

    def smem_ptr(self, smem: Value, *indices: Operand) -> Value:
        """The address of one element of an array from smem_alloc."""
        array = self.operand(smem).type
        if not isinstance(array, SmemType):
            raise TypeError(f"expected an array from smem_alloc, not {array}.")
        if len(indices) != len(array.shape):
            raise TypeError(f"the LDS array has shape {array.shape}, but {len(indices)} indices.")
        flat = self.const_i32(0)
        for size, index in zip(array.shape, indices):
            if isinstance(index, int) and not 0 <= index < size:
                raise IndexError(f"index {index} is outside an LDS array of shape {array.shape}.")
            flat = flat * size + self._index(index, I32)
        return self.element_ptr(smem, flat)

    def _smem_alignment(self, smem: Value, moved: Type) -> int:
        """No more than every row's start has."""
        array = smem.type
        assert isinstance(array, SmemType)
        pitch = array.shape[-1] * _bytes(array.pointee) if len(array.shape) > 1 else 0
        return math.gcd(_alignment(moved, None), pitch)

    def smem_load_vN(self, smem: Value, *indices: Operand, dtype: Type, n: int = 1) -> Value:
        """`n` elements, which are aligned to their size within their row."""
        vector = VectorType(dtype, n)
        return self.load(
            self.smem_ptr(smem, *indices), 0, self._smem_alignment(smem, vector), vector
        )

    def smem_load(self, smem: Value, *indices: Operand) -> Value:
        return self.smem_load_vN(smem, *indices, dtype=self._pointer(smem).pointee)

    smem_load_vN_f16 = partialmethod(smem_load_vN, dtype=F16)
    smem_load_vN_f32 = partialmethod(smem_load_vN, dtype=F32)

    def smem_load_v4_f16(self, smem: Value, row: Operand, col: Operand) -> Value:
        return self.smem_load_vN(smem, row, col, dtype=F16, n=4)

    def smem_store(self, smem: Value, indices: Sequence[Operand], value: Operand) -> None:
        at, stored = self.smem_ptr(smem, *indices), self._stored(smem, value)
        self.store(at, stored, 0, self._smem_alignment(smem, stored.type))

    def smem_store_vN(self, smem: Value, indices: Sequence[Operand], value: Value, n: int) -> None:
        self.smem_store(smem, indices, _with_count(value, n))

    smem_store_f16 = smem_store
    smem_store_vN_f16 = smem_store_vN_f32 = smem_store_vN

    def lds_atomic_add(
        self,
        smem: Value,
        indices: Sequence[Operand],
        value: Operand,
        *,
        ordering: str = "monotonic",
    ) -> Value:
        return self._atomic_add(self.smem_ptr(smem, *indices), self._stored(smem, value), ordering)

    def ds_read_tr16_b64(self, smem: Value, *indices: Operand, dtype: Type = F16) -> Value:
        return self.lds_load_transposed(self.smem_ptr(smem, *indices), 0, VectorType(dtype, 4))

    def smem_addr_of(self, smem: Value) -> Value:
        """The first byte of an array, for smem_ptr_add and async_buffer_load_lds_addr."""
        return self.advance(smem, 0)

    def smem_ptr_add(self, lds_addr: Value, byte_off: Operand) -> Value:
        return self.advance(lds_addr, self._index(byte_off, I32))

    def buffer_load(self, rsrc: Value, voffset: Operand, soffset: Operand, dtype: Type) -> Value:
        """Reads at voffset + soffset bytes. The sum is what is checked against the bounds."""
        return self.value("buffer_load", rsrc, self.add(voffset, soffset), type=dtype)

    def buffer_load_vN(
        self, rsrc: Value, voffset: Operand, soffset: Operand, dtype: Type, n: int
    ) -> Value:
        return self.buffer_load(rsrc, voffset, soffset, VectorType(dtype, n))

    buffer_load_f16 = partialmethod(buffer_load, dtype=F16)

    def buffer_load_vN_f16(
        self, rsrc: Value, voffset: Operand, soffset: Operand, dwords: int
    ) -> Value:
        return self.buffer_load_vN(rsrc, voffset, soffset, F16, 2 * dwords)

    def buffer_store(self, rsrc: Value, voffset: Operand, soffset: Operand, value: Value) -> None:
        self.op("buffer_store", rsrc, self.add(voffset, soffset), value)

    buffer_store_f16 = buffer_store_bf16 = buffer_store_f32 = buffer_store_vN = buffer_store

    def buffer_store_vN_f16(
        self, rsrc: Value, voffset: Operand, soffset: Operand, value: Value, dwords: int
    ) -> None:
        self.buffer_store(rsrc, voffset, soffset, _with_count(value, 2 * dwords))

    buffer_store_vN_bf16 = buffer_store_vN_f16

    def buffer_store_vN_f32(
        self, rsrc: Value, voffset: Operand, soffset: Operand, value: Value, n: int
    ) -> None:
        self.buffer_store(rsrc, voffset, soffset, _with_count(value, n))

    def async_buffer_load_lds(
        self,
        rsrc: Value,
        lds_ptr: Value,
        voffset: Operand,
        soffset: Operand,
        dwords: int,
        coherency: int = 0,
    ) -> None:
        """Starts a copy of 1 or 4 words a lane. The data is there after s_waitcnt(vmcnt=0)."""
        if dwords not in (1, 4) or coherency != 0:
            raise ValueError(
                f"rocke cannot honour dwords={dwords} with coherency={coherency}. A lane copies 1 "
                "or 4 words, with coherency=0."
            )
        self.op(f"buffer_to_lds_{4 * dwords}", rsrc, self.add(voffset, soffset), lds_ptr)

    async_buffer_load_lds_addr = async_buffer_load_lds
