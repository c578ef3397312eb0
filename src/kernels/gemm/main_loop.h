// The one main loop of GEMM, convolution and experts: sums[m, n] += a[m, k] b[n, k], under every
// depth, copy engine, schedule and atom of a GemmConfig. A workgroup keeps one tile of the sums in
// registers, and slices of a and b pass by along k. Here its waves are 2x2:
//
//                           tile[1]
//                     +-----------------+
//                     |   b, one step   | tile[2]
//          tile[2]    +-----------------+
//          +------+   +-----------------+
//          | a,   |   | w0  w1  w0  w1  |     The waves interleave, an atom at a time.
//  tile[0] | one  |   | w2  w3  w2  w3  |     part 0
//          | step |   | w0  w1  w0  w1  |
//          |      |   | w2  w3  w2  w3  |     part 1, if the rows are taken in parts
//          +------+   +-----------------+
//
// a and b share one ring of the pipeline, which decides whether these waves or extra ones copy. A
// step takes its tiles and scales from the ring, multiplies each part, and
// releases the tiles. Under ping-pong each of two parts is a turn of its own. After the last step
// the sums go through the family's epilogue and the writer.
//
// A family says which tiles there are, where their operands come from and where the sums go:
//
//   MainLoop loop(builder, plan);
//   loop.run([&] {
//     loop.for_each(tiles, [&](Value index) {
//       const Point at = loop.origin_of(index, counts);
//       loop.compute({steps, rows_of(a, at[0]), rows_of(b, at[1])}, [&](int row, const Tile& sums)
//       {
//         loop.writer().write(c, at + Coord{row, 0}, sums, epilogue);
//       });
//     });
//   });
#pragma once

#include <optional>

#include "kernels/gemm/blocks.h"
#include "kernels/gemm/config.h"
#include "kernels/gemm/staged_scales.h"
#include "support/launch.h"
#include "tile/specialized.h"
#include "tile/wave_reader.h"

namespace rocke {

// A sum of unscaled products of 8-bit or 16-bit floats is under 2^kLift.
inline constexpr int kLift = 48;

// a is M x K, b is N x K, and c is what the writer stores.
struct MainLoopForm {
  GemmMatrix a, b, c;
  // What the atom takes. Narrower operands are converted on their way from LDS.
  DType compute = DType::F16;
  // The zero points, and the scales that vary along k.
  std::array<std::optional<BlockForm>, kBlockKinds> blocks;
  // A tile has two halves along n, each with its own rows of b, and c is as wide as one of them.
  bool gated = false;
  // Some atoms keep about 14 bits of a sum of 8-bit floats. Unless this is set, each step's sum is
  // then added to the total in f32.
  bool fast_sums = false;
  // The sums are 2^kLift times too large, so that no product of the two scales underflows unless
  // its terms do too. What then overflows is not finite, which a rescue can see.
  bool lifted = false;
  // The windows of a and b end with their last row, so a tile may have more rows in LDS.
  bool bounded = false;
  // The two halves of a gated product are the even and the odd rows of b, and travel as one.
  bool interleaved = false;
  // A weight that is too small to be folded with its scale becomes NaN, which a rescue can see.
  bool marks_underflow = false;
  // The microscales of a are stored as [K / 128, M, 4]. A step's are then side by side, and start
  // on a word at any row. Their table has the strides of one plane.
  bool planar_scales = false;
  // A bit for each matrix that the epilogue reads, that has c's type, shape and contiguous axis,
  // and that TMA can move. See MainLoop::staged_input.
  int inputs_like_c = 0;
  // The family stores through MainLoop::write, so waves that can store by themselves do.
  bool waves_store = false;

  int halves() const { return gated ? 2 : 1; }
  int pieces_of_b() const { return interleaved ? 1 : halves(); }
  auto operator<=>(const MainLoopForm&) const = default;
};

// Everything about a loop that needs no kernel.
struct MainLoopPlan {
  // Where a stream's tiles come from.
  struct Source {
    int side;     // a or b
    int row;      // within the tile
    bool scales;  // of that side
    // Its rows reach LDS in the order of MmaLayouts::paired_row, which a transposing read needs.
    bool dealt;
    bool zeros = false;  // in place of its scales
  };

  GemmConfig config;
  MainLoopForm form;
  int parts;      // of the tile along m, which are multiplied one after the other
  int products;   // along n: one for each half, unless one atom spans both
  int span;       // the k that one product covers, over which no scale changes
  bool micro;     // the atom applies the scales
  bool promotes;  // each product is scaled, then added to the sums in f32
  tile::MmaLayouts mma;
  std::vector<tile::Stream> streams;  // the first part of a, the first half of b, then the rest
  std::vector<Source> sources;        // of each
  std::array<std::optional<StagedScales>, 2> staged;  // by side
  tile::PipelinePlan pipeline;
  tile::WriterPlan writer;
  std::optional<tile::WaveWriterPlan> wave_writer;  // in place of that
  int staged_inputs = 0;                            // the first so many of the form's inputs_like_c
  bool waves_load = false;                          // those; if not, they are trailers
  tile::SharedLayout input_layout;                  // of some of the columns of one of those

