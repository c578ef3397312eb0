// The GEMM kernel, for every target and schedule.
#include "kernels/gemm/epilogue.h"
#include "kernels/operation.h"

namespace rocke {
namespace {

using namespace tile;

// A tile, and the part of its sum that one workgroup takes.
struct Job : GemmTile {
  Value first_step, steps;  // all of them if not given
  Value slot;               // for partial sums
  Value partial;            // if given: whether they are partial
};

// A form that holds for any matrix.
TensorView unaligned(TensorView view) {
  view.form = {view.form.inner, 1, true};
  return view;
}

class GemmKernel {
 public:
  GemmKernel(Builder& b, const GemmPlan& plan)
      : b_(b),
        plan_(plan.loop),
        config_(plan.spec.config),
        form_(plan.spec.form),
        p_(declare_gemm_parameters(b, plan.spec)),
        loop_(with_maps_fetched(b), plan.loop),
        team_(loop_.team()),
        epilogue_(team_, form_, p_) {}

  void build() {
    loop_.run([&] {
      if (form_.arguments != GemmArguments::Strided) return take_by_grid();
      if (form_.work == GemmWork::Groups) return take_groups();
      if (form_.has_partials()) return take_runs();
      loop_.for_each(tiles(), [&](Value index) { compute({tile_of(index)}); });
    });
  }

 private:
  // They arrive while the barriers are set up.
  Builder& with_maps_fetched(Builder& b) const {
    for (const BatchedView* view : {&p_.b, &p_.a, &p_.c})
      if (const Value map = view->first.map)
        b.when(equal(b.op(Opcode::ThreadIdX), 32), [&] { b.op(Opcode::TmaPrefetch, {map}); });
    return b;
  }

  Value all_steps() const { return ir::ceil_div(p_.k, config_.tile[2]); }

  Value tiles() const {
    const Point counts = loop_.counts(p_.m, p_.n);
    return p_.batches ? counts[0] * counts[1] * p_.batches : counts[0] * counts[1];
  }

  GemmTile tile_of(Value index) const {
    const Point counts = loop_.counts(p_.m, p_.n);
    const auto [batch, within] = p_.locate(index, counts[0] * counts[1]);
    return {loop_.origin_of(within, counts), batch, p_.m};
  }

  // The units are the whole tiles, then each run's part in its first tile, then in its second.
  void take_runs() {
    const Partition& cut = p_.partition;
    loop_.deal(cut.units, [&](Value unit) {
      const Value partial = unit >= cut.whole;
      const auto [second, dealt] = divide(select(partial, unit - cut.whole, 0), cut.runs);
      // Each kind is put in order apart, or some workgroups would get a whole tile for a part.
      const Value run = undo_round_robin(dealt, cut.runs, config_.order);
      const Value tile = run * cut.share / cut.padded + second;
      const Value start = run * cut.share - tile * cut.padded;
      const Value first = select(partial, max(start, 0), 0);
      const Value steps = select(partial, min(start + cut.share, all_steps()), all_steps()) - first;
      const Value index =
          select(partial, cut.whole + tile, undo_round_robin(unit, cut.whole, config_.order));
      b_.branch((steps > 0) & (index < tiles()), loop_.carried(), [&] {
        compute({tile_of(index), first, steps, run + tile,
                 form_.work == GemmWork::StreamK ? partial : Value()});
      });
    });
  }

