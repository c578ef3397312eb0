"""Each mistake is refused in the author's terms, at the author's line."""

import json
import re
import runpy
import textwrap

import numpy as np
import pytest

import rocke
import rocke.lang as rk

HEAD = """\
import numpy as np, rocke, rocke.lang as rk
ARRAY, LIST = np.zeros(3), [0]
@rk.kernel
def faulty(x: rk.Tensor[rk.f16, 2], out: rk.Tensor[rk.i32, 1], n: int, sums: rk.Tensor[2]):
    tile = x.load((0, 0), (64, 32))
"""

# The line that must be named ends in "#".
LOOP = "for _, a in rk.pipeline(n, lambda k: x.window((k, 0), (64, 64))"
CASES = [
    ("tile + tile.to(rk.bf16) #", "both f16 and bf16, and neither holds the other"),
    ("tile & 1 #", "& does not work on a 64x32 tile of f16 and 1"),
    ("tile + tile.T #", "a 64x32 tile of f16 and a 32x64 tile of f16 do not broadcast"),
    ("tile @ tile #", r"cannot be multiplied by .* a is \[M, K\]"),
    ("rk.mma(tile, tile.T, tile) #", "c must be a 64x64 tile of f32"),
    (
        "rk.mma(tile[:8], tile.T[:, :8], atom=(16, 16, 16)) #",
        "8x8x32 product does not divide among 4 waves",
    ),
    ("out.store(0, tile[0]) #", "a tile of 32 f16 cannot be stored as i32"),
    ("out.store((0, 0), tile) #", "does not fit a tensor with 1 axis"),
    ("x.load((0, 0), (n, 4)) #", "must be an integer known at compile time.* a run-time i32"),
    ("x.load((0, 0.5), (4, 4)) #", "must be one integer, but is 0.5"),
    ("x.load((0, 0), (512, 512)) #", "each thread would hold 1024 elements"),
    ("x.lode(0) #", "has no .lode. It has T, atomic_add"),
    ("x.load(0) #", "needs the argument shape"),
    ("rk.zeros(4, kind=rk.f32) #", "has no parameter kind"),
    ("tile[0] = 1 #", "cannot be assigned"),
    ("if tile > 0: #\n    pass", "a 64x32 tile of i1 is not one truth value"),
    ("assert x.dtype == rk.f32, f'not {x.dtype}' #", "assertion failed: not f16"),
    ("for i in range(n):\n    y = i\nout[0] = y #", "y has no value unless the loop on line 6"),
    ("if n > 0:\n    y = 1\nout[0] = y #", "y has no value unless the branch on line 6"),
    ("for i in range(n):\n    tile = tile.to(rk.f32) #", "tile of f16 on one path.* tile of f32"),
    ("t = x\nif n > 0:\n    t = x.T\nt.shape #", "cannot choose at run time"),
    ("if rk.thread_id() < 3:\n    out[0] = tile.sum().to(rk.i32) #", "branch on line 6 depends on"),
    (
        "sums.atomic_add((n, 0), rk.full((64, 64), 1.0)) #",
        r"is not a tile's origin.*arange\(64\)\[:, None\]",
    ),
    ("if rk.thread_id() < 32:\n    out[n] += rk.thread_id() #", "all but one would be lost"),
    ("s = rk.shared(1, rk.i32)\ns[0] += out[rk.thread_id()] #", "all but one would be lost"),
    ("i = rk.thread_id()\nout.atomic_add(0, n) #", "every thread would do this"),
    ("rk.dot(tile, tile.T) #", r"rk has no dot\. Use a @ b"),
    ("rk.sum(tile) #", r"Use the tile's method, t\.sum"),
    ("tile.to(rk.float16) #", r"Use rk\.f16"),
    ("rk.program_id(0) #", r"rk\.grid"),
    ("rk.maximun(n, n) #", r"Did you mean rk\.maximum"),
    ("out.load(0, 8, other=1) #", "no parameter other. It has at, shape, fill, layout, cache. "),
    ("out.load(0, 8, mask=True) #", "no parameter mask.*reads as zero"),
    ("rk.zeros(4, shape=4) #", "was given shape twice"),
    ("tile[0] @ tile.T #", r"v\[None, :\]"),
    ("tile @ tile[0] #", r"v\[:, None\]"),
    ("tile.reshape(2, 32, 32) @ tile.reshape(4, 32, 16) #", r"a is \[B, M, K\]"),
    ("tile[n] #", "must be a constant.*Shared"),
    ("tile[rk.arange(4)] #", "must be a constant.*Shared"),
    ("rk.arange(n, n + 8) #", r"start \+ arange\(n\)"),
    ("rk.arange(8, 8) #", "is empty"),
    (
        "out.atomic_add(n, rk.full(64, 1)) #",
        r"is not a tile's origin.* atomic_add\(at \+ arange\(64\), tile\).*full\(tile.shape, at",
    ),
    ("out.atomic_max(rk.arange(32), tile.to(rk.i32)) #", "more elements than this index names"),
    ("x[0, rk.arange(32)] = tile #", "more elements than these indices name"),
    ("rk.shared(8, rk.f32)[8] #", "is 8, but must be from -8 to 7"),
    ("if rk.wave_id() == 0: #\n    rk.sync()\nout[0] = 1", "more often than others"),
    (
        "if rk.wave_id() < n:\n    rk.sync()\n    out[0] += 1 #",
        "must wait for other threads' accesses on line 8, but the loop or branch on line 6",
    ),
    (
        "for _ in rk.pipeline(rk.wave_id(), lambda k: x.window((k, 0), (64, 64))): #\n pass",
        "number of steps must be the same in all threads",
    ),
    (
        "rk.waves(2, 4)\nw = lambda k: (x.window((k, 0), (128, 64)), x.window((k, 0), (64, 128)))\n"
        "for _, a, b in rk.pipeline(n, w, 'pingpong', 1):\n s = a @ b\n out[0] = int(s.sum()) #",
        "in a ping-pong loop half the waves run a step behind",
    ),
    (LOOP + "):\n rk.release(a)\n a @ a #", "after its release"),
    (LOOP + "):\n b = a * 2\n rk.release(a)\n b.sum() #", "after its release"),
    (LOOP + "):\n rk.release(a, a) #", "only once"),
    (LOOP + "):\n if n > 0:\n  rk.release(a) #", "outside any run-time loop or branch"),
    (LOOP + ", 'pingpong'):\n rk.release(a)\n out[0] = int(tile.sum()) #", "run a step behind"),
    (LOOP + ", supply=('late',)): #\n pass", 'must be "each"'),
    (LOOP + ", supply=('each', 'once')): #\n pass", "1 windows, but 2 supplies"),
    ("rk.release(tile) #", "belongs in a pipeline's loop"),
    ("t = (1, 2)\nt[0] = 3 #", "a tuple of 2 cannot be changed"),
    ("def f(p):\n    p[0] = 1 #\nf(LIST)", "this list is from outside the kernel"),
    ("p = []\nfor i in range(n):\n    p.append(i) #", "length cannot change in a run-time loop"),
    ("p, q = [0], [1]\nif n > 0:\n    p = q\np[0] = 5 #", "another name may or may not hold"),
    ("p, q = [0], [1]\nif n > 0:\n    p = q\nq[0] = 5 #", "another name may or may not hold"),
    ("p, q = [0], [1]\nfor i in range(n): #\n    p[0] += 1\n    p = q", "may or may not hold"),
    ("p = [1]\nf = lambda q=p: q[0]\nif n > 0:\n    p = [5]\np[0] = 7 #", "may or may not hold"),
    ("def f(i):\n    out[i] = 1\n    return i > n\nany(f(i) for i in (0, 1)) #", "whether or not"),
    ("out.store(rk.wave_id() * 256, rk.arange(256)) #", "where this tile lies depends on the wave"),
    ("out[0] = int(x[rk.thread_id()].load(0, 8).sum()) #", "tile lies depends on the thread"),
    ("p = [None]\nif n > 0:\n    p[0] = 1\np[0] #", "this item is .* on one path"),
    ("p = [0]\ndef f():\n    p[0] = 1\n    return 1\nn and f() #", "change a list"),
    ("p = [0]\np[0] = p\nprint(p) #", "a tuple has at most"),
    ("[i for i in range(4) if i < n] #", "a comprehension's condition must be true or false at"),
    ("float('one') #", '"one" is not a number'),
    ("x[::2] #", "only a slice of a tuple or list can have a step"),
    ("rk.grid(out[0]) #", "must follow from shapes and integer parameters"),
    ("rk.grid(1)\nrk.grid(2) #", "states its grid once"),
    ("rk.waves(32) #", "from 1 to 16"),
    ("rk.shared((256, 256), rk.f32) #", "262144 bytes of LDS; gfx942 has 65536"),
    ("tile.relayout(rk.atom_layouts((16, 16, 16), rk.f16)[0]) #", "does not fit a 64x32 tile"),
    ("rk.from_registers(n, rocke.Layout([(4, 0, 1)], [])) #", "is for 4 threads, but the kernel"),
    ("rk.op.wgmma_fence() #", "gfx942 has no op wgmma_fence. It is on sm_90a"),
    ("rk.op.fadd(n, n) #", "a is i32, but must be float"),
    ("rk.op.nothing() #", 'unknown op "nothing"'),
    ("rk.mma(tile, tile.T, atom=(16, 16, 32)) #", "gfx942 has no 16x16x32 atom"),
    (
        "for _, a in rk.pipeline(n, lambda k: x.window((k, 0), (64, 64)), 'specialized'): #\n pass",
        "gfx942 has no TMA",
    ),
    ("for i in range(n):\n    break #", "cannot have `break`"),
    ("for i in range(n):\n    return #", "cannot have `return` inside a loop"),
    ("y = {1: 2} #", r"cannot have `\{1: 2\}`"),
    ("out[0] = ARRAY[0] #", "ARRAY is of the type ndarray"),
    ("out[0] = nobody #", "the name nobody is not defined"),
    ("rk.zeroes(3) #", "rk has no zeroes"),
    ("n // 0 #", "division by zero"),
    ("n + 2**40 #", "does not fit in i32"),
    ("n < 3_000_000_000 #", "3000000000 does not fit in i32, which < takes as signed"),
    ("min(200, tile.to(rk.i8)) #", "200 does not fit in i8"),
    ("2 ** tile.to(rk.f64) #", "computed in f32"),
    ("rk.op.load(out.pointer, 0, 4, result=rk.i32) if n else 0 #", "read by a pointer"),
    ("rk.shared(8, rk.f32)[-9] #", "is -9, but must be from -8 to 7"),
    ("np.exp(tile) #", "cannot call np.exp"),
    ("n > 0 and out.atomic_add(rk.thread_id(), 1) #", "whether or not the condition holds"),
    ("def f(i):\n    out[i] = 1\n    return 1\nf(0) if n else 0 #", "whether or not"),
    ("def f(i):\n    while i != 1:\n        i //= 2\n    return i\nn and f(n) #", "whether or"),
    ("if rk.thread_id() > n:\n    return\nrk.sync() #", "needs every thread.* on line 6"),
    ("def f():\n    if n > 0: #\n        return 1\nf()", "is 1 on one path.* but None on another"),
    ("y = None\nfor i in range(n):\n    y = i if y is None else y #", "is None on one path"),
    ("out[tile[0] < 0] = 0 #", r"a tile of 32 i1 is a mask.* where\(mask, a, b\)"),
    ("x[tile < 0, 0] #", "is a mask"),
    ("out.atomic_add(tile < 0, 1) #", "is a mask"),
    ("out[n < 0] = 0 #", "a run-time i1 is a mask"),
    ("x[n < 0, :] #", "is a mask"),
    ("rk.shared(8, rk.f32)[n < 0] #", "is a mask"),
    ("print(f'{n}') #", "cannot hold a run-time i32.* an argument of its own"),
    ("enumerate(range(n)) #", "its bounds are run-time values. Use it directly in a for"),
    ("reversed(range(0, 9, n)) #", "the step of a reversed range must be an integer known"),
    ("a, b, *c = (n,) #", "1 values cannot be unpacked into 3 names"),
    ("tile in (1, 2) #", "is not one truth value"),
    ("while True: #\n    pass", "never ends"),
    ("def again(): return again() #\nagain()", "nested more than 300 deep"),
    ("[[j for j in range(4096)] for i in range(4096)] #", "the kernel is too large"),
    ("t = ()\nfor i in rk.unroll(range(99)):\n    t = (t, t) #", "a tuple has at most"),
]


