// The configurations that are worth trying for a row job, and the work that each states. The
// constants of that work were fitted to measured times.
#include <algorithm>
#include <cmath>

#include "kernels/rowwise/arranged.h"
#include "support/numbers.h"

namespace rocke {
namespace {

using Kind = RowJob::Kind;

constexpr int kMostHeld = 32;  // elements of a thread
constexpr int kUnitThreads = 2048, kUnitRegisters = 65536;

// What a job's tensors ask of a thread.
struct Demand {
  Demand(const RowJob& job, const RowSpec& spec) : held(job.held) {
    for (size_t i = 0; i < job.tensors.size(); ++i) {
      const RowJob::Tensor& tensor = job.tensors[i];
      if (!tensor.full) continue;
      const Reach reach = spec.operands[i].reach;
      const int size = bytes(tensor.view.dtype);
      accesses += reach == Reach::Apart ? spec.width : reach == Reach::Block ? 2 : 1;
      shifted += reach == Reach::Shifted ? 1 : 0;
      if (reach == Reach::Block) staged_bytes += size;
      if (tensor.shared) {
        ++shared;
        shared_words += std::max(size / 4.0, 1.0 / spec.width) * (reach == Reach::Shifted ? 2 : 1);
      } else if (!tensor.name.ends_with("out")) {
        input_bytes += size;
      }
    }
  }

  int held;
  int accesses = 0, shifted = 0, shared = 0;  // for each chunk
  int input_bytes = 0, staged_bytes = 0;      // for each element
  double shared_words = 0;
};

// Within about a tenth of what ptxas takes.
int registers_of(const RowSpec& spec, const RowConfig& config, const Demand& demand) {
  const bool words = bytes(spec.operands[0].dtype) >= 4;
  const int held = config.chunks * spec.width;
  const int peeling = demand.shifted > 0 ? 16 : spec.peeled() ? 4 : 0;
  const int looping = config.loop && (demand.shared != 1 || words) ? 8 : 0;
  const int fixed = 16 + (words ? 6 : 0) + peeling + looping + (spec.down ? spec.width : 0);
  const auto all =
      static_cast<int>(fixed + held * (demand.held + demand.shared_words / config.parts));
  return round_up(std::max(all, demand.shared == 0 ? 32 : config.loop ? 48 : 40), 8);
}

// Lists those of one access.
class Offers {
 public:
  Offers(const ArrangedRows& work, RowAccess access, const Machine& machine,
         std::vector<RowConfig>& all)
      : work_(work),
        spec_(spec_of(work, access)),
        machine_(machine),
        demand_(work.job, spec_),
        runs_(work.runs(spec_)),
        all_(all) {}

  void direct() {
    const bool elements = work_.job.kind == Kind::Elements;
    const int most_lanes = spec_.down || elements ? 256 : kMaxBlockSize;
    for (int lanes = spec_.peeled() ? 32 : 1; lanes <= most_lanes && lanes < 2 * runs_;
         lanes *= 2) {
      const int64_t needed = ceil_div<int64_t>(runs_, lanes);
      if (needed <= chunks_of(kMostHeld)) {
        held({lanes, rows_of(lanes), static_cast<int>(needed)});
      } else if (elements) {
        for (int chunks = 1; lanes == most_lanes && chunks <= chunks_of(kMostHeld); chunks *= 2)
          offer({lanes, 1, chunks});
      }
      // An op with passes reads a row again only if a workgroup of modest size cannot hold it.
      const bool pays = work_.job.summaries == 0
                            ? lanes >= 32
                            : lanes >= 256 && runs_ > int64_t{256} * chunks_of(kMostHeld);
      if (!elements && (pays || spec_.down)) streamed(lanes, needed);
    }
  }

  void staged() {
    int least_rows = 1;
    for (const RowOperand& each : spec_.operands)
      if (each.reach == Reach::Block) least_rows = std::max(least_rows, 16 / bytes(each.dtype));
    for (int lanes = 1; lanes <= 32; lanes *= 2) {
      const int64_t chunks = ceil_div<int64_t>(runs_, lanes), elements = chunks * spec_.width;
      // More would take too much LDS, and measured slower where a row has only a few lanes.
      const int most =
          std::min(64 / bytes(spec_.operands[0].dtype), lanes == 2 || lanes == 4 ? 16 : kMostHeld);
      if (elements <= most && (elements > 8 || lanes == 1))
        held({lanes, std::max(rows_of(lanes), least_rows), static_cast<int>(chunks)});
    }
  }

