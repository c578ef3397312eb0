#include "lang/survey.h"

#include <algorithm>

#include "kernels/common/checks.h"
#include "lang/accesses.h"
#include "lang/look_ahead.h"
#include "lang/products.h"
#include "lang/windows.h"
#include "support/error.h"
#include "support/numbers.h"
#include "tile/copy_engines.h"

namespace rocke::lang {
namespace {

using tile::CopyEngine;
using tile::Schedule;

constexpr int kAsynchronousRows = 64;  // of four waves
// What tiles may take of the 256 registers that a wave has if two share a SIMD, with MFMA.
constexpr int kTileRegisters = 208;
constexpr int kBytesInFlight = 32 << 10;  // that a compute unit of AMD's can be loading

// `thread_id() == 0`, `op.fence` and `op.sleep` mean the same with any number of waves.
bool suits_any_waves(const Node& node) {
  if (node.kind == Syntax::Attribute) return node.text == "fence" || node.text == "sleep";
  return node.kind == Syntax::Binary && node.text == "==" && node[0].kind == Syntax::Call &&
         node[0][0].text == "thread_id" && node[1].kind == Syntax::Integer && node[1].number == 0;
}

bool mentions(const Node& node, std::span<const std::string_view> names) {
  if (suits_any_waves(node)) return false;
  return ((node.kind == Syntax::Builtin || node.kind == Syntax::Attribute ||
           node.kind == Syntax::Keyword) &&
          std::ranges::count(names, node.text) > 0) ||
         std::ranges::any_of(node.children, [&](const Node& n) { return mentions(n, names); });
}

// The most bytes that the threads together carry through one loop.
int64_t carried_bytes(const ir::KernelDef& kernel, const Context& context) {
  int64_t most = 0;
  walk(kernel.body, [&](const ir::Op& op) {
    int64_t bits = 0;
    for (const ir::ValueId result : op.results)
      if (context.carried_tiles.contains(result)) bits += kernel.types[result].bits();
    most = std::max(most, bits / 8 * context.thread_count());
  });
  return most;
}

// The 32-bit words that a round's products and loads keep in registers, in all threads together.
int64_t live_words(const Context& context, const Loop& loop) {
  int64_t total = 0;
  for (const LoopProduct& product : loop.products) {
    // One that adds to nothing is taken to be added to sums of its size later.
    const bool added_later = !product.accumulates && &product == &loop.products.back();
    total += int64_t{product.shape[0]} * product.shape[1] * (added_later ? 8 : 4);
    for (const size_t side : {0, 1})
      if (!product.operands[side].invariant.empty())
        total += int64_t{product.shape[side]} * product.depth * bytes(product.dtype);
  }
  for (const LoopLoad& load : loop.loads)
    if (!loop.products.empty())
      total += int64_t{load.piece.shape[0]} * load.piece.shape[1] *
               bytes(context.tensors[load.piece.view.tensor].form.dtype);
  return total / 4;
}

// Whether it adds the product of two of its loop's loads to its sums, as a GEMM does.
bool sums_loads(const LoopProduct& product) {
  return product.accumulates && product.in_every_round && product.operands[0].load >= 0 &&
         product.operands[1].load >= 0;
}

// Each of a product's waves keeps its share of the sums, and wants as many registers again for
// operands. Other tiles are spread thinly, so that many loads are in flight.
int waves_for(const ir::KernelDef& kernel, const Context& context) {
  const Target& target = context.target();
  int64_t largest = 0;
  int rows = 0;
  for (const LoopProduct& product : context.products) {
    largest = std::max(largest, int64_t{product.shape[0]} * product.shape[1]);
    if (can_run_asynchronously(target, product, 4)) rows = std::gcd(rows, product.shape[0]);
  }
  const int64_t sums = std::max(largest, carried_bytes(kernel, context) / 4);
  if (const int groups = rows / kAsynchronousRows; groups > 0) {
    // Sums that one group cannot hold are divided by their columns.
    const bool crowded = sums > kTileRegisters * 4 * target.wave_size;
    return 4 * (groups % 2 == 0 ? 2 : groups % 3 == 0 ? 3 : crowded ? 2 : 1);
  }
  int waves = 4;
  if (largest > 0) {
    const int most = target.has(Feature::Wmma) ? 16 : 8;
    // Ping-pong needs eight waves, and is worth smaller shares.
    const int64_t each =
        target.has(Feature::Wmma)                                                        ? 129
        : target.has(Feature::Mfma) && std::ranges::all_of(context.products, sums_loads) ? 64
                                                                                         : 96;
    while (waves < most && sums >= each * waves * target.wave_size) waves *= 2;
    // With WMMA a wave has 256 registers however few waves there are, and no loads into LDS.
    for (const Loop& loop : context.loops)
      while (target.has(Feature::Wmma) && waves < most &&
             live_words(context, loop) >=
                 int64_t{waves == 4 ? 160 : kTileRegisters} * waves * target.wave_size)
        waves *= 2;
    return waves;
  }
  for (const Context::Site& site : context.sites)
    largest = std::max(largest, int64_t{site.used.shape()[0]} * site.used.shape()[1]);
  while (waves * target.wave_size < kMaxBlockSize &&
         largest > int64_t{32} * waves * target.wave_size)
    waves *= 2;
  return waves;
}

class LoopPlanner {
 public:
  LoopPlanner(const Context& context, const Loop& loop, const Inferences& plan)
      : context_(context),
        target_(context.target()),
        loop_(loop),
        waves_(plan.waves[0] * std::max(plan.waves[1], 1)),
        asked_(plan.stages),
        scheduled_(plan.effort >= Effort::Scheduled),
        alternating_(plan.effort >= Effort::Alternating),
        skewing_(plan.effort == Effort::Skewed) {
    for (const LoopProduct& product : loop.products) {
      staging_.asynchronous |=
          plan.waves[1] <= 1 && can_run_asynchronously(target_, product, waves_);
      staging_.chained |= product.operands[0].load < 0;
    }
    const LoopProduct& last = loop.products.back();
    staging_.products = loop.products.size();
    staging_.accumulates = last.accumulates && last.operands[1].load >= 0 &&
                           (last.operands[0].load >= 0 || (staging_.products > 1)) &&
                           !(is_fp8(last.dtype) && target_.has(Feature::ShortFp8Sums));
  }

