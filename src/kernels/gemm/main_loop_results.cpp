// The end of the main loop: the inputs that follow its last step, and the way out for its sums.
#include <map>

#include "kernels/gemm/main_loop.h"

namespace rocke {

using namespace tile;

void MainLoop::request_inputs(const MainLoopJob& job) const {
  std::vector<Window> trailers;
  const Shape part = plan_.input_layout.shape;
  for (const auto& input : job.inputs)
    for (int column = 0; column < plan_.config.tile[1] / plan_.form.halves(); column += part[1])
      trailers.push_back(input(column, part));

  static_cast<SpecializedPipeline&>(*pipe_).set_trailers(plan_.input_layout, std::move(trailers));
}

void MainLoop::write(const Writer::Destination& to, const Point& origin, const Tile& sums,
                     const PieceEpilogue& epilogue) const {
  if (!wave_writer_) return writer_->write_pieces(to, origin, sums, epilogue);
  if (plan_.config.teams == 1 || plan_.staged_inputs == 0)
    return wave_writer_->write(to, origin, sums, epilogue);
  // The other team needs the inputs' buffers, so those are read before anything waits for a store.
  const Shape piece = plan_.wave_writer.value().piece;
  std::map<Coord, Tile> results;
  for (int column = 0; column < sums.shape()[1]; column += piece[1])
    for (int row = 0; row < sums.shape()[0]; row += piece[0])
      results[{row, column}] = map(
          epilogue(sums.slice({row, column}, piece), {row, column}),
          [](Value chunk) { return chunk.type().bits() % 32 == 0 ? ir::pinned(chunk) : chunk; });
  static_cast<SpecializedPipeline&>(*pipe_).release_trailers();
  wave_writer_->write(to, origin, sums, [&](const Tile&, Coord within) { return results[within]; });
}

Tile MainLoop::staged_input(int index, const Layout& layout, Coord within) const {
  const int columns = plan_.input_layout.shape[1];
  const int first = index * plan_.config.tile[1] / plan_.form.halves() + within[1];
  return load(team_, static_cast<const SpecializedPipeline&>(*pipe_).trailer(first / columns),
              layout, {within[0], first % columns});
}

}  // namespace rocke