 private:
  static RowSpec spec_of(const ArrangedRows& work, RowAccess access) {
    RowSpec spec = work.with(access).value();
    spec.config = {.loop = access != RowAccess::Staged, .access = access};
    return spec;
  }

  // Small workgroups leave few registers of a compute unit unused.
  static int rows_of(int lanes) { return std::max(128 / lanes, 1); }
  int chunks_of(int elements) const { return std::clamp(elements / spec_.width, 1, 8); }

  void offer(RowConfig config) {
    config.access = spec_.config.access;
    // Going down, it takes more rows to cover a line of the cache.
    const bool taller = spec_.down && config.lanes * config.rows <= 128;
    for (int i = 0; i < (taller ? 2 : 1); ++i, config.rows *= 2) {
      const int threads = config.lanes * config.rows;
      if (registers_of(spec_, config, demand_) * threads <= kUnitRegisters * 9 / 8 &&
          config.chunks * spec_.width * threads * demand_.staged_bytes <=
              machine_.target.lds_bytes / 2)
        all_.push_back(config);
    }
  }

  // The row is in registers.
  void held(RowConfig config) {
    const bool weighted = work_.job.summaries > 0 && demand_.shared > 0;
    const bool crowded = demand_.shifted > 1 || (config.lanes > 512 && config.chunks > 2);
    if (weighted && crowded && spec_.config.access != RowAccess::Staged)
      config.parts = std::min(config.chunks, 4);
    // Early loads shorten a workgroup's life and take registers, which suits a small launch.
    config.early = weighted && config.parts == 1 && config.chunks * spec_.width <= 16 &&
                   spec_.config.access != RowAccess::Staged && config.lanes <= 512 &&
                   work_.rows * config.lanes <= machine_.compute_units * kUnitThreads / 2;
    offer(config);
    // A GPU starts only so many workgroups a second, so each needs a few kilobytes to move.
    const int64_t row_bytes = work_.columns * bytes(spec_.operands[0].dtype);
    while (!spec_.down && config.rows * row_bytes < 4096 && config.lanes * config.rows < 512 &&
           config.lanes <= machine_.target.wave_size &&
           work_.rows / config.rows > machine_.compute_units * 8) {
      config.rows *= 2;
      offer(config);
    }
  }

  void streamed(int lanes, int64_t needed) {
    const RowJob& job = work_.job;
    const bool reduction = job.kind == Kind::Reduction;
    const int rows = rows_of(lanes);
    // Spans are for filling the GPU, and each hands its summary to one lane.
    const int64_t groups = ceil_div<int64_t>(work_.rows, spec_.down ? 64 : 1);
    const int64_t filling = machine_.compute_units * 16 / std::max<int64_t>(groups, 1);
    const int64_t most_spans =
        reduction ? 4096 : std::clamp<int64_t>(filling, 1, job.summaries > 0 ? lanes : 1);
    const int most = chunks_of(kMostHeld);
    for (int chunks = most; chunks >= (lanes > 256 ? chunks_of(kMostHeld / 2) : most);
         chunks /= 2) {
      if (needed <= chunks) continue;
      const int64_t splits = std::clamp<int64_t>(needed / chunks / 2, 1, most_spans);
      for (int split = 1; split <= splits; split *= 4)
        if (work_.columns / split <= tile::kMaxExtent / 2 || !reduction)
          offer({lanes, rows, chunks, true, split});
      // The workgroups of 1024 threads share most of LDS. The rest stays a cache, where it is one.
      const int room = machine_.target.lds_bytes / 8 * 7 / kMaxBlockSize;
      const int piece = chunks * spec_.width * std::max(demand_.input_bytes, 1);
      const auto kept =
          static_cast<int>(std::min(ceil_div<int64_t>(needed, chunks), int64_t{room / piece}));
      if (job.summaries > 0 && kept > 0 && !spec_.down)
        offer({.lanes = lanes, .rows = rows, .chunks = chunks, .loop = true, .kept = kept});
    }
    for (int chunks = 1; lanes == 256 && !spec_.down && chunks <= most; chunks *= 2) {
      const int64_t split = ceil_div<int64_t>(work_.columns, int64_t{lanes} * chunks * spec_.width);
      if (split > 2 && split <= std::min<int64_t>(most_spans, lanes))
        offer({lanes, rows, chunks, false, static_cast<int>(split)});
    }
  }

