// A pipeline's options as text, the same in every family's configuration.
#pragma once

#include "kernels/settings.h"
#include "tile/pipeline.h"

namespace rocke {

// `before`, then schedule, stages, copy, alternate, swizzle, pad and cluster, then `after`.
std::vector<Setting> with_pipeline(std::vector<Setting> before, tile::PipelineOptions& options,
                                   const std::vector<Setting>& after);

}  // namespace rocke
