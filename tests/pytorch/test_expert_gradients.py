"""The gradients of routing, grouped products and layers of experts, against float64 autograd."""

import random
from functools import partial

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)

from torch.nn import functional  # noqa: E402

import rocke  # noqa: E402
import rocke.torch as rt  # noqa: E402
from rocke.catalogue import problem  # noqa: E402

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
PLAIN = {
    "relu": functional.relu,
    "relu2": lambda x: x.relu().square(),
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}
GATES = {"swiglu": "silu", "geglu": "gelu", "geglu_tanh": "gelu_tanh"}


def activated(both, activation="swiglu", interleaved=False, gate_limit=None, gate_alpha=1.702):
    if activation in PLAIN:
        return PLAIN[activation](both)
    gate, up = (both[:, ::2], both[:, 1::2]) if interleaved else both.tensor_split(2, -1)
    if gate_limit is not None:
        gate, up = gate.clamp(max=gate_limit), up.clamp(-gate_limit, gate_limit)
    if activation == "swiglu_clamped":
        return gate * (gate_alpha * gate).sigmoid() * (up + 1)
    return PLAIN[GATES[activation]](gate) * up


def plain_layer(stored, x, w_gate_up, w_down, topk_weights, topk_ids, **rest):
    """A clamp's derivative jumps, so the preactivation is rounded to `stored` here too."""
    gate = {name: rest.pop(name) for name in list(rest) if not torch.is_tensor(rest[name])}

    def expert(x, first, down, first_bias, down_bias):
        both = functional.linear(x, first, first_bias)
        both = both + (both.to(stored) - both).detach()
        return functional.linear(activated(both, **gate), down, down_bias)

    out = rest.get("residual", 0) + 0 * x
    for e in range(len(w_down)):
        tokens, choices = torch.where(topk_ids == e)
        biases = [rest[n][e] if n in rest else None for n in ("bias_gate_up", "bias_down")]
        y = expert(x[tokens], w_gate_up[e], w_down[e], *biases)
        out = out.index_add(0, tokens, y * topk_weights[tokens, choices, None])
    if "shared_down" in rest:
        names = ("gate_up", "down", "bias_gate_up", "bias_down")
        y = expert(x, *(rest.get(f"shared_{name}") for name in names))
        out = out + y * (rest["shared_logits"].sigmoid()[:, None] if "shared_logits" in rest else 1)
    return out


def plain_groups(a, b, group_sizes, bias=None, residual=None, alpha=1, activation=None):
    pieces, first = [], 0
    for group, size in enumerate(group_sizes.clamp(min=0).tolist()):
        rows = slice(first, first := first + size)
        piece = alpha * a[rows] @ b[group]
        piece = piece if bias is None else piece + bias.expand(len(b), -1)[group]
        piece = piece if activation is None else activated(piece, activation)
        pieces.append(piece if residual is None else piece + residual[rows])
    return functional.pad(out := torch.cat(pieces), (0, 0, 0, len(a) - len(out)))


def assert_like_float64(function, reference, arguments, grad=None, roundings=2):
    """Each result is within so many roundings to the narrowest type, of its largest element."""
    tensors = {name: each for name, each in arguments.items() if torch.is_tensor(each)}
    floats = {name: each for name, each in tensors.items() if each.is_floating_point()}
    wide = {n: t.detach().double().requires_grad_(t.requires_grad) for n, t in floats.items()}
    names = [name for name, each in floats.items() if each.requires_grad]
    out, exact = function(**arguments), reference(**arguments | wide)
    grad = torch.randn_like(out) if grad is None else grad
    given = torch.autograd.grad(out, [floats[name] for name in names], grad)
    wanted = torch.autograd.grad(exact, [wide[name] for name in names], grad.double())
    digit = max(2**-19, *(torch.finfo(each.dtype).eps for each in floats.values()))
    for name, ours, theirs in zip(["out", *names], [out, *given], [exact, *wanted]):
        assert ours.shape == theirs.shape, name
        if theirs.numel():
            error = (ours - theirs).abs().max()
            assert error <= roundings * digit * theirs.abs().max(), name
    return dict(zip(names, given))


def leaf(place, *shape, dtype=BF16, scale=1.0, transposed=False):
    values = (torch.randn(shape, device=place) * scale).to(dtype)
    return (values.mT.contiguous().mT if transposed else values).requires_grad_()


