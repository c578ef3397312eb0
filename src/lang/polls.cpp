// A while loop waits if a round can leave all that its condition depends on as it was. Then only
// another thread's write ends it. A read in such a loop is a poll: caches would hide that write, so
// a tensor that is polled is read and written by atomics.
#include <algorithm>

#include "lang/accesses.h"

namespace rocke::lang {
namespace {

using ir::Op;
using ir::ValueId;

class WhileLoop {
 public:
  WhileLoop(const Op& loop, AffineAnalysis& affine) : loop_(loop), affine_(affine) {
    find_inputs();
  }

  // Whether its condition depends on this value of its body.
  bool tests(ValueId value) const { return inputs_.contains(value); }

  // Whether one way through its branches changes none of the variables that it tests.
  bool can_stand_still() const {
    const ir::Region& body = loop_.regions[1];
    Ways open;
    for (size_t i = 0; i < body.arguments.size(); ++i)
      if (tests(body.arguments[i]))
        open.emplace_back(body.ops.back().operands[i], body.arguments[i]);
    int budget = 512;
    return can_keep(open, {}, budget);
  }

 private:
  using Ways = std::vector<std::pair<ValueId, ValueId>>;  // a value, and what it is to equal

  bool can_keep(Ways open, const std::map<ValueId, bool>& taken, int& budget) const {
    std::erase_if(open, [](const auto& pair) { return pair.first == pair.second; });
    if (open.empty()) return true;
    const ValueId value = open.back().first;
    const Op* op = affine_.maker(value);
    if (!op || --budget < 0) return false;
    const auto goes_on = [&](ValueId condition, bool truth, ValueId next) {
      std::map<ValueId, bool> more = taken;
      open.back().first = next;
      return more.try_emplace(condition, truth).first->second == truth &&
             can_keep(open, more, budget);
    };
    const auto place = std::ranges::find(op->results, value) - op->results.begin();
    switch (op->code) {
      case Opcode::If:
        return goes_on(op->operands[0], true, op->regions[0].ops.back().operands[place]) ||
               goes_on(op->operands[0], false, op->regions[1].ops.back().operands[place]);
      case Opcode::Select:
        return goes_on(op->operands[0], true, op->operands[1]) ||
               goes_on(op->operands[0], false, op->operands[2]);
      case Opcode::Add:
      case Opcode::Sub: {
        const Op* amount = affine_.maker(op->operands[1]);
        return amount && amount->code == Opcode::Zext &&
               affine_.kernel().types[amount->operands[0]] == DType::I1 &&
               goes_on(amount->operands[0], false, op->operands[0]);
      }
      default: return false;
    }
  }

  void find_inputs() {
    const ir::Region& test = loop_.regions[0];
    const auto tested = std::ranges::find(test.arguments, key_of(loop_)) - test.arguments.begin();
    std::vector<ValueId> open = {loop_.regions[1].ops.back().operands.at(tested)};
    // What a loop or branch gives in its place `back` from the end.
    const auto follow = [&](const Op& control, ptrdiff_t back) {
      for (const ir::Region& region : control.regions)
        if (const auto& yields = region.ops.back().operands; std::ssize(yields) >= back)
          open.push_back(*(yields.end() - back));
      open.insert(open.end(), control.operands.begin(), control.operands.end());
    };
    while (!open.empty()) {
      const ValueId value = open.back();
      open.pop_back();
      if (!affine_.is_within(affine_.loop_of({value}), loop_) || !inputs_.insert(value).second)
        continue;
      if (const Op* maker = affine_.maker(value)) {
        follow(*maker, maker->results.end() - std::ranges::find(maker->results, value));
        continue;
      }
      for (const ir::Region& region : affine_.owner(value)->regions)
        if (const auto at = std::ranges::find(region.arguments, value);
            at != region.arguments.end())
          follow(*affine_.owner(value), region.arguments.end() - at);
    }
  }

