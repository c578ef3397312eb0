#include "lang/feed.h"

#include <algorithm>
#include <utility>

#include "lang/tiles.h"
#include "lang/windows.h"
#include "support/error.h"
#include "tile/copy_engines.h"

namespace rocke::lang {
namespace {

using tile::CopyEngine;
using tile::Schedule;
using tile::Supply;

// The pipeline's own barriers have the line of its call, by which check_barriers knows them.
void at_call(Context& context, const Stage& stage, const std::function<void()>& work) {
  const Node& before = *context.node;
  context.at(*stage.call);
  work();
  context.at(before);
}

// The first rows and columns of a layout with one panel.
tile::SharedLayout trimmed(tile::SharedLayout layout, Shape shape) {
  const int unused = (layout.shape[layout.inner] - shape[layout.inner]) * bytes(layout.dtype);
  layout.shape = shape;
  layout.row_bytes -= unused;
  layout.pad_bytes += unused;
  return layout;
}

// For a copy with longer rows than the window has. The rest of them reads nothing.
tile::Window with_padded_rows(tile::Window window) {
  window.locate = [inner = window.form.inner, shape = window.shape, locate = window.locate](
                      const tile::Point& thread, tile::Coord slot) {
    return only_where(locate(thread, slot), thread[inner] < shape[inner] - slot[inner]);
  };
  return window;
}

class Feed {
 public:
  Feed(Context& context, const FeedRequest& request)
      : context_(context),
        key_(request.key),
        steps_(request.steps),
        sources_(request.sources),
        options_(request.options),
        supplies_(request.supplies),
        staging_(request.staging),
        spaced_((options_.alternate && !staging_) || !supplies_.empty() ||
                context.inferences.spaced_pipelines.contains(key_.node)) {}

  void run(const ir::Carried& carried, const Iteration::Body& body) {
    ir::Builder& b = context_.builder;
    if (context_.producing && !specialized()) return;
    const std::vector<Source> sample = pieces_at(b.integer(0), MemoryAccess::Timing::InOrder);
    stage_ = {.call = key_.node,
              .schedule = options_.schedule,
              .spaced = spaced_,
              .depth = context_.run_time_depth + 1,
              .staging = staging_};
    const tile::PipelinePlan plan = planned(sample);
    const int mark = b.lds_mark();
    std::unique_ptr<tile::Pipeline> own;
    if (specialized())
      claim_specialized(plan);
    else
      own = tile::Pipeline::make(context_.team(), plan);
    tile::Pipeline& pipeline =
        *(stage_.pipeline = specialized() ? context_.specialized.get() : own.get());

    std::vector<tile::Loader> loaders;
    for (size_t i = 0; i < plan.channels.size(); ++i)
      loaders.emplace_back([&, i](Value step, const tile::Team&, const Layout& layout) {
        Source source = pieces_at(step, std::nullopt).at(i);
        // Steps past the last are fetched too, where others may be writing.
        if (context_.inferences.overwritten.contains(source.piece.view.tensor))
          source.piece = only_if(source.piece, step < steps_);
        const int inner = plan.channels[i].stream.form.inner;
        if (layout.shape()[inner] > source.piece.shape[inner])
          return with_padded_rows(window_of(context_, source, layout));
        return window_of(context_, source, layout,
                         by_tma() ? std::optional(tma_box(plan.channels[i], 1)) : std::nullopt);
      });
    if (spaced_) {
      feed_spaced(plan, loaders, carried, body);
    } else {
      pipeline.feed(steps_, loaders, [&] {
        const bool spans_rounds = takes_own_turns() && staging_->products > 1;
        if (spans_rounds) pipeline.begin_turn();
        plain_rounds(plan, carried, body);
        if (spans_rounds) pipeline.end_turn();
      });
    }
    if (!specialized()) b.release_lds(mark);
  }

 private:
  bool specialized() const { return options_.schedule == Schedule::Specialized; }
  bool by_tma() const { return options_.engine == CopyEngine::Tma; }
  // A plain loop under ping-pong takes each step in phases: its products, or the halves of one.
  bool phased() const { return options_.schedule == Schedule::PingPong && !spaced_; }
  bool halved() const { return phased() && (!staging_ || staging_->phases.empty()); }
  bool copies_directly() const { return staging_ && options_.engine == CopyEngine::Direct; }

  // See turns.h.
  bool takes_own_turns() const { return staging_ && options_.alternate; }

  void in_round(const tile::PipelinePlan& plan, Value step, const std::function<void()>& work) {
    Stage* outer = std::exchange(context_.stage, &stage_);
    // With a lag some rounds are outside the loop, and no round stands for all.
    if (!context_.inferences.overwritten.empty())
      pieces_at(step, specialized() || by_tma() || plan.lag > 0 ? MemoryAccess::Timing::Detached
                                                                : MemoryAccess::Timing::Prefetched);
    work();
    context_.stage = outer;
  }

