// Builds a KernelDef op by op. Each op is checked as it is written.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "ir/kernel.h"

namespace rocke::ir {

class Builder;

// A value of a kernel under construction. ir/arithmetic.h gives it operators.
struct Value {
  Builder* builder = nullptr;
  ValueId id = 0;

  explicit operator bool() const { return builder != nullptr; }
  Type type() const;
};

// A C++ variable that holds one value or a list of them.
using Variable = std::variant<Value*, std::vector<Value>*>;

// Variables that a loop or branch assigns. It reads them going in and sets them coming out.
using Carried = std::vector<Variable>;

class Builder {
 public:
  // With a target, the kernel is tied to it, and an op that it lacks is refused when written.
  explicit Builder(std::string name, const Target* target = nullptr);
  Builder(const Builder&) = delete;
  Builder& operator=(const Builder&) = delete;

  const Target* target() const { return target_; }
  // The header (block size and so on) may be set through this. Its body is empty until the end.
  KernelDef& definition() { return kernel_; }
  // The verified kernel so far.
  KernelDef snapshot() const;
  KernelDef finish() &&;

  Value parameter(std::string name, Type type);

  // Any op but control flow. `result` is needed where the operands do not decide it.
  Value op(Opcode code, std::span<const Value> operands, std::vector<int64_t> attributes = {},
           std::optional<Type> result = {});
  Value op(Opcode code, std::initializer_list<Value> operands = {},
           std::vector<int64_t> attributes = {}, std::optional<Type> result = {}) {
    return op(code, std::span(operands), std::move(attributes), result);
  }

  // A vector constant has `value` in every element. An integer must fit, as signed or unsigned.
  Value integer(int64_t value, Type type = DType::I32);
  Value real(double value, Type type = DType::F32);
  Value zero(Type type) { return op(Opcode::Const, {}, {0}, type); }
  // The value of an integer constant.
  std::optional<int64_t> constant_of(Value value) const;

  // LDS is a stack: what is allocated after a mark is free again once the mark is released.
  Value allocate_lds(int64_t bytes, int alignment = 16, DType element = DType::I8);
  // The same for an array of the kernel's author, whose bounds the sanitizer checks. A finding
  // calls it by `name`, if that is not empty, and by the current line.
  Value allocate_array(int64_t bytes, DType element, std::string_view name = {});
  int lds_mark() const { return lds_top_; }
  void release_lds(int mark) { lds_top_ = mark; }

  // for (i = lower; i < upper; i += step) body(i). The step is positive.
  void loop(Value lower, Value upper, Value step, const Carried& carried,
            const std::function<void(Value)>& body);
  void loop_while(const Carried& carried, const std::function<Value()>& condition,
                  const std::function<void()>& body);
  void branch(Value condition, const Carried& carried, const std::function<void()>& then,
              const std::function<void()>& otherwise = {});
  void when(Value condition, const std::function<void()>& then) { branch(condition, {}, then); }

  // Control flow in pieces, for callers that cannot pass a body: begin, then open_region and
  // close_region for each region, then end, which gives the results.
  void begin(Opcode code, std::span<const Value> operands);
  std::vector<Value> open_region();
  void close_region(std::span<const Value> yields);
  std::vector<Value> end();

  // Later ops come from this line of the author's source.
  void set_location(const std::string& file, uint32_t line);

 private:
  struct Scope {
    Region region;
    uint32_t serial;
  };

  Value define(Type type);
  std::vector<ValueId> use(std::span<const Value> values) const;
  std::vector<Type> carried_types(const Op& op) const;
  void require_closed() const;

  const Target* target_;
  KernelDef kernel_;
  std::vector<Scope> scopes_;
  std::vector<Op> pending_;               // control flow that has begun and not ended
  std::vector<bool> scope_open_;          // by serial
  std::vector<uint32_t> scope_of_value_;  // its serial
  std::vector<std::optional<int64_t>> constants_;
  std::vector<ValueId> array_bases_;  // of each of kernel_.arrays
  Location location_;
  int lds_top_ = 0;
};

inline Type Value::type() const { return builder->definition().types[id]; }

}  // namespace rocke::ir
