#include <algorithm>

#include "kernels/common/checks.h"
#include "kernels/conv/boxes.h"
#include "support/error.h"
#include "support/numbers.h"
#include "tile/exchange.h"
#include "tile/mma.h"

namespace rocke {
namespace {

using namespace tile;

constexpr int kSide = 16;  // of the block that a wave multiplies at once
constexpr int kBankBytes = 128;
constexpr int kWidestPitch = kGroupedChannels * 2 + kChunkBytes;
// LDS starts with one pixel of zeros. An address with this added is cut to zero, and reads those.
constexpr int kAbsent = -(1 << 24);

// The bytes between filters in LDS. An odd number of chunks keeps neighbours in different banks.
int filter_pitch(const GroupedSpec& spec) {
  const int size = spec.window() * spec.group * 2;
  return size % (2 * kChunkBytes) == 0 ? size + kChunkBytes : size;
}

// `input` is x, or in the data gradient dy. `other` is w, or in the weight gradient dy.
class GroupedKernel {
 public:
  GroupedKernel(Builder& b, const GroupedSpec& spec) : b_(b), spec_(spec) {}

  void convolve() {
    BoxCopy copy = copy_of_input();
    copy.fetch(loaded_corner(worker_));
    stage_weights();
    std::vector<Product> products;
    for (const auto& down : reach_[0].phases)
      for (const auto& along : reach_[1].phases) products.push_back(product_of(down, along));
    const std::vector<Affine> affines = affines_of_slots();
    each_tile(
        {&copy.held},
        [&](Value next) {
          copy.store(lds_);
          copy.fetch(loaded_corner(next));
        },
        [&] {
          b_.loop(turn_ * kSide, tile_pixels_, b_.integer(int64_t{turns_} * kSide), {},
                  [&](Value first) {
                    for (int phase = 0; phase < std::ssize(products); ++phase) {
                      const Tile sums = multiplied(products[phase], first);
                      int slot = 0;
                      finish(map(sums.rearranged(block_.c(), 1),
                                 [&](Value x) { return affines[slot++](x); }),
                             phase, first);
                    }
                  });
        });
  }

  // The waves that have the same filters share out the taps, and the channels of a wide group.
  void weight_gradient() {
    const int dy_start = halo_.last + pitch_;
    BoxCopy x = copy_of_input();
    BoxCopy dy(held_, p_["tile_images"], p_.divisor("tile_rows"), p_.divisor("tile_columns"),
               spec_.pixels, first_channel_, channels_, {dy_start, pitch_});
    const auto fetch = [&](Value tile) {
      x.fetch(loaded_corner(tile));
      dy.fetch(corner_of(tile));
    };
    fetch(worker_);

    const int blocks = std::max(spec_.group / kSide, 1), units = spec_.window() * blocks;
    std::vector<Tile> sums(ceil_div(units, turns_), block_.zeros());
    Carried carried;
    for (Tile& each : sums) carried = carried + each.carried();
    const auto unit = [&](int i) { return turn_ + i * turns_; };
    const auto first_column = [&](int i) {
      return first_filter_ / (blocks * kSide) * (blocks * kSide) + unit(i) % blocks * kSide;
    };
    each_tile(
        carried + Carried{&x.held, &dy.held},
        [&](Value next) {
          x.store(lds_);
          dy.store(lds_);
          fetch(next);
        },
        [&] {
          b_.loop(b_.integer(0), tile_pixels_, b_.integer(kSide), carried, [&](Value first) {
            const Tile filters = gather(block_.a_in_registers(), 0, kSide, [&](const Point& at) {
              return (first + at[1]) * pitch_ + (first_filter_ + at[0]) * 2 + dy_start;
            });
            for (int i = 0; i < std::ssize(sums); ++i) {
              const Value tap = min(unit(i) / blocks, spec_.window() - 1);
              const Value shift = halo_.shift(tap / spec_.taps[1] * spec_.dilation[0],
                                              tap % spec_.taps[1] * spec_.dilation[1]);
              const Tile channels = gather(b_layout_, 0, kSide, [&](const Point& at) {
                return max(entry(0, first, at[1]) + (shift + (first_column(i) + at[0]) * 2), 0);
              });
              sums[i] = block_(filters, channels, sums[i]);
            }
          });
        });

    const Value part =
        offset_by(p_["result"], wide(worker_) * wide(channels_) * (spec_.window() * spec_.group));
    for (int i = 0; i < std::ssize(sums); ++i) {
      const auto locate = [&](const Point& lane, Coord slot) {
        const Value row = first_filter_ + lane[0] + slot[0],
                    column = first_column(i) + lane[1] + slot[1];
        const Value filter = first_channel_ + row;
        return Place{part,
                     wide((filter * spec_.window() + unit(i) / blocks) * spec_.group +
                          column % spec_.group) *
                         4,
                     (unit(i) < units) & (filter < channels_) &
                         equal(row / spec_.group, column / spec_.group)};
      };
      store(wave_, {DType::F32, sums[i].shape(), {1, 4}, locate}, sums[i]);
    }
  }