  void plain_rounds(const tile::PipelinePlan& plan, const ir::Carried& carried,
                    const Iteration::Body& body) {
    tile::Pipeline& pipeline = *stage_.pipeline;
    const auto rounds = [&] {
      pipeline.loop(carried, [&](Value step) { plain_round(plan, step, body); });
    };
    if (!staging_ || !staging_->asynchronous) return rounds();
    // The path with no rounds must join after the last wait for products. Or ptxas may copy the
    // sums before that wait, and then run all products one at a time.
    context_.builder.branch(
        steps_ > 0, specialized() ? tile::operator+(carried, pipeline.carried()) : carried, rounds);
  }

  void plain_round(const tile::PipelinePlan& plan, Value step, const Iteration::Body& body) {
    tile::Pipeline& pipeline = *stage_.pipeline;
    in_round(plan, step, [&] {
      Objects item = {Dynamic{step, 1, true}};
      if (phased()) {
        for (size_t i = 0; i < (halved() ? 2 : shapes_.size()); ++i)
          item.emplace_back(phased_tile(plan, i));
        body(Tuple(std::move(item)));
        if (stage_.products != (halved() ? 1 : plan.phases)) space_turns(context_, key_.node);
        context_.staggered[step.id] = {stage_.product_line, 2 * static_cast<size_t>(plan.phases)};
        return;
      }
      if (takes_own_turns()) context_.staggered[step.id] = {key_.node->line, 0};
      if (!takes_own_turns()) pipeline.begin_turn();
      for (const tile::Operand& operand : pipeline.acquire(0))
        item.emplace_back(staged_tile(operand, item.size() - 1));
      body(Tuple(std::move(item)));
      // Or the wait for the next tiles would move up, ahead of the products that should hide it.
      if (copies_directly()) context_.team().fence_schedule();
      if (!takes_own_turns()) pipeline.end_turn();
      if (stage_.released_early) return;
      if (specialized() && plan.consumer.waits_for_products)
        context_.builder.op(Opcode::WgmmaWait, {}, {0});
      if (specialized() && (options_.stages == 1 || plan.consumer.waits_for_products))
        context_.builder.op(ir::opcode("sync_wave"));  // one lane speaks for those that read it
      pipeline.release(0);
    });
  }

  void feed_spaced(const tile::PipelinePlan& plan, const std::vector<tile::Loader>& loaders,
                   const ir::Carried& carried, const Iteration::Body& body) {
    ir::Builder& b = context_.builder;
    tile::Pipeline& pipeline = *stage_.pipeline;
    context_.at(*key_.node);
    const Value any = steps_ > 0;
    if (options_.schedule == Schedule::PingPong || options_.alternate) {
      if (!staging_) context_.barrier(true);  // the last for a while
      // Ping-pong has two in each round that is built, and one for each half around them.
      context_.staggered[any.id] = {key_.node->line, options_.alternate ? 0U
                                                     : plan.lag > 0     ? 8U
                                                                        : 4U};
    }
    b.branch(any, tile::operator+(carried, pipeline.carried()), [&] {
      pipeline.feed(steps_, loaders, [&] {
        Objects kept(plan.rings.size());
        for (size_t i = 0; i < kept.size(); ++i)
          if (plan.rings[i].once()) kept[i] = staged_tile(pipeline.acquire(i)[0], i);
        const auto round = [&](Value step, std::optional<Supply> absent) {
          in_round(plan, step, [&] {
            if (staging_ && staging_->late)
              skewed_round(plan, step, absent, body);
            else
              spaced_round(plan, step, kept, absent, body);
          });
        };
        if (plan.lag > 0) round(b.integer(0), Supply::Late);
        b.loop(b.integer(plan.lag), steps_, b.integer(1),
               tile::operator+(carried, pipeline.carried()), [&](Value step) { round(step, {}); });
        if (plan.lag > 0) round(steps_, Supply::EachStep);
        for (size_t i = 0; i < kept.size(); ++i)
          if (plan.rings[i].once()) release_window(context_, stage_, i);
        context_.at(*key_.node);
      });
    });
    if (!specialized()) context_.barrier(false);  // its LDS is free from here
  }

  // `tiles` has those that come once. Windows whose supply is `absent` are None.
  void spaced_round(const tile::PipelinePlan& plan, Value step, Objects tiles,
                    std::optional<Supply> absent, const Iteration::Body& body) {
    at_call(context_, stage_, [&] {
      stage_.pipeline->begin_turn();
      for (size_t i = 0; i < tiles.size(); ++i) {
        if (plan.rings[i].once() || plan.rings[i].supply == absent) continue;
        tiles[i] = staged_tile(stage_.pipeline->acquire(i)[0], i);
        stage_.held.push_back(i);
      }
    });
    tiles.insert(tiles.begin(), Dynamic{step, 1, true});
    body(Tuple(std::move(tiles)));
    while (!stage_.held.empty()) release_window(context_, stage_, stage_.held.front());
  }

