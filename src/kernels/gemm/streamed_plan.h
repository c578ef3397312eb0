// The sizes of the loop of streamed_loop.h, and what each choice of them costs.
#pragma once

#include "kernels/estimator.h"
#include "kernels/gemm/streamed_weights.h"

namespace rocke {

inline constexpr int kStreamRows = 16;  // of weights, in one atom
inline constexpr int kStreamPiece = 8;  // the activations of one access

struct StreamShape {
  std::array<int, 3> tile{1, 16, 256};
  int waves = 4;
  int stages = 1;     // with 2, a wave loads its next step before it multiplies this one
  int min_waves = 0;  // see ir::KernelDef

  int tokens() const { return tile[0]; }  // a power of two
  int rows() const { return tile[1]; }    // of the weights
  int step() const { return tile[2]; }    // the k that a wave takes at once
  auto operator<=>(const StreamShape&) const = default;
};

// Of a workgroup's waves, those that share each of its matrices.
int waves_along_k(const StreamShape& shape, int64_t matrices);

// Everything about a loop that needs no kernel.
struct StreamPlan {
  StreamPlan(const StreamedForm& weights, DType compute, const StreamShape& shape,
             const Target& target);

  // Why it cannot be built, if it cannot.
  std::string obstacle() const;
  int passes() const;
  int token_pitch() const;  // in LDS
  int wave_lds() const;
  int lds() const { return shape.waves * wave_lds() + other_lds; }
  double decoding() const;  // instructions for each weight
  int registers() const;    // about the least that a lane needs
  // What lets most of `workgroups` run at once.
  int min_waves(const Machine& machine, double workgroups) const;
  double table_bytes() const;  // that are loaded for each k
  // Of `workgroups` that each take `k` of their `matrices` for as many `tokens`. The caller
  // adds the tensors' bytes. Each activation costs `staging` instructions on its way to LDS.
  Work work(const Machine& machine, double workgroups, double k, int matrices, int tokens,
            double staging) const;

  StreamedForm weights;
  DType compute;
  StreamShape shape;
  const Target* target;
  const Atom* atom;
  int lanes;                               // that share a row
  int lane_rows;                           // that a lane has of each 16
  int own;                                 // the columns in which a lane receives a row's sums
  int run;                                 // the k of one load
  int loads;                               // of a lane from each of its rows, in a step
  int span = 0;                            // the k of a lane that share their scale
  bool apart = false;                      // whether each lane has columns of its own
  int other_lds = 0, other_registers = 0;  // that the kernel needs beside the loop's
  bool prefetches = false;                 // each step starts bringing the next to L2
  bool scales_codes = false;               // in place of the sums
};

// The shapes that are worth trying for that many tokens and `halves` runs of `rows` weight rows.
// A workgroup takes `k` of each of its `matrices`.
std::vector<StreamShape> stream_shapes(const StreamedForm& weights, DType compute, int tokens,
                                       int64_t rows, int halves, int64_t k, int64_t matrices,
                                       const Target& target);

}  // namespace rocke