 private:
  // The product of one phase, whose k is its taps times the channels of a group.
  struct Product {
    std::vector<Value> shifts;  // of each tap, in bytes of LDS
    std::vector<Tile> weights;  // for each kSide of k
  };

  static const Atom& atom_for(const Target& target, DType dtype) {
    return find_atom(target, dtype, kSide, target.has(Feature::LdsMatrices) ? kSide / 2 : kSide,
                     kSide);
  }

  // No access is longer than `run` elements along `inner`.
  SharedAccess access_for(const Layout& layout, int inner, int run) const {
    const SharedAccess best =
        plan_access(wave_.target(), layout, inner, spec_.dtype, Direction::Load);
    if (best.addresses.run_length(inner, 8) <= run) return best;
    const int width = layout.run_length(inner, run);
    const Layout data = layout.with_runs_first(inner, width);
    return {Opcode::Load, Direction::Load, width, data, data};
  }

  // An operand whose elements are where `address` says, in runs along `inner`.
  Tile gather(const Layout& layout, int inner, int run,
              const std::function<Value(const Point&)>& address, int offset = 0) const {
    const SharedAccess access = access_for(layout, inner, run);
    const Point lane = wave_.origin(access.addresses);
    std::vector<int64_t> attributes = {offset};
    if (access.op == Opcode::Load) attributes.push_back(int64_t{access.width} * 2);
    std::vector<Value> chunks;
    for (int slot = 0; slot < layout.slot_count(); slot += access.width)
      chunks.push_back(b_.op(access.op,
                             {advance(lds_, address(lane + place(access.addresses.slots(), slot)))},
                             attributes, ir::Type::vector(spec_.dtype, access.width)));
    return Tile(access.data, std::move(chunks)).rearranged(layout, access.width);
  }

  // Neighbouring pixels are one access further along the banks.
  int pixel_pitch_in_lds() const {
    const bool across = spec_.pass == ConvPass::Weights;
    const int inner = across ? 0 : 1;
    const SharedAccess access =
        access_for(block_.a_in_registers(), inner, across ? kSide : spec_.group);
    return access.addresses.run_length(inner, 8) == 8 ? kWidestPitch : kWidestPitch - 8;
  }

  // Rows and images are padded so that the tile's pixels go on through the banks where they wrap.
  BoxLayout halo_layout() const {
    const auto padded = [&](Value size, Value pixels) {
      return size + ((pixels * pitch_ - size) & (kBankBytes - 1));
    };
    const Value row = padded(p_["halo_columns"] * pitch_, p_["tile_columns"]);
    return {tile_start_,
            pitch_,
            row,
            padded(p_["halo_rows"] * row, p_["tile_rows"] * p_["tile_columns"]),
            tile_start_ + spec_.halo * pitch_ + spec_.lines * kBankBytes,
            {reach_[0].in_step, reach_[1].in_step},
            {ir::ceil_div(p_["halo_rows"], 2), ir::ceil_div(p_["halo_columns"], 2)}};
  }

  Corner corner_of(Value tile) const {
    const auto [line, across] = p_.divisor("across").divide(tile);
    const auto [images, down] = p_.divisor("down").divide(line);
    return {images * p_["tile_images"], down * p_["tile_rows"], across * p_["tile_columns"]};
  }
  Corner loaded_corner(Value tile) const {
    const Corner own = corner_of(tile);
    return {own[0], own[1] * reach_[0].in_step + p_["row_origin"],
            own[2] * reach_[1].in_step + p_["column_origin"]};
  }
  BoxCopy copy_of_input() const {
    return {input_,
            p_["tile_images"],
            p_.divisor("halo_rows"),
            p_.divisor("halo_columns"),
            spec_.halo,
            first_channel_,
            channels_,
            halo_};
  }

