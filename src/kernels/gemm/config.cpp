#include "kernels/gemm/config.h"

namespace rocke {

std::vector<Setting> settings_of(GemmConfig& c) {
  return {
      {"tile", c.tile},
      {"waves", c.waves},
      {"atom", c.atom},
      {"schedule", c.pipeline.schedule, {"single", "double", "pingpong", "specialized"}},
      {"stages", c.pipeline.stages},
      {"copy", c.pipeline.engine, {"registers", "direct", "tma", "elements"}},
      {"swizzle", c.pipeline.swizzle},
      {"pad", c.pipeline.pad},
      {"cluster", c.pipeline.cluster},
      {"interleave", c.interleave},
      {"store", c.store, {"direct", "shuffle", "tma", "elements"}},
      {"band", c.order.band},
      {"dies", c.order.dies},
      {"chunk", c.order.chunk},
      {"persistent", c.persistent},
      {"min_waves", c.min_waves},
  };
}

}  // namespace rocke
