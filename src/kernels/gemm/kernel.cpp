// The GEMM kernel, for every target and schedule.
#include "kernels/gemm/parameters.h"
#include "kernels/gemm/spec.h"

namespace rocke {
namespace {

using namespace tile;

// One tile of one matrix of the batch.
struct Job {
  Point origin;
  std::array<Value, 2> batch;
};

// A form that holds for any matrix.
GlobalView unaligned(GlobalView view) {
  view.form = {view.form.inner, 1, true};
  return view;
}

class GemmKernel {
 public:
  GemmKernel(Builder& b, const GemmPlan& plan)
      : b_(b),
        plan_(plan),
        config_(plan.spec.config),
        form_(plan.spec.form),
        p_(declare_gemm_parameters(b, plan.spec)),
        team_(b, plan.mma.threads()),
        mma_(team_, plan.mma, config_.interleave),
        pipe_(Pipeline::make(team_, plan.pipeline)) {}

  void build() {
    if (plan_.pipeline.lends_lds) b_.release_lds(0);
    const Writer writer(team_, plan_.writer);
    const auto compute = [&](const Job& job) {
      // Inputs that break the form are left out here, and summed by rescue().
      const Value k = p_.inputs_aligned ? select(p_.inputs_aligned, p_.k, 0) : p_.k;
      GlobalView a = p_.a.at(job.batch);
      GlobalView b = p_.b.at(job.batch);
      a.extents[1] = b.extents[1] = k;
      pipe_->feed(steps(k), loaders(job, a, b), [&] {
        std::vector<Tile> sums(plan_.parts, mma_.zeros());
        accumulate(*pipe_, sums);
        if (p_.inputs_aligned) rescue(job, sums);
        for (int part = 0; part < plan_.parts; ++part)
          write(writer, job, job.origin + Coord{part * part_rows(), 0}, mma_.result(sums[part]));
      });
    };
    pipe_->run([&] { for_each_job(compute); }, [&] { writer.finish(); });
  }

 private:
  int part_rows() const { return config_.tile[0] / plan_.parts; }
  Value steps(Value k) const { return ir::ceil_div(k, config_.tile[2]); }

  std::vector<Loader> loaders(const Job& job, const GlobalView& a, const GlobalView& b) const {
    std::vector<Loader> all;
    for (const Stream& stream : plan_.streams) {
      const Value row = stream.common ? job.origin[1] : job.origin[0] + stream.phase * part_rows();
      all.emplace_back([row, shape = stream.shape, view = stream.common ? b : a](Value step) {
        return view.window({row, step * shape[1]}, shape);
      });
    }
    return all;
  }

  void accumulate(Pipeline& pipe, std::vector<Tile>& sums) const {
    Carried carried;
    for (Tile& part : sums) carried = carried + part.carried();
    pipe.loop(carried, [&](Value) {
      Operand b;
      for (int part = 0; part < plan_.parts; ++part) {
        const std::vector<Operand> operands = pipe.acquire(part);
        if (part == 0) b = operands[1];
        sums[part] = mma_(operands[0], b, sums[part]);
        pipe.release(part);
      }
    });
  }

  // The same loop fed one element at a time, so that rocKE's arguments work at any alignment.
  void rescue(const Job& job, std::vector<Tile>& sums) const {
    b_.release_lds(0);
    const PipelineOptions options{Schedule::Single, CopyEngine::Elements, 1, false};
    const auto slow = Pipeline::make(team_, {team_.target(), team_.threads(), options, plan_.streams});
    slow->feed(steps(select(p_.inputs_aligned, 0, p_.k)),
               loaders(job, unaligned(p_.a.at(job.batch)), unaligned(p_.b.at(job.batch))),
               [&] { accumulate(*slow, sums); });
  }

