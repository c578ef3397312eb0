"""Times calls on a device, for tuning and benchmarks."""

import random
from collections.abc import Callable, Mapping
from functools import cache

import numpy as np

from rocke import ops
from rocke._native import Device

# Twice the largest last-level cache, an MI300X's. Reading it also takes a GPU long enough for the
# host to enqueue the timed call behind it.
_FLUSH_SHAPE = (1 << 14, 1 << 13)

Call = Callable[[], object]


@cache
def _flusher(device: Device) -> Call:
    """It only reads, since a cache full of written lines would charge the next kernel for them."""
    rows = device.upload(np.zeros(_FLUSH_SHAPE, np.float32))
    sums = device.upload(np.zeros(_FLUSH_SHAPE[0], np.float32))
    return lambda: ops.sum(rows, axis=-1, out=sums)


def seconds(device: Device, call: Call, flush: bool = True, reset: Call | None = None) -> float:
    """One call's time on a GPU, without the host's. With `flush`, the caches hold nothing of it.

    `reset` runs untimed before each call, to put back what the one before wrote.
    """
    if reset:
        reset()
    # The model starts each launch cold, and _flusher would keep an emulator for ever.
    if device.emulated:
        return device.time(call)
    _flusher(device)()
    if not flush:
        call()
        if reset:
            reset()
    return device.time(call)


def in_turns(
    device: Device,
    rivals: Mapping[str, Call],
    rounds: int,
    flush: bool = True,
    reset: Call | None = None,
) -> dict[str, list[float]]:
    """Each rival's times. They take turns in a changing order, so that heat treats them alike."""
    order = random.Random(0)
    times: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(rounds):
        for name in order.sample(list(rivals), len(rivals)):
            times[name].append(seconds(device, rivals[name], flush, reset))
    return times
