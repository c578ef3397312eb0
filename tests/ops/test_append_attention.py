"""Norms and rotation of new tokens, and attention that writes its own cache."""

import re

import ml_dtypes
import numpy as np
import pytest

from helpers.arrays import BF16, F16, nans, normal, only_wrote_inside
from helpers.attention import pick, seeded, starts
from helpers.caches import flattened, random_cache
from helpers.extremes import candidates
from rocke import ops, reference

F32, FP8 = np.dtype(np.float32), np.dtype(ml_dtypes.float8_e4m3fn)


def projected(random, tokens, heads, kv_heads, dims, dtype):
    """q, k and v as columns of one product's result."""
    edges = np.cumsum([heads * dims[0], kv_heads * dims[0], kv_heads * dims[1]])
    parts = np.split(normal(random, (tokens, edges[2]), dtype), edges[:2], 1)
    return [x.reshape(tokens, count, -1) for x, count in zip(parts, (heads, kv_heads, kv_heads))]


def changes(random, dim, pairs, norm=True, dtype=F32, rows=400):
    angles = random.uniform(0, 7, (rows, pairs))
    made = {"cos": np.cos(angles).astype(dtype), "sin": np.sin(angles).astype(dtype)}
    norms = {"q_norm": normal(random, (dim,), dtype), "k_norm": normal(random, (dim,), BF16)}
    return (made if pairs else {}) | (
        norms | {"norm_eps": 0.01, "norm_offset": 0.5} if norm else {}
    )


def same_bits(a, b):
    return a.tobytes() == b.tobytes()


@pytest.mark.parametrize(
    ("dtype", "dims", "pairs", "interleaved", "tokens"),
    [
        (BF16, (32, 32), 16, False, 260),
        (F16, (80, 24), 12, False, 7),
        (F32, (72, 72), 16, True, 7),
        (BF16, (131, 5), 3, False, 7),
        (F32, (64, 64), 0, False, 7),
    ],
)
def test_write_kv_normalises_and_rotates(device, dtype, dims, pairs, interleaved, tokens):
    random = seeded("write", dims)
    q, k, v = projected(random, tokens, 3, 2, dims, dtype)
    caches = [normal(random, (70, 4, 2, dim), dtype) for dim in dims]
    slots = random.permutation(280)[:tokens] - 1
    options = changes(random, dims[0], pairs, dtype=dtype) | {"interleaved": interleaved}
    if pairs == 12:
        options["positions"] = np.int64([5, 0, 399, 400, -1, 2**32, 7])
        options["cos"] = np.asfortranarray(options["cos"])
    before, out = [x.copy() for x in caches], nans(q.shape, dtype)
    ops.write_kv(k, v, *caches, slots, q=q, out=out, device=device, **options)
    assert reference.write_kv_error([*caches, out], k, v, *before, slots, q=q, **options) <= 1
    assert only_wrote_inside(out)


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_a_norm_takes_heads_whose_squares_leave_float32(device, size):
    random = seeded("extreme")
    x, tables = normal(random, (2, 3, 32), BF16), changes(random, 32, 16)
    x[1, 1] *= BF16.type(size)
    arguments = x, tables["cos"], tables["sin"]
    options = {"norm_weight": tables["k_norm"], "norm_eps": 0}
    out = ops.rotary(*arguments, device=device, **options)
    assert reference.rotary_error(out, *arguments, **options) <= 1


@pytest.mark.parametrize("layout", ["heads first", "batches apart", "in place"])
def test_rotary_takes_a_norm_in_any_layout(device, layout):
    random = seeded("rotary", layout)
    x, tables = normal(random, (2, 3, 5, 3, 48), F16), changes(random, 48, 8)
    x = {"heads first": x.swapaxes(2, 3), "batches apart": x.swapaxes(0, 1), "in place": x}[layout]
    positions = None if layout == "heads first" else random.integers(0, 400, x.shape[1:3])
    rest = tables["cos"], tables["sin"], positions
    options = {
        "norm_weight": tables["q_norm"],
        "norm_offset": 1,
        "interleaved": layout == "in place",
    }
    given, out = x.copy(), x if layout == "in place" else np.empty_like(x)
    ops.rotary(x, *rest, out=out, device=device, **options)
    assert reference.rotary_error(out, given, *rest, **options) <= 1


