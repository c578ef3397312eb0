"""Report on an AMD code object (HSACO) from any compiler."""

import argparse
import textwrap
from dataclasses import asdict
from pathlib import Path

from rocke._files import shown
from rocke.analysis import IsaStats, KernelAnalysis, analyze_hsaco, count_of
from rocke.cli import flags, output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE")
    parser.add_argument("--kernel", metavar="NAME", help="report on this kernel only")
    parser.add_argument(
        "--block",
        type=flags.size,
        metavar="THREADS",
        help="of a workgroup, for occupancy (default: the most that the kernel allows)",
    )
    parser.add_argument(
        "--shared-bytes",
        type=flags.size,
        default=0,
        metavar="BYTES",
        help="of dynamic LDS, for occupancy; all of a Triton kernel's LDS is dynamic",
    )
    flags.add_json(parser)


def run(options: argparse.Namespace) -> int:
    try:
        found = analyze_hsaco(options.file, block=options.block, shared_bytes=options.shared_bytes)
        kernels = found.kernels if options.kernel is None else (found.kernel(options.kernel),)
    except OSError as error:
        raise OSError(f"cannot read {shown(options.file)}: {error.strerror}") from None
    except ValueError as error:
        raise ValueError(f"{shown(options.file)}: {error}") from None

    if options.json:
        report = {"file": str(options.file), "arch": found.arch, "version": found.version}
        print(output.to_json({**report, "kernels": [asdict(kernel) for kernel in kernels]}))
        return 0
    about = f"{found.arch}, code object v{found.version}, {count_of(len(found.kernels), 'kernel')}"
    print(f"{shown(options.file)}: {about}")
    for kernel in kernels:
        print()
        output.print_rows(_rows(kernel, found.arch))
    return 0


def _rows(kernel: KernelAnalysis, arch: str) -> list[tuple[str, str]]:
    uses = kernel.resources
    explicit = [item for item in kernel.arguments if not item.value_kind.startswith("hidden_")]
    arguments = [
        _shown(f"{item.offset:>3}: {item.size} bytes, {item.value_kind} {item.name}".rstrip())
        for item in explicit
    ]
    if hidden := len(kernel.arguments) - len(explicit):
        arguments.append(f"and {hidden} hidden")
    agprs = f" ({uses.agpr_count} of them AGPRs)" if uses.agpr_count else ""
    launch = f"with blocks of {kernel.block} and {kernel.shared_bytes} bytes of dynamic LDS"
    occupancy = f"{kernel.occupancy}\n{launch}" if kernel.occupancy else f"not known for {arch}"
    loop = kernel.main_loop
    return [
        ("kernel", _shown(kernel.name)),
        ("arguments", "\n".join(arguments) or "none"),
        ("block", f"up to {uses.max_flat_workgroup_size}, in waves of {uses.wavefront_size}"),
        ("registers", f"{uses.vgpr_count} VGPRs{agprs}, {uses.sgpr_count} SGPRs"),
        ("spills", f"{uses.vgpr_spills} VGPRs, {uses.sgpr_spills} SGPRs"),
        ("scratch", f"{uses.scratch_bytes} bytes a lane"),
        ("LDS", f"{uses.lds_bytes} bytes"),
        ("occupancy", occupancy),
        ("code", _mix(kernel.isa, "")),
        ("main loop", _mix(loop.isa, f" at {loop.address:#x}") if loop else "none"),
        ("emulator", _unsupported(kernel, arch)),
    ]


def _unsupported(kernel: KernelAnalysis, arch: str) -> str:
    if kernel.unsupported is None:
        return f"does not have {arch}"
    if not kernel.unsupported:
        return "has every instruction"
    firsts = {(each.text.split()[0], each.reason): each for each in reversed(kernel.unsupported)}
    lines = [str(each) for each in sorted(firsts.values(), key=lambda each: each.address)]
    total = count_of(len(kernel.unsupported), "instruction")
    return "\n".join([f"cannot run {total}; the first of each kind:", *lines])


def _mix(isa: IsaStats, place: str) -> str:
    largest_first = sorted(isa.as_dict().items(), key=lambda item: -item[1])
    kinds = ", ".join(f"{kind}={count}" for kind, count in largest_first if count)
    return f"{count_of(isa.total, 'instruction')}{place}\n{textwrap.fill(kinds, 80)}"


def _shown(name: str) -> str:
    """A name from the file must not steer the terminal."""
    return name if name.isprintable() else ascii(name)
