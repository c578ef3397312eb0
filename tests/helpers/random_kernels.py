"""Seeded well-typed kernels, with the values that NumPy gives for them.

    program = random_kernel(seed, "gfx942")
    program.check("emu:gfx942", codegen="llvm")

They have arithmetic, casts, vectors, stores, and branches and loops that differ between lanes. They
repeat themselves and use constants often, so that every pass has work to do.
"""

import numpy as np

from helpers import semantics
from helpers.lanes import Lanes, dtype_of
from rocke.core.ir import F32, I1, I32, VectorType
from rocke.core.types import parse_type

TYPES = ("i32", "i32", "i64", "i16", "i8", "f32", "f16", "f64", "i32x2", "i16x4", "f32x3", "f16x2")
# The sign of a zero that fmin gives is not defined, so nothing here may depend on it.
_FLOAT_OPS = sorted(semantics.FLOAT_BINARY.keys() - {"fdiv", "copysign"})
_MEANINGS = (
    semantics.INTEGER_BINARY | semantics.SHIFTS | semantics.DIVISIONS | semantics.FLOAT_BINARY
    | semantics.FLOAT_UNARY | {"select": np.where}
)  # fmt: skip


def random_kernel(seed, arch, size=60, types=TYPES):
    lanes = Lanes(arch, 64, seed)
    Writer(lanes, [parse_type(name) for name in types]).program(size)
    return lanes


