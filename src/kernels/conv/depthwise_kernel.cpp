#include "kernels/common/checks.h"
#include "kernels/conv/depthwise.h"
#include "support/error.h"
#include "support/numbers.h"
#include "tile/widen.h"

namespace rocke {
namespace {

using namespace tile;

// `input` is x, or in the data gradient dy. `other` is w, or in the weight gradient dy.
class DepthwiseKernel {
 public:
  DepthwiseKernel(Builder& b, const DepthwiseSpec& spec) : b_(b), spec_(spec) {
    const auto [part, chunk] = p_.divisor("chunks").divide(linear_workgroup(b));
    const auto [block, strip] = p_.divisor("strips").divide(part);
    const auto [slot, lane] = lanes_.divide(thread_);
    const auto [image, across] = p_.divisor("across").divide(block * p_["slots"] + slot);
    part_ = part;
    lane_ = lane;
    first_run_ = chunk * lanes_.value;

    channel_ = (first_run_ + lane) * spec.width;
    active_ = (slot < p_["slots"]) & input_.has(0, image) & (first_run_ + lane < p_["runs"]);
    held_column_ = across * spec.columns;
    loaded_column_ =
        across * (spec.of_data() ? spec.columns / spec.stride[1] : spec.columns * spec.stride[1]) +
        p_["column_origin"];
    first_ = strip * p_["strip"];
    end_ = min(first_ + p_["strip"], p_["steps"]);
    const int reach = spec.of_data() ? spec.warm_up() : spec.taps[0] - spec.stride[0];
    top_ = max(loaded_row(first_) - reach, 0);
    bottom_ = min(loaded_row(end_), input_.extents[1]);
    loaded_start_ = input_.offset(image, b.integer(0), loaded_column_) + channel_;
    held_start_ = held_.offset(image, b.integer(0), held_column_) + channel_;
    begin_ = min(step_of(top_), first_);
    stop_ = min(step_of(bottom_ + (spec.rows_loaded() - 1)), end_);
  }

  void convolve() {
    Value next = begin_;
    std::vector<Value> loads = first_loads();
    const FilterTerms terms(p_, active_, channel_, spec_.width);
    const std::vector<Value> w = weights();
    // A shift alone is what the sums start from.
    Affine affine = terms.affine();
    const Value start = affine.shift && !affine.scale ? std::exchange(affine.shift, {}) : zeros();
    const int leaving = spec_.rows_finished() * spec_.columns;
    std::vector<Value> sums(spec_.rows_held() * spec_.columns - leaving, start);
    const auto retire = [&](Value step) {
      b_.when(in_strip(step), [&] {
        for (int i = 0; i < spec_.rows_finished(); ++i)
          finish(step * spec_.rows_finished() + i - p_["row_shift"],
                 std::span(sums).subspan(i * spec_.columns), affine);
      });
      sums.erase(sums.begin(), sums.begin() + leaving);
    };

    slide(loads, {&sums, &next}, [&](Value step, const std::vector<Value>& loaded) {
      sums.resize(sums.size() + leaving, start);
      for (int row = 0; row < spec_.rows_held(); ++row)
        for (int column = 0; column < spec_.columns; ++column)
          each_tap(row, column, [&](int at, int tap) {
            Value& sum = sums[row * spec_.columns + column];
            sum = fma(loaded[at], w[tap], sum);
          });
      retire(step);
      next = step + 1;
    });
    b_.loop(next, end_, b_.integer(1), {&sums}, [&](Value step) {
      sums.resize(sums.size() + leaving, start);
      retire(step);
    });
  }

  // Only pixels of dy that exist are multiplied, lest their zeros meet an infinity in x.
  void weight_gradient() {
    std::vector<Value> loads = first_loads();
    std::vector<Value> sums(spec_.window(), zeros());
    std::vector<Value> dy;
    for (int row = 0; row < spec_.warm_up(); ++row) fetch_dy(dy, begin_ + row);
    for (Value& each : dy) each = floats_in(each, spec_.dtype);
    slide(loads, {&sums, &dy}, [&](Value step, const std::vector<Value>& loaded) {
      dy.insert(dy.end(), loaded.end() - spec_.columns, loaded.end());
      const auto add = [&](int first, int end) {
        for (int row = 0; row < spec_.rows_held(); ++row)
          b_.branch(in_strip(step + row), {&sums}, [&] {
            for (int column = first; column < end; ++column)
              each_tap(row, column, [&](int at, int tap) {
                sums[tap] = fma(loaded[at], dy[row * spec_.columns + column], sums[tap]);
              });
          });
      };
      const int always = spec_.columns - spec_.overhang;
      add(0, always);
      if (spec_.overhang > 0)
        b_.branch(held_.has(2, held_column_ + always), {&sums},
                  [&] { add(always, spec_.columns); });
      dy.erase(dy.begin(), dy.begin() + spec_.columns);
    });
    write_part(sums);
  }

