"""The AMD code of the ops beyond GEMM and attention, as the dispatcher picks it for real sizes."""

import re

import pytest

import rocke
from rocke import _native, catalogue

OPS = [
    op
    for op, kind in catalogue.kinds().items()
    if not kind.__module__.endswith((".gemm", ".attention")) and op != "append_attention"
]
WIDEST_HEADS = (
    "gated_delta_rule q=f16[4096,4,256] k=f16[4096,4,256] v=f16[4096,4,512] g=f32[4096,4] "
    "beta=f32[4096,4] cu_seqlens=i32[3] initial_state=f32[2,4,256,512] return_state=yes"
)
# These stream their tensors. Those of the second kind write few results.
STREAMING = {
    "norm",
    "softmax",
    "elementwise",
    "copy",
    "rotary",
    "pool",
    "conv_direct",
    "moe_rows",
    "delta_step",
}
GATHERING = {"reduce", "topk_softmax"}
# These keep some scalars in the lanes of a VGPR, which takes no memory.
SCALARS_IN_LANES = {"gemm", "attention_terms", "causal_conv1d_backward"}


def wide_accesses(isa, direction):
    wide = re.compile(f"(global|buffer)_{direction}_(dwordx4|b128)")
    return sum(count for name, count in isa.mnemonics.items() if wide.fullmatch(name))


@pytest.mark.parametrize("arch", ["gfx942", "gfx950", "gfx1151", "gfx1201"])
def test_nothing_spills_and_streams_move_16_bytes_at_a_time(arch):
    calls = [f"{op} {sample}" for op in OPS for sample in _native.operation(op).samples]
    specs = {
        spec for call in (*calls, WIDEST_HEADS) for spec in _native.plan_text(call, arch).specs
    }
    assert {family for family, _ in specs} >= STREAMING | GATHERING
    for family, spec in sorted(specs):
        kernel = rocke.compile_kernel(_native.build_family(family, spec, arch))
        report = rocke.analyze_hsaco(kernel.hsaco)
        used = report.resources
        scratch = used.scratch_bytes
        if (family, arch) == ("attention_terms", "gfx1201"):  # LLVM keeps a slot that nothing uses
            scratch = sum(n for name, n in report.isa.mnemonics.items() if "scratch" in name)
        assert (scratch, used.vgpr_spills) == (0, 0), spec
        assert used.sgpr_spills == 0 or family in SCALARS_IN_LANES, spec
        if "function=moe_gather_scales" in spec:
            continue  # scales are stored by columns, so a row's are far apart
        if family in STREAMING | GATHERING and "function=clear" not in spec:
            assert wide_accesses(report.isa, "load"), spec
        # The first stage of a split row writes only its summary.
        if family in STREAMING | {"transpose"} and "stage=1" not in spec.split():
            assert wide_accesses(report.isa, "store"), spec
