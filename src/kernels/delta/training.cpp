// The op gated_delta_rule_backward, and the launches of the kernels of training.h.
#include "kernels/delta/training.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "kernels/common/access.h"
#include "kernels/common/checks.h"
#include "kernels/common/views.h"
#include "kernels/delta/rule.h"
#include "kernels/elementwise/copy.h"
#include "support/error.h"
#include "support/numbers.h"

namespace rocke {
namespace delta {
namespace {

struct TrainingConfig {
  int chunk = 64;  // or 0, to go a token at a time
  int waves = 4;
};

std::vector<Setting> settings_of(TrainingConfig& config) {
  return {{"chunk", config.chunk}, {"waves", config.waves}};
}

TrainingSpec training_spec(const Call& call, const TrainingConfig& config) {
  const bool backward = call.operation().name != "gated_delta_rule";
  const auto keys = static_cast<int>(call["k"].size(-1)),
             values = static_cast<int>(call["v"].size(-1));
  return {.dtype = call["q"].dtype,
          .g = call["g"].dtype,
          .beta = call["beta"].dtype,
          .keys = round_up(keys, kHeadGrain),
          .values = round_up(values, kHeadGrain),
          .padding = {round_up(keys, kHeadGrain) - keys, round_up(values, kHeadGrain) - values},
          .chunk = config.chunk,
          .waves = config.waves,
          .backward = backward,
          .packed = is_packed(call),
          .normalize = call.get<bool>("normalize"),
          .by_channel = gates_channels(call),
          .initial = call.has("initial_state"),
          .final = call.has(backward ? "dfinal_state" : "final_state")};
}

// It depends on nothing but the target and the heads, so that a sequence's bits do not depend on
// its batch. The longer chunk halves the states that are stored, but takes more LDS and registers.
int usual_chunk(const Call& call, const Target& target) {
  const bool fits = target.wave_size == 64 && call["k"].size(-1) <= 128;
  return target.has(Feature::Wgmma) || fits ? 64 : 32;
}

class TrainingPlanner {
 public:
  TrainingPlanner(const Call& call, const TrainingConfig& config, Planner& planner)
      : call_(call), planner_(planner), spec_(training_spec(call, config)) {}

  void plan() {
    const std::vector<const char*> outputs =
        spec_.backward ? std::vector{"dq", "dk", "dv", "dg", "dbeta"} : std::vector{"out"};
    // Tokens of no sequence get zeros. Going backward, delta_finish sees to that.
    for (const char* port : outputs)
      if (count_ == 0 || values_ == 0 || (spec_.packed && !spec_.backward))
        add_clear(planner_, call_[port]);
    if (count_ * heads_ * values_ == 0) return;
    set_inputs();
    for (const char* port : outputs) {
      const TensorArg place = results_.place_of(call_[port]);
      if (spec_.packed && !spec_.backward && !is_dense(call_[port])) add_clear(planner_, place);
      set_tokens(port, place);
    }
    if (spec_.backward && spec_.initial) {
      const TensorArg& result = call_["dinitial_state"];
      dinitial_ = result.dtype == DType::F32 ? results_.place_of(result)
                                             : planner_.workspace(DType::F32, result.shape);
      arguments_.set("dinitial", *dinitial_);
    }
    if (!spec_.backward && spec_.final)
      arguments_.set("final", results_.place_of(call_["final_state"]));

    // The chunks' workspace is done with by the time that the tokens need theirs.
    uint64_t most = 0;
    if (spec_.chunk > 0 && tokens_ > 0) {
      const TensorArg status = planner_.workspace(DType::I32, {count_, key_heads_, kStatusWords});
      planner_.zero(status);
      arguments_.set("status", status);
      const uint64_t mark = planner_.workspace_bytes;
      by_chunks();
      most = std::exchange(planner_.workspace_bytes, mark);
      spec_.guarded = true;
    }
    spec_.chunk = 0;
    spec_.waves = TrainingSpec().waves;
    by_tokens();
    planner_.workspace_bytes = std::max(planner_.workspace_bytes, most);
    results_.deliver();
    if (dinitial_ && call_["dinitial_state"].dtype != DType::F32)
      add_copy(planner_, *dinitial_, call_["dinitial_state"]);
  }

