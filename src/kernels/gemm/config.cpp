#include "kernels/gemm/config.h"

#include "kernels/pipeline_settings.h"

namespace rocke {

std::vector<Setting> settings_of(GemmConfig& c) {
  return with_pipeline({{"tile", c.tile}, {"waves", c.waves}, {"atom", c.atom}}, c.pipeline,
                       {{"interleave", c.interleave},
                        {"store", c.store, {"direct", "shuffle", "tma", "elements"}},
                        {"band", c.order.band},
                        {"dies", c.order.dies},
                        {"chunk", c.order.chunk},
                        {"persistent", c.persistent},
                        {"min_waves", c.min_waves},
                        {"b_in_registers", c.b_in_registers},
                        {"fold", c.fold},
                        {"teams", c.teams},
                        {"waves_load", c.waves_load}});
}

void check_ranges(const GemmConfig& config) {
  for (const int side : config.tile)
    check_range("a side of the tile", side, 1, tile::kMaxTileExtent);
  for (const int waves : config.waves)
    check_range("the number of waves along an axis", waves, 1, 32);
  check_range("band", config.order.band, 1, 64);
  check_range("dies", config.order.dies, 1, 64);
  check_range("chunk", config.order.chunk, 1, 4096);
  check_range("the number of waves on a SIMD", config.min_waves, 0, 8);
  check_range("teams", config.teams, 1, 2);
  check_range("cluster", config.pipeline.cluster, 1, 2);
}

}  // namespace rocke
