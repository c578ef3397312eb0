#include "kernels/gemm/main_loop.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <deque>

#include "ir/math.h"
#include "kernels/gemm/folded.h"
#include "support/numbers.h"
#include "tile/copy_engines.h"

namespace rocke {

using namespace tile;

namespace {

Builder& with_header(Builder& b, const MainLoopPlan& plan) {
  b.definition().block_size = plan.pipeline.block_size;
  b.definition().min_waves = plan.config.min_waves;
  return b;
}

constexpr int kBatchSteps = 4;

Value in_word(Value x) {
  x = bitcast(x, bits_type(x.type().element));
  return x.type().bits() == 32 ? x : x.builder->op(Opcode::Zext, {x}, {}, DType::I32);
}

// As sliding_rows_of, for a table of bytes that is stored by columns. One descriptor holds it all.
TileSource sliding_columns_of(const TensorView& table, Value first_row, Value first_step) {
  return [=](int row, Value step, Shape shape) {
    const Value pitch = convert(table.strides[1], DType::I32);
    const Value memory = step.builder->op(Opcode::Buffer, {table.base, table.extents[1] * pitch});
    const Value start = (first_step ? first_step + step : step) * shape[1] * pitch;
    return Window{table.dtype(), shape, table.form, [=](const Point& thread, Coord slot) {
                    const Value own = thread[0] + (row + slot[0]);
                    const Value inside =
                        (own < table.extents[0] - first_row) & (own < row + shape[0]);
                    const Value offset = first_row + own + (thread[1] + slot[1]) * pitch;
                    return Place{memory, select(inside, offset, int64_t{1} << 31) + start};
                  }};
  };
}

// The same for MainLoopForm::planar_scales.
TileSource sliding_planes_of(const TensorView& table, Value first_row, Value first_step) {
  return [=](int row, Value step, Shape shape) {
    const Value rows = table.extents[0];
    const Value memory = step.builder->op(Opcode::Buffer, {table.base, table.extents[1] * rows});
    const Value start = (first_step ? first_step + step : step) * shape[1] * rows;
    return Window{table.dtype(), shape, table.form, [=](const Point& thread, Coord slot) {
                    const Value own = thread[0] + (row + slot[0]), k = thread[1] + slot[1];
                    const Value inside = (own < rows - first_row) & (own < row + shape[0]);
                    const Value offset = (first_row + own + k / 4 * rows) * 4 + k % 4;
                    return Place{memory, select(inside, offset, kNowhere) + start};
                  }};
  };
}

// A step's blocks, by kind, then by span, then by part of a or half of b.
using Blocks = std::array<std::vector<Tile>, kBlockKinds>;

// The body of the loop: what a step does with the tiles that the pipeline brings.
class Sums {
 public:
  // They start at zero.
  Sums(const Team& team, const Mma& mma, const MainLoopPlan& plan)
      : team_(team), mma_(mma), plan_(plan), held_(plan.streams.size()) {
    Tile zeros = mma.zeros();
    if (plan.promotes)
      zeros = map(zeros,
                  [&](Value x) { return team.builder().zero(x.type().with_element(DType::F32)); });
    if (staggers()) zeros = zeros.rearranged(zeros.layout(), 1);
    sums_.resize(static_cast<size_t>(plan.parts) * plan.products, zeros);
  }

