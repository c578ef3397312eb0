"""Random plain loops around products. Python runs the same text on NumPy arrays for the answer.

All elements are small integers, so every product and sum is exact in any order.
"""

import importlib.util
import itertools
import random
import types

import ml_dtypes
import numpy as np
import pytest

import rocke

TYPES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "i8": np.int8}
PARAMETERS = "a, b, v, batch, pages, scales, front, back, c, log, counts, depth: int, step: int"
MOST_ROUNDS = 8  # that have a place in `log`


class Tile(np.ndarray):
    def to(self, dtype):
        return self


class Tensor:
    """What is outside reads as zero and is not written."""

    def __init__(self, array):
        self.array, self.shape = array, array.shape

    @property
    def T(self):
        return Tensor(self.array.T)

    def inside(self, index):
        index = np.broadcast_arrays(*(index if isinstance(index, tuple) else (index,)))
        mask = np.all([(i >= 0) & (i < n) for i, n in zip(index, self.shape)], axis=0)
        return tuple(np.asarray(i)[mask] for i in index), mask

    def gather(self, index, fill=0):
        index, mask = self.inside(index)
        tile = np.full(mask.shape, fill, np.int64)
        tile[mask] = self.array[index].astype(np.float64)
        return tile.view(Tile) if tile.ndim else int(tile)

    def __getitem__(self, index):
        index = index if isinstance(index, tuple) else (index,)
        if len(index) == len(self.shape) and not any(isinstance(i, slice) for i in index):
            return self.gather(index)
        if isinstance(index[0], slice) or 0 <= index[0] < self.shape[0]:
            return Tensor(self.array[index])
        return Tensor(np.zeros((0, 0)))

    @staticmethod
    def window(at, shape):
        return np.ix_(*(i + np.arange(n) for i, n in zip(np.ravel(at), np.ravel(shape))))

    def load(self, at, shape, fill=0):
        return self.gather(self.window(at, shape), fill)

    def store(self, at, tile):
        index, mask = self.inside(self.window(at, tile.shape))
        self.array[index] = np.asarray(tile)[mask]

    def atomic_add(self, index, tile):
        index, mask = self.inside(index)
        np.add.at(self.array, index, np.asarray(tile)[mask])


