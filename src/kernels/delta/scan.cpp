// Takes the state of the gated delta rule through a sequence's chunks.
//
// The columns of the state do not affect each other, and everything is held transposed, with a row
// for each of them. So the result of one product is the left operand of the next, and never leaves
// its wave's registers. The state is in square pieces, which makes all products the same shape.
//
//                 keys, in pieces            a chunk's tokens
//            +-------+-------+-------+         +-------+
//    wave 0  |       |       |       |         |       |       Each wave has kWaveValues rows.
//            +------- state' --------+   ->    | out'  |       All waves copy, and read the
//    wave 1  |       |       |       |         |       |       same k, q and matrices.
//            +-------+-------+-------+         +-------+
//
// The pipeline has one stage, so a chunk is in LDS while the next waits in registers. For each:
//
//   1. predicted = state' k' and recalled = state' q'
//   2. changes = (v' - predicted) times the chunk's first matrix
//   3. out' = recalled + changes times its second matrix, which turns in LDS and is stored
//   4. state' = decayed state' + changes k
//
// With gates by channel, k and q come decayed already, and step 4 has a k of its own.
//
// A checked pass looks at each chunk's result, and a wave that finds it unsound goes through that
// chunk again by tokens. f16 always needs those checks. With bf16 anything unsound leaves NaN in
// the state, so a sequence is first taken without them, and again only if that is how it ends.
#include "ir/math.h"
#include "kernels/common/access.h"
#include "kernels/common/checks.h"
#include "kernels/delta/prefill.h"
#include "support/error.h"
#include "support/numbers.h"
#include "tile/arithmetic.h"
#include "tile/exchange.h"
#include "tile/pipeline.h"
#include "tile/reduce.h"
#include "tile/tile_order.h"
#include "tile/writer.h"

namespace rocke::delta {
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
constexpr PipelineOptions kScanOptions{.stages = 1, .swizzle = false, .pad = 8};

// Beside such a state there are no registers to fetch tokens a chunk ahead, or to read LDS ahead.
bool is_large(const ScanSpec& spec, const Target& target) {
  return spec.keys * kWaveValues / target.wave_size > 96 || (spec.by_channel && spec.keys > 128);
}

// The chunk's matrices and its factors or decays, then k, v and q, and any k for the state.
std::vector<Stream> scan_streams(const ScanSpec& spec, const MmaLayouts& mma) {
  const Stream keys{{kChunk, spec.keys}, spec.dtype, {1, 8}, mma.b()};
  const int factors = spec.by_channel ? spec.keys / kChunk : kFactors;
  std::vector<Stream> all = {{{2 * kChunk, kChunk}, spec.dtype, {1, 8}, mma.b()},
                             {{factors, kChunk}, DType::F32, {1, 4}, mma.c().collapsed(0)},
                             keys,
                             {mma.c().shape(), spec.dtype, {0, 8}, mma.c()},
                             keys};
  if (spec.by_channel) all.push_back(keys);
  return all;
}

PipelinePlan scan_pipeline(const ScanSpec& spec, const MmaLayouts& mma, const Target& target) {
  std::vector<Stream> streams = scan_streams(spec, mma);
  if (is_large(spec, target)) streams.resize(2);
  return {target, {mma.threads()}, kScanOptions, streams};
}

// The part of an unswizzled tile that starts at `origin`.
SharedTile from(SharedTile tile, Coord origin) {
  tile.offset += tile.layout.offset(origin);
  return tile;
}

// The row or column of an unswizzled tile that an index known at run time picks, as its first.
SharedTile from(SharedTile tile, int axis, Value index) {
  tile.base = ir::advance(tile.base, index * tile.layout.offset(on_axis(axis, 1)));
  return tile;
}

// A chunk's tiles, in the order of the streams.
struct Chunk {
  SharedTile matrices, factors, k, v, q;
  SharedTile lasting_k;  // which goes into the state
};

class ScanKernel {
 public:
  ScanKernel(Builder& b, const ScanSpec& spec, const MmaLayouts& mma)
      : b_(b), spec_(spec), team_(b, mma.threads()), mma_(team_, mma) {}

  void build() {
    const int width = spec_.waves * kWaveValues;
    const Point job = divide(linear_workgroup(b_), ir::ceil_div(values_, width));
    const Point which = divide(job[0], sequences_.heads);
    first_value_ = job[1] * width;
    b_.when(which[0] < sequences_.count, [&] { scan(sequences_.at(which[0]), which[1], job[0]); });
  }

