#include "lang/look_ahead.h"

#include <algorithm>

#include "lang/accesses.h"
#include "passes/passes.h"
#include "support/error.h"

namespace rocke::lang {
namespace {

using ir::Op;
using ir::ValueId;
using Ops = std::vector<Op>;
using Renames = std::map<ValueId, ValueId>;

constexpr int kMostPrefetchedBits = 32 * 32;  // of each thread

template <class Visit>
void visit_with_inner(const Op& op, const Visit& visit) {
  visit(op);
  for (const ir::Region& region : op.regions) walk(region, visit);
}

ValueId append(ir::KernelDef& kernel, Ops& ops, Opcode code, std::vector<ValueId> operands,
               ir::Type type, std::vector<int64_t> attributes = {}) {
  ops.push_back({code, std::move(operands), std::move(attributes), {kernel.new_value(type)}});
  return ops.back().results[0];
}

// The body of one `for`, as a function of its counter.
class Round {
 public:
  Round(ir::KernelDef& kernel, const Op& loop, std::vector<bool>& reads, bool reads_anything)
      : kernel_(kernel),
        loop_(loop),
        body_(loop.regions[0]),
        reads_(reads),
        any_(reads_anything),
        makers_(kernel.types.size()),
        uses_(kernel.types.size()) {
    for (const Op& op : body_.ops)
      for (const ValueId result : op.results) makers_[result] = &op;
    // In order, so that no chain of ops is followed by recursion.
    uses_[body_.arguments[0]] = Uses::Round;
    for (const bool inductions_known : {false, true}) {
      for (size_t i = 1; i < body_.arguments.size(); ++i)
        uses_[body_.arguments[i]] = inductions_known && increment(i) ? Uses::Round : Uses::State;
      for (const Op& op : body_.ops) classify(op);
    }
  }

  bool can_compute(ValueId value) const { return uses_of(value) != Uses::State; }
  bool changes(ValueId value) const { return uses_of(value) == Uses::Round; }

  bool uses_variables(const std::vector<ValueId>& values) const {
    const std::set<ValueId> needed = needs_of(values);
    return std::ranges::any_of(std::span(body_.arguments).subspan(1),
                               [&](ValueId v) { return needed.contains(v); });
  }

  // Appends what gives `wanted` at this counter. A variable is then `rounds` increments past its
  // first value, or with no `rounds`, one past its present value.
  std::vector<ValueId> compute(const std::vector<ValueId>& wanted, ValueId counter,
                               std::optional<ValueId> rounds, Ops& ops) {
    Renames renames = {{body_.arguments[0], counter}};
    const std::set<ValueId> needed = needs_of(wanted);
    for (size_t i = 1; i < body_.arguments.size(); ++i) {
      const ValueId variable = body_.arguments[i];
      if (!needed.contains(variable)) continue;
      const ir::Type type = kernel_.types[variable];
      ValueId by = compute({increment(i).value_or(0)}, counter, rounds, ops)[0];
      if (rounds) {
        const ValueId times =
            type == DType::I32 ? *rounds : append(kernel_, ops, Opcode::Sext, {*rounds}, type);
        by = append(kernel_, ops, Opcode::Mul, {by, times}, type);
      }
      renames[variable] = append(kernel_, ops, update_of(i).code,
                                 {rounds ? loop_.operands[i + 2] : variable, by}, type);
    }
    for (const Op& op : body_.ops)
      if (std::ranges::any_of(op.results, [&](ValueId v) { return needed.contains(v); }))
        rename_in(ops.emplace_back(op), renames);
    std::vector<ValueId> results;
    for (const ValueId value : wanted)
      results.push_back(renames.contains(value) ? renames[value] : value);
    return results;
  }

 private:
  enum class Uses : uint8_t { Nothing, Round, State };

  Uses uses_of(ValueId value) const { return value < uses_.size() ? uses_[value] : Uses::Nothing; }

  const Op* maker_of(ValueId value) const {
    return value < makers_.size() ? makers_[value] : nullptr;
  }

