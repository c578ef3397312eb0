"""The suites of op_checks that reach memory."""

import numpy as np

from helpers import semantics
from helpers.lanes import dtype_of
from helpers.semantics import samples
from rocke.core.ir import I8, I16, I32, I64, VectorType
from rocke.core.types import parse_type


def _lds(k, size):
    return k.b.smem_alloc(I8, [size])


def accesses(k):
    b = k.b
    for kind in map(parse_type, ("i8", "f16", "i8x3", "f32", "i64", "i32x3", "f16x8", "f32x8")):
        a, size = samples(k.random, kind, k.threads), kind.bits // 8
        at, align = k.own(k.place(a)[0], kind)
        x = b.load_once(at, 0, align, kind)
        out, offset = k.place(np.zeros_like(a))
        b.store_once(k.own(out, kind)[0], x, 0, align)
        k.expect_memory(f"load_once and store_once of {kind}", offset, a, a.dtype)
        lds = _lds(k, k.threads * size + 16)
        b.store(k.own(lds, kind)[0], x, 16, align)
        b.sync() if size % 2 else b.sync_lds()
        mirrored = b.advance(lds, (k.threads - 1 - k.thread) * size)
        k.expect("through LDS", b.load(mirrored, 16, align, kind), a[::-1])
    k.expect(
        "address", b.address(mirrored, I32) - b.address(lds, I32), np.arange(k.threads)[::-1] * 32
    )
    k.expect(
        "address", b.address(at, I64) - b.address(b.advance(at, b.const_i64(-(2**33))), I64), 2**33
    )


_ATOMICS = {
    **{
        name: semantics.INTEGER_BINARY[name]
        for name in ("add", "smin", "smax", "umin", "umax", "and", "or", "xor")
    },
    "exchange": lambda old, new: new,
}


def atomics(k):
    b = k.b
    for space in ("global", "lds"):

        def cell(kind, array, space=space):
            if space == "global":
                return k.own(k.place(array)[0], kind)
            at, align = k.own(_lds(k, array.nbytes), kind)
            b.store(at, k.load(kind, array), 0, align)
            return at, align

        for kind in (I32, I64):
            held = samples(k.random, kind, k.threads)
            at, _ = cell(kind, held)
            for name, meaning in _ATOMICS.items():
                new = samples(k.random, kind, k.threads)
                k.expect(
                    f"before {name} in {space}", b.op(f"atomic_{name}", at, k.load(kind, new)), held
                )
                held = meaning(held, new)
            guess = held ^ samples(k.random, kind, k.threads) & 1
            k.expect(
                f"before cas in {space}",
                b.atomic_cas(at, k.load(kind, guess), b.const(5, kind)),
                held,
            )
            b.fence()
            k.expect(
                f"atomic_load in {space}", b.atomic_load(at, kind), np.where(guess == held, 5, held)
            )
            b.atomic_store(at, k.load(kind, guess))
            k.expect(f"atomic_store in {space}", b.atomic_load(at, kind), guess)
        for kind in map(parse_type, ("f32", "f64", "f16x2", "bf16x2")):
            held, new = k.random.integers(-50, 50, (2, k.threads, kind.count)).astype(
                dtype_of(kind)
            )
            at, align = cell(kind, held)
            k.expect(f"before fadd in {space}", b.atomic_fadd(at, k.load(kind, new)), held)
            k.expect(f"fadd in {space}", b.load(at, 0, align, kind), held + new)
    for kind in map(parse_type, ("i32", "f32")):
        total, offset = k.place(np.zeros(1, dtype_of(kind)))
        b.global_atomic_add(total, 0, b.convert(k.thread, kind))
        k.expect_memory("all lanes at one address", offset, [sum(range(k.threads))], dtype_of(kind))


def buffers(k):
    if not k.has("buffer_loads"):
        return NotImplemented
    b = k.b
    for kind in map(parse_type, ("i8", "f16", "f32", "i16x4", "i32x3", "f16x8")):
        a, size = samples(k.random, kind, k.threads), kind.bits // 8
        inside = np.arange(k.threads)[:, None] < 20
        source = b.buffer(k.place(a)[0], 20 * size)
        k.expect(
            "buffer_load", b.buffer_load(source, k.thread * size, 0, kind), np.where(inside, a, 0)
        )
        out, offset = k.place(np.ones_like(a))
        b.buffer_store(b.buffer(out, 20 * size), k.thread * size, 0, k.load(kind, a))
        k.expect_memory(f"buffer_store of {kind}", offset, np.where(inside, a, 1), a.dtype)
    for words in [1] * k.has("direct_to_lds") + [4] * k.has("direct_to_lds16"):
        kind = VectorType(I32, words)
        a = samples(k.random, kind, k.threads)
        lds = _lds(k, a.nbytes)
        source = b.buffer(k.place(a)[0], a.nbytes)
        b.async_buffer_load_lds(source, lds, (k.threads - 1 - k.thread) * 4 * words, 0, words)
        b.s_waitcnt(vmcnt=0, lgkmcnt=0)
        b.sync_lds()
        k.expect("buffer_to_lds", b.load(k.own(lds, kind)[0], 0, 4 * words, kind), a[::-1])
    return None


def lds_exchanges(k):
    if not k.has("lds_transpose") and not k.has("lds_matrices"):
        return NotImplemented
    b, lane = k.b, np.arange(k.threads)[:, None]
    kind = VectorType(I16, 4 if k.has("lds_transpose") else 8)
    a = samples(k.random, kind, k.threads)
    at, align = k.own(_lds(k, a.nbytes), kind)
    slot = np.arange(kind.count)
    if k.has("lds_transpose"):
        b.store(at, k.load(kind, a), 0, align)
        b.sync()
        wanted = a[(lane & ~15) + (lane >> 2 & 3) + 4 * slot, lane & 3]
        k.expect("lds_load_transposed", b.lds_load_transposed(at, 0, kind), wanted)
        octets, slot = a.view(np.int8), np.arange(8)
        wanted = octets[(lane & ~15) + (lane >> 3 & 1) + 2 * slot, lane & 7]
        k.expect("of bytes", b.lds_load_transposed(at, 0, VectorType(I8, 8)), wanted)
        return None
    b.copy_async(at, k.own(k.place(a)[0], kind)[0], 16, 16)
    b.copy_async_commit()
    b.copy_async_wait(0)
    b.sync()
    matrix, row, column = slot // 2 * 8, lane // 4, lane % 4 * 2 + slot % 2
    for suffix, wanted in (("", a[matrix + row, column]), ("_transposed", a[matrix + column, row])):
        held = b.op("ldmatrix" + suffix, at, 0, type=kind)
        k.expect("ldmatrix" + suffix, held, wanted)
        back, _ = k.own(_lds(k, a.nbytes), kind)
        b.op("stmatrix" + suffix, back, held, 0)
        b.sync()
        k.expect("stmatrix" + suffix, b.load(back, 0, 16, kind), a)
    return None
