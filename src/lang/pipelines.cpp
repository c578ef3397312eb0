// The verbs pipeline() and release().
#include <algorithm>
#include <utility>

#include "kernels/pipeline_settings.h"
#include "lang/feed.h"
#include "lang/operators.h"
#include "lang/tensors.h"
#include "lang/verbs.h"
#include "support/error.h"

namespace rocke::lang {
namespace {

using tile::CopyEngine;
using tile::Schedule;
using tile::Supply;

tile::PipelineOptions to_options(const Target& target, const Objects& a) {
  tile::PipelineOptions options;
  const std::vector<Setting> settings = with_pipeline({}, options, {});
  const auto setting = [&](std::string_view key) {
    return *std::ranges::find(settings, key, &Setting::key);
  };
  if (!a[2].is_none()) setting("schedule").read(to_text(a[2], "schedule"));
  const bool specialized = options.schedule == Schedule::Specialized;
  if (specialized) options.stages = 4;
  if (!a[3].is_none()) setting("stages").read(std::to_string(to_count(a[3], "stages", 1, 32)));
  setting("schedule").check();
  options.pad = a[6].is_none() ? 0 : to_count(a[6], "pad", 0, 256);
  options.swizzle = a[5].is_none() ? options.pad == 0 : to_flag(a[5], "swizzle");
  if (specialized)
    options.engine = CopyEngine::Tma;
  else if (target.has(Feature::DirectToLds16) && options.pad == 0)
    options.engine = CopyEngine::Direct;
  else if (target.has(Feature::Ptx) && options.pad == 0)
    options.engine = CopyEngine::Async;
  if (!a[4].is_none()) setting("copy").read(to_text(a[4], "copy"));
  options.alternate = to_flag(a[7], "alternate");
  return options;
}

std::vector<Supply> to_supplies(const Object& given) {
  std::vector<Supply> supplies;
  if (given.is_none()) return supplies;
  for (const Object& item : to_list(given))
    Setting("a supply", supplies.emplace_back(), {"each", "late", "once"})
        .read(to_text(item, "a supply"));
  if (std::ranges::count(supplies, Supply::EachStep) == 0)
    fail("at least one window's supply must be \"each\".");
  return supplies;
}

std::vector<Source> to_sources(const Object& windows) {
  std::vector<Source> sources;
  for (const Object& item : to_list(windows)) {
    const auto* piece = item.as<Piece>();
    if (!item.as<Source>() && (!piece || piece->view.axes.size() != 2))
      wrong_kind("what a pipeline's function gives", "one or more .window()s of matrices", item);
    sources.push_back(piece ? Source{*piece} : *item.as<Source>());
  }
  return sources;
}

Object pipeline(Context& context, const Objects& given) {
  for (const Object& argument : std::span(given).first(given.size() - 1))
    if (argument.as<Iteration>() || argument.as<Tuple>())
      wrong_kind("a pipeline's argument", "a number, string or function", argument);
  context.has_pipeline = true;
  // It is called for later steps in the middle of the loop, when variables may have changed.
  Object windows = given[1];
  if (const auto* closure = windows.as<Closure>(); closure && closure->outer)
    windows = Closure{closure->code, closure->file, &context.frames.emplace_back(*closure->outer),
                      closure->defaults};
  const FeedRequest request{
      context.next_key(), convert(to_index(context, given[0], "steps").value, DType::I32),
      to_options(context.target(), given), to_supplies(given[8]), [&context, windows](Value step) {
        return to_sources(call(context, windows, {Dynamic{step, 1, true}}));
      }};
  return Iteration{[&context, request](const ir::Carried& carried, const Iteration::Body& body) {
                     feed(context, request, carried, body);
                   },
                   true, true};
}

Object release(Context& context, const Objects& given) {
  Stage* stage = context.stage;
  if (!stage || stage->staging || context.run_time_depth != stage->depth || context.guard ||
      context.in_windows)
    fail("release() belongs in a pipeline's loop, outside any run-time loop or branch within it.");
  if (!stage->spaced) space_turns(context, stage->call);
  for (const Object& object : given) {
    const Block& block = to_block(object, "what is released");
    const auto held = std::ranges::find_if(stage->held, [&](size_t window) {
      return block.staged && std::cmp_equal(block.tie.site, stage->sites[window]);
    });
    if (held == stage->held.end())
      fail("only a tile that this round brought can be released, and only once.");
    release_window(context, *stage, *held);
  }
  return {};
}

}  // namespace

Verbs pipeline_verbs() {
  return {
      {"pipeline(steps, windows, schedule?, stages?, copy?, swizzle?, pad?, alternate?, supply?)",
       pipeline},
      {"release(*tiles)", release},
  };
}

}  // namespace rocke::lang