  // `movable` is by load. `specialized` is the kernel's pipeline of that schedule so far, if any.
  std::optional<Staging> plan(const std::vector<bool>& movable, bool may_specialize,
                              const Staging* specialized) {
    for (size_t i = 0; i < movable.size(); ++i)
      if (movable[i] && is_worth_staging(loop_.loads[i]) && staging_.loads.size() < 8)
        staging_.loads.emplace(i, loop_.loads[i]).first->second.result.reset();
    if (staging_.loads.empty()) return std::nullopt;
    int taken = loop_.lds_before + reserve_operands();
    choose_schedule(may_specialize);
    find_read_both_ways();
    tile::PipelineOptions& options = staging_.options;
    if (skewing_ && options.schedule == Schedule::Specialized) staging_.late = late_load();
    if (specialized && options.schedule == Schedule::Specialized && is_like(*specialized)) {
      options = specialized->options;
      staging_.accumulates = specialized->accumulates;
      return staging_;
    }
    if (specialized) {
      choose_schedule(false);
      staging_.late.reset();
      taken += specialized->options.stages * bytes_of(*specialized);
    }
    const int room = (target_.lds_bytes - taken) / bytes_of(staging_);
    if (asked_ > room)
      fail(
          "{}: with {} stages of this loop's loads the kernel needs {} bytes of LDS; {} has {}. "
          "Use fewer stages or smaller tiles.",
          loop_.where, asked_, taken + asked_ * bytes_of(staging_), target_.name,
          target_.lds_bytes);
    options.stages = asked_ > 0 ? asked_ : std::min(usual_stages(room, taken), room);
    // A round that does nothing but multiply has nothing for another group's products to hide.
    options.alternate = alternating_ && options.schedule == Schedule::Specialized && waves_ > 4 &&
                        options.stages > 1 && (staging_.chained || !staging_.accumulates) &&
                        can_alternate();
    // With one buffer, no round can run on into the next.
    staging_.accumulates &= options.stages > 1 || !staging_.chained;
    return options.stages > 0 ? std::optional(staging_) : std::nullopt;
  }

  // Whether the plan leaves registers and LDS for a second workgroup beside this one.
  bool leaves_room() const {
    return tile_registers() <= kTileRegisters &&
           2 * (loop_.lds_before + staging_.options.stages * bytes_of(staging_)) <=
               target_.lds_bytes;
  }

