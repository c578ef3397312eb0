// The work of append_kv inside the decode kernel. A few lanes take each row of the tile:
//
//   q  ->  norm, rotate  ->  LDS, for the products with the cache
//   k  ->  norm, rotate  ->  q k'  ->  LDS, as the lse of one more part of the row
//   v                              ->  LDS, as its output
//
// So no key of this launch is read from the cache, and no workgroup needs another's writes. Of the
// workgroups that share a tile, one takes k and v, and the lanes of a token's first head write them
// to the cache. If a sequence has several tokens, each row goes on through the others' k and v.
#pragma once

#include "kernels/attention/head_rows.h"
#include "kernels/attention/steps.h"
#include "tile/shared.h"

namespace rocke::attention {

// The whole workgroup must call all of it.
class NewTokens {
 public:
  static int lds_bytes(const Spec& spec);

  // It touches no global memory. `results` is the layout of part().
  NewTokens(const tile::Team& all, const Spec& spec, const Arguments& arguments,
            const tile::SharedLayout& results);

  // In these, `position` is the token's in Role::Positions if that has been read, and else empty.
  void prefetch(const Assignment& work, Value position);
  // Starts the loads of a job's first rows.
  void load(const Assignment& work, Value position);
  // A barrier must follow it. Unless `appends`, the part is empty and the cache is not written.
  void change(const Assignment& work, const Logits& logits, Value appends);
  const tile::SharedTile& queries() const { return queries_; }
  Value part() const { return part_; }

 private:
  using Row = HeadRows::Row;
  // One token of the sequence, for one KV head.
  struct Token {
    Row k, v;
    HeadRows::Angles angles;
    Value entry;  // of the table
  };
  // Its key and value as the cache holds them, and what a row makes of those.
  struct Seen {
    Slot slot;
    HeadRows::Stored k, v;
    Value logit;
    Row output;
  };

  Value position_of(const Assignment& work, Value token, Value given) const;
  Token read_token(const Assignment& work, Value token, Value position) const;
  void load_rows(const Assignment& work, Value first, Value position);
  Seen see(const Assignment& work, const Logits& logits, Value row, const Row& q, Value token,
           const Token& given) const;
  void leave_part(Value row, Value wanted, Value top, Value rest, const Row& output) const;

  const tile::Team& all_;
  const Spec& spec_;
  const Arguments& a_;
  ir::Builder& b_ = all_.builder();
  tile::SharedLayout results_;
  HeadRows keys_, values_;
  int lanes_ = keys_.shape().lanes;
  Value own_row_, first_row_;  // this lane's among its wave's, and the wave's first
  tile::SharedTile queries_;
  Value part_;
  Row q_, q_weights_, k_weights_;
  Token token_;
};

}  // namespace rocke::attention
