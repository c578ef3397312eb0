"""rocke.torch.scaled_dot_product_attention, against PyTorch's in float64."""

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)

from torch.nn.attention import SDPBackend, sdpa_kernel  # noqa: E402
from torch.nn.attention.bias import causal_lower_right, causal_upper_left  # noqa: E402

import rocke.torch  # noqa: E402
from rocke.torch import scaled_dot_product_attention as sdpa  # noqa: E402


def _exact(*operands, attn_mask=None, **options):
    if attn_mask is not None and attn_mask.is_floating_point():
        attn_mask = attn_mask.double()
    with sdpa_kernel(SDPBackend.MATH):
        return torch.nn.functional.scaled_dot_product_attention(
            *(x.double() for x in operands), attn_mask=attn_mask, **options
        )


def _operands(place, *shapes, dtype=torch.float32, grad=False):
    return [torch.randn(shape, device=place, dtype=dtype, requires_grad=grad) for shape in shapes]


def _check(out, exact):
    """Weights and the result are each rounded once, and float32 also rounds in its sums."""
    bound = max(2 * torch.finfo(out.dtype).eps, 2e-6)
    assert out.shape == exact.shape
    assert (out - exact).norm() <= bound * exact.norm()


@pytest.mark.parametrize(
    ("q", "k", "v", "options"),
    [
        ((2, 2, 9, 32), (2, 2, 20, 32), (2, 2, 20, 8), {"is_causal": True}),
        ((2, 2, 20, 32), (2, 2, 9, 32), (2, 2, 9, 32), {"is_causal": True, "scale": 0.4}),
        ((9, 32), (20, 32), (20, 32), {}),
        ((3, 9, 32), (1, 20, 32), (20, 32), {}),
        ((2, 1, 2, 9, 32), (3, 2, 20, 32), (1, 1, 1, 20, 32), {}),
        ((2, 1, 9, 32), (2, 3, 20, 32), (2, 3, 20, 32), {}),
        ((2, 6, 9, 32), (2, 2, 20, 32), (2, 2, 20, 32), {"enable_gqa": True}),
        ((1, 12, 9, 32), (1, 2, 20, 32), (1, 3, 20, 32), {"enable_gqa": True}),
    ],
)
def test_axes_and_options_are_pytorchs(place, q, k, v, options):
    operands = _operands(place, q, k, v)
    _check(sdpa(*operands, **options), _exact(*operands, **options))


@pytest.mark.parametrize("shape", [(9, 20), (2, 1, 1, 1, 20), (3, 2, 9, 1), (20,)])
def test_masks_are_broadcast(place, shape):
    operands = _operands(place, (2, 3, 2, 9, 32), *[(2, 3, 2, 20, 32)] * 2)
    for mask in (torch.randn(shape, device=place), torch.rand(shape, device=place) < 0.6):
        _check(sdpa(*operands, mask), _exact(*operands, attn_mask=mask))


def test_causal_biases_and_a_mask_beside_is_causal(place):
    operands = _operands(place, (1, 2, 9, 32), *[(1, 2, 20, 32)] * 2)
    ones = torch.ones(9, 20, dtype=torch.bool, device=place)
    _check(sdpa(*operands, causal_lower_right(9, 20)), _exact(*operands, attn_mask=ones.tril(11)))
    _check(sdpa(*operands, causal_upper_left(9, 20)), _exact(*operands, attn_mask=ones.tril()))
    mask = torch.rand(9, 20, device=place) < 0.7
    _check(sdpa(*operands, mask, 0.0, True), _exact(*operands, attn_mask=mask.tril()))


@pytest.mark.parametrize(
    "sizes", ["0 2 3 4 8 8", "1 0 3 4 8 8", "1 2 0 4 8 8", "1 2 3 0 8 8", "1 2 3 4 8 0"]
)
def test_empty_sizes(place, sizes):
    b, h, m, n, d, e = map(int, sizes.split())
    shapes = (b, h, m, d), (b, h, n, d), (b, h, n, e)
    for causal in (False, True):
        operands = _operands(place, *shapes, dtype=torch.float16, grad=True)
        out = sdpa(*operands, is_causal=causal)
        assert torch.equal(out, out.new_zeros(b, h, m, e))
        assert not any(grad.any() for grad in torch.autograd.grad(out.sum(), operands))


