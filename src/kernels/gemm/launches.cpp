// From a problem and a choice to launches: any repacking, the product, and any finishing.
#include <algorithm>
#include <cmath>

#include "kernels/common/memo.h"
#include "kernels/gemm/decoding.h"
#include "kernels/gemm/exact_dot.h"
#include "kernels/gemm/groups.h"
#include "kernels/gemm/invariance.h"
#include "kernels/gemm/parameters.h"
#include "kernels/gemm/problem.h"
#include "kernels/gemm/ragged.h"
#include "kernels/gemm/sections.h"
#include "kernels/gemm/sliced.h"
#include "kernels/gemm/stacked.h"
#include "kernels/gemm/streamed.h"
#include "support/error.h"
#include "support/numbers.h"

namespace rocke {

namespace {

using namespace tile;

// For the product and for its finish. `given` is the problem before any repacking.
NamedArguments arguments_of(const GemmProblem& problem, const GemmProblem& given,
                            const WorkSplit& split) {
  const auto [outer, inner] = problem.batches();
  NamedArguments all = {
      {"M", problem.m()},         {"N", problem.c.shape[1]},    {"K", problem.k},
      {"batches", outer * inner}, {"inner_batches", inner},     {"alpha", problem.alpha},
      {"beta", problem.beta},     {"divisor", problem.divisor}, {"whole", split.whole},
      {"padded", split.padded},   {"share", split.share},       {"runs", split.runs},
      {"units", split.units()}};
  all.set("A", problem.a).set("B", problem.b).set("C", problem.c);
  for (size_t i = 0; i < problem.below.size(); ++i)
    all.set(std::string(kBelowNames.at(i)), problem.below[i]);
  for (size_t i = 0; i < problem.results.size(); ++i)
    all.set(std::string(kFurtherResults.at(i)), problem.results[i]);
  for (const int side : {0, 1}) all.set(std::string(kGivenNames[side]), given.side(side));
  for (size_t i = 0; i < kBlockKinds; ++i) {
    if (const auto& blocks = problem.blocks[i])
      all.set(std::string(kBlockNames[i]), blocks->matrix);
    if (const auto& blocks = given.blocks[i])
      all.set(std::string(kGivenBlockNames[i]), blocks->matrix);
  }
  for (size_t i = 0; i < kInputKinds; ++i)
    if (const auto& input = problem.inputs[i]) all.set(std::string(kInputNames[i]), *input);
  if (const auto& sizes = problem.group_sizes)
    all.set("group_sizes", *sizes).set("group_stride", sizes->stride(0) * bytes(sizes->dtype));
  if (problem.tile_list) all.set("tile_list", *problem.tile_list);
  if (problem.a_rows) all.set("a_rows", *problem.a_rows).set("a_repeats", problem.a_repeats);
  return all;
}

// Adds what it takes for only the result to have to be within float32's range.
void add_rescue(GemmForm& form, const GemmProblem& given, const Target& target) {
  for (const double number : {given.alpha, given.beta, given.divisor})
    form.wide_numbers |= std::isnormal(number) && !std::isnormal(static_cast<float>(number));
  if (!needs_rescue(given, target)) return;
  for (const int side : {0, 1}) form.given[side] = for_exact_dot(given.format(side));
  for (size_t i = 0; i < kBlockKinds; ++i)
    if (const auto& blocks = given.blocks[i])
      form.given_blocks[i] = {{blocks->matrix.dtype}, blocks->block};
  form.lifted = form.in_loop(kScaleA) && form.in_loop(kScaleB) && !uses_micro_scales(given, target);
}

// Fits the configuration to the problem, and leaves out of the form what its kernel does not use.
GemmSpec product_spec(const GemmProblem& problem, GemmForm form, GemmConfig config,
                      const WorkSplit& split) {
  form.work = split.work;
  form.finishes &= form.has_partials();
  const int columns = config.tile[1] / form.halves();
  if (config.pipeline.engine == CopyEngine::Tma) {
    if (problem.k == 0) fail("TMA cannot address an empty a and b. Use another configuration.");
    // TMA assumes no more than the order of the axes, so one kernel serves all strides.
    for (MemoryForm* memory : {&form.a.memory, &form.b.memory}) *memory = {memory->inner};
  }
  if (config.store == StorePath::Tma &&
      (!problem.c_fits_tma(form) ||
       (form.c.memory.inner == 1 && columns * bytes(form.c.dtype) % 32 != 0)))
    config.store = StorePath::Direct;
  // Only wgmma's waves send several results by TMA.
  if (config.store == StorePath::Tma && form.results > 0 &&
      (config.atom[0] != 64 || config.waves[1] > 1))
    config.store = StorePath::Direct;
  form.waves_store = config.store == StorePath::Tma && !problem.group_sizes && !form.interleaved;
  for (int i = kResidual; config.store == StorePath::Tma && i < kInputKinds; ++i)
    if (i != kScaleOut && form.is_like_c(i) && matrix_fits_tma(problem.inputs[i].value()))
      form.inputs_like_c |= 1 << i;
  for (const BlockIndex kind : {kScaleB, kZeroB})
    if (auto& blocks = form.blocks[kind]; blocks && columns > 0)
      blocks->uniform =
          blocks->block[0] % (config.tile[1] / form.pieces_of_b()) == 0 &&
          (form.pieces_of_b() == 1 || blocks->block[0] == 0 || problem.c.shape[1] % columns == 0);
  if (auto& blocks = form.blocks[kScaleA]; blocks && !problem.group_sizes)
    blocks->uniform = blocks->block[0] % config.tile[0] == 0;
  // HIP cannot launch 2^32 threads along an axis.
  config.persistent |= split.units() >= (int64_t{1} << 32) / kMaxBlockSize ||
                       (form.work == GemmWork::Groups && !form.listed) ||
                       form.work == GemmWork::StreamK;
  if (!form.finishes) form.slots_at_once = GemmForm().slots_at_once;
  if (form.writes_c()) return {"", config, form};

  GemmForm partial{form.main_loop()};
  partial.c = {form.gated ? DType::F32 : form.sum_type()};
  partial.batched = form.batched;
  partial.work = form.work;
  partial.stacked = form.stacked;
  partial.sections = form.sections;
  partial.section_axis = form.section_axis;
  partial.inputs_like_c = 0;
  partial.waves_store = false;
  config.store = StorePath::Direct;
  return {"", config, partial};
}

// Leaves a few compute units idle if that takes no more rounds. For the usual sizes each round is
// then whole bands of tiles, which read less from memory.
uint32_t even_grid(uint32_t workgroups, int cluster, const Machine& machine) {
  const int64_t clusters = workgroups / cluster;
  const int64_t room = std::max(machine.compute_units / cluster, 1);
  const int64_t even = ceil_div(clusters, std::max<int64_t>(ceil_div(clusters, room), 1));
  return 25 * even >= 24 * room ? static_cast<uint32_t>(even * cluster) : workgroups;
}

void note_type(Planner& planner, const GemmProblem& problem, DType compute) {
  std::string note;
  const std::string_view target = planner.machine.target.name;
  if (problem.tf32 && compute == DType::F32)
    note = format("{} has no TF32, so it computes in fp32", target);
  else if (is_half(compute) && (problem.a.dtype != compute || problem.b.dtype != compute))
    note = format("{} and {} are multiplied as {}, which holds their values exactly",
                  name(problem.a.dtype), name(problem.b.dtype), name(compute));
  if (!note.empty() && std::ranges::count(planner.notes, note) == 0) planner.notes.push_back(note);
}

}  // namespace

void add_gemm_launches(Planner& planner, GemmProblem problem, const GemmChoice& choice) {
  static Memo<GemmPlan, GemmSpec> plans;
  check_ranges(choice.loop);
  if (choice.ragged && (choice.sliced || choice.streamed)) fail("ragged is a kernel of its own.");
  const Target& target = planner.machine.target;
  const DType compute = compute_type(problem, target);
  note_type(planner, problem, compute);
  if (problem.invariant)
    if (const auto why = InvariantOrder(problem, target).obstacle(choice); !why.empty())
      fail("this configuration is not batch-invariant: {}. Leave out config=.", why);
  if (!problem.more.empty() && !choice.streamed) {
    const std::string_view why = choice.sliced || choice.decoding || choice.ragged
                                     ? "it takes one"
                                     : obstacle_to_joining(problem, target);
    if (!why.empty()) fail("this kernel cannot join the b, since {}. Use joined=no.", why);
  }
  if (!problem.below.empty()) {
    const std::string_view why =
        choice.sliced || choice.decoding || choice.ragged || choice.streamed
            ? "it takes one"
            : obstacle_to_stacking(problem, choice.loop.tile[2]);
    if (!why.empty()) fail("this kernel cannot join the b, since {}. Use joined=no.", why);
  }
  if (choice.swap && !(choice.streamed ? problem.is_symmetric() : problem.can_swap()))
    fail(
        "swap is not for groups, gates, zero points, nested scales, a_columns or an epilogue "
        "function.");
  if (choice.swap) problem = problem.swapped();
  if (choice.gathers != problem.a_rows.has_value())
    fail("gathers is for the first product of a layer of experts.");
  if (problem.interleaved && (choice.split_k > 1 || choice.split_last > 1 || choice.stream_k))
    fail("an interleaved gate does not split K.");
  if (choice.gathers && !loader_gathers(problem, choice, target))
    fail("only threads gather rows, and only as they are stored. Use gathers=no.");
  if (const auto cut = listed_cut(problem.batches()[1], choice);
      cut && problem.group_sizes && !problem.tile_list)
    problem.tile_list = add_tile_lists(planner, *problem.group_sizes, problem.m(), {*cut})[0];
  const auto copy = [&](const Repacking& job) {
    return problem.k == 0 ? job.result() : add_repacking(planner, job);
  };
  if (!streamed_gathers(problem, choice) && !decoding_gathers(problem, choice))
    gather_columns(problem, copy);
  if (choice.streamed) {
    GemmForm form = problem.form(compute);
    if (choice.rescue) add_rescue(form, problem, target);
    return add_gemm_streamed(planner, problem, choice, form, arguments_of(problem, problem, {}));
  }
  const GemmProblem given = problem;
  if (choice.decoding)
    problem.a = copy(interleaving_for(problem, choice.loop));
  else if (repack_operands(problem, choice, target, copy))
    fail("this configuration would copy {}. Leave out config= or {}.",
         choice.joined ? "a b that it joins" : "the prepacked b or its scales",
         choice.joined ? "joined=yes" : "prepacked=");

  const WorkSplit split = split_work(problem, choice, planner.machine.compute_units);
  GemmForm form = problem.form(compute);
  form.slots_at_once = split.slots_at_once();
  form.finishes = choice.one_launch;
  form.sections = 1 + static_cast<int>(problem.more.size());
  form.section_axis = problem.side_of_more;
  if (choice.rescue) add_rescue(form, given, target);
  form.listed = problem.tile_list.has_value();
  form.gathers = choice.gathers;
  form.marks_underflow = choice.loop.fold && choice.rescue;
  if (choice.ragged && !choice.decoding) {
    form.work = split.work;
    return add_gemm_ragged(planner, problem, choice, form, arguments_of(problem, given, split));
  }
  if (choice.decoding)
    return add_gemm_decoding(planner, problem, choice, form, split,
                             arguments_of(problem, given, split));
  if (choice.sliced) {
    form.work = split.work;
    return add_gemm_sliced(planner, problem, choice, form, arguments_of(problem, given, split));
  }
  const GemmSpec spec = product_spec(problem, form, choice.loop, split);
  const auto plan = plans.get(spec, target, [&] { return plan_gemm(spec, target); });
  const int64_t rest = split.tiles - split.whole;
  NamedArguments arguments = arguments_of(problem, given, split);
  if (!problem.more.empty()) add_section_arguments(arguments, problem);
  if (rest > 0)
    arguments.set("slots",
                  planner.workspace(form.sum_type(),
                                    {split.runs + rest, spec.config.tile[0], spec.config.tile[1]}));
  if (spec.form.finishes) arguments.set("arrivals", planner.workspace(DType::I64, {rest}));

  LaunchPlan launch = plan->loop.launch(split.units());
  if (spec.config.persistent && spec.config.atom[0] == 64 && split.work == GemmWork::Tiles)
    launch.grid.x = even_grid(launch.grid.x, spec.config.pipeline.cluster, planner.machine);
  // Only then does the workgroup that starts a run also end it.
  if (split.work == GemmWork::StreamK)
    launch.grid.x = static_cast<uint32_t>(planner.machine.compute_units);
  launch.arguments = gemm_signature(spec, &plan->loop).pack(arguments);
  planner.add({&gemm_family(), Settings::of(spec), std::move(launch), spec.config.persistent});
  form.finishes = false;
  form.paired_slots = plan->loop.has_paired_columns();
  if (rest > 0 && !spec.form.finishes) add_gemm_finish(planner, form, spec.config, rest, arguments);
}

}  // namespace rocke
