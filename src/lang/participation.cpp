// Which threads take the author's loops and branches, and whether they suffice for the tiles there.
//
// A condition on the thread's index alone is worked out for each thread, so `if thread_id() == 0`
// may store a tile of one element. Under any other that varies, each wave or thread may be alone.
#include <algorithm>

#include "lang/built.h"
#include "passes/fold.h"
#include "passes/uniformity.h"
#include "support/error.h"
#include "support/numbers.h"

namespace rocke::lang {
namespace {

struct Takers {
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

bool is_whole(const Transfer& transfer, const Takers& takers) {
  const int count = static_cast<int>(takers.threads.size());
  std::set<int> parts;
  for (int thread = 0; thread < count; ++thread)
    parts.insert(first_holder(transfer.layout, thread));
  for (int start = 0; start < count; start += takers.together) {
    std::set<int> moved;
    for (int thread = start; thread < start + takers.together; ++thread)
      if (takers.threads[thread])
        moved.insert(transfer.kind == Transfer::Kind::Atomic
                         ? thread
                         : first_holder(transfer.layout, thread));
    if (!moved.empty() && !std::ranges::includes(moved, parts)) return false;
  }
  return true;
}

[[noreturn]] void refuse_partial(const std::string& file, uint32_t line, const Takers& takers) {
  fail(
      "{}:{}: this needs every thread, but the loop or branch on line {} depends on the thread or "
      "wave. Move it outside, or work on single elements there.",
      file, line, takers.line);
}

class Participation {
 public:
  Participation(ir::KernelDef kernel, const Context& context)
      : kernel_(std::move(kernel)),
        context_(context),
        wave_(context.target().wave_size),
        threads_(context.lessons.waves[0] * std::max(context.lessons.waves[1], 1) * wave_) {
    walk(kernel_.body, [&](ir::Op& op) {
      if (!op.regions.empty()) controls_[key_of(op)] = &op;
      if (!op.regions.empty() || op.results.empty()) return;
      makers_[op.results[0]] = &op;
      if (context.agreed.contains(op.results[0])) op = {Opcode::Undefined, {}, {}, op.results};
    });
    variation_ = find_variation(kernel_);
  }

  void check(const ir::KernelDef& live) {
    const Takers all{std::vector(threads_, true), threads_};
    visit(live.body, all);
    for (const Transfer& transfer : context_.transfers) {
      Takers takers = all;
      // A thread may load its own elements for its own use.
      bool matters = transfer.kind != Transfer::Kind::Load;
      for (const Control& control : transfer.controls) {
        if (narrow(takers, control) && giving_tiles_.contains(control.key)) matters = true;
      }
      if (matters && takers.line != 0 && !is_whole(transfer, takers))
        refuse_partial(transfer.file, transfer.line, takers);
    }
  }

 private:
  using ByThread = std::vector<int64_t>;  // empty if it is not known
  static constexpr int kDeepest = 32;

  static ir::ValueId key_of(const ir::Op& op) {
    if (op.code == Opcode::If) return op.operands[0];
    return op.code == Opcode::For ? op.regions[0].arguments[0]
                                  : op.regions[0].ops.back().operands[0];
  }

  template <class T>
  bool is_by_wave(const std::vector<T>& values) const {
    for (size_t i = 0; i < values.size(); ++i)
      if (values[i] != values[i - i % wave_]) return false;
    return true;
  }

  // Barriers and exchanges that the engine placed. Those that the author wrote are the author's.
  void visit(const ir::Region& region, const Takers& takers) {
    for (const ir::Op& op : region.ops) {
      const bool authored = !op.regions.empty() && context_.control_keys.contains(key_of(op));
      if (authored && std::ranges::any_of(op.results, [&](ir::ValueId result) {
            return context_.carried_tiles.contains(result);
          }))
        giving_tiles_.insert(key_of(op));
      for (size_t side = 0; side < op.regions.size(); ++side) {
        Takers inner = takers;
        if (authored) narrow(inner, {key_of(op), side == 1, op.location.line});
        visit(op.regions[side], inner);
      }
      if (takers.line == 0 || op.location.line == 0) continue;
      const ir::OpInfo& row = ir::info(op.code);
      const bool exchanges = row.effect == ir::Effect::Lanes && op.code != Opcode::Uniform;
      if (!row.name.starts_with("sync") &&
          (!exchanges || (takers.together >= wave_ && is_by_wave(takers.threads))))
        continue;
      const std::string& file = kernel_.files[op.location.file];
      if (!context_.by_hand.contains({file, op.location.line}) &&
          std::ranges::count(takers.threads, true) > 0)
        refuse_partial(file, op.location.line, takers);
    }
  }

