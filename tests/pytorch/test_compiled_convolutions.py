"""Convolutions, the layers after them and pools, through torch.compile(backend="rocke")."""

import copy

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)
from torch import nn  # noqa: E402
from torch.nn import functional  # noqa: E402


class Net(nn.Module):
    """`function` of the layers and then the inputs. Batch norms get statistics of their own."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)
        for layer in self.modules():
            if isinstance(layer, nn.modules.batchnorm._BatchNorm):
                for each in (*layer.parameters(), *layer.buffers()):
                    if each.is_floating_point():
                        each.data.uniform_(0.5, 1.5)
        self.eval()

    def forward(self, *inputs):
        return self.function(*self.layers, *inputs)


def run(net, place, *calls, dtype=torch.float16, dynamic=False):
    """Checks each call, given as its inputs' shapes, against float64. Gives the graphs' reports."""
    reports, net = [], net.to(place, dtype)
    exact = copy.deepcopy(net).to("cpu", torch.float64)
    options = {"rest": "eager", "report": reports.append}
    compiled = torch.compile(net, backend="rocke", options=options, dynamic=dynamic, fullgraph=True)
    for shapes in calls:
        inputs = [torch.randn(shape).to(place, dtype) for shape in shapes]
        with torch.no_grad():
            given, wanted = compiled(*inputs), exact(*(each.cpu().double() for each in inputs))
        for one, other in zip(*(torch.utils._pytree.tree_leaves(each) for each in (given, wanted))):
            allowed = (8 * torch.finfo(dtype).eps + 1e-6) * float(other.abs().max())
            torch.testing.assert_close(one.cpu().double(), other, rtol=0, atol=allowed)
    return reports


def fused(report):
    """Each of rocke's ops, as its name and those of its other arguments."""
    return [
        {name, *(each.split("=")[0] for each in rest.split(", ") if each[:1].isalpha())}
        for name, _, rest in report.fused.elements()
    ]


def left(report):
    return {name for name, _ in report.left} - {"contiguous", "clone"}


NORM = {"norm_mean", "norm_variance"}


def bottleneck():
    def block(stem, pool, first, second, shortcut, x):
        x = pool(stem(x))
        y = second(first(x))
        y += shortcut(x)
        return functional.relu(y, inplace=True).flatten(1)

    def layer(channels, filters, taps, stride, *rest):
        conv = nn.Conv2d(channels, filters, taps, stride, taps // 2, bias=False)
        return nn.Sequential(conv, nn.BatchNorm2d(filters), *rest)

    relu = nn.ReLU(inplace=True)
    layers = layer(8, 8, 3, 2, relu), layer(8, 16, 1, 1), layer(8, 16, 1, 2)
    return Net(block, layer(3, 8, 7, 2, relu), nn.MaxPool2d(3, 2, 1), *layers)


@pytest.mark.parametrize("dynamic", [False, True])
def test_each_layer_of_a_residual_block_is_one_op(place, dynamic):
    calls = [[(2, 3, 32, 40)], [(3, 3, 43, 36)]][: 1 + dynamic]
    (report,) = run(bottleneck(), place, *calls, dynamic=dynamic)
    ops = fused(report)
    assert len(ops) == 5 and not left(report)
    assert sum(each >= NORM for each in ops) == 4
    assert {"residual", "activation"} <= ops[-1]


def test_a_tiny_resnet_leaves_only_its_last_pool(place):
    pytest.importorskip("transformers")
    from helpers import tiny_models

    model, reports = tiny_models.build("resnet", torch.float16, place), []
    inputs = tiny_models.sample_inputs("resnet", torch.float16, place)
    options = {"rest": "eager", "report": reports.append}
    with torch.no_grad():
        given = torch.compile(model, backend="rocke", options=options)(**inputs).logits
        assert tiny_models.error(given, model(**inputs).logits) < 0.01
    assert left(reports[0]) == {"mean"}


def after(conv, *rest):
    return Net(lambda layers, x: layers(x), nn.Sequential(conv, *rest))


def frozen(conv, norm, x):
    return conv(x) * norm.weight.view(1, -1, 1, 1) + norm.bias[:, None, None]


def causal(conv, x):
    return functional.silu(conv(x.transpose(1, 2))[:, :, : x.shape[1]]).transpose(1, 2)


IMAGE = (2, 8, 6, 7)
FUSED = {
    "relu6": (
        lambda: after(nn.Conv2d(8, 8, 3, groups=8), nn.BatchNorm2d(8), nn.Hardtanh(0, 0.5, True)),
        IMAGE,
        {"conv2d", "bias", "groups", "epilogue", "norm_weight", "norm_bias", *NORM},
    ),
    "hardswish after three axes": (
        lambda: after(nn.Conv3d(8, 8, 2), nn.BatchNorm3d(8, affine=False), nn.Hardswish()),
        (1, 8, 3, 4, 5),
        {"conv3d", "bias", "epilogue", *NORM},
    ),
    "uneven padding": (
        lambda: after(nn.ZeroPad2d((0, 1, 2, 0)), nn.Conv2d(8, 4, 2, padding=(0, 1)), nn.GELU()),
        IMAGE,
        {"conv2d", "bias", "padding", "activation"},
    ),
    "a frozen norm": (
        lambda: Net(frozen, nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8)),
        IMAGE,
        {"conv2d", "bias", "norm_weight", "norm_bias"},
    ),
    "causal and depthwise": (
        lambda: Net(causal, nn.Conv1d(8, 8, 4, padding=3, groups=8)),
        (2, 9, 8),
        {"causal_conv1d", "bias", "activation"},
    ),
    "causal and dilated": (
        lambda: Net(causal, nn.Conv1d(8, 8, 3, padding=4, dilation=2)),
        (2, 9, 8),
        {"conv1d", "bias", "padding", "dilation", "activation"},
    ),
}


