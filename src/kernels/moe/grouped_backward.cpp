// The gradients of out = alpha a b[group] + bias[group], which grouped_gemm computes:
//
//   da = alpha dout b[group]'       another grouped product, if b is given
//   db = alpha a' dout              over each group's rows, if a is given
//   dbias = the sum of dout         likewise, with return_dbias
#include "kernels/common/checks.h"
#include "kernels/common/views.h"
#include "kernels/moe/run_products.h"
#include "support/error.h"

namespace rocke {
namespace {

void check_grouped_backward(Call& call) {
  const TensorArg dout = require_rank(call, "dout", 2, "[rows, N]");
  const TensorArg sizes = require_rank(call, "group_sizes", 1, "[groups]");
  require_float("dout", dout.dtype);
  require_type("group_sizes", sizes.dtype, {DType::I32});
  const int64_t rows = dout.size(0), n = dout.size(1), groups = sizes.size(0);
  check_range("the number of groups", groups, 1, 1 << 20);
  check_range("the number of rows", rows, 0, tile::kMaxExtent);
  const auto result = [&](std::string_view port, const Extents& shape) {
    const DType type = call.get("out_dtype", dout.dtype);
    require_float(port, call.output(port, type, shape, call.has("out_dtype")).dtype);
  };
  for (const auto& [operand, gradient] : {std::pair("b", "da"), {"a", "db"}}) {
    if (call.has(operand)) require_type(operand, call[operand].dtype, {dout.dtype});
    if (call.has(gradient) && !call.has(operand)) fail("{} needs {}.", gradient, operand);
  }
  if (call.has("b")) {
    const int64_t k = require_rank(call, "b", 3, "[groups, K, N]").size(1);
    require_shape(call, "b", {groups, k, n});
    require_shape(call, "a", {rows, k});
    result("da", {rows, k});
  }
  if (call.has("a")) {
    const int64_t k = require_rank(call, "a", 2, "[rows, K]").size(1);
    require_shape(call, "a", {rows, k});
    result("db", call.get<bool>("transposed") ? Extents{groups, n, k} : Extents{groups, k, n});
  }
  if (call.get<bool>("return_dbias") || call.has("dbias"))
    call.output("dbias", DType::F32, {groups, n});
  else if (!call.has("a") && !call.has("b"))
    fail<TypeError>("it has nothing to compute. Give b for da, a for db, or return_dbias.");
}

RunProducts products_for_db(const Call& call) {
  const TensorArg& db = call["db"];
  return {call["a"], call["dout"], call.get<bool>("transposed") ? permuted(db, {0, 2, 1}) : db,
          call.get("alpha", 1.0)};
}

Call product_for_da(const Call& call) {
  Call product(operation("grouped_gemm"));
  product.set("a", call["dout"]);
  product.set("b", permuted(call["b"], {0, 2, 1}));
  product.set("group_sizes", call["group_sizes"]);
  product.set("out", call["da"]);
  product.set_option("alpha", call.get("alpha", 1.0));
  return product;
}

// A configuration is that of db.
std::vector<Candidate> grouped_backward_candidates(const Call& call, const Machine& machine) {
  std::vector<Candidate> all = call.has("db")
                                   ? run_products_candidates(products_for_db(call), machine)
                                   : std::vector<Candidate>(1);
  std::vector<Work> rest = {streaming(call.has("dbias") * call["dout"].size_in_bytes())};
  if (call.has("da") && call["da"].elements() > 0)
    std::ranges::move(best_candidate(product_for_da(call), machine).work, std::back_inserter(rest));
  for (Candidate& each : all) each.work.insert(each.work.end(), rest.begin(), rest.end());
  return all;
}

void plan_grouped_backward(const Call& call, const Settings& config, Planner& planner) {
  if (!call.has("db") && !config.empty()) fail("config= is that of db, which needs a.");
  if (call.has("da")) planner.run(product_for_da(call));
  if (!call.has("db") && !call.has("dbias")) return;
  const GroupRuns runs = add_run_list(planner, call["group_sizes"], call["dout"].size(0));
  if (call.has("db")) add_run_products(planner, runs, products_for_db(call), config);
  if (call.has("dbias")) add_run_sums(planner, runs, call["dout"], call["dbias"]);
}

double grouped_backward_flops(const Call& call) {
  const int64_t k =
      (call.has("a") ? call["a"].size(1) : 0) + (call.has("b") ? call["b"].size(1) : 0);
  return 2.0 * static_cast<double>(call["dout"].elements()) * static_cast<double>(k);
}

}  // namespace

Operation grouped_gemm_backward_operation() {
  using enum Port::Role;
  return {
      .name = "grouped_gemm_backward",
      .ports = {{"dout"},
                {"group_sizes"},
                {"a", Input, true},
                {"b", Input, true},
                {"da", Output, true},
                {"db", Output, true},
                {"dbias", Output, true}},
      .options = {{"alpha", OptionKind::Real},
                  {"transposed", OptionKind::Flag},
                  {"return_dbias", OptionKind::Flag},
                  {"out_dtype", OptionKind::Type},
                  kBatchInvariant},
      .check = check_grouped_backward,
      .candidates = grouped_backward_candidates,
      .plan = plan_grouped_backward,
      .flops = grouped_backward_flops,
      .families = {&moe_run_list_family(), &moe_run_products_family(), &moe_run_sums_family()},
      .samples = {"dout=bf16[512,256] group_sizes=i32[4] a=bf16[512,128] return_dbias=yes"},
  };
}

}  // namespace rocke
