"""Tiles are reshaped, indexed and joined as NumPy's arrays are."""

import runpy
import textwrap

import numpy as np
import pytest

import rocke
import rocke.lang as rk
from helpers.devices import skip_unless_served
from rocke.recipes import Recipe, load

# Each holds the numbers from 0 on, and gets its layout in another way.
SOURCES = {
    "loaded": "source.load((0, 0), SHAPE)",
    "fixed": "source.load((0, 0), SHAPE, layout=source.T.load((0, 0), SHAPE[::-1]).T.layout)",
    "lazy": "rk.arange(SHAPE[0])[:, None] * SHAPE[1] + rk.arange(SHAPE[1])",
}

VIEWS = [
    "x.reshape(-1)",
    "x.reshape(N, M).T",
    "x[:, ::2] - x[:, 1::2] * 3",
    "x[::-1, 5:1:-2]",
    "x[1:, :-1]",
    "x[-3] + x[2, 1]",
    "x[::3, 4]",
    "x.repeat(3, 0)",
    "x[:, : N // 2].repeat(2, axis=-1) + x",
    "xp.concatenate([-x[:, N // 2 :], x[:, : N // 2]], 1) * x",
    "xp.concatenate((x, x[:1] * 2, x[:3] > 4))",
    "xp.stack([x, x + 7, -x], -1)",
    "xp.stack([x[0], x[1]])",
    "x.reshape(M, 2, -1).transpose((1, 0, 2))",
    "x.reshape(2, M // 2, N).T[1::2, :, 1]",
    "x[:, None, :] * x[None, :3, :1] + x[:, :3, None] + x[:3]",
    "x.reshape(M, 2, -1).max(axis=2)",
    "x.reshape(2, -1, N).sum(axis=1)",
    "x.reshape(2, -1, N).min(0, keepdims=True)",
    "x.reshape(2, -1, N) - x.reshape(2, -1, N).max(1, keepdims=True)",
    "x.reshape(M, 2, -1).sum(keepdims=True) + x[None].max()",
    "(x > 20)[::-1].reshape(2, -1)",
]


def kernel_of(tmp_path, body, parameters="source, out"):
    path = tmp_path / f"kernel{len(list(tmp_path.iterdir()))}.py"
    head = f"import rocke.lang as rk\nxp = rk\n@rk.kernel\ndef kernel({parameters}):\n"
    path.write_text(head + textwrap.indent(body, "    "))
    return runpy.run_path(str(path))["kernel"]


def check_views(tmp_path, device, shape, source, views):
    x = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    wanted = [eval(view, {"x": x, "xp": np, "M": shape[0], "N": shape[1]}) for view in views]
    body = f"M, N = SHAPE = {shape}\n"
    for i, view in enumerate(views):
        body += f"x = {SOURCES[source]}\ny = {view}\nassert y.shape == {wanted[i].shape}\n"
        body += f"out[{i}].store(0, y.reshape(-1))\n"
    out = np.full((len(views), 3 * x.size + 1), -99, np.int32)
    kernel_of(tmp_path, body)(x, out, device=device)
    for view, row, elements in zip(views, out, wanted, strict=True):
        np.testing.assert_array_equal(row[: elements.size], elements.ravel(), view)
        assert (row[elements.size :] == -99).all(), view


@pytest.mark.parametrize(
    ("shape", "source"),
    [((16, 64), "loaded"), ((32, 32), "fixed"), ((6, 10), "loaded"), ((4, 24), "lazy")],
)
def test_a_view_has_numpys_elements(tmp_path, device, shape, source):
    check_views(tmp_path, device, shape, source, VIEWS)


def test_a_tile_larger_than_lds_is_reversed_in_rounds(tmp_path, device):
    x = np.arange(96 * 128, dtype=np.int64).reshape(96, 128)
    out = np.zeros_like(x)
    body = "out.store((0, 0), source.load((0, 0), (96, 128))[::-1, ::-1])"
    kernel_of(tmp_path, body)(x, out, device=device)
    np.testing.assert_array_equal(out, x[::-1, ::-1])


