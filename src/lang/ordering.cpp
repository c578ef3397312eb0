#include "lang/ordering.h"

#include <algorithm>

#include "lang/built.h"
#include "passes/lift_barriers.h"
#include "support/error.h"

namespace rocke::lang {
namespace {

using ir::Op;
using By = Accesses::By;
using Timing = MemoryAccess::Timing;
using Sites = std::vector<const AccessSite*>;

// With more accesses to compare than this, a barrier clears them.
constexpr size_t kMostPending = 256;

// A write that the access could meet, though it comes before the access in the program.
const AccessSite* overtaken_write(Accesses& accesses, const AccessSite& site) {
  const bool detached = site.access.timing == Timing::Detached;
  const auto meets = [&](const AccessSite& other, const Op* loop) {
    return other.access.writes() && accesses.may_meet(other, site, loop, By::AnyThreads);
  };
  for (const AccessSite& other : accesses.all())
    if (detached && &other < &site && meets(other, nullptr)) return &other;
  for (const Op* loop : site.loops)
    for (const AccessSite& other : accesses.in(*loop))
      if ((detached || loop == site.loops.back()) && meets(other, loop)) return &other;
  return nullptr;
}

// Finds the atomics whose old values are used, and the atomic loads that threads do not make alike.
bool infer_atomics(const Accesses& accesses, Inferences& inferences) {
  const auto varies = [&](ir::ValueId each) {
    return accesses.uniformity().of(each) != Varies::Never;
  };
  const auto is_used = [&](ir::ValueId each) { return accesses.is_used(each); };
  bool any = false;
  for (const AccessSite& site : accesses.all()) {
    const MemoryAccess& access = site.access;
    if (!access.key) continue;
    if (access.kind == AccessKind::Atomic) {
      // A tile's is first built to give no old values, and a single element's to give one to all.
      const bool used = std::ranges::any_of(access.results, is_used);
      if (access.of_tile && used) any |= inferences.used_old_values.insert(*access.key).second;
      if (!access.of_tile && !used) any |= inferences.own_reads.insert(*access.key).second;
      if (!access.of_tile && used && inferences.own_reads.erase(*access.key) > 0) any = true;
    }
    if (access.atomic == Opcode::AtomicLoad &&
        (site.divergent || std::ranges::any_of(access.points[0], varies) ||
         (access.guard && varies(*access.guard))))
      any |= inferences.own_reads.insert(*access.key).second;
  }
  return any;
}

class BarrierPlanner {
 public:
  BarrierPlanner(Accesses& accesses, const Context& context)
      : accesses_(accesses), context_(context), kernel_(accesses.kernel()) {}

  Barriers run() && {
    for (const AccessSite& site : accesses_.all()) {
      if (const AccessSite* write = write_that_comes_too_late(accesses_, context_, site))
        refuse(kernel_, site.marker,
               format("this loop waits for what its own workgroup writes later, on line {}. Put "
                      "the write first.",
                      write->marker.location.line));
      if (site.access.timing == Timing::InOrder || site.access.writes() || is_stored()) continue;
      if (const AccessSite* write = overtaken_write(accesses_, site))
        refuse(kernel_, site.marker,
               format("this pipeline reads {} ahead of time, so it could miss what line {} writes. "
                      "Use a plain loop with load(), or write to another tensor.",
                      context_.name_of(site.access.object), write->marker.location.line));
    }
    Sites pending;
    flow(kernel_.body, pending, {});
    return std::move(barriers_);
  }

 private:
  struct Scope {
    const Op* divergent = nullptr;  // the outermost
    // It has the author's barriers or waits for other threads, so it must stay as it is.
    bool by_hand = false;
    bool fenced = false;     // its author orders its accesses, as inside a lock
    bool staggered = false;  // under ping-pong, half the waves are a barrier behind
  };

  // Revision 1 left to the author what it could not order.
  bool is_stored() const { return context_.program.revision == 1; }

  bool orders_global(const Op& barrier) const {
    return barrier.code == Opcode::Sync || !context_.target().has(Feature::Amdgpu);
  }

  // Only a kernel's author can know which thread's element of a shared buffer another needs. But
  // all threads' write of one element, as in s[0] += 1, has no place for the author's barrier.
  bool is_shared_element(const AccessSite& site) const {
    const MemoryAccess& access = site.access;
    const auto is_common = [&](ir::ValueId index) {
      return accesses_.uniformity().of(index) == Varies::Never;
    };
    return !access.is_global() && !access.layout && !access.of_tile && !is_atomic(access) &&
           !(access.writes() && !site.divergent &&
             std::ranges::all_of(access.points[0], is_common));
  }

