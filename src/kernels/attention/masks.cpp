#include "kernels/attention/masks.h"

#include <limits>
#include <map>

#include "ir/math.h"

namespace rocke::attention {
namespace {

using namespace tile;

constexpr double kHidden = -std::numeric_limits<double>::infinity();

}  // namespace

Tile each_element(const Tile& tile, const std::function<Value(Value, Coord)>& f) {
  int slot = 0;
  return map(tile.rearranged(tile.layout(), 1),
             [&](Value x) { return f(x, place(tile.layout().slots(), slot++)); });
}

// The last query is level with the last key.
Band::Band(const Arguments& a, const Sequence& sequence, Side side) {
  const bool queries = side == Side::Queries;
  length_ = (queries ? sequence.keys : sequence.queries).length;
  shift_ = length_ - (queries ? sequence.queries : sequence.keys).length;
  before_ = queries ? a.left : a.right;
  after_ = queries ? a.right : a.left;
}

Value Band::cuts(Value low, Value high, Value position, int count) const {
  const Value uncut = max(end(low) - first(high) - (count - 1), 0);
  return position.builder->op(Opcode::CmpUle, {uncut, position - first(high)});
}

Tile Band::apply(const Tile& scores, const std::function<Value(int)>& token, Value column) const {
  return each_element(scores, [&](Value x, Coord at) {
    const Value own = token(at[0]);
    // One unsigned comparison tests both ends.
    const Value seen =
        x.builder->op(Opcode::CmpUlt, {column - first(own) + at[1], max(end(own) - first(own), 0)});
    return select(seen, x, kHidden);
  });
}

Logits::Logits(const Spec& spec, const Arguments& a, const Job& job)
    : spec_(spec),
      a_(a),
      sequence_(job.sequence),
      plain_(!spec.softcap && !spec.any_scale && !a[Role::Slopes] && !a[Role::Bias] &&
             !a[Role::KScale]),
      scale_(a.scale * a.k_factor) {
  if (a[Role::KScale]) scale_ = scale_ * a[Role::KScale].real({{}, {}, job.kv_head});
  unit_ = plain_ ? scale_ : scale_.builder->real(1);
}

Tile Logits::apply(const Tile& scores, const Elements& elements, Tile* slopes) const {
  Tile logits = scores.rearranged(scores.layout(), 1);
  if (plain_) return logits;
  if (spec_.softcap) {
    const Value inner = scale_ / a_.softcap;
    logits = map(logits, [&](Value x) { return ir::tanh(x * inner); });
    if (slopes) *slopes = map(logits, [](Value t) { return 1.0 - t * t; });
  }
  std::map<ir::ValueId, Value> alibi;
  return each_element(logits, [&](Value x, Coord at) {
    const auto [query, head, key] = elements(at);
    x = x * (spec_.softcap ? a_.softcap : scale_);
    if (a_[Role::Slopes]) {
      Value& slope = alibi[head.id];
      if (!slope) slope = a_[Role::Slopes].real({sequence_.index, {}, head});
      const Value distance =
          convert(query + (sequence_.keys.length - sequence_.queries.length) - key, DType::F32);
      x = x - slope * x.builder->op(Opcode::Fabs, {distance});
    }
    const View& bias = a_[Role::Bias];
    if (!bias) return x;
    const Value term = bias.load(
        {sequence_.index, min(query, a_.bias_rows - 1), head, min(key, a_.bias_columns - 1)});
    if (bias.boolean) return select(term, x, kHidden);
    const Value added = convert(term, DType::F32);
    return select(equal(added, kHidden), added, x + added);
  });
}

Tile Logits::hide_blocks(const Tile& scores, const Elements& elements) const {
  if (!a_[Role::Blocks]) return scores;
  return each_element(scores, [&](Value x, Coord at) {
    const auto [query, head, key] = elements(at);
    const Value row = a_.block_rows.quotient(min(query, a_.length_q - 1));
    const Value column = a_.block_columns.quotient(min(key, a_.length_k - 1));
    return select(a_[Role::Blocks].load({sequence_.index, row, head, column}), x, kHidden);
  });
}

}  // namespace rocke::attention
