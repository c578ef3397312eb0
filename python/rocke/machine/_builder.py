"""Writes a machine kernel from Python, one statement of the text form at a time."""

import inspect
import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial

from rocke import _native
from rocke.core.arch import ArchTarget

_MNEMONICS = ("s_", "v_", "ds_", "buffer_", "tbuffer_", "global_", "flat_", "scratch_")


@dataclass(frozen=True)
class Register:
    """Consecutive dwords of a virtual register. Index or slice it; `-r` and `abs(r)` modify it."""

    name: str
    first: int
    length: int
    form: str = "{}"

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, key: int | slice) -> "Register":
        dwords = range(self.first, self.first + self.length)[key]
        if isinstance(dwords, int):
            return replace(self, first=dwords, length=1)
        if dwords.step != 1 or not dwords:
            raise IndexError(f"a slice of {self} must be one or more consecutive dwords.")
        return replace(self, first=dwords.start, length=len(dwords))

    def __neg__(self) -> "Register":
        return replace(self, form=self.form[1:] if self.form[0] == "-" else "-" + self.form)

    def __abs__(self) -> "Register":
        return replace(self, form="|{}|")

    def __str__(self) -> str:
        return self.form.format(f"%{self.name}[{self.first}:{self.first + self.length - 1}]")


@dataclass(frozen=True)
class Buffer:
    """An address in an LDS buffer. Add an integer to move it."""

    name: str
    offset: int = 0

    def __add__(self, offset: int) -> "Buffer":
        return replace(self, offset=self.offset + offset)

    def __str__(self) -> str:
        return f"@{self.name}{self.offset:+}"


# A str is assembly's own spelling, such as "off", "vcc" or "v[4:7]".
Operand = Register | Buffer | int | float | str