 private:
  struct Solved {
    Tile changes, out;
  };

  // The same in all lanes, but no constant to LLVM. It would clamp a constant origin with a v_med3,
  // and then keep the descriptor in VGPRs.
  Value hidden(Value x) const { return ir::uniform(b_.op(Opcode::Opaque, {x})); }

  Window state_window(Value base, Value index, int piece) const {
    // Else the addresses of the first state would be kept in registers for the last.
    const Value values = hidden(values_);
    const TensorView state{offset_by(base, wide(index) * wide(sequences_.keys * values)),
                           {0, 1},
                           {values, sequences_.keys},
                           {b_.integer(1, DType::I64), wide(values)}};
    return state.window({first_value_, zero_ + piece * kChunk}, mma_.c().shape());
  }

  Carried carried() {
    Carried all;
    for (Tile& piece : state_) all = all + piece.carried();
    return all;
  }

  void scan(const Sequence& sequence, Value head, Value state_index) {
    const bool checked = spec_.dtype == DType::F16;
    take_through(sequence, head, state_index, checked);
    if (!checked) {
      Value unsound = b_.integer(0, DType::I1);
      for (const Tile& piece : state_) unsound = unsound | any_slot(piece, ir::is_not_finite);
      b_.branch(any_thread(team_, unsound), carried(),
                [&] { take_through(sequence, head, state_index, true); });
    }
    for (int i = 0; final_ && i < std::ssize(state_); ++i)
      store(team_, state_window(final_, state_index, i), state_[i]);
  }

  void take_through(const Sequence& sequence, Value head, Value state_index, bool checked) {
    for (int i = 0; i < std::ssize(state_); ++i)
      state_[i] = initial_ ? as_sums(load(team_, state_window(initial_, state_index, i), mma_.c()))
                           : mma_.zeros();
    const Value chunks = ir::ceil_div(sequence.length, kChunk);
    const Value key_head = head / sequences_.group;
    const std::vector<TensorView> views = views_of(sequence, head, key_head, chunks);
    const std::vector<Stream> streams = scan_streams(spec_, mma_);
    const auto ahead = std::ssize(pipeline_.channels);
    std::vector<Loader> loaders;
    for (size_t i = 0; i < views.size(); ++i)
      loaders.emplace_back([&, i](Value step, const Team&, const Layout&) {
        // On AMD, LLVM would keep a counter for each address, and run out of scalar registers.
        step = team_.target().has(Feature::Amdgpu) ? hidden(step) : zero_ + step;
        const Shape shape = streams[i].shape;
        if (spec_.by_channel && i >= 2 && i != 3) {
          const int which = i == 2 ? kKeysSince : i == 4 ? kQueriesSince : kKeysUntil;
          step = step * int{kDecayedTiles} + which;
        }
        return views[i].window(views[i].form.inner == 1 ? Point{step * shape[0], b_.integer(0)}
                                                        : Point{first_value_, step * kChunk},
                               shape);
      });
    const TensorView out = sequence.rows(out_, head, values_).transposed();
    const int mark = b_.lds_mark();
    pipe_->feed(chunks, {loaders.begin(), loaders.begin() + ahead}, [&] {
      pipe_->loop(carried(), [&](Value step) {
        std::vector<Operand> late;
        // LDS has no room for a third tile of many keys, which then takes the place of the first.
        const bool in_turn = large_ && spec_.by_channel;
        for (const Loader& loader :
             std::span(loaders).first(loaders.size() - in_turn).subspan(ahead))
          late.emplace_back(copy_now(loader(step, team_, {})));
        pipe_->begin_turn();
        std::vector<Operand> tiles = pipe_->acquire(0);
        tiles.insert(tiles.end(), late.begin(), late.end());
        const auto shared = [&](int stream) { return std::get<SharedTile>(tiles[stream]); };
        const Chunk chunk{shared(0), shared(1), shared(2),
                          shared(3), shared(4), shared(tiles.size() > 5 ? 5 : 2)};
        Solved solved = solve(chunk);
        const Value unsound = checked ? is_unsound(solved) : Value();
        if (checked)
          b_.branch(unsound, carried() + solved.out.carried() + solved.changes.carried(), [&] {
            const TensorView gates = sequences_.gates(head, sequence.first_place + step);
            Sequence rest = sequence;
            if (spec_.by_channel) {
              rest.start = rest.start + step * kChunk;
              rest.length = rest.length - step * kChunk;
            }
            solved = {mma_.zeros(), by_tokens(chunk, gates, rest, head)};
          });
        // The output turns in LDS. The pipeline's barriers free that buffer for the next chunk.
        store(team_, staging_, convert(solved.out, spec_.dtype));
        team_.sync();
        store(team_, out.window({first_value_, step * kChunk}, mma_.c().shape()),
              load(team_, staging_, writer_.rows));
        if (in_turn) {
          copy_to(chunk.lasting_k, loaders.back()(step, team_, {}));
          team_.sync();
        }
        const auto advance = [&] { advance_state(chunk, solved.changes); };
        checked ? b_.branch(unsound ^ 1, carried(), advance) : advance();
        pipe_->end_turn();
        pipe_->release(0);
      });
    });
    b_.release_lds(mark);
  }

