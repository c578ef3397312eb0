"""Which thread holds which element of a tile: as a table, as a drawing, and in LDS banks."""

import html
import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import rocke

__all__ = ["Layout", "LdsAccess"]

Digit = tuple[int, int, int]

_MOST_SHOWN = 1 << 16  # elements held, over all threads
_CELL_WIDTH, _CELL_HEIGHT, _MARGIN = 44, 18, 34


@dataclass(frozen=True)
class LdsAccess:
    """How a wave moves a tile between its registers and LDS."""

    op: str
    lane_bytes: int  # that one lane moves with one instruction
    banks: int
    offsets: list[int]  # of each lane in the first instruction, in bytes
    conflicts: float  # modelled cycles over those with no conflict: 1 is best

    def __str__(self) -> str:
        verdict = (
            "no bank conflicts" if self.conflicts == 1 else f"{self.conflicts:g}-way bank conflicts"
        )
        return f"{self.op} of {self.lane_bytes} bytes a lane on {self.banks} banks: {verdict}"


def _integer(value: int, what: str, least: int = 0, most: int = 1 << 20) -> int:
    if not least <= operator.index(value) <= most:
        raise ValueError(f"{what} is {value}, but must be from {least} to {most}.")
    return operator.index(value)


def _digits(given: Iterable[Sequence[int]]) -> list[list[int]]:
    digits = list(given)
    if not all(isinstance(digit, Sequence) and len(digit) == 3 for digit in digits):
        raise TypeError(f"a layout's digits are each (size, axis, step), not {digits!r}.")
    return [[_integer(number, "a number of a digit") for number in digit] for digit in digits]


def _shape(given: Sequence[int]) -> list[int]:
    if len(given) != 2:
        raise ValueError(f"a tile has two axes, so {given!r} is not its shape.")
    return [_integer(size, "a tile's size", 1) for size in given]


