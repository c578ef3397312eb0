"""Ways to get a code object: from a few lines of assembly, from clang and from Triton."""

import json
import os
import re
import shutil
import subprocess
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import rocke

TARGETS = ("gfx942", "gfx950", "gfx1151", "gfx1201")
FOLDER = Path(__file__).parent


def is_cdna(arch):
    return arch.startswith("gfx9")


def wave_size(arch):
    return 64 if is_cdna(arch) else 32


def reference_data(name):
    folder = os.environ.get("ROCKE_REFERENCE_DATA")
    if not folder:
        pytest.skip("ROCKE_REFERENCE_DATA does not name the folder of reference data")
    return json.loads(Path(folder, name).read_text())


def section(binary, wanted):
    table, count, names = (
        int.from_bytes(binary[a:b], "little") for a, b in ((40, 48), (60, 62), (62, 64))
    )
    headers = np.frombuffer(binary, "<u4,<u4,<u8,<u8,<u8,<u8,V24", count, table).tolist()
    for name, _, _, _, offset, size, _ in headers:
        if binary[headers[names][4] + name :].startswith(wanted + b"\0"):
            return binary[offset : offset + size]
    raise KeyError(wanted)


def wait_for_all(arch):
    if arch.startswith("gfx12"):
        return "s_wait_loadcnt_dscnt 0\ns_wait_kmcnt 0"
    return "s_waitcnt vmcnt(0) lgkmcnt(0)"


def kernel_text(body, arch, pointers=1, lds=0, scratch=0):
    """A kernel "k" around `body`, which finds its pointers from s[4:5] on and its thread in v0."""
    loads = "\n".join(
        f"s_load_dwordx2 s[{4 + 2 * i}:{5 + 2 * i}], s[0:1], {8 * i}" for i in range(pointers)
    )
    arguments = ", ".join(
        f"{{.offset: {8 * i}, .size: 8, .value_kind: global_buffer, .address_space: global}}"
        for i in range(pointers)
    )
    return f"""
.amdhsa_code_object_version 5
.text
.globl k
.p2align 8
.type k,@function
k:
{loads}
{wait_for_all(arch)}
{body}
s_endpgm
.rodata
.p2align 6
.amdhsa_kernel k
  .amdhsa_user_sgpr_kernarg_segment_ptr 1
  .amdhsa_group_segment_fixed_size {lds}
  .amdhsa_private_segment_fixed_size {scratch}
  .amdhsa_next_free_vgpr 160
  .amdhsa_next_free_sgpr 64
  .amdhsa_float_denorm_mode_32 3
  {".amdhsa_accum_offset 128" if is_cdna(arch) else ".amdhsa_wavefront_size32 1"}
.end_amdhsa_kernel
.amdgpu_metadata
amdhsa.version: [1, 2]
amdhsa.kernels:
  - .name: k
    .symbol: k.kd
    .args: [{arguments}]
    .kernarg_segment_size: {8 * pointers}
    .kernarg_segment_align: 8
    .group_segment_fixed_size: {lds}
    .private_segment_fixed_size: {scratch}
    .wavefront_size: {wave_size(arch)}
    .sgpr_count: 64
    .vgpr_count: 160
    .max_flat_workgroup_size: 1024
.end_amdgpu_metadata
"""


def run(body, arch, *arrays, waves=1, grid=1, lds=0, scratch=0, **options):
    binary = rocke.assemble(kernel_text(body, arch, len(arrays), lds, scratch), arch)
    kernel = rocke.open_emulator(arch, **options).load(binary)["k"]
    kernel.launch(grid=grid, block=waves * wave_size(arch), args=arrays)


def on_registers(body, arch, inputs, outputs=(1,), **options):
    """Runs `body` on one wave. `inputs` maps register numbers to the 32 bits of each lane."""
    lanes = wave_size(arch)
    given = np.zeros((max(len(inputs), 1), lanes), np.uint32)
    for row, words in zip(given, inputs.values()):
        words = np.asarray(words)
        row[:] = words.view(np.uint32) if words.dtype == np.float32 else words.astype(np.uint32)
    results = np.zeros((len(outputs), lanes), np.uint32)

    def at(row):
        return f"v_mov_b32 v127, {4 * lanes * row}\nv_lshl_add_u32 v127, v0, 2, v127"

    lines = [f"{at(i)}\nglobal_load_dword v{reg}, v127, s[4:5]" for i, reg in enumerate(inputs)]
    lines += [wait_for_all(arch), body, wait_for_all(arch), "s_nop 15\ns_nop 15"]
    lines += [f"{at(i)}\nglobal_store_dword v127, v{reg}, s[6:7]" for i, reg in enumerate(outputs)]
    run("\n".join(lines), arch, given, results, **options)
    return results


@cache
def clang():
    for name in ("clang-22", "clang"):
        if path := shutil.which(name):
            return path
    pytest.skip("clang is not installed")


@cache
def clang_assembly(source, arch, *flags):
    command = [clang(), "-x", "hip", "--offload-device-only", f"--offload-arch={arch}", "-S"]
    command += ["-nogpuinc", "-nogpulib", "-std=c++20", "-O2", *flags, "-o", "-", str(source)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def without(pattern, assembly):
    damaged, count = re.subn(rf"(?m)^\s*({pattern}).*$", "", assembly)
    assert count > 0
    return damaged


_TRITON_TYPES = {
    "float16": "fp16",
    "bfloat16": "bf16",
    "float32": "fp32",
    "float64": "fp64",
    "float8_e4m3fn": "fp8e4nv",
    "float8_e4m3fnuz": "fp8e4b8",
    "int8": "i8",
    "uint8": "u8",
    "int32": "i32",
    "uint32": "u32",
    "int64": "i64",
}


class TritonKernel:
    """`function` compiled for arguments like `args`, with 16-byte aligned arrays."""

    def __init__(self, function, arch, args, constants, **options):
        import triton
        from triton.backends.compiler import GPUTarget

        signature, hints = {}, {}
        for i, (name, value) in enumerate(zip(function.arg_names, args)):
            array = isinstance(value, np.ndarray)
            signature[name] = "*" * array + _TRITON_TYPES[value.dtype.name]
            if array:
                hints[i,] = [["tt.divisibility", 16], ["tt.pointer_range", 32]]
            elif value.dtype == np.int32 and value % 16 == 0:
                hints[i,] = [["tt.divisibility", 16]]
        signature |= dict.fromkeys(constants, "constexpr")
        compiled = triton.compile(
            triton.compiler.ASTSource(function, signature, constants, hints),
            target=GPUTarget("hip", arch, wave_size(arch)),
            options={"enable_fp_fusion": True, **options},
        )
        self.arch, self.metadata = arch, compiled.metadata
        self.binary, self.assembly = compiled.asm["hsaco"], compiled.asm["amdgcn"]

    def launch(self, grid, args, binary=None, **options):
        module = rocke.open_emulator(self.arch, **options).load(binary or self.binary)
        module[self.metadata.name].launch(
            grid=grid,
            block=self.metadata.num_warps * wave_size(self.arch),
            args=[*args, None, None],  # Triton appends two scratch pointers
            shared_bytes=self.metadata.shared,
        )
