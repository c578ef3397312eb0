"""Matrix products, beside cuBLAS and cuBLASLt."""

from functools import partial
from typing import Any

import torch

from drawn.contest import Call, Case, Tensors
from drawn.report import Goal
from drawn.sizes import Sizes
from drawn.tensors import MOST_ELEMENTS
from rocke import tuning

PLAIN, BLOCKS, OTHERS = "GEMM", "GEMM, block-scaled fp8", "GEMM, other types"
GOALS = {PLAIN: Goal(1.02, 0.88), BLOCKS: Goal(1.05), OTHERS: Goal(0)}
MOST_PRODUCTS = 2**40


def draw(seed: int) -> list[Case]:
    sizes = Sizes(seed)

    def problem(multiple: int, rows: int, **fields: Any) -> Case:
        while True:
            m = sizes.size(1, 16384, rows)
            n, k = (sizes.size(512, top, multiple) for top in (32768, 24576))
            if m * n * k <= MOST_PRODUCTS and max(m * k, n * k, m * n) <= MOST_ELEMENTS:
                return case(tuning.problem("gemm", m=m, n=n, k=k, **fields))

    cases = []
    for layout in ("rc", "rc", "rr", "cr", "cc") * 20:
        # Where a is stored by columns, cuBLAS too needs them aligned.
        rows = 8 if layout[0] == "c" else 1
        dtype = sizes.pick("bf16", "bf16", "f16")
        cases.append(problem(sizes.pick(64, 128, 256), rows, dtype=dtype, layout=layout))
    # cuBLASLt takes block scales only for multiples of four rows and of 512 along K.
    fp8 = {"dtype": "fp8", "out_dtype": "bf16"}
    cases += [problem(512, 4, scales="block", **fp8) for _ in range(30)]
    cases += [problem(128, 1, scales="row", **fp8) for _ in range(12)]
    return cases + [problem(128, 32, dtype="i8") for _ in range(6)]


def case(problem: Any) -> Case:
    group = PLAIN if problem.dtype in ("bf16", "f16") else OTHERS
    return Case(BLOCKS if problem.scales == "block" else group, problem, _peers, rotated=("b",))


def _peers(problem: Any, tensors: Tensors) -> dict[str, Call]:
    a, b = (tensors[name].squeeze(0) for name in "ab")
    if a.dtype == torch.int8:
        return {"cuBLAS": partial(torch._int_mm, a, b)}
    if a.dtype.itemsize > 1:
        return {"cuBLAS": partial(torch.matmul, a, b)}
    scale_a, scale_b = (tensors[name].squeeze(0) for name in ("scale_a", "scale_b"))
    if problem.scales == "block":
        scale_a, scale_b = scale_a.T.contiguous().T, scale_b.T.contiguous().T
    else:
        scale_a, scale_b = scale_a.reshape(-1, 1), scale_b.reshape(1, -1)
    return {"cuBLASLt": partial(torch._scaled_mm, a, b, scale_a, scale_b, out_dtype=torch.bfloat16)}
