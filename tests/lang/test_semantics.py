"""A kernel means what the same Python would."""

import inspect
import math
import pickle

import ml_dtypes
import numpy as np
import pytest

import rocke
import rocke.lang as rk
from helpers.arrays import nans, normal, only_wrote_inside, strided

SCALE = 3


def collatz(n):
    steps = 0
    while n != 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        steps += 1
    return steps


def classify(x, y=2):
    if x < -3:
        return -1, x
    elif -3 <= x < y and not x == 0:  # noqa: SIM201
        x *= SCALE
        if x > 0:
            return 7, x
    return x % 5, x // -3


def plain_python(x):
    total, parts = 0, [0, 1, 2]
    for i in range(x, -9, -4):
        total += i
        parts[1] = parts[1] + (i & 3)
    for j in range(1, abs(x), max(x % 4, 1)):
        if j % 3 == 0 or j > 9:
            total -= j << 1
    squares = [part * part for part in parts]
    for i, (square, part) in enumerate(zip(squares, reversed(parts))):
        total = total + (square - part) * i
    twice = lambda value: value + value  # noqa: E731
    quotient, rest = divmod(x, 7 - x % 3)
    return (
        total,
        *classify(x),
        collatz(abs(x) + 1),
        twice(quotient),
        rest,
        ~x >> 1,
        x**3,
        sum(parts),
    )


@rk.kernel
def each_thread(x, out):
    for i, value in enumerate(plain_python(x[rk.thread_id()])):
        out[rk.thread_id(), i] = value


def test_control_flow_and_integers_follow_python(device):
    x = np.arange(-20, 20, dtype=np.int32)
    out = np.zeros((40, 9), np.int64)
    each_thread(x, out, device=device)
    assert out.tolist() == [list(plain_python(value)) for value in x.tolist()]


def corners(x):
    total = 0
    for i in range(x, -2 * x, x % 5 - 2 or -7):
        total = total * 3 % 1000 + i
    chosen = x or 7, x and x + 100, (x > 0 and 5) or -5
    hidden = SCALE + sum([2 * SCALE for SCALE in range(4)])
    rounded = math.floor(x / 4), math.ceil(x / 4), round(x / 4), math.ceil(2.5), round(2.5)
    powers = x**0, (x / 2) ** 0, x**2.0, 4 * (2 + x % 2 * 2) ** -1
    return total, *chosen, hidden, *rounded, *powers, 1.0 // 0.1, 3_000_000_000 if x > 0 else 0


@rk.kernel
def each_corner(x, out):
    for i, value in enumerate((*corners(x[rk.thread_id()]), len(x), len(rk.zeros((4, 8))))):
        out[rk.thread_id(), i] = value


def test_steps_logic_scopes_and_rounding_follow_python(device):
    x, out = np.arange(-12, 12, dtype=np.int32), np.zeros((24, 18), np.float32)
    each_corner(x, out, device=device)
    assert out.tolist() == [[*corners(value), 24, 4] for value in x.tolist()]


def sequences(x):
    first, *middle, last = x, 2, x + 1, 4
    total = 0
    for i in reversed(range(x)):
        total = total * 3 % 1000 + i
        last, *middle = *middle, i
    for i in reversed(range(-5, x, 3)):
        total = total * 3 % 1000 + i
    for i in reversed(range(x, 2, -4)):
        total = total * 3 % 1000 + i
    found = x in (1, None, -x), x not in range(0, 9, 4), 3 in (x, 5), x in ()
    return total, first, *middle, last, *found


@rk.kernel
def each_sequence(x, out):
    for i, value in enumerate(sequences(x[rk.thread_id()])):
        out[rk.thread_id(), i] = value


def test_membership_stars_and_reversed_ranges_follow_python(device):
    x, out = np.arange(-12, 12, dtype=np.int32), np.zeros((24, 9), np.int32)
    each_sequence(x, out, device=device)
    assert out.tolist() == [list(sequences(value)) for value in x.tolist()]


@rk.kernel
def dividing(x, y, out):
    for i, result in enumerate(divmod(x.load(0, 256), y.load(0, 256))):
        out[i].store(0, result)


def test_a_remainder_of_floats_has_the_divisors_sign(device):
    x = np.arange(-128, 128, dtype=np.float32)
    y = np.resize(np.float32([0.1, -0.1, 0.3]), 256)
    out = np.empty((2, 256), np.float32)
    dividing(x, y, out, device=device)
    np.testing.assert_allclose(out, np.divmod(x, y), 1e-6)


