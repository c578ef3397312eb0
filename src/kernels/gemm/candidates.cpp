#include "kernels/gemm/candidates.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include "kernels/gemm/decoding.h"
#include "kernels/gemm/invariance.h"
#include "kernels/gemm/ragged.h"
#include "kernels/gemm/sliced.h"
#include "kernels/gemm/streamed.h"
#include "kernels/gemm/trial.h"
#include "support/error.h"
#include "support/numbers.h"

namespace rocke {
namespace {

using namespace tile;

// Tries every row on a problem, in each way to copy its operands and to split K. That is thousands,
// so it keeps only a time for each, and makes candidates of the best and of the usual rows.
class Search {
 public:
  Search(const GemmProblem& problem, const Machine& machine, int split_k)
      : problem_(problem), machine_(machine), split_k_(problem.invariant ? 1 : split_k) {
    if (problem.invariant) order_.emplace(problem, machine.target);
  }

  const PreparedGemm& prepared(const GemmChoice& choice) {
    const GemmConfig& config = choice.loop;
    const bool tma = config.pipeline.engine == CopyEngine::Tma;
    // All that repack_operands looks at in a choice that has a main loop.
    const std::array key = {choice.swap,
                            choice.repack,
                            choice.repack_scales,
                            tma,
                            config.atom[0] == 64,
                            tma && config.tile[0] % 16 == 0,
                            tma && config.tile[1] % (problem_.gated ? 32 : 16) == 0};
    return prepared_.try_emplace(key, problem_, choice, machine_.target).first->second;
  }

  std::string_view obstacle(const GemmRow& row, const GemmChoice& choice) {
    return GemmTrial(prepared(choice), row, machine_).obstacle(choice);
  }

  void add(const GemmRow& row, bool repack) {
    const bool reads_lds = row.config.atom[0] == 64;
    for (const bool swap : {false, true}) {
      // wgmma has 64 rows but any number of columns, and so fits a short M better turned.
      if (swap && !(reads_lds && problem_.can_swap())) break;
      GemmChoice choice{.loop = row.config,
                        .split_k = std::max(split_k_, 1),
                        .repack = repack,
                        .swap = swap,
                        .joined = !problem_.more.empty() || !problem_.below.empty()};
      if (problem_.pass != GemmPass::Inference) fit_to_pass(choice.loop);
      if (reads_lds && sustained_) widen_band(choice);
      if ((row.fitted || swap) && is_wasteful(choice)) continue;
      add_splits(row, choice);
      choice.repack_scales = true;
      if (scales_can_move_) add_splits(row, choice);
    }
  }

  std::vector<Candidate> candidates() {
    constexpr size_t kBest = 32;
    const auto last = tried_.begin() + static_cast<ptrdiff_t>(std::min(kBest, tried_.size()));
    std::ranges::partial_sort(
        tried_, last, {}, [](const Tried& each) { return std::pair(each.seconds, each.number); });
    std::vector<Candidate> all;
    for (auto each = tried_.begin(); each != tried_.end(); ++each) {
      if (!each->usual && (each >= last || std::isinf(each->seconds))) continue;
      const GemmTrial trial(prepared(each->choice), *each->row, machine_);
      Candidate& made = all.emplace_back(
          Candidate{Settings::of(each->choice, 4), {}, std::string(trial.obstacle(each->choice))});
      trial.find_work(each->choice, made.work);
      made.settled = sustained_;
    }
    return all;
  }

 private:
  struct Tried {
    const GemmRow* row;
    GemmChoice choice;
    double seconds;
    size_t number;
    bool usual;
  };

  // If L2 keeps all of one operand, the other need be read only once.
  void widen_band(GemmChoice& choice) const {
    constexpr int64_t kKept = 16 << 20, kWidest = 32;
    const int64_t rows = choice.swap ? problem_.n() : problem_.m();
    GemmConfig& config = choice.loop;
    const int64_t tiles = ceil_div<int64_t>(rows, config.tile[0] * config.pipeline.cluster);
    if (rows * problem_.k * 2 <= kKept && tiles > config.order.band && tiles <= kWidest)
      config.order.band = kWidest;
  }

  void fit_to_pass(GemmConfig& config) const {
    const bool backward = problem_.pass == GemmPass::Backward;
    // Of a pass's many accesses, only the forward stores of MFMA are as quick without LDS.
    if (config.pipeline.engine != CopyEngine::Tma &&
        (backward || !machine_.target.has(Feature::Mfma)))
      config.store = StorePath::Shuffle;
    if (!backward || config.atom[0] != 64) return;
    // Stages make room for four full buffers of each wave, as long as four stages are left. Beyond
    // that they make room only for the three narrowest.
    const auto [m, n, k] = config.tile;
    const auto fitting = [&, step = (m + n) * k * 2](int columns) {
      const int buffers = config.teams * config.waves[0] * 64 * columns * 2;
      return (machine_.target.lds_bytes - 2048 - buffers) / step;
    };
    const int most = std::max(fitting(4 * std::gcd(n, 64)), std::min(fitting(3 * 16), 4));
    config.pipeline.stages = std::min(config.pipeline.stages, most);
    config.waves_load = true;
  }