  // A table in LDS has a column for each pixel of the tile. Row 0 says where its window starts in
  // LDS, and the others where each phase's result goes. Both are kAbsent if there is no such pixel.
  int table_row(int row) const { return kWidestPitch + row * spec_.pixels * 4; }
  Value entry(int row, Value first, Value pixel) const {
    return b_.op(Opcode::Load, {advance(lds_, (first + pixel) * 4)}, {table_row(row), 4},
                 DType::I32);
  }
  void write_table(const Corner& corner) const {
    const auto [line, column] = p_.divisor("tile_columns").divide(thread_);
    const auto [image, row] = p_.divisor("tile_rows").divide(line);
    const Corner own = {image, row, column};
    const auto write = [&](int index, int down, int along, bool of_window) {
      const Corner at = {corner[0] + own[0], (corner[1] + own[1]) * reach_[0].out_step() + down,
                         (corner[2] + own[2]) * reach_[1].out_step() + along};
      const Value exists = (thread_ < tile_pixels_) & held_.has(0, at[0]) & held_.has(1, at[1]) &
                           held_.has(2, at[2]);
      const Value value =
          of_window ? halo_.at({own[0], own[1] * reach_[0].in_step, own[2] * reach_[1].in_step})
                    : held_.offset(at[0], at[1], at[2]);
      b_.op(Opcode::Store, {advance(lds_, thread_ * 4), select(exists, value, kAbsent)},
            {table_row(index), 4});
    };
    b_.when(thread_ < spec_.pixels, [&] {
      write(0, 0, 0, true);
      for (int phase = 0; spec_.pass != ConvPass::Weights && phase < spec_.phases(); ++phase)
        write(1 + phase, phase / reach_[1].out_step(), phase % reach_[1].out_step(), false);
    });
  }

  // `refill` stores the tile that is in registers and fetches the one of that index.
  void each_tile(const Carried& carried, const std::function<void(Value)>& refill,
                 const std::function<void()>& multiply) const {
    b_.loop(worker_, p_["tiles"], p_["workers"], carried, [&](Value tile) {
      b_.op(Opcode::SyncLds);
      write_table(corner_of(tile));
      refill(min(tile + p_["workers"], p_["tiles"]));
      b_.op(Opcode::SyncLds);
      multiply();
    });
  }

  // Where the tile will be.
  void stage_weights() const {
    const int row = spec_.window() * spec_.group;
    const int width = row % 8 == 0 ? 8 : 4;
    const int count = kGroupedChannels * row / width;
    const Value start = offset_by(p_["other"], wide(first_channel_) * row);
    std::vector<Value> pieces;
    for (int first = 0; first < count; first += kGroupedThreads) {
      const Value at = (thread_ + first) * width;
      pieces.push_back(read_if(at < min(channels_ - first_channel_, kGroupedChannels) * row,
                               offset_by(start, at), width));
    }
    for (int i = 0; i < std::ssize(pieces); ++i) {
      const Value at = (thread_ + i * kGroupedThreads) * width;
      b_.when(at < kGroupedChannels * row, [&] {
        b_.op(Opcode::Store,
              {advance(lds_, at / row * filter_pitch(spec_) + at % row * 2), pieces[i]},
              {tile_start_, int64_t{width} * 2});
      });
    }
    b_.op(Opcode::SyncLds);
  }

  // Of `by_tap`, the one for column `k` of the block that starts at `first`.
  Value at_tap(const std::vector<Value>& by_tap, int first, Value k) const {
    Value found;
    for (int tap = first / spec_.group; tap * spec_.group < first + kSide; ++tap) {
      const Value own = tap < std::ssize(by_tap) ? by_tap[tap] : b_.integer(kAbsent);
      found = found ? select(k < tap * spec_.group - first, found, own) : own;
    }
    return found;
  }
  // Only a block that runs past the last tap has addresses to cut.
  Value cut(const std::vector<Value>& by_tap, int first, Value address) const {
    return first + kSide > std::ssize(by_tap) * spec_.group ? max(address, 0) : address;
  }