@rk.kernel
def rotary(x: rk.Tensor[rk.f16, 2], angles: rk.Tensor[2], out: rk.Tensor[rk.f16, 2]):
    tile, angle = x.load((0, 0), (32, 128)).to(rk.f32), angles.load((0, 0), (32, 64))
    even, odd = tile[:, ::2], tile[:, 1::2]
    pairs = [even * rk.cos(angle) - odd * rk.sin(angle), even * rk.sin(angle) + odd * rk.cos(angle)]
    out.store((0, 0), rk.stack(pairs, -1).reshape(32, 128))


@rk.kernel
def rotate_half(x: rk.Tensor[rk.f16, 2], cos: rk.Tensor[2], out: rk.Tensor[rk.f16, 2]):
    tile = x.load((0, 0), (32, 128)).to(rk.f32)
    turned = rk.concatenate([-tile[:, 64:], tile[:, :64]], axis=1)
    out.store((0, 0), tile * cos.load((0, 0), (32, 128)) + turned)


@rk.kernel
def quantize(x: rk.Tensor[rk.f16, 2], scales: rk.Tensor[2], out: rk.Tensor[rk.i8, 2]):
    groups = x.load((0, 0), (32, 128)).to(rk.f32).reshape(32, -1, 32)
    scale = abs(groups).max(axis=2) / 127
    scales.store((0, 0), scale)
    out.store((0, 0), (groups / scale[:, :, None]).to(rk.i8, saturate=True).reshape(32, 128))


@rk.kernel
def times_int4(
    a: rk.Tensor[rk.f16, 2],
    b: rk.Tensor[rk.i32, 2],
    scales: rk.Tensor[rk.f16, 2],
    out: rk.Tensor[2],
    STACKS: rk.Const[bool],
):
    words = b.load((0, 0), (8, 64))
    if STACKS:
        nibbles = rk.stack([words >> 4 * i & 15 for i in range(8)], axis=1)
    else:
        nibbles = words[:, None, :] >> 4 * rk.arange(8)[:, None] & 15
    weights = (nibbles.reshape(64, 64) - 8).to(rk.f16) * scales.load((0, 0), (2, 64)).repeat(32, 0)
    out.store((0, 0), a.load((0, 0), (64, 64)) @ weights)


def test_rotary_embeddings_and_groups(device):
    rng = np.random.default_rng(0)
    x, angles = rng.normal(size=(32, 128)).astype(np.float16), rng.random((32, 128), np.float32)
    out = np.zeros_like(x)
    rotary(x, angles, out, device=device)
    turned = x.astype(np.float32).view(np.complex64) * np.exp(1j * angles[:, :64])
    np.testing.assert_allclose(out, turned.astype(np.complex64).view(np.float32), atol=4e-3)
    rotate_half(x, angles, out, device=device)
    np.testing.assert_allclose(out, x * angles + np.hstack([-x[:, 64:], x[:, :64]]), atol=4e-3)
    scales, codes = np.zeros((32, 4), np.float32), np.zeros(x.shape, np.int8)
    quantize(x, scales, codes, device=device)
    np.testing.assert_array_equal(scales, abs(x).reshape(32, 4, 32).max(2) / np.float32(127))
    np.testing.assert_array_equal(codes, np.rint(x / scales.repeat(32, 1)))


@pytest.mark.parametrize("stacks", [False, True])
def test_nibbles_are_unpacked_for_a_product(device, stacks):
    rng = np.random.default_rng(1)
    a, scales = (rng.integers(-3, 4, (n, 64)).astype(np.float16) for n in (64, 2))
    nibbles = rng.integers(0, 16, (8, 8, 64))
    words = (nibbles << 4 * np.arange(8)[:, None]).sum(1).astype(np.int32)
    out = np.zeros((64, 64), np.float32)
    times_int4(a, words, scales, out, stacks, device=device)
    np.testing.assert_array_equal(out, a @ ((nibbles.reshape(64, 64) - 8) * scales.repeat(32, 0)))