  // Whether a tile a third smaller would cover an axis in as many.
  bool is_wasteful(const GemmChoice& choice) const {
    const std::array sizes = {problem_.m(), problem_.n()};
    for (const int axis : {0, 1}) {
      const int side = choice.loop.tile[axis];
      const int smaller = std::max(side * 2 / 3, choice.loop.atom[0] == 64 && axis == 0 ? 64 : 16);
      const int64_t size = sizes[axis != choice.swap ? 1 : 0];
      if (smaller < side && ceil_div<int64_t>(size, smaller) <= ceil_div<int64_t>(size, side))
        return true;
    }
    return false;
  }

  // The row as it is, and with K split wherever its tiles leave compute units idle.
  void add_splits(const GemmRow& row, GemmChoice choice) {
    constexpr int kFewestSteps = 2;
    constexpr double kHopeless = 2;  // times the best so far
    if (order_ && !order_->obstacle(choice).empty()) return;
    const PreparedGemm& on = prepared(choice);
    // With one tile for each compute unit, a second team would be idle.
    if (row.config.teams > 1 && gemm_workgroups(on.problem, row.config) <= machine_.compute_units)
      return;
    const GemmTrial trial(on, row, machine_);
    const bool runs = trial.obstacle(choice).empty();
    const auto add = [&](bool usual) {
      if (runs) trial.find_work(choice, work_);
      const double seconds = runs ? estimate(work_, machine_).seconds : HUGE_VAL;
      least_ = std::min(least_, seconds);
      if (usual || seconds < kHopeless * least_)
        tried_.push_back({&row, choice, seconds, tried_.size(), usual});
      return seconds;
    };
    const auto add_both = [&] {
      for (const bool one : {false, true}) {
        choice.one_launch = one;
        // One workgroup would take too long over a large tile.
        const int sums = row.config.tile[0] * row.config.tile[1];
        if (!one || (row.config.atom[2] > 1 && sums <= 128 * 256)) add(false);
      }
    };
    const double whole = add(!row.fitted && !choice.swap && !choice.repack_scales);
    if (!runs || on.problem.group_sizes || on.problem.interleaved ||
        row.config.pipeline.cluster > 1 || row.config.teams > 1)
      return;
    if (split_k_ > 1) return add_both();
    const int64_t tiles = std::max<int64_t>(gemm_workgroups(on.problem, row.config), 1);
    const int64_t units = machine_.compute_units;
    const double fill = 1.0 * tiles / static_cast<double>(round_up(tiles, units));
    if (split_k_ == 1 || tiles > 8 * units || whole * fill > 1.5 * least_) return;
    const int64_t steps = ceil_div<int64_t>(on.problem.k, row.config.tile[2]);
    const int64_t most = std::min(steps / kFewestSteps, int64_t{64});
    int64_t before = 1;
    for (const int64_t wanted : {units / tiles / 2, units / tiles, 2 * units / tiles}) {
      if (std::min(wanted, most) <= before) continue;
      before = std::min(wanted, most);
      choice.split_k = static_cast<int>(before);
      add_both();
    }
    // These give a compute unit one workgroup, which only such schedules keep busy.
    const int64_t rest = tiles % units;
    if (row.config.pipeline.schedule < Schedule::PingPong || 2 * tiles <= units || rest == 0)
      return;
    choice.split_k = 1;
    for (const int64_t rounds : {1, 2}) {
      choice.split_last = static_cast<int>(std::min({rounds * units / rest, most, int64_t{8}}));
      if (tiles > units && choice.split_last > rounds && (rounds == 1 || 2 * rest > units))
        add_both();
    }
    if (rest * steps < 2 * kFewestSteps * units) return;
    choice.split_last = 1;
    choice.stream_k = true;
    add_both();
  }