  Product product_of(const std::vector<TileReach::Tap>& down,
                     const std::vector<TileReach::Tap>& along) const {
    const int group = spec_.group;
    const bool turned = spec_.pass == ConvPass::Data;
    Product made;
    std::vector<Value> starts;
    for (const TileReach::Tap& row : down) {
      for (const TileReach::Tap& column : along) {
        made.shifts.push_back(halo_.shift(b_.integer(row.at), b_.integer(column.at)));
        starts.push_back(
            b_.integer(tile_start_ + (row.of_w * spec_.taps[1] + column.of_w) * group * 2));
      }
    }
    for (int first = 0; first < std::ssize(starts) * group; first += kSide)
      made.weights.push_back(gather(b_layout_, turned ? 0 : 1, group, [&](const Point& at) {
        const Value own = first_filter_ + at[0], summed = (at[1] + first) % group;
        const Value filter = turned ? own / group * group + summed : own;
        const Value channel = turned ? own % group : summed;
        return cut(starts, first,
                   at_tap(starts, first, at[1]) + filter * filter_pitch(spec_) + channel * 2);
      }));
    return made;
  }

  // The sums of kSide pixels from `first_pixel`, for the wave's filters.
  Tile multiplied(const Product& product, Value first_pixel) const {
    const int group = spec_.group, side = narrow_.c().shape()[1];
    const int step = std::min(group, side);  // filters that one product gets right
    const Value first_read = first_filter_ / group * group * 2;
    std::vector<Tile> sums(kSide / step, narrow_.zeros());
    for (int block = 0; block < std::ssize(product.weights); ++block) {
      const int first = block * kSide;
      Tile pixels;
      for (int filter = 0; filter < kSide; filter += step) {
        if (filter % group == 0)
          pixels = gather(
              block_.a_in_registers(), 1, group,
              [&](const Point& at) {
                const Value within =
                    at_tap(product.shifts, first, at[1]) + (at[1] + first) % group * 2 + first_read;
                return cut(product.shifts, first,
                           max(entry(0, first_pixel, at[0]), tile_start_) + within);
              },
              filter * 2);
        const Tile weights = product.weights[block].slice({filter / side * side, 0}, {side, kSide});
        sums[filter / step] = narrow_(pixels, weights, sums[filter / step]);
      }
    }
    const Tile columns = indices(wave_, narrow_.c(), 1);
    std::vector<Tile> pieces;
    for (int filter = 0; filter < kSide; filter += step) {
      const Tile own = sums[filter / step].rearranged(narrow_.c(), 1);
      if (filter % side == 0) {
        pieces.push_back(own);
        continue;
      }
      int slot = 0;
      pieces.back() = map(pieces.back(), own, [&](Value earlier, Value later) {
        const Value column = columns.slots(slot++, 1);
        return select(column < filter % side, earlier, later);
      });
    }
    return joined(pieces, {kSide, kSide});
  }

  // For each of a lane's sums.
  std::vector<Affine> affines_of_slots() const {
    const Layout& layout = block_.c();
    std::map<int, Affine> by_column;
    std::vector<Affine> all;
    for (int slot = 0; slot < layout.slot_count(); ++slot) {
      const int column = place(layout.slots(), slot)[1];
      const Value filter = first_channel_ + first_filter_ + wave_.origin(layout)[1] + column;
      if (!by_column.contains(column))
        by_column[column] = FilterTerms(p_, filter < channels_, filter, 1).affine();
      all.push_back(by_column[column]);
    }
    return all;
  }

  void finish(Tile sums, int phase, Value first_pixel) const {
    const auto window = [&](const Images& images) {
      const MemoryForm form{1, kChunkBytes / bytes(images.dtype())};
      return Window{images.dtype(), sums.shape(), form, [&](const Point& lane, Coord slot) {
                      const Value start = entry(1 + phase, first_pixel, lane[0] + slot[0]);
                      const Value filter = first_channel_ + first_filter_ + lane[1] + slot[1];
                      return images.place({images.anchor(filter), start},
                                          (start >= 0) & (filter < channels_));
                    }};
    };
    if (spec_.epilogue.residual) {
      const Images residual(p_, "residual", "result");
      sums =
          map(sums, convert(load(wave_, window(residual), sums.layout()), DType::F32), std::plus());
    }
    sums = sums.rearranged(sums.layout(), 2);
    sums = activation_(wave_, sums, [&](const Point& at) {
      return Point{entry(1 + phase, first_pixel, at[0]) / channels_,
                   first_channel_ + first_filter_ + at[1]};
    });
    sums = convert(sums, held_.dtype());
    store(wave_, window(held_), bytes(held_.dtype()) == 2 ? in_whole_sectors(sums) : sums);
  }

