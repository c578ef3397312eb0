"""An access that leaves its LDS buffer is a finding, also where it lands in another."""

import dataclasses
import os
import random
import re

import numpy as np
import pytest

import rocke
import rocke.lang as rk
from rocke.core.ir import F16, F32, I8, I16, I32, I64, IRBuilder, PtrType, VectorType

PROGRAMS = int(os.environ.get("ROCKE_TEST_LDS", "25"))
both_paths = pytest.mark.parametrize("codegen", ["llvm", "direct"])


class Program:
    """One wave, three buffers of 64 floats that start as 1, 2 and 3, and a run-time number n."""

    def __init__(self, arch="gfx942", **options):
        b = self.b = IRBuilder("k", arch=arch, **options)
        b.kernel.attrs["max_workgroup_size"] = 64
        self.out, self.n = b.param("out", PtrType(F32, "global")), b.param("n", I32)
        self.t = b.thread_id_x()
        self.arrays = [b.smem_alloc(F32, [64], name) for name in ("low", "mid", "high")]
        self.low, self.mid, self.high = self.arrays
        for value, array in enumerate(self.arrays, 1):
            b.smem_store(array, [self.t], float(value))
        b.sync()

    def finish(self, result=None, **options):
        b = self.b
        if result is None:
            b.sync()
            result = sum(b.smem_load(array, self.t) for array in self.arrays)
        b.global_store(self.out, self.t, result)
        self.artifact = rocke.compile_kernel(b.kernel, **options)
        return self

    def run(self, n, **options):
        out = np.zeros(64, np.float32)
        kernel = rocke.device(f"emu:{self.b.arch}").load(self.artifact.hsaco)["k"]
        kernel.launch(grid=1, block=64, args=[out, np.int32(n)], **options)
        return out

    def finding(self, n):
        with pytest.raises(rocke.KernelFault) as caught:
            self.run(n)
        assert caught.value.kind == "out-of-bounds"
        return str(caught.value)


def load(p):
    return p.b.smem_load(p.mid, p.t + p.n)


def store(p):
    p.b.smem_store(p.mid, [p.t + p.n], 5.0)


def atomic(p):
    p.b.lds_atomic_add(p.mid, [p.t + p.n], 5.0)


def uniform_atomic(p):
    p.b.lds_atomic_add(p.mid, [p.b.select(p.n < 0, p.n, p.n + 63)], 5.0)


def moved_pointer(p):
    return p.b.load(p.b.smem_ptr_add(p.b.smem_addr_of(p.mid), 4 * (p.t + p.n)), 0, 4, F32)


def chosen_within_one_buffer(p):
    at = p.b.select(p.t < 7, p.b.smem_ptr(p.mid, p.t + p.n), p.b.smem_ptr(p.mid, p.n + 63))
    return p.b.load(at, 0, 4, F32)


def carried_pointer(p):
    loop = p.b.scf_for_iter(0, 64, 1, [p.b.smem_ptr_add(p.mid, 4 * p.n), 0.0])
    with loop as (_, [at, total]):
        p.b.scf_yield(p.b.advance(at, 4), total + p.b.load(at, 0, 4, F32))
    return loop.results[1]


def invariant_load(p):
    loop = p.b.scf_for_iter(0, p.n + 3, 1, [0.0])
    with loop as (_, [total]):
        p.b.scf_yield(total * total + load(p))
    return loop.results[0]


@both_paths
@pytest.mark.parametrize("arch", ["gfx942", "gfx1201"])
@pytest.mark.parametrize(
    "access",
    [
        load,
        store,
        atomic,
        uniform_atomic,
        moved_pointer,
        chosen_within_one_buffer,
        carried_pointer,
        invariant_load,
    ],
)
def test_an_index_past_either_end_is_found(access, arch, codegen):
    p = Program(arch)
    p.finish(access(p), codegen=codegen).run(0)
    named = rf"of the LDS buffer 'mid' from {re.escape(__file__)}:\d+ \(256 bytes at address 256\)"
    assert re.search(f"accesses 4 bytes at offset 256 {named}", p.finding(1))
    assert re.search(f"accesses 4 bytes at offset -4 {named}", p.finding(-1))


