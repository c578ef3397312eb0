// The matrix of patches is never stored. main_loop.h draws a tile's waves; these are its axes:
//
//              forward                          weight gradient
//                         filters                           tap, channel
//   k: tap, channel      +-------+       k: pixel          +-------+
//                        |   w   |                         |patches|
//           +-------+    +-------+               +-----+   +-------+
//   pixels  |patches|    |   y   |       filters |  y' |   | part  |
//           +-------+    +-------+               +-----+   +-------+
//
// A workgroup takes a tile of one group. In each step every thread turns its rows into pixels and
// its columns into taps and channels, and loads zeros for the padding. Under TMA an im2col map does
// that for one tap at a time. Forward, the sums then go through the epilogue.
// If k is split, each part leaves its sums in f32 for finish.cpp.
//
// The data gradient is the forward pass over dy, once for each phase of the stride (see phases.h).
// All phases are in one launch, those with the most taps first. A phase with no taps stores zeros.
#include "kernels/common/checks.h"
#include "kernels/conv/implicit.h"
#include "support/error.h"
#include "support/numbers.h"

namespace rocke {
namespace {

using namespace tile;

// One phase of a data gradient.
class Phase {
 public:
  Phase(const Parameters& p, const PatchReader& patches, int rank, Value index)
      : taps(index.builder->integer(1)), p_(p), patches_(patches), axes_(rank) {
    for (int i = rank; i-- > 0;) {
      const Divisor stride = p.divisor(of_axis("period", i));
      const auto [rest, phase] = stride.divide(index);
      index = rest;
      const Value pad = p[of_axis("shift", i)];
      const Value reach = stride.quotient(pad - phase + stride.value - 1);
      const Divisor more = p.divisor(of_axis("taps", i)), fewer = p.divisor(of_axis("fewer", i));
      const Value full = phase + fewer.value * stride.value < p[of_axis("window", i)];
      axes_[i] = {
          phase, reach + p[of_axis("pad", i)], reach * stride.value + phase - pad,
          Divisor{select(full, more.value, fewer.value), select(full, more.factor, fewer.factor),
                  select(full, more.shift, fewer.shift)}};
      taps = taps * axes_[i].taps.value;
    }
  }

  // Where its tap of that index reads dy, and which tap of w it is.
  std::pair<PatchReader::Position, Value> tap(Value index) const {
    const Value exists = index < taps;
    std::vector<Value> at(axes_.size());
    Value of_w = index.builder->integer(0), later = index.builder->integer(1);
    for (int i = static_cast<int>(axes_.size()); i-- > 0;) {
      const auto [rest, own] = i > 0 ? axes_[i].taps.divide(index) : Point{index, index};
      index = rest;
      at[i] = axes_[i].reach - own * p_[of_axis("dilation", i)];
      of_w = of_w + (axes_[i].first_tap + own * p_[of_axis("period", i)]) * later;
      later = later * p_[of_axis("window", i)];
    }
    return {patches_.tap_at(std::move(at), exists), of_w};
  }

  // Its pixel of that index in dx: the offset in elements, and whether it exists.
  Point pixel(Value index) const {
    const PatchReader::Position own = patches_.pixel(index);
    Point found = {wide(own.image) * p_["y_pitch"], own.exists};
    for (int i = 0; i < std::ssize(axes_); ++i) {
      const Value at =
          (own.at[i] + p_[of_axis("pad", i)]) * p_[of_axis("period", i)] + axes_[i].first_pixel;
      found = {found[0] + wide(at) * p_[of_axis("y_stride", i)],
               found[1] & (at < p_[of_axis("y_extent", i)])};
    }
    return found;
  }

  Value taps;

 private:
  struct Axis {
    Value first_tap, reach, first_pixel;  // reach: where that tap is in the common window
    Divisor taps;
  };

  const Parameters& p_;
  const PatchReader& patches_;
  std::vector<Axis> axes_;
};

class ImplicitKernel {
 public:
  ImplicitKernel(Builder& b, const ImplicitSpec& spec, const MainLoopPlan& plan)
      : b_(b),
        spec_(spec),
        plan_(plan),
        p_(implicit_signature(spec, plan).declare(b, /*waits=*/false)),
        loop_(b, plan) {
    if (spec.tabled) table_.emplace(loop_.team(), spec.config.tile[1], spec.config.teams);
  }