  // Runs the pipeline's loop.
  void add(Pipeline& pipe, const MainLoopJob& job) {
    // Blocks that are not staged come straight from global memory, a step ahead of their use.
    // Behind a ring of TMA copies a load takes several steps, so there lanes that need the same
    // scale each fetch that of another.
    Builder& b = team_.builder();
    const bool deep = plan_.config.pipeline.engine == CopyEngine::Tma;
    batch_ = deep ? kBatchSteps : 1;
    for (const BlockIndex kind : {kScaleA, kScaleB, kZeroB})
      if (deep && fetches(job, kind) && lanes_apart(job, kind) == 0) batch_ = 1;
    Blocks ahead = fetch(job, b.integer(0));
    Blocks batch = batch_ > 1 ? ahead : Blocks();
    Carried of_blocks;
    for (Blocks* blocks : {&ahead, &batch})
      for (std::vector<Tile>& kind : *blocks)
        for (Tile& each : kind) of_blocks = of_blocks + each.carried();
    const auto assign = [](Blocks& to, const Blocks& from) {
      for (size_t kind = 0; kind < to.size(); ++kind)
        std::ranges::copy(from[kind], to[kind].begin());
    };
    Carried carried;
    for (Tile& each : sums_) carried = carried + each.carried();
    pipe.loop(carried + of_blocks, [&](Value step) {
      Blocks blocks = ahead;
      if (batch_ == 1) {
        assign(ahead, fetch(job, step + 1));
      } else if (!of_blocks.empty()) {
        b.branch(equal(step % batch_, 0), of_blocks, [&] {
          assign(batch, copied(ahead));
          assign(ahead, fetch(job, step + batch_));
        });
        blocks = dealt(job, batch, step);
      }
      product_.reset();
      const int phases = pipe.plan().phases;
      for (int phase = 0; phase < phases; ++phase) {
        pipe.begin_turn();
        const std::vector<Operand> operands = pipe.acquire(0);
        for (size_t i = 0, taken = 0; i < held_.size(); ++i)
          if (pipe.plan().channels[i].stream.phase == phase) held_[i] = operands[taken++];
        for (int part = phase; part < plan_.parts; part += phases)
          plan_.micro ? multiply_micro(part) : multiply(job, blocks, part);
        pipe.end_turn();
        add_waiting(0, waiting_.size());
      }
      pipe.release(0);
    });
  }

  // After the last add.
  Tile of_part(int part) const {
    std::vector<Tile> pieces;
    for (int product = 0; product < plan_.products; ++product) {
      const Tile& sums = sums_[part * plan_.products + product];
      pieces.push_back(plan_.promotes ? sums.rearranged(sums.layout(), count(mma_.atom().c.slots))
                                      : mma_.result(sums));
    }
    return joined(pieces, {rows(0), plan_.config.tile[1]});
  }

 private:
  int rows(int side) const { return plan_.rows(side); }
  bool fetches(const MainLoopJob& job, BlockIndex kind) const {
    return job.blocks[kind] && !plan_.micro && !plan_.config.fold &&
           (kind == kZeroB || !plan_.staged[kind]);
  }
  // Where vector instructions run beside a product of the same wave, but only in the order written.
  bool staggers() const {
    const DType input = mma_.atom().input;
    return plan_.promotes && team_.target().has(Feature::Mfma) &&
           are_akin(plan_.form.a.dtype, input) && are_akin(plan_.form.b.dtype, input);
  }
  int pieces(BlockIndex kind) const {
    return kind == kScaleA ? plan_.parts : plan_.form.pieces_of_b();
  }
  Layout half_layout() const { return mma_.c().piece({rows(0), rows(1)}); }

  Layout block_layout(BlockIndex kind) const {
    return kind == kZeroB ? mma_.b().value_or(Layout()) : half_layout();
  }

  // The distance between kBatchSteps lanes of a wave that need the same blocks; 0 if there are
  // none.
  int lanes_apart(const MainLoopJob& job, BlockIndex kind) const {
    const int axis = kind == kScaleB ? 1 : 0;
    const Layout held = job.blocks[kind].value_or(BlockView()).layout_for(block_layout(kind), axis);
    int weight = 1;
    for (const Digit& digit : held.threads()) {
      if (team_.target().wave_size % (weight * kBatchSteps) != 0) break;
      if (digit.step == 0 && digit.size % kBatchSteps == 0) return weight;
      weight *= digit.size;
    }
    return 0;
  }