  // In the order of the streams.
  std::vector<TensorView> views_of(const Sequence& sequence, Value head, Value key_head,
                                   Value chunks) const {
    const Value place = sequence.first_place;
    if (!spec_.by_channel)
      return {sequences_.matrices(head, place, chunks), sequences_.factors(head, place, chunks),
              sequence.rows(k_, key_head, sequences_.keys),
              sequence.rows(v_, head, values_).transposed(),
              sequence.rows(q_, key_head, sequences_.keys)};
    const int pieces = spec_.keys / kChunk;
    const TensorView decayed = sequences_.decayed(head, place, chunks, pieces);
    return {sequences_.matrices(head, place, chunks),
            sequences_.decays(head, place, chunks, pieces),
            decayed,
            sequence.rows(v_, head, values_).transposed(),
            decayed,
            decayed};
  }

  // The team may read it after the next barrier.
  SharedTile copy_now(const Window& window) const {
    const SharedLayout layout =
        SharedLayout::plain(window.shape, window.form.inner, window.dtype, kScanOptions.pad);
    const SharedTile shared{b_.allocate_lds(layout.size_bytes()), 0, layout};
    copy_to(shared, window);
    return shared;
  }

  void copy_to(const SharedTile& shared, const Window& window) const {
    store(team_, shared,
          load(team_, window, Layout::spread(window.shape, window.form.inner, 8, team_.threads())));
  }

  static Tile times(const Tile& tile, Value by) {
    return map(tile, [&](Value x) { return x * splat(by, x.type().count); });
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
      sums = mma_(slices[i], convert(wide * by, spec_.dtype), sums);
      if (large_) team_.fence_schedule();
    }
    return sums;
  }

  // With gates by channel, the operands have had their factors, but for the scale and the decay of
  // this piece of the state.
  Tile scaled(const Chunk& chunk, const Tile& tile, Factor factor, int piece = 0) const {
    if (spec_.by_channel && factor != kOfState)
      return factor == kOfQueries ? times(tile, p_["scale"]) : tile;
    return tile * load(team_, chunk.factors, mma_.c().collapsed(0),
                       {spec_.by_channel ? piece : factor, 0});
  }

  Solved solve(const Chunk& chunk) const {
    Tile predicted = mma_.zeros();
    Tile recalled = predicted;
    for (int i = 0; i < std::ssize(state_); ++i) {
      const std::vector<Tile> piece = left(state_[i]);
      predicted = product(piece, from(chunk.k, {0, i * kChunk}), predicted);
      recalled = product(piece, from(chunk.q, {0, i * kChunk}), recalled);
      team_.fence_schedule();
    }
    const Tile errors =
        map(scaled(chunk, predicted, kOfKeys), convert(load(team_, chunk.v, mma_.c()), DType::F32),
            [](Value guess, Value given) { return given - guess; });
    const Tile changes = product(left(errors), chunk.matrices, mma_.zeros());
    return {changes, product(left(changes), from(chunk.matrices, {kChunk, 0}),
                             scaled(chunk, recalled, kOfQueries))};
  }

