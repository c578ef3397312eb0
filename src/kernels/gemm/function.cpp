#include "kernels/gemm/function.h"

#include <algorithm>

#include "ir/text.h"
#include "support/error.h"

namespace rocke {

using namespace ir;

namespace {

// It is written out for each element that a thread holds, which may be 256.
constexpr int kMostOps = 1024;
constexpr size_t kMostBytes = 1 << 17;

void check_op(const Op& op, const KernelDef& kernel) {
  const OpInfo& about = info(op.code);
  const bool computes =
      about.structural || about.effect == Effect::Pure || about.effect == Effect::Partial;
  const bool asks_the_hardware =
      op.operands.empty() && !about.structural && op.code != Opcode::Undefined;
  const bool addresses =
      std::ranges::any_of(op.operands, [&](ValueId id) { return !kernel.types[id].is_data(); });
  if (!computes || asks_the_hardware || addresses)
    fail("the epilogue uses {}, but may only compute on its arguments.", about.name);
}

class Inliner {
 public:
  Inliner(Builder& b, const KernelDef& kernel)
      : values(kernel.types.size()), b_(b), kernel_(kernel) {}

  void write(const Op& op) {
    if (op.regions.empty()) {
      values[op.results.at(0)] =
          b_.op(op.code, of(op.operands), op.attributes, kernel_.types[op.results[0]]);
      return;
    }
    b_.begin(op.code, of(op.operands));
    for (const Region& region : op.regions) {
      assign(region.arguments, b_.open_region());
      for (size_t i = 0; i + 1 < region.ops.size(); ++i) write(region.ops[i]);
      b_.close_region(of(region.ops.back().operands));
    }
    assign(op.results, b_.end());
  }

  void assign(std::span<const ValueId> ids, std::span<const Value> given) {
    for (size_t i = 0; i < ids.size(); ++i) values[ids[i]] = given[i];
  }

  std::vector<Value> values;

 private:
  std::vector<Value> of(const std::vector<ValueId>& ids) const {
    std::vector<Value> found;
    for (const ValueId id : ids) found.push_back(values[id]);
    return found;
  }

  Builder& b_;
  const KernelDef& kernel_;
};

}  // namespace

ElementFunction::ElementFunction(std::string_view text, int operands) {
  if (text.size() > kMostBytes)
    fail("the epilogue's text has {} bytes; the limit is {}.", text.size(), kMostBytes);
  try {
    kernel_ = parse(text);
  } catch (const ValueError& error) {
    fail("the epilogue is not a kernel in text form: {}", error.what());
  }
  std::vector<Type> wanted = {Type::pointer(DType::F32, Space::Global), DType::F32, DType::I32,
                              DType::I32};
  wanted.resize(wanted.size() + operands, DType::F32);
  const Region& body = kernel_.body;
  if (!std::ranges::equal(body.arguments, wanted, {},
                          [&](ValueId id) { return kernel_.types[id]; }))
    fail(
        "the epilogue must take (result: ptr<f32,global>, x: f32, row: i32, column: i32) and then "
        "an f32 for each of the {} operands.",
        operands);
  const Op* last = body.ops.empty() ? nullptr : &body.ops.back();
  if (!last || last->code != Opcode::Store || last->operands[0] != body.arguments[0] ||
      kernel_.types[last->operands[1]] != Type(DType::F32) || last->attributes[0] != 0)
    fail("the epilogue must end by storing an f32 to its result.");
  int ops = 0;
  walk(body, [&](const Op& op) {
    if (&op != last) check_op(op, kernel_);
    if (++ops > kMostOps) fail("the epilogue has more than {} ops.", kMostOps);
  });
}

Value ElementFunction::operator()(std::span<const Value> arguments) const {
  const Region& body = kernel_.body;
  Inliner inliner(*arguments[0].builder, kernel_);
  inliner.assign(std::span(body.arguments).subspan(1), arguments);
  for (size_t i = 0; i + 1 < body.ops.size(); ++i) inliner.write(body.ops[i]);
  return inliner.values[body.ops.back().operands[1]];
}

}  // namespace rocke
