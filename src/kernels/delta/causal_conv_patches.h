// How a thread of the causal convolution, in either pass, moves a few tokens of a few channels.
#pragma once

#include "kernels/common/access.h"
#include "kernels/delta/causal_conv.h"

namespace rocke::causal {

// A thread's channels of some tokens or taps, as one vector of f32 for each of those.
using Patch = std::vector<ir::Value>;

class PatchKernel {
 protected:
  using Value = ir::Value;

  // The signature has the integers `tokens` and `sequences`.
  PatchKernel(ir::Builder& b, const Signature& signature, int channels, int taps)
      : b_(b), p_(signature.declare(b)), width_(channels), before_(taps - 1) {}

  // [tokens, this thread's channels] of one of the batch, and the runs to move it in.
  struct Part {
    tile::TensorView view;
    tile::MemoryForm form;

    Value at(Value token, int channel) const;
    bool along_tokens() const { return form.inner == 0; }
    int tokens_in_run() const { return along_tokens() ? form.width : 1; }
  };

  Part part(std::string_view name, const ConvTensor& tensor, Value batch) const;
  // For tokens that start anywhere.
  static Part by_single_tokens(Part of);

  // Whether to move the run that starts at a token of the patch.
  using Wanted = std::function<Value(int token)>;

  std::vector<Value> read_runs(const Part& from, Value first, int count,
                               const Wanted& wanted) const;
  Patch patch_of(const Part& from, const std::vector<Value>& runs) const;
  Patch read(const Part& from, Value first, int count, const Wanted& wanted) const;
  Patch read_all(const Part& from, int count, Value wanted) const;
  void write(const Part& to, Value first, const Patch& patch, const Wanted& wanted) const;

  // The taps, and then the bias.
  Patch read_filter(const ConvTensor& w, const ConvTensor& bias, Value wanted) const;
  // The argument of the activation for the token x[last].
  Value filtered(const Patch& filter, const Patch& x, int last) const;

  Value entry(std::string_view name, Value index) const;
  // It is clamped to the tensor, so a wrong one causes no stray access.
  Value start_of(Value sequence) const;
  // The last of `count` sequences that starts by this token, or else the first of all.
  Value sequence_at(Value token, Value count) const;

  ir::Builder& b_;
  Parameters p_;
  int width_, before_;
  Value tokens_ = p_["tokens"], sequences_ = p_["sequences"];
  Value thread_ = b_.op(ir::Opcode::ThreadIdX);
  Value zero_ = b_.integer(0), always_ = b_.integer(1, DType::I1);
  Value channel_;  // this thread's first

 private:
  // Calls `move` with each run of `count` tokens: its first token and channel, and the place in the
  // patch of each element, as token * width_ + channel.
  void each_run(const Part& of, int count,
                const std::function<void(int, int, const std::vector<int>&)>& move) const;
};

}  // namespace rocke::causal