def define(tmp_path, body):
    path = tmp_path / "my kernel.py"
    path.write_text(HEAD + textwrap.indent(body, "    ") + "\n")
    lines = path.read_text().splitlines()
    marked = [i for i, line in enumerate(lines, 1) if line.endswith("#")]
    return runpy.run_path(str(path))["faulty"], path, marked


@pytest.mark.parametrize(("body", "message"), CASES, ids=[body for body, _ in CASES])
def test_a_mistake_is_named_at_its_line(tmp_path, body, message):
    kernel, path, (line,) = define(tmp_path, body)
    with pytest.raises((TypeError, ValueError), match=message) as caught:
        kernel.build("gfx942")
    first, source = str(caught.value).splitlines()[:2]
    assert first.startswith(f"{path}:{line}: ")
    assert source.endswith("#")


def test_copies_that_other_waves_start_cannot_depend_on_a_tile(tmp_path):
    body = """\
steps = tile.sum().to(rk.i32) #
for _, a in rk.pipeline(steps, lambda k: x.window((k * 64, 0), (64, 64)), "specialized"):
    out.store(0, a.sum(0).to(rk.i32))"""
    kernel, path, (line,) = define(tmp_path, body)
    with pytest.raises(ValueError, match=f"{re.escape(str(path))}:{line}: .*cannot depend on this"):
        kernel.build("sm_90a", x="f16:nu:8:tma")
    with pytest.raises(ValueError, match=r"Test x\.fits_tma"):
        kernel.build("sm_90a")


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"x": np.zeros((4, 4), np.float32)}, TypeError, "x must hold float16, not float32"),
        ({"x": np.zeros(4, np.float16)}, ValueError, "x must have 2 axes, not 1"),
        ({"x": None}, TypeError, "x must be an array"),
        ({"n": 1.5}, TypeError, "n must be a whole number"),
        ({"n": np.arange(3)}, TypeError, "n must be a whole number"),
        ({"n": 2**31}, ValueError, "does not fit in an i32"),
        ({"n": 2**16}, ValueError, "grid does not fit in 32 bits"),
        ({"m": 1}, TypeError, "unexpected keyword argument 'm'"),
    ],
)
def test_a_bad_argument_is_named(tmp_path, change, kind, message):
    kernel, _, _ = define(tmp_path, "rk.grid(n * n)")
    arguments = {"x": np.zeros((4, 4), np.float16), "out": np.zeros(1, np.int32), "n": 1}
    arguments["sums"] = np.zeros((1, 1), np.float32)
    with pytest.raises(kind, match=message):
        kernel(**arguments | change, device="emu:gfx942")


