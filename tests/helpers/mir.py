"""AMD assembly as LLVM's MIR, so that LLVM's own hazard passes can be run on it.

llvm-mc gives each instruction's opcode and operands. MIR also needs its implied registers.
"""

import re
import shutil
import subprocess
from functools import cache

import pytest

LLC = shutil.which("llc-22") or shutil.which("llc")
LLVM_MC = shutil.which("llvm-mc-22") or shutil.which("llvm-mc")

# The passes know most instructions by their flags, but these by the opcode that all targets share.
_SHARED = [
    (r"(V_MFMA\w+)_gfx940_vcd", r"\1_vgprcd_e64"),
    (r"(V_MFMA\w+)_gfx940_acd", r"\1_e64"),
    (r"(V_WMMA\w+)twoaddr(\w*)_gfx\d+", r"\1threeaddr\2"),
    (r"((?:GLOBAL|BUFFER|SCRATCH|DS)_\w+)_(?:vi|gfx\d+a?)", r"\1"),
    (r"S_WAIT_ALU_gfx12", "S_WAITCNT_DEPCTR"),
    (r"(V_(?:READ|READFIRST|WRITE)LANE_B32)_\w+", r"\1"),
    (r"(V_(?:DIV_FMAS_F..|FMA_F64|ACCVGPR_(?:READ|WRITE)_B32|PERMLANEX?16_B32))_\w+", r"\1_e64"),
    (r"V_ACCVGPR_(READ|WRITE)_vi", r"V_ACCVGPR_\1_B32_e64"),
    (
        r"((?:S_(?:NOP|WAITCNT|C?BRANCH|ENDPGM|[GS]ETREG)|V_NOP|V_PERMLANE.._SWAP)\w*)_(?:vi|gfx\d+)",
        r"\1",
    ),
]
_KEEPS_SCC = re.compile(r"S_(MOV|CSELECT|MUL|LOAD|WAIT|NOP|BRANCH|CBRANCH|BARRIER|SET|SLEEP|END)")


@cache
def _shared(opcode):
    for pattern, replacement in _SHARED:
        if found := re.fullmatch(pattern, opcode):
            return found.expand(replacement)
    return opcode


def _implied(opcode, text, operands):
    if opcode.startswith("S_"):
        reads = ["$scc"] * bool(re.search("CSELECT|SCC|ADDC|SUBB|_CI_|CMOV", opcode))
        reads += ["$exec"] * ("EXEC" in opcode) + ["$vcc"] * ("VCC" in opcode)
        writes = ["$scc"] * (not _KEEPS_SCC.match(opcode)) + ["$exec"] * ("SAVEEXEC" in opcode)
    else:
        reads = ["$exec", "$mode"] + ["$m0"] * (opcode.startswith("DS_") or "_LDS_" in opcode)
        reads += ["$flat_scr"] * opcode.startswith("SCRATCH") + ["$vcc"] * ("DIV_FMAS" in opcode)
        writes = ["$exec"] * ("CMPX" in opcode)
        if "vcc" in text and not any("$vcc" in operand for operand in operands):
            reads += ["$vcc"] * bool(re.search("CNDMASK|ADDC|SUBB|_CI_", opcode))
            writes += ["$vcc"] * ("CNDMASK" not in opcode)
    return [f"implicit-def {name}" for name in writes] + [f"implicit {name}" for name in reads]


def _results(opcode):
    """How many of the first operands it writes."""
    if re.search(r"V_\w+_CO_\w+e64|DIV_SCALE|_SWAP_B32|MAD_[UI]64|V_DUAL", opcode):
        return 2
    if re.search("_RTN", opcode):
        return 1
    nothing = (
        r"STORE|DS_(WRITE|ADD|SUB|MIN|MAX|AND|OR|XOR)|ATOMIC|_LDS_|_INV|_WB|V_NOP|V_CMP\w+e32|"
        r"^S_(CMP|BITCMP|WAIT|NOP|C?BRANCH|BARRIER|SET|SLEEP|END)"
    )
    return 0 if re.search(nothing, opcode) else 1


def _operand(kind, value):
    if kind == "Reg":
        return "$" + re.sub(r"_(vi|gfx\w+)$", "", value).lower().replace("noregister", "noreg")
    return value


