"""The gated delta rule on a GPU. Its rates count each input and output once."""

import argparse
from functools import partial

import torch
from gpu_timing import seconds_each
from torch import Tensor

from rocke import ops

HEADS, VALUE_HEADS, DIM = 16, 32, 128


def tokens(*leading: int) -> list[Tensor]:
    heads = (HEADS, HEADS, VALUE_HEADS)
    arrays = [torch.randn(*leading, n, DIM, device="cuda", dtype=torch.bfloat16) for n in heads]
    g, beta = torch.rand(2, *leading, VALUE_HEADS, device="cuda")
    return [*arrays, -0.1 * g, beta]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all-configs", action="store_true", help="also time every candidate")
    every = parser.parse_args().all_configs
    print(f"measured on {torch.cuda.get_device_name()}")
    cases = {}
    for batch, length in ((1, 8192), (8, 2048)):
        arrays = tokens(batch, length)
        call = partial(ops.gated_delta_rule, *arrays, normalize=True)
        cases[f"prefill {batch}x{length}"] = call, sum(a.nbytes for a in arrays) + arrays[2].nbytes
    for batch in (1, 128):
        state = torch.randn(batch, VALUE_HEADS, DIM, DIM, device="cuda")
        call = partial(ops.gated_delta_step, *tokens(batch), state, normalize=True)
        cases[f"decode {batch}"] = call, 2 * state.nbytes
    for name, (call, size) in cases.items():
        rivals = {"default": call}
        for each in ops.explain(call).candidates if every else ():
            if not each.obstacle:
                rivals[each.config] = partial(call, config=each.config)
        for config, seconds in seconds_each(rivals).items():
            print(f"{name:16} {seconds * 1e6:7.1f} us {size / seconds / 1e12:.2f} TB/s  {config}")


if __name__ == "__main__":
    main()
