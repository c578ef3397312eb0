"""Seeded programs of the kernel language whose threads read and write each other's elements.

They have tiles and single elements, and loops and branches that depend on the lane, the wave or the
data. NumPy gives what they must compute, by running each statement in all threads before the next.
"""

import runpy

import numpy as np

THREADS, SIZE = 128, 384

_HEAD = f"""\
import rocke.lang as rk

@rk.kernel
def program(a, b, order, n: int):
    rk.waves({THREADS} // rk.target.wave_size)
    t = rk.thread_id()
    v = t
"""


class _Tensor:
    """What is outside reads as zero and is not written."""

    def __init__(self, array):
        self.array = array

    def __getitem__(self, index):
        inside = (index >= 0) & (index < len(self.array))
        return np.where(inside, self.array[np.where(inside, index, 0)], np.int32(0))

    def write(self, index, value, active):
        index, value, active = np.broadcast_arrays(index, value, active)
        chosen = active & (index >= 0) & (index < len(self.array))
        self.array[index[chosen]] = value[chosen]

    def load(self, at, size):
        return self[at + np.arange(size)]


class _Verbs:
    def __init__(self, wave_size):
        self.wave_id = lambda: np.arange(THREADS) // wave_size
        self.lane_id = lambda: np.arange(THREADS) % wave_size


