// The first layer of a network: up to four channels, with x and w read where they are, at any
// strides. A workgroup takes one tile of pixels after another, for the same filters. It copies the
// pixels that the tile's windows reach to LDS, each as four channels, so that a tap is one run:
//
//    the halo in LDS                    k: tap, channel
//   +-------------------+              | r g b 0 | r g b 0 | ...
//   | rgb0 rgb0 rgb0 .. |    pixels    |  tap 0  |  tap 1  |        times the weights, which stay
//   | rgb0 rgb0 rgb0 .. |              |         |         |        in LDS in the same order
//   +-------------------+
//
// The next tile's halo loads during this one's products. Taps past the last read a pixel of zeros,
// so that no weight of zero meets a pixel outside the window.
#include <algorithm>
#include <numeric>

#include "kernels/common/checks.h"
#include "kernels/common/views.h"
#include "kernels/conv/problem.h"
#include "kernels/elementwise/copy.h"
#include "support/error.h"
#include "support/numbers.h"
#include "tile/mma.h"

namespace rocke {
namespace {

using namespace tile;

constexpr int kStemThreads = 256;
constexpr int kStemSide = 16;     // the columns of a tile, and the depth of a product
constexpr int kStemChannels = 4;  // of a pixel in LDS
constexpr int kStemPixelBytes = 2 * kStemChannels;
constexpr int kMostHaloRounds = 8;  // the pixels that a thread holds on their way to LDS

struct StemSpec {
  DType dtype = DType::F16;
  int channels = 3;
  std::array<int, 2> taps{3, 3}, stride{1, 1}, dilation{1, 1};
  int rows = 16, filters = 64;  // of a tile
  int width = 8;                // of a store
  ConvEpilogue epilogue;

  int window() const { return taps[0] * taps[1]; }
  int depth() const { return round_up(window() * kStemChannels, kStemSide); }
  int halo(int axis) const {
    return ((axis == 0 ? rows : kStemSide) - 1) * stride[axis] + (taps[axis] - 1) * dilation[axis] +
           1;
  }
  int rounds() const { return ceil_div(halo(0) * halo(1), kStemThreads); }
  // With a pixel of zeros after it.
  int halo_bytes() const { return rounds() * kStemThreads * kStemPixelBytes + kChunkBytes; }
  // The padding keeps the filters that are read together in different banks.
  SharedLayout weights(const Target& target) const {
    return SharedLayout::plain({filters, depth()}, 1, dtype, target.has(Feature::Mfma) ? 4 : 8);
  }
  // An upper bound.
  int lds_bytes(const Target& target) const {
    return halo_bytes() + weights(target).size_bytes() + AffineTable::size_bytes(filters) +
           (target.has(Feature::Mfma) ? 0 : 17 << 10);
  }
  int occupancy(const Target& target) const {
    return std::min(target.lds_bytes / lds_bytes(target), rows * filters > 512 ? 2 : 3);
  }
};

std::vector<Setting> settings_of(StemSpec& spec) {
  return spec.epilogue.after({{"dtype", spec.dtype},
                              {"channels", spec.channels},
                              {"taps", spec.taps},
                              {"stride", spec.stride},
                              {"dilation", spec.dilation},
                              {"rows", spec.rows},
                              {"filters", spec.filters},
                              {"width", spec.width}});
}

bool stem_fits(const StemSpec& spec, const Target& target) {
  return spec.rounds() <= kMostHaloRounds && spec.window() <= 128 && spec.occupancy(target) > 0;
}

void check_stem(const StemSpec& spec, const Target& target) {
  require_type("the input of kernel=stem", spec.dtype, {DType::F16, DType::BF16});
  check_range("channels", spec.channels, 1, kStemChannels);
  for (const std::array<int, 2>& sizes : {spec.taps, spec.stride, spec.dilation})
    for (const int size : sizes) check_range("a side, stride or dilation", size, 1, 16);
  if ((spec.rows != 8 && spec.rows != 16) || (spec.filters != 32 && spec.filters != 64))
    fail("rows is {}, but a tile has 8 or 16 rows, and 32 or 64 filters.", spec.rows);
  check_form("the result", {1, spec.width}, spec.epilogue.result_dtype);
  if (!stem_fits(spec, target))
    fail("the windows of {} rows are too large for kernel=stem. Use fewer, or another kernel.",
         spec.rows);
}

Signature stem_signature(const StemSpec& spec) {
  Signature signature;
  signature.tensor("x", spec.dtype, 4, kAnyStrides, {1, 2})
      .tensor("w", spec.dtype, 4, kAnyStrides, {0})
      .integers({"tiles", "workers", "pad0", "pad1", "out0", "out1"});
  for (const std::string_view name : {"chunks", "across", "down"}) signature.divisor(name);
  spec.epilogue.add_to(signature);
  return signature;
}

class StemKernel {
 public:
  StemKernel(Builder& b, const StemSpec& spec) : b_(b), spec_(spec) {}

