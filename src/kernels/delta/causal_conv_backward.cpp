// The gradients of the causal convolution. With d[t] = dout[t] activation'(the sum at t):
//
//   dx[t] = w[taps - 1] d[t] + ... + w[0] d[t + taps - 1]
//   dw[j] = the sum over t of d[t] x[t - taps + 1 + j],   dbias = the sum over t of d[t]
//
//           a strip of a sequence's tokens
//          +--------+--------+--------+ - - - +    A thread takes a strip of a few channels. It
// channels | tile 3 | tile 2 | tile 1 | halo  |    works out d for the taps - 1 tokens after it,
//          +--------+--------+--------+ - - - +    and walks back, handing d from tile to tile.
//
// It asks for each tile's tokens before it works on the tile after them, which hides their latency.
// Where packed sequences meet in a strip, it is walked once for each, and all else reads as zeros.
// A thread sums dw and dbias over its strips, the threads of a workgroup add theirs up in LDS, and
// a second step adds up the workgroups. Each of these sums has a fixed order.
#include "kernels/common/checks.h"
#include "kernels/common/views.h"
#include "kernels/delta/causal_conv_patches.h"
#include "kernels/elementwise/copy.h"
#include "support/error.h"
#include "support/numbers.h"

namespace rocke::causal {
namespace {

using namespace tile;

constexpr int kMostSums = 72;  // of a thread, each of which has a place in LDS

struct ConvGradientConfig {
  ConvConfig tile;
  int strip = 32;       // tiles
  int workgroups = 32;  // for each compute unit, from which on a thread takes several strips
};

struct ConvGradientSpec {
  ConvConfig config;
  int taps = 4;
  Activation activation = Activation::None;
  bool frozen = false;
  ConvTensor dout, x, w, bias, dx;
  ConvTensor cu_seqlens;
};

std::vector<std::pair<std::string_view, ConvTensor*>> tensors_of(ConvGradientSpec& spec) {
  return {{"dout", &spec.dout}, {"x", &spec.x},   {"w", &spec.w},
          {"bias", &spec.bias}, {"dx", &spec.dx}, {"cu_seqlens", &spec.cu_seqlens}};
}

std::vector<Setting> settings_of(ConvGradientConfig& config) {
  std::vector<Setting> all = causal::settings_of(config.tile);
  all.insert(all.end(), {{"strip", config.strip}, {"workgroups", config.workgroups}});
  return all;
}

std::vector<Setting> settings_of(ConvGradientSpec& spec) {
  std::vector<Setting> all = causal::settings_of(spec.config);
  all.insert(all.end(),
             {{"taps", spec.taps}, {"activation", spec.activation}, {"frozen", spec.frozen}});
  for (const auto& [key, tensor] : tensors_of(spec)) all.push_back(tensor_setting(key, *tensor));
  return all;
}

Signature gradient_signature(ConvGradientSpec spec) {
  Signature all;
  all.integers({"tokens", "channels", "sequences", "strip", "strips", "parts"});
  all.divisor("columns").divisor("strips_in_row");
  for (const auto& [key, tensor] : tensors_of(spec))
    if (tensor->present) all.tensor(key, tensor->dtype, tensor == &spec.cu_seqlens ? 1 : 3);
  if (!spec.frozen) all.tensor("w_parts", DType::F32);
  if (!spec.frozen && spec.bias.present) all.tensor("bias_parts", DType::F32);
  return all;
}

class ConvGradientKernel : PatchKernel {
 public:
  ConvGradientKernel(Builder& b, const ConvGradientSpec& spec)
      : PatchKernel(b, gradient_signature(spec), spec.config.channels, spec.taps), spec_(spec) {}