  // The body takes the turn and acquires the late window itself: see turns.h. Until then that tile
  // has only a layout.
  void skewed_round(const tile::PipelinePlan& plan, Value step, std::optional<Supply> absent,
                    const Iteration::Body& body) {
    const size_t late = staging_->late.value_or(0);
    Objects tiles(plan.rings.size());
    if (absent != Supply::EachStep) {
      for (size_t i = 0; i < tiles.size(); ++i)
        if (i != late) tiles[i] = staged_tile(stage_.pipeline->acquire(i)[0], i);
      const Value any = tiles[late == 0 ? 1 : 0].as<Block>()->staged.value().base;
      tiles[late] = staged_tile(tile::SharedTile{any, 0, plan.channels[late].layout}, late);
      context_.sites[stage_.sites[late]].released = true;
      tiles.insert(tiles.begin(), Dynamic{step, 1, true});
    }
    body(absent == Supply::EachStep ? Object() : Tuple(std::move(tiles)));
    for (size_t i = 0; i < plan.rings.size(); ++i)
      if (plan.rings[i].supply != absent) release_window(context_, stage_, i);
  }

  // With a timing, what the step reads is noted: in order for any step, or else for this one.
  std::vector<Source> pieces_at(Value step, std::optional<MemoryAccess::Timing> timing) {
    if (std::exchange(context_.in_windows, true))
      fail("a pipeline's function cannot run another pipeline.");
    context_.noting = timing.has_value();
    context_.lists_before_windows = context_.lists.size();
    context_.timing = timing.value_or(MemoryAccess::Timing::InOrder);
    std::vector<Source> pieces = pieces_in(sources_(step));
    for (const Source& source : pieces) {
      const Piece& piece = source.piece;
      context_.prefetched.insert(piece.view.tensor);
      if (!timing || staging_) continue;
      const Layout spread = Layout::spread(piece.shape, 1, 1, context_.thread_count());
      note_tile(context_, AccessKind::Read, source, spread);
      context_.transfer(AccessKind::Read, fixed(Tile::filled(spread, step, 1), 2), place_of(piece));
    }
    context_.in_windows = false;
    context_.noting = true;
    return pieces;
  }

  // In phases: the top of the first window, the second, and the bottom of the first.
  std::vector<Source> pieces_in(std::vector<Source> pieces) const {
    if (pieces.empty() || pieces.size() > 8)
      fail("a pipeline has 1 to 8 windows, not {}.", pieces.size());
    if (!supplies_.empty() && supplies_.size() != pieces.size())
      fail("there are {} windows, but {} supplies.", pieces.size(), supplies_.size());
    if (!halved()) return pieces;
    if (pieces.size() != 2 || pieces[0].piece.shape[0] % 32 != 0 ||
        (!pieces[0].rows.is_none() && !staging_))
      space_turns(context_, key_.node);
    const int half = pieces[0].piece.shape[0] /= 2;
    pieces.push_back(pieces[0]);
    if (pieces[0].rows.is_none())
      pieces[2].piece.origin[0].value = pieces[0].piece.origin[0].value + half;
    else
      for (const int part : {0, 1})
        pieces[2 * part].rows = half_of_rows(context_, pieces[2 * part].rows, part);
    return pieces;
  }

