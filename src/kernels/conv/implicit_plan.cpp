// The launch of convolution on the main loop.
#include <numeric>

#include "kernels/common/memo.h"
#include "kernels/common/views.h"
#include "kernels/conv/phases.h"
#include "kernels/conv/staging.h"
#include "kernels/elementwise/copy.h"
#include "support/error.h"

namespace rocke {
namespace {

using namespace tile;

MemoryForm pitched_form(int inner, int width, int64_t pitch, DType dtype) {
  return {inner, width, pitch * bytes(dtype) >= kNearStrideBytes};
}

// `result` has the parts as its first axis.
ImplicitSpec spec_of(const Staged& problem, const GemmConfig& config, const TensorArg& result) {
  const TensorArg& x = problem.patches.x;
  const bool gradient = problem.of_weights();
  const int inner = gradient ? 0 : 1;
  const int64_t length = problem.channels() * taps_of_w(problem);
  ImplicitSpec spec{config,
                    problem.patches.form(),
                    gradient,
                    is_plain(problem),
                    !problem.phased.empty(),
                    problem.phases() > 1};
  spec.x =
      pitched_form(inner, width_of(x, problem.channels()), pixel_pitch(x).value_or(0), x.dtype);
  if (!spec.plain) spec.x.far = spec.patches.far;
  const TensorArg& y = gradient ? problem.y : result;
  const MemoryForm of_y =
      pitched_form(inner, width_of(y, problem.filters()), pixel_pitch(y).value_or(0), DType::F32);
  const int64_t columns = problem.w_by_columns           ? problem.filters()
                          : spec.by_tma() || spec.phased ? problem.channels()
                                                         : length;
  const DType w_dtype = gradient ? result.dtype : x.dtype;
  const MemoryForm of_w =
      pitched_form(problem.w_by_columns ? 0 : 1,
                   static_cast<int>(std::gcd<int64_t>(columns, kChunkBytes / bytes(w_dtype))),
                   problem.w_by_columns ? problem.filters() * taps_of_w(problem) : length, w_dtype);
  spec.other = gradient ? of_y : of_w;
  // All compute units would queue at the few lines of a small w. Copies under 16 bytes go through
  // L1.
  constexpr double kFitsInL1 = 24 << 10;
  if (config.pipeline.engine == CopyEngine::Async && !gradient && columns % kPanelChannels != 0 &&
      problem.w.size_in_bytes() <= kFitsInL1)
    spec.other.width = std::min(spec.other.width, 4);
  spec.result = gradient ? of_w : of_y;
  spec.epilogue = result.size(0) > 1 ? ConvEpilogue{DType::F32} : ConvEpilogue::of(problem, result);
  spec.tabled = is_tabled(spec.epilogue, config);
  if (spec.stores_by_tma() && (spec.scatters || (gradient && !spec.by_tma()) ||
                               spec.result.width * bytes(result.dtype) != kChunkBytes))
    spec.config.store = spec.scatters ? StorePath::Shuffle : StorePath::Direct;
  spec.stages_residual = spec.epilogue.residual && spec.epilogue.residual_dtype == result.dtype &&
                         spec.by_tma() && spec.stores_by_tma();
  return spec;
}

// The tensors that the loop moves are passed with the axes of gemm/formats.h, for their maps. The
// groups are the outer batch, and the taps of w or the parts of y the inner one.
NamedArguments arguments_of(const Staged& problem, const ImplicitSpec& spec, const Cover& cover,
                            const TensorArg& result) {
  const Patches& patches = problem.patches;
  const TensorArg& w = problem.w;
  const TensorArg y = spec.gradient ? problem.y : without_axis(narrowed(result, 0, 0, 1), 0);
  const int64_t parts = result.size(0), taps = taps_of_w(problem);
  const int64_t filters = problem.filters(), channels = problem.channels();
  const auto by_pixels = [&](const TensorArg& tensor, int64_t columns, int64_t copies) {
    const TensorArg matrix{tensor.address,
                           tensor.dtype,
                           {patches.pixels(), columns, problem.groups(), copies},
                           {pixel_pitch(tensor).value_or(0), 1, columns, tensor.elements()}};
    return spec.gradient ? transposed(matrix) : matrix;
  };
  const auto by_filters = [&](const TensorArg& tensor, int64_t groups, int64_t pitch) {
    return TensorArg{tensor.address,
                     tensor.dtype,
                     {filters, channels, groups, taps},
                     {pitch, 1, filters * pitch, pitch / taps}};
  };
  NamedArguments all = patches.arguments();
  all.set("channels", channels).set("filters", filters).set("w_taps", taps);
  all.set("groups", problem.groups()).set("blocks", cover.blocks).set("parts", parts);
  all.set("batches", cover.batches * parts).set("part_pitch", y.elements());
  all.set("x_pitch", pixel_pitch(patches.x).value_or(0));
  all.set("y_pitch", spec.scatters ? y.stride(0) : pixel_pitch(y).value_or(0));
  for (int i = 0; i < std::ssize(problem.phased); ++i)
    all.set(of_axis("period", i), problem.phased[i].stride)
        .set(of_axis("fewer", i), patches.axes[i].taps - 1)
        .set(of_axis("window", i), problem.phased[i].taps)
        .set(of_axis("shift", i), problem.phased[i].pad)
        .set(of_axis("y_extent", i), y.size(i + 1))
        .set(of_axis("y_stride", i), y.stride(i + 1));
  if (spec.gradient) {
    all.set("other", by_pixels(y, filters, 1));
    all.set("result", by_filters(result, parts * problem.groups(), channels * taps));
  } else {
    TensorArg rows = by_filters(w, problem.groups(), w.stride(1));
    if (problem.w_by_columns)
      rows.strides = {1, filters * taps, channels * filters * taps, filters};
    all.set("other", rows).set("result", by_pixels(y, filters, parts));
  }
  if (spec.plain)
    all.set("patches", by_pixels(patches.x, channels, 1));
  else if (spec.by_tma())
    all.set("patches", with_windows(patches));
  return all;
}

void add_product(Planner& planner, const ConvProblem& given, const ConvConfig& choice) {
  static Memo<MainLoopPlan, ImplicitSpec> plans;
  const Target& target = planner.machine.target;
  const GemmConfig& config = choice.loop;
  const bool by_tma = config.pipeline.engine == CopyEngine::Tma;
  if (given.patches.x.elements() == 0) fail("x is empty, which only the direct kernel takes.");
  const Staged problem = staged(planner, given, by_tma, config.tile[1] % kPanelChannels == 0);
  if (const std::string_view why = tma_obstacle(problem); by_tma && !why.empty()) fail("{}.", why);

  const Cover cover(problem, config);
  const int64_t parts = choice.split_k > 0 ? choice.split_k
                        : problem.of_weights()
                            ? cover.parts_within(int64_t{2} * planner.machine.compute_units)
                            : 1;
  const TensorArg& wanted = problem.of_weights() ? problem.w : problem.y;
  const bool in_place = parts == 1 && (problem.of_weights()   ? is_dense(wanted)
                                       : problem.phases() > 1 ? wanted.stride(-1) == 1
                                                              : pixel_pitch(wanted).has_value());
  TensorArg result = with_axis(wanted, 0);
  result.shape[0] = parts;
  if (!in_place) result = planner.workspace(parts > 1 ? DType::F32 : wanted.dtype, result.shape);
  const ImplicitSpec spec = spec_of(problem, config, result);
  const auto plan = plans.get(spec, target, [&] { return plan_implicit(spec, target); });

  NamedArguments arguments = arguments_of(problem, spec, cover, result);
  if (parts == 1) problem.pass_to(planner, arguments);
  if (plan->staged_inputs > 0) {
    TensorArg rows = std::get<TensorArg>(arguments["result"]);
    rows.address = std::get<TensorArg>(arguments["residual"]).address;
    rows.strides[0] = problem.y.size(-1);
    arguments.set("residual", rows);
  }
  LaunchPlan launch = plan->launch(cover.tiles * cover.batches * parts);
  launch.arguments = implicit_signature(spec, *plan).pack(arguments);
  planner.add({&conv_implicit_family(), Settings::of(spec), std::move(launch), config.persistent});
  if (parts > 1)
    add_finish(planner, problem, result, wanted);
  else if (!in_place)
    add_copy(planner, without_axis(result, 0), wanted);
  if (problem.last_copy) add_copy(planner, (*problem.last_copy)[0], (*problem.last_copy)[1]);
}

}  // namespace

void add_implicit(Planner& planner, const ConvProblem& given, const ConvConfig& config) {
  const ConvProblem problem = with_wider_tiles(given);
  if (!is_half(problem.input().dtype))
    fail("the implicit kernel takes float16 and bfloat16. Use the direct kernel, with pixels=.");
  check_ranges(config.loop);
  check_range("split_k", config.split_k, 0, 1 << 16);
  if (problem.pass != ConvPass::Data) return add_product(planner, problem, config);
  if (const auto all = in_one_launch(problem, config.loop.pipeline.engine == CopyEngine::Tma,
                                     planner.machine.target))
    return add_product(planner, *all, config);
  for (const ConvProblem& phase : prepared_phases(planner, problem))
    add_product(planner, phase, config);
}

}  // namespace rocke