class Layout:
    """The thread index and the slot index are each read as digits, least significant first.

    A digit (size, axis, step) moves `step` along `axis` for each of its `size` values. With a step
    of 0 its values hold copies. Together the digits cover a tile with no gap or overlap.
    """

    def __init__(
        self, threads: Iterable[Sequence[int]], slots: Iterable[Sequence[int]] = ()
    ) -> None:
        self._map = rocke._native.Layout(_digits(threads), _digits(slots))

    @staticmethod
    def _of(found: "rocke._native.Layout") -> "Layout":
        return Layout(found.threads, found.slots)

    @staticmethod
    def spread(shape: Sequence[int], threads: int, *, inner: int = 1, width: int = 1) -> "Layout":
        """For copies: neighbouring threads hold neighbouring runs of `width` along `inner`."""
        sizes = (
            _integer(inner, "inner", 0, 1),
            _integer(width, "width", 1),
            _integer(threads, "threads", 1),
        )
        return Layout._of(rocke._native.Layout.spread(_shape(shape), *sizes))

    @property
    def threads(self) -> list[Digit]:
        return [(size, axis, step) for size, axis, step in self._map.threads]

    @property
    def slots(self) -> list[Digit]:
        return [(size, axis, step) for size, axis, step in self._map.slots]

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = self._map.shape
        return rows, columns

    @property
    def thread_count(self) -> int:
        return math.prod(size for size, _, _ in self.threads)

    @property
    def slot_count(self) -> int:
        return math.prod(size for size, _, _ in self.slots)

    def at(self, thread: int, slot: int) -> tuple[int, int]:
        """The row and column that this slot of this thread holds."""
        thread = _integer(thread, "thread", 0, self.thread_count - 1)
        row, column = self._map.at(thread, _integer(slot, "slot", 0, self.slot_count - 1))
        return row, column

    def transposed(self) -> "Layout":
        return Layout._of(self._map.transposed())

    def collapsed(self, axis: int) -> "Layout":
        """One element wide along `axis`: the layout of a reduction's result."""
        return Layout._of(self._map.collapsed(_integer(axis, "axis", 0, 1)))

    def piece(self, shape: Sequence[int]) -> "Layout":
        """The layout of a part of the tile that keeps all threads."""
        return Layout._of(self._map.piece(_shape(shape)))

    def lds_access(
        self,
        arch: str,
        dtype: str,
        *,
        inner: int = 1,
        pad: int = 0,
        swizzle: bool = False,
        store: bool = False,
    ) -> LdsAccess:
        """Loading or storing this tile, where rows run along `inner` and end in `pad` elements.

        With `swizzle`, the tile has the swizzle that rocke would choose for this access.
        """
        self._require_small()
        sizes = _integer(inner, "inner", 0, 1), _integer(pad, "pad", 0, 1024)
        return LdsAccess(**self._map.lds_access(arch, dtype, *sizes, bool(swizzle), bool(store)))

    def _require_small(self) -> None:
        if self.thread_count * self.slot_count > _MOST_SHOWN:
            raise ValueError(f"{self!r} holds more than {_MOST_SHOWN} elements. Take a piece().")

    def holders(self) -> list[list[tuple[int, int]]]:
        """For each row and column, the first (thread, slot) that holds it."""
        self._require_small()
        grid = [[(0, 0)] * self.shape[1] for _ in range(self.shape[0])]
        slots = range(self.slot_count)[::-1]
        for thread in reversed(range(self.thread_count)):
            for slot in slots:
                row, column = self._map.at(thread, slot)
                grid[row][column] = (thread, slot)
        return grid

    def _title(self) -> str:
        rows, columns = self.shape
        copies = self.thread_count * self.slot_count // (rows * columns)
        held = f"{self.thread_count} threads of {self.slot_count} slots"
        title = f"{rows}x{columns} as thread.slot: {held}"
        return title if copies == 1 else f"{title}; the first of {copies} copies"

    def __str__(self) -> str:
        if self.thread_count * self.slot_count > _MOST_SHOWN:
            return repr(self)
        table = [["", *map(str, range(self.shape[1]))]]
        table += [[str(i), *(f"{t}.{s}" for t, s in row)] for i, row in enumerate(self.holders())]
        widths = [max(map(len, column)) for column in zip(*table)]
        return "\n".join([self._title(), *(" ".join(map(str.rjust, r, widths)) for r in table)])

    def svg(self, access: LdsAccess | None = None) -> str:
        """A drawing with a colour for each thread. With `access`, also the banks of each lane."""
        cells = [[(thread, f"{thread}.{slot}") for thread, slot in row] for row in self.holders()]
        panels = [_panel(self._title(), cells, _CELL_WIDTH, 0)]
        if access is not None:
            panels.append(
                _panel(f"{access}. Lanes down, banks across", _banks(access), 20, panels[0][2])
            )
        width, height = max(panel[1] for panel in panels), panels[-1][2]
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
            'font-family="monospace" font-size="11" text-anchor="middle">\n'
            f'<rect width="{width}" height="{height}" fill="white"/>\n'
            f"{''.join(panel[0] for panel in panels)}</svg>\n"
        )

    def _repr_svg_(self) -> str:
        return self.svg()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))

    def __reduce__(self) -> tuple[type["Layout"], tuple[list[Digit], list[Digit]]]:
        return Layout, (self.threads, self.slots)

    def __repr__(self) -> str:
        return f"Layout(threads={self.threads}, slots={self.slots})"


def _banks(access: LdsAccess) -> list[list[tuple[int, str] | None]]:
    rows: list[list[tuple[int, str] | None]] = []
    for lane, offset in enumerate(access.offsets):
        words = range(offset // 4, (offset + access.lane_bytes + 3) // 4)
        used = {word % access.banks for word in words}
        rows.append([(lane, str(lane)) if bank in used else None for bank in range(access.banks)])
    return rows


def _panel(
    title: str, cells: Sequence[Sequence[tuple[int, str] | None]], step: int, top: int
) -> tuple[str, int, int]:
    """A grid of (colour, label) under a title; and its right and bottom edges."""
    parts = [f'<text x="4" y="{top + 14}" text-anchor="start">{html.escape(title)}</text>']
    top += _MARGIN

    def label(x: int, y: int, text: object) -> str:
        return f'<text x="{x}" y="{y + 13}">{text}</text>'

    left = [_MARGIN + column * step for column in range(len(cells[0]))]
    parts += [label(x + step // 2, top - _CELL_HEIGHT, column) for column, x in enumerate(left)]
    for index, row in enumerate(cells):
        y = top + index * _CELL_HEIGHT
        parts.append(label(_MARGIN // 2, y, index))
        for x, cell in zip(left, row):
            if cell is not None:
                parts.append(
                    f'<rect x="{x}" y="{y}" width="{step}" height="{_CELL_HEIGHT}" stroke="white" '
                    f'fill="hsl({cell[0] * 137 % 360},70%,82%)"/>{label(x + step // 2, y, cell[1])}'
                )
    right = max(left[-1] + step, 7 * len(title)) + 8
    return "\n".join(parts) + "\n", right, top + len(cells) * _CELL_HEIGHT + 8
