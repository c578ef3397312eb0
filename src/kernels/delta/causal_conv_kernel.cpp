// The kernel that causal_conv.h draws.
#include "kernels/common/checks.h"
#include "kernels/delta/causal_conv_patches.h"
#include "support/error.h"
#include "support/numbers.h"

namespace rocke::causal {
namespace {

using namespace tile;

class ConvKernel : PatchKernel {
 public:
  ConvKernel(Builder& b, const ConvSpec& spec)
      : PatchKernel(b, signature_of(spec), spec.config.channels, spec.taps), spec_(spec) {}

  void build() {
    const Value group = linear_workgroup(b_), starts = p_["start_workgroups"];
    b_.when(group < starts, [&] {
      const auto [sequence, place] = p_.divisor("runs").divide(group * kConvThreads + thread_);
      channel_ = place * width_;
      b_.when(sequence < sequences_, [&, index = sequence] { start(index); });
    });
    if (!spec_.tiles) return;
    const int across = spec_.config.across;
    const auto [rest, column] = p_.divisor("columns").divide(max(group - starts, 0));
    const auto [batch, row] = p_.divisor("rows").divide(rest);
    const Value first = (row * (kConvThreads / across) + thread_ / across) * spec_.config.tokens;
    channel_ = (column * across + thread_ % across) * width_;
    b_.when((group >= starts) & (batch < p_["batch"]) & (channel_ < p_["channels"]),
            [&, index = batch] { one_tile(index, first); });
  }

 private:
  Value slot_of(Value sequence) const {
    return spec_.slots.present ? entry("slots", sequence) : sequence;
  }

  Value is_served(Value sequence) const {
    return spec_.slots.present ? b_.op(Opcode::CmpUlt, {slot_of(sequence), p_["pool"]}) : always_;
  }

  Value result(const Patch& filter, const Patch& x, int last) const {
    return activate(spec_.activation, filtered(filter, x, last));
  }

  void start(Value sequence) const {
    const bool packed = spec_.cu_seqlens.present;
    const Value first = packed ? start_of(sequence) : zero_, batch = packed ? zero_ : sequence;
    const Value length = packed ? max(start_of(sequence + 1) - first, 0) : tokens_;
    const Value served = is_served(sequence) & (length > 0);
    const Part x = by_single_tokens(part("x", spec_.x, batch));
    const Patch filter = read_filter(spec_.w, spec_.bias, always_);
    const Patch own = read(x, first, before_, [&](int token) { return token < length; });
    const int history = spec_.history;
    Patch window(before_, splat(b_.real(0), width_));
    if (history > 0) {
      const Part state = part("state", spec_.state, slot_of(sequence));
      const Value resumes = spec_.has_initial_state.present
                                ? convert(entry("has_initial_state", sequence), DType::I1)
                                : always_;
      const Patch old = read_all(state, history, served & resumes);
      Patch next = read(x, first + length - history, history,
                        [&](int token) { return length >= history - token; });
      // A chunk that is shorter than the state leaves the end of the old one.
      for (int token = 0; token < history; ++token)
        for (int moved = 1; token + moved < history; ++moved)
          next[token] =
              select(splat(equal(length, moved), width_), old[token + moved], next[token]);
      write(state, zero_, next, [&](int) { return served; });
      window.assign(old.end() - before_, old.end());
    }
    window.insert(window.end(), own.begin(), own.end());
    const Part out = by_single_tokens(part("out", spec_.out, batch));
    for (int token = 0; token < before_; ++token)
      b_.when(token < length, [&] {
        const Value y = select(splat(served, width_), result(filter, window, before_ + token), 0.0);
        write(out, first + token, {y}, [&](int) { return always_; });
      });
  }

  // Each has a bit for each token of a tile. What is written but not computed is zero.
  struct Masks {
    Value written, computed;
  };

  Masks masks_of(Value batch, Value first) const {
    const int count = spec_.config.tokens;
    const auto below = [&](Value token) { return (1 << min(max(token - first, 0), count)) - 1; };
    const auto between = [&](Value low, Value high) { return below(high) & (below(low) ^ -1); };
    if (!spec_.cu_seqlens.present) {
      const Value written = between(b_.integer(before_), tokens_);
      return {written, select(is_served(batch), written, 0)};
    }
    Value sequence = sequence_at(first, sequences_);
    Masks masks{between(zero_, tokens_), zero_};
    Value begin = start_of(sequence);
    b_.loop_while(
        {&sequence, &begin, &masks.written, &masks.computed},
        [&] { return (sequence < sequences_) & (begin < min(first + count, tokens_)); },
        [&] {
          const Value end = start_of(sequence + 1);
          masks.written = masks.written & (between(begin, min(begin + before_, end)) ^ -1);
          masks.computed = masks.computed | select(is_served(sequence), between(begin, end), 0);
          sequence = sequence + 1;
          begin = end;
        });
    return masks;
  }

  // The runs of x, of which those along the tokens may reach past an end of the tensor.
  std::vector<Value> read_tokens(const Part& x, Value first, int count) const {
    const int run = x.tokens_in_run();
    const auto exists = [&](int token) { return b_.op(Opcode::CmpUlt, {first + token, tokens_}); };
    std::vector<Value> runs = read_runs(
        x, first, count, [&](int token) { return exists(token) & exists(token + run - 1); });
    if (run == 1) return runs;
    const Value cut = ((tokens_ - first) % run > 0) & (tokens_ - first < count);
    b_.branch(cut | ((first < 0) & (first % run > 0)), {&runs}, [&] {
      const std::vector<Value> all = read_runs({x.view, {0, 1}}, first, count, exists);
      for (size_t i = 0; i < runs.size(); ++i)
        runs[i] = ir::pack(std::span(all).subspan(i * run, run));
    });
    return runs;
  }