def _without_shared_sources(line):
    """RDNA 4's halves may read one VGPR, which LLVM 22 refuses. No hazard there involves a VGPR."""
    if " :: " not in line:
        return line
    x, y = (half.split(", ") for half in line.split(" :: "))
    for i, source in enumerate(x[1:3], 1):
        if source.startswith("v") and y[i : i + 1] == [source]:
            y[i] = f"v{int(source[1:]) ^ 1}"
    return f"{', '.join(x)} :: {', '.join(y)}"


def _translate(lines, arch):
    """The MIR of each distinct instruction. A branch's still names its label."""
    command = [LLVM_MC, "-triple=amdgcn-amd-amdhsa", f"-mcpu={arch}", "-mattr=-real-true16"]
    taken = map(_without_shared_sources, lines) if arch.startswith("gfx12") else lines
    shown = _run([*command, "-show-inst"], "\n".join(taken)).split("<MCInst #")[1:]
    translated = {}
    for text, dump in zip(lines, shown, strict=True):
        opcode = _shared(re.match(r"\d+ (\w+)", dump)[1])
        operands = [_operand(*each) for each in re.findall(r"<MCOperand (\w+):([^>]*)>", dump)]
        results = _results(opcode)
        sources = ", ".join(operands[results:] + _implied(opcode, text, operands))
        translated[text] = (
            f"{', '.join(operands[:results])}{' = ' * bool(results)}{opcode} {sources}"
        )
    return translated


def _run(command, text):
    done = subprocess.run(command, input=text, text=True, capture_output=True)
    assert done.returncode == 0, done.stderr[max(done.stderr.find("*** Bad"), 0) :][:2000]
    return done.stdout


def unmended(artifact):
    """The assembly that LLVM alone gives."""
    if not LLC:
        pytest.skip("needs llc 22")
    return _run([LLC, f"-mcpu={artifact.arch}", "-o", "-"], artifact.llvm_text)


def code_of(assembly):
    """The labels and instructions of one kernel."""
    body = assembly.partition(".rodata")[0]
    return [
        line.strip() for line in re.findall(r"(?m)^(?:\s+[a-z]+_[^;\n]*|\.L(?:BB)?[\d_]+:)", body)
    ]


def _blocks(code, translated):
    blocks, numbers = [[]], {}
    for line in code:
        if line.endswith(":"):
            numbers[line[:-1]] = len(blocks)
        else:
            blocks[-1].append(line)
        if line.endswith(":") or line.startswith(("s_branch", "s_cbranch", "s_endpgm")):
            blocks.append([])
    for number, block in enumerate(blocks):
        last = block[-1] if block else ""
        ends = last.startswith(("s_branch", "s_endpgm")) or number + 1 == len(blocks)
        mir = [translated[line] for line in block]
        successors = set() if ends else {number + 1}
        if "branch" in last:
            label = last.split()[-1]
            successors.add(numbers[label])
            mir[-1] = mir[-1].replace(label, f"%bb.{numbers[label]}")
        yield f"bb.{number}:"
        yield "  successors: " + ", ".join(f"%bb.{each}" for each in sorted(successors))
        yield from (f"  {line}" for line in mir)


def run_llc(arch, passes, bodies):
    """What the passes make of each function, which is given as its lines."""
    module = "".join(
        f"  define amdgpu_kernel void @f{i}() {{ ret void }}\n" for i in range(len(bodies))
    )
    text = f"--- |\n{module}...\n" + "".join(
        f"---\nname: f{i}\nmachineFunctionInfo:\n  isEntryFunction: true\nbody: |\n  "
        + "\n  ".join(lines)
        + "\n...\n"
        for i, lines in enumerate(bodies)
    )
    command = [LLC, "-x", "mir", "-mtriple=amdgcn-amd-amdhsa", f"-mcpu={arch}", "-o", "-"]
    return _run([*command, f"-run-pass={passes}"], text).split("\nbody:")[1:]


def _waits(mir):
    return re.findall(r"S_NOP \d+|S_WAITCNT_DEPCTR \d+|V_NOP|V_MOV_B32", mir)


def added_by_llvm(arch, kernels):
    """For each kernel's code, whether LLVM's hazard passes add a wait to it or strengthen one."""
    lines = list(dict.fromkeys(line for code in kernels for line in code if line[-1] != ":"))
    translated = _translate(lines, arch)
    bodies = [list(_blocks(code, translated)) for code in kernels]
    after = run_llc(arch, "post-RA-hazard-rec,amdgpu-wait-sgpr-hazards", bodies)
    return [
        _waits("\n".join(before)) != _waits(mir) for before, mir in zip(bodies, after, strict=True)
    ]
