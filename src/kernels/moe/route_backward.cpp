// The gradient of the logits of `route` and `topk_softmax`. The choice itself has none, so a bias
// and groups count only through the ids. With s the scores and g = scale dweights:
//
//   ds[id of j] = g[j]                       the other experts have none
//   renormalized, ds = (g - mean) / total    total = sum of s[id], mean = sum of g s[id] / total
//
//   sigmoid      dlogits = ds s (1 - s)
//   softmax      dlogits = s (ds - sum of ds s)
#include <cmath>

#include "kernels/common/checks.h"
#include "kernels/rowwise/job.h"
#include "kernels/rowwise/rows.h"
#include "support/error.h"

namespace rocke {
namespace {

using namespace tile;

void differentiate_route(RowKernel& rows) {
  Builder& b = rows.builder();
  const size_t function = rows.function_among({"route_dsoftmax", "route_dsoftmax_renormalized",
                                               "route_dsigmoid", "route_dsigmoid_renormalized"});
  const bool renormalizes = function % 2 == 1;
  std::optional<SoftmaxSums> softmax;
  if (function < 2) softmax.emplace(rows, [&] { return rows.read("logits"); });
  const auto scores = [&](const Tile& logits) {
    return softmax ? map(softmax->powers(logits), softmax->sum, std::divides())
                   : map(logits, ir::sigmoid);
  };
  // An id that names no expert is -1, and takes no part.
  const auto each_choice = [&](const Carried& carried, const auto& take) {
    b.loop(b.integer(0), rows.number("k"), b.integer(1), carried, [&](Value j) {
      const Value id = wide(rows.read_one("ids", j).slots(0, 1));
      const Value dweight = convert(rows.read_one("dweights", j).slots(0, 1), DType::F32);
      take(convert(select((id >= 0) & (id < wide(rows.length())), id, -1), DType::I32),
           dweight * rows.number("scale"));
    });
  };

  Value total = b.real(0), inner = total;
  each_choice({&total, &inner}, [&](Value id, Value g) {
    const Value score =
        scores(convert(rows.read_one("chosen", max(id, 0)), DType::F32)).slots(0, 1);
    total = total + select(id >= 0, score, 0.0);
    inner = inner + select(id >= 0, g * score, 0.0);
  });
  // As in the forward pass, the sum starts just above zero.
  constexpr double kLeastTotal = 1e-20;
  total = total + kLeastTotal;
  const Value mean = inner / total;
  if (renormalizes) inner = mean * (kLeastTotal / total);

  rows.sweep([&] {
    const Tile columns = rows.columns(), logits = rows.read("logits");
    Tile ds = map(columns, [&](Value) { return b.real(0); });
    each_choice(ds.carried(), [&](Value id, Value g) {
      const Value own = renormalizes ? (g - mean) / total : g;
      ds = map(ds, columns,
               [&](Value sum, Value column) { return select(equal(column, id), sum + own, sum); });
    });
    const Tile rest = softmax ? ds - rows.each_row(inner)
                              : ds * map(logits, [](Value x) { return ir::sigmoid(0.0 - x); });
    rows.write("dlogits", rest * scores(logits));
  });
}

const Family& route_backward_family() {
  static const Family family = row_family("route_backward", differentiate_route);
  return family;
}

std::string route_backward_function(const Call& call) {
  size_t index = 0;
  Setting score("score", index, {"softmax", "sigmoid"});
  score.read(call.get<std::string>("score", "softmax"));
  return format("route_d{}{}", score.show(), call.get<bool>("renormalize") ? "_renormalized" : "");
}

void check_route_backward(Call& call) {
  const TensorArg& logits = call["logits"];
  const TensorArg& ids = call["ids"];
  require_float("logits", logits.dtype);
  require_float("dweights", call["dweights"].dtype);
  require_index("ids", ids.dtype);
  if (logits.rank() == 0 || ids.rank() == 0) fail("logits and ids must each have an axis.");
  Extents shape = logits.shape;
  shape.back() = ids.size(-1);
  require_shape(call, "ids", shape);
  require_shape(call, "dweights", shape);
  route_backward_function(call);
  if (!std::isfinite(static_cast<float>(call.get("scale", 1.0))))
    fail("scale is {}, but must be finite in float32.", call.get<double>("scale"));
  require_float("dlogits", call.output("dlogits", logits.dtype, logits.shape, false).dtype);
}

RowJob route_backward_job(const Call& call) {
  RowJob job{.family = &route_backward_family(),
             .kind = RowJob::Kind::Whole,
             .shape = call["logits"].shape,
             .function = route_backward_function(call),
             .passes = 3,
             .invariant = true};  // which also gives each thread a single row
  job.add_ports(call, {"logits", "dlogits"});
  for (const char* port : {"dweights", "ids"}) job.add_beside(port, call[port]);
  job.add_beside("chosen", call["logits"]);
  job.add_integer("k", call["ids"].size(-1));
  job.add_real("scale", call.get("scale", 1.0));
  return job;
}

}  // namespace

Operation route_backward_operation() {
  return {
      .name = "route_backward",
      .ports = {{"dweights"}, {"logits"}, {"ids"}, {"dlogits", Port::Role::Output}},
      .options = {{"score", OptionKind::Text},
                  {"renormalize", OptionKind::Flag},
                  {"scale", OptionKind::Real}},
      .check = check_route_backward,
      .candidates =
          [](const Call& call, const Machine& machine) {
            return row_candidates(route_backward_job(call), machine);
          },
      .plan = [](const Call& call, const Settings& config,
                 Planner& planner) { add_rows(planner, route_backward_job(call), config); },
      .families = {&route_backward_family()},
      .samples = {"dweights=f32[64,4] logits=bf16[64,32] ids=i32[64,4] renormalize=yes"},
  };
}

}  // namespace rocke
