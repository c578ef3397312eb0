"""Compile an op's kernel for a target. No GPU is needed."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import rocke
from rocke.cli import families, flags, output

# What --emit offers: each takes a KernelDef and a target.
_FORMS: dict[str, Callable[[Any, str], str | bytes]] = {
    "ir": lambda kernel, arch: rocke.print_ir(kernel),
    "ll": lambda kernel, arch: rocke.lower_kernel_to_llvm(kernel, arch=arch),
    "asm": lambda kernel, arch: rocke.compile_kernel(kernel, arch=arch).assembly,
    "binary": lambda kernel, arch: rocke.compile_kernel(kernel, arch=arch).hsaco,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def add_common(op: argparse.ArgumentParser) -> None:
        flags.add_arch(op)
        op.add_argument(
            "--emit",
            choices=_FORMS,
            default="binary",
            type=str.lower,
            help="rocke's IR, LLVM IR, assembly, or the HSACO or PTX (default: binary)",
        )
        op.add_argument("-o", "--output", metavar="FILE", default="-", help="default: stdout")
        flags.add_json(op)

    families.add_op_parsers(parser, add_common)


def run(options: argparse.Namespace) -> int:
    to_stdout = options.output == "-"
    if to_stdout and options.json:
        options.usage_error("--json reports on a file that was written, so it needs -o FILE")
    kernel = families.problem(options).kernel(options.arch)
    emitted = _FORMS[options.emit](kernel, options.arch)
    contents = emitted.encode() if isinstance(emitted, str) else emitted

    if to_stdout:
        if b"\0" in contents and sys.stdout.isatty():
            options.usage_error("a binary would garble the terminal; use -o FILE or --emit asm")
        sys.stdout.buffer.write(contents)
        return 0
    output.write_file(Path(options.output), contents)
    if options.json:
        report = {"kernel": kernel.name, "arch": options.arch, "emit": options.emit}
        print(output.to_json({**report, "file": options.output, "bytes": len(contents)}))
    else:
        about = f"{kernel.name} for {options.arch}, {len(contents)} bytes"
        print(f"wrote {options.output}: {about}", file=sys.stderr)
    return 0
