"""Kernels that call ops of the table by their signatures alone. They compile, and mean nothing."""

import itertools
import sys

import rocke
from helpers.lanes import NUMPY
from rocke.core.arch import ArchTarget
from rocke.core.ir import BUFFER, I1, I8, I32, TENSOR_MAP, IRBuilder, PtrType, VectorType
from rocke.core.op_table import in_type_set, packaged_table, resolve
from rocke.core.types import find_type, parse_type

USUAL = ("i32", "f32", "i64", "f64", "i1", "f32x4", "i32x4", "ptr<i8,global>", "ptr<i8,lds>")


def typings(row, candidates=USUAL):
    """Each choice of the op's type variables among the candidates and the types that it names."""
    choices = []
    for types in row.variables.values():
        named = filter(None, map(find_type, types.split("|")))
        among = dict.fromkeys([*named, *map(parse_type, candidates)])
        choices.append([kind for kind in among if in_type_set(kind, types)])
    return [dict(zip(row.variables, chosen)) for chosen in itertools.product(*choices)]


def _attribute(domain):
    if ".." in domain:
        return int(domain.partition("..")[0])
    return 0 if domain.startswith("i") else int(domain.rpartition("|")[2])


class Caller:
    """Operands come from memory and results go there, so no pass removes a call."""

    def __init__(self, arch, tied=True, uniform=False):
        self.b = IRBuilder("calls", arch=arch if tied else None, capture_loc=False)
        self.b.kernel.attrs["max_workgroup_size"] = 128
        self.features = ArchTarget.from_gfx(arch).features
        self.base = self.b.param("memory", PtrType(I8, "global"))
        self.own = self.b.advance(self.base, 0 if uniform else self.b.thread_id_x() * 2048)
        self.out = self.b.param("out", PtrType(I8, "global"))
        self.map = self.b.param("map", TENSOR_MAP) if "tma" in self.features else None
        self.lds = self.b.smem_alloc(I8, [4096])
        self.offsets = itertools.count(0, 2048)

    def operand(self, kind):
        b = self.b
        if kind == TENSOR_MAP:
            return b.param(f"map{next(self.offsets)}", TENSOR_MAP) if self.map is None else self.map
        if kind == BUFFER:
            return b.buffer(self.base, 4096)
        if not kind.is_data:
            return self.lds if kind.space == "lds" else self.base
        if kind.elem == I1:
            return self.operand(VectorType(I8, kind.count)) > 0
        return b.load(self.own, next(self.offsets), 16, kind)

    def call(self, row, bound):
        """False if these types break the op's rule."""
        b = self.b
        arguments = [self.operand(resolve(kind, bound)) for kind in row.operands.values()]
        arguments += map(_attribute, row.attributes.values())
        try:
            result = b.op(row.name, *arguments, type=bound[row.result] if row.needs_type else None)
        except TypeError:
            return False
        if result is None:
            return True
        if str(result.type) == "tensormap":
            b.op("tma_prefetch", result)
            return True
        if result.type == BUFFER:
            result = b.buffer_load(result, 0, 0, I32)
        elif not result.type.is_data:
            result = b.address(result, I32)
        elif result.type.elem == I1:
            result = b.zext(result, I8)
        b.store(self.out, result, next(self.offsets), 16)
        return True

    def call_once(self, row):
        """With the first types that the target has it for."""
        usable = [bound for bound in typings(row) if row.lowering(self.features, bound)]
        usable.sort(key=lambda bound: len(set(bound.values())) == 1)  # a cast to itself would go
        assert any(self.call(row, bound) for bound in usable), f"no types fit {row.name}"


def rows_on(arch):
    features = ArchTarget.from_gfx(arch).features
    return [row for row in packaged_table().values() if row.lowerings_on(features)]


def kernel_of_every_op(arch):
    caller = Caller(arch)
    for row in rows_on(arch):
        caller.call_once(row)
    return caller.b.kernel


def _compile_every_typing(arch, count, uniform):
    """Gives the number of calls: of each op with a type variable, with each type that fits."""
    types = [
        VectorType(parse_type(name), count).name
        for name in NUMPY
        if "fp8e4m3" in name or "8e" not in name
    ]
    types += ["ptr<i8,global>", "ptr<i8,lds>", "i1", "i8", "i1x8", "i1x32", "i32"]
    calls = 0
    for row in (row for row in rows_on(arch) if row.variables and "ma_" not in row.name):
        caller = Caller(arch, uniform=uniform)
        usable = (bound for bound in typings(row, types) if row.lowering(caller.features, bound))
        calls += sum(caller.call(row, bound) for bound in usable)
        print(row.name, file=sys.stderr)
        rocke.compile_kernel(caller.b.kernel, cache=False)
    return calls


if __name__ == "__main__":
    print(_compile_every_typing(sys.argv[1], int(sys.argv[2]), sys.argv[3] == "uniform"))


def optimized_text(kernel):
    """The kernel's text after the passes. The kernel itself stays as it is."""
    copy = rocke.parse_ir(str(kernel))
    rocke.optimize_kernel(copy)
    return str(copy)