 private:
  // As [batch, tokens, heads, dim].
  void set_tokens(const char* name, TensorArg tensor) {
    if (spec_.packed) tensor = with_axis(tensor, 0);
    if (tensor.rank() == 3) tensor = with_axis(tensor, 3);
    arguments_.set(name, with_pitch(tensor, 1, -1));
  }

  void set_inputs() {
    for (const char* port : {"q", "k", "v", "g", "beta", "dout"}) {
      if (!spec_.backward && port[0] == 'd') continue;
      const TensorArg& given = call_[port];
      const bool as_it_is =
          given.rank() < call_["v"].rank() || (has_near_rows(given) && fits_tma(given, -1));
      set_tokens(port, as_it_is ? given : densified(planner_, given));
    }
    arguments_.set("sequences", count_).set("tokens", tokens_).set("places", int64_t{0});
    arguments_.set("heads", heads_).set("group", heads_ / key_heads_).set("key_heads", key_heads_);
    arguments_.set("scale", scale_of(call_));
    arguments_.set("slices", int64_t{1}).set("terms", keys_);
    // A start beyond the range of int32 must stay past the tensors, and not wrap into them.
    if (spec_.packed)
      arguments_.set("starts", dense_as(planner_, call_["cu_seqlens"], DType::I32, true));
    if (spec_.initial) {
      TensorArg initial = call_["initial_state"];
      // It may be final_state itself, and what is flagged starts from it again.
      if (!spec_.backward && spec_.final) {
        initial = planner_.workspace(DType::F32, initial.shape);
        add_copy(planner_, call_["initial_state"], initial);
      }
      arguments_.set("initial", dense_as(planner_, initial, DType::F32));
    }
    if (spec_.backward && spec_.final)
      arguments_.set("dfinal", dense_as(planner_, call_["dfinal_state"], DType::F32));
  }

  void make_tokens(const char* name, DType dtype, int64_t heads, int64_t dim) {
    const int64_t batch = spec_.packed ? 1 : count_;
    arguments_.set(name, planner_.workspace(dtype, {batch, tokens_, heads, dim}));
  }

  void make_parts(int64_t heads, int64_t terms) {
    for (const char* name : {"dq_parts", "dk_parts"}) make_tokens(name, DType::F32, heads, keys_);
    make_tokens("dg_parts", DType::F32, heads_, terms);
    arguments_.set("terms", terms);
  }

  void launch(const Family& family, const Shaped& shape, int64_t workgroups, bool auxiliary) {
    planner_.add({.family = &family,
                  .spec = Settings::of(spec_),
                  .launch = {.grid = linear_grid(workgroups),
                             .block = {static_cast<uint32_t>(shape.threads)},
                             .arguments = shape.signature.pack(arguments_)},
                  .auxiliary = auxiliary});
  }

  // Most often its workgroups have nothing to do if it is guarded, so they are then few.
  void launch_finish() {
    const int64_t wanted = int64_t{planner_.machine.compute_units} * (spec_.guarded ? 4 : 64);
    const int64_t slices =
        std::clamp<int64_t>(wanted / (count_ * key_heads_), 1, tokens_ / kFinishTokens + 1);
    arguments_.set("slices", slices);
    launch(finish_family(), tokens_shape(spec_), count_ * key_heads_ * slices, true);
  }

