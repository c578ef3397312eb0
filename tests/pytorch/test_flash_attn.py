"""rocke.flash_attn, against the definitions in float64."""

import inspect

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)

from rocke import flash_attn as fa  # noqa: E402


def _random(place, *shapes, grad=False):
    return [torch.randn(s, device=place, dtype=torch.float16, requires_grad=grad) for s in shapes]


def _integers(place, values):
    return torch.tensor(values, dtype=torch.int32, device=place)


def _exact(q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0, slopes=None):
    """The output and lse of one sequence."""
    q, k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (q, k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * (softmax_scale or q.shape[-1] ** -0.5)
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    ahead = torch.arange(len(k)) - torch.arange(len(k) - len(q), len(k))[:, None]
    ahead = ahead.to(q.device)
    if slopes is not None:
        scores = scores - slopes[:, None, None] * ahead.abs()
    left, right = (torch.inf if side < 0 else side for side in window_size)
    scores = scores.masked_fill((ahead < -left) | (ahead > (0 if causal else right)), -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v), scores.logsumexp(-1)


def _check(out, exact):
    assert out.shape == exact.shape
    assert (out - exact).norm() <= 2 * torch.finfo(torch.float16).eps * exact.norm()


def test_the_arguments_are_those_of_flash_attention_2():
    def text(function):
        parameters = inspect.signature(function).parameters.values()
        return " ".join(
            p.name + ("" if p.default is p.empty else f"={p.default}") for p in parameters
        )

    masks = "softmax_scale=None causal=False window_size=(-1, -1) softcap=0.0"
    rest = f"dropout_p=0.0 {masks} alibi_slopes=None deterministic=False return_attn_probs=False"
    lengths = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
    assert text(fa.flash_attn_func) == f"q k v {rest}"
    assert text(fa.flash_attn_qkvpacked_func) == f"qkv {rest}"
    assert text(fa.flash_attn_kvpacked_func) == f"q kv {rest}"
    assert text(fa.flash_attn_varlen_func) == f"q k v {lengths} {rest} block_table=None"
    assert text(fa.flash_attn_varlen_qkvpacked_func) == f"qkv cu_seqlens max_seqlen {rest}"
    assert text(fa.flash_attn_varlen_kvpacked_func) == f"q kv {lengths} {rest}"
    assert text(fa.flash_attn_with_kvcache) == (
        "q k_cache v_cache k=None v=None rotary_cos=None rotary_sin=None cache_seqlens=None "
        f"cache_batch_idx=None cache_leftpad=None block_table=None {masks} "
        "rotary_interleaved=True alibi_slopes=None num_splits=0 return_softmax_lse=False"
    )


@pytest.mark.parametrize("deterministic", [False, True])
def test_every_form_has_the_same_result_and_gradient(place, deterministic):
    (qkv,) = _random(place, (2, 30, 3, 2, 32), grad=True)
    q, kv = qkv[:, :, 0], qkv[:, :, 1:]
    options = 0.3, False, (7, 3), 5.0, torch.rand(2, device=place)
    exact = torch.stack([_exact(*each.unbind(1), *options)[0] for each in qkv])
    grad = torch.randn_like(q)
    (exact_grad,) = torch.autograd.grad(exact, qkv, grad)
    rest, cu = (0.0, *options, deterministic), _integers(place, [0, 30, 60])
    for out in (
        fa.flash_attn_qkvpacked_func(qkv, *rest),
        fa.flash_attn_kvpacked_func(q, kv, *rest),
        fa.flash_attn_varlen_qkvpacked_func(qkv.flatten(0, 1), cu, 30, *rest),
        fa.flash_attn_varlen_kvpacked_func(
            q.flatten(0, 1), kv.flatten(0, 1), cu, cu, 30, 30, *rest
        ),
    ):
        _check(out.view(q.shape), exact)
        _check(torch.autograd.grad(out.view(q.shape), qkv, grad)[0], exact_grad)


def test_a_deterministic_gradient_traces(place, compiled):
    (qkv,) = _random(place, (2, 30, 3, 2, 32), grad=True)
    grads = [
        torch.autograd.grad(function(qkv, causal=True, deterministic=True).sum(), qkv)[0]
        for function in (fa.flash_attn_qkvpacked_func, compiled(fa.flash_attn_qkvpacked_func))
    ]
    assert torch.equal(*grads)


def test_the_lse_of_a_row_that_sees_nothing_is_infinite(place):
    q, k, v = _random(place, (1, 5, 2, 32), *[(1, 2, 1, 32)] * 2)
    out, lse, mask = fa.flash_attn_func(q, k, v, causal=True, return_attn_probs=True)
    assert not out[:, :3].any()
    assert mask.numel() == 0
    assert (lse[..., :3] == torch.inf).all()
    _check(lse[0, :, 3:], _exact(q[0, 3:], k[0], v[0], causal=True)[1])


def test_varlen_reads_a_paged_cache(place):
    q, k, v = _random(place, (7, 2, 32), *[(4, 16, 1, 32)] * 2)
    table = _integers(place, [[3, 0], [1, 2]])
    starts = _integers(place, [0, 2, 7]), _integers(place, [0, 30, 41])
    out = fa.flash_attn_varlen_func(q, k, v, *starts, 5, 30, block_table=table)
    for rows, pages, length in ((slice(2), table[0], 30), (slice(2, 7), table[1], 11)):
        _check(out[rows], _exact(q[rows], *(x[pages].flatten(0, 1)[:length] for x in (k, v)))[0])


def _rotated(x, cos, sin, positions, interleaved):
    x, pairs = x.double(), cos.shape[1]
    one = slice(0, 2 * pairs, 2) if interleaved else slice(pairs)
    other = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)
    turn = torch.complex(cos.double(), sin.double())[positions, None]
    turned = torch.complex(x[..., one], x[..., other]) * turn
    x[..., one], x[..., other] = turned.real, turned.imag
    return x.half()