  bool is_atomic(const MemoryAccess& access) const {
    return access.kind == AccessKind::Atomic || access.atomic == Opcode::AtomicLoad ||
           access.atomic == Opcode::AtomicStore || context_.is_polled(access.object);
  }

  bool order_matters(const AccessSite& earlier, const AccessSite& later, const Scope& scope) const {
    const MemoryAccess &a = earlier.access, &b = later.access;
    // A fence stands for the whole workgroup's accesses. A poll has one of its own.
    if (a.kind == AccessKind::Fence || b.kind == AccessKind::Fence) {
      const MemoryAccess& other = a.kind == AccessKind::Fence ? b : a;
      const bool polls =
          other.kind == AccessKind::Read && other.atomic != Opcode::AtomicLoad && is_atomic(other);
      return a.kind != b.kind && !polls && !scope.by_hand && !scope.staggered;
    }
    if (is_stored() && (scope.by_hand || scope.staggered)) return false;
    if ((!a.writes() && !b.writes()) || (is_shared_element(earlier) && is_shared_element(later)))
      return false;
    if (scope.by_hand && (scope.fenced || (is_atomic(a) && is_atomic(b)))) return false;
    if (a.timing == Timing::Detached && &a == &b) return false;
    if (a.kind != AccessKind::Atomic || b.kind != a.kind || a.atomic != b.atomic ||
        a.atomic == Opcode::AtomicExchange)
      return true;
    // Their order shows only in the old values, or in which swap succeeds. Threads that draw
    // tickets in a loop of their own do not wait for each other.
    const auto gives = [&](const MemoryAccess& access) {
      return std::ranges::any_of(access.results, [&](auto v) { return accesses_.is_used(v); });
    };
    return (gives(a) || gives(b) || a.atomic == Opcode::AtomicCas) &&
           (&a != &b || !scope.divergent);
  }

  static void clear(Sites& pending, bool global) {
    std::erase_if(pending, [&](const AccessSite* s) { return global || !s->access.is_global(); });
  }

  void add_barrier(const Op& before, bool global, Sites& pending, const Scope& scope) {
    global |= !context_.target().has(Feature::Amdgpu);
    barriers_.before[&before] |= global;
    if (scope.divergent) barriers_.lifted.insert(scope.divergent);
    clear(pending, global);
  }

  // Puts a barrier before `op` if one of `coming` may meet what is pending, from an earlier round
  // of `loop` if there is one.
  void separate(const Op& op, Sites& pending, const Sites& coming, const Op* loop,
                const Scope& scope) {
    const std::span<const AccessSite> within = loop ? accesses_.in(*loop) : accesses_.all();
    for (const AccessSite* later : coming) {
      const auto found = std::ranges::find_if(pending, [&](const AccessSite* earlier) {
        return earlier >= within.data() && order_matters(*earlier, *later, scope) &&
               accesses_.may_meet(*earlier, *later, loop, By::TwoThreads);
      });
      if (found == pending.end()) continue;
      if (scope.by_hand || scope.staggered) refuse_unordered(**found, *later, scope);
      add_barrier(op, later->access.is_global(), pending, scope);
    }
  }

  [[noreturn]] void refuse_unordered(const AccessSite& earlier, const AccessSite& later,
                                     const Scope& scope) const {
    refuse(kernel_, later.marker,
           format("this must wait for other threads' accesses on line {}, but {}. Move one of the "
                  "two out of it.",
                  earlier.marker.location.line,
                  scope.staggered
                      ? "a ping-pong or alternating loop has no place for a barrier"
                      : format("the loop or branch on line {} depends on the thread, and itself "
                               "waits for others",
                               scope.divergent->location.line)));
  }

  // Those that no barrier keeps from the region's start.
  void add_exposed(const ir::Region& region, bool staggered, Sites& sites) const {
    bool lds_ordered = false;
    for (const Op& op : region.ops) {
      const auto planned = barriers_.before.find(&op);
      const bool own = is_team_barrier(op) && !staggered;
      if ((planned != barriers_.before.end() && planned->second) || (own && orders_global(op)))
        return;
      lds_ordered |= own || planned != barriers_.before.end();
      for (const AccessSite& site : accesses_.in(op))
        if (site.access.is_global() || !lds_ordered) sites.push_back(&site);
    }
  }

  Sites exposed(const Op& control, bool staggered) const {
    Sites sites;
    for (const ir::Region& region : control.regions) add_exposed(region, staggered, sites);
    return sites;
  }

  Scope inside(const Op& control, Scope scope) const {
    scope.staggered |= context_.staggered.contains(key_of(control));
    if (scope.divergent || !accesses_.is_divergent(control)) return scope;
    scope.divergent = &control;
    scope.by_hand = has_barrier(control) || holds(control, [&](const Op& op) {
                      return waits_by_atomics(op, accesses_, context_);
                    });
    scope.fenced = holds(control, [&](const Op& op) {
      return op.code == Opcode::Fence && context_.is_by_hand(kernel_, op);
    });
    return scope;
  }

