#include "analysis/mix.h"

#include <utility>

namespace rocke::analysis {

std::string_view kind_of(const isa::Instruction& instruction) {
  // The first prefix that matches decides.
  static constexpr std::pair<std::string_view, std::string_view> kPrefixes[] = {
      {"v_mfma", "mfma"},
      {"v_smfmac", "mfma"},
      {"v_wmma", "wmma"},
      {"v_swmmac", "wmma"},
      {"v_", "valu"},
      {"ds_read", "ds_read"},
      {"ds_load", "ds_read"},
      {"ds_write", "ds_write"},
      {"ds_store", "ds_write"},
      {"ds_", "ds_other"},
      {"buffer_load", "buffer_load"},
      {"buffer_store", "buffer_store"},
      {"buffer_atomic", "atomic"},
      {"global_load_lds", "global_load_lds"},
      {"global_load", "global_load"},
      {"global_store", "global_store"},
      {"global_atomic", "atomic"},
      {"flat_load", "global_load"},
      {"flat_store", "global_store"},
      {"flat_atomic", "atomic"},
      {"scratch_load", "scratch_load"},
      {"scratch_store", "scratch_store"},
      {"s_load", "smem"},
      {"s_buffer_load", "smem"},
      {"s_barrier", "s_barrier"},
      {"s_wait_alu", "s_wait_alu"},
      {"s_waitcnt_depctr", "s_wait_alu"},
      {"s_wait", "s_waitcnt"},
      {"s_branch", "branch"},
      {"s_cbranch", "branch"},
      {"s_nop", "s_nop"},
      {"s_setprio", "hint"},
      {"s_delay_alu", "hint"},
      {"s_clause", "hint"},
      {"s_endpgm", "other"},
      {"s_", "salu"},
  };
  const std::string& name = instruction.mnemonic;
  if (name.starts_with("buffer_load") && instruction.has("lds")) return "buffer_load_lds";
  // The two halves of a split barrier are one barrier.
  if (name.starts_with("s_barrier_signal")) return "other";
  for (const auto& [prefix, kind] : kPrefixes)
    if (name.starts_with(prefix)) return kind;
  return "other";
}

}  // namespace rocke::analysis
