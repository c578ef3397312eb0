// The keys that a job of the forward pass visits, and what hides some of them from its rows.
#pragma once

#include "kernels/attention/loaders.h"
#include "kernels/attention/masks.h"

namespace rocke::attention {

struct Steps {
  Value count;       // at least 1
  Value begin, end;  // no other key is read; `begin` is left out if the first step starts there
  // A step's first key, and whether a block mask hides part of it.
  std::function<std::pair<Value, Value>(Value step)> at;
};

// What the waves of one job share.
struct Assignment {
  Assignment(const Spec& spec, const Arguments& arguments, const Job& job);

  // A step's rows of Role::K or Role::V.
  RowRange keys(Role role, Value step) const;
  // The token and head of a row of the tile. Those past the end repeat the last.
  std::array<Value, 2> row(Value offset) const;

  const Spec& spec;
  const Arguments& a;
  const Job& job;
  RowRange queries;
  Band band;
  Value first_token, last_token;
  Steps steps;
};

// Turns a step's scores into logits, with -inf for the keys that a row does not see.
class Masks {
 public:
  // Keys of a step that the cache lacks, for a kernel that finds those as it goes.
  struct Gaps {
    Value any;
    std::function<tile::Tile(const tile::Tile&)> hide;
  };

  // With `finds_gaps` it looks through the block table here. Whole waves must call it.
  Masks(const tile::Team& team, const Assignment& work, bool finds_gaps = true);

  const Logits& logits() const { return logits_; }
  // Starts the loads for the next apply(), if the spec has bias_by_key.
  void fetch(Value step);
  // With bias_by_key, `factor` may get a number that the result is still to be multiplied by.
  tile::Tile apply(const tile::Tile& scores, Value step, Gaps gaps = {}, Value* factor = nullptr,
                   const tile::Tile& bias = {}) const;
  // Multiplies the queries in place by the logits' query_factor, if that is not 1.
  void prepare(tile::Operand& queries) const;

 private:
  void hide_keys(tile::Tile& logits) const;
  void add_key_terms(tile::Tile& logits, Value& factor) const;

  const tile::Team& team_;
  const Assignment& work_;
  std::vector<Value> key_terms_;  // of a step, one key to a lane
  Logits logits_;
  std::optional<MissingPages> missing_;
};

}  // namespace rocke::attention