  void build() {
    wait_for_earlier_kernels(b_);
    const Point counts = loop_.counts(spec_.gradient ? filters_ : patches_.pixels,
                                      spec_.gradient ? columns() : filters_);
    const Value tiles = counts[0] * counts[1];
    loop_.run([&] {
      loop_.for_each(tiles * p_["batches"], [&](Value index) {
        const auto [batch, within] = divide(index, tiles);
        const Point at = loop_.origin_of(within, counts);
        spec_.gradient ? gradient(batch, at) : forward(batch, at);
      });
    });
  }

 private:
  Value columns() const {
    return (spec_.by_tma() ? blocks_.value * kPanelChannels : channels_.value) * patches_.taps;
  }

  // Part of a row-major matrix, which TMA finds at `batch`. A form along axis 0 transposes it.
  TensorView view(Value base, Value offset, const MemoryForm& form, Point extents, Value pitch,
                  Value map = {}, Point batch = {}) const {
    const std::vector strides = {wide(pitch), b_.integer(1, DType::I64)};
    TensorView rows{offset_by(base, offset), form, {extents[0], extents[1]}, strides, map, batch};
    rows.form.inner = 1;
    return form.inner == 1 ? rows : rows.transposed();
  }

  // A tensor that is gathered from, and the place of one access.
  Value memory_of(Value base, Value size, const MemoryForm& form) const {
    const bool described = !form.far && b_.target()->has(Feature::BufferLoads);
    return described ? b_.op(Opcode::Buffer, {base, size}) : Value();
  }
  static Place place_in(Value buffer, Value base, Value offset, Value inside) {
    return buffer ? Place{buffer, select(inside, offset, INT32_MIN)} : Place{base, offset, inside};
  }

  // Where a tap reads x, and which tap of w it is.
  std::pair<PatchReader::Position, Value> tap_of(const Phase* phase, Value index) const {
    return phase ? phase->tap(index) : std::pair(patches_.tap(index), index);
  }
  static Value map_tap(const PatchReader::Position& tap) {
    return ir::pack(std::array{tap.at[1], tap.at[0]});
  }

  // The patches from a pixel and a column of one group. Under TMA the column is within `tap`.
  Window patch_window(const Phase* phase, Value group, Value pixel, Value tap, Value column,
                      Shape shape) const {
    const int inner = spec_.x.inner;
    const Value first_channel = group * channels_.value;
    if (spec_.plain) {
      const TensorView x =
          view(patches_.x.base, first_channel, spec_.x, {patches_.pixels, channels_.value},
               p_["x_pitch"], p_.tensor("patches").map, {group, zero_});
      return x.window(inner == 1 ? Point{pixel, column} : Point{column, pixel}, shape);
    }
    Window window{spec_.patches.dtype, shape, spec_.x};
    if (spec_.by_tma()) {
      const PatchReader::Position corner = patches_.pixel(pixel);
      window.map = p_.tensor("patches").map;
      window.map_origin = {first_channel + column, corner.at[1], corner.at[0], corner.image};
      window.map_tap = map_tap(tap_of(phase, tap).first);
      return window;
    }
    const Value buffer = memory_of(patches_.x.base, patches_.span_bytes, spec_.x);
    window.locate = [=, this](const Point& thread, Coord slot) {
      const auto [own_tap, channel] = channels_.divide(column + (thread[inner] + slot[inner]));
      const PatchReader::Position corner =
          patches_.pixel(pixel + (thread[1 - inner] + slot[1 - inner]));
      const PatchReader::Position shift = tap_of(phase, own_tap).first;
      return place_in(buffer, patches_.x.base,
                      patches_.offset(corner, shift, first_channel + channel),
                      patches_.inside(corner, shift));
    };
    return window;
  }

  // The same for w, from one of its rows.
  Window weight_window(const Phase* phase, Value group, Value row, Value tap, Value column,
                       Shape shape) const {
    const Value length = channels_.value * p_["w_taps"];
    if (spec_.by_tma() || !phase || spec_.other.inner == 0) {
      const Point extents =
          spec_.other.inner == 1 ? Point{filters_, length} : Point{channels_.value, filters_};
      return view(other_.base, wide(group * filters_) * wide(length), spec_.other, extents,
                  extents[1], other_.map, {group, tap_of(phase, tap).second})
          .window({row, column}, shape);
    }
    const int size = bytes(spec_.patches.dtype);
    const Value buffer =
        memory_of(other_.base, groups_.value * filters_ * length * size, spec_.other);
    return {spec_.patches.dtype, shape, spec_.other, [=, this](const Point& thread, Coord slot) {
              const auto [index, channel] = channels_.divide(column + (thread[1] + slot[1]));
              const auto [shift, own_tap] = phase->tap(index);
              const Value filter = row + (thread[0] + slot[0]);
              const Value offset = (group * filters_ + filter) * length * size +
                                   (own_tap * channels_.value + channel) * size;
              return place_in(buffer, other_.base, offset, shift.exists & (filter < filters_));
            }};
  }

