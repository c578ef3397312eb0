#include "kernels/rowwise/job.h"

#include <algorithm>

#include "kernels/common/access.h"
#include "kernels/common/views.h"
#include "kernels/rowwise/arranged.h"
#include "support/error.h"
#include "support/numbers.h"

namespace rocke {
namespace {

using Kind = RowJob::Kind;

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
  tensors.back().shared = tensor.rank() == 1 && shape.size() > 1;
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
  tensors.back().table = true;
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

std::vector<Candidate> row_candidates(const RowJob& job, const Machine& machine) {
  const ArrangedRows rows(without_tail(job));
  std::vector<Candidate> all;
  for (const RowConfig& config : configs_for(rows, machine))
    all.push_back({Settings::of(config, 3), work_of(rows, rows.configured(config), machine)});
  if (all.empty()) fail("a row has {} elements, which is too many. Split the call.", rows.columns);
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
  ArrangedRows work(job);
  if (work.rows == 0 || (work.columns == 0 && job.kind == Kind::Elements)) return;
  RowSpec spec = work.with(config.access).value_or(*work.with(RowAccess::Plain));
  spec.config = config;
  check_row_spec(spec, planner.machine.target);
  const bool in_stages = config.split > 1 && job.kind != Kind::Reduction;
  if (in_stages) {
    if (job.summaries == 0) fail("only norms, softmax and reductions take split.");
    if (config.split > config.lanes)
      fail("split={} needs as many lanes to merge its parts, not {}.", config.split, config.lanes);
    Extents shape = work.job.shape;
    shape.back() = int64_t{job.summaries} * kSummaryFields * config.split;
    work.job.add_beside("partials", planner.workspace(DType::F32, shape));
    work = ArrangedRows(work.job);
  }
  spec = work.configured(config);
  const int64_t length = work.span_length(spec);
  if (length > tile::kMaxExtent || (in_stages && work.columns > tile::kMaxExtent))
    fail("a row has {} elements; the limit is {}.", work.columns, tile::kMaxExtent);
  if (!config.loop && (spec.spans ? length > spec.piece_columns()
                                  : work.runs(spec) > int64_t{config.lanes} * config.chunks))
    fail("lanes={} chunks={} hold {} elements of a row, but it has {}. Add loop=yes.", config.lanes,
         config.chunks, spec.piece_columns(), length);

  NamedArguments arguments = job.values;
  arguments.set("rows", work.rows).set("columns", work.columns);
  arguments.set("spans", work.spans(spec)).set("span_length", length);
  for (int axis = 1; axis < spec.axes; ++axis)
    arguments.set(format("size{}", axis), work.job.shape[axis]);
  for (const RowJob::Tensor& tensor : work.job.tensors) arguments.set(tensor.name, tensor.view);
  const int64_t workgroups = config.resident > 0
                                 ? resident_workgroups(work.rows, config, planner.machine)
                                 : work.workgroups(spec);
  const int last = in_stages ? job.summaries + 1 : 0;
  for (spec.stage = std::min(last, 1); spec.stage <= last; ++spec.stage)
    planner.add({.family = job.family,
                 .spec = Settings::of(spec),
                 .launch = {.grid = linear_grid(workgroups),
                            .block = {static_cast<uint32_t>(config.lanes * config.rows)},
                            .arguments = signature_of(spec).pack(arguments)},
                 .auxiliary = job.auxiliary || spec.stage < last});
}

void add_rows(Planner& planner, const RowJob& job, const Settings& config) {
  add_rows(planner, job, row_config(job, planner.machine, config));
}

Operation row_operation(Operation op, RowJob (*describe)(const Call&)) {
  const auto job = [describe](const Call& call) {
    RowJob described = describe(call);
    described.invariant = is_batch_invariant(call);
    return described;
  };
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
