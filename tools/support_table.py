"""Finds which types each op takes on each target, by planning its sample calls in every type."""

import re
from collections.abc import Iterator

from rocke import _native
from rocke._arrays import dtype_name

TYPES = (
    *("f64", "f32", "f16", "bf16", "fp8e4m3", "bf8e5m2", "fp8e4m3fnuz", "bf8e5m2fnuz"),
    *("i64", "i32", "i8"),
)

PREFACE = """# Ops by type and target

<!-- Written by tools/generate.py from the registry of ops. -->

Each row gives the named tensors of one of the op's sample calls another type, and asks the
dispatcher for a plan. An op's later rows add the types that only some of its tensors, or its
result, may have. *As bf16* means that the target has no matrix instruction for the type, so the
values are widened first, exactly.

The ops are described in [GEMM](gemm.md), with its 6-bit and 4-bit formats,
[attention](attention.md), [convolution](convolution.md), [experts](experts.md),
[linear attention](linear-attention.md) and [row and elementwise ops](rows.md).
"""


def _verdict(call: str, arch: str) -> str:
    try:
        plan = _native.plan_text(call, arch)
    except (TypeError, ValueError):
        return "no"
    widened = re.search(r"multiplied (as \w+)", plan.explanation)
    return widened[1] if widened else "yes"


def _variations(op: str) -> Iterator[tuple[list[str], str]]:
    """Names that take a type together, and a call that has them.

    The tensors like the first, the last two of those (a cache), 8-bit weights, and the result.
    """
    for sample in _native.operation(op).samples:
        call = f"{op} {sample}"
        tensors = [(name, dtype_name(dtype)) for name, dtype in re.findall(r"(\w+)=(\w+)\[", call)]
        main = [name for name, dtype in tensors if dtype == tensors[0][1]]
        for names in (main, main[-2:], [name for name, dtype in tensors if dtype == "fp8e4m3"]):
            yield names, call
        yield ["out_dtype"], f"{call} out_dtype=f32"


def support_table() -> Iterator[str]:
    arches = [target["gfx"] for target in _native.target_table()]
    yield PREFACE
    yield f"| Op | Tensors | Types | {' | '.join(arches)} |"
    yield "|---" * (3 + len(arches)) + "|"
    for op in _native.operation_names():
        unlisted = list(TYPES)
        rows: dict[tuple[str, ...], list[str]] = {}
        for names, call in _variations(op):
            for dtype in unlisted.copy() if names else ():
                retyped = re.sub(rf"\b({'|'.join(names)})=\w+", rf"\1={dtype}", call)
                verdicts = [_verdict(retyped, arch) for arch in arches]
                if set(verdicts) != {"no"}:
                    rows.setdefault((", ".join(names), *verdicts), []).append(dtype)
                    unlisted.remove(dtype)
        for (tensors, *verdicts), types in rows.items():
            yield f"| `{op}` | {tensors} | {', '.join(types)} | {' | '.join(verdicts)} |"