  void build() {
    const Value worker = worker_and_chunk_[0];
    std::vector<Value> held = fetch(worker);
    const std::vector<FilterTerms> terms = table_.fetch(p_, first_filter_, filters_);
    stage_weights();
    table_.fill(terms);
    b_.when(equal(team_.thread(), 0), [&] { put(halo_, b_.integer(zero_pixel_), {}); });
    b_.loop(worker, p_["tiles"], p_["workers"], {&held}, [&](Value tile) {
      for (int i = 0; i < spec_.rounds(); ++i)
        put(halo_, (team_.thread() + i * kStemThreads) * kStemPixelBytes,
            {held.begin() + i * spec_.channels, held.begin() + (i + 1) * spec_.channels});
      b_.op(Opcode::SyncLds);
      held = fetch(tile + p_["workers"]);
      const Tile sums = multiplied();
      b_.op(Opcode::SyncLds);
      team_ = team_.anew();  // or the offsets of all its stores would be held in registers
      finish(corner_of(tile), sums);
    });
  }

 private:
  MmaLayouts layouts() const {
    const Target& target = team_.target();
    const bool matrices = target.has(Feature::LdsMatrices);
    const Atom& atom =
        find_atom(target, spec_.dtype, kStemSide, matrices ? kStemSide / 2 : kStemSide, kStemSide);
    return MmaLayouts(atom, {spec_.rows * kStemSide, spec_.filters}, kStemSide,
                      {kStemThreads / target.wave_size, 1}, matrices ? 0 : kStemChannels)
        .with_paired_columns();
  }

  // An image, and a row and a column of the result.
  std::array<Value, 3> corner_of(Value tile) const {
    const auto [line, across] = p_.divisor("across").divide(tile);
    const auto [image, down] = p_.divisor("down").divide(line);
    return {image, down * spec_.rows, across * kStemSide};
  }

  // The bits of each channel at a row and a column of one image or filter. Each has a word of its
  // own, so that nothing waits for the loads to pack them.
  std::vector<Value> read_pixel(const TensorView& from, Value start, const Point& at,
                                Value inside) const {
    const auto stride = [&](int axis) { return convert(from.strides[axis], DType::I32) * 2; };
    std::vector<Value> all(spec_.channels, b_.integer(0));
    b_.branch(inside, {&all}, [&] {
      for (int i = 0; i < spec_.channels; ++i) {
        const Value offset = at[0] * stride(1) + at[1] * stride(2) + stride(3) * i;
        const Value own = advance(start, b_.op(Opcode::Zext, {offset}, {}, DType::I64));
        all[i] =
            b_.op(Opcode::Zext, {b_.op(Opcode::Load, {own}, {0, 2}, DType::I16)}, {}, DType::I32);
      }
    });
    return all;
  }
  void put(Value lds, Value offset, std::vector<Value> channels) const {
    channels.resize(kStemChannels, b_.integer(0));
    const std::array words = {channels[0] | channels[1] << 16, channels[2] | channels[3] << 16};
    b_.op(Opcode::Store, {advance(lds, offset), ir::pack(words)}, {0, kStemPixelBytes});
  }