def check_against_two_calls(device, new, paging, writing, config=None, **reading):
    """The caches get the bits that append_kv gives them, and the output matches float64."""
    q, k, v = new
    scales = {name: writing.pop(name) for name in list(writing) if name.endswith("token_scale")}
    apart = [x.copy() for x in paging[:2]], {name: x.copy() for name, x in scales.items()}
    rotates = {"q": q} if {"cos", "q_norm"} & writing.keys() else {}
    queries = ops.append_kv(
        k, v, *apart[0], *paging[2:], device=device, **rotates, **writing, **apart[1]
    )
    out = nans((*q.shape[:2], v.shape[2]), q.dtype)
    options = writing | scales | reading
    _, lse = ops.paged_attention(
        q, *paging, k=k, v=v, out=out, return_lse=True, config=config, device=device, **options
    )
    assert all(map(same_bits, [*paging[:2], *scales.values()], [*apart[0], *apart[1].values()]))
    reading |= scales | {n: writing[n] for n in ("k_scale", "v_scale", "kv_indptr") if n in writing}
    queries = queries if rotates else q
    assert reference.paged_attention_error(out, queries, *paging, lse=lse, **reading) <= 1
    result = out.copy()
    assert only_wrote_inside(out)
    return result


def test_a_mixed_batch_with_padding_is_appended_and_attended(device):
    random = seeded("mixed")
    queries, keys = [20, 0, 1], [33, 9, 70]
    paging = *random_cache(random, keys, 16, 2, (32, 32), F16), starts(queries), np.int32(keys)
    new = projected(random, 23, 4, 2, (32, 32), F16)
    for x in new:
        x[21:] = np.nan
    out = check_against_two_calls(device, new, paging, changes(random, 32, 16))
    assert not out[21:].any()


def test_the_reference_sees_a_wrong_rotation():
    random = seeded("reference")
    paging = *random_cache(random, [9], 16, 1, (32, 32), F16), starts([1]), np.int32([9])
    (q, k, v), options = projected(random, 1, 2, 1, (32, 32), F16), changes(random, 32, 16)
    exact, _ = reference.append_attention(q, k, v, *paging, **options)
    out = ops.paged_attention(q, *paging, k=k, v=v, device="emu:gfx942", **options)
    assert np.allclose(out, exact, atol=4e-3)
    assert reference.append_attention_error(out, q, k, v, *paging, **options) <= 1
    assert reference.append_attention_error(out, q, k, v, *paging, interleaved=True, **options) > 1


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"k": None, "v": None}, "cos acts on new tokens, so it needs k and v"),
        ({"v": None}, "v must be an array, and is missing"),
        ({"q_norm": np.ones(16, F16)}, r"q_norm has shape \(16,\)"),
        ({"positions": np.int32([0, 1])}, r"positions has shape \(2,\)"),
        ({"positions": np.int32([0]), "cos": None, "sin": None}, "positions names rows of cos"),
        ({"norm_eps": -1.0}, "norm_eps is -1"),
        (dict.fromkeys("kv", np.ones((2, 1, 32), F16)), "tokens"),
    ],
)
def test_wrong_new_tokens_are_refused_by_name(wrong, message):
    random = seeded("wrong")
    paging = *random_cache(random, [9], 16, 1, (32, 32), F16), starts([1]), np.int32([9])
    q, k, v = projected(random, 1, 2, 1, (32, 32), F16)
    options = {"k": k, "v": v} | changes(random, 32, 16) | wrong
    with pytest.raises((TypeError, ValueError), match=message):
        ops.paged_attention(q, *paging, device="emu:gfx942", **options)


def decode_config(device, arguments, settings):
    """The dispatcher's decode kernel with these settings."""
    listed = [
        c for c in candidates(ops.paged_attention, *arguments, device=device) if "slices" in c
    ]
    if not listed:
        pytest.skip("the decode kernel does not run on this target")
    kept = re.sub(r" (cluster|ahead|turns|one_launch|balance|splits|slices)=\w+", "", listed[0])
    return f"{kept} slices=2 appends=yes {settings}"


