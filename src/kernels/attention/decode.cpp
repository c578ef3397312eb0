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
// decode_join.h has the end, new_tokens.h the work of append_kv, and token_jobs.h the start of a
// launch whose time is that of its chain of loads.
#include <limits>
#include <map>

#include "kernels/attention/decode_join.h"
#include "kernels/attention/families.h"
#include "kernels/attention/new_tokens.h"
#include "kernels/attention/results.h"
#include "kernels/attention/token_scales.h"
#include "support/error.h"
#include "support/numbers.h"
#include "tile/copy_engines.h"
#include "tile/reduce.h"

namespace rocke::attention {
namespace {

using namespace tile;

constexpr std::array kCached = {Role::K, Role::V}, kNew = {Role::NewK, Role::NewV};
constexpr int kNoRow = -1;  // as an offset

Spec checked_for_decode(const Spec& spec, const Target& target) {
  check_spec(spec, target, {Role::Q, Role::K, Role::V, Role::Out, Role::Table});
  if (const std::string obstacle = decode_obstacle(spec, target); !obstacle.empty())
    fail("slices cannot run this call: {}.", obstacle);
  const Config& config = spec.config;
  if (config.tile[0] != 16 || config.tile[1] > target.wave_size || !is_power_of_two(config.tile[1]))
    fail("slices needs a tile of 16 rows, and 16 to {} keys in a power of two.", target.wave_size);
  if (config.balance == Balance::No || config.balance == Balance::List)
    fail("slices needs balance=shares, whole or tokens.");
  const PipelineOptions& options = config.pipeline;
  check_range("cluster", options.cluster, 1,
              config.balance == Balance::Tokens && target.has(Feature::Clusters) ? 8 : 1);
  if (!is_power_of_two(options.cluster)) fail("cluster must be a power of two.");
  check_range("ahead", config.ahead, 0, 9);
  check_range("turns", config.turns, 0, 1024);
  if (config.appends != spec.has(Role::NewK) || config.appends != spec.has(Role::NewV))
    fail("appends is a setting of append_attention.");
  if (config.appends) check_changes(spec);
  const bool ring = options.engine == CopyEngine::Async && target.has(Feature::Ptx);
  if (options.schedule != Schedule::Lockstep || options.alternate ||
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
        output(weighted_product(spec, target, scores.c(), spec.padded(spec.dims[1]))) {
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
    wave_bytes = round_up(std::max(stage_bytes * stages(), DecodeJoin::wave_bytes(spec)), 128);
    const Config& config = spec.config;
    const bool plain = !config.appends && config.balance != Balance::Tokens;
    const int words = plain ? 4 * config.one_launch : 128;  // for tickets and votes
    lds_bytes = wave_bytes * config.slices + words + DecodeJoin::inbox_bytes(spec) +
                (config.appends ? NewTokens::lds_bytes(spec) : 0);
  }

  bool ring() const { return spec.config.pipeline.engine == CopyEngine::Async; }
  int stages() const { return spec.config.pipeline.stages; }

  Spec spec;
  MmaLayouts scores, output;
  std::vector<Channel> channels;
  int stage_bytes = 0, wave_bytes = 0, lds_bytes = 0;
};

// One wave's keys and values of one job. A turn is one of the steps that this wave takes.
class Fetcher {
 public:
  // With `early`, the table is read as token_jobs.h says.
  Fetcher(const Team& wave, const DecodePlan& plan, const Assignment& work, const Turns& turns,
          TokenScales& scales, Value lds, bool early)
      : wave_(wave),
        plan_(plan),
        work_(work),
        turns_(turns),
        scales_(scales),
        lds_(lds),
        stage_(b_.integer(0)) {
    entries_ = first_entries(early);
  }

  // Of the turns that start() fetches, and of the next.
  std::vector<Value> first_entries(bool early) const {
    std::vector<Value> entries;
    for (int turn = 0; turn <= plan_.stages(); ++turn)
      entries.push_back(entry(later(turns_.first, turn), early));
    return entries;
  }
  const std::vector<Value>& entries() const { return entries_; }

  // Brings the rows of up to so many of those turns to L2.
  void prefetch(int turns) const {
    constexpr int kLineBytes = 128;
    const int sharers = wave_.threads() / plan_.spec.config.tile[1];
    const Value own = wave_.thread() / plan_.spec.config.tile[1] % sharers * kLineBytes;
    for (int turn = 0; turn < std::min(turns, plan_.stages() + 1); ++turn) {
      const Slot slot = slot_at(later(turns_.first, turn), entries_[turn]);
      b_.when(slot.exists, [&] {
        for (const size_t side : {0, 1}) {
          const TensorView& cache = a_[kCached.at(side)];
          const Value row = cache.pointer({slot.page, work_.job.kv_head, slot.row});
          const int size = plan_.spec.dims.at(side) * bytes(cache.dtype());
          for (int line = 0; line < size; line += sharers * kLineBytes)
            b_.op(ir::opcode("prefetch"), {advance(row, min(own + line, size - 1))});
        }
      });
    }
  }

  void start() {
    for (int turn = 0; turn < plan_.stages(); ++turn) {
      locate(later(turns_.first, turn), entries_[turn]);
      for (const size_t side : {0, 1}) fetch(side, b_.integer(turn));
    }
    entries_.erase(entries_.begin(), entries_.end() - 1);
  }

  Carried carried() { return {&stage_, &entries_, &shown_, &held_[0], &held_[1]}; }

  Operand keys() const { return acquire(0); }
  void refill_keys(Value step) {
    locate(later(step, plan_.stages()), entries_[0]);
    refill(0);
    entries_[0] = entry(later(step, plan_.stages() + 1), false);
    wave_.fence_schedule();
  }
  Operand values() {
    if (plan_.ring()) return transposed(std::get<SharedTile>(acquire(1)));
    // Rows that do not exist were read from the cache's first slot, or the first new row.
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

  Value later(Value step, int turns) const { return step + turns_.stride * turns; }
  Value key(Value step) const {
    return work_.steps.at(step).first + wave_.thread() % plan_.spec.config.tile[1];
  }

  Value entry(Value step, bool early) const {
    const Sequence& sequence = work_.job.sequence;
    const Value own = max(min(key(step), work_.steps.end - 1), 0);
    const Value index = a_.page_size.quotient(min(own, max(sequence.keys.length - 1, 0)));
    return early ? read_past_caches(a_[Role::Table], {sequence.index, index})
                 : table_entry(a_, sequence, index);
  }

  // The keys that this launch writes are not read from the cache.
  Slot slot_at(Value step, Value entry) const {
    const Sequence& sequence = work_.job.sequence;
    Slot slot = slot_of(a_, page_named(a_, entry), key(step));
    slot.exists = slot.exists & (key(step) < work_.steps.end);
    if (plan_.spec.config.appends)
      slot.exists = slot.exists &
                    b_.op(Opcode::CmpUle, {sequence.queries.length, key(step) - sequence.shift()});
    return slot;
  }

  // Offsets count pieces of 16 bytes, so that one word holds them.
  void locate(Value of_step, Value entry) {
    const Slot slot = slot_at(of_step, entry);
    located_ = of_step;
    scales_.fetch(slot);
    shown_.push_back(convert(b_.op(Opcode::Ballot, {slot.exists}), mask_type()));
    for (const size_t side : {0, 1}) {
      const auto step = [&](int axis) {
        return convert(a_[kCached.at(side)].step(axis) >> 4, DType::I32);
      };
      offsets_.at(side) = select(slot.exists, slot.page * step(0) + slot.row * step(2),
                                 plan_.ring() || plan_.spec.config.appends ? kNoRow : 0);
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

  // Under balance=tokens a wave has few turns, and copies of nothing would be much of its time.
  void fetch(size_t side, Value stage) {
    if (plan_.ring() && plan_.spec.config.balance == Balance::Tokens)
      b_.when(located_ < work_.steps.count, [&] { fetch_rows(side, stage); });
    else
      fetch_rows(side, stage);
    if (plan_.ring()) b_.op(Opcode::CopyAsyncCommit);
  }

  void fetch_rows(size_t side, Value stage) {
    const Channel& channel = plan_.channels[side];
    const TensorView& view = a_[kCached.at(side)];
    const Layout& layout = channel.copy;
    const Point own = wave_.origin(layout);
    const int size = bytes(view.dtype()), dim = plan_.spec.dims.at(side);
    const Value start = view.pointer({{}, work_.job.kv_head, {}, own[1]});
    // What is read for a row that does not exist. Another wave may be writing the first slot.
    const auto address = [&](Value p) { return b_.op(Opcode::Address, {p}, {}, DType::I64); };
    const Value spare =
        !plan_.ring() && plan_.spec.config.appends
            ? address(advance(a_[kNew.at(side)].base, own[1] * size)) - address(start)
            : Value();
    std::map<int, std::pair<Value, Value>> rows;  // a pointer, and whether the row exists
    const Digits lines = layout.collapsed(1).slots();
    for (int line = 0; line < count(lines); ++line) {
      const int row = place(lines, line)[0];
      const Value offset = b_.op(Opcode::Shuffle, {offsets_.at(side), own[0] + row});
      const Value exists = equal(offset, kNoRow) ^ 1;
      const Value moved = b_.op(Opcode::Zext, {offset}, {}, DType::I64) * kChunkBytes;
      rows[row] = {advance(start, spare ? select(exists, moved, spare) : moved), exists};
    }
    if (plan_.ring()) {
      const auto locate = [&](const Point&, Coord slot) {
        const auto& [pointer, exists] = rows.at(slot[0]);
        return Place{pointer, b_.integer(int64_t{slot[1]} * size),
                     dim == layout.shape()[1] ? exists : exists & (own[1] < dim - slot[1])};
      };
      const SharedTile to = buffer(side, stage);
      start_copy({wave_}, channel, {view.dtype(), layout.shape(), view.form, locate}, to);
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
  Turns turns_;
  TokenScales& scales_;
  Builder& b_ = wave_.builder();
  const Arguments& a_ = work_.a;
  Value lds_, stage_;
  Value located_;               // the step of offsets_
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
        a_(b, spec_, {}, false),
        join_(wave_, spec_, a_, lds_, plan.wave_bytes) {}

  void build() {
    join_.start();
    const auto prepare = [&] {
      if (spec_.config.appends) new_.emplace(all_, spec_, a_, join_.results());
    };
    if (spec_.config.balance == Balance::Tokens)
      return for_own_token(a_, spec_, prepare, [&](const TokenJob& own) {
        return run(own.job, own.turns, own.spread, own.guess);
      });
    prepare();
    wait_for_earlier_kernels(b_);
    for_each_job(a_, spec_.config, Side::Queries, 1, {}, [&](const Job& job) {
      const Value first = job.partial ? (job.partial ^ 1) | equal(job.slot, job.first_slot)
                                      : b_.integer(1, DType::I1);
      run(job, {wave_.wave(), b_.integer(spec_.config.slices), first},
          {.counter = job.partial ? job.first_slot / 2 : Value()}, {});
    });
  }

 private:
  // Gives whether the guess was wrong, in which case nothing has been written.
  Value run(const Job& job, const Turns& turns, const Spread& spread, const Guess& guess) {
    const bool early = !guess.words.empty();
    const Assignment work(spec_, a_, job);
    TokenScales scales(wave_, work, scores_.c(), output_);
    Fetcher fetcher(wave_, plan_, work, turns, scales,
                    advance(lds_, wave_.wave() * plan_.wave_bytes), early);
    std::vector<Value> before = guess.words, after;
    if (early) {
      before.insert(before.end(), fetcher.entries().begin(), fetcher.entries().end());
      if (b_.target()->has(Feature::EarlyLaunch)) {
        fetcher.prefetch(spec_.config.ahead);
        if (new_) new_->prefetch(work, guess.position);
      }
      wait_for_earlier_kernels(b_);
      after = guess.read_again();
      for (const Value entry : fetcher.first_entries(true)) after.push_back(entry);
    }
    const Layout layout = scores_.a_in_registers();
    Operand queries;
    if (new_)
      new_->load(work, guess.position);
    else
      queries = load(wave_, window_of(a_, job.sequence, work.queries, wave_, layout), layout);
    // This keeps ptxas from moving those loads behind the copies.
    if (spread.works && plan_.ring()) b_.op(ir::opcode("sync_wave"));
    fetcher.start();

    Value wrong = early ? guess.unusual : b_.integer(0, DType::I1);
    for (size_t i = 0; i < after.size(); ++i) wrong = wrong | (equal(before[i], after[i]) ^ 1);
    const Masks masks(wave_, work, false);
    // A wave that guessed right writes the right bits, whatever the others did.
    if (early) wrong = any_lane(wrong);
    if (new_) new_->change(work, masks.logits(), turns.appends & (wrong ^ 1));
    if (early)
      wrong = in_any_wave(wrong);
    else if (new_)
      b_.op(Opcode::SyncLds);

    const auto rest = [&] {
      if (new_) queries = load(wave_, new_->queries(), layout);
      masks.prepare(queries);
      join_.run(work, spread, new_ ? new_->part() : Value(),
                [&] { return attend(work, turns, masks, queries, fetcher, scales); });
    };
    if (spread.works)
      b_.branch(spread.works & (wrong ^ 1), {}, rest, [&] { fetcher.finish(); });
    else
      rest();
    return wrong;
  }

  // With a single barrier, since it is done once.
  Value in_any_wave(Value condition) const {
    const Value words = b_.allocate_lds(int64_t{4} * spec_.config.slices);
    const Value lane = b_.op(Opcode::LaneId);
    b_.when(equal(lane, 0), [&] {
      b_.op(Opcode::Store, {advance(words, wave_.wave() * 4), convert(condition, DType::I32)},
            {0, 4});
    });
    b_.op(Opcode::SyncLds);
    const Value own = advance(words, min(lane, spec_.config.slices - 1) * 4);
    return any_lane(b_.op(Opcode::Load, {own}, {0, 4}, DType::I32) > 0);
  }

  DecodeJoin::Result attend(const Assignment& work, const Turns& turns, const Masks& masks,
                            const Operand& queries, Fetcher& fetcher, TokenScales& scales) {
    const DType narrow = output_.atom().input;
    OnlineSoftmax softmax(wave_, scores_.c(), masks.logits().unit(), narrow, false);
    softmax.start();
    Tile out = output_.zeros();
    const Carried carried =
        fetcher.carried() + scales.carried() + softmax.carried() + out.carried();
    b_.loop(turns.first, work.steps.count, turns.stride, carried, [&](Value step) {
      const Tile scores = scores_(queries, fetcher.keys());
      fetcher.refill_keys(step);
      const Tile wide =
          softmax.add(masks.apply(scales.of_keys(scores), step, fetcher.gaps()), &out);
      const Tile weights =
          as_operand(wave_, scales.of_values(wide, out), narrow, output_.a_in_registers());
      out = output_(weights, fetcher.values(), out);
      fetcher.refill_values();
    });

    const OnlineSoftmax::Totals totals = softmax.finish(nullptr, true);
    fetcher.finish();
    const Tile result = normalized(work, totals.factor, scales.finish(out));
    return {result, totals, scores_.c()};
  }

  Builder& b_;
  const DecodePlan& plan_;
  const Spec& spec_;
  Team wave_, all_{b_, b_.definition().block_size};
  Mma scores_, output_;
  Value lds_;
  Arguments a_;
  DecodeJoin join_;
  std::optional<NewTokens> new_;
};

}  // namespace

int decode_lds(const Spec& spec, const Target& target) {
  return DecodePlan(spec, target).lds_bytes;
}

std::string decode_obstacle(const Spec& spec, const Target& target) {
  if (target.has(Feature::Wmma)) return "its atoms leave no registers for the keys";
  if (spec.invariant) return "it is not batch-invariant";
  if (spec.has(Role::Bias)) return "it takes no bias";
  if (spec.dtype() == DType::F32 && std::ranges::max(spec.dims) > 128)
    return "in float32 it needs head sizes up to 128";
  for (const Role role : {Role::K, Role::V, Role::NewK, Role::NewV})
    if (const RoleForm& form = spec.tensors[role];
        form.present && form.memory.width * bytes(form.dtype) < kChunkBytes)
      return "it needs rows in aligned pieces of 16 bytes";
  for (const int dim : spec.dims)
    if (dim > 256 || (spec.config.pipeline.engine == CopyEngine::Registers && dim % 32 != 0))
      return "it needs head sizes up to 256, and multiples of 32 with copy=registers";
  return "";
}

Pass decode_pass(const Spec& spec, const Target& target) {
  check_lds(decode_lds(spec, target), target);
  return {Side::Queries, 1, spec.config.slices * target.wave_size, {}};
}

ir::KernelDef build_decode(const Spec& spec, const Target& target) {
  const DecodePlan plan(spec, target);
  check_lds(plan.lds_bytes, target);
  Builder b(kernel_name("attention_decode", spec), &target);
  b.definition().block_size = spec.config.slices * target.wave_size;
  b.definition().min_waves = spec.config.min_waves;
  b.definition().cluster_size = spec.config.pipeline.cluster;
  DecodeKernel(b, plan).build();
  // Workgroups that start early go wherever there is room, and would leave other units empty. So a
  // unit has room for no more than its share.
  // With min_waves=1 that is one.
  const int share = spec.config.min_waves == 1 ? 1 : decode_workgroups(spec.config);
  if (target.has(Feature::EarlyLaunch))
    b.allocate_lds(std::max(target.lds_bytes / (share + 1) - b.lds_mark(), 0) + 16);
  return std::move(b).finish();
}

}  // namespace rocke::attention
