// The library's GEMM kernel, for every target and schedule. main_loop.h draws one tile and its
// waves. This file deals the tiles of c to workgroups, in one of five ways:
//
//   tiles      | 0 | 1 | 2 | 3 |           workgroup i takes tile i, or if it is persistent
//              | 4 | 5 | 6 | 7 |           every gridDim-th tile from there
//
//   groups     | 0 | 1 |  rows of b[0]     the same, with the tiles of all groups numbered in
//              | 2 | 3 |  rows of b[1]     order, from their sizes or from the list of groups.h
//
//   split_k    |-run 0-|-run 1-|           each tile's steps along k are cut into runs
//
//   split_last                             the same, for only the tiles of the last round
//
//   stream_k   |-run 0---|-run 1---|-run 2---|     whole tiles while all workgroups get one, then
//              |----tile 8----|----tile 9----|     equal runs across the tiles that are left
//
// For each tile a workgroup runs the main loop, and then the epilogue: scales, bias and activation,
// residual, conversion. A run leaves its sums in a slot of the workspace instead. Either the last
// run to do so adds them up and goes on to the epilogue, or finish.cpp does in a second launch.
#include "kernels/gemm/epilogue.h"
#include "kernels/gemm/groups.h"
#include "kernels/gemm/universal.h"
#include "kernels/operation.h"
#include "tile/interleave.h"
#include "tile/shared_sum.h"

namespace rocke {
namespace {

using namespace tile;

// A tile, and the part of its sum that one workgroup takes.
struct Job : GemmTile {
  Value first_step, steps;  // all of them if not given
  Value run, tile;          // for partial sums; see GemmParameters::slot
  Value partial;            // if given: whether they are partial
};

class GemmKernel {
 public:
  GemmKernel(Builder& b, const GemmPlan& plan)
      : b_(b),
        plan_(plan.loop),
        config_(plan.spec.config),
        form_(plan.spec.form),
        p_(gemm_signature(plan.spec, &plan.loop).declare(b, /*waits=*/false), form_),
        loop_(b, plan.loop),
        team_(loop_.team()),
        epilogue_(team_, form_, p_),
        ticket_(form_.finishes ? SharedSum::allocate(b) : Value()) {}

  void build() {
    wait_for_earlier_kernels(b_);
    loop_.run([&] {
      if (form_.listed) return take_listed();
      if (form_.work == GemmWork::Groups) return take_groups();
      if (form_.has_partials()) return take_runs();
      loop_.for_each(tiles(), [&](Value index) { compute({tile_of(index)}); });
    });
  }

 private:
  Value all_steps() const { return ir::ceil_div(p_.k, config_.tile[2]); }

  Value tiles() const {
    const Point counts = loop_.counts(p_.m, p_.n);
    return form_.batched ? counts[0] * counts[1] * p_["batches"] : counts[0] * counts[1];
  }

  GemmTile tile_of(Value index) const {
    const Point counts = loop_.counts(p_.m, p_.n);
    const auto [batch, within] = locate_tile(p_, index, counts[0] * counts[1]);
    return {loop_.origin_of(within, counts), batch, p_.m};
  }

  // The units are the whole tiles, then each run's part in its first tile, then in its second.
  void take_runs() {
    loop_.deal(p_["units"], [&](Value unit) {
      const Value partial = unit >= p_["whole"];
      const auto [second, dealt] = divide(select(partial, unit - p_["whole"], 0), p_["runs"]);
      // Each kind is put in order apart, or some workgroups would get a whole tile for a part.
      const Value run = undo_round_robin(dealt, p_["runs"], config_.order);
      const Value tile = run * p_["share"] / p_["padded"] + second;
      const Value start = run * p_["share"] - tile * p_["padded"];
      const Value first = select(partial, max(start, 0), 0);
      const Value steps =
          select(partial, min(start + p_["share"], all_steps()), all_steps()) - first;
      const Value index =
          select(partial, p_["whole"] + tile, undo_round_robin(unit, p_["whole"], config_.order));
      b_.branch((steps > 0) & (index < tiles()), loop_.carried(), [&] {
        compute({tile_of(index), first, steps, run, tile,
                 form_.work == GemmWork::StreamK ? partial : Value()});
      });
    });
  }

