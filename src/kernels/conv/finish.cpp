// Adds the parts of a split sum, in a fixed order, and applies the epilogue. A thread has one run
// of the result. Where the parts are many and the result is small, several threads share a run:
//
//                  runs
//   slice 0   | t0 | t1 | t2 | t3 |     parts 0, 2, 4, ...
//   slice 1   | t4 | t5 | t6 | t7 |     parts 1, 3, 5, ..., then through LDS to slice 0
#include <bit>
#include <numeric>

#include "kernels/conv/problem.h"
#include "kernels/elementwise/copy.h"
#include "support/error.h"
#include "support/numbers.h"

namespace rocke {
namespace {

using namespace tile;

constexpr int kFinishThreads = 256;
constexpr int kPartsAtOnce = 4;

struct FinishSpec {
  int width = 1;  // elements of a run
  ConvEpilogue epilogue;
};

std::vector<Setting> settings_of(FinishSpec& spec) {
  return spec.epilogue.after({{"width", spec.width}});
}

Signature finish_signature(const FinishSpec& spec) {
  Signature signature;
  signature.tensor("sums", DType::F32)
      .integers({"parts", "runs", "slices", "shift"})
      .divisor("row_runs");
  spec.epilogue.add_to(signature);
  return signature;
}

ir::KernelDef build_conv_finish(const Settings& settings, const Target& target) {
  const auto spec = settings.as<FinishSpec>();
  check_form("a run of sums", {1, spec.width}, DType::F32);
  Builder b("conv_finish", &target);
  b.definition().block_size = kFinishThreads;
  const Parameters p = finish_signature(spec).declare(b);
  const ir::Type type = ir::Type::vector(DType::F32, spec.width);
  const int size = type.bits() / 8;
  const Value thread = b.op(Opcode::ThreadIdX), slices = p["slices"];
  const Value slice = thread >> p["shift"];
  const Value run = (linear_workgroup(b) << p["shift"]) + (thread - (slice << p["shift"]));
  const Value exists = run < p["runs"];
  const auto read = [&](Value inside, Value tensor, Value index) {
    return read_if(inside, offset_by(tensor, wide(index) * spec.width), spec.width);
  };

  const Value finishes = exists & equal(slice, 0);
  const Point at = p.divisor("row_runs").divide(run);
  const FilterTerms of_filters(p, finishes, at[1] * spec.width, spec.width);
  const Value residual = p["residual"] ? read(finishes, p["residual"], run) : Value();

  Value sum = b.zero(type);
  b.loop(slice, p["parts"], slices * kPartsAtOnce, {&sum}, [&](Value first) {
    std::array<Value, kPartsAtOnce> terms;
    for (int i = 0; i < kPartsAtOnce; ++i) {
      const Value part = first + slices * i;
      terms[i] =
          read(exists & (part < p["parts"]), p["sums"], wide(part) * wide(p["runs"]) + wide(run));
    }
    for (const Value term : terms) sum = sum + term;
  });
  const Value own = advance(b.allocate_lds(int64_t{kFinishThreads} * size), thread * size);
  b.when(slices > 1, [&] {
    b.op(Opcode::Store, {own, sum}, {0, size});
    b.op(Opcode::Sync);
  });
  b.when(finishes, [&] {
    b.loop(b.integer(1), slices, b.integer(1), {&sum}, [&](Value other) {
      sum = sum + b.op(Opcode::Load, {advance(own, (other << p["shift"]) * size)}, {0, size}, type);
    });
    Value y = of_filters.affine()(sum);
    if (residual) y = y + convert(residual, DType::F32);
    y = ConvActivation(spec.epilogue)(y, [&] { return Point{at[0], at[1] * spec.width}; });
    write_if(exists, offset_by(p["result"], wide(run) * spec.width),
             convert(y, spec.epilogue.result_dtype));
  });
  return std::move(b).finish();
}

}  // namespace

const Family& conv_finish_family() {
  static const Family family{"conv_finish", build_conv_finish};
  return family;
}

Work finish_work(double parts, const TensorArg& result) {
  return streaming(parts * static_cast<double>(result.elements()) * 4);
}

void add_finish(Planner& planner, const ConvProblem& problem, const TensorArg& parts,
                const TensorArg& result) {
  const ConvEpilogue epilogue = ConvEpilogue::of(problem, result);
  const int64_t row =
      epilogue.has_terms() || !epilogue.function.empty() ? result.size(-1) : result.elements();
  const FinishSpec spec{static_cast<int>(std::gcd<int64_t>(row, 4)), epilogue};
  const int64_t runs = result.elements() / spec.width;
  if (runs > kMaxExtent) fail("its result is too large to split. Use split_k=1.");
  const int64_t threads = int64_t{1024} * planner.machine.compute_units;
  int64_t slices = 1;
  while (slices < 32 && slices * kPartsAtOnce < parts.size(0) && slices * runs < threads)
    slices *= 2;
  const int64_t each = kFinishThreads / slices;

  DenseResults results(planner);
  NamedArguments arguments = {{"sums", parts},
                              {"parts", parts.size(0)},
                              {"runs", runs},
                              {"slices", slices},
                              {"shift", std::countr_zero(static_cast<uint64_t>(each))},
                              {"row_runs", row / spec.width},
                              {"result", results.place_of(result)}};
  problem.pass_to(planner, arguments);
  LaunchPlan launch{linear_grid(ceil_div(runs, each)), {kFinishThreads}};
  launch.arguments = finish_signature(spec).pack(arguments);
  planner.add({.family = &conv_finish_family(),
               .spec = Settings::of(spec),
               .launch = std::move(launch),
               .auxiliary = true});
  results.deliver();
}

}  // namespace rocke
