#include "kernels/pipeline_settings.h"

#include <algorithm>

#include "support/error.h"

namespace rocke {
namespace {

// "single" is lockstep with one stage, and "double" is how lockstep with more is written.
// `counted` says whether the text gave the stages too.
Setting schedule_setting(tile::PipelineOptions& options, const std::shared_ptr<bool>& counted) {
  static const std::vector<std::string_view> kNames = {"lockstep", "pingpong", "specialized",
                                                       "single", "double"};
  const auto show = [&options] {
    if (options.schedule != tile::Schedule::Lockstep)
      return Setting("schedule", options.schedule, kNames).show();
    return std::string(options.stages == 1 ? "single" : "double");
  };
  const auto word = std::make_shared<std::string>();
  Setting setting("schedule", show, [&options, word](std::string_view text) {
    Setting("schedule", options.schedule, kNames).read(text);
    *word = text;
    if (text == "single" || text == "double") options.schedule = tile::Schedule::Lockstep;
  });
  setting.check = [&options, word, counted] {
    if (*word != "single" && *word != "double") return;
    const int stages = *word == "single" ? 1 : std::max(options.stages, 2);
    if (*counted && stages != options.stages)
      fail("the schedule {} cannot have {} stages. Use lockstep.", *word, options.stages);
    options.stages = stages;
  };
  return setting;
}

}  // namespace

std::vector<Setting> with_pipeline(std::vector<Setting> before, tile::PipelineOptions& options,
                                   const std::vector<Setting>& after) {
  const auto counted = std::make_shared<bool>();
  Setting stages("stages", options.stages);
  stages.read = [read = stages.read, counted](std::string_view text) {
    read(text);
    *counted = true;
  };
  before.insert(before.end(),
                {schedule_setting(options, counted),
                 stages,
                 {"copy", options.engine, {"registers", "direct", "tma", "elements", "async"}},
                 {"alternate", options.alternate},
                 {"swizzle", options.swizzle},
                 {"pad", options.pad},
                 {"cluster", options.cluster}});
  before.insert(before.end(), after.begin(), after.end());
  return before;
}

}  // namespace rocke
