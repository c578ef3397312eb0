"""Norms and softmax, beside the better of eager PyTorch and Inductor."""

import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from drawn.compiling import ARCH
from drawn.contest import MOST_DIFFERENCE, Call, Case, Tensors
from drawn.report import Goal
from drawn.sizes import Sizes
from drawn.tensors import tensors_in
from rocke import tuning
from rocke._workers import Workers

ROWS = "Norms and softmax"
GOALS = {ROWS: Goal(1.0, 0.95)}
MOST_ELEMENTS = 2**28
EAGER: dict[str, Callable[..., torch.Tensor]] = {
    "rms_norm": lambda x, weight: functional.rms_norm(x, x.shape[-1:], weight, 1e-6),
    "layer_norm": lambda x, weight, bias: functional.layer_norm(x, x.shape[-1:], weight, bias),
    "softmax": lambda x: torch.softmax(x, -1),
}
# The least and most rows and columns, and what the columns may be a multiple of.
KINDS = {
    "few": ((1, 64), (64, 16384), (1, 64, 256)),
    "few and wide": ((1, 64), (16384, 262144), (1, 64)),
    "wide": ((64, 8192), (16384, 262144), (1, 64)),
    "short": ((4096, 2**20), (3, 512), (1, 1, 8)),
    "odd": ((64, 32768), (512, 16384), (1,)),
    "usual": ((64, 32768), (512, 16384), (128,)),
}

_sources: dict[str, Future[str]] = {}


def draw(seed: int) -> list[Case]:
    sizes = Sizes(seed)

    def problem(op: str, dtype: str, rows: Any, columns: Any, multiples: Any) -> Case:
        while True:
            m, n = sizes.size(*rows), sizes.size(*columns, sizes.pick(*multiples))
            if m * n <= MOST_ELEMENTS:
                return case(tuning.problem(op, m=m, n=n, dtype=dtype))

    return [
        problem(op, dtype, *kind)
        for kind in KINDS.values()
        for op in EAGER
        for dtype in ("bf16", sizes.pick("f16", "f32", "f32"))
    ]


def case(problem: Any) -> Case:
    if problem.op not in EAGER or problem != tuning.problem(
        problem.op, m=problem.m, n=problem.n, dtype=problem.dtype
    ):
        raise ValueError(f"the peers run {', '.join(EAGER)}, and take only m, n and dtype.")
    return Case(ROWS, problem, _peers)


def prepare(cases: Sequence[Case], workers: Workers) -> None:
    """Inductor writes and compiles a module for each shape, in a worker. None runs there."""
    calls = {_name(each.problem): each.problem for each in cases}
    for name, problem in calls.items():
        _sources[name] = workers.submit(_compile, problem.op, problem.plan(ARCH).call)
    _inductor()
    for name in calls:
        _sources[name].result()


def _name(problem: Any) -> str:
    return f"{problem.op} {problem}"


def _inductor() -> Any:
    from torch._inductor import codecache, config

    warnings.filterwarnings("ignore", module="torch._inductor")
    config.compile_threads = 1
    config.fx_graph_cache = False
    # It then chooses among its kernel's configurations just before the timing, on an idle GPU.
    config.autotune_local_cache = False
    return codecache.PyCodeCache


def _compile(op: str, call: str) -> str:
    from torch._inductor.utils import get_code

    modules = _inductor()
    given = {name: (dtype, shape) for name, dtype, shape, _ in tensors_in(call)}
    inputs = [torch.empty(shape, dtype=dtype, device="cuda") for dtype, shape in _inputs(given)]
    source: str = get_code(torch.compile(EAGER[op], dynamic=False), *inputs)[0]
    modules.load(source)
    return source


def _inputs(by_name: dict[str, Any]) -> list[Any]:
    return [by_name[name] for name in ("x", "weight", "bias") if name in by_name]


def _peers(problem: Any, tensors: Tensors) -> dict[str, Call]:
    inputs = _inputs(tensors)
    module = _inductor().load(_sources[_name(problem)].result())
    # A module empties the list that it is given.
    peers = {
        "eager": partial(EAGER[problem.op], *inputs),
        "Inductor": lambda: module.call(list(inputs))[0],
    }
    right, compiled = (each().float() for each in peers.values())
    if not (compiled - right).norm() <= MOST_DIFFERENCE * right.norm():
        raise ValueError("Inductor's result differs from eager PyTorch's")
    return peers