  void build() {
    const auto [row, column] = p_.divisor("columns").divide(linear_workgroup(b_));
    channel_ = (column * across_ + thread_ % across_) * width_;
    const Value works = (row < p_["parts"]) & (channel_ < p_["channels"]);
    filter_ = read_filter(spec_.w, spec_.bias, works);
    if (!spec_.frozen) sums_.assign(spec_.taps + spec_.bias.present, splat(b_.real(0), width_));
    b_.loop(row * down_ + thread_ / across_, select(works, p_["strips"], 0), p_["parts"] * down_,
            {&sums_}, [&](Value index) { one_strip(index); });
    if (!spec_.frozen) add_up(row, column * (across_ * width_));
  }

 private:
  struct Span {
    Value begin, end;
  };

  void one_strip(Value index) {
    const auto [batch, place] = p_.divisor("strips_in_row").divide(index);
    dout_ = part("dout", spec_.dout, batch);
    x_ = part("x", spec_.x, batch);
    dx_ = part("dx", spec_.dx, batch);
    Value first = place * p_["strip"];
    const Value last = min(first + p_["strip"], tokens_);
    if (!spec_.cu_seqlens.present) return walk({first, last}, {zero_, tokens_});
    // The tokens before the first sequence and after the last count as two that read nothing.
    Value sequence = sequence_at(first, sequences_ + 1);
    sequence = select(start_of(zero_) <= first, sequence, -1);
    b_.loop_while(
        {&sequence, &first, &sums_}, [&] { return first < last; },
        [&] {
          const Value next = start_of(min(sequence + 1, sequences_));
          const Value end = max(select(sequence < sequences_, next, tokens_), first);
          const Value exists = b_.op(Opcode::CmpUlt, {sequence, sequences_});
          const Value begin = select(exists, min(start_of(max(sequence, 0)), first), end);
          b_.branch(first < end, {&sums_}, [&] { walk({first, min(end, last)}, {begin, end}); });
          sequence = sequence + 1;
          first = end;
        });
  }

  // `own` is the part of the sequence that lies in this strip.
  void walk(const Span& own, const Span& sequence) {
    const int count = spec_.config.tokens;
    const Value tiles = ceil_div(own.end, count), halo = tiles * count;
    const Value steps = tiles - own.begin / count;
    // Runs that have been asked for: dout of a tile, and x from `earlier_` tokens before it.
    std::vector<Value> dout_runs, x_runs;
    const auto fetch = [&](Value first, const Span& span) {
      x_runs = read_within(x_, first - earlier_, count, span);
      dout_runs = read_within(dout_, first, count, span);
    };
    fetch(halo - count, sequence);
    // What a tile hands to the one before it: its first tokens of x, and of d.
    Patch x, d;
    if (before_ > 0) {
      const auto around = read_within(x_, halo - earlier_, earlier_ + before_, sequence);
      d = patch_of(dout_, read_within(dout_, halo, before_, sequence));
      x = patch_of(x_, around);
      d.resize(before_);
      through_activation(d, x);
      x.resize(earlier_);
    }
    const Carried carried = {&x, &d, &x_runs, &dout_runs, &sums_};
    b_.loop(zero_, steps, b_.integer(1), carried, [&](Value step) {
      const Value first = halo - (step + 1) * count;
      Patch window = patch_of(x_, x_runs), grads = patch_of(dout_, dout_runs);
      fetch(first - count, {sequence.begin, select(step + 1 < steps, sequence.end, 0)});
      window.insert(window.end(), x.begin(), x.end());
      through_activation(grads, window);
      for (int token = 0; token < count; ++token)
        for (int tap = 0; tap < std::ssize(sums_); ++tap)
          sums_[tap] = tap < spec_.taps
                           ? fma(grads[token], window[earlier_ - before_ + token + tap], sums_[tap])
                           : sums_[tap] + grads[token];
      grads.insert(grads.end(), d.begin(), d.end());
      Patch dx;
      for (int token = 0; token < count; ++token) {
        dx.push_back(filter_[before_] * grads[token]);
        for (int ahead = 1; ahead <= before_; ++ahead)
          dx.back() = fma(filter_[before_ - ahead], grads[token + ahead], dx.back());
      }
      write_within(first, dx, own);
      x.assign(window.begin(), window.begin() + earlier_);
      d.assign(grads.begin(), grads.begin() + before_);
    });
  }