def test_a_grid_of_tiles_is_not_cut_to_32_bits():
    @rk.kernel
    def kernel(x, n: rk.i64):
        for at in rk.tiles(n, 64):
            x.store(at, rk.zeros(64))

    with pytest.raises(ValueError, match="grid does not fit in 32 bits"):
        kernel(np.zeros(64, np.float32), 2**32 + 1, device="emu:gfx942")


def test_a_bad_annotation_is_named():
    @rk.kernel
    def faulty(x, size: list):
        pass

    with pytest.raises(TypeError, match="size must be a Tensor, a scalar"):
        faulty.build()


def test_a_name_that_is_assigned_later_is_named():
    @rk.kernel
    def early(out):
        out[0] = later

    with pytest.raises(ValueError, match="later has no value yet"):
        early.build()
    later = 1


def test_a_verb_outside_a_kernel_says_so():
    with pytest.raises(RuntimeError, match="only inside a function decorated"):
        rk.zeros(4)


def test_a_damaged_program_is_refused_or_builds(tmp_path):
    kernel, _, _ = define(tmp_path, "for i in range(n):\n    out[i] = (tile @ tile.T).sum() > i")
    kinds = re.findall(r'\["(\w+)",\d', kernel.program)
    words = [*re.findall(r'"\w+"|-?\d+|null', kernel.program), "-1", "9" * 18, "[]", "{}"]
    spots = list(re.finditer(r'"\w+"|-?\d+|null', kernel.program))
    random, outcomes = np.random.default_rng(0), set()
    for _ in range(1500):
        spot = spots[random.integers(len(spots))]
        word = json.dumps(random.choice(kinds)) if random.random() < 0.3 else random.choice(words)
        text = kernel.program[: spot.start()] + word + kernel.program[spot.end() :]
        try:
            outcomes.add(type(rocke._native.Program(text).build("gfx942", {})).__name__)
        except (TypeError, ValueError):
            outcomes.add("refused")
    assert outcomes == {"KernelDef", "refused"}
    with pytest.raises(ValueError, match="nested more than 200"):
        rocke._native.Program("[" * 100000)