@rk.kernel
def hashing(out):
    thread = rk.thread_id()
    out[0, thread], out[1, thread] = divmod(thread * 1103515245 + 12345, 7)


def test_an_index_that_wraps_divides_as_a_signed_number(device):
    out = np.zeros((2, 64), np.int32)
    hashing(out, device=device)
    hashed = np.arange(64, dtype=np.int32) * 1103515245 + 12345
    np.testing.assert_array_equal(out, np.divmod(hashed, 7))


@rk.kernel
def scan(x, out):
    thread, distance = rk.thread_id(), 1
    sums, total = rk.shared(rk.thread_count(), x.dtype), x[thread]
    while distance < rk.thread_count():
        sums[thread] = total
        rk.sync()
        total += sums[thread - distance] if thread >= distance else 0
        rk.sync()
        distance *= 2
    sums[thread] = total
    rk.sync()
    out[thread] = sums[-1] - (thread > 0 and sums[thread - 1])


def test_a_side_that_does_not_count_reads_no_shared_element(device):
    x, out = np.arange(100, dtype=np.int32), np.zeros(100, np.int32)
    scan(x, out, device=device)
    np.testing.assert_array_equal(out, x[::-1].cumsum()[::-1])


def test_a_kernel_is_pickled_by_name():
    assert pickle.loads(pickle.dumps(dividing)) is dividing


FUNCTIONS = {
    rk.exp: np.exp,
    rk.exp2: np.exp2,
    rk.sin: np.sin,
    rk.cos: np.cos,
    rk.tanh: np.tanh,
    rk.erf: np.vectorize(math.erf),
    rk.floor: np.floor,
    rk.ceil: np.ceil,
    rk.rint: np.rint,
    rk.sigmoid: lambda x: 1 / (1 + np.exp(-x)),
    rk.relu: lambda x: np.maximum(x, 0),
}
VERBS = tuple(FUNCTIONS)


@rk.kernel
def functions(x, out, shift: float = 0.5):
    tile = x.load(0, 256) + shift
    size = abs(tile) + 1
    more = [rk.log(size), rk.sqrt(size), rk.rsqrt(size), 2**tile, tile % 1.5, rk.fma(tile, 2, 1)]
    for i, result in enumerate([verb(tile) for verb in VERBS] + more):
        out[i].store(0, result)


def test_functions_of_elements(device):
    x = np.linspace(-8, 8, 256, dtype=np.float32)
    out = np.empty((len(VERBS) + 6, 256), np.float32)
    functions(x, out, device=device)
    tile = (x + np.float32(0.5)).astype(np.float64)
    size = abs(tile) + 1
    more = [np.log(size), size**0.5, size**-0.5, 2**tile, tile % 1.5, 2 * tile + 1]
    np.testing.assert_allclose(out, [f(tile) for f in FUNCTIONS.values()] + more, 2e-6, 2e-6)


@rk.kernel
def reshaping(x, out, M: rk.Const[int], N: rk.Const[int]):
    tile = x.load((0, 0), (M, N))
    out[0].store((0, 0), tile - tile.max(axis=0) + tile.sum(axis=1)[:, None])
    out[1].store((0, 0), tile.T + x.T.load((0, 0), (N, M)))
    out[2].store((0, 0), tile[1:4, 3:8] * tile.min() + tile[2, 5])
    out[3].store(
        (0, 0), tile[2].broadcast_to((3, N)) ^ tile.reduce(lambda a, b: a ^ b, 1, True)[:3]
    )
    out[4, 0].store(0, (tile > 95).any(axis=-1).to(rk.i32) + (tile > -99).all())


@pytest.mark.parametrize("shape", [(32, 64), (6, 24)])
def test_reductions_slices_and_transposes(device, shape):
    x = np.random.default_rng(0).integers(-98, 100, shape, np.int32)
    out = np.zeros((5, 64, 64), np.int32)
    reshaping(x, out, *shape, device=device)
    expected = [
        x - x.max(axis=0) + x.sum(axis=1)[:, None],
        2 * x.T,
        x[1:4, 3:8] * x.min() + x[2, 5],
        x[2] ^ np.bitwise_xor.reduce(x, axis=1, keepdims=True)[:3],
        (x > 95).any(axis=1)[None] + 1,
    ]
    for got, wanted in zip(out, expected):
        np.testing.assert_array_equal(got, np.pad(wanted, [(0, 64 - n) for n in wanted.shape]))


