// The end of a job of the decode kernel. The parts of a row are joined in up to three rounds, four
// columns to a thread:
//
//   the waves of a workgroup, and the new keys      through its LDS
//   the workgroups of a cluster                     row r goes to the LDS of workgroup r % cluster
//   the clusters, or the shares                     through the workspace
//
// The merge kernel does the third, unless the launch is to be the only one. Then the workgroups
// take tickets, and the last one does.
#pragma once

#include "kernels/attention/results.h"
#include "kernels/attention/token_jobs.h"

namespace rocke::attention {

class DecodeJoin {
 public:
  struct Result {
    tile::Tile out;
    OnlineSoftmax::Totals totals;
    tile::Layout scores;
  };

  // A part of each row of a tile. A row's lse is in its padding.
  static tile::SharedLayout results(const Spec& spec);
  static int wave_bytes(const Spec& spec);
  static int inbox_bytes(const Spec& spec);

  // Each wave has `pitch` bytes of `lds`, which are free when it has its result.
  DecodeJoin(const tile::Team& wave, const Spec& spec, const Arguments& arguments, Value lds,
             int pitch);

  const tile::SharedLayout& results() const { return results_; }
  // Once, in all workgroups. It touches no global memory.
  void start() const;
  // `extra` is one more part in LDS, and may be left out.
  void run(const Assignment& work, const Spread& spread, Value extra,
           const std::function<Result()>& attend) const;

 private:
  void leave_in_lds(const Result& result, Value first_row) const;
  void each_piece(Value rows, const std::function<void(Value row, Value column)>& body) const;
  Piece joined(const std::vector<Value>& lines, Value column) const;
  void send(const Piece& piece, Value rank, Value row, Value column) const;
  void finish(const Assignment& work, const Piece& piece, Value row, Value column) const;
  void write(const Assignment& work, Piece piece, Value row, Value column) const;

  const tile::Team& wave_;
  const Spec& spec_;
  const Arguments& a_;
  ir::Builder& b_ = wave_.builder();
  tile::Team all_{b_, b_.definition().block_size};
  tile::SharedLayout results_ = results(spec_);
  int cluster_ = spec_.config.pipeline.cluster, pitch_;
  Value lds_, ticket_, inbox_;
};

}  // namespace rocke::attention
