// Matrix products, and the pipelines that feed them.
#include <algorithm>
#include <utility>

#include "kernels/settings.h"
#include "lang/operators.h"
#include "lang/tensors.h"
#include "lang/verbs.h"
#include "support/error.h"
#include "tile/mma.h"

namespace rocke::lang {
namespace {

using tile::MmaLayouts;
using tile::Schedule;

const Atom& to_atom(const Context& context, const Object& sizes, DType input) {
  const Objects mnk = items_of(sizes);
  if (mnk.size() != 3) fail("an atom is (m, n, k).");
  const auto size = [&](size_t i) { return to_count(mnk[i], "an atom's size", 1, 256); };
  return find_atom(context.target(), input, size(0), size(1), size(2));
}

// The best way to cover a block: the asynchronous atom if it can run, then the deepest of the small
// ones, on the squarest grid of waves. If `by_rows`, waves keep whole rows where they can.
MmaLayouts cover(Context& context, DType input, Shape block, int k, const Object& atom,
                 bool asynchronous, bool by_rows) {
  const int threads = context.team().threads();
  const Shape waves = context.lessons.waves;
  std::optional<MmaLayouts> best;
  std::array<int, 4> best_score{};
  std::string sizes;
  for (const Atom* each :
       atom.is_none() ? atoms_of(context.target()) : std::vector{&to_atom(context, atom, input)}) {
    if (each->input != input || (each->asynchronous && !asynchronous)) continue;
    if (sizes.empty()) sizes = format("{}x{}x{}", each->m, each->n, each->k);
    const int groups = threads % each->threads == 0 ? threads / each->threads : 0;
    for (int rows = 1; rows <= groups; ++rows) {
      const int columns = groups / rows;
      if (groups % rows != 0 || (waves[1] != 0 && columns != waves[1]) ||
          block[0] % (rows * each->m) != 0 || block[1] % (columns * each->n) != 0 ||
          k % each->k != 0 || (each->asynchronous && columns > 1))
        continue;
      const std::array score = {each->asynchronous ? each->n : 0,
                                by_rows ? rows : -(block[0] / rows + block[1] / columns), -each->m,
                                each->k};
      if (best && score <= best_score) continue;
      best.emplace(*each, block, k, Shape{rows, columns});
      best_score = score;
    }
  }
  if (best) return *best;
  if (sizes.empty())
    fail<TypeError>(
        "{} has no matrix instruction for {} here. Convert the operands to f16 or bf16.",
        context.target().name, name(input));
  fail(
      "a {}x{}x{} product does not divide among {} waves and atoms of {} on {}. Use a larger tile, "
      "or other waves().",
      block[0], block[1], k, threads / context.target().wave_size, sizes, context.target().name);
}

// The sums so far, which are left running if they are already where the next product needs them.
Tile sums_in(Context& context, const Object& c, const Layout& layout, DType dtype) {
  if (c.is_none()) return Tile::filled(layout, context.builder.zero(dtype), 1);
  const Block& block = *c.as<Block>();
  ask_for(context, block.sites, layout, Firmness::Fixed);
  return block.running && block.held.layout() == layout
             ? block.held
             : in_layout(context, block, layout, Firmness::Fixed);
}

// Ping-pong takes each step in two phases, one for each half of a's rows.
Block in_phases(Context& context, const Block& a, const Block& b, const Objects& given) {
  Stage* stage = context.stage;
  if (a.phased != 0 || b.phased != 1 || a.sites[0].transposed || !stage || stage->products++ > 0 ||
      context.run_time_depth != stage->depth)
    fail(
        "under ping-pong the loop multiplies its first window by its second, once and "
        "unconditionally.");
  stage->product_line = context.node->line;
  const Shape half = {a.shape[0] / 2, b.shape[0]};
  const tile::Mma mma(context.team(),
                      cover(context, a.dtype, half, a.shape[1], given[3], false, false));
  const bool turned = b.sites[0].transposed;
  const Layout b_layout = mma.b().value_or(Layout());
  const std::array readers = {mma.a_in_registers(), turned ? b_layout.transposed() : b_layout,
                              mma.a_in_registers()};
  bool ready = true;
  for (size_t i = 0; i < readers.size(); ++i) {
    const Context::Site& site = context.sites[stage->sites[i]];
    context.lessons.layouts[site.key] = readers[i];
    ready &= site.used == readers[i];
  }
  if (!ready) throw Again();
  const Shape whole = {a.shape[0], b.shape[0]};
  const Tile sums =
      sums_in(context, given[2], tile::joined({mma.zeros(), mma.zeros()}, whole).layout(),
              mma.atom().accumulator);
  std::vector<Tile> halves;
  Tile right;
  for (const int phase : {0, 1}) {
    const std::vector<tile::Operand> operands = stage->pipeline->acquire(phase);
    if (phase == 0)
      right = turned ? std::get<Tile>(operands[1]).transposed() : std::get<Tile>(operands[1]);
    halves.push_back(mma(operands[0], right, sums.slice({phase * half[0], 0}, half)));
    stage->pipeline->release(phase);
  }
  return fixed(joined(halves, whole), 2);
}

Object product(Context& context, const Objects& given) {
  const Block& a = to_block(given[0], "a");
  const Block b = transposed(to_block(given[1], "b"));
  if (a.rank != 2 || b.rank != 2 || a.shape[1] != b.shape[1])
    fail("{} cannot be multiplied by {}: a is [M, K] and b is [K, N].", describe(given[0]),
         describe(given[1]));
  if (a.dtype != b.dtype)
    fail<TypeError>("a holds {} and b holds {}. Convert one with .to().", name(a.dtype),
                    name(b.dtype));
  const Shape shape = {a.shape[0], b.shape[0]};
  const DType sums = is_integer(a.dtype) ? DType::I32 : DType::F32;
  if (!given[2].is_none() &&
      (to_block(given[2], "c").shape != shape || given[2].as<Block>()->dtype != sums))
    fail<TypeError>("c must be a {}x{} tile of {}, but is {}.", shape[0], shape[1], name(sums),
                    describe(given[2]));
  if (context.producing) return withheld(context, shape, 2, sums);
  if (a.phased >= 0 || b.phased >= 0) return in_phases(context, a, b, given);

  const auto by_tma = [&](const Block& side) {
    return side.staged && context.stage && context.stage->schedule == Schedule::Specialized &&
           (bits(side.dtype) == 16 || side.staged->layout.inner == 1);
  };
  MmaLayouts layouts =
      cover(context, a.dtype, shape, a.shape[1], given[3], by_tma(b), !a.staged || !b.staged);
  // An earlier product's result is used where it lies.
  if (!a.make && a.firmness == Firmness::Fixed &&
      layouts.a_in_registers().threads() != a.held.layout().threads()) {
    const MmaLayouts dealt(layouts.atom(), shape, a.shape[1], layouts.grid(),
                           a.held.layout().run_length(1, 16));
    if (dealt.a_in_registers().threads() == a.held.layout().threads()) layouts = dealt;
  }
  const bool asynchronous = layouts.atom().asynchronous;
  const auto operand = [&](const Block& side, const Layout& layout) -> tile::Operand {
    if (!side.staged || (asynchronous && !by_tma(side)))
      return in_layout(context, side, layout, Firmness::Fixed);
    if (!asynchronous) ask_for(context, side.sites, layout, Firmness::Fixed);
    return *side.staged;
  };
  const tile::Mma mma(context.team(), layouts, to_flag(given[4], "interleave"));
  const tile::Operand left = operand(a, mma.a_in_registers());
  const tile::Operand right = operand(b, mma.b().value_or(Layout()));
  if (mma.c().slot_count() > 512)
    fail("each thread would hold {} sums. Use a smaller tile or more waves.", mma.c().slot_count());
  Block result =
      fixed(given[2].is_none() ? mma(left, right)
                               : mma(left, right, sums_in(context, given[2], mma.c(), sums)),
            2);
  result.running = asynchronous;
  // The instruction reads a's registers until it ends.
  return asynchronous && std::holds_alternative<Tile>(left) ? in_registers(context, result)
                                                            : result;
}

Object atom_layouts(Context& context, const Objects& a) {
  const Atom& atom = to_atom(context, a[0], to_dtype(a[1], "dtype"));
  if (atom.asynchronous) fail("{} reads b from LDS, so that has no layout.", atom.op);
  return Tuple({Layout(atom.a.threads, atom.a.slots),
                Layout(atom.b.threads, atom.b.slots).transposed(),
                Layout(atom.c.threads, atom.c.slots)});
}

tile::PipelineOptions to_options(const Target& target, const Objects& a) {
  tile::PipelineOptions options;
  if (!a[2].is_none())
    Setting("schedule", options.schedule, {"single", "double", "pingpong", "specialized"})
        .read(to_text(a[2], "schedule"));
  const bool specialized = options.schedule == Schedule::Specialized;
  options.stages = !a[3].is_none()                        ? to_count(a[3], "stages", 1, 16)
                   : specialized                          ? 4
                   : options.schedule == Schedule::Single ? 1
                                                          : 2;
  options.pad = a[6].is_none() ? 0 : to_count(a[6], "pad", 0, 256);
  options.swizzle = a[5].is_none() ? options.pad == 0 : to_flag(a[5], "swizzle");
  if (specialized)
    options.engine = tile::CopyEngine::Tma;
  else if (target.has(Feature::DirectToLds16) && options.pad == 0)
    options.engine = tile::CopyEngine::Direct;
  if (!a[4].is_none())
    Setting("copy", options.engine, {"registers", "direct", "tma"}).read(to_text(a[4], "copy"));
  return options;
}

// One `for ... in pipeline(...)`.
class Feed {
 public:
  Feed(Context& context, const Objects& given)
      : context_(context),
        key_(context.next_key()),
        steps_(convert(to_index(context, given[0], "steps").value, DType::I32)),
        windows_(given[1]),
        options_(to_options(context.target(), given)) {
    // It is called for later steps in the middle of the loop, when variables may have changed.
    if (const auto* closure = windows_.as<Closure>(); closure && closure->outer)
      windows_ = Closure{closure->code, closure->file,
                         &context.frames.emplace_back(*closure->outer), closure->defaults};
  }

