"""What the back end fuses into a product, and what it must not."""

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)
from torch.nn import functional as F  # noqa: E402

from helpers.fusion import checked, normal  # noqa: E402


def rms(x, weight):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def centred_norm(x, weight):
    centred = x - x.mean(-1, keepdim=True)
    return centred / torch.sqrt((centred * centred).mean(-1, keepdim=True) + 1e-5) * weight


def cubic_gelu(x):
    return 0.5 * x * (1.0 + torch.tanh(0.7978845608 * (x + 0.044715 * torch.pow(x, 3.0))))


def in_place(x, w, u, row, like):
    y = F.linear(x, w)
    y += like
    return F.relu(y, inplace=True)


def halves(x, w, u, row, like):
    gate, up = F.linear(x, w).chunk(2, -1)
    return F.gelu(gate) * up


def swapped_halves(x, w, u, row, like):
    up, gate = F.linear(x, w).chunk(2, -1)
    return F.silu(gate) * up


def used_twice(x, w, u, row, like):
    y = F.linear(x, w)
    return F.relu(y), y


def gate_used_twice(x, w, u, row, like):
    gate = F.silu(F.linear(x, w))
    return gate * F.linear(x, u), gate


def norm_used_twice(x, w, u, row, like):
    y = rms(x, row)
    return F.linear(y, w) + y