  const GemmProblem& problem_;
  const Machine& machine_;
  const int split_k_;
  const bool scales_can_move_ =
      scale_repacking_for(problem_, 0) || scale_repacking_for(problem_, 1);
  // Such products run at the card's limit of power. The estimator's rates were measured there, but
  // the ranker learned from short runs.
  const bool sustained_ = machine_.target.has(Feature::Wgmma) && is_half(problem_.a.dtype) &&
                          problem_.a.dtype == problem_.b.dtype && !problem_.group_sizes &&
                          std::min(problem_.m(), problem_.n()) >= 512 &&
                          1.0 * problem_.m() * problem_.n() * problem_.k >= 4e10;
  std::optional<InvariantOrder> order_;
  std::map<std::array<bool, 7>, PreparedGemm> prepared_;
  std::vector<Tried> tried_;
  std::vector<Work> work_;
  double least_ = HUGE_VAL;
};

}  // namespace

std::vector<std::string> gemm_configs(const Target& target) {
  std::vector<std::string> configs;
  const auto rows = gemm_rows({}, target);
  for (const GemmRow& row : *rows)
    if (!row.fitted) configs.push_back(to_string(row.config));
  return configs;
}

std::vector<Candidate> tiled_candidates(const GemmProblem& problem, const Machine& machine,
                                        int split_k) {
  const Target& target = machine.target;
  const GemmKind given = kind_of(problem, compute_type(problem, target), target);
  const bool narrow = given.operand_bits > 0 && !given.micro;
  Search search(problem, machine, split_k);
  const auto as_given = gemm_rows(given, target);
  for (const GemmRow& row : *as_given)
    if (row.converts == narrow) search.add(row, false);

  // Widening an operand may also apply its scales, which leaves another kind of product.
  const PreparedGemm& probe = search.prepared({.loop = as_given->front().config, .repack = true});
  const auto repacked = gemm_rows(probe.kind, target);
  for (const GemmRow& row : *repacked) {
    const bool helps = row.tight && row.config.pipeline.engine != CopyEngine::Tma &&
                       !search.prepared({.loop = row.config, .repack = true}).copies.empty() &&
                       !search.obstacle(row, {row.config}).empty();
    if (narrow || helps) search.add(row, true);
  }
  return search.candidates();
}

std::vector<Candidate> gemm_candidates(const GemmProblem& problem, const Machine& machine,
                                       int split_k) {
  const Target& target = machine.target;
  std::vector<Candidate> all = tiled_candidates(problem, machine, split_k);
  std::ranges::move(decoding_candidates(problem, machine, split_k), std::back_inserter(all));
  if (split_k <= 1 && !problem.invariant && !problem.interleaved) {
    std::ranges::move(sliced_candidates(problem, machine), std::back_inserter(all));
    // Streaming more than 16 rows measured at best level with decoding for wgmma.
    if (problem.m() <= 16 || decoding_depth(problem, target) == 0)
      std::ranges::move(streamed_candidates(problem, machine), std::back_inserter(all));
  }
  std::ranges::move(ragged_candidates(problem, machine), std::back_inserter(all));
  return all;
}

std::pair<UniversalGemm, std::string> dispatch_universal_gemm(std::array<int64_t, 3> mnk,
                                                              DType dtype, const Target& target) {
  const auto [m, n, k] = mnk;
  if (std::min({m, n, k}) < 0)
    fail("gemm: M, N and K are {}, {} and {}; none may be negative.", m, n, k);
  if (dtype != DType::F16 && dtype != DType::BF16)
    fail("gemm: dtype must be fp16 or bf16, not {}.", name(dtype));
  const auto packed = [&](int64_t rows, int64_t columns) {
    return TensorArg{0, dtype, {rows, columns, 1, 1}, {columns, 1, 0, 0}};
  };
  const GemmProblem problem = GemmProblem{packed(m, k), packed(n, k), packed(m, n), k}.normalized();
  const Machine machine{target, target.compute_units};
  const auto rows = gemm_rows({}, target);
  const GemmRow* best = &rows->front();
  double least = HUGE_VAL;
  for (const GemmRow& row : *rows) {
    // rocKE's spec has no word for the other engines.
    const CopyEngine engine = row.config.pipeline.engine;
    if (row.fitted || (engine != CopyEngine::Registers && engine != CopyEngine::Direct)) continue;
    // Nor does its kernel pad a tile to whole loads by all threads.
    const auto [rows_of_a, columns, depth] = row.config.tile;
    const int threads = row.config.waves[0] * row.config.waves[1] * target.wave_size;
    if (engine == CopyEngine::Direct && rows_of_a * depth * 2 % (threads * kChunkBytes) != 0)
      continue;
    const GemmChoice choice{row.config};
    const PreparedGemm prepared(problem, choice, target);
    const GemmTrial trial(prepared, row, machine);
    std::vector<Work> work;
    trial.find_work(choice, work);
    const double seconds = estimate(work, machine).seconds;
    if (!trial.obstacle(choice).empty() || seconds >= least) continue;
    best = &row;
    least = seconds;
  }
  return {as_universal_gemm(best->config, dtype, target),
          format("{} has the least modelled time for {}x{}x{} on {} with {} compute units",
                 to_string(best->config), m, n, k, target.name, target.compute_units)};
}

}  // namespace rocke
