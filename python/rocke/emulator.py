"""The emulator with options of your choice, its findings, and an assembler to feed it."""

import operator
import sys
from collections.abc import Iterable

from rocke import _native, devices, machine
from rocke._native import Device, emulated_arches
from rocke.errors import Error

__all__ = ["KernelFault", "KernelWarning", "assemble", "emulated_arches", "open_emulator"]

_QUIET_SECONDS = 2.0


class KernelFault(Error):
    """An emulated kernel did something wrong.

    `kind` is "out-of-bounds", "missing-wait", "race", "hazard", "uninitialized", "deadlock",
    "unsupported" or "assertion".
    """

    def __init__(self, message: str, kind: str) -> None:
        super().__init__(message)
        self.kind = kind

    def __reduce__(self) -> tuple[type["KernelFault"], tuple[str, str]]:
        return type(self), (str(self), self.kind)


class KernelWarning(RuntimeWarning):
    """A finding that did not stop the launch.

    `kind` is as in KernelFault. `count` is how often a wave executed an instruction with it.
    """

    def __init__(self, message: str, kind: str, count: int) -> None:
        super().__init__(message)
        self.kind = kind
        self.count = count

    def __reduce__(self) -> tuple[type["KernelWarning"], tuple[str, str, int]]:
        return type(self), (str(self), self.kind, self.count)


def open_emulator(
    arch: str,
    *,
    sanitize: bool = True,
    seed: int | None = None,
    exact: bool = False,
    max_instructions: int | None = None,
    threads: int | None = None,
    check_scalar_offset: bool | None = None,
    strict: bool | None = None,
    warn: str | Iterable[str] = (),
    compute_units: int | None = None,
) -> Device:
    """A new emulated device. With the defaults it is like rocke.device("emu:" + arch).

    sanitize: check waits, races, wait states and undefined values. Bounds are always checked.
    seed: run waves and workgroups in a random order, which repeats on one thread.
    exact: round matrix products as gfx942 does, slowly.
    max_instructions: a launch that executes more is a "deadlock" fault.
    threads: by default one a core, or one in all when there is a seed.
    check_scalar_offset: count the scalar offset in a buffer's bounds check. CDNA does by default.
    strict: make faults even of the hazards that AMD's own kernels have. By default they are
        warnings, unless ROCKE_STRICT is 1.
    warn: kinds of finding, or "all", that give a KernelWarning and let the launch go on.
    compute_units: from 1 to 4096; by default as many as the card has, or the GPU's largest.
    """
    if isinstance(warn, str):
        warn = [warn]
    if not isinstance(warn, Iterable):
        raise TypeError(f'warn takes kinds of finding, or "all", but was given {warn!r}.')
    units = _native.MOST_COMPUTE_UNITS
    return _native.open_emulator(
        _text("arch", arch),
        _flag("sanitize", sanitize),
        None if seed is None else _count("seed", seed, 0, 2**64 - 1),
        _flag("exact", exact),
        0
        if max_instructions is None
        else _count("max_instructions", max_instructions, 1, 2**64 - 1),
        0 if threads is None else _count("threads", threads, 1, 4095),
        None if check_scalar_offset is None else _flag("check_scalar_offset", check_scalar_offset),
        None if strict is None else _flag("strict", strict),
        [_text("a kind in warn", kind) for kind in warn],
        0 if compute_units is None else _count("compute_units", compute_units, 1, units),
    )


def assemble(text: str, arch: str, *, passes: Iterable[str] | None = None) -> bytes:
    """The HSACO of AMD assembly in LLVM's syntax, or of a kernel in the machine IR.

    Assembly comes out exactly as written, with no wait or s_nop added. Machine IR, which starts
    with `kernel NAME`, goes through `passes`: by default the usual ones, and with () none.
    """
    if _native.is_machine_ir(_text("the assembly", text)):
        return machine.parse(text, arch).compile(passes)
    if passes is not None and list(passes):
        raise ValueError("passes run only on machine IR, which starts with `kernel NAME`.")
    return _native.assemble(text, _text("arch", arch))


def _flag(name: str, value: object) -> bool:
    if value not in (False, True):
        raise TypeError(f"{name} is True or False, not {value!r}.")
    return bool(value)


def _text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a str, but was given a {type(value).__name__}.")
    return value


def _count(name: str, value: int, least: int, most: int) -> int:
    try:
        count = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} takes an integer or None, but was given {value!r}.") from None
    if not least <= count <= most:
        raise ValueError(f"{name} takes {least} to {most}, or None, but was given {count}.")
    return count


def _warn(message: bytes, kind: str, count: int) -> None:
    # The message may quote the bytes of a damaged file.
    devices.warn(KernelWarning(message.decode(errors="backslashreplace"), kind, count))


def _show_progress(
    kernel: str, done: int, workgroups: int, instructions: int, seconds: float, finished: bool
) -> None:
    """Keeps one line up to date on a terminal while a long launch runs."""
    if seconds < _QUIET_SECONDS or sys.stderr is None or not sys.stderr.isatty():
        return
    line = (
        f"emulating {kernel[:24]}: {done}/{workgroups} workgroups, "
        f"{instructions / 1e6:.0f}M instructions, {seconds:.0f} s"
    )
    print("\r\x1b[K" + ("" if finished else line), end="", file=sys.stderr, flush=True)
