// How a GEMM is tiled and scheduled: every choice that does not follow from the problem.
#pragma once

#include <array>
#include <string>
#include <string_view>

#include "kernels/settings.h"
#include "tile/pipeline.h"
#include "tile/tile_order.h"
#include "tile/writer.h"

namespace rocke {

struct GemmConfig {
  std::array<int, 3> tile{128, 128, 32};  // m, n, k
  std::array<int, 2> waves{2, 2};         // along m and n; for wgmma, groups of four waves
  std::array<int, 3> atom{16, 16, 16};
  tile::PipelineOptions pipeline;
  bool interleave = false;  // see tile::Mma
  tile::StorePath store = tile::StorePath::Shuffle;
  tile::TileOrder order;
  bool persistent = false;      // a workgroup takes one tile after another
  bool b_in_registers = false;  // it does not pass through LDS
  bool fold = false;            // see folded.h
  int min_waves = 0;            // see ir::KernelDef
  int teams = 1;                // two take tiles alternately; see tile/specialized.h
  bool waves_load = false;      // the epilogue's inputs come by tile::WaveReader, not as trailers

  auto operator<=>(const GemmConfig&) const = default;
};

// "tile=256x256x64 waves=2x4 atom=16x16x16 schedule=pingpong stages=1". Settings that keep their
// default may be left out, and a later one overrides an earlier. docs/gemm.md lists them.
std::vector<Setting> settings_of(GemmConfig& config);
inline std::string to_string(const GemmConfig& config) { return spec_text(config, 4); }

// What needs no target or problem. Call it before any arithmetic on a user's configuration.
void check_ranges(const GemmConfig& config);

}  // namespace rocke