  // Of a part of a (0), or of a half of b (1).
  int rows(int side) const { return config.tile[side] / (side == 0 ? parts : form.pieces_of_b()); }
  bool has_paired_columns() const {
    return mma.c().run_length(1, 8) == 8 && mma.atom().threads == 64;
  }
  // With no arguments yet. `workgroups` is a multiple of the cluster.
  LaunchPlan launch(int64_t workgroups) const;
  // How TMA sees a (0), b (1), c (2) or a staged input (3), each with the axes of formats.h.
  MapForm map_form(int which) const;
};

// One column for each two neighbours. Where two threads hold those, both hold the one.
tile::Layout layout_of_pairs(const tile::Layout& layout);

// The same tile, computed at this point and not where it is used, so that its sources are free.
tile::Tile pinned_words(const tile::Tile& tile);

// Range-checks every field but the blocks. What cannot be built is a ValueError that says why.
MainLoopPlan plan_main_loop(const GemmConfig& config, const MainLoopForm& form,
                            const Target& target);

// The window of `shape` that starts `row` rows into the tile, at a step along k. Steps past the
// last are asked for too, and must be harmless.
using TileSource = std::function<tile::Window(int row, ir::Value step, tile::Shape shape)>;

// The rows of a strided matrix from `first_row`, and its steps from `first_step` if that is given.
TileSource rows_of(const tile::TensorView& view, ir::Value first_row, ir::Value first_step = {});
// The same, but not for TMA: the window stays at the start of the rows and each lane moves along k.
// A step then takes one vector addition in place of a new descriptor.
TileSource sliding_rows_of(const tile::TensorView& view, ir::Value first_row,
                           ir::Value first_step = {});

// Rows of a matrix that lie anywhere in its first 2 GiB.
struct GatheredRows {
  tile::TensorView matrix;
  // The bytes before a row of the tile, or tile::kNowhere if there is no such row.
  std::function<ir::Value(ir::Value row)> offset;

  // For `rows` of them from `first`. The threads of `team`, which copy them, look them up here.
  tile::Loader loader(const tile::Team& team, const tile::Channel& channel, int first,
                      int rows) const;
};

struct MainLoopJob {
  ir::Value steps;  // of config.tile[2] each; may be zero
  TileSource a, b;
  // Only for a form with blocks: their tables, where the tile starts in a and in each half of b,
  // and the first step.
  std::array<std::optional<BlockView>, kBlockKinds> blocks;
  ir::Value a_row;
  std::array<ir::Value, 2> b_rows;
  ir::Value first_step;
  std::optional<GatheredRows> gathered;          // in place of a; not for TMA
  std::vector<tile::WaveReader::Source> inputs;  // those that are staged
  std::function<void()> before;                  // if given, the team runs it before its first step
};

class MainLoop {
 public:
  // The sums of the tile's rows from `row`. It is called once for each part. They are i32
  // for int8 with no blocks, and else f32.
  using Finish = std::function<void(int row, const tile::Tile& sums)>;

  // Sets the kernel's block size and allocates its LDS. The plan must outlive this.
  MainLoop(ir::Builder& builder, const MainLoopPlan& plan);

  const tile::Team& team() const { return team_; }
  const tile::Writer& writer() const { return *writer_; }
  // As the writer's, but also for a configuration whose waves store by themselves.
  void write(const tile::Writer::Destination& to, const tile::Point& origin, const tile::Tile& sums,
             const tile::PieceEpilogue& epilogue) const;
  // The same for several results, each with its own destination.
  void write_several(const std::vector<tile::Writer::Destination>& to, const tile::Point& origin,
                     const tile::Tile& sums, const tile::PieceResults& epilogue) const;
  // In such an epilogue, the piece of an input that has been brought to LDS.
  tile::Tile staged_input(int index, const tile::Layout& layout, tile::Coord within) const;

  // Wraps all jobs. `jobs` is built once for each role of the schedule, and one role may be a
  // single thread. So outside a Finish it must not use barriers or exchange between lanes.
  void run(const std::function<void()>& jobs);
  // What a loop or branch around compute() must carry.
  ir::Carried carried() { return pipe_->carried(); }
  // This cluster's share of [0, total) on a grid along x. Unless the configuration is persistent
  // that is one index, or none where the grid is larger.
  void deal(ir::Value total, const std::function<void(ir::Value index)>& take);
  // The same, in the configuration's order.
  void for_each(ir::Value total, const std::function<void(ir::Value index)>& take);
  // How many indices cover an m x n result, along each axis.
  tile::Point counts(ir::Value m, ir::Value n) const;
  // This workgroup's first row and column. Those of a cluster are one above the other and share b.
  tile::Point origin_of(ir::Value index, const tile::Point& counts) const;

  // `rescue` is more work for the same sums, fed one element at a time.
  void compute(const MainLoopJob& job, const Finish& finish,
               const std::function<MainLoopJob()>& rescue = {});

 private:
  std::vector<tile::Loader> loaders(const MainLoopJob& job) const;
  void request_inputs(const MainLoopJob& job) const;

  ir::Builder& b_;
  const MainLoopPlan& plan_;
  tile::Team team_;
  tile::Mma mma_;
  std::unique_ptr<tile::Pipeline> pipe_;
  std::unique_ptr<tile::Writer> writer_;
  std::optional<tile::WaveWriter> wave_writer_;
  mutable std::optional<tile::WaveReader> wave_reader_;
  mutable std::vector<tile::Tile> taken_;  // from that, for the piece at hand
};

}  // namespace rocke