class Writer:
    """Writes each op, and beside it a step that computes the same on arrays."""

    def __init__(self, lanes, types):
        self.lanes, self.b, self.random, self.types = lanes, lanes.b, lanes.random, types
        self.visible, self.steps, self.depth = [], [], 0
        self.arrays, self.stored = {}, {}
        self.active = np.ones((lanes.threads, 1), bool)

    def program(self, size):
        for kind in dict.fromkeys([I1, I32, *self.types]):
            array = semantics.samples(self.random, kind, self.lanes.threads)
            self.known(self.lanes.load(kind, array), lambda array=array: array)
        for _ in range(size):
            self.statement()
        for value in self.visible[-size // 2 :]:
            if self.random.random() < 0.7:
                self.store(value)
        with np.errstate(all="ignore"):
            _run(self.steps)
        for offset, (value, array) in self.stored.items():
            self.lanes.expect_memory(repr(value), offset, array, array.dtype)

    def choose(self, options):
        options = list(options)
        return options[self.random.integers(len(options))]

    def known(self, value, function, *operands):
        def step():
            self.arrays[value.native.id] = function(*self.read(operands))

        self.steps.append(step)
        self.visible.append(value)
        return value

    def read(self, values):
        return [self.arrays[value.native.id] for value in values]

    def op(self, name, *operands):
        return self.known(self.b.op(name, *operands), _MEANINGS[name], *operands)

    def constant(self, kind, number):
        array = np.full((self.lanes.threads, kind.count), number).astype(dtype_of(kind))
        return self.known(self.b.const(number, kind), lambda: array)

    def pick(self, kind):
        found = [value for value in self.visible if value.type == kind]
        if found and self.random.random() < 0.8:
            return self.choose(found[-4:] if self.random.random() < 0.6 else found)
        return self.constant(
            kind, self.choose((0, 1) if kind.elem == I1 else (0, 1, -1, 2, 8, 100))
        )

    def store(self, value):
        offset = self.lanes.store(value)
        dtype = np.dtype(np.int8) if value.type.elem == I1 else dtype_of(value.type)
        unwritten = np.full((self.lanes.threads, value.type.count * dtype.itemsize), 0xA5, np.uint8)
        array = unwritten.view(dtype)
        self.stored[offset] = value, array
        self.steps.append(lambda: np.copyto(array, self.arrays[value.native.id], where=self.active))

    def statement(self):
        writers = [self.arithmetic] * 6 + [self.conversion, self.selection, self.vector]
        if self.depth < 2 and self.random.random() < 0.12:
            writers = [self.branch, self.loop, self.while_loop]
        self.choose(writers)(self.pick(self.choose(self.types)))

    def arithmetic(self, x):
        y = self.pick(x.type)
        if x.type.is_float:
            unary = self.random.random() < 0.2
            name = self.choose(("fneg", "fabs", "floor") if unary else _FLOAT_OPS)
            return self.op(name, x) if unary else self.op(name, x, y)
        name = self.choose(semantics.INTEGER_BINARY | semantics.SHIFTS | semantics.DIVISIONS)
        if name in semantics.SHIFTS:
            y = self.op("and", y, self.constant(x.type, x.type.elem.bits - 1))
        if name in semantics.DIVISIONS:
            y = self.op("smax", y, self.constant(x.type, 1))
        for _ in range(self.choose((1, 1, 2))):
            result = self.op(name, x, y)
            x = result if result.type == x.type and self.random.random() < 0.5 else x
        return result

    def conversion(self, x):
        to = self.choose(self.types).elem
        if x.type.is_float and to.is_integer:
            x = self.op(
                "fmin", self.op("fmax", x, self.constant(x.type, -99)), self.constant(x.type, 99)
            )
        elif to.is_float and to.bits < 32 and x.type.elem.bits > 32:
            to = F32
        self.known(self.b.convert(x, to), lambda array: array.astype(dtype_of(to)), x)

    def selection(self, x):
        condition = self.pick(VectorType(I1, self.choose((1, x.type.count))))
        self.op("select", condition, x, self.pick(x.type))

    def vector(self, x):
        parts = [x, self.pick(x.type)]
        whole = self.known(self.b.vec_pack(parts), lambda *arrays: np.hstack(arrays), *parts)
        count = self.choose((1, x.type.count))
        first = int(self.random.integers(whole.type.count - count + 1))
        self.known(
            self.b.vec_slice(whole, first, count),
            lambda array: array[:, first : first + count],
            whole,
        )

    def region(self, arguments, ending):
        """Writes a block, and gives a function that runs it in some lanes."""
        outer = self.visible, self.steps
        self.visible, self.steps = [*self.visible, *arguments], []
        self.depth += 1
        for _ in range(self.random.integers(2, 7)):
            self.statement()
        if self.random.random() < 0.5:
            self.store(self.visible[-1])
        yields = ending()
        self.b.scf_yield(*yields)
        steps, (self.visible, self.steps) = self.steps, outer
        self.depth -= 1

        def run(where, *given):
            before, self.active = self.active, self.active & where
            self.arrays.update(zip((each.native.id for each in arguments), given))
            _run(steps)
            self.active = before
            return self.read(yields)

        return run

    def finish(self, flow, function, *operands):
        def step():
            self.arrays.update(
                zip((x.native.id for x in flow.results), function(*self.read(operands)))
            )

        self.steps.append(step)
        self.visible += flow.results

    def condition(self):
        return self.pick(I1)

    def branch(self, x):
        condition, kinds = self.condition(), [x.type, self.choose(self.types)]
        flow, sides = self.b.scf_if_else(condition, kinds), []
        with flow as blocks:
            for block in blocks:
                with block:
                    sides.append(self.region([], lambda: [self.pick(kind) for kind in kinds]))
        self.finish(flow, lambda c: _merge(c, sides[0](c), sides[1](~c)), condition)

    def few(self):
        return self.op("and", self.pick(I32), self.constant(I32, 3))

    def loop(self, x):
        upper, step = self.few(), self.choose((1, 2))
        initial = [x, self.pick(self.choose(self.types))]
        flow = self.b.scf_for_iter(0, upper, step, initial)
        with flow as (index, carried):
            body = self.region([index, *carried], lambda: [self.pick(v.type) for v in carried])

        def run(limit, *held):
            for i in range(0, 3, step):
                held = _merge(i < limit, body(i < limit, np.full_like(limit, i), *held), held)
            return held

        self.finish(flow, run, upper, *initial)

    def while_loop(self, x):
        initial = [self.few(), x]
        flow = self.b.scf_while(initial)
        with flow as (test, block):
            with test as (left, _):
                self.b.scf_yield(left > 0)
            with block as (left, value):
                body = self.region(
                    [left, value],
                    lambda: [self.op("sub", left, self.constant(I32, 1)), self.pick(x.type)],
                )

        def run(*held):
            while (going := held[0] > 0).any():
                held = _merge(going, body(going, *held), held)
            return held

        self.finish(flow, run, *initial)


def _run(steps):
    for step in steps:
        step()


def _merge(where, first, second):
    return [np.where(where, a, b) for a, b in zip(first, second)]
