// The configurations of the backward pass, and the work of their launches.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "kernels/attention/backward.h"
#include "kernels/attention/bias_ring.h"
#include "kernels/attention/op.h"
#include "kernels/common/alignment.h"
#include "support/format.h"
#include "support/numbers.h"

namespace rocke::attention {
namespace {

using tile::CopyEngine;
using tile::Schedule;

struct BackwardRow {
  double efficiency;  // as in Work, at best
  Config config;
};

// Whether the woven pass over queries just fits twice on a SIMD. Narrower heads do so anyway.
bool can_pair(const Spec& spec, const Target& target) {
  return spec.padded(std::ranges::max(spec.dims)) == 128 &&
         std::min(spec.tensors[Role::K].memory.width, spec.tensors[Role::V].memory.width) == 8 &&
         (spec.dtype() == DType::BF16 || target.has(Feature::PackedConversions));
}

std::vector<BackwardRow> backward_rows(const Target& target, const Spec& spec) {
  const int widest = std::ranges::max(spec.dims);
  constexpr tile::PipelineOptions kOne{.stages = 1}, kRoles{Schedule::Specialized},
      kDirect{Schedule::Lockstep, CopyEngine::Direct};
  if (spec.dtype() == DType::F32)
    return {{0.05, {.tile = {64, 32}, .pipeline = kOne}},
            {0.04, {.tile = {64, 16}, .pipeline = kOne}},
            {0.03, {.tile = {64, 16}, .pipeline = kOne, .in_lds = true}},
            {0.02, {.tile = {32, 16}, .pipeline = kOne, .in_lds = true}},
            {0.01, {.tile = {16, 16}, .pipeline = kOne, .in_lds = true}}};
  std::vector<BackwardRow> rows;
  if (target.has(Feature::Wgmma)) {
    rows = {{0.88, {.tile = {128, 64}, .atom = 64, .pipeline = kRoles, .fused = true}},
            {0.88, {{128, 64}, 64, kRoles}},
            {0.63, {{128, 32}, 64, kRoles}},
            {0.88, {{64, 64}, 64, kRoles}}};
    const bool narrow = widest <= 64;
    const bool plain = !spec.softcap && !spec.has(Role::Bias) && !spec.has(Role::Slopes);
    const tile::PipelineOptions relay{
        .schedule = Schedule::Specialized, .stages = narrow ? 4 : 3, .alternate = narrow};
    if (widest <= kMostRelayDim)
      rows.push_back({0.88,
                      {.tile = {128, 64},
                       .atom = 64,
                       .pipeline = relay,
                       .hold = narrow && plain,
                       .fused = true}});
    if (narrow)
      rows.insert(rows.end(),
                  {{0.88, {{128, 128}, 64, kRoles}},
                   {0.88, {.tile = {64, 64}, .atom = 64, .pipeline = kRoles, .min_waves = 4}}});
  }
  if (target.has(Feature::Mfma))
    rows = {{target.has(Feature::MfmaDoubleDepth) ? 0.6 : 0.9,
             {.tile = {128, 32}, .atom = 32, .woven = true}},
            {0.45, {{128, 32}, 32, kOne}}};
  if (target.has(Feature::Mfma) && can_pair(spec, target))
    rows.push_back(
        {rows[0].efficiency, {.tile = {128, 32}, .atom = 32, .min_waves = 2, .woven = true}});
  if (target.has(Feature::DirectToLds16))
    rows.insert(rows.end(),
                {{0.42, {.tile = {128, 32}, .atom = 32, .pipeline = kDirect, .min_waves = 2}},
                 {0.38, {.tile = {128, 32}, .pipeline = kDirect}}});
  if (target.has(Feature::Amdgpu)) rows.push_back({0.26, {.tile = {128, 16}, .pipeline = kOne}});
  rows.insert(rows.end(),
              {{target.has(Feature::Wmma) ? 0.27 : 0.30, {.tile = {64, 32}, .pipeline = kOne}},
               {0.20, {.tile = {64, 16}, .pipeline = kOne}},
               {0.15, {.tile = {64, 16}, .pipeline = kOne, .in_lds = true}},
               {0.10, {.tile = {32, 16}, .pipeline = kOne, .in_lds = true}}});
  return rows;
}

// What a sweep takes, without the cost of planning it. Tiles are counted in elements.
struct SweepDemand {
  SweepDemand(const Spec& spec, const Target& target, const Sweep& sweep) {
    const Config& config = spec.config;
    const auto [height, width] = config.tile;
    const int threads = spec.threads(target);
    // Threads that the rows of a tile do not divide among hold copies.
    int held = 0;
    const auto stage = [&](int row) {
      const int along = std::gcd(row / 8, threads);
      held += width * row * bytes(spec.dtype()) / 4 / (along * std::gcd(width, threads / along));
      return width * row;
    };
    int depth = 0, passing = 0, early = 0, multiplied = 0;
    for (const int i : {0, 1}) {
      const int dim = spec.dims.at(i);
      const bool scored = i < sweep.score_products(), summed = sweep.sums.at(i);
      const int own = summed ? std::min(spec.part(dim), spec.multiplied(dim)) : 0;
      const bool shared = scored && spec.specialized() && sweep.parts(spec) == 1;
      depth += scored ? spec.padded(dim) : 0;
      columns += own;
      multiplied += own + (scored ? spec.multiplied(dim) : 0);
      if (scored) passing += stage(spec.padded(dim));
      if (summed && !shared) passing += stage(spec.part(dim));
      if (i == 1 && scored && spec.specialized() && !(summed && shared))
        early = width * spec.padded(dim);
    }
    if (config.fused) multiplied += spec.multiplied(spec.dims[0]);
    products = static_cast<double>(height) * width * multiplied;
    const int size = bytes(spec.dtype());
    step_bytes = size * passing;
    const bool in_lds = config.in_lds || spec.specialized();
    const int buffers = config.woven ? 1 : config.pipeline.stages;
    lds = size * (passing * buffers + (in_lds ? height * depth : 0) +
                  (config.fused ? std::max(buffers, 3) * height * width : 0)) +
          (spec.specialized() ? 2560 : 8 * width * buffers) + bias_ring_bytes(spec);
    if (lds > target.lds_bytes) lds -= 2 * early * (buffers - 1);

    const int repeats = target.has(Feature::WmmaRepeated) ? 2 : 1;
    const bool elaborate = (spec.has(Role::Bias) && !spec.bias_by_key && !config.bias_ring) ||
                           (spec.has(Role::Blocks) && !spec.specialized()) || spec.softcap;
    const int narrowest =
        std::min(spec.tensors[Role::K].memory.width, spec.tensors[Role::V].memory.width) * size / 2;
    const bool through_team =
        config.pipeline.engine == CopyEngine::Registers && !spec.specialized();
    const int staged = through_team ? held * threads * (narrowest == 1 ? 3 : 1) : 0;
    const int scores =
        height * width * (1 + sweep.score_products() + repeats + (elaborate ? 3 : 0)) / 2;
    const bool few_reads = width == 16 && !in_lds && target.has(Feature::Amdgpu);
    registers =
        (height * columns + scores + (in_lds ? 0 : height * depth * repeats * size / 4) + staged) /
            threads +
        (few_reads ? 16 : 32) +
        (in_lds && target.has(Feature::Wmma) ? std::max(depth - 320, 0) / 4 : 0) +
        (spec.specialized() ? 0 : 16 * repeats) + (config.woven ? 104 : 0);
    // The terms of f32 products, which LLVM also keeps for the rows that are in registers.
    if (size == 4)
      registers += 40 + (in_lds || !target.has(Feature::Wmma) ? 0 : depth * repeats / 2);
    // Each piece of a row that is not aligned has an address of its own.
    if (narrowest < 8)
      registers += narrowest == 1 && target.has(Feature::Mfma) ? columns * 5 / 8 : 8;
    // The widest rows take more if they do not divide evenly among the threads.
    if (target.has(Feature::Wmma) && depth > 384 && depth % 128 != 0) registers += in_lds ? 16 : 64;
    const int least = config.woven && sweep.side == Side::Keys ? 0 : config.min_waves;
    const int waves = std::max(least, ceil_div(threads / target.wave_size, target.simds));
    allowed = std::min(target.max_registers, target.registers / waves);
    if (config.woven && least > 1) registers = std::min(registers, allowed);
    const int fit = target.registers / registers * target.simds * target.wave_size / threads;
    resident = std::clamp(std::min(fit, target.lds_bytes / lds), 1, 16);
    if (!spec.specialized()) return;
    const bool alone = threads == 128 && config.min_waves == 0;
    allowed =
        alone ? target.max_registers : tile::register_shares(threads, config.pipeline.engine).team;
    resident = config.min_waves == 4 ? std::min(resident, 2) : 1;
  }