  Window scattered(const Phase& phase, Value start, const Point& origin, Shape shape) const {
    const DType dtype = spec_.epilogue.result_dtype;
    return {dtype, shape, spec_.result, [=, this, &phase](const Point& thread, Coord slot) {
              const auto [offset, exists] = phase.pixel(origin[0] + (thread[0] + slot[0]));
              const Value column = origin[1] + (thread[1] + slot[1]);
              return Place{offset_by(result_.base, start + offset), column * bytes(dtype),
                           exists & (column < filters_)};
            }};
  }

  // Of the piece at `within` in the tile at `corner`.
  Tile epilogue(Value first_filter, Tile sums, const Point& corner, Coord within) const {
    const Point at = corner + within;
    const auto add = [&](Value base, Value pitch, const Layout& layout, const Point& origin,
                         Value rows) {
      MemoryForm form = spec_.result;
      form.width = std::min(form.width, kChunkBytes / bytes(base.type().element));
      const Window from =
          view(base, first_filter, form, {rows, filters_}, pitch).window(origin, layout.shape());
      sums = tile::map(sums, convert(load(loop_.team(), from, layout), DType::F32), std::plus());
    };
    if (table_)
      sums = table_->applied(sums, within[1]);
    else if (bias_)
      add(bias_, filters_, sums.layout().collapsed(0), {zero_, at[1]}, b_.integer(1));
    if (plan_.staged_inputs > 0)
      sums = tile::map(sums, convert(loop_.staged_input(0, sums.layout(), within), DType::F32),
                       std::plus());
    else if (residual_)
      add(residual_, filters_ * groups_.value, sums.layout(), at, patches_.pixels);
    sums = activation_(loop_.team(), sums, [&](const Point& own) {
      return Point{at[0] + own[0], first_filter + at[1] + own[1]};
    });
    return convert(sums, spec_.epilogue.result_dtype);
  }

  // The first of a part's steps, and how many it has.
  Point share_of(Value part, Value steps) const {
    const Value share = parts_.quotient(steps + parts_.value - 1);
    return {part * share, max(min(share, steps - part * share), 0)};
  }

  void forward(Value batch, const Point& at) {
    const int depth = spec_.config.tile[2];
    const Point rest_and_group = groups_.divide(batch);
    const Value group = rest_and_group[1];
    const auto [index, part] = parts_.divide(rest_and_group[0]);
    std::optional<Phase> own;
    if (spec_.phased) own.emplace(p_, patches_, spec_.patches.rank, index);
    const Phase* phase = own ? &*own : nullptr;
    const Value taps = own ? own->taps : patches_.taps;
    const Point steps = share_of(
        part, spec_.by_tma() ? blocks_.value * taps : ir::ceil_div(channels_.value * taps, depth));
    const auto source = [&](auto window, Value first) {
      return [=, this](int row, Value step, Shape shape) {
        step = steps[0] + step;
        const auto [tap, block] = spec_.by_tma() ? blocks_.divide(step) : Point{zero_, step};
        return (this->*window)(phase, group, first + row, tap, block * depth, shape);
      };
    };
    const Value start = wide(part) * p_["part_pitch"] + wide(group * filters_);
    const TensorView y = view(result_.base, start, spec_.result, {patches_.pixels, filters_},
                              p_["y_pitch"], result_.map, {group, part});
    const auto destination = [&](const Point& origin, Shape shape) {
      return own && spec_.scatters ? scattered(*own, start, origin, shape)
                                   : y.window(origin, shape);
    };
    const Value first = group * filters_;
    MainLoopJob job{steps[1], source(&ImplicitKernel::patch_window, at[0]),
                    source(&ImplicitKernel::weight_window, at[1])};
    if (plan_.staged_inputs > 0)
      job.inputs.emplace_back([&](const Point& within, Shape shape) {
        Window window = y.window({at[0] + within[0], at[1] + within[1]}, shape);
        window.map = p_.tensor("residual").map;
        return window;
      });
    std::vector<FilterTerms> terms;
    const auto fetch = [&] { terms = table_->fetch(p_, first + at[1], first + filters_); };
    // A team that does not copy has the registers to load the terms before its products.
    if (table_ && plan_.pipeline.specialized()) job.before = fetch;
    loop_.compute(job, [&](int row, const Tile& sums) {
      if (table_ && row == 0) {
        if (!job.before) fetch();
        table_->fill(terms);
        table_->sync();
      }
      loop_.write(destination, at + Coord{row, 0}, sums, [&](const Tile& piece, Coord within) {
        return epilogue(first, piece, at, within + Coord{row, 0});
      });
      if (table_ && spec_.config.persistent) table_->sync();  // the next tile overwrites it
    });
  }

