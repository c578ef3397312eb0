#include "kernels/attention/masks.h"

#include <limits>
#include <map>

#include "ir/math.h"
#include "tile/reduce.h"

namespace rocke::attention {
namespace {

using namespace tile;

// Whether a thread has two neighbours out of every eight columns, as NVIDIA's atoms leave them.
bool in_pairs(const Layout& layout) {
  const Layout row = layout.collapsed(0);
  for (int slot = 0; slot < row.slot_count(); ++slot)
    if (row.at(0, slot)[1] != slot / 2 * 8 + slot % 2) return false;
  return true;
}

Value with_term(Value logit, Value term) {
  return is_float(term.type().element) ? with_bias(logit, convert(term, DType::F32))
                                       : select(convert(term, DType::I1), logit, kHidden);
}

}  // namespace

Tile each_element(const Tile& tile, const std::function<Value(Value, Coord)>& f) {
  int slot = 0;
  return map(tile.rearranged(tile.layout(), 1),
             [&](Value x) { return f(x, place(tile.layout().slots(), slot++)); });
}

// No thread's first column is past 32, nor adds a carry to it.
Tile hide_columns(const Team& team, const Tile& scores, std::span<const Value> shown, int lanes) {
  std::vector<Value> words;
  for (const Value ballot : shown)
    for (int first = 0; first < lanes; first += 32)
      words.push_back(convert(ballot >> first, DType::I32) >> team.origin(scores.layout())[1]);
  return each_element(scores, [&](Value x, Coord at) {
    return select(convert(words[at[1] / 32] & int64_t{1} << at[1] % 32, DType::I1), x, kHidden);
  });
}

Band::Band(const Arguments& a, const Sequence& sequence, Side side) {
  const bool queries = side == Side::Queries;
  length_ = (queries ? sequence.keys : sequence.queries).length;
  shift_ = sequence.shift(side);
  before_ = queries ? a.left : a.right;
  after_ = queries ? a.right : a.left;
}

Value Band::cuts(Value low, Value high, Value position, int count) const {
  const Value uncut = max(end(low) - first(high) - (count - 1), 0);
  return position.builder->op(Opcode::CmpUle, {uncut, position - first(high)});
}

Tile Band::apply(const Tile& scores, const std::function<Value(int)>& token, Value column) const {
  Builder& b = *column.builder;
  if (b.target()->has(Feature::Ptx) && in_pairs(scores.layout())) {
    // The slots of a row that are seen become bits, which NVIDIA moves to seven predicates at once.
    constexpr int kBits = 16;
    const auto below = [&](Value position, int word) {
      const Value ahead = max(position - column, 0);
      const Value slots = (ahead >> 3) * 2 + min(ahead & 7, 2);
      return (b.integer(1) << max(min(slots - word * kBits, kBits), 0)) - 1;
    };
    std::map<std::pair<int, int>, Value> words;
    return each_element(scores, [&](Value x, Coord at) {
      const int slot = at[1] / 8 * 2 + at[1] % 8;
      const int word = slot / kBits;
      const Value own = token(at[0]);
      Value& seen = words[{at[0], word}];
      if (!seen) seen = below(end(own), word) & (below(first(own), word) ^ -1);
      // LLVM would turn the test of a bit into a shift.
      return select(equal(b.op(Opcode::Opaque, {seen & 1 << slot % kBits}), 0), kHidden, x);
    });
  }
  return each_element(scores, [&](Value x, Coord at) {
    const Value own = token(at[0]);
    // One unsigned comparison tests both ends.
    const Value seen =
        x.builder->op(Opcode::CmpUlt, {column - first(own) + at[1], max(end(own) - first(own), 0)});
    return select(seen, x, kHidden);
  });
}

MissingPages::MissingPages(const Arguments& a, const Sequence& sequence, Value first, Value end)
    : a_(a), sequence_(sequence), last_(a.page_size.quotient(select(first < end, end - 1, 0))) {
  constexpr int kAtOnce = 8;  // loads that a lane has in flight
  Builder& b = *first.builder;
  const int lanes = b.target()->wave_size;
  const Value lane = b.op(Opcode::LaneId);
  Value missing = b.integer(0);
  b.loop(a.page_size.quotient(first), last_ + 1, b.integer(int64_t{kAtOnce} * lanes), {&missing},
         [&](Value entry) {
           for (int i = 0; i < kAtOnce; ++i)
             missing = select(page_at(a, sequence, min(entry + lane + i * lanes, last_)).exists,
                              missing, 1);
         });
  any_ = any_lane(missing > 0);
}

// Each lane looks up one of 32 keys.
Tile MissingPages::hide(const Team& team, const Tile& scores, Value first) const {
  Builder& b = team.builder();
  const Value key = first + b.op(Opcode::LaneId) % 32;
  std::vector<Value> shown;
  for (int column = 0; column < scores.shape()[1]; column += 32) {
    const Page page = page_at(a_, sequence_, min(a_.page_size.quotient(key + column), last_));
    shown.push_back(b.op(Opcode::Ballot, {page.exists}));
  }
  return hide_columns(team, scores, shown, 32);
}

BiasIndex::BiasIndex(const Arguments& a, const Sequence& sequence, Side side, Value token) {
  const Value extent = side == Side::Queries ? a.bias_rows : a.bias_columns;
  const Value before = (side == Side::Queries ? sequence.queries : sequence.keys).cut_before;
  if (before) {
    token = token + before;
    covered = token < select(equal(extent, 1), INT32_MAX, extent);
  }
  index = min(token, extent - 1);
}

Logits::Logits(const Spec& spec, const Arguments& a, const Job& job)
    : spec_(spec),
      a_(a),
      sequence_(job.sequence),
      adds_bias_(a[Role::Bias] && (!spec.bias_by_key || spec.has(Role::Dout))),
      plain_(!spec.softcap && !spec.any_scale && !a[Role::Slopes] && !adds_bias_ &&
             !a[Role::KScale] && !a[Role::QScale]) {
  Value of_keys = a.k_factor;
  if (a[Role::KScale]) of_keys = of_keys * a.real(Role::KScale, {job.kv_head});
  if (spec.tensors[Role::Q].dtype == DType::BF16 && is_fp8(spec.tensors[Role::K].dtype)) {
    const Value size = ir::magnitude(of_keys);
    query_factor_ =
        select(size < 0x1p-40, 0x1p-64, select(size > 0x1p40, 0x1p64, size.builder->real(1)));
    of_keys = of_keys * ir::inverse_power_of_two(query_factor_);
  }
  scale_ = a.scale * of_keys;
  // A term of the bias could overflow in units of the scale.
  if (plain_ && a[Role::Bias] && spec.tensors[Role::Bias].dtype != DType::I1) deferred_ = scale_;
  unit_ = plain_ && !deferred_ ? scale_ : scale_.builder->real(1);
}

Tile Logits::terms(const Layout& scores, const Elements& elements) const {
  const Value zero = scale_.builder->real(0);
  return each_element(Tile::filled(scores, zero, 1), [&](Value, Coord at) {
    const auto [query, head, key] = elements(at);
    const BiasIndex row(a_, sequence_, Side::Queries, query);
    const BiasIndex column(a_, sequence_, Side::Keys, key);
    Value term = a_.load(
        Role::Bias, {sequence_.index, head, spec_.bias_by_key ? Value() : row.index, column.index});
    term = term.type() == DType::I1 ? select(term, zero, kHidden) : convert(term, DType::F32);
    if (!row.covered) return term;
    return select(row.covered & column.covered, term, std::numeric_limits<double>::quiet_NaN());
  });
}

Tile Logits::apply(const Tile& scores, const Elements& elements, Tile* slopes,
                   const Tile& bias) const {
  Tile logits = scores.rearranged(scores.layout(), 1);
  if (plain_) return logits;
  // What multiplies the scores of each row, by the row's offset.
  std::map<int, Value> factors;
  const Value common = spec_.softcap ? scale_ / a_.softcap : scale_;
  const auto factor = [&](Coord at) {
    if (!a_[Role::QScale]) return common;
    Value& own = factors[at[0]];
    if (const auto [query, head, key] = elements(at); !own)
      own =
          common * a_.real(Role::QScale, {sequence_.batch, head, sequence_.queries.start + query});
    return own;
  };
  if (spec_.softcap) {
    logits = each_element(logits, [&](Value x, Coord at) { return ir::tanh(x * factor(at)); });
    if (slopes) *slopes = map(logits, [](Value t) { return 1.0 - t * t; });
  }
  std::map<ir::ValueId, Value> alibi;
  return each_element(logits, [&](Value x, Coord at) {
    const auto [query, head, key] = elements(at);
    x = x * (spec_.softcap ? a_.softcap : factor(at));
    if (a_[Role::Slopes]) {
      Value& slope = alibi[head.id];
      if (!slope) slope = a_.real(Role::Slopes, {sequence_.index, head});
      const Value distance = convert(query + sequence_.shift() - key, DType::F32);
      x = x - slope * ir::magnitude(distance);
    }
    if (!adds_bias_) return x;
    if (!bias.chunks().empty()) return with_term(x, bias.slots(bias.layout().slot_at(at), 1));
    const BiasIndex row(a_, sequence_, Side::Queries, query);
    const BiasIndex column(a_, sequence_, Side::Keys, key);
    x = with_term(x, a_.load(Role::Bias, {sequence_.index, head,
                                          spec_.bias_by_key ? Value() : row.index, column.index}));
    if (!row.covered) return x;
    return select(row.covered & column.covered, x, std::numeric_limits<double>::quiet_NaN());
  });
}

Tile Logits::hide_blocks(const Tile& scores, const Elements& elements) const {
  if (!a_[Role::Blocks]) return scores;
  return each_element(scores, [&](Value x, Coord at) {
    const auto [query, head, key] = elements(at);
    const Value row = a_.block_rows.quotient(min(query, a_.length_q - 1));
    const Value column = a_.block_columns.quotient(min(sequence_.keys.uncut(key), a_.length_k - 1));
    return select(a_.load(Role::Blocks, {sequence_.index, head, row, column}), x, kHidden);
  });
}

}  // namespace rocke::attention