class RandomProgram:
    def __init__(self, seed, size=10):
        self.random, self.lines = np.random.default_rng(seed), []
        self.steps = [self.statement(1, [], []) for _ in range(size)]
        self.steps.append(self.write(1, "b", "t + 256", "v"))
        self.source = _HEAD + "\n".join(self.lines) + "\n"

    def kernel(self, folder):
        path = folder / "program.py"
        path.write_text(self.source)
        return runpy.run_path(str(path))["program"]

    def inputs(self):
        random = np.random.default_rng(0)
        a, b = random.integers(0, 1000, (2, SIZE), np.int32)
        return a, b, random.permutation(THREADS).astype(np.int32), 3

    def run(self, a, b, order, n, wave_size):
        t = np.arange(THREADS, dtype=np.int32)
        names = {"a": _Tensor(a), "b": _Tensor(b), "order": _Tensor(order), "n": n}
        self.names = names | {"t": t, "v": t, "rk": _Verbs(wave_size)}
        for step in self.steps:
            step(np.ones(THREADS, bool))

    def choose(self, *options):
        return options[self.random.integers(len(options))]

    def value_of(self, text):
        return eval(text, self.names)

    def common_index(self, rounds):
        """The same in all threads. `rounds` are the counters of loops that all run alike."""
        start = str(self.choose(0, 1, 5, 64, 128, 200))
        if not rounds or self.random.random() < 0.3:
            return self.choose(start, f"n + {start}")
        return f"{self.choose(*rounds)} * {self.choose(1, 16, 64, 128)} + {start}"

    def own_index(self, rounds):
        """Different in each thread."""
        own = self.choose("t", "t", "t", "127 - t", "(t ^ 33)", "t * 2", "t * 5 % 128", "order[t]")
        return f"{own} + {self.common_index(rounds)}" if self.random.random() < 0.7 else own

    def value(self, rounds, counters):
        index = self.choose(self.own_index(rounds), self.common_index(rounds), *counters)
        return f"{self.choose('a', 'b')}[{index}] + {self.choose('v', 't', '1', *counters)}"

    def write(self, depth, tensor, index, value):
        self.lines.append("    " * depth + f"{tensor}[{index}] = {value}")
        return lambda active: self.names[tensor].write(
            self.value_of(index), self.value_of(value), active
        )

    def statement(self, depth, rounds, counters, divergent=False):
        kind, tensor = self.random.random(), self.choose("a", "a", "b")
        if kind < 0.3 and depth < 4:
            write = self.choose(self.branch, self.branch, self.loop, self.loop, self.while_loop)
            return write(depth, rounds, counters, divergent)
        if kind < 0.45 and not divergent:
            return self.tiles(depth, tensor, rounds)
        if kind < 0.55:
            index = self.common_index(rounds)
            return self.write(depth, tensor, index, f"{self.choose('a', 'b')}[{index}] + 3")
        if kind < 0.7:
            return self.assign(depth, "v", f"({self.value(rounds, counters)}) % 1000")
        index = self.choose(self.own_index(rounds), *counters)
        value = self.choose(self.value(rounds, counters), f"{tensor}[{index}] + 1")
        return self.write(depth, tensor, index, value)

    def assign(self, depth, name, value):
        self.lines.append("    " * depth + f"{name} = {value}")
        return lambda active: self.names.update(
            {name: np.where(active, self.value_of(value), self.names.get(name, 0))}
        )

    def tiles(self, depth, tensor, rounds):
        size, at = self.choose(16, 64, 128, 256), self.common_index(rounds)
        start = self.choose(at, self.common_index(rounds))
        tile = f"{self.choose(tensor, 'a', 'b')}.load({start}, {size})"
        if self.random.random() < 0.2:
            return self.assign(depth, "v", f"v + {tile}.max() % 7")
        self.lines.append("    " * depth + f"{tensor}.store({at}, {tile} + 1)")
        return lambda active: self.names[tensor].write(
            self.value_of(at) + np.arange(size), self.value_of(tile) + 1, active.any()
        )

    def block(self, depth, *scope):
        steps = [self.statement(depth + 1, *scope) for _ in range(self.choose(1, 2, 3))]
        return lambda active: [step(active) for step in steps]

    def branch(self, depth, rounds, counters, divergent):
        common = self.random.random() < 0.2
        condition = self.choose(
            "t < 100", "t == 70", "rk.wave_id() == 1", "rk.lane_id() % 3 == 0", "v % 2 == 0",
            "t < n * 30", "a[t] % 3 != 0", "rk.wave_id() < n - 2",
        )  # fmt: skip
        condition = self.choose("n > 1", "a[5] % 2 == 0") if common else condition
        self.lines.append("    " * depth + f"if {condition}:")
        sides = [self.block(depth, rounds, counters, divergent or not common)]
        if self.random.random() < 0.5:
            self.lines.append("    " * depth + "else:")
            sides.append(self.block(depth, rounds, counters, divergent or not common))

        def run(active):
            taken = self.value_of(condition)
            for side, where in zip(sides, (taken, np.logical_not(taken))):
                side(active & where)

        return run

    def loop(self, depth, rounds, counters, divergent):
        name = f"i{depth}"
        first, end, step = self.choose(
            ("0", "n", 1), ("0", "2", 1), ("n", "0", -1),
            ("t", "n * 100", 128), ("t", "t + v % 3", 1), ("0", "rk.wave_id() + 1", 1),
            ("order[t]", "300", 128), ("0", "order[t] % 3", 1),
        )  # fmt: skip
        self.lines.append("    " * depth + f"for {name} in range({first}, {end}, {step}):")
        varies = "t" in first + end or "wave" in end
        if "t" in first:
            body = self.block(depth, rounds, [*counters, name], True)
        else:
            body = self.block(depth, [*rounds, name], counters, divergent or varies)

        def run(active):
            index, limit = self.value_of(first), self.value_of(end)
            while (active := active & (index < limit if step > 0 else index > limit)).any():
                self.names[name] = index
                body(active)
                index = index + step

        return run

    def while_loop(self, depth, rounds, counters, divergent):
        name = f"left{depth}"
        start = self.assign(depth, name, self.choose("v % 3", "t % 2 + 1", "rk.wave_id()"))
        self.lines.append("    " * depth + f"while {name} > 0:")
        body = self.block(depth, rounds, counters, True)
        count = self.assign(depth + 1, name, f"{name} - 1")

        def run(active):
            start(active)
            while (active := active & (self.names[name] > 0)).any():
                body(active)
                count(active)

        return run
