"""Times rivals on one GPU, in turns, so that clocks and heat treat them alike."""

import random
import statistics
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from itertools import cycle

import torch

ROUNDS = 9
ROUND_SECONDS = 0.02


def seconds_each(
    rivals: Mapping[str, Callable[[], object]],
    rounds: int = ROUNDS,
    round_seconds: float = ROUND_SECONDS,
    multiple: int = 1,
) -> dict[str, float]:
    """The median time of one call. Calls are replayed from a graph, so the host is not timed.

    A graph holds a `multiple` of calls, for rivals that use that many tensors in rotation.
    """
    for call in rivals.values():
        call()
    trial = _capture(next(iter(rivals.values())), 2)
    calls = max(2, min(100, round(round_seconds / (min(_replay(trial), _replay(trial)) / 2))))
    calls = -(-calls // multiple) * multiple
    graphs = {name: _capture(call, calls) for name, call in rivals.items()}
    order = random.Random(0)
    times: dict[str, list[float]] = {name: [] for name in graphs}
    for _ in range(rounds + 1):
        for name in order.sample(list(graphs), len(graphs)):
            times[name].append(_replay(graphs[name]) / calls)
    return {name: statistics.median(own[1:]) for name, own in times.items()}


def in_rotation(calls: Iterable[Callable[[], object]]) -> Callable[[], object]:
    """A rival that makes the next of these calls each time, so that L2 does not hold its data."""
    turns = cycle(list(calls))
    return lambda: next(turns)()


@cache
def _stream_and_pool() -> tuple[torch.cuda.Stream, torch.cuda.CUDAGraph]:
    """All graphs share the memory of one that is never freed."""
    stream, keeper = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(keeper, stream=stream):
        torch.zeros(1, device="cuda")
    return stream, keeper


def _capture(call: Callable[[], object], times: int) -> torch.cuda.CUDAGraph:
    # torch.cuda.graph would empty the allocator's cache, which takes longer than the timing.
    graph, (stream, keeper) = torch.cuda.CUDAGraph(), _stream_and_pool()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        graph.capture_begin(keeper.pool())
        try:
            for _ in range(times):
                call()
        finally:
            graph.capture_end()
    return graph


def _replay(graph: torch.cuda.CUDAGraph) -> float:
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    graph.replay()
    stop.record()
    stop.synchronize()
    return float(start.elapsed_time(stop)) / 1e3
