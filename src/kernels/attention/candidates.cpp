#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "kernels/attention/balance.h"
#include "kernels/attention/families.h"
#include "kernels/attention/latent.h"
#include "kernels/attention/op.h"
#include "kernels/attention/results.h"
#include "kernels/common/alignment.h"
#include "support/format.h"
#include "support/numbers.h"

namespace rocke::attention {
namespace {

using tile::CopyEngine;
using tile::Schedule;

constexpr tile::PipelineOptions kSingle{.stages = 1}, kSpecialized{Schedule::Specialized},
    kAlternating{.schedule = Schedule::Specialized, .alternate = true};

struct Row {
  double efficiency;  // as in Work
  Config config;
};

// Every wave reads all of k and v from LDS, so a short tile is nearly as good as a tall one.
std::vector<Row> wmma_forward_rows(const Target& target) {
  std::vector<Row> rows = {{0.33, {{128, 32}}},
                           {0.29, {{64, 32}}},
                           {0.27, {{64, 16}}},
                           {0.26, {.tile = {64, 16}, .in_lds = true}},
                           {0.25, {.tile = {64, 16}, .pipeline = kSingle}},
                           {0.24, {.tile = {32, 16}, .pipeline = kSingle, .in_lds = true}},
                           {0.20, {.tile = {16, 32}, .pipeline = kSingle}}};
  if (target.has(Feature::WmmaRepeated))
    rows.insert(rows.end(), {{0.30, {{128, 16}}},
                             {0.28, {.tile = {128, 16}, .pipeline = kSingle, .in_lds = true}}});
  return rows;
}

std::vector<Row> forward_rows(const Target& target, int widest) {
  if (target.has(Feature::Wmma)) return wmma_forward_rows(target);
  std::vector<Row> rows;
  if (target.has(Feature::Wgmma))
    rows = {{0.86, {{128, 128}, 64, kAlternating}},
            {0.76, {{128, 64}, 64, kAlternating}},
            {0.62, {.tile = {64, 64}, .atom = 64, .pipeline = kSpecialized, .min_waves = 4}},
            {0.56, {{64, 64}, 64, {Schedule::Specialized, CopyEngine::Registers, 4}}},
            {0.52, {{64, 64}, 64, kSpecialized}},
            {0.38, {{64, 32}, 64, kSpecialized}}};
  if (target.has(Feature::DirectToLds16))
    rows.push_back({0.80, {{256, 64}, 32, {Schedule::PingPong, CopyEngine::Direct, 3}}});
  if (target.has(Feature::Mfma))
    rows.insert(rows.end(),
                {{0.75, {{256, 64}, 32, {Schedule::PingPong}}},
                 // Of small heads, four of these share a compute unit.
                 {widest <= 64 ? 0.63 : 0.55, {.tile = {128, 32}, .atom = 32, .min_waves = 2}},
                 {0.40, {{128, 32}, 32}}});
  else
    rows.push_back({0.33, {{128, 32}}});
  rows.insert(rows.end(), {{0.30, {{64, 32}}},
                           {0.25, {{64, 16}}},
                           {0.20, {.tile = {16, 32}, .pipeline = kSingle}},
                           {0.15, {.tile = {64, 16}, .pipeline = kSingle}},
                           {0.10, {.tile = {32, 16}, .pipeline = kSingle, .in_lds = true}}});
  return rows;
}

// The step that suits batch invariance is the quickest otherwise too.
std::vector<Row> float32_rows(const Problem& problem, const Target& target) {
  const bool async = target.has(Feature::Ptx);
  const int best = invariant_width(problem, target);
  std::vector<Row> rows;
  for (const int keys : {32, 16}) {
    if (keys > best || (keys < best && problem.invariant)) continue;
    for (const bool in_lds : {false, true}) {
      // NVIDIA has too few registers for the three terms of the queries.
      if (async && !in_lds) continue;
      const double usual =
          (target.has(Feature::Mfma) ? 0.8 : 0.3) * (keys == best ? 1 : 0.87) * (in_lds ? 0.92 : 1);
      const auto add = [&](double share, int height, int stages) {
        rows.push_back({usual * share,
                        {.tile = {height, keys},
                         .pipeline = {.engine = async ? CopyEngine::Async : CopyEngine::Registers,
                                      .stages = stages},
                         .in_lds = in_lds}});
      };
      add(async ? 0.93 : 1.05, 128, 2);
      add(1, 64, 2);
      add(async ? 0.95 : 0.8, 64, 1);
      add(0.7, 32, 1);
      add(0.6, 16, 1);
    }
  }
  return rows;
}

// They differ only in what leaves a row's bits alone.
std::vector<Row> invariant_rows(const Problem& problem, const Target& target) {
  const int width = invariant_width(problem, target);
  std::vector<Row> rows;
  if (target.has(Feature::Wgmma))
    rows = {
        {0.74,
         {{128, width}, 64, {.schedule = Schedule::Specialized, .stages = 4, .alternate = true}}},
        {0.70, {{128, width}, 64, kAlternating}},
        {0.56, {{64, width}, 64, {.schedule = Schedule::Specialized, .stages = 4}}},
        {0.52, {{64, width}, 64, kSpecialized}}};
  if (target.has(Feature::Wgmma) && problem.dims[1] <= 64)
    rows.push_back(
        {0.62, {.tile = {64, width}, .atom = 64, .pipeline = kSpecialized, .min_waves = 4}});
  rows.insert(rows.end(), {{0.33, {{128, width}}},
                           {0.29, {{64, width}}},
                           {0.25, {.tile = {64, width}, .pipeline = kSingle}},
                           {0.20, {.tile = {16, width}, .pipeline = kSingle}},
                           {0.10, {.tile = {32, width}, .pipeline = kSingle, .in_lds = true}}});
  // More stages would leave wide heads less room for their columns.
  const int stages = std::ranges::max(problem.dims) > 64 ? 2 : 4;
  std::erase_if(rows, [&](const Row& row) {
    return row.config.pipeline.stages > stages ||
           !invariance_obstacle(problem, row.config, target).empty();
  });
  return rows;
}

std::vector<Row> rows_for(const Problem& problem, const Target& target) {
  if (problem[Role::Q].dtype == DType::F32) return float32_rows(problem, target);
  return problem.invariant ? invariant_rows(problem, target)
                           : forward_rows(target, std::ranges::max(problem.dims));
}

// What a spec takes, without the cost of planning it. Tiles are counted in elements.
class Demand {
 public:
  Demand(const Spec& spec, const Target& target) : target_(target), threads_(spec.threads(target)) {
    const Config& config = spec.config;
    const auto [height, width] = config.tile;
    const int depth = spec.padded(spec.dims[0]), columns = spec.part(spec.dims[1]);
    parts = spec.parts(spec.dims[1]);
    const int passing = width * (depth + columns);
    const int folded = folded_bytes(spec);
    const bool in_lds = config.in_lds || spec.specialized();
    step_bytes = passing * bytes(spec.tensors[Role::K].dtype);
    products = static_cast<double>(height) * width * (depth + columns);
    const int size = bytes(spec.dtype());
    const bool split = size == 4 && splits(float32_atom(target));
    if (split) products *= 6;
    if (split) needed_waves_ = 2;
    operands = size == 4 && !split ? DType::F32 : DType::F16;
    lds = size * (passing * config.pipeline.stages + (in_lds ? height * depth : 0)) +
          (folded > 0           ? folded + 2 * 1024
           : spec.specialized() ? 5 * 1024
                                : 0);

    const int repeats = target.has(Feature::WmmaRepeated) ? 2 : 1;
    const bool elaborate = (spec.has(Role::Bias) && !spec.bias_by_key) || spec.has(Role::Blocks);
    const int narrowest =
        std::min(spec.tensors[Role::K].memory.width, spec.tensors[Role::V].memory.width);
    const bool two_copies = spec.has(Role::Table) &&
                            (!target.has(Feature::Wmma) || is_fp8(spec.tensors[Role::K].dtype));
    const int copies = narrowest == 1 ? 3 : two_copies ? 2 : 1;
    // Where a tile's pieces of 16 bytes do not divide among the threads, several hold the same.
    const auto copied = [&, rows = width](int row) {
      const int along = std::gcd(row * size / tile::kChunkBytes, threads_);
      return rows * row / along / std::gcd(rows, threads_ / along) * threads_;
    };
    // Loads into LDS take only rows that divide among the threads.
    const bool odd_rows = !is_power_of_two(depth) || !is_power_of_two(columns);
    const bool through_team =
        !spec.specialized() && (config.pipeline.engine == CopyEngine::Registers ||
                                (config.pipeline.engine == CopyEngine::Direct && odd_rows));
    const int staged =
        through_team ? (copied(depth) + copied(columns)) * (size == 4 ? 2 : copies) / 2 : 0;
    // The halves of a register that hold an element of an operand.
    const int held = repeats * (split ? 3 : size / 2);
    const int scores = height * width * (2 + held + (elaborate ? 3 : 0)) / 2;
    const int addresses =
        spec.specialized() ? 32
                           : (spec.has(Role::Table) ? 44 + 4 * repeats : 32) + (odd_rows ? 28 : 0);
    registers = (height * columns * (spec.invariant && folded == 0 ? 2 : 1) + scores +
                 (in_lds ? 0 : height * depth * held / 2) + staged) /
                    threads_ +
                addresses + (spec.specialized() ? 0 : 16 * held);
    const int waves =
        std::max(config.min_waves, ceil_div(threads_ / target.wave_size, target.simds));
    allowed = std::min(target.max_registers, target.registers / waves);
    // Only the sums can be in AGPRs.
    if (target.has(Feature::Agprs)) allowed = std::min(allowed, 216 + height * columns / threads_);
    if (!spec.specialized()) return;
    const tile::RegisterShares shares = tile::register_shares(threads_, config.pipeline.engine);
    const bool alone = threads_ == 128 && config.min_waves == 0;
    allowed = alone ? target.max_registers : shares.team;
    // A producer holds a step's bytes, and the addresses of its rows.
    if (config.pipeline.engine == CopyEngine::Registers)
      overflow = std::max(0, step_bytes / 4 / 128 + 24 - (alone ? allowed : shares.producer));
  }