  const Op& loop_;
  AffineAnalysis& affine_;
  std::set<ValueId> inputs_;
};

void find_polls(const Op& op, Accesses& accesses, const Context& context,
                std::set<size_t>& polled) {
  const WhileLoop loop(op, accesses.affine());
  std::set<size_t> read, tested;
  bool moves_on = !loop.can_stand_still();
  for (const AccessSite& site : accesses.in(op)) {
    const MemoryAccess& access = site.access;
    const bool reads = access.kind == AccessKind::Read;
    if (reads && access.is_global() && !access.layout)
      read.insert(context.memory_of(access.object));
    if (std::ranges::none_of(access.results, [&](ValueId v) { return loop.tests(v); })) continue;
    if (reads && access.is_global()) tested.insert(context.memory_of(access.object));
    moves_on = moves_on || std::ranges::any_of(accesses.in(op), [&](const AccessSite& other) {
                 return other.access.writes() &&
                        accesses.may_meet(other, site, nullptr, Accesses::By::AnyThreads);
               });
  }
  const auto says_so = [](const Op& each) {
    return each.code == Opcode::Fence || each.code == Opcode::Sleep;
  };
  // What is read may reach the condition by way of LDS.
  const auto tests_lds = [&](const Op& each) {
    return each.code == Opcode::Load && loop.tests(each.results[0]) &&
           accesses.kernel().types[each.operands[0]].space == ir::Space::Lds;
  };
  if (holds(op, says_so) && tested.empty() && holds(op, tests_lds)) tested = read;
  if (holds(op, says_so) || !moves_on) polled.merge(tested);
}

}  // namespace

bool waits_by_atomics(const Op& op, Accesses& accesses, const Context& context) {
  if (op.code != Opcode::While || !context.control_keys.contains(key_of(op))) return false;
  const WhileLoop loop(op, accesses.affine());
  return loop.can_stand_still() && holds(op, [&](const Op& each) {
           if (each.results.empty() || !ir::info(each.code).name.starts_with("atomic") ||
               !loop.tests(each.results[0]))
             return false;
           if (each.code == Opcode::AtomicLoad) return context.is_by_hand(accesses.kernel(), each);
           // One that adds anything draws a new ticket each round.
           const Interval added = accesses.affine().range(accesses.affine().of(each.operands[1]));
           return each.code != Opcode::AtomicAdd || (added.low == 0 && added.high == 0);
         });
}

bool infer_polls(Accesses& accesses, Context& context) {
  Inferences& inferences = context.inferences;
  if (!inferences.polled.empty()) return false;
  walk(accesses.kernel().body, [&](const Op& op) {
    if (op.code == Opcode::While && context.control_keys.contains(key_of(op)))
      find_polls(op, accesses, context, inferences.polled);
  });
  const auto is_common = [&](ValueId value) {
    return accesses.uniformity().of(value) == Varies::Never;
  };
  for (const AccessSite& site : accesses.all())
    if (site.access.key && !site.divergent && context.is_polled(site.access.object) &&
        std::ranges::all_of(site.access.results, is_common))
      inferences.common_reads.insert(*site.access.key);
  return !inferences.polled.empty();
}

const AccessSite* write_that_comes_too_late(Accesses& accesses, const Context& context,
                                            const AccessSite& read) {
  const MemoryAccess& access = read.access;
  if (access.kind != AccessKind::Read || !context.is_polled(access.object) || !read.divergent ||
      read.loops.empty() || read.loops.back()->code != Opcode::While ||
      !WhileLoop(*read.loops.back(), accesses.affine()).can_stand_still())
    return nullptr;
  const bool one_element = std::ranges::all_of(
      read.axes, [](const AccessSite::Axis& axis) { return axis.known.low == axis.known.high; });
  const auto gives_it = [&](const AccessSite& write) {
    // Threads that have all seen the element may then reset it.
    bool also_waits = false;
    for (size_t i = 0; i < read.threads.size(); ++i)
      also_waits |= read.threads[i] && write.threads[i];
    return write.access.writes() && write.sides == read.sides && !(one_element && also_waits) &&
           accesses.may_meet(read, write, nullptr, Accesses::By::TwoThreadsSurely);
  };
  const std::span<const AccessSite> later(&read + 1, &accesses.all().back() + 1);
  const auto found = std::ranges::find_if(later, gives_it);
  return found == later.end() ? nullptr : &*found;
}

}  // namespace rocke::lang
