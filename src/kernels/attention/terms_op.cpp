// The op attention_bias_backward: its checks, its candidates and its launches. See terms.h.
#include <algorithm>
#include <cmath>

#include "kernels/attention/backward.h"
#include "kernels/attention/bias_ring.h"
#include "kernels/attention/op.h"
#include "kernels/attention/terms.h"
#include "kernels/common/alignment.h"
#include "kernels/common/memo.h"
#include "support/error.h"
#include "support/numbers.h"

namespace rocke {
namespace attention {
namespace {

template <auto Build>
ir::KernelDef build_from_terms(const Settings& spec, const Target& target) {
  return Build(spec.as<TermSpec>(), target);
}

const Family& terms_family() {
  static const Family family{"attention_terms", build_from_terms<build_terms>};
  return family;
}

const Family& sinks_family() {
  static const Family family{"attention_sinks", build_from_terms<build_sink_terms>};
  return family;
}

struct TermProblem {
  explicit TermProblem(Call& call) : p(read_call(call, Kind::Terms)) {
    const auto of = call.get<std::string>("of", "bias");
    if (of != "bias" && of != "alibi_slopes" && of != "sinks")
      fail("of is {}, but must be bias, alibi_slopes or sinks.", in_quotes(of));
    term = of == "bias" ? Role::Bias : of == "sinks" ? Role::Sinks : Role::Slopes;
    if (!call.has(of)) fail("the gradient of {0} is asked for, but there is no {0}.", of);
    require_float(of, call[of].dtype);
    gradient = call.output("gradient", call[of].dtype, call[of].shape);
    for (int i = 0; term != Role::Bias && i < 2; ++i) gradient = with_axis(gradient, -1);
    while (gradient.rank() < 4) gradient = with_axis(gradient, 0);
    check_range("a side of the bias", std::max(gradient.size(2), gradient.size(3)), 0, kMaxLength);
  }

  bool sums(int axis) const { return gradient.size(axis) == 1; }
  // Along the sequences, the heads, the queries and the keys.
  std::array<int64_t, 4> jobs_by_axis(const Config& config) const {
    return {gradient.size(0), gradient.size(1), ceil_div<int64_t>(gradient.size(2), config.tile[0]),
            ceil_div<int64_t>(sums(3) ? p.length_k : gradient.size(3), config.tile[1])};
  }
  double jobs(const Config& config) const {
    double all = config.splits;
    for (const int64_t each : jobs_by_axis(config)) all *= static_cast<double>(each);
    return all;
  }
  // The most in one feed, with no splits.
  double steps(const Config& config) const {
    const int64_t lanes =
        (sums(0) && !p.has(Role::StartsQ) ? p.batch : 1) * (sums(1) ? p.heads : 1);
    return static_cast<double>(lanes) *
           static_cast<double>(sums(2) ? ceil_div<int64_t>(p.length_q, config.tile[0]) : 1);
  }