  // Workgroups that share a compute unit.
  int resident() const {
    const int by_registers =
        target_.registers / registers * target_.simds * target_.wave_size / threads_;
    return std::clamp(std::min(by_registers, target_.lds_bytes / lds), 1, 16);
  }
  double busy_simds(double workgroups) const {
    return std::min(1.0, workgroups * threads_ / target_.wave_size / target_.simds / needed_waves_);
  }

  int parts, lds, registers, allowed;
  int overflow = 0;  // registers that a producer lacks
  int step_bytes;    // from memory
  double products;   // multiply-adds of one step
  DType operands;    // whose rate those have

 private:
  const Target& target_;
  int threads_;
  int needed_waves_ = 1;  // to keep a SIMD busy
};

// The most columns that fit, or else the fewest.
Spec with_part(Spec spec, const Target& target) {
  for (const int part : {0, 256, 128, 64}) {
    spec.config.part = part;
    const Demand demand(spec, target);
    const bool fits = demand.lds <= target.lds_bytes && demand.registers <= demand.allowed &&
                      spec.part(spec.dims[1]) <= 256;
    if (fits) break;
  }
  return spec;
}

std::string obstacle(const Spec& spec, const Target& target, const Demand& demand) {
  const Config& config = spec.config;
  if (demand.lds > target.lds_bytes) return format("it needs {} bytes of LDS", demand.lds);
  for (const Role role : {Role::Q, Role::K, Role::V}) {
    const RoleForm& form = spec.tensors[role];
    const bool staged = config.pipeline.engine == CopyEngine::Registers;
    if (!form.present || (staged && !spec.specialized()) || form.dtype == DType::F32) continue;
    if (form.memory.width < 8) return "it needs rows in aligned pieces of 8 elements";
    if (spec.widens(role) && !staged) return "it cannot widen an 8-bit cache";
  }
  if (config.pipeline.engine == CopyEngine::Direct &&
      (spec.has(Role::Table) || std::ranges::max(spec.dims) > tile::kMaxTileExtent))
    return "loads into LDS cannot gather these rows";
  return "";
}

std::vector<Work> work_of(const Problem& problem, const Spec& spec, const Demand& demand,
                          double efficiency, const Machine& machine) {
  using enum Role;
  const Config& config = spec.config;
  const auto [height, width] = config.tile;
  const double packed = config.pack ? static_cast<double>(problem.group) : 1;
  const double lines =
      static_cast<double>(problem.batch) * static_cast<double>(problem.heads) / packed;
  const double queries = std::max(problem.mean_queries(), 1.0);
  const double keys = visible_pairs(problem) / std::max(lines * packed * queries, 1.0) +
                      std::min(height / packed, queries) / 2;
  const double jobs =
      std::max(lines * std::ceil(queries * packed / height) * demand.parts * config.splits, 1.0);
  const bool staged = config.pipeline.engine == CopyEngine::Registers;
  // The waves that only copy then widen an 8-bit cache, and take all the registers they are
  // allowed.
  const double widened = staged && spec.specialized() ? demand.step_bytes : 0;
  const double together =
      std::min<double>(std::ceil(jobs / machine.compute_units),
                       widened > 0 && config.min_waves == 0 ? 1 : demand.resident());
  const int lacking = std::max(0, demand.registers - demand.allowed) + demand.overflow;
  // AMD's scratch waits in line with the loads of the next tiles.
  const double spills =
      1 + lacking / 16.0 + (lacking > 0 && machine.target.has(Feature::Amdgpu) ? 3 : 0);
  // Tiles of one head are taken to meet in the cache, and heads that are not packed half the time.
  // So are the parts of a kernel on WMMA, each of which reads all of k.
  const double key_reads = machine.target.has(Feature::Wmma) ? (1 + demand.parts) / 2.0 : 1;
  const double row_bytes = (spec.dims[0] * key_reads + spec.dims[1]) * bytes(spec.tensors[K].dtype);
  const double readers = config.pack ? 1 : (1 + static_cast<double>(problem.group)) / 2;
  // The rows of a page are found through its table, and are loaded only then.
  const double trips = (problem.has(Table) ? 3.3 : 1) * std::max(1.0, std::sqrt(widened / 16384));
  const double heads = static_cast<double>(problem.batch * problem.kv_heads) * readers;
  Work pass{.bytes = heads * keys * row_bytes + bytes_of(problem, {Q, Out}),
            .workgroups = jobs,
            .occupancy = together,
            .steps = (std::ceil(keys / width / config.splits) + 1) * spills,
            .step = {demand.products, 13 * widened, 1.0 * demand.step_bytes},
            .operands = demand.operands,
            .efficiency = efficiency * demand.busy_simds(together),
            .stages = (staged ? 1 : config.pipeline.stages) / trips,
            .round_trips = 6};
  if (config.splits == 1) return {pass};
  return {pass, merge_work(problem, config.splits)};
}

void add_candidate(std::vector<Candidate>& all, const Problem& problem, const Machine& machine,
                   Config config, double efficiency) {
  if (config.pipeline.schedule == Schedule::Specialized) {
    const bool mapped = !problem.has(Role::StartsQ) && !config.pack &&
                        std::ranges::all_of(std::array{Role::Q, Role::K, Role::V},
                                            [&](Role role) { return fits_tma(problem[role], -1); });
    const bool widens = problem.spec(config).widens(Role::K) || is_fp8(problem[Role::V].dtype);
    config.pipeline.engine = mapped && !widens ? CopyEngine::Tma
                             : widens          ? CopyEngine::Registers
                                               : CopyEngine::Async;
    // Jobs whose lengths only the device knows are left to the hardware to deal out.
    config.persistent = mapped && !widens && !problem.has(Role::Blocks);
    if (!mapped) efficiency *= 0.9;
  }
  if (config.persistent) config.band = machine.target.dies;
  Spec spec = with_part(problem.spec(config), machine.target);
  spec.config.splits = config.splits;
  const Demand demand(spec, machine.target);
  // A wave's scores and weights together take fewer registers than its products' operands.
  spec.config.speculate = machine.target.has(Feature::Mfma) && config.atom == 32 &&
                          demand.registers <= demand.allowed && !problem.has(Role::Table) &&
                          !problem.has(Role::Bias) && !problem.has(Role::Blocks);
  spec.config.tma_store = problem.invariant && config.persistent && config.splits == 1 &&
                          spec.tensors[Role::Out].memory.width >= 8 &&
                          fits_tma(problem[Role::Out], -1) &&
                          demand.lds + 2 * config.tile[0] * kStagedColumns <=
                              machine.target.lds_bytes / resident_workgroups(config);
  all.push_back({Settings::of(spec.config, 1), work_of(problem, spec, demand, efficiency, machine),
                 obstacle(spec, machine.target, demand)});
}

}  // namespace

double bytes_of(const Problem& problem, std::initializer_list<Role> roles) {
  double size = 0;
  for (const Role role : roles) size += problem.has(role) ? problem[role].size_in_bytes() : 0;
  return size;
}

// A workgroup takes one row, so many rows are bound by their instructions and not by their bytes.
Work merge_work(const Problem& problem, int splits) {
  const double rows = static_cast<double>(problem.batch * problem.heads) * problem.mean_queries();
  return {.bytes = rows * splits * problem.dims[1] * 16,
          .workgroups = rows,
          .occupancy = 16,
          .steps = 1,
          .step = {.operations = 330.0 * 128},
          .stages = 8,
          .round_trips = 0};
}

double visible_pairs(const Problem& problem) {
  const double queries = problem.mean_queries();
  const double keys = problem.mean_keys();
  // The pairs whose key is more than `reach` past the diagonal that starts at the corner.
  const auto beyond = [&](double reach) {
    const auto triangle = [](double side) { return side > 0 ? side * (side + 1) / 2 : 0; };
    return triangle(keys - reach - 1) - triangle(keys - reach - 1 - queries) -
           triangle(-reach - 1) + triangle(-reach - 1 - queries);
  };
  const double shift = keys - queries;
  const double from = std::max(shift - static_cast<double>(problem.left) - 1, -queries);
  const double pairs =
      beyond(from) - beyond(std::min(shift + static_cast<double>(problem.right), keys));
  return pairs * static_cast<double>(problem.batch) * static_cast<double>(problem.heads);
}

int workgroups_on_unit(const Spec& spec, const Target& target) {
  return spec.specialized() ? resident_workgroups(spec.config) : Demand(spec, target).resident();
}

int invariant_width(const Problem& problem, const Target& target) {
  const int widest = std::ranges::max(problem.dims);
  if (problem[Role::Q].dtype == DType::F32)
    return widest <= (target.has(Feature::Mfma) ? 128 : 64) ? 32 : 16;
  if (target.has(Feature::Wgmma))
    return widest <= 128 && !is_fp8(problem[Role::Q].dtype) ? 128 : widest <= 256 ? 64 : 32;
  return widest <= (target.has(Feature::Wmma) ? 128 : 256) ? 32 : 16;
}

// Atoms of 16 rows and wgmma sum 16-bit products alike, but not 8-bit ones.
std::string invariance_obstacle(const Problem& problem, const Config& config,
                                const Target& target) {
  if (const auto why = latent_invariance_obstacle(problem, config, target)) return *why;
  if (const int width = invariant_width(problem, target); config.tile[1] != width)
    return format("its steps must have {} keys", width);
  if (config.atom == 32 || config.speculate || config.raw || config.latent || config.slices > 0)
    return "atom=32, speculate, raw, latent and slices each sum in an order of their own";
  if (config.atom != 16 && is_fp8(problem[Role::Q].dtype)) return "8-bit queries need atom=16";
  if (config.balance == Balance::Shares) return "shares cut the keys by the whole batch";
  if (const int64_t segments = ceil_div<int64_t>(problem.length_k, kSegment);
      config.balance == Balance::No && config.splits > 1 && config.splits < segments)
    return format("splits must be 1, or at least {}, one for each {} keys", segments, kSegment);
  return "";
}

std::vector<Candidate> forward_candidates(const Problem& problem, const Machine& machine) {
  const bool balanced = problem.has(Role::Table) && problem.length_q * problem.heads > 0;
  return balanced ? paged_candidates(problem, machine) : split_candidates(problem, machine);
}

std::vector<Candidate> split_candidates(const Problem& problem, const Machine& machine) {
  constexpr int kFewestKeys = 128;  // of a split
  const bool sparse = problem.has(Role::Blocks);
  const bool packable = problem.group > 1 && !sparse && problem.dropout == 0 &&
                        problem.length_q * problem.group <= kMaxLength;
  std::vector<Candidate> all = prefill_candidates(problem, machine);
  if (!all.empty()) return all;
  const auto segments = static_cast<int>(ceil_div<int64_t>(problem.length_k, kSegment));
  for (const Row& row : rows_for(problem, machine.target)) {
    Config config = row.config;
    for (const bool pack : {false, true}) {
      config.pack = pack;
      if (pack && !packable) continue;
      const double jobs =
          static_cast<double>(problem.batch * (pack ? problem.kv_heads : problem.heads)) *
          std::ceil(problem.mean_queries() * static_cast<double>(pack ? problem.group : 1) /
                    config.tile[0]);
      // Beside one split, those that give each compute unit about 1, 2, 4 and 8 jobs.
      config.splits = 0;
      for (const int each : {0, 1, 2, 4, 8}) {
        const double wanted = std::min(each * machine.compute_units / std::max(jobs, 1.0),
                                       problem.mean_keys() / kFewestKeys);
        int splits = sparse ? 1 : static_cast<int>(std::clamp<double>(wanted, 1, kMaxSplits));
        // The device splits a cache's keys itself, and for it this is only an estimate.
        if (problem.invariant && splits > 1)
          splits = problem.has(Role::Table) ? std::min(splits, segments)
                   : segments <= kMaxSplits ? segments
                                            : 1;
        if (std::exchange(config.splits, splits) != splits)
          add_candidate(all, problem, machine, config, row.efficiency);
      }
    }
  }
  return all;
}

}  // namespace rocke::attention
