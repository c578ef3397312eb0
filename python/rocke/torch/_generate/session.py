"""What is kept for a model between calls, and the host's loop."""

import copy
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from rocke.torch._generate.batch import Batch, Shape
from rocke.torch._generate.pages import Pages
from rocke.torch._generate.reader import Reader
from rocke.torch._generate.settings import Ids, Prompts, Settings
from rocke.torch._generate.steps import Graphs
from rocke.torch._generate.trace import Traced, trace
from rocke.torch._generate.twin import Survey, survey

_MOST_BATCHES = 8
_STRETCH = 256  # steps for which pages are given out at once


class Engine:
    """Runs one trace of a model."""

    def __init__(self, model: Any, now: Survey) -> None:
        self.traced: Traced = trace(model, now)
        self._form, self._configs = now.form, copy.deepcopy(now.configs)
        self._addresses = now.addresses()
        self._pages = Pages(self.traced.program.cache_forms, self.traced.device)
        self._graphs = Graphs(self.traced.device)
        self._batches: dict[Shape, Batch] = {}
        # When its frequencies change, Phi-3 drops its cache and reads the sequences again.
        self._restarts = hasattr(model.config, "original_max_position_embeddings") and (
            "prepare_inputs_for_generation" in vars(type(model))
        )

    def fits(self, now: Survey) -> bool:
        return self._form == now.form and self._configs == now.configs

    def check(self, model: Any, prompts: Prompts, settings: Settings) -> None:
        traced, name = self.traced, type(model).__name__
        ids = np.concatenate(prompts.tokens)
        if (wrong := ids[(ids < 0) | (ids >= traced.vocabulary)]).size:
            raise ValueError(f"input_ids holds {wrong[0]}, but {name} has {traced.vocabulary} ids.")
        longest = max(map(len, prompts.tokens)) + settings.new_tokens - 1
        if rows := traced.program.learned_positions:
            rows = min(rows, getattr(model.config, "max_position_embeddings", rows))
            if longest > rows:
                raise ValueError(
                    f"the prompt and its new tokens need {longest} positions; {name} has {rows}."
                )
        if (chunk := traced.paging.chunk) and longest > chunk:
            raise NotImplementedError(
                f"{name} has chunked attention, which rocke.torch.generate runs only within the "
                f"first chunk of {chunk} tokens, but this call needs {longest}. Use model.generate."
            )
        if prompts.has_gaps and (traced.paging.has_windows or traced.program.state_forms):
            raise NotImplementedError(
                f"a prompt has padding between its tokens, which the windows or recurrent layers "
                f"of {name} would count. Pass an attention_mask that pads only at the ends."
            )

    def generate(self, now: Survey, prompts: list[Ids], settings: Settings, streamer: Any) -> Ids:
        if (addresses := now.addresses()) != self._addresses:
            self._addresses = addresses
            self._forget_steps()
        longest = max(map(len, prompts)) + settings.new_tokens
        batch = self._batch(Shape.of(len(prompts), longest, settings))
        batch.weights = [*now.weights, *(each.values for each in self.traced.frequencies)]
        try:
            return self._run(batch, prompts, settings, Reader(batch.drawn, settings, streamer))
        finally:
            batch.weights = batch.caches = ()
            if self.traced.device.type == "cuda":  # the next call may be on another stream
                torch.cuda.current_stream().synchronize()

    def close(self) -> None:
        self._forget_steps()  # an uncaptured step refers to its batch

    def _run(self, batch: Batch, prompts: list[Ids], settings: Settings, reader: Reader) -> Ids:
        lengths = np.array([len(each) for each in prompts])
        longest, total = int(lengths.max()), settings.new_tokens
        batch.table.fill(-1)
        batch.begin(prompts, settings)
        for step in range(total):
            if step % _STRETCH == 0:
                needed = lengths + min(step + _STRETCH, total) - 1
                self._give_pages(batch, np.where(reader.stopped, 1, needed))
            changed = [each.follow(longest + step) for each in self.traced.frequencies]
            if step == 0:
                batch.prefill(prompts, settings.chunk, 0, reader.stopped, total > 1)
            elif any(changed) and self._restarts:
                reader.read(step)
                rows = zip(prompts, reader.tokens(), reader.stopped)
                so_far = [
                    old[:1] if over else np.concatenate([old, new]) for old, new, over in rows
                ]
                batch.prefill(so_far, settings.chunk, step, reader.stopped, False)
            else:
                if any(changed):
                    batch.fold()
                batch.decode()
            if reader.after(step + 1):
                break
        reader.read(total)
        return reader.tokens()

    def _give_pages(self, batch: Batch, lengths: Ids) -> None:
        batch.caches = ()
        try:
            moved = self._pages.assign(batch.table, lengths)
        except BaseException:
            self._forget_steps()
            raise
        if moved:
            self._forget_steps()
        batch.caches = self._pages.caches
        batch.upload_table()

    def _forget_steps(self) -> None:
        for batch in self._batches.values():
            batch.forget_steps()

    def _batch(self, shape: Shape) -> Batch:
        batch = self._batches.pop(shape, None)
        if len(self._batches) == _MOST_BATCHES:
            self._batches.pop(next(iter(self._batches))).forget_steps()
        if batch is None:
            batch = Batch(self.traced.program, shape, self._graphs, self.traced.device)
        self._batches[shape] = batch
        return batch


class Session:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.busy = False
        self.engine: Engine | None = None

    def generate(self, model: Any, prompts: Prompts, settings: Settings, streamer: Any) -> Tensor:
        now = survey(model)
        if self.engine is None or not self.engine.fits(now):
            self.free()
            self.engine = Engine(model, now)
        self.engine.check(model, prompts, settings)
        device = self.engine.traced.device
        if streamer is not None:
            streamer.put(torch.tensor(prompts.padded, device="cpu"))
        current = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
        # Any casts that autocast asks for are in the trace.
        with current, torch.autocast(device.type, enabled=False):
            new = self.engine.generate(now, prompts.tokens, settings, streamer)
        if streamer is not None:
            streamer.end()
        return torch.from_numpy(np.hstack([prompts.padded, new])).to(prompts.device or device)

    def free(self) -> None:
        if self.engine is not None:
            self.engine.close()
        self.engine = None


_sessions: WeakKeyDictionary[Any, Session] = WeakKeyDictionary()
_finding = threading.Lock()


@contextmanager
def of(model: Any) -> Iterator[Session]:
    """The model's session, once no other thread uses it."""
    with _finding:
        session = _sessions.get(model) or _sessions.setdefault(model, Session())
    with session.lock:
        if session.busy:
            raise RuntimeError(
                "rocke.torch.generate is running this model in this thread already, so a streamer "
                "cannot generate with it or release it."
            )
        session.busy = True
        try:
            yield session
        finally:
            session.busy = False


def release(model: Any) -> None:
    with _finding:
        models = [each for each in _sessions if model is None or each is model]
    for each in models:
        with of(each) as session:
            session.free()