  // Whether it parts the threads.
  bool narrow(Takers& takers, const Control& control) {
    const ir::Op& op = *controls_.at(control.key);
    const bool parts = op.code == Opcode::If ? keep(takers, control.key, !control.otherwise, 0)
                                             : split(takers, control_of(op, variation_));
    if (parts) takers.line = control.line;
    return parts;
  }

  bool split(Takers& takers, Varies varies) const {
    const int together = varies == Varies::ByLane ? 1 : varies == Varies::ByWave ? wave_ : threads_;
    takers.together = std::min(takers.together, together);
    return together < threads_;
  }

  // Keeps the threads in which the condition is `wanted`.
  bool keep(Takers& takers, ir::ValueId condition, bool wanted, int depth) {
    if (variation_[condition] == Varies::Never) return false;
    if (const ByThread& values = evaluated(condition, 0); !values.empty()) {
      for (int i = 0; i < threads_; ++i)
        if ((values[i] != 0) != wanted) takers.threads[i] = false;
      return std::ranges::count(values, values[0]) < threads_;
    }
    const auto maker = makers_.find(condition);
    if (depth == 8 || maker == makers_.end() ||
        maker->second->code != (wanted ? Opcode::And : Opcode::Or))
      return split(takers, variation_[condition]);
    const bool first = keep(takers, maker->second->operands[0], wanted, depth + 1);
    return keep(takers, maker->second->operands[1], wanted, depth + 1) || first;
  }

  const ByThread& evaluated(ir::ValueId value, int depth) {
    const auto [entry, is_new] = known_.try_emplace(value);
    const auto maker = makers_.find(value);
    const ir::Type type = kernel_.types[value];
    if (!is_new || depth == kDeepest || maker == makers_.end() || !type.is_integer() ||
        type.count != 1)
      return entry->second;
    const ir::Op& op = *maker->second;
    std::vector<const ByThread*> operands;
    for (const ir::ValueId operand : op.operands) {
      operands.push_back(&evaluated(operand, depth + 1));
      if (operands.back()->empty()) return entry->second;
    }
    ByThread values;
    for (int i = 0; i < threads_; ++i) {
      const auto x = [&](size_t k) { return (*operands[std::min(k, operands.size() - 1)])[i]; };
      std::optional<int64_t> result;
      if (op.code == Opcode::ThreadIdX)
        result = i;
      else if (op.code == Opcode::Const)
        result = op.attributes[0];
      else if (op.code == Opcode::Select)
        result = x(x(0) != 0 ? 1 : 2);
      else if (op.code == Opcode::Uniform && (i > 0 || is_by_wave(*operands[0])))
        result = x(0);
      else if (!operands.empty())
        result = fold_integers(op.code, x(0), x(1), kernel_.types[op.operands[0]].bits());
      if (!result) return entry->second;
      values.push_back(sign_extend(*result, type.bits()));
    }
    return entry->second = std::move(values);
  }

  ir::KernelDef kernel_;
  const Context& context_;
  int wave_, threads_;
  std::vector<Varies> variation_;
  std::map<ir::ValueId, const ir::Op*> makers_, controls_;
  std::map<ir::ValueId, ByThread> known_;
  std::set<ir::ValueId> giving_tiles_;  // the keys of control flow with a tile among its results
};

}  // namespace

void check_participation(const ir::KernelDef& kernel, const ir::KernelDef& live,
                         const Context& context) {
  if (!context.control_keys.empty()) Participation(kernel, context).check(live);
}

}  // namespace rocke::lang
