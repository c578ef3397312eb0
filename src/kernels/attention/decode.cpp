// Attention for a tile of few rows over a paged cache, whose time is that of reading the cache.
// Each wave has the whole tile, and takes every few steps of the keys for itself:
//
//              keys, in steps
//   wave 0   | 0 |   |   | 3 |   |   | 6 |  ->  softmax, output  ->  LDS  ->  fold  ->  out
//   wave 1   |   | 1 |   |   | 4 |   |   |  ->  softmax, output  ->  LDS
//   wave 2   |   |   | 2 |   |   | 5 |   |  ->  softmax, output  ->  LDS
//
// So no wave waits for another until the end. Each fetches its own keys and values, into a ring in
// LDS with cp.async, or straight into the registers of the products. The first product frees the
// keys' buffer and the second the values', and each is refilled at once:
//
//   q k0'   fetch k1   read the table for step 2   softmax   p v0   fetch v1  |  q k1'  ...
//
// A lane looks up one key of a step, and tells the lanes that fetch its row. An 8-bit cache is
// widened only as it enters a product.
//
// With one_launch, the workgroups that share a tile take tickets, and the last one merges it.
#include <limits>
#include <map>

#include "kernels/attention/families.h"
#include "kernels/attention/results.h"
#include "kernels/attention/token_scales.h"
#include "support/error.h"
#include "support/numbers.h"
#include "tile/copy_engines.h"
#include "tile/shared_sum.h"

namespace rocke::attention {
namespace {

using namespace tile;

constexpr std::array kCached = {Role::K, Role::V};
constexpr int kNoRow = -1;  // as an offset
constexpr int kMergedAtOnce = 8;

Spec checked_for_decode(const Spec& spec, const Target& target) {
  check_spec(spec, target, {Role::Q, Role::K, Role::V, Role::Out, Role::Table});
  if (const std::string obstacle = decode_obstacle(spec, target); !obstacle.empty())
    fail("slices cannot run this call: {}.", obstacle);
  const Config& config = spec.config;
  if (config.tile[0] != 16 || config.tile[1] > target.wave_size || !is_power_of_two(config.tile[1]))
    fail("slices needs a tile of 16 rows, and 16 to {} keys in a power of two.", target.wave_size);
  if (config.balance != Balance::Shares && config.balance != Balance::Whole)
    fail("slices needs balance=shares or balance=whole.");
  const PipelineOptions& options = config.pipeline;
  const bool ring = options.engine == CopyEngine::Async && target.has(Feature::Ptx);
  if (options.schedule != Schedule::Lockstep || options.alternate || options.cluster != 1 ||
      (ring ? options.stages > 8
            : options.engine != CopyEngine::Registers || options.stages != 1 ||
                  !target.has(Feature::Mfma)) ||
      options.stages < 1)
    fail("slices needs copy=registers and 1 stage on AMD, or copy=async and 1 to 8 on NVIDIA.");
  if (config.part != 0 || config.in_lds || config.speculate || config.tma_store || config.fused ||
      config.separate || config.together || config.woven)
    fail("slices takes none of part, in_lds, speculate, tma_store and the backward settings.");
  if (spec.widens(Role::K) || spec.widens(Role::V))
    fail("slices needs raw=yes for an 8-bit cache.");
  if (spec.has(Role::Parts) != spec.has(Role::PartLse)) fail("parts go with part_lse.");
  return spec;
}

// Everything about the kernel that needs no builder.
struct DecodePlan {
  DecodePlan(const Spec& given, const Target& target)
      : spec(checked_for_decode(given, target)),
        scores(score_product(spec, target, spec.dims[0])),
        output(weighted_product(spec, target, scores.c(), spec.padded(spec.dims[1]))),
        results(SharedLayout::plain(output.c().shape(), 1, DType::F32, kJoinedColumns)) {
    const std::array streams = {passing_stream(spec, Role::K, scores, spec.dims[0]),
                                weighted_stream(spec, Role::V, output, Supply::EachStep)};
    for (const Stream& stream : streams) {
      const Layout reader = stream.reader.value_or(Layout());
      const int run = reader.run_length(1, kChunkBytes / bytes(stream.dtype));
      Channel& channel = channels.emplace_back(
          ring() ? plan_channel(target, target.wave_size, spec.config.pipeline, stream)
                 : Channel{stream, CopyEngine::Registers, {}, reader.with_runs_first(1, run)});
      channel.offset = stage_bytes;
      if (ring()) stage_bytes += channel.layout.size_bytes();
    }
    wave_bytes = round_up(std::max(stage_bytes * stages(), joined_rows() * results.pitch()), 128);
    check_lds(wave_bytes * spec.config.slices + (spec.config.one_launch ? 4 : 0), target);
  }

