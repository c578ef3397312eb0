"""The three passes over layers of six kinds of network, beside cuDNN with its search on."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from drawn.compiling import ARCH
from drawn.contest import Call, Case, Tensors
from drawn.report import Goal
from drawn.sizes import Sizes
from drawn.tensors import tensors_for
from rocke import tuning

PASSES = {
    "conv2d": "Convolution",
    "conv_data_grad": "Convolution, data gradient",
    "conv_weight_grad": "Convolution, weight gradient",
}
GOALS = {name: Goal(1.0, 0.7) for name in PASSES.values()}
LAYERS_EACH = 6

Layer = dict[str, int]


def _layer(
    size: int, channels: int, filters: int, taps: int, stride: int = 1, **more: int
) -> Layer:
    window = {"kernel_size": taps, "stride": stride, "padding": taps // 2}
    return {"size": size, "channels": channels, "filters": filters} | window | more


def _bottlenecks(side: int, width: int, groups: int) -> Iterator[Layer]:
    for stage in range(4):
        size, inner, outer = side >> stage + 2, width << stage, 256 << stage
        yield from [_layer(size, inner, inner, 3, groups=groups)] * 2
        yield _layer(size, *((outer, inner), (inner, outer))[stage % 2], 1)
        if stage:
            yield _layer(2 * size, inner, inner, 3, 2, groups=groups)


def _resnet(sizes: Sizes) -> Iterator[Layer]:
    side = sizes.pick(224, 224, 256, 320)
    yield _layer(side, 3, 64, 7, 2)
    yield from _bottlenecks(side, 64, 1)
    for stage in range(1, 4):
        yield _layer(side >> stage + 1, 128 << stage, 256 << stage, 1, 2)
        yield _layer(side >> stage + 2, *((64 << stage, 256 << stage)[:: sizes.pick(1, -1)]), 1)


def _resnext(sizes: Sizes) -> Iterator[Layer]:
    groups, each = sizes.pick((32, 4), (32, 4), (32, 8), (64, 4))
    return _bottlenecks(sizes.pick(224, 224, 256), groups * each, groups)


def _convnext(sizes: Sizes) -> Iterator[Layer]:
    side, width = sizes.pick(224, 224, 288, 384), sizes.pick(96, 128, 192)
    yield _layer(side, 3, width, 4, 4, padding=0)
    for stage in range(4):
        size, channels = side >> stage + 2, width << stage
        yield from [_layer(size, channels, channels, 7, groups=channels)] * 2
        if stage < 3:
            yield _layer(size, channels, 2 * channels, 2, 2, padding=0)


def _mobilenet(sizes: Sizes) -> Iterator[Layer]:
    side = sizes.pick(224, 224, 256)
    yield _layer(side, 3, sizes.pick(16, 32), 3, 2)
    for halvings, narrow in ((1, 16), (2, 24), (3, 32), (3, 40), (4, 64), (4, 112), (5, 160)):
        size, wide = side >> halvings, narrow * sizes.pick(3, 4, 6, 6)
        taps, stride = sizes.pick(3, 3, 5) if halvings > 1 else 3, sizes.pick(1, 1, 2)
        yield _layer(size, wide, wide, taps, stride, groups=wide)
        yield _layer(size, *sizes.pick((narrow, wide), (wide, narrow)), 1)


def _unet(sizes: Sizes) -> Iterator[Layer]:
    side, width = sizes.pick(64, 64, 96, 128), sizes.pick(320, 320, 256, 192)
    yield _layer(side, *sizes.pick((4, width), (width, 4)), 3)
    for level, factor in enumerate((1, 2, 4, 4)):
        size, channels = side >> level, width * factor
        joined = channels + sizes.pick(channels, width)  # after a skip connection
        yield from (_layer(size, channels, channels, 3), _layer(size, joined, channels, 3))
        yield sizes.pick(_layer(size, joined, channels, 1), _layer(size, channels, channels, 3, 2))


def _vae(sizes: Sizes) -> Iterator[Layer]:
    side = sizes.pick(256, 512, 512, 768)
    yield _layer(side, *sizes.pick((3, 128), (128, 3)), 3)
    for level, channels in enumerate((128, 256, 512, 512)):
        size, other = side >> level, sizes.pick(max(channels // 2, 128), min(2 * channels, 512))
        yield from (_layer(size, channels, channels, 3), _layer(size, other, channels, 3))
        yield sizes.pick(_layer(size, other, channels, 1), _layer(size, channels, channels, 3, 2))


def draw(seed: int) -> list[Case]:
    sizes = Sizes(seed)
    cases = []
    for network in (_resnet, _resnext, _convnext, _mobilenet, _unet, _vae) * LAYERS_EACH:
        batches = {_unet: (1, 2, 2, 4, 8), _vae: (1, 1, 2, 4)}.get(network, (16, 32, 64, 128))
        layer = sizes.pick(*network(sizes)) | {"batch": sizes.pick(*batches)}
        cases += [case(tuning.problem(op, **layer)) for op in PASSES]
    return cases


def case(problem: Any) -> Case:
    return Case(PASSES[problem.op], problem, _peers)


def prepare(cases: Sequence[Case], _: Any) -> None:
    """Lets cuDNN search while our kernels compile."""
    for each in cases:
        _peers(each.problem, tensors_for(each.problem, ARCH))["cuDNN"]()


def _peers(problem: Any, tensors: Tensors) -> dict[str, Call]:
    torch.backends.cudnn.benchmark = True
    like = next(iter(tensors.values()))
    size, taps = problem.size, problem.kernel_size
    shapes = {
        "x": (problem.batch, size, size, problem.channels),
        "w": (problem.filters, taps, taps, problem.channels // problem.groups),
    }
    # A gradient takes only the shape and the order in memory from the tensor that it is of.
    x, w = (
        (tensors[name] if name in tensors else like.new_empty(shape)).permute(0, 3, 1, 2)
        for name, shape in shapes.items()
    )
    window = [[each] * 2 for each in (problem.stride, problem.padding, problem.dilation)]

    def run() -> Any:
        if problem.op == "conv2d":
            return torch.conv2d(x, w, None, *window, problem.groups).permute(0, 2, 3, 1)
        wanted = [problem.op == "conv_data_grad", problem.op == "conv_weight_grad", False]
        dy = tensors["dy"].permute(0, 3, 1, 2)
        found = torch.ops.aten.convolution_backward(
            dy, x, w, None, *window, False, [0, 0], problem.groups, wanted
        )
        return found[wanted.index(True)].permute(0, 2, 3, 1)

    return {"cuDNN": run}
