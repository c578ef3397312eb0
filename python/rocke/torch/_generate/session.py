"""What is kept for each model between calls, for as long as the model lives."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib import import_module
from operator import is_
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from torch import Tensor

from rocke.torch._accelerate.model import accelerate
from rocke.torch._accelerate.mxfp4 import is_mxfp4
from rocke.torch._accelerate.weights import possible_forms
from rocke.torch._generate.settings import Prompts, Settings
from rocke.torch._generate.twin import survey
from rocke.torch._layers import Replaced

if TYPE_CHECKING:
    from rocke.torch._generate.engine import Engine


class Session:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.busy = False
        self.engine: Engine | None = None

    def generate(self, model: Any, prompts: Prompts, settings: Settings, streamer: Any) -> Tensor:
        if (result := self._as_before(model, prompts, settings, streamer)) is not None:
            return result
        with _repacked(model):
            now = survey(model)
            if self.engine is None or not self.engine.fits(now):
                self.free()
                # It needs the fusion pass, whose import would slow that of rocke.torch.
                engine: Engine = import_module("rocke.torch._generate.engine").Engine(model, now)
                self.engine = engine
            self.engine.adopt(now.weights)
            if error := self.engine.objection(model, prompts, settings):
                raise error
            return self.engine.generate(now.weights, prompts, settings, streamer)

    def free(self) -> None:
        if self.engine is not None:
            self.engine.forget_steps()  # an uncaptured step and its batch refer to each other
        self.engine = None

    def _as_before(
        self, model: Any, prompts: Prompts, settings: Settings, streamer: Any
    ) -> Tensor | None:
        """Surveys the model while the prefill runs. None if the model has changed."""
        engine = self.engine
        if engine is None or not (weights := engine.last_weights()):
            return None
        if engine.objection(model, prompts, settings):
            return None

        def is_unchanged() -> bool:
            now = survey(model)
            return engine.fits(now) and all(map(is_, now.weights, weights))

        return engine.generate(weights, prompts, settings, streamer, is_unchanged)


def _repacked(model: Any) -> Any:
    """The kernels read packed integers in an order of their own, which a twin cannot share."""
    layers = [each for each in model.modules() if not isinstance(each, Replaced)]
    if any(is_mxfp4(each) and not hasattr(each, "gate_up_proj_blocks") for each in layers):
        raise NotImplementedError(
            "this model's MXFP4 experts are laid out for Triton's kernels. Call "
            "rocke.torch.accelerate(model) before rocke.torch.generate."
        )
    if all(form.kind == "scaled" for each in layers for form in possible_forms(each)):
        return nullcontext()
    warnings.warn(
        "rocke.torch.generate repacks this model's quantised weights in every call, and puts them "
        "back afterwards. Call rocke.torch.accelerate(model) to do that only once.",
        stacklevel=4,
    )
    return accelerate(model, only="quantized")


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