  // The tap and the channel of one of the gradient's columns.
  Point column_of(Value column) const {
    if (!spec_.by_tma()) return {zero_, column};
    const auto [tap, panel] = blocks_.divide(column / kPanelChannels);
    return {tap, panel * kPanelChannels + column % kPanelChannels};
  }

  void gradient(Value batch, const Point& at) {
    const int depth = spec_.config.tile[2];
    const Point part_and_group = groups_.divide(batch);
    const Value group = part_and_group[1];
    const Point steps = share_of(part_and_group[0], ir::ceil_div(patches_.pixels, depth));
    const Value length = channels_.value * patches_.taps;
    const TensorView y =
        view(other_.base, group * filters_, spec_.other, {patches_.pixels, filters_}, p_["y_pitch"],
             other_.map, {group, zero_});
    const auto x = [&](int row, Value step, Shape shape) {
      Window window =
          patch_window(nullptr, group, (steps[0] + step) * depth, zero_, at[1] + row, shape);
      for (int i = 0; window.map_tap && i < shape[0]; i += kPanelChannels) {
        const auto [tap, channel] = column_of(min(at[1] + (row + i), columns() - kPanelChannels));
        window.map_panels.push_back(
            {group * channels_.value + channel, map_tap(patches_.tap(tap))});
      }
      return window;
    };
    const auto destination = [&](const Point& origin, Shape shape) {
      const auto [tap, column] = column_of(origin[1]);
      const Value start = wide(batch) * wide(filters_) * wide(length) + wide(tap * channels_.value);
      const Value width = spec_.by_tma() ? select(tap < patches_.taps, channels_.value, 0) : length;
      return view(result_.base, start, spec_.result, {filters_, width}, length, result_.map,
                  {batch, tap})
          .window({origin[0], column}, shape);
    };
    loop_.compute({steps[1], rows_of(y, at[0], steps[0]), x}, [&](int row, const Tile& sums) {
      loop_.writer().write(destination, at + Coord{row, 0}, sums,
                           [&](const Tile& piece, const Point&) {
                             return convert(piece, spec_.epilogue.result_dtype);
                           });
    });
  }