@pytest.mark.parametrize("arch", ["gfx942", "gfx1201", "sm_90a"])
def test_the_usual_views_need_no_lds(arch):
    for kernel in rotary, rotate_half, quantize:
        assert kernel.build(arch).lds_bytes == 0, kernel
    # Hopper's product reads its right side from LDS.
    for stacks in () if arch == "sm_90a" else (False, True):
        assert times_int4.build(arch, STACKS=stacks).lds_bytes == 0


@rk.kernel
def boxes(x: rk.Tensor[3], order, out: rk.Tensor[3], moved: rk.Tensor[3], rounds: int):
    sums = rk.zeros((3, 4, 8), rk.i32)
    for i in range(rounds):
        sums += x.load((i - 1, 1, 0), (3, 4, 8), fill=100)
    out.store((1, 0, 2), sums, mask=rk.arange(4)[:, None] != 2)
    planes, rows = order.load(0, 3)[:, None, None], rk.arange(4)[:, None]
    moved[rows, planes, rk.arange(8)] = x[planes, 3 - rows, rk.arange(8)] + sums[0]


@pytest.mark.parametrize("codegen", ["llvm", "direct"])
@pytest.mark.parametrize("order", ["C", "F"])
def test_three_axes_are_loaded_carried_gathered_and_stored(device, order, codegen):
    skip_unless_served(device, codegen)
    x = np.arange(3 * 4 * 8, dtype=np.int32).reshape(3, 4, 8).copy(order)
    out, moved = np.full((5, 4, 8), -1, np.int32), np.zeros((4, 3, 8), np.int32)
    boxes(x, np.int32([2, 0, 1]), out, moved, 2, device=device, codegen=codegen)
    padded = np.pad(x, 1, constant_values=100)[:, 2:, 1:-1]
    sums = padded[:3] + padded[1:4]
    wanted = np.full_like(out, -1)
    wanted[1:4, [0, 1, 3], 2:] = sums[:, [0, 1, 3], :6]
    np.testing.assert_array_equal(out, wanted)
    np.testing.assert_array_equal(moved, (x[:, ::-1] + sums[0]).transpose(1, 0, 2))


def test_three_axes_are_printed(tmp_path, capsys):
    kernel_of(tmp_path, "print(rk.arange(8).reshape(2, 2, 2))", "x")(
        np.zeros(1), device="emu:gfx942"
    )
    assert str(np.arange(8).reshape(2, 2, 2)) in capsys.readouterr().out


@rk.kernel
def odd_extents(x, out, sums):
    tile = x.load((0, 0), (30, 30))
    x.store((0, 0), tile + 1)
    out.store((0, 0), tile.T - tile.max(axis=0) * tile.min(axis=1)[:, None] + tile.sum())
    sums.atomic_add((rk.arange(30)[:, None], rk.arange(30)), tile)
    sums[0, 30] = tile.registers()[0] * 0 + tile.relayout(tile.layout)[29, 29]


def test_odd_extents_are_spread_over_most_threads(device):
    x = np.random.default_rng(2).integers(-99, 99, (30, 30), np.int32)
    changed, out, sums = x.copy(), np.zeros_like(x), np.zeros((30, 31), np.int32)
    odd_extents(changed, out, sums, device=device)
    np.testing.assert_array_equal(changed, x + 1)
    np.testing.assert_array_equal(out, x.T - x.max(0) * x.min(1)[:, None] + x.sum())
    np.testing.assert_array_equal(sums[:, :30], x)
    assert sums[0, 30] == x[29, 29]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("x.reshape(3, -1)", r"32 elements, which do not fill the shape \(3, -1\)"),
        ("x.reshape(-1, -1)", "only one extent"),
        ("x[None, None]", "one to three axes, not 4"),
        ("x[:, 5:2]", "this slice of a tile is empty"),
        ("x[::0]", "step cannot be 0"),
        ("x.transpose((0, 0))", "do not name each axis of a 4x8 tile of f32 once"),
        ("rk.stack([x, x[:2]])", "a 2x8 tile of f32 must have one shape"),
        ("rk.concatenate([x, x.T], 1)", "must have one shape, but for axis 1"),
        ("x[:, None] + x.reshape(2, 2, 8)", "a 4x1x8 tile of f32 and a 2x2x8 .* do not broadcast"),
        ("x[None] @ x", "a 1x4x8 tile of f32 cannot be multiplied"),
    ],
)
def test_a_shape_that_cannot_be_is_refused_at_its_line(tmp_path, line, message):
    with pytest.raises(ValueError, match=f"py:6: .*{message}"):
        kernel_of(tmp_path, f"x = rk.zeros((4, 8))\n{line}").build("gfx942")


