// What happens to scores before the softmax: the band that a row sees, and the terms added to them.
#pragma once

#include "kernels/attention/jobs.h"

namespace rocke::attention {

// Applies `f` to each element and its offset from the thread's first.
tile::Tile each_element(const tile::Tile& tile, const std::function<Value(Value, tile::Coord)>& f);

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

struct Element {
  Value query, head, key;
};

// Tells an element from its offset. Elements of one head should share that value.
using Elements = std::function<Element(tile::Coord)>;

// Scale, softcap, ALiBi, and biases or masks in tensors.
class Logits {
 public:
  Logits(const Spec& spec, const Arguments& arguments, const Job& job);

  // Logits are what apply() gives times this, which is positive. Plain scores so cost nothing here.
  Value unit() const { return unit_; }
  // `slopes` gets the softcap's derivative, if there is one.
  tile::Tile apply(const tile::Tile& scores, const Elements& elements,
                   tile::Tile* slopes = nullptr) const;
  tile::Tile hide_blocks(const tile::Tile& scores, const Elements& elements) const;

 private:
  const Spec& spec_;
  const Arguments& a_;
  const Sequence& sequence_;
  bool plain_;
  Value scale_, unit_;
};

// Marks an entry of a list of key tiles that the block mask hides in part.
inline constexpr int kPartlyHidden = 1 << 30;

}  // namespace rocke::attention