  // Where a lane holds pairs of filters 8 apart, neighbours trade one, so that each has 4 in a row
  // and one store covers all 32 bytes of a pixel.
  Tile in_whole_sectors(const Tile& tile) const {
    const Digits lanes = {{4, 1, 2}, {8, 0, 1}};
    if (tile.layout().threads() != lanes) return tile;
    const Tile pairs = tile.rearranged(Layout(lanes, {{2, 1, 1}, {2, 1, 8}, {2, 0, 8}}), 2);
    const Value even = equal(thread_ & 1, 0);
    std::vector<Value> runs;
    for (const int row : {0, 2}) {
      const Value low = bitcast(pairs.chunks()[row], DType::I32),
                  high = bitcast(pairs.chunks()[row + 1], DType::I32);
      const Value got = exchange(select(even, high, low), 1);
      runs.push_back(bitcast(ir::pack(std::array{select(even, low, got), select(even, got, high)}),
                             ir::Type::vector(tile.dtype(), 4)));
    }
    return {Layout({{2, 1, 8}, {2, 1, 4}, {8, 0, 1}}, {{4, 1, 1}, {2, 0, 8}}), runs};
  }

  Value with_zeros(Value lds) const {
    b_.when(thread_ < kWidestPitch / 4,
            [&] { b_.op(Opcode::Store, {advance(lds, thread_ * 4), b_.integer(0)}, {0, 4}); });
    return lds;
  }

  Builder& b_;
  const GroupedSpec& spec_;
  Parameters p_ = grouped_signature(spec_).declare(b_);
  Images input_{p_, "input"};
  Images held_{p_, spec_.pass == ConvPass::Weights ? "other" : "result"};
  std::array<TileReach, 2> reach_ = {spec_.reach(0), spec_.reach(1)};
  ConvActivation activation_{spec_.epilogue};
  Team wave_{b_, b_.target()->wave_size};
  const Atom& atom_ = atom_for(wave_.target(), spec_.dtype);
  Mma block_{wave_, {atom_, {kSide, kSide}, kSide, {1, 1}}};
  Mma narrow_{wave_, {atom_, {kSide, atom_.n}, kSide, {1, 1}}};
  Layout b_layout_ = block_.b().value_or(Layout());
  int pitch_ = pixel_pitch_in_lds();
  int tile_start_ = table_row(1 + spec_.phases());
  int turns_ = kGroupedThreads / wave_.threads() / (kGroupedChannels / kSide);  // waves to a filter

