// Which threads take the author's loops and branches, and whether they suffice for the tiles there.
//
// A condition on the thread's index alone is worked out for each thread, so `if thread_id() == 0`
// may store a tile of one element. Under any other that varies, each wave or thread may be alone.
#include <algorithm>

#include "lang/built.h"
#include "support/error.h"

namespace rocke::lang {
namespace {

struct ActiveThreads {
  std::vector<bool> threads;  // false for those that are known to stay out
  int together;               // each run of this many comes or stays out as one
  uint32_t line = 0;          // of the innermost control flow that parts the threads, if any
};

// The part of the tile that a thread holds, as the first thread that holds the same.
int first_holder(const Layout& layout, int thread) {
  int first = 0, weight = 1;
  for (const Digit& digit : layout.threads()) {
    if (digit.step != 0) first += thread / weight % digit.size * weight;
    weight *= digit.size;
  }
  return first;
}

bool is_whole(const Transfer& transfer, const ActiveThreads& active) {
  const int count = static_cast<int>(active.threads.size());
  std::set<int> parts;
  for (int thread = 0; thread < count; ++thread)
    parts.insert(first_holder(transfer.layout, thread));
  for (int start = 0; start < count; start += active.together) {
    std::set<int> moved;
    for (int thread = start; thread < start + active.together; ++thread)
      if (active.threads[thread])
        moved.insert(transfer.kind == AccessKind::Atomic ? thread
                                                         : first_holder(transfer.layout, thread));
    if (!moved.empty() && !std::ranges::includes(moved, parts)) return false;
  }
  return true;
}

[[noreturn]] void refuse_partial(const std::string& where, const ActiveThreads& active) {
  fail(
      "{}: this needs every thread, but the loop or branch on line {} depends on the thread or "
      "wave. Move it outside, or work on single elements there.",
      where, active.line);
}

class Participation {
 public:
  Participation(Accesses& accesses, const Context& context)
      : kernel_(accesses.kernel()),
        context_(context),
        affine_(accesses.affine()),
        uniformity_(accesses.uniformity()),
        wave_(context.target().wave_size),
        threads_(context.thread_count()) {
    walk(kernel_.body, [&](const ir::Op& op) {
      if (!op.regions.empty()) controls_[key_of(op)] = &op;
    });
  }

  void check(const ir::KernelDef& live) {
    const ActiveThreads all{std::vector(threads_, true), threads_};
    visit(live.body, all);
    for (const Transfer& transfer : context_.transfers) {
      ActiveThreads active = all;
      // A thread may load its own elements for its own use.
      bool matters = transfer.kind != AccessKind::Read;
      for (const Control& control : transfer.controls)
        matters |= narrow(active, control) && giving_tiles_.contains(control.key);
      if (matters && active.line != 0 && !is_whole(transfer, active))
        refuse_partial(transfer.where, active);
      if (context_.program.revision > 1) check_place(transfer, active);
    }
    for (const ElementUpdate& update : context_.updates) check_update(update, all);
  }

 private:
  bool is_by_wave(const std::vector<bool>& values) const {
    for (size_t i = 0; i < values.size(); ++i)
      if (values[i] != values[i - i % wave_]) return false;
    return true;
  }

  // Threads that name different places each need a whole tile of their own.
  void check_place(const Transfer& transfer, ActiveThreads active) const {
    Varies most = Varies::Never;
    for (const ir::ValueId value : transfer.place) most = std::max(most, uniformity_.of(value));
    // In one thread, or one wave, all that comes of its index is common.
    const auto first = std::ranges::find(active.threads, true) - active.threads.begin();
    const int unit = most == Varies::ByLane ? 1 : wave_;
    if (std::none_of(
            active.threads.begin() + std::min<ptrdiff_t>((first / unit + 1) * unit, threads_),
            active.threads.end(), std::identity()) ||
        !split(active, most) || is_whole(transfer, active))
      return;
    fail(
        "{}: where this tile lies depends on the {}, but its elements are spread over {}. Give "
        "the tile an axis for that, or work on single elements.",
        transfer.where, most == Varies::ByLane ? "thread" : "wave",
        most == Varies::ByLane ? "several threads" : "several waves");
  }

