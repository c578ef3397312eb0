#include "emulator/timing/loop_skip.h"

#include <algorithm>
#include <compare>
#include <optional>
#include <utility>

namespace rocke::emu {
namespace {

using Words = std::vector<uint32_t>;

struct Iteration {
  std::vector<Run> runs;
  std::vector<std::strong_ordering> orders;  // of the sides of its comparisons
  Words values;                              // that its ops give, and then all registers
};

class LoopTrials {
 public:
  LoopTrials(Wave& wave, const Op& branch, const Program& program, const ProgramSlice& slice)
      : wave_(wave), branch_(branch), program_(program), slice_(slice), head_(wave.next) {
    for (const uint16_t reg : slice.written) append(reg, start_);
    step_.resize(start_.size());
  }

  SkippedIterations run() {
    const int64_t alike = count_alike();
    move_to(alike);
    return {alike, alike > 0 ? first_->runs : std::vector<Run>{}, executed_};
  }

 private:
  int64_t count_alike() {
    first_ = iteration(0);
    if (!first_) return 0;
    std::ranges::transform(std::span(first_->values).last(start_.size()), start_, step_.begin(),
                           std::minus{});
    second_ = iteration(1);
    if (!second_ || !is_alike(*second_, 1)) return 1;

    int64_t alike = 2, most = iterations_before_a_carry();
    for (bool bounded = false; alike < most;) {
      const int64_t tried = bounded ? (alike + most + 1) / 2 : std::min(4 * alike, most);
      const std::optional<Iteration> last = iteration(tried - 1);
      if (last && is_alike(*last, tried - 1)) {
        alike = tried;
      } else {
        most = tried - 1;
        bounded = true;
      }
    }
    return alike;
  }

  // Every value lies on the line through those of the first two iterations.
  bool is_alike(const Iteration& other, int64_t number) const {
    if (other.runs != first_->runs || other.orders != first_->orders) return false;
    const auto times = static_cast<uint32_t>(number);
    const Words &first = first_->values, &second = second_->values;
    for (size_t i = 0; i < first.size(); ++i)
      if (other.values[i] != first[i] + times * (second[i] - first[i])) return false;
    const std::span registers = std::span(other.values).last(start_.size());
    for (size_t i = 0; i < start_.size(); ++i)
      if (registers[i] != start_[i] + (times + 1) * step_[i]) return false;
    return true;
  }

  // Until a value passes a multiple of 2^31, the order of two sides changes only one way.
  int64_t iterations_before_a_carry() const {
    constexpr int64_t kHalf = int64_t{1} << 31;
    int64_t most = kHalf;
    for (size_t i = 0; i < first_->values.size(); ++i) {
      const int64_t step = static_cast<int32_t>(second_->values[i] - first_->values[i]);
      const int64_t within = first_->values[i] % kHalf;
      if (step != 0) most = std::min(most, step > 0 ? (kHalf - 1 - within) / step : within / -step);
    }
    return most;
  }

  std::span<uint32_t> words_of(int reg) const {
    return reg >= kFirstVector ? std::span(wave_.v(reg), wave_.lanes) : std::span(&wave_.s[reg], 1);
  }
  void append(int reg, Words& words) const {
    const std::span own = words_of(reg);
    words.insert(words.end(), own.begin(), own.end());
  }

  void move_to(int64_t number) {
    size_t i = 0;
    for (const uint16_t reg : slice_.written) {
      for (uint32_t& word : words_of(reg)) {
        word = start_[i] + static_cast<uint32_t>(number) * step_[i];
        ++i;
      }
    }
    wave_.next = head_;
  }

  void note_orders(const Op& op, Iteration& result) const {
    for (const RegisterRange& range : op.reads) {
      for (int reg = range.first; range.role == Role::Plain && reg < range.end(); ++reg) {
        for (const int lane : EachLane{op.kind == InstructionClass::Scalar ? 1 : wave_.exec()}) {
          const uint32_t side = range.vector() ? wave_.v(reg)[lane] : wave_.s[reg];
          result.orders.push_back(side <=> op.other_side(wave_, reg, lane));
        }
      }
    }
  }

  std::optional<Iteration> iteration(int64_t number) {
    constexpr size_t kMostRuns = 256;
    using enum InstructionClass;
    move_to(number);
    executed_ += slice_.written.size() / 4;
    Iteration result;
    for (uint32_t first = head_; result.runs.size() < kMostRuns; ++executed_) {
      const Op& op = program_.ops[slice_.next[wave_.next]];
      if (op.locate || op.relative || op.skippable || op.sets_mode || op.kind == End ||
          op.kind == Unsupported || (op.kind == Branch && !op.target))
        return std::nullopt;
      wave_.op = &op;
      wave_.next = op.index + 1;
      if (op.other_side) note_orders(op, result);
      if (op.kind != Barrier) run_in_slice(wave_, op);
      for (const RegisterRange& range : op.writes)
        for (int reg = range.first; reg < range.end(); ++reg) append(reg, result.values);
      if (ends_run(op))
        result.runs.push_back({std::exchange(first, wave_.next), op.index, wave_.next});
      if (&op != &branch_) continue;
      if (wave_.next != head_) return std::nullopt;
      for (const uint16_t reg : slice_.written) append(reg, result.values);
      return result;
    }
    return std::nullopt;
  }

  Wave& wave_;
  const Op& branch_;
  const Program& program_;
  const ProgramSlice& slice_;
  const uint32_t head_;
  Words start_, step_;  // of every register that the slice writes
  std::optional<Iteration> first_, second_;
  uint64_t executed_ = 0;
};

}  // namespace

SkippedIterations skip_iterations(Wave& wave, const Op& branch, const Program& program,
                                  const ProgramSlice& slice) {
  return LoopTrials(wave, branch, program, slice).run();
}

}  // namespace rocke::emu
