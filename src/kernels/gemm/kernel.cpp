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
        loop_(b, plan.loop),
        team_(loop_.team()) {}

  void build() {
    loop_.run([&] { for_each_job([&](const Job& job) { compute(job); }); });
  }

 private:
  MainLoopJob work(const Job& job, GlobalView a, GlobalView b, Value k) const {
    a.extents[1] = b.extents[1] = k;
    return {ir::ceil_div(k, config_.tile[2]), rows_of(a, job.origin[0]), rows_of(b, job.origin[1])};
  }

  void compute(const Job& job) {
    const GlobalView a = p_.a.at(job.batch);
    const GlobalView b = p_.b.at(job.batch);
    const auto finish = [&](int row, const Tile& sums) {
      write(loop_.writer(), job, job.origin + Coord{row, 0}, sums);
    };
    if (!p_.inputs_aligned) return loop_.compute(work(job, a, b, p_.k), finish);
    // rocKE's arguments work at any alignment: inputs that break the form take the slow loop.
    loop_.compute(work(job, a, b, select(p_.inputs_aligned, p_.k, 0)), finish, [&] {
      return work(job, unaligned(a), unaligned(b), select(p_.inputs_aligned, 0, p_.k));
    });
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
      return convert(load(team_, from.at(job.batch).window(at, layout.shape()), layout),
                     DType::F32);
    };
    if (form_.beta)
      sums = map(sums, fetch(p_.c, {true, true}),
                 [&](Value x, Value old) { return fma(old, splat(p_.beta, x.type().count), x); });
    if (form_.bias)
      sums = map(sums, fetch(p_.bias, form_.bias->varies),
                 [](Value x, Value bias) { return x + bias; });
    return convert(map(sums, [&](Value x) { return activate(form_.activation, x); }),
                   form_.c.dtype);
  }

  void write(const Writer& writer, const Job& job, const Point& origin, const Tile& sums) const {
    const GlobalView c = p_.c.at(job.batch);
    const auto finish = [&](const Tile& piece, const Point& at) {
      return epilogue(job, piece, at);
    };
    if (!p_.output_aligned) return writer.write(c, origin, sums, finish);

    const Tile result = finish(sums, origin);
    const auto unchanged = [](const Tile& piece, const Point&) { return piece; };
    b_.release_lds(0);
    const Writer slow(team_, {team_.target(), StorePath::Elements, result.layout(), result.dtype(),
                              c.form.inner, plan_.loop.pipeline.lds_bytes});
    b_.branch(
        p_.output_aligned, {}, [&] { writer.write(c, origin, result, unchanged); },
        [&] { slow.write(unaligned(c), origin, result, unchanged); });
  }

  void for_each_job(const std::function<void(const Job&)>& compute) {
    const bool packed = form_.arguments == GemmArguments::Packed;
    const Value x = b_.op(Opcode::BlockIdX);
    const Value y = b_.op(Opcode::BlockIdY);
    const Value zero = b_.integer(0);
    std::array<Value, 2> batch = {zero, packed && form_.batched ? b_.op(Opcode::BlockIdZ) : zero};
    if (packed && !config_.persistent && config_.order == TileOrder())
      return compute({{y * config_.tile[0], x * config_.tile[1]}, batch});

    const Point counts = loop_.counts(p_.m, p_.n);
    const Value per_matrix = counts[0] * counts[1];
    const Value total = p_.batches ? per_matrix * p_.batches : per_matrix;
    const auto take = [&](Value index) {
      if (p_.batches) {
        const auto [matrix, within] = divide(index, per_matrix);
        batch = divide(matrix, p_.inner_batches);
        index = within;
      }
      compute({loop_.origin_of(index, counts), batch});
    };
    if (!packed) return loop_.for_each(total, take);
    const Value width = b_.op(Opcode::GridDimX);
    const Value first = y * width + x;
    const auto in_order = [&](Value index) { take(undo_round_robin(index, total, config_.order)); };
    if (config_.persistent)
      b_.loop(first, total, width * b_.op(Opcode::GridDimY), loop_.carried(), in_order);
    else
      b_.when(first < total, [&] { in_order(first); });
  }

  Builder& b_;
  const GemmPlan& plan_;
  const GemmConfig& config_;
  const GemmForm& form_;
  GemmParameters p_;
  MainLoop loop_;
  const Team& team_;
};

}  // namespace

ir::KernelDef build_gemm(const GemmPlan& plan) {
  Builder b(kernel_name(plan.spec), plan.target);
  GemmKernel(b, plan).build();
  return std::move(b).finish();
}

}  // namespace rocke
