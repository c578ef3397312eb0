"""The host's view of the tokens that a batch draws. It runs behind the GPU, and never stalls it."""

from collections import deque
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rocke.torch._generate.settings import Ids, Settings

_AHEAD = 2  # steps that stay queued while the host waits for an earlier one
_UNWATCHED = 64  # steps between two looks while nothing can stop and nobody listens


class Reader:
    def __init__(self, drawn: Tensor, settings: Settings, streamer: Any) -> None:
        self._drawn, self._settings, self._streamer = drawn, settings, streamer
        self._queued: deque[tuple[int, Any]] = deque()
        self._rows: list[Ids] = []
        self._count = 0
        self.stopped = np.zeros(drawn.shape[1], bool)

    def after(self, steps: int) -> bool:
        """Is told that so many steps are queued. True once every row is known to have stopped."""
        settings = self._settings
        watched = self._streamer is not None or (settings.stops and steps > settings.least_tokens)
        if not self._drawn.is_cuda:
            self._read(steps)
        elif watched or steps % _UNWATCHED == 0:
            self._queued.append((steps, torch.cuda.current_stream().record_event()))
            self._catch_up(_AHEAD)
        return bool(self.stopped.all())

    def finish(self, steps: int) -> None:
        """Waits for the tokens of the first so many steps."""
        if self._streamer is not None:
            self._catch_up(0)
        self._read(steps)

    def _catch_up(self, ahead: int) -> None:
        while self._queued and (len(self._queued) > ahead or self._queued[0][1].query()):
            steps, event = self._queued.popleft()
            event.synchronize()
            with torch.cuda.stream(_copy_stream(self._drawn.device)):
                self._read(steps)

    def _read(self, steps: int) -> None:
        """The copy comes after the current stream's work."""
        if steps <= self._count or self.stopped.all():
            return
        tokens = self._drawn[self._count : steps].cpu().numpy().astype(np.int64)
        ended = (tokens[..., None] == np.array(self._settings.stops, np.int64)).any(axis=-1)
        ended = np.logical_or.accumulate(np.concatenate([self.stopped[None], ended]))
        tokens = np.where(ended[:-1], self._settings.pad, tokens)[~ended[:-1].all(axis=1)]
        self._count, self.stopped = steps, ended[-1]
        self._rows.append(tokens)
        for row in tokens if self._streamer is not None else ():
            self._streamer.put(torch.tensor(row, device="cpu"))

    def tokens(self) -> Ids:
        """[batch, steps], of those that were read."""
        return np.concatenate(self._rows).T


@cache
def _copy_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)