  tile::PipelinePlan planned(const std::vector<Source>& sources) {
    std::vector<tile::Stream> streams;
    for (const Source& source : sources) {
      const Piece& piece = source.piece;
      TensorParameter& tensor = context_.tensors[piece.view.tensor];
      const std::string& label = context_.program.declared[tensor.declared].name;
      const DType dtype = piece.view.memory.dtype();
      const tile::MemoryForm form = memory_form(context_, source);
      if (dtype != tensor.form.dtype && !staging_)
        fail<TypeError>("a pipeline cannot move {}, which holds {}.", label,
                        numpy_name(tensor.form.dtype));
      if (by_tma() && context_.target().has(Feature::Tma) &&
          (!fits_tma(context_, piece.view) ||
           piece.origin[form.inner].multiple * bytes(dtype) < tile::kChunkBytes))
        fail(
            "TMA cannot address this window of {0}: its rows must start on 16 bytes. Test "
            "{0}.fits_tma, and use copy=\"async\" otherwise.",
            label);
      ++tensor.tile_accesses;
      const size_t index = streams.size();
      Key key = key_;
      key.part = format("stream {}", index);
      stage_.sites.push_back(
          open_site(context_, key, usual_layout(context_, piece.shape, dtype, form.inner)));
      shapes_.push_back(piece.shape);
      streams.push_back({.shape = piece.shape,
                         .dtype = dtype,
                         .form = form,
                         .supply = supplies_.empty() ? Supply::EachStep : supplies_[index],
                         .ring = spaced_ ? index : 0,
                         .phase = !phased()  ? 0
                                  : halved() ? index == 2
                                             : staging_->phases[index],
                         .narrow_panels = true});
      if (copies_directly())
        streams.back().shape =
            direct_shape(context_.target(), streams.back(), context_.thread_count())
                .value_or(piece.shape);
      if (!specialized() && !(staging_ && staging_->asynchronous))
        streams.back().reader = context_.sites[stage_.sites.back()].used;
    }
    // Only the specialized schedule lets a product of registers run on: see turns.h.
    const bool waits =
        staging_ && !spaced_ && (!staging_->accumulates || (staging_->chained && !specialized()));
    tile::PipelinePlan plan(context_.target(), {context_.team().threads(), spaced_, false, waits},
                            options_, streams);
    const int needed = plan.lds_bytes + (specialized() ? 0 : context_.builder.lds_mark());
    if (needed > context_.target().lds_bytes)
      fail(
          "with {} stages of these windows the kernel needs {} bytes of LDS; {} has {}. Use fewer "
          "stages or smaller windows.",
          options_.stages, needed, context_.target().name, context_.target().lds_bytes);
    return plan;
  }

  void claim_specialized(const tile::PipelinePlan& plan) {
    if (context_.producing) return;
    // The survey gives the schedule to several loops only if they have the same plan.
    if ((std::exchange(context_.specialized_met, true) && !staging_) || context_.stage)
      fail("a kernel has at most one specialized pipeline, inside no other.");
    if (context_.team().threads() % 128 != 0 || plan.block_size > kMaxBlockSize)
      fail("a specialized pipeline needs a multiple of 4 waves, up to 28.");
    if (context_.specialized) return;
    context_.inferences.specialized = plan;
    throw Restart();
  }

  Block staged_tile(const tile::Operand& operand, size_t window) const {
    tile::SharedTile shared = std::get<tile::SharedTile>(operand);
    if (copies_directly()) shared.layout = trimmed(shared.layout, shapes_[window]);
    const size_t site = stage_.sites[window];
    context_.sites[site].released = false;
    const auto make = [&context = context_, shared, site](const Layout& layout) {
      check_not_released(context, site);
      return load(context.team(), shared, layout);
    };
    Block block{shared.layout.shape, 2, shared.layout.dtype, {}, make};
    block.tie = layout_of_site(context_, site).tie;
    block.staged = shared;
    return block;
  }

  Block phased_tile(const tile::PipelinePlan& plan, size_t side) const {
    const tile::Stream& stream = plan.channels[side].stream;
    const auto make = [&context = context_, call = key_.node](const Layout&) -> Tile {
      space_turns(context, call);
    };
    Block block{{shapes_[side][0] * (halved() && side == 0 ? 2 : 1), shapes_[side][1]},
                2,
                stream.dtype,
                {},
                make};
    block.tie = layout_of_site(context_, stage_.sites[side]).tie;
    block.phased = static_cast<int>(side);
    return block;
  }

  Context& context_;
  Key key_;
  Value steps_;
  std::function<std::vector<Source>(Value)> sources_;
  tile::PipelineOptions options_;
  std::vector<Supply> supplies_;  // of each window, if they are given
  std::vector<Shape> shapes_;     // of each window; its buffer may be larger
  const Staging* staging_;
  bool spaced_;
  Stage stage_{};
};

}  // namespace

void feed(Context& context, const FeedRequest& request, const ir::Carried& carried,
          const Iteration::Body& body) {
  Feed(context, request).run(carried, body);
}

// The turn ends with the last of its windows, before the wait for its products.
void release_window(Context& context, Stage& stage, size_t window) {
  context.sites[stage.sites[window]].released = true;
  at_call(context, stage, [&] {
    if (std::erase(stage.held, window) > 0 && stage.held.empty()) stage.pipeline->end_turn();
    if (stage.schedule == Schedule::Specialized) {
      context.builder.op(Opcode::WgmmaWait, {}, {0});
      context.builder.op(ir::opcode("sync_wave"));  // one lane speaks for those that read it
    }
    stage.pipeline->release(window);
  });
}

void space_turns(Context& context, const Node* call) {
  context.inferences.spaced_pipelines.insert(call);
  context.inferences.specialized.reset();
  context.inferences.layouts = {};
  throw Restart();
}

void check_not_released(const Context& context, size_t site) {
  if (context.sites[site].released)
    fail(
        "this reads a pipeline's tile after its release(), when its buffer may hold another. "
        "Release it later.");
}

}  // namespace rocke::lang
