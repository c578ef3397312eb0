// Latent attention for 16 rows over an 8-bit cache, which stays as it is in LDS. Reading the cache
// takes so little time that all waves must share the widening. They hand a ring of buffers round:
//
//   copiers --full--> three scorers --scored--> one weigher --weighed--> eight adders --empty-->
//
//                          the columns of a step's keys
//   scorers   |        0        |        1        |        2        |   partial scores, to LDS
//   adders    |  0  |  1  |  2  |  3  |  4  |  5  |  6  |  7  |         64 columns of the output
#include "ir/math.h"
#include "kernels/attention/latent_ring.h"
#include "tile/arithmetic.h"
#include "tile/copy_engines.h"
#include "tile/reduce.h"

namespace rocke::attention {
namespace {

using namespace tile;

// NVIDIA widens 8-bit floats to f16 in a quarter of the instructions that bf16 takes. So both
// products are in f16.
Spec with_f16_queries(Spec spec) {
  spec.tensors[Role::Q].dtype = DType::F16;
  return spec;
}

class LatentRaw : LatentRing {
 public:
  LatentRaw(Builder& b, const Spec& spec, const LatentShape& shape)
      : LatentRing(b, spec, shape, DType::F16, 0,
                   spec.config.pipeline.stages * kRawScorers * shape.rows * shape.keys * 4),
        scores_(wave_,
                score_product(with_f16_queries(spec), *b.target(), shape.depth / kRawScorers)),
        output_(wave_, weighted_product(spec, *b.target(), scores_.c(), kStagedColumns)) {}

  void build() {
    const Value wave = group_.wave();
    const auto as_scorer = [&] {
      each_job([&](const Assignment& work) { score(work, wave - kAdders); });
    };
    const auto as_weigher = [&] { each_job([&](const Assignment& work) { weigh(work); }); };
    const auto as_adder = [&] { each_job([&](const Assignment& work) { add(work, wave); }); };
    b_.branch(wave < kAdders, {}, as_adder, [&] {
      b_.branch(wave < kAdders + kRawScorers, {}, as_scorer, [&] {
        b_.branch(equal(wave, kAdders + kRawScorers), {}, as_weigher, [&] { run_copiers(); });
      });
    });
  }

 private:
  static constexpr int kAdders = kMaxLatentValues / kStagedColumns;

  int partial_bytes() const { return shape_.rows * shape_.keys * bytes(DType::F32); }
  Value partials_at(Value position) const {
    return ir::advance(spare_, position % stages_ * (kRawScorers * partial_bytes()));
  }
  // Partial scores lie in the order of the registers, four slots of each lane at a time.
  Value own_partials(Value position) const {
    return ir::advance(partials_at(position), group_.thread() % kLanes * kChunkBytes);
  }
  // The factors of a fold take the place of the partial scores.
  Weights weights_of(Value position) const { return weights_at(position, partials_at(position)); }

  SharedTile keys_from(Value position, Value column) const {
    SharedTile keys = keys_at(position);
    keys.base = ir::advance(keys.base, column * shape_.keys);
    return keys;
  }

  void each_step(const Segment& steps, const Carried& carried, Event after,
                 const std::function<void(Value)>& body) {
    b_.loop(steps.first, steps.end, b_.integer(1), carried + Carried{&position_}, [&](Value step) {
      wait(after, position_);
      body(step);
      move_on();
    });
  }

  void score(const Assignment& work, Value scorer) {
    const Layout layout = scores_.a_in_registers();
    RowRange rows = work.queries;
    rows.column = scorer * (shape_.depth / kRawScorers);
    Operand given = widened(
        load(wave_, window_of(a_, work.job.sequence, rows, wave_, layout), layout), spec_.dtype());
    Masks(wave_, work, /*finds_gaps=*/false).prepare(given);
    // A power of two brings each row's largest element to 2^14. Those of f16 are never lowered.
    const Tile wide = convert(std::get<Tile>(given), DType::F32).rearranged(layout, 1);
    const Tile scales = map(reduce(wave_, map(wide, ir::magnitude), 1, maximum), [&](Value top) {
      const double most = spec_.dtype() == DType::F16 ? 1 : 0x1p114;
      return ir::inverse_power_of_two(min(max(top * 0x1p-14, 0x1p-120), most));
    });
    const Tile queries = convert((wide * scales).rearranged(layout, 2), DType::F16);
    const Tile undo(scores_.c().collapsed(1), map(scales, ir::inverse_power_of_two).chunks());
    each_step({b_.integer(0), work.steps.count, {}}, {}, Event::Full, [&](Value) {
      const Tile sums = scores_(queries, keys_from(position_, rows.column)) * undo;
      const Value to = ir::advance(own_partials(position_), scorer * partial_bytes());
      for (int slot = 0; slot < sums.layout().slot_count(); slot += 4)
        b_.op(Opcode::Store, {to, sums.slots(slot, 4)}, {int64_t{slot} * 4 * kLanes, kChunkBytes});
      signal(Event::Scored, position_);
    });
  }

  Tile whole_scores() const {
    const Value from = own_partials(position_);
    std::vector<Value> runs;
    for (int slot = 0; slot < scores_.c().slot_count(); slot += 4) {
      Value sum;
      for (int scorer = 0; scorer < kRawScorers; ++scorer) {
        const Value part =
            b_.op(Opcode::Load, {from}, {scorer * partial_bytes() + slot * 4 * kLanes, kChunkBytes},
                  ir::Type::vector(DType::F32, 4));
        sum = sum ? sum + part : part;
      }
      runs.push_back(sum);
    }
    return {scores_.c(), runs};
  }

  void weigh(const Assignment& work) {
    Weigher weigher(wave_, work, scores_.c(), DType::F16);
    for_each_segment(work, weigher.carried() + Carried{&position_}, [&](const Segment& segment) {
      each_step(segment, weigher.carried(), Event::Scored, [&](Value step) {
        weigher.weigh(whole_scores(), step, present_at(position_), weights_of(position_));
        b_.when(step < segment.end - 1, [&] { signal(Event::Weighed, position_); });
      });
      b_.op(ir::opcode("sync_wave"));
      weigher.finish(segment, weights_of(previous()));
      signal(Event::Weighed, previous());
    });
  }

  void add(const Assignment& work, Value adder) {
    const Value column = adder * kStagedColumns;
    for_each_segment(work, {&position_}, [&](const Segment& segment) {
      Tile out = output_.zeros();
      each_step(segment, out.carried(), Event::Weighed, [&](Value step) {
        const Weights weights = weights_of(position_);
        weights.rescale(wave_, out);
        out = output_(weights.tile, transposed(keys_from(position_, column)), out);
        b_.when(step < segment.end - 1, [&] { signal(Event::Empty, position_); });
      });
      const Team wave = wave_.anew();
      weights_of(previous())
          .finish(wave, work, segment, out, column, [&](const RowRange& rows, const Tile& tile) {
            store(wave, window_of(a_, work.job.sequence, rows, wave, tile.layout()), tile);
          });
      signal(Event::Empty, previous());
    });
  }

  Mma scores_, output_;
};

}  // namespace

void build_latent_raw(Builder& builder, const Spec& spec, const LatentShape& shape) {
  LatentRaw(builder, spec, shape).build();
}

}  // namespace rocke::attention