  std::vector<Value> fetch(Value tile) const {
    const TensorView& x = p_.tensor("x");
    const auto [image, top, left] = corner_of(tile);
    const Value start = x.at(0, image).base;
    std::vector<Value> all;
    for (int i = 0; i < spec_.rounds(); ++i) {
      const Value index = team_.thread() + i * kStemThreads;
      const Point at = {top * spec_.stride[0] - p_["pad0"] + index / spec_.halo(1),
                        left * spec_.stride[1] - p_["pad1"] + index % spec_.halo(1)};
      const Value inside = (tile < p_["tiles"]) & (index < spec_.halo(0) * spec_.halo(1)) &
                           b_.op(Opcode::CmpUlt, {at[0], x.extents[1]}) &
                           b_.op(Opcode::CmpUlt, {at[1], x.extents[2]});
      for (const Value each : read_pixel(x, start, at, inside)) all.push_back(each);
    }
    return all;
  }

  void stage_weights() const {
    const TensorView& w = p_.tensor("w");
    const int taps = spec_.depth() / kStemChannels, count = spec_.filters * taps;
    const auto index = [&](int first) { return min(team_.thread() + first, count - 1); };
    std::vector<std::vector<Value>> pixels;
    for (int first = 0; first < count; first += kStemThreads) {
      const Value filter = first_filter_ + index(first) / taps, tap = index(first) % taps;
      pixels.push_back(read_pixel(w, w.at(0, filter).base,
                                  {tap / spec_.taps[1], tap % spec_.taps[1]},
                                  (filter < filters_) & (tap < spec_.window())));
    }
    for (int first = 0; first < count; first += kStemThreads)
      b_.when(team_.thread() < count - first, [&] {
        put(weights_.base,
            index(first) / taps * weights_.layout.pitch() + index(first) % taps * kStemPixelBytes,
            pixels[first / kStemThreads]);
      });
  }

  Tile multiplied() const {
    const auto of_pixel = [&](Value pixel) {
      return (pixel / kStemSide * (spec_.stride[0] * spec_.halo(1)) +
              pixel % kStemSide * spec_.stride[1]) *
             kStemPixelBytes;
    };
    const auto of_tap = [&](Value tap) {
      return (tap / spec_.taps[1] * (spec_.dilation[0] * spec_.halo(1)) +
              tap % spec_.taps[1] * spec_.dilation[1]) *
             kStemPixelBytes;
    };
    const Layout layout = mma_.a_in_registers();
    Tile sums = mma_.zeros();
    for (int first = 0; first < spec_.depth(); first += kStemSide) {
      const auto locate = [&](const Point& lane, Coord slot) {
        const int tap = (first + slot[1]) / kStemChannels, column = tap % spec_.taps[1];
        const Value further = lane[1] / kStemChannels;
        // A lane's own part differs only where a row of the window ends, so it takes few registers.
        const int like = column + kStemSide / kStemChannels > spec_.taps[1] ? column : 0;
        const Value own = of_pixel(lane[0]) + of_tap(further + like) + lane[1] % kStemChannels * 2;
        Value at = own + (of_pixel(b_.integer(slot[0])) + of_tap(b_.integer(tap)) -
                          of_tap(b_.integer(like)));
        if (first + kStemSide > spec_.window() * kStemChannels)
          at = select(further < spec_.window() - tap, at, zero_pixel_);
        return Place{halo_, at, b_.integer(1, DType::I1)};
      };
      sums = mma_(load(team_, {spec_.dtype, layout.shape(), {1, kStemChannels}, locate}, layout),
                  load(team_, weights_, mma_.b().value_or(Layout()), {0, first}), sums);
    }
    return sums;
  }