  // Of a batch, each is the blocks' bits in an i32.
  Blocks fetch(const MainLoopJob& job, Value step) const {
    const int depth = plan_.config.tile[2];
    Blocks blocks;
    for (const BlockIndex kind : {kScaleA, kScaleB, kZeroB}) {
      const std::optional<BlockView>& view = job.blocks[kind];
      if (!view || !fetches(job, kind)) continue;
      Value own = job.first_step ? job.first_step + step : step;
      if (batch_ > 1) own = own + team_.thread() / lanes_apart(job, kind) % batch_;
      for (int k = 0; k < depth; k += plan_.span) {
        for (int i = 0; i < pieces(kind); ++i) {
          const Value row = kind == kScaleA ? job.a_row + i * rows(0) : job.b_rows[i];
          const Tile stored =
              view->fetch(team_, block_layout(kind), kind == kScaleB ? 1 : 0, row, own * depth + k);
          blocks[kind].push_back(batch_ > 1 ? map(stored, in_word) : stored);
        }
      }
    }
    return blocks;
  }

  // By a shuffle in place. ptxas would put off a plain copy until after the next loads, which would
  // then need copies of their own, and be waited for at once.
  Blocks copied(Blocks blocks) const {
    const Value lane = team_.thread() % team_.target().wave_size;
    for (std::vector<Tile>& kind : blocks)
      for (Tile& each : kind)
        each = map(each, [&](Value x) { return team_.builder().op(Opcode::Shuffle, {x, lane}); });
    return blocks;
  }

  // One step's blocks, from the lanes that fetched them.
  Blocks dealt(const MainLoopJob& job, Blocks blocks, Value step) const {
    const Value lane = team_.thread() % team_.target().wave_size;
    for (const BlockIndex kind : {kScaleA, kScaleB, kZeroB}) {
      const std::optional<BlockView>& view = job.blocks[kind];
      if (!view || !fetches(job, kind)) continue;
      const int apart = lanes_apart(job, kind);
      const Value holder = (lane & ~((batch_ - 1) * apart)) | step % batch_ * apart;
      const DType type = view->table.dtype();
      for (Tile& each : blocks[kind])
        each = map(each, [&](Value word) {
          word = team_.builder().op(Opcode::Shuffle, {word, holder});
          return bitcast(convert(word, bits_type(type)), type);
        });
    }
    return blocks;
  }

  Tile block_at(const MainLoopJob& job, const Blocks& blocks, BlockIndex kind, int span,
                int index) const {
    Tile values;
    if (kind != kZeroB && plan_.staged[kind]) {
      values = staged(kind, index, span);
    } else {
      values =
          job.blocks[kind].value_or(BlockView()).values(blocks[kind][span * pieces(kind) + index]);
    }
    // The lift goes on the side of which a thread holds fewer scales.
    const BlockIndex lifted =
        job.blocks[kScaleB].value_or(BlockView()).form.uniform ? kScaleB : kScaleA;
    if (!plan_.form.lifted || kind != lifted) return values;
    return map(values, [](Value scale) { return scale * std::ldexp(1.0, kLift); });
  }

  Tile staged(int side, int index, int span) const {
    const StagedScales& scales = plan_.staged[side].value();
    const Tile own = scales.of_span(
        in_registers(team_, held(side, index, true), scales.stream().reader.value_or(Layout())),
        span);
    return side == 0 ? own : own.transposed();
  }

  size_t stream_of(int side, int index, bool scales, bool zeros = false) const {
    const auto found = std::ranges::find_if(plan_.sources, [&](const MainLoopPlan::Source& source) {
      return source.side == side && source.row == index * rows(side) && source.scales == scales &&
             source.zeros == zeros;
    });
    return found - plan_.sources.begin();
  }

  const Operand& held(int side, int index, bool scales = false) const {
    return held_.at(stream_of(side, index, scales));
  }