  // All would read the old value, and one result would stay. A condition on data may pick a thread.
  void check_update(const ElementUpdate& update, ActiveThreads active) {
    for (const Control& control : update.controls) narrow(active, control);
    const auto is_common = [&](ir::ValueId each) { return uniformity_.of(each) == Varies::Never; };
    if (active.together > 1 && std::ranges::count(active.threads, true) > 1 &&
        std::ranges::all_of(update.point, is_common) &&
        uniformity_.of(update.operand) == Varies::ByLane)
      fail(
          "{}: several threads update this one element, each with its own value, and all but "
          "one would be lost. Use an atomic or a reduction, or let one thread do it.",
          update.where);
  }

  // Barriers and exchanges that the engine placed. Those that the author wrote are the author's.
  void visit(const ir::Region& region, const ActiveThreads& active) {
    for (const ir::Op& op : region.ops) {
      const bool authored = !op.regions.empty() && context_.control_keys.contains(key_of(op));
      if (authored && std::ranges::any_of(op.results, [&](ir::ValueId result) {
            return context_.carried_tiles.contains(result);
          }))
        giving_tiles_.insert(key_of(op));
      for (size_t side = 0; side < op.regions.size(); ++side) {
        ActiveThreads inner = active;
        if (authored) narrow(inner, {key_of(op), side == 1, op.location.line});
        visit(op.regions[side], inner);
      }
      if (active.line == 0 || op.location.line == 0) continue;
      const ir::OpInfo& row = ir::info(op.code);
      const bool exchanges = row.effect == ir::Effect::Lanes && op.code != Opcode::Uniform;
      if (!row.name.starts_with("sync") &&
          (!exchanges || (active.together >= wave_ && is_by_wave(active.threads))))
        continue;
      if (!context_.is_by_hand(kernel_, op) && std::ranges::count(active.threads, true) > 0)
        refuse_partial(format("{}:{}", kernel_.files[op.location.file], op.location.line), active);
    }
  }

  // Whether it parts the threads.
  bool narrow(ActiveThreads& active, const Control& control) {
    const ir::Op& op = *controls_.at(control.key);
    const bool parts = op.code == Opcode::If ? keep(active, control.key, !control.otherwise, 0)
                                             : split(active, uniformity_.control_of(op));
    if (parts) active.line = control.line;
    return parts;
  }

  bool split(ActiveThreads& active, Varies varies) const {
    const int together = varies == Varies::ByLane ? 1 : varies == Varies::ByWave ? wave_ : threads_;
    active.together = std::min(active.together, together);
    return together < threads_;
  }

  // Keeps the threads in which the condition is `wanted`.
  bool keep(ActiveThreads& active, ir::ValueId condition, bool wanted, int depth) {
    if (uniformity_.of(condition) == Varies::Never) return false;
    if (affine_.of(condition).terms.empty()) {
      affine_.keep_threads(active.threads, condition, wanted);
      return true;
    }
    const ir::Op* maker = affine_.maker(condition);
    if (depth == 8 || !maker || maker->code != (wanted ? Opcode::And : Opcode::Or))
      return split(active, uniformity_.of(condition));
    const bool first = keep(active, maker->operands[0], wanted, depth + 1);
    return keep(active, maker->operands[1], wanted, depth + 1) || first;
  }

  const ir::KernelDef& kernel_;
  const Context& context_;
  AffineAnalysis& affine_;
  const Uniformity& uniformity_;
  int wave_, threads_;
  std::map<ir::ValueId, const ir::Op*> controls_;
  std::set<ir::ValueId> giving_tiles_;  // the keys of control flow with a tile among its results
};

}  // namespace

void check_participation(const ir::KernelDef& live, Accesses& accesses, const Context& context) {
  Participation(accesses, context).check(live);
}

}  // namespace rocke::lang
