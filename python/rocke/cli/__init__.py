"""Compile, run and check GPU kernels. With no GPU, they run on the emulator."""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module

import rocke
from rocke._files import as_utf8, shown
from rocke.cli.output import FAILED

# Each is a module of this package, with add_arguments(parser) and run(options) -> exit status.
# The first line of its docstring is its help.
COMMANDS = ("run", "compile", "asm", "inspect", "bench", "tune", "atoms", "doctor", "selftest")

INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command. The status is 0 for success, 1 for failure and 2 for bad usage."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # the locale may lack a letter of a file's name
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say(f"warning: {message}")
            try:
                options = _parser().parse_args(argv)
                return int(options.run(options))
            finally:
                sys.stdout.flush()
    except BrokenPipeError:
        # The reader has all that it wants. Python's own last flush must not complain either.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except KeyboardInterrupt:
        _say("interrupted")
        return INTERRUPTED
    except Exception as error:
        if os.environ.get("ROCKE_TRACEBACK"):
            raise
        _say(f"error: {_explain(error)}")
        return FAILED


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="rocke", description=__doc__)
    parser.add_argument("--version", action="version", version=f"rocke {rocke.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in COMMANDS:
        module = import_module(f"{__name__}.{name}")
        about = module.__doc__ or ""
        command = commands.add_parser(name, help=about.partition("\n")[0], description=about)
        command.set_defaults(run=module.run, usage_error=command.error)
        module.add_arguments(command)
    return parser


def _explain(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return f"the host is out of memory ({error}). Try a smaller problem."
    if isinstance(error, ImportError):
        return f"{error}. Reinstall rocke, or in a checkout run `make`."
    if isinstance(error, OSError) and error.filename:
        return f"{shown(os.fsdecode(error.filename))}: {error.strerror}"
    if isinstance(error, (rocke.Error, ValueError, TypeError, OSError)):
        return str(error)
    return f"{error!r}. This is a fault in rocke; ROCKE_TRACEBACK=1 shows where."


def _say(message: str) -> None:
    print(f"rocke: {as_utf8(message)}", file=sys.stderr)