  void run(const ir::Carried& carried, const Iteration::Body& body) {
    ir::Builder& b = context_.builder;
    const bool specialized = options_.schedule == Schedule::Specialized;
    if (context_.producing && !specialized) return;
    const std::vector<Piece> sample = pieces_at(b.integer(0), MemoryAccess::Timing::InOrder);
    Stage stage{nullptr, options_.schedule, {}, 0, context_.run_time_depth + 1};
    const tile::PipelinePlan plan = planned(sample, stage);
    const int mark = b.lds_mark();
    std::unique_ptr<tile::Pipeline> own;
    if (specialized)
      claim_specialized(plan);
    else
      own = tile::Pipeline::make(context_.team(), plan);
    tile::Pipeline& pipeline =
        *(stage.pipeline = specialized ? context_.specialized.get() : own.get());

    std::vector<tile::Loader> loaders;
    for (size_t i = 0; i < plan.channels.size(); ++i)
      loaders.emplace_back([&, i](Value step) {
        Piece piece = pieces_at(step, std::nullopt).at(i);
        // Steps past the last are fetched too, where others may be writing.
        if (context_.lessons.overwritten.contains(piece.view.tensor))
          piece = only_if(piece, step < steps_);
        return window_of(context_, piece,
                         specialized ? std::optional(tma_box(plan.channels[i], 1)) : std::nullopt);
      });
    pipeline.feed(steps_, std::move(loaders), [&] {
      pipeline.loop(carried, [&](Value step) {
        Stage* outer = std::exchange(context_.stage, &stage);
        const bool phased = options_.schedule == Schedule::PingPong;
        if (!context_.lessons.overwritten.empty())
          pieces_at(step, specialized ? MemoryAccess::Timing::Detached
                                      : MemoryAccess::Timing::Prefetched);
        Objects item =
            phased ? phased_tiles(plan, stage) : staged_tiles(pipeline.acquire(0), stage);
        item.insert(item.begin(), Dynamic{step, 1, true});
        body(Tuple(std::move(item)));
        if (!phased)
          pipeline.release(0);
        else if (stage.products == 0)
          fail("under ping-pong the loop must multiply its two windows.");
        if (phased) context_.pingpong_loops[step.id] = stage.product_line;
        context_.stage = outer;
      });
    });
    if (!specialized) b.release_lds(mark);
  }