 private:
  Value zeros() const { return b_.zero(ir::Type::vector(DType::F32, spec_.width)); }
  // If it saw into this, LLVM would keep an offset for each column in a register of its own.
  Value anchor(const Images& images, Value start, Value row) const {
    const Value offset = images.anchor(start + row * images.strides[1]);
    return b_.target()->has(Feature::Amdgpu) ? b_.op(Opcode::Opaque, {offset}) : offset;
  }
  Value loaded_row(Value step) const { return step * spec_.rows_loaded() + p_["row_origin"]; }
  // The step that loads a row, but none before the warm-up.
  Value step_of(Value row) const {
    return max(row - loaded_row(first_ - spec_.warm_up()), 0) / spec_.rows_loaded() +
           (first_ - spec_.warm_up());
  }
  Value in_strip(Value step) const { return (step >= first_) & (step < end_); }

  // The products of one held element: which loaded element, and which tap.
  void each_tap(int row, int column, const std::function<void(int, int)>& take) const {
    for (int i = 0; i < spec_.rows_loaded(); ++i)
      for (int j = 0; j < spec_.columns_loaded(); ++j)
        if (const int down = spec_.tap(0, i, row), along = spec_.tap(1, j, column);
            down >= 0 && along >= 0)
          take(i * spec_.columns_loaded() + j, down * spec_.taps[1] + along);
  }

  void fetch_row(std::vector<Value>& all, const Images& from, Value start, Value wanted,
                 Value column, int count) const {
    for (int j = 0; j < count; ++j)
      all.push_back(from.words({start, from.strides[2] * j},
                               wanted & (active_ & from.has(2, column + j)), spec_.width));
  }
  void fetch_dy(std::vector<Value>& all, Value row) const {
    fetch_row(all, held_, anchor(held_, held_start_, row), in_strip(row), held_column_,
              spec_.columns);
  }
  // A step's rows as they are in memory. In the weight gradient a row of dy follows.
  void fetch(std::vector<Value>& all, Value step) const {
    for (int i = 0; i < spec_.rows_loaded(); ++i) {
      const Value row = loaded_row(step) + i;
      fetch_row(all, input_, anchor(input_, loaded_start_, row), (row >= top_) & (row < bottom_),
                loaded_column_, spec_.columns_loaded());
    }
    if (spec_.pass == ConvPass::Weights) fetch_dy(all, step + spec_.warm_up());
  }

  std::vector<Value> first_loads() const {
    std::vector<Value> all;
    for (int i = 0; i < spec_.ahead; ++i) fetch(all, begin_ + i);
    return all;
  }

  // A round of `ahead` steps leaves each load in the registers that it was started in. ptxas waits
  // for all of a loop's loads at once, so there they all start together.
  void slide(std::vector<Value>& loads, const Carried& carried,
             const std::function<void(Value step, const std::vector<Value>& loaded)>& body) const {
    const int together = b_.target()->has(Feature::Ptx) ? spec_.ahead : 1;
    b_.loop(begin_, stop_, b_.integer(spec_.ahead), carried + Carried{&loads}, [&](Value start) {
      const std::vector<Value> arrived = std::exchange(loads, {});
      const size_t each = arrived.size() / spec_.ahead;
      for (int i = 0; i < spec_.ahead; ++i) {
        std::vector<Value> loaded;
        for (size_t j = 0; j < each; ++j)
          loaded.push_back(floats_in(arrived[i * each + j], spec_.dtype));
        for (int j = i; i % together == 0 && j < i + together; ++j)
          fetch(loads, start + (j + spec_.ahead));
        body(start + i, loaded);
      }
    });
  }