  bool ring() const { return spec.config.pipeline.engine == CopyEngine::Async; }
  // At a time. Without a ring LDS serves only for this, and a lane holds a single row.
  int joined_rows() const { return ring() ? 16 : 8; }
  int stages() const { return spec.config.pipeline.stages; }

  Spec spec;
  MmaLayouts scores, output;
  SharedLayout results;  // of a wave, over its ring. A row's lse is in its padding.
  std::vector<Channel> channels;
  int stage_bytes = 0, wave_bytes = 0;
};

// One wave's keys and values of one job. A turn is one of the steps that this wave takes.
class Fetcher {
 public:
  Fetcher(const Team& wave, const DecodePlan& plan, const Assignment& work, TokenScales& scales,
          Value lds)
      : wave_(wave), plan_(plan), work_(work), scales_(scales), lds_(lds), stage_(b_.integer(0)) {
    for (int turn = 0; turn <= plan.stages(); ++turn) entries_.push_back(entry(b_.integer(turn)));
  }

  void start() {
    for (int turn = 0; turn < plan_.stages(); ++turn) {
      locate(b_.integer(turn), entries_[turn]);
      for (const size_t side : {0, 1}) fetch(side, b_.integer(turn));
    }
    entries_.erase(entries_.begin(), entries_.end() - 1);
  }

  Carried carried() { return {&stage_, &entries_, &shown_, &held_[0], &held_[1]}; }
  Value step(Value turn) const { return turn * plan_.spec.config.slices + slice_; }

  Operand keys() const { return acquire(0); }
  void refill_keys(Value turn) {
    locate(turn + plan_.stages(), entries_[0]);
    refill(0);
    entries_[0] = entry(turn + (plan_.stages() + 1));
    wave_.fence_schedule();
  }
  Operand values() {
    if (plan_.ring()) return transposed(std::get<SharedTile>(acquire(1)));
    // Rows that do not exist were read from the cache's first slot.
    b_.branch(seldom(gaps().any), {&held_[1]}, [&] {
      const Layout& layout = plan_.channels[1].copy;
      const Value shown = shown_[0] >> convert(wave_.origin(layout)[0], mask_type());
      const int run = layout.slot_count() / static_cast<int>(held_[1].size());
      int slot = -run;
      for (Value& words : held_[1])
        words = select(has_bit(shown, place(layout.slots(), slot += run)[0]), words,
                       b_.zero(words.type()));
    });
    return std::get<Tile>(acquire(1)).transposed();
  }
  void refill_values() {
    refill(1);
    wave_.fence_schedule();
    shown_.erase(shown_.begin());
    stage_ = select(equal(stage_, plan_.stages() - 1), 0, stage_ + 1);
  }

  Masks::Gaps gaps() const {
    return {equal(shown_[0], -1) ^ 1, [this](const Tile& scores) {
              const Value shown =
                  shown_[0] >> convert(wave_.origin(scores.layout())[1], mask_type());
              return each_element(scores, [&](Value x, Coord at) {
                return select(has_bit(shown, at[1]), x, -std::numeric_limits<double>::infinity());
              });
            }};
  }

  // Its LDS is then free.
  void finish() const {
    if (plan_.ring()) wait(0);
  }

 private:
  DType mask_type() const { return wave_.threads() > 32 ? DType::I64 : DType::I32; }
  static Value has_bit(Value mask, int bit) { return convert(mask >> bit & 1, DType::I1); }

  Value key(Value turn) const {
    return work_.steps.at(step(turn)).first + wave_.thread() % plan_.spec.config.tile[1];
  }

  Value entry(Value turn) const {
    const Value own = max(min(key(turn), work_.steps.end - 1), 0);
    const Value held = max(work_.job.sequence.keys.length - 1, 0);
    return table_entry(a_, work_.job.sequence, a_.page_size.quotient(min(own, held)));
  }