 private:
  // With a timing, what the step reads is noted: in order for any step, or else for this one.
  std::vector<Piece> pieces_at(Value step, std::optional<MemoryAccess::Timing> timing) {
    if (std::exchange(context_.in_windows, true))
      fail("a pipeline's function cannot run another pipeline.");
    context_.noting = timing.has_value();
    context_.lists_before_windows = context_.lists.size();
    context_.timing = timing.value_or(MemoryAccess::Timing::InOrder);
    const std::vector<Piece> pieces = pieces_in(call(context_, windows_, {Dynamic{step, 1, true}}));
    for (const Piece& piece : pieces) {
      context_.prefetched.insert(piece.view.tensor);
      if (!timing) continue;
      const Layout spread = Layout::spread(piece.shape, 1, 1, context_.thread_count());
      note_tile(context_, MemoryAccess::Kind::Read, piece, spread);
      context_.transfer(Transfer::Kind::Load, fixed(Tile::filled(spread, step, 1), 2),
                        place_of(piece));
    }
    context_.in_windows = false;
    context_.noting = true;
    return pieces;
  }

  // Under ping-pong: the top of the first window, the second, and the bottom of the first.
  std::vector<Piece> pieces_in(const Object& windows) const {
    std::vector<Piece> pieces;
    for (const Object& item : to_list(windows)) {
      if (!item.as<Piece>() || item.as<Piece>()->view.axes.size() != 2)
        wrong_kind("what a pipeline's function gives", "one or more .window()s of matrices", item);
      pieces.push_back(*item.as<Piece>());
    }
    if (pieces.empty() || pieces.size() > 8)
      fail("a pipeline has 1 to 8 windows, not {}.", pieces.size());
    if (options_.schedule != Schedule::PingPong) return pieces;
    if (pieces.size() != 2 || pieces[0].shape[0] % 32 != 0)
      fail("ping-pong takes two windows, the first with a multiple of 32 rows.");
    pieces[0].shape[0] /= 2;
    pieces.push_back(pieces[0]);
    pieces[2].origin[0].value = pieces[0].origin[0].value + pieces[0].shape[0];
    return pieces;
  }