WAYS = [
    "balance=shares splits=3 one_launch=yes",
    "balance=shares splits=5",
    "balance=tokens splits=1",
    "balance=tokens splits=3 turns=1 ahead=4",
    "balance=tokens splits=2 turns=1 ahead=4 cluster=2",
    "balance=tokens splits=1 turns=1 cluster=8",
]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("queries", [(1, 1, 1, 1), (0, 2, 0, 1)])
def test_the_decode_kernel_appends_whatever_the_lengths_say(device, way, queries):
    if "cluster" in way and not device.startswith("cuda"):
        pytest.skip("only Hopper has clusters")
    random = seeded("decode", way, queries)
    keys, dims = [1, 390, 0, 97], pick(random, (64, 64), (64, 32), (96, 128))
    dtype, stored = pick(random, (BF16, BF16), (F16, F16), (BF16, FP8))
    kv_heads, group = pick(random, (2, 4), (2, 1), (1, 19))
    paging = (
        *random_cache(random, keys, 16, kv_heads, dims, stored),
        starts(queries),
        np.int32(keys),
    )
    new = projected(random, 4, kv_heads * group, kv_heads, dims, dtype)
    writing = changes(random, dims[0], pick(random, 0, 8, dims[0] // 2), pick(random, True, False))
    if "cos" in writing:
        writing |= pick(random, {"interleaved": True}, {"positions": np.int64([7, 0, 399, 5])})
    if stored == FP8:
        scale = random.uniform(0.5, 2, paging[0].shape[:3]).astype(F32)
        writing |= {"k_token_scale": scale, "v_scale": np.float32([0.5])}
    reading = pick(
        random,
        {},
        {"window": (150, 0), "sinks": normal(random, (kv_heads * group,), F32)},
        {"causal": False, "softcap": 5.0, "alibi_slopes": np.full(kv_heads * group, 0.1, F32)},
    )
    config = decode_config(device, (new[0], *paging), way)
    check_against_two_calls(device, new, paging, writing, config, **reading)


@pytest.mark.parametrize("stored", [F16, FP8])
def test_a_step_of_decoding_is_one_launch_and_may_write_the_first_slot(device, stored):
    random = seeded("first slot")
    *caches, _ = random_cache(random, [32, 32], 16, 1, (32, 32), stored)
    paging = *caches, np.int32([[0, 1], [2, 3]]), starts([1, 1]), np.int32([1, 20])
    q, k, v = new = projected(random, 2, 2, 1, (32, 32), F16)
    check_against_two_calls(device, new, paging, changes(random, 32, 16))
    plan = ops.explain(ops.paged_attention, q, *paging, k=k, v=v, device=device)
    assert len(plan.specs) == 1 or device.startswith("emu:gfx1")


def test_a_step_in_float32_with_a_flat_table_and_a_missing_page(device):
    random = seeded("flat")
    keys = [40, 17, 5]
    *caches, table = random_cache(random, keys, 8, 1, (32, 32), F32)
    pages, kv_indptr = flattened(table)
    pages[kv_indptr[2] - 1] = -1
    paging = *caches, pages, starts([1, 1, 1]), np.int32(keys)
    new, writing = projected(random, 3, 2, 1, (32, 32), F32), changes(random, 32, 16)
    check_against_two_calls(device, new, paging, writing | {"kv_indptr": kv_indptr})


def test_a_step_with_any_starts_and_lengths_stays_inside_the_tensors(device):
    random = seeded("wild")
    q, k, v = projected(random, 3, 2, 1, (32, 32), F16)
    writing = changes(random, 32, 16)
    table = np.int32([[0, 9], [-1, 1], [2, 2**31 - 1]])
    for ends, keys in (
        ([-4, 2, 1, 9], [20, 32, 5]),
        ([0, 1, 2, 3], [2**31 - 1, -7, 0]),
        ([2**31 - 1, -(2**31), 0, 3], [9, 9, 2]),
    ):
        caches = [nans((3, 16, 1, 32), F16) for _ in "kv"]
        paging, out = (*caches, table, np.int32(ends), np.int32(keys)), nans(q.shape, F16)
        ops.paged_attention(q, *paging, k=k, v=v, out=out, device=device, **writing)
        assert all(map(only_wrote_inside, (out, *caches)))


def test_a_step_sees_the_lengths_that_the_kernel_before_it_writes(device):
    if not device.startswith("cuda"):
        pytest.skip("only Hopper starts a kernel while the one before it runs")
    torch = pytest.importorskip("torch")
    random = seeded("late")
    paging = *random_cache(random, [900], 16, 2, (64, 64), F16), starts([1])
    new = projected(random, 1, 8, 2, (64, 64), F16)
    q, k, v, *paging = (torch.from_numpy(x).to(device) for x in (*new, *paging))
    marks = torch.zeros(1, 30_000, device=device)
    marks[0, 700] = 1
    lengths = ops.argmax(marks)
    wanted = ops.paged_attention(q, *paging, lengths, k=k, v=v)
    before = paging[0].clone()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        lengths.fill_(90)
        ops.argmax(marks, out=lengths)
        out = ops.paged_attention(q, *paging, lengths, k=k, v=v)
    for _ in range(20):
        graph.replay()
        assert torch.equal(out, wanted)
    assert torch.equal(paging[0].view(torch.int16), before.view(torch.int16))


@pytest.mark.parametrize("option", ["norm_eps", "norm_offset"])
def test_an_option_of_a_head_norm_is_refused_without_its_weight(option):
    x, table = np.zeros((1, 2, 16), np.float16), np.zeros((1, 8), np.float32)
    cache, slots = np.zeros((1, 4, 2, 16), np.float16), np.zeros(1, np.int32)
    with pytest.raises(ValueError, match=f"{option} is for the norm of each head"):
        ops.rotary(x, table, table, **{option: 1.0})
    with pytest.raises(ValueError, match=f"{option} is for the norm of each head"):
        ops.write_kv(x, x, cache, cache.copy(), slots, **{option: 1.0})
