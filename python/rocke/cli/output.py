"""What commands print and write."""

import argparse
import json
import math
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from rocke._files import as_utf8, replace_file, shown
from rocke.cli import flags
from rocke.devices import Device

FAILED = 1  # a command's exit status


def to_json(report: Any) -> str:
    """Strict JSON, in which a number that is not finite is null."""

    def finite(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: finite(item) for key, item in value.items()}
        if isinstance(value, (list, tuple)):
            return [finite(item) for item in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps(finite(report), indent=2)


def print_rows(rows: Iterable[tuple[str, str]]) -> None:
    """Labels in one column and values, which may have several lines, in another."""
    table = list(rows)
    width = max(len(label) for label, _ in table) + 2
    for label, value in table:
        print(label.ljust(width) + as_utf8(value).replace("\n", "\n" + " " * width))


def describe(device: Device) -> str:
    if device.emulated:
        return f"{device.name} (emulated on the CPU)"
    return f"{device.name} ({device.product}, {device.arch}, {device.compute_units} compute units)"


def write_file(path: Path, contents: bytes) -> None:
    """Replaces `path` whole or not at all."""
    try:
        replace_file(path, contents)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise OSError(f"cannot write {shown(path)}: {error.strerror}") from None


def add_destination(parser: argparse.ArgumentParser) -> None:
    """The flags of a command that makes one file."""
    parser.add_argument("-o", "--output", metavar="FILE", default="-", help="default: stdout")
    flags.add_json(parser)


def check_destination(options: argparse.Namespace) -> None:
    if options.output == "-" and options.json:
        options.usage_error("--json reports on a file that was written, so it needs -o FILE")


def deliver(options: argparse.Namespace, kernel: str, emitted: str | bytes) -> None:
    """Writes a kernel where the flags say, and reports on it."""
    contents = emitted.encode() if isinstance(emitted, str) else emitted
    if options.output == "-":
        if b"\0" in contents and sys.stdout.isatty():
            options.usage_error("a binary would garble the terminal; use -o FILE or --emit asm")
        sys.stdout.buffer.write(contents)
        return
    write_file(Path(options.output), contents)
    if options.json:
        report = {"kernel": kernel, "arch": options.arch, "emit": options.emit}
        print(to_json({**report, "file": options.output, "bytes": len(contents)}))
    else:
        about = f"{shown(kernel)} for {options.arch}, {len(contents)} bytes"
        print(f"wrote {shown(options.output)}: {about}", file=sys.stderr)
