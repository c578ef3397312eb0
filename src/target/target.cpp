#include "target/target.h"

#include <algorithm>
#include <array>

#include "support/error.h"
#include "support/numbers.h"
#include "support/text.h"
#include "target/instruction_set.h"
#include "target/names.h"

namespace rocke {
namespace {

// In the order of Feature.
// clang-format off
constexpr auto kFeatureNames = std::to_array<std::string_view>({
    "amdgpu", "ptx", "mfma", "mfma_shallow_i8", "mfma_i8", "mfma_tf32", "mfma_ocp_fp8",
    "mfma_double_depth", "mfma_scaled", "wmma", "wmma_repeated", "wmma_halved", "wgmma", "fnuz_fp8",
    "ocp_fp8", "packed_conversions", "packed_bf16", "vector_atomics", "wave64", "agprs",
    "register_transfer", "swap_rows", "swap_lanes", "buffer_loads", "direct_to_lds",
    "direct_to_lds16", "lds_transpose", "lds_matrices", "tma", "combined_counter", "store_counter",
    "split_counters", "mbarriers", "clusters", "early_launch", "flushes_subnormal_factors",
    "short_fp8_sums"});
// clang-format on

// "gfx942:sramecc+:xnack-" without its feature settings. Code objects leave both features unset,
// which matches a device in any mode.
std::string_view without_settings(std::string_view text) {
  for (bool found = true; found;) {
    found = false;
    for (const std::string_view setting : {":sramecc+", ":sramecc-", ":xnack+", ":xnack-"}) {
      if (!text.ends_with(setting)) continue;
      text.remove_suffix(setting.size());
      found = true;
    }
  }
  return text;
}

const Target* find_target(std::string_view spelling) {
  const std::string text = normalized(spelling);
  const std::string_view wanted = without_settings(text);
  for (const Target& row : targets())
    if (row.name == wanted || std::ranges::count(row.aliases, wanted) > 0) return &row;
  return nullptr;
}

std::vector<Target> make_targets() {
  using enum Feature;
  constexpr int kKiB = 1024;
  // clang-format off
  const auto with = [](std::vector<Feature> base, std::initializer_list<Feature> more) {
    base.insert(base.end(), more);
    return base;
  };
  const std::vector
      cdna = {Amdgpu, Mfma, Wave64, Agprs, BufferLoads, DirectToLds, CombinedCounter},
      rdna3 = {Amdgpu, Wmma, WmmaRepeated, SwapRows, BufferLoads, StoreCounter},
      rdna4 = {Amdgpu, Wmma, WmmaHalved, OcpFp8, SwapRows, BufferLoads, SplitCounters};
  std::vector<Target> table = {
    // name, aliases, generations,
    //   wave, LDS, banks; registers: SIMD, wave, granule, SGPRs; slots, SIMDs;
    //   compute units: processor, card; dies, descriptor, wide reads,
    //   rates, features
    {"gfx90a", {"mi210", "mi250", "mi250x"}, {"cdna", "cdna2"},
         64,  64 * kKiB, 32,  512, 512,  8, 800,  8, 4, 1, 104, 1, 0x00027000, {1, 2, 20},
         {0.8e12, 0.125, 1, 1.1e11,  70e9, 14e9, 0.4e-6, 3.2e-6, 2.2e-6},
         with(cdna, {MfmaShallowI8, FlushesSubnormalFactors})},
    {"gfx942", {"mi300", "mi300a", "mi300x", "mi308x", "mi325x"}, {"cdna", "cdna3"},
         64,  64 * kKiB, 32,  512, 512,  8, 800,  8, 4, 1, 304, 8, 0x00027000, {1, 2, 20},
         {1.3e12, 0.125, 2, 1.3e11,  64e9, 14e9, 0.5e-6, 1.8e-6, 1.8e-6, {{"mi325", 16e9}}},
         with(cdna, {MfmaI8, MfmaTf32, FnuzFp8})},
    {"gfx950", {"mi350", "mi350x", "mi355", "mi355x"}, {"cdna", "cdna4"},
         64, 160 * kKiB, 64,  512, 512,  8, 800,  8, 4, 1, 256, 8, 0x00027000, {1, 2, 12, 20},
         {3.4e12, 0.125, 2, 1.5e11,  64e9, 24e9, 0.5e-6, 1.8e-6, 1.8e-6},
         with(cdna, {MfmaI8, MfmaOcpFp8, MfmaDoubleDepth, MfmaScaled, OcpFp8, PackedConversions,
                     SwapLanes, DirectToLds16, LdsTranspose})},
    {"gfx1100", {"rx7900xt", "rx7900xtx", "w7900"}, {"rdna3"},
         32,  64 * kKiB, 32, 1536, 256, 24,   0, 16, 4, 2,  96, 1, 0x31014000, {},
         {0.6e12, 0.125, 1, 1.6e11,  60e9,  9e9, 0.3e-6, 3.2e-6, 2.2e-6}, rdna3},
    {"gfx1151", {"strixhalo", "strix-halo"}, {"rdna3"},
         32,  64 * kKiB, 32, 1536, 256, 24,   0, 16, 4, 2,  40, 1, 0x31014000, {},
         {0.6e12, 0.125, 1, 1.6e11,  60e9,  6e9, 0.3e-6, 3.2e-6, 2.2e-6}, rdna3},
    {"gfx1200", {"rx9060", "rx9060xt"}, {"rdna4"},
         32,  64 * kKiB, 32, 1536, 256, 24,   0, 16, 4, 2,  32, 1, 0x31014000, {},
         {1.2e12, 0.125, 2, 1.8e11,  60e9,  9e9, 0.3e-6, 3.2e-6, 2.2e-6}, rdna4},
    {"gfx1201", {"rx9070", "rx9070xt", "r9700"}, {"rdna4"},
         32,  64 * kKiB, 32, 1536, 256, 24,   0, 16, 4, 2,  64, 1, 0x31014000, {},
         {1.2e12, 0.125, 2, 1.8e11,  60e9,  9e9, 0.3e-6, 3.2e-6, 2.2e-6}, rdna4},
    {"sm_90a", {"sm_90", "sm90", "sm90a", "h100", "h200", "hopper"}, {"hopper"},
         32, 227 * kKiB, 32,  512, 255,  8,   0, 16, 4, 1, 132, 1, 0, {},
         {3.2e12, 0.075, 1.8, 2.2e11, 106e9, 30.5e9, 0.53e-6, 3.9e-6, 3.3e-6, {{"h100", 21.5e9}}},
         {Ptx, Wgmma, PackedConversions, PackedBf16, VectorAtomics, RegisterTransfer, LdsMatrices,
          Tma, Mbarriers, Clusters, EarlyLaunch, ShortFp8Sums}},
  };
  // clang-format on
  for (Target& row : table)
    if (row.has(Amdgpu)) row.isa = &instruction_set(row.name);
  return table;
}

}  // namespace

const std::vector<Target>& targets() {
  static const std::vector<Target> table = make_targets();
  return table;
}

std::string_view name(Feature feature) { return kFeatureNames.at(static_cast<size_t>(feature)); }

std::optional<Feature> find_feature(std::string_view name) {
  const auto* found = std::ranges::find(kFeatureNames, name);
  if (found == kFeatureNames.end()) return std::nullopt;
  return static_cast<Feature>(found - kFeatureNames.begin());
}

bool Target::has(Feature feature) const { return std::ranges::count(features, feature) > 0; }

std::optional<bool> Target::has_named(std::string_view wanted) const {
  if (const auto feature = find_feature(wanted)) return has(*feature);
  const auto is_of = [&](const Target& row) {
    return std::ranges::count(row.generations, wanted) > 0;
  };
  if (std::ranges::none_of(targets(), is_of)) return std::nullopt;
  return is_of(*this);
}

int Target::resident_workgroups(int threads, int lds, int vgprs, int used_sgprs) const {
  int waves = std::min(wave_slots, registers / round_up(std::max(vgprs, 1), register_granule));
  if (sgprs > 0) waves = std::min(waves, sgprs / round_up(std::max(used_sgprs, 1), 16));
  const int workgroups = waves * simds / ceil_div(threads, wave_size);
  return lds > 0 ? std::min(workgroups, lds_bytes * compute_units_of_processor / lds) : workgroups;
}

const Target& target(std::string_view spelling) {
  if (const Target* row = find_target(spelling)) return *row;
  fail("unknown target {}. The targets are {}.", in_quotes(spelling), join(known_arches()));
}

std::vector<std::string> known_arches() {
  std::vector<std::string> names;
  for (const Target& row : targets()) names.emplace_back(row.name);
  return names;
}

std::optional<std::string> find_arch(std::string_view spelling) {
  if (const Target* row = find_target(spelling)) return std::string(row->name);
  return std::nullopt;
}

std::string canonical_arch(std::string_view spelling) { return std::string(target(spelling).name); }

}  // namespace rocke
