"""Each field of a buffer descriptor is honoured or refused, and so is a misaligned LDS address."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rocke
from emulator.building import is_cdna, run, wait_for_all

ADD_TID = 1 << 23


def load_through(arch, x, word1=0, word3=0, records=1 << 20, exec_mask=-1):
    """Each lane's dword at offset 0. On CDNA a descriptor that adds the lane has no format."""
    usual = (0x27000 if not word3 & ADD_TID else 0) if is_cdna(arch) else 0x31014000
    move = "s_mov_b64 exec," if is_cdna(arch) else "s_mov_b32 exec_lo,"
    out = np.full(64, -1, np.int32)
    body = f"""s_mov_b32 s12, s4
        s_or_b32 s13, s5, {word1}
        s_mov_b32 s14, {records}
        s_mov_b32 s15, {usual | word3}
        s_mov_b32 s9, 0
        v_mov_b32 v2, 0
        {move} {exec_mask}
        buffer_load_dword v2, off, s[12:15], s9
        {move} -1
        v_lshlrev_b32 v1, 2, v0
        {wait_for_all(arch)}
        global_store_dword v1, v2, s[6:7]"""
    run(body, arch, x, out)
    return out


@pytest.mark.parametrize("arch", ["gfx90a", "gfx942", "gfx950"])
@pytest.mark.parametrize("stride", [8, 16384 + 4])
def test_cdna_adds_the_lane_with_a_longer_stride_and_no_bound(arch, stride):
    x = np.arange(16 * stride, dtype=np.int32)
    out = load_through(arch, x, stride % 16384 << 16, ADD_TID | stride >> 14 << 15, records=0)
    assert_array_equal(out, x[:: stride // 4])


@pytest.mark.parametrize("arch", ["gfx942", "gfx1201"])
def test_an_access_with_no_format_does_not_read_dst_sel(arch):
    x = np.full(1, 7, np.int32)
    assert (load_through(arch, x, word3=0b001_001_001_001)[:32] == 7).all()


@pytest.mark.parametrize(
    ("arch", "fields", "words"),
    [
        ("gfx942", {"word1": 1 << 31}, "swizzled"),
        ("gfx1151", {"word1": 1 << 30}, "swizzled"),
        ("gfx90a", {"word1": 1 << 31, "word3": ADD_TID}, "swizzled"),
        ("gfx950", {"word3": 1 << 31}, "type is not that of a buffer"),
        ("gfx1201", {"word3": 1 << 30}, "type is not that of a buffer"),
        ("gfx942", {"word3": 1 << 19}, "partly resident"),
        ("gfx1201", {"word3": 1 << 18}, "reserved bit"),
    ],
)
def test_a_field_that_the_emulator_lacks_is_refused_if_a_lane_is_active(arch, fields, words):
    x = np.ones(64, np.int32)
    assert not load_through(arch, x, exec_mask=0, **fields)[:32].any()
    with pytest.raises(rocke.KernelFault, match=f"^unsupported.*{words}"):
        load_through(arch, x, **fields)


@pytest.mark.parametrize(
    "access",
    [
        "s_mov_b32 m0, {} / 2\ns_nop 0\nglobal_load_lds_dword v1, s[4:5]",
        "ds_read_b64_tr_b16 v[2:3], v1 offset:{}",
    ],
)
def test_a_misaligned_direct_load_or_transposing_read_is_refused(access):
    def launch(offset):
        run("v_mov_b32 v1, 0\n" + access.format(offset), "gfx950", np.ones(1, np.int32), lds=512)

    launch(8)
    with pytest.raises(rocke.KernelFault, match="^unsupported.*multiple"):
        launch(4)