@rk.kernel
def outside(x, out, row: int, column: int, plane: rk.i64):
    out[0].store((0, 0), x[plane].load((row, column), (8, 16), fill=-1))
    out[1].store((row, column), rk.full((8, 16), 2.0))
    out[2][rk.arange(8)[:, None], rk.arange(16)] = x[plane, row + rk.arange(8)[:, None], column]
    out[3, :, 4:].store((0, 0), x[-1, row:, column : column + 3].load((0, 0), (8, 16)))


@pytest.mark.parametrize("at", [(0, 0, 0), (-3, -5, 1), (4, 9, 1), (1, 1, 2), (2, 2, -(2**40))])
def test_what_is_outside_a_tensor_is_never_touched(device, at):
    row, column, plane = at
    x = strided(normal(np.random.default_rng(0), (2, 7, 16), np.float32))
    out = strided(np.zeros((4, 8, 16), np.float32))
    outside(x, out, *at, device=device)

    def window(matrix, top, left, fill):
        return np.pad(matrix, 32, constant_values=fill)[32 + top :, 32 + left :][:8, :16]

    source = x[plane] if 0 <= plane < 2 else x[0, :0]
    np.testing.assert_array_equal(out[0], window(source, row, column, -1))
    np.testing.assert_array_equal(out[1], window(np.full((8, 16), 2), -row, -column, 0))
    np.testing.assert_array_equal(out[2], window(source, row, column, 0)[:, :1].repeat(16, 1))
    part = x[-1, max(row, 0) :, max(column, 0) : max(column + 3, 0)]
    np.testing.assert_array_equal(out[3], window(part, 0, -4, 0))
    assert only_wrote_inside(out)


@rk.kernel
def histogram(x, counts, extremes, total):
    for at in rk.tiles(x.shape, 96, persistent=True):
        values = x.load(at, 96, fill=-1)
        counts.atomic_add(values, 1)
        largest, share = values.max(), rk.maximum(values, 0).sum() / 2
        if rk.thread_id() == 0:
            extremes.atomic_max(0, largest)
            total.atomic_add(0, share)


def test_atomics_act_once_for_each_element(device):
    x = np.random.default_rng(0).integers(0, 200, 1000, np.uint8)
    counts, extremes, total = (
        np.zeros(150, np.int32),
        np.zeros(1, np.int32),
        np.zeros(1, np.float32),
    )
    histogram(x, counts, extremes, total, device=device)
    np.testing.assert_array_equal(counts, np.bincount(x)[:150])
    assert (extremes[0], total[0]) == (x.max(), x.sum() / 2)


@rk.kernel
def revisiting(x, rounds: int):
    staged = rk.shared((32, 32), x.dtype)
    for i in range(rounds):
        staged.store(x.load((0, 0), (32, 32)) + i)
        if i % 2 == 0:
            x.T.store((0, 0), staged.load().relayout(rk.zeros((32, 32)).layout.T))
        else:
            x.store((16, 0), staged.load((0, 0), (16, 32)))


def test_barriers_are_placed_between_tile_accesses(device):
    x = np.arange(1024, dtype=np.int32).reshape(32, 32)
    expected = x.copy()
    for i in range(5):
        if i % 2 == 0:
            expected = (expected + i).T.copy()
        else:
            expected[16:] = expected[:16] + i
    shuffled = rocke.device(device).emulated and rocke.open_emulator(device[4:], seed=3)
    revisiting(x, 5, device=shuffled or device)
    np.testing.assert_array_equal(x, expected)


@rk.kernel
def products(a, b, c, DTYPE: rk.Const[str], flip: bool):
    left, right = (x.load((0, 0), (64, 64)).to(DTYPE) for x in (a, b))
    first = left @ right
    if flip:
        first = right @ left
    c.store((0, 0), first + (first % 3).to(DTYPE) @ right.T)


@pytest.mark.parametrize("dtype", ["bf16", "i8"])
def test_a_product_feeds_another(device, dtype):
    a, b = np.random.default_rng(0).integers(-2, 3, (2, 64, 64)).astype(np.float32)
    c = nans((64, 64), np.float32)
    products(a, b, c, dtype, True, device=device)
    np.testing.assert_array_equal(c, b @ a + (b @ a % 3) @ b.T)


