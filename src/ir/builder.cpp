#include "ir/builder.h"

#include <algorithm>

#include "ir/lds_arrays.h"
#include "ir/typing.h"
#include "ir/verifier.h"
#include "support/error.h"
#include "support/numbers.h"
#include "support/text.h"

namespace rocke::ir {
namespace {

std::span<Value> held_by(const Variable& variable) {
  if (Value* const* one = std::get_if<Value*>(&variable)) return {*one, 1};
  return *std::get<std::vector<Value>*>(variable);
}

std::vector<Value> read(const Carried& carried, std::vector<Value> first = {}) {
  for (const Variable& variable : carried)
    for (const Value value : held_by(variable)) first.push_back(value);
  return first;
}

void assign(const Carried& carried, std::span<const Value> values) {
  for (const Variable& variable : carried) {
    const std::span<Value> held = held_by(variable);
    ensure(held.size() <= values.size(), "a carried list keeps its length");
    std::ranges::copy(values.first(held.size()), held.begin());
    values = values.subspan(held.size());
  }
}

}  // namespace

Builder::Builder(std::string name, const Target* target)
    : target_(target), scopes_{{{}, 0}}, scope_open_{true} {
  kernel_.name = std::move(name);
  if (target) kernel_.arch = target->name;
}

void Builder::require_closed() const {
  if (!pending_.empty()) fail("kernel {} is inside a loop or branch.", in_quotes(kernel_.name));
}

KernelDef Builder::snapshot() const {
  require_closed();
  KernelDef kernel = kernel_;
  kernel.body = scopes_[0].region;
  target_ ? verify(kernel, *target_) : verify(kernel);
  mark_lds_arrays(kernel, array_bases_);
  return kernel;
}

KernelDef Builder::finish() && {
  require_closed();
  kernel_.body = std::move(scopes_[0].region);
  target_ ? verify(kernel_, *target_) : verify(kernel_);
  mark_lds_arrays(kernel_, array_bases_);
  return std::move(kernel_);
}

Value Builder::define(Type type) {
  const ValueId id = kernel_.new_value(type);
  scope_of_value_.push_back(scopes_.back().serial);
  constants_.emplace_back();
  return {this, id};
}

std::vector<ValueId> Builder::use(std::span<const Value> values) const {
  std::vector<ValueId> ids;
  ids.reserve(values.size());
  for (const Value value : values) {
    if (value.builder != this)
      fail("a value of another kernel is used in {}.", in_quotes(kernel_.name));
    if (!scope_open_[scope_of_value_[value.id]])
      fail(
          "a value made inside a loop or branch is used after it. Make it a result of the loop "
          "or branch.");
    ids.push_back(value.id);
  }
  return ids;
}

Value Builder::parameter(std::string name, Type type) {
  if (std::ranges::count(kernel_.parameter_names, name) > 0)
    fail("kernel {} has two parameters named {}.", in_quotes(kernel_.name), in_quotes(name));
  const Value value = define(type);
  scope_of_value_.back() = 0;
  kernel_.parameter_names.push_back(std::move(name));
  scopes_[0].region.arguments.push_back(value.id);
  return value;
}

Value Builder::op(Opcode code, std::span<const Value> operands, std::vector<int64_t> attributes,
                  std::optional<Type> result) {
  const OpInfo& row = info(code);
  if (is_control_flow(code)) fail("{} has regions: write it as a loop or branch.", row.name);
  Op op{code, use(operands), std::move(attributes), {}, {}, location_};
  const Typing typing = type_op(kernel_, op, result);
  if (target_ && !row.structural) select_lowering(row, typing.bindings, *target_);
  Value value;
  if (typing.result) {
    value = define(*typing.result);
    op.results = {value.id};
    if (code == Opcode::Const && typing.result->is_integer()) constants_.back() = op.attributes[0];
  }
  scopes_.back().region.ops.push_back(std::move(op));
  return value;
}

Value Builder::integer(int64_t value, Type type) {
  if (!type.is_integer()) return real(static_cast<double>(value), type);
  const int width = bits(type.element);
  const int64_t wrapped = sign_extend(value, width);
  if (wrapped != value && low_bits(value, width) != static_cast<uint64_t>(value))
    fail("{} does not fit in {}.", value, name(type.element));
  return op(Opcode::Const, {}, {wrapped}, type);
}

Value Builder::real(double value, Type type) {
  const int64_t pattern = sign_extend(encode_float(value, type.element), bits(type.element));
  return op(Opcode::Const, {}, {pattern}, type);
}

std::optional<int64_t> Builder::constant_of(Value value) const {
  return value.builder == this ? constants_[value.id] : std::nullopt;
}

Value Builder::allocate_lds(int64_t bytes, int alignment, DType element) {
  constexpr int64_t kMost = 1 << 24;
  if (!is_power_of_two(alignment) || alignment > 1024)
    fail("LDS alignment is {}, but must be a power of two up to 1024.", alignment);
  const int start = round_up(lds_top_, alignment);
  if (bytes < 1 || bytes > kMost - start)
    fail("cannot allocate {} bytes of LDS after {}: no GPU has so much, and the least is 1.", bytes,
         start);
  lds_top_ = start + static_cast<int>(bytes);
  kernel_.lds_bytes = std::max(kernel_.lds_bytes, lds_top_);
  return op(Opcode::LdsAddress, {}, {start}, Type::pointer(element, Space::Lds));
}

Value Builder::allocate_array(int64_t bytes, DType element, std::string_view name) {
  const Value base = allocate_lds(bytes, 16, element);
  std::string label(name);
  if (location_.line != 0)
    label += format("{}from {}:{}", name.empty() ? "" : " ", kernel_.files[location_.file],
                    location_.line);
  kernel_.arrays.push_back(
      {std::move(label), static_cast<uint32_t>(lds_top_ - bytes), static_cast<uint32_t>(bytes)});
  array_bases_.push_back(base.id);
  return base;
}

void Builder::begin(Opcode code, std::span<const Value> operands) {
  ensure(is_control_flow(code) && code != Opcode::Yield, "begin takes control flow");
  if (pending_.size() >= kMaxNesting)
    fail("control flow is nested more than {} deep.", kMaxNesting);
  Op op{code, use(operands), {}, {}, {}, location_};
  if (code == Opcode::If && (operands.size() != 1 || operands[0].type() != DType::I1))
    fail<TypeError>("a condition must be one i1, such as the result of a comparison.");
  if (code == Opcode::For) {
    ensure(operands.size() >= 3, "a loop has bounds and a step");
    const Type index = operands[0].type();
    if ((index != DType::I32 && index != DType::I64) || operands[1].type() != index ||
        operands[2].type() != index)
      fail<TypeError>("a loop's bounds and step must be all i32 or all i64, not {}, {} and {}.",
                      to_string(index), to_string(operands[1].type()),
                      to_string(operands[2].type()));
    if (const int64_t step = constant_of(operands[2]).value_or(1); step < 1)
      fail("a loop's step must be positive, not {}.", step);
  }
  pending_.push_back(std::move(op));
}

// The types of a loop's carried values, or of what a branch's first region yields.
std::vector<Type> Builder::carried_types(const Op& op) const {
  std::span<const ValueId> values = op.operands;
  if (op.code == Opcode::For) values = values.subspan(3);
  if (op.code == Opcode::If) values = op.regions.at(0).ops.back().operands;
  std::vector<Type> types;
  for (const ValueId value : values) types.push_back(kernel_.types[value]);
  return types;
}

std::vector<Value> Builder::open_region() {
  ensure(pending_.size() == scopes_.size(), "open_region follows begin or close_region");
  scopes_.push_back({{}, static_cast<uint32_t>(scope_open_.size())});
  scope_open_.push_back(true);
  const Op& op = pending_.back();
  std::vector<Value> arguments;
  if (op.code == Opcode::For) arguments.push_back(define(kernel_.types[op.operands[0]]));
  if (op.code != Opcode::If)
    for (const Type type : carried_types(op)) arguments.push_back(define(type));
  scopes_.back().region.arguments = use(arguments);
  return arguments;
}

void Builder::close_region(std::span<const Value> yields) {
  ensure(!pending_.empty() && pending_.size() < scopes_.size(), "no region is open");
  Op& op = pending_.back();
  std::vector<ValueId> ids = use(yields);
  if (op.code != Opcode::If || !op.regions.empty()) {
    std::vector<Type> given;
    for (const Value value : yields) given.push_back(value.type());
    const bool condition = op.code == Opcode::While && op.regions.empty();
    const std::vector<Type> wanted = condition ? std::vector<Type>{DType::I1} : carried_types(op);
    if (given != wanted)
      fail<TypeError>("this {} must yield ({}), not ({}).",
                      op.code == Opcode::If ? "branch" : "loop", join(wanted, ", ", to_string),
                      join(given, ", ", to_string));
  }
  Scope& scope = scopes_.back();
  scope.region.ops.push_back({Opcode::Yield, std::move(ids), {}, {}, {}, location_});
  op.regions.push_back(std::move(scope.region));
  scope_open_[scope.serial] = false;
  scopes_.pop_back();
}

std::vector<Value> Builder::end() {
  ensure(pending_.size() == scopes_.size(), "end follows close_region");
  Op op = std::move(pending_.back());
  pending_.pop_back();
  std::vector<Value> results;
  for (const Type type : carried_types(op)) results.push_back(define(type));
  op.results = use(results);
  scopes_.back().region.ops.push_back(std::move(op));
  return results;
}

void Builder::loop(Value lower, Value upper, Value step, const Carried& carried,
                   const std::function<void(Value)>& body) {
  begin(Opcode::For, read(carried, {lower, upper, step}));
  const std::vector<Value> arguments = open_region();
  assign(carried, std::span(arguments).subspan(1));
  body(arguments[0]);
  close_region(read(carried));
  assign(carried, end());
}

void Builder::loop_while(const Carried& carried, const std::function<Value()>& condition,
                         const std::function<void()>& body) {
  begin(Opcode::While, read(carried));
  assign(carried, open_region());
  const Value more = condition();
  close_region({&more, 1});
  assign(carried, open_region());
  body();
  close_region(read(carried));
  assign(carried, end());
}

void Builder::branch(Value condition, const Carried& carried, const std::function<void()>& then,
                     const std::function<void()>& otherwise) {
  const std::vector<Value> before = read(carried);
  begin(Opcode::If, {&condition, 1});
  for (const auto* body : {&then, &otherwise}) {
    open_region();
    assign(carried, before);
    if (*body) (*body)();
    close_region(read(carried));
  }
  assign(carried, end());
}

void Builder::set_location(const std::string& file, uint32_t line) {
  auto found = std::ranges::find(kernel_.files, file);
  if (found == kernel_.files.end()) found = kernel_.files.insert(found, file);
  location_ = {static_cast<uint32_t>(found - kernel_.files.begin()), line};
}

}  // namespace rocke::ir
