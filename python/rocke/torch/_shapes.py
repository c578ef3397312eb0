"""The shapes of an op's results when its sizes are torch.compile's symbols.

An op's check takes only numbers. So it is run at the symbols' present values, and at others near
and far, and each size of a result is given the formula that all of those runs obey:

    (factor * a product of symbols + offset) // divisor

A symbol becomes a constant, under a guard, if the check allows it no other value or if no formula
fits. The graph is then compiled again when that symbol changes.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import combinations, combinations_with_replacement
from typing import Any

import torch
from torch import SymInt

from rocke._arrays import dtype_name
from rocke._native import Operation

Form = tuple[str, list[Any], str]  # a tensor's name, shape and type
Point = Mapping[str, int]  # a value for each symbol, by its text

_LONGEST_STRIDE = 128  # up to this divisor, every remainder is tried
_MOST_FACTORS = 4
_BLOCKS = (1, 2, 32, 128)  # how many of one size may go with one of another, as for scales
_FAR = 1024
_STAND_IN = 128  # for a size that depends on data, and so has no value yet


def result_forms(op: Operation, arguments: dict[str, Any]) -> list[Form]:
    """Of the results that the call would allocate. It raises what the call would."""
    return _Call(op, arguments).result_forms()


class _Symbol(str):
    """The text of a symbolic size."""


class _NoFormula(Exception):
    """Carries the symbols that a size depends on."""


class _Call:
    def __init__(self, op: Operation, arguments: dict[str, Any]) -> None:
        tensors, options = op.split(arguments)
        self._op = op
        self._symbols: dict[str, SymInt] = {}
        self._tensors = [(n, self._named(t.shape), dtype_name(t.dtype)) for n, t in tensors.items()]
        self._options = {name: self._named(value) for name, value in options.items()}
        self._start = {key: _hint(symbol) for key, symbol in self._symbols.items()}
        self._free = list(self._symbols)
        self._divisors = {1, 2}
        rank = max((tensor.ndim for tensor in tensors.values()), default=0)
        for value in self._options.values():
            for each in value if isinstance(value, list) else [value]:
                number = self._start[each] if type(each) is _Symbol else each
                if type(number) is int and number > 0:
                    self._divisors.add(number)
                # It may be an axis, and choose between sizes that are equal only for now.
                if type(each) is _Symbol and number < rank:
                    self._fix([each])
        self._runs: list[tuple[Point, list[Form]]] = []

    def result_forms(self) -> list[Form]:
        try:
            forms = self._check(self._start)
        except (TypeError, ValueError) as error:
            name = f"{self._op.name}: "
            raise type(error)(name + str(error).removeprefix(name)) from None
        while forms and self._free:
            self._runs = [(self._start, forms)]
            stuck = [key for key in self._free if not self._move(key)]
            if stuck:
                self._fix(stuck)
                continue
            try:
                return [
                    (name, [self._size(result, axis) for axis in range(len(shape))], dtype)
                    for result, (name, shape, dtype) in enumerate(forms)
                ]
            except _NoFormula as failure:
                self._fix([min(failure.args, key=self._start.__getitem__)])
        return forms

    def _named(self, value: Any) -> Any:
        if isinstance(value, (tuple, list)):
            return list(map(self._named, value))
        if not isinstance(value, SymInt):
            return value
        self._symbols[key := _Symbol(value)] = value
        return key

    def _check(self, point: Point) -> list[Form]:
        def at(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(at, value))
            return point[value] if type(value) is _Symbol else value

        tensors = [(name, at(shape), dtype) for name, shape, dtype in self._tensors]
        return self._op.check(tensors, {name: at(each) for name, each in self._options.items()})

    def _fix(self, keys: Sequence[str]) -> None:
        for key in keys:
            int(self._symbols[key])  # which adds the guard
        self._free = [key for key in self._free if key not in keys]

    def _move(self, key: str) -> bool:
        """Runs the check with other values of a symbol, and of as few others as it must."""
        size = self._start[key]
        stride = max(each for each in self._divisors if each <= _LONGEST_STRIDE)
        steps = {*range(1, stride + 1), *self._divisors, 8, size, _FAR, -(size // 2), 2 - size}
        for direction in self._directions(key):
            before = len(self._runs)
            for step in steps - {0}:
                moved = {k: self._start[k] + rate * step for k, rate in direction.items()}
                if min(moved.values()) >= 2:  # 1 would broadcast, and a symbol is never 0 or 1
                    with suppress(TypeError, ValueError):
                        point = self._start | moved
                        self._runs.append((point, self._check(point)))
            if len(self._runs) > before:
                return True
        return False

    def _directions(self, key: str) -> Iterator[dict[str, int]]:
        """It alone; with symbols that are equal to it, as K is in a product; or with any others."""

        def equal_to(one: str) -> list[str]:
            return [other for other in self._free if self._start[other] == self._start[one]]

        peers = [other for other in equal_to(key) if other != key]
        for count in range(len(peers) + 1):
            yield from (dict.fromkeys((key, *some), 1) for some in combinations(peers, count))
        for other in (each for each in self._free if each not in equal_to(key)):
            for ours, theirs in dict.fromkeys(
                [((key,), (other,)), ((key, *peers), (*equal_to(other),))]
            ):
                small, large = sorted((ours, theirs), key=lambda keys: self._start[keys[0]])
                for rate in sorted({*_BLOCKS, *self._divisors}):
                    yield dict.fromkeys(small, 1) | dict.fromkeys(large, rate)

    def _size(self, result: int, axis: int) -> int | SymInt:
        sizes = [forms[result][1][axis] for _, forms in self._runs]
        if len(set(sizes)) == 1:
            return sizes[0]
        changed = [point for (point, _), size in zip(self._runs, sizes) if size != sizes[0]]
        causes = [k for k in self._free if any(point[k] != self._start[k] for point in changed)]
        for count in range(1, _MOST_FACTORS + 1):
            products = combinations_with_replacement(causes, count)
            fits = {keys: fit for keys in products if (fit := self._fit(keys, sizes))}
            if not fits:
                continue
            offset, divisor, factor = best = min(fits.values(), key=lambda fit: abs(fit[0]))
            alike = (keys for keys, fit in fits.items() if fit == best)
            product, *others = (math.prod(map(self._symbols.__getitem__, keys)) for keys in alike)
            for other in others:  # no run told them apart
                torch._check(product == other)
            return (factor * product + offset) // divisor
        raise _NoFormula(*causes)

    def _fit(self, keys: Sequence[str], sizes: list[int]) -> tuple[int, int, int] | None:
        """The offset, divisor and factor that give these sizes from the product of `keys`."""
        products = [math.prod(point[key] for key in keys) for point, _ in self._runs]
        scalings = [(divisor, 1) for divisor in sorted(self._divisors)]
        for divisor, factor in (*scalings, (1, sizes[0] // products[0])):
            # Each run allows `divisor` offsets, from this one up.
            least = [size * divisor - factor * each for size, each in zip(sizes, products)]
            if not any(least) or max(least) - min(least) < divisor <= _LONGEST_STRIDE:
                return max(least), divisor, factor
        return None


def _hint(symbol: SymInt) -> int:
    return _STAND_IN if symbol.node.hint is None else int(symbol.node.hint)
