// A program as an op: from a call to the kernel's arguments and grid.
#include <algorithm>
#include <exception>

#include "ir/text.h"
#include "ir/verifier.h"
#include "kernels/common/memo.h"
#include "lang/built.h"
#include "lang/configs.h"
#include "passes/fold.h"
#include "support/error.h"
#include "support/numbers.h"
#include "support/parse.h"
#include "support/text.h"

namespace rocke::lang {
namespace {

using Kind = Declared::Kind;

// The grid's ops on the host. A value that would wrap in the kernel is refused.
Dim3 grid_of(const Built& built, const std::vector<Argument>& arguments) {
  std::map<ir::ValueId, int64_t> known;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const auto* scalar = std::get_if<Scalar>(&arguments[i]);
    if (!scalar) continue;
    int64_t bits = 0;
    std::memcpy(&bits, scalar->bytes.data(), scalar->bytes.size());
    const ir::ValueId parameter = built.kernel.body.arguments[i];
    known[parameter] = sign_extend(bits, built.kernel.types[parameter].bits());
  }
  for (const ir::Op& op : built.grid_ops) {
    const auto operand = [&](size_t i) {
      return known.at(op.operands[std::min(i, op.operands.size() - 1)]);
    };
    const int width = built.kernel.types[op.results[0]].bits();
    std::optional<int64_t> value;
    if (op.code == Opcode::Const)
      value = op.attributes[0];
    else if (op.code == Opcode::Select)
      value = operand(operand(0) != 0 ? 1 : 2);
    else
      value =
          fold_integers(op.code, operand(0), operand(1), built.kernel.types[op.operands[0]].bits());
    if (!value) fail("its grid divides by zero, or shifts too far.");
    const bool grows = op.code == Opcode::Add || op.code == Opcode::Mul || op.code == Opcode::Shl;
    if (width == 32 && *value > INT32_MAX &&
        (op.code == Opcode::Trunc || (grows && operand(0) >= 0 && operand(1) >= 0)))
      fail("the size of its grid does not fit in 32 bits.");
    known[op.results[0]] = sign_extend(*value, width);
  }
  std::array<uint32_t, 3> extents = {1, 1, 1};
  for (size_t axis = 0; axis < built.grid.size(); ++axis) {
    const int64_t extent = known.at(built.grid[axis]);
    if (extent > INT32_MAX) fail("its grid has {} workgroups along one axis.", extent);
    extents.at(axis) = static_cast<uint32_t>(std::max<int64_t>(extent, 0));
  }
  return {extents[0], extents[1], extents[2]};
}

class ProgramOp {
 public:
  explicit ProgramOp(std::shared_ptr<const Program> program) : program_(std::move(program)) {
    family_ = {program_->name, [this](const Settings& spec, const Target& target) {
                 return built(parse_arguments(*program_, spec.text()), target)->kernel;
               }};
    op.name = program_->name;
    op.orders_overlaps = true;
    for (const Declared& declared : program_->declared) {
      if (declared.kind == Kind::Tensor)
        op.ports.push_back({declared.name, Port::Role::Input, declared.optional});
      else
        op.options.push_back({declared.name, kind_of(declared)});
    }
    if (program_->prints) op.ports.push_back({"print_log", Port::Role::Input, true});
    op.check = Check{this};
    op.candidates = std::bind_front(&ProgramOp::candidates, this);
    op.plan = [this](const Call& call, const Settings& config, Planner& planner) {
      plan(call, config, planner);
    };
  }
  ProgramOp(const ProgramOp&) = delete;
  ProgramOp& operator=(const ProgramOp&) = delete;

  // By this type, program_of knows an op of the language.
  struct Check {
    const ProgramOp* owner;
    void operator()(const Call& call) const { owner->check(call); }
  };
  const Program& program() const { return *program_; }

  Operation op;

 private:
  static OptionKind kind_of(const Declared& declared) {
    // A real option must fit in an f32, and a constant need not.
    if (declared.is_constant() && declared.kind != Kind::Integer) return OptionKind::Text;
    if (declared.dtype == DType::I1) return OptionKind::Flag;
    return is_float(declared.dtype.value_or(DType::I64)) ? OptionKind::Real : OptionKind::Integer;
  }

  std::shared_ptr<const Built> built(const Arguments& arguments, const Target& target) {
    return builds_.get(to_spec(arguments), target,
                       [&] { return build_all(*program_, target, arguments); });
  }