  Tile epilogue(const Job& job, Tile sums, const Point& origin) const {
    if (form_.alpha) sums = map(sums, [&](Value x) { return x * splat(p_.alpha, x.type().count); });
    const auto fetch = [&](const BatchedView& from, std::array<bool, 2> varies) {
      Layout layout = sums.layout();
      Point at = origin;
      for (const int axis : {0, 1}) {
        if (varies[axis]) continue;
        layout = layout.collapsed(axis);
        at[axis] = b_.integer(0);
      }
      return convert(load(team_, from.at(job.batch).window(at, layout.shape()), layout), DType::F32);
    };
    if (form_.beta)
      sums = map(sums, fetch(p_.c, {true, true}),
                 [&](Value x, Value old) { return fma(old, splat(p_.beta, x.type().count), x); });
    if (form_.bias)
      sums = map(sums, fetch(p_.bias, form_.bias->varies), [](Value x, Value bias) { return x + bias; });
    return convert(map(sums, [&](Value x) { return activate(form_.activation, x); }), form_.c.dtype);
  }

  void write(const Writer& writer, const Job& job, const Point& origin, const Tile& sums) const {
    const GlobalView c = p_.c.at(job.batch);
    const auto finish = [&](const Tile& piece, const Point& at) { return epilogue(job, piece, at); };
    if (!p_.output_aligned) return writer.write(c, origin, sums, finish);

    const Tile result = finish(sums, origin);
    const auto unchanged = [](const Tile& piece, const Point&) { return piece; };
    b_.release_lds(0);
    const Writer slow(team_, {team_.target(), StorePath::Elements, result.layout(), result.dtype(),
                              c.form.inner, plan_.pipeline.lds_bytes});
    b_.branch(p_.output_aligned, {}, [&] { writer.write(c, origin, result, unchanged); },
              [&] { slow.write(unaligned(c), origin, result, unchanged); });
  }

  // The workgroups of a cluster take tiles one above the other, so they share b.
  void for_each_job(const std::function<void(const Job&)>& compute) const {
    const bool packed = form_.arguments == GemmArguments::Packed;
    const int cluster = config_.pipeline.cluster;
    const int rows = config_.tile[0];
    const int columns = config_.tile[1];
    const Value x = b_.op(Opcode::BlockIdX);
    const Value y = b_.op(Opcode::BlockIdY);
    const Value zero = b_.integer(0);
    std::array<Value, 2> batch = {zero, packed && form_.batched ? b_.op(Opcode::BlockIdZ) : zero};
    if (packed && !config_.persistent && config_.order == TileOrder())
      return compute({{y * rows, x * columns}, batch});

    const Point counts = {ir::ceil_div(p_.m, rows * cluster), ir::ceil_div(p_.n, columns)};
    const Value per_matrix = counts[0] * counts[1];
    const Value total = p_.batches ? per_matrix * p_.batches : per_matrix;
    const auto take = [&](Value index) {
      index = undo_round_robin(index, total, config_.order);
      if (p_.batches) {
        const auto [matrix, within] = divide(index, per_matrix);
        batch = divide(matrix, p_.inner_batches);
        index = within;
      }
      const Point at = tile_at(index, counts, config_.order);
      compute({{(at[0] * cluster + x % cluster) * rows, at[1] * columns}, batch});
    };
    const Value width = b_.op(Opcode::GridDimX);
    const Value first = packed ? y * width + x : x / cluster;
    if (config_.persistent)
      b_.loop(first, total, packed ? width * b_.op(Opcode::GridDimY) : width / cluster,
              pipe_->carried(), take);
    else if (packed)
      b_.when(first < total, [&] { take(first); });
    else
      take(first);
  }

  Builder& b_;
  const GemmPlan& plan_;
  const GemmConfig& config_;
  const GemmForm& form_;
  GemmParameters p_;
  Team team_;
  Mma mma_;
  std::unique_ptr<Pipeline> pipe_;
};

}  // namespace

ir::KernelDef build_gemm(const GemmPlan& plan) {
  Builder b(kernel_name(plan.spec), plan.target);
  b.definition().block_size = plan.pipeline.block_size;
  b.definition().min_waves = plan.spec.config.min_waves;
  GemmKernel(b, plan).build();
  return std::move(b).finish();
}

}  // namespace rocke
