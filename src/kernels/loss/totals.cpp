// All tokens are one row of the row skeleton, so one workgroup sums them in a fixed order.
#include "kernels/loss/totals.h"

#include "kernels/common/views.h"
#include "kernels/rowwise/job.h"
#include "kernels/rowwise/rows.h"

namespace rocke {
namespace {

using namespace tile;

void total_of_tokens(RowKernel& rows) {
  enum Function : uint8_t { Count, Mean, Sum };
  const size_t function = rows.function_among({"target_count", "loss_mean", "loss_sum"});
  const auto count = [&] {
    return rows.sum([&] {
      return map(rows.read_raw("target"), [&](Value targets) {
        const Value ignored = splat(rows.number("ignore_index"), targets.type().count);
        return 1.0 - convert(equal(wide(targets), ignored), DType::F32);
      });
    });
  };
  Tile total = function == Count ? count() : rows.sum([&] { return rows.read("losses"); });
  if (function == Count)
    total = map(total, [&](Value n) { return max(n, 1.0) * rows.number("factor"); });
  if (function == Mean) total = map(total, count(), std::divides());
  rows.write_one("out", total, rows.builder().integer(0));
}

RowJob total_job(const char* function, const TensorArg& target, int64_t ignore_index,
                 const TensorArg& total) {
  RowJob job{&loss_total_family(), RowJob::Kind::Whole, {1, target.size(0)}, function};
  job.auxiliary = true;
  job.add("target", with_axis(target, 0));
  job.add_beside("out", with_axis(total, 0));
  job.add_integer("ignore_index", ignore_index, DType::I64);
  return job;
}

}  // namespace

const Family& loss_total_family() {
  static const Family family = row_family("loss_total", total_of_tokens);
  return family;
}

void add_target_count(Planner& planner, const TensorArg& target, int64_t ignore_index,
                      double factor, const TensorArg& count) {
  RowJob job = total_job("target_count", target, ignore_index, count);
  job.add_real("factor", factor);
  add_rows(planner, job);
}

void add_loss_total(Planner& planner, const TensorArg& target, int64_t ignore_index,
                    const TensorArg& losses, bool mean, const TensorArg& total) {
  RowJob job = total_job(mean ? "loss_mean" : "loss_sum", target, ignore_index, total);
  job.add("losses", with_axis(losses, 0));
  add_rows(planner, job);
}

}  // namespace rocke
