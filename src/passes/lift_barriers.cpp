#include "passes/lift_barriers.h"

#include <algorithm>
#include <utility>

#include "support/error.h"
#include "support/numbers.h"

namespace rocke {

using namespace ir;

bool has_barrier(const Op& op) {
  return info(op.code).name.starts_with("sync") ||
         std::ranges::any_of(op.regions, [](const Region& region) {
           return std::ranges::any_of(region.ops, has_barrier);
         });
}

BarrierLifter::BarrierLifter(KernelDef& kernel, std::vector<Varies> variation, int threads,
                             int wave_size, Op barrier)
    : kernel_(kernel),
      variation_(std::move(variation)),
      threads_(threads),
      wave_size_(wave_size),
      barrier_(std::move(barrier)) {}

std::vector<Op> BarrierLifter::lift(Op control) {
  location_ = control.location;
  write(std::move(control), constant(-1, DType::I1));
  return std::exchange(ops_, {});
}

ValueId BarrierLifter::add(Opcode code, Values operands, Type type,
                           std::vector<int64_t> attributes) {
  const ValueId result = kernel_.new_value(type);
  ops_.push_back({code, std::move(operands), std::move(attributes), {result}, {}, location_});
  return result;
}

ValueId BarrierLifter::constant(int64_t bits, Type type) {
  return add(Opcode::Const, {}, type, {bits});
}

ValueId BarrierLifter::any_value(Type type) {
  if (type.is_data()) return constant(0, type);
  if (type.space == Space::Lds) return add(Opcode::LdsAddress, {}, type, {0});
  // Every global pointer comes of a parameter.
  for (const ValueId parameter : kernel_.body.arguments) {
    if (kernel_.types[parameter] == type) return parameter;
    if (type.space == Space::Buffer && kernel_.types[parameter].space == Space::Global)
      return add(Opcode::Buffer, {parameter, constant(0, DType::I32)}, type);
  }
  internal_error("a pointer that no parameter gave");
}

// Not `and`: in a thread that is not active, the condition may be LLVM's poison.
ValueId BarrierLifter::both(ValueId active, ValueId condition) {
  return add(Opcode::Select, {active, condition, constant(0, DType::I1)}, DType::I1);
}

void BarrierLifter::define(ValueId result, ValueId value) {
  const ValueId always = constant(-1, DType::I1);
  ops_.push_back({Opcode::Select, {always, value, value}, {}, {result}, {}, location_});
}

BarrierLifter::Values BarrierLifter::like(const Values& values) {
  Values made;
  for (const ValueId value : values) made.push_back(kernel_.new_value(kernel_.types[value]));
  return made;
}

Region BarrierLifter::region(Values arguments, const std::function<Values()>& body) {
  std::vector<Op> outer = std::exchange(ops_, {});
  Values yields = body();
  ops_.push_back({Opcode::Yield, std::move(yields), {}, {}, {}, location_});
  return {std::move(arguments), std::exchange(ops_, std::move(outer))};
}

// Each wave leaves its answer in a word of LDS, and all threads read them all.
ValueId BarrierLifter::in_any_thread(ValueId condition) {
  constexpr int kWord = 4;
  const int waves = threads_ / wave_size_;
  const ValueId lanes = add(Opcode::Ballot, {condition}, DType::I64);
  const ValueId own = add(Opcode::CmpNe, {lanes, constant(0, DType::I64)}, DType::I1);
  if (waves == 1) return own;
  if (votes_ < 0) {
    votes_ = round_up(kernel_.lds_bytes, 16);
    kernel_.lds_bytes = votes_ + waves * kWord;
  }
  const Type pointer = Type::pointer(DType::I32, Space::Lds);
  const ValueId start = add(Opcode::LdsAddress, {}, pointer, {votes_});
  const ValueId thread = add(Opcode::ThreadIdX, {}, DType::I32);
  const ValueId wave = add(Opcode::Udiv, {thread, constant(wave_size_, DType::I32)}, DType::I32);
  const ValueId offset = add(Opcode::Mul, {wave, constant(kWord, DType::I32)}, DType::I32);
  const Values stored = {add(Opcode::Advance, {start, offset}, pointer),
                         add(Opcode::Zext, {own}, DType::I32)};
  ops_.push_back({Opcode::Store, stored, {0, kWord}, {}, {}, location_});
  ops_.push_back(barrier_);
  ValueId all = constant(0, DType::I32);
  for (int64_t i = 0; i < waves; ++i)
    all = add(Opcode::Or, {all, add(Opcode::Load, {start}, DType::I32, {i * kWord, kWord})},
              DType::I32);
  ops_.push_back(barrier_);
  return add(Opcode::CmpNe, {all, constant(0, DType::I32)}, DType::I1);
}

void BarrierLifter::write(Op op, ValueId active) {
  location_ = op.location;
  if (info(op.code).effect == Effect::Pure) {
    for (const ValueId operand : op.operands)
      variation_[op.results[0]] = std::max(variation_[op.results[0]], variation_[operand]);
    ops_.push_back(std::move(op));
    return;
  }
  // The threads that are not active get other values than the rest.
  for (const ValueId result : op.results) variation_[result] = Varies::ByLane;
  if (!has_barrier(op))
    write_guarded(std::move(op), active);
  else if (op.regions.empty())
    ops_.push_back(std::move(op));
  else if (op.code == Opcode::If)
    write_branch(std::move(op), active);
  else
    write_loop(std::move(op), active);
}

BarrierLifter::Values BarrierLifter::write(Region& region, ValueId active) {
  for (size_t i = 0; i + 1 < region.ops.size(); ++i) write(std::move(region.ops[i]), active);
  return region.ops.back().operands;
}

void BarrierLifter::write_guarded(Op op, ValueId active) {
  const Values results = std::exchange(op.results, like(op.results));
  Region taken = region({}, [&] { return ops_.emplace_back(std::move(op)).results; });
  Region skipped = region({}, [&] {
    Values zeros;
    for (const ValueId result : results) zeros.push_back(any_value(kernel_.types[result]));
    return zeros;
  });
  ops_.push_back(
      {Opcode::If, {active}, {}, results, {std::move(taken), std::move(skipped)}, location_});
}

void BarrierLifter::write_branch(Op op, ValueId active) {
  const ValueId condition = op.operands[0];
  const ValueId opposite = add(Opcode::Xor, {condition, constant(-1, DType::I1)}, DType::I1);
  const Values first = write(op.regions[0], both(active, condition));
  const Values second = write(op.regions[1], both(active, opposite));
  for (size_t i = 0; i < op.results.size(); ++i)
    ops_.push_back(
        {Opcode::Select, {condition, first[i], second[i]}, {}, {op.results[i]}, {}, op.location});
}

void BarrierLifter::write_loop(Op op, ValueId active) {
  Region& body = op.regions.back();
  const bool counts = op.code == Opcode::For;
  const bool alike = counts && control_of(op, variation_) == Varies::Never;
  for (size_t i = alike ? 1 : 0; i < body.arguments.size(); ++i)
    variation_[body.arguments[i]] = Varies::ByLane;
  if (alike) {
    body = region(body.arguments, [&] { return write(body, active); });
    ops_.push_back(std::move(op));
    return;
  }

  // The state is the body's arguments, whether this thread is active, and whether any is.
  Values initial(op.operands.end() - std::ssize(op.results), op.operands.end());
  if (counts) initial.insert(initial.begin(), op.operands[0]);
  const auto tested = [&](const Values& carried) {
    const Region& test = op.regions[0];
    ensure(test.ops.size() == 1, "the condition of a lifted while is one of its carried values");
    return carried.at(std::ranges::find(test.arguments, test.ops[0].operands[0]) -
                      test.arguments.begin());
  };
  const auto with_votes = [&](Values state, ValueId going) {
    location_ = op.location;
    state.insert(state.end(), {going, in_any_thread(going)});
    return state;
  };
  const ValueId starts =
      counts ? add(Opcode::CmpLt, {op.operands[0], op.operands[1]}, DType::I1) : tested(initial);
  initial = with_votes(initial, both(active, starts));
  const Values seen = like(initial), results = like(initial);
  Region test = region(seen, [&] { return Values{seen.back()}; });
  Values arguments = body.arguments;
  const ValueId going = arguments.emplace_back(kernel_.new_value(DType::I1));
  arguments.push_back(kernel_.new_value(DType::I1));
  Region round = region(arguments, [&] {
    Values next = write(body, going);
    ValueId more = 0;
    if (counts) {
      const ValueId index = arguments[0], step = op.operands[2];
      const Type type = kernel_.types[index];
      more =
          add(Opcode::CmpUlt, {step, add(Opcode::Sub, {op.operands[1], index}, type)}, DType::I1);
      next.insert(next.begin(), add(Opcode::Add, {index, step}, type));
    } else {
      more = tested(next);
    }
    for (size_t i = 0; i < next.size(); ++i)
      next[i] = add(Opcode::Select, {going, next[i], arguments[i]}, kernel_.types[next[i]]);
    return with_votes(next, both(going, more));
  });
  ops_.push_back(
      {Opcode::While, initial, {}, results, {std::move(test), std::move(round)}, op.location});
  for (size_t i = 0; i < op.results.size(); ++i)
    define(op.results[i], results[i + (counts ? 1 : 0)]);
}

}  // namespace rocke
