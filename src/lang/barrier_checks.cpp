// A barrier counts arrivals, whichever line they come from. So waves that pass different numbers of
// barriers go on out of step, and every later barrier orders the wrong things.
#include <algorithm>

#include "lang/built.h"
#include "lang/ordering.h"
#include "passes/lift_barriers.h"
#include "support/error.h"

namespace rocke::lang {
namespace {

using ir::Op;

class BarrierCounter {
 public:
  BarrierCounter(Accesses& accesses, const Context& context)
      : accesses_(accesses), context_(context), kernel_(accesses.kernel()) {}

  // All waves enter the region together. With `last`, none does anything after it.
  void check(const ir::Region& region, bool last) {
    const int wave = context_.target().wave_size;
    std::vector<int> counts(context_.thread_count() / wave);
    const Op* uneven = nullptr;  // from where the counts differ
    bool known = true;
    const auto effects = std::ranges::find_if(region.ops.rbegin(), region.ops.rend(), has_effect);
    for (const Op& op : region.ops) {
      if (op.regions.empty() || !has_barrier(op)) continue;
      const bool ends = last && &op == &*effects;
      if (!accesses_.is_divergent(op)) {
        check_pipeline(op);
        for (const ir::Region& inner : op.regions) check(inner, ends && op.code == Opcode::If);
        continue;
      }
      for (size_t i = 0; i < counts.size(); ++i) {
        const std::optional<int> count = count_in(op, static_cast<int>(i) * wave);
        known &= count.has_value();
        counts[i] += count.value_or(0);
      }
      // Waves that have ended are not waited for.
      if (std::ranges::count(counts, counts[0]) == std::ssize(counts))
        uneven = nullptr;
      else if (!uneven && !ends)
        uneven = &op;
    }
    if (known && uneven)
      refuse(kernel_, *uneven,
             "some waves would call sync() more often than others here. Move it out of this loop "
             "or branch.");
  }

 private:
  static bool has_effect(const Op& op) {
    return op.code != Opcode::Yield && ir::info(op.code).effect == ir::Effect::Write;
  }

  std::optional<int> count_in(const ir::Region& region, int thread) {
    int total = 0;
    for (const Op& op : region.ops) {
      const std::optional<int> count = count_in(op, thread);
      if (!count) return std::nullopt;
      total += *count;
    }
    return total;
  }

  std::optional<int> count_in(const Op& op, int thread) {
    if (!has_barrier(op) || op.regions.empty()) return has_barrier(op) ? 1 : 0;
    if (op.code != Opcode::If) return std::nullopt;
    if (const Affine& condition = accesses_.affine().of(op.operands[0]); condition.terms.empty())
      return count_in(op.regions[condition.at(thread) != 0 ? 0 : 1], thread);
    const std::optional<int> first = count_in(op.regions[0], thread);
    return first == count_in(op.regions[1], thread) ? first : std::nullopt;
  }

  void check_pipeline(const Op& op) const {
    if (op.code == Opcode::For && !context_.control_keys.contains(key_of(op)) &&
        accesses_.uniformity().control_of(op) != Varies::Never)
      refuse(kernel_, op, "a pipeline's number of steps must be the same in all threads.");
    const auto own = context_.staggered.find(key_of(op));
    if (own == context_.staggered.end()) return;
    // Alternating groups would wait for each other for ever, also at the author's own barrier.
    const bool alternates = own->second.barriers == 0;
    // Only an author who chose ping-pong can know that a sync() is right there.
    const bool trusted = !alternates && context_.has_pipeline;
    std::map<uint32_t, std::vector<const Op*>> by_line;
    walk(op.regions[0], [&](const Op& inner) {
      if (is_team_barrier(inner) && !(trusted && context_.is_by_hand(kernel_, inner)))
        by_line[inner.location.line].push_back(&inner);
    });
    for (const auto& [line, barriers] : by_line)
      if (line != own->second.line || barriers.size() > own->second.barriers)
        refuse(kernel_, *barriers[0],
               format("this needs a barrier, but in {} run a step behind. Move it out of the "
                      "loop, or use another schedule.",
                      alternates ? "an alternating loop some waves"
                                 : "a ping-pong loop half the waves"));
  }

  Accesses& accesses_;
  const Context& context_;
  const ir::KernelDef& kernel_;
};

}  // namespace

void check_barriers(Accesses& accesses, const Context& context) {
  BarrierCounter(accesses, context).check(accesses.kernel().body, true);
}

}  // namespace rocke::lang