  // Offsets count pieces of 16 bytes, so that one word holds them.
  void locate(Value turn, Value entry) {
    const Slot slot = slot_of(a_, page_named(a_, entry), key(turn));
    const Value exists = slot.exists & (key(turn) < work_.steps.end);
    scales_.fetch({slot.page, slot.row, exists});
    shown_.push_back(convert(b_.op(Opcode::Ballot, {exists}), mask_type()));
    for (const size_t side : {0, 1}) {
      const auto step = [&](int axis) {
        return convert(a_[kCached.at(side)].step(axis) >> 4, DType::I32);
      };
      offsets_.at(side) =
          select(exists, slot.page * step(0) + slot.row * step(2), plan_.ring() ? kNoRow : 0);
    }
  }

  SharedTile buffer(size_t side, Value stage) const {
    const Channel& channel = plan_.channels[side];
    return {advance(lds_, stage * plan_.stage_bytes), channel.offset, channel.layout};
  }

  void wait(int pending) const {
    b_.op(Opcode::CopyAsyncWait, {}, {pending});
    b_.op(ir::opcode("sync_wave"));
  }

  Operand acquire(size_t side) const {
    if (plan_.ring()) {
      wait(2 * plan_.stages() - 1);
      return buffer(side, stage_);
    }
    const Channel& channel = plan_.channels[side];
    const int run = channel.copy.slot_count() / static_cast<int>(held_.at(side).size());
    std::vector<Value> runs;
    for (const Value words : held_.at(side))
      runs.push_back(bitcast(words, ir::Type::vector(channel.stream.dtype, run)));
    return Tile(channel.copy, runs);
  }

  void refill(size_t side) {
    wave_.fence_schedule();
    if (plan_.ring()) b_.op(ir::opcode("sync_wave"));
    fetch(side, stage_);
  }

  void fetch(size_t side, Value stage) {
    const Channel& channel = plan_.channels[side];
    const TensorView& view = a_[kCached.at(side)];
    const Layout& layout = channel.copy;
    const Point own = wave_.origin(layout);
    const int size = bytes(view.dtype()), dim = plan_.spec.dims.at(side);
    const Value start = view.pointer({{}, work_.job.kv_head, {}, own[1]});
    std::map<int, std::pair<Value, Value>> rows;  // a pointer, and whether the row exists
    const Digits lines = layout.collapsed(1).slots();
    for (int line = 0; line < count(lines); ++line) {
      const int row = place(lines, line)[0];
      const Value offset = b_.op(Opcode::Shuffle, {offsets_.at(side), own[0] + row});
      rows[row] = {advance(start, b_.op(Opcode::Zext, {offset}, {}, DType::I64) * kChunkBytes),
                   equal(offset, kNoRow) ^ 1};
    }
    if (plan_.ring()) {
      const auto locate = [&](const Point&, Coord slot) {
        const auto& [pointer, exists] = rows.at(slot[0]);
        return Place{pointer, b_.integer(int64_t{slot[1]} * size),
                     dim == layout.shape()[1] ? exists : exists & (own[1] < dim - slot[1])};
      };
      const SharedTile to = buffer(side, stage);
      start_copy({wave_}, channel, {view.dtype(), layout.shape(), view.form, locate}, to);
      b_.op(Opcode::CopyAsyncCommit);
      return;
    }
    const int run = layout.run_length(1, kChunkBytes / size);
    held_.at(side).clear();
    for (int slot = 0; slot < layout.slot_count(); slot += run) {
      const Coord at = place(layout.slots(), slot);
      const int length = run * size;
      held_.at(side).push_back(b_.op(Opcode::Load, {rows.at(at[0]).first},
                                     {int64_t{at[1]} * size, length},
                                     length < 4 ? ir::Type::vector(DType::I8, length)
                                                : ir::Type::vector(DType::I32, length / 4)));
    }
  }

  const Team& wave_;
  const DecodePlan& plan_;
  const Assignment& work_;
  TokenScales& scales_;
  Builder& b_ = wave_.builder();
  const Arguments& a_ = work_.a;
  Value lds_, stage_, slice_ = wave_.wave();
  std::vector<Value> entries_;  // of the table, for this lane's key in the turns not yet fetched
  std::vector<Value> shown_;    // a bit for each key that exists, in the turns on their way
  std::array<Value, 2> offsets_;
  std::array<std::vector<Value>, 2> held_;  // the tiles, if they come straight to registers
};

class DecodeKernel {
 public:
  DecodeKernel(Builder& b, const DecodePlan& plan)
      : b_(b),
        plan_(plan),
        spec_(plan.spec),
        wave_(b, b.target()->wave_size),
        scores_(wave_, plan.scores),
        output_(wave_, plan.output),
        lds_(b.allocate_lds(int64_t{plan.wave_bytes} * spec_.config.slices, 128)),
        a_(b, spec_) {}