def layer_arguments(
    place, tokens, experts, k, hidden, inner, dtype=BF16, transposed=False, bias=False, **gate
):
    """The routing is skewed, the last expert is idle, and some ids name no expert."""
    make = partial(leaf, place, dtype=dtype)
    first = inner * (1 if gate.get("activation") in PLAIN else 2)
    ids = (torch.rand(tokens, k, device=place) ** 2 * (experts - 1)).long()
    ids.view(-1)[3::7], ids.view(-1)[5::11] = -1, experts
    arguments = gate | {
        "x": make(tokens, hidden),
        "w_gate_up": make(experts, first, hidden, scale=hidden**-0.5, transposed=transposed),
        "w_down": make(experts, hidden, inner, scale=max(inner, 1) ** -0.5, transposed=transposed),
        "topk_weights": make(tokens, k, dtype=F32),
        "topk_ids": ids,
    }
    biases = {"bias_gate_up": make(experts, first), "bias_down": make(experts, hidden)}
    return arguments | (biases if bias else {})


def check_layer(arguments, grad=None):
    reference = partial(plain_layer, arguments["x"].dtype)
    return assert_like_float64(rt.fused_moe, reference, arguments, grad)


def group_arguments(place, sizes, rows, k, n, dtype=BF16, transposed=False):
    return {
        "a": leaf(place, rows, k, dtype=dtype),
        "b": leaf(place, len(sizes), k, n, dtype=dtype, scale=0.2, transposed=transposed),
        "group_sizes": torch.tensor(sizes, dtype=torch.int32, device=place),
    }


@pytest.mark.parametrize(("dtype", "transposed", "k"), [(BF16, True, 24), (F32, False, 9)])
def test_grouped_products(device, place, dtype, transposed, k):
    arguments = group_arguments(place, [5, 0, 70, -3, 1, 99], 90, k, 40, dtype, transposed)
    arguments |= {"bias": leaf(place, 6, 40, dtype=dtype), "alpha": 0.5}
    found = assert_like_float64(rt.grouped_gemm, plain_groups, arguments)
    assert found["b"].stride() == arguments["b"].stride()
    assert not found["b"][[1, 3]].any() and not found["bias"][[1, 3]].any()


@pytest.mark.parametrize("activation", [None, "swiglu"])
def test_rows_past_the_last_group_do_not_matter(place, activation):
    arguments = group_arguments(place, [5, 0, 9], 20, 16, 16, F16)
    width = 8 if activation else 16
    arguments |= {"bias": leaf(place, 16, dtype=F16), "residual": leaf(place, 20, width, dtype=F16)}
    grad = torch.randn(20, width, device=place).half()
    arguments["a"].data[14:] = grad[14:] = torch.nan
    found = assert_like_float64(
        rt.grouped_gemm, plain_groups, arguments | {"activation": activation}, grad
    )
    assert not found["a"][14:].any() and not found["residual"][14:].any()


def test_frozen_matrices_do_not_keep_their_rows(place):
    arguments, kept = group_arguments(place, [5, 0, 9], 15, 16, 24), []
    arguments["b"].requires_grad_(False)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.shape), lambda t: t):
        rt.grouped_gemm(**arguments)
    assert kept and (15, 16) not in kept
    assert_like_float64(rt.grouped_gemm, plain_groups, arguments)


def test_a_tokens_gradients_do_not_depend_on_its_batch(place):
    arguments, found = layer_arguments(place, 70, 3, 2, 64, 32), []
    for count in (70, 3):
        own = {n: arguments[n][:count] for n in ("x", "topk_weights", "topk_ids")}
        with rocke.batch_invariant(), torch.autograd.set_multithreading_enabled(False):
            out = rt.fused_moe(**arguments | own)
            grads = torch.autograd.grad(out, [own["x"], own["topk_weights"]], own["x"].detach())
        found.append([each[:3] for each in (out, *grads)])
    assert all(map(torch.equal, *found))


GPT_OSS = {"activation": "swiglu_clamped", "interleaved": True, "gate_limit": 1.5, "bias": True}