  // Makes d of dout. x starts `earlier_` tokens before it.
  void through_activation(Patch& dout, const Patch& x) const {
    for (int token = 0; token < std::ssize(dout); ++token) {
      const Value sum = filtered(filter_, x, earlier_ + token);
      dout[token] = activate_backward(spec_.activation, sum, dout[token]).dx;
    }
  }

  // Whether the run that starts at a token of the patch lies in the span.
  Wanted within(Value first, int run, const Span& span) const {
    const Value offset = first - span.begin, room = max(span.end - span.begin - (run - 1), 0);
    return [=, this](int token) { return b_.op(Opcode::CmpUlt, {offset + token, room}); };
  }

  // Whether an end of the span lies inside a run of these tokens.
  Value cuts(Value first, int count, int run, const Span& span) const {
    const auto inside = [&](Value token) {
      return (token % run > 0) & b_.op(Opcode::CmpUlt, {token - first, b_.integer(count)});
    };
    const Value at_begin = inside(span.begin);
    return at_begin | inside(span.end);
  }

  std::vector<Value> read_within(const Part& from, Value first, int least, const Span& span) const {
    const int run = from.tokens_in_run(), count = round_up(least, run);
    std::vector<Value> runs = read_runs(from, first, count, within(first, run, span));
    if (run == 1) return runs;
    b_.branch(cuts(first, count, run, span), {&runs}, [&] {
      const auto all = read_runs({from.view, {0, 1}}, first, count, within(first, 1, span));
      for (size_t i = 0; i < runs.size(); ++i)
        runs[i] = ir::pack(std::span(all).subspan(i * run, run));
    });
    return runs;
  }

  void write_within(Value first, const Patch& dx, const Span& span) const {
    const int run = dx_.tokens_in_run();
    const auto whole = [&] { write(dx_, first, dx, within(first, run, span)); };
    if (run == 1) return whole();
    b_.branch(
        cuts(first, spec_.config.tokens, run, span), {},
        [&] { write(by_single_tokens(dx_), first, dx, within(first, 1, span)); }, whole);
  }

  // LDS holds [sums, down, the workgroup's channels].
  void add_up(Value row, Value first_channel) const {
    const int channels = across_ * width_, plane = down_ * channels;
    const Value shared = b_.allocate_lds(std::ssize(sums_) * plane * 4, 16, DType::F32);
    for (int sum = 0; sum < std::ssize(sums_); ++sum)
      write_if(always_, offset_by(shared, sum * plane + thread_ * width_), sums_[sum]);
    b_.op(Opcode::Sync);
    const auto store = [&](std::string_view name, int first_sum, int count) {
      b_.loop(thread_, b_.integer(channels * count), b_.integer(kConvThreads), {}, [&](Value item) {
        const Value channel = item / count;
        const Value column = offset_by(shared, (item % count + first_sum) * plane + channel);
        Value total = element_at(column);
        for (int i = 1; i < down_; ++i)
          total = total + element_at(advance(column, 4 * channels * i));
        const Value place = (wide(row) * wide(p_["channels"]) + wide(first_channel)) * count;
        write_if((row < p_["parts"]) & (first_channel + channel < p_["channels"]),
                 offset_by(p_[name], place + wide(item)), total);
      });
    };
    store("w_parts", 0, spec_.taps);
    if (spec_.bias.present) store("bias_parts", spec_.taps, 1);
  }