  void take_listed() {
    const Point counts = {count_of_listed_tiles(p_), loop_.counts(p_.m, p_.n)[1]};
    loop_.for_each(counts[0] * counts[1], [&](Value index) {
      const Point at = tile_at(index, counts, config_.order);
      const auto [first, end, group] = listed_tile(p_, at[0]);
      const Value blank = equal(group, p_["batches"]);
      const Point origin = {
          first + b_.op(Opcode::BlockIdX) % config_.pipeline.cluster * config_.tile[0],
          at[1] * (config_.tile[1] / form_.halves())};
      compute({{origin, {b_.integer(0), min(group, p_["batches"] - 1)}, end, blank},
               {},
               select(blank, 0, all_steps())});
    });
  }

  // The tiles of all groups are numbered in order, and dealt round-robin. Rows past the last group
  // are one more, with nothing to sum.
  void take_groups() {
    const int cluster = config_.pipeline.cluster;
    const Value workers = b_.op(Opcode::GridDimX) / cluster;
    const Value groups = p_["batches"];
    const auto size_of = [&](Value group) {
      const Value at = advance(p_["group_sizes"],
                               convert(min(group, groups - 1), DType::I64) * p_["group_stride"]);
      return b_.op(Opcode::Load, {at}, {0, 4}, DType::I32);
    };
    Value next = undo_round_robin(b_.op(Opcode::BlockIdX) / cluster, workers, config_.order);
    Value row = b_.integer(0);
    Value ahead = size_of(row);
    b_.loop(b_.integer(0), groups + 1, b_.integer(1),
            Carried{&next, &row, &ahead} + loop_.carried(), [&](Value group) {
              const Value blank = equal(group, groups);
              const Value given = team_.target().has(Feature::Amdgpu) ? uniform(ahead) : ahead;
              const Value size = select(blank, p_.m - row, min(max(given, 0), p_.m - row));
              ahead = size_of(group + 1);
              const Point counts = loop_.counts(size, p_.n);
              const Value count = counts[0] * counts[1];
              b_.loop(next, count, workers, Carried{&next} + loop_.carried(), [&](Value index) {
                const Point at = loop_.origin_of(index, counts);
                const Batch batch = {b_.integer(0), min(group, groups - 1)};
                compute({{{row + at[0], at[1]}, batch, row + size, blank},
                         {},
                         select(blank, 0, all_steps())});
                next = index + workers;
              });
              next = next - count;
              row = row + size;
            });
  }

  MainLoopJob operands(const Job& job) const {
    TensorView a = job.of(p_.a);
    TensorView b = matrix_at(p_.b, job.batch);
    // A pipeline copies past the last step. Past the end of a run it then reads nothing.
    if (job.first_step)
      for (const auto& [view, matrix] : {std::pair(&a, &form_.a), {&b, &form_.b}})
        view->extents[1] = min(view->extents[1], (job.first_step + job.steps) *
                                                     (config_.tile[2] / matrix->per_unit()));
    MainLoopJob work{job.steps ? job.steps : all_steps()};
    work.first_step = job.first_step;
    work.a_row = job.origin[0];
    work.b_rows = {job.origin[1] * (form_.interleaved ? 2 : 1), job.origin[1] + p_.n};
    if (form_.gathers) work.gathered = gathered_rows(p_, a, job.origin[0], job.end);
    // Scaled atoms finish too soon to hide the making of six descriptors.
    const auto source = plan_.micro ? sliding_rows_of : rows_of;
    work.a = source(a, work.a_row, job.first_step);
    work.b = [=, rows = work.b_rows, first = job.first_step](int row, Value step, Shape shape) {
      return source(b, rows[row / shape[0]], first)(0, step, shape);
    };
    for (int kind = 0; kind < kBlockKinds; ++kind)
      if (const auto& blocks = plan_.form.blocks[kind])
        work.blocks[kind] = {*blocks, matrix_at(p_.tensor(kBlockNames[kind]), job.batch)};
    return work;
  }