  tile::PipelinePlan planned(const std::vector<Piece>& pieces, Stage& stage) {
    const bool specialized = options_.schedule == Schedule::Specialized;
    std::vector<tile::Stream> streams;
    for (const Piece& piece : pieces) {
      TensorParameter& tensor = context_.tensors[piece.view.tensor];
      const std::string& label = context_.program.declared[tensor.declared].name;
      const tile::Window window = window_of(context_, piece);
      if (window.dtype != tensor.form.dtype)
        fail<TypeError>("a pipeline cannot move {}, which holds {}.", label,
                        numpy_name(tensor.form.dtype));
      if (specialized && context_.target().has(Feature::Tma) &&
          (!fits_tma(context_, piece.view) ||
           piece.origin[window.form.inner].multiple * bytes(window.dtype) < tile::kChunkBytes))
        fail(
            "TMA cannot address this window of {0}: its rows must start on 16 bytes. Test "
            "{0}.fits_tma, and use another schedule otherwise.",
            label);
      ++tensor.tile_accesses;
      Key key = key_;
      key.part = format("stream {}", streams.size());
      stage.sites.push_back(open_site(
          context_, key, usual_layout(context_, piece.shape, window.dtype, window.form.inner)));
      streams.push_back({piece.shape, window.dtype, window.form});
      if (!specialized) streams.back().reader = context_.sites[stage.sites.back()].used;
      streams.back().phase = options_.schedule == Schedule::PingPong && streams.size() == 3 ? 1 : 0;
    }
    tile::PipelinePlan plan(context_.target(), context_.team().threads(), options_, streams);
    const int needed = plan.lds_bytes + (specialized ? 0 : context_.builder.lds_mark());
    if (needed > context_.target().lds_bytes)
      fail(
          "with {} stages of these windows the kernel needs {} bytes of LDS; {} has {}. Use fewer "
          "stages or smaller windows.",
          options_.stages, needed, context_.target().name, context_.target().lds_bytes);
    return plan;
  }

