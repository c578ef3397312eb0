"""Forward convolution over ResNet-50's layers on a GPU, beside cuDNN as PyTorch calls it."""

import argparse
import statistics
from collections.abc import Iterator
from functools import partial

import torch
from gpu_timing import seconds_each

from rocke import ops


def layers() -> Iterator[tuple[int, int, int, int, int]]:
    """The input's size, channels, filters, window and stride of each distinct layer."""
    yield from ((224, 3, 64, 7, 2), (56, 64, 64, 1, 1))
    for size, width in ((56, 64), (28, 128), (14, 256), (7, 512)):
        if width > 64:
            yield 2 * size, 2 * width, width, 1, 1
            yield 2 * size, width, width, 3, 2
            yield 2 * size, 2 * width, 4 * width, 1, 2
        yield size, width, width, 3, 1
        yield size, width, 4 * width, 1, 1
        yield size, 4 * width, width, 1, 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=64)
    batch = parser.parse_args().batch
    torch.backends.cudnn.benchmark = True
    print(f"measured on {torch.cuda.get_device_name()}, cuDNN {torch.backends.cudnn.version()}")
    ratios = []
    for size, channels, filters, taps, stride in layers():
        x = torch.randn(batch, size, size, channels, device="cuda", dtype=torch.bfloat16)
        w = torch.randn(filters, taps, taps, channels, device="cuda", dtype=torch.bfloat16)
        window = {"stride": stride, "padding": taps // 2}
        theirs = partial(torch.conv2d, x.permute(0, 3, 1, 2), w.permute(0, 3, 1, 2), **window)
        ours = partial(ops.conv2d, x, w, **window)
        exact = theirs().permute(0, 2, 3, 1).float()
        if not (error := float((ours() - exact).norm() / exact.norm())) < 2**-7:
            raise SystemExit(f"the relative error is {error}")
        times = seconds_each({"cudnn": theirs, "rocke": ours})
        ratios.append(times["cudnn"] / times["rocke"])
        layer = f"{size}x{size} {channels}->{filters} {taps}x{taps}/{stride}"
        print(f"{layer:26} {times['rocke'] * 1e6:6.1f} us {ratios[-1]:.2f}x", flush=True)
    print(f"geometric mean of {len(ratios)} layers: {statistics.geometric_mean(ratios):.3f}x cuDNN")


if __name__ == "__main__":
    main()