@pytest.mark.parametrize("name", FUSED)
def test_what_is_fused(place, name):
    make, shape, wanted = FUSED[name]
    (report,) = run(make(), place, [shape], dynamic="causal" in name)
    assert fused(report) == [wanted] and not left(report)


def test_an_average_pool_in_float32(place):
    pool = nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False)
    (report,) = run(after(nn.Conv2d(8, 8, 1), pool), place, [IMAGE], dtype=torch.float32)
    assert len(fused(report)) == 2 and not left(report)


def twice(conv, norm, x):
    y = conv(x)
    return norm(y), y


def with_indices(conv, x):
    values, indices = functional.max_pool2d(conv(x), 1, return_indices=True)
    return values + indices


LEFT = {
    "a second user": (lambda: Net(twice, nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8)), "batch_norm"),
    "training": (lambda: after(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8)).train(), "batch_norm"),
    "no running statistics": (
        lambda: after(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8, track_running_stats=False)),
        "batch_norm",
    ),
    "a broadcast residual": (
        lambda: Net(lambda conv, x: conv(x) + x[:, :, :1, :1], nn.Conv2d(8, 8, 1)),
        "add",
    ),
    "a scaled residual": (
        lambda: Net(lambda conv, x: torch.add(conv(x), x, alpha=2), nn.Conv2d(8, 8, 1)),
        "add",
    ),
    "a residual after the activation": (
        lambda: Net(lambda conv, x: conv(x).relu() + x, nn.Conv2d(8, 8, 1)),
        "add",
    ),
    "a factor for each column": (
        lambda: Net(lambda conv, x: conv(x) * x[0, 0, 0], nn.Conv2d(8, 7, 1)),
        "mul",
    ),
    "padding with ones": (lambda: after(nn.ConstantPad2d(1, 1.0), nn.Conv2d(8, 8, 3)), "pad"),
    "a pool's indices": (lambda: Net(with_indices, nn.Conv2d(8, 8, 1)), "max_pool"),
    "transposed": (lambda: after(nn.Conv2d(8, 8, 1), nn.ConvTranspose2d(8, 8, 2)), "convolution"),
}


@pytest.mark.parametrize("name", LEFT)
def test_what_is_left(place, name):
    make, word = LEFT[name]
    (report,) = run(make(), place, [IMAGE])
    assert len(fused(report)) == 1
    assert any(word in each for each in left(report))
