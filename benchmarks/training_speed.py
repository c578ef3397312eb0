"""Forward and backward of a Llama on an NVIDIA GPU: rocke beside torch.compile and Liger.

    python benchmarks/training_speed.py                       # 1.2B weights, 4 x 2048 tokens
    python benchmarks/training_speed.py accelerate liger --size 2x4096 --layers 4 --kernels

The model is Transformers' own, with random bfloat16 weights. Each rival compiles in a process of
its own. Then they take turns on the GPU, and one that waits holds no memory. A ratio is the best
peer's time over ours.
"""

import argparse
import multiprocessing
import statistics
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib import import_module
from itertools import pairwise
from multiprocessing.connection import Connection
from typing import Any

import torch
from backend_speed import MODELS, ask, started
from torch.nn.attention import SDPBackend, sdpa_kernel

ROUNDS = 3
STEPS = 8  # in a round
WARM_STEPS = 4  # before those, so that the card is at its power limit as in a long run
MOST_ERROR = 0.02  # of the loss and of each gradient's norm, against the first peer's


@dataclass(frozen=True)
class Way:
    library: str | None = None  # which changes the model: "rocke" or "liger"
    backend: str | None = None  # of torch.compile
    # The "model", a function that gives only its "loss", or its "layers" without the head.
    compiled: str = "loss"
    unmasked: bool = False  # Transformers builds no mask, which it otherwise does when traced


OURS = {
    "accelerate": Way("rocke"),
    "backend": Way(backend="rocke"),
    "both": Way("rocke", "rocke"),
}
PEERS = {
    "eager": Way(),
    "inductor": Way(backend="inductor", compiled="model", unmasked=True),
    "inductor-loss": Way(backend="inductor", unmasked=True),
    "liger": Way("liger"),
    "liger-inductor": Way("liger", "inductor", "layers", unmasked=True),
}


@dataclass(frozen=True)
class Case:
    model: str = "llama-1b"
    batch: int = 4
    length: int = 2048
    layers: int | None = None  # if not all

    def build(self, way: Way) -> torch.nn.Module:
        transformers: Any = import_module("transformers")

        name, sizes, _, _ = MODELS[self.model]
        sizes = sizes | {"tie_word_embeddings": True, "use_cache": False}
        if self.layers:
            sizes["num_hidden_layers"] = self.layers
        if way.unmasked:
            sdpa = transformers.AttentionInterface()["sdpa"]
            transformers.AttentionInterface.register("unmasked", sdpa)
            sizes["attn_implementation"] = "unmasked"
        config = getattr(transformers, name).config_class(**sizes)
        if way.library == "liger":
            liger = import_module("liger_kernel.transformers")
            getattr(liger, f"apply_liger_kernel_to_{config.model_type}")()
        with torch.device("cuda"):
            return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


