"""Names, lists and numbers mean what they do in Python."""

import json
import math
import os
import runpy
import types

import numpy as np
import pytest

import rocke
import rocke.lang as rk
from helpers.devices import skip_unless_served
from rocke.recipes import Recipe, load

FACTOR, TABLE, SETTINGS = 2.0, [1.0, 2.0], types.SimpleNamespace(shift=0.0)


def offset():
    return 0.0


@rk.kernel
def from_outside(out):
    out[0] = FACTOR * TABLE[1] + SETTINGS.shift + offset()


def test_a_name_from_outside_has_its_present_value(device, monkeypatch):
    out = np.zeros(1, np.float32)

    def result():
        from_outside(out, device=device)
        return out[0]

    assert result() == 4
    monkeypatch.setitem(globals(), "FACTOR", 3.0)
    assert result() == 6
    monkeypatch.setitem(globals(), "TABLE", [1.0, 2.0])
    assert result() == 6
    TABLE[1] = 5.0
    assert result() == 15
    monkeypatch.setattr(SETTINGS, "shift", 100.0)
    assert result() == 115
    monkeypatch.setitem(globals(), "offset", lambda: 1000.0)
    assert result() == 1115
    monkeypatch.setitem(globals(), "offset", lambda by=0.0: by)
    assert result() == 115
    offset.__defaults__ = (5.0,)
    assert result() == 120


def test_a_closure_and_an_epilogue_follow_their_names(device):
    @rk.kernel
    def scaled(x):
        return x * factor

    a = np.ones((16, 16), np.float16)
    for factor in (2, 3, 2):
        assert (rocke.ops.gemm(a, a, epilogue=scaled, device=device) == 16 * factor).all()


def test_an_edit_of_the_file_changes_no_kernel(tmp_path):
    path, out = tmp_path / "edited.py", np.zeros(1, np.int32)
    path.write_text("import rocke.lang as rk\n@rk.kernel\ndef one(out):\n    out[0] = 1\n")
    kernel = runpy.run_path(str(path))["one"]
    path.write_text(path.read_text().replace("= 1", "= 22"))
    kernel(out, device="emu:gfx942")
    assert out[0] == 1


def test_a_kernels_folder_need_not_be_named_in_utf8(tmp_path, device):
    folder = tmp_path / os.fsdecode(b"caf\xe9")
    folder.mkdir()
    path, out = folder / "one.py", np.zeros(1, np.int32)
    path.write_text("import rocke.lang as rk\n@rk.kernel\ndef one(out):\n    out[0] = 1\n")
    kernel = runpy.run_path(str(path))["one"]
    kernel(out, device=device)
    assert out[0] == 1
    assert load(Recipe.of(kernel).to_cbor()).lower("gfx942", out="i32:u:1")


def set_first(p, value):
    p[0] = value


def bump(p, by):
    p[1] += by
    return p


def bump_if_odd(p, x):
    if x % 2 == 1:
        p[0] += 1000
        return p
    return p


def through_helpers(x):
    p = [0, 1]
    q, nested = p, [p, [x, x]]
    set_first(p, 5)
    for i in range(x):
        bump(q, i)
        if i % 3 == 0:
            set_first(nested[1], i)
    for i in range(x % 4):
        p = bump(p, i)
    r = bump_if_odd(p, x)
    r[1] += 7
    return *q, *nested[0], *nested[1], p is q


def swapped(x):
    old, new = [x, 1], [0, 0]
    for _ in range(x):
        new[0], new[1] = old[1], (old[0] + old[1]) % 1000
        old, new = new, old
    old[0] += 1
    return *old, *new


def growing(x):
    p = []
    q = p
    for i in (1, 2):
        p.append(x * i)
    p += [7]
    p.extend((8, 9))
    rows = [[0] * 2] * 2
    rows[0][1] = x
    copy = list(p)
    copy[0] = -1
    return *q, *q[::-2], rows[1][1], [1] == (1,), (True, 2) == (1, 2.0)


def changed_on_the_way(x):
    p, q, r, total = [1, 2, 3, x], [1, 2, 3, x], [1, x], 0
    for i, value in enumerate(p):
        if i < 3:
            p[i + 1] += value
    for i, value in zip((1, 2, 3), q):
        q[i] += value
    for value in reversed(r):
        r[0], total = 10, total + value
    return *p, *q, total


def computed_once(x):
    calls, p = [0], [10, 20, 30]

    def next_place():
        calls[0] += 1
        return calls[0]

    p[next_place()] += x
    between = 0 < next_place() < 3
    adders = [lambda y, i=i: y + i for i in range(3)]
    found = any(next_place() > i for i in (9, 0, 0)), all(x > i for i in range(9) if i % 4 == 1)
    return *p, calls[0], between, *found, *(add(x) for add in adders)


def ordinary(x):
    low = max(float("-inf"), x * 1.0) < float("+Infinity")
    odd = [i * x for i in range(6) if i % 2 for _ in range(2) if i > 1]
    truths = any(v > 20 for v in odd), all([x > 2, x]), math.isnan(float("nan")), not range(0)
    numbered = sum((i * v for i, v in enumerate(odd, 3)), 100)
    nan = math.nan * x
    kept = [math.isnan(v) for v in (max(nan, 1.0), max(1, nan), min(nan, x), min(x * 0.5, nan))]
    return (
        low,
        *kept,
        *odd,
        *truths,
        numbered,
        int("12"),
        pow(x, 2),
        int((x * x) ** 0.5),
        len(2 * (1, 2)),
    )


