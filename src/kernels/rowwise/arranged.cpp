#include "kernels/rowwise/arranged.h"

#include <algorithm>
#include <numeric>
#include <tuple>

#include "kernels/common/alignment.h"
#include "kernels/common/views.h"
#include "support/error.h"
#include "support/numbers.h"

namespace rocke {
namespace {

// The first `count` axes, in the order of the first tensor's memory, and as few as can be.
std::vector<JointAxis> leading_axes(const RowJob& job, size_t count) {
  std::vector<JointAxis> axes(count);
  for (size_t i = 0; i < count; ++i) {
    axes[i].size = job.shape[i];
    for (const RowJob::Tensor& tensor : job.tensors)
      axes[i].strides.push_back(tensor.view.strides[i]);
  }
  // An axis that repeats the first tensor goes outside those that step through it.
  std::ranges::stable_sort(axes, std::greater(), [](const JointAxis& axis) {
    return axis.strides[0] == 0 ? INT64_MAX : std::abs(axis.strides[0]);
  });
  axes = folded(std::move(axes));
  if (axes.empty()) axes.push_back({1, Extents(job.tensors.size())});
  return axes;
}

// `job` with these axes in place of its first `count`.
RowJob with_axes(RowJob job, size_t count, const std::vector<JointAxis>& axes) {
  const auto replace = [&](Extents& values, const auto& of) {
    values.erase(values.begin(), values.begin() + static_cast<int>(count));
    for (size_t i = axes.size(); i-- > 0;) values.insert(values.begin(), of(axes[i]));
  };
  const auto size = [](const JointAxis& axis) { return axis.size; };
  replace(job.shape, size);
  for (size_t i = 0; i < job.tensors.size(); ++i) {
    replace(job.tensors[i].view.shape, size);
    replace(job.tensors[i].view.strides, [i](const JointAxis& axis) { return axis.strides[i]; });
  }
  return job;
}

bool holds_pairs(const RowJob::Tensor& tensor) { return tensor.view.dtype == DType::FP4E2M1X2; }

// The widest run that fills 16 bytes of the narrowest type, but at most 32 of the widest.
int widest_run(const RowJob& job, int axis) {
  int narrowest = 8;
  int widest = 1;
  for (const RowJob::Tensor& tensor : job.tensors) {
    if (!tensor.full && !holds_pairs(tensor)) continue;
    if (tensor.view.stride(axis) == 0 && !job.invariant) continue;
    narrowest = std::min(narrowest, bytes(tensor.view.dtype));
    widest = std::max(widest, bytes(tensor.view.dtype));
  }
  return std::min(16 / narrowest, 32 / widest);
}

RowSpec plain_spec(const RowJob& job) {
  RowSpec spec{job.function};
  spec.axes = static_cast<int>(job.shape.size()) - 1;
  const TensorArg& first = job.tensors[0].view;
  const bool pairs = std::ranges::any_of(job.tensors, holds_pairs);
  spec.group = job.group;
  spec.down = job.kind != RowJob::Kind::Elements && !job.invariant && !pairs && job.group == 0 &&
              first.stride(-1) != 1 && first.stride(-2) == 1;
  const auto along_runs = [&](const TensorArg& view) {
    return spec.down ? with_axis_last(view, -2) : view;
  };
  bool any = false;
  spec.width = widest_run(job, spec.down ? -2 : -1);
  for (const RowJob::Tensor& tensor : job.tensors) {
    const TensorArg view = along_runs(tensor.view);
    if (!tensor.full || view.stride(-1) != 1) continue;
    spec.width = static_cast<int>(std::gcd<int64_t>(run_width(view, spec.width), tensor.pitch));
    any = true;
  }
  if (!any) spec.width = 1;
  // Strides and alignment can differ with the batch, so they decide only how a run is moved.
  if (job.invariant)
    spec.width = static_cast<int>(std::gcd<int64_t>(widest_run(job, -1), job.shape.back()));
  if (job.group > 0) spec.width = std::min(spec.width, job.group);
  if (pairs) spec.width = std::max(spec.width, 2);
  for (const RowJob::Tensor& tensor : job.tensors) {
    const TensorArg view = along_runs(tensor.view);
    const int width = holds_pairs(tensor) ? spec.width / 2 : spec.width;
    const bool run = view.stride(-1) == 1 && (tensor.full || spec.down || holds_pairs(tensor)) &&
                     run_width(view, width) == width && tensor.pitch % spec.width == 0;
    spec.operands.push_back({tensor.name, view.dtype,
                             run                    ? Reach::Run
                             : view.stride(-1) == 0 ? Reach::Same
                                                    : Reach::Apart});
  }
  spec.operands.insert(spec.operands.end(), job.numbers.begin(), job.numbers.end());
  return spec;
}

// Whether the two have aligned runs of `width` at the same columns of every row.
bool in_phase(const TensorArg& tensor, const TensorArg& anchor, int width) {
  const int unit = std::min(width, 16 / bytes(tensor.dtype));
  const auto phase = [](const TensorArg& of) {
    return static_cast<int64_t>(of.address % 16) / bytes(of.dtype);
  };
  bool same = (phase(tensor) - phase(anchor)) % unit == 0;
  for (int axis = 0; axis + 1 < tensor.rank(); ++axis)
    same = same && (tensor.stride(axis) - anchor.stride(axis)) % unit == 0;
  return same;
}

// Stores that are not whole runs cost the most, so the result's runs are the aligned ones.
std::optional<RowSpec> peeled_spec(const RowJob& job, RowSpec spec, int64_t rows) {
  const RowJob::Tensor* anchor = nullptr;
  for (const RowJob::Tensor& each : job.tensors)
    if (each.full && each.view.stride(-1) == 1 && (!anchor || each.name == "out")) anchor = &each;
  if (!anchor) return std::nullopt;
  spec.width = widest_run(job, -1);
  for (size_t i = 0; i < job.tensors.size(); ++i) {
    const TensorArg& view = job.tensors[i].view;
    if (!job.tensors[i].full || view.stride(-1) != 1) continue;
    // No result repeats one row, and none overlaps a tensor that does.
    const bool repeats = rows > 1 && std::ranges::count(view.strides, 0) == spec.axes;
    spec.operands[i].reach = in_phase(view, anchor->view, spec.width) ? Reach::Run
                             : repeats                                ? Reach::Shifted
                                                                      : Reach::Apart;
  }
  return spec;
}

std::optional<RowSpec> staged_spec(const RowJob& job, RowSpec spec) {
  for (size_t i = 0; i < job.tensors.size(); ++i)
    if (job.tensors[i].full && is_dense(job.tensors[i].view)) spec.operands[i].reach = Reach::Block;
  const bool any = std::ranges::count(spec.operands, Reach::Block, &RowOperand::reach) > 0;
  return any && job.kind != RowJob::Kind::Elements ? std::optional(spec) : std::nullopt;
}

}  // namespace

RowJob RowJob::flattened() const {
  return with_axes(*this, shape.size(), leading_axes(*this, shape.size()));
}

ArrangedRows::ArrangedRows(const RowJob& given)
    : job(with_axes(given, given.shape.size() - 1, leading_axes(given, given.shape.size() - 1))),
      columns(job.shape.back()) {
  if (job.shape.size() > kMostRowAxes + 1)
    fail("its strides leave {} axes that cannot be joined; the limit is {}. Pass dense copies.",
         job.shape.size(), kMostRowAxes + 1);
  for (size_t axis = 0; axis + 1 < job.shape.size(); ++axis) rows *= job.shape[axis];
  if (rows > tile::kMaxExtent)
    fail("it has {} rows; the limit is {}. Split the call.", rows, tile::kMaxExtent);
  const RowSpec plain = plain_spec(job);
  specs_[0] = plain;
  if (plain.down || job.invariant || plain.keeps_columns() ||
      std::ranges::any_of(job.tensors, &RowJob::Tensor::table))
    return;
  specs_[1] = peeled_spec(job, plain, rows);
  specs_[2] = staged_spec(job, plain);
}

// A thread holds about 16 elements, which is near the best for one row and for thousands.
RowConfig ArrangedRows::invariant_config() const {
  const RowSpec& spec = specs_[0].value();
  const int64_t all = runs(spec);
  const int usual = std::clamp(16 / spec.width, 1, 8), most = std::clamp(32 / spec.width, 1, 8);
  const int lanes =
      power_of_two_from(static_cast<int>(std::min<int64_t>(ceil_div<int64_t>(all, usual), 512)));
  if (all > int64_t{lanes} * most) return {kMaxBlockSize, 1, usual, true};
  return {lanes, std::max(128 / lanes, 1), static_cast<int>(ceil_div<int64_t>(all, lanes))};
}

bool ArrangedRows::is_invariant(const RowConfig& config) const {
  const auto order = [](const RowConfig& of) {
    return std::tuple(of.lanes, of.chunks, of.loop, of.split, of.access);
  };
  return order(config) == order(invariant_config());
}

RowSpec ArrangedRows::configured(const RowConfig& config) const {
  if (job.invariant && !is_invariant(config))
    fail("under batch_invariant, rows of {} elements take {}. Leave out config=.", columns,
         Settings::of(invariant_config(), 3).text());
  if (!with(config.access))
    fail(
        "access=peeled is for contiguous rows, and access=staged for dense ones that are summed "
        "or normalised. These tensors need another access.");
  if ((config.early || config.kept > 0 || config.parts > 1) && job.summaries == 0)
    fail("only norms and softmax take early, parts and kept.");
  if (config.resident > 0 && !job.sums_columns) fail("only a norm's backward pass takes resident.");
  RowSpec made = *with(config.access);
  made.config = config;
  made.spans = spans(made) > 1;
  const int64_t least = columns - (made.peeled() ? 2 * (made.margin() + made.width - 1) : 0);
  if (!made.spans && !config.loop && least > 0)
    made.filled = static_cast<int>(
        std::min<int64_t>(least * config.chunks / made.piece_columns(), config.chunks));
  return made;
}

int64_t ArrangedRows::spans(const RowSpec& spec) const {
  if (job.kind != RowJob::Kind::Elements || spec.config.loop) return spec.config.split;
  if (runs(spec) <= int64_t{spec.config.lanes} * spec.config.chunks) return 1;
  return ceil_div<int64_t>(columns, spec.piece_columns());
}

int64_t ArrangedRows::span_length(const RowSpec& spec) const {
  return round_up<int64_t>(ceil_div(columns, spans(spec)), spec.piece_columns());
}

int64_t ArrangedRows::workgroups(const RowSpec& spec) const {
  return ceil_div<int64_t>(rows, spec.piece_rows()) * spans(spec);
}

int64_t ArrangedRows::runs(const RowSpec& spec) const {
  return std::max<int64_t>((columns - 2 * spec.margin()) / (spec.down ? 1 : spec.width), 1);
}

}  // namespace rocke