def test_a_layer_like_gpt_oss(device, place):
    arguments = layer_arguments(place, 21, 4, 3, 40, 24, transposed=True, **GPT_OSS)
    found = check_layer(arguments)
    for name in ("w_gate_up", "w_down"):
        assert found[name].stride() == arguments[name].stride() and not found[name][-1].any()


@pytest.mark.parametrize("activation", [*GATES, *PLAIN])
def test_each_activation(place, activation):
    check_layer(layer_arguments(place, 9, 3, 2, 16, 8, activation=activation))


def test_a_shared_expert_and_a_residual_in_float16(place):
    make = partial(leaf, place, dtype=F16)
    more = {
        "shared_gate_up": make(10, 13, scale=0.3),
        "shared_down": make(13, 5, scale=0.3),
        "shared_bias_down": make(13),
        "shared_logits": make(11),
        "residual": make(11, 13),
    }
    ones = torch.ones((), dtype=F16, device=place).expand(11, 13)
    check_layer(layer_arguments(place, 11, 3, 2, 13, 7, F16) | more, ones)


@pytest.mark.parametrize("only", ["x", "w_gate_up", "w_down", "topk_weights", "bias_down"])
def test_one_gradient_alone(place, only):
    arguments = layer_arguments(place, 9, 3, 2, 16, 8, bias=True)
    check_layer({n: t if n == only else t.detach() for n, t in arguments.items()})


def test_frozen_experts_take_no_product_over_their_rows():
    def kernels(**fields):
        plan = problem("fused_moe_backward", **fields).plan("gfx942")
        return " ".join(kernel.name for kernel in plan.kernels)

    assert "run_gemm" in kernels()
    assert "run_" not in kernels(frozen=True)


def test_the_weight_of_a_skipped_choice_does_not_matter(place):
    arguments = layer_arguments(place, 9, 3, 2, 16, 8, bias=True)
    arguments["topk_weights"].data[arguments["topk_ids"] < 0] = torch.nan
    check_layer(arguments)


@pytest.mark.parametrize(("tokens", "k", "inner"), [(0, 2, 8), (5, 0, 8), (5, 2, 0)])
def test_empty_layers(place, tokens, k, inner):
    check_layer(layer_arguments(place, tokens, 3, k, 16, inner, bias=True))


@pytest.mark.parametrize(("weight", "down", "first"), [(2**-9, 1, 1), (2**-12, 1, 2**-7)])
def test_a_scaled_loss_in_float16(place, weight, down, first):
    """The hidden gradients overflow if unweighted, and the hidden values vanish if weighted."""
    arguments = layer_arguments(place, 9, 3, 2, 16, 8, F16)
    for name, factor in (("topk_weights", weight), ("w_down", down), ("w_gate_up", first)):
        arguments[name].data *= factor
    grad = torch.randn(9, 16, device=place).sign().half() * 65504
    check_layer(arguments | {"residual": leaf(place, 9, 16, dtype=F16)}, grad)


def test_autocast_takes_float32_weights(place):
    arguments = layer_arguments(place, 9, 3, 2, 16, 8, F32)
    with torch.autocast(place.type, BF16):
        out = rt.fused_moe(**arguments)
    out.sum().backward()
    names = ("x", "w_gate_up", "w_down")
    narrow = {name: arguments[name].detach().to(BF16).requires_grad_() for name in names}
    found = check_layer(arguments | narrow, torch.ones_like(out))
    assert all(torch.equal(arguments[name].grad, found[name].float()) for name in names)