  void advance_state(const Chunk& chunk, const Tile& changes) {
    // The factor holds a key's inverse length. The changes times that can leave f16's range, and
    // the key times that cannot.
    const bool on_keys = spec_.dtype == DType::F16 && !spec_.by_channel;
    const std::vector<Tile> lasting = left(on_keys ? changes : scaled(chunk, changes, kOfChanges));
    for (int i = 0; i < std::ssize(state_); ++i) {
      team_.fence_schedule();
      const SharedTile keys = from(transposed(chunk.lasting_k), {i * kChunk, 0});
      const Tile kept = scaled(chunk, state_[i], kOfState, i);
      state_[i] = on_keys ? product_with_factors(lasting, keys, chunk.factors, kept)
                          : product(lasting, keys, kept);
    }
  }

  // An operand that overflowed has reached the output. In f16, small changes lose their digits, and
  // large ones magnify what the other operands lost as they decayed.
  Value is_unsound(const Solved& solved) const {
    const Value overflowed = any_slot(solved.out, ir::is_not_finite);
    if (spec_.dtype != DType::F16) return any_lane(overflowed);
    const Tile sizes = map(solved.changes, ir::magnitude);
    const Value most = reduce_slots(reduce_slots(sizes, 1, maximum), 0, maximum).slots(0, 1);
    return any_lane(overflowed | (most > 0x1p8)) |
           (any_lane(most > 0.0) & (any_lane(most > 0x1p-12) ^ 1));
  }

  // Has AMD compute a tile by here. Else it would read a whole key first, into registers that the
  // usual path does not need.
  Tile finished(Tile tile) const {
    for (int slot = 0; team_.target().has(Feature::Amdgpu) && slot < tile.layout().slot_count();
         ++slot)
      b_.op(ir::opcode("keep"), {tile.slots(slot, 1)});
    team_.fence_schedule();
    return tile;
  }

  // A piece of one token's q, k or g, with an element in each lane.
  Value as_given(const TensorView& tensor, const Sequence& sequence, Value token, Value head,
                 int piece) const {
    // Else the addresses would be kept in registers that the usual path needs.
    const Value key = b_.op(Opcode::Opaque, {team_.thread()}) % kChunk + piece * kChunk;
    return convert(read_if((token < sequence.length) & (key < sequences_.keys),
                           offset_by(sequence.address(tensor, token, head), key)),
                   DType::F32);
  }

  // Such a piece as a row of the state's.
  Tile over_keys(Value x) const {
    const Layout row = mma_.c().collapsed(0);
    const Value first = b_.op(Opcode::Opaque, {team_.origin(row)[1]});
    std::vector<Value> all;
    for (int slot = 0; slot < row.slot_count(); ++slot)
      all.push_back(
          bitcast(b_.op(Opcode::Shuffle, {bitcast(x, DType::I32), first + row.at(0, slot)[1]}),
                  DType::F32));
    return {row, std::move(all)};
  }

