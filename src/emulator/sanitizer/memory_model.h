// What a kernel's instructions mean in LLVM's memory model for AMDGPU.
//
// Machine code has no "acquire" or "release". It has cache bits, waits and cache instructions:
//
//              atomic load   atomic store   release                 acquire
//   gfx90a     glc           as any store   wait                    buffer_wbinvl1_vol
//   gfx942/950 sc1           sc1            buffer_wbl2, wait       buffer_inv sc1
//   gfx11      glc           as any store   wait                    buffer_gl1_inv, buffer_gl0_inv
//   gfx12      SCOPE_DEV     SCOPE_DEV      wait                    global_inv scope:SCOPE_DEV
//
// Those are for the whole device. Within a workgroup nothing is needed, unless its waves may run on
// two compute units: then a release is a wait, and an acquire invalidates the nearest cache.
#pragma once

#include <cstdint>
#include <vector>

namespace rocke::emu {

struct Op;
struct Program;

enum class Scope : uint8_t { None, Workgroup, Device };

// The accesses of a wave that complete in order.
enum class AccessStream : uint8_t { Loads, Stores, Scalar, ScalarWrites };
constexpr uint32_t kStreams = 4;

struct Coherence {
  bool reads = false, writes = false;  // an atomic reads only if it returns what it found
  bool updates = false;                // a read-modify-write
  Scope scope = Scope::None;           // among whom it is atomic
  bool may_be_atomic = false;          // a store, where atomic stores have no mark
  bool widened = false;                // it may be an atomic on part of its dword
  bool guess = false;  // a plain load that counts as atomic, since a compare-and-swap checks it
  AccessStream stream = AccessStream::Loads;

  bool writes_back = false;
  bool invalidates_nearest = false, invalidates_shared = false;

  bool stores() const { return writes && !updates; }
  bool looks_atomic() const { return scope == Scope::Device && !guess; }
  bool reads_atomically() const { return reads && scope != Scope::None; }
  bool writes_atomically() const { return writes && (scope != Scope::None || may_be_atomic); }
  bool operator==(const Coherence&) const = default;
};

struct MemoryModel {
  bool split_workgroups = false;  // a workgroup's waves may use different vector caches
  bool needs_write_back = false;  // the device has several L2 caches
  bool reads_atomically = false;  // some instruction does; if none, flags carry nothing
  bool acquires = false;          // some instruction does, for the whole device
  bool invalidates_scalar_cache = false;
};

// Sets the program's `model`, and each instruction's `coherence` and `used_bytes`.
void apply_memory_model(Program& program);

// Where the results of loads go. Compilers read more than the source says in two ways, and neither
// is a fault.
//
// A scalar load of three dwords is rounded up to four, and so on. This gives an instruction's
// bytes, less the last dwords of such a load if nothing reads them.
uint8_t used_bytes(const Program& program, const Op& op);

// A loop of compare-and-swap starts from a guess, which LLVM and most authors read with a plain
// load. This gives the loads of global memory whose results may be what a swap compares with.
std::vector<uint32_t> loads_of_guesses(const Program& program);

}  // namespace rocke::emu
