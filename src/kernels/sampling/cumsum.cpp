// Running sums along any axis. A workgroup takes a few lines, and goes along them a tile at a time:
//
//   line 0   | lane 0 | lane 1 | lane 2 | lane 3 | the next tile ...     a lane holds one run
//   line 1   | lane 0 | lane 1 | lane 2 | lane 3 |
//
// It scans the tile, adds the sum of the earlier ones, and writes it. Neighbouring threads take
// neighbouring runs, or with down=yes neighbouring lines, whichever are closer in memory.
//
// Where the lines are too few to fill the GPU, each is split into spans, in three launches: the
// total of each span, the running sums of those, and the spans again, each from its own start.
#include <algorithm>
#include <cmath>

#include "kernels/common/access.h"
#include "kernels/common/checks.h"
#include "kernels/sampling/lines.h"
#include "support/error.h"
#include "support/numbers.h"
#include "tile/reduce.h"
#include "tile/scan.h"

namespace rocke {
namespace {

using namespace tile;

constexpr int kScanThreads = 256;
constexpr int kScanRun = 8;

struct ScanConfig {
  int lanes = kScanThreads;  // threads that share a line
  bool down = false;
  int split = 1;  // workgroups that share one

  bool operator==(const ScanConfig&) const = default;
};

struct ScanSpec {
  DType x = DType::F32, out = DType::F32;
  int lanes = kScanThreads, width = 1;
  bool down = false;
  bool totals = false;  // it writes one sum for each span

