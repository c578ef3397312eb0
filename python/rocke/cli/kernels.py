"""A user's kernel in place of an op: `rocke tune kernel FILE.py:NAME --problem TEXT`."""

import argparse
import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rocke._files import shown

if TYPE_CHECKING:
    from rocke.lang import Kernel
    from rocke.tuning._kernels import KernelCall

NAME = "kernel"
ABOUT = "A kernel of your own, written with rocke.lang."
_MODULE = "rocke_kernels"  # not __main__, so that the file's own demonstration does not run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kernel", metavar="FILE.py:NAME", help="the file is run, to define it")
    parser.add_argument(
        "--problem",
        action="append",
        default=[],
        metavar="TEXT",
        help="its arguments, as in 'x=f32[4096] out=f32[4096] scale=2'. Floats are random, and "
        "integers zero.",
    )
    parser.add_argument("--config", metavar="TEXT", help="constants, as in 'BLOCK=256 WAVES=4'")


def is_for_kernel(parser: argparse.ArgumentParser) -> bool:
    return parser.description == ABOUT


def load(options: argparse.Namespace) -> "Kernel[Any]":
    from rocke.lang import Kernel

    file, _, name = options.kernel.rpartition(":")
    spec = spec_from_file_location(_MODULE, file) if file.endswith(".py") else None
    if spec is None or spec.loader is None:
        options.usage_error(f"a kernel is named as FILE.py:NAME, not {options.kernel!r}")
        raise AssertionError
    module = sys.modules[_MODULE] = module_from_spec(spec)
    sys.path.insert(0, str(Path(file).resolve().parent))  # as `python FILE.py` would
    try:
        spec.loader.exec_module(module)
    except OSError:
        raise
    except Exception as error:
        raise ValueError(f"running {shown(file)} failed: {error!r}") from error
    found = {key: each for key, each in vars(module).items() if isinstance(each, Kernel)}
    if name not in found:
        raise ValueError(
            f"{shown(file)} has no kernel {name}. It has: {', '.join(found) or 'none'}."
        )
    return found[name]


def problem_texts(options: argparse.Namespace, several: bool) -> list[str]:
    if not options.problem or (len(options.problem) > 1 and not several):
        options.usage_error(f"give {'at least' if several else 'exactly'} one --problem")
    return list(options.problem)


def with_defaults(kernel: "Kernel[Any]", problem: str) -> str:
    """A program has the defaults of its constants, but only Python has those of its scalars."""
    named = {word.partition("=")[0] for word in problem.split()}
    missing = {k: v for k, v in kernel._scalar_defaults.items() if k not in named}
    words = (f"{k}={int(v) if isinstance(v, bool) else v}" for k, v in missing.items())
    return " ".join([problem, *words])


def calls(options: argparse.Namespace, several: bool = True) -> "list[KernelCall]":
    from rocke.tuning._kernels import KernelCall

    texts = problem_texts(options, several)
    kernel = load(options)
    texts = [with_defaults(kernel, text) for text in texts]
    return [KernelCall.of_text(kernel.operation, text, options.config) for text in texts]