def test_a_head_size_of_zero_weighs_all_keys_alike(place):
    q, k, v = _operands(place, (1, 2, 3, 0), (1, 2, 4, 0), (1, 2, 4, 32))
    _check(sdpa(q, k, v), v.double().mean(2, keepdim=True).expand(1, 2, 3, 32))


def test_gradients_with_dynamic_sizes_in_one_graph(place, compiled):
    def attend(q, k, v):
        return sdpa(q, k, v, is_causal=True, enable_gqa=True)

    traced = compiled(attend, dynamic=True)
    for function, queries, keys in ((attend, 9, 20), (traced, 20, 9), (traced, 23, 10)):
        shapes = (2, 4, queries, 32), *[(2, 2, keys, 32)] * 2
        operands = _operands(place, *shapes, dtype=torch.float16, grad=True)
        out, exact = function(*operands), _exact(*operands, is_causal=True, enable_gqa=True)
        grad = torch.randn_like(out)
        _check(out, exact)
        for pair in zip(*(torch.autograd.grad(x, operands, grad) for x in (out, exact))):
            _check(*pair)


def test_masks_trace(place, compiled):
    operands = _operands(place, (1, 2, 9, 32), *[(1, 2, 20, 32)] * 2)
    for mask in (torch.rand(9, 20, device=place) < 0.7, causal_lower_right(9, 20)):
        assert torch.equal(compiled(sdpa)(*operands, mask), sdpa(*operands, mask))


def test_autocast_narrows_and_nothing_else_does(place):
    operands = _operands(place, *[(1, 1, 9, 32)] * 3, grad=True)
    with torch.autocast(place.type, torch.bfloat16):
        out = sdpa(*operands)
    assert out.dtype == torch.bfloat16
    out.sum().backward()
    assert sdpa(*operands).dtype == torch.float32


def test_refusals_name_the_argument(place):
    q, k = _operands(place, (1, 4, 9, 32), (1, 2, 9, 32))
    for error, message, args in (
        (ValueError, "dropout_p", (q, q, q, None, 1.1)),
        (ValueError, "enable_gqa", (q, k, k)),
        (TypeError, "query must be", (q.double(),) * 3),
        (TypeError, "value must be", (q, q, q.half())),
        (TypeError, "attn_mask", (q, q, q, q[..., :9].long())),
        (ValueError, "attn_mask", (q, q, q, q[..., :8])),
        (ValueError, "attn_mask", (q, q, q, causal_lower_right(9, 10))),
    ):
        with pytest.raises(error, match=message):
            sdpa(*args)


@pytest.mark.parametrize("bias_type", [None, torch.bool, torch.float32])
def test_key_ranges_have_gradients(place, bias_type):
    operands = _operands(place, *[(2, 40, 1, 32)] * 3, dtype=torch.float16, grad=True)
    ranges = torch.tensor([[0, 25], [11, 40]], device=place)
    keys = torch.arange(40, device=place)
    shown = (keys >= ranges[:, :1]) & (keys < ranges[:, 1:])
    bias = torch.randn(40, 40, device=place) * (bias_type is not None)
    if bias_type == torch.bool:
        bias = torch.where(bias < 1, 0, -torch.inf)
    given = {None: None, torch.bool: bias == 0, torch.float32: bias}[bias_type]
    q, *padded = operands
    k, v = (x.masked_fill(~shown[..., None, None], torch.nan) for x in padded)
    out = rocke.torch.attention(q, k, v, key_ranges=ranges, bias=given)
    mask = bias.where(shown[:, None, None], -torch.inf)
    exact = _exact(*(x.transpose(1, 2) for x in operands), attn_mask=mask).transpose(1, 2)
    grad = torch.randn_like(out)
    for pair in zip(*(torch.autograd.grad(x, operands, grad) for x in (out, exact))):
        _check(*pair)
