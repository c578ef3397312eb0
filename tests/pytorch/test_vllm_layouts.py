"""The plug-in's calls on tensors in vLLM's layouts. This needs no vLLM, and so runs on GPUs."""

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)

from rocke.vllm import _calls  # noqa: E402

HEADS, KV_HEADS, DIM, PAGE, PAGES = 4, 2, 64, 16, 12


def random(place, *shape, dtype=torch.float16):
    return torch.randn(shape).to(place, dtype)


def close(given, wanted):
    """Within a few roundings of the largest result, in float16."""
    torch.testing.assert_close(
        given.cpu().double(), wanted.cpu(), rtol=0, atol=2**-9 * wanted.abs().max().item()
    )


def empty_cache(place, dtype, heads_first):
    """One layer's part of a buffer of NaN whose pages hold two layers."""
    rows = (KV_HEADS, PAGE) if heads_first else (PAGE, KV_HEADS)
    layer = torch.full((PAGES, 2, *rows, 2 * DIM), torch.nan).to(place, dtype)[:, 1]
    return _calls.split_cache(layer if heads_first else layer.transpose(1, 2), DIM)


def attended(layer, q, k, v, causal=True):
    """One sequence in float64."""
    q, (k, v) = q.double(), (x.double().repeat_interleave(HEADS // KV_HEADS, 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * layer.scale
    ahead = (torch.arange(len(k)) - torch.arange(len(k) - len(q), len(k))[:, None]).to(q.device)
    if layer.softcap:
        scores = layer.softcap * (scores / layer.softcap).tanh()
    if layer.alibi_slopes is not None:
        scores -= layer.alibi_slopes[:, None, None] * ahead.abs()
    hidden = (ahead.abs() >= (layer.sliding_window or len(k))) | (causal & (ahead > 0))
    weights = scores.masked_fill(hidden, -torch.inf).exp()
    sinks = 0 if layer.sinks is None else layer.sinks.double().exp()[:, None, None]
    return torch.einsum("hqk,khd->qhd", weights / (weights.sum(-1, True) + sinks), v)


class Step:
    """vLLM's buffers for up to 4 sequences and 48 tokens, of which any may be padding."""

    def __init__(self, place, layer, cache):
        self.place, self.layer, self.cache = place, layer, cache
        self.qkv = torch.zeros(48, HEADS + 2 * KV_HEADS, DIM, dtype=torch.float16, device=place)
        self.out = torch.empty_like(self.qkv[:, :HEADS])
        starts, lengths = (torch.zeros(n, dtype=torch.int32, device=place) for n in (5, 4))
        table = torch.tensor([[7, 2, 9], [4, 11, 1], [3, 8, 5], [0, 0, 0]]).to(lengths)
        self.batch = _calls.Batch(48, starts, lengths, table, torch.full((48,), -1, device=place))
        self.history = [self.qkv[:0]] * 3

    def schedule(self, *counts):
        batch, first = self.batch, 0
        self.qkv.fill_(torch.nan)
        self.out.fill_(torch.nan)
        batch.slot_mapping.fill_(-1)
        batch.seq_lens.zero_()
        for i, count in enumerate(counts):
            new, span = random(self.place, count, *self.qkv.shape[1:]), slice(first, first + count)
            at = torch.arange(count, device=self.place) + len(self.history[i])
            self.qkv[span], self.history[i] = new, torch.cat([self.history[i], new])
            batch.slot_mapping[span] = batch.block_table[i, at // PAGE] * PAGE + at % PAGE
            batch.seq_lens[i] = len(self.history[i])
            batch.query_start_loc[i + 1 :] = first = span.stop
        self.counts = counts

    def run(self):
        q, k, v = self.qkv.split([HEADS, KV_HEADS, KV_HEADS], 1)
        _calls.write_cache(k, v, self.cache, self.batch.slot_mapping)
        self.layer.over_cache(q, self.cache, self.batch, self.out)

    def check(self):
        def stored(x, scale):
            if scale is None:
                return x
            return (x.float() / scale[:, None]).to(self.cache.k.dtype).double() * scale[:, None]

        wanted = []
        for history, count in zip(self.history, self.counts):
            q, k, v = history.split([HEADS, KV_HEADS, KV_HEADS], 1)
            k, v = stored(k, self.cache.k_scale), stored(v, self.cache.v_scale)
            wanted.append(attended(self.layer, q[-count:], k, v, self.batch.causal))
        close(self.out[: sum(self.counts)], torch.cat(wanted))
        assert self.out.isfinite().all()


@pytest.mark.parametrize("kind", ["plain", "every score", "not causal", "fp8"])
def test_prefill_and_decode_share_a_padded_batch(device, place, kind):
    layer, dtype, scales = _calls.Attention(0.11), torch.float16, []
    if kind == "every score":
        slopes = torch.tensor([0.5, 0.25, 0.1, 0.0], device=place)
        layer = _calls.Attention(0.11, 9, 1.5, slopes, random(place, HEADS))
    if kind == "not causal":
        layer = _calls.Attention(0.11, sliding_window=9)
    if kind == "fp8":
        dtype = torch.float8_e4m3fnuz if "gfx942" in device else torch.float8_e4m3fn
        scales = [torch.tensor(each, device=place) for each in ([0.25], [0.5, 0.0625])]
    cache = _calls.Cache(*empty_cache(place, dtype, heads_first=kind == "plain"), *scales)
    step = Step(place, layer, cache)
    step.batch.causal = kind != "not causal"
    for counts in ((20, 17), (1, 19, 5)):
        step.schedule(*counts)
        step.run()
        step.check()


@pytest.mark.parametrize("invariant", [False, True])
def test_a_graph_that_was_captured_cold_replays_any_batch(gpu, invariant):
    layer = _calls.Attention(0.13, sliding_window=30, invariant=invariant)
    step = Step(gpu, layer, _calls.Cache(*empty_cache(gpu, torch.float16, heads_first=False)))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step.run()
    for counts in ((30, 18), (1, 1, 25), (1, 1, 1), (4,)):
        step.schedule(*counts)
        graph.replay()
        step.check()


def test_an_encoders_window_reaches_both_ways(place):
    q, k, v = random(place, 32, HEADS + 2 * KV_HEADS, DIM).split([HEADS, KV_HEADS, KV_HEADS], 1)
    starts, out = torch.tensor([0, 21, 30], dtype=torch.int32, device=place), torch.empty_like(q)
    layer = _calls.Attention(0.11, sliding_window=5)
    layer.within_batch(q, k, v, _calls.Batch(30, starts, None, None, None), out)
    for span in (slice(0, 21), slice(21, 30)):
        close(out[span], attended(layer, q[span], k[span], v[span], causal=False))


def words(codes, bits):
    """Neighbours along the last axis in 32-bit words, the first in the low bits."""
    return (codes.unflatten(-1, (-1, 32 // bits)) << torch.arange(0, 32, bits)).sum(-1).int()


@pytest.mark.parametrize(
    ("bits", "centred", "groups"), [(4, True, 4), (4, False, 2), (8, True, 1), (8, False, 2)]
)
def test_integer_weights_keep_their_values(place, bits, centred, groups):
    codes, zeros = torch.randint(2**bits, (40, 256)), torch.randint(2**bits, (groups, 40))
    x, scales = random(place, 2, 3, 256), random(place, groups, 40) / 2**bits
    given = _calls.integer_product(
        x,
        _calls.integer_codes(words(codes, bits).to(place), bits, centred=centred),
        scales,
        None if centred else _calls.zero_points(words(zeros, bits).to(place), bits),
    )
    steps = codes.T.unflatten(0, (groups, -1)) - (2 ** (bits - 1) if centred else zeros[:, None])
    close(given, x.double() @ (steps.to(place) * scales.double()[:, None]).flatten(0, 1))


def test_experts_of_other_gpus_and_padding_are_skipped(place):
    x, weights = random(place, 4, 64), random(place, 4, 2, dtype=torch.float32)
    gate_up, down = random(place, 2, 64, 64) / 8, random(place, 2, 64, 32) / 8
    ids = torch.tensor([[0, 3], [1, 2], [3, 1], [-1, -1]], dtype=torch.int32, device=place)
    local = {1: 1, 3: 0}
    expert_map = torch.tensor([local.get(i, -1) for i in range(4)]).to(ids)
    out, wanted = torch.full_like(x, torch.nan), torch.zeros_like(x, dtype=torch.float64)
    _calls.experts(x, gate_up, down, weights, ids, expert_map, out)
    for token, choice in torch.cartesian_prod(torch.arange(4), torch.arange(2)).tolist():
        if (expert := local.get(ids[token, choice].item())) is not None:
            gate, up = (gate_up[expert].double() @ x[token].double()).chunk(2)
            hidden = gate * gate.sigmoid() * up
            wanted[token] += weights[token, choice] * (down[expert].double() @ hidden)
    close(out, wanted)


def test_a_block_compiles_whole_for_any_number_of_tokens(place, compiled):
    gain, gate_up = random(place, 64) / 4, random(place, 128, 64) / 8
    codes, scales = torch.randint(16, (64, 64)), random(place, 2, 64) / 32
    packed = _calls.integer_codes(words(codes, 4).to(place), 4, centred=True)

    def block(x, residual):
        x, residual = _calls.rms_norm(x, gain, 1e-6, residual, offset=1.0)
        hidden = _calls.gated("swiglu", _calls.product(x, gate_up.t()))
        return x, residual, hidden, _calls.integer_product(hidden, packed, scales, None)

    run = compiled(block, dynamic=True)
    for tokens in (5, 9):
        x, residual = random(place, 2, tokens, 64)
        given, total = run(x, residual), x.double() + residual
        assert all(map(torch.equal, given, block(x, residual)))
        close(given[0], total * total.square().mean(-1, True).rsqrt() * (1 + gain.double()))
        close(given[1], total)
