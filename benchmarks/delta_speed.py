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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all-configs", action="store_true", help="also time every candidate")
    every = parser.parse_args().all_configs
    print(f"measured on {torch.cuda.get_device_name()}")
    source, copy = normal(2, 2**26)
    seconds = seconds_each({"copy": partial(copy.copy_, source)})["copy"]
    print(f"a device copy moves {2 * source.nbytes / seconds / 1e12:.2f} TB/s")
    for name, call, size in (*delta_cases(False), *delta_cases(True), *convolution_cases()):
        rivals = {"default": call}
        for each in ops.explain(call).candidates if every else ():
            if not each.obstacle:
                rivals[each.config] = partial(call, config=each.config)
        for config, seconds in seconds_each(rivals).items():
            print(f"{name:34} {seconds * 1e6:7.1f} us {size / seconds / 1e12:.2f} TB/s  {config}")


if __name__ == "__main__":
    main()