  void finish(const std::array<Value, 3>& corner, const Tile& sums) const {
    const Value first = (corner[0] * p_["out0"] + corner[1]) * p_["out1"] + corner[2];
    const auto within = [&](Value pixel) {
      return pixel / kStemSide * p_["out1"] + pixel % kStemSide;
    };
    const auto window = [&](Value base, const Point& origin, Shape shape) {
      const DType dtype = base.type().element;
      const Value start = offset_by(base, wide(first) * wide(filters_) + wide(first_filter_));
      const MemoryForm form{1, std::min(spec_.width, kChunkBytes / bytes(dtype))};
      return Window{dtype, shape, form, [=, this](const Point& thread, Coord slot) {
                      const Value pixel = origin[0] + slot[0] + thread[0];
                      const Value filter = origin[1] + slot[1] + thread[1];
                      return Place{start, (within(pixel) * filters_ + filter) * bytes(dtype),
                                   (pixel / kStemSide < p_["out0"] - corner[1]) &
                                       (pixel % kStemSide < p_["out1"] - corner[2]) &
                                       (filter < filters_ - first_filter_)};
                    }};
    };
    writer_.write_pieces(
        [&](const Point& origin, Shape shape) { return window(p_["result"], origin, shape); },
        {b_.integer(0), b_.integer(0)}, sums,
        [&](const Tile& piece, Coord own) {
          const Point origin = {b_.integer(own[0]), b_.integer(own[1])};
          Tile x = table_.applied(piece, own[1]);
          if (const Value residual = p_["residual"])
            x = map(
                x,
                convert(load(team_, window(residual, origin, x.shape()), x.layout()), DType::F32),
                std::plus());
          x = activation_(team_, x, [&](const Point& at) {
            return Point{first + within(origin[0] + at[0]), first_filter_ + origin[1] + at[1]};
          });
          return convert(x, spec_.epilogue.result_dtype);
        });
  }

  Builder& b_;
  const StemSpec& spec_;
  Parameters p_ = stem_signature(spec_).declare(b_);
  Team team_{b_, kStemThreads};
  Mma mma_{team_, layouts()};
  Writer writer_{
      team_,
      {team_.target(), team_.target().has(Feature::Mfma) ? StorePath::Direct : StorePath::Shuffle,
       mma_.c(), spec_.epilogue.result_dtype, 1, 16 << 10}};
  Value halo_ = b_.allocate_lds(spec_.halo_bytes());
  int zero_pixel_ = spec_.halo_bytes() - kChunkBytes;
  SharedTile weights_{b_.allocate_lds(spec_.weights(team_.target()).size_bytes()), 0,
                      spec_.weights(team_.target())};
  AffineTable table_{team_, spec_.filters};
  ConvActivation activation_{spec_.epilogue};
  Point worker_and_chunk_ = p_.divisor("chunks").divide(b_.op(Opcode::BlockIdX));
  Value first_filter_ = worker_and_chunk_[1] * spec_.filters, filters_ = p_.tensor("w").extents[0];
};

ir::KernelDef build_stem(const Settings& settings, const Target& target) {
  const auto spec = settings.as<StemSpec>();
  check_stem(spec, target);
  Builder b(format("conv_stem_{}_{}", name(spec.dtype), join(spec.taps, "x")), &target);
  b.definition().block_size = kStemThreads;
  b.definition().min_waves =
      spec.occupancy(target) * kStemThreads / target.wave_size / target.simds;
  StemKernel(b, spec).build();
  return std::move(b).finish();
}

std::string_view obstacle_to_stem(const ConvProblem& problem) {
  const TensorArg& x = problem.patches.x;
  if (problem.pass != ConvPass::Forward || problem.patches.axes.size() != 2 ||
      problem.groups() != 1 || problem.channels() > kStemChannels || x.elements() == 0)
    return "it takes the forward pass over two axes, with one group of up to 4 channels";
  if (!is_half(x.dtype)) return "it takes float16 and bfloat16";
  for (const PatchAxis& axis : problem.patches.axes)
    if (std::max({axis.taps, axis.stride, axis.dilation}) > 16)
      return "it takes sides, strides and dilations up to 16";
  if (!near_span(narrowed(x, 0, 0, 1)) || !near_span(problem.w) ||
      problem.patches.pixels() > kMaxExtent / 2 ||
      problem.y.size(2) * problem.filters() > INT32_MAX / (4 * kStemSide))
    return "it takes images under 2 GiB, with no negative stride";
  return "";
}

// How tiles cover a problem.
struct StemCover {
  StemCover(const ConvProblem& problem, int rows)
      : spec{.dtype = problem.w.dtype,
             .channels = static_cast<int>(problem.channels()),
             .rows = rows,
             .filters = round_up<int64_t>(problem.filters(), 32) % 64 == 0 ? 64 : 32,
             .width = static_cast<int>(
                 std::gcd<int64_t>(problem.filters(), kChunkBytes / bytes(problem.y.dtype))),
             .epilogue = ConvEpilogue::of(problem, problem.y)},
        down(ceil_div<int64_t>(problem.y.size(1), std::max(rows, 1))),
        across(ceil_div<int64_t>(problem.y.size(2), kStemSide)),
        tiles(problem.y.size(0) * down * across),
        chunks(ceil_div<int64_t>(problem.filters(), spec.filters)) {
    for (const int i : {0, 1}) {
      const PatchAxis& axis = problem.patches.axes[i];
      spec.taps[i] = static_cast<int>(axis.taps);
      spec.stride[i] = static_cast<int>(axis.stride);
      spec.dilation[i] = static_cast<int>(axis.dilation);
    }
  }

