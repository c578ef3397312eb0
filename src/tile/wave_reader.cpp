#include "tile/wave_reader.h"

namespace rocke::tile {
namespace {

constexpr int kWaveBarrierBytes = 8;

int reading_waves(const WaveWriterPlan& writer) {
  return writer.lds_bytes / writer.buffers / writer.staging.size_bytes();
}

}  // namespace

int WaveReader::lds_bytes(const WaveWriterPlan& writer, int inputs) {
  return reading_waves(writer) * (inputs * writer.staging.size_bytes() + kWaveBarrierBytes);
}

WaveReader::WaveReader(const Team& team, const WaveWriterPlan& writer, int inputs)
    : team_(team),
      writer_(writer),
      inputs_(inputs),
      lds_(team.builder().allocate_lds(lds_bytes(writer, inputs), 1024)) {
  Builder& b = team.builder();
  const Value own = barrier();
  b.when(equal(team.thread() % writer.threads, 0) & (wave() < reading_waves(writer)), [&] {
    b.op(Opcode::MbarrierInit, {own}, {1});
    b.op(Opcode::FenceAsync);
  });
}

Value WaveReader::wave() const { return team_.group(writer_.threads); }

Value WaveReader::barrier() const {
  const int buffers = reading_waves(writer_) * inputs_ * writer_.staging.size_bytes();
  return ir::advance(lds_, wave() * kWaveBarrierBytes + buffers);
}

SharedTile WaveReader::buffer(size_t input) const {
  const int size = writer_.staging.size_bytes();
  return {ir::advance(lds_, wave() * (inputs_ * size)), static_cast<int>(input) * size,
          writer_.staging};
}

int WaveReader::pieces() const {
  return tile_[0] / writer_.piece[0] * (tile_[1] / writer_.piece[1]);
}

Window WaveReader::window(size_t input, int piece) const {
  const int down = tile_[0] / writer_.piece[0];
  const Shape own = writer_.own.shape();
  const Value row = wave() % (team_.threads() / writer_.threads) * own[0];
  return sources_[input]({row + piece % down * writer_.piece[0],
                          team_.builder().integer(int64_t{piece / down} * own[1])},
                         own);
}

// The fence keeps the copy behind the reads of the piece before.
void WaveReader::request(int piece) const {
  Builder& b = team_.builder();
  b.op(Opcode::FenceAsync);
  b.op(ir::opcode("sync_wave"));
  const Value filled = barrier();
  // Each tile takes an even number of the barrier's phases, so that their parities are constants.
  const bool idle = piece == pieces();
  std::vector<Window> now;
  std::vector<Value> buffers;
  for (size_t i = 0; !idle && i < sources_.size(); ++i) {
    now.push_back(window(i, piece));
    buffers.push_back(buffer(i).start());
  }
  b.when(equal(team_.thread() % writer_.threads, 0), [&] {
    if (idle) return void(b.op(Opcode::MbarrierArrive, {filled}));
    b.op(Opcode::MbarrierExpect,
         {filled, b.integer(int64_t{inputs_} * writer_.staging.size_bytes())});
    for (size_t i = 0; i < now.size(); ++i)
      b.op(ir::opcode("tma_load_once"),
           {now[i].map, ir::pack(now[i].map_origin), buffers[i], filled});
  });
}

void WaveReader::start(std::vector<Source> sources, Shape tile) {
  sources_ = std::move(sources);
  tile_ = tile;
  next_ = 0;
  request(0);
}

std::vector<Tile> WaveReader::take(const Layout& layout) {
  Builder& b = team_.builder();
  b.op(Opcode::MbarrierWait, {barrier(), b.integer(next_ % 2)});
  std::vector<Tile> tiles;
  for (size_t i = 0; i < sources_.size(); ++i)
    tiles.emplace_back(layout, load(team_, buffer(i), writer_.own).chunks());
  if (++next_ < pieces() || next_ % 2 == 1) request(next_);
  return tiles;
}

}  // namespace rocke::tile
