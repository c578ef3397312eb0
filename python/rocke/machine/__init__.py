"""Kernels written as real AMD instructions, with registers, waits and hazards left to passes."""

from rocke.machine._builder import Buffer, Builder, Register
from rocke.machine._kernel import PASSES, Kernel, parse, select

__all__ = ["PASSES", "Buffer", "Builder", "Kernel", "Register", "parse", "select"]
