"""Whole models through torch.compile: rocke's back end beside Inductor, on an NVIDIA GPU.

    python benchmarks/backend_speed.py                        # each model at its usual size
    python benchmarks/backend_speed.py --seed 7               # at sizes drawn afresh
    python benchmarks/backend_speed.py bert-base:32x384 --layers 4 --kernels

The models are Transformers' own, with random weights. Each rival compiles in a process of its own,
and then they take turns on the GPU. A ratio is the best peer's time over ours. Where only a
token's result is kept, our last layer is shorter, so the ratio with few layers is too high.
"""

import argparse
import multiprocessing
import random
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

ROUNDS = 5
ROUND_SECONDS = 0.02
MOST_ERROR = 2  # times that of eager PyTorch in the same type; both are against float32


def _sizes(hidden: int, inner: int, layers: int, heads: int, **more: int) -> dict[str, Any]:
    return {
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        **more,
    }


_LLAMA = {"num_key_value_heads": 8, "vocab_size": 128256, "max_position_embeddings": 8192}
_QWEN = _LLAMA | {"vocab_size": 151936, "head_dim": 128}
# The class, its configuration, and the usual batch and length. An image's length is its side.
MODELS: dict[str, tuple[str, dict[str, Any], int, int]] = {
    "llama-1b": ("LlamaForCausalLM", _sizes(2048, 8192, 16, 32, **_LLAMA), 1, 2048),
    "llama-8b": ("LlamaForCausalLM", _sizes(4096, 14336, 32, 32, **_LLAMA), 1, 2048),
    "qwen3-0.6b": ("Qwen3ForCausalLM", _sizes(1024, 3072, 28, 16, **_QWEN), 1, 2048),
    "qwen3-4b": ("Qwen3ForCausalLM", _sizes(2560, 9728, 36, 32, **_QWEN), 1, 2048),
    "bert-base": ("BertModel", _sizes(768, 3072, 12, 12), 32, 512),
    "bert-large": ("BertModel", _sizes(1024, 4096, 24, 16), 16, 384),
    "vit-base": ("ViTForImageClassification", _sizes(768, 3072, 12, 12), 64, 224),
    "vit-large": ("ViTForImageClassification", _sizes(1024, 4096, 24, 16), 32, 224),
    "resnet-50": ("ResNetForImageClassification", {"num_labels": 1000}, 64, 224),
}
# The keywords of torch.compile. Freezing joins the weights of q, k and v, and folds batch norms.
RIVALS: dict[str, dict[str, Any]] = {
    "rocke": {"backend": "rocke"},
    "inductor": {},
    "frozen": {"options": {"freezing": True}},
    "autotuned": {"mode": "max-autotune-no-cudagraphs"},
}


