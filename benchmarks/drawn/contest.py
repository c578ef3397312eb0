"""Runs one problem beside its peers on the GPU, and checks that they agree."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from gpu_timing import seconds_each

import rocke
from drawn.report import Result
from drawn.tensors import TYPES, tensors_for

Tensors = dict[str, torch.Tensor]
Call = Callable[[], Any]

# In norm. It shows that a rival does the same work; the tests judge rounding.
MOST_DIFFERENCE = 0.02
ROTATED_BYTES, MOST_COPIES = 150e6, 32
ROUNDS, ROUND_SECONDS = 5, 0.002


@dataclass(frozen=True)
class Case:
    group: str  # names a goal
    problem: Any
    # Calls by name. Each returns the op's first result, or several in a dict by the op's names.
    peers: Callable[[Any, Tensors], Mapping[str, Call]]
    # Tensors that are used in rotation, so that they come from memory, as a model's weights do.
    rotated: tuple[str, ...] = ()
    # Is timed with the problem, and runs before it: the forward pass of a backward one.
    first: Callable[[Any, Tensors], Any] | None = None


def run(case: Case, device: Any, configs: Sequence[str]) -> tuple[Result, dict[str, float]]:
    """The dispatcher's choice beside the best peer, and the time of each of `configs`."""
    problem = case.problem
    tensors = tensors_for(problem, device.arch)
    outputs = {
        name: torch.empty(shape, dtype=TYPES[dtype], device="cuda")
        for name, shape, dtype in problem.plan(device.arch).outputs
    }
    size = sum(tensors[name].nbytes for name in case.rotated)
    copies = [tensors] + [
        tensors | {name: tensors[name].clone() for name in case.rotated}
        for _ in range(min(int(ROTATED_BYTES / size), MOST_COPIES) if size else 0)
    ]

    def ours(problem: Any, tensors: Tensors) -> None:
        if case.first:
            case.first(problem, tensors)
        problem.run(tensors | outputs, device)

    peers = [case.peers(problem, each) for each in copies]
    rivals = {name: _in_rotation([each[name] for each in peers]) for name in peers[0]}
    expected = next(iter(peers[0].values()))()
    if not isinstance(expected, Mapping):
        expected = {next(iter(outputs)): expected}
    expected = {name: each.detach().float() for name, each in expected.items()}

    chosen = rocke.ops.explain(problem.run, tensors | outputs, device).config
    for config in dict.fromkeys([chosen, *configs]):
        calls = [partial(ours, problem.replace(config=config), each) for each in copies]
        for each in outputs.values():
            each.view(torch.uint8).fill_(0xFF)
        try:
            calls[0]()
            _check(tensors | outputs, expected)
        except (ValueError, rocke.CompileError) as error:
            if config == chosen:
                raise
            print(f"FAILED {problem} with {config}: {str(error).splitlines()[0]}")
        else:
            rivals[config] = _in_rotation(calls)
    times = seconds_each(rivals, ROUNDS, ROUND_SECONDS, len(copies))
    theirs, peer = min((times.pop(name), name) for name in peers[0])
    note = f"[{peer}] {chosen}"
    return Result(case.group, f"{problem.op} {problem}", times[chosen], theirs, note), times


def _in_rotation(calls: Sequence[Call]) -> Call:
    turns = itertools.cycle(calls)
    return lambda: next(turns)()


def _check(results: Tensors, expected: Tensors) -> None:
    for name, right in expected.items():
        difference = float((results[name].float().view(right.shape) - right).norm() / right.norm())
        if not difference <= MOST_DIFFERENCE:
            raise ValueError(f"its {name} differs from the peer's by {difference:.1%}")
