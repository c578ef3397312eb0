// Takes the state of the gated delta rule through a sequence's chunks.
//
// The columns of the state do not affect each other, and everything is held transposed, with a row
// for each of them. So the result of one product is the left operand of the next, and never leaves
// its wave's registers. The state is in square pieces, which makes all products the same shape.
#include "kernels/delta/prefill.h"
#include "kernels/rowwise/access.h"
#include "support/error.h"
#include "support/numbers.h"
#include "tile/exchange.h"
#include "tile/tile_order.h"

namespace rocke {
namespace delta {
namespace {

using namespace tile;

MmaLayouts scan_layouts(const ScanSpec& spec, const Target& target) {
  check_scan(spec);
  const Atom& atom = atom_for(spec.dtype, target);
  const auto with_runs = [&](int run) {
    return MmaLayouts(atom, {spec.waves * kWaveValues, kChunk}, atom.k, {spec.waves, 1}, run);
  };
  const int run = with_runs(0).c().run_length(1, 16);
  return with_runs(run >= 4 ? run : 0);
}

// Rows are padded: k is read along both axes, and a swizzle would take registers for addresses.
constexpr PipelineOptions kScanOptions{
    .schedule = Schedule::Single, .stages = 1, .swizzle = false, .pad = 8};

// Beside such a state there are no registers to fetch tokens a chunk ahead, or to read LDS ahead.
bool is_large(const ScanSpec& spec, const Target& target) {
  return spec.keys * kWaveValues / target.wave_size > 96;
}

// The chunk's matrices and its factors, then k, v and q.
std::vector<Stream> scan_streams(const ScanSpec& spec, const MmaLayouts& mma) {
  const Stream keys{{kChunk, spec.keys}, spec.dtype, {1, 8}, mma.b()};
  return {{{2 * kChunk, kChunk}, spec.dtype, {1, 8}, mma.b()},
          {{kFactors, kChunk}, DType::F32, {1, 4}, mma.c().collapsed(0)},
          keys,
          {mma.c().shape(), spec.dtype, {0, 8}, mma.c()},
          keys};
}

PipelinePlan scan_pipeline(const ScanSpec& spec, const MmaLayouts& mma, const Target& target) {
  std::vector<Stream> streams = scan_streams(spec, mma);
  if (is_large(spec, target)) streams.resize(2);
  return {target, mma.threads(), kScanOptions, streams};
}

GlobalView transposed(GlobalView view) {
  view.form.inner = 1 - view.form.inner;
  std::swap(view.extents[0], view.extents[1]);
  std::swap(view.strides[0], view.strides[1]);
  return view;
}

// The part of an unswizzled tile that starts at `origin`.
SharedTile from(SharedTile tile, Coord origin) {
  tile.offset += tile.layout.offset(origin);
  return tile;
}

SharedTile transposed(SharedTile tile) {
  tile.layout.inner = 1 - tile.layout.inner;
  std::swap(tile.layout.shape[0], tile.layout.shape[1]);
  return tile;
}

class ScanKernel {
 public:
  ScanKernel(Builder& b, const ScanSpec& spec, const ScanPlan& plan)
      : b_(b), spec_(spec), plan_(plan) {}

  void build() {
    const int width = spec_.waves * kWaveValues;
    const Point job = divide(linear_workgroup(b_), ir::ceil_div(values_, width));
    const Point which = divide(job[0], sequences_.heads);
    first_value_ = job[1] * width;
    b_.when(which[0] < sequences_.count, [&] { scan(sequences_.at(which[0]), which[1], job[0]); });
  }

 private:
  // The same in all lanes, but no constant to LLVM. It would clamp a constant origin with a v_med3,
  // and then keep the descriptor in VGPRs.
  Value hidden(Value x) const { return ir::uniform(b_.op(Opcode::Opaque, {x})); }

  Window state_window(Value base, Value index, int piece) const {
    // Else the addresses of the first state would be kept in registers for the last.
    const Value values = hidden(values_);
    const GlobalView state{offset_by(base, wide(index) * wide(sequences_.keys * values)),
                           {0, 1},
                           {values, sequences_.keys},
                           {b_.integer(1, DType::I64), wide(values)}};
    return state.window({first_value_, zero_ + piece * kChunk}, mma_.c().shape());
  }

