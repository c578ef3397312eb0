"""Turn AMD assembly or machine IR into an HSACO. No GPU is needed.

Assembly comes out exactly as written. Machine IR, which starts with `kernel NAME`, goes through
passes that allocate its registers, schedule it and add its waits.
"""

import argparse
import re
import sys
from pathlib import Path

import rocke
from rocke import _native, machine
from rocke._files import shown
from rocke.cli import flags, output

_MAX_BYTES = 64 << 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="or - for stdin")
    flags.add_arch(parser)
    chosen = parser.add_mutually_exclusive_group()
    chosen.add_argument(
        "--passes",
        type=_passes,
        help=f"with commas between: {', '.join(machine.PASSES)} "
        "(default: all but rotate, spill, layout and pair)",
    )
    chosen.add_argument(
        "--verbatim",
        dest="passes",
        action="store_const",
        const=[],
        help="run no pass: emit exactly what was written",
    )
    parser.add_argument(
        "--emit",
        choices=("ir", "asm", "binary"),
        default="binary",
        type=str.lower,
        help="machine IR after the passes, assembly, or the HSACO (default: binary)",
    )
    output.add_destination(parser)


def run(options: argparse.Namespace) -> int:
    output.check_destination(options)
    text = _read(options.file)
    try:
        if options.emit == "binary":
            emitted: str | bytes = rocke.assemble(text, options.arch, passes=options.passes)
        else:
            kernel = machine.parse(text, options.arch)
            ir = options.emit == "ir"
            emitted = str(kernel.after(options.passes)) if ir else kernel.assembly(options.passes)
    except rocke.CompileError as error:
        raise rocke.CompileError(f"{shown(options.file)}: {error}") from None
    name = machine.parse(text, options.arch).name if _native.is_machine_ir(text) else options.file
    output.deliver(options, name, emitted)
    return 0


def _passes(text: str) -> list[str]:
    names = [name.strip().lower() for name in text.split(",") if name.strip()]
    for name in names:
        if name not in machine.PASSES:
            raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(machine.PASSES)}")
    return names


def _read(name: str) -> str:
    try:
        with sys.stdin.buffer if name == "-" else Path(name).open("rb") as file:
            contents = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise OSError(f"cannot read {shown(name)}: {error.strerror}") from None
    if len(contents) > _MAX_BYTES:
        raise ValueError(f"{shown(name)} is over {_MAX_BYTES >> 20} MiB, which is the limit.")
    if b"\0" in contents:
        raise ValueError(f"{shown(name)} is not text. To read an HSACO, use `rocke inspect`.")
    text = contents.decode("utf-8-sig", errors="replace")
    if not text.strip():
        raise ValueError(f"{shown(name)} is empty.")
    if re.match(r'\s*kernel ".*" (arch|block)=', text):
        raise ValueError(
            f"{shown(name)} is rocke's IR, not machine IR. "
            "`rocke compile --emit machine` gives that."
        )
    return text