  int columns = 0;  // of its results
  int lds, registers, allowed;
  int resident;     // workgroups that share a compute unit
  int step_bytes;   // from memory
  double products;  // multiply-adds of one step
};

// One row on one problem.
class BackwardChoice {
 public:
  BackwardChoice(const Problem& problem, const Machine& machine, Spec spec, double efficiency)
      : p_(problem), machine_(machine), spec_(spec), efficiency_(efficiency) {
    // Whole gradients that fit, or else dk apart from dv, or else the most columns.
    for (const auto& [separate, part] : {std::pair{false, 0}, {true, 0}, {true, 128}, {true, 64}}) {
      spec_.config.separate = separate;
      spec_.config.part = part;
      sweeps_ = sweeps_of(spec_);
      if (spec_.config.fused) sweeps_.pop_back();
      demands_.clear();
      for (const Sweep& sweep : sweeps_) demands_.emplace_back(spec_, machine.target, sweep);
      const bool fits = std::ranges::all_of(demands_, [&](const SweepDemand& demand) {
        return demand.lds <= machine.target.lds_bytes && demand.registers <= demand.allowed;
      });
      if (fits || spec_.config.fused || (separate && (spec_.config.woven || spec_.specialized())))
        break;
    }
  }

  // Unsplit, and with the two best numbers of splits if the keys alone leave the GPU short of work.
  void add_to(std::vector<Candidate>& all) const {
    const std::string why = obstacle();
    std::vector<std::pair<double, int>> splits;
    const Jobs keys = jobs_of(0, 1);
    // A workgroup that has its unit alone also gains from splits that even out the last round.
    const double rounds = spec_.config.woven || spec_.specialized() ? 16 : 2;
    for (const int count : {2, 3, 4, 5, 6, 7, 8, 9, 12, 16})
      if (why.empty() && suits_heads(count) &&
          keys.count * count <= rounds * machine_.compute_units && 2 * count <= keys.longest)
        splits.emplace_back(estimate(work(count), machine_).seconds, count);
    std::ranges::sort(splits);
    splits.resize(std::min<size_t>(splits.size(), spec_.config.atom > 16 ? 2 : 1));
    splits.insert(splits.begin(), {0, 1});
    for (const auto& [seconds, count] : splits) {
      Config config = spec_.config;
      config.splits = count;
      all.push_back({Settings::of(config, 1), work(count), why});
    }
  }