  // What the plan does, and why it leaves loads where they are.
  std::string remark(const std::vector<bool>& movable,
                     const std::optional<Staging>& staging) const {
    std::string text = loop_.where + ": not staged.";
    if (staging) {
      const tile::PipelineOptions& options = staging->options;
      text = format(
          "{}: {} of {} loads are staged, with stages={} schedule={} copy={}{}{}.", loop_.where,
          staging->loads.size(), movable.size(), options.stages,
          std::array{"lockstep", "pingpong", "specialized"}[static_cast<int>(options.schedule)],
          std::array{"registers", "direct", "tma", "elements",
                     "async"}[static_cast<int>(options.engine)],
          options.alternate ? " alternate=yes" : "", staging->late ? ", skewed" : "");
    } else if (movable.empty()) {
      text += " It has no load that every round makes.";
    } else if (!staging_.loads.empty()) {
      text += format(" One round's tiles take {} bytes, for which LDS has no room.",
                     bytes_of(staging_));
    }
    for (size_t i = 0; i < movable.size(); ++i) {
      if (staging_.loads.contains(i)) continue;
      const LoopLoad& load = loop_.loads[i];
      const size_t tensor = load.piece.view.tensor;
      text += format(" The {}x{} tile of {} {}.", load.piece.shape[0], load.piece.shape[1],
                     context_.name_of(tensor),
                     context_.is_written(tensor) ? "may change, since the kernel writes that tensor"
                     : !movable[i]               ? "cannot be read a round ahead"
                     : !load.may_stage ? "is a vector, or has a layout or a cache hint"
                                       : "has no multiple of 8 rows of a multiple of 32 bytes");
    }
    return text;
  }

 private:
  int element_bytes(const LoopLoad& load) const {
    return bytes(context_.tensors[load.piece.view.tensor].form.dtype);
  }

  int bytes_of(const Staging& staging) const {
    int total = 0;
    for (const auto& [index, load] : staging.loads) {
      const bool halved = staging.options.schedule == Schedule::PingPong &&
                          staging.phases.empty() && index == staging.loads.begin()->first;
      const int parts = halved ? 2 : 1;
      Shape shape = {load.piece.shape[0] / parts, load.piece.shape[1]};
      if (staging.options.engine == CopyEngine::Direct)
        shape = direct_shape(load, shape).value_or(shape);
      total += parts * round_up(shape[0] * shape[1] * element_bytes(load),
                                staging.asynchronous ? 1024 : 16);
    }
    return total;
  }

  std::optional<Shape> direct_shape(const LoopLoad& load, Shape shape) const {
    const DType dtype = storage_type(context_.tensors[load.piece.view.tensor].form.dtype);
    return tile::direct_shape(target_, {shape, dtype, load.form}, waves_ * target_.wave_size);
  }

  size_t place_of(int load) const {
    return std::distance(staging_.loads.begin(), staging_.loads.find(load));
  }

  void find_read_both_ways() {
    // Such reads take more registers than a GPU with WMMA may have to spare.
    if (!target_.has(Feature::Amdgpu) || (target_.has(Feature::Wmma) && tile_registers() > 128))
      return;
    std::set<std::pair<int, bool>> seen;
    for (const LoopProduct& product : loop_.products)
      for (const LoopProduct::Operand& operand : product.operands)
        if (staging_.loads.contains(operand.load)) seen.emplace(operand.load, operand.k_first);
    for (const auto& [load, k_first] : seen)
      if (k_first && seen.contains({load, false})) staging_.read_both_ways.insert(place_of(load));
  }

  // Thinner tiles, such as scales, are fetched ahead into registers instead.
  bool is_worth_staging(const LoopLoad& load) const {
    const int row_bytes = load.piece.shape[load.form.inner] * element_bytes(load);
    const int rows = load.piece.shape[1 - load.form.inner];
    return load.may_stage && row_bytes % 32 == 0 && rows % 8 == 0 && element_bytes(load) <= 4;
  }

  int registers_for(int elements, DType dtype) const {
    return elements * bytes(dtype) / (4 * waves_ * target_.wave_size);
  }

  // What asynchronous products leave of a thread's registers, if all their tiles are live at once.
  int spare_registers() const {
    constexpr int kForAddressesAndRows = 32;
    const int threads = waves_ * target_.wave_size;
    int spare = (waves_ > 4 ? tile::register_shares(threads, CopyEngine::Tma).team
                            : target_.max_registers) -
                kForAddressesAndRows;
    for (const LoopProduct& product : loop_.products) {
      spare -= registers_for(product.shape[0] * product.shape[1], DType::F32);
      if (product.operands[0].load < 0 && product.operands[0].invariant.empty())
        spare -= registers_for(product.shape[0] * product.depth, product.dtype);
    }
    return spare;
  }