  Operand operand(int side, int index, int span, const Tile* zeros) const {
    const GemmMatrix& matrix = side == 0 ? plan_.form.a : plan_.form.b;
    const Operand& whole = held(side, index);
    const auto* shared = std::get_if<SharedTile>(&whole);
    const Coord origin = {0, span * plan_.span / matrix.per_unit()};
    if (shared && mma_.atom().asynchronous) {
      SharedTile tile = *shared;
      tile.offset += tile.layout.offset(origin);
      if (side == 1) tile.layout.shape[0] = mma_.c().shape()[1];
      return tile;
    }
    const bool native = are_akin(matrix.dtype, mma_.atom().input);
    if (native && plan_.span == plan_.config.tile[2]) return whole;
    const Layout elements = (side == 0 ? mma_.a() : mma_.b()).value_or(Layout());
    // Conversion works on neighbours along k, which mma.sync's a holds apart.
    const Layout runs =
        native ? elements : elements.with_runs_first(1, elements.run_length(1, kChunkBytes));
    const Layout units = matrix.packed ? packed_layout(runs) : runs;
    const Tile stored =
        shared ? load(team_, *shared, units, origin)
               : std::get<Tile>(whole).rearranged(units, units.run_length(1, 4), origin);
    return native ? stored : decoded(stored, matrix, runs, mma_.atom().input, zeros);
  }

  void multiply_folded(int part) {
    const MainLoopForm& form = plan_.form;
    const Layout elements = mma_.b().value_or(Layout()).with_runs_first(1, kFoldedRun);
    const Layout units = form.b.packed ? packed_layout(elements) : elements;
    std::vector<Tile> weights;
    for (int product = 0; product < plan_.products; ++product) {
      const auto table = [&](bool zeros) {
        const size_t stream = stream_of(1, product, true, zeros);
        return in_registers(team_, held_[stream], plan_.streams[stream].reader.value_or(Layout()));
      };
      FoldedFactors factors{table(false),
                            form.blocks[kScaleB].value_or(BlockForm()).matrix.dtype,
                            {},
                            form.marks_underflow};
      if (const std::optional<BlockForm>& zero = form.blocks[kZeroB])
        factors.zeros = map(table(true), [&](Value x) { return value_of(x, zero->matrix.dtype); });
      const Tile stored = in_registers(team_, held(1, product), units);
      weights.push_back(folded(stored.rearranged(units, std::max(stored.width(), 4)), form.b.dtype,
                               elements, form.compute, factors));
    }
    const Tile a = in_registers(team_, held(0, part), mma_.a().value_or(Layout()));
    for (int product = 0; product < plan_.products; ++product) {
      Tile& sums = sums_[part * plan_.products + product];
      sums = mma_(a, weights[product], sums);
    }
  }

  void multiply(const MainLoopJob& job, const Blocks& blocks, int part) {
    if (plan_.config.fold) return multiply_folded(part);
    for (int span = 0; span < plan_.config.tile[2] / plan_.span; ++span) {
      const Operand a = operand(0, part, span, nullptr);
      for (int product = 0; product < plan_.products; ++product) {
        std::optional<Tile> zeros;
        if (job.blocks[kZeroB]) {
          const Layout rows = mma_.b().value_or(Layout()).collapsed(1);
          zeros = block_at(job, blocks, kZeroB, span, product).rearranged(rows, 1);
        }
        const Operand b = operand(1, product, span, zeros ? &*zeros : nullptr);
        Tile& sums = sums_[part * plan_.products + product];
        if (!plan_.promotes) {
          sums = mma_(a, b, sums);
          continue;
        }
        std::vector<Tile> scales;
        if (job.blocks[kScaleA]) scales.push_back(block_at(job, blocks, kScaleA, span, part));
        if (job.blocks[kScaleB]) scales.push_back(column_scales(job, blocks, span, product));
        if (staggers()) {
          stagger(a, b, sums, scales);
          continue;
        }
        product_ = mma_.result(product_ ? mma_.in_place_of(*product_, a, b) : mma_(a, b));
        promote(sums, *product_, scales);
      }
    }
  }

