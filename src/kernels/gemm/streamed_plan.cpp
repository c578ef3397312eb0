#include "kernels/gemm/streamed_plan.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "support/error.h"
#include "support/numbers.h"

namespace rocke {

using namespace tile;

namespace {

constexpr int kMostTokens = 32;

// The least that comes from L2.
double line_bytes(const Target& target) { return target.has(Feature::Ptx) ? 32 : 128; }

// The deepest that has 16 rows.
const Atom* streaming_atom(DType input, const Target& target) {
  const Atom* best = nullptr;
  for (const Atom* each : atoms_of(target))
    if (each->input == input && each->m == kStreamRows && (!best || each->k > best->k)) best = each;
  ensure(best != nullptr, "every target has 16-bit atoms of 16 rows");
  return best;
}

}  // namespace

StreamPlan::StreamPlan(const StreamedForm& form, DType type, const StreamShape& sizes,
                       const Target& on)
    : weights(form),
      compute(type),
      shape(sizes),
      target(&on),
      atom(streaming_atom(type, on)),
      lanes(atom->k / count(atom->b.slots)),
      lane_rows(count(atom->a.slots) / count(atom->b.slots)),
      own(count(atom->c.slots) / lane_rows),
      run(form.run()),
      loads(sizes.step() / (lanes * run)) {
  const bool by_lane = form.group() % (lanes * run) != 0;
  span = by_lane ? std::gcd(form.group(), run) : std::gcd(form.group() / lanes, loads * run);
  scales_codes = by_lane && lanes > 1 &&
                 (sizes.tokens() > 2 * own || form.scales_freely(type, on)) &&
                 form.can_scale_codes(type, on);
  prefetches = sizes.stages == 1 && on.has(Feature::EarlyLaunch) && form.run() > kStreamPiece;
  apart = by_lane && lanes > 1 && !scales_codes;
}

int StreamPlan::passes() const { return ceil_div(shape.tokens(), apart ? own : atom->n); }

// Lanes whose reads are served together are then in different banks.
int StreamPlan::token_pitch() const {
  return 2 * shape.step() + (lane_rows > 1 ? lanes : 1) * kChunkBytes;
}

int StreamPlan::wave_lds() const {
  return std::max((shape.tokens() + apart) * token_pitch(), 4 * shape.tokens() * shape.rows());
}

int StreamPlan::registers() const {
  const int rows = shape.rows() / kStreamRows * lane_rows;
  const int tables = weights.matrix.nested != Nested::None
                         ? 3
                         : weights.scale.has_value() + weights.zero.has_value();
  const int pieces = ceil_div(shape.tokens() * shape.step() / kStreamPiece, target->wave_size);
  const int loaded = rows * (4 * loads + tables * loads * run / span) + 4 * pieces;
  const int sums =
      rows * passes() * (std::min(own, shape.tokens()) + (tables > 0 && !scales_codes ? own : 0));
  // LLVM keeps an address for each row of each table.
  const int addresses = 2 * rows * (target->has(Feature::Ptx) ? 1 : 1 + tables);
  // The sums of the activations, and the operand of ones that gives them.
  const int biased = weights.zero || weights.matrix.nested == Nested::Q4K ? 4 * passes() + 4 : 0;
  const int all = (target->has(Feature::Ptx) ? 10 : 60) + (scales_codes ? 0 : biased) +
                  shape.stages * loaded + sums + 4 * passes() + addresses + other_registers;
  return other_registers > 0 ? std::max(all, 96) : all;
}

// Left alone, ptxas takes a quarter more registers than it needs.
int StreamPlan::min_waves(const Machine& machine, double workgroups) const {
  if (!target->has(Feature::Ptx)) return 0;
  const double wanted =
      std::ceil(std::ceil(workgroups / machine.compute_units) * shape.waves / target->simds);
  return static_cast<int>(
      std::min({wanted, 8.0, std::floor(target->registers / round_up(registers(), 8))}));
}

std::string StreamPlan::obstacle() const {
  if (!is_power_of_two(shape.tokens()) || shape.tokens() > kMostTokens)
    return format("a tile's first side must be a power of two up to {}", kMostTokens);
  if (shape.rows() % kStreamRows != 0 || shape.rows() < kStreamRows || shape.rows() > 128)
    return "a tile's second side must be a multiple of 16, up to 128";
  if (!is_power_of_two(shape.step()) || shape.step() < 128 || shape.step() > 512)
    return "a tile's third side must be 128, 256 or 512";
  if (shape.waves < 1 || shape.waves > kMaxBlockSize / target->wave_size)
    return format("it takes 1 to {} waves", kMaxBlockSize / target->wave_size);
  if (shape.min_waves < 0 || shape.min_waves > 8) return "min_waves is from 0 to 8";
  if (shape.stages != 1 && shape.stages != 2) return "it takes 1 or 2 stages";
  if (lds() > target->lds_bytes)
    return format("it needs {} bytes of LDS, and {} has {}", lds(), target->name,
                  target->lds_bytes);
  return "";
}

double StreamPlan::decoding() const {
  const DType type = weights.matrix.dtype;
  if (is_half(type)) return 0.3;
  // NVIDIA's integer instructions and conversions run at half the rate.
  const bool slow = target->has(Feature::Ptx);
  double each = slow ? 2.2 : target->has(Feature::MfmaScaled) ? 0.9 : 2.2;
  if (is_int4(type)) each = (slow ? 2 : 1.5) * (weights.matrix.nested == Nested::Q6K ? 2 : 1);
  if (is_int4(type) && weights.centres_codes(compute) &&
      !CodePairs::has_arithmetic(compute, *target))
    each = 2;
  if (bits(type) == 8) each = slow ? 2.8 : 1.5;
  return each + (scales_codes && !weights.scales_freely(compute, *target) ? 0.6 : 0) +
         (!weights.is_nested() ? 0
          : scales_codes       ? 1.6
                               : 0.4);
}

int waves_along_k(const StreamShape& shape, int64_t matrices) {
  return shape.waves / std::gcd(shape.waves, static_cast<int>(std::bit_ceil<uint64_t>(matrices)));
}

// Whole lines come from L2, however little of a table's line a tile needs.
double StreamPlan::table_bytes() const {
  double all = 0;
  for (const std::optional<BlockForm>& table : {weights.scale, weights.zero}) {
    if (!table || table->block[1] == 0) continue;
    const double column = table->block[0] == 0 ? 1
                                               : std::ceil(1.0 * shape.rows() / table->block[0]) *
                                                     bytes(table->matrix.dtype);
    all += (table->matrix.memory.inner == 0 ? std::max(column, line_bytes(*target)) : column) /
           table->block[1];
  }
  return all;
}

Work StreamPlan::work(const Machine& machine, double workgroups, double k, int matrices, int tokens,
                      double staging) const {
  const Rates& rates = target->rates;
  StreamPlan used = *this;
  used.shape.tile[0] = std::min(static_cast<int>(std::bit_ceil<uint32_t>(tokens)), shape.tokens());
  const int lanes_of_wave = target->wave_size;
  const double weights_of_step = 1.0 * shape.rows() * shape.step();
  const double staged = std::max(used.shape.tokens() * shape.step(), kStreamPiece * lanes_of_wave);
  const double scaling =
      weights.group() > 0 && !scales_codes ? (4.0 + used.passes() * own) / span : 0;
  // Of one wave in a step. It also has its share of the work before and after the loop.
  const int along_k = waves_along_k(shape, matrices);
  const double of_matrix = std::ceil(k / shape.step()),
               turns = ceil_div(matrices, shape.waves / along_k);
  const double steps = std::ceil(of_matrix / along_k) * turns;
  const double around = 150.0 * lanes_of_wave + 6.0 * shape.rows() * lanes * used.shape.tokens();
  const double operations = weights_of_step * (decoding() + scaling + 0.15 * used.passes()) +
                            staged * staging + 20 * lanes_of_wave + around * turns / steps;
  const double busy = of_matrix * matrices / steps;  // waves, on average

  const int of_simd = std::min(target->wave_slots, target->registers / round_up(registers(), 8));
  const int fit =
      std::max(std::min(of_simd * target->simds / shape.waves, target->lds_bytes / lds()), 1);
  const double each_unit = std::ceil(workgroups / machine.compute_units);
  const double rounds = std::ceil(each_unit * target->compute_units_of_processor / fit);
  const double resident = each_unit / rounds * busy;

  // A wave alone issues at the rate of one SIMD, and waits longer for a memory that is busy.
  const bool ptx = target->has(Feature::Ptx);
  const double simds = 1.0 * target->simds / target->compute_units_of_processor;
  const double issuing = (ptx ? 1.6 : 1.2) * operations * simds / rates.operations;
  const double waiting = (ptx ? 2 : 1.4) * rates.latency;
  const double serial =
      shape.stages > 1 ? std::hypot(issuing, waiting) : issuing + (prefetches ? 0.85 : 1) * waiting;
  // On NVIDIA's SIMDs few waves leave slots empty, and the memory idles during the last steps.
  const double idle = ptx ? 1 + simds / std::max(resident, simds) * (rounds > 1 ? 1 : 0.5) : 1;
  const double last =
      ptx ? resident * operations / rates.operations * (shape.stages > 1 ? 0.2 : 1.2) : 0;
  const double draining = ptx && rounds > 1 ? serial * steps / 2 : 0;
  // AMD's first cache holds all the lines that are in flight. NVIDIA's activations come slower
  // than by TMA.
  const double throttle = ptx ? 1.5 : std::max(rates.loads * 1.8 * rates.latency / (32 << 10), 1.0);
  return {.bytes = (last + draining) * machine.memory_rate * machine.compute_units,
          .workgroups = workgroups,
          .occupancy = each_unit / rounds,
          .steps = steps,
          .step = {.products = busy * weights_of_step * used.passes() * atom->n,
                   .operations = busy * operations * idle,
                   .bytes = busy * shape.step() *
                            (shape.rows() * std::max(bits(weights.matrix.dtype) / 8.0,
                                                     line_bytes(*target) / shape.step()) +
                             table_bytes() + 2 * tokens) *
                            throttle},
          .operands = compute,
          .efficiency = 0.7,
          .stages = rates.latency / serial,
          .round_trips = ptx                ? turns - 1 + draining / rounds / rates.latency
                         : shape.stages > 1 ? turns
                                            : 0.5 * turns};
}

std::vector<StreamShape> stream_shapes(const StreamedForm& weights, DType compute, int tokens,
                                       int64_t rows, int halves, int64_t k, int64_t matrices,
                                       const Target& target) {
  std::vector<StreamShape> all;
  for (const int tile : {16, 32, 64, 128}) {
    if (tile < kStreamRows * halves || (tile > kStreamRows * halves && tile / halves >= 2 * rows))
      continue;
    for (const int step : {128, 256, 512}) {
      if (step > 128 && step >= k + 128) break;
      // Large steps cost NVIDIA's waves more in registers than they save.
      if (target.has(Feature::Ptx) &&
          (step > 256 || tile * step > 8192 || tile > (tokens < 16 ? 32 : 64)))
        break;
      for (int waves = 1; waves <= 16 && (waves == 1 || int64_t{waves} * step <= k * matrices);
           waves *= 2) {
        const bool loops = k > std::max<int64_t>(waves / matrices, 1) * step;
        for (int stages = 1; stages <= (loops ? 2 : 1); ++stages) {
          const StreamShape shape{{tokens, tile, step}, waves, stages};
          const StreamPlan plan(weights, compute, shape, target);
          // The very first is listed even if it spills.
          const bool smallest = tile == kStreamRows * halves && step == 128 && stages == 1;
          const int most =
              std::min(smallest ? 256 : 200, target.registers / ceil_div(waves, target.simds));
          if (plan.obstacle().empty() && (all.empty() || plan.registers() <= most))
            all.push_back(shape);
        }
      }
    }
  }
  return all;
}

}  // namespace rocke