  // Of a thread. Loads into LDS take none.
  int tile_registers() const {
    const int direct = staging_.options.engine == CopyEngine::Direct ? staged_bytes() : 0;
    return static_cast<int>(live_words(context_, loop_) - direct / 4) /
           (waves_ * target_.wave_size);
  }

  int staged_bytes() const {
    int total = 0;
    for (const auto& [index, load] : staging_.loads)
      total += load.piece.shape[0] * load.piece.shape[1] * element_bytes(load);
    return total;
  }

  // The bytes of LDS that operands need beside the stages.
  int reserve_operands() {
    int resident = 0, passing = 0;
    for (const LoopProduct& product : loop_.products) {
      for (const size_t side : {0, 1}) {
        const LoopProduct::Operand& operand = product.operands[side];
        if (staging_.loads.contains(operand.load) || !staging_.asynchronous ||
            !can_run_asynchronously(target_, product, waves_))
          continue;
        const int size = round_up(product.shape[side] * product.depth * bytes(product.dtype), 1024);
        if (operand.invariant.empty())
          passing = std::max(passing, side == 1 ? size : 0);
        else if (staging_.resident.emplace(operand.invariant, operand.k_first).second)
          resident += size;
      }
    }
    // Barriers and reductions take a little, and a second attempt leaves room for anything.
    return resident + passing + (staging_.asynchronous ? 1024 : 0) +
           (scheduled_ || asked_ > 0 ? 0 : 8192);
  }

  bool by_tma(const LoopLoad& load) const {
    return !load.gathered && fits_tma(context_, load.piece.view) &&
           load.piece.origin[load.form.inner].multiple * element_bytes(load) >= tile::kChunkBytes &&
           load.piece.shape[1 - load.form.inner] <= 256;
  }

  // One product of two loads, as ping-pong can take it in halves.
  bool is_gemm() const {
    const LoopProduct& product = loop_.products[0];
    const auto first = staging_.loads.begin(), second = std::next(first);
    return loop_.products.size() == 1 && product.accumulates && staging_.loads.size() == 2 &&
           std::cmp_equal(first->first, product.operands[0].load) &&
           std::cmp_equal(second->first, product.operands[1].load) &&
           !product.operands[0].k_first && product.shape[0] % 64 == 0;
  }

  // If each product of the loop can be a turn of ping-pong: the first that reads each load.
  std::vector<int> phases_of_products() const {
    const int count = static_cast<int>(loop_.products.size());
    if (count > 2 || !std::ranges::all_of(loop_.products, sums_loads)) return {};
    std::vector<int> phases(staging_.loads.size(), -1);
    for (int phase = count - 1; phase >= 0; --phase) {
      for (const LoopProduct::Operand& operand : loop_.products[phase].operands) {
        if (!staging_.loads.contains(operand.load)) return {};
        phases[place_of(operand.load)] = phase;
      }
    }
    if (std::ranges::min(phases) < 0 || std::ranges::max(phases) + 1 < count) return {};
    return phases;
  }

  // A whole step in one turn takes half the barriers, but more registers and LDS. Where a second
  // workgroup fits beside one that takes halves, that is worth more, unless the steps are short.
  bool takes_one_turn() const {
    const LoopProduct& product = loop_.products[0];
    const int step = bytes_of(staging_), stages = asked_ > 0 ? asked_ : ping_pong_stages();
    const int sums = registers_for(product.shape[0] * product.shape[1], DType::F32);
    // On a grid of 2x4 waves, each reads about three eighths of a step.
    const int operands = 3 * registers_for(step, DType::I8);
    return stages >= std::min(ping_pong_stages(), 3) &&
           loop_.lds_before + stages * step <= target_.lds_bytes &&
           tile_registers() + operands <= kTileRegisters &&
           (sums > 32 || step < kBytesInFlight || !is_gemm() ||
            staging_.loads.begin()->second.gathered);
  }

  void choose_ping_pong() {
    staging_.phases = phases_of_products();
    if (loop_.products.size() == 1 && !staging_.phases.empty() && !takes_one_turn())
      staging_.phases.clear();
    if (is_gemm() || !staging_.phases.empty()) staging_.options.schedule = Schedule::PingPong;
  }