  void one_tile(Value batch, Value first) const {
    const Part x = part("x", spec_.x, batch), out = part("out", spec_.out, batch);
    if (spec_.shifted) {
      const Value address = b_.op(Opcode::Address, {out.view.base}, {}, DType::I64);
      first = first - convert(address, DType::I32) / bytes(out.view.dtype()) % out.form.width;
    }
    const int count = spec_.config.tokens;
    const int earlier = round_up(before_, x.tokens_in_run());
    const std::vector<Value> runs = read_tokens(x, first - earlier, earlier + count);
    const Patch filter = read_filter(spec_.w, spec_.bias, always_);
    const Masks masks = masks_of(batch, first);
    const Patch window = patch_of(x, runs);
    const auto all_of = [](Value mask, int token, int run) {
      return equal((mask ^ -1) & ((1 << run) - 1) << token, 0);
    };
    const int run = out.tokens_in_run();
    for (int token = 0; token < count; token += run) {
      Patch y;
      for (int i = token; i < token + run; ++i) {
        y.push_back(result(filter, window, earlier + i));
        if (spec_.slots.present || spec_.cu_seqlens.present)
          y.back() = select(splat(all_of(masks.computed, i, 1), width_), y.back(), 0.0);
      }
      const Value whole = all_of(masks.written, token, run);
      write(out, first + token, y, [&](int) { return whole; });
      if (run > 1)
        b_.when(whole ^ 1, [&] {
          write(by_single_tokens(out), first + token, y,
                [&](int i) { return all_of(masks.written, token + i, 1); });
        });
    }
  }

  const ConvSpec& spec_;
};

// The three that have one axis are last.
std::vector<std::pair<std::string_view, ConvTensor*>> tensors_of(ConvSpec& spec) {
  return {{"x", &spec.x},
          {"w", &spec.w},
          {"bias", &spec.bias},
          {"out", &spec.out},
          {"state", &spec.state},
          {"slots", &spec.slots},
          {"cu_seqlens", &spec.cu_seqlens},
          {"has_initial_state", &spec.has_initial_state}};
}

void check_conv_spec(const ConvSpec& spec) {
  const ConvConfig& config = spec.config;
  check_conv_config(config);
  check_range("taps", spec.taps, 1, kMostTaps);
  check_range("history", spec.history, spec.state.present ? spec.taps - 1 : 0,
              spec.state.present ? kMostHistory : 0);
  if (!spec.x.present || !spec.w.present || !spec.out.present)
    fail("the kernel needs x, w and out.");
  check_conv_tensor("x", spec.x, config.tokens, config);
  check_conv_tensor("out", spec.out, config.tokens, config);
  check_conv_tensor("w", spec.w, spec.taps * config.channels, config);
  check_conv_tensor("bias", spec.bias, 1, config);
  check_conv_tensor("state", spec.state, spec.history * config.channels, config);
  for (const ConvTensor& each : {spec.slots, spec.cu_seqlens, spec.has_initial_state})
    if (each.present && !is_integer(each.dtype)) fail("slots, starts and flags are integers.");
}

ir::KernelDef build_conv(const Settings& settings, const Target& target) {
  const auto spec = settings.as<ConvSpec>();
  check_conv_spec(spec);
  Builder b(format("causal_conv1d_{}_{}x{}", name(spec.x.dtype), spec.config.tokens,
                   spec.config.channels),
            &target);
  b.definition().block_size = kConvThreads;
  ConvKernel(b, spec).build();
  return std::move(b).finish();
}

}  // namespace

std::vector<Setting> settings_of(ConvConfig& config) {
  return {{"tokens", config.tokens}, {"channels", config.channels}, {"across", config.across}};
}

std::vector<Setting> settings_of(ConvSpec& spec) {
  std::vector<Setting> all = settings_of(spec.config);
  all.insert(all.end(), {{"taps", spec.taps},
                         {"history", spec.history},
                         {"activation", spec.activation},
                         {"tiles", spec.tiles},
                         {"shifted", spec.shifted}});
  for (const auto& [key, tensor] : tensors_of(spec)) all.push_back(tensor_setting(key, *tensor));
  return all;
}

void check_conv_config(const ConvConfig& config) {
  for (const auto& [what, value, most] : {std::tuple("tokens", config.tokens, 16),
                                          {"channels", config.channels, 8},
                                          {"across", config.across, kConvThreads}})
    if (!is_power_of_two(value) || value > most)
      fail("{} is {}, but must be a power of two up to {}.", what, value, most);
}

void check_conv_tensor(std::string_view what, const ConvTensor& tensor, int along_tokens,
                       const ConvConfig& config) {
  if (!tensor.present) return;
  require_float(what, tensor.dtype);
  check_form(what, tensor.memory, tensor.dtype);
  if ((tensor.memory.inner == 0 ? along_tokens : config.channels) % tensor.memory.width != 0)
    fail("runs of {} do not divide a thread's part of {}.", tensor.memory.width, what);
}

Signature signature_of(ConvSpec spec) {
  Signature all;
  all.integers({"batch", "tokens", "channels", "sequences", "start_workgroups"});
  all.integers({"pool"}, DType::I64).divisor("runs").divisor("columns").divisor("rows");
  int index = 0;
  for (const auto& [key, tensor] : tensors_of(spec)) {
    const int rank = index++ < 5 ? 3 : 1;
    if (tensor->present) all.tensor(key, tensor->dtype, rank);
  }
  return all;
}

const Family& conv_family() {
  static const Family family{"causal_conv1d", build_conv};
  return family;
}

}  // namespace rocke::causal