  void scan(const Sequence& sequence, Value head, Value state_index) {
    Carried carried;
    state_.resize(spec_.keys / kChunk, mma_.zeros());
    for (int i = 0; i < std::ssize(state_); ++i) {
      if (initial_)
        state_[i] = as_sums(load(team_, state_window(initial_, state_index, i), mma_.c()));
      carried = carried + state_[i].carried();
    }
    const Value chunks = ir::ceil_div(sequence.length, kChunk);
    const Value key_head = head / sequences_.group;
    const std::array views = {sequences_.matrices(head, sequence.first_place, chunks),
                              sequences_.factors(head, sequence.first_place, chunks),
                              k_.rows(sequence, key_head, sequences_.keys),
                              transposed(v_.rows(sequence, head, values_)),
                              q_.rows(sequence, key_head, sequences_.keys)};
    const std::vector<Stream> streams = scan_streams(spec_, mma_);
    const auto ahead = std::ssize(plan_.pipeline.channels);
    std::vector<Loader> loaders;
    for (size_t i = 0; i < views.size(); ++i)
      loaders.emplace_back([&, i](Value step) {
        step = zero_ + step;
        const Shape shape = streams[i].shape;
        return views[i].window(views[i].form.inner == 1 ? Point{step * shape[0], b_.integer(0)}
                                                        : Point{first_value_, step * kChunk},
                               shape);
      });
    const GlobalView out = transposed(out_.rows(sequence, head, values_));
    pipe_->feed(chunks, {loaders.begin(), loaders.begin() + ahead}, [&] {
      pipe_->loop(carried, [&](Value step) {
        std::vector<Operand> late;
        for (const Loader& loader : std::span(loaders).subspan(ahead))
          late.emplace_back(copy_now(loader(step)));
        std::vector<Operand> tiles = pipe_->acquire(0);
        tiles.insert(tiles.end(), late.begin(), late.end());
        advance_state(tiles, [&](const Tile& result) {
          writer_.write(
              out, {first_value_, step * kChunk}, result,
              [&](const Tile& piece, const Point&) { return convert(piece, spec_.dtype); });
        });
        pipe_->release(0);
      });
    });
    for (int i = 0; final_ && i < std::ssize(state_); ++i)
      store(team_, state_window(final_, state_index, i), state_[i]);
  }

  // The team may read it after the next barrier.
  SharedTile copy_now(const Window& window) const {
    const SharedLayout layout =
        SharedLayout::plain(window.shape, window.form.inner, window.dtype, kScanOptions.pad);
    const SharedTile shared{b_.allocate_lds(layout.size_bytes()), 0, layout};
    store(team_, shared,
          load(team_, window, Layout::spread(window.shape, window.form.inner, 8, team_.threads())));
    return shared;
  }

  Tile as_sums(const Tile& tile) const {
    return tile.rearranged(mma_.c(), count(mma_.atom().c.slots));
  }

  // Sums as a left operand, in slices one atom deep.
  std::vector<Tile> left(const Tile& sums) const {
    const Layout layout = mma_.a_in_registers();
    std::vector<Tile> slices;
    for (int k = 0; k < kChunk; k += mma_.atom().k)
      slices.push_back(
          relayout(team_, convert(sums.slice({0, k}, layout.shape()), spec_.dtype), layout));
    return slices;
  }

  Tile product(const std::vector<Tile>& slices, const SharedTile& right, Tile sums) const {
    for (int i = 0; i < std::ssize(slices); ++i) {
      sums = mma_(slices[i], from(right, {0, i * mma_.atom().k}), sums);
      if (large_) team_.fence_schedule();
    }
    return sums;
  }

  Tile product_with_factors(const std::vector<Tile>& slices, const SharedTile& keys,
                            const SharedTile& factors, Tile sums) const {
    const Layout layout = mma_.b().value_or(Layout());
    for (int i = 0; i < std::ssize(slices); ++i) {
      const int token = i * mma_.atom().k;
      const Tile wide = convert(load(team_, keys, layout, {0, token}), DType::F32);
      const Tile by = load(team_, factors, layout.collapsed(0), {kOfChanges, token});
      sums = mma_(slices[i], convert(map(wide, by, std::multiplies()), spec_.dtype), sums);
      if (large_) team_.fence_schedule();
    }
    return sums;
  }

