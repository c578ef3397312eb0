"""One problem's times."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from rocke import devices, timing
from rocke._invoke import Invocation, NoOpError, intercept, invoke, operation
from rocke._native import Device
from rocke.benchmark import _peers
from rocke.catalogue import Problem
from rocke.lang import Kernel
from rocke.profiling import evidence, profile
from rocke.tuning import _compare
from rocke.tuning._kernels import KernelCall
from rocke.tuning._problems import Saved, host_arrays

_WARM_UP_ROUNDS = 3
ROUNDS = 25
_MOST_EMULATED = 20_000_000  # instructions, which take a few seconds

Peer = Callable[[dict[str, Any], dict[str, Any]], timing.Call]


@dataclass(frozen=True)
class Measurement:
    seconds: float  # the median
    low: float  # the first and third quartiles
    high: float
    tflops: float
    terabytes_per_second: float  # each byte that the call needs, counted once


@dataclass(frozen=True)
class Report:
    op: str
    problem: str
    evidence: str
    config: str
    times: dict[str, Measurement]  # "rocke", then the peers
    notes: list[str]  # why a peer is missing, or a modelled time is in doubt


def bench(
    problem: Problem | KernelCall | Callable[[], object],
    *,
    device: str | Device | None = None,
    rounds: int = ROUNDS,
    flush: bool = True,
    peers: bool | Mapping[str, Peer] = True,
    codegen: str | None = None,
    flops: float | None = None,
) -> Report:
    """Times a `rocke.tuning.problem` on random data, in turns with PyTorch's own kernels.

    It also times a function that calls a kernel of your own, such as `lambda: add(x, y, out)`, on
    copies of its tensors. `flops` is the work of a call, which rocke knows only for its own ops.

    `peers` may add others: each takes the torch tensors and the options by name, and gives a
    function that returns the result. On the emulator the one time is modelled, and has no peers.
    """
    if rounds < 1:
        raise ValueError(f"rounds must be at least 1, not {rounds}.")
    if not isinstance(problem, Problem):
        call = _kernel_call(problem)
        own = peers if isinstance(peers, Mapping) else {}
        place = devices.device(device or call.device)
        return _bench_kernel(call, place, rounds, flush, own, codegen or call.codegen, flops or 0)
    codegen = codegen or "llvm"
    device = devices.device(device)
    host, _ = host_arrays(problem, device)
    op, options = operation(problem.op), problem.options()
    notes = [why] if peers and (why := _peers.obstacle(device)) else []
    compared = bool(peers) and not notes
    tensors = {
        name: _peers.to_torch(array, device) if compared else device.upload(array)
        for name, array in host.items()
    }
    plan = Invocation(op, tensors, options, device, problem.config, codegen).plan()

    def ours() -> None:
        invoke(op, tensors | options, device, problem.config, codegen)

    if device.emulated:
        samples = {"rocke": [_modelled(device, ours, notes) if plan.specs else 0.0]}
    else:
        ours()
        rivals: dict[str, timing.Call] = {"rocke": ours}
        if compared:
            more = peers if isinstance(peers, Mapping) else {}
            rivals |= _peers.agreeing(problem.op, tensors, options, more, notes)
        timing.in_turns(device, rivals, _WARM_UP_ROUNDS, flush)
        samples = timing.in_turns(device, rivals, rounds, flush)

    shares, flops = problem.shares_used(host), problem.flops_on(host) if flops is None else flops
    size = sum(array.nbytes * shares.get(name, 1) for name, array in host.items())
    times = {name: _summary(each, flops, size) for name, each in samples.items()}
    return Report(problem.op, str(problem), evidence(device), plan.config, times, notes)


def _kernel_call(problem: object) -> KernelCall:
    if isinstance(problem, KernelCall):
        return problem
    if callable(problem) and not isinstance(problem, Kernel):
        with suppress(NoOpError):
            if (call := intercept(problem)).operation.program:
                return KernelCall.of(call)
    raise TypeError(
        "bench takes what rocke.tuning.problem(...) gives, or a function that calls a kernel of "
        f"your own, not {problem!r}."
    )


def _bench_kernel(
    call: KernelCall,
    device: Device,
    rounds: int,
    flush: bool,
    peers: Mapping[str, Peer],
    codegen: str,
    flops: float,
) -> Report:
    plan, tensors = call.plan(device.arch, device, call.config), call.tensors(device)
    notes = [why] if peers and (why := _peers.obstacle(device)) else []

    def ours() -> None:
        invoke(call.operation, tensors | call.options(), device, call.config, codegen)

    before = call.tensors(device, plan.written)

    def reset() -> None:
        for name, each in before.items():
            _compare.copy(device, each, tensors[name])

    if device.emulated:
        samples = {"rocke": [_modelled(device, ours, notes, reset) if plan.specs else 0.0]}
    else:
        ours()
        rivals: dict[str, timing.Call] = {"rocke": ours}
        if peers and not notes:
            if len(plan.written) != 1:
                raise ValueError(f"peers give one result, but {call.op} writes {plan.written}.")
            fresh = call.tensors(device) | {"": tensors[plan.written[0]]}
            theirs = {
                name: _peers.to_torch(Saved.of(each, device).array().copy("K"), device)
                for name, each in fresh.items()
            }
            expected = theirs.pop("")
            rivals |= _peers.agreeing("", theirs, call.options(), peers, notes, expected)
        timing.in_turns(device, rivals, _WARM_UP_ROUNDS, flush, reset)
        samples = timing.in_turns(device, rivals, rounds, flush, reset)

    times = {name: _summary(each, flops, call.size_in_bytes()) for name, each in samples.items()}
    return Report(call.op, str(call), evidence(device), call.config or plan.config, times, notes)


def _modelled(
    device: Device, call: timing.Call, notes: list[str], reset: timing.Call | None = None
) -> float:
    """A small problem is run too, which corrects what the model's sample of it missed."""
    launches = profile(call, partial=True)
    if sum(launch.instructions for launch in launches) <= _MOST_EMULATED:
        return timing.seconds(device, call, reset=reset)
    notes += [
        f"the time of {each.kernel} is in doubt: {each.doubt}" for each in launches if each.doubt
    ]
    return sum(launch.seconds for launch in launches)


def _summary(samples: list[float], flops: float, size: float) -> Measurement:
    low, median, high = map(float, np.percentile(samples, (25, 50, 75)))
    rate = 1e-12 / median if median > 0 else math.nan
    return Measurement(median, low, high, flops * rate, size * rate)
