"""Recording the shapes that a model's layers meet, and trying rocke's kernels on each."""

import math
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor, nn

from rocke import devices
from rocke._arrays import dtype_name
from rocke._native import Device
from rocke.errors import CompileError
from rocke.torch._layers import Forward, own_forward, put_on_rocke, takes, with_parameters
from rocke.torch._library import autocasting, device_for

# The seconds that its argument takes.
Timer = Callable[[Callable[[], object]], float]

_ROUNDS = 5
_CALLS = 20  # in a round


@dataclass
class Trial:
    """One shape of one kind of layer. Errors are the largest, over the largest element."""

    kind: str
    input: str
    weight: str
    rows: int
    device: Device
    layers: list[str] = field(default_factory=list)
    calls: int = 0
    error: float = math.nan
    torch_error: float = math.nan
    seconds: float | None = None
    torch_seconds: float | None = None
    failure: str = ""

    @property
    def slower(self) -> bool:
        return (self.seconds or 0) > (self.torch_seconds or 0)


def eager_seconds(work: Callable[[], object]) -> float:
    """The time until the work is done: the host's or the GPU's, whichever is longer."""
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    wait()
    start = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - start


def graph_seconds(work: Callable[[], object]) -> float:
    """The GPU's time alone, as in a captured graph."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        work()  # libraries set a stream up at its first use, which cannot be captured
        graph.capture_begin()
        try:
            work()
        finally:
            graph.capture_end()
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    graph.replay()  # keeps the GPU busy while the timed one is enqueued
    start.record()
    graph.replay()
    stop.record()
    stop.synchronize()
    return float(start.elapsed_time(stop)) / 1e3


def run_trials(
    layers: Mapping[str, tuple[nn.Module, Forward]],
    example: Callable[[], object],
    timer: Timer | None,
) -> list[Trial]:
    """Runs `example` on the layers as they are, then tries each shape that it gave them."""
    found: dict[tuple[Any, ...], tuple[Trial, Tensor, torch.dtype | None]] = {}

    def record(name: str, layer: nn.Module, args: tuple[Any, ...]) -> None:
        forward = layers[name][1]
        if len(args) != 1 or not takes(layer, forward, x := args[0]) or x.numel() == 0:
            return
        cast = torch.get_autocast_dtype(x.device.type) if autocasting(x) else None
        forms = [(t.shape, t.stride(), t.dtype, t.device) for t in (x, *layer.parameters())]
        key = (type(layer), forward, cast, *forms)
        if key not in found:
            device = devices.device(device_for(x) if x.is_cpu else x.device)
            weight = "" if layer.weight is None else _describe(layer.weight)
            rows = x.numel() // x.shape[-1]
            found[key] = (
                Trial(type(layer).__name__, _describe(x), weight, rows, device),
                _keep(x),
                cast,
            )
        trial = found[key][0]
        trial.calls += 1
        if name not in trial.layers:
            trial.layers.append(name)

    hooks = [
        layer.register_forward_pre_hook(partial(record, name))
        for name, (layer, _) in layers.items()
    ]
    with torch.no_grad():
        try:
            example()
        finally:
            for hook in hooks:
                hook.remove()
        for trial, x, cast in found.values():
            alike = [layers[name][0] for name in trial.layers]
            with (
                torch.autocast(x.device.type, cast, enabled=cast is not None),
                torch.cuda.device_of(x),
            ):
                _try(trial, alike, layers[trial.layers[0]][1], x, timer)
    return [trial for trial, _, _ in found.values()]


def _describe(tensor: Tensor) -> str:
    return f"{dtype_name(tensor.dtype)}[{','.join(map(str, tensor.shape))}]"


def _keep(x: Tensor) -> Tensor:
    """A copy with the same strides and alignment, so that it meets the same kernel."""
    offset = x.data_ptr() % 16 // x.itemsize
    span = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride()))
    memory = x.new_empty(offset + span)
    memory[offset:] = x.as_strided((span,), (1,))
    return memory.as_strided(x.shape, x.stride(), offset)


def _try(
    trial: Trial, layers: list[nn.Module], forward: Forward, x: Tensor, timer: Timer | None
) -> None:
    try:
        ours = forward(layers[0], x)
    except (TypeError, ValueError, CompileError) as error:
        trial.failure = str(error).partition("\n")[0]
        return
    theirs = own_forward(layers[0], x)
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        trial.failure = f"it gives {_describe(ours)}, and PyTorch {_describe(theirs)}"
        return
    wide = torch.float64 if theirs.dtype == torch.float32 else torch.float32
    with torch.autocast(x.device.type, enabled=False):
        exact = own_forward(with_parameters(layers[0], lambda each: each.to(wide)), x.to(wide))
    known = exact.isfinite() & theirs.isfinite()
    largest = float(exact.abs().where(known, 0).max()) or 1.0
    trial.error, trial.torch_error = (
        float((each - exact).abs().where(known, 0).max()) / largest for each in (ours, theirs)
    )
    # PyTorch may be exact by luck, so one rounding and a float32 sum in another order are allowed.
    rounding = torch.finfo(ours.dtype).eps / 2 + torch.finfo(torch.float32).eps * x.shape[-1] ** 0.5
    if not trial.error <= max(2 * trial.torch_error, rounding):
        trial.failure = "its error is too large"
    elif timer is not None or not trial.device.emulated:
        _time(trial, layers, forward, x, timer or eager_seconds)


def _time(trial: Trial, layers: list[nn.Module], forward: Forward, x: Tensor, timer: Timer) -> None:
    # The layers take turns, as in the model, so that one weight does not stay in the cache.
    turns = list(islice(cycle(layers), max(_CALLS, len(layers))))
    twins = [with_parameters(layer, lambda each: each) for layer in turns]
    for twin in twins:
        put_on_rocke(twin, forward)

    def run(rivals: list[nn.Module]) -> None:
        for layer in rivals:
            layer.forward(x)

    rounds = [[timer(partial(run, each)) for each in (twins, turns)] for _ in range(_ROUNDS + 1)]
    trial.seconds, trial.torch_seconds = (
        statistics.median(t) / len(turns) for t in zip(*rounds[1:])
    )