  void check(const Call& call) const {
    for (const Declared& declared : program_->declared) {
      if (declared.kind == Kind::Scalar && !call.has(declared.name))
        fail<TypeError>("it needs the argument {}.", declared.name);
      if (declared.kind != Kind::Tensor || !call.has(declared.name)) continue;
      const Extents& shape = call[declared.name].shape;
      if (shape.size() > 8 ||
          std::ranges::any_of(shape, [](int64_t extent) { return extent > tile::kMaxExtent; }))
        fail("{} has shape {}; a kernel takes up to 8 axes of at most {}.", declared.name,
             shape_text(shape), tile::kMaxExtent);
    }
    const TensorArg* log = program_->prints ? call.find("print_log") : nullptr;
    if (log && (log->dtype != DType::I32 || log->strides != Extents{1} || log->size(0) > 1 << 28))
      fail("print_log must be a dense vector of at most 2^28 int32.");
  }

  static NamedArguments::Given number_of(const Call& call, const Declared& declared) {
    const DType dtype = declared.dtype.value_or(DType::I32);
    if (is_float(dtype)) return call.get<double>(declared.name);
    if (dtype == DType::I1) return int64_t{call.get<bool>(declared.name)};
    const auto integer = call.get<int64_t>(declared.name);
    if (dtype == DType::I32 && integer != static_cast<int32_t>(integer))
      fail("{} is {}, which does not fit in an i32. Declare it i64.", declared.name, integer);
    return integer;
  }

  // The call's own constants come first, then those of `chosen`, then those of the program's
  // nearest configuration, then the defaults.
  Arguments arguments_for(const Call& call, const Arguments& chosen, const Target& target) {
    Arguments arguments = constants_of(*program_, call);
    arguments.insert(chosen.begin(), chosen.end());
    arguments.merge(configs_under(*program_, arguments)[0]);
    for (const Declared& declared : program_->declared) {
      if (declared.usual) arguments.emplace(declared.name, *declared.usual);
      if (declared.kind != Kind::Tensor) continue;
      const TensorArg* tensor = call.find(declared.name);
      arguments[declared.name] =
          tensor ? to_string(form_of(*tensor, target.has(Feature::Tma))) : kAbsent;
    }
    return without_needless_overlaps(arguments, target);
  }

  // Those after the first that builds are not tried, so that a first call builds one kernel.
  std::vector<Candidate> candidates(const Call& call, const Machine& machine) {
    if (program_->configs.empty()) return std::vector<Candidate>(1);
    const Target& target = machine.target;
    const std::vector<Arguments> configs = configs_under(*program_, constants_of(*program_, call));
    const std::vector<std::string> refusals =
        refusals_before_first(configs, [&](const Arguments& config) {
          const Arguments arguments = arguments_for(call, config, target);
          const std::shared_ptr<const std::exception_ptr> refusal = refusals_.get(
              to_spec(arguments), target, [&] { return refusal_of(arguments, target); });
          if (*refusal) std::rethrow_exception(*refusal);
        });
    std::vector<Candidate> all(configs.size());
    for (size_t i = 0; i < all.size(); ++i) {
      all[i].config = to_spec(configs[i]);
      if (i < refusals.size()) all[i].obstacle = split(refusals[i], "\n")[0];
      if (all[i].obstacle.ends_with('.')) all[i].obstacle.pop_back();
    }
    return all;
  }

  // Null if the kernel builds and fits the target.
  std::exception_ptr refusal_of(const Arguments& arguments, const Target& target) {
    try {
      ir::verify(built(arguments, target)->kernel, target);
      return nullptr;
    } catch (const Error&) {
      return std::current_exception();
    }
  }

