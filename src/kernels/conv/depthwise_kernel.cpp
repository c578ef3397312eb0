#include "kernels/common/checks.h"
#include "kernels/conv/depthwise.h"
#include "support/error.h"
#include "support/numbers.h"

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
    image_ = image;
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
  }

  // Steps whose rows are all padding are left out at the top, and at the bottom only store.
  void convolve() {
    Value next = min(step_of(top_), first_);
    std::vector<Value> loads = first_loads(next);
    const Value start =
        p_["bias"]
            ? convert(read_if(active_, offset_by(p_["bias"], channel_), spec_.width), DType::F32)
            : zeros();
    const std::vector<Value> w = weights();
    const int leaving = spec_.rows_finished() * spec_.columns;
    std::vector<Value> sums(spec_.rows_held() * spec_.columns - leaving, start);
    const auto retire = [&](Value step) {
      b_.when(in_strip(step), [&] {
        for (int i = 0; i < leaving; ++i)
          finish(step * spec_.rows_finished() + i / spec_.columns - p_["row_shift"],
                 i % spec_.columns, sums[i]);
      });
      sums.erase(sums.begin(), sums.begin() + leaving);
    };
    const Value stop = min(step_of(bottom_ + (spec_.rows_loaded() - 1)), end_);
    slide(next, stop, loads, {&sums, &next}, [&](Value step, const std::vector<Value>& loaded) {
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
    const Value begin = first_ - spec_.warm_up();
    std::vector<Value> loads = first_loads(begin);
    std::vector<Value> sums(spec_.window(), zeros());
    std::vector<Value> dy(static_cast<size_t>(spec_.warm_up()) * spec_.columns, zeros());
    slide(begin, end_, loads, {&sums, &dy}, [&](Value step, const std::vector<Value>& loaded) {
      dy.insert(dy.end(), loaded.end() - spec_.columns, loaded.end());
      for (int row = 0; row < spec_.rows_held(); ++row) {
        const auto add = [&](int column) {
          each_tap(row, column, [&](int at, int tap) {
            sums[tap] = fma(loaded[at], dy[row * spec_.columns + column], sums[tap]);
          });
        };
        Value due = in_strip(step + row);
        if (spec_.rows_loaded() == 1) due = due & is_loaded(loaded_row(step));
        b_.branch(due, {&sums}, [&] {
          for (int column = 0; column < spec_.columns; ++column)
            spec_.ragged&& column > 0
                ? b_.branch(held_.has(2, held_column_ + column), {&sums}, [&] { add(column); })
                : add(column);
        });
      }
      dy.erase(dy.begin(), dy.begin() + spec_.columns);
    });
    write_part(sums);
  }

 private:
  Value zeros() const { return b_.zero(ir::Type::vector(DType::F32, spec_.width)); }
  Value loaded_row(Value step) const { return step * spec_.rows_loaded() + p_["row_origin"]; }
  // The step that loads a row, but none before the warm-up.
  Value step_of(Value row) const {
    return max(row - loaded_row(first_ - spec_.warm_up()), 0) / spec_.rows_loaded() +
           (first_ - spec_.warm_up());
  }
  Value is_loaded(Value row) const { return (row >= top_) & (row < bottom_); }
  Value in_strip(Value step) const { return (step >= first_) & (step < end_); }

  // The products of one held element: which loaded element, and which tap.
  void each_tap(int row, int column, const std::function<void(int, int)>& take) const {
    for (int i = 0; i < spec_.rows_loaded(); ++i)
      for (int j = 0; j < spec_.columns_loaded(); ++j)
        if (const int down = spec_.tap(0, i, row), along = spec_.tap(1, j, column);
            down >= 0 && along >= 0)
          take(i * spec_.columns_loaded() + j, down * spec_.taps[1] + along);
  }

  // A step's rows as they are in memory. In the weight gradient a row of dy follows.
  std::vector<Value> fetch(Value step) const {
    std::vector<Value> all;
    const auto add_row = [&](const Images& from, Value row, Value wanted, Value column, int count) {
      const Value start = from.offset(image_, row, column) + channel_;
      for (int j = 0; j < count; ++j)
        all.push_back(from.words(start + from.strides[2] * j,
                                 wanted & (active_ & from.has(2, column + j)), spec_.width));
    };
    for (int i = 0; i < spec_.rows_loaded(); ++i) {
      const Value row = loaded_row(step) + i;
      add_row(input_, row, is_loaded(row), loaded_column_, spec_.columns_loaded());
    }
    if (const Value row = step + spec_.warm_up(); spec_.pass == ConvPass::Weights)
      add_row(held_, row, in_strip(row), held_column_, spec_.columns);
    return all;
  }

  std::vector<Value> first_loads(Value begin) const {
    std::vector<Value> all;
    for (int i = 0; i < spec_.ahead; ++i)
      for (const Value words : fetch(begin + i)) all.push_back(words);
    return all;
  }

  // A round of `ahead` steps leaves each load in the registers that it was started in.
  void slide(Value begin, Value end, std::vector<Value>& loads, const Carried& carried,
             const std::function<void(Value step, const std::vector<Value>& loaded)>& body) const {
    b_.loop(begin, end, b_.integer(spec_.ahead), carried + Carried{&loads}, [&](Value start) {
      auto own = loads.begin();
      for (int i = 0; i < spec_.ahead; ++i) {
        std::vector<Value> loaded;
        for (const Value next : fetch(start + (i + spec_.ahead)))
          loaded.push_back(floats_in(std::exchange(*own++, next), spec_.dtype));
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

  void finish(Value row, int column, Value sum) const {
    const Value offset =
        held_.offset(image_, row, held_column_) + channel_ + held_.strides[2] * column;
    Value inside = active_ & held_.has(2, held_column_ + column);
    if (spec_.rows_finished() > 1) inside = inside & held_.has(1, row);
    if (residual_) sum = sum + residual_->read(offset, inside, spec_.width);
    held_.write(offset, inside, activate(spec_.epilogue.activation, sum));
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
      b_.loop(thread_, count * window, b_.integer(kDepthwiseThreads), {}, [&](Value index) {
        Value total = b_.real(0);
        b_.loop(b_.integer(0), p_["slots"], b_.integer(1), {&total}, [&](Value slot) {
          total = total + b_.op(Opcode::Load, {advance(lds, slot * slot_size + index * 4)}, {0, 4},
                                DType::F32);
        });
        const Value at = index + (index / window * (spec_.width - 1) + channel) * window;
        b_.op(Opcode::Store, {offset_by(start, at), total}, {0, 4});
      });
    }
  }

  Builder& b_;
  const DepthwiseSpec& spec_;
  Parameters p_ = depthwise_signature(spec_).declare(b_);
  Images input_{p_, "input"};
  Images held_{p_, spec_.pass == ConvPass::Weights ? "other" : "result"};
  std::optional<Images> residual_ =
      spec_.epilogue.residual ? std::optional(Images(p_, "residual", "result")) : std::nullopt;
  Divisor lanes_ = p_.divisor("lanes");
  Value thread_ = b_.op(Opcode::ThreadIdX);
  Value part_, lane_, first_run_, image_, channel_, active_;
  Value loaded_column_, held_column_;  // the first of each
  Value first_, end_;                  // the steps that finish the strip's rows
  Value top_, bottom_;                 // the rows of the input that they need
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
  return width * (window() + rows_held() * columns + loaded) +
         ahead * fetched * width * bytes(dtype) / 4 + 2 * (loaded + columns) + 20;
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
                              {"ragged", spec.ragged},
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
