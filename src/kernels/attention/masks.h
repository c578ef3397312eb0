// What happens to scores before the softmax: the band that a row sees, and the terms added to them.
#pragma once

#include <limits>

#include "kernels/attention/jobs.h"

namespace rocke::attention {

inline constexpr double kHidden = -std::numeric_limits<double>::infinity();

// A term of -inf hides even a NaN.
inline Value with_bias(Value logit, Value term) {
  const Value hides = equal(term, kHidden);
  return select(hides, term, logit + term);
}

// Applies `f` to each element and its offset from the thread's first.
tile::Tile each_element(const tile::Tile& tile, const std::function<Value(Value, tile::Coord)>& f);

// -inf in the columns that are not `shown`, which has a ballot for each `lanes` of them.
tile::Tile hide_columns(const tile::Team& team, const tile::Tile& scores,
                        std::span<const Value> shown, int lanes);

// Causal masks, windows and a sequence's end. A token on one side sees an interval of the other.
class Band {
 public:
  Band(const Arguments& arguments, const Sequence& sequence, Side side);

  // Both grow with the token. The interval is empty if first >= end.
  Value first(Value token) const { return max(token + shift_ - before_, 0); }
  Value end(Value token) const { return max(min(token + shift_ + after_ + 1, length_), 0); }
  // Whether any of the tokens [low, high] misses any of `count` positions from `position`.
  Value cuts(Value low, Value high, Value position, int count) const;
  // -inf outside the band. `token` gives the token of a row, by its offset from the thread's first,
  // and `column` is the position of the thread's first column.
  tile::Tile apply(const tile::Tile& scores, const std::function<Value(int)>& token,
                   Value column) const;

 private:
  Value shift_, before_, after_, length_;
};

// The keys of a cache whose entry in the block table names no page. They are hidden.
class MissingPages {
 public:
  // Looks through the entries of keys [first, end). Whole waves must call this, and hide().
  MissingPages(const Arguments& arguments, const Sequence& sequence, Value first, Value end);

  Value any() const { return any_; }
  // -inf in the columns of such keys. `first` is the key of the tile's first column.
  tile::Tile hide(const tile::Team& team, const tile::Tile& scores, Value first) const;

 private:
  const Arguments& a_;
  const Sequence& sequence_;
  Value last_;  // entry
  Value any_;
};

// Where a query or a key of a sequence is along that axis of the bias, and whether the bias reaches
// that far. An axis of one element serves all. Only a ragged batch's bias can be too short.
struct BiasIndex {
  BiasIndex(const Arguments& arguments, const Sequence& sequence, Side side, Value token);

  Value index, covered;
};

struct Element {
  Value query, head, key;
};

// Tells an element from its offset. Elements of one head should share that value.
using Elements = std::function<Element(tile::Coord)>;

// Scale, softcap, ALiBi, and biases or masks in tensors. A logit that the bias lacks is NaN.
// In the forward pass, a bias by key is left to Masks.
class Logits {
 public:
  Logits(const Spec& spec, const Arguments& arguments, const Job& job);

  // Logits are what apply() gives times this, which is positive. Plain scores so cost nothing here.
  Value unit() const { return unit_; }
  // What apply() has left undone, if anything: the scores are still to be multiplied by it.
  Value deferred() const { return deferred_; }
  // What q must be multiplied by first, if anything. It is a power of two, which takes over part of
  // an extreme scale of an 8-bit cache: without that, q k' could leave the range of f32.
  Value query_factor() const { return query_factor_; }
  // The bias in f32, with 0 and -inf for a boolean one.
  tile::Tile terms(const tile::Layout& scores, const Elements& elements) const;
  // `slopes` gets the softcap's derivative, if there is one. `bias` is what terms() or
  // BiasTile::read() gave, if it was read earlier.
  tile::Tile apply(const tile::Tile& scores, const Elements& elements, tile::Tile* slopes = nullptr,
                   const tile::Tile& bias = {}) const;
  tile::Tile hide_blocks(const tile::Tile& scores, const Elements& elements) const;

 private:
  const Spec& spec_;
  const Arguments& a_;
  const Sequence& sequence_;
  bool adds_bias_, plain_;
  Value scale_, unit_, deferred_, query_factor_;
};

// Marks an entry of a list of key tiles that the block mask hides in part.
inline constexpr int kPartlyHidden = 1 << 30;

}  // namespace rocke::attention