  // By tap. A channel's taps are together in w, so they come through LDS to be read in order.
  std::vector<Value> weights() const {
    const int window = spec_.window();
    const int size = spec_.width * bytes(spec_.dtype);
    const ir::Type words = ir::Type::vector(DType::I32, size / 4);
    const int rounds = ceil_div(kMostLanes * window, kDepthwiseThreads);
    const Value lds = b_.allocate_lds(int64_t{rounds} * kDepthwiseThreads * size);
    const Value count = min(lanes_.value, p_["runs"] - first_run_) * window;
    std::vector<Value> pieces;
    for (int i = 0; i < rounds; ++i) {
      const Value index = thread_ + i * kDepthwiseThreads;
      const Value from = offset_by(p_["other"], wide(first_run_ * window + index) * spec_.width);
      pieces.push_back(bitcast(read_if(index < count, from, spec_.width), words));
    }
    for (int i = 0; i < rounds; ++i)
      b_.op(Opcode::Store, {advance(lds, thread_ * size), pieces[i]},
            {int64_t{i} * kDepthwiseThreads * size, size});
    b_.op(Opcode::SyncLds);
    const Value own = advance(lds, lane_ * (window * size));
    std::vector<std::vector<Value>> by_tap(window);
    for (int i = 0; i < window; ++i) {
      const Value piece =
          floats_in(b_.op(Opcode::Load, {own}, {int64_t{i} * size, size}, words), spec_.dtype);
      // Or the compiler would keep the words, and convert them again in each step.
      for (int j = 0; j < spec_.width; ++j)
        by_tap[(i * spec_.width + j) % window].push_back(b_.op(Opcode::Opaque, {slice(piece, j)}));
    }
    std::vector<Value> all;
    for (const std::vector<Value>& channels : by_tap) all.push_back(ir::pack(channels));
    return all;
  }

  void finish(Value row, std::span<const Value> sums, const Affine& affine) const {
    const Value result = anchor(held_, held_start_, row);
    const Value residual = residual_ ? anchor(*residual_, held_start_, row) : Value();
    for (int column = 0; column < spec_.columns; ++column) {
      const Value further = held_.strides[2] * column;
      Value inside = active_ & held_.has(2, held_column_ + column), sum = affine(sums[column]);
      if (spec_.rows_finished() > 1) inside = inside & held_.has(1, row);
      if (residual_) sum = sum + residual_->read({residual, further}, inside, spec_.width);
      held_.write({result, further}, inside, activation_(sum, [&] {
                    const Value offset = held_start_ + row * held_.strides[1] + further;
                    return Point{offset / (p_["runs"] * spec_.width), channel_};
                  }));
    }
  }

  // Adds the sums of the threads that share a channel, for one channel of each run at a time.
  void write_part(const std::vector<Value>& sums) const {
    const int window = spec_.window();
    const Value lds = b_.allocate_lds(int64_t{kDepthwiseThreads} * window * 4);
    const Value slot_size = lanes_.value * (window * 4);
    // The grid may have a few workgroups too many.
    const Value count = select(part_ < p_["parts"], min(lanes_.value, p_["runs"] - first_run_), 0);
    const Value start = offset_by(
        p_["result"], (wide(part_) * wide(p_["runs"]) + wide(first_run_)) * (spec_.width * window));
    for (int channel = 0; channel < spec_.width; ++channel) {
      if (channel > 0) b_.op(Opcode::SyncLds);
      for (int tap = 0; tap < window; ++tap)
        b_.op(Opcode::Store, {advance(lds, thread_ * (window * 4)), slice(sums[tap], channel)},
              {int64_t{tap} * 4, 4});
      b_.op(Opcode::SyncLds);
      std::vector<Value> totals(ceil_div(kMostLanes * window, kDepthwiseThreads), b_.real(0));
      const auto index = [&](int i) { return thread_ + i * kDepthwiseThreads; };
      b_.loop(b_.integer(0), p_["slots"], b_.integer(1), {&totals}, [&](Value slot) {
        for (int i = 0; i < std::ssize(totals); ++i) {
          const Value at = slot * slot_size + min(index(i) * 4, slot_size - 4);
          totals[i] = totals[i] + b_.op(Opcode::Load, {advance(lds, at)}, {0, 4}, DType::F32);
        }
      });
      for (int i = 0; i < std::ssize(totals); ++i) {
        const Value at = index(i) + (index(i) / window * (spec_.width - 1) + channel) * window;
        write_if(index(i) < count * window, offset_by(start, at), totals[i]);
      }
    }
  }