  static void join(Sites& pending, const Sites& more) {
    for (const AccessSite* site : more)
      if (std::ranges::count(pending, site) == 0) pending.push_back(site);
  }

  void flow_through(const Op& control, Sites& pending, const Scope& outer) {
    const Scope scope = inside(control, outer);
    const bool divergent = accesses_.is_divergent(control);
    if (control.code != Opcode::If || divergent)
      separate(control, pending, exposed(control, scope.staggered), nullptr, outer);
    Sites other = pending;
    if (control.code != Opcode::If) {
      const ir::Region& body = control.regions.back();
      flow(body, other, scope);
      separate(body.ops.back(), other, exposed(control, scope.staggered), &control, scope);
    } else if (divergent && !scope.by_hand) {
      // Both sides run, the first before the second.
      for (const ir::Region& side : control.regions) flow(side, pending, scope);
      return;
    } else {
      flow(control.regions[0], pending, scope);
      flow(control.regions[1], other, scope);
    }
    join(pending, other);
  }

  void flow(const ir::Region& region, Sites& pending, const Scope& scope) {
    for (const Op& op : region.ops) {
      const std::span<const AccessSite> sites = accesses_.in(op);
      if (is_team_barrier(op) && !scope.staggered) clear(pending, orders_global(op));
      if (sites.empty()) continue;
      if (!op.regions.empty()) {
        flow_through(op, pending, scope);
        continue;
      }
      const AccessSite& site = sites[0];
      separate(op, pending, {&site}, nullptr, scope);
      const bool can_matter = site.access.kind == AccessKind::Fence
                                  ? site.divergent
                                  : context_.needs_order(site.access.object);
      if (!can_matter) continue;
      if (pending.size() >= kMostPending && !scope.by_hand && !scope.staggered)
        add_barrier(op, true, pending, scope);
      pending.push_back(&site);
    }
  }

  Accesses& accesses_;
  const Context& context_;
  const ir::KernelDef& kernel_;
  Barriers barriers_;
};

void place_in(ir::Region& region, const Barriers& barriers, BarrierLifter& lifter,
              const Context& context) {
  std::vector<Op> ops;
  for (Op& op : region.ops) {
    if (const auto found = barriers.before.find(&op); found != barriers.before.end())
      ops.emplace_back(context.barrier_op(found->second)).location = op.location;
    for (ir::Region& inner : op.regions) place_in(inner, barriers, lifter, context);
    if (barriers.lifted.contains(&op))
      std::ranges::move(lifter.lift(std::move(op)), std::back_inserter(ops));
    else if (!context.marked_by(op))
      ops.push_back(std::move(op));
  }
  region.ops = std::move(ops);
}

}  // namespace

bool is_team_barrier(const Op& op) {
  return op.code == Opcode::Sync || op.code == Opcode::SyncLds || op.code == Opcode::SyncSome;
}

bool infer_from_accesses(Accesses& accesses, Context& context) {
  Inferences& inferences = context.inferences;
  bool any = false;
  for (const auto& [side, condition] : context.collective_guards)
    any |= accesses.uniformity().of(condition) != Varies::Never &&
           inferences.unguarded.insert(side).second;
  if (any || infer_atomics(accesses, inferences)) return true;
  any = infer_polls(accesses, context);
  for (const size_t tensor : context.prefetched)
    any |= context.is_written(tensor) && inferences.overwritten.insert(tensor).second;
  for (const AccessSite& site : accesses.all()) {
    if (site.access.timing != Timing::Detached || !site.access.writes()) continue;
    const auto shares_memory = [&](const AccessSite& other) {
      return &other != &site &&
             (other.access.kind == AccessKind::Fence ||
              context.memory_of(other.access.object) == context.memory_of(site.access.object));
    };
    if (overtaken_write(accesses, site) || std::ranges::any_of(accesses.all(), shares_memory))
      any |= !std::exchange(inferences.stores_in_order, true);
  }
  return any;
}

Barriers plan_barriers(Accesses& accesses, const Context& context) {
  return BarrierPlanner(accesses, context).run();
}

void place_barriers(ir::KernelDef& kernel, const Barriers& barriers, std::vector<Varies> variation,
                    const Context& context) {
  BarrierLifter lifter(kernel, std::move(variation), context.thread_count(),
                       context.target().wave_size, context.barrier_op(false));
  place_in(kernel.body, barriers, lifter, context);
}

}  // namespace rocke::lang