  void choose_schedule(bool may_specialize) {
    const auto all = [&](const auto& test) {
      return std::ranges::all_of(staging_.loads, [&](const auto& e) { return test(e.second); });
    };
    tile::PipelineOptions& options = staging_.options = {};
    if (target_.has(Feature::Ptx)) options.engine = CopyEngine::Async;
    // A store to LDS waits for all loads into it, so one load through registers takes all that way.
    if (target_.has(Feature::DirectToLds16) &&
        all([&](const LoopLoad& load) { return direct_shape(load, load.piece.shape).has_value(); }))
      options.engine = CopyEngine::Direct;
    if (options.engine == CopyEngine::Direct &&
        loop_.lds_before + std::max(asked_, 2) * bytes_of(staging_) > target_.lds_bytes)
      options.engine = CopyEngine::Registers;
    if (!scheduled_) return;
    const auto has_whole_atoms = [&](const LoopProduct& product) {
      const std::array sizes = {product.shape[0], product.shape[1], product.depth};
      return whole_atoms(context_, product.dtype, sizes) == sizes;
    };
    if (target_.has(Feature::Mfma) && waves_ == 8 && !context_.has_pipeline &&
        std::ranges::all_of(loop_.products, has_whole_atoms))
      choose_ping_pong();
    if (staging_.asynchronous && all([&](const LoopLoad& load) { return by_tma(load); }))
      options.engine = CopyEngine::Tma;
    // One group of waves hides nothing from itself. It does better beside a second workgroup, for
    // which waves that only copy would leave no registers.
    if (!staging_.asynchronous || !may_specialize || waves_ < 8 || waves_ > 16 ||
        !all([](const LoopLoad& load) { return !load.gathered; }))
      return;
    options.schedule = Schedule::Specialized;
  }

  bool can_alternate() const {
    return loop_.products.front().in_every_round && loop_.products.back().in_every_round;
  }

  // The place among the staged loads of the last product's b, if that product can be put off.
  std::optional<size_t> late_load() const {
    const LoopProduct& last = loop_.products.back();
    const auto found = staging_.loads.find(last.operands[1].load);
    if (!can_alternate() || !staging_.accumulates || found == staging_.loads.end() ||
        last.operands[0].load >= 0 || !last.operands[0].invariant.empty() ||
        staging_.loads.size() < 2 || spare_registers() < 0)
      return std::nullopt;
    for (const LoopProduct& product : loop_.products)
      for (const LoopProduct::Operand& operand : product.operands)
        if (&product != &last && operand.load == last.operands[1].load) return std::nullopt;
    return std::distance(staging_.loads.begin(), found);
  }

  bool is_like(const Staging& other) const {
    const auto traits = [&](const auto& entry) {
      const LoopLoad& load = entry.second;
      return std::tuple(load.piece.shape, load.form,
                        context_.tensors[load.piece.view.tensor].form.dtype);
    };
    // A group that waited for a buffer in its turn could keep the other from freeing that buffer.
    const bool same_turns = can_alternate() && staging_.chained == other.chained &&
                            staging_.accumulates == other.accumulates;
    return staging_.options.engine == other.options.engine && staging_.late == other.late &&
           (!other.options.alternate || same_turns) &&
           std::ranges::equal(staging_.loads, other.loads, {}, traits, traits);
  }

  // With one phase, a half of the waves still reads a buffer when the other half fills the next.
  int ping_pong_stages() const {
    const bool direct = staging_.options.engine == CopyEngine::Direct;
    if (staging_.phases.empty() || std::ranges::max(staging_.phases) > 0) return direct ? 2 : 1;
    return 2 + (direct ? std::min(ceil_div(kBytesInFlight, bytes_of(staging_)), 3) : 0);
  }

  // `room` is how many would fit.
  int usual_stages(int room, int taken) const {
    // A workgroup with all the registers has the compute unit to itself, but for a stage's room.
    if (staging_.options.schedule == Schedule::Specialized) return std::clamp(room - 1, 4, 8);
    // A second workgroup on the compute unit hides more than a further stage does.
    if (target_.has(Feature::Ptx))
      return waves_ > 4 ? 4
                        : std::clamp((target_.lds_bytes / 2 - taken) / bytes_of(staging_), 2, 4);
    if (staging_.options.schedule == Schedule::PingPong) return ping_pong_stages();
    if (staging_.options.engine == CopyEngine::Direct) return 2;
    // Tiles wait in registers anyway, so a second buffer is not worth a second workgroup's LDS.
    if (waves_ < 8) return room < 4 ? 1 : 2;
    return target_.has(Feature::Wmma) && room < 3 ? 1 : 2;
  }

