# Written by tools/generate.py from src/ir/ops.json.
from rocke.core._builder import Builder, Operand
from rocke.core._values import Value
from rocke.core.types import Type

class TableOps(Builder):
    def undefined(self, type: Type) -> Value:
        """Any value. It costs no instruction."""
    def add(self, a: Operand, b: Operand) -> Value:
        """a + b, wrapping."""
    def add_nuw(self, a: Operand, b: Operand) -> Value:
        """a + b, wrapping."""
    def sub(self, a: Operand, b: Operand) -> Value:
        """a - b, wrapping."""
    def mul(self, a: Operand, b: Operand) -> Value:
        """a * b, wrapping."""
    def and_(self, a: Operand, b: Operand) -> Value:
        """Bitwise and."""
    def land(self, a: Operand, b: Operand) -> Value:
        """Bitwise and."""
    def vector_and(self, a: Operand, b: Operand) -> Value:
        """Bitwise and."""
    def or_(self, a: Operand, b: Operand) -> Value:
        """Bitwise or."""
    def lor(self, a: Operand, b: Operand) -> Value:
        """Bitwise or."""
    def vector_or(self, a: Operand, b: Operand) -> Value:
        """Bitwise or."""
    def xor(self, a: Operand, b: Operand) -> Value:
        """Bitwise exclusive or."""
    def shl(self, a: Operand, b: Operand) -> Value:
        """a shifted left by b, which is less than the width."""
    def vector_shl(self, a: Operand, b: Operand) -> Value:
        """a shifted left by b, which is less than the width."""
    def lshr(self, a: Operand, b: Operand) -> Value:
        """a shifted right by b, filling with zeros."""
    def vector_lshr(self, a: Operand, b: Operand) -> Value:
        """a shifted right by b, filling with zeros."""
    def ashr(self, a: Operand, b: Operand) -> Value:
        """a shifted right by b, filling with its sign."""
    def div(self, a: Operand, b: Operand) -> Value:
        """Signed a / b, rounded toward zero."""
    def mod(self, a: Operand, b: Operand) -> Value:
        """Signed remainder, with the sign of a."""
    def udiv(self, a: Operand, b: Operand) -> Value:
        """Unsigned a / b."""
    def umod(self, a: Operand, b: Operand) -> Value:
        """Unsigned remainder."""
    def smin(self, a: Operand, b: Operand) -> Value:
        """The signed smaller."""
    def vector_smin(self, a: Operand, b: Operand) -> Value:
        """The signed smaller."""
    def smax(self, a: Operand, b: Operand) -> Value:
        """The signed larger."""
    def vector_smax(self, a: Operand, b: Operand) -> Value:
        """The signed larger."""
    def umin(self, a: Operand, b: Operand) -> Value:
        """The unsigned smaller."""
    def umax(self, a: Operand, b: Operand) -> Value:
        """The unsigned larger."""
    def mul_hi(self, a: Operand, b: Operand) -> Value:
        """The high half of the unsigned product."""
    def umul_hi_i32(self, a: Operand, b: Operand) -> Value:
        """The high half of the unsigned product."""
    def popcount(self, x: Operand) -> Value:
        """The number of bits that are set."""
    def leading_zeros(self, x: Operand) -> Value:
        """The number of zero bits above the highest one."""
    def trailing_zeros(self, x: Operand) -> Value:
        """The number of zero bits below the lowest one."""
    def cmp_eq(self, a: Operand, b: Operand) -> Value:
        """a == b."""
    def cmp_ne(self, a: Operand, b: Operand) -> Value:
        """a != b."""
    def cmp_lt(self, a: Operand, b: Operand) -> Value:
        """Signed a < b."""
    def cmp_le(self, a: Operand, b: Operand) -> Value:
        """Signed a <= b."""
    def cmp_gt(self, a: Operand, b: Operand) -> Value:
        """Signed a > b."""
    def cmp_ge(self, a: Operand, b: Operand) -> Value:
        """Signed a >= b."""
    def cmp_ult(self, a: Operand, b: Operand) -> Value:
        """Unsigned a < b."""
    def cmp_ule(self, a: Operand, b: Operand) -> Value:
        """Unsigned a <= b."""
    def fadd(self, a: Operand, b: Operand) -> Value:
        """a + b."""
    def fsub(self, a: Operand, b: Operand) -> Value:
        """a - b."""
    def fmul(self, a: Operand, b: Operand) -> Value:
        """a * b."""
    def fdiv(self, a: Operand, b: Operand) -> Value:
        """a / b, correctly rounded."""
    def fmin(self, a: Operand, b: Operand) -> Value:
        """The smaller; a number wins over NaN."""
    def fmax(self, a: Operand, b: Operand) -> Value:
        """The larger; a number wins over NaN."""
    def fma(self, a: Operand, b: Operand, c: Operand) -> Value:
        """a * b + c, rounded once."""
    def vector_fma(self, a: Operand, b: Operand, c: Operand) -> Value:
        """a * b + c, rounded once."""
    def fneg(self, x: Operand) -> Value:
        """-x."""
    def fabs(self, x: Operand) -> Value:
        """The magnitude of x."""
    def copysign(self, a: Operand, b: Operand) -> Value:
        """a's magnitude with b's sign."""
    def floor(self, x: Operand) -> Value:
        """Rounds down to a whole number."""
    def ceil(self, x: Operand) -> Value:
        """Rounds up to a whole number."""
    def rint(self, x: Operand) -> Value:
        """Rounds to the nearest whole number, ties to even."""
    def rint_f32(self, x: Operand) -> Value:
        """Rounds to the nearest whole number, ties to even."""
    def sqrt(self, x: Operand) -> Value:
        """The square root, correctly rounded."""
    def fcmp_eq(self, a: Operand, b: Operand) -> Value:
        """a == b."""
    def fcmp_ne(self, a: Operand, b: Operand) -> Value:
        """a != b; true for NaN."""
    def fcmp_lt(self, a: Operand, b: Operand) -> Value:
        """a < b."""
    def fcmp_le(self, a: Operand, b: Operand) -> Value:
        """a <= b."""
    def fcmp_gt(self, a: Operand, b: Operand) -> Value:
        """a > b."""
    def fcmp_ge(self, a: Operand, b: Operand) -> Value:
        """a >= b."""
    def exp2_fast(self, x: Operand) -> Value:
        """2 to the power x, by the hardware's approximation. Subnormal results are zero."""
    def rcp_fast(self, x: Operand) -> Value:
        """1 / x, by the hardware's approximation. Subnormal results are zero."""
    def sin_turns(self, x: Operand) -> Value:
        """sin(2 pi x) for x from -0.5 to 0.5, by the hardware's approximation."""
    def cos_turns(self, x: Operand) -> Value:
        """cos(2 pi x) for x from -0.5 to 0.5, by the hardware's approximation."""
    def select(self, condition: Operand, a: Operand, b: Operand) -> Value:
        """a where the condition holds, else b."""
    def masked_select(self, condition: Operand, a: Operand, b: Operand) -> Value:
        """a where the condition holds, else b."""
    def vector_select(self, condition: Operand, a: Operand, b: Operand) -> Value:
        """a where the condition holds, else b."""
    def trunc(self, x: Operand, type: Type) -> Value:
        """The low bits."""
    def vector_trunc(self, x: Operand, type: Type) -> Value:
        """The low bits."""
    def zext(self, x: Operand, type: Type) -> Value:
        """Widens with zeros."""
    def sext(self, x: Operand, type: Type) -> Value:
        """Widens with the sign."""
    def vector_sext(self, x: Operand, type: Type) -> Value:
        """Widens with the sign."""
    def fptrunc(self, x: Operand, type: Type) -> Value:
        """Rounds to a narrower float, to nearest even."""
    def fpext(self, x: Operand, type: Type) -> Value:
        """Widens a float exactly."""
    def sitofp(self, x: Operand, type: Type) -> Value:
        """A signed integer as the nearest float."""
    def uitofp(self, x: Operand, type: Type) -> Value:
        """An unsigned integer as the nearest float."""
    def fptosi(self, x: Operand, type: Type) -> Value:
        """Rounds toward zero to a signed integer, which must fit."""
    def fptoui(self, x: Operand, type: Type) -> Value:
        """Rounds toward zero to an unsigned integer, which must fit."""
    def fp8_to_f32(self, x: Operand) -> Value:
        """Widens two 8-bit floats exactly."""
    def f32_to_fp8(self, x: Operand, type: Type) -> Value:
        """Rounds two floats, each NaN or within the finite range of T, to nearest even."""
    def bitcast(self, x: Operand, type: Type) -> Value:
        """The same bits as another type."""
    def vec_bitcast(self, x: Operand, type: Type) -> Value:
        """The same bits as another type."""
    def thread_id_x(self) -> Value:
        """The thread's index in its workgroup, along x."""
    def thread_id_y(self) -> Value:
        """The thread's index in its workgroup, along y."""
    def thread_id_z(self) -> Value:
        """The thread's index in its workgroup, along z."""
    def block_id_x(self) -> Value:
        """The workgroup's index in the grid, along x."""
    def block_id_y(self) -> Value:
        """The workgroup's index in the grid, along y."""
    def block_id_z(self) -> Value:
        """The workgroup's index in the grid, along z."""
    def block_dim_x(self) -> Value:
        """The number of threads of a workgroup along x."""
    def block_dim_y(self) -> Value:
        """The number of threads of a workgroup along y."""
    def block_dim_z(self) -> Value:
        """The number of threads of a workgroup along z."""
    def grid_dim_x(self) -> Value:
        """The number of workgroups along x."""
    def grid_dim_y(self) -> Value:
        """The number of workgroups along y."""
    def grid_dim_z(self) -> Value:
        """The number of workgroups along z."""
    def lane_id(self) -> Value:
        """The thread's index in its wave."""
    def uniform(self, x: Operand) -> Value:
        """The first lane's x. It tells the compiler that a value is the same in the whole wave."""
    def readfirstlane(self, x: Operand) -> Value:
        """The first lane's x. It tells the compiler that a value is the same in the whole wave."""
    def to_sgpr_u32(self, x: Operand) -> Value:
        """The first lane's x. It tells the compiler that a value is the same in the whole wave."""
    def shuffle(self, x: Operand, lane: Operand) -> Value:
        """The x of the lane that each lane names."""
    def read_lane(self, x: Operand, lane: Operand) -> Value:
        """The x of one lane, which all lanes name alike."""
    def readlane(self, x: Operand, lane: Operand) -> Value:
        """The x of one lane, which all lanes name alike."""
    def ballot(self, condition: Operand) -> Value:
        """A bit for each lane, set where the condition holds."""
    def butterfly(self, x: Operand, mask: int) -> Value:
        """The x of the lane whose index differs by the bits of the mask."""
    def ds_swizzle_xor(self, x: Operand, mask: int) -> Value:
        """The x of the lane whose index differs by the bits of the mask."""
    def permute_quads(self, x: Operand, pattern: int) -> Value:
        """Within each four lanes, lane i takes the x of the lane in bits 2i and 2i + 1 of the pattern."""
    def rotate_rows(self, x: Operand, by: int) -> Value:
        """Within each 16 lanes, lane i takes the x of lane (i - by) mod 16."""
    def swap_rows(self, x: Operand) -> Value:
        """The x of the lane 16 away, with no trip through LDS."""
    def swap_lanes(self, a: Operand, b: Operand, bit: int) -> Value:
        """Exchanges b in lanes whose `bit` is clear with a in their partners, and gives the new a and b."""
    def lds_address(self, offset: int, type: Type) -> Value:
        """A byte of the workgroup's LDS."""
    def advance(self, p: Operand, bytes: Operand) -> Value:
        """A pointer moved by a signed number of bytes."""
    def address(self, p: Operand, type: Type) -> Value:
        """A pointer as a number."""
    def load(self, p: Operand, offset: int, align: int, type: Type) -> Value:
        """Reads at p + offset bytes, which is a multiple of align."""
    def store(self, p: Operand, value: Operand, offset: int, align: int) -> None:
        """Writes at p + offset bytes, which is a multiple of align."""
    def load_once(self, p: Operand, offset: int, align: int, type: Type) -> Value:
        """As load, for data that caches need not keep."""
    def store_once(self, p: Operand, value: Operand, offset: int, align: int) -> None:
        """As store, for data that caches need not keep."""
    def atomic_load(self, p: Operand, type: Type) -> Value:
        """Reads what any workgroup last wrote. Like all atomics it orders no other access; see fence."""
    def atomic_store(self, p: Operand, value: Operand) -> None:
        """Writes for all workgroups to see."""
    def atomic_add(self, p: Operand, value: Operand) -> Value:
        """Adds in one step, and gives the old value."""
    def atomic_smin(self, p: Operand, value: Operand) -> Value:
        """Keeps the signed smaller in one step, and gives the old value."""
    def atomic_smax(self, p: Operand, value: Operand) -> Value:
        """Keeps the signed larger in one step, and gives the old value."""
    def atomic_umin(self, p: Operand, value: Operand) -> Value:
        """Keeps the unsigned smaller in one step, and gives the old value."""
    def atomic_umax(self, p: Operand, value: Operand) -> Value:
        """Keeps the unsigned larger in one step, and gives the old value."""
    def atomic_and(self, p: Operand, value: Operand) -> Value:
        """Bitwise and in one step, and gives the old value."""
    def atomic_or(self, p: Operand, value: Operand) -> Value:
        """Bitwise or in one step, and gives the old value."""
    def atomic_xor(self, p: Operand, value: Operand) -> Value:
        """Bitwise exclusive or in one step, and gives the old value."""
    def atomic_exchange(self, p: Operand, value: Operand) -> Value:
        """Writes in one step, and gives the old value."""
    def atomic_fadd(self, p: Operand, value: Operand) -> Value:
        """Adds floats in one step, in GPU memory, and gives the old value. It may flush subnormals."""
    def atomic_cas(self, p: Operand, expected: Operand, value: Operand) -> Value:
        """Writes `value` if the memory holds `expected`, and gives the old value."""
    def sleep(self) -> None:
        """Yields for some tens of cycles, as a loop that polls should."""
    def buffer(self, p: Operand, bytes: Operand) -> Value:
        """A descriptor of `bytes` bytes at p. Both are the same in every lane."""
    def buffer_rsrc(self, p: Operand, bytes: Operand) -> Value:
        """A descriptor of `bytes` bytes at p. Both are the same in every lane."""
    def buffer_to_lds_4(self, from_: Operand, offset: Operand, to: Operand) -> None:
        """Starts a copy of 4 bytes a lane to LDS at to + 4 * lane; `to` is the same in every lane. The data is there after wait_loads."""
    def buffer_to_lds_16(self, from_: Operand, offset: Operand, to: Operand) -> None:
        """Starts a copy of 16 bytes a lane to LDS at to + 16 * lane; `to` is the same in every lane. The data is there after wait_loads."""
    def wait_loads(self, count: int) -> None:
        """Waits until at most `count` of the wave's global accesses are unfinished."""
    def wait_lds(self, count: int) -> None:
        """Waits until at most `count` of the wave's LDS and scalar accesses are unfinished."""
    def copy_async(self, to: Operand, from_: Operand, bytes: Operand, size: int) -> None:
        """Starts a copy of `size` aligned bytes to LDS. The first `bytes` are read, and the rest are zero."""
    def copy_async_commit(self) -> None:
        """Closes a group of this thread's copies."""
    def copy_async_wait(self, count: int) -> None:
        """Waits until at most `count` groups of copies are unfinished."""
    def copy_async_arrive(self, barrier: Operand) -> None:
        """Arrives at a barrier once this thread's copies so far are done."""
    def lds_load_transposed(self, p: Operand, offset: int, type: Type) -> Value:
        """Each 16 lanes read a 4x16 block of 16-bit elements, four a lane, and each lane gets one column."""
    def ldmatrix(self, p: Operand, offset: int, type: Type) -> Value:
        """Reads four 8x8 matrices of 16-bit elements. Lane l points at row l % 8 of matrix l / 8."""
    def ldmatrix_transposed(self, p: Operand, offset: int, type: Type) -> Value:
        """As ldmatrix, with each matrix transposed."""
    def stmatrix(self, p: Operand, value: Operand, offset: int) -> None:
        """Writes what ldmatrix reads."""
    def stmatrix_transposed(self, p: Operand, value: Operand, offset: int) -> None:
        """Writes what ldmatrix_transposed reads."""
    def sync(self) -> None:
        """A barrier of the workgroup. What any thread wrote before it, all can read after it."""
    def sync_lds(self) -> None:
        """As sync, for LDS only. Loads from global memory stay in flight, also those into LDS."""
    def sync_lds_only(self) -> None:
        """As sync, for LDS only. Loads from global memory stay in flight, also those into LDS."""
    def sync_some(self, id: int, threads: int) -> None:
        """As sync, among the `threads` threads that use this barrier id."""
    def sync_named(self, id: Operand, threads: int) -> None:
        """As sync_some, with the id, from 1 to 15, in a register."""
    def arrive_named(self, id: Operand, threads: int) -> None:
        """Counts toward such a barrier, and goes on."""
    def sync_cluster(self) -> None:
        """As sync, among all threads of the cluster."""
    def set_priority(self, level: int) -> None:
        """The wave's priority in issuing instructions."""
    def s_setprio(self, level: int) -> None:
        """The wave's priority in issuing instructions."""
    def opaque(self, x: Operand) -> Value:
        """x, which the compiler neither looks through nor moves."""
    def optimization_barrier(self, x: Operand) -> Value:
        """x, which the compiler neither looks through nor moves."""
    def keep(self, x: Operand) -> None:
        """Has x computed by here. It costs no instruction."""
    def wgmma_fence(self) -> None:
        """Orders register accesses before the wgmma ops that follow."""
    def wgmma_commit(self) -> None:
        """Closes a group of wgmma ops."""
    def wgmma_wait(self, count: int) -> None:
        """Waits until at most `count` groups are unfinished."""
    def wgmma_result(self, c: Operand) -> Value:
        """An accumulator after its wgmma_wait. No use of the result moves above this."""
    def mbarrier_init(self, barrier: Operand, count: int) -> None:
        """Sets up a barrier in 8 bytes of LDS, whose phases each take `count` arrivals."""
    def mbarrier_arrive(self, barrier: Operand) -> None:
        """Arrives at a barrier."""
    def mbarrier_arrive_at(self, barrier: Operand, rank: Operand) -> None:
        """Arrives at the same barrier in another workgroup of the cluster."""
    def mbarrier_expect(self, barrier: Operand, bytes: Operand) -> None:
        """Arrives, and makes the phase also wait for `bytes` bytes of TMA copies."""
    def mbarrier_wait(self, barrier: Operand, parity: Operand) -> None:
        """Waits for the end of the phase with this parity."""
    def mbarrier_expect_more(self, barrier: Operand, bytes: Operand) -> None:
        """Makes the phase also wait for `bytes` bytes of TMA copies, without arriving."""
    def fence_async(self) -> None:
        """Makes this thread's LDS writes visible to TMA and wgmma."""
    def tma_prefetch(self, map: Operand) -> None:
        """Fetches a tensor map ahead of its first use."""
    def tma_load(self, map: Operand, at: Operand, to: Operand, barrier: Operand) -> None:
        """Starts a copy of one box of a four-axis tensor map to LDS, counted at the barrier."""
    def tma_multicast(self, map: Operand, at: Operand, to: Operand, barrier: Operand, mask: Operand) -> None:
        """As tma_load, to each workgroup of the cluster whose bit is in the mask."""
    def tma_store(self, map: Operand, at: Operand, from_: Operand) -> None:
        """Starts a copy of one box from LDS, as a group of its own."""
    def bulk_load(self, from_: Operand, bytes: Operand, to: Operand, barrier: Operand) -> None:
        """Starts a copy of a multiple of 16 aligned bytes to LDS, counted at the barrier."""
    def bulk_add(self, to: Operand, from_: Operand, bytes: Operand) -> None:
        """Starts adding floats from LDS to global memory, as a group like those of tma_store."""
    def tma_store_wait(self, count: int) -> None:
        """Waits until at most `count` of this thread's stores still read LDS."""
    def registers_release(self, count: int) -> None:
        """Lowers the registers of four waves to `count` a thread."""
    def registers_acquire(self, count: int) -> None:
        """Raises the registers of four waves to `count` a thread, once others have released them."""
    def mfma_f32_16x16x16_f16(self, a: Operand, b: Operand, c: Operand) -> Value:
        """a b + c on a 16x16x16 block."""
    def mfma_f32_16x16x16_bf16(self, a: Operand, b: Operand, c: Operand) -> Value:
        """a b + c on a 16x16x16 block."""
    def mfma_f32_32x32x8_f16(self, a: Operand, b: Operand, c: Operand) -> Value:
        """a b + c on a 32x32x8 block."""
    def mfma_f32_32x32x8_bf16(self, a: Operand, b: Operand, c: Operand) -> Value:
        """a b + c on a 32x32x8 block."""
    def mfma_f32_16x16x32_f16(self, a: Operand, b: Operand, c: Operand) -> Value:
        """a b + c on a 16x16x32 block."""
    def mfma_f32_16x16x32_bf16(self, a: Operand, b: Operand, c: Operand) -> Value:
        """a b + c on a 16x16x32 block."""
    def mfma_f32_32x32x16_f16(self, a: Operand, b: Operand, c: Operand) -> Value:
        """a b + c on a 32x32x16 block."""
    def mfma_f32_32x32x16_bf16(self, a: Operand, b: Operand, c: Operand) -> Value:
        """a b + c on a 32x32x16 block."""
    def mfma_f32_16x16x4_f32(self, a: Operand, b: Operand, c: Operand) -> Value:
        """a b + c on a 16x16x4 block."""
    def mfma_f32_16x16x8_tf32(self, a: Operand, b: Operand, c: Operand) -> Value:
        """a b + c on a 16x16x8 block. The low 13 bits of a and b are ignored."""
    def mfma_f32_16x16x32_fp8(self, a: Operand, b: Operand, c: Operand) -> Value:
        """a b + c on a 16x16x32 block."""
    def mfma_f32_16x16x32_bf8(self, a: Operand, b: Operand, c: Operand) -> Value:
        """a b + c on a 16x16x32 block."""
    def mfma_i32_16x16x16_i8(self, a: Operand, b: Operand, c: Operand) -> Value:
        """a b + c on a 16x16x16 block."""
    def mfma_i32_16x16x32_i8(self, a: Operand, b: Operand, c: Operand) -> Value:
        """a b + c on a 16x16x32 block."""
    def mfma_i32_16x16x64_i8(self, a: Operand, b: Operand, c: Operand) -> Value:
        """a b + c on a 16x16x64 block."""
    def mfma_scale_f32_16x16x128(self, a: Operand, b: Operand, c: Operand, scale_a: Operand, scale_b: Operand, format_a: int, format_b: int, byte_a: int, byte_b: int) -> Value:
        """a b + c on a 16x16x128 block. The formats are e4m3, e5m2, e2m3, e3m2 and e2m1, in that order. One byte of each scale holds an E8M0 factor for 32 elements."""
    def mfma_f32_32x32x2_f32(self, a: Operand, b: Operand, c: Operand) -> Value:
        """a b + c on a 32x32x2 block."""
    def mfma_f32_32x32x4_tf32(self, a: Operand, b: Operand, c: Operand) -> Value:
        """a b + c on a 32x32x4 block. The low 13 bits of a and b are ignored."""
    def mfma_f32_32x32x16_fp8(self, a: Operand, b: Operand, c: Operand) -> Value:
        """a b + c on a 32x32x16 block."""
    def mfma_f32_32x32x16_bf8(self, a: Operand, b: Operand, c: Operand) -> Value:
        """a b + c on a 32x32x16 block."""
    def mfma_i32_32x32x8_i8(self, a: Operand, b: Operand, c: Operand) -> Value:
        """a b + c on a 32x32x8 block."""
    def mfma_i32_32x32x16_i8(self, a: Operand, b: Operand, c: Operand) -> Value:
        """a b + c on a 32x32x16 block."""
    def mfma_i32_32x32x32_i8(self, a: Operand, b: Operand, c: Operand) -> Value:
        """a b + c on a 32x32x32 block."""
    def mfma_scale_f32_32x32x64(self, a: Operand, b: Operand, c: Operand, scale_a: Operand, scale_b: Operand, format_a: int, format_b: int, byte_a: int, byte_b: int) -> Value:
        """a b + c on a 32x32x64 block. The formats are e4m3, e5m2, e2m3, e3m2 and e2m1, in that order. One byte of each scale holds an E8M0 factor for 32 elements."""
    def wmma_rdna3_f32_16x16x16_f16(self, a: Operand, b: Operand, c: Operand) -> Value:
        """a b + c on a 16x16x16 block."""
    def wmma_f32_16x16x16_f16(self, a: Operand, b: Operand, c: Operand) -> Value:
        """a b + c on a 16x16x16 block."""
    def wmma_rdna3_f32_16x16x16_bf16(self, a: Operand, b: Operand, c: Operand) -> Value:
        """a b + c on a 16x16x16 block."""
    def wmma_f32_16x16x16_bf16(self, a: Operand, b: Operand, c: Operand) -> Value:
        """a b + c on a 16x16x16 block."""
    def wmma_rdna4_f32_16x16x16_f16(self, a: Operand, b: Operand, c: Operand) -> Value:
        """a b + c on a 16x16x16 block."""
    def wmma_gfx12_f32_16x16x16_f16(self, a: Operand, b: Operand, c: Operand) -> Value:
        """a b + c on a 16x16x16 block."""
    def wmma_rdna4_f32_16x16x16_bf16(self, a: Operand, b: Operand, c: Operand) -> Value:
        """a b + c on a 16x16x16 block."""
    def wmma_gfx12_f32_16x16x16_bf16(self, a: Operand, b: Operand, c: Operand) -> Value:
        """a b + c on a 16x16x16 block."""
    def wmma_rdna3_i32_16x16x16_i8(self, a: Operand, b: Operand, c: Operand) -> Value:
        """a b + c on a 16x16x16 block."""
    def wmma_rdna4_i32_16x16x16_i8(self, a: Operand, b: Operand, c: Operand) -> Value:
        """a b + c on a 16x16x16 block."""
    def wmma_rdna4_f32_16x16x16_fp8(self, a: Operand, b: Operand, c: Operand) -> Value:
        """a b + c on a 16x16x16 block."""
    def mma_f32_16x8x16_f16(self, a: Operand, b: Operand, c: Operand) -> Value:
        """a b + c on a 16x8x16 block."""
    def mma_f32_16x8x16_bf16(self, a: Operand, b: Operand, c: Operand) -> Value:
        """a b + c on a 16x8x16 block."""
    def mma_f32_16x8x8_tf32(self, a: Operand, b: Operand, c: Operand) -> Value:
        """a b + c on a 16x8x8 block."""
    def mma_f32_16x8x32_fp8(self, a: Operand, b: Operand, c: Operand) -> Value:
        """a b + c on a 16x8x32 block."""
    def mma_i32_16x8x32_i8(self, a: Operand, b: Operand, c: Operand) -> Value:
        """a b + c on a 16x8x32 block."""
    def tma_load_patches(self, map: Operand, at: Operand, to: Operand, barrier: Operand, column: Operand, row: Operand) -> None:
        """As tma_load from an im2col map: one tap of each window, from the one whose corner is `at`."""
    def wgmma_f16(self, a: Operand, b: Operand, c: Operand, keep: int, transpose_a: int, transpose_b: int) -> Value:
        """Starts a b + keep c on a 64xNx16 block, for four waves. a and b describe LDS; N is twice c's length."""
    def wgmma_f16_registers(self, a: Operand, b: Operand, c: Operand, keep: int, transpose_b: int) -> Value:
        """As wgmma_f16, with a in registers."""
    def wgmma_bf16(self, a: Operand, b: Operand, c: Operand, keep: int, transpose_a: int, transpose_b: int) -> Value:
        """Starts a b + keep c on a 64xNx16 block, for four waves. a and b describe LDS; N is twice c's length."""
    def wgmma_bf16_registers(self, a: Operand, b: Operand, c: Operand, keep: int, transpose_b: int) -> Value:
        """As wgmma_bf16, with a in registers."""
    def wgmma_tf32(self, a: Operand, b: Operand, c: Operand, keep: int) -> Value:
        """Starts a b + keep c on a 64xNx8 block, for four waves. a and b describe LDS; N is twice c's length."""
    def wgmma_tf32_registers(self, a: Operand, b: Operand, c: Operand, keep: int) -> Value:
        """As wgmma_tf32, with a in registers."""
    def wgmma_fp8e4m3(self, a: Operand, b: Operand, c: Operand, keep: int) -> Value:
        """Starts a b + keep c on a 64xNx32 block, for four waves. a and b describe LDS; N is twice c's length."""
    def wgmma_fp8e4m3_registers(self, a: Operand, b: Operand, c: Operand, keep: int) -> Value:
        """As wgmma_fp8e4m3, with a in registers."""
    def wgmma_bf8e5m2(self, a: Operand, b: Operand, c: Operand, keep: int) -> Value:
        """Starts a b + keep c on a 64xNx32 block, for four waves. a and b describe LDS; N is twice c's length."""
    def wgmma_bf8e5m2_registers(self, a: Operand, b: Operand, c: Operand, keep: int) -> Value:
        """As wgmma_bf8e5m2, with a in registers."""
    def wgmma_fp8e4m3_bf8e5m2(self, a: Operand, b: Operand, c: Operand, keep: int) -> Value:
        """Starts a b + keep c on a 64xNx32 block, for four waves. a and b describe LDS; N is twice c's length."""
    def wgmma_bf8e5m2_fp8e4m3(self, a: Operand, b: Operand, c: Operand, keep: int) -> Value:
        """Starts a b + keep c on a 64xNx32 block, for four waves. a and b describe LDS; N is twice c's length."""
    def fmax_of_numbers(self, a: Operand, b: Operand) -> Value:
        """The larger of two numbers; unspecified for NaN. It spares AMD the quieting of each operand."""
    def sync_wave(self) -> None:
        """As sync, among the lanes of one wave."""
    def global_add(self, p: Operand, value: Operand, offset: int) -> None:
        """Adds four floats to 16 aligned bytes, each in one step. It may flush subnormals."""
    def wgmma_i8(self, a: Operand, b: Operand, c: Operand, keep: int) -> Value:
        """Starts a b + keep c on a 64xNx32 block, for four waves. a and b describe LDS; N is twice c's length."""
    def wgmma_i8_registers(self, a: Operand, b: Operand, c: Operand, keep: int) -> Value:
        """As wgmma_i8, with a in registers."""
    def mbarrier_invalidate(self, barrier: Operand) -> None:
        """Frees a barrier's LDS for other uses."""