  void build() {
    for_each_job(a_, spec_.config, Side::Queries, 1, {}, [&](const Job& job) {
      const Assignment work(spec_, a_, job);
      const Result result = attend(work);
      const Value rows = min(job.rows - job.first_row, spec_.config.tile[0]);
      std::optional<SharedSum> tickets;
      if (ticket_) tickets.emplace(all_, ticket_, counter_of(work), job.slots);
      const auto join = [&](Value first) {
        leave_in_lds(result, first);
        b_.op(Opcode::SyncLds);
        join_waves(work, first, min(rows - first, plan_.joined_rows()));
        b_.op(Opcode::SyncLds);
      };
      const Value zero = b_.integer(0);
      plan_.ring() ? join(zero) : b_.loop(zero, rows, b_.integer(plan_.joined_rows()), {}, join);
      if (tickets)
        b_.when(job.partial, [&] { b_.when(tickets->is_last(), [&] { merge(work, rows); }); });
    });
  }

 private:
  struct Result {
    Tile out;
    OnlineSoftmax::Totals totals;
  };

  Value own_lds() const { return advance(lds_, wave_.wave() * plan_.wave_bytes); }

  Result attend(const Assignment& work) {
    const Layout layout = scores_.a_in_registers();
    TokenScales scales(wave_, work, scores_.c(), output_);
    Fetcher fetcher(wave_, plan_, work, scales, own_lds());
    Operand queries =
        load(wave_, window_of(a_, work.job.sequence, work.queries, wave_, layout), layout);
    fetcher.start();
    const Masks masks(wave_, work, false);
    masks.prepare(queries);
    const DType narrow = output_.atom().input;
    OnlineSoftmax softmax(wave_, scores_.c(), masks.logits().unit(), narrow, false);
    softmax.start();
    Tile out = output_.zeros();

    const Value turns = ir::ceil_div(max(work.steps.count - wave_.wave(), 0), spec_.config.slices);
    const Carried carried =
        fetcher.carried() + scales.carried() + softmax.carried() + out.carried();
    b_.loop(b_.integer(0), turns, b_.integer(1), carried, [&](Value turn) {
      const Tile scores = scores_(queries, fetcher.keys());
      fetcher.refill_keys(turn);
      const Tile wide = softmax.add(
          masks.apply(scales.of_keys(scores), fetcher.step(turn), fetcher.gaps()), &out);
      const Tile weights =
          as_operand(wave_, scales.of_values(wide, out), narrow, output_.a_in_registers());
      out = output_(weights, fetcher.values(), out);
      fetcher.refill_values();
    });

    const OnlineSoftmax::Totals totals = softmax.finish(nullptr, true);
    fetcher.finish();
    return {normalized(work, totals.factor, scales.finish(out)), totals};
  }

  void leave_in_lds(const Result& result, Value first_row) const {
    const Point own = wave_.origin(scores_.c());
    const Value start = advance(own_lds(), first_row * -plan_.results.pitch());
    const OnlineSoftmax::Totals& totals = result.totals;
    const auto put = [&] {
      store(wave_, SharedTile{start, 0, plan_.results}, result.out);
      b_.when(equal(own[1], 0), [&] {
        for (int slot = 0; slot < totals.top.layout().slot_count(); ++slot) {
          const Value row = own[0] + totals.top.layout().at(0, slot)[0];
          b_.op(Opcode::Store,
                {advance(start, row * plan_.results.pitch()),
                 ir::pack(std::array{totals.top.chunks()[slot], totals.rest.chunks()[slot]})},
                {plan_.results.row_bytes, 8});
        }
      });
    };
    plan_.ring() ? put() : b_.when(equal(own[0] & -plan_.joined_rows(), first_row), put);
  }