  Builder& b_;
  const ImplicitSpec& spec_;
  const MainLoopPlan& plan_;
  Parameters p_;
  PatchReader patches_{p_, spec_.patches};
  Divisor channels_ = p_.divisor("channels");  // of a group
  Divisor blocks_ = p_.divisor("blocks");      // under TMA, the steps or panels of a tap
  Divisor groups_ = p_.divisor("groups"), parts_ = p_.divisor("parts");
  Value filters_ = p_["filters"];
  Value bias_ = p_["bias"], residual_ = p_["residual"];
  TensorView other_ = p_.tensor("other"), result_ = p_.tensor("result");
  Value zero_ = b_.integer(0);
  MainLoop loop_;
  std::optional<AffineTable> table_;
  ConvActivation activation_{spec_.epilogue};
};

// The writer would otherwise take all the LDS that the pipeline leaves.
void make_room_for_table(MainLoopPlan& plan, const Target& target) {
  const GemmConfig& config = plan.config;
  const int table = config.teams * AffineTable::size_bytes(config.tile[1]);
  const int taken = plan.pipeline.lends_lds() ? 0 : round_up(plan.pipeline.lds_bytes, 1024);
  const int spare = std::max(target.lds_bytes - taken - table, 1);
  const auto leaving = [&] {
    return plan.wave_writer ? plan.wave_writer->lds_bytes : plan.writer.lds_bytes;
  };
  if (leaving() <= spare) return;
  if (plan.wave_writer)
    plan.wave_writer.emplace(target, plan.mma.c(), plan.form.c.dtype, 1, config.teams, spare);
  else
    plan.writer = {target, config.store, plan.mma.c(), plan.form.c.dtype, 1, spare};
  if (leaving() > spare)
    fail("it leaves no LDS for the {} bytes of the norm's scales and shifts. Use fewer stages.",
         table);
}

ir::KernelDef build_implicit(const Settings& settings, const Target& target) {
  const auto spec = settings.as<ImplicitSpec>();
  const MainLoopPlan plan = plan_implicit(spec, target);
  Builder b(format("conv{}_{}_{}",
                   spec.gradient ? "_weight_grad"
                   : spec.phased ? "_data_grad"
                                 : "",
                   name(spec.patches.dtype), join(spec.config.tile, "x")),
            &target);
  ImplicitKernel(b, spec, plan).build();
  return std::move(b).finish();
}

}  // namespace

std::vector<Setting> settings_of(ImplicitSpec& spec) {
  std::vector<Setting> all = settings_of(spec.config);
  all.insert(all.end(), {{"dtype", spec.patches.dtype},
                         {"rank", spec.patches.rank},
                         {"far", spec.patches.far},
                         {"gradient", spec.gradient},
                         {"plain", spec.plain},
                         {"phased", spec.phased},
                         {"scatters", spec.scatters},
                         {"x", spec.x},
                         {"other", spec.other},
                         {"result", spec.result},
                         {"tabled", spec.tabled},
                         {"stages_residual", spec.stages_residual}});
  return spec.epilogue.after(std::move(all));
}

MainLoopPlan plan_implicit(const ImplicitSpec& spec, const Target& target) {
  const DType dtype = spec.patches.dtype;
  require_type("the input of a convolution on the matrix units", dtype, {DType::F16, DType::BF16});
  require_float("a type of the result", spec.epilogue.result_dtype);
  const int inner = spec.gradient ? 0 : 1;
  if (spec.x.inner != inner || spec.result.inner != 1 ||
      (spec.other.inner != inner && !(spec.phased && (spec.by_tma() || !spec.scatters))))
    fail("its tensors must be channels-last.");
  if ((spec.phased && spec.gradient) || (spec.scatters && (!spec.phased || spec.stores_by_tma())))
    fail("only a data gradient has phases, and TMA cannot scatter them.");
  if (spec.by_tma() && !spec.plain && spec.patches.rank != 2)
    fail("TMA gathers windows of two axes.");
  if (spec.gradient && spec.config.pipeline.cluster != 1)
    fail("the weight gradient takes no clusters.");
  if (spec.gradient && spec.by_tma() && spec.config.tile[1] % kPanelChannels != 0)
    fail("under TMA the weight gradient's tile is a multiple of {} wide, not {}.", kPanelChannels,
         spec.config.tile[1]);
  MainLoopForm form{
      {dtype, spec.x}, {dtype, spec.other}, {spec.epilogue.result_dtype, spec.result}, dtype};
  if (spec.gradient) std::swap(form.a, form.b);
  if (spec.gradient && spec.config.teams > 1) fail("the weight gradient takes one team.");
  form.waves_store = !spec.gradient && !spec.phased;
  form.inputs_like_c = spec.stages_residual && spec.epilogue.residual ? 1 : 0;
  MainLoopPlan plan = plan_main_loop(spec.config, form, target);
  if (spec.epilogue.has_norm() && !spec.tabled) fail("a norm needs tabled=yes.");
  if (spec.tabled) make_room_for_table(plan, target);
  if (spec.gradient && spec.by_tma() && kPanelChannels % plan.writer.piece[1] != 0)
    fail("under TMA the weight gradient is stored {} channels at a time, not {}. Use store=tma.",
         kPanelChannels, plan.writer.piece[1]);
  return plan;
}

Signature implicit_signature(const ImplicitSpec& spec, const MainLoopPlan& plan) {
  Signature signature = spec.patches.signature();
  signature.divisor("channels")
      .divisor("blocks")
      .divisor("groups")
      .divisor("parts")
      .integers({"filters", "batches", "w_taps"})
      .integers({"x_pitch", "y_pitch", "part_pitch"}, DType::I64)
      .tensor("other", spec.patches.dtype);
  for (int i = 0; spec.phased && i < spec.patches.rank; ++i)
    signature.divisor(of_axis("period", i))
        .divisor(of_axis("fewer", i))
        .integers({of_axis("window", i), of_axis("shift", i), of_axis("y_extent", i)})
        .integers({of_axis("y_stride", i)}, DType::I64);
  spec.epilogue.add_to(signature);
  if (spec.by_tma()) {
    const int of_x = spec.gradient ? 1 : 0;
    const MapForm rows = plan.map_form(of_x);
    signature.map("patches", spec.plain ? rows : MapForm{{3, 2, 1, 0}, rows.box});
    signature.map("other", plan.map_form(1 - of_x));
  }
  if (spec.stores_by_tma()) signature.map("result", plan.map_form(2));
  if (plan.staged_inputs > 0) signature.map("residual", plan.map_form(3));
  return signature;
}

const Family& conv_implicit_family() {
  static const Family family{"conv_implicit", build_implicit};
  return family;
}

}  // namespace rocke
