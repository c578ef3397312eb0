"""Random kernels whose threads work together.

To those of random_kernels they add values and control flow that the workgroup shares, exchanges
through LDS and across lanes, and the bytes and halves of words.
"""

import numpy as np

from helpers import semantics
from helpers.lanes import Lanes
from helpers.random_kernels import TYPES, Writer
from rocke.core.ir import I1, I32
from rocke.core.types import parse_type

THREADS = 128


def random_teamwork(seed, arch, size=60, types=TYPES):
    lanes = Lanes(arch, THREADS, seed)
    _TeamWriter(lanes, [parse_type(name) for name in types]).program(size)
    return lanes


class _TeamWriter(Writer):
    def __init__(self, lanes, types):
        super().__init__(lanes, types)
        self.together = True  # every thread gets here
        self.steering = None  # the next condition or count, if the workgroup shares it
        self.lds = self.b.smem_alloc(I32, [THREADS])

    def statement(self):
        kind, together = self.random.random(), self.together
        if kind < 0.1:
            self.part_of_word()
        elif kind < 0.15:
            self.shared(I32, self.random.integers(-(2**31), 2**31))
        elif kind < 0.25 and self.depth < 2:
            self.shared_flow()
        elif kind < 0.45 and self.together:
            self.choose((self.through_lds, self.across_lanes))(self.pick(I32))
        else:
            super().statement()
        self.together = together

    def shared(self, kind, number):
        """All threads load it from one address."""
        array = np.full((THREADS, 1), number, np.int32)
        value = self.b.load(self.lanes.place(array[0])[0], 0, 4, I32)
        if kind == I1:
            return self.known(value != 0, lambda: array != 0)
        return self.known(value, lambda: array)

    def shared_flow(self):
        x = self.pick(self.choose(self.types))
        if self.random.random() < 0.6:
            self.steering = self.shared(I1, self.choose((0, 1, 1)))
            self.branch(x)
        else:
            self.steering = self.shared(I32, self.random.integers(4))
            self.choose((self.loop, self.while_loop))(x)

    def condition(self):
        return self.steered(super().condition)

    def few(self):
        return self.steered(super().few)

    def steered(self, otherwise):
        value, self.steering = self.steering, None
        self.together &= value is not None
        return otherwise() if value is None else value

    def part_of_word(self):
        x = self.pick(I32)
        for _ in range(self.choose((1, 2, 3))):
            name = self.choose(("and", *semantics.SHIFTS))
            numbers = (0xFF, 0xFFFF, 0xFF00, -0x10000) if name == "and" else (8, 16, 24)
            x = self.op(name, x, self.constant(I32, self.choose(numbers)))
        self.op(self.choose(("or", "add", "xor", "mul")), x, self.pick(I32))

    def through_lds(self, x):
        b, thread, flip = self.b, self.lanes.thread, int(self.random.integers(1, THREADS))
        barrier = self.choose((b.sync, b.sync_lds))
        b.smem_store(self.lds, [thread], x)
        barrier()
        self.known(b.smem_load(self.lds, thread ^ flip), lambda a: a[np.arange(THREADS) ^ flip], x)
        barrier()

    def across_lanes(self, x):
        b, at, wave = self.b, np.arange(THREADS), self.lanes.target.wave_size
        by = int(self.random.integers(1, 16))
        moves = [
            (lambda: b.butterfly(x, by), at ^ by),
            (lambda: b.uniform(x), at & -wave),
            (lambda: b.shuffle(x, (b.lane_id() + by) & wave - 1), at & -wave | at + by & wave - 1),
        ]
        if self.lanes.has("amdgpu"):
            moves.append((lambda: b.rotate_rows(x, by), at & ~15 | at - by & 15))
        if self.lanes.has("swap_rows"):
            moves.append((lambda: b.swap_rows(x), at ^ 16))
        move, source = self.choose(moves)
        self.known(move(), lambda array: array[source], x)
