// A poll is a read that a while loop repeats until another workgroup changes the element. Caches
// would hide that change, so a tensor that is polled is read and written by atomics.
#include <algorithm>

#include "lang/accesses.h"

namespace rocke::lang {
namespace {

bool holds_any(const ir::Op& op, std::initializer_list<Opcode> codes) {
  bool found = false;
  for (const ir::Region& region : op.regions)
    walk(region, [&](const ir::Op& inner) { found |= std::ranges::count(codes, inner.code) > 0; });
  return found;
}

// The values inside a while loop that its condition depends on.
std::set<ir::ValueId> inputs_of_condition(const ir::Op& loop, const AffineAnalysis& affine) {
  const ir::Region& test = loop.regions[0];
  const auto tested = std::ranges::find(test.arguments, key_of(loop)) - test.arguments.begin();
  std::vector<ir::ValueId> open = {loop.regions[1].ops.back().operands.at(tested)};
  std::set<ir::ValueId> found;
  // What a loop or branch gives in its place `back` from the end.
  const auto follow = [&](const ir::Op& control, ptrdiff_t back) {
    for (const ir::Region& region : control.regions)
      if (const auto& yields = region.ops.back().operands; std::ssize(yields) >= back)
        open.push_back(*(yields.end() - back));
    open.insert(open.end(), control.operands.begin(), control.operands.end());
  };
  while (!open.empty()) {
    const ir::ValueId value = open.back();
    open.pop_back();
    if (!affine.is_within(affine.loop_of({value}), loop) || !found.insert(value).second) continue;
    if (const ir::Op* maker = affine.maker(value)) {
      follow(*maker, maker->results.end() - std::ranges::find(maker->results, value));
      continue;
    }
    for (const ir::Region& region : affine.owner(value)->regions)
      if (const auto at = std::ranges::find(region.arguments, value); at != region.arguments.end())
        follow(*affine.owner(value), region.arguments.end() - at);
  }
  return found;
}

void find_polls(const ir::Op& loop, Accesses& accesses, const Context& context,
                std::set<size_t>& polled) {
  const AffineAnalysis& affine = accesses.affine();
  const std::set<ir::ValueId> inputs = inputs_of_condition(loop, affine);
  const bool says_so = holds_any(loop, {Opcode::Fence, Opcode::Sleep});
  // With nothing carried in its condition, only another's write can end it.
  const bool counts = std::ranges::any_of(loop.regions[1].arguments,
                                          [&](ir::ValueId each) { return inputs.contains(each); });
  const auto moves = [&](const AccessSite::Axis& axis) {
    return std::ranges::any_of(axis.forms, [&](const Affine* form) {
      return std::ranges::any_of(form->terms, [&](const auto& term) {
        return affine.is_within(affine.loop_of(term.first), loop);
      });
    });
  };
  for (const AccessSite& read : accesses.in(loop)) {
    const MemoryAccess& access = read.access;
    if (access.kind != MemoryAccess::Kind::Read || !access.is_global() ||
        std::ranges::none_of(access.results, [&](ir::ValueId v) { return inputs.contains(v); }))
      continue;
    const auto changes_it = [&](const AccessSite& other) {
      return other.access.writes() &&
             accesses.may_meet(other, read, nullptr, Accesses::By::AnyThreads);
    };
    if (says_so || (std::ranges::none_of(read.axes, moves) &&
                    std::ranges::none_of(accesses.in(loop), changes_it) &&
                    (!counts || context.is_written(access.object))))
      polled.insert(context.memory_of(access.object));
  }
}

}  // namespace

bool is_waiting_loop(const ir::Op& op) {
  using enum Opcode;
  if (op.code != While) return false;
  return holds_any(op, {AtomicLoad, AtomicExchange, AtomicCas, Sleep}) ||
         (holds_any(op, {Fence, AtomicAdd, AtomicFadd, AtomicSmin, AtomicSmax, AtomicOr}) &&
          !holds_any(op, {Store, BufferStore}));
}

bool learn_polls(Accesses& accesses, Context& context) {
  Lessons& lessons = context.lessons;
  if (!lessons.polled.empty()) return false;
  walk(accesses.kernel().body, [&](const ir::Op& op) {
    if (op.code == Opcode::While && context.control_keys.contains(key_of(op)))
      find_polls(op, accesses, context, lessons.polled);
  });
  const auto is_common = [&](ir::ValueId value) {
    return accesses.uniformity().of(value) == Varies::Never;
  };
  for (const AccessSite& site : accesses.all())
    if (site.access.key && !site.divergent && context.is_polled(site.access.object) &&
        std::ranges::all_of(site.access.results, is_common))
      lessons.common_reads.insert(*site.access.key);
  return !lessons.polled.empty();
}

}  // namespace rocke::lang