  Problem p;
  Role term;
  TensorArg gradient;  // [sequence, head, query, key]
};

// With their efficiencies. `ring` says whether the bias can have one.
std::vector<std::pair<double, Config>> term_configs(const Problem& p, bool ring,
                                                    const Target& target) {
  using tile::CopyEngine;
  const bool half = p[Role::Q].dtype != DType::F32;
  const auto all_rows = [&](auto holds) {
    return std::ranges::all_of(std::array{Role::Q, Role::K, Role::V, Role::Dout},
                               [&](Role role) { return holds(p[role]); });
  };
  const bool aligned = all_rows([](const TensorArg& x) { return line_alignment(x, 3) == 16; });
  std::vector<std::pair<double, Config>> all;
  if (target.has(Feature::Wgmma) && half && !p.has(Role::StartsQ) &&
      all_rows([](const TensorArg& x) { return fits_tma(x, -1) && form_of(x, 2, 3).width >= 8; }))
    for (const int height : {128, 64})
      all.push_back({height == 128 ? 0.5 : 0.35,
                     {.tile = {height, 64},
                      .atom = 64,
                      .pipeline = {tile::Schedule::Specialized, CopyEngine::Tma},
                      .in_lds = true,
                      .persistent = true,
                      .bias_ring = ring}});
  const CopyEngine engine =
      target.has(Feature::Ptx) && aligned ? CopyEngine::Async : CopyEngine::Registers;
  // Its rows of q and dout take a lane's registers, on their way to LDS or to the products.
  const int row = (p.dims[0] + p.dims[1]) * bytes(p[Role::Q].dtype);
  if (row <= 256 || engine == CopyEngine::Async)
    all.push_back(
        {0.25, {.tile = {64, half ? 64 : 32}, .pipeline = {.engine = engine}, .in_lds = true}});
  all.push_back({0.15, {.tile = {64, 32}, .pipeline = {.engine = engine, .stages = 1}}});
  all.push_back({0.1, {.tile = {64, 16}, .pipeline = {.engine = engine, .stages = 1}}});
  return all;
}

std::vector<Candidate> term_candidates(const Call& given, const Machine& machine) {
  using enum Role;
  Call call = given;
  const TermProblem t(call);
  const Problem& p = t.p;
  const Work stats = streaming(bytes_of(p, {Out, Dout}));
  if (t.term == Sinks) return {{.work = {stats, streaming(bytes_of(p, {Lse}))}}};
  std::vector<Candidate> all;
  for (auto [efficiency, config] :
       term_configs(p, t.term == Bias && suits_bias_ring(p), machine.target)) {
    const Spec spec = p.spec(config);
    const auto [height, width] = config.tile;
    const int depth = spec.padded(p.dims[0]) + spec.padded(p.dims[1]);
    const int stage = ((config.in_lds ? height : 0) + width) * depth * bytes(p[Q].dtype);
    const int lds = stage * config.pipeline.stages + bias_ring_bytes(spec) + 4096;
    const int together = config.persistent ? 1 : std::clamp(machine.target.lds_bytes / lds, 1, 3);
    const double scores = static_cast<double>(p.batch * p.heads) *
                          std::ceil(p.mean_queries() / height) * std::ceil(p.mean_keys() / width);
    const double filling = machine.compute_units * together / std::max(t.jobs(config), 1.0);
    int before = 0;
    for (const double rounds : {0, 1, 4}) {
      config.splits = static_cast<int>(
          std::clamp<double>(std::min(rounds * filling, t.steps(config) / 2), 1, kMaxSplits));
      if (std::exchange(before, config.splits) == config.splits) continue;
      const double jobs = std::max(t.jobs(config), 1.0);
      std::vector<Work> work = {
          stats,
          {.bytes = bytes_of(p, {Q, K, V, Dout, Bias}) + t.gradient.size_in_bytes(),
           .workgroups = jobs,
           .occupancy = 1.0 * together,
           .steps = std::ceil(scores / jobs),
           .step = {1.0 * height * width * depth, 12.0 * height * width, 1.0 * stage},
           .efficiency = efficiency,
           .stages = 1.0 * config.pipeline.stages,
           .round_trips = 3}};
      if (config.splits > 1 || t.sums(3))
        work.push_back(streaming(8.0 * config.splits * static_cast<double>(t.gradient.elements())));
      all.push_back(
          {Settings::of(config, 1), std::move(work),
           lds > machine.target.lds_bytes ? format("it needs {} bytes of LDS", lds) : ""});
    }
  }
  return all;
}

class TermPlanner {
 public:
  TermPlanner(Call call, const Config& config, Planner& planner)
      : t_(call), config_(config), planner_(planner) {}

  void plan() {
    using enum Role;
    Problem& p = t_.p;
    check_spec({.config = config_, .dims = p.dims}, planner_.machine.target, {});
    if (t_.steps(config_) > INT32_MAX) fail("an element has too many terms. Split the batch.");
    const TensorArg whole = with_axis(t_.gradient, 0);
    Extents shape = whole.shape;
    const bool sinks = t_.term == Sinks;
    const bool empty = p.batch * p.heads == 0 || p.length_q == 0 || (!sinks && p.length_k == 0);
    // All heads may have one sink.
    if (sinks) shape[2] = p.heads;
    shape[0] = empty   ? 0
               : sinks ? p[Q].size(0)
                       : config_.splits * (t_.sums(3) ? t_.jobs_by_axis(config_)[3] : 1);
    parts_ = shape == whole.shape ? whole : planner_.workspace(DType::F32, shape);
    if (!empty) {
      add_statistics(p, planner_, config_);
      sinks ? add_sinks() : add_terms();
    }
    if (shape == whole.shape) return;
    Call sum(operation("reduce"));
    sum.set("x", parts_);
    sum.set("out", whole);
    sum.set_option("function", std::string("sum"));
    sum.set_option("axis", shape[2] == whole.size(2) ? Extents{0} : Extents{0, 2});
    sum.set_option("keepdims", true);
    planner_.run(sum);
  }