  Tile column_scales(const MainLoopJob& job, const Blocks& blocks, int span, int product) const {
    if (plan_.products == plan_.form.pieces_of_b())
      return block_at(job, blocks, kScaleB, span, product);
    std::vector<Tile> halves;
    for (const int half : {0, 1})
      halves.push_back(block_at(job, blocks, kScaleB, span, half).rearranged(half_layout(), 1));
    return joined(halves, mma_.c().shape());
  }

  Value product_of_scales(Value x, Value y) const {
    const MainLoopForm& form = plan_.form;
    const Value product = x * y;
    if (!form.lifted || (!has_full_range(form.a.dtype) && !has_full_range(form.b.dtype)))
      return product;
    // No lift covers such terms, so an underflow asks for a rescue.
    const Value smaller = min(magnitude(x), magnitude(y));
    return select((magnitude(product) < double{FLT_MIN}) & (smaller > 0.0), double{NAN}, product);
  }

  void promote(Tile& sums, const Tile& product, const std::vector<Tile>& scales) const {
    // One element at a time, so that equal products of scales are computed once.
    const Tile terms = convert(product, DType::F32).rearranged(sums.layout(), 1);
    Tile factors = Tile::filled(sums.layout(), team_.builder().real(1), 1);
    if (!scales.empty()) factors = scales[0].rearranged(sums.layout(), 1);
    if (scales.size() > 1)
      factors = map(factors, scales[1], [&](Value x, Value y) { return product_of_scales(x, y); });
    int slot = 0;
    const Tile added = map(terms, sums, [&](Value term, Value sum) {
      return scales.empty() ? term + sum : fma(term, factors.chunks()[slot++], sum);
    });
    sums = added.rearranged(sums.layout(), sums.width());
    // Left to sink below the next product, these additions would need a second set of registers.
    if (mma_.atom().asynchronous)
      sums = map(sums, [&](Value x) { return team_.builder().op(Opcode::WgmmaResult, {x}); });
  }

  // Each chunk of the product is added while the matrix unit works on a later one, so that nothing
  // waits for it and only a few are held. The last are added after the turn.
  void stagger(const Operand& a, const Operand& b, Tile& sums, std::vector<Tile> scales) {
    for (Tile& each : scales) each = each.rearranged(sums.layout(), 1);
    const int width = count(mma_.atom().c.slots);
    const int depth = plan_.span / mma_.atom().k;
    mma_.by_chunks(a, b, [&](int chunk, Value product, int left) {
      team_.fence_schedule();
      for (int i = 0; left == 0 && i < width; ++i) {
        Term& term = waiting_.emplace_back(Term{&sums, chunk * width + i, slice(product, i)});
        for (const Tile& each : scales) term.scales.push_back(each.chunks()[term.slot]);
      }
      add_waiting(depth == 1 ? 3 * width : width, ceil_div(width, depth));
      team_.fence_schedule();
    });
  }

  // Adds up to `most` of the oldest terms, but leaves `kept`.
  void add_waiting(size_t kept, size_t most) {
    for (; most > 0 && waiting_.size() > kept; --most, waiting_.pop_front()) {
      const auto& [sums, slot, product, scales] = waiting_.front();
      std::vector<Value> slots = sums->chunks();
      const Value term = convert(product, DType::F32);
      const Value factor = scales.size() > 1 ? product_of_scales(scales[0], scales[1]) : scales[0];
      // Pinned, or it would sink to the end of the step.
      slots[slot] = team_.builder().op(Opcode::Opaque, {fma(term, factor, slots[slot])});
      *sums = {sums->layout(), std::move(slots)};
    }
  }

