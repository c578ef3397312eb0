"""A batch of sequences on the device, and the steps that advance it.

    prefill:  a chunk of the prompts -> model -> penalise, ban, sample -> advance the rows that end
    decode:   each row's last token  -> model -> penalise, ban, sample -> advance

`advance` leaves the next decode's inputs on the device, so the host only replays.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rocke import ops
from rocke._invoke import _invariant
from rocke.torch._generate.attention import PAGE
from rocke.torch._generate.kernels import advance, ban_tokens
from rocke.torch._generate.program import Inputs, Memory, Program
from rocke.torch._generate.settings import Ids, Settings
from rocke.torch._generate.steps import Graphs
from rocke.torch._library import device_for

_LEAST_CAPACITY = 1024
_FREE_TOKENS = 128  # so few take little more time than the reading of the weights
_FOLD, _DECODE = -1, 0  # any other step is a prefill, and goes by its number of tokens


def _power_of_two(count: int, least: int) -> int:
    return max(1 << (count - 1).bit_length(), least)


def _bucket(tokens: int) -> int:
    """16, 32, 48, 64, 96, 128, 160, 192, 224, 256, 320 and so on: at most a quarter is padding."""
    step = max(_power_of_two(tokens, 1) // 8, 16 if tokens <= 64 else 32)
    return -(-tokens // step) * step


@dataclass(frozen=True)
class Shape:
    """All that the steps of a batch depend on. The values of the settings are in device memory."""

    rows: int
    capacity: int  # the most tokens of a sequence
    sampling: tuple[str, ...]
    penalized: bool
    stops: int
    bans: int
    invariant: bool

    @staticmethod
    def of(rows: int, longest: int, settings: Settings) -> "Shape":
        return Shape(
            rows,
            _power_of_two(longest, _LEAST_CAPACITY),
            tuple(settings.sampling),
            settings.repetition != 1,
            _power_of_two(len(settings.stops), 4),
            _power_of_two(len(settings.bans), 4) if settings.bans else 0,
            _invariant.get(),
        )


class Fields:
    """Small arrays that lie together, on the host and on the device, so one copy sets them all."""

    def __init__(self, device: torch.device, **fields: tuple[str, int]) -> None:
        sizes = [-(-np.dtype(kind).itemsize * count // 16) * 16 for kind, count in fields.values()]
        self._host = np.zeros(sum(sizes), np.uint8)
        self._device = torch.zeros(sum(sizes), dtype=torch.uint8, device=device)
        self.host, self._views = {}, {}
        for (name, (kind, count)), start in zip(fields.items(), np.cumsum([0, *sizes])):
            self.host[name] = self._host[start:].view(kind)[:count]
            self._views[name] = self._device[start:].view(getattr(torch, kind))[:count]

    def __getitem__(self, name: str) -> Tensor:
        return self._views[name]

    def set(self, rest: int = 0, /, **values: Any) -> None:
        """Writes the start of these arrays on the host, and fills the remainder with `rest`."""
        for name, value in values.items():
            self.host[name][: len(value)], self.host[name][len(value) :] = value, rest

    def upload(self) -> None:
        self._device.copy_(torch.from_numpy(self._host), non_blocking=True)


class Batch:
    def __init__(
        self, program: Program, shape: Shape, graphs: Graphs, device: torch.device
    ) -> None:
        self._program, self._shape, self._graphs, self._device = program, shape, graphs, device
        rows, capacity = shape.rows, shape.capacity
        each_row = dict.fromkeys(("lengths", "counts", "stopped"), ("int32", rows))
        self._state = Fields(
            device,
            **dict.fromkeys(("ids", "positions"), ("int64", rows)) | each_row,
            **dict.fromkeys(("temperature", "top_p", "min_p", "repetition"), ("float32", 1)),
            **dict.fromkeys(("top_k", "seed"), ("int64", 1)),
            **dict.fromkeys(("banned", "until"), ("int32", shape.bans)),
            stops=("int32", shape.stops),
            starts=("int32", rows + 1),
        )
        self.table = np.full((rows, capacity // PAGE), -1, np.int32)
        self._table = torch.tensor(self.table, device=device)
        self.drawn = torch.zeros(capacity, rows, dtype=torch.int32, device=device)
        self._prompts = self.drawn.new_zeros(rows, capacity * shape.penalized)
        self._positions = torch.arange(capacity, device=device)
        self._states = [
            torch.zeros(rows, *form, dtype=dtype, device=device)
            for form, dtype in program.state_forms
        ]
        self._folded: list[Tensor] | None = None
        self._folding = [_FOLD] if program.has_folded else []
        self._chunks: dict[int, Fields] = {}
        self._steps: dict[int, Callable[[], None]] = {}
        # A captured step needs only the addresses, so a weight is not kept alive between calls.
        self.weights: Sequence[Tensor] = ()
        self.caches: Sequence[Tensor] = ()

    def forget_steps(self) -> None:
        """For when a weight or a cache has moved."""
        self._steps.clear()

    def upload_table(self) -> None:
        self._table.copy_(torch.from_numpy(self.table), non_blocking=True)

    def begin(self, prompts: list[Ids], settings: Settings) -> None:
        """Takes the settings of a call."""
        self.table.fill(-1)
        state = self._state
        state.set(**{name: [value] for name, value in settings.sampling.items()})
        state.set(
            seed=[settings.seed], repetition=[settings.repetition], starts=range(len(prompts) + 1)
        )
        state.set(
            -1, stops=settings.stops, banned=[*settings.bans], until=[*settings.bans.values()]
        )
        if self._shape.penalized:
            padded = np.full(self._prompts.shape, -1, np.int32)
            for row, prompt in zip(padded, prompts):
                row[: len(prompt)] = prompt
            self._prompts.copy_(torch.from_numpy(padded), non_blocking=True)
            self.drawn.fill_(-1)

    def prefill(
        self, sequences: list[Ids], chunk: int, count: int, stopped: Any, then_decode: bool
    ) -> None:
        """Reads the sequences from their starts, and draws the token number `count` of each."""
        lengths = np.array([len(each) for each in sequences])
        chunks = list(_chunks(sequences, lengths, chunk))
        sizes = [self._size_for(len(each["ids"])) for each in chunks]
        self._make([*self._folding, *sizes, *[_DECODE] * then_decode])
        self._state.set(lengths=lengths, counts=[count] * len(lengths), stopped=stopped)
        self._state.upload()
        if self._states:
            torch._foreach_zero_(self._states)
        self.fold()
        for tokens, each in zip(sizes, chunks):
            self._chunks[tokens].set(**each)
            self._chunks[tokens].upload()
            self._steps[tokens]()

    def fold(self) -> None:
        """Brings the tables and constants up to date with the weights."""
        self._make(self._folding)
        for key in self._folding:
            self._steps[key]()

    def decode(self) -> None:
        if _DECODE not in self._steps:
            self._make([_DECODE])
        self._steps[_DECODE]()

    def _size_for(self, tokens: int) -> int:
        """A graph that exists is worth some padding, since a new one may compile kernels."""
        near = (
            each for each in self._steps if tokens <= each <= max(tokens * 3 // 2, _FREE_TOKENS)
        )
        return min(near, default=_bucket(tokens))

    def _make(self, wanted: list[int]) -> None:
        if missing := [key for key in dict.fromkeys(wanted) if key not in self._steps]:
            self._steps |= zip(missing, self._graphs.make(map(self._function, missing)))

    def _function(self, key: int) -> Callable[[], None]:
        if key in (_FOLD, _DECODE):
            return self._fold if key == _FOLD else self._decode
        rows = self._shape.rows
        if key not in self._chunks:
            self._chunks[key] = Fields(
                self._device,
                **dict.fromkeys(("ids", "positions"), ("int64", key)),
                **dict.fromkeys(("lengths", "last", "due"), ("int32", rows)),
                starts=("int32", rows + 1),
            )
        chunk = self._chunks[key]
        return lambda: self._choose(self._forward(chunk, chunk["last"]), chunk["due"])

    def _fold(self) -> None:
        values = self._program.fold(self.weights, self._positions)
        if self._folded is None:
            self._folded = [each.clone() for each in values]
        for kept, each in zip(self._folded, values):
            kept.copy_(each)

    def _decode(self) -> None:
        self._choose(self._forward(self._state, None), None)

    def _forward(self, given: Fields, last_tokens: Tensor | None) -> Tensor:
        memory = Memory(self.weights, self._folded or (), self.caches, self._states)
        inputs = Inputs(
            given["ids"], given["positions"], self._table, given["starts"], given["lengths"]
        )
        return self._program.run(memory, inputs, last_tokens)

    def _choose(self, logits: Tensor, due: Tensor | None) -> None:
        state, shape, device = self._state, self._shape, device_for(logits)
        if shape.penalized:
            logits = logits.float()  # as Transformers does, or the penalty would be rounded
            history = {"tokens": self.drawn.T, "prompt": self._prompts}
            ops.penalize(
                logits, **history, repetition=state["repetition"], out=logits, device=device
            )
        if shape.bans:
            ban_tokens(logits, state["banned"], state["until"], state["counts"], device=device)
        if shape.sampling:
            filters = {name: state[name] for name in (*shape.sampling, "seed")}
            sampled = ops.sample(logits, **filters, offset=state["counts"], device=device)
        else:
            sampled = ops.sample(logits, temperature=0.0, device=device)
        rows = [state[name] for name in ("ids", "positions", "lengths", "counts", "stopped")]
        advance(sampled, state["stops"], self.drawn, *rows, due, device=device)


def _chunks(sequences: list[Ids], lengths: Ids, chunk: int) -> Iterator[dict[str, Any]]:
    """Lays the sequences end to end and cuts them. A sequence with no token in a chunk is idle."""
    ids, ends = np.concatenate(sequences), np.cumsum(lengths)
    positions = np.arange(len(ids)) - np.repeat(ends - lengths, lengths)
    for first in range(0, len(ids), chunk):
        end = min(first + chunk, len(ids))
        starts = np.clip([0, *ends], first, end) - first
        busy = np.diff(starts) > 0
        yield {
            "ids": ids[first:end],
            "positions": positions[first:end],
            "starts": starts,
            "lengths": (lengths - np.maximum(ends - end, 0)) * busy,
            "last": np.maximum(starts[1:] - 1, 0),
            "due": busy & (ends <= end),
        }