  DType sums() const {
    if (is_integer(out)) return bits(out) == 64 ? DType::I64 : DType::I32;
    return x == DType::F64 || out == DType::F64 ? DType::F64 : DType::F32;
  }
};

std::vector<Setting> settings_of(ScanConfig& config) {
  return {{"lanes", config.lanes}, {"down", config.down}, {"split", config.split}};
}

std::vector<Setting> settings_of(ScanSpec& spec) {
  return {{"x", spec.x},         {"out", spec.out},   {"lanes", spec.lanes},
          {"width", spec.width}, {"down", spec.down}, {"totals", spec.totals}};
}

void check_scan_types(DType x, DType out) {
  require_numbers("x", x, true);
  require_numbers("the result", out, false);
  if (is_integer(x) != is_integer(out) || out == DType::I1)
    fail<TypeError>("the sums of {} are {}, not {}.", numpy_name(x),
                    is_integer(x) ? "integers" : "floats", numpy_name(out));
}

Signature signature_of(const ScanSpec& spec) {
  check_scan_types(spec.x, spec.out);
  if (!is_power_of_two(spec.lanes) || spec.lanes > kScanThreads)
    fail("lanes is {}, but must be a power of two up to {}.", spec.lanes, kScanThreads);
  if (!is_power_of_two(spec.width) || spec.width > kScanRun)
    fail("width is {}, but must be a power of two up to {}.", spec.width, kScanRun);
  Signature all = Signature().tensor("x", spec.x, 3).tensor("out", spec.out, 3);
  all.tensor("totals", spec.sums()).divisor("inner").divisor("spans");
  return all.integers({"lines", "span_length"}).integers({"length"}, DType::I64);
}

ir::KernelDef build_cumsum(const Settings& settings, const Target& target) {
  const auto spec = settings.as<ScanSpec>();
  Builder b(format("cumsum_{}{}_{}", spec.totals ? "totals_" : "", name(spec.x), spec.lanes),
            &target);
  b.definition().block_size = kScanThreads;
  const Team team(b, kScanThreads);
  const Parameters p = signature_of(spec).declare(b);
  const Digit along{spec.lanes, 1, kScanRun}, across{kScanThreads / spec.lanes, 0, 1};
  const Layout layout(spec.down ? Digits{across, along} : Digits{along, across},
                      {{kScanRun, 1, 1}});
  const Point origin = team.origin(layout);
  const auto [group, span] = p.divisor("spans").divide(linear_workgroup(b));
  const Value line = group * across.size + origin[0],
              live = b.op(Opcode::CmpUlt, {line, p["lines"]});
  const auto [outer, inner] = p.divisor("inner").divide(line);
  const Value start = wide(span) * wide(p["span_length"]);
  const Value length = convert(min(p["length"] - start, wide(p["span_length"])), DType::I32);
  const auto span_of = [](const TensorView& view, const Index& index) {
    TensorView rest = view.at(0, index[0]).at(0, index[1]);
    rest.base = rest.pointer({index[2]});
    return rest;
  };
  const TensorView x = span_of(p.tensor("x"), {outer, inner, start});
  const TensorView out = span_of(p.tensor("out"), {outer, inner, start});
  const Value total = offset_by(p["totals"], wide(line) * wide(p["spans"]) + wide(span));
  const auto over_lanes = [&](Value own) {
    return reduce_threads(team, Tile(layout.collapsed(1), {own}), layout, 1, std::plus())
        .slots(0, 1);
  };

  Value sum = spec.totals ? b.zero(spec.sums())
                          : read_if(live & (span > 0), offset_by(total, b.integer(-1)));
  b.loop(b.integer(0), length, b.integer(spec.lanes * kScanRun), {&sum}, [&](Value first) {
    const Value column = first + origin[1];
    std::vector<Value> runs;
    for (int i = 0; i < kScanRun; i += spec.width)
      runs.push_back(read_if(live & (column + i < length), x.pointer({column + i}), spec.width));
    for (Value& run : runs)
      run = convert(spec.x == DType::U64 ? run : unpacked(run, spec.x), spec.sums());
    const Tile tile(layout, runs);
    if (spec.totals) {
      sum = sum + reduce_slots(tile, 1, std::plus()).slots(0, 1);
      return;
    }
    const Tile scanned = scan(team, zip({tile}), 1, false, [](const auto& a, const auto& c) {
                           return ElementParts{a[0] + c[0]};
                         }).part(0);
    const Tile sums = map(scanned.rearranged(layout, 1), [&](Value each) { return sum + each; });
    for (int i = 0; i < kScanRun; i += spec.width)
      write_if(live & (column + i < length), out.pointer({column + i}),
               convert(sums.slots(i, spec.width), out.dtype()));
    sum = over_lanes(
        select(equal(origin[1], (spec.lanes - 1) * kScanRun), sums.slots(kScanRun - 1, 1), 0));
  });
  if (spec.totals) write_if(live & equal(origin[1], 0), total, over_lanes(sum));
  return std::move(b).finish();
}

const Family& cumsum_family() {
  static const Family family{"cumsum", build_cumsum};
  return family;
}

// The lanes that a line of this length has work for, up to `most`.
int scan_lanes(int64_t length, int most) {
  return power_of_two_from(
      static_cast<int>(std::clamp<int64_t>(ceil_div<int64_t>(length, kScanRun), 1, most)));
}

// Both are lines.
void add_scan(Planner& planner, const TensorArg& x, const TensorArg& out,
              const ScanConfig& config) {
  ScanSpec spec{x.dtype, out.dtype, config.lanes, run_width(out, run_width(x, kScanRun)),
                config.down};
  const Signature signature = signature_of(spec);
  check_range("split", config.split, 1, 1 << 16);
  const int64_t lines = x.size(0) * x.size(1), length = x.size(2);
  const auto span_length =
      round_up<int64_t>(ceil_div<int64_t>(length, config.split), int64_t{config.lanes} * kScanRun);
  if (lines > kMaxExtent || span_length > kMaxExtent)
    fail("{} lines of {} elements are too many. Split the call.", lines, length);
  const int64_t spans = ceil_div(length, span_length);
  // With one span no total is read.
  const TensorArg totals = spans > 1 ? planner.workspace(spec.sums(), {lines, 1, spans}) : out;
  const LaunchPlan launch{
      .grid = linear_grid(ceil_div<int64_t>(lines, kScanThreads / config.lanes) * spans),
      .block = {kScanThreads},
      .arguments = signature.pack({{"x", x},
                                   {"out", out},
                                   {"totals", totals},
                                   {"inner", x.size(1)},
                                   {"spans", spans},
                                   {"lines", lines},
                                   {"span_length", span_length},
                                   {"length", length}})};
  if (spans > 1) {
    spec.totals = true;
    planner.add({.family = &cumsum_family(),
                 .spec = Settings::of(spec, 3),
                 .launch = launch,
                 .auxiliary = true});
    spec.totals = false;
    add_scan(planner, totals, totals, {scan_lanes(spans, kScanThreads)});
    planner.steps.back().auxiliary = true;
  }
  planner.add({&cumsum_family(), Settings::of(spec, 3), launch});
}

int scanned_axis(const Call& call) {
  return checked_axis(call.get<int64_t>("axis", -1), call["x"].rank());
}

void check_cumsum(Call& call) {
  const TensorArg& x = call["x"];
  scanned_axis(call);
  const DType usual = is_fp8(x.dtype)        ? DType::F32
                      : is_float(x.dtype)    ? x.dtype
                      : is_unsigned(x.dtype) ? DType::U64
                                             : DType::I64;
  check_scan_types(x.dtype, call.output("out", result_type(call, usual), x.shape).dtype);
}

// If the call must be batch-invariant, the one configuration that it may have.
std::optional<ScanConfig> invariant_scan(const Call& call) {
  if (!is_batch_invariant(call) || is_integer(call["x"].dtype)) return std::nullopt;
  const bool down = scanned_axis(call) + 1 < call["x"].rank();
  const int64_t length = call["x"].size(scanned_axis(call));
  const int lanes = scan_lanes(length, down ? 8 : kScanThreads);
  return ScanConfig{lanes, down,
                    static_cast<int>(std::clamp<int64_t>(length / lanes / kScanRun / 8, 1, 1024))};
}

std::vector<Candidate> cumsum_candidates(const Call& call, const Machine& machine) {
  if (call["x"].elements() == 0) return {{Settings::of(ScanConfig(), 1)}};
  if (const auto only = invariant_scan(call))
    return {{Settings::of(*only, 1), {streaming(2 * call["x"].size_in_bytes())}}};
  Planner scratch(machine, 0);
  const TensorArg x = lines_to_read(scratch, call["x"], scanned_axis(call));
  const int64_t lines = x.size(0) * x.size(1), length = x.size(2);
  const bool down = lines > 1 && std::abs(x.stride(x.size(1) > 1 ? 1 : 0)) < std::abs(x.stride(2));
  const int across = down ? power_of_two_from(static_cast<int>(std::min<int64_t>(lines, 32))) : 1;
  const int lanes = scan_lanes(length, kScanThreads / across);
  const auto groups = static_cast<double>(ceil_div<int64_t>(lines, kScanThreads / lanes));
  const double tiles = std::ceil(static_cast<double>(length) / (lanes * kScanRun));
  const double filling = std::min(tiles, std::ceil(8.0 * machine.compute_units / groups));
  std::vector<Candidate> all;
  for (const double split : {1.0, std::max(filling, 2.0)}) {
    Work work{.bytes = x.size_in_bytes(),
              .workgroups = groups * split,
              .occupancy = 6,
              .steps = std::ceil(tiles / split),
              .step = {.operations = 150.0 * kScanThreads},
              .stages = 0.7};
    std::vector<Work> launches;
    if (split > 1) launches = {work, streaming(8 * split * static_cast<double>(lines))};
    work.bytes += call["out"].size_in_bytes();
    launches.push_back(work);
    all.push_back({Settings::of(ScanConfig{lanes, down, static_cast<int>(split)}, 1), launches});
  }
  return all;
}

void plan_cumsum(const Call& call, const Settings& config, Planner& planner) {
  if (const auto only = invariant_scan(call); only && *only != config.as<ScanConfig>())
    fail("to be batch-invariant, the configuration must be {}.", spec_text(*only, 1));
  const TensorArg x = lines_to_read(planner, call["x"], scanned_axis(call));
  DenseResults results(planner);
  add_scan(planner, x, lines_to_write(results, call["out"], scanned_axis(call)),
           config.as<ScanConfig>());
  results.deliver();
}

}  // namespace

Operation cumsum_operation() {
  return {
      .name = "cumsum",
      .ports = {{.name = "x", .in_place = true}, {"out", Port::Role::Output}},
      .options = {{"axis", OptionKind::Integer}, {"out_dtype", OptionKind::Type}, kBatchInvariant},
      .check = check_cumsum,
      .candidates = cumsum_candidates,
      .plan = plan_cumsum,
      .families = {&cumsum_family()},
      .samples = {"x=bf16[32768,4096]", "x=f32[4,151936]", "x=i32[4096,4096] axis=0"},
  };
}

}  // namespace rocke
