// A norm of the activations on their way into the loop of streamed_loop.h.
//
//   fetch     each token's group of threads loads its row, ahead of the first weights
//   measure   the group finds the row's mean and variance while those weights arrive
//   readers   the loop loads the row again, step by step, and normalises it on its way to LDS
//
// The normalised values are rounded to the loop's type, as a norm in its own launch leaves them. A
// row whose variance leaves float32's range is measured again, times a power of two.
#pragma once

#include "kernels/gemm/problem.h"
#include "kernels/gemm/streamed_loop.h"

namespace rocke {

struct StreamedNormForm {
  enum class Kind : uint8_t { None, Rms, Layer };

  Kind kind = Kind::None;
  // Of the weight and the bias. The width of one that is absent is 0.
  std::array<DType, 2> types{DType::F32, DType::F32};
  std::array<int, 2> widths{};
  int loads = 1;      // of a row, that a thread has in flight
  bool loops = true;  // whether a row may need more than those

  static StreamedNormForm of(const GemmProblem& problem, int tokens, int threads);
  explicit operator bool() const { return kind != Kind::None; }
  void check() const;
  int lds(int tokens, int waves) const;
  void add_settings(std::vector<Setting>& settings);
  void add_parameters(Signature& signature) const;
};

void add_norm_arguments(NamedArguments& arguments, const GemmNorm& norm);
// The times that a thread waits for its loads while it measures.
double norm_round_trips(const GemmProblem& problem, int tokens, int threads);

class StreamedNorm {
 public:
  // `rows` reads the tokens as they are stored, in `type`.
  StreamedNorm(const tile::Team& team, const StreamedNormForm& form, const Parameters& parameters,
               DType type, int tokens, TokenReaders rows);

  // Starts bringing the weight and the bias to L2, where the target can. It reads nothing.
  void prefetch() const;
  // All threads call these two, in this order, before any value is taken from the rest.
  void fetch();
  void measure();
  TokenReader reader(ir::Value token) const;
  // As f32, from the stored element at `k`.
  ir::Value element(ir::Value token, ir::Value k, ir::Value stored) const;

 private:
  // A row becomes (x * power - mean) * factor.
  struct Moments {
    ir::Value power, mean, factor;
  };
  using Pieces = std::vector<std::vector<ir::Value>>;

  Pieces fetched(ir::Value first, int threads, int count) const;
  // Over the row of this thread's token, by `threads` neighbours. `held` are their first pieces.
  ir::Value average(int threads, const Pieces& held, int pass,
                    const std::function<ir::Value(ir::Value)>& term) const;
  // The mean of x * power, and the variance.
  std::array<ir::Value, 2> mean_and_variance(int threads, const Pieces& held,
                                             ir::Value power) const;
  Moments moments_of(ir::Value token) const;
  ir::Value normalized(const Moments& moments, ir::Value x, std::array<ir::Value, 2> affine) const;

  const tile::Team& team_;
  ir::Builder& b_;
  StreamedNormForm form_;
  const Parameters& p_;
  DType type_;
  int tokens_, group_;  // the threads that measure one token
  TokenReaders rows_;
  ir::Value lds_, token_;
  Pieces held_;
  Moments own_;
};

}  // namespace rocke
