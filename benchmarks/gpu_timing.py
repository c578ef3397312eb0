"""Times rivals on one GPU, in turns, so that clocks and heat treat them alike."""

import statistics
from collections.abc import Callable, Mapping

import torch

ROUNDS = 9
ROUND_SECONDS = 0.02


def seconds_each(rivals: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """The median time of one call. Calls are replayed from a graph, so the host is not timed."""
    for call in rivals.values():
        call()
    first = next(iter(rivals.values()))
    calls = max(2, min(200, round(ROUND_SECONDS / (_replay(_capture(first, 2)) / 2))))
    graphs = {name: _capture(call, calls) for name, call in rivals.items()}
    rounds = [[_replay(graph) / calls for graph in graphs.values()] for _ in range(ROUNDS + 1)]
    return dict(zip(graphs, map(statistics.median, zip(*rounds[1:]))))


def _capture(call: Callable[[], object], times: int) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(times):
            call()
    return graph


def _replay(graph: torch.cuda.CUDAGraph) -> float:
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    graph.replay()
    stop.record()
    stop.synchronize()
    return float(start.elapsed_time(stop)) / 1e3