  void multiply_micro(int part) {
    const auto scaled = [&](int side, int index) {
      const DType format = (side == 0 ? plan_.form.a : plan_.form.b).dtype;
      const Layout scales = mma_.scales_of(side);
      const bool dealt = plan_.sources[stream_of(side, index, true)].dealt;
      const Tile bytes = in_registers(team_, held(side, index), mma_.bytes_of(side, format));
      const Tile read =
          in_registers(team_, held(side, index, true), dealt ? mma_.dealt_scales_of(side) : scales);
      return ScaledOperand{bytes, format, Tile(scales, read.chunks())};
    };
    const ScaledOperand a = scaled(0, part);
    for (int product = 0; product < plan_.products; ++product) {
      Tile& sums = sums_[part * plan_.products + product];
      sums = mma_.scaled(a, scaled(1, product), sums);
    }
  }

  // An element of a product that has yet to be added.
  struct Term {
    Tile* sums;
    int slot;
    Value product;
    std::vector<Value> scales;
  };

  const Team& team_;
  const Mma& mma_;
  const MainLoopPlan& plan_;
  std::vector<Tile> sums_;       // by part, then by product
  std::vector<Operand> held_;    // this step's tiles, by stream
  std::optional<Tile> product_;  // this step's latest, if the sums are promoted
  std::deque<Term> waiting_;
  int batch_ = 1;  // the steps whose blocks are fetched at once
};

}  // namespace

TileSource rows_of(const TensorView& view, Value first_row, Value first_step) {
  return [=](int row, Value step, Shape shape) {
    return view.window({first_row + row, (first_step ? first_step + step : step) * shape[1]},
                       shape);
  };
}

TileSource sliding_rows_of(const TensorView& view, Value first_row, Value first_step) {
  if (view.form.far || view.form.inner != 1) return rows_of(view, first_row, first_step);
  return [=](int row, Value step, Shape shape) {
    Window window = view.window({first_row + row, step.builder->integer(0)}, shape);
    const Value k = (first_step ? first_step + step : step) * shape[1];
    window.locate = [k, locate = window.locate](const Point& thread, Coord slot) {
      return locate({thread[0], thread[1] + k}, slot);
    };
    return window;
  };
}

MainLoop::MainLoop(Builder& builder, const MainLoopPlan& plan)
    : b_(with_header(builder, plan)),
      plan_(plan),
      team_(b_, plan.mma.threads()),
      mma_(team_, plan.mma, plan.config.interleave) {
  const int mark = b_.lds_mark();
  pipe_ = Pipeline::make(team_, plan.pipeline);
  if (plan.pipeline.lends_lds()) b_.release_lds(mark);
  writer_ = std::make_unique<Writer>(team_, plan.writer);
  if (plan.wave_writer) wave_writer_.emplace(team_, *plan.wave_writer);
  if (plan.waves_load) wave_reader_.emplace(team_, plan.wave_writer.value(), plan.staged_inputs);
}

void MainLoop::run(const std::function<void()>& jobs) {
  pipe_->run(jobs, [&] { wave_writer_ ? wave_writer_->finish() : writer_->finish(); });
}

void MainLoop::deal(Value total, const std::function<void(Value)>& take) {
  const GemmConfig& config = plan_.config;
  const Value first = b_.op(Opcode::BlockIdX) / config.pipeline.cluster;
  if (config.persistent)
    b_.loop(first, total, b_.op(Opcode::GridDimX) / config.pipeline.cluster, carried(), take);
  else
    b_.branch(first < total, carried(), [&] { take(first); });
}

void MainLoop::for_each(Value total, const std::function<void(Value)>& take) {
  deal(total, [&](Value index) { take(undo_round_robin(index, total, plan_.config.order)); });
}

Point MainLoop::counts(Value m, Value n) const {
  const GemmConfig& config = plan_.config;
  return {ir::ceil_div(m, config.tile[0] * config.pipeline.cluster),
          ir::ceil_div(n, config.tile[1] / plan_.form.halves())};
}

Point MainLoop::origin_of(Value index, const Point& counts) const {
  const GemmConfig& config = plan_.config;
  const int cluster = config.pipeline.cluster;
  const Point at = tile_at(index, counts, config.order);
  return {(at[0] * cluster + b_.op(Opcode::BlockIdX) % cluster) * config.tile[0],
          at[1] * (config.tile[1] / plan_.form.halves())};
}

void MainLoop::compute(const MainLoopJob& job, const Finish& finish,
                       const std::function<MainLoopJob()>& rescue) {
  if (!job.inputs.empty() && !wave_reader_) request_inputs(job);
  pipe_->feed(job.steps, loaders(job), [&] {
    if (wave_reader_)
      wave_reader_->start(job.inputs,
                          {plan_.config.tile[0], plan_.config.tile[1] / plan_.form.halves()});
    if (job.before) job.before();
    Sums sums(team_, mma_, plan_);
    sums.add(*pipe_, job);
    if (rescue) {
      b_.release_lds(0);
      const PipelineOptions options{.engine = CopyEngine::Elements, .stages = 1, .swizzle = false};
      std::vector<Stream> streams = plan_.streams;
      for (Stream& stream : streams) {
        stream.phase = 0;
        stream.in_registers = false;
      }
      const auto slow =
          Pipeline::make(team_, {team_.target(), {team_.threads()}, options, streams});
      const MainLoopJob more = rescue();
      slow->feed(more.steps, loaders(more), [&] { sums.add(*slow, more); });
    }
    for (int part = 0; part < plan_.parts; ++part)
      finish(part * plan_.config.tile[0] / plan_.parts, sums.of_part(part));
  });
}

std::vector<Loader> MainLoop::loaders(const MainLoopJob& job) const {
  std::vector<Loader> all;
  for (size_t i = 0; i < plan_.streams.size(); ++i) {
    const MainLoopPlan::Source from = plan_.sources[i];
    const Shape padded = plan_.streams[i].shape;
    const Shape shape = {plan_.rows(from.side), padded[1]};
    if (job.gathered && from.side == 0 && !from.scales) {
      const Team copiers = plan_.pipeline.specialized() ? Team(b_, kProducerThreads) : team_;
      all.push_back(job.gathered->loader(copiers, plan_.pipeline.channels[i], from.row, shape[0]));
      continue;
    }
    if (from.scales && plan_.config.fold) {
      all.emplace_back([=, this](Value step, const Team&, const Layout&) {
        return folded_window(
            job.blocks[from.zeros ? kZeroB : kScaleB].value(), plan_.streams[i],
            job.b_rows[from.row / shape[0]], shape[0],
            (job.first_step ? job.first_step + step : step) * plan_.config.tile[2]);
      });
      continue;
    }
    TileSource source = from.side == 0 ? job.a : job.b;
    if (const auto& scales = job.blocks[from.side]; from.scales && scales) {
      const Value first = from.side == 0 ? job.a_row : job.b_rows[from.row / shape[0]] - from.row;
      source = scales->table.form.inner == 0 && !scales->table.form.far
                   ? sliding_columns_of(scales->table, first, job.first_step)
                   : sliding_rows_of(scales->table, first, job.first_step);
      if (from.side == 0 && plan_.form.planar_scales)
        source = sliding_planes_of(scales->table, first, job.first_step);
      if (const std::optional<StagedScales>& staged = plan_.staged[from.side])
        source = [=, this](int row, Value step, Shape) {
          const Value k = (job.first_step ? job.first_step + step : step) * plan_.config.tile[2];
          return staged->window(*scales, first + row, k, plan_.span);
        };
    }
    all.emplace_back([=, this](Value step, const Team&, const Layout&) {
      Window window = source(from.row, step, shape);
      window.shape = padded;
      if (!from.dealt) return window;
      window.form.width = std::min(window.form.width, 4);
      window.locate = [this, locate = window.locate](const Point& thread, Coord slot) {
        return locate({mma_.paired_row(thread[0] + slot[0]), thread[1]}, {0, slot[1]});
      };
      return window;
    });
  }
  return all;
}

}  // namespace rocke
