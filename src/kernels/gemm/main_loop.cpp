#include "kernels/gemm/main_loop.h"

#include "kernels/gemm/sums.h"

namespace rocke {

using namespace tile;

namespace {

Builder& with_header(Builder& b, const MainLoopPlan& plan) {
  b.definition().block_size = plan.pipeline.block_size;
  b.definition().min_waves = plan.config.min_waves;
  return b;
}

}  // namespace

TileSource rows_of(const TensorView& view, Value first_row, Value first_step) {
  return [=](int row, Value step, Shape shape) {
    return view.window({first_row + row, (first_step ? first_step + step : step) * shape[1]},
                       shape);
  };
}

TileSource sliding_rows_of(const TensorView& view, Value first_row, Value first_step) {
  if (view.form.far || view.form.inner != 1) return rows_of(view, first_row, first_step);
  return [=](int row, Value step, Shape shape) {
    Window window = view.window({first_row + row, step.builder->integer(0)}, shape);
    const Value k = (first_step ? first_step + step : step) * shape[1];
    window.locate = [k, locate = window.locate](const Point& thread, Coord slot) {
      return locate({thread[0], thread[1] + k}, slot);
    };
    return window;
  };
}

MainLoop::MainLoop(Builder& builder, const MainLoopPlan& plan)
    : b_(with_header(builder, plan)),
      plan_(plan),
      team_(b_, plan.mma.threads()),
      mma_(team_, plan.mma, plan.config.interleave) {
  const int mark = b_.lds_mark();
  pipe_ = Pipeline::make(team_, plan.pipeline);
  if (plan.pipeline.lends_lds()) b_.release_lds(mark);
  writer_ = std::make_unique<Writer>(team_, plan.writer);
}

void MainLoop::run(const std::function<void()>& jobs) {
  pipe_->run(jobs, [&] { writer_->finish(); });
}

void MainLoop::deal(Value total, const std::function<void(Value)>& take) {
  const GemmConfig& config = plan_.config;
  const Value first = b_.op(Opcode::BlockIdX) / config.pipeline.cluster;
  if (config.persistent)
    b_.loop(first, total, b_.op(Opcode::GridDimX) / config.pipeline.cluster, carried(), take);
  else
    b_.branch(first < total, carried(), [&] { take(first); });
}

void MainLoop::for_each(Value total, const std::function<void(Value)>& take) {
  deal(total, [&](Value index) { take(undo_round_robin(index, total, plan_.config.order)); });
}

Point MainLoop::counts(Value m, Value n) const {
  const GemmConfig& config = plan_.config;
  return {ir::ceil_div(m, config.tile[0] * config.pipeline.cluster),
          ir::ceil_div(n, config.tile[1] / plan_.form.halves())};
}

Point MainLoop::origin_of(Value index, const Point& counts) const {
  const GemmConfig& config = plan_.config;
  const int cluster = config.pipeline.cluster;
  const Point at = tile_at(index, counts, config.order);
  return {(at[0] * cluster + b_.op(Opcode::BlockIdX) % cluster) * config.tile[0],
          at[1] * (config.tile[1] / plan_.form.halves())};
}

void MainLoop::compute(const MainLoopJob& job, const Finish& finish,
                       const std::function<MainLoopJob()>& rescue) {
  pipe_->feed(job.steps, loaders(job), [&] {
    Sums sums(team_, mma_, plan_);
    sums.add(*pipe_, job);
    if (rescue) {
      b_.release_lds(0);
      const PipelineOptions options{.engine = CopyEngine::Elements, .stages = 1, .swizzle = false};
      std::vector<Stream> streams = plan_.streams;
      for (Stream& stream : streams) stream.phase = 0;
      const auto slow =
          Pipeline::make(team_, {team_.target(), {team_.threads()}, options, streams});
      const MainLoopJob more = rescue();
      slow->feed(more.steps, loaders(more), [&] { sums.add(*slow, more); });
    }
    for (int part = 0; part < plan_.parts; ++part)
      finish(part * plan_.config.tile[0] / plan_.parts, sums.of_part(part));
  });
}

std::vector<Loader> MainLoop::loaders(const MainLoopJob& job) const {
  std::vector<Loader> all;
  for (size_t i = 0; i < plan_.streams.size(); ++i) {
    const Shape shape = plan_.streams[i].shape;
    const MainLoopPlan::Source from = plan_.sources[i];
    TileSource source = from.side == 0 ? job.a : job.b;
    if (const auto& scales = job.blocks[from.side]; from.micro && scales) {
      const Value first = from.side == 0 ? job.a_row : job.b_rows[from.row / shape[0]] - from.row;
      source = sliding_rows_of(scales->table, first, job.first_step);
    }
    all.emplace_back(
        [=](Value step, const Team&, const Layout&) { return source(from.row, step, shape); });
  }
  return all;
}

}  // namespace rocke
