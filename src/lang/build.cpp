// Runs a program until a run infers nothing new.
#include <algorithm>

#include "lang/built.h"
#include "lang/interpreter.h"
#include "lang/operators.h"
#include "lang/ordering.h"
#include "lang/wide.h"
#include "passes/passes.h"
#include "support/error.h"
#include "support/text.h"

namespace rocke::lang {
namespace {

constexpr int kMostRuns = 32;
// Layouts that still change after this many runs are left as they are, and converted.
constexpr int kMostLayoutRuns = 12;

using Kind = Declared::Kind;

Constant constant_for(const Parameter& parameter, const Arguments& arguments) {
  const auto given = arguments.find(parameter.name);
  if (given == arguments.end() && !parameter.usual)
    fail<TypeError>("{} has no default, so it needs a value.", parameter.name);
  Constant value = given == arguments.end() ? parameter.usual.value_or(0) : given->second;
  if (std::holds_alternative<std::string>(value) != parameter.is_string)
    fail<TypeError>("{} must be {}.", parameter.name,
                    parameter.is_string ? "a string" : "an integer");
  return value;
}

Object to_object(const Constant& constant) {
  return std::visit([](const auto& held) { return Object(held); }, constant);
}

View declare_tensor(Context& context, size_t index, const TensorForm& form) {
  const Declared& declared = context.program.declared[index];
  if (declared.dtype.value_or(form.dtype) != form.dtype)
    fail<TypeError>("{} must hold {}, not {}.", declared.name,
                    numpy_name(declared.dtype.value_or(form.dtype)), numpy_name(form.dtype));
  if (declared.rank.value_or(form.rank()) != form.rank())
    fail("{} must have {} axes, not {}.", declared.name, declared.rank.value_or(0), form.rank());
  if (form.overlap && form.overlap->port >= context.tensors.size())
    fail("{} can only overlap a tensor that comes before it.", declared.name);
  check_element_type(form.dtype);
  View view{context.tensors.size(),
            {context.parameter({Part::Address, declared.name, form.dtype}), {1, form.width}}};
  for (int axis = 0; axis < form.rank(); ++axis) {
    const auto parameter = [&](Part part, std::string_view word) {
      return context.parameter({.part = part,
                                .argument = declared.name,
                                .axis = axis,
                                .label = format("{}.{}{}", declared.name, word, axis)});
    };
    const bool unit = form.axes[axis] == 'u';
    view.memory.extents.push_back(parameter(Part::Extent, "shape"));
    view.memory.strides.push_back(unit ? context.builder.integer(1, DType::I64)
                                       : parameter(Part::Stride, "stride"));
    view.axes.push_back({axis, unit ? form.width : 1});
  }
  context.tensors.push_back({index, form});
  return view;
}

Object declare_scalar(Context& context, size_t index, DType dtype) {
  const Declared& declared = context.program.declared[index];
  const bool wide = context.inferences.wide_parameters.contains(index);
  const DType passed = wide ? DType::F64 : dtype == DType::I1 ? DType::I32 : dtype;
  const Value given = context.parameter({Part::Number, declared.name, passed});
  const Object value = Dynamic{convert(given, dtype)};
  if (!declared.python || dtype != DType::F32) return value;
  const auto make = [&context, index, given] {
    if (context.inferences.wide_parameters.insert(index).second) context.request_rerun();
    return Dynamic{convert(given, DType::F64)};
  };
  return value.with(std::make_shared<Object::Wide>(Object::Wide{make, 1, true}));
}

Objects declare(Context& context, const Arguments& arguments) {
  const Program& program = context.program;
  const std::vector<Parameter> parameters = parameters_of(program);
  for (const auto& [name, value] : arguments)
    if (std::ranges::count(parameters, name, &Parameter::name) == 0)
      fail<TypeError>("it has no compile-time parameter {}. It has: {}.", in_quotes(name),
                      join(parameters, ", ", [](const Parameter& p) { return p.name; }));
  Objects objects;
  auto parameter = parameters.begin();
  for (const Declared& declared : program.declared) {
    const size_t index = objects.size();
    if (declared.kind == Kind::Scalar) {
      const DType dtype = declared.dtype.value_or(DType::I32);
      if (dtype != DType::I32 && dtype != DType::I64 && dtype != DType::F32 &&
          dtype != DType::F64 && dtype != DType::I1)
        fail<TypeError>("{} is {}, but a scalar parameter is bool, i32, i64, f32 or f64.",
                        declared.name, name(dtype));
      objects.push_back(declare_scalar(context, index, dtype));
    } else if (const Constant value = constant_for(*parameter++, arguments);
               declared.kind == Kind::Tensor) {
      objects.emplace_back(
          declare_tensor(context, index, parse_form(std::get<std::string>(value))));
    } else {
      objects.push_back(to_object(value));
    }
  }
  if (program.prints) {
    context.log = context.parameter({Part::Address, "print_log"});
    context.log_size = context.parameter(
        {.part = Part::Extent, .argument = "print_log", .label = "print_log.size"});
  }
  return objects;
}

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

template <class Result>
Result run_to_fixed_point(const Program& program, const Target* target,
                          const std::function<void(Context&)>& work,
                          const std::function<std::optional<Result>(Context&)>& finish) {
  Inferences inferences;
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
    const bool improved = target && run < kMostLayoutRuns && infer_from_run(context);
    if (improved || context.needs_rerun) continue;
    if (std::optional<Result> result = finish(context)) return std::move(*result);
  }
  fail(
      "{}:{}: the types of the variables in its loops do not settle. Give each its type before its "
      "loop.",
      program.functions[0].file, program.functions[0].node.line);
}

}  // namespace

std::vector<Parameter> parameters_of(const Program& program) {
  std::vector<Parameter> parameters;
  for (const Declared& declared : program.declared) {
    if (declared.kind == Kind::Scalar) continue;
    parameters.push_back({declared.name, declared.kind != Kind::Integer, declared.usual});
    if (declared.kind != Kind::Tensor) continue;
    const TensorArg dense = TensorArg::dense(declared.dtype.value_or(DType::F32),
                                             Extents(declared.rank.value_or(2), 16));
    parameters.back().usual = to_string(form_of(dense, false));
  }
  return parameters;
}

Built build_all(const Program& program, const Target& target, const Arguments& arguments) {
  return run_to_fixed_point<Built>(
      program, &target, [&](Context& context) { run_kernel(context, arguments); }, finish_kernel);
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
        arguments.push_back(to_object(*declared.usual));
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
  return run_to_fixed_point<ir::KernelDef>(
      program, nullptr, work, [](Context& context) { return std::move(context.builder).finish(); });
}

}  // namespace rocke::lang