@pytest.mark.parametrize("arch", ["gfx90a", "gfx950", "gfx1100"])
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("shifts", [(0, 1), (1, 0)])
def test_each_address_of_a_pair_has_its_own_buffer(arch, order, shifts):
    p = Program(arch)
    at = p.t % 32 + p.n
    sides = [(p.low, at + shifts[0]), (p.mid, at + shifts[1])][::order]
    p.finish(p.b.smem_load(*sides[0]) + p.b.smem_load(*sides[1]))
    assert re.search("ds_read2|ds_load_2addr", p.artifact.assembly)
    assert (p.run(31) == 3).all()
    assert f"offset 256 of the LDS buffer {'low' if shifts[0] else 'mid'!r}" in p.finding(32)


@both_paths
def test_neighbours_that_merge_are_still_checked(codegen):
    p = Program()
    p.finish(p.b.smem_load(p.low, p.n) + p.b.smem_load(p.low, p.n + 1), codegen=codegen).run(62)
    assert "of the LDS buffer 'low'" in p.finding(63)


@both_paths
@pytest.mark.parametrize("count", [4, 8, 16])
@pytest.mark.parametrize("stores", [False, True])
def test_a_vector_that_straddles_the_end_is_found(count, stores, codegen):
    p = Program()
    b = p.b
    odd = b.smem_alloc(F32, [2 * count - 2], "odd")
    b.smem_store(b.smem_alloc(F32, [64]), [p.t], 0.0)
    b.smem_store_vN(odd, [p.n * stores], b.vector_splat(b.const_f32(1.0), count), count)
    b.sync()
    loaded = b.smem_load_vN(odd, p.n * (not stores), dtype=F32, n=count)
    assert (p.finish(b.vector_sum(loaded), codegen=codegen).run(0) == count).all()
    assert "of the LDS buffer 'odd'" in p.finding(count)


@both_paths
def test_a_transposing_read_is_checked(codegen):
    p = Program("gfx950")
    halves = p.b.ds_read_tr16_b64(p.mid, p.t % 32 * 2 + p.n)
    p.finish(p.b.convert(halves[1], F32), codegen=codegen).run(0)
    assert "8 bytes at offset 256 of the LDS buffer 'mid'" in p.finding(2)


@both_paths
@pytest.mark.parametrize(("arch", "words"), [("gfx942", 1), ("gfx950", 4)])
def test_a_load_into_lds_is_checked(arch, words, codegen):
    p = Program(arch)
    b = p.b
    with b.scf_if(p.t < 64 // words):
        to = b.smem_ptr_add(b.smem_addr_of(p.mid), p.n)
        b.async_buffer_load_lds(b.buffer_rsrc(p.out, 256), to, p.t * 4 * words, 0, words)
    b.s_waitcnt(vmcnt=0)
    assert (p.finish(codegen=codegen).run(0) == 4).all()
    assert f"{4 * words} bytes at offset 256 of the LDS buffer 'mid'" in p.finding(16)


def test_a_kernel_without_lines_is_checked_and_names_no_file():
    p = Program(capture_loc=False)
    assert "LDS buffer 'mid' (256 bytes" in p.finish(load(p)).finding(1)
    assert __file__ not in p.artifact.llvm_text


def test_the_text_form_and_the_python_engine_keep_the_buffers():
    p = Program()
    p.mid = p.b.smem_alloc(F32, [64], 'a "größe"\\\n')
    p.finish(store(p), backend="both")
    text = rocke.print_ir(p.b.kernel)
    assert rocke.print_ir(rocke.parse_ir(text)) == text
    p.artifact = rocke.compile_kernel(rocke.parse_ir(text), backend="python")
    assert "größe" in p.finding(1)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('%x = load %p [0, 4] : i32 in "a" 8 64', "past the kernel's 64 bytes"),
        ('%x = const [0] : i32 in "a" 0 64', "const does not access LDS"),
        ('%x = load %p [0, 4] : i32 inside "a" 0 64', "after the word in"),
    ],
)
def test_a_wrong_array_in_the_text_form_is_refused(line, message):
    with pytest.raises(ValueError, match=message):
        rocke.parse_ir(f'kernel "k" lds=64 () {{\n%p = lds_address [0] : ptr<i32,lds>\n{line}\n}}')


