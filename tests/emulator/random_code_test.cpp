// Whatever bits a code object holds, the emulator runs them or reports a fault. In the sanitized
// build this also shows that no instruction reaches outside the emulator's own state.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <random>

#include "emulator/emulator.h"
#include "support/system.h"
#include "toolchain/assembler.h"

namespace rocke {
namespace {

constexpr uint32_t kSlots = 1000, kSlotWords = 4;

// k(memory, slot) gives its registers small values and pointers, and jumps to one slot of a table.
std::string kernel_text(const std::string& arch, const std::string& table) {
  const bool cdna = arch.starts_with("gfx9");
  return format(R"(
.amdhsa_code_object_version 5
.globl k
.p2align 8
.type k,@function
k:
  s_load_dwordx4 s[4:7], s[0:1], 0
  s_waitcnt lgkmcnt(0)
  .irp n, 1,2,3,4,5,6,7
    v_lshlrev_b32 v\n, \n / 2, v0
  .endr
  s_mov_b64 s[0:1], s[4:5]
  s_mov_b64 s[2:3], 0x27000
  s_mov_b32 m0, 4
  s_getpc_b64 s[8:9]
  s_add_u32 s8, s8, s6
  s_addc_u32 s9, s9, 0
  s_setpc_b64 s[8:9]
{0}
.rodata
.p2align 6
.amdhsa_kernel k
  .amdhsa_user_sgpr_kernarg_segment_ptr 1
  .amdhsa_group_segment_fixed_size 1030
  .amdhsa_private_segment_fixed_size 64
  .amdhsa_next_free_vgpr 136
  .amdhsa_next_free_sgpr 16
  {1}
.end_amdhsa_kernel
.amdgpu_metadata
amdhsa.version: [1, 2]
amdhsa.kernels:
  - {{.name: k, .symbol: k.kd, .kernarg_segment_size: 16, .kernarg_segment_align: 8,
     .group_segment_fixed_size: 1030, .private_segment_fixed_size: 64, .wavefront_size: {2},
     .sgpr_count: 16, .vgpr_count: 136, .max_flat_workgroup_size: 128,
     .args: [{{.offset: 0, .size: 8, .value_kind: global_buffer}},
             {{.offset: 8, .size: 4, .value_kind: by_value}}]}}
.end_amdgpu_metadata
)",
                table, cdna ? ".amdhsa_accum_offset 128" : ".amdhsa_wavefront_size32 1",
                cdna ? 64 : 32);
}

// Most opcodes of two words start with two ones, and most valid operands have few.
std::string random_table(std::mt19937& random) {
  const auto sparse = [&] {
    uint32_t bits = random();
    for (uint32_t more = random() % 4; more > 0; --more) bits &= random();
    return bits;
  };
  std::string table;
  for (uint32_t slot = 0; slot < kSlots; ++slot) {
    const uint32_t opcode = (random() & 0xffff0000) | (slot % 4 != 0 ? 0xc0000000 : 0);
    const uint32_t first = opcode | (sparse() & 0xffff), second = sparse();
    table += format(".long {}, {}\ns_endpgm\ns_endpgm\n", first, second);
  }
  return table;
}

void run_random_instructions(bool warns) {
  std::mt19937 random(std::stoul(environment("ROCKE_TEST_SEED").value_or("0")));
  for (const std::string& arch : emulated_arches()) {
    const auto binary = assemble(kernel_text(arch, random_table(random)), arch);
    uint32_t warned = 0;
    const EmulatorOptions options{.sanitize = random() % 2 == 0,
                                  .max_instructions = 200,
                                  .warn = warns ? fault_kinds("all") : std::set<FaultKind>{},
                                  .on_warnings = [&](auto) { ++warned; }};
    const auto kernel = open_emulator(arch, options)->load(binary)->function("k");
    std::vector<uint8_t> memory(3 * 4096, 1);
    const auto middle = reinterpret_cast<uint64_t>(&memory[4096]);
    uint32_t ran = 0, faulted = 0;
    for (uint32_t slot = 0; slot < kSlots; ++slot) {
      const LaunchPlan plan{.block = {slot % 2 != 0 ? 64U : 37U},
                            .arguments = {Pointer{middle}, Scalar::of(12 + 4 * kSlotWords * slot)}};
      try {
        kernel->launch({.plan = plan, .host_memory = {{middle, 4096, true, "memory"}}});
        ++ran;
      } catch (const KernelFault&) {
        ++faulted;
      }
    }
    EXPECT_GT(ran, kSlots / 50) << arch;
    EXPECT_GT(warns ? warned : faulted, kSlots / 50) << arch;
    EXPECT_TRUE(!warns || faulted == 0) << arch;
    EXPECT_EQ(std::count(memory.begin(), memory.begin() + 4096, 1), 4096) << arch;
    EXPECT_EQ(std::count(memory.end() - 4096, memory.end(), 1), 4096) << arch;
  }
}

TEST(Emulator, RunsOrRefusesRandomInstructions) { run_random_instructions(false); }
TEST(Emulator, StaysInsideItsArraysWhenEveryFindingIsAWarning) { run_random_instructions(true); }

TEST(Emulator, TimesRandomInstructions) {
  std::mt19937 random(std::stoul(environment("ROCKE_TEST_SEED").value_or("0")));
  for (const std::string& arch : emulated_arches()) {
    const auto binary = assemble(kernel_text(arch, random_table(random)), arch);
    const auto device = open_emulator(
        arch, {.max_instructions = 2000, .warn = fault_kinds("all"), .on_warnings = [](auto) {}});
    const auto kernel = device->load(binary)->function("k");
    std::vector<uint8_t> memory(4096, 1);
    const auto address = reinterpret_cast<uint64_t>(memory.data());
    for (uint32_t slot = 0; slot < kSlots; slot += 47) {
      const LaunchPlan plan{
          .grid = {1 + slot % 3},
          .block = {slot % 2 != 0 ? 128U : 37U},
          .arguments = {Pointer{address}, Scalar::of(12 + 4 * kSlotWords * slot)}};
      const double seconds = device->time({}, [&] {
        kernel->launch({.plan = plan, .host_memory = {{address, 4096, true, "memory"}}});
      });
      EXPECT_TRUE(std::isfinite(seconds) && seconds > 0) << arch << ", slot " << slot;
    }
  }
}

TEST(Emulator, PrintsWarningsThatNoCallbackTakes) {
  const auto binary = assemble(kernel_text("gfx942", "s_trap 2"), "gfx942");
  const auto device = open_emulator("gfx942", {.warn = {FaultKind::Unsupported}});
  const LaunchPlan plan{.block = {64}, .arguments = {Pointer{0}, Scalar::of(uint32_t{12})}};
  testing::internal::CaptureStderr();
  device->load(binary)->function("k")->launch({.plan = plan});
  EXPECT_TRUE(
      testing::internal::GetCapturedStderr().starts_with("rocke: warning: unsupported in kernel"));
}

}  // namespace
}  // namespace rocke