class Builder:
    """Every mnemonic is a method, and a helper is a plain function that takes the builder.

        k.buffer_load_dwordx4(data, offset, descriptor, 0, offen=True, offset=16, stage=0)

    Keywords are modifiers: True is a flag and a list is written in brackets. `buffer=` names the
    LDS buffer that an access touches, and `stage=` is for software pipelining. What the target
    does not take raises CompileError at once.
    """

    def __init__(
        self,
        name: str,
        arch: str,
        *,
        block_size: int = 256,
        vgpr_budget: int | None = None,
        sgpr_budget: int | None = None,
    ) -> None:
        self._parser = _native.MachineParser(arch)
        self._numbers = itertools.count()
        self._names: set[str] = set()
        self.wave_size = ArchTarget.from_gfx(arch).wave_size
        self._say(f"kernel {name}")
        self._say(f"block_size {block_size}")
        for setting, budget in (("vgpr_budget", vgpr_budget), ("sgpr_budget", sgpr_budget)):
            if budget is not None:
                self._say(f"{setting} {budget}")

    def kernel(self) -> _native.MachineKernel:
        """What has been written so far, ending with s_endpgm."""
        return self._parser.kernel()

    def vgpr(self, length: int = 1, name: str = "v", pin: str | None = None) -> Register:
        """A new register; `pin` is a physical one such as "v[4:7]"."""
        return self._declare("vgpr", length, name, pin)

    def agpr(self, length: int = 1, name: str = "a", pin: str | None = None) -> Register:
        return self._declare("agpr", length, name, pin)

    def sgpr(self, length: int = 1, name: str = "s", pin: str | None = None) -> Register:
        return self._declare("sgpr", length, name, pin)

    def mask(self, name: str = "mask") -> Register:
        """SGPRs with a bit for each lane."""
        return self.sgpr(self.wave_size // 32, name)

    def lds(self, name: str, size: int, align: int = 16) -> Buffer:
        """A buffer of `size` bytes."""
        self._say(f"lds @{name} {size} align {align}")
        return Buffer(name)

    def param(self, name: str, kind: str | int = "pointer") -> Register:
        """Adds a parameter ("pointer", a type such as "i32", or a number of bytes) and loads it."""
        self._say(f"param {name} {kind}")
        value = self.sgpr(self._parser.last_parameter_length(), name)
        self._say(f"argument {value}, {name}")
        return value

    def thread_id(self, axis: str = "x") -> Register:
        return self._input("thread_id", self.vgpr(name="thread"), axis)

    def block_id(self, axis: str = "x") -> Register:
        return self._input("block_id", self.sgpr(name="block"), axis)

    def grid_size(self, axis: str = "x") -> Register:
        return self._input("grid_size", self.sgpr(name="grid"), axis)

    def op(self, mnemonic: str, *operands: Operand, **modifiers: object) -> None:
        """Any instruction or pseudo-instruction."""
        words = [mnemonic, ", ".join(map(str, operands))]
        stage = modifiers.pop("stage", None)
        for key, value in (*modifiers.items(), ("stage", stage)):
            if value is None or value is False:
                continue
            shown = str(list(value)).replace(" ", "") if isinstance(value, list | tuple) else value
            words.append(key if value is True else f"{'in' if key == 'buffer' else key}:{shown}")
        self._say(" ".join(words))

    def __getattr__(self, mnemonic: str) -> Callable[..., None]:
        if not mnemonic.startswith(_MNEMONICS):
            raise AttributeError(f"a Builder has no method or instruction {mnemonic!r}.")
        return partial(self.op, mnemonic)

    def copy(self, to: Register | str, source: Operand, *, stage: int | None = None) -> None:
        """A move of any length between any files, which the allocator makes free if it can."""
        self.op("copy", to, source, stage=stage)

    def barrier(self, buffer: Buffer | None = None, *, stage: int | None = None) -> None:
        """After it, all waves see what was written to `buffer`, or with none to any memory."""
        self.op("barrier", buffer=buffer, stage=stage)

    def fence(self) -> None:
        """The scheduler moves nothing across this."""
        self._say("fence")

    def interleave(self, *groups: tuple[str, int]) -> None:
        """Orders what follows, up to the next fence: interleave(("matrix", 2), ("lds", 1))."""
        self.op("interleave", *(f"{unit}:{count}" for unit, count in groups))

    def label(self, name: str) -> None:
        """Places the label that branches name as ".NAME"."""
        self._say(f".{name}:")

    @contextmanager
    def loop(self, lower: Operand, upper: Operand, step: Operand = 1) -> Iterator[Register]:
        """for index in range(lower, upper, step), with the index in an SGPR."""
        index = self.sgpr(name="i")
        with self._block(f"for {index}, {lower}, {upper}, {step}"):
            yield index

    def when(self, condition: Register | str) -> AbstractContextManager[None]:
        """Runs the body if "scc" is set, or in the lanes of a mask."""
        return self._block(f"if {condition}")

    def otherwise(self) -> None:
        """Inside a `when`: what follows runs where its condition does not hold."""
        self._say("} else {")

    @contextmanager
    def _block(self, header: str) -> Iterator[None]:
        self._say(header + " {")
        yield
        self._say("}")

    def _declare(self, file: str, length: int, name: str, pin: str | None) -> Register:
        unique = name
        while unique in self._names:
            unique = f"{name}_{next(self._numbers)}"
        self._names.add(unique)
        self._say(f"{file} %{unique}[{length}]" + (f" = {pin}" if pin else ""))
        return Register(unique, 0, length)

    def _input(self, what: str, register: Register, axis: str) -> Register:
        self._say(f"{what} {register}, {axis}")
        return register

    def _say(self, statement: str) -> None:
        if ";" in statement or "//" in statement or "\n" in statement:
            raise ValueError(f"{statement!r} would hold a comment or a second line.")
        frame = inspect.currentframe()
        while frame is not None and frame.f_globals.get("__name__") in (__name__, "contextlib"):
            frame = frame.f_back
        self._parser.read(statement, 0 if frame is None else frame.f_lineno)
