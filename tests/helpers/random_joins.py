"""Random kernels in which short branches and loops part a result from its use.

The bits of a workgroup's index choose its way, so that one launch takes every path.
"""

import numpy as np

import rocke
from rocke.core.arch import ArchTarget
from rocke.core.ir import F32, I8, I32, IRBuilder, PtrType, VectorType
from rocke.core.types import parse_type

CHOICES = 5
_ROW = 128  # bytes of a thread


class Joins:
    def __init__(self, arch, seed):
        self.random = np.random.default_rng(seed)
        self.arch, self.target = arch, ArchTarget.from_gfx(arch)
        self.b = b = IRBuilder("joins", arch=arch)
        # LLVM gives a small workgroup AGPRs for its sums.
        b.kernel.attrs["max_workgroup_size"] = self.pick([64, 512])
        self.lane, self.group, self.choices = b.thread_id_x(), b.block_id_x(), 0
        self.memory = b.param("memory", PtrType(I8, "global"))
        self.offset = (self.group * self.target.wave_size + self.lane) * _ROW
        atoms = [atom for atom in self.target.atoms if atom.b is not None]
        first = self.pick(atoms)
        alike = [a for a in atoms if (a.m, a.accumulator) == (first.m, first.accumulator)]
        self.atoms = [first, self.pick([first, *alike])]
        self.word = b.op("opaque", self.lane % 2 * 0x3C003C00)
        self.steps = [self.product, self.use] * int(self.random.choice([0, 3, 3]))
        self.steps += [self.pick(self.short_steps()) for _ in range(4)]
        self.steps += [self.pad]

        sums = b.bitcast(self.words(first.c.slot_count), self.fragment(first.c, first.accumulator))
        state = self.block([sums, b.op("opaque", self.lane), self.group], 2, 12)
        for at, value in zip((0, 64, 68), state):
            b.store(b.advance(self.memory, self.offset), value, at, 4)
        self.kernel = b.kernel

    def pick(self, options):
        return options[self.random.integers(len(options))]

    def fragment(self, layout, element):
        return VectorType(parse_type(element), layout.slot_count)

    def words(self, count, word=None):
        word = self.word if word is None else word
        return self.b.op("pack", *[word] * count) if count > 1 else word

    def block(self, state, depth, length):
        """The state is a product's sums, a word of each lane, and a word of the wave."""
        for _ in range(length):
            if depth > 0 and self.choices < CHOICES and self.random.random() < 0.3:
                state = self.pick([self.branch, self.branch, self.loop])(state, depth - 1)
            else:
                state = self.pick(self.steps)(*state)
        return state

    def choice(self):
        self.choices += 1
        return self.group >> (self.choices - 1) & 1

    def branch(self, state, depth):
        taken, steps = self.choice(), self.steps
        if self.random.random() < 0.3:
            taken = taken * (self.lane % 2)
            self.steps = [step for step in steps if step not in self.whole_wave()] or [self.pad]
        with (branch := self.b.scf_if_else(taken != 0, [each.type for each in state])) as sides:
            for side, most in zip(sides, (4, 2)):
                with side:
                    self.b.scf_yield(*self.block(state, depth, self.random.integers(most)))
        self.steps = steps
        return branch.results

    def loop(self, state, depth):
        with (loop := self.b.scf_for_iter(0, self.choice() * 2, 1, state)) as (_, carried):
            self.b.scf_yield(*self.block(carried, depth, self.random.integers(1, 4)))
        return loop.results

    def whole_wave(self):
        return [self.product, self.rotate, self.read_lane, self.ballot]

    def short_steps(self):
        return [*self.whole_wave(), self.first_lane, self.add, self.exp, self.store, self.load]

    def product(self, sums, x, s):
        atom = self.pick(self.atoms)
        kind = VectorType(I32, 8) if atom.scaled else self.fragment(atom.a, atom.input)
        word = x & 0x3C003C00 if self.random.random() < 0.2 else None
        factor = self.b.bitcast(self.words(kind.bits // 32, word), kind)
        scales = (127, 127, 0, 0, 0, 0) if atom.scaled else ()
        return [self.b.mma(atom, factor, factor, sums, *scales), x, s]

    def use(self, sums, x, s):
        element = self.b.vec_extract(sums, int(self.random.integers(sums.type.count)))
        return [sums, x ^ self.b.bitcast(element, I32), s]

    def pad(self, sums, x, s):
        for _ in range(self.pick([1, 1, 2, 5])):
            self.b.op("set_priority", 0)
        return [sums, x, s]

    def rotate(self, sums, x, s):
        return [sums, self.b.op("rotate_rows", x, 1) + 1, s]

    def read_lane(self, sums, x, s):
        return [sums, x, self.b.op("read_lane", x, s)]

    def ballot(self, sums, x, s):
        return [sums, x, self.b.trunc(self.b.op("ballot", x > 9), I32)]

    def first_lane(self, sums, x, s):
        return [sums, x, self.b.op("uniform", x)]

    def add(self, sums, x, s):
        return [sums, self.b.op("opaque", x + s), s]

    def exp(self, sums, x, s):
        return [sums, self.b.bitcast(self.b.op("exp2", self.b.bitcast(x, F32)), I32), s]

    def store(self, sums, x, s):
        self.b.store(self.b.advance(self.memory, self.offset), self.words(4, x), 80, 16)
        return [sums, x, s]

    def load(self, sums, x, s):
        buffer = self.b.op("buffer", self.memory, s)
        return [sums, self.b.op("buffer_load", buffer, 96, type=I32), s]

    def run(self, binary):
        memory = np.zeros(_ROW * self.target.wave_size << CHOICES, np.uint8)
        kernel = rocke.device(f"emu:{self.arch}").load(binary)["joins"]
        kernel.launch((1 << CHOICES,), (self.target.wave_size,), [memory])
        return memory