# Of x and like [2, 5, 32], w and u [32, 32], and row [32].
CASES = {
    "bias and activation": (
        lambda x, w, u, row, like: F.gelu(F.linear(x, w, row)),
        ["gemm: bias, activation=gelu"],
    ),
    "steps written apart": (
        lambda x, w, u, row, like: like + F.silu(x @ w * 0.5 + row),
        ["gemm: bias, residual, alpha=0.5, activation=silu"],
    ),
    "a factor after the bias": (
        lambda x, w, u, row, like: F.linear(x, w, row) * 0.5,
        ["gemm: bias, epilogue"],
    ),
    "a residual before the activation": (in_place, ["gemm: residual, epilogue"]),
    "a function written out": (
        lambda x, w, u, row, like: cubic_gelu(F.linear(x, w)),
        ["gemm: epilogue"],
    ),
    "the sums and their activation": (
        lambda x, w, u, row, like: (lambda y: F.relu(y) - y * 0.25)(x @ w),
        ["gemm: epilogue"],
    ),
    "operands that vary along some rows": (
        lambda x, w, u, row, like: (x @ w) * like[:, :1] + like[0],
        ["gemm: epilogue"],
    ),
    "a column": (lambda x, w, u, row, like: (x @ w) / like[..., :1].exp(), ["gemm: epilogue"]),
    "a choice": (
        lambda x, w, u, row, like: (lambda y: torch.where(y > 0, y, like).clamp(max=1))(x @ w),
        ["gemm: epilogue"],
    ),
    "a factor that its type truncates": (
        lambda x, w, u, row, like: x @ w * x.new_full((), 2.5, dtype=torch.int32),
        ["gemm: alpha=2.0"],
    ),
    "a term on the host": (
        lambda x, w, u, row, like: x @ w + torch.tensor(2.0),
        ["gemm: epilogue"],
    ),
    "a power in place": (lambda x, w, u, row, like: (x @ w).pow_(2), ["gemm: epilogue"]),
    "a norm whose eps adds an axis": (
        lambda x, w, u, row, like: x * (x.pow(2).mean(-1, True) + x.new_ones(3, 1, 1, 1)).rsqrt(),
        [],
    ),
    "a sum with alpha": (lambda x, w, u, row, like: torch.add(x @ w, like, alpha=2), ["gemm"]),
    "a result that grows": (lambda x, w, u, row, like: (x[:1] @ w) + like, ["gemm"]),
    "a gate": (
        lambda x, w, u, row, like: F.linear(x, u) * F.silu(F.linear(x, w, row)),
        ["gemm: bias, activation=swiglu"],
    ),
    "a gate of halves": (halves, ["gemm: activation=geglu"]),
    "a gate in the second half": (swapped_halves, ["gemm"]),
    "a gate of other rows": (
        lambda x, w, u, row, like: F.silu(x @ w) * (like @ u),
        ["gemm", "gemm: activation=silu, epilogue"],
    ),
    "a gate that is returned": (gate_used_twice, ["gemm: activation=silu", "gemm: epilogue"]),
    "sums that are returned": (used_twice, ["gemm"]),
    "a shared input": (
        lambda x, w, u, row, like: (F.linear(x, w), F.linear(x, u[:8], row[:8]), x @ u),
        ["gemm"],
    ),
    "a norm": (
        lambda x, w, u, row, like: F.linear(rms(x, row), w),
        ["gemm: norm_weight, norm=rms"],
    ),
    "a norm with an offset": (
        lambda x, w, u, row, like: F.rms_norm(x, (32,), eps=1e-3) * (1 + row) @ w,
        ["gemm: norm_weight, norm=rms, norm_offset=1.0"],
    ),
    "a layer norm": (
        lambda x, w, u, row, like: F.layer_norm(x + 3, (32,), row, w[0]) @ w,
        ["gemm: norm_weight, norm_bias, norm=layer"],
    ),
    "a layer norm written out": (
        lambda x, w, u, row, like: centred_norm(x + 3, row) @ w,
        ["gemm: norm_weight, norm=layer"],
    ),
    "a norm with another use": (norm_used_twice, ["gemm: residual", "rms_norm"]),
    "a norm of shorter rows": (
        lambda x, w, u, row, like: rms(x.unflatten(-1, (2, 16)), row[:16]).flatten(-2) @ w,
        ["gemm", "rms_norm"],
    ),
    "a norm along another axis": (
        lambda x, w, u, row, like: x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + 1e-6) @ w,
        ["gemm"],
    ),
    "a sum before a norm": (
        lambda x, w, u, row, like: (lambda y: (rms(y, row), y * 2))(x + like),
        ["rms_norm: residual"],
    ),
    "batches": (
        lambda x, w, u, row, like: torch.baddbmm(row[:5], x, like.mT, alpha=0.1).tanh(),
        ["gemm: bias, alpha=0.1, epilogue"],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_product_takes_the_neighbours_that_are_its_alone(case, place):
    function, wanted = CASES[case]
    tensors = normal(place, (2, 5, 32), (32, 32), (32, 32), (32,), (2, 5, 32))
    assert checked(function, *tensors).fused == wanted


def test_every_function_of_an_epilogue_is_pytorchs(place):
    functions = [
        *(torch.exp, torch.exp2, torch.expm1, torch.sin, torch.cos, torch.erf, torch.sigmoid),
        *(torch.neg, torch.abs, F.hardsigmoid, F.hardswish, F.relu6, F.mish, F.selu),
        lambda y: F.leaky_relu(y, 0.3) + F.softplus(y, 2, 1) + F.gelu(y, approximate="tanh"),
        lambda y: (1 - y.clamp_min(-1).clamp_max(0.5)).log() + y.abs().log1p() + y.abs().sqrt(),
        lambda y: (y * y + 1).rsqrt() + (y.abs() + 1).reciprocal() + (y**2 + 1).log2(),
        lambda y: torch.maximum(y, -y * 0.5) + torch.minimum(y, y * y).addcmul(y, y, value=0.5),
        lambda y: y.masked_fill(y <= 0.1, -torch.inf),
    ]
    x, w = normal(place, (1, 6, 16), (8, 16), dtype=torch.float32)
    x[0, 0, 0] = torch.nan
    done = checked(
        lambda xs, w: [f(x @ w.T) for f, x in zip(functions, xs)], [x + 0 for _ in functions], w
    )
    assert done.fused == ["gemm: epilogue"] * len(functions)


def test_widened_operands_are_multiplied_as_they_are(place):
    x, w = normal(place, (3, 1, 32), (8, 32), dtype=torch.bfloat16)
    done = checked(lambda x, w: x.float() @ w.float().T, x, w)
    assert done.fused == ["gemm: out_dtype=torch.float32"] and not done.left


def test_a_product_that_rocke_lacks_is_left_with_the_reason(place):
    x, w = normal(place, (4, 16), (16, 16))
    done = checked(lambda x, w: (x @ w, x.double() @ w.double(), x[:, :1] @ w[:1]), x, w)
    assert done.fused == ["gemm"] and done.left["mm"] == "rocke does not multiply torch.float64"