  // The workgroups that share the tiles of each chunk of the filters.
  int64_t workers(const Machine& machine) const {
    const int64_t resident = int64_t{machine.compute_units} * spec.occupancy(machine.target);
    return std::clamp<int64_t>(resident / chunks, 1, tiles);
  }

  StemSpec spec;
  int64_t down, across, tiles, chunks;
};

}  // namespace

const Family& conv_stem_family() {
  static const Family family{"conv_stem", build_stem};
  return family;
}

std::vector<Candidate> stem_candidates(const ConvProblem& problem, const Machine& machine) {
  if (!obstacle_to_stem(problem).empty()) return {};
  std::vector<Candidate> all;
  for (const int rows : {16, 8}) {
    const StemCover cover(problem, rows);
    const StemSpec& spec = cover.spec;
    if (!stem_fits(spec, machine.target)) continue;
    const int64_t workers = cover.workers(machine);
    const double results = 1.0 * rows * kStemSide * spec.filters;
    // The products, their reads of LDS, the copies and the epilogue take turns.
    const double operations =
        results * (spec.depth() * (0.06 + 0.3 / rows) + 6) + 30.0 * spec.rounds() * kStemThreads;
    all.push_back({Settings::of(ConvConfig{.kernel = ConvConfig::Kernel::Stem, .rows = rows}),
                   {{.bytes = problem.size_in_bytes(),
                     .workgroups = static_cast<double>(workers * cover.chunks),
                     .occupancy = 1.0 * spec.occupancy(machine.target),
                     .steps = static_cast<double>(ceil_div(cover.tiles, workers)),
                     .step = {.products = results * spec.depth(), .operations = operations},
                     .efficiency = 0.5,
                     .round_trips = 2}}});
  }
  return all;
}

void add_stem(Planner& planner, const ConvProblem& problem, const ConvConfig& config) {
  if (const std::string_view why = obstacle_to_stem(problem); !why.empty())
    fail("kernel=stem cannot run this call: {}.", why);
  const StemCover cover(problem, config.rows != 0 ? config.rows : 8);
  check_stem(cover.spec, planner.machine.target);
  const int64_t workers = cover.workers(planner.machine);
  DenseResults results(planner);
  NamedArguments arguments = {{"x", problem.patches.x},
                              {"w", without_axis(problem.w, 0)},
                              {"result", results.place_of(problem.y)},
                              {"tiles", cover.tiles},
                              {"workers", workers},
                              {"chunks", cover.chunks},
                              {"across", cover.across},
                              {"down", cover.down}};
  for (const int i : {0, 1})
    arguments.set(of_axis("pad", i), problem.patches.axes[i].pad)
        .set(of_axis("out", i), problem.patches.axes[i].out);
  problem.pass_to(planner, arguments);
  LaunchPlan launch{{static_cast<uint32_t>(workers * cover.chunks)}, {kStemThreads}};
  launch.arguments = stem_signature(cover.spec).pack(arguments);
  planner.add({&conv_stem_family(), Settings::of(cover.spec), std::move(launch)});
  results.deliver();
}

}  // namespace rocke