class Rival:
    """A model that has taken its first steps, which it takes while it holds `lock`."""

    def __init__(self, case: Case, way: Way, lock: Any) -> None:
        self.model = model = case.build(way).train()
        self._draw_weights()
        self.ids = torch.randint(model.config.vocab_size, (case.batch, case.length), device="cuda")
        self.reports: list[Any] = []
        if way.library == "rocke":
            import rocke.torch

            self.reports.append(rocke.torch.accelerate(model))
        options = {"report": self.reports.append} if way.backend == "rocke" else None
        if way.backend and way.compiled != "loss":
            part = model if way.compiled == "model" else model.base_model
            part.compile(backend=way.backend, options=options)
        self.loss: Callable[[torch.Tensor], Any]
        self.loss = lambda ids: model(input_ids=ids, labels=ids, use_cache=False).loss
        if way.backend and way.compiled == "loss":
            self.loss = torch.compile(self.loss, backend=way.backend, options=options)
        with _held_after_compiling(lock, way.backend is not None):
            loss = self._step()
            norms = [each.grad.float().norm() for each in self.model.parameters()]
            self.results = torch.stack([loss.float(), *norms]).tolist()
            self._release()

    def summary(self) -> tuple[list[float], str]:
        return self.results, "\n".join(map(str, self.reports))

    def measure(self) -> tuple[float, int]:
        """The median seconds of a step, and the most bytes that it had allocated."""
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(STEPS + 1)]
        with self._turn():
            torch.cuda.reset_peak_memory_stats()
            marks[0].record()
            for mark in marks[1:]:
                self._step()
                mark.record()
            torch.cuda.synchronize()
            milliseconds = statistics.median(a.elapsed_time(b) for a, b in pairwise(marks))
            return milliseconds / 1e3, torch.cuda.max_memory_allocated()

    def kernels(self) -> list[tuple[float, int, str]]:
        """The microseconds and the launches of each kernel, in the last of some steps.

        A kernel that starts early is timed from the end of the one before it.
        """
        activities = [torch.profiler.ProfilerActivity.CUDA]
        with self._turn(), torch.profiler.profile(activities=activities) as profile:
            for _ in range(WARM_STEPS + 1):
                self._step()
            torch.cuda.synchronize()
        launches = [each for each in profile.events() if each.device_type.name == "CUDA"]
        launches.sort(key=lambda launch: launch.time_range.end)
        times: dict[str, list[float]] = {}
        busy_until = 0.0
        for each in launches[-(len(launches) // (WARM_STEPS + 1)) :]:
            start, busy_until = max(each.time_range.start, busy_until), each.time_range.end
            times.setdefault(each.name, []).append(busy_until - start)
        return sorted(((sum(own), len(own), name) for name, own in times.items()), reverse=True)

    def _step(self) -> torch.Tensor:
        self.model.zero_grad(set_to_none=True)
        loss = self.loss(self.ids)
        loss.backward()
        return loss.detach()

    @contextmanager
    def _turn(self) -> Iterator[None]:
        self._draw_weights()
        for _ in range(WARM_STEPS):
            self._step()
        yield
        self._release()

    def _draw_weights(self) -> None:
        torch.manual_seed(0)
        for weight in self.model.parameters():
            weight.untyped_storage().resize_(weight.nbytes)
            weight.data.normal_(float(weight.ndim == 1), 0.02)

    def _release(self) -> None:
        self.model.zero_grad(set_to_none=True)
        for weight in self.model.parameters():
            weight.untyped_storage().resize_(0)
        torch.cuda.empty_cache()


@contextmanager
def _held_after_compiling(lock: Any, compiles: bool) -> Iterator[None]:
    """The rivals compile side by side, but their activations would not fit together."""
    with ExitStack() as stack:
        held: list[object] = []

        def hold(*_: object) -> None:
            if not held:
                held.append(stack.enter_context(lock))

        if compiles:
            stack.enter_context(
                torch._functorch.config.patch(force_non_lazy_backward_lowering=True)
            )
            torch._dynamo.on_compile_end(hold)
        else:
            hold()
        yield


def _serve(case: Case, way: Way, lock: Any, parent: Connection) -> None:
    """Sends why the rival cannot run, or None, and then runs the methods that it is sent."""
    order = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
    with sdpa_kernel([*order, SDPBackend.MATH], set_priority=True):
        try:
            rival = Rival(case, way, lock)
        except Exception:
            parent.send(traceback.format_exc())
            return
        parent.send(None)
        while True:
            parent.send(getattr(rival, parent.recv())())


def print_kernels(name: str, pipe: Connection) -> None:
    for micros, count, kernel in ask(pipe, "kernels"):
        print(f"  {name:<14} {micros:9.1f} us {count:4} x {kernel[:90]}")


def compare(pipes: dict[str, Connection], kernels: bool) -> None:
    summaries = {name: ask(pipe, "summary") for name, pipe in pipes.items()}
    rounds = [{name: ask(pipe, "measure") for name, pipe in pipes.items()} for _ in range(ROUNDS)]
    seconds = {name: statistics.median(each[name][0] for each in rounds) for name in pipes}
    peers = [name for name in pipes if name in PEERS]
    for name, (results, _) in summaries.items():
        row = f"{name:<14} {seconds[name] * 1e3:7.1f} ms {rounds[-1][name][1] / 1e9:6.2f} GB"
        if peers and name in OURS:
            error = (torch.tensor(results) / torch.tensor(summaries[peers[0]][0]) - 1).abs().max()
            if not error <= MOST_ERROR:
                raise SystemExit(f"{name}: the loss or a gradient's norm is off by {error:.1%}.")
            row += f" {min(seconds[peer] for peer in peers) / seconds[name]:.3f}x"
        print(row, flush=True)
    if kernels:
        for name, pipe in pipes.items():
            print(summaries[name][1])
            print_kernels(name, pipe)


def main() -> None:
    ways = PEERS | OURS
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("rivals", nargs="*", default=list(ways), help=f"of {', '.join(ways)}")
    models = [name for name, (kind, *_) in MODELS.items() if "Causal" in kind]
    parser.add_argument("--model", choices=models, default=Case.model)
    parser.add_argument("--size", default=f"{Case.batch}x{Case.length}", help="BATCHxLENGTH")
    parser.add_argument("--layers", type=int, help="fewer, to compile sooner")
    parser.add_argument("--kernels", action="store_true", help="prints the time of each kernel")
    given = parser.parse_args()
    batch, length = map(int, given.size.split("x"))
    case = Case(given.model, batch, length, given.layers)
    lock = multiprocessing.get_context("spawn").Lock()
    with started(_serve, {name: (case, ways[name], lock) for name in given.rivals}) as pipes:
        for name, pipe in list(pipes.items()):
            if (failure := pipe.recv()) is not None:
                if name in OURS:
                    raise SystemExit(failure)
                print(f"{name} does not run: {failure.splitlines()[-1]}")
                del pipes[name]
        compare(pipes, given.kernels)


if __name__ == "__main__":
    main()
