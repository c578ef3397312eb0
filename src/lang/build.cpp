// Runs a program as often as reruns.h says.
#include <algorithm>
#include <utility>

#include "ir/verifier.h"
#include "lang/built.h"
#include "lang/declare.h"
#include "lang/interpreter.h"
#include "lang/layout_sites.h"
#include "lang/look_ahead.h"
#include "lang/operators.h"
#include "lang/ordering.h"
#include "lang/survey.h"
#include "lang/windows.h"
#include "passes/passes.h"
#include "support/error.h"
#include "support/text.h"

namespace rocke::lang {
namespace {

Object call_kernel(Context& context, const Objects& arguments) {
  const Program::Function& kernel = context.program.functions[0];
  return call(context, Closure{&kernel.node, &kernel.file, nullptr}, arguments);
}

void run_kernel(Context& context, const Arguments& arguments) {
  const Objects objects = declare(context, arguments);
  const auto work = [&] {
    if (!call_kernel(context, objects).is_none())
      fail<TypeError>("a kernel returns nothing. Store its result in a tensor.");
  };
  if (!context.inferences.specialized) return work();
  context.specialized = tile::Pipeline::make(context.team(), *context.inferences.specialized);
  if (const std::optional<TmaStore>& store = context.inferences.layouts.tma_store)
    context.writer.emplace(context.team(), store->plan);
  context.specialized->run(work, [&] {
    if (context.writer) context.writer->finish();
    context.producing = true;
  });
}

// Tests of a shared index that always hold, and marks of a common value where lanes are missing.
void drop_needless_ops(ir::KernelDef& kernel, Accesses& accesses, const Context& context) {
  std::vector<std::pair<ir::Op*, ir::Op>> changes;
  const std::function<void(ir::Region&, bool)> visit = [&](ir::Region& region, bool parted) {
    for (ir::Op& op : region.ops) {
      for (ir::Region& inner : op.regions)
        visit(inner, parted || accesses.uniformity().control_of(op) == Varies::ByLane);
      if (op.results.empty()) continue;
      if (parted && context.team_uniform.contains(op.results[0]))
        changes.push_back({&op, {Opcode::Or, {op.operands[0], op.operands[0]}, {}, op.results}});
      if (!context.shared_bounds.contains(op.results[0])) continue;
      AffineAnalysis& affine = accesses.affine();
      const Interval index = affine.range(affine.of(op.operands[0]));
      if (index.low >= 0 && index.high < affine.of(op.operands[1]).constant)
        changes.push_back({&op, {Opcode::Const, {}, {-1}, op.results}});
    }
  };
  visit(kernel.body, false);
  for (auto& [op, simpler] : changes) *op = std::move(simpler);
}

// Nothing if the accesses show something new.
std::optional<Built> finish_kernel(Context& context) {
  const Program::Function& source = context.program.functions[0];
  if (const int needed = context.builder.definition().lds_bytes;
      needed > context.target().lds_bytes)
    fail("{}:{}: this kernel needs {} bytes of LDS; {} has {}. Use {}smaller tiles or buffers.",
         source.file, source.node.line, needed, context.target().name, context.target().lds_bytes,
         context.inferences.stages > 1 ? "fewer stages, or " : "");
  Built built{std::move(context.builder).finish(), context.signature};
  ir::KernelDef& kernel = built.kernel;
  LookAhead ahead(kernel, context);
  ahead.fill_placeholders();
  if (!context.inferences.stagings.empty()) verify(kernel, context.target());
  Accesses accesses(kernel, context);
  if (infer_from_accesses(accesses, context)) return std::nullopt;
  check_kernel(accesses, context);
  for (const Value extent : context.grid) built.grid.push_back(extent.id);
  built.grid_ops = ops_for_grid(kernel, built.grid);
  const Barriers barriers = plan_barriers(accesses, context);
  drop_needless_ops(kernel, accesses, context);
  place_barriers(kernel, barriers, accesses.uniformity().by_value(), context);
  if (kernel.lds_bytes > context.target().lds_bytes && !barriers.lifted.empty())
    fail(
        "{}:{}: to keep its accesses in order, this kernel needs {} bytes of LDS; {} has {}. Make "
        "a shared buffer smaller.",
        source.file, source.node.line, kernel.lds_bytes, context.target().name,
        context.target().lds_bytes);
  if (context.inferences.stages != 0) ahead.prefetch();
  keep_descriptors_scalar(kernel);
  if (context.target().has(Feature::Wgmma)) renew_operands(kernel);
  ir::KernelDef live = kernel;
  remove_dead_code(live);
  check_wave_ops(live, context.target());
  built.remarks = context.inferences.remarks;
  built.persistent = context.persistent;
  for (const TensorParameter& tensor : context.tensors)
    if (tensor.written || (tensor.exposed && context.writes_by_pointer))
      built.written.push_back(tensor.declared);
  built.prints = std::move(context.prints);
  return built;
}

std::string located(const Context& context, std::string_view message) {
  std::string text = format("{}: {}", context.here(), message);
  for (size_t i = context.callers.size(), shown = 0; i > 1 && shown < 8; ++shown)
    text += "\n  called from " + context.callers[--i];
  return text;
}

// What the interpreter itself has found that calls for another run.
std::optional<Rerun> interpret(Context& context, bool is_last,
                               const std::function<void(Context&)>& work) {
  const Program::Function& kernel = context.program.functions[0];
  context.frame = &context.frames.emplace_back(Frame{{}, nullptr, &kernel.file});
  context.at(kernel.node);
  const auto needs_rerun = [&] {
    if (context.mistook_floats && context.asked_for_digits) context.request_rerun(Rerun::Digits);
    return context.rerun.has_value();
  };
  // An error in a run that has inferred something may come of what it did not know.
  try {
    work(context);
  } catch (const Restart& restart) {
    return restart.reason;
  } catch (const TypeError& error) {
    if (!needs_rerun() || is_last) throw TypeError(located(context, error.what()));
  } catch (const ValueError& error) {
    if (!needs_rerun() && !context.inferences.layouts.are_final && choose_layouts(context))
      context.request_rerun(Rerun::Retreat);
    if (!context.rerun || is_last) throw ValueError(located(context, error.what()));
  }
  if (needs_rerun() || context.list_refusal.empty()) return context.rerun;
  if (context.keepable_lists.empty()) fail("{}", context.list_refusal);
  context.inferences.kept_lists.merge(context.keepable_lists);
  return Rerun::Lists;
}

// Runs `work` until `finish` has no reason to go on, and adds the reasons to `reruns`.
void run_until_settled(const Program& program, const Target* target, Inferences inferences,
                       std::vector<Rerun>& reruns, const std::function<void(Context&)>& work,
                       const std::function<std::optional<Rerun>(Context&)>& finish) {
  for (int run = 1; run <= kMostRuns; ++run) {
    Context context(program, target, inferences);
    std::optional<Rerun> reason = interpret(context, run == kMostRuns, work);
    // The next run has the layouts that this one points to, which may save the run for those.
    if (reason && reason == context.rerun && target && !inferences.layouts.are_final &&
        !context.skipped_products)
      choose_layouts(context);
    if (!reason) reason = finish(context);
    if (!reason) return;
    reruns.push_back(*reason);
    if (reason == Rerun::Types) ++inferences.runs_for_types;
  }
  fail(
      "{}:{}: the types of the variables in its loops do not settle. Give each its type before its "
      "loop.",
      program.functions[0].file, program.functions[0].node.line);
}

}  // namespace

Built build_all(const Program& program, const Target& target, const Arguments& arguments) {
  std::optional<Built> built;
  std::vector<Inferences> plans;
  std::vector<Rerun> reruns;
  const auto finish = [&](Context& context) -> std::optional<Rerun> {
    Inferences& inferences = context.inferences;
    if (inferences.effort == Effort::Survey) {
      plans = plans_from_survey(context);
      if (!plans.empty()) return std::nullopt;
      inferences.effort = Effort::AsWritten;
    }
    if (!std::exchange(inferences.layouts.are_final, true) && choose_layouts(context))
      return Rerun::Layouts;
    if (context.writer && context.builder.definition().lds_bytes > target.lds_bytes) {
      inferences.layouts.tma_store.reset();
      return Rerun::Retreat;
    }
    built = finish_kernel(context);
    return built ? std::nullopt : std::optional(Rerun::Accesses);
  };
  const auto attempt = [&](Inferences inferences) {
    run_until_settled(
        program, &target, std::move(inferences), reruns,
        [&](Context& context) { run_kernel(context, arguments); }, finish);
  };
  // A stored program of revision 1 may be launched by hand, with the waves that it had.
  attempt({.effort = program.revision > 1 ? Effort::Survey : Effort::AsWritten});
  std::string obstacle;
  for (; !built; plans.pop_back()) {
    reruns.push_back(Rerun::Plan);
    try {
      attempt(plans.back());
    } catch (const ValueError& error) {
      if (plans.size() == 1) throw;
      obstacle = error.what();
    }
  }
  if (!obstacle.empty()) built->remarks.push_back("a faster plan was given up: " + obstacle);
  built->reruns = std::move(reruns);
  return std::move(*built);
}

ir::KernelDef build(const Program& program, const Target& target, const Arguments& arguments) {
  return build_all(program, target, arguments).kernel;
}

ir::KernelDef build_epilogue(const Program& program, int operands) {
  const auto work = [&](Context& context) {
    ir::Builder& b = context.builder;
    const auto number = [&](std::string name, DType dtype) {
      return context.parameter({Part::Number, std::move(name), dtype});
    };
    const Value result = context.parameter({Part::Address, "result", DType::F32});
    std::vector<Value> elements = {number("x", DType::F32)};
    const std::map<std::string, Value> place = {{"row", number("row", DType::I32)},
                                                {"column", number("column", DType::I32)}};
    for (int i = 0; i < operands; ++i)
      elements.push_back(number(format("operand{}", i), DType::F32));
    Objects arguments;
    size_t taken = 0;
    for (const Declared& declared : program.declared) {
      if (declared.usual)
        arguments.push_back(constant_object(program, declared, *declared.usual));
      else if (place.contains(declared.name))
        arguments.emplace_back(Dynamic{place.at(declared.name), 1, true});
      else if (taken++ < elements.size())
        arguments.emplace_back(Dynamic{elements[taken - 1]});
    }
    if (taken != elements.size())
      fail<TypeError>(
          "{} takes {} elements, but there are {}: the product's and one of each operand.",
          program.name, taken, elements.size());
    const Object value = call_kernel(context, arguments);
    if (value.is_none()) fail<TypeError>("an epilogue must return the element.");
    b.op(Opcode::Store, {result, converted(context, value, DType::F32).as<Dynamic>()->value},
         {0, 4});
  };
  ir::KernelDef kernel;
  std::vector<Rerun> reruns;
  run_until_settled(program, nullptr, {}, reruns, work, [&](Context& context) {
    kernel = std::move(context.builder).finish();
    return std::nullopt;
  });
  return kernel;
}

}  // namespace rocke::lang
