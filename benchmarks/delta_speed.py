"""The gated delta rule and its convolution on a GPU. The rates count each input and output once."""

import argparse
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from gpu_timing import seconds_each
from torch import Tensor

from rocke import ops

HEADS, VALUE_HEADS, DIM = 16, 32, 128

# Microseconds on an H200, from benchmark/benchmark_results_H200.txt of QwenLM/FlashQLA at c18a486.
# By sequences, tokens in each, heads of k and heads of v; all heads have 128 elements.
PUBLISHED_FORWARD = {
    (1, 2048, 16, 32): 109, (1, 8192, 16, 32): 280, (1, 32768, 16, 32): 877,
    (8, 1024, 16, 32): 178, (8, 4096, 16, 32): 619, (4, 8192, 16, 32): 611,
    (1, 8192, 16, 64): 397, (1, 32768, 16, 64): 1521, (8, 4096, 16, 64): 1217,
    (1, 8192, 16, 48): 410, (1, 8192, 16, 16): 178, (1, 32768, 16, 16): 498,
    (8, 4096, 16, 16): 318, (1, 8192, 2, 8): 119, (1, 32768, 2, 8): 320,
}  # fmt: skip
PUBLISHED_BACKWARD = {
    (1, 8192, 16, 32): 789, (1, 32768, 16, 32): 2515, (1, 8192, 8, 16): 452,
    (1, 32768, 8, 16): 1377, (1, 8192, 4, 8): 321, (1, 32768, 4, 8): 887,
    (1, 8192, 2, 4): 290, (1, 32768, 2, 4): 548,
}  # fmt: skip


Case = tuple[str, partial[Any], int]  # with the bytes that it moves


def normal(*shape: int) -> Tensor:
    return torch.randn(*shape, device="cuda", dtype=torch.bfloat16)


def tokens(by_channel: bool, *leading: int) -> list[Tensor]:
    arrays = [normal(*leading, n, DIM) for n in (HEADS, HEADS, VALUE_HEADS)]
    g = -0.1 * torch.rand(*leading, VALUE_HEADS, *[DIM] * by_channel, device="cuda")
    return [*arrays, g, torch.rand(*leading, VALUE_HEADS, device="cuda")]


def delta_cases(by_channel: bool) -> Iterator[Case]:
    gates = ", gates by channel" * by_channel
    for batch, length in ((1, 8192), (8, 2048)):
        arrays = tokens(by_channel, batch, length)
        call = partial(ops.gated_delta_rule, *arrays, normalize=True)
        yield f"prefill {batch}x{length}{gates}", call, sum(a.nbytes for a in (*arrays, arrays[2]))
    for batch in (1, 128):
        state = torch.randn(batch, VALUE_HEADS, DIM, DIM, device="cuda")
        call = partial(ops.gated_delta_step, *tokens(by_channel, batch), state, normalize=True)
        yield f"decode {batch}{gates}", call, 2 * state.nbytes


def convolution_cases() -> Iterator[Case]:
    channels, length = (2 * HEADS + VALUE_HEADS) * DIM, 8192
    convolve = partial(ops.causal_conv1d, w=normal(channels, 4), activation="silu")
    (x, out), (turned, turned_out) = (
        normal(2, 1, length, channels),
        normal(2, 1, channels, length).mT,
    )
    state, slots = normal(512, 3, channels).mT, torch.randperm(512, device="cuda")
    starts = torch.linspace(0, length, 38, device="cuda").int()
    pool = {"state": state, "slots": slots[:37], "cu_seqlens": starts}
    yield "convolution", partial(convolve, x, out=out), 2 * x.nbytes
    yield "convolution, channels first", partial(convolve, turned, out=turned_out), 2 * x.nbytes
    yield "convolution, 37 sequences", partial(convolve, x[0], out=out[0], **pool), 2 * x.nbytes
    for batch in (1, 256):
        call = partial(convolve, x[0, :batch], state=state, slots=slots[:batch])
        yield f"convolution, decode {batch}", call, 2 * (x[0, :batch].nbytes + state[:batch].nbytes)


def training_calls(
    batch: int, length: int, heads: int, value_heads: int, dim: int = DIM
) -> dict[str, partial[Any]]:
    """As the published runs, with both states. Unlike those, it also normalises q and k."""
    q, k, v, dout = (normal(batch, length, n, dim) for n in (heads, heads, *[value_heads] * 2))
    g, beta = torch.rand(2, batch, length, value_heads, device="cuda")
    first, dlast = torch.randn(2, batch, value_heads, dim, dim, device="cuda")
    tokens, shared = (q, k, v, -0.1 * g, beta), {"normalize": True, "initial_state": first}
    forward, backward = ops.gated_delta_rule, ops.gated_delta_rule_backward
    return {
        "forward": partial(forward, *tokens, training=True, return_state=True, **shared),
        "backward": partial(backward, dout, *tokens, dfinal_state=dlast, **shared),
    }


def compare_training() -> None:
    published = {"forward": PUBLISHED_FORWARD, "backward": PUBLISHED_BACKWARD}
    for size in PUBLISHED_FORWARD | PUBLISHED_BACKWARD:
        line = "{}x{}, {} and {} heads".format(*size).ljust(28)
        for name, seconds in seconds_each(training_calls(*size)).items():
            theirs = published[name].get(size)
            against = f"{theirs / seconds / 1e6:.2f}x FlashQLA's {theirs}" if theirs else ""
            line += f"{name} {seconds * 1e6:7.1f} us {against:24}"
        print(line)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all-configs", action="store_true", help="also time every candidate")
    parser.add_argument("--training", action="store_true", help="time both passes of the rule")
    options = parser.parse_args()
    print(f"measured on {torch.cuda.get_device_name()}")
    source, copy = normal(2, 2**26)
    seconds = seconds_each({"copy": partial(copy.copy_, source)})["copy"]
    print(f"a device copy moves {2 * source.nbytes / seconds / 1e12:.2f} TB/s")
    if options.training:
        return compare_training()
    for name, call, size in (*delta_cases(False), *delta_cases(True), *convolution_cases()):
        rivals = {"default": call}
        for each in ops.explain(call).candidates if options.all_configs else ():
            if not each.obstacle:
                rivals[each.config] = partial(call, config=each.config)
        for config, seconds in seconds_each(rivals).items():
            print(f"{name:34} {seconds * 1e6:7.1f} us {size / seconds / 1e12:.2f} TB/s  {config}")


if __name__ == "__main__":
    main()