@pytest.mark.parametrize(
    ("queries", "added", "cache", "options"),
    [
        (1, 1, "plain", {}),
        (1, 1, "padded", {"num_splits": 2}),
        (3, 3, "paged", {"causal": True, "rotary_interleaved": False, "num_splits": 1}),
        (3, 3, "chosen", {"num_splits": 3}),
        (2, 4, "padded", {"window_size": (9, 0)}),
        (2, 0, "padded", {"causal": True, "softcap": 2.0, "softmax_scale": 0.5}),
    ],
)
def test_a_cache_is_updated_and_read(place, queries, added, cache, options):
    q, k, v, *caches = _random(
        place, (2, queries, 4, 32), *[(2, added, 2, 32)] * 2, *[(3, 32, 2, 32)] * 2
    )
    angles = torch.rand(32, 8, device=place) * 6
    tables = angles.cos().half(), angles.sin().half()
    before, rows, pads = [20, 7], [2, 0] if cache in ("chosen", "paged") else [0, 1], [0, 0]
    given, held = {"cache_seqlens": _integers(place, before)}, caches
    if cache == "paged":
        given["block_table"] = _integers(place, [[4, 5], [0, 1]])
        held = [x.view(6, 16, 2, 32) for x in caches]
    elif cache == "chosen":
        given["cache_batch_idx"] = _integers(place, rows)
    elif cache == "padded":
        given["cache_leftpad"] = _integers(place, pads := [15, 2])
    for x in caches:
        for row, pad, length in zip(rows, pads, before):
            x[row, :pad] = x[row, length:] = torch.nan
    wanted = [x.clone() for x in caches]
    new = (k, v, *tables) if added else ()
    out, lse = fa.flash_attn_with_kvcache(
        q, *held, *new, **given, **options, return_softmax_lse=True
    )

    masks = {n: x for n, x in options.items() if n not in ("rotary_interleaved", "num_splits")}
    interleaved = options.get("rotary_interleaved", True)
    for i, (row, pad, first) in enumerate(zip(rows, pads, before)):
        own, end = q[i], first + added
        if added:
            steps = range(first, first + queries) if masks else [first] * queries
            own = _rotated(own, *tables, list(steps), interleaved)
            wanted[0][row, first:end] = _rotated(k[i], *tables, slice(first, end), interleaved)
            wanted[1][row, first:end] = v[i]
        exact = _exact(own, *(x[row, pad:end] for x in wanted), **masks)
        _check(out[i], exact[0])
        _check(lse[i], exact[1])
    for x, exact in zip(caches, wanted):
        torch.testing.assert_close(x, exact, equal_nan=True)


def test_a_decode_step_is_one_graph(place, compiled):
    q, k, v, *caches = _random(place, *[(2, 1, 2, 32)] * 3, *[(2, 16, 2, 32)] * 2)
    copies = [x.clone() for x in caches]
    out = compiled(fa.flash_attn_with_kvcache)(q, *caches, k, v, cache_seqlens=15)
    copies[0][:, 15:], copies[1][:, 15:] = k, v
    assert all(map(torch.equal, caches, copies))
    _check(out, fa.flash_attn_with_kvcache(q, *copies).double())
    _check(out, compiled(fa.flash_attn_func)(q, *copies).double())


def test_a_captured_step_follows_its_lengths(gpu):
    q, k, v, *caches = _random(gpu, *[(2, 1, 2, 32)] * 3, *[(2, 64, 2, 32)] * 2)
    lengths, pads = _integers(gpu, [9, 9]), _integers(gpu, [0, 3])

    def step():
        return fa.flash_attn_with_kvcache(q, *caches, k, v, None, None, lengths, None, pads)

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = step()
    lengths += 30
    graph.replay()
    assert torch.equal(out, step())


def test_refusals_name_the_argument(place):
    q, cache, cos = _random(place, (1, 1, 1, 32), (1, 8, 1, 32), (8, 16))
    zero = _integers(place, [0])
    with pytest.raises(NotImplementedError, match="dropout_p"):
        fa.flash_attn_varlen_func(q[0], cache, cache, zero, zero, 1, 1, 0.1, block_table=zero[None])
    with pytest.raises(ValueError, match="dropout_p"):
        fa.flash_attn_func(q, q, q, -0.1)
    with pytest.raises(ValueError, match="qkv has shape"):
        fa.flash_attn_qkvpacked_func(q)
    for name, options in {
        "cache_seqlens is 8": {"k": q, "v": q, "cache_seqlens": 8},
        "need cache_seqlens": {"k": q, "v": q},
        "rotary_cos": {"rotary_cos": cos, "rotary_sin": cos},
        "cache_batch_idx": {"cache_batch_idx": zero, "block_table": zero[None]},
        "cache_leftpad": {"cache_leftpad": zero[None]},
        "num_splits": {"num_splits": -1},
    }.items():
        with pytest.raises(ValueError, match=name):
            fa.flash_attn_with_kvcache(q, cache, cache, **options)


@pytest.mark.parametrize("given", [{"window_size": (None, 0)}, {"softcap": None}])
def test_none_for_a_number_is_refused_by_name(given):
    q = torch.zeros(1, 1, 1, 16)
    with pytest.raises((TypeError, ValueError), match=next(iter(given))):
        fa.flash_attn_func(q, q, q, **given)