  void classify(const Op& whole) {
    Uses most = Uses::Nothing;
    visit_with_inner(whole, [&](const Op& op) {
      const ir::Effect effect = ir::info(op.code).effect;
      const bool reads_constant = effect == ir::Effect::Read && !op.operands.empty() &&
                                  kernel_.types[op.operands[0]].space != ir::Space::Lds &&
                                  (any_ || (!op.results.empty() && reads_[op.results[0]]));
      if (effect != ir::Effect::Pure && effect != ir::Effect::Partial && !reads_constant &&
          op.code != Opcode::If && op.code != Opcode::Yield)
        most = Uses::State;
      for (const ValueId operand : op.operands) most = std::max(most, uses_of(operand));
    });
    for (const ValueId result : whole.results) uses_[result] = most;
  }

  const Op& update_of(size_t argument) const {
    const Op* maker = maker_of(body_.ops.back().operands[argument - 1]);
    return maker ? *maker : body_.ops.back();
  }

  // What each round adds to the integer variable, or takes from it, if that is always the same.
  std::optional<ValueId> increment(size_t argument) const {
    const Op& update = update_of(argument);
    const ValueId variable = body_.arguments[argument];
    const ir::Type type = kernel_.types[variable];
    if ((update.code != Opcode::Add && update.code != Opcode::Sub) ||
        (type != DType::I32 && type != DType::I64))
      return std::nullopt;
    for (size_t side = 0; side < (update.code == Opcode::Add ? 2 : 1); ++side)
      if (update.operands[side] == variable && uses_of(update.operands[1 - side]) == Uses::Nothing)
        return update.operands[1 - side];
    return std::nullopt;
  }

  std::set<ValueId> needs_of(std::vector<ValueId> open) const {
    std::set<ValueId> needed;
    while (!open.empty()) {
      const ValueId value = open.back();
      open.pop_back();
      const Op* maker = maker_of(value);
      if (!needed.insert(value).second || !maker) continue;
      visit_with_inner(*maker, [&](const Op& op) {
        open.insert(open.end(), op.operands.begin(), op.operands.end());
      });
    }
    return needed;
  }

  void rename_in(Op& op, Renames& renames) {
    for (ValueId& operand : op.operands)
      if (const auto found = renames.find(operand); found != renames.end()) operand = found->second;
    for (ir::Region& region : op.regions)
      for (Op& inner : region.ops) rename_in(inner, renames);
    for (ValueId& result : op.results) {
      const bool is_read = result < reads_.size() && reads_[result];
      result = renames[result] = kernel_.new_value(kernel_.types[result]);
      reads_.resize(kernel_.types.size());
      reads_[result] = is_read;
    }
  }