  void compute_and_finish(const Job& job) {
    // A whole tile has no counter, but reads the first.
    const Value tile = job.partial ? select(job.partial, job.tile, 0) : job.tile;
    const std::array<Value, 2> runs = p_.runs_in(tile);
    const SharedSum sum(team_, ticket_, advance(p_["arrivals"], tile * 8), runs[1] - runs[0]);
    std::vector<Tile> parts;
    loop_.compute(operands(job), [&](int, const Tile& sums) {
      parts.push_back(sums);
      if (std::ssize(parts) < plan_.parts) return;
      Value whole = b_.integer(1, DType::I1);
      Carried carried = {&whole};
      for (Tile& part : parts) carried = carried + part.carried();
      b_.branch(job.partial ? job.partial : whole, carried, [&] {
        whole = sum.add(p_.slot(runs[0] + tile, p_.m, config_).base, job.run - runs[0], parts,
                        form_.slots_at_once);
        // The next tile's copies would overwrite the ticket.
        if (config_.persistent && plan_.pipeline.lends_lds()) team_.sync();
      });
      b_.when(whole, [&] {
        for (int part = 0; part < plan_.parts; ++part)
          write(job, job.origin + Coord{part * plan_.rows(0), 0}, parts[part]);
      });
    });
  }

  void compute(const Job& job) {
    if (form_.finishes) return compute_and_finish(job);
    loop_.compute(operands(job), [&](int row, const Tile& sums) {
      const Point origin = job.origin + Coord{row, 0};
      if (job.partial)
        b_.branch(
            job.partial, {}, [&] { write_partial(job, row, sums); },
            [&] { write(job, origin, sums); });
      else if (job.run)
        write_partial(job, row, sums);
      else
        write(job, origin, sums);
    });
  }

  void write_partial(const Job& job, int row, const Tile& sums) const {
    const TensorView slot = p_.slot(job.run + job.tile, p_.m - job.origin[0], config_);
    const Layout order =
        plan_.has_paired_columns() ? interleaved(sums.layout(), 1, 4, 8, 32) : sums.layout();
    store(team_, slot.window({b_.integer(row), b_.integer(0)}, sums.shape()),
          {order, sums.chunks()});
  }

  void write(const Job& job, const Point& origin, Tile sums) const {
    const TensorView c = job.of(p_.c);
    // A piece of the result needs two pieces of gated sums, so those are joined first.
    const bool scaled = form_.gated || epilogue_.scales_whole_tiles();
    if (scaled) sums = epilogue_.scaled(job, sums, origin);
    if (form_.gated) sums = epilogue_.activated(job, sums, origin);
    const Writer::Epilogue finish = [&](Tile piece, const Point& at) {
      if (!scaled) piece = epilogue_.scaled(job, piece, at);
      return epilogue_.stored(job, form_.gated ? piece : epilogue_.activated(job, piece, at), at);
    };
    const auto fast = [&] { loop_.writer().write(c, origin, sums, finish); };
    if (!job.blank || config_.store != StorePath::Tma) return fast();
    // TMA knows where c ends, but not where the group does.
    const Value inside = origin[0] + sums.shape()[0] <= job.end;
    const Writer direct(team_, {team_.target(), StorePath::Direct, sums.layout(), c.dtype(),
                                c.form.inner, plan_.pipeline.lds_bytes});
    b_.branch(inside, {}, fast, [&] { direct.write(c, origin, sums, finish); });
  }

  Builder& b_;
  const MainLoopPlan& plan_;
  const GemmConfig& config_;
  const GemmForm& form_;
  GemmParameters p_;
  MainLoop loop_;
  const Team& team_;
  GemmEpilogue epilogue_;
  Value ticket_;
};

ir::KernelDef build_gemm(const Settings& spec, const Target& target) {
  const GemmPlan plan = plan_gemm(spec.as<GemmSpec>(), target);
  if (plan.spec.arguments != GemmArguments::Strided) return build_universal_gemm(plan);
  Builder b(kernel_name(plan.spec), &target);
  GemmKernel(b, plan).build();
  return std::move(b).finish();
}

}  // namespace

const Family& gemm_family() {
  static const Family family{"gemm", build_gemm};
  return family;
}

}  // namespace rocke
