// merge_attention: the results of attention over several sets of keys, as that over all of them.
//
//   part 0   | out |  * exp(lse 0 - largest)
//   part 1   | out |  * exp(lse 1 - largest)   ->   their sum / the weights' sum   ->   out
//   ...
//
// A thread takes a run of up to eight columns of one token and head. It goes through the parts once
// for the largest lse, and again for the sum. A part whose lse is infinite saw no key, and its
// output is not read.
#include <cfloat>
#include <limits>

#include "ir/math.h"
#include "kernels/common/access.h"
#include "kernels/common/checks.h"
#include "kernels/common/views.h"
#include "kernels/operation.h"
#include "support/error.h"
#include "support/numbers.h"
#include "tile/team.h"

namespace rocke {
namespace {

constexpr int kPartsThreads = 256;

struct PartsSpec {
  DType outs = DType::F16, out = DType::F16;
  int width = 1;  // elements that a thread takes
};

std::vector<Setting> settings_of(PartsSpec& spec) {
  return {{"outs", spec.outs}, {"out", spec.out}, {"width", spec.width}};
}

// [part, batch, token, head, column], of which lses lack the last and the results the first.
Signature parts_signature(const PartsSpec& spec) {
  return Signature()
      .tensor("outs", spec.outs, 5)
      .tensor("lses", DType::F32, 4)
      .tensor("out", spec.out, 4)
      .tensor("lse", DType::F32, 3)
      .integers({"parts", "threads"})
      .divisor("runs")
      .divisor("heads")
      .divisor("tokens");
}

ir::KernelDef build_parts(const Settings& settings, const Target& target) {
  using namespace tile;
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  const auto spec = settings.as<PartsSpec>();
  require_float("outs", spec.outs);
  require_float("out", spec.out);
  if (!is_power_of_two(spec.width) || spec.width > 8)
    fail("width is {}, but must be 1, 2, 4 or 8.", spec.width);
  Builder b("merge_attention", &target);
  b.definition().block_size = kPartsThreads;
  const Parameters p = parts_signature(spec).declare(b);
  const Value thread = b.op(Opcode::BlockIdX) * kPartsThreads + b.op(Opcode::ThreadIdX);
  b.when(thread < p["threads"], [&] {
    const auto [row, run] = p.divisor("runs").divide(thread);
    const auto [line, head] = p.divisor("heads").divide(row);
    const auto [batch, token] = p.divisor("tokens").divide(line);
    const Index at = {batch, token, head, run * spec.width};
    // Some libraries give +inf for a row that saw nothing.
    const auto lse_of = [&](Value part) {
      const Value lse = p.tensor("lses").load({part, at[0], at[1], at[2]});
      return select(equal(lse, kInfinity), -kInfinity, lse);
    };
    const auto each_part = [&](const Carried& carried, const std::function<void(Value)>& body) {
      b.loop(b.integer(0), p["parts"], b.integer(1), carried, body);
    };

    Value top = b.real(-FLT_MAX), total = b.real(0);
    each_part({&top, &total}, [&](Value part) {
      const Value lse = lse_of(part), higher = max(top, lse);
      total = fma(total, ir::exp(top - higher), ir::exp(lse - higher));
      top = higher;
    });
    // The weights sum to 1, so outputs at the top of the range do not overflow.
    Value sum = b.zero(ir::Type::vector(DType::F32, spec.width));
    each_part({&sum}, [&](Value part) {
      const Value lse = lse_of(part), empty = equal(lse, -kInfinity);
      const Value x = read_if(
          empty ^ 1, p.tensor("outs").pointer({part, at[0], at[1], at[2], at[3]}), spec.width);
      const Value weight = select(empty, 0.0, ir::exp(lse - top) / total);
      sum = fma(convert(x, DType::F32), splat(weight, spec.width), sum);
    });
    write_if(b.integer(1, DType::I1), p.tensor("out").pointer(at), convert(sum, spec.out));
    write_if(equal(at[3], 0), p.tensor("lse").pointer({at[0], at[1], at[2]}), top + ir::log(total));
  });
  return std::move(b).finish();
}

const Family& parts_family() {
  static const Family family{"merge_attention", build_parts};
  return family;
}

void check_parts(Call& call) {
  const TensorArg& outs = call["outs"];
  if (outs.rank() != 5)
    require_rank(call, "outs", 4, "[parts, tokens, heads, dim] or [parts, batch, seq, heads, dim]");
  require_float("outs", outs.dtype);
  require_type("lses", call["lses"].dtype, {DType::F32});
  Extents totals(outs.shape.begin(), outs.shape.end() - 1);
  std::swap(totals.back(), totals[totals.size() - 2]);
  if (call["lses"].shape != totals)
    fail(
        "lses has shape {}, but must have {}: the heads come before the tokens, as attention gives "
        "them.",
        shape_text(call["lses"].shape), shape_text(totals));
  check_range("the head size", outs.size(-1), 1, INT32_MAX);
  check_range("the number of parts", outs.size(0), 0, INT32_MAX);
  const DType type = result_type(call, outs.dtype);
  require_float("out", type);
  const TensorArg& out = call.output("out", type, {outs.shape.begin() + 1, outs.shape.end()});
  check_range("the number of elements of out", out.elements(), 0, tile::kMaxExtent);
  call.output("lse", DType::F32, {totals.begin() + 1, totals.end()});
}

void plan_parts(const Call& call, const Settings& config, Planner& planner) {
  if (!config.empty()) fail("it has no configuration to choose.");
  const auto batched = [&](std::string_view port, int axis) {
    return call["outs"].rank() == 5 ? call[port] : with_axis(call[port], axis);
  };
  const TensorArg outs = batched("outs", 1), out = batched("out", 0);
  const PartsSpec spec{outs.dtype, out.dtype, run_width(out, run_width(outs, 8))};
  const int64_t threads = out.elements() / spec.width;
  const NamedArguments arguments = {{"outs", outs},
                                    {"lses", permuted(batched("lses", 1), {0, 1, 3, 2})},
                                    {"out", out},
                                    {"lse", permuted(batched("lse", 0), {0, 2, 1})},
                                    {"parts", outs.size(0)},
                                    {"threads", threads},
                                    {"runs", out.size(3) / spec.width},
                                    {"heads", out.size(2)},
                                    {"tokens", out.size(1)}};
  planner.add({&parts_family(),
               Settings::of(spec),
               {.grid = {static_cast<uint32_t>(ceil_div<int64_t>(threads, kPartsThreads))},
                .block = {kPartsThreads},
                .arguments = parts_signature(spec).pack(arguments)}});
}

}  // namespace

Operation merge_attention_operation() {
  using enum Port::Role;
  return {.name = "merge_attention",
          .ports = {{"outs"}, {"lses"}, {"out", Output}, {"lse", Output}},
          .options = {{"out_dtype", OptionKind::Type}},
          .check = check_parts,
          .candidates =
              [](const Call& call, const Machine&) {
                const double moved = call["outs"].size_in_bytes() + call["out"].size_in_bytes();
                return std::vector<Candidate>{{.work = {streaming(moved)}}};
              },
          .plan = plan_parts,
          .families = {&parts_family()},
          .samples = {"outs=bf16[2,4096,32,128] lses=f32[2,32,4096]"}};
}

}  // namespace rocke