@rk.kernel
def narrowing(x, eight, clamped, flags):
    tile = x.load(0, 8)
    eight.store(0, tile)
    clamped.store(0, tile.to(rk.e4m3, saturate=True).to(rk.f32))
    flags.store(0, (tile.bitcast(rk.i32) < 0) | flags.load(0, 8))


def test_narrow_types_and_booleans(device):
    x = np.float32([0, -0.0, 0.3, -17.1, 449, 1e6, -1e6, 1e-3])
    eight, clamped = np.zeros(8, ml_dtypes.float8_e5m2), np.zeros(8, np.float32)
    flags = np.arange(8) == 2
    narrowing(x, eight, clamped, flags, device=device)
    assert eight.tobytes() == x.astype(ml_dtypes.float8_e5m2).tobytes()
    np.testing.assert_array_equal(clamped, x.clip(-448, 448).astype(ml_dtypes.float8_e4m3fn))
    np.testing.assert_array_equal(flags, np.signbit(x) | (np.arange(8) == 2))


@rk.kernel
def talking(x):
    rk.waves(1)
    block = rk.grid(2)
    print(f"{SCALE} and", x.dtype, block, x.load(block, 3))
    for i in range(2):
        if rk.thread_id() < 2 and block == 1:
            print("at", i, rk.pack([x[rk.thread_id()], 0.5]))


def test_printing(device, capsys):
    talking(np.float32([1.5, 2, 3]), device=device)
    assert capsys.readouterr().out.splitlines() == [
        "workgroup (0, 0, 0): 3 and f32 0 [1.5 2.  3. ]",
        "workgroup (1, 0, 0): 3 and f32 1 [2. 3. 0.]",
        *(
            f"workgroup (1, 0, 0): thread {thread}: at {i} {text}"
            for i in range(2)
            for thread, text in enumerate(["[1.5 0.5]", "[2.  0.5]"])
        ),
    ]


def test_layouts_are_chosen_so_that_nothing_goes_through_lds():
    @rk.kernel
    def chained(q: rk.Tensor[rk.f16], k: rk.Tensor[rk.f16], out):
        rk.stages(0)
        query, top = q.load((0, 0), (64, 64)) * 2, -math.inf
        for i in range(0, k.shape[0], 64):
            keys = k.load((i, 0), (64, 64))
            scores = query @ keys.T
            top = rk.maximum(top, scores.max(axis=1, keepdims=True))
            out.store((i, 0), (scores - top).to(rk.f16) @ k.load((i, 0), (64, 64)))

    for arch in ("gfx942", "gfx950", "gfx1201", "sm_90a"):
        assert chained.build(arch).lds_bytes == 0, arch


def test_an_empty_grid_launches_nothing_and_a_read_only_input_is_fine():
    @rk.kernel
    def copy(x, out):
        for at in rk.tiles(out.shape, 64):
            out.store(at, x.load(at, 64))

    x = np.broadcast_to(np.float32(4), 100)
    out = np.zeros(100, np.float32)
    copy(x, out[:0], device="emu:gfx942")
    assert not rocke.ops.explain(copy, x, out[:0], arch="gfx942").kernels
    copy(x, out, device="emu:gfx942")
    assert (out == 4).all()
    with pytest.raises(ValueError, match="out is read-only"):
        copy(out, x, device="emu:gfx942")
    with pytest.raises(ValueError, match="out shares memory with x"):
        copy(out[1:], out[:-1], device="emu:gfx942")


def test_the_python_declarations_match_the_engines_verbs():
    owners = {"Tile": rk.Tile, "Tensor": rk.Tensor, "Shared": rk.Shared, "Value": rk.Value}
    seen = set()
    for signature in rocke._native.verb_signatures():
        name, _, parameters = signature.rstrip(")").partition("(")
        owner, _, name = name.rpartition(".")
        home = owners.get(owner) if owner else rk
        if home is None or (home is rk and not hasattr(rk, name)):
            continue
        seen.add(name)
        if not signature.endswith(")"):
            assert any(name in inspect.get_annotations(base) for base in home.__mro__), signature
            continue
        declared = inspect.signature(getattr(home, name)).parameters.values()
        assert parameters == ", ".join(
            "*" * (p.kind is p.VAR_POSITIONAL) + p.name + "?" * (p.default is not p.empty)
            for p in declared
        )
    assert seen >= set(rk._verbs.__all__)