  void claim_specialized(const tile::PipelinePlan& plan) {
    if (context_.producing) return;
    if (std::exchange(context_.specialized_met, true) || context_.stage)
      fail("a kernel has at most one specialized pipeline, inside no other.");
    if (context_.team().threads() % 128 != 0 || plan.block_size > kMaxBlockSize)
      fail("a specialized pipeline needs a multiple of 4 waves, up to 28.");
    if (context_.specialized) return;
    context_.lessons.specialized = plan;
    throw Again();
  }

  Objects staged_tiles(const std::vector<tile::Operand>& operands, const Stage& stage) const {
    Objects tiles;
    const tile::Team& team = context_.team();
    for (const tile::Operand& operand : operands) {
      const auto& shared = std::get<tile::SharedTile>(operand);
      Block block{
          shared.layout.shape, 2, shared.layout.dtype, {}, [&team, shared](const Layout& layout) {
            return load(team, shared, layout);
          }};
      block.sites = {{stage.sites[tiles.size()]}};
      block.staged = shared;
      tiles.emplace_back(std::move(block));
    }
    return tiles;
  }

  static Objects phased_tiles(const tile::PipelinePlan& plan, const Stage& stage) {
    Objects tiles;
    for (const int side : {0, 1}) {
      const tile::Stream& stream = plan.channels[side].stream;
      Block block{{stream.shape[0] * (2 - side), stream.shape[1]},
                  2,
                  stream.dtype,
                  {},
                  [](const Layout&) -> Tile {
                    fail("under ping-pong a window can only be multiplied by the other.");
                  }};
      block.sites = {{stage.sites[side]}};
      block.phased = side;
      tiles.emplace_back(std::move(block));
    }
    return tiles;
  }

  Context& context_;
  Key key_;
  Value steps_;
  Object windows_;
  tile::PipelineOptions options_;
};

Object pipeline(Context& context, const Objects& given) {
  for (const Object& argument : given)
    if (argument.as<Iteration>() || argument.as<Tuple>())
      wrong_kind("a pipeline's argument", "a number, string or function", argument);
  return Iteration{
      [feed = Feed(context, given)](const ir::Carried& carried, const Iteration::Body& body) {
        Feed(feed).run(carried, body);
      },
      true, true};
}

}  // namespace

Verbs product_verbs() {
  return {
      {"mma(a, b, c?, atom?, interleave?)", product},
      {"atom_layouts(atom, dtype)", atom_layouts},
      {"pipeline(steps, windows, schedule?, stages?, copy?, swizzle?, pad?)", pipeline},
  };
}

}  // namespace rocke::lang
