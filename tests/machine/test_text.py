"""The text form, the Python builder and `rocke asm`: what they accept and how they refuse."""

import json
import random
import re
from pathlib import Path

import numpy as np
import pytest

import rocke
from rocke import machine
from rocke.catalogue.gemm import Gemm
from rocke.cli import main

EXAMPLES = Path(__file__).parents[2] / "examples" / "machine"
ROW_SUM = (EXAMPLES / "row_sum.mach").read_text()
HEADER = "kernel k\nvgpr %v, %w[4]\nsgpr %s, %m[2]\nlds @b 64\n"


def test_text_round_trips_after_every_pass():
    kernel = machine.parse(ROW_SUM, "gfx942")
    for count in range(len(machine.PASSES) + 1):
        text = str(kernel.after(machine.PASSES[:count]))
        again = machine.parse(text, "gfx942")
        assert str(again) == text
    assert again.compile([]) == kernel.compile(machine.PASSES)


def test_selected_code_round_trips_and_encodes_as_llvms_assembler_does(device):
    arch = rocke.device(device).arch
    kernel = Gemm(256, 256, 256, dtype="bf16", config=rocke.ops.gemm_configs(arch)[0]).kernel(arch)
    artifact = rocke.compile_kernel(kernel, codegen="direct")
    assert rocke.assemble(artifact.assembly, arch) == artifact.hsaco
    text = str(machine.select(kernel))
    assert str(machine.parse(text, arch)) == text
    assert rocke.assemble(text, arch, passes=machine.PASSES) == artifact.hsaco


def test_verbatim_adds_and_moves_nothing():
    body = ["global_load_dword v1, v0, s[0:1] offset:-8 nt", "v_exp_f32_e32 v2, v1"]
    body += ["v_add_f32_e64 v3, -|v2|, 1.0 clamp", "v_mov_b32_e32 v9, 0x12345678", "s_endpgm"]
    kernel = machine.parse("\n".join(["kernel k", *body]), "gfx942")
    assembly = kernel.assembly([])
    assert re.findall(r"^  ([sv]_.*|global.*)", assembly, re.MULTILINE) == body
    assert rocke.assemble(assembly, "gfx942") == kernel.compile([])


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("v_wmma_f32_16x16x16_f16 %w, %w, %w, %w", "gfx942 does not take `v_wmma.*not supported"),
        ("v_add_f33 %v, %v, %v", "invalid instruction"),
        ("v_add_f32 %v, %w, %v", "`v_add_f32 %v, %w, %v`: invalid operand"),
        ("s_mov_b32 %s, %v", "invalid operand"),
        ("v_fma_f32 %v, %s, %m[0], %v", "constant bus"),
        ("v_fma_f32 %v, %v, %v, 1000", "literal"),
        ("ds_read_b32 %v, %v offset:65536", "offset"),
        ("ds_read_b32 %v, %v offset:0x100000000", "offset"),
        ("ds_read_b64 v[1:2], %v", r"v\[1:2\] must start at a multiple of 2"),
        ("v_mov_b32 v256, 0", "has no v256"),
        ("v_mov_b32 v65536, 0", "no register"),
        ("s_mov_b32 s106, 0", "no register"),
        ("v_mov_b32 %v, 0x100000000", "invalid operand"),
        ("v_mov_b32 %v, nothing", "neither a register nor a number"),
        ("v_mov_b32 %v, v[0+1]", "cannot follow"),
        ("v_mov_b32 %x, 0", "%x is not declared"),
        ("v_mov_b32 %w[4], 0", "from 0 to 3"),
        ("ds_write_b32 v0, %w[0]", r"%w\[0\] is read, but nothing writes it"),
        ("v_mov_b32 %v, 0 in:@b", "does not touch LDS"),
        ("ds_read_b32 %v, v0 offset:@c", "@c is not declared"),
        ("copy %s, %v", "v_readfirstlane_b32"),
        ("s_branch .nowhere", "label that is nowhere"),
        ("s_branch 4", "a branch takes a label"),
        ("s_setpc_b64 %m", "does not support s_setpc_b64"),
        ("if %s {", "lane mask in 2 SGPRs"),
        ("if scc {", "has no end"),
        ("} else {", "follows no `if`"),
        ("}", "no loop or condition to end"),
        ("for %s, 0, 4, 0 {", "positive step"),
        ("for %s {", "positive step"),
        ("for %s, 0, 4, 0x7fffffffffffffff {", "32-bit integers"),
        ("v_mov_b32 v[0:0x7fffffffffffffff], 0", "no register"),
        ("v_mov_b32 %v, " + '"' * 5 + "v1", "a string has no end"),
        ("v_mov_b32 %v, 0 stage:1", "directly inside a `for`"),
        ("vgpr %v", "declared twice"),
        ("vgpr %p[2] = v4", "pinned to 2"),
        ("lds @c 65537", "gfx942 has 65536"),
        ("interleave tensor:1", "The units are"),
        ("call nothing()", "no helper"),
        ("helper h() {", "no closing brace"),
        ("argument %s, x", "parameter's name"),
        ('.include "x"', "is no instruction"),
        ("kernel again", "one kernel"),
    ],
)
def test_a_mistake_is_refused_with_its_line(statement, message):
    with pytest.raises(rocke.CompileError, match=f"line 5: .*{message}"):
        rocke.assemble(HEADER + statement, "gfx942")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("helper h() {\ncall h()\n}\ncall h()", "never themselves"),
        ("param p float3", "type is `pointer`, one such as i32"),
        ("if scc {\n" * 65, "nest 64 deep"),
        ("v_mov_b32 v200, 0", "line 5: v200 lies past the 128 VGPRs"),
        ("lds @c 65536", "65600 bytes of LDS"),
        ("ds_read_b64 %w[0:1], v0\nds_write_b64 v0, %w[1:2]", "must start at a multiple of 2"),
        (
            "for %s, 0, 9, 1 {\nv_add_f32 %v, %v, %v\nds_write_b32 v0, %v stage:1\n}",
            "%v crosses stages",
        ),
        ("for %s, 0, 9, 1 {\nv_mov_b32 v9, 0\nds_write_b32 v0, v9 stage:1\n}", "physical register"),
        (
            "s_branch .far\n" + "v_mov_b32 v1, 1000\nds_write_b32 v0, v1\n" * 8200 + ".far:",
            "reaches 128",
        ),
    ],
    ids=lambda text: text[:20],
)
def test_limits(body, message):
    with pytest.raises(rocke.CompileError, match=message):
        rocke.assemble(HEADER + body, "gfx942", passes=["pipeline", "allocate"])


