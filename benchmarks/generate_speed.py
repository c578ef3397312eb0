"""`rocke.torch.generate` on a GPU by the wall clock, beside Transformers under torch.compile.

The models have published shapes, and random weights in bf16. Transformers has a static cache, and
compiles its decode step in the mode "reduce-overhead". A time is the median of whole warm calls,
prefill included. Each rival runs in a process of its own, with empty caches of kernels.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import transformers

_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_LLAMA = {"model_type": "llama", "vocab_size": 128256, "num_key_value_heads": 8}
_QWEN = {"model_type": "qwen3", "vocab_size": 151936, "num_key_value_heads": 8, "head_dim": 128}
_TIED = {"tie_word_embeddings": True}
_EXPERTS = {"model_type": "qwen3_moe", "num_key_value_heads": 4, "num_experts": 128}
_EXPERTS |= {"num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
MODELS = {
    "llama-1b": ((2048, 8192, 16, 32), _LLAMA | _TIED),
    "llama-8b": ((4096, 14336, 32, 32), _LLAMA),
    "qwen3-0.6b": ((1024, 3072, 28, 16), _QWEN | _TIED),
    "qwen3-1.7b": ((2048, 6144, 28, 16), _QWEN | _TIED),
    "qwen3-4b": ((2560, 9728, 36, 32), _QWEN | _TIED),
    "qwen3-8b": ((4096, 12288, 36, 32), _QWEN),
    "qwen3-30b-a3b": ((2048, 6144, 48, 32), _QWEN | _EXPERTS),
}


def build(name: str, layers: int | None = None) -> Any:
    sizes, rest = MODELS[name]
    settings = dict(zip(_SIZES, sizes)) | rest | {"max_position_embeddings": 8192}
    config = transformers.AutoConfig.for_model(
        **settings | ({"num_hidden_layers": layers} if layers else {})
    )
    torch.manual_seed(0)
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def streamed_bytes(model: Any) -> float:
    """The weights that one token reads: no table that is only looked up, and only its experts."""
    config = model.config
    used = getattr(config, "num_experts_per_tok", 1) / getattr(config, "num_experts", 1)
    total = sum(p.nbytes * (used if p.ndim == 3 else 1) for p in model.parameters())
    return total - (0 if config.tie_word_embeddings else model.get_input_embeddings().weight.nbytes)


def caller(rival: str, model: Any, batch: int, prompt: int, new: int) -> Callable[..., Any]:
    """A rival is "rocke", "compile", or for experts "grouped_mm" or "batched_mm" in decode."""
    ids = torch.randint(3, model.config.vocab_size, (batch, prompt), device="cuda")
    keywords = {"max_new_tokens": new, "min_new_tokens": new, "eos_token_id": 2, "pad_token_id": 2}
    keywords |= {"attention_mask": torch.ones_like(ids), "do_sample": False}
    if rival == "rocke":
        import rocke.torch

        return partial(rocke.torch.generate, model, ids, **keywords)
    if rival == "grouped_mm":  # or generate() would decode with batched_mm
        model._optimize_model_for_decode = nullcontext
    compiling = transformers.CompileConfig(fullgraph=True, mode="reduce-overhead")
    return partial(
        model.generate, ids, cache_implementation="static", compile_config=compiling, **keywords
    )


def wall_seconds(call: Callable[[], object], rounds: int = 1) -> float:
    times = []
    for _ in range(rounds):
        torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def copy_rate() -> float:
    source, target = torch.empty(2, 2**30, dtype=torch.uint8, device="cuda")
    return 20 * 2**31 / wall_seconds(lambda: [target.copy_(source) for _ in range(20)], 3)


def measure(rival: str, name: str, batch: int, options: argparse.Namespace) -> dict[str, float]:
    model = build(name, options.layers)
    call = caller(rival, model, batch, options.prompt, options.new)
    first = wall_seconds(
        partial(call, max_new_tokens=2, min_new_tokens=2) if rival == "rocke" else call
    )
    wall_seconds(call, 2)
    steps = options.new / wall_seconds(call, 5)
    share = steps * streamed_bytes(model) / copy_rate()
    return {"first": first, "rate": steps * batch, "share": share}


def in_a_process(rival: str, name: str, batch: int, options: argparse.Namespace) -> Any:
    words = [name, f"--batch={batch}", f"--prompt={options.prompt}", f"--new={options.new}"]
    words += [f"--only={rival}", f"--layers={options.layers}"]
    with tempfile.TemporaryDirectory() as empty:
        caches = dict.fromkeys(("ROCKE_CACHE_DIR", "CUDA_CACHE_PATH"), empty)
        printed = subprocess.check_output(
            [sys.executable, __file__, *words], env=os.environ | caches
        )
    return json.loads(printed.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["llama-1b"], help=", ".join(MODELS))
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--prompt", type=int, default=128)
    parser.add_argument("--new", type=int, default=256)
    parser.add_argument("--layers", type=int, default=0, help="fewer than the model has")
    parser.add_argument("--only", help="run this rival in this process, and print JSON")
    options = parser.parse_args()
    if options.only:
        print(json.dumps(measure(options.only, options.models[0], options.batch[0], options)))
        return
    print(f"measured on {torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    for name in options.models:
        peers = ["batched_mm", "grouped_mm"] if "num_experts" in MODELS[name][1] else ["compile"]
        for batch in options.batch:
            ours = in_a_process("rocke", name, batch, options)
            theirs = max(in_a_process(peer, name, batch, options)["rate"] for peer in peers)
            share = f", weights at {ours['share']:.0%} of a copy's rate" * (batch == 1)
            print(
                f"{name} batch={batch}: {ours['rate']:.0f} tokens/s, {ours['rate'] / theirs:.2f}x "
                f"Transformers' {theirs:.0f}; first tokens after {ours['first']:.1f} s{share}",
                flush=True,
            )


if __name__ == "__main__":
    main()
