"""What an AMD code object holds: arguments, registers, LDS, occupancy and instructions."""

import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from rocke import _native


@dataclass(frozen=True)
class KernelArgument:
    name: str
    value_kind: str
    offset: int
    size: int


@dataclass(frozen=True)
class ResourceInfo:
    vgpr_count: int  # AGPRs included
    agpr_count: int
    sgpr_count: int
    vgpr_spills: int
    sgpr_spills: int
    lds_bytes: int  # static
    scratch_bytes: int  # a lane
    wavefront_size: int
    max_flat_workgroup_size: int

    def as_dict(self) -> dict[str, int]:
        return asdict(self)


@dataclass(frozen=True)
class IsaStats:
    """Instructions by kind, each in exactly one, and by mnemonic."""

    mfma: int = 0
    wmma: int = 0
    valu: int = 0
    salu: int = 0
    ds_read: int = 0
    ds_write: int = 0
    ds_other: int = 0
    buffer_load: int = 0
    buffer_load_lds: int = 0
    buffer_store: int = 0
    global_load: int = 0
    global_load_lds: int = 0
    global_store: int = 0
    scratch_load: int = 0
    scratch_store: int = 0
    atomic: int = 0
    smem: int = 0
    s_waitcnt: int = 0
    s_wait_alu: int = 0
    s_barrier: int = 0
    s_nop: int = 0
    branch: int = 0
    hint: int = 0  # s_setprio, s_delay_alu and s_clause
    other: int = 0
    mnemonics: Mapping[str, int] = field(default_factory=dict)

    @property
    def total(self) -> int:
        return sum(self.mnemonics.values())

    @property
    def accvgpr_read(self) -> int:
        return self.mnemonics.get("v_accvgpr_read_b32", 0)

    @property
    def accvgpr_write(self) -> int:
        return self.mnemonics.get("v_accvgpr_write_b32", 0)

    def as_dict(self) -> dict[str, int]:
        return {kind: count for kind, count in vars(self).items() if kind != "mnemonics"}


@dataclass(frozen=True)
class Occupancy:
    """What a compute unit holds at once. On RDNA the unit is a workgroup processor."""

    workgroups: int
    waves_per_simd: float
    limit: str

    def __str__(self) -> str:
        return (
            f"{count_of(self.workgroups, 'workgroup')} a compute unit, "
            f"{count_of(self.waves_per_simd, 'wave')} a SIMD, limited by {self.limit}"
        )


@dataclass(frozen=True)
class MainLoop:
    address: int
    isa: IsaStats


@dataclass(frozen=True)
class UnsupportedInstruction:
    """An instruction that a wave may reach, and at which the emulator would stop."""

    address: int
    text: str
    reason: str

    def __str__(self) -> str:
        return f"{self.address:#x}: {self.text} ({self.reason})"


@dataclass(frozen=True)
class KernelAnalysis:
    name: str
    arguments: tuple[KernelArgument, ...]
    resources: ResourceInfo
    block: int  # the launch that `occupancy` assumes
    shared_bytes: int
    occupancy: Occupancy | None  # None for a GPU that the emulator lacks
    isa: IsaStats
    main_loop: MainLoop | None
    unsupported: tuple[UnsupportedInstruction, ...] | None  # None for a GPU that is not emulated


@dataclass(frozen=True)
class HsacoAnalysis:
    path: Path | None
    arch: str
    version: int  # of the code object format
    kernels: tuple[KernelAnalysis, ...]

    def kernel(self, name: str | None = None) -> KernelAnalysis:
        """The kernel with this name, or else the only one."""
        found = [kernel for kernel in self.kernels if name in (None, kernel.name)]
        if len(found) == 1:
            return found[0]
        names = ", ".join(repr(kernel.name) for kernel in self.kernels) or "none"
        problem = "name one with .kernel(name)" if name is None else f"{name!r} is not among them"
        raise ValueError(f"the code object's kernels are {names}; {problem}.")

    @property
    def isa(self) -> IsaStats:
        return self.kernel().isa

    @property
    def resources(self) -> ResourceInfo:
        return self.kernel().resources


def analyze_hsaco(
    hsaco_path: str | os.PathLike[str] | bytes | bytearray | memoryview,
    *,
    block: int | None = None,
    shared_bytes: int = 0,
) -> HsacoAnalysis:
    """Reads an HSACO from any compiler, given its path or its bytes.

    Occupancy is for `block` threads, by default the most that each kernel allows, and
    `shared_bytes` of dynamic LDS.
    """
    for name, size in (("block", block), ("shared_bytes", shared_bytes)):
        if size is not None and not 0 <= size < 2**32:
            raise ValueError(f"{name} takes a size from 0 to 2**32 - 1, but was given {size}.")
    if isinstance(hsaco_path, (bytes, bytearray, memoryview)):
        path, contents = None, bytes(hsaco_path)
    else:
        path = Path(hsaco_path)
        contents = path.read_bytes()
    report = json.loads(_native.inspect_code_object(contents, block, shared_bytes))
    kernels = tuple(_kernel(kernel) for kernel in report["kernels"])
    return HsacoAnalysis(path, report["arch"], report["version"], kernels)


def count_of(count: float, noun: str) -> str:
    return f"{count:g} {noun}{'' if count == 1 else 's'}"


def _kernel(report: dict[str, Any]) -> KernelAnalysis:
    occupancy, loop, refused = report["occupancy"], report["main_loop"], report["unsupported"]
    return KernelAnalysis(
        name=report["name"],
        arguments=tuple(KernelArgument(**argument) for argument in report["arguments"]),
        resources=ResourceInfo(**report["resources"]),
        block=report["block"],
        shared_bytes=report["shared_bytes"],
        occupancy=occupancy and Occupancy(**occupancy),
        isa=IsaStats(**report["isa"]),
        main_loop=loop and MainLoop(loop["address"], IsaStats(**loop["isa"])),
        unsupported=(
            None if refused is None else tuple(UnsupportedInstruction(**each) for each in refused)
        ),
    )
