// With z a token's logits after scale and cap, t its target, e the smoothing and V the vocabulary:
//
//   loss        = log sum exp z - (1 - e) z[t] - e mean z
//   gradient[j] = scale (softmax(z)[j] - (1 - e) [j = t] - e / V) slope of the cap at j
//
// The first pass finds the largest z, the sum of the exponentials and the sum of z together. The
// second writes the gradient over the logits, which it takes from LDS or the cache as far as the
// row fits there. So memory sees each logit read once and written once.
//
// An ignored token has a loss and a gradient of zero, whatever its logits hold. One whose target is
// outside the vocabulary has NaN for both.
#include "kernels/loss/loss_rows.h"

#include <cfloat>
#include <cmath>

#include "kernels/common/views.h"
#include "kernels/rowwise/rows.h"

namespace rocke {
namespace {

using namespace tile;

class TokenLoss {
 public:
  explicit TokenLoss(RowKernel& rows) : rows_(rows) {}

  void build() {
    rows_.fetch({"x"});
    summarize();
    Value loss = largest_ - chosen_;
    if (smooths_)
      loss = (1.0 - smoothing()) * loss + smoothing() * (largest_ - total_ / vocabulary());
    loss = select(valid_, loss + ir::log(sum_), std::nan(""));
    rows_.write_one("losses", rows_.each_row(select(ignored_, 0.0, loss)), zero_);
    if (rows_.has("out")) write_gradients();
  }

 private:
  using Summary = RowKernel::Summary;

  static Value spread(Value scalar, Value like) { return splat(scalar, like.type().count); }
  Value scalar(std::string_view name) const { return rows_.read_one(name, zero_).slots(0, 1); }
  Value smoothing() const { return rows_.number("smoothing"); }
  Value vocabulary() const { return convert(rows_.number("vocabulary"), DType::F32); }

  // A logit under the cap, as a fraction of it.
  Value fraction(Value x) const { return ir::tanh(x * spread(rows_.number("inverse_cap"), x)); }
  Value capped(Value x) const {
    if (caps_) return fraction(x) * spread(rows_.number("cap"), x);
    return rows_.has("logit_scale") ? x * spread(rows_.number("logit_scale"), x) : x;
  }

  // Each thread sums under its own largest so far. That is never -inf, which would give NaN.
  void summarize() {
    const Value least = b_.real(-FLT_MAX), none = b_.real(0);
    const auto rescaled = [](const Summary& own, const Tile& largest) {
      return own[1] * map(own[0] - largest, ir::exp_ftz);
    };
    // The target's logit goes through the exchange, so no thread overwrites it before all have it.
    Tile chosen;
    if (!rows_.resumes())
      chosen = map(rows_.read_one("x", column_),
                   [&](Value x) { return capped(convert(x, DType::F32)); });
    std::vector<Value> start = {least, none, b_.real(-HUGE_VAL)};
    if (smooths_) start.push_back(none);
    const Summary all = rows_.summarize(
        start,
        [&](Summary& own) {
          const Tile z = map(rows_.read("x"), [&](Value x) { return capped(x); });
          const Tile largest = map(own[0], rows_.reduce_piece(least, maximum, z), maximum);
          own[1] = rescaled(own, largest) +
                   rows_.reduce_piece(none, std::plus(), map(z - largest, ir::exp_ftz));
          own[0] = largest;
          if (smooths_) own[3] = own[3] + rows_.reduce_piece(none, std::plus(), z);
        },
        [&](const Summary& own, Value) {
          const Tile largest = rows_.combine_threads(own[0], maximum);
          Summary merged = {largest, rows_.combine_threads(rescaled(own, largest), std::plus()),
                            rows_.combine_threads(rows_.resumes() ? own[2] : chosen, maximum)};
          if (smooths_) merged.push_back(rows_.combine_threads(own[3], std::plus()));
          return merged;
        });
    largest_ = all[0].slots(0, 1);
    sum_ = all[1].slots(0, 1);
    chosen_ = all[2].slots(0, 1);
    if (smooths_) total_ = all[3].slots(0, 1);
  }

