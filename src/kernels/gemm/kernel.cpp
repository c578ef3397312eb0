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
// early_inputs.h says how the epilogue's inputs arrive in time, sections.h and stacked.h how one
// launch takes several b, and activated.cpp what the epilogues of training compute.
#include <utility>

#include "kernels/gemm/early_inputs.h"
#include "kernels/gemm/groups.h"
#include "kernels/gemm/sections.h"
#include "kernels/gemm/stacked.h"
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
        early_(loop_, plan_, form_, p_),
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
  // TMA's K is never 0. If LLVM knows that, it does not clear the sums a second time for no steps.
  Value all_steps() const {
    const Value steps = ir::ceil_div(p_.k, config_.tile[2]);
    return config_.pipeline.engine == CopyEngine::Tma ? max(steps, 1) : steps;
  }

  Shape tile_size() const { return {config_.tile[0], config_.tile[1]}; }

  Point tile_counts() const {
    const Point extents = padded_extents(p_, tile_size());
    return loop_.counts(extents[0], extents[1]);
  }

  Value tiles() const {
    const Point counts = tile_counts();
    return form_.batched ? counts[0] * counts[1] * p_["batches"] : counts[0] * counts[1];
  }

  GemmTile tile_of(Value index) const {
    const Point counts = tile_counts();
    const auto [batch, within] = locate_tile(p_, index, counts[0] * counts[1]);
    return tile_in_section(p_, tile_size(), loop_.origin_of(within, counts), batch);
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

  // The rows of a (0) or b (1) from `first_row`. `half` is that of a gated tile.
  TileSource source_of(const Job& job, int side, int half, Value first_row) const {
    if (side == 1 && form_.stacked > 1)
      return stacked_rows_of(p_, form_.stacked, job.batch, first_row, job.first_step);
    TensorView view = side == 0 ? p_.a : p_.b;
    if (!p_.sections.empty() && side == p_.section_axis) {
      const GemmSection& section = job.section ? *job.section : p_.sections[half];
      view = section.matrix;
      first_row = first_row - section.start;
    }
    view = side == 0 && job.blank ? job.of(view) : matrix_at(view, job.batch);
    // A pipeline copies past the last step. Past the end of a run it then reads nothing.
    const int depth = config_.tile[2] / (side == 0 ? form_.a : form_.b).per_unit();
    if (job.first_step)
      view.extents[1] = min(view.extents[1], (job.first_step + job.steps) * depth);
    // Scaled atoms finish too soon to hide the making of six descriptors.
    return (plan_.micro ? sliding_rows_of : rows_of)(view, first_row, job.first_step);
  }

  MainLoopJob operands(const Job& job) const {
    MainLoopJob work{job.steps ? job.steps : all_steps()};
    work.first_step = job.first_step;
    work.a_row = job.origin[0];
    work.b_rows = {job.origin[1] * (form_.interleaved ? 2 : 1), job.origin[1] + p_.n};
    if (form_.gathers) work.gathered = gathered_rows(p_, job.of(p_.a), job.origin[0], job.end);
    work.a = source_of(job, 0, 0, work.a_row);
    std::vector<TileSource> halves;
    for (int half = 0; half < form_.pieces_of_b(); ++half)
      halves.push_back(source_of(job, 1, half, work.b_rows[half]));
    work.b = [halves](int row, Value step, Shape shape) {
      return halves[row / shape[0]](0, step, shape);
    };
    for (int kind = 0; kind < kBlockKinds; ++kind)
      if (const auto& blocks = plan_.form.blocks[kind])
        work.blocks[kind] = {*blocks, matrix_at(p_.tensor(kBlockNames[kind]), job.batch)};
    return work;
  }

  void multiply(const Job& job, const MainLoop::Finish& finish) {
    MainLoopJob work = operands(job);
    if (form_.writes_c()) early_.request(job, work);
    loop_.compute(work, finish);
  }

  void compute_and_finish(const Job& job) {
    // A whole tile has no counter, but reads the first.
    const Value tile = job.partial ? select(job.partial, job.tile, 0) : job.tile;
    const std::array<Value, 2> runs = p_.runs_in(tile);
    const SharedSum sum(team_, ticket_, advance(p_["arrivals"], tile * 8), runs[1] - runs[0]);
    std::vector<Tile> parts;
    multiply(job, [&](int, const Tile& sums) {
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
          write(job, part * plan_.rows(0), parts[part]);
      });
    });
  }

  void compute(const Job& job) {
    if (form_.finishes) return compute_and_finish(job);
    multiply(job, [&](int row, const Tile& sums) {
      if (job.partial)
        b_.branch(
            job.partial, {}, [&] { write_partial(job, row, sums); },
            [&] { write(job, row, sums); });
      else if (job.run)
        write_partial(job, row, sums);
      else
        write(job, row, sums);
    });
  }

  void write_partial(const Job& job, int row, const Tile& sums) const {
    const TensorView slot = p_.slot(job.run + job.tile, p_.m - job.origin[0], config_);
    const Layout order =
        plan_.has_paired_columns() ? interleaved(sums.layout(), 1, 4, 8, 32) : sums.layout();
    store(team_, slot.window({b_.integer(row), b_.integer(0)}, sums.shape()),
          {order, sums.chunks()});
  }

  // For a pass of training, whose epilogue has several results.
  void write_pass(const Job& job, int row, const Tile& sums) const {
    const Point origin = job.origin + Coord{row, 0};
    // Rounded, the sums leave half their registers to the rest.
    const std::vector<Tile> halves = epilogue_.rounded(early_.piece_of(job, {row, 0}),
                                                       epilogue_.scaled(job, sums, origin), origin);
    std::vector<Writer::Destination> to;
    for (int i = 0; i <= form_.results; ++i)
      to.emplace_back([view = job.of(i == 0 ? p_.c : p_.results[i - 1])](
                          const Point& at, Shape shape) { return view.window(at, shape); });
    if (plan_.writer.path == StorePath::Shuffle) return write_pass_in_rows(job, origin, halves, to);
    loop_.write_several(to, origin, halves[0], [&](const Tile& piece, Coord within) {
      std::vector<Tile> pieces = {piece};
      if (form_.gated) pieces.push_back(halves[1].slice(within, piece.shape()));
      return epilogue_.trained(early_.piece_of(job, within + Coord{row, 0}), pieces,
                               origin + within);
    });
  }

  // The sums go through LDS first, so that every load and store of the epilogue is of whole lines.
  void write_pass_in_rows(GemmTile job, const Point& origin, const std::vector<Tile>& halves,
                          const std::vector<Writer::Destination>& to) const {
    const Layout& rows = plan_.writer.rows;
    const Shape piece = rows.shape();
    const auto fetch = [&](Coord within) {
      std::vector<Tile> operands;
      for (int i = kFirstOperand; i < kFirstOperand + form_.operands(); ++i)
        operands.push_back(load(team_, job.input(p_, i).window(origin + within, piece), rows));
      return operands;
    };
    std::vector<Coord> places;
    for (int row = 0; row < halves[0].shape()[0]; row += piece[0])
      for (int column = 0; column < halves[0].shape()[1]; column += piece[1])
        places.push_back({row, column});
    std::vector<Tile> ahead = fetch(places[0]), operands;
    job.fetched = [&](int index, int, const Layout&) { return operands[index - kFirstOperand]; };
    for (size_t i = 0; i < places.size(); ++i) {
      operands = std::exchange(ahead, i + 1 < places.size() ? fetch(places[i + 1]) : ahead);
      std::vector<Tile> pieces;
      for (const Tile& half : halves)
        pieces.push_back(loop_.writer().shuffled(half.slice(places[i], piece)));
      const Point at = origin + places[i];
      const std::vector<Tile> results = epilogue_.trained(job, pieces, at);
      for (size_t j = 0; j < to.size(); ++j)
        store(team_, to[j](at, piece), results[j].rearranged(rows, rows.run_length(1, 8)));
    }
  }

  void write(const Job& job, int row, Tile sums) const {
    if (form_.pass != GemmPass::Inference) return write_pass(job, row, sums);
    TensorView c = job.of(p_.c);
    if (job.section) c.map = job.section->c_map;
    const Point origin = job.origin + Coord{row, 0};
    const Tile whole = epilogue_.scales_whole_tiles() || form_.gated
                           ? epilogue_.scaled(job, sums, origin)
                           : Tile();
    // A piece of an interleaved result is not in the threads that hold a piece of its sums.
    if (form_.interleaved) sums = epilogue_.activated(job, whole, origin);
    const int columns = config_.tile[1] / form_.halves();
    if (form_.gated) sums = sums.slice({}, {sums.shape()[0], columns});
    const PieceEpilogue finish = [&](Tile piece, Coord within) {
      const GemmTile own = early_.piece_of(job, within + Coord{row, 0});
      const Point at = origin + within;
      const Shape shape = piece.shape();
      if (form_.interleaved) return epilogue_.stored(own, piece, at);
      piece =
          whole.chunks().empty() ? epilogue_.scaled(job, piece, at) : whole.slice(within, shape);
      if (form_.gated)
        piece = joined({piece, whole.slice(within + Coord{0, columns}, shape)},
                       {shape[0], 2 * shape[1]});
      return epilogue_.stored(own, epilogue_.activated(own, piece, at), at);
    };
    const Writer::Destination to = [&](const Point& at, Shape shape) {
      return c.window(at, shape);
    };
    const auto fast = [&] { loop_.write(to, origin, sums, finish); };
    if (!job.blank || config_.store != StorePath::Tma) return fast();
    // TMA knows where c ends, but not where the group does.
    const Value inside = origin[0] + sums.shape()[0] <= job.end;
    const Writer direct(team_, {team_.target(), StorePath::Direct, sums.layout(), c.dtype(),
                                c.form.inner, plan_.pipeline.lds_bytes});
    b_.branch(inside, {}, fast, [&] { direct.write_pieces(to, origin, sums, finish); });
  }

  Builder& b_;
  const MainLoopPlan& plan_;
  const GemmConfig& config_;
  const GemmForm& form_;
  GemmParameters p_;
  MainLoop loop_;
  const Team& team_;
  GemmEpilogue epilogue_;
  EarlyInputs early_;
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
