"""The norms and rotations of models, as they write them, in graphs that record gradients."""

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)
from torch.nn import functional as F  # noqa: E402

from helpers.fusion import Compiled, learned, normal, trained  # noqa: E402


def widened(x):
    return x if x.dtype == torch.float64 else x.float()


def unit(x):
    return widened(x) * torch.rsqrt(widened(x).pow(2).mean(-1, keepdim=True) + 1e-6)


def llama_norm(x, weight):
    return weight * unit(x).to(x.dtype)


def gemma_norm(x, weight):
    return (unit(x) * (1 + widened(weight))).type_as(x)


def rotate(x, angles):
    """Of [batch, heads, sequence, dim]."""
    both = torch.cat([angles, angles], -1)[:, None]
    first, second = x.chunk(2, -1)
    return x * both.cos().to(x.dtype) + torch.cat([-second, first], -1) * both.sin().to(x.dtype)


@pytest.mark.parametrize(
    ("norm", "fused"),
    [
        (llama_norm, "rms_norm: residual"),
        (gemma_norm, "rms_norm: residual, offset=1.0"),
        (lambda x, w: F.layer_norm(x, (40,), w, w), "layer_norm: bias, residual"),
    ],
    ids=["llama", "gemma", "bert"],
)
def test_a_norm_of_a_sum_that_is_used_again(place, norm, fused):
    def block(x, stream, weight):
        total = x + stream
        return norm(total, weight).sin() * total

    assert trained(block, *learned(place, (2, 5, 40), (2, 5, 40), (40,))).fused == [fused]


@pytest.mark.parametrize("batch", [1, 2])
def test_a_norm_of_each_head_and_its_rotation_are_one_op(place, batch):
    def heads(x, weight, angles):
        return rotate(llama_norm(x.unflatten(-1, (3, 16)), weight).transpose(1, 2), angles)

    args = *learned(place, (2, 5, 48), (16,)), *normal(place, (batch, 5, 8))
    (op,) = trained(heads, *args).fused
    assert op.startswith("rotary") and "norm_weight" in op


def test_learned_angles_are_left_to_pytorch(place):
    assert trained(rotate, *learned(place, (2, 3, 5, 16), (1, 5, 8))).fused == []


def test_statistics_that_are_detached_are_left_to_pytorch(place):
    def norm(x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True).detach() + 1e-6)

    assert trained(norm, *learned(place, (2, 5, 40))).fused == []


def test_one_graph_of_norms_and_rotations_trains_at_every_size(place):
    def block(x, weight, angles):
        return rotate(llama_norm(x, weight).unflatten(-1, (3, 16)).transpose(1, 2), angles)

    compiled = Compiled(block, fullgraph=True)
    for length in (5, 7):
        x, weight = learned(place, (2, length, 48), (48,))
        angles = normal(place, (1, length, 8))[0]
        compiled.check_gradients(x, weight, angles)
    assert [each.partition(":")[0] for each in compiled.fused] == ["rms_norm", "rotary"]