def far_ranges(x):
    counts = []
    for bounds in (
        (0, -(2**31), -(2**30)),
        (x, -(2**31), -(2**31)),
        (2**31 - 1, -(2**31), -(2**30) - x),
        (-(2**31), 2**31 - 1, 2**30 + x),
        (x, -1, -(2**31) + x % 2),
    ):
        count = 0
        for i in range(*bounds):
            count = count * 7 + i % 5 + 1
        counts.append(count)
    backwards = 0
    for i in reversed(range(-(2**31) + x, 2**31 - 1, 2**30)):
        backwards = backwards * 7 + i % 5
    return *counts, backwards, len(range(0, -(2**31), -(2**30)))


def far_numbers(x):
    large = 2**31 - 1 - x
    shifts = -5 >> x * 4, 5 >> x * 4, (1 << x * 4) & 0xFFFF
    halves = int(large / 2), math.ceil(large / 4), large * 1.0 < 2147483640.5
    steps, t = 0, 0.0
    while t < 1.0 + x:
        steps, t = steps + 1, t + 0.1
    return *shifts, *halves, steps


@pytest.mark.parametrize(
    "function",
    [
        through_helpers, swapped, growing, changed_on_the_way, computed_once, ordinary, far_ranges,
        far_numbers,
    ],
)  # fmt: skip
@pytest.mark.parametrize("codegen", ["llvm", "direct"])
def test_a_function_gives_what_python_gives(device, codegen, function):
    skip_unless_served(device, codegen)

    @rk.kernel
    def each_thread(x, out):
        for i, value in enumerate(function(x[rk.thread_id()])):
            out[rk.thread_id(), i] = value

    expected = [list(function(x)) for x in range(12)]
    out = np.zeros(np.shape(expected), np.int64)
    each_thread(np.arange(12, dtype=np.int32), out, device=device, codegen=codegen)
    assert out.tolist() == expected


def test_tiles_in_a_list_change_through_a_helper(device):
    def accumulate(sums, i, tile):
        sums[i] = sums[i] + tile

    @rk.kernel
    def kernel(x, out):
        sums = [rk.zeros(64), rk.zeros(64)]
        for row in range(x.shape[0]):
            for i in (0, 1):
                accumulate(sums, i, x[row].load(64 * i, 64))
        for i, tile in enumerate(sums):
            out.store(64 * i, tile)

    x, out = np.arange(640, dtype=np.float32).reshape(5, 128), np.zeros(128, np.float32)
    kernel(x, out, device=device)
    np.testing.assert_array_equal(out, x.sum(0))


@rk.kernel
def digits(x, out, scale: float, n: int):
    one, chosen, total = x.load(0, 1), 0.3, 0.0
    if n > 0:
        chosen = 0.1
    for _ in range(n):
        total += 0.1
    tiles = rk.full(1, 0.1), rk.full(1, 0.1) * one, (rk.arange(4) * 0.1)[3:], rk.zeros(1) - 0.7
    for i, tile in enumerate(tiles):
        out.store(i, tile)
    values = chosen, total, n * 0.1, 1 / n, scale, -abs(scale * n), math.sqrt(n), 10 ** (n * 5)
    for i, value in enumerate(values):
        out[4 + i] = value
    out[12] = rk.f32(0.1) * n


def test_a_python_float_keeps_its_digits_where_it_meets_an_f64(device):
    out = np.zeros(13)
    digits(np.ones(1), out, 0.1, 3, device=device)
    assert out.tolist() == [
        0.1, 0.1, 3 * 0.1, -0.7, 0.1, 0.1 + 0.1 + 0.1, 3 * 0.1, 1 / 3, 0.1, -0.1 * 3, math.sqrt(3),
        1e15, np.float32(0.1) * np.float32(3),
    ]  # fmt: skip


def test_a_kernel_with_no_f64_computes_in_f32():
    assert "f64" not in str(digits.build("gfx942", x="f32:u:1", out="f32:u:1"))


@rk.kernel
def whole(x, out, n: int):
    out[0], out[1], out[2] = int(x[0]), math.floor(x[1]), round(x[0])
    out[3], out[4] = rk.cdiv(n, 1000), rk.cdiv(len(x) + 2147483640, 1024)
    out[5], out[6], out[7] = n // (n - n), (-n - 1) // (n - n - 1), n % (n - n)


def test_integers_at_the_ends_of_their_range(device):
    out = np.ones(8, np.int64)
    whole(np.float64([3e9 + 0.75, -1e15 - 0.5]), out, 2**31 - 1, device=device)
    assert out.tolist() == [3 * 10**9, -(10**15) - 1, 3 * 10**9 + 1, 2147484, 2**21, 0, -(2**31), 0]


def test_a_hash_that_wraps_is_outside_the_tensor(device):
    @rk.kernel
    def hashed(x, out):
        out.store(0, x.load((rk.grid(1) + 3) * 1103515245, 64, fill=-1))

    out = np.zeros(64, np.int32)
    hashed(np.ones(64, np.int32), out, device=device)
    assert (out == -1).all()


@rk.kernel
def adding(c, AT_ORIGIN: rk.Const[bool]):
    at, ones = (0, 0), rk.full((64, 64), 1.0)
    if AT_ORIGIN:
        c.atomic_add((at[0] + rk.arange(64)[:, None], at[1] + rk.arange(64)), ones)
    else:
        c.atomic_add((rk.full(ones.shape, at[0]), at[1]), ones)


def test_both_meanings_of_a_tiles_atomic_can_be_written(device):
    each, one = np.zeros((2, 64, 64), np.float32)
    adding(each, True, device=device)
    adding(one, False, device=device)
    assert (each == 1).all()
    assert one[0, 0] == one.sum() == 4096


def test_a_later_revision_of_the_language_is_refused_by_name():
    program = json.loads(adding.program) | {"revision": 3}
    with pytest.raises(ValueError, match=r"revision 3 of the language.*newer rocke"):
        rocke._native.Program(json.dumps(program))