  void join_waves(const Assignment& work, Value first_row, Value rows) const {
    const Job& job = work.job;
    const int across = ceil_div(spec_.dims[1], kJoinedColumns);
    const Value threads = b_.integer(all_.threads());
    b_.loop(wave_.thread(), rows * across, threads, {}, [&](Value index) {
      const Value row = first_row + index / across, column = index % across * kJoinedColumns;
      const Value line = advance(lds_, index / across * plan_.results.pitch());
      std::vector<Lse> lses;
      std::vector<Value> outputs;
      for (int64_t slice = 0; slice < spec_.config.slices; ++slice) {
        const int64_t offset = slice * plan_.wave_bytes;
        const Value terms = b_.op(Opcode::Load, {line}, {offset + plan_.results.row_bytes, 8},
                                  ir::Type::vector(DType::F32, 2));
        lses.push_back({ir::slice(terms, 0), ir::slice(terms, 1)});
        outputs.push_back(b_.op(Opcode::Load, {advance(line, column * 4)}, {offset, 16},
                                ir::Type::vector(DType::F32, kJoinedColumns)));
      }
      Piece piece(b_);
      piece.add(lses, outputs);
      const auto whole = [&] { write(work, piece, row, column); };
      const auto part = [&] {
        const Lse lse = piece.lse();
        Index at = part_index(work, row);
        b_.when(equal(column, 0), [&] {
          b_.op(Opcode::Store,
                {a_[Role::PartLse].pointer(at), ir::pack(std::array{lse.top, lse.rest})}, {0, 8});
        });
        at.push_back(column);
        b_.op(Opcode::Store, {a_[Role::Parts].pointer(at), piece.output()}, {0, 16});
      };
      job.partial ? b_.branch(job.partial, {}, part, whole) : whole();
    });
  }

  // Role::Merges then holds nothing else.
  Value counter_of(const Assignment& work) const {
    const Value head = part_index(work, b_.integer(0))[1];
    const Value row = work.job.first_slot / 2 * a_.job_heads.value + head;
    return a_[Role::Merges].pointer({row});
  }

  void merge(const Assignment& work, Value rows) const {
    const Job& job = work.job;
    const int across = ceil_div(spec_.dims[1], kJoinedColumns);
    const Value threads = b_.integer(all_.threads());
    b_.loop(wave_.thread(), rows * across, threads, {}, [&](Value index) {
      const Value row = index / across, column = index % across * kJoinedColumns;
      Piece piece(b_);
      piece.add_stored(a_, {b_.integer(0), job.slots, 1, kMergedAtOnce, false}, column,
                       [&](Value part) {
                         Index at = part_index(work, row);
                         at[0] = job.first_slot + part;
                         return at;
                       });
      write(work, piece, row, column);
    });
  }

  void write(const Assignment& work, Piece& piece, Value row, Value column) const {
    const Sequence& sequence = work.job.sequence;
    const auto [token, head] = work.row(row);
    piece.write(a_, spec_.dims[1], sequence.batch, head, sequence.queries.start + token, column);
  }

  Builder& b_;
  const DecodePlan& plan_;
  const Spec& spec_;
  Team wave_, all_{b_, b_.definition().block_size};
  Mma scores_, output_;
  Value lds_;
  Value ticket_ =
      spec_.config.one_launch && spec_.has(Role::Merges) ? SharedSum::allocate(b_) : Value();
  Arguments a_;
};

}  // namespace

std::string decode_obstacle(const Spec& spec, const Target& target) {
  if (target.has(Feature::Wmma)) return "its atoms leave no registers for the keys";
  if (spec.invariant) return "it is not batch-invariant";
  if (spec.has(Role::Bias)) return "it takes no bias";
  for (const Role role : kCached)
    if (const RoleForm& form = spec.tensors[role];
        form.memory.width * bytes(form.dtype) < kChunkBytes)
      return "it needs rows in aligned pieces of 16 bytes";
  for (const int dim : spec.dims)
    if (dim > 256 || (spec.config.pipeline.engine == CopyEngine::Registers && dim % 32 != 0))
      return "it needs head sizes up to 256, and multiples of 32 with copy=registers";
  return "";
}

Pass decode_pass(const Spec& spec, const Target& target) {
  const DecodePlan plan(spec, target);
  return {Side::Queries, 1, spec.config.slices * target.wave_size, {}};
}

ir::KernelDef build_decode(const Spec& spec, const Target& target) {
  const DecodePlan plan(spec, target);
  Builder b(kernel_name("attention_decode", spec), &target);
  b.definition().block_size = spec.config.slices * target.wave_size;
  b.definition().min_waves = spec.config.min_waves;
  DecodeKernel(b, plan).build();
  // Workgroups that start early go wherever there is room, and would leave other units empty. So a
  // unit has room for no more than its share.
  if (const int share = decode_workgroups(spec.config); target.has(Feature::EarlyLaunch))
    b.allocate_lds(std::max(target.lds_bytes / (share + 1) - b.lds_mark(), 0) + 16);
  return std::move(b).finish();
}

}  // namespace rocke::attention
