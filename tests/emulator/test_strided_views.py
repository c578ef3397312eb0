"""A kernel may touch the elements of the views that it was given, and nothing between them."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import rocke
import rocke.lang as rk
from emulator.building import kernel_text, wait_for_all

ARCH = "gfx942"
ACCESSES = {
    ("load", 1): "global_load_ubyte v2, v1, s[4:5]",
    ("load", 8): "global_load_dwordx2 v[2:3], v1, s[4:5]",
    ("store", 1): "global_store_byte v1, v0, s[4:5]",
    ("store", 8): "global_store_dwordx2 v1, v[0:1], s[4:5]",
}


def out_of_bounds(launch, *args, **options):
    with pytest.raises(rocke.KernelFault) as raised:
        launch(*args, **options)
    assert raised.value.kind == "out-of-bounds", raised.value
    return str(raised.value)


def test_a_store_between_the_rows_of_a_view_is_out_of_bounds():
    @rk.kernel
    def stray(x, offset: int):
        rk.grid(1)
        rk.op.store(rk.op.advance(x.pointer, offset), rk.f32(1), 0, 4)

    whole = np.zeros((8, 16), np.float32)
    stray(whole[:, :4], 4 * 19, device="emu:gfx942")
    message = out_of_bounds(stray, whole[:, :4], 4 * 20, device="emu:gfx942")
    assert "offset 80 of x, in a gap between its elements" in message
    assert "shape (8, 4) and strides (16, 1)" in message
    assert np.flatnonzero(whole).tolist() == [19]


def prober(access, sanitize=True):
    """Says whether an access may be made at an address, given two views."""
    body = f"""s_load_dwordx2 s[4:5], s[8:9], 0
        {wait_for_all(ARCH)}
        v_mov_b32 v1, 0
        {ACCESSES[access]}"""
    device = rocke.open_emulator(ARCH, sanitize=sanitize)
    kernel = device.load(rocke.assemble(kernel_text(body, ARCH, 3), ARCH))["k"]

    def allowed(address, views):
        try:
            kernel.launch(grid=1, block=1, args=[*views, np.array([address], np.uint64)])
        except rocke.KernelFault as fault:
            assert fault.kind == "out-of-bounds"
            return False
        return True

    return allowed


def random_view(rng, memory):
    """A view, and the offsets of its bytes. Its strides may be zero, negative or interleaved."""
    shape, strides = rng.integers(1, 5, 3), rng.integers(-7, 8, 3)
    middle = int(rng.integers(63, 66))
    elements = middle + np.tensordot(strides, np.indices(shape), 1).ravel()
    view = as_strided(memory[middle:], shape, 2 * strides, writeable=bool(rng.integers(3)))
    # A view whose elements overlap is passed as read-only.
    writable = view.flags.writeable and len(set(elements)) == len(elements)
    return view, {2 * element + byte for element in elements for byte in (0, 1)}, writable


@pytest.mark.parametrize(("kind", "size"), ACCESSES)
def test_each_byte_of_either_view_is_allowed_and_no_other(kind, size, rng):
    memory = np.zeros(130, np.int16)
    allowed = prober((kind, size), sanitize=size == 1)
    answers = set()
    for _ in range(25):
        views = [random_view(rng, memory) for _ in range(2)]
        held = set().union(*(held for _, held, writable in views if writable or kind == "load"))
        for offset in range(64, 192):
            answer = allowed(memory.ctypes.data + offset, [view for view, _, _ in views])
            assert answer == held.issuperset(range(offset, offset + size)), (offset, views)
            answers.add(answer)
    assert answers == {False, True}


@pytest.mark.parametrize(
    "access",
    [
        "s_load_dword s20, s[4:5], @",
        "buffer_load_dword v2, off, s[8:11], 0 offset:@",
        "buffer_store_dwordx4 v[4:7], off, s[8:11], 0 offset:@",
        "flat_load_dword v2, v[4:5] offset:@",
        "global_load_lds_dword v1, s[4:5] offset:@",
        "global_atomic_add v1, v0, s[4:5] offset:@",
    ],
)
def test_every_way_to_memory_is_checked(access):
    setup = """s_mov_b64 s[8:9], s[4:5]\ns_mov_b32 s10, 40\ns_mov_b32 s11, 0x27000\ns_mov_b32 m0, 0
        v_mov_b32 v1, 0\nv_mov_b64 v[4:5], s[4:5]\nv_mov_b64 v[6:7], 0\ns_nop 4\n"""

    def launch(offset):
        text = kernel_text(setup + access.replace("@", str(offset)), ARCH, lds=512)
        kernel = rocke.device(f"emu:{ARCH}").load(rocke.assemble(text, ARCH))["k"]
        kernel.launch(grid=1, block=1, args=[np.zeros((2, 8), np.int32)[:, :4]])

    launch(32)
    assert "in a gap" in out_of_bounds(launch, 16)