@dataclass(frozen=True)
class Case:
    model: str
    batch: int
    length: int
    layers: int | None = None  # of a transformer, if not all
    dtype: str = "bfloat16"
    padded: bool = False  # BERT's sequences have unequal lengths, and a mask
    unmasked: bool = False  # Transformers builds no mask, as it needs none without padding

    def __str__(self) -> str:
        return f"{self.model}:{self.batch}x{self.length}"

    def build(self) -> tuple[torch.nn.Module, dict[str, Any]]:
        """The model in float32, and its inputs."""
        import transformers

        name, sizes, _, _ = MODELS[self.model]
        sizes = dict(sizes)
        if self.layers and "num_hidden_layers" in sizes:
            # The head keeps its share of the time.
            if "vocab_size" in sizes:
                sizes["vocab_size"] = (
                    sizes["vocab_size"] * self.layers // sizes["num_hidden_layers"] // 64 * 64
                )
            sizes["num_hidden_layers"] = self.layers
        if self.unmasked and "ResNet" not in name:
            sdpa = transformers.AttentionInterface()["sdpa"]
            transformers.AttentionInterface.register("unmasked", sdpa)
            sizes["attn_implementation"] = "unmasked"
        kind = getattr(transformers, name)
        torch.manual_seed(0)
        with torch.device("cuda"):
            model = kind(kind.config_class(**sizes)).eval()
            if "Image" in name:
                pixels = torch.randn(self.batch, 3, self.length, self.length)
                if "ResNet" in name:
                    model.to(memory_format=torch.channels_last)
                    pixels = pixels.contiguous(memory_format=torch.channels_last)
                return model, {"pixel_values": pixels}
            inputs: dict[str, Any] = {"input_ids": torch.randint(1000, (self.batch, self.length))}
            if "Causal" in name:
                inputs |= {"logits_to_keep": 1, "use_cache": True}
            elif self.padded:
                lengths = torch.randint(self.length // 2, self.length + 1, (self.batch, 1))
                inputs["attention_mask"] = (torch.arange(self.length) < lengths).long()
        return model, inputs


def sized(text: str, draw: random.Random | None) -> tuple[str, int, int]:
    """Of "bert-base:32x384", or of a model's name at its usual size or a drawn one."""
    model, _, size = text.partition(":")
    name, _, batch, length = MODELS[model]
    if size:
        batch, length = map(int, size.split("x"))
    elif draw and "Causal" in name:
        batch = draw.choice([1, 1, 2, 4])
        length = round(2 ** draw.uniform(9, 13) / batch)
    elif draw:
        batch = round(2 ** draw.uniform(2, 7))
        length = length if "Image" in name else 8 * draw.randint(16, 64)
    return model, batch, length


class Rival:
    """A compiled model, with the check of its result."""

    def __init__(self, case: Case, name: str) -> None:
        model, inputs = case.build()
        exact = model(**inputs)[0]
        dtype = getattr(torch, case.dtype)
        # As from_pretrained does, this leaves the rotary frequencies in float32.
        for key, tensor in (*model.named_parameters(), *model.named_buffers()):
            if tensor.is_floating_point() and "inv_freq" not in key:
                tensor.data = tensor.data.to(dtype)
        if "pixel_values" in inputs:
            inputs["pixel_values"] = inputs["pixel_values"].to(dtype)
        self.reports: list[Any] = []
        options = {"options": {"report": self.reports.append}} if name == "rocke" else {}
        compiled = torch.compile(model, **RIVALS[name], **options)
        self.call: Callable[[], Any] = lambda: compiled(**inputs)[0]
        eager = model(**inputs)[0]
        for _ in range(2):
            self.call()
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            captured = self.call()
        self.graph.replay()
        self.error = float(
            torch.stack([(each - exact).norm() for each in (self.call(), captured)]).max()
            / (eager - exact).norm()
        )
        self.calls = max(2, round(ROUND_SECONDS / self._seconds(self.graph.replay, 2)))

    def summary(self) -> tuple[float, str]:
        return self.error, "\n".join(map(str, self.reports))

    def seconds(self) -> tuple[float, float]:
        """Of one call as it is, and of one replay of its graph."""
        self._seconds(self.call, 2)  # the host has been idle
        called = self._seconds(self.call, self.calls)
        return called, self._seconds(self.graph.replay, self.calls)

    def kernels(self) -> list[tuple[float, int, str]]:
        """The microseconds and the number of the launches of each kernel, in one replay.

        A kernel that starts early is timed from the end of the one before it.
        """
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            self.graph.replay()
            torch.cuda.synchronize()
        launches = [each for each in profile.events() if each.device_type.name == "CUDA"]
        times: dict[str, list[float]] = {}
        busy_until = 0.0
        for each in sorted(launches, key=lambda launch: launch.time_range.end):
            start, busy_until = max(each.time_range.start, busy_until), each.time_range.end
            times.setdefault(each.name, []).append(busy_until - start)
        return sorted(((sum(own), len(own), name) for name, own in times.items()), reverse=True)

    @staticmethod
    def _seconds(call: Callable[[], object], times: int) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(times):
            call()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / times


def _serve(case: Case, name: str, parent: Connection) -> None:
    torch.backends.cudnn.benchmark = True
    order = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
    with torch.no_grad(), sdpa_kernel([*order, SDPBackend.MATH], set_priority=True):
        rival = Rival(case, name)
        torch.cuda.empty_cache()
        while True:
            parent.send(getattr(rival, parent.recv())())


@contextmanager
def started(
    serve: Callable[..., None], rivals: Mapping[str, Sequence[Any]]
) -> Iterator[dict[str, Connection]]:
    """A process for each rival, which calls `serve` with its arguments and its end of a pipe."""
    context = multiprocessing.get_context("spawn")
    pipes, processes = {}, []
    try:
        for name, arguments in rivals.items():
            pipes[name], theirs = context.Pipe()
            processes.append(context.Process(target=serve, args=(*arguments, theirs)))
            processes[-1].start()
            theirs.close()
        yield pipes
    finally:
        for process in processes:
            process.kill()
            process.join()


def ask(pipe: Connection, method: str) -> Any:
    pipe.send(method)
    return pipe.recv()


def compare(case: Case, pipes: dict[str, Connection], kernels: bool) -> list[float]:
    """Prints a row, and gives its two ratios."""
    summaries = {name: ask(pipe, "summary") for name, pipe in pipes.items()}
    error, report = summaries["rocke"]
    if not error <= MOST_ERROR:
        raise SystemExit(f"{case}: rocke's error is {error:.1f} times eager PyTorch's.")
    rounds = [{name: ask(pipe, "seconds") for name, pipe in pipes.items()} for _ in range(ROUNDS)]
    row, ratios = f"{case!s:<20} error {error:.2f}", []
    for way, label in enumerate(("called", "replayed")):
        times = {name: statistics.median(each[name][way] for each in rounds) for name in pipes}
        ratios.append(min(own for name, own in times.items() if name != "rocke") / times["rocke"])
        each = ", ".join(f"{name} {own * 1e3:.3f}" for name, own in times.items())
        row += f" | {label}: {each} ms, {ratios[-1]:.3f}x"
    print(row, flush=True)
    if kernels:
        print(report)
        for name, pipe in pipes.items():
            for micros, count, kernel in ask(pipe, "kernels"):
                print(f"  {name:<9} {micros:9.1f} us {count:4} x {kernel[:90]}")
    return ratios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "cases", nargs="*", default=list(MODELS), help="MODEL or MODEL:BATCHxLENGTH"
    )
    parser.add_argument("--seed", type=int, help="draws the sizes that are not given")
    parser.add_argument("--layers", type=int, help="fewer, to compile sooner")
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    masks = parser.add_mutually_exclusive_group()
    masks.add_argument("--padded", action="store_true", help="gives BERT a mask of padding")
    masks.add_argument("--unmasked", action="store_true", help="spares Inductor needless masks")
    parser.add_argument("--peers", nargs="+", choices=list(RIVALS)[1:], default=list(RIVALS)[1:])
    parser.add_argument("--kernels", action="store_true", help="prints the time of each kernel")
    given = parser.parse_args()
    draw = None if given.seed is None else random.Random(given.seed)
    ratios = []
    for text in given.cases:
        case = Case(*sized(text, draw), given.layers, given.dtype, given.padded, given.unmasked)
        with started(_serve, {name: (case, name) for name in ("rocke", *given.peers)}) as pipes:
            ratios.append(compare(case, pipes, given.kernels))
    called, replayed = map(statistics.geometric_mean, zip(*ratios))
    print(f"Geometric means: {called:.3f}x called, {replayed:.3f}x replayed.")


if __name__ == "__main__":
    main()