def test_damaged_text_is_compiled_or_refused():
    shuffler, words = random.Random(0), re.findall(r"\s+|\w+|.", re.sub(";.*", "", ROW_SUM))
    refused = 0
    for _ in range(600):
        damaged = list(words)
        for _ in range(shuffler.randint(1, 2)):
            damaged[shuffler.randrange(len(words))] = shuffler.choice(
                [*words, "", "-1", "99999999999"]
            )
        try:
            machine.parse("".join(damaged), "gfx942").assembly(machine.PASSES)
        except rocke.CompileError:
            refused += 1
    assert 300 < refused < 600


def test_the_builder_writes_one_kernel_for_every_target(device):
    gpu = rocke.device(device)
    k = machine.Builder("signs", gpu.arch, block_size=64)
    data, scale, bias = k.param("data"), k.param("scale", "i8"), k.param("bias", "i16")
    at, x, negative = k.thread_id(), k.vgpr(2, "x", pin="v[10:11]"), k.mask()
    k.v_lshlrev_b32(at, 3, at)
    k.global_load_dwordx2(x, at, data)
    k.v_cmp_lt_f32(negative, x[0], 0)
    with k.when(negative):
        k.v_mul_f32(x[1], -abs(x[0]), 2.0)
        k.otherwise()
        with k.loop(0, 3) as i:
            k.v_add_f32(x[1], 1.0, x[1])
            k.s_add_i32(bias, bias, i)
    k.s_sext_i32_i8(scale, scale)
    k.s_sext_i32_i16(bias, bias)
    k.s_mul_i32(bias, bias, scale)
    k.v_cvt_f32_i32(x[0], bias)
    k.global_store_dwordx2(at, x, data)

    values = np.float32([[-3, 0], [5, 7]])
    gpu.load(k.kernel().compile())["signs"].launch(1, 2, [values, np.int8(-2), np.int16(10)])
    assert values.tolist() == [[-26, -6], [-26, 10]]


def test_the_builder_refuses_at_the_line_of_python():
    k = machine.Builder("k", "gfx1201")
    with pytest.raises(rocke.CompileError, match=r"line \d+: gfx1201 has no AGPRs") as raised:
        k.agpr(4)
    assert str(raised.value).startswith(f"line {raised.tb.tb_lineno}:")
    with pytest.raises(rocke.CompileError, match="needs|does not take"):
        k.v_add_f32(k.vgpr(), k.vgpr(), stage=1)
    k.s_nop(0)  # with no stage left over
    assert "stage" not in str(k.kernel())
    with pytest.raises(ValueError, match="comment"):
        k.s_nop("0 ; 1")
    with pytest.raises(ValueError, match='no pass "fast"'):
        k.kernel().compile(["fast"])


def test_the_command_takes_machine_ir_and_assembly(tmp_path, capfd):
    source, assembly, first, second = EXAMPLES / "vector_add.mach", *(tmp_path / n for n in "sab")

    def asm(*words):
        return main(["asm", *map(str, words), "--arch", "mi300x"])

    assert asm(source, "-o", first, "--json") == 0
    assert json.loads(capfd.readouterr().out)["kernel"] == "vector_add"
    assert asm(source, "--emit", "asm", "-o", assembly) == asm(assembly, "-o", second) == 0
    assert first.read_bytes() == second.read_bytes()
    typed = tmp_path / "softmax.ir"
    assert main(["compile", "softmax", "--arch", "gfx942", "--emit", "ir", "-o", str(typed)]) == 0
    for words, message in [
        ((source, "--verbatim"), "vector_add.mach: line 14: %a has no physical register"),
        ((assembly, "--passes", "waits"), "only on machine IR"),
        ((first,), "is not text"),
        ((tmp_path / "none",), "cannot read"),
        (("/dev/null",), "is empty"),
        ((typed,), "is rocke's IR, not machine IR"),
    ]:
        assert asm(*words) == 1
        assert message in capfd.readouterr().err
