#include "target/target.h"

#include <algorithm>
#include <array>

#include "support/error.h"
#include "support/numbers.h"
#include "support/text.h"
#include "target/names.h"

namespace rocke {
namespace {

// In the order of Feature.
constexpr auto kFeatureNames = std::to_array<std::string_view>(
    {"amdgpu", "ptx", "cdna", "cdna2", "cdna3", "cdna4", "rdna3", "rdna4", "buffer_loads",
     "direct_to_lds", "direct_to_lds16", "lds_transpose", "ocp_fp8", "hopper"});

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

}  // namespace

const std::vector<Target>& targets() {
  using enum Feature;
  constexpr int kKiB = 1024;
  // clang-format off
  static const std::vector<Target> table = {
    // name, aliases,
    //   wave, LDS,     banks, registers (SIMD, wave), SIMDs, units, dies, descriptor, features
    {"gfx90a", {"mi210", "mi250", "mi250x"},
         64,  64 * kKiB, 32,  512, 512, 4, 104, 1, 0x00027000,
         {Amdgpu, Cdna, Cdna2, BufferLoads, DirectToLds}},
    {"gfx942", {"mi300", "mi300a", "mi300x", "mi308x", "mi325x"},
         64,  64 * kKiB, 32,  512, 512, 4, 304, 8, 0x00027000,
         {Amdgpu, Cdna, Cdna3, BufferLoads, DirectToLds}},
    {"gfx950", {"mi350", "mi350x", "mi355", "mi355x"},
         64, 160 * kKiB, 64,  512, 512, 4, 256, 8, 0x00027000,
         {Amdgpu, Cdna, Cdna4, BufferLoads, DirectToLds, DirectToLds16, LdsTranspose, OcpFp8}},
    {"gfx1100", {"rx7900xt", "rx7900xtx", "w7900"},
         32,  64 * kKiB, 32, 1536, 256, 4,  96, 1, 0x31014000,
         {Amdgpu, Rdna3, BufferLoads}},
    {"gfx1151", {"strixhalo", "strix-halo"},
         32,  64 * kKiB, 32, 1536, 256, 4,  40, 1, 0x31014000,
         {Amdgpu, Rdna3, BufferLoads}},
    {"gfx1200", {"rx9060", "rx9060xt"},
         32,  64 * kKiB, 32, 1536, 256, 4,  32, 1, 0x31014000,
         {Amdgpu, Rdna4, BufferLoads, OcpFp8}},
    {"gfx1201", {"rx9070", "rx9070xt", "r9700"},
         32,  64 * kKiB, 32, 1536, 256, 4,  64, 1, 0x31014000,
         {Amdgpu, Rdna4, BufferLoads, OcpFp8}},
    {"sm_90a", {"sm_90", "sm90", "sm90a", "h100", "h200", "hopper"},
         32, 227 * kKiB, 32,  512, 255, 4, 132, 1, 0,
         {Ptx, Hopper}},
  };
  // clang-format on
  return table;
}

std::string_view name(Feature feature) { return kFeatureNames.at(static_cast<size_t>(feature)); }

std::optional<Feature> find_feature(std::string_view name) {
  const auto* found = std::ranges::find(kFeatureNames, name);
  if (found == kFeatureNames.end()) return std::nullopt;
  return static_cast<Feature>(found - kFeatureNames.begin());
}

bool Target::has(Feature feature) const { return std::ranges::count(features, feature) > 0; }

int Target::resident_workgroups(int threads, int lds, int vgprs, int sgprs) const {
  constexpr int kCdnaSgprs = 800;  // of a SIMD. RDNA has enough for every wave.
  const int slots =
      has(Feature::Cdna) ? std::min(8, kCdnaSgprs / round_up(std::max(sgprs, 1), 16)) : 16;
  const int waves = std::min(slots, registers / round_up(std::max(vgprs, 1), register_granule()));
  const int workgroups = waves * simds / ceil_div(threads, wave_size);
  return lds > 0 ? std::min(workgroups, lds_bytes * compute_units_of_processor() / lds)
                 : workgroups;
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