  void by_chunks() {
    const Target& target = planner_.machine.target;
    const int64_t size = spec_.chunk;
    const int64_t places =
        spec_.packed ? tokens_ / size + count_ : count_ * ceil_div(tokens_, size);
    const auto make_chunks = [&](const char* name, DType dtype, int64_t rows, int64_t columns) {
      arguments_.set(name, planner_.workspace(dtype, {heads_, places, rows, columns}));
    };
    arguments_.set("places", places);
    make_chunks("matrices", spec_.dtype, 2 * size, size);
    make_chunks("factors", DType::F32, kChunkRows, size);
    const bool copies = spec_.narrow() && spec_.normalize;
    const NamedArguments::Given q = arguments_["q"], k = arguments_["k"];
    if (copies)
      for (const char* name : {"q_unit", "k_unit"})
        make_tokens(name, spec_.dtype, key_heads_, keys_);
    launch(solve_family(), solve_shape(spec_, target), places * key_heads_, true);
    if (copies) arguments_.set("q", arguments_["q_unit"]).set("k", arguments_["k_unit"]);

    const int blocks = spec_.keys / key_block(spec_, target);
    if (spec_.backward) {
      for (const char* name : {"states", "dstates"}) make_chunks(name, spec_.dtype, values_, keys_);
      for (const char* name : {"errors", "dchanges"})
        make_tokens(name, spec_.dtype, heads_, values_);
      make_parts(blocks > 1 ? key_heads_ : 0, blocks > 1 ? blocks : 0);
      make_tokens("inverses", DType::F32, 0, 0);
    }
    launch(
        sweep_family(), sweep_shape(spec_, target),
        count_ * heads_ * ceil_div<int64_t>(values_, int64_t{spec_.waves} * kWaveValues) * ways(),
        spec_.backward);
    const int64_t jobs = places * key_heads_ * blocks;
    check_range("the number of chunks of all heads", jobs, 0, 1 << 30);
    if (spec_.backward)
      launch(
          gradients_family(), gradients_shape(spec_, target),
          target.has(Feature::Tma) ? std::min<int64_t>(jobs, planner_.machine.compute_units) : jobs,
          false);
    arguments_.set("q", q).set("k", k);
    if (spec_.backward && blocks > 1) launch_finish();
  }

  void by_tokens() {
    const auto workgroups = [&](int64_t lines, int length) {
      return count_ * heads_ * ceil_div<int64_t>(lines, token_lines(length));
    };
    if (spec_.backward) {
      for (const char* name : {"errors", "dchanges"})
        make_tokens(name, DType::F32, heads_, values_);
      make_tokens("inverses", DType::F32, heads_, 2);
      make_parts(heads_, keys_);
    }
    launch(columns_family(), tokens_shape(spec_), workgroups(values_, spec_.keys) * ways(), true);
    if (!spec_.backward) return;
    launch(rows_family(), tokens_shape(spec_), workgroups(keys_, spec_.values), spec_.guarded);
    launch_finish();
  }

  int ways() const { return spec_.backward ? 2 : 1; }