  BoxLayout halo_ = halo_layout();
  Value thread_ = wave_.thread();
  Value lds_ = with_zeros(b_.allocate_lds(spec_.lds_bytes()));
  Value channels_ = p_["channels"], tile_pixels_ = p_["tile_pixels"];
  Point worker_and_chunk_ = p_.divisor("chunks").divide(b_.op(Opcode::BlockIdX));
  Value worker_ = worker_and_chunk_[0], first_channel_ = worker_and_chunk_[1] * kGroupedChannels;
  Value first_filter_ =
      wave_.wave() % (kGroupedChannels / kSide) * kSide;  // within the workgroup's
  Value turn_ = wave_.wave() / (kGroupedChannels / kSide);
};

ir::KernelDef build_grouped(const Settings& settings, const Target& target) {
  const auto spec = settings.as<GroupedSpec>();
  check_grouped(spec, target);
  Builder b(format("conv_grouped{}_{}_{}", suffix_of(spec.pass), name(spec.dtype), spec.group),
            &target);
  b.definition().block_size = kGroupedThreads;
  b.definition().min_waves = spec.occupancy * kGroupedThreads / target.wave_size / target.simds;
  GroupedKernel kernel(b, spec);
  spec.pass == ConvPass::Weights ? kernel.weight_gradient() : kernel.convolve();
  return std::move(b).finish();
}

}  // namespace

TileReach GroupedSpec::reach(int axis) const {
  const bool of_data = pass == ConvPass::Data;
  const int step = stride[axis];
  TileReach made{of_data ? 1 : step, INT32_MAX, 1};
  made.phases.resize(of_data ? step : 1);
  for (int result = 0; result < made.out_step(); ++result) {
    for (int tap = 0; tap < taps[axis]; ++tap) {
      const int distance =
          of_data ? result + phase[axis] - tap * dilation[axis] : tap * dilation[axis];
      if (distance % made.out_step() != 0) continue;
      made.phases[result].push_back({tap, distance / made.out_step()});
      made.low = std::min(made.low, distance / made.out_step());
    }
  }
  for (std::vector<TileReach::Tap>& own : made.phases)
    for (TileReach::Tap& tap : own) made.span = std::max(made.span, (tap.at -= made.low) + 1);
  return made;
}

int GroupedSpec::lds_bytes() const {
  const int loaded = (halo + 1) * kWidestPitch + lines * kBankBytes;
  const int tiles = pass == ConvPass::Weights
                        ? loaded + pixels * kWidestPitch
                        : std::max(loaded, kGroupedChannels * filter_pitch(*this));
  return kWidestPitch + (1 + phases()) * pixels * 4 + tiles;
}

int GroupedSpec::registers(const Target& target) const {
  const bool of_weights = pass == ConvPass::Weights;
  const int copies = target.has(Feature::WmmaRepeated) ? 2 : 1;
  const int held = of_weights
                       ? window() * std::max(group, kSide) * kGroupedChannels / kGroupedThreads
                       : round_up(window() * group, kSide) * kSide / 2 / target.wave_size * copies;
  return held + (7 * halo + (of_weights ? 6 * pixels : 0)) / kPixelsAtOnce +
         (group < 8 && !of_weights ? 64 : 48) + (epilogue.has_norm() ? 8 : 0);
}

std::vector<Setting> settings_of(GroupedSpec& spec) {
  return spec.epilogue.after({pass_setting(spec.pass),
                              {"dtype", spec.dtype},
                              {"group", spec.group},
                              {"taps", spec.taps},
                              {"stride", spec.stride},
                              {"dilation", spec.dilation},
                              {"phase", spec.phase},
                              {"halo", spec.halo},
                              {"pixels", spec.pixels},
                              {"lines", spec.lines},
                              {"occupancy", spec.occupancy}});
}

void check_grouped(const GroupedSpec& spec, const Target& target) {
  require_type("the input of kernel=grouped", spec.dtype, {DType::F16, DType::BF16});
  if (spec.group < 4 || spec.group > 32 || !is_power_of_two(spec.group))
    fail("a group has 4, 8, 16 or 32 channels, not {}.", spec.group);
  for (const int axis : {0, 1}) {
    check_range("a side of the window", spec.taps[axis], 1, 16);
    check_range("a stride", spec.stride[axis], 1, 2);
    check_range("a dilation", spec.dilation[axis], 1, 64);
    check_range("a phase", spec.phase[axis], 0, spec.stride[axis] - 1);
  }
  check_range("occupancy", spec.occupancy, 1, 4);
  check_range("lines", spec.lines, 2, 1024);
  check_range("halo", spec.halo, kPixelsAtOnce, 448);
  check_range("pixels", spec.pixels, kPixelsAtOnce, kGroupedThreads);
  if (spec.halo % kPixelsAtOnce != 0 || spec.pixels % kPixelsAtOnce != 0)
    fail("halo is {}, but it and a tile's pixels must be multiples of {}.", spec.halo,
         kPixelsAtOnce);
  if (spec.lds_bytes() > target.lds_bytes || spec.registers(target) > 255)
    fail("it needs {} bytes of LDS and about {} registers, which {} lacks. Use a smaller halo.",
         spec.lds_bytes(), spec.registers(target), target.name);
}

Signature grouped_signature(const GroupedSpec& spec) {
  Signature signature = images_signature(spec.pass, spec.dtype, spec.epilogue);
  for (const std::string_view name :
       {"chunks", "across", "down", "tile_rows", "tile_columns", "halo_rows", "halo_columns"})
    signature.divisor(name);
  return signature.integers({"channels", "tile_images", "tile_pixels", "tiles", "workers",
                             "row_origin", "column_origin"});
}

const Family& conv_grouped_family() {
  static const Family family{"conv_grouped", build_grouped};
  return family;
}

}  // namespace rocke