  const ArrangedRows& work_;
  const RowSpec spec_;
  const Machine& machine_;
  const Demand demand_;
  const int64_t runs_;
  std::vector<RowConfig>& all_;
};

// The bytes of the job's tensors, each once.
double bytes_of(const RowJob& job) {
  double indices = 1;  // each picks one row of a table
  for (const RowJob::Tensor& tensor : job.tensors)
    if (!tensor.full && is_integer(tensor.view.dtype))
      indices = tensor.view.size_in_bytes() / bytes(tensor.view.dtype);
  double moved = 0;
  for (const RowJob::Tensor& tensor : job.tensors)
    moved += tensor.view.size_in_bytes() * (tensor.pitch != 0 ? indices : 1);
  return moved;
}

}  // namespace

std::vector<RowConfig> configs_for(const ArrangedRows& rows, const Machine& machine) {
  std::vector<RowConfig> all;
  Offers(rows, RowAccess::Plain, machine, all).direct();
  if (rows.job.invariant) {
    std::erase_if(all, [&](const RowConfig& config) { return !rows.is_invariant(config); });
    if (all.empty()) all.push_back(rows.invariant_config());
    return all;
  }
  const std::optional<RowSpec>& peeled = rows.with(RowAccess::Peeled);
  if (!peeled || peeled->width == rows.with(RowAccess::Plain)->width) return all;
  Offers(rows, RowAccess::Peeled, machine, all).direct();
  if (rows.with(RowAccess::Staged)) Offers(rows, RowAccess::Staged, machine, all).staged();
  return all;
}

int64_t resident_workgroups(int64_t rows, const RowConfig& config, const Machine& machine) {
  const int64_t pieces = std::max<int64_t>(ceil_div<int64_t>(rows, std::max(config.rows, 1)), 1);
  // As few as take no more turns, which leaves fewer sums to add up.
  return ceil_div(pieces, ceil_div(pieces, int64_t{config.resident} * machine.compute_units));
}

std::vector<Candidate> turn_candidates(const RowJob& job) {
  const ArrangedRows rows(job);
  const RowSpec& spec = rows.with(RowAccess::Plain).value();
  int sides = 0, sums = 0, input_bytes = 0;
  for (const RowJob::Tensor& each : job.tensors) {
    if (each.name.starts_with("x")) ++sides;
    if (each.name == "dweight" || each.name == "dbias") ++sums;
    if (each.name == "x" || each.name == "grad" || each.name.ends_with("residual"))
      input_bytes += bytes(each.view.dtype);
  }
  // The fewest lanes that hold at most 24 elements each, and at the limit of 512 lanes, 32.
  const int64_t runs = rows.runs(spec), of_run = int64_t{spec.width} * sides;
  const int64_t least = ceil_div(runs, 24 / std::max<int64_t>(of_run, 4));
  const int lanes = power_of_two_from(static_cast<int>(std::min<int64_t>(least, 512)));
  if (spec.down || runs > lanes * (kMostHeld / std::max<int64_t>(of_run, 2))) return {};
  RowConfig config{lanes, lanes < 64 ? 128 / lanes : 1,
                   static_cast<int>(ceil_div<int64_t>(runs, lanes))};
  if (job.invariant) config = rows.invariant_config();
  if (config.loop) return {};

  // A small workgroup may take more registers, and fewer fit. A large one must do with 128.
  const int threads = config.lanes * config.rows, elements = config.chunks * spec.width * sides;
  const int of_turn = elements * input_bytes / 4;
  int registers = 36 + elements * (5 + 2 * sums) / 2 + of_turn;
  const bool small = threads <= 128;
  const int room = threads > 256 ? 0 : !small ? 140 : sums == 2 && elements <= 16 ? 128 : 255;
  if (sides == 1 && registers + of_turn <= room) {
    config.ahead = RowAhead::Registers;
    registers += of_turn;
  } else if (config.lanes >= 32) {
    config.ahead = RowAhead::Cache;
  }
  config.lean = !small && registers > 128;
  config.resident = std::max(128 * (small ? std::clamp(512 / registers, 2, 6) : 4) / threads, 1);
  return {{Settings::of(config, 3), {streaming(bytes_of(job)), streaming(0)}}};
}

std::vector<Work> work_of(const ArrangedRows& rows, const RowSpec& spec, const Machine& machine) {
  constexpr double kCachedBytes = 119e3;  // a compute unit's share of what waits to be read again
  constexpr double kLeastOperations = 39e3;  // as long as it takes to start a workgroup
  const RowJob& job = rows.job;
  const RowConfig& config = spec.config;
  const Demand demand(job, spec);
  const bool staged = config.access == RowAccess::Staged;
  const bool in_stages = config.split > 1 && job.kind == Kind::Whole;
  const int size = bytes(spec.operands[0].dtype);
  const int threads = config.lanes * config.rows, held = config.chunks * spec.width;
  const int launches = in_stages ? job.summaries + 1 : 1;
  const int reads = !config.loop && !in_stages ? 1
                    : job.summaries > 0        ? job.summaries + 1
                                               : job.passes;
  const auto columns = static_cast<double>(std::max<int64_t>(rows.columns, 1));
  const double pieces =
      config.loop
          ? std::max(1.0, static_cast<double>(rows.span_length(spec)) / spec.piece_columns())
          : 1;

  const auto workgroups = std::max(static_cast<double>(rows.workgroups(spec)), 1.0);
  const int lds = threads * held * (config.kept * demand.input_bytes + demand.staged_bytes);
  const int occupancy =
      std::max(1, std::min({kUnitThreads / threads, machine.target.lds_bytes / std::max(lds, 1),
                            kUnitRegisters / (registers_of(spec, config, demand) * threads)}));
  const double each_unit = std::ceil(workgroups / machine.compute_units);
  const double together = std::min<double>(each_unit, occupancy);

  // What is read again comes from the cache, as far as the rows under way fit there.
  const double first = job.tensors[0].view.size_in_bytes();
  const double again = first * std::max(0.0, 1 - config.kept * spec.piece_columns() / columns);
  const double waiting = in_stages ? first / machine.compute_units : first / workgroups * together;
  const double missed = std::max(0.0, 1 - kCachedBytes / std::max(waiting, 1.0));
  // Neighbouring threads should cover a whole line of the cache.
  const double extent = spec.down ? static_cast<double>(rows.rows) : columns;
  const double covered = staged ? extent : (spec.down ? config.rows : config.lanes) * spec.width;
  const double spread = std::max(1.0, std::min(extent, 128.0 / size) / covered);
  const double once = bytes_of(job);
  const double loaded = (once + (reads - 1) * again) * std::pow(spread, spec.down ? 0.5 : 1.5) +
                        first * demand.shared * 0.64;

  const bool exchanges = job.kind != Kind::Elements;
  const double of_piece = job.effort * held * job.passes * (reads > 1 ? 3.9 : 3) +
                          config.chunks * ((demand.accesses + reads - 1) * 4 + demand.shifted * 26);
  const double shuffles = exchanges ? std::log2(config.lanes) * (spec.down ? spec.width : 1) : 0;
  const double of_launch = job.passes * (22 + 2.7 * shuffles) + (staged          ? 18
                                                                 : spec.peeled() ? 42
                                                                                 : 0);
  const double operations =
      std::max(threads * (pieces * of_piece + launches * of_launch), launches * kLeastOperations);
  const bool barriers =
      exchanges && (spec.down ? threads : config.lanes) > machine.target.wave_size;
  const double of_barriers = barriers ? std::max(job.passes - 1, 1) * (0.1 + threads / 860.0) : 0;
  // With no other workgroup on its unit, nothing loads while this one stores.
  const double alone = config.loop && together == 1 && each_unit > 1 ? 0.46 : 0;
  const double steps = pieces * reads;
  std::vector<Work> all = {
      {.bytes = (once + (reads - 1) * again * missed) * (spec.down ? std::sqrt(spread) : 1),
       .workgroups = workgroups,
       .occupancy = 1.0 * occupancy,
       .steps = steps,
       .step = {.operations = operations / steps, .bytes = loaded / workgroups / steps},
       .stages = config.loop ? 0.84 : 4,
       // A thread goes through its own elements one after another. A stage is queued behind the
       // one before it, so it costs less than a launch that the host waits for.
       .round_trips = launches * (0.4 + of_barriers) +
                      pieces * (job.passes * held / 740.0 + alone) +
                      (demand.shared > 0 && !config.early ? 0.67 * std::sqrt(config.parts) : 0) +
                      (staged ? 0.24 : 0) + (launches - 1) * 2.4 * together / each_unit}};
  if (config.split > 1 && !in_stages)
    all.push_back(streaming(4.0 * static_cast<double>(rows.rows) * config.split));
  return all;
}

}  // namespace rocke