  void plan(const Call& call, const Settings& config, Planner& planner) {
    const Target& target = planner.machine.target;
    const Arguments arguments =
        arguments_for(call, parse_arguments(*program_, config.text()), target);
    const std::shared_ptr<const Built> kernel = built(arguments, target);
    planner.notes = kernel->remarks;
    Step step{&family_, to_spec(arguments)};
    NamedArguments given;
    // With no log, the kernel gets one that holds nothing.
    if (program_->prints)
      given.set("print_log", call.has("print_log") ? call["print_log"] : TensorArg{.shape = {0}});
    for (const Declared& declared : program_->declared) {
      if (declared.kind == Kind::Tensor && call.has(declared.name))
        given.set(declared.name, with_pitches(call[declared.name]));
      if (declared.kind == Kind::Scalar) given.set(declared.name, number_of(call, declared));
    }
    step.launch.arguments = kernel->signature.pack(given);
    step.launch.grid = grid_of(*kernel, step.launch.arguments);
    step.launch.block = {static_cast<uint32_t>(kernel->kernel.block_size)};
    step.persistent = kernel->persistent;
    for (const size_t declared : kernel->written)
      planner.written.push_back(call.port_index(program_->declared[declared].name));
    if (program_->prints && call.has("print_log"))
      planner.written.push_back(call.port_index("print_log"));
    const Dim3 grid = step.launch.grid;
    if (grid.x == 0 || grid.y == 0 || grid.z == 0) return;
    if (grid != Dim3{}) check_workgroups_apart(call, planner.written);
    planner.add(std::move(step));
  }

  // Most kernels need no other barriers when their tensors overlap, and then keep their code.
  Arguments without_needless_overlaps(const Arguments& arguments, const Target& target) {
    Arguments apart = arguments;
    for (const Declared& declared : program_->declared) {
      if (declared.kind != Kind::Tensor || apart[declared.name] == Constant(kAbsent)) continue;
      TensorForm form = parse_form(std::get<std::string>(apart[declared.name]));
      form.overlap.reset();
      apart[declared.name] = to_string(form);
    }
    const auto text = [&](const Arguments& each) { return print(built(each, target)->kernel); };
    return apart == arguments || text(arguments) == text(apart) ? apart : arguments;
  }

  // Workgroups run in no order. Of one view, each may be trusted to keep to its own elements.
  void check_workgroups_apart(const Call& call, const std::vector<size_t>& written) const {
    const auto first_of = [&](size_t port) {
      const std::optional<TensorArg>& tensor = call.tensors[port];
      return tensor && tensor->overlap ? tensor->overlap->port : port;
    };
    for (size_t i = 0; i < call.tensors.size(); ++i) {
      const std::optional<TensorArg>& tensor = call.tensors[i];
      if (!tensor || !tensor->overlap || tensor->overlap->same_view) continue;
      const auto output = std::ranges::find(written, first_of(i), first_of);
      if (output != written.end())
        fail(
            "{0} shares memory with {1}, which one workgroup would overwrite while another uses "
            "it. Pass a copy of {1}.",
            op.ports[*output].name, op.ports[*output == i ? first_of(i) : i].name);
    }
  }

  std::shared_ptr<const Program> program_;
  Family family_;
  Memo<Built> builds_;
  Memo<std::exception_ptr> refusals_;
};

}  // namespace

std::string to_spec(const Arguments& arguments) {
  return join(arguments, " ", [](const auto& entry) {
    const auto* text = std::get_if<std::string>(&entry.second);
    return format("{}={}", entry.first,
                  text ? percent_escaped(*text) : std::to_string(std::get<int64_t>(entry.second)));
  });
}

Arguments parse_arguments(const Program& program, std::string_view spec) {
  const std::vector<Parameter> parameters = parameters_of(program);
  Arguments arguments;
  for (const std::string_view word : split(spec, " ")) {
    if (word.empty()) continue;
    const size_t equals = word.find('=');
    const auto parameter = std::ranges::find(parameters, word.substr(0, equals), &Parameter::name);
    if (equals == std::string_view::npos || parameter == parameters.end())
      fail("{} is not name=value for one of: {}.", in_quotes(word),
           join(parameters, ", ", [](const Parameter& p) { return p.name; }));
    const std::string_view text = word.substr(equals + 1);
    const auto number = parse_number<int64_t>(text);
    if (!parameter->is_string && !number)
      fail("{} must be an integer, not {}.", parameter->name, in_quotes(text));
    arguments[parameter->name] = canonical_constant(
        *std::ranges::find(program.declared, parameter->name, &Declared::name),
        parameter->is_string ? Constant(percent_unescaped(text)) : Constant(*number));
  }
  return arguments;
}

std::shared_ptr<const Operation> as_operation(std::shared_ptr<const Program> program) {
  const auto holder = std::make_shared<ProgramOp>(std::move(program));
  return {holder, &holder->op};
}

const Program* program_of(const Operation& operation) {
  const auto* check = operation.check.target<ProgramOp::Check>();
  return check ? &check->owner->program() : nullptr;
}

}  // namespace rocke::lang
