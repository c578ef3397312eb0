#include "kernels/gemm/main_loop.h"

namespace rocke {

using namespace tile;

namespace {

Builder& with_header(Builder& b, const MainLoopPlan& plan) {
  b.definition().block_size = plan.pipeline.block_size;
  b.definition().min_waves = plan.config.min_waves;
  return b;
}

}  // namespace

TileSource rows_of(const GlobalView& view, Value first_row, Value first_step) {
  return [=](int row, Value step, Shape shape) {
    return view.window({first_row + row, (first_step ? first_step + step : step) * shape[1]},
                       shape);
  };
}

MainLoop::MainLoop(Builder& builder, const MainLoopPlan& plan)
    : b_(with_header(builder, plan)),
      plan_(plan),
      team_(b_, plan.mma.threads()),
      mma_(team_, plan.mma, plan.config.interleave) {
  const int mark = b_.lds_mark();
  pipe_ = Pipeline::make(team_, plan.pipeline);
  if (plan.pipeline.lends_lds) b_.release_lds(mark);
  writer_ = std::make_unique<Writer>(team_, plan.writer);
}

void MainLoop::run(const std::function<void()>& jobs) {
  pipe_->run(jobs, [&] { writer_->finish(); });
}

void MainLoop::for_each(Value total, const std::function<void(Value)>& take) {
  const GemmConfig& config = plan_.config;
  const Value first = b_.op(Opcode::BlockIdX) / config.pipeline.cluster;
  const auto in_order = [&](Value index) { take(undo_round_robin(index, total, config.order)); };
  if (config.persistent)
    b_.loop(first, total, b_.op(Opcode::GridDimX) / config.pipeline.cluster, carried(), in_order);
  else
    b_.branch(first < total, carried(), [&] { in_order(first); });
}

Point MainLoop::counts(Value m, Value n) const {
  const GemmConfig& config = plan_.config;
  return {ir::ceil_div(m, config.tile[0] * config.pipeline.cluster),
          ir::ceil_div(n, config.tile[1])};
}

Point MainLoop::origin_of(Value index, const Point& counts) const {
  const GemmConfig& config = plan_.config;
  const int cluster = config.pipeline.cluster;
  const Point at = tile_at(index, counts, config.order);
  return {(at[0] * cluster + b_.op(Opcode::BlockIdX) % cluster) * config.tile[0],
          at[1] * config.tile[1]};
}

void MainLoop::compute(const MainLoopJob& job, const Finish& finish,
                       const std::function<MainLoopJob()>& rescue) {
  pipe_->feed(job.steps, loaders(job), [&] {
    std::vector<Tile> sums(plan_.parts, mma_.zeros());
    accumulate(*pipe_, sums);
    if (rescue) {
      b_.release_lds(0);
      const PipelineOptions options{Schedule::Single, CopyEngine::Elements, 1, false};
      const auto slow =
          Pipeline::make(team_, {team_.target(), team_.threads(), options, plan_.streams});
      const MainLoopJob more = rescue();
      slow->feed(more.steps, loaders(more), [&] { accumulate(*slow, sums); });
    }
    for (int part = 0; part < plan_.parts; ++part)
      finish(part * plan_.config.tile[0] / plan_.parts, mma_.result(sums[part]));
  });
}

std::vector<Loader> MainLoop::loaders(const MainLoopJob& job) const {
  std::vector<Loader> all;
  for (const Stream& stream : plan_.streams)
    all.emplace_back([&stream, source = stream.common ? job.b : job.a](Value step) {
      return source(stream.phase * stream.shape[0], step, stream.shape);
    });
  return all;
}

void MainLoop::accumulate(Pipeline& pipe, std::vector<Tile>& sums) const {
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

}  // namespace rocke