  const Call& call_;
  Planner& planner_;
  TrainingSpec spec_;
  DenseResults results_{planner_};
  NamedArguments arguments_;
  std::optional<TensorArg> dinitial_;
  int64_t count_ = sequence_count(call_), tokens_ = call_["v"].size(-3);
  int64_t heads_ = call_["v"].size(-2), key_heads_ = call_["k"].size(-2);
  int64_t keys_ = call_["k"].size(-1), values_ = call_["v"].size(-1);
};

void check_rule_backward(Call& call) {
  check_sequences(call);
  const TensorArg& v = call["v"];
  check_range("the size of a head of v", v.size(-1), 0, kMostTrainedValues);
  require_shape(call, "dout", v.shape);
  require_type("dout, like v,", call["dout"].dtype, {v.dtype});
  require_shape(call, "dfinal_state", state_shape(call, sequence_count(call)));
  if (call.has("dfinal_state")) require_float("dfinal_state", call["dfinal_state"].dtype);
  for (const std::string name : {"q", "k", "v", "g", "beta", "initial_state"}) {
    if (call.has(name))
      call.output("d" + name, call[name].dtype, call[name].shape);
    else if (call.has("d" + name))
      fail("there is no {0}, so it has no gradient. Leave out d{0}.", name);
  }
}

}  // namespace

bool has_training_chunks(const Call& call) {
  return call["q"].dtype != DType::F32 && !gates_channels(call) &&
         call["v"].size(-1) <= kMostTrainedValues;
}

// The sweep's workgroups have a compute unit each. Wider ones share the copies, and narrower ones
// are more.
std::vector<Candidate> training_candidates(const Call& call, const Machine& machine) {
  const double values = static_cast<double>(call["v"].elements());
  const auto keys = static_cast<double>(call["k"].size(-1));
  if (!has_training_chunks(call))
    return {{Settings::of(TrainingConfig{0}, 1), {streaming(values * (32 + keys), 3)}}};
  std::vector<Candidate> all;
  for (const int waves : {4, 8}) {
    const TrainingConfig config{usual_chunk(call, machine.target), waves};
    const TrainingSpec spec = training_spec(call, config);
    const double ways = spec.backward ? 2 : 1,
                 states = spec.backward ? 4 * values * keys / spec.chunk : 0;
    const double count = static_cast<double>(std::max<int64_t>(sequence_count(call), 1));
    const double length =
        static_cast<double>(call["q"].size(-3)) / (spec.packed ? std::sqrt(count) : 1);
    const Work sweep{.bytes = 6 * ways * values + states,
                     .workgroups = count * static_cast<double>(call["v"].size(-2)) * ways *
                                   ceil_div(spec.values, waves * kWaveValues),
                     .steps = length / spec.chunk,
                     .step = {.operations = (waves + 4) * spec.chunk * (keys + 64) * 1.6}};
    const bool large = spec.keys > 128, has_tma = machine.target.has(Feature::Tma);
    const bool crowded =
        has_tma ? large && waves == 8 : waves == 8 && spec.chunk == 64 && spec.keys > 64;
    all.push_back(
        {Settings::of(config, 2),
         {streaming(4 * values + (spec.backward ? 12 * values + states : 0), ways), sweep},
         crowded ? "its tiles do not fit in LDS" : ""});
  }
  return all;
}

void plan_training(const Call& call, const Settings& settings, Planner& planner) {
  const auto config = settings.as(TrainingConfig{usual_chunk(call, planner.machine.target)});
  if (config.chunk != 0 && !has_training_chunks(call))
    fail("float32 and gates by channel go a token at a time. Leave out config=.");
  if (call["v"].size(-1) > 0)
    checked_spec(Settings::of(training_spec(call, config)), planner.machine.target,
                 config.chunk != 0);
  TrainingPlanner(call, config, planner).plan();
}

}  // namespace delta

Operation gated_delta_rule_backward_operation() {
  using namespace delta;
  using enum OptionKind;
  constexpr auto kOutput = Port::Role::Output;
  std::vector<Port> ports = ports_with({{.name = "initial_state", .optional = true},
                                        {.name = "dfinal_state", .optional = true},
                                        {.name = "cu_seqlens", .optional = true},
                                        {"dq", kOutput},
                                        {"dk", kOutput},
                                        {"dv", kOutput},
                                        {"dg", kOutput},
                                        {"dbeta", kOutput},
                                        {"dinitial_state", kOutput, true}});
  ports.insert(ports.begin(), {"dout"});
  return {
      .name = "gated_delta_rule_backward",
      .ports = ports,
      .options = {{"scale", Real}, {"normalize", Flag}},
      .check = check_rule_backward,
      .candidates = training_candidates,
      .plan = plan_training,
      .flops = [](const Call& call) { return 2 * flops_of(call); },
      .families = {&solve_family(), &sweep_family(), &gradients_family(), &columns_family(),
                   &rows_family(), &finish_family()},
      .samples = {"dout=bf16[1,4096,32,128] q=bf16[1,4096,16,128] k=bf16[1,4096,16,128] "
                  "v=bf16[1,4096,32,128] g=f32[1,4096,32] beta=f32[1,4096,32] normalize=yes"},
  };
}

}  // namespace rocke