 private:
  // The fused pass's splits take steps in turn, and so whole heads if the numbers allow it.
  bool suits_heads(int splits) const {
    return !spec_.config.fused || p_.group % splits == 0 ||
           splits % std::max<int64_t>(p_.group, 1) == 0;
  }

  std::string obstacle() const {
    using enum Role;
    const Config& config = spec_.config;
    if (config.fused && (spec_.padded(std::ranges::max(spec_.dims)) > 128 ||
                         spec_.padded(spec_.dims[0]) * config.tile[1] > 64 * 128))
      return "its tile does not suit the head size";
    for (const SweepDemand& demand : demands_)
      if (demand.lds > machine_.target.lds_bytes)
        return format("it needs {} bytes of LDS", demand.lds);
    // Wide tiles of single elements would spill.
    const bool wide = config.tile[1] > 16 && machine_.target.has(Feature::Mfma);
    const int piece = config.pipeline.engine != CopyEngine::Registers ? 8 : wide ? 2 : 1;
    for (const Role role : {Q, K, V, Dout}) {
      const tile::MemoryForm& form = spec_.tensors[role].memory;
      if (form.width < piece || (form.far && config.woven))
        return format("it needs rows in aligned pieces of {} elements", piece);
    }
    if (config.woven && (spec_.softcap || spec_.any_scale || p_.has(Bias) || p_.has(Slopes)))
      return "its logits are plain scores";
    if (config.woven && spec_.dims[0] <= 32) return "its heads are wider than 32";
    return "";
  }

  // The jobs of a sweep, and their steps.
  struct Jobs {
    double count, mean, longest;
  };

