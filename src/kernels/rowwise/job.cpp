#include "kernels/rowwise/job.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "kernels/common/access.h"
#include "kernels/common/views.h"
#include "support/error.h"
#include "support/numbers.h"

namespace rocke {
namespace {

using Kind = RowJob::Kind;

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

// The widest run that fills 16 bytes of the narrowest type, but at most 32 of the widest.
int widest_run(const RowJob& job, int axis) {
  int narrowest = 8;
  int widest = 1;
  for (const RowJob::Tensor& tensor : job.tensors) {
    if (!tensor.full || tensor.view.stride(axis) == 0) continue;
    narrowest = std::min(narrowest, bytes(tensor.view.dtype));
    widest = std::max(widest, bytes(tensor.view.dtype));
  }
  return std::min(16 / narrowest, 32 / widest);
}

// A job with its axes folded, and all of its spec that no configuration changes.
struct Arranged {
  explicit Arranged(const RowJob& given)
      : job(with_axes(given, given.shape.size() - 1, leading_axes(given, given.shape.size() - 1))),
        columns(job.shape.back()) {
    spec.function = job.function;
    spec.axes = static_cast<int>(job.shape.size()) - 1;
    if (spec.axes > kMostRowAxes)
      fail("its strides leave {} axes that cannot be joined; the limit is {}. Pass dense copies.",
           spec.axes + 1, kMostRowAxes + 1);
    for (int axis = 0; axis < spec.axes; ++axis) rows *= job.shape[axis];
    if (rows > tile::kMaxExtent)
      fail("it has {} rows; the limit is {}. Split the call.", rows, tile::kMaxExtent);
    const TensorArg& first = job.tensors[0].view;
    spec.down = job.kind != Kind::Elements && first.stride(-1) != 1 && first.stride(-2) == 1;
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
    for (const RowJob::Tensor& tensor : job.tensors) {
      const TensorArg view = along_runs(tensor.view);
      const bool run = view.stride(-1) == 1 && (tensor.full || spec.down) &&
                       run_width(view, spec.width) == spec.width;
      spec.operands.push_back({tensor.name, view.dtype,
                               run                    ? Reach::Run
                               : view.stride(-1) == 0 ? Reach::Same
                                                      : Reach::Apart});
    }
    spec.operands.insert(spec.operands.end(), job.numbers.begin(), job.numbers.end());
  }

  RowSpec configured(const RowConfig& config) const {
    RowSpec made = spec;
    made.config = config;
    made.spans = spans(made) > 1;
    return made;
  }

  int64_t spans(const RowSpec& with) const {
    if (job.kind != Kind::Elements || with.config.loop) return with.config.split;
    return ceil_div<int64_t>(columns, with.piece_columns());
  }

  int64_t span_length(const RowSpec& with) const {
    return round_up<int64_t>(ceil_div(columns, spans(with)), with.piece_columns());
  }

  int64_t workgroups(const RowSpec& with) const {
    return ceil_div<int64_t>(rows, with.piece_rows()) * spans(with);
  }

