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
// that for one tap at a time. Forward, the sums then take the bias, the residual and the
// activation. The gradient cuts the pixels into parts, which another kernel adds if there are
// several.
#include "kernels/common/checks.h"
#include "kernels/conv/implicit.h"
#include "support/error.h"

namespace rocke {
namespace {

using namespace tile;

class ImplicitKernel {
 public:
  ImplicitKernel(Builder& b, const ImplicitSpec& spec, const MainLoopPlan& plan)
      : b_(b), spec_(spec), p_(implicit_signature(spec, plan).declare(b)), loop_(b, plan) {}

  void build() {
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
    return spec_.by_tma() ? channels_.value : channels_.value * patches_.taps;
  }

  // Part of a row-major matrix, which TMA finds at `batch`. A form along axis 0 transposes it.
  TensorView view(Value base, Value offset, const MemoryForm& form, Point extents, Value pitch,
                  Value map = {}, Point batch = {}) const {
    const std::vector strides = {wide(pitch), b_.integer(1, DType::I64)};
    TensorView rows{offset_by(base, offset), form, {extents[0], extents[1]}, strides, map, batch};
    rows.form.inner = 1;
    return form.inner == 1 ? rows : rows.transposed();
  }

  // The patches from a pixel and a column of one group. Under TMA the column is within `tap`.
  Window patch_window(Value group, Value pixel, Value tap, Value column, Shape shape) const {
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
      const PatchReader::Position shift = patches_.tap(tap);
      window.map = p_.tensor("patches").map;
      window.map_origin = {first_channel + column, corner.at[1], corner.at[0], corner.image};
      window.map_tap = ir::pack(std::array{shift.at[1], shift.at[0]});
      return window;
    }
    const bool described = !spec_.x.far && b_.target()->has(Feature::BufferLoads);
    const Value memory =
        described ? b_.op(Opcode::Buffer, {patches_.x.base, patches_.span_bytes}) : patches_.x.base;
    window.locate = [=, this](const Point& thread, Coord slot) {
      const auto [own_tap, channel] = channels_.divide(column + (thread[inner] + slot[inner]));
      const PatchReader::Position corner =
          patches_.pixel(pixel + (thread[1 - inner] + slot[1 - inner]));
      const PatchReader::Position shift = patches_.tap(own_tap);
      const Value inside = patches_.inside(corner, shift);
      const Value offset = patches_.offset(corner, shift, first_channel + channel);
      return described ? Place{memory, select(inside, offset, INT32_MIN)}
                       : Place{memory, offset, inside};
    };
    return window;
  }

  Tile epilogue(Value first_filter, Tile sums, const Point& at) const {
    const auto add = [&](Value base, Value pitch, const Layout& layout, const Point& origin,
                         Value rows) {
      MemoryForm form = spec_.result;
      form.width = std::min(form.width, kChunkBytes / bytes(base.type().element));
      const Window from =
          view(base, first_filter, form, {rows, filters_}, pitch).window(origin, layout.shape());
      sums = tile::map(sums, convert(load(loop_.team(), from, layout), DType::F32), std::plus());
    };
    if (bias_) add(bias_, filters_, sums.layout().collapsed(0), {zero_, at[1]}, b_.integer(1));
    if (residual_) add(residual_, filters_ * groups_, sums.layout(), at, patches_.pixels);
    return convert(tile::map(sums, [&](Value x) { return activate(spec_.epilogue.activation, x); }),
                   spec_.epilogue.result_dtype);
  }

  void forward(Value group, const Point& at) {
    const int depth = spec_.config.tile[2];
    const Value first_filter = group * filters_;
    const Value length = channels_.value * patches_.taps;
    const auto tap_and_column = [&](Value step) {
      const auto [tap, block] = spec_.by_tma() ? blocks_.divide(step) : Point{zero_, step};
      return Point{tap, block * depth};
    };
    const auto a = [&](int row, Value step, Shape shape) {
      const auto [tap, column] = tap_and_column(step);
      return patch_window(group, at[0] + row, tap, column, shape);
    };
    const auto w = [&](int row, Value step, Shape shape) {
      const auto [tap, column] = tap_and_column(step);
      return view(other_.base, wide(first_filter) * wide(length), spec_.other, {filters_, length},
                  length, other_.map, {group, tap})
          .window({at[1] + row, column}, shape);
    };
    const Value steps =
        spec_.by_tma() ? blocks_.value * patches_.taps : ir::ceil_div(length, depth);
    const TensorView y = view(result_.base, first_filter, spec_.result, {patches_.pixels, filters_},
                              p_["y_pitch"], result_.map, {group, zero_});
    loop_.compute({steps, a, w}, [&](int row, const Tile& sums) {
      loop_.writer().write(y, at + Coord{row, 0}, sums,
                           [&](const Tile& piece, const Point& origin) {
                             return epilogue(first_filter, piece, origin);
                           });
    });
  }