  Jobs jobs_of(size_t sweep, int splits) const {
    const bool keys = sweeps_[sweep].side == Side::Keys;
    const double height = spec_.config.tile[0], width = spec_.config.tile[1];
    const auto sequences = static_cast<double>(std::max<int64_t>(p_.batch, 1));
    const auto length = [&](bool of_keys) {
      const auto tokens = static_cast<double>(of_keys ? p_.length_k : p_.length_q);
      return std::max(p_.has(Role::StartsQ) ? tokens / sequences : tokens, 1.0);
    };
    const double own = length(keys), other = length(!keys);
    const double lines = sequences * static_cast<double>(std::max<int64_t>(p_.heads, 1));
    const double met = visible_pairs(p_) / lines / own;  // by a row
    const double all = std::ceil(other / width);
    const double mean = std::clamp((met + std::min(height, own) / 2) / width + 0.4, 1.0, all);
    const double longest =
        std::min(p_.left, p_.right) < kUnlimited && std::max(p_.left, p_.right) == kUnlimited
            ? std::min(all, 2 * mean)
            : mean;
    const double share = keys ? static_cast<double>(p_.group) / splits : 1;
    return {lines / share * std::ceil(own / height) * sweeps_[sweep].parts(spec_),
            std::max(mean * share, 1.0), std::ceil(longest * share)};
  }

  // A step's time, and that of a job's start and end, as the multiply-adds that would fill them.
  // Those for wgmma were measured, and the others modelled.
  std::array<double, 2> costs(const SweepDemand& demand, double sharers) const {
    const Config& config = spec_.config;
    const double height = config.tile[0], width = config.tile[1];
    if (!spec_.specialized()) {
      const int waves = spec_.threads(machine_.target) / machine_.target.wave_size;
      const double busy = std::min(1.0, sharers * waves / machine_.target.simds);
      // A second wave hides vector work where that takes longer than the products.
      const bool by_vector = config.woven && machine_.target.has(Feature::MfmaDoubleDepth);
      const double hidden = by_vector && sharers > 1 ? 1.12 : 1;
      return {demand.products / efficiency_ / busy / hidden,
              machine_.target.rates.products * 4.5e-6 / sharers + 60 * height * demand.columns};
    }
    // A group of waves waits for its products and then does its vector work. Another group hides
    // only a part of that.
    const double groups = height / 64 * sharers;
    const double chain = groups > 1 ? 0.7e6 + 13e3 * width + 0.77 * sharers * demand.products
                                    : 0.5e6 + 12e3 * width + demand.products;
    const double atomics = !config.fused
                               ? 0
                               : (relays(spec_) ? 1e3 : 12e3) * width +
                                     (config.ordered ? (relays(spec_) ? 0.25e6 : 0.35e6) : 0);
    const double start = config.persistent ? 3.0e6 : config.fused ? 7e6 : 5.4e6;
    return {
        std::max(chain / sharers, demand.products / efficiency_) * (config.persistent ? 1.04 : 1) +
            atomics,
        start / sharers + 300 * height * demand.columns};
  }

  // Of sweeps [first, end). It is stated as one workgroup for each place on the GPU, which takes as
  // many steps of the first sweep as the busiest place would.
  Work launch(size_t first, size_t end, int splits) const {
    using enum Role;
    const Config& config = spec_.config;
    const SweepDemand& lead = demands_[first];
    double count = 0,
           bytes = bytes_of(p_, {Q, K, V, Dout}) + (config.fused ? 4 * bytes_of(p_, {Dq}) : 0);
    int resident = lead.resident, spills = 0;
    for (size_t i = first; i < end; ++i) {
      const Sweep& sweep = sweeps_[i];
      count += jobs_of(i, splits).count;
      resident = std::min(resident, demands_[i].resident);
      spills = std::max(spills, demands_[i].registers - demands_[i].allowed);
      if (sweep.side == Side::Queries)
        bytes += bytes_of(p_, {Dq});
      else
        bytes += (sweep.sums[0] * bytes_of(p_, {Dk}) + sweep.sums[1] * bytes_of(p_, {Dv})) *
                 (splits > 1 ? 2 * splits : 1);
    }
    if (relays(spec_)) spills = 0;
    const double sharers = std::min<double>(std::ceil(count / machine_.compute_units), resident);
    const double places = std::min(count, sharers * machine_.compute_units);
    double total = 0, longest = 0, last = 0;
    for (size_t i = first; i < end; ++i) {
      const Jobs jobs = jobs_of(i, splits);
      const auto [step, ends] = costs(demands_[i], sharers);
      total += jobs.count * (last = jobs.mean * step + ends);
      longest = std::max(longest, jobs.longest * step + ends);
    }
    // Equal jobs end in whole rounds. Of unequal ones, the last are short.
    const bool equal = longest < 1.1 * total / count;
    const double rounds = config.woven ? std::ceil(count / places)
                                       : std::ceil(count / machine_.compute_units) / sharers;
    const double busiest = std::max(
        longest, equal ? rounds * total / count : total / places + (count > places ? last / 3 : 0));
    // At its power limit a GPU with idle units runs the others faster.
    const double idle = 1 - total / (busiest * sharers * machine_.compute_units);
    const double clock = config.woven ? 1 + 0.4 * std::min(idle, 0.5) : 1;
    // Under a sloped mask, the jobs of many KV heads are far apart, and their sums of dq miss L2.
    const bool misses = config.fused && std::min(p_.left, p_.right) < kUnlimited &&
                        p_.dims[0] > 64 && p_.group >= 4 * splits && p_.batch * p_.kv_heads >= 8;
    const double step = costs(lead, sharers)[0];
    const bool staged = config.pipeline.engine == CopyEngine::Registers && !config.woven;
    return {.bytes = bytes,
            .workgroups = places,
            .occupancy = sharers,
            .steps = busiest / step * (1 + spills / 16.0) * (misses ? 1.13 : 1),
            .step = {.products = lead.products, .bytes = 1.0 * lead.step_bytes},
            .efficiency = lead.products / step * clock,
            .stages = staged ? 1.0 : 2.0};
  }