  const Context& context_;
  const Target& target_;
  const Loop& loop_;
  int waves_, asked_;
  bool scheduled_, alternating_, skewing_;
  Staging staging_;
};

// Whether all threads take all of the author's loops and branches alike.
bool is_convergent(const ir::KernelDef& kernel, const Accesses& accesses, const ir::Op* inner) {
  bool convergent = true;
  walk(kernel.body, [&](const ir::Op& op) {
    if (accesses.is_divergent(op) && holds(op, [&](const ir::Op& each) { return &each == inner; }))
      convergent = false;
  });
  return convergent;
}

}  // namespace

bool names_threads(const Program& program) {
  constexpr auto kNames = std::to_array<std::string_view>(
      {"thread_id", "lane_id", "wave_id", "thread_count", "op", "layout", "relayout", "registers",
       "from_registers", "atom", "pipeline"});
  return std::ranges::any_of(program.functions,
                             [&](const Program::Function& f) { return mentions(f.node, kNames); });
}

std::vector<Inferences> plans_from_survey(const Context& context) {
  // All that the author's own pipelines multiply is built already.
  if (context.has_pipeline && !context.skipped_products) return {};
  ir::KernelDef kernel = context.builder.snapshot();
  Inferences plain = context.inferences;
  if (!context.waves_met && !context.names_threads)
    plain.waves[0] = std::max(plain.waves[0], waves_for(kernel, context));
  if (context.products.empty() && plain.waves == context.inferences.waves) return {};
  plain.effort = Effort::AsWritten;
  plain.layouts = {};
  if (context.products.empty() || plain.stages == 0) return {plain};

  const Accesses accesses(kernel, context);
  LookAhead ahead(kernel, context);
  std::vector<std::pair<const Loop*, std::vector<bool>>> loops;
  for (const Loop& loop : context.loops) {
    if (loop.products.empty() || loop.in_pipeline || loop.key.producing) continue;
    if (loop.has_inner_products || !is_convergent(kernel, accesses, &ahead.op_of(loop))) {
      plain.remarks.push_back(format("{}: not staged, since {}.", loop.where,
                                     loop.has_inner_products ? "a loop inside it has products too"
                                                             : "it depends on the thread or wave"));
      continue;
    }
    std::vector<bool> movable = ahead.computable_loads(loop);
    for (size_t i = 0; i < movable.size(); ++i)
      for (size_t j = 0; j < loop.loads[i].types.size(); ++j)
        if (accesses.uniformity().of(loop.loads[i].values[j]) != Varies::Never) movable[i] = false;
    loops.emplace_back(&loop, std::move(movable));
  }
  std::vector<Inferences> plans = {plain};
  for (const auto& [loop, movable] : loops)
    plans[0].remarks.push_back(loop->where + ": not staged.");
  for (const Effort effort :
       {Effort::Skewed, Effort::Alternating, Effort::Scheduled, Effort::Lockstep}) {
    Inferences plan = plain;
    plan.effort = effort;
    const Staging* specialized = nullptr;
    for (const auto& [loop, movable] : loops) {
      LoopPlanner planner(context, *loop, plan);
      const auto staging = planner.plan(movable, !context.has_pipeline, specialized);
      plan.remarks.push_back(planner.remark(movable, staging));
      if (!staging) continue;
      // With no occupancy, LLVM keeps sums in AGPRs and moves them out for all other work.
      if (context.target().has(Feature::Agprs) && plain.min_waves == 0 && plan.min_waves != 1)
        plan.min_waves = planner.leaves_room() ? 2 : 1;
      const Staging& kept = plan.stagings[loop->key] = *staging;
      if (kept.options.schedule == Schedule::Specialized && !specialized) specialized = &kept;
    }
    if (effort <= Effort::Scheduled ||
        (specialized && (effort == Effort::Skewed ? specialized->late.has_value()
                                                  : specialized->options.alternate)))
      plans.insert(plans.begin() + 1, std::move(plan));
  }
  // An author who asks for stages gets them, or the reason why not.
  if (plain.stages > 0 && !plans.back().stagings.empty()) plans.erase(plans.begin());
  return plans;
}

}  // namespace rocke::lang