NUMPY_VERBS = types.SimpleNamespace(
    kernel=lambda function: function,
    stages=lambda n: None,
    waves=lambda n: None,
    tiles=lambda extents, tile, persistent: itertools.product(
        *(range(0, n, each) for n, each in zip(extents, tile))
    ),
    cdiv=lambda n, d: -(-n // d),
    zeros=lambda shape, dtype: np.zeros(shape, np.int64).view(Tile),
    arange=lambda n: np.arange(n).view(Tile),
    mma=lambda a, b, c: a @ b + c,
    where=lambda *operands: np.where(*operands).view(Tile),
    clamp=np.clip,
    **dict.fromkeys([*TYPES, "i32"]),
)


def indented(lines):
    return ["    " + line for line in lines]


class Case:
    """Two seeds in three have tiles for wgmma. One of those chains products, as attention does."""

    def __init__(self, seed):
        self.seed, self.random = seed, random.Random(seed)
        pick = self.pick
        self.regular, self.chained = seed % 3 > 0, seed % 3 == 2
        self.type = pick("f16", "f16", "f16", "bf16", "i8", "f16" if self.regular else "f32")
        self.sums = "rk.i32" if self.type == "i8" else "rk.f32"
        if self.regular:
            self.m, self.n, self.k = pick(64, 128, 128, 192), pick(32, 64, 64), pick(32, 64)
        else:
            self.m = pick(1, 8, 16, 24, 40, 64, 64, 128, 192)
            self.n, self.k = pick(8, 16, 24, 32, 48, 80), pick(8, 16, 24, 32, 48)
        self.ragged = pick(0, 16) if self.regular and self.chance(0.85) else pick(0, 3, 8, 16)
        self.depth = self.k * pick(1, 2, 3, 5, 6) + self.ragged
        self.rows = self.m + pick(0, 0, 16, -(self.m // 4))
        self.columns = self.n + pick(0, 0, self.ragged)
        self.source = "\n".join(self.kernel()) + "\n"

    def pick(self, *choices):
        return self.random.choice(choices)

    def chance(self, p):
        return self.random.random() < p

    def header(self):
        """The lines before the loop, its range, and the lines that start and end each round."""
        k = self.k
        return self.pick(
            *[([], f"range(0, depth, {k})", ["k = i"], [])] * 4,
            ([], f"reversed(range(0, depth, {k}))", ["k = i"], []),
            ([], f"range(depth // {k} * {k}, -1, -{k})", ["k = i"], []),
            ([], f"range(depth, 5, -{k + 3})", ["k = i"], []),
            ([], f"range(-{k + 16}, depth + {k}, {k + 16})", ["k = i"], []),
            ([], f"range(3, depth, {k + 1})", ["k = i"], []),
            ([], "range(0, depth, step)", ["k = i"], []),
            ([], "range(0, depth, max(step, 0))", ["k = i"], []),
            ([], f"range({k}, depth - row - column, {k})", ["k = i"], []),
            ([], "range(depth, 0)", ["k = i"], []),
            ([], f"range({self.pick(0, 1, 2, 5)})", [f"k = i * {k}"], []),
            ([], "range(pages[0], pages[1] + 2)", [f"k = i * {k}"], []),
            ([], "range(5)", [f"k = pages[i] * {k}"], []),
            ([], "range(4)", [f"k = pages[pages[i + 1]] * {k}"], []),
            ([], "range(4)", [f"k = {k}", "if i % 3 > 0:", f"    k = i * {k}"], []),
            (["at = 0"], "range(4)", ["k = at"], [f"at += {k}"]),
            ([f"at = {4 * k}"], "range(2, 12, 2)", [f"at -= {k}", "k = at"], []),
            (["at = 0"], "range(4)", ["k = at"], ["at = at + step"]),
            (["at = 0"], "range(4)", ["k = at"], [f"at += i * {k}"]),
            (["at = 0"], "range(4)", ["k = at"], ["if i != 1:", f"    at += {k}"]),
        )

    def operand(self, name, at, shape):
        (y, x), (h, w) = at, shape
        load = f"{name}.load(({y}, {x}), ({h}, {w}))"
        if self.chance(0.75 if self.regular else 0.3):
            return load
        return self.pick(
            f"{name}.T.load(({x}, {y}), ({w}, {h})).T",
            f"{name}.load(({y}, {x}), ({h}, {w}), fill=1)",
            f"{name}.load(({y} - 8, {x} - 16), ({h}, {w}))",
            f"{name}[1:, 16:].load(({y}, {x}), ({h}, {w}))",
            f"{name}[: depth - 5, 1:].load(({y}, {x}), ({h}, {w}))",
            f"{name}[{y} + rk.arange({h})[:, None], {x} + rk.arange({w})]",
            f"{name}[pages.load({y}, {h})[:, None] * 5 - 1, {x} + rk.arange({w})]",
            f"{name}[({y} + rk.arange({h})[:, None]) // 2, {x} + rk.arange({w})]",
            f"batch[i % 4 - 1].load(({y}, {x}), ({h}, {w}))",
            f"batch[1].load(({y}, {x}), ({h}, {w}))",
            f"rk.clamp({load}, -1, 1)",
            f"{name}.load(({y}, {x}), ({2 * h}, {w}))[{h}:]",
        )

    def products(self):
        """Lines that update `sums`."""
        m, n, k, factor = self.m, self.n, self.k, f"rk.{self.type}"
        x = "x = " + self.operand("a", ("row", "k"), (m, k))
        y = "y = " + self.operand("b", ("k", "column"), (k, n))
        z = "z = " + self.operand("v", ("k", "column"), (k, n))
        keys = "y = " + self.operand("b", ("k", "0"), (k, n))
        weights = f"p = rk.clamp(query @ y.T, -2, 2).to({factor})"
        sign = "rk.where(s.max(axis=1, keepdims=True) > 40, -1, 1)"
        softmax = ["s = query @ y.T", f"p = rk.clamp(s, -2, 2).to({factor})"]
        softmax += ["total += s.sum(axis=1, keepdims=True)", f"by = {sign}.to({self.sums})"]
        bodies = (
            *[[x, y, "sums = rk.mma(x, y, sums)"]] * 3,
            [y, x, "sums += x @ y"],
            [x, y, "sums = x @ y - sums"],
            [x, y, z, "sums = rk.mma(x, y, sums)", "other = rk.mma(x, z, other)"],
            [x, y, "other, sums = sums, rk.mma(x, y, other)"],
            [x, y, "if (k + row) % 3 != 1:", "    sums = rk.mma(x, y, sums)"],
            [x, "if i % 3 != 1:", "    " + y, "    sums = rk.mma(x, y, sums)"],
            [x, y, "sums = rk.mma(held, y, sums)", "held = x"],
            [x, y, "sums = rk.mma(x, y, sums)", f"total += x.to({self.sums}).sum(1)[:, None]"],
            [x, y, "pair = [rk.mma(x, y, pair[1]), pair[0]]"],
            [x, y, "pair[1] = rk.mma(x, y, pair[1])"],
            [x, y, f"sums += (x @ y) * scales.load(k, {n}).to({self.sums})"],
            [x, y, "sums += (x @ y) * scales[k // 8]"],
            [x, y, "sums = rk.mma(x, y, sums)", "for j in range(i % 3):", "    other += j + 1"],
            [y, "sums = rk.mma(held, y, sums)"],
            [x, "sums = rk.mma(x, right, sums)"],
            [x, "for j in range(2):", "    " + y.replace("(k,", "(k + j,"), "    sums += x @ y"],
            [keys, weights, z, "sums = rk.mma(p, z, sums)"],
            [keys, weights, "sums = rk.mma(p, y, sums)"],
            [keys, weights, z, "if i % 3 != 1:", "    sums = rk.mma(p, z, sums)"],
            [z, keys, weights, "other += sums", "sums = rk.mma(p, z, sums)"],
            [keys, weights, z, "sums = rk.mma(p, z, sums)", "other += sums"],
            *[[keys, *softmax, z, "sums = rk.mma(p, z, sums * by)"]] * 3,
            [
                f"x = back[job].load((0, k), ({m}, {k}))",
                y,
                "sums = rk.mma(x, y, sums)",
                f"front[job].store((0, k + {k}), rk.clamp(x + 1, -2, 2))",
            ],
        )
        return self.pick(*(lines for lines in bodies if keys in lines or not self.chained))

    def loop(self):
        before, steps, first, last = self.header()
        body = self.products()
        if self.chance(0.25):
            body = body + self.pick(
                [f"log[job].store((rounds % {MOST_ROUNDS} * {self.m}, 0), sums)"],
                ["log[job].store((0, 0), log[job].load((1, 0), sums.shape) + 1)"],
                [f"counts.atomic_add(rk.arange({self.n}), scales.load(k, {self.n}).to(rk.i32))"],
                ["if i % 2 == 0:", "    other = other + 1"],
            )
        lines = [*before, f"for i in {steps}:", *indented([*first, *body, "rounds += 1", *last])]
        around = self.pick(
            *[None] * 6,
            "if (row + column + depth) % 32 == 0:",
            "if pages[2] > 1:",
            "for again in range(2):",
            "for again in range(pages[3] % 3):",
        )
        return [around, *indented(lines)] if around else lines

    def kernel(self):
        m, n, k = self.m, self.n, self.k
        zeros = f"rk.zeros(({m}, {n}), {self.sums})"
        work = [
            f"job = row // {m} * rk.cdiv(c.shape[1], {n}) + column // {n}",
            f"sums, other, pair = {zeros}, {zeros}, [{zeros}, {zeros}]",
            f"total, rounds = rk.zeros(({m}, 1), {self.sums}), 0",
            f"held, right = a.load((row, 0), ({m}, {k})), v.load((0, column), ({k}, {n}))",
            f"query = a.load((row, 0), ({m}, {n}))",
        ]
        if self.chance(0.2):
            work += ["if job == pages[4] % 3:", "    return"]
        loop = self.loop()
        work += loop + self.pick([], [], [], loop, self.loop())
        work += ["c.store((row, column), sums + 2 * other + pair[0] - pair[1] + total + rounds)"]
        settings = self.pick(*[[]] * 5, *([f"rk.stages({i})"] for i in (1, 2, 3, 4)))
        if self.chance(0.25):
            settings = [*settings, f"rk.waves({8 if self.regular else self.pick(2, 8)})"]
        names = PARAMETERS.replace(": int", "")
        tiles = f"rk.tiles(c.shape, ({m}, {n}), persistent={self.chance(0.3)})"
        return [
            f"def work({names}, row, column):",
            *indented(work),
            "@rk.kernel",
            f"def loops({PARAMETERS}):",
            *indented([*settings, f"for row, column in {tiles}:"]),
            f"        work({names}, row, column)",
        ]

    def arguments(self):
        rng, dtype = np.random.default_rng(self.seed), TYPES[self.type]
        sums = np.int32 if self.type == "i8" else np.float32

        def whole(*shape):
            x = rng.integers(-2, 3, shape).astype(dtype)
            return np.asfortranarray(x) if len(shape) == 2 and rng.random() < 0.3 else x

        jobs = -(-self.rows // self.m) * -(-self.columns // self.n)
        b, front = whole(self.depth, self.columns), whole(jobs, self.m, self.depth)
        return {
            "a": whole(self.rows, self.depth),
            "b": b,
            "v": b if rng.random() < 0.2 else whole(self.depth, self.columns),
            "batch": whole(2, self.depth, self.depth),
            "pages": rng.integers(0, 5, 150).astype(np.int32),
            "scales": rng.integers(-2, 3, self.depth).astype(sums),
            "front": front,
            "back": front if rng.random() < 0.5 else front.copy(),
            "c": np.full((self.rows, self.columns), 77, sums),
            "log": np.zeros((jobs, MOST_ROUNDS * self.m, self.n), sums),
            "counts": np.zeros(self.n, np.int32),
            "depth": self.depth,
            "step": int(rng.choice([self.k, self.k + 8, 2 * self.k])),
        }

    def expected(self):
        scope, arguments = {"rk": NUMPY_VERBS}, self.arguments()
        exec(self.source, scope)
        scope["loops"](*(x if isinstance(x, int) else Tensor(x) for x in arguments.values()))
        return arguments

    def compiled(self, folder):
        path = folder / f"loops_{self.seed}.py"
        path.write_text("import rocke.lang as rk\n" + self.source)
        spec = importlib.util.spec_from_file_location(path.stem, path)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module.loops


def check(seed, device, codegen, folder):
    case, opened = Case(seed), rocke.device(device)
    if opened.emulated:
        opened = rocke.open_emulator(opened.arch, seed=seed + 1)
    got, expected = case.arguments(), case.expected()
    try:
        case.compiled(folder)(*got.values(), device=opened, codegen=codegen)
    except ValueError as error:
        if "rk.stages" not in case.source or "bytes of LDS" not in str(error):
            raise
        pytest.skip("the stages that it asks for do not fit")
    for name in ("c", "log", "counts", "front"):
        np.testing.assert_array_equal(
            got[name].astype(np.float64),
            expected[name].astype(np.float64),
            err_msg=f"{name} of\n{case.source}",
        )