  std::vector<Work> work(int splits) const {
    using enum Role;
    const Config& config = spec_.config;
    const double sums = config.fused ? 2 * bytes_of(p_, {Dq}) : 0;
    std::vector<Work> all = {streaming(bytes_of(p_, {Out, Dout}) + sums)};
    if (config.ordered) all.push_back(streaming(bytes_of(p_, {K, V})));
    if (config.together) all.push_back(launch(0, sweeps_.size(), splits));
    for (size_t i = 0; !config.together && i < sweeps_.size(); ++i)
      all.push_back(launch(i, i + 1, splits));
    const double parts = splits > 1 ? (2 * splits + 1) * bytes_of(p_, {Dk, Dv}) : 0;
    if (config.fused || splits > 1) all.push_back(streaming(1.5 * sums + parts));
    // More launches find nothing to redo.
    const bool half = spec_.dtype() == DType::F16;
    if (config.fused && (half || config.ordered)) all.push_back(streaming(0, half ? 2 : 1));
    return all;
  }

  const Problem& p_;
  const Machine& machine_;
  Spec spec_;
  double efficiency_;
  std::vector<Sweep> sweeps_;
  std::vector<SweepDemand> demands_;
};

}  // namespace

std::vector<Candidate> backward_candidates(const Problem& problem, const Machine& machine,
                                           bool deterministic) {
  using enum Role;
  const bool dense = !problem.has(StartsQ);
  const bool mapped = dense && std::ranges::all_of(std::array{Q, K, V, Dout}, [&](Role role) {
                        return fits_tma(problem[role], -1);
                      });
  Spec spec = problem.spec({});
  std::vector<Candidate> all;
  for (const auto& [efficiency, config] : backward_rows(machine.target, spec)) {
    spec.config = config;
    spec.config.band = machine.target.dies;
    const auto add = [&, own = efficiency](bool persistent, bool together) {
      spec.config.persistent = persistent;
      spec.config.together = together;
      BackwardChoice(problem, machine, spec, own).add_to(all);
    };
    if (!spec.specialized()) {
      add(false, false);
      continue;
    }
    spec.config.pipeline.engine = mapped ? CopyEngine::Tma : CopyEngine::Async;
    spec.config.bias_ring = mapped && suits_bias_ring(problem);
    if (spec.config.bias_ring && relays(spec)) continue;
    spec.config.ordered = config.fused && deterministic;
    if (config.fused && config.pipeline.stages > 2) {
      if (mapped && !problem.has(Blocks)) add(true, false);
      if (mapped) add(false, false);
      continue;
    }
    // Jobs whose lengths only the device knows are left to the hardware to deal out.
    // The fused pass is faster so too, by up to a third.
    add(mapped && !problem.has(Blocks) && !config.fused, false);
    if (dense && !config.fused) add(false, true);
  }
  return all;
}

}  // namespace rocke::attention
