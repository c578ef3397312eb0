// Runs a program until a run infers nothing new.
#include <algorithm>

#include "lang/built.h"
#include "lang/declare.h"
#include "lang/interpreter.h"
#include "lang/look_ahead.h"
#include "lang/operators.h"
#include "lang/ordering.h"
#include "lang/survey.h"
#include "passes/passes.h"
#include "support/error.h"
#include "support/text.h"

namespace rocke::lang {
namespace {

constexpr int kMostRuns = 32;
// Layouts that still change after this many runs are left as they are, and converted.
constexpr int kMostLayoutRuns = 12;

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
  if (context.inferences.writer) context.writer.emplace(context.team(), *context.inferences.writer);
  context.specialized->run(work, [&] {
    if (context.writer) context.writer->finish();
    context.producing = true;
  });
}

// What only the whole run shows. Whether it is anything new.
bool infer_from_run(Context& context) {
  Inferences& inferences = context.inferences;
  bool any = infer_layouts(context);
  for (const Context::SharedBuffer& buffer : context.buffers) {
    if (!buffer.swizzled || buffer.accesses.empty()) continue;
    tile::SharedLayout plain = buffer.tile.layout;
    plain.flips = {};
    inferences.swizzles[buffer.key] = swizzled_for(context.target(), plain, buffer.accesses).flips;
    any |= inferences.swizzles[buffer.key] != buffer.tile.layout.flips;
  }
  if (!inferences.writer) return any;
  const bool full = context.builder.definition().lds_bytes > context.target().lds_bytes;
  const TensorParameter* stored =
      context.tma_stored ? &context.tensors[*context.tma_stored] : nullptr;
  if (!stored || full || stored->tile_accesses > 1 || stored->exposed) {
    if (context.tma_stored) inferences.no_tma_store.insert(*context.tma_stored);
    inferences.writer.reset();
    context.request_rerun();
  }
  return any;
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
  Built built{std::move(context.builder).finish(), context.signature};
  ir::KernelDef& kernel = built.kernel;
  LookAhead ahead(kernel, context);
  ahead.fill_placeholders();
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
        context.program.functions[0].file, context.program.functions[0].node.line, kernel.lds_bytes,
        context.target().name, context.target().lds_bytes);
  if (context.inferences.stages != 0) ahead.prefetch();
  ir::KernelDef live = kernel;
  remove_dead_code(live);
  check_wave_ops(live, context.target());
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

// Runs `work` until `finish` takes a run.
void run_to_fixed_point(const Program& program, const Target* target, Inferences inferences,
                        const std::function<void(Context&)>& work,
                        const std::function<bool(Context&, int run)>& finish) {
  for (int run = 1; run <= kMostRuns; ++run) {
    Context context(program, target, inferences);
    context.frame = &context.frames.emplace_back(Frame{{}, nullptr, &program.functions[0].file});
    context.at(program.functions[0].node);
    // An error in a run that has inferred something may come of what it did not know.
    const auto is_final = [&] { return !context.needs_rerun || run > kMostRuns / 2; };
    try {
      work(context);
    } catch (const Restart&) {
      continue;
    } catch (const TypeError& error) {
      if (is_final()) throw TypeError(located(context, error.what()));
      continue;
    } catch (const ValueError& error) {
      if (is_final() && (run >= kMostLayoutRuns || !infer_layouts(context)))
        throw ValueError(located(context, error.what()));
      continue;
    }
    if (!context.needs_rerun && !context.list_refusal.empty()) {
      if (context.keepable_lists.empty()) fail("{}", context.list_refusal);
      inferences.kept_lists.merge(context.keepable_lists);
      continue;
    }
    if (finish(context, run)) return;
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
  const auto finish = [&](Context& context, int run) {
    // A survey needs the types to have settled, but not the layouts.
    if (context.inferences.effort == Effort::Survey && !context.needs_rerun) {
      plans = plans_from_survey(context);
      if (!plans.empty()) return true;
      context.inferences.effort = Effort::AsWritten;
    }
    if ((run < kMostLayoutRuns && infer_from_run(context)) || context.needs_rerun) return false;
    built = finish_kernel(context);
    return built.has_value();
  };
  const auto attempt = [&](Inferences inferences) {
    run_to_fixed_point(
        program, &target, std::move(inferences),
        [&](Context& context) { run_kernel(context, arguments); }, finish);
  };
  attempt({});
  for (; !built; plans.pop_back()) {
    try {
      attempt(plans.back());
    } catch (const ValueError& error) {
      if (getenv("WHY")) fprintf(stderr, "WHY %s\n", error.what());
      if (plans.size() == 1) throw;
    }
    if (built) break;
  }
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
  run_to_fixed_point(program, nullptr, {}, work, [&](Context& context, int) {
    if (!context.needs_rerun) kernel = std::move(context.builder).finish();
    return !context.needs_rerun;
  });
  return kernel;
}

}  // namespace rocke::lang
