"""Many small checks in one kernel: each thread loads its operands and stores its results."""

import re
from contextlib import nullcontext

import ml_dtypes
import numpy as np

import rocke
from rocke.core.arch import ArchTarget
from rocke.core.ir import I1, I8, IRBuilder, PtrType, VectorType

NUMPY = {
    "i1": np.bool_, "i8": np.int8, "i16": np.int16, "i32": np.int32, "i64": np.int64,
    "f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64,
    "tf32": np.float32, "fp8e4m3": ml_dtypes.float8_e4m3fn, "bf8e5m2": ml_dtypes.float8_e5m2,
    "fp8e4m3fnuz": ml_dtypes.float8_e4m3fnuz, "bf8e5m2fnuz": ml_dtypes.float8_e5m2fnuz,
}  # fmt: skip
_ALIGNMENT = 256


def dtype_of(kind):
    return np.dtype(NUMPY[kind.elem.name])


def ops_of(text):
    """The names of the ops in a kernel's text form."""
    return set(re.findall(r"^ +(?:%[% 0-9]+ = )?([a-z]\w*)", text, re.MULTILINE))


class Lanes:
    """A kernel of one workgroup. Arrays have a row for each thread, and a column an element.

    With `every`, only one thread in that many stores its results, in a branch.
    """

    def __init__(self, arch, threads=None, seed=0, every=1):
        self.every = every
        self.target = ArchTarget.from_gfx(arch)
        self.threads = threads or self.target.wave_size
        self.random = np.random.default_rng(seed)
        self.b = IRBuilder("checks", arch=arch)
        self.b.kernel.attrs["max_workgroup_size"] = self.threads
        self.base = self.b.param("memory", PtrType(I8, "global"))
        self.thread = self.b.thread_id_x()
        self.block, self.grid = (self.threads,), (1,)
        self._memory = bytearray()
        self._checks = []

    def has(self, feature):
        return feature in self.target.features

    def place(self, array):
        """A pointer to a copy of the array, and its offset for `expect_memory`."""
        offset = len(self._memory)
        self._memory += np.ascontiguousarray(array).tobytes()
        self._memory += b"\xa5" * (-len(self._memory) % _ALIGNMENT)
        return self.b.advance(self.base, offset), offset

    def own(self, pointer, kind):
        """This thread's row, and its alignment."""
        size = kind.bits // 8
        return self.b.advance(pointer, self.thread * size), min(size & -size, 16)

    def load(self, kind, array):
        array = np.asarray(array).astype(dtype_of(kind)).reshape(self.threads, kind.count)
        if kind.elem == I1:
            return self.b.trunc(self.load(VectorType(I8, kind.count), array), I1)
        at, align = self.own(self.place(array)[0], kind)
        return self.b.load(at, 0, align, kind)

    def store(self, value):
        """Writes a value to a place of its own, and gives that offset."""
        if value.type.elem == I1:
            value = self.b.zext(value, I8)
        pointer, offset = self.place(np.full(self.threads * value.type.bits // 8, 0xA5, np.uint8))
        at, align = self.own(pointer, value.type)
        with self.b.scf_if(self.thread % self.every == 0) if self.every > 1 else nullcontext():
            self.b.store(at, value, 0, align)
        return offset

    def expect(self, label, value, wanted, error=0.0):
        """`error` bounds the difference, for each element or for all."""
        wanted = np.asarray(wanted)
        wanted = wanted[:, None] if wanted.ndim == 1 else wanted
        wanted = np.broadcast_to(wanted, (self.threads, value.type.count))
        label, dtype = f"{label}: {value.type}", dtype_of(value.type)
        self._checks.append((label, self.store(value), wanted, dtype, error, self.every))

    def expect_memory(self, label, offset, wanted, dtype, error=0.0):
        self._checks.append((label, offset, np.asarray(wanted), np.dtype(dtype), error, 1))

    @property
    def kernel(self):
        return self.b.kernel

    def check(self, device, binary=None, **options):
        """Runs the kernel, or another binary of it. `options` are those of compile_kernel."""
        binary = binary or rocke.compile_kernel(self.kernel, **options).hsaco
        memory = np.zeros(len(self._memory) + _ALIGNMENT, np.uint8)
        memory = memory[-memory.ctypes.data % _ALIGNMENT :][: len(self._memory)]
        memory[:] = self._memory
        rocke.device(device).load(binary)["checks"].launch(self.grid, self.block, [memory])
        wrong = list(filter(None, (_compare(memory, *check) for check in self._checks)))
        assert self._checks and not wrong, "\n".join(wrong)


def _compare(memory, label, offset, wanted, dtype, error, every):
    got = memory[offset : offset + wanted.size * dtype.itemsize].view(dtype).reshape(wanted.shape)
    with np.errstate(all="ignore"):
        if dtype.kind in "bi":
            right = got == wanted.astype(dtype)
        else:
            got, wanted = got.astype(np.float64), wanted.astype(np.float64)
            right = (
                (got == wanted) | (abs(got - wanted) <= error) | np.isnan(got) & np.isnan(wanted)
            )
    if every > 1:
        right[np.arange(len(right)) % every != 0] = True
    if right.all():
        return None
    at = tuple(int(index) for index in np.argwhere(~right)[0])
    return f"{label} at {at} is {got[at]}, not {wanted[at]}; {(~right).sum()} are wrong"