@rk.kernel
def packed_product(a: rk.Tensor[rk.f16, 2], w: rk.Tensor[rk.u8, 2], out: rk.Tensor[2]):
    sums, tops = rk.zeros((64, 64)), rk.zeros((64, 2, 1), rk.u8)
    for k in range(0, a.shape[1], 64):
        pairs = w.load((0, k // 2), (64, 32)).to(rk.u8)
        codes = rk.stack((pairs & 15, pairs >> 4), axis=2).reshape(64, 64)
        sums = rk.mma(codes.to(rk.f16), a.load((0, k), (64, 64)).T, sums)
        tops = rk.maximum(tops, pairs.reshape(64, 2, 16).max(2, keepdims=True))
    out.store((0, 0), (sums.reshape(64, 2, 32) + tops).reshape(64, 64)[:, ::-1])


def test_views_of_a_loops_loads_and_of_its_sums(device):
    rng = np.random.default_rng(3)
    a, w = rng.integers(-3, 4, (64, 192)), rng.integers(0, 256, (64, 96), np.uint8)
    out = np.zeros((64, 64), np.float32)
    packed_product(a.astype(np.float16), w, out, device=device)
    codes = np.stack((w & 15, w >> 4), 2).reshape(64, -1)
    tops = w.reshape(64, 3, 2, 16).max((1, 3))
    np.testing.assert_array_equal(out, (codes @ a.T + tops.repeat(32, 1))[:, ::-1])


def test_an_origin_that_is_halved_keeps_loads_wide():
    assert "load_ubyte" not in rocke.compile_kernel(packed_product.build("gfx942")).assembly
    assert "ld.global.b8" not in rocke.compile_kernel(packed_product.build("sm_90a")).assembly


def test_python_floats_keep_their_digits_through_views(tmp_path, device):
    body = "x = rk.stack([rk.arange(2) * 0.1, rk.full(2, 0.3)]).reshape(-1)[::-1].repeat(2)\n"
    out = np.zeros(8)
    kernel_of(tmp_path, body + "out.store(0, x)", "out")(out, device=device)
    assert out.tolist() == [0.3] * 4 + [0.1] * 2 + [0] * 2


def test_views_build_beside_waves_that_only_copy_and_from_a_recipe(tmp_path):
    body = """\
for _, a in rk.pipeline(2, lambda k: h.window((k * 64, 0), (64, 64)), "specialized", copy="async"):
    out.store((0, 0), (a @ a).reshape(2, 32, 64)[1, ::2])
M, N = 16, 64
x = source.load((0, 0, 0), (2, 8, N), fill=1).to(rk.u32).reshape(M, N) // 3
"""
    body += "".join(f"out[{i}].store(0, ({view}).reshape(-1))\n" for i, view in enumerate(VIEWS))
    parameters = "source: rk.Tensor[rk.i32, 3], h: rk.Tensor[rk.f16, 2], out: rk.Tensor[2]"
    kernel = kernel_of(tmp_path, body, parameters)
    replayed = load(Recipe.of(kernel).to_cbor()).build("sm_90a")
    assert rocke.print_ir(replayed) == rocke.print_ir(kernel.build("sm_90a"))
