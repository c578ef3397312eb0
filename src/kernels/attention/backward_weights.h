// The vector work of a step of the backward pass, between its products:
//
//   q k'      ->  logits, masks  ->  p = 2^(logit + offset)  ->  what dropout leaves of p, for dv
//   dout v'   ->  dropout        ->  ds = p (dp + delta), for dq and dk
//
// Dropout's factor is left to the gradients' ends, and the deltas are divided by it.
#pragma once

#include "kernels/attention/backward_job.h"

namespace rocke::attention {

class StepWeights {
 public:
  // Whole waves must make it, once for each job.
  StepWeights(const tile::Team& team, const Spec& spec, const Arguments& arguments,
              const BackwardJob& work, const tile::Layout& scores);

  // Whether dout v' can start from the deltas, which then take no registers of their own. They come
  // before both products, since no register of one may be written while another runs.
  static bool presets(const Spec& spec) { return spec.specialized() && !spec.dropout; }
  tile::Tile preset(const tile::Tile& deltas) const;

  // A step calls these in order. The first needs no product's result.
  void start(const Passing& at);
  void weigh(const tile::Tile& scores, const std::function<tile::Tile()>& offsets,
             const tile::Tile& bias = {});
  // `deltas` is null if dout v' started from them.
  tile::Tile ds(const tile::Tile& dp, const tile::Tile* deltas) const;
  tile::Tile kept() const;

 private:
  const tile::Team& team_;
  const Spec& spec_;
  const BackwardJob& work_;
  tile::Layout layout_;
  Logits logits_;
  Value coarse_;
  std::optional<Dropout> dropout_;
  Passing at_;
  KeepMask keep_;
  tile::Tile p_, slopes_;
};

}  // namespace rocke::attention