  // The rule itself, in f32. It advances the state and gives the output. With gates by channel, it
  // reads q, k and g as they were given, from the start of `rest`.
  Tile by_tokens(const Chunk& chunk, const TensorView& gates, const Sequence& rest, Value head) {
    const Layout& layout = mma_.c();
    const Layout lanes({{kChunk, 1, 1}, {team_.threads() / kChunk, 0, 0}},
                       {{spec_.by_channel ? kDecay : kDecay + 1, 0, 1}});
    const Tile held = load(team_, gates.window({zero_, zero_}, lanes.shape()), lanes);
    Tile out = mma_.zeros();
    b_.loop(
        b_.integer(0), b_.integer(kChunk), b_.integer(1), carried() + out.carried(),
        [&](Value token) {
          const auto gate = [&](Gate which) {
            const Value bits = bitcast(held.slots(which, 1), DType::I32);
            return bitcast(b_.op(Opcode::Shuffle, {bits, token}), DType::F32);
          };
          const auto row = [&](bool of_keys, int piece, Value by) {
            if (spec_.by_channel)
              return over_keys(
                  as_given(of_keys ? k_ : q_, rest, token, head / sequences_.group, piece) * by);
            const Tile given = load(team_, from(of_keys ? chunk.k : chunk.q, 0, token),
                                    layout.collapsed(0), {0, piece * kChunk});
            return times(convert(given, DType::F32), by);
          };
          const auto recall = [&](bool of_keys, Value by) {
            Tile sums = Tile::filled(layout.collapsed(1), b_.real(0), 1);
            for (int i = 0; i < std::ssize(state_); ++i) {
              const Tile products = state_[i] * row(of_keys, i, by);
              sums = finished(sums + reduce_slots(products, 1, std::plus()));
            }
            return reduce_threads(team_, sums, layout, 1, std::plus());
          };
          const Value decay = spec_.by_channel ? Value() : gate(kDecay);
          for (int i = 0; i < std::ssize(state_); ++i)
            state_[i] = finished(decay ? times(state_[i], decay)
                                       : state_[i] * over_keys(ir::exp(as_given(
                                                         p_.tensor("g"), rest, token, head, i))));
          const Tile v =
              convert(load(team_, from(chunk.v, 1, token), layout.collapsed(1)), DType::F32);
          const Tile change = as_sums(times(v - recall(true, gate(kKeyScale)), gate(kBeta)));
          // Else the whole key would be kept in registers from its first use.
          const Value key_scale = b_.op(Opcode::Opaque, {gate(kKeyScale)});
          for (int i = 0; i < std::ssize(state_); ++i)
            state_[i] = finished(state_[i] + change * row(true, i, key_scale));
          const Tile own = recall(false, gate(kQueryScale));
          // One comparison serves each column, and no register holds its index.
          const Value own_token = token - team_.origin(layout)[1];
          int slot = 0;
          out = as_sums(map(out.rearranged(layout, 1), own, [&](Value before, Value now) {
            return select(equal(own_token, layout.at(0, slot++)[1]), now, before);
          }));
        });
    return out;
  }

  Builder& b_;
  const ScanSpec& spec_;
  // It has no wait for earlier kernels, and so does not start early. Its few long workgroups would
  // crowd onto the units that the kernel before it leaves first.
  Parameters p_ = signature_of(spec_).declare(b_, false);
  Sequences sequences_{p_};
  TensorView q_ = p_.tensor("q"), k_ = p_.tensor("k"), v_ = p_.tensor("v"), out_ = p_.tensor("out");
  Value values_ = p_["values"], initial_ = p_["initial"], final_ = p_["final"];
  Team team_;
  Mma mma_;
  PipelinePlan pipeline_ = scan_pipeline(spec_, mma_, team_.target());
  WriterPlan writer_{team_.target(),          StorePath::Shuffle, mma_.c(), spec_.dtype, 0,
                     team_.target().lds_bytes};
  std::unique_ptr<Pipeline> pipe_ = Pipeline::make(team_, pipeline_);
  SharedTile staging_{b_.allocate_lds(writer_.lds_bytes), 0, writer_.staging};
  bool large_ = is_large(spec_, team_.target());
  Value zero_ = hidden(b_.integer(0));
  Value first_value_;
  std::vector<Tile> state_ = std::vector<Tile>(spec_.keys / kChunk);
};

ir::KernelDef build_scan(const Settings& settings, const Target& target) {
  const auto spec = settings.as<ScanSpec>();
  const MmaLayouts mma = scan_layouts(spec, target);
  Builder b(format("delta_scan_{}_{}x{}{}", name(spec.dtype), spec.keys, spec.waves * kWaveValues,
                   spec.by_channel ? "_channels" : ""),
            &target);
  b.definition().block_size = mma.threads();
  ScanKernel(b, spec, mma).build();
  return std::move(b).finish();
}

}  // namespace

std::vector<Setting> settings_of(ScanSpec& spec) {
  return {{"waves", spec.waves},
          {"dtype", spec.dtype},
          {"keys", spec.keys},
          {"packed", spec.packed},
          {"initial", spec.initial},
          {"final", spec.final},
          {"by_channel", spec.by_channel},
          {"g", spec.g}};
}

void check_scan(const ScanSpec& spec) {
  require_float("g", spec.g);
  if (!is_power_of_two(spec.waves) || spec.waves > 8)
    fail("waves is {}, but must be 1, 2, 4 or 8.", spec.waves);
  if (spec.keys < kChunk || spec.keys > kMostKeys || spec.keys % kChunk != 0)
    fail("keys is {}, but must be a multiple of {} up to {}.", spec.keys, kChunk, kMostKeys);
}

const Family& scan_family() {
  static const Family family{"delta_scan", build_scan};
  return family;
}

}  // namespace rocke::delta
