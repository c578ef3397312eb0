"""The host's loop over one trace of a model, with the cache and the graphs that it has made."""

import copy
import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rocke.torch._generate.batch import Batch, Shape
from rocke.torch._generate.pages import Pages
from rocke.torch._generate.reader import Reader
from rocke.torch._generate.settings import Ids, Prompts, Settings
from rocke.torch._generate.steps import Graphs
from rocke.torch._generate.trace import trace
from rocke.torch._generate.twin import Survey, survey

_MOST_BATCHES = 8
_STRETCH = 256  # steps for which pages are given out at once


def _places(weights: Sequence[Any]) -> list[Any]:
    return [(each.data_ptr(), each.shape, each.dtype) for each in weights]


class Engine:
    def __init__(self, model: Any, now: Survey) -> None:
        self.traced = trace(model, now)
        # A hook may have changed its own variables as it was traced.
        self._form, self._configs = survey(model).form, copy.deepcopy(now.configs)
        self._weights: list[weakref.ref[Tensor]] = []
        self._places: list[Any] = []
        self._pages = Pages(self.traced.program.cache_forms, self.traced.device)
        self._graphs = Graphs(self.traced.device)
        self._batches: dict[Shape, Batch] = {}
        # When its frequencies change, Phi-3 drops its cache and reads the sequences again.
        self._restarts = hasattr(model.config, "original_max_position_embeddings") and (
            "prepare_inputs_for_generation" in vars(type(model))
        )

    def fits(self, now: Survey) -> bool:
        """Whether the trace still holds."""
        return self._form == now.form and self._configs == now.configs

    def adopt(self, weights: list[Tensor]) -> None:
        self._weights = list(map(weakref.ref, weights))
        if (places := _places(weights)) != self._places:
            self._places = places
            self.forget_steps()

    def last_weights(self) -> list[Any] | None:
        """Those that were adopted, if none has moved, so that the graphs are safe to run."""
        weights = [each() for each in self._weights]
        alive = weights and all(each is not None for each in weights)
        return weights if alive and _places(weights) == self._places else None

    def objection(self, model: Any, prompts: Prompts, settings: Settings) -> Exception | None:
        traced, name = self.traced, type(model).__name__
        ids = np.concatenate(prompts.tokens)
        if (wrong := ids[(ids < 0) | (ids >= traced.vocabulary)]).size:
            return ValueError(f"input_ids holds {wrong[0]}; {name} has {traced.vocabulary} ids.")
        longest = max(map(len, prompts.tokens)) + settings.new_tokens - 1
        if rows := traced.program.learned_positions:
            rows = min(rows, getattr(model.config, "max_position_embeddings", rows))
            if longest > rows:
                return ValueError(
                    f"the prompt and its new tokens need {longest} positions; {name} has {rows}."
                )
        if traced.reach and longest > traced.reach:
            return NotImplementedError(
                f"{name} has chunked attention, or a window that its mask lacks, so rocke runs "
                f"only its first {traced.reach} tokens. This call needs {longest}. "
                "Use model.generate."
            )
        if prompts.has_gaps and (traced.has_windows or traced.program.state_forms):
            return NotImplementedError(
                "a prompt has padding between its tokens, which the windows or recurrent layers "
                f"of {name} would count. Pass an attention_mask that pads only at the ends."
            )
        return None

    def generate(
        self,
        weights: list[Tensor],
        prompts: Prompts,
        settings: Settings,
        streamer: Any,
        go_on: Callable[[], bool] = lambda: True,
    ) -> Tensor | None:
        """None if `go_on` says no. It is asked during the prefill, before any token is shown."""
        device = self.traced.device
        current = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
        # Any casts that autocast asks for are in the trace.
        with current, torch.autocast(device.type, enabled=False):
            longest = max(map(len, prompts.tokens)) + settings.new_tokens
            batch = self._batch(Shape.of(len(prompts.tokens), longest, settings))
            batch.weights = [*weights, *(each.values for each in self.traced.frequencies)]
            try:
                reader = Reader(batch.drawn, settings, streamer)
                batch.begin(prompts.tokens, settings)
                self._queue(batch, 0, prompts.tokens, settings, reader)
                if not go_on():
                    return None
                if streamer is not None:
                    streamer.put(torch.tensor(prompts.padded, device="cpu"))
                for step in range(1, settings.new_tokens):
                    if reader.after(step):
                        break
                    self._queue(batch, step, prompts.tokens, settings, reader)
                reader.finish(settings.new_tokens)
            finally:
                batch.weights = batch.caches = ()
                if device.type == "cuda":  # the next call may be on another stream
                    torch.cuda.current_stream().synchronize()
        if streamer is not None:
            streamer.end()
        result = torch.from_numpy(np.hstack([prompts.padded, reader.tokens()]))
        return result.to(prompts.device or device)

    def forget_steps(self) -> None:
        for batch in self._batches.values():
            batch.forget_steps()

    def _queue(
        self, batch: Batch, step: int, prompts: list[Ids], settings: Settings, reader: Reader
    ) -> None:
        """Starts the work that draws each row's token number `step`."""
        if step % _STRETCH == 0:
            # Tokens that are sure to come get their pages at once, since a move costs the graphs.
            sure = settings.least_tokens if settings.stops else settings.new_tokens
            more = min(max(step + _STRETCH, sure), settings.new_tokens) - 1
            self._give_pages(batch, np.where(reader.stopped, 1, [len(p) + more for p in prompts]))
        changed = [each.follow(max(map(len, prompts)) + step) for each in self.traced.frequencies]
        if step == 0:
            batch.prefill(prompts, settings.chunk, 0, reader.stopped, settings.new_tokens > 1)
        elif any(changed) and self._restarts:
            reader.finish(step)
            rows = zip(prompts, reader.tokens(), reader.stopped)
            so_far = [old[:1] if over else np.concatenate([old, new]) for old, new, over in rows]
            batch.prefill(so_far, settings.chunk, step, reader.stopped, False)
        else:
            if any(changed):
                batch.fold()
            batch.decode()

    def _give_pages(self, batch: Batch, lengths: Ids) -> None:
        batch.caches, moved = (), True
        try:
            moved = self._pages.assign(batch.table, lengths)
        finally:
            if moved:
                self.forget_steps()
        batch.caches = self._pages.caches
        batch.upload_table()

    def _batch(self, shape: Shape) -> Batch:
        batch = self._batches.pop(shape, None)
        if len(self._batches) == _MOST_BATCHES:
            self._batches.pop(next(iter(self._batches))).forget_steps()
        if batch is None:
            batch = Batch(self.traced.program, shape, self._graphs, self.traced.device)
        self._batches[shape] = batch
        return batch