  void advance_state(const std::vector<Operand>& tiles,
                     const std::function<void(const Tile&)>& write) {
    const auto shared = [&](int stream) { return std::get<SharedTile>(tiles[stream]); };
    const SharedTile matrices = shared(0), factors = shared(1), k = shared(2), v = shared(3),
                     q = shared(4);
    const auto scaled = [&](const Tile& tile, Factor factor) {
      return map(tile, load(team_, factors, mma_.c().collapsed(0), {factor, 0}), std::multiplies());
    };
    Tile predicted = mma_.zeros();
    Tile recalled = predicted;
    for (int i = 0; i < std::ssize(state_); ++i) {
      const std::vector<Tile> piece = left(state_[i]);
      predicted = product(piece, from(k, {0, i * kChunk}), predicted);
      recalled = product(piece, from(q, {0, i * kChunk}), recalled);
      team_.fence_schedule();
    }
    const Tile errors =
        map(scaled(predicted, kOfKeys), convert(load(team_, v, mma_.c()), DType::F32),
            [](Value guess, Value given) { return given - guess; });
    const Tile changes = product(left(errors), matrices, mma_.zeros());
    write(product(left(changes), from(matrices, {kChunk, 0}), scaled(recalled, kOfQueries)));
    // The factor holds a key's inverse length. The changes times that can leave f16's range, and
    // the key times that cannot.
    const bool on_keys = spec_.dtype == DType::F16;
    const std::vector<Tile> lasting = left(on_keys ? changes : scaled(changes, kOfChanges));
    for (int i = 0; i < std::ssize(state_); ++i) {
      team_.fence_schedule();
      const SharedTile keys = from(transposed(k), {i * kChunk, 0});
      const Tile kept = scaled(state_[i], kOfState);
      state_[i] = on_keys ? product_with_factors(lasting, keys, factors, kept)
                          : product(lasting, keys, kept);
    }
  }

  Builder& b_;
  const ScanSpec& spec_;
  const ScanPlan& plan_;
  Sequences sequences_{b_, spec_.dtype, spec_.packed};
  TokenTensor q_{b_, "q", spec_.dtype}, k_{b_, "k", spec_.dtype}, v_{b_, "v", spec_.dtype},
      out_{b_, "out", spec_.dtype};
  Value values_ = b_.parameter("values", DType::I32);
  Value initial_ = spec_.initial ? pointer_parameter(b_, "initial", DType::F32) : Value();
  Value final_ = spec_.final ? pointer_parameter(b_, "final", DType::F32) : Value();
  Team team_{b_, plan_.mma.threads()};
  Mma mma_{team_, plan_.mma};
  std::unique_ptr<Pipeline> pipe_ = Pipeline::make(team_, plan_.pipeline);
  Writer writer_{team_, plan_.writer};
  bool large_ = is_large(spec_, team_.target());
  Value zero_ = hidden(b_.integer(0));
  Value first_value_;
  std::vector<Tile> state_;
};

}  // namespace

std::vector<Setting> settings_of(ScanSpec& spec) {
  return {{"waves", spec.waves},   {"dtype", spec.dtype},     {"keys", spec.keys},
          {"packed", spec.packed}, {"initial", spec.initial}, {"final", spec.final}};
}

void check_scan(const ScanSpec& spec) {
  if (!is_power_of_two(spec.waves) || spec.waves > 8)
    fail("waves is {}, but must be 1, 2, 4 or 8.", spec.waves);
  if (spec.keys < kChunk || spec.keys > kMostKeys || spec.keys % kChunk != 0)
    fail("keys is {}, but must be a multiple of {} up to {}.", spec.keys, kChunk, kMostKeys);
}

ScanPlan::ScanPlan(const ScanSpec& spec, const Target& target)
    : mma(scan_layouts(spec, target)),
      pipeline(scan_pipeline(spec, mma, target)),
      writer(target, StorePath::Shuffle, mma.c(), spec.dtype, 0, target.lds_bytes) {}

}  // namespace delta

const Family& delta_scan_family() {
  static const Family family{"delta_scan", [](std::string_view text, const Target& target) {
                               const auto spec = parse_spec<delta::ScanSpec>(text);
                               const delta::ScanPlan plan(spec, target);
                               ir::Builder b(format("delta_scan_{}_{}x{}", name(spec.dtype),
                                                    spec.keys, spec.waves * delta::kWaveValues),
                                             &target);
                               b.definition().block_size = plan.mma.threads();
                               delta::ScanKernel(b, spec, plan).build();
                               return std::move(b).finish();
                             }};
  return family;
}

}  // namespace rocke