def test_what_has_no_gradient_is_refused_by_name(place):
    arguments = layer_arguments(place, 9, 3, 2, 16, 8, F16)
    int8 = arguments["w_down"].detach().to(torch.int8)
    for name, more in {
        "scale_down": {"w_down": int8, "scale_down": torch.ones(3, 1, 1, device=place)},
        "columns_down": {"columns_down": torch.arange(8, device=place).expand(3, 8)},
        "out_dtype": {"out_dtype": F32},
    }.items():
        out = torch.ops.rocke.fused_moe(**arguments | more)
        with pytest.raises(NotImplementedError, match=name):
            out.sum().backward()
    with pytest.raises(NotImplementedError, match="preactivation"):
        torch.ops.rocke.fused_moe_forward(**arguments)[1].sum().backward()
    (dx,) = torch.autograd.grad(rt.fused_moe(**arguments).sum(), arguments["x"], create_graph=True)
    with pytest.raises(NotImplementedError, match="fused_moe_backward"):
        dx.sum().backward()


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
@pytest.mark.parametrize("renormalize", [False, True])
def test_routing(device, place, score, renormalize):
    logits, bias = leaf(place, 7, 24, dtype=F32), leaf(place, 24, dtype=F32, scale=0.1)
    how = {"score": score, "renormalize": renormalize, "scale": 2.5, "groups": 4, "top_groups": 2}
    ids = rt.route(logits, 3, bias=bias, **how)[1].long()

    def plain(logits):
        weights = (logits.softmax(-1) if score == "softmax" else logits.sigmoid()).gather(-1, ids)
        return 2.5 * weights / (weights.sum(-1, keepdim=True) if renormalize else 1)

    assert_like_float64(
        lambda logits: rt.route(logits, 3, bias=bias, **how)[0], plain, {"logits": logits}
    )


def test_topk_softmax_of_logits_in_columns(place):
    assert_like_float64(
        lambda logits: torch.ops.rocke.topk_softmax(logits, k=2, renormalize=True)[0],
        lambda logits: logits.topk(2).values.softmax(-1),
        {"logits": leaf(place, 2, 8, 5, dtype=F16, transposed=True)},
    )


def test_opcheck(place):
    ops, check = torch.ops.rocke, torch.library.opcheck
    check(ops.route.default, (leaf(place, 5, 8, dtype=F32),), {"k": 2, "renormalize": True})
    check(ops.grouped_gemm.default, (), group_arguments(place, [5, 0, 9], 15, 16, 24))
    check(ops.fused_moe.default, (), layer_arguments(place, 9, 3, 2, 16, 8, transposed=True))


@pytest.mark.parametrize("seed", range(6))
def test_random_layers(gpu, seed):
    draw = random.Random(seed)
    sizes = [draw.randint(300, 2000), draw.choice([3, 8, 40]), draw.randint(1, 6)]
    sizes += [draw.randint(9, 90) * draw.choice([8, 8, 7]) for _ in range(2)]
    how = GPT_OSS | {"gate_limit": 9.0} if seed % 3 == 1 else {}
    arguments = layer_arguments(gpu, *sizes, (BF16, F16)[seed // 4], seed % 2 == 1, **how)
    grad = torch.randn_like(arguments["x"])
    found, again = check_layer(arguments, grad), check_layer(arguments, grad)
    assert all(torch.equal(found[name], again[name]) for name in found)


@pytest.mark.parametrize("index", range(4))
def test_the_best_tiles_read_no_row_of_another_group(gpu, index):
    """A NaN in the rows around a group would reach its gradient."""
    arch = rocke.device(f"cuda:{gpu.index}").arch
    large = problem("grouped_gemm_backward", m=8192, n=2048, k=1024, groups=8).plan(arch)
    sizes = torch.tensor([7, 0, 300, 1, 64, 5, 129], dtype=torch.int32, device=gpu)
    a, dout = (torch.randn(520, n, device=gpu).bfloat16() for n in (264, 392))
    for rows in (slice(7), slice(372, 377), slice(506, None)):
        a[rows] = dout[rows] = torch.nan
    db = rocke.ops.grouped_gemm_backward(dout, sizes, a=a, config=large.candidates[index].config)
    pairs = zip(*(each[:506].double().split(sizes.tolist()) for each in (a, dout)))
    exact = torch.stack([x.T @ y for x, y in pairs])
    torch.testing.assert_close(db.double(), exact, rtol=2**-7, atol=1e-3, equal_nan=True)


def test_a_captured_step_takes_another_routing(gpu):
    arguments = layer_arguments(gpu, 500, 8, 2, 256, 128)
    grad = torch.randn_like(arguments["x"])
    found = check_layer(arguments, grad)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        leaves = {name: arguments[name].detach().requires_grad_() for name in found}
        out = rt.fused_moe(**arguments | leaves)
        replayed = torch.autograd.grad(out, list(leaves.values()), grad)
    arguments["topk_ids"].random_(-1, 8)
    graph.replay()
    assert all(map(torch.equal, replayed, check_layer(arguments, grad).values()))
