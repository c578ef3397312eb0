"""Makes a method from each row of the op table."""

import inspect
import keyword
from collections.abc import Callable
from typing import Any

from rocke.core.op_table import OpRow, packaged_table

# rocKE's names for ops of the table.
_OTHER_NAMES = {
    "and": ("land", "vector_and"),
    "or": ("lor", "vector_or"),
    "add": ("add_nuw",),
    "shl": ("vector_shl",),
    "lshr": ("vector_lshr",),
    "smax": ("vector_smax",),
    "smin": ("vector_smin",),
    "fma": ("vector_fma",),
    "select": ("masked_select", "vector_select"),
    "trunc": ("vector_trunc",),
    "sext": ("vector_sext",),
    "bitcast": ("vec_bitcast",),
    "mul_hi": ("umul_hi_i32",),
    "rint": ("rint_f32",),
    "exp2": ("exp2_fast",),
    "rcp": ("rcp_fast",),
    "uniform": ("readfirstlane", "to_sgpr_u32"),
    "read_lane": ("readlane",),
    "butterfly": ("ds_swizzle_xor",),
    "opaque": ("optimization_barrier",),
    "buffer": ("buffer_rsrc",),
    "sync_lds": ("sync_lds_only",),
    "set_priority": ("s_setprio",),
    "mfma_f32_16x16x32_fp8": ("mfma_f32_16x16x32_bf8",),
    "mfma_f32_32x32x16_fp8": ("mfma_f32_32x32x16_bf8",),
    "wmma_rdna3_f32_16x16x16_f16": ("wmma_f32_16x16x16_f16",),
    "wmma_rdna3_f32_16x16x16_bf16": ("wmma_f32_16x16x16_bf16",),
    "wmma_rdna4_f32_16x16x16_f16": ("wmma_gfx12_f32_16x16x16_f16",),
    "wmma_rdna4_f32_16x16x16_bf16": ("wmma_gfx12_f32_16x16x16_bf16",),
}
# And for their parameters.
_OTHER_KEYWORDS = {"target": "type", "v": "x", "cond": "condition", "num_bytes": "bytes"}
# IRBuilder writes these itself, since they take more than the op does or have rocKE's signature.
BY_HAND = (
    "exp2", "rcp", "rsqrt", "log2", "fence", "buffer_load", "buffer_store", "sched_barrier",
    "sched_group_barrier",
)  # fmt: skip


def python_name(name: str) -> str:
    return name + "_" if keyword.iskeyword(name) else name


def rows_by_method() -> dict[str, OpRow]:
    return {
        python_name(name): row
        for row in packaged_table().values()
        if not row.structural
        for name in (row.name, *_OTHER_NAMES.get(row.name, ()))
    }


def signature_of(row: OpRow) -> inspect.Signature:
    kinds = dict.fromkeys(row.operands, "Operand") | dict.fromkeys(row.attributes, "int")
    if row.needs_type:
        kinds["type"] = "Type"
    plain = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [inspect.Parameter(python_name(k), plain, annotation=v) for k, v in kinds.items()]
    return inspect.Signature(
        [inspect.Parameter("self", plain), *parameters],
        return_annotation="Value" if row.result else "None",
    )


def method_of(name: str, row: OpRow) -> Callable[..., Any]:
    signature = signature_of(row)

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) + 1 != len(signature.parameters):
            ours = {
                key if key in signature.parameters else _OTHER_KEYWORDS.get(key, key): value
                for key, value in kwargs.items()
            }
            try:
                args = signature.bind(self, *args, **ours).args[1:]
            except TypeError as error:
                raise TypeError(f"{name}{row.signature}: {error}.") from None
        if row.needs_type:
            return self.op(row.name, *args[:-1], type=args[-1])
        return self.op(row.name, *args)

    method.__name__ = method.__qualname__ = name
    method.__doc__ = row.doc
    method.__dict__["__signature__"] = signature
    return method
