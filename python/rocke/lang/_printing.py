"""What a kernel printed, from the records that its threads logged. See src/lang/built.h."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rocke._native import Printed

LOG_WORDS = 1 << 22
_HEAD = 6
_ELEMENT = np.dtype([("argument", "i4"), ("index", "i4"), ("bits", "i8")])
_MOST_THREADS = 64

Threads = dict[int, NDArray[Any]]


def text_of(log: NDArray[np.int32], formats: Sequence[Sequence[Printed]]) -> str:
    """Each print once for each workgroup and time that it ran, a workgroup at a time."""
    groups: dict[tuple[int, ...], dict[tuple[int, int], Threads]] = defaultdict(
        lambda: defaultdict(dict)
    )
    times: Counter[tuple[int, ...]] = Counter()
    at, end = 1, min(int(log[0]) + 1, len(log))
    while at + _HEAD <= end:
        number, x, y, z, thread, count = head = tuple(log[at : at + _HEAD].tolist())
        if end == len(log) and not log[at:].any():
            break
        times[head] += 1
        elements = log[at + _HEAD : at + _HEAD + 4 * count].view(_ELEMENT)
        groups[z, y, x][number, times[head]][thread] = elements
        at += _HEAD + 4 * count
    lines = []
    for place, prints in sorted(groups.items()):
        label = f"workgroup {place[::-1]}: " if len(groups) > 1 or any(place) else ""
        for (number, _), threads in prints.items():
            lines += [label + line for line in _lines(formats[number], threads)]
    return "\n".join(lines + ["(the kernel printed more than the log holds)"] * (end == len(log)))


def _lines(parts: Sequence[Printed], threads: Threads) -> Iterator[str]:
    """One line if the threads agree; else one for each."""
    everything = np.concatenate(list(threads.values()))
    tiles = {i: _value(part, i, everything) for i, part in enumerate(parts) if part.is_tile}
    texts = {
        thread: " ".join(tiles.get(i) or _value(part, i, own) for i, part in enumerate(parts))
        for thread, own in sorted(threads.items())
    }
    if len(set(texts.values())) == 1:
        yield texts.popitem()[1]
        return
    for thread, text in list(texts.items())[:_MOST_THREADS]:
        yield f"thread {thread}: {text}"
    if len(texts) > _MOST_THREADS:
        yield f"... and {len(texts) - _MOST_THREADS} more threads"


def _value(part: Printed, position: int, elements: NDArray[Any]) -> str:
    if not part.dtype:
        return part.text
    own = elements[elements["argument"] == position]
    bits = np.zeros(part.shape, np.int64)
    bits.flat[own["index"]] = own["bits"]
    values: NDArray[Any] = bits.astype(bool) if part.dtype == "i1" else bits
    if part.dtype.startswith("u"):
        values = bits.view(np.uint64)
    elif not part.dtype.startswith("i"):
        values = bits.view(np.float64).astype(np.float64 if part.dtype == "f64" else np.float32)
    if not part.shape:
        return str(values[()])
    return "\n" * (values.ndim >= 2) + np.array2string(values, max_line_width=160, precision=4)