  // The tiles of all groups are numbered in order, and dealt round-robin. Rows past the last group
  // are one more, with nothing to sum.
  void take_groups() {
    const int cluster = config_.pipeline.cluster;
    const Value workers = b_.op(Opcode::GridDimX) / cluster;
    const Value groups = p_.batches;
    const auto size_of = [&](Value group) {
      const Value at =
          advance(p_.group_sizes, convert(min(group, groups - 1), DType::I64) * p_.group_stride);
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

  void take_by_grid() {
    const Value x = b_.op(Opcode::BlockIdX);
    const Value y = b_.op(Opcode::BlockIdY);
    const Value zero = b_.integer(0);
    const auto take = [&](const Point& origin) {
      Job job{{origin, {zero, form_.batched ? b_.op(Opcode::BlockIdZ) : zero}, p_.m}};
      if (form_.work == GemmWork::SplitK) {
        const Value slices = b_.op(Opcode::GridDimZ);
        const Value share = (all_steps() + slices - 1) / slices;
        job.first_step = min(b_.op(Opcode::BlockIdZ) * share, all_steps());
        job.steps = min(share, all_steps() - job.first_step);
      }
      compute(job);
    };
    if (!config_.persistent && config_.order == TileOrder())
      return take({y * config_.tile[0], x * config_.tile[1]});
    const Value width = b_.op(Opcode::GridDimX);
    const Value first = y * width + x;
    const Value total = tiles();
    const auto in_order = [&](Value index) {
      take(tile_of(undo_round_robin(index, total, config_.order)).origin);
    };
    if (config_.persistent)
      b_.loop(first, total, width * b_.op(Opcode::GridDimY), loop_.carried(), in_order);
    else
      b_.when(first < total, [&] { in_order(first); });
  }

  // Tile (i, step) of b is at index step * tiles along n + i.
  TileSource preshuffled(const Job& job, const TensorView& b) const {
    return [=, this](int, Value step, Shape shape) {
      const Value at = job.first_step ? job.first_step + step : step;
      const Value index =
          convert(at, DType::I64) * convert(ir::ceil_div(p_.n, shape[0]), DType::I64) +
          convert(job.origin[1] / shape[0], DType::I64);
      TensorView view = b;
      view.base = advance(b.base, index * (shape[0] * shape[1] * bytes(b.dtype())));
      view.extents = {select(at * shape[1] < b.extents[1], b_.integer(shape[0]), 0),
                      b_.integer(shape[1])};
      view.strides[0] = b_.integer(shape[1], DType::I64);
      return view.window({b_.integer(0), b_.integer(0)}, shape);
    };
  }

  // Unless it is `wanted`, it has no steps and reads nothing.
  MainLoopJob work(const Job& job, TensorView a, TensorView b, Value wanted) const {
    MainLoopJob work{job.steps ? job.steps : all_steps()};
    if (wanted) {
      work.steps = select(wanted, work.steps, 0);
      a.extents[1] = b.extents[1] = select(wanted, p_.k, 0);
    }
    work.first_step = job.first_step;
    work.a_row = job.origin[0];
    work.b_rows = {job.origin[1], job.origin[1] + p_.n};
    // Scaled atoms finish too soon to hide the making of six descriptors.
    const auto source = plan_.micro ? sliding_rows_of : rows_of;
    work.a = source(a, work.a_row, job.first_step);
    work.b = [=, rows = work.b_rows, first = job.first_step](int row, Value step, Shape shape) {
      return source(b, rows[row / shape[0]], first)(0, step, shape);
    };
    if (form_.arguments == GemmArguments::Preshuffled) work.b = preshuffled(job, b);
    for (int kind = 0; kind < kBlockKinds; ++kind)
      if (const auto& blocks = plan_.form.blocks[kind])
        work.blocks[kind] = {*blocks, p_.blocks[kind].at(job.batch)};
    return work;
  }

  void compute(const Job& job) {
    const TensorView a = job.of(p_.a);
    const TensorView b = p_.b.at(job.batch);
    // rocKE's arguments work at any alignment: inputs that break the form take the slow loop.
    std::function<MainLoopJob()> rescue;
    if (p_.inputs_aligned)
      rescue = [&] { return work(job, unaligned(a), unaligned(b), p_.inputs_aligned ^ 1); };
    loop_.compute(
        work(job, a, b, p_.inputs_aligned),
        [&](int row, const Tile& sums) {
          const Point origin = job.origin + Coord{row, 0};
          if (job.partial)
            b_.branch(
                job.partial, {}, [&] { leave(job, row, sums); }, [&] { write(job, origin, sums); });
          else if (job.slot)
            leave(job, row, sums);
          else if (job.first_step)
            add_to_c(origin, sums);
          else
            write(job, origin, sums);
        },
        rescue);
  }

  void leave(const Job& job, int row, const Tile& sums) const {
    const TensorView slot = p_.partition.slot(job.slot, p_.m - job.origin[0], config_);
    store(team_, slot.window({b_.integer(row), b_.integer(0)}, sums.shape()), sums);
  }

  void add_to_c(const Point& origin, const Tile& sums) const {
    const Window window = unaligned(p_.c.first).window(origin, sums.shape());
    const Point thread = team_.origin(sums.layout());
    const Opcode add = sums.dtype() == DType::I32 ? Opcode::AtomicAdd : Opcode::AtomicFadd;
    for (int slot = 0; slot < sums.layout().slot_count(); ++slot) {
      const Place to = window.locate(thread, place(sums.layout().slots(), slot));
      b_.when(to.inside, [&] { b_.op(add, {advance(to.memory, to.offset), sums.slots(slot, 1)}); });
    }
  }

  void write(const Job& job, const Point& origin, Tile sums) const {
    const TensorView c = job.of(p_.c);
    // A piece of the result needs two pieces of gated sums, so those are joined first.
    const bool scaled = form_.gated || epilogue_.scales_whole_tiles();
    if (scaled) sums = epilogue_.scaled(job, sums, origin);
    if (form_.gated) sums = epilogue_.activated(job, sums, origin);
    Writer::Epilogue finish = [&](Tile piece, const Point& at) {
      if (!scaled) piece = epilogue_.scaled(job, piece, at);
      return epilogue_.stored(job, form_.gated ? piece : epilogue_.activated(job, piece, at), at);
    };
    const auto fast = [&] { loop_.writer().write(c, origin, sums, finish); };
    const auto unless = [&](Value allowed, StorePath path, const TensorView& to) {
      const Writer slow(team_, {team_.target(), path, sums.layout(), c.dtype(), c.form.inner,
                                plan_.pipeline.lds_bytes});
      b_.branch(allowed, {}, fast, [&] { slow.write(to, origin, sums, finish); });
    };
    if (p_.output_aligned) {
      sums = finish(sums, origin);
      finish = [](const Tile& piece, const Point&) { return piece; };
      b_.release_lds(0);
      unless(p_.output_aligned, StorePath::Elements, unaligned(c));
    } else if (job.blank && config_.store == StorePath::Tma) {
      // TMA knows where c ends, but not where the group does.
      unless(origin[0] + sums.shape()[0] <= job.end, StorePath::Direct, c);
    } else {
      fast();
    }
  }

  Builder& b_;
  const MainLoopPlan& plan_;
  const GemmConfig& config_;
  const GemmForm& form_;
  GemmParameters p_;
  MainLoop loop_;
  const Team& team_;
  GemmEpilogue epilogue_;
};

}  // namespace

ir::KernelDef build_gemm(const GemmPlan& plan) {
  Builder b(kernel_name(plan.spec), plan.target);
  GemmKernel(b, plan).build();
  return std::move(b).finish();
}

const Family& gemm_family() {
  static const Family family{"gemm", [](std::string_view spec, const Target& target) {
                               return build_gemm(plan_gemm(parse_spec<GemmSpec>(spec), target));
                             }};
  return family;
}

}  // namespace rocke
