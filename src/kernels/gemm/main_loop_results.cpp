// The end of the main loop: the inputs that follow its last step, and the way out for its sums.
#include <map>

#include "kernels/gemm/main_loop.h"

namespace rocke {

using namespace tile;

Tile pinned_words(const Tile& tile) {
  return map(tile,
             [](Value chunk) { return chunk.type().bits() % 32 == 0 ? ir::pinned(chunk) : chunk; });
}

void MainLoop::request_inputs(const MainLoopJob& job) const {
  std::vector<Window> trailers;
  const Shape part = plan_.input_layout.shape;
  for (const auto& input : job.inputs)
    for (int column = 0; column < plan_.config.tile[1] / plan_.form.halves(); column += part[1])
      trailers.push_back(input({b_.integer(0), b_.integer(column)}, part));

  static_cast<SpecializedPipeline&>(*pipe_).set_trailers(plan_.input_layout, std::move(trailers));
}

void MainLoop::write(const Writer::Destination& to, const Point& origin, const Tile& sums,
                     const PieceEpilogue& epilogue) const {
  if (!wave_writer_) return writer_->write_pieces(to, origin, sums, epilogue);
  write_several({to}, origin, sums, [&](const Tile& piece, Coord within) {
    return std::vector{epilogue(piece, within)};
  });
}

void MainLoop::write_several(const std::vector<Writer::Destination>& to, const Point& origin,
                             const Tile& sums, const PieceResults& epilogue) const {
  const Shape piece = plan_.wave_writer ? plan_.wave_writer->piece : plan_.writer.piece;
  const auto for_each_piece = [&](const auto& take) {
    for (int column = 0; column < sums.shape()[1]; column += piece[1])
      for (int row = 0; row < sums.shape()[0]; row += piece[0])
        take(Coord{row, column}, epilogue(sums.slice({row, column}, piece), {row, column}));
  };
  if (!wave_writer_)
    return for_each_piece([&](Coord within, const std::vector<Tile>& results) {
      for (size_t i = 0; i < to.size(); ++i)
        writer_->write_pieces(to[i], origin + within, results[i],
                              [](const Tile& result, Coord) { return result; });
    });
  if (wave_reader_)
    return wave_writer_->write_several(to, origin, sums, [&](const Tile& own, Coord within) {
      taken_ = wave_reader_->take(own.layout());
      return epilogue(own, within);
    });
  if (plan_.config.teams == 1 || plan_.staged_inputs == 0 || to.size() > 1)
    return wave_writer_->write_several(to, origin, sums, epilogue);
  // The other team needs the inputs' buffers, so those are read before anything waits for a store.
  std::map<Coord, Tile> held;
  for_each_piece([&](Coord within, const std::vector<Tile>& results) {
    held[within] = pinned_words(results[0]);
  });
  static_cast<SpecializedPipeline&>(*pipe_).release_trailers();
  wave_writer_->write(to[0], origin, sums, [&](const Tile&, Coord within) { return held[within]; });
}

Tile MainLoop::staged_input(int index, const Layout& layout, Coord within) const {
  if (wave_reader_) return taken_.at(index);
  const int columns = plan_.input_layout.shape[1];
  const int first = index * plan_.config.tile[1] / plan_.form.halves() + within[1];
  return load(team_, static_cast<const SpecializedPipeline&>(*pipe_).trailer(first / columns),
              layout, {within[0], first % columns});
}

}  // namespace rocke