  RowJob job;
  RowSpec spec;
  int64_t rows = 1;
  int64_t columns;
};

std::vector<Work> work_of(const Arranged& rows, const RowSpec& spec, const Target& target) {
  const RowConfig& config = spec.config;
  const int size = bytes(spec.operands[0].dtype);
  const int threads = config.lanes * config.rows;
  const int held = config.chunks * spec.width;
  const int passes = rows.job.passes;
  double indices = 1;  // each picks one row of a table
  for (const RowJob::Tensor& tensor : rows.job.tensors)
    if (!tensor.full && is_integer(tensor.view.dtype))
      indices = tensor.view.size_in_bytes() / bytes(tensor.view.dtype);
  double moved = 0;
  for (const RowJob::Tensor& tensor : rows.job.tensors)
    moved += tensor.view.size_in_bytes() * (tensor.pitch != 0 ? indices : 1);
  // A row that is read again is mostly still in the cache.
  if (config.loop) moved += 0.3 * (passes - 1) * rows.job.tensors[0].view.size_in_bytes();
  // Neighbouring threads should cover a whole line of the cache. Rows shorter than one of its
  // sectors share that with their neighbours in any case.
  const auto extent = static_cast<double>(spec.down ? rows.rows : rows.columns);
  const double covered = (spec.down ? config.rows : config.lanes) * spec.width;
  if (extent * size >= 32)
    moved *= std::sqrt(std::max(1.0, std::min(extent, 128.0 / size) / covered));
  const auto workgroups = static_cast<double>(rows.workgroups(spec));
  const double steps = config.loop
                           ? passes * std::max(1.0, static_cast<double>(rows.span_length(spec)) /
                                                        spec.piece_columns())
                           : 1;
  const bool barriers =
      rows.job.kind != Kind::Elements && (spec.down ? threads : config.lanes) > target.wave_size;
  const int passes_in_step = config.loop ? 1 : passes;
  const double exchanges = barriers ? passes * (1 + threads / 256.0) / 5 : 0;
  std::vector<Work> all = {
      {.bytes = moved,
       .workgroups = workgroups,
       .occupancy = 1.0 * std::max(1, std::min(2048, 65536 / (24 + held * 3 / 2)) / threads),
       .steps = steps,
       .step = {.operations = rows.job.effort * threads * (held * 3 + 24) * passes_in_step,
                .bytes = moved / std::max(workgroups, 1.0) / steps},
       .stages = config.loop ? 1.5 : 4,
       // A thread goes through its own elements one after another.
       .round_trips = 0.45 + steps * passes_in_step * held / 200 + exchanges}};
  if (config.split > 1)
    all.push_back(streaming(4.0 * static_cast<double>(rows.rows) * config.split));
  return all;
}

// The columns from `first` of a job of elements.
RowJob part_of(RowJob job, int64_t first, int64_t count) {
  job.shape.back() = count;
  for (RowJob::Tensor& tensor : job.tensors)
    if (tensor.full) tensor.view = narrowed(tensor.view, -1, first, count);
  return job;
}

// One long row of odd length would move an element at a time, so its last few go apart.
int64_t odd_tail(const RowJob& job) {
  const int64_t columns = job.shape.back();
  return job.kind == Kind::Elements && job.shape.size() == 1 && columns > 65536 ? columns % 16 : 0;
}

RowJob without_tail(const RowJob& job) { return part_of(job, 0, job.shape.back() - odd_tail(job)); }

}  // namespace

void RowJob::add(std::string name, const TensorArg& tensor) {
  tensors.push_back({std::move(name), stretched(tensor, shape), true});
}

void RowJob::add_ports(const Call& call, std::initializer_list<std::string_view> names) {
  for (const std::string_view name : names)
    if (const TensorArg* tensor = call.find(name)) add(std::string(name), *tensor);
}

void RowJob::add_beside(std::string name, const TensorArg& tensor) {
  Extents own = shape;
  own.back() = tensor.size(-1);
  tensors.push_back({std::move(name), stretched(tensor, own), false});
}

void RowJob::add_table(const std::string& name, const TensorArg& table) {
  add(name, without_axis(table, 0));
  tensors.back().pitch = table.size(0) > 1 ? table.stride(0) : 0;
  add_integer(name + "_pitch", table.stride(0), DType::I64);
}

void RowJob::add_real(const std::string& name, double value) {
  numbers.push_back({name, DType::F32, Reach::Number});
  values.set(name, value);
}

void RowJob::add_integer(const std::string& name, int64_t value, DType dtype) {
  numbers.push_back({name, dtype, Reach::Number});
  values.set(name, value);
}

RowJob RowJob::flattened() const {
  return with_axes(*this, shape.size(), leading_axes(*this, shape.size()));
}

std::vector<Candidate> row_candidates(const RowJob& job, const Machine& machine) {
  constexpr int kMostHeld = 32;
  const Arranged work(without_tail(job));
  const int width = work.spec.width;
  const int64_t runs = std::max<int64_t>(work.columns / (work.spec.down ? 1 : width), 1);
  std::vector<Candidate> all;
  const auto offer = [&](RowConfig config) {
    // Going down, it takes more rows to cover a line of the cache.
    const bool taller = work.spec.down && config.lanes * config.rows <= 128;
    for (int i = 0; i < (taller ? 2 : 1); ++i, config.rows *= 2)
      all.push_back(
          {Settings::of(config, 3), work_of(work, work.configured(config), machine.target)});
  };
  const int most_lanes = work.spec.down || job.kind == Kind::Elements ? 256 : kMaxBlockSize;
  for (int lanes = 1; lanes <= most_lanes && lanes < 2 * runs; lanes *= 2) {
    // Small workgroups leave few registers of a compute unit unused.
    const int rows = std::max(128 / lanes, 1);
    // A thread of the largest workgroups has half the registers.
    const int most = std::clamp(kMostHeld / width / (lanes > 512 ? 2 : 1), 1, 8);
    const int64_t needed = ceil_div<int64_t>(runs, lanes);
    if (needed <= most) {
      offer(
          {lanes, rows, static_cast<int>(needed <= 4 ? needed : std::bit_ceil<uint64_t>(needed))});
    } else if (job.kind == Kind::Elements) {
      for (int chunks = 1; lanes == most_lanes && chunks <= most; chunks *= 2)
        offer({lanes, rows, chunks});
    } else if (lanes >= 32 || work.spec.down) {
      const int64_t splits =
          job.kind == Kind::Reduction ? std::clamp<int64_t>(needed / most / 2, 1, 4096) : 1;
      for (int split = 1; split <= splits; split *= 4)
        if (work.columns / split <= tile::kMaxExtent / 2 || job.kind != Kind::Reduction)
          offer({lanes, rows, most, true, split});
    }
  }
  if (all.empty()) fail("a row has {} elements, which is too many. Split the call.", work.columns);
  return all;
}

RowConfig row_config(const RowJob& job, const Machine& machine, const Settings& given) {
  if (!given.empty()) return given.as<RowConfig>();
  return ranked(row_candidates(job, machine), machine)[0].config.as<RowConfig>();
}

void add_rows(Planner& planner, const RowJob& job, const RowConfig& config) {
  if (const int64_t tail = odd_tail(job); tail > 0) {
    add_rows(planner, without_tail(job), config);
    return add_rows(planner, part_of(job, job.shape.back() - tail, tail));
  }
  const Arranged work(job);
  if (work.rows == 0 || (work.columns == 0 && job.kind == Kind::Elements)) return;
  RowSpec spec = work.spec;
  spec.config = config;
  check_row_spec(spec, planner.machine.target);
  if (config.split > 1 && job.kind != Kind::Reduction)
    fail("only sums and other reductions take split.");
  spec = work.configured(config);
  const int64_t length = work.span_length(spec);
  if (length > tile::kMaxExtent)
    fail("a row has {} elements; the limit is {}.", work.columns, tile::kMaxExtent);
  if (!config.loop && length > spec.piece_columns())
    fail("lanes={} chunks={} hold {} elements of a row, but it has {}. Add loop=yes.", config.lanes,
         config.chunks, spec.piece_columns(), length);

  NamedArguments arguments = job.values;
  arguments.set("rows", work.rows).set("columns", work.columns);
  arguments.set("spans", work.spans(spec)).set("span_length", length);
  for (int axis = 1; axis < spec.axes; ++axis)
    arguments.set(format("size{}", axis), work.job.shape[axis]);
  for (const RowJob::Tensor& tensor : work.job.tensors) arguments.set(tensor.name, tensor.view);
  planner.add({.family = job.family,
               .spec = Settings::of(spec),
               .launch = {.grid = linear_grid(work.workgroups(spec)),
                          .block = {static_cast<uint32_t>(config.lanes * config.rows)},
                          .arguments = signature_of(spec).pack(arguments)},
               .auxiliary = job.auxiliary});
}

void add_rows(Planner& planner, const RowJob& job, const Settings& config) {
  add_rows(planner, job, row_config(job, planner.machine, config));
}

Operation row_operation(Operation op, RowJob (*job)(const Call&)) {
  op.candidates = [job](const Call& call, const Machine& machine) {
    return row_candidates(job(call), machine);
  };
  if (op.plan) return op;
  op.plan = [job](const Call& call, const Settings& config, Planner& planner) {
    add_rows(planner, job(call), config);
  };
  return op;
}

}  // namespace rocke
