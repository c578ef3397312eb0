#include <algorithm>
#include <bit>
#include <deque>
#include <numeric>
#include <unordered_set>
#include <utility>

#include "passes/fold.h"
#include "passes/passes.h"
#include "support/numbers.h"

namespace rocke {
namespace {

using namespace ir;
using enum Opcode;

bool commutes(Opcode code) {
  return code == Add || code == Mul || code == And || code == Or || code == Xor;
}

// Accesses whose first operand is a pointer and whose first attribute is added to it.
bool has_offset(const OpInfo& row) {
  return !row.operands.empty() && !row.attributes.empty() && row.attributes[0].name == "offset";
}

class Simplifier {
 public:
  explicit Simplifier(KernelDef& kernel)
      : kernel_(kernel),
        replacement_(kernel.types.size()),
        definition_(kernel.types.size()),
        available_(kernel.types.size(), Hash(), Same{&kernel}) {
    std::iota(replacement_.begin(), replacement_.end(), 0);
  }

  void run(Region& region) {
    // A deque keeps its elements in place, and definitions point at them.
    std::deque<Op> kept;
    std::deque<Op>* const outer = std::exchange(kept_, &kept);
    for (Op& op : region.ops) visit(std::move(op));
    for (const Op& op : kept)
      if (is_shareable(op)) available_.erase(&op);
    kept_ = outer;
    region.ops.assign(std::make_move_iterator(kept.begin()), std::make_move_iterator(kept.end()));
  }

  PassStats stats;

 private:
  struct Hash {
    size_t operator()(const Op* op) const {
      constexpr size_t kMultiplier = 0x9E3779B97F4A7C15;
      auto hash = static_cast<size_t>(op->code);
      for (const ValueId operand : op->operands) hash = hash * kMultiplier + operand;
      for (const int64_t attribute : op->attributes) hash = hash * kMultiplier + attribute;
      return hash;
    }
  };
  struct Same {
    const KernelDef* kernel;
    bool operator()(const Op* a, const Op* b) const {
      return a->code == b->code && a->operands == b->operands && a->attributes == b->attributes &&
             kernel->types[a->results[0]] == kernel->types[b->results[0]];
    }
  };

  static bool is_shareable(const Op& op) { return info(op.code).effect <= Effect::Partial; }

  const Op* made_by(ValueId value, Opcode code) const {
    const Op* op = definition_[value];
    return op != nullptr && op->code == code ? op : nullptr;
  }

  std::optional<int64_t> integer_of(ValueId value) const {
    const Op* op = made_by(value, Const);
    if (!op || !kernel_.types[value].is_integer()) return std::nullopt;
    return op->attributes[0];
  }

  ValueId constant(int64_t value, Type type) {
    const ValueId id = kernel_.new_value(type);
    replacement_.push_back(id);
    definition_.push_back(nullptr);
    keep({Const, {}, {sign_extend(value, bits(type.element))}, {id}});
    return replacement_[id];
  }

  void keep(Op op) {
    if (!is_shareable(op)) {
      kept_->push_back(std::move(op));
    } else if (const auto found = available_.find(&op); found != available_.end()) {
      replacement_[op.results[0]] = (*found)->results[0];
      ++stats.shared;
    } else {
      const Op* kept = &kept_->emplace_back(std::move(op));
      definition_[kept->results[0]] = kept;
      available_.insert(kept);
    }
  }

  void visit(Op op) {
    for (ValueId& operand : op.operands) operand = replacement_[operand];
    if (op.code == If) {
      if (const auto taken = integer_of(op.operands[0])) {
        splice(op.regions[*taken != 0 ? 0 : 1], op.results);
        return;
      }
    }
    for (Region& region : op.regions) run(region);
    if (has_offset(info(op.code))) absorb_offset(op);
    if (const auto same = op.results.size() == 1 ? rewrite(op) : std::nullopt) {
      replacement_[op.results[0]] = *same;
      ++stats.folded;
    } else {
      keep(std::move(op));
    }
  }

  void splice(Region& region, const std::vector<ValueId>& results) {
    const std::vector<ValueId> yields = region.ops.back().operands;
    region.ops.pop_back();
    for (Op& op : region.ops) visit(std::move(op));
    for (size_t i = 0; i < results.size(); ++i) replacement_[results[i]] = replacement_[yields[i]];
  }

  void absorb_offset(Op& op) const {
    while (const Op* advance = made_by(op.operands[0], Advance)) {
      const auto bytes = integer_of(advance->operands[1]);
      if (!bytes || *bytes < 0 || *bytes > INT32_MAX - std::abs(op.attributes[0])) return;
      op.operands[0] = advance->operands[0];
      op.attributes[0] += *bytes;
    }
  }

