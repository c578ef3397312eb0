#include "kernels/gemm/config.h"

#include "kernels/settings.h"

namespace rocke {
namespace {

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

}  // namespace

GemmConfig parse_gemm_config(std::string_view text) {
  GemmConfig config;
  read_settings(text, settings_of(config));
  return config;
}

std::string to_string(const GemmConfig& config) {
  GemmConfig shown = config;
  GemmConfig defaults;
  return show_settings(settings_of(shown), settings_of(defaults), 4);
}

}  // namespace rocke