 private:
  void add_sinks() {
    Problem rows = t_.p.only({Role::Lse, Role::Stats, Role::Sinks, Role::StartsQ, Role::StartsK});
    rows.dropout = t_.p.dropout;
    TermSpec spec{rows.spec({})};
    spec.dims = {1, 1};
    add(sinks_family(), rows, spec, {1, rows.heads, 1, 1},
        static_cast<double>(parts_.size(0) * rows.heads), {.block_size = kSinkThreads});
  }

  void add_terms() {
    static Memo<Pass> passes;
    const Target& target = planner_.machine.target;
    Problem& p = t_.p;
    for (const Role role : {Role::Out, Role::Lse, Role::Dlse, Role::Sinks}) p.tensors[role].reset();
    align_bias(p, config_, planner_);
    p.splits = config_.splits;
    TermSpec spec{p.spec(config_), t_.term == Role::Slopes, t_.sums(2), t_.sums(3)};
    const auto pass = passes.get(spec_text(spec), target, [&] { return terms_pass(spec, target); });
    add(terms_family(), p, spec, t_.jobs_by_axis(config_), t_.jobs(config_), *pass);
  }

  void add(const Family& family, const Problem& p, TermSpec spec, std::array<int64_t, 4> own,
           double jobs, const Pass& pass) {
    const TensorArg gradient = with_pitch(parts_, 3, 4);
    spec.gradient = {true, gradient.dtype, form_of(gradient, 3, 4)};
    LaunchPlan launch = plan_launch(p, spec, jobs, pass.block_size, pass.maps);
    for (Argument& each : term_signature(spec).pack({{"gradient", gradient},
                                                     {"own_sequences", own[0]},
                                                     {"own_heads", own[1]},
                                                     {"query_tiles", own[2]},
                                                     {"key_tiles", own[3]},
                                                     {"summed_sequences", t_.sums(0) ? p.batch : 1},
                                                     {"summed_heads", t_.sums(1) ? p.heads : 1},
                                                     {"jobs", static_cast<int64_t>(jobs)}}))
      launch.arguments.push_back(std::move(each));
    planner_.add({&family, Settings::of(spec), std::move(launch), spec.config.persistent});
  }

  TermProblem t_;
  Config config_;
  Planner& planner_;
  TensorArg parts_;  // [slot, sequence, head, query, key]
};

}  // namespace
}  // namespace attention

Operation attention_backward_operation();

Operation attention_bias_backward_operation() {
  using namespace attention;
  Operation op = attention_backward_operation();
  op.name = "attention_bias_backward";
  std::erase_if(op.ports, [](const Port& port) { return port.role == Port::Role::Output; });
  std::erase_if(op.options, [](const OptionInfo& each) { return each.name == "deterministic"; });
  op.ports.push_back({"gradient", Port::Role::Output});
  op.options.push_back({"of", OptionKind::Text});
  op.check = [](Call& call) { const TermProblem checked(call); };
  op.candidates = term_candidates;
  op.plan = [](const Call& call, const Settings& config, Planner& planner) {
    TermPlanner(call, config.as<Config>(), planner).plan();
  };
  op.flops = [](const Call& given) {
    Call call = given;
    const TermProblem t(call);
    return t.term == Role::Sinks ? 0 : 2 * visible_pairs(t.p) * (t.p.dims[0] + t.p.dims[1]);
  };
  op.families = {&terms_family(), &sinks_family(), backward_families().front()};
  const std::string rows =
      "dout=bf16[2,70,8,64] q=bf16[2,70,8,64] k=bf16[2,90,8,64] v=bf16[2,90,8,64] "
      "out=bf16[2,70,8,64] lse=f32[2,8,70] ";
  op.samples = {rows + "bias=bf16[1,8,70,90] dropout=0.1", rows + "sinks=f32[8] of=sinks"};
  return op;
}

}  // namespace rocke