  // A value that already holds the op's result. Failing that, the op may be made cheaper in place.
  std::optional<ValueId> rewrite(Op& op) {
    switch (op.code) {
      case Slice: return rewrite_slice(op);
      case Pack: return rewrite_pack(op);
      case Bitcast:
        if (const Op* inner = made_by(op.operands[0], Bitcast)) op.operands = inner->operands;
        return if_so(kernel_.types[op.operands[0]] == kernel_.types[op.results[0]], op.operands[0]);
      case Select:
        if (const auto taken = integer_of(op.operands[0])) return op.operands[*taken != 0 ? 1 : 2];
        return if_so(op.operands[1] == op.operands[2], op.operands[1]);
      case Uniform: return if_so(made_by(op.operands[0], Const) != nullptr, op.operands[0]);
      case Advance: return if_so(integer_of(op.operands[1]) == 0, op.operands[0]);
      default: break;
    }
    const bool arithmetic = is_shareable(op) && !op.operands.empty() && op.operands.size() <= 2 &&
                            kernel_.types[op.operands[0]].is_integer();
    return arithmetic ? rewrite_integers(op) : std::nullopt;
  }

  static std::optional<ValueId> if_so(bool holds, ValueId value) {
    return holds ? std::optional(value) : std::nullopt;
  }

  std::optional<ValueId> rewrite_integers(Op& op) {
    if (commutes(op.code) && integer_of(op.operands[0])) std::swap(op.operands[0], op.operands[1]);
    const ValueId x = op.operands[0];
    const Type type = kernel_.types[x];
    const int width = bits(type.element);
    const auto right = integer_of(op.operands.back());
    if (!right) return std::nullopt;
    if (const auto left = integer_of(x)) {
      const auto folded = fold_integers(op.code, *left, *right, width);
      return folded ? std::optional(constant(*folded, kernel_.types[op.results[0]])) : std::nullopt;
    }
    // (x + 1) + 2 is x + 3.
    if (const Op* inner = commutes(op.code) ? made_by(x, op.code) : nullptr) {
      if (const auto first = integer_of(inner->operands[1])) {
        const int64_t both = fold_integers(op.code, *first, *right, width).value_or(0);
        op.operands = {inner->operands[0], constant(both, type)};
        return rewrite_integers(op);
      }
    }
    switch (op.code) {
      case Add:
      case Sub:
      case Or:
      case Xor:
      case Shl:
      case Lshr:
      case Ashr: return if_so(*right == 0, x);
      case And: return *right == 0 ? op.operands[1] : if_so(*right == -1, x);
      case Mul: return *right == 0 ? op.operands[1] : if_so(*right == 1, x);
      case Udiv:
      case Umod:
        if (!is_power_of_two(*right)) return std::nullopt;
        op.operands[1] = constant(
            op.code == Udiv ? std::countr_zero(static_cast<uint64_t>(*right)) : *right - 1, type);
        op.code = op.code == Udiv ? Lshr : And;
        return rewrite_integers(op);
      default: return std::nullopt;
    }
  }

  std::optional<ValueId> rewrite_slice(Op& op) {
    const Type type = kernel_.types[op.results[0]];
    while (kernel_.types[op.operands[0]] != type) {
      const Op* from = definition_[op.operands[0]];
      if (from && from->code == Const) return constant(from->attributes[0], type);
      if (from && from->code == Slice) {
        op.operands = from->operands;
        op.attributes[0] += from->attributes[0];
        continue;
      }
      if (from && from->code == Undefined) {
        op = {Undefined, {}, {}, op.results, {}, op.location};
        return std::nullopt;
      }
      if (!from || from->code != Pack) return std::nullopt;
      const int64_t part = kernel_.types[from->operands[0]].count;
      if (op.attributes[0] % part + type.count > part) return std::nullopt;
      op.operands = {from->operands[op.attributes[0] / part]};
      op.attributes[0] %= part;
    }
    return op.operands[0];
  }

  std::optional<ValueId> rewrite_pack(Op& op) {
    const ValueId first = op.operands[0];
    if (const Op* value = made_by(first, Const))
      if (std::ranges::count(op.operands, first) == std::ssize(op.operands))
        return constant(value->attributes[0], kernel_.types[op.results[0]]);
    // Consecutive slices of one vector are one slice of it.
    const Op* start = made_by(first, Slice);
    if (!start) return std::nullopt;
    int64_t next = start->attributes[0];
    for (const ValueId operand : op.operands) {
      const Op* part = made_by(operand, Slice);
      if (!part || part->operands != start->operands || part->attributes[0] != next)
        return std::nullopt;
      next += kernel_.types[operand].count;
    }
    op.code = Slice;
    op.operands = start->operands;
    op.attributes = start->attributes;
    return rewrite_slice(op);
  }

  KernelDef& kernel_;
  std::vector<ValueId> replacement_;
  std::vector<const Op*> definition_;  // of the pure values that are visible
  std::unordered_set<const Op*, Hash, Same> available_;
  std::deque<Op>* kept_ = nullptr;
};

}  // namespace

PassStats simplify(KernelDef& kernel) {
  Simplifier simplifier(kernel);
  simplifier.run(kernel.body);
  return simplifier.stats;
}

}  // namespace rocke
