"""Writes a kernel op by op. docs/ir.md is its manual, and docs/ops.md lists the ops."""

from rocke._native import KernelDef
from rocke.core._builder import Operand
from rocke.core._control import ControlFlow
from rocke.core._memory import Memory, TemporalHint
from rocke.core._op_methods import rows_by_method
from rocke.core._values import Value
from rocke.core.arch import MmaOp
from rocke.core.types import (
    BF8E5M2,
    BF8E5M2FNUZ,
    BF16,
    BUFFER,
    F16,
    F32,
    F64,
    FP8E4M3,
    FP8E4M3FNUZ,
    I1,
    I8,
    I16,
    I32,
    I64,
    TENSOR_MAP,
    TF32,
    PtrType,
    SmemType,
    Type,
    VectorType,
)

__all__ = [
    "BF8E5M2", "BF8E5M2FNUZ", "BF16", "BUFFER", "F16", "F32", "F64", "FP8E4M3", "FP8E4M3FNUZ",
    "I1", "I8", "I16", "I32", "I64", "TENSOR_MAP", "TF32", "IRBuilder", "KernelDef", "PtrType",
    "SmemType", "TemporalHint", "Type", "Value", "VectorType",
]  # fmt: skip

_MATRIX_OPS = {
    name: row.name for name, row in rows_by_method().items() if "mma_" in name or "mfma_" in name
}


class IRBuilder(Memory, ControlFlow):
    """Each op of the table is a method, and is checked as it is written."""

    def mma(self, op: str | MmaOp, a: Value, b: Value, c: Value, *extra: Operand) -> Value:
        """a b + c by the atom with this name. `extra` is what else that op takes."""
        name = op.op_id if isinstance(op, MmaOp) else op
        if name not in _MATRIX_OPS:
            raise ValueError(f"{name!r} is not a matrix op. `rocke atoms --arch A` lists them.")
        return self.value(_MATRIX_OPS[name], a, b, c, *extra)

    def masked_global_load(
        self,
        ptr: Value,
        idx: Operand,
        mask: Value,
        other: Operand,
        dtype: Type,
        *,
        align: int | None = None,
    ) -> Value:
        """`other` where the mask is false. Those lanes read nothing."""
        branch = self.scf_if_else(mask, [dtype])
        with branch as (then, otherwise):
            with then:
                self.scf_yield(self.global_load(ptr, idx, dtype, align=align))
            with otherwise:
                self.scf_yield(other)
        return branch.results[0]

    def s_waitcnt(self, *, vmcnt: int = -1, lgkmcnt: int = -1, expcnt: int = -1) -> None:
        """Waits until each counter that is not -1 is at most its number."""
        if expcnt != -1:
            raise ValueError("rocke cannot honour expcnt=: no op counts toward it.")
        if vmcnt != -1:
            self.wait_loads(vmcnt)
        if lgkmcnt != -1:
            self.wait_lds(lgkmcnt)

    def sched_barrier(self, mask: int = 0) -> None:
        """The scheduler moves across this only the instruction classes in the mask."""
        self.op("sched_barrier", mask)

    def sched_group_barrier(self, mask: int, count: int, group: int = 0) -> None:
        """Asks the scheduler for `count` instructions of the mask's classes next."""
        self.op("sched_group_barrier", mask, count, group)