  void write_gradients() {
    Value scale = rows_.number("factor");
    if (rows_.has("dloss")) scale = scale * convert(scalar("dloss"), DType::F32);
    if (rows_.has("divisor")) scale = scale / scalar("divisor");
    scale = select(valid_, scale, std::nan(""));
    const Value of_power = scale / sum_;
    const Value of_all = smooths_ ? 0.0 - scale * smoothing() / vocabulary() : b_.real(0);
    const Value of_target = of_all - (smooths_ ? scale * (1.0 - smoothing()) : scale);
    const Value target = column_ - convert(rows_.span_start(), DType::I32);
    rows_.sweep([&] {
      const Tile logits = rows_.read("x");
      const Tile terms = map(rows_.columns(), [&](Value column) {
        return select(equal(column, target), of_target, of_all);
      });
      rows_.write("out", map(logits, terms, [&](Value x, Value term) {
                    Value gradient = fma(ir::exp_ftz(capped(x) - spread(largest_, x)),
                                         spread(of_power, x), term);
                    if (caps_) gradient = gradient * (1.0 - fraction(x) * fraction(x));
                    return select(ignored_, b_.zero(x.type()), gradient);
                  }));
    });
  }

  RowKernel& rows_;
  Builder& b_ = rows_.builder();
  const bool smooths_ = rows_.has("smoothing"), caps_ = rows_.has("cap");
  const Value zero_ = b_.integer(0);
  const Value target_ = wide(scalar("target"));
  const Value ignored_ = equal(target_, rows_.number("ignore_index"));
  const Value valid_ = (target_ >= 0) & (target_ < wide(rows_.number("vocabulary")));
  const Value column_ = select(valid_, convert(target_, DType::I32), 0);
  Value largest_, sum_, chosen_, total_;
};

// All tokens are one row.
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

RowJob total_job(const char* function, const LossRule& rule, const TensorArg& target,
                 const TensorArg& total) {
  RowJob job{&loss_total_family(), RowJob::Kind::Whole, {1, target.size(0)}, function};
  job.auxiliary = true;
  job.add("target", with_axis(target, 0));
  job.add_beside("out", with_axis(total, 0));
  job.add_integer("ignore_index", rule.ignore_index, DType::I64);
  return job;
}

}  // namespace

const Family& token_loss_family() {
  static const Family family =
      row_family("token_loss", [](RowKernel& rows) { TokenLoss(rows).build(); });
  return family;
}

const Family& loss_total_family() {
  static const Family family = row_family("loss_total", total_of_tokens);
  return family;
}

RowJob token_loss_job(const LossRule& rule, const TensorArg& logits, const TensorArg& target,
                      const TensorArg& losses) {
  RowJob job{&token_loss_family(), RowJob::Kind::Whole, logits.shape};
  job.summaries = 1;
  job.effort = rule.softcap ? 4 : 1.5;
  job.add("x", logits);
  job.add_beside("target", with_axis(target, -1));
  job.add_beside("losses", with_axis(losses, -1));
  job.add_integer("ignore_index", rule.ignore_index, DType::I64);
  job.add_integer("vocabulary", logits.size(-1));
  if (rule.smoothing > 0) job.add_real("smoothing", rule.smoothing);
  if (rule.softcap) {
    job.add_real("cap", *rule.softcap);
    job.add_real("inverse_cap", rule.logit_scale / *rule.softcap);
  } else if (rule.logit_scale != 1) {
    job.add_real("logit_scale", rule.logit_scale);
  }
  return job;
}

void add_logit_gradients(RowJob& job, const GradientScale& scale) {
  job.passes = 2;
  job.add("out", TensorArg(job.tensors[0].view));
  job.add_real("factor", scale.factor);
  if (scale.dloss) job.add_beside("dloss", with_axis(*scale.dloss, -1));
  if (scale.divisor) job.add_beside("divisor", with_axis(*scale.divisor, -1));
}

void add_target_count(Planner& planner, const LossRule& rule, const TensorArg& target,
                      double factor, const TensorArg& count) {
  RowJob job = total_job("target_count", rule, target, count);
  job.add_real("factor", factor);
  add_rows(planner, job);
}

void add_loss_total(Planner& planner, const LossRule& rule, const TensorArg& target,
                    const TensorArg& losses, bool mean, const TensorArg& total) {
  RowJob job = total_job(mean ? "loss_mean" : "loss_sum", rule, target, total);
  job.add("losses", with_axis(losses, 0));
  add_rows(planner, job);
}

}  // namespace rocke
