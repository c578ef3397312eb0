"""Loops and branches, written as `with` blocks."""

from collections.abc import Callable, Sequence
from typing import Any

from rocke.core._builder import Builder, Operand
from rocke.core._values import Value
from rocke.core.types import Type

Carried = Sequence[Operand | tuple[str, Operand]]


class Flow:
    """A loop or branch. `results` holds its values once its last block has ended."""

    def __init__(
        self,
        builder: "ControlFlow",
        name: str,
        operands: list[Value],
        yields: Sequence[Sequence[Type]],
    ) -> None:
        self._builder = builder
        self._name = name
        self._operands = operands
        self._yields = [list(types) for types in yields]  # of each region
        self._written = 0
        self._results: list[Value] | None = None

    @property
    def results(self) -> list[Value]:
        if self._results is None:
            raise ValueError("a loop or branch has results only after its last `with` block.")
        return list(self._results)

    def _open(self, index: int) -> list[Value]:
        b = self._builder
        if index != self._written or any(flow is self for flow in b._flows):
            raise ValueError("the blocks of a loop or branch are entered once each, in order.")
        if index == 0:
            b._writer().begin(self._name, [each.native for each in self._operands])
        b._closed = ""
        b._flows.append(self)
        return list(map(b._wrap, b.engine().open_region()))

    def _end_with(self, given: Sequence[Operand]) -> None:
        b, wanted = self._builder, self._yields[self._written]
        likes = [*wanted, *[None] * len(given)]
        values = [b.operand(each, like) for each, like in zip(given, likes)]
        if [each.type for each in values] != wanted:
            raise TypeError(
                f"this block must end with scf_yield of ({', '.join(map(str, wanted))}), "
                f"not ({', '.join(str(each.type) for each in values)})."
            )
        b._writer().close_region([each.native for each in values])
        b._closed = "scf_yield has ended the block"
        self._written += 1

    def _close(self, index: int) -> None:
        b = self._builder
        if self._written == index:
            self._end_with(())
        b._flows.pop()
        b._closed = "the loop or branch needs its second block first"
        if self._written == len(self._yields):
            self._results = list(map(b._wrap, b.engine().end()))
            b._closed = ""


class Block:
    """One region of a loop or branch. Entering it gives the values that a loop carries."""

    def __init__(self, flow: Flow, index: int) -> None:
        self._flow = flow
        self._index = index

    def __enter__(self) -> list[Value]:
        return self._flow._open(self._index)

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is None:
            self._flow._close(self._index)


class For(Flow):
    def __enter__(self) -> Any:
        """The index; with carried values, the index and a list of them."""
        index, *carried = self._open(0)
        return (index, carried) if carried else index

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is None:
            self._close(0)


class If(Flow):
    def __enter__(self) -> "If":
        self._open(0)
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is None:
            self._close(0)
            with Block(self, 1):
                pass


class TwoBlocks(Flow):
    def __enter__(self) -> tuple[Block, Block]:
        return Block(self, 0), Block(self, 1)

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is None:
            for index in range(self._written, 2):
                with Block(self, index):
                    pass


class ControlFlow(Builder):
    def __init__(
        self, kernel_name: str, *, arch: str | None = None, capture_loc: bool | None = None
    ) -> None:
        super().__init__(kernel_name, arch=arch, capture_loc=capture_loc)
        self._flows: list[Flow] = []

    def _carried(self, given: Carried) -> list[Value]:
        return [self.operand(each[1] if isinstance(each, tuple) else each) for each in given]

    def scf_for(self, lower: Operand, upper: Operand, step: Operand, iv_name: str = "") -> For:
        """`with b.scf_for(0, n, 1) as i:`. The step is positive."""
        return self.scf_for_iter(lower, upper, step, ())

    def scf_for_iter(
        self,
        lower: Operand,
        upper: Operand,
        step: Operand,
        iter_args: Carried,
        iv_name: str = "",
        unroll: bool = False,
        elide_trailing_barrier: bool = True,
    ) -> For:
        """A loop that carries values, each given alone or as (name, value).

        `with loop as (i, [x, y]):` ends with `scf_yield` of their next values, and `loop.results`
        holds the last. No barrier is ever elided.
        """
        if unroll:
            raise ValueError("rocke cannot honour unroll=True. Write a Python loop instead.")
        like = next((x.type for x in (lower, upper, step) if isinstance(x, Value)), None)
        bounds = [self.operand(each, like) for each in (lower, upper, step)]
        carried = self._carried(iter_args)
        return For(self, "for", bounds + carried, [[each.type for each in carried]])

    def scf_while(self, iter_args: Carried) -> TwoBlocks:
        """`with loop as (test, body):`. `test` yields an i1, and `body` the next values."""
        carried = self._carried(iter_args)
        return TwoBlocks(self, "while", carried, [[Type("i1")], [each.type for each in carried]])

    def scf_if(self, cond: Operand) -> If:
        """`with b.scf_if(i < n):`"""
        return If(self, "if", [self.operand(cond)], [(), ()])

    def scf_if_else(self, cond: Operand, result_types: Sequence[Type] = ()) -> TwoBlocks:
        """`with branch as (then, otherwise):`. Each block yields values of `result_types`."""
        return TwoBlocks(self, "if", [self.operand(cond)], [result_types, result_types])

    def scf_yield(self, *values: Operand) -> None:
        """Ends the current block of a loop or branch."""
        self._writer()
        if not self._flows:
            raise ValueError("scf_yield ends a block of a loop or branch, but none is open.")
        self._flows[-1]._end_with(values)

    def ret(self) -> None:
        """Ends the kernel. It may be left out."""
        if self._flows:
            raise ValueError("ret cannot leave a loop or branch. Put what follows under scf_if.")
        self._closed = "ret has ended the kernel"
        self._refresh()

    def unroll(self, start: int, stop: int | None = None, step: int = 1) -> range:
        return range(0, start, step) if stop is None else range(start, stop, step)

    def static_for(
        self, start: int, stop: int, step: int = 1, body: Callable[[int], None] | None = None
    ) -> None:
        if body is not None:
            for index in range(start, stop, step):
                body(index)

    def static_if(
        self, cond: bool, then_body: Callable[[], None], else_body: Callable[[], None] | None = None
    ) -> None:
        if (body := then_body if cond else else_body) is not None:
            body()
