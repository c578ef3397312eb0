"""From a kernel to a binary, in this process."""

import time
from dataclasses import dataclass, field

from rocke import _native
from rocke._lazy import cached_property
from rocke._native import KernelDef
from rocke.core.lower_llvm import current, lower_kernel_to_llvm

CODE_GENERATORS = ("llvm", "direct")


@dataclass(frozen=True)
class KernelArtifact:
    """A compiled kernel."""

    kernel: KernelDef
    arch: str
    hsaco: bytes = field(repr=False)  # for sm_90a, PTX text
    llvm_text: str = field(repr=False)  # empty from the direct code generator
    timings: dict[str, float]  # milliseconds in each stage, and their "total"
    codegen: str = "llvm"
    compiler: str | None = "builtin"

    @property
    def hsaco_bytes(self) -> int:
        return len(self.hsaco)

    @property
    def kernel_name(self) -> str:
        """The name to look up in the loaded module."""
        return self.kernel.symbol

    @cached_property
    def ir_text(self) -> str:
        return print_ir(self.kernel)

    @cached_property
    def assembly(self) -> str:
        if self.codegen == "direct":
            return _native.direct_assembly(self.kernel, self.arch)
        if self.compiler != "builtin":
            raise ValueError("comgr gives no assembly. `rocke inspect` reads its code object.")
        return _native.llvm_to_assembly(self.llvm_text, self.arch)


@dataclass(frozen=True)
class PassStats:
    constants_folded: int = 0
    common_subexpressions: int = 0
    dead_ops_removed: int = 0


def compile_kernel(
    kernel: KernelDef,
    *,
    arch: str | None = None,
    codegen: str = "llvm",
    compiler: str | None = None,
    backend: str | None = None,
    cache: bool = True,
    isa: str | None = None,
    capture_ir_text: bool = True,
    optimize_ir: bool = True,
) -> KernelArtifact:
    """Compiles for `arch`: by default the target that the kernel was built for, else gfx950.

    compiler: "builtin" or "comgr"; by default ROCKE_COMPILER, else the first.
    backend: the engine that writes the LLVM IR, as for lower_kernel_to_llvm.
    cache: whether to read and write the kernel cache.
    isa: the target as comgr names it, "amdgcn-amd-amdhsa--gfx942", where `arch` is not given.

    The last two keywords are rocKE's and change nothing: the passes always run, on a copy, and
    `ir_text` is printed when it is first read.
    """
    if codegen not in CODE_GENERATORS:
        raise ValueError(f"codegen is {codegen!r}, but must be llvm or direct.")
    arch = _native.arch_for(
        current(kernel), arch or (isa or "").removeprefix("amdgcn-amd-amdhsa--")
    )
    start = time.perf_counter()
    if codegen == "direct":
        if compiler is not None:
            raise ValueError("the direct code generator uses no compiler. Leave out compiler=.")
        llvm_text = ""
        hsaco, stages = _native.compile_direct(kernel, arch)
    else:
        compiler, _, flavor = _native.describe_compiler(compiler or "", arch)
        llvm_text = lower_kernel_to_llvm(kernel, arch=arch, llvm_flavor=flavor, backend=backend)
        lowering = time.perf_counter() - start
        hsaco, later = _native.compile_llvm(llvm_text, arch, compiler, bool(cache))
        stages = [("lower", lowering), *later]
    stages.append(("total", time.perf_counter() - start))
    timings = {stage: 1e3 * seconds for stage, seconds in stages}
    return KernelArtifact(kernel, arch, hsaco, llvm_text, timings, codegen, compiler)


def print_ir(kernel: KernelDef) -> str:
    """The kernel's text form, which `parse_ir` reads."""
    return str(current(kernel))


def parse_ir(text: str) -> KernelDef:
    """A verified kernel from its text form."""
    return _native.parse_ir(text)


def optimize_kernel(kernel: KernelDef, *, max_iter: int = 3) -> PassStats:
    """Runs the passes of lowering on the kernel, in place. They need one round; 0 runs none."""
    return PassStats(*_native.run_passes(current(kernel))) if max_iter > 0 else PassStats()
