#include "kernels/pipeline_settings.h"

#include <algorithm>

namespace rocke {
namespace {

// "single" is lockstep with one stage, and "double" is how lockstep with more is written.
Setting schedule_setting(tile::PipelineOptions& options) {
  static const std::vector<std::string_view> kNames = {"lockstep", "pingpong", "specialized",
                                                       "single", "double"};
  const auto show = [&options] {
    if (options.schedule != tile::Schedule::Lockstep)
      return Setting("schedule", options.schedule, kNames).show();
    return std::string(options.stages == 1 ? "single" : "double");
  };
  const auto read = [&options](std::string_view text) {
    Setting("schedule", options.schedule, kNames).read(text);
    if (text == "single" || text == "double") options.schedule = tile::Schedule::Lockstep;
    if (text == "single") options.stages = 1;
    if (text == "double") options.stages = std::max(options.stages, 2);
  };
  return {"schedule", show, read};
}

}  // namespace

std::vector<Setting> with_pipeline(std::vector<Setting> before, tile::PipelineOptions& options,
                                   const std::vector<Setting>& after) {
  before.insert(before.end(),
                {schedule_setting(options),
                 {"stages", options.stages},
                 {"copy", options.engine, {"registers", "direct", "tma", "elements", "async"}},
                 {"alternate", options.alternate},
                 {"swizzle", options.swizzle},
                 {"pad", options.pad},
                 {"cluster", options.cluster}});
  before.insert(before.end(), after.begin(), after.end());
  return before;
}

}  // namespace rocke