  const ConvGradientSpec& spec_;
  int across_ = spec_.config.across, down_ = kConvThreads / across_;
  int earlier_ = round_up(before_, spec_.x.memory.inner == 0 ? spec_.x.memory.width : 1);
  Part dout_, x_, dx_;  // of the strip's row of the batch
  Patch filter_;
  Patch sums_;  // of each tap, and then of the bias
};

void check_gradient_tile(const ConvConfig& config, int64_t taps) {
  check_conv_config(config);
  check_range("taps", taps, 1, kMostTaps);
  if (config.channels * (taps + 1) > kMostSums)
    fail("channels={} is too many for {} taps.", config.channels, taps);
}

ir::KernelDef build_conv_gradient(const Settings& settings, const Target& target) {
  const auto spec = settings.as<ConvGradientSpec>();
  const ConvConfig& config = spec.config;
  check_gradient_tile(config, spec.taps);
  if (!spec.dout.present || !spec.x.present || !spec.w.present || !spec.dx.present)
    fail("the kernel needs dout, x, w and dx.");
  check_conv_tensor("dout", spec.dout, config.tokens, config);
  check_conv_tensor("x", spec.x, config.tokens, config);
  check_conv_tensor("dx", spec.dx, config.tokens, config);
  check_conv_tensor("w", spec.w, spec.taps * config.channels, config);
  check_conv_tensor("bias", spec.bias, 1, config);
  if (spec.cu_seqlens.present) require_index("cu_seqlens", spec.cu_seqlens.dtype);
  Builder b(
      format("causal_conv1d_backward_{}_{}x{}", name(spec.x.dtype), config.tokens, config.channels),
      &target);
  b.definition().block_size = kConvThreads;
  // Such a tile fits in 128 registers, but a compiler that is not told so takes more.
  // Only ptxas finds room there for the bounds of packed sequences too.
  const bool fits = !spec.cu_seqlens.present || target.has(Feature::Wgmma);
  if (fits && config.tokens * config.channels <= 16 && spec.taps <= 4) b.definition().min_waves = 4;
  ConvGradientKernel(b, spec).build();
  return std::move(b).finish();
}

const Family& conv_gradient_family() {
  static const Family family{"causal_conv1d_backward", build_conv_gradient};
  return family;
}

void check_conv_gradient(Call& call) {
  check_conv_inputs(call, false);
  require_float("dout", call["dout"].dtype);
  require_shape(call, "dout", call["x"].shape);
  call.output("dx", call["x"].dtype, call["x"].shape);
  for (const auto& [port, of] : {std::pair("dw", "w"), {"dbias", "bias"}}) {
    if (call.has(of) && !call.get<bool>("frozen"))
      require_float(port, call.output(port, call[of].dtype, call[of].shape, false).dtype);
    else if (call.has(port))
      fail("{} is given, but {} is {}.", port, of, call.has(of) ? "frozen" : "not");
  }
}

ConvGradientConfig usual_gradient_config(const Call& call, const Machine& machine) {
  const TensorArg x = by_tokens(call, "x");
  const int down = runs_along_tokens(x) + runs_along_tokens(by_tokens(call, "dout")) +
                   runs_along_tokens(by_tokens(call, "dx"));
  // Where all runs lie along the tokens, neighbouring threads must have neighbouring tiles.
  ConvGradientConfig config{{down > 0 ? 16 : 8, 2, 32}};
  if (down == 3) config = {{16, 1, 4}, 2};
  if (x.size(2) % 2 != 0 || call["w"].size(1) > 8) config.tile.channels = 1;
  fit_across(config.tile, x);
  // A long strip saves halos, as long as there are enough threads to fill the GPU.
  const int64_t tiles = x.elements() / (int64_t{config.tile.tokens} * config.tile.channels);
  const int64_t most = tiles / (int64_t{3} * kConvThreads * machine.compute_units);
  while (config.strip > std::max<int64_t>(most, 1)) config.strip /= 2;
  return config;
}

std::vector<Candidate> conv_gradient_candidates(const Call& call, const Machine& machine) {
  std::vector<Candidate> all;
  // The estimate cannot tell them apart, so the usual one stays first.
  for (ConvGradientConfig config = usual_gradient_config(call, machine); config.tile.channels > 0;
       config.tile.channels /= 2)
    all.push_back({Settings::of(config, 5), {streaming(3 * call["x"].size_in_bytes())}});
  return all;
}

void plan_conv_gradient(const Call& call, const Settings& settings, Planner& planner) {
  const auto config = settings.as(usual_gradient_config(call, planner.machine));
  const TensorArg x = by_tokens(call, "x");
  const int64_t channels = x.size(2), taps = call["w"].size(1);
  check_gradient_tile(config.tile, taps);
  check_range("strip", config.strip, 1, 1024);
  check_range("workgroups", config.workgroups, 1, 1024);
  if (channels % config.tile.channels != 0)
    fail("channels={} must divide the {} channels of x.", config.tile.channels, channels);

  const int64_t strip = int64_t{config.strip} * config.tile.tokens;
  const int64_t strips_in_row = ceil_div(x.size(1), strip), strips = x.size(0) * strips_in_row;
  if (strips > 1 << 30) fail("x has too many tokens. Split the call.");
  const int64_t columns = ceil_div<int64_t>(channels / config.tile.channels, config.tile.across);
  const int64_t rows = ceil_div<int64_t>(strips, kConvThreads / config.tile.across);
  const int64_t rounds =
      ceil_div(rows * columns, int64_t{config.workgroups} * planner.machine.compute_units);
  const int64_t parts = ceil_div(rows, std::max<int64_t>(rounds, 1));

  ConvGradientSpec spec{config.tile, static_cast<int>(taps), activation_of(call),
                        call.get<bool>("frozen")};
  NamedArguments arguments;
  arguments.set("tokens", x.size(1)).set("channels", channels).set("parts", parts);
  arguments.set("sequences", count_sequences(call)).set("columns", columns);
  arguments.set("strip", strip).set("strips", strips).set("strips_in_row", strips_in_row);
  for (const auto& [port, form] : tensors_of(spec)) {
    if (!call.has(port)) continue;
    const TensorArg tensor = form == &spec.cu_seqlens ? call[port] : by_tokens(call, port);
    *form = {true, tensor.dtype};
    if (form == &spec.w || form == &spec.bias)
      form->memory = whole_form(tensor, config.tile.channels);
    else if (form != &spec.cu_seqlens)
      form->memory = tile_form(tensor, config.tile);
    arguments.set(std::string(port), tensor);
  }
  TensorArg w_parts, bias_parts;
  if (call.has("dw")) w_parts = planner.workspace(DType::F32, {parts, channels, taps});
  if (call.has("dbias")) bias_parts = planner.workspace(DType::F32, {parts, channels});
  arguments.set("w_parts", w_parts).set("bias_parts", bias_parts);
  if (parts > 0)
    planner.add({&conv_gradient_family(),
                 Settings::of(spec),
                 {.grid = linear_grid(parts * columns),
                  .block = {kConvThreads},
                  .arguments = gradient_signature(spec).pack(arguments)}});
  if (call.has("dw")) add_sum_of_parts(planner, w_parts, call["dw"]);
  if (call.has("dbias")) add_sum_of_parts(planner, bias_parts, call["dbias"]);
}

}  // namespace
}  // namespace rocke::causal

namespace rocke {

Operation causal_conv1d_backward_operation() {
  return {.name = "causal_conv1d_backward",
          .ports = {{"dout"},
                    {"x"},
                    {"w"},
                    {.name = "bias", .optional = true},
                    {.name = "cu_seqlens", .optional = true},
                    {"dx", Port::Role::Output},
                    {"dw", Port::Role::Output, true},
                    {"dbias", Port::Role::Output, true}},
          .options = {{"activation", OptionKind::Text}, {"frozen", OptionKind::Flag}},
          .check = causal::check_conv_gradient,
          .candidates = causal::conv_gradient_candidates,
          .plan = causal::plan_conv_gradient,
          .flops =
              [](const Call& call) {
                return 4 * static_cast<double>(call["x"].elements() * call["w"].size(1));
              },
          .families = {&causal::conv_gradient_family()},
          .samples = {"dout=bf16[300,512] x=bf16[300,512] w=bf16[512,4] bias=f32[512] "
                      "cu_seqlens=i32[6] activation=silu"}};
}

}  // namespace rocke