  // The pixels are cut into parts of `blocks` steps, each with a result of its own.
  void gradient(Value batch, const Point& at) {
    const int depth = spec_.config.tile[2];
    const Point rest = spec_.by_tma() ? divide(batch, patches_.taps) : Point{batch, zero_};
    const Value tap = rest[1];
    const Point part_and_group = divide(rest[0], groups_);
    const Value group = part_and_group[1];
    const Value first_step = part_and_group[0] * blocks_.value;
    const Value steps = min(blocks_.value, ir::ceil_div(patches_.pixels, depth) - first_step);
    const Value length = channels_.value * patches_.taps;
    const TensorView y =
        view(other_.base, group * filters_, spec_.other, {patches_.pixels, filters_}, p_["y_pitch"],
             other_.map, {group, zero_});
    const auto x = [&](int row, Value step, Shape shape) {
      return patch_window(group, (first_step + step) * depth, tap, at[1] + row, shape);
    };
    const Value start = wide(rest[0]) * wide(filters_) * wide(length) + wide(tap * channels_.value);
    const TensorView parts = view(result_.base, start, spec_.result, {filters_, columns()}, length);
    loop_.compute({steps, rows_of(y, at[0], first_step), x}, [&](int row, const Tile& sums) {
      loop_.writer().write(parts, at + Coord{row, 0}, sums, [&](const Tile& piece, const Point&) {
        return convert(piece, spec_.epilogue.result_dtype);
      });
    });
  }

  Builder& b_;
  const ImplicitSpec& spec_;
  Parameters p_;
  PatchReader patches_{p_, spec_.patches};
  Divisor channels_ = p_.divisor("channels");  // of a group
  Divisor blocks_ = p_.divisor("blocks");  // steps of a tap under TMA, or of a part of the gradient
  Value filters_ = p_["filters"], groups_ = p_["groups"];
  Value bias_ = p_["bias"], residual_ = p_["residual"];
  TensorView other_ = p_.tensor("other"), result_ = p_.tensor("result");
  Value zero_ = b_.integer(0);
  MainLoop loop_;
};

ir::KernelDef build_implicit(const Settings& settings, const Target& target) {
  const auto spec = settings.as<ImplicitSpec>();
  const MainLoopPlan plan = plan_implicit(spec, target);
  Builder b(format("conv{}_{}_{}", spec.gradient ? "_weight_grad" : "", name(spec.patches.dtype),
                   join(spec.config.tile, "x")),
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
                         {"x", spec.x},
                         {"other", spec.other},
                         {"result", spec.result},
                         {"result_dtype", spec.epilogue.result_dtype},
                         {"bias", spec.epilogue.bias},
                         {"bias_dtype", spec.epilogue.bias_dtype},
                         {"residual", spec.epilogue.residual},
                         {"residual_dtype", spec.epilogue.residual_dtype},
                         {"activation", spec.epilogue.activation}});
  return all;
}

MainLoopPlan plan_implicit(const ImplicitSpec& spec, const Target& target) {
  const DType dtype = spec.patches.dtype;
  require_type("the input of a convolution on the matrix units", dtype, {DType::F16, DType::BF16});
  require_float("a type of the result", spec.epilogue.result_dtype);
  const int inner = spec.gradient ? 0 : 1;
  if (spec.x.inner != inner || spec.other.inner != inner || spec.result.inner != 1)
    fail("its tensors must be channels-last.");
  if (spec.by_tma() && !spec.plain && spec.patches.rank != 2)
    fail("TMA gathers windows of two axes.");
  if (spec.gradient && (spec.config.pipeline.cluster != 1 || spec.stores_by_tma()))
    fail("the weight gradient takes neither clusters nor store=tma.");
  MainLoopForm form{
      {dtype, spec.x}, {dtype, spec.other}, {spec.epilogue.result_dtype, spec.result}, dtype};
  if (spec.gradient) std::swap(form.a, form.b);
  return plan_main_loop(spec.config, form, target);
}

Signature implicit_signature(const ImplicitSpec& spec, const MainLoopPlan& plan) {
  Signature signature = spec.patches.signature();
  signature.divisor("channels")
      .divisor("blocks")
      .integers({"filters", "groups", "batches"})
      .integers({"x_pitch", "y_pitch"}, DType::I64)
      .tensor("other", spec.patches.dtype);
  spec.epilogue.add_to(signature);
  if (spec.by_tma()) {
    const int of_x = spec.gradient ? 1 : 0;
    const MapForm rows = plan.map_form(of_x);
    signature.map("patches", spec.plain ? rows : MapForm{{3, 2, 1, 0}, rows.box});
    signature.map("other", plan.map_form(1 - of_x));
  }
  if (spec.stores_by_tma()) signature.map("result", plan.map_form(2));
  return signature;
}

const Family& conv_implicit_family() {
  static const Family family{"conv_implicit", build_implicit};
  return family;
}

}  // namespace rocke