  ir::KernelDef& kernel_;
  const Op& loop_;
  const ir::Region& body_;
  std::vector<bool>& reads_;
  bool any_;
  // By value, for those that there were at the start.
  std::vector<const Op*> makers_;
  std::vector<Uses> uses_;
};

// Puts ops before those that give the keys.
void insert_before(ir::Region& region, std::map<ValueId, Ops>& inserted) {
  Ops ops;
  for (Op& op : region.ops) {
    for (ir::Region& inner : op.regions) insert_before(inner, inserted);
    if (const auto found = op.results.empty() ? inserted.end() : inserted.find(op.results[0]);
        found != inserted.end())
      std::ranges::move(found->second, std::back_inserter(ops));
    ops.push_back(std::move(op));
  }
  region.ops = std::move(ops);
}

// A branch that gives `wanted` of one round if the condition holds, and anything otherwise.
Op if_there(ir::KernelDef& kernel, Round& round, const std::vector<ValueId>& wanted,
            ValueId condition, ValueId counter, std::optional<ValueId> rounds) {
  Op branch{Opcode::If, {condition}, {}, {}, std::vector<ir::Region>(2)};
  std::array<std::vector<ValueId>, 2> yields;
  yields[0] = round.compute(wanted, counter, rounds, branch.regions[0].ops);
  for (const ValueId value : wanted) {
    const ir::Type type = kernel.types[value];
    yields[1].push_back(append(kernel, branch.regions[1].ops, Opcode::Undefined, {}, type));
    branch.results.push_back(kernel.new_value(type));
  }
  for (const size_t side : {0, 1})
    branch.regions[side].ops.push_back({Opcode::Yield, yields[side]});
  return branch;
}

// Gives the ops that go before the loop. A staged loop is `fenced` on AMD's GPUs.
Ops prefetch_in(ir::KernelDef& kernel, Op& loop, std::vector<bool>& reads, bool fenced) {
  Round round(kernel, loop, reads, false);
  ir::Region& body = loop.regions[0];
  std::vector<ValueId> wanted;
  int bits = 0;
  for (const Op& op : body.ops) {
    if (op.code == Opcode::For || op.code == Opcode::While) return {};
    bool is_read = false;
    visit_with_inner(op, [&](const Op& each) {
      is_read |= ir::info(each.code).effect == ir::Effect::Read && !each.results.empty();
    });
    if (!is_read || op.results.empty() || !round.changes(op.results[0]) ||
        !std::ranges::all_of(op.results, [&](ValueId v) { return kernel.types[v].is_data(); }))
      continue;
    for (const ValueId result : op.results) bits += std::max(kernel.types[result].bits(), 32);
    wanted.insert(wanted.end(), op.results.begin(), op.results.end());
  }
  if (wanted.empty() || bits > kMostPrefetchedBits) return {};

  const ValueId lower = loop.operands[0], upper = loop.operands[1], step = loop.operands[2];
  const ValueId counter = body.arguments[0];
  const ir::Type index = kernel.types[counter];
  Ops before, ahead;
  const ValueId none = append(kernel, before, Opcode::Const, {}, DType::I32, {0});
  const ValueId runs = append(kernel, before, Opcode::CmpLt, {lower, upper}, DType::I1);
  before.push_back(if_there(kernel, round, wanted, runs, lower, none));
  const ValueId left = append(kernel, ahead, Opcode::Sub, {upper, counter}, index);
  const ValueId goes_on = append(kernel, ahead, Opcode::CmpUlt, {step, left}, DType::I1);
  const ValueId next = append(kernel, ahead, Opcode::Add, {counter, step}, index);
  // A branch would let LLVM move the pipeline's loads down past it. So the last round makes its
  // own reads again.
  std::vector<ValueId> fetched;
  if (fenced && !round.uses_variables(wanted)) {
    const ValueId later = append(kernel, ahead, Opcode::Select, {goes_on, next, counter}, index);
    fetched = round.compute(wanted, later, std::nullopt, ahead);
  } else {
    ahead.push_back(if_there(kernel, round, wanted, goes_on, next, std::nullopt));
    fetched = ahead.back().results;
  }

  for (size_t i = 0; i < wanted.size(); ++i) {
    loop.operands.push_back(before.back().results[i]);
    loop.results.push_back(kernel.new_value(kernel.types[wanted[i]]));
    body.arguments.push_back(wanted[i]);
    body.ops.back().operands.push_back(fetched[i]);
  }
  const auto is_moved = [&](const Op& op) {
    return !op.results.empty() && std::ranges::count(wanted, op.results[0]) > 0;
  };
  const auto first = std::ranges::find_if(body.ops, is_moved);
  // Or AMD's scheduler would put the reads off, and move up the copies of their results into the
  // loop's variables, which wait for them.
  const Op fence{Opcode::SchedBarrier, {}, {0}};
  if (fenced) ahead.push_back(fence);
  body.ops.insert(first, ahead.begin(), ahead.end());
  std::erase_if(body.ops, is_moved);
  if (fenced) body.ops.insert(body.ops.end() - 1, fence);
  return before;
}

// `counters` has those of the loops to change, each with whether it is fenced.
void prefetch_within(ir::KernelDef& kernel, ir::Region& region,
                     const std::map<ValueId, bool>& counters, std::vector<bool>& reads) {
  Ops ops;
  for (Op& op : region.ops) {
    for (ir::Region& inner : op.regions) prefetch_within(kernel, inner, counters, reads);
    reads.resize(kernel.types.size());
    if (op.code == Opcode::For && counters.contains(op.regions[0].arguments[0]))
      std::ranges::move(prefetch_in(kernel, op, reads, counters.at(op.regions[0].arguments[0])),
                        std::back_inserter(ops));
    ops.push_back(std::move(op));
  }
  region.ops = std::move(ops);
}

// After it, a thread may see what others wrote while the kernel ran.
bool synchronizes(const Op& op, const Context& context) {
  const MemoryAccess* access = context.marked_by(op);
  return op.code == Opcode::Fence ||
         (access && access->is_global() && context.is_polled(access->object));
}

// Marks the values that are made before any such op can have run.
void mark_early(const ir::Region& region, const Context& context, std::vector<bool>& early) {
  for (const Op& op : region.ops) {
    const bool is_last = holds(op, [&](const Op& each) { return synchronizes(each, context); });
    // In a loop, one round's comes before all of the next round.
    if (!is_last || op.code == Opcode::If)
      for (const ir::Region& inner : op.regions) mark_early(inner, context, early);
    if (is_last) return;
    for (const ValueId result : op.results) early[result] = true;
  }
}

}  // namespace

bool LookAhead::stays_constant(size_t tensor, ValueId place) const {
  return early_[place] && !context_.is_written(tensor) && !context_.writes_by_pointer;
}

LookAhead::LookAhead(ir::KernelDef& kernel, const Context& context)
    : reads_(kernel.types.size()), early_(kernel.types.size()), kernel_(kernel), context_(context) {
  mark_early(kernel.body, context, early_);
  for (const auto& [marker, access] : context.accesses)
    if (access.kind == AccessKind::Read && access.is_global() && !access.results.empty() &&
        stays_constant(access.object, marker))
      for (ValueId value = marker + 1; value <= std::ranges::max(access.results); ++value)
        reads_[value] = true;
}

const Op& LookAhead::op_of(const Loop& loop) const {
  const Op* found = nullptr;
  walk(kernel_.body, [&](const Op& op) {
    if (op.code != Opcode::For) return;
    for (const Op& inner : op.regions[0].ops)
      if (inner.results == std::vector{loop.anchor}) found = &op;
  });
  ensure(found != nullptr, "a loop that was recorded is in the kernel");
  return *found;
}

std::vector<bool> LookAhead::computable_loads(const Loop& loop) {
  const Round round(kernel_, op_of(loop), reads_, loop.key.producing);
  std::vector<bool> computable;
  for (const LoopLoad& load : loop.loads)
    computable.push_back(
        stays_constant(load.piece.view.tensor, loop.anchor) &&
        std::ranges::all_of(load.values, [&](ValueId v) { return round.can_compute(v); }));
  return computable;
}

void LookAhead::fill_placeholders() {
  std::map<ValueId, Ops> inserted;
  Renames renames;
  for (const Loop& loop : context_.loops) {
    if (!loop.staging) continue;
    const std::vector<bool> computable = computable_loads(loop);
    for (const auto& [index, planned] : loop.staging->loads)
      if (index >= computable.size() || !computable[index])
        fail("{}: where this loop will load is not known a round ahead.", loop.where);
    Round round(kernel_, op_of(loop), reads_, loop.key.producing);
    for (const Placeholders& group : loop.placeholders) {
      std::vector<ValueId> wanted;
      for (size_t i = 0; i < group.values.size(); ++i)
        wanted.push_back(loop.loads[group.load].values.at(group.first + i));
      const std::vector<ValueId> computed =
          round.compute(wanted, group.round, group.round, inserted[group.values[0]]);
      for (size_t i = 0; i < computed.size(); ++i) renames[group.values[i]] = computed[i];
    }
  }
  if (renames.empty()) return;
  insert_before(kernel_.body, inserted);
  walk(kernel_.body, [&](Op& op) {
    for (ValueId& operand : op.operands)
      if (const auto found = renames.find(operand); found != renames.end()) operand = found->second;
  });
}

void LookAhead::prefetch() {
  std::map<ValueId, bool> counters;
  for (const Loop& loop : context_.loops)
    if (!loop.loads.empty() && !loop.key.producing)
      counters[op_of(loop).regions[0].arguments[0]] =
          loop.staging && context_.target().has(Feature::Amdgpu);
  if (counters.empty()) return;
  remove_dead_code(kernel_);
  prefetch_within(kernel_, kernel_.body, counters, reads_);
}

}  // namespace rocke::lang