  Builder& b_;
  const DepthwiseSpec& spec_;
  Parameters p_ = depthwise_signature(spec_).declare(b_);
  Images input_{p_, "input"};
  Images held_{p_, spec_.pass == ConvPass::Weights ? "other" : "result"};
  std::optional<Images> residual_ =
      spec_.epilogue.residual ? std::optional(Images(p_, "residual", "result")) : std::nullopt;
  ConvActivation activation_{spec_.epilogue};
  Divisor lanes_ = p_.divisor("lanes");
  Value thread_ = b_.op(Opcode::ThreadIdX);
  Value part_, lane_, first_run_, channel_, active_;
  Value loaded_column_, held_column_;  // the first of each
  Value loaded_start_, held_start_;    // their offsets in row 0
  Value first_, end_;                  // the steps that finish the strip's rows

  Value top_, bottom_;  // the rows of the input that they need
  Value begin_, stop_;  // the steps, with their warm-up, that load more than padding
};

ir::KernelDef build_depthwise(const Settings& settings, const Target& target) {
  const auto spec = settings.as<DepthwiseSpec>();
  check_depthwise(spec);
  Builder b(format("conv_depthwise{}_{}_{}", suffix_of(spec.pass), name(spec.dtype),
                   join(spec.taps, "x")),
            &target);
  b.definition().block_size = kDepthwiseThreads;
  b.definition().min_waves = spec.waves(target);
  DepthwiseKernel kernel(b, spec);
  spec.pass == ConvPass::Weights ? kernel.weight_gradient() : kernel.convolve();
  return std::move(b).finish();
}

}  // namespace

int DepthwiseSpec::rows_held() const {
  return of_data() ? std::max(taps[0], stride[0]) : warm_up() + 1;
}

int DepthwiseSpec::columns_loaded() const {
  return of_data() ? columns_back() + (columns - 1 + phase) / stride[1] + 1
                   : (columns - 1) * stride[1] + taps[1];
}

int DepthwiseSpec::tap(int axis, int loaded, int held) const {
  const int found = axis == 0   ? of_data() ? held : taps[0] + loaded - (held + 1) * stride[0]
                    : of_data() ? held + phase - (loaded - columns_back()) * stride[1]
                                : loaded - held * stride[1];
  return found >= 0 && found < taps[axis] ? found : -1;
}

int DepthwiseSpec::registers() const {
  const int loaded = rows_loaded() * columns_loaded();
  const int fetched = loaded + (pass == ConvPass::Weights ? columns : 0);
  return width * (window() + rows_held() * columns + loaded + (epilogue.has_norm() ? 2 : 0)) +
         (ahead * fetched + (ahead - 1) * loaded) * width * bytes(dtype) / 4 +
         2 * (loaded + columns) + 20;
}

int DepthwiseSpec::waves(const Target& target) const {
  return std::min(target.registers / round_up(registers(), target.register_granule), 8);
}

std::vector<Setting> settings_of(DepthwiseSpec& spec) {
  return spec.epilogue.after({pass_setting(spec.pass),
                              {"dtype", spec.dtype},
                              {"taps", spec.taps},
                              {"stride", spec.stride},
                              {"phase", spec.phase},
                              {"overhang", spec.overhang},
                              {"width", spec.width},
                              {"columns", spec.columns},
                              {"ahead", spec.ahead}});
}

void check_depthwise(const DepthwiseSpec& spec) {
  require_float("dtype", spec.dtype);
  for (const int taps : spec.taps) check_range("a side of the window", taps, 1, 64);
  for (const int stride : spec.stride) check_range("a stride", stride, 1, 4);
  check_range("phase", spec.phase, 0, spec.stride[1] - 1);
  check_range("width", spec.width, 2, 8);
  check_form("a run of channels", {1, spec.width}, spec.dtype);
  check_range("columns", spec.columns, 1, 16);
  check_range("overhang", spec.overhang, 0, spec.columns - 1);
  check_range("ahead", spec.ahead, 1, 8);
  if (spec.of_data() && spec.columns % spec.stride[1] != 0)
    fail("columns is {}, but in the data gradient must be a multiple of the stride, {}.",
         spec.columns, spec.stride[1]);
  if (spec.registers() > 255)
    fail("a thread would need about {} registers. Use a smaller width, or fewer columns.",
         spec.registers());
}

Signature depthwise_signature(const DepthwiseSpec& spec) {
  Signature signature = images_signature(spec.pass, spec.dtype, spec.epilogue);
  for (const std::string_view name : {"chunks", "strips", "lanes", "across"})
    signature.divisor(name);
  return signature.integers(
      {"runs", "slots", "strip", "steps", "row_origin", "column_origin", "row_shift", "parts"});
}

const Family& conv_depthwise_family() {
  static const Family family{"conv_depthwise", build_depthwise};
  return family;
}

}  // namespace rocke
