#include "target/instruction_set.h"

#include <algorithm>

#include "support/error.h"
#include "support/text.h"

namespace rocke {
namespace {

// clang-format off
std::vector<InstructionSet> make_instruction_sets() {
  // gfx90a has none: it has hazards of its own, which the machine IR's passes do not know.
  const CodeRules gfx942 = {
      .sgprs = 102, .hidden_sgprs = 6, .lds_counter = 14,
      .padding = 0xbf800000, .padding_words = 256,
      .aligned_vgpr_pairs = true, .one_scalar_source = true, .expected_first = true,
      .add_carry = "v_addc_co_u32", .subtract_borrow = "v_subb_co_u32",
      .load_once = "nt", .store_once = "nt", .load_coherent = "sc1", .store_coherent = "sc1",
      .atomic_returning = "sc0",
      .write_back = {{"buffer_wbl2", "sc1"}, {"s_waitcnt", "vmcnt(0)"}},
      .invalidate = {{"buffer_inv", "sc1"}},
      .latencies = {4, 0, 0, 8, 16, 8, 64, 12, 128, 16, 800}};
  CodeRules gfx950 = gfx942;
  gfx950.latencies.lds_word = 4;
  const CodeRules gfx11 = {
      .sgprs = 106, .hidden_sgprs = 2, .lds_counter = 62,
      .padding = 0xbf9f0000, .padding_words = 96,
      // There are four, but two sources of one parity may lose an interlock (llvm-project#220348).
      .dual_banks = 2,
      .add_carry = "v_add_co_ci_u32", .subtract_borrow = "v_sub_co_ci_u32",
      .load_once = "slc dlc", .store_once = "glc slc dlc", .load_coherent = "glc",
      .atomic_returning = "glc",
      .invalidate = {{"buffer_gl1_inv"}, {"buffer_gl0_inv"}},
      .invalidate_in_workgroup = {{"buffer_gl0_inv"}},
      .latencies = {1, 1, 4, 0, 10, 2, 32, 3, 48, 4, 360}};
  const CodeRules gfx12 = {
      .sgprs = 106, .hidden_sgprs = 2, .lds_counter = 62,
      .padding = 0xbf9f0000, .padding_words = 96, .null_offset = true, .split_barrier = true,
      .dual_banks = 4,
      .add_carry = "v_add_co_ci_u32", .subtract_borrow = "v_sub_co_ci_u32",
      .load_once = "th:TH_LOAD_NT", .store_once = "th:TH_STORE_NT",
      .load_coherent = "scope:SCOPE_DEV", .store_coherent = "scope:SCOPE_DEV",
      .atomic = "scope:SCOPE_DEV", .atomic_returning = "th:TH_ATOMIC_RETURN scope:SCOPE_DEV",
      .invalidate = {{"global_inv", "scope:SCOPE_DEV"}},
      .invalidate_in_workgroup = {{"global_inv", "scope:SCOPE_SE"}},
      .latencies = gfx11.latencies};
  return {
      {.gpus = "gfx600 gfx601 gfx602 gfx700 gfx701 gfx702 gfx703 gfx704 gfx705 gfx801 gfx802 "
               "gfx803 gfx805 gfx810 gfx900 gfx902 gfx904 gfx906 gfx908 gfx909 gfx90c "
               "gfx9-generic gfx9-4-generic"},
      {.gpus = "gfx90a", .branch_opcodes = 0x3f4, .get_pc = 0xbe801c00, .stale_vccz = true,
       .wait_states = {{3, 0, 11, 9, 0, true}}},
      {.gpus = "gfx942", .branch_opcodes = 0x3f4, .get_pc = 0xbe801c00, .stale_vccz = true,
       .wait_states = {{3, 1, 11, 9, 2}}, .code = gfx942},
      {.gpus = "gfx950", .branch_opcodes = 0x3f4, .get_pc = 0xbe801c00, .stale_vccz = true,
       .drops_low_lane = true, .wait_states = {{4, 2, 19, 17, 2}}, .code = gfx950},
      {.gpus = "gfx1010 gfx1011 gfx1012 gfx1013 gfx1030 gfx1031 gfx1032 gfx1033 gfx1034 gfx1035 "
               "gfx1036 gfx10-1-generic gfx10-3-generic",
       .wave32 = true, .workgroup_processors = true},
      {.gpus = "gfx1100 gfx1101 gfx1102 gfx1103 gfx1150 gfx1151 gfx1152 gfx1153 gfx11-generic",
       .wave32 = true, .workgroup_processors = true, .true16 = true, .prefetch_lines = 63,
       .branch_opcodes = 0x7f00000000, .get_pc = 0xbe804700, .code = gfx11},
      {.gpus = "gfx1200 gfx1201 gfx12-generic",
       .wave32 = true, .workgroup_processors = true, .true16 = true, .dual_shares_sources = true,
       .ids_in_ttmp = true, .prefetch_lines = 255, .sgpr_read_hazard = true, .code = gfx12},
      {.gpus = "gfx1250 gfx1251", .wave32 = true, .true16 = true, .dual_shares_sources = true,
       .ids_in_ttmp = true, .prefetch_lines = 255},
  };
}
// clang-format on

}  // namespace

const InstructionSet* find_instruction_set(std::string_view gpu) {
  // Never freed, since the targets point into it.
  static const auto* table = new std::vector(make_instruction_sets());
  for (const InstructionSet& row : *table)
    if (row.gpus.find(gpu) != gpu.npos && std::ranges::count(split(row.gpus, " "), gpu) > 0)
      return &row;
  return nullptr;
}

const InstructionSet& instruction_set(std::string_view gpu) {
  if (const InstructionSet* row = find_instruction_set(gpu)) return *row;
  fail("{} is not an AMD GPU whose instructions rocke knows, such as gfx942.", in_quotes(gpu));
}

}  // namespace rocke