@pytest.mark.parametrize(
    ("old", "new"), [(b"1: 3 0 256", b"1: 3 0 999"), (b"1: 3", b"1: 9"), (b" 1 1 0\0", b" 7 1 0\0")]
)
def test_a_damaged_map_costs_only_the_check(old, new):
    p = Program()
    whole = p.finish(load(p)).artifact.hsaco
    assert whole.count(old) == 1
    p.artifact = dataclasses.replace(p.artifact, hsaco=whole.replace(old, new))
    assert p.run(1)[63] == 3


def test_a_kernel_that_is_mended_for_errata_is_checked():
    p = Program("gfx950")
    b = p.b
    sums = b.vector_splat(load(p), 4)
    for depth in (32, 16):
        side = b.vector_splat(b.convert(p.t, F16), depth // 4)
        sums = b.mma(f"mfma_f32_16x16x{depth}_f16", side, side, sums)
    p.finish(b.vector_sum(sums), cache=False).run(0)
    assert "errata" in p.artifact.timings
    assert "LDS buffer 'mid' from" in p.finding(1)


def chosen_pointer(p):
    at = p.b.select(p.t < p.n, p.b.smem_ptr(p.low, p.t), p.b.smem_ptr(p.mid, p.t))
    return p.b.load(at, 0, 4, F32)


def chosen_value(p):
    return p.b.select(p.t < p.n, p.b.smem_load(p.low, p.t), p.b.smem_load(p.mid, p.t ^ 1))


def swapped_pointers(p):
    loop = p.b.scf_for_iter(0, p.n, 1, [p.b.smem_ptr(p.low, p.t), p.b.smem_ptr(p.mid, p.t), 0.0])
    with loop as (_, [now, later, total]):
        p.b.scf_yield(later, now, total + p.b.load(now, 0, 4, F32))
    return loop.results[2]


def last_and_first(p):
    return sum(p.b.smem_load(*at) for at in [(p.low, 62), (p.low, 63), (p.mid, 0)])


def distance_between_buffers(p):
    distance = p.b.address(p.high, I32) - p.b.address(p.low, I32)
    return p.b.load(p.b.smem_ptr_add(p.low, distance + 4 * p.t), 0, 4, F32)


def plain_address(p):
    return p.b.load(p.b.advance(p.b.lds_address(0, PtrType(F32, "lds")), 8 * p.t), 0, 4, F32)


@both_paths
@pytest.mark.parametrize(
    ("access", "total"),
    [
        (chosen_pointer, 3 + 61 * 2),
        (chosen_value, 3 + 61 * 2),
        (swapped_pointers, 64 * 4),
        (last_and_first, 64 * 4),
        (distance_between_buffers, 64 * 3),
        (plain_address, 32 * 3),
    ],
)
def test_an_instruction_may_serve_several_buffers(access, total, codegen):
    p = Program()
    assert p.finish(access(p), codegen=codegen).run(3).sum() == total


@pytest.mark.parametrize("last", [False, True])
def test_a_load_that_llvm_widens_may_read_the_padding(last):
    p = Program()
    b = p.b
    three = b.smem_alloc(I8, [3])
    if not last:
        b.smem_alloc(I8, [16])
    b.smem_store(three, [p.t % 3], 1)
    b.sync()
    p.finish(b.convert(b.vector_sum(b.smem_load_vN(three, 0, dtype=I8, n=3)), F32))
    assert "ds_read_b32" in p.artifact.assembly
    assert (p.run(0) == 3).all()


@both_paths
def test_dynamic_lds_is_reached_from_a_buffer(codegen):
    p = Program()
    p.b.smem_store(p.high, [p.t + p.n], 7.0)
    p.b.sync()
    p.finish(p.b.smem_load(p.high, (p.t ^ 1) + p.n), codegen=codegen)
    assert (p.run(32, shared_bytes=128) == 7).all()
    assert "offset 256 of the LDS buffer 'high'" in p.finding(32)


@rk.kernel
def by_pointer(out: rk.Tensor, n: rk.i32):
    rk.grid(1)
    rk.waves(1)
    first, second = rk.shared(64, rk.f32), rk.shared(64, rk.f32)
    t = rk.thread_id()
    second[t] = 2.0
    rk.op.store(rk.op.advance(first.pointer, 4 * (t + n)), rk.f32(1.0), 0, 4)
    rk.sync()
    out[t] = first[t ^ 1] + second[(t ^ 1) - n]


@both_paths
def test_the_languages_pointers_and_indices_name_their_buffer(codegen):
    out = np.zeros(64, np.float32)
    by_pointer(out, 0, device="emu:gfx942", codegen=codegen)
    assert (out == 3).all()
    with pytest.raises(rocke.KernelFault, match=r"offset 256 of the LDS buffer from .*\.py:\d+"):
        by_pointer(out, 1, device="emu:gfx942", codegen=codegen)


@rk.kernel
def by_index(out: rk.Tensor, n: rk.i32):
    rk.grid(1)
    buffer = rk.shared((4, 8), rk.f32)
    buffer[0, n] = 1.0
    rk.sync()
    out[0] = buffer[0, 0]


@both_paths
def test_an_index_outside_a_shared_buffers_shape_is_called_that(codegen):
    with pytest.raises(rocke.KernelFault, match="has an index outside the shape of the LDS buffer"):
        by_index(np.zeros(1, np.float32), 8, device="emu:gfx942", codegen=codegen)


@pytest.mark.parametrize(
    ("place", "found"), [("offset:@a+4", True), ("offset:4 in:@a", True), ("offset:4", False)]
)
def test_a_machine_instruction_stays_in_the_buffer_that_it_names(place, found):
    text = f"""kernel k
    lds @a 256 at 0
    lds @b 256 at 256
    vgpr %at
    thread_id %at, x
    v_lshlrev_b32 %at, 2, %at
    ds_bpermute_b32 %at, %at, %at
    ds_write_b32 %at, %at {place}
    """
    kernel = rocke.device("emu:gfx942").load(rocke.assemble(text, arch="gfx942"))["k"]
    if not found:
        kernel.launch(grid=1, block=64, args=[])
        return
    with pytest.raises(rocke.KernelFault, match=r"lane 63: .* offset 256 of the LDS buffer @a \("):
        kernel.launch(grid=1, block=64, args=[])


class RandomAccesses:
    """Accesses that stay in their buffers when n is 0, and invite LLVM to merge them."""

    def __init__(self, seed, arch):
        self.rng = rng = random.Random(seed)
        b = self.b = IRBuilder("k", arch=arch, capture_loc=rng.random() < 0.7)
        b.kernel.attrs["max_workgroup_size"] = 32
        self.out, self.n = b.param("out", PtrType(I32, "global")), b.param("n", I32)
        self.t = b.thread_id_x()
        self.dtype = rng.choice([I8, I16, I32, I32, I64])
        self.lengths = [rng.choice([3, 4, 6, 7, 8, 16, 32, 35, 64]) for _ in range(3)]
        self.arrays = [b.smem_alloc(self.dtype, [length]) for length in self.lengths]
        self.bases = [(b.const_i32(0), 0), (self.n, 0), (self.t >> 5, 0), (self.t & 3, 3)]
        self.bases = rng.sample([*self.bases, (self.t, 31), ((self.t & 1) * 4, 4)], 2)
        self.counts = rng.choice([[1], [1, 2], [1, 1, 2, 3, 4, 5, 6, 7, 8, 9, 16]])
        b.global_store(self.out, self.t, self.block(self.n, 2))

    def place(self, count):
        """A pointer to so many elements, and its alignment."""
        rng, size = self.rng, self.dtype.bits // 8
        array, length = rng.choice(list(zip(self.arrays, self.lengths)))
        base, most = rng.choice(self.bases)
        room = length - count - most
        if room < 0:
            return None
        index = rng.choice([0, min(1, room), max(room - 1, 0), room, rng.randint(0, room)])
        aligned = most == 0 and index * size % 16 == 0
        return self.b.smem_ptr(array, base + index), 16 if aligned else size

    def access(self, total):
        b, rng = self.b, self.rng
        count = rng.choice(self.counts)
        moved = VectorType(self.dtype, count)
        if (place := self.place(count)) is None:
            return total
        (at, align), other = place, self.place(count) or place
        kind = rng.choice(["load"] * 5 + ["store"] * 4 + ["value", "pointer", "atomic", "copy"])
        if kind == "store":
            value = b.convert(rng.choice([total, b.const_i32(1)]), self.dtype)
            b.store(at, b.vector_splat(value, count), 0, align)
            return total
        if kind == "atomic" and self.dtype.bits >= 32:
            return total + b.convert(b.atomic_add(at, b.convert(total, self.dtype)), I32)
        if (
            kind == "copy"
            and b.arch.startswith("gfx9")
            and count * self.dtype.bits >= 32
            and align >= 4
        ):
            with b.scf_if(self.t < 1):
                b.async_buffer_load_lds(b.buffer_rsrc(self.out, 128), at, 0, 0, 1)
        if kind == "pointer":
            at, align = b.select(self.t < 9, at, other[0]), min(align, other[1])
        value = b.load(at, 0, align, moved)
        if kind == "value":
            value = b.select(self.t < 9, value, b.load(other[0], 0, other[1], moved))
        return total + b.convert(b.vector_sum(value) if count > 1 else value, I32)

    def block(self, total, depth):
        b, rng = self.b, self.rng
        for _ in range(rng.randint(1, 2 + 5 * depth)):
            kind = rng.choice(
                ["access"] * 8 + ["sync"] * (depth == 2) + ["if", "for"] * (depth > 0)
            )
            if kind == "access":
                total = self.access(total)
            elif kind == "sync":
                b.sync()
            elif kind == "for":
                loop = b.scf_for_iter(0, self.n + 2, 1, [total])
                with loop as (_, [carried]):
                    b.scf_yield(self.block(carried, depth - 1))
                total = loop.results[0]
            else:
                branch = b.scf_if_else(rng.choice([self.t < 9, self.n < 1, self.n > 0]), [I32])
                with branch as sides:
                    for side in sides:
                        with side:
                            b.scf_yield(self.block(total, depth - 1))
                total = branch.results[0]
        return total


def instructions(code_object):
    """The .text section."""
    word = lambda at, size: int.from_bytes(code_object[at : at + size], "little")  # noqa: E731
    headers = (word(40, 8) + 64 * i for i in range(word(60, 2)))
    executable = next(header for header in headers if word(header + 8, 8) & 4)
    return code_object[word(executable + 24, 8) :][: word(executable + 32, 8)]


@pytest.mark.parametrize("arch", ["gfx942", "gfx950", "gfx1151", "gfx1201"])
def test_sound_programs_have_no_finding_and_the_same_instructions(arch):
    device = rocke.open_emulator(arch, sanitize=False)  # they race, and read what nothing wrote
    mapped = 0
    for seed in range(PROGRAMS):
        kernel = RandomAccesses(f"{arch} {seed}", arch).b.kernel
        bare = rocke.parse_ir(re.sub(r' in "[^"]*" \d+ \d+', "", rocke.print_ir(kernel)))
        for codegen in ("llvm", "direct"):
            checked, unchecked = (
                rocke.compile_kernel(each, codegen=codegen, cache=False).hsaco
                for each in (kernel, bare)
            )
            assert instructions(checked) == instructions(unchecked), (seed, codegen)
            mapped += checked != unchecked
            arguments = [np.zeros(32, np.int32), np.int32(0)]
            device.load(checked)["k"].launch(grid=1, block=32, args=arguments)
    assert mapped > PROGRAMS
