// With z a token's logits after scale and cap, t its target, e the smoothing and V the vocabulary:
//
//   loss        = log sum exp z - (1 - e) z[t] - e mean z
//   gradient[j] = scale (softmax(z)[j] - (1 - e) [j = t] - e / V) slope of the cap at j
//
// A row takes two passes. The first finds the largest z, the sum of the exponentials and the sum of
// z. The second writes the gradient over the logits. A large vocabulary's row fills a compute unit,
// so no other workgroup could load while this one stores. It therefore makes the first pass over
// its next row and the second over its present row together, a step of each at a time:
//
//   step               0     1    ...  kept - 1    kept       kept + 1 ...
//   between passes   |        in LDS            | registers | read again    |
//
//   1. The loads for the next step start.
//   2. This step's logits of the next row change places with those of the present row.
//   3. The former join the thread's sums, and the latter are stored as gradients.
//   4. After a row's last step, the threads exchange their sums. The one that holds the target
//      writes the loss, and after the second pass adds the target's term to its gradient.
//
// A thread touches only its own elements, so the steps need no barrier. An ignored token has a loss
// and a gradient of zero, whatever its logits hold. A target outside the vocabulary gives NaN.
#include "kernels/loss/token_loss.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <numbers>
#include <utility>

#include "ir/math.h"
#include "kernels/common/access.h"
#include "kernels/common/checks.h"
#include "kernels/common/optional_tensor.h"
#include "support/numbers.h"
#include "tile/arithmetic.h"
#include "tile/reduce.h"
#include "tile/widen.h"

namespace rocke {
namespace {

using namespace tile;

constexpr int kLossUnitThreads = 1024;  // of a compute unit, each with 64 registers

struct TokenLossSpec : TokenLossConfig {
  DType dtype = DType::BF16, target = DType::I64;
  bool smooths = false, caps = false, gradients = false, divides = false;
  OptionalTensor dloss;

  int width() const { return kChunkBytes / bytes(dtype); }
  int step() const { return threads * runs * width(); }
};

std::vector<Setting> settings_of(TokenLossSpec& spec) {
  return {{"dtype", spec.dtype},     {"threads", spec.threads},
          {"runs", spec.runs},       {"kept", spec.kept},

          {"target", spec.target},   {"smooths", spec.smooths},
          {"caps", spec.caps},       {"gradients", spec.gradients},
          {"divides", spec.divides}, tensor_setting("dloss", spec.dloss)};
}

// The kernel works on u, which is a logit or else the tanh of the cap, and z is `unit` times u.
Signature signature_of(const TokenLossSpec& spec) {
  Signature all = Signature()
                      .integers({"tokens", "vocabulary"})
                      .integers({"ignore_index"}, DType::I64)
                      .tensor("logits", spec.dtype, 2)
                      .tensor("target", spec.target, 1)
                      .tensor("losses", DType::F32, 1);
  for (const char* name : {"unit", "inverse_cap", "smoothing", "factor"}) all.real(name);
  if (spec.dloss.present) all.tensor("dloss", spec.dloss.dtype, 1);
  if (spec.divides) all.tensor("divisor", DType::F32);
  return all;
}

class TokenLossKernel {
 public:
  TokenLossKernel(Builder& b, const TokenLossSpec& spec) : b_(b), spec_(spec) {}

  void build() {
    const Value apart = b_.op(Opcode::GridDimX), first = b_.op(Opcode::BlockIdX);
    const Value none = b_.real(0), no = b_.zero(DType::I1);
    Runs ahead = load(first, zero_), held(spec_.runs, b_.zero(words_));
    Row present = {none, none, none, none, zero_, zero_, no};
    const Carried carried = {&ahead,           &held,
                             &present.largest, &present.of_power,
                             &present.of_all,  &present.of_target,
                             &present.column,  &present.mask,
                             &present.exists};
    const Value end = spec_.gradients ? tokens_ + apart : tokens_;
    b_.loop(first, end, apart, carried, [&](Value next) {
      const Value token = min(next, tokens_ - 1);
      const Value target = wide(p_.tensor("target").load({token}));
      const Value scale = spec_.gradients ? scale_of(token) : none;
      Sums sums = {b_.real(-FLT_MAX), none, none};
      b_.loop(
          zero_, vocabulary_, b_.integer(spec_.step()),
          {&ahead, &held, &sums.largest, &sums.powers, &sums.logits}, [&](Value start) {
            const Value last = start >= vocabulary_ - spec_.step();
            const Runs fresh = std::exchange(ahead, load(select(last, next + apart, next),
                                                         select(last, 0, start + spec_.step())));
            Runs waited;
            if (spec_.gradients)
              waited = exchanged(fresh, held, select(present.exists, next - apart, tokens_), start);
            b_.branch(
                last, {&sums.largest, &sums.powers, &sums.logits},
                [&] { take_in(sums, fresh, start); }, [&] { take_in(sums, fresh, {}); });
            if (spec_.gradients)
              b_.when(present.exists,
                      [&] { write_gradients(present, waited, next - apart, start); });
          });
      if (spec_.gradients)
        write_if(present.exists & (present.mask < 0) & holds(present.column),
                 place(next - apart, present.column), convert(present.of_target, spec_.dtype));
      prefetch(next + apart);
      present = finish_sums(sums, next, target, scale);
    });
  }

 private:
  using Runs = std::vector<Value>;  // a thread's part of a step, as words

  // A thread's own, under its largest so far. That is never -inf, which would give NaN.
  struct Sums {
    Value largest, powers, logits;
  };

  // What the second pass needs. A gradient is power * of_power + of_all, times the cap's slope.
  struct Row {
    Value largest, of_power, of_all;
    Value of_target, column;  // the whole gradient at the target's column
    Value mask;               // all ones, or zero for an ignored token
    Value exists;
  };

  static Value spread(Value scalar, Value like) { return splat(scalar, like.type().count); }
  Value column_of(Value start, int run) const {
    return start + (team_.thread() + run * spec_.threads) * spec_.width();
  }
  Value holds(Value column) const {
    return equal(column / spec_.width() % spec_.threads, team_.thread());
  }
  Value place(Value row, Value column) const {
    return offset_by(p_.tensor("logits").pointer({row}), column);
  }

  Runs load(Value row, Value start) const {
    Runs runs;
    for (int run = 0; run < spec_.runs; ++run) {
      const Value column = column_of(start, run);
      runs.push_back(bitcast(
          read_if((row < tokens_) & (column < vocabulary_), place(row, column), spec_.width()),
          words_));
    }
    return runs;
  }

  // Keeps memory busy while the threads exchange their sums, with two steps after a row's first.
  void prefetch(Value row) const {
    if (!team_.target().has(Feature::Tma)) return;
    const Value count = min(vocabulary_ - spec_.step(), 2 * spec_.step()) & -spec_.width();
    b_.when(equal(team_.thread(), 0) & (row < tokens_) & (count > 0), [&] {
      b_.op(Opcode::BulkPrefetch,
            {place(row, b_.integer(spec_.step())), count * bytes(spec_.dtype)});
    });
  }

  // Puts `fresh` where this step waits for the second pass, and gives what waited there.
  Runs exchanged(const Runs& fresh, Runs& held, Value row, Value start) const {
    Runs waited = held;
    const int kept = spec_.kept * spec_.step();
    const auto from_lds = [&] {
      for (int run = 0; kept > 0 && run < spec_.runs; ++run) {
        const Value at = advance(lds_, column_of(start, run) * bytes(spec_.dtype));
        b_.branch(row < tokens_, {&waited[run]},
                  [&] { waited[run] = b_.op(Opcode::Load, {at}, {0, kChunkBytes}, words_); });
        b_.op(Opcode::Store, {at, fresh[run]}, {0, kChunkBytes});
      }
    };
    b_.branch(start < kept, {&waited, &held}, from_lds, [&] {
      b_.branch(
          equal(start, kept), {&waited, &held}, [&] { held = fresh; },
          [&] { waited = load(row, start); });
    });
    return waited;
  }

  Value capped(Value x) const {
    return spec_.caps ? ir::tanh(x * spread(p_["inverse_cap"], x)) : x;
  }

  Value values_of(Value words) const { return capped(floats_in(words, spec_.dtype)); }

  Value power(Value u, Value largest) const {
    return ir::each(Opcode::Exp2, (u - spread(largest, u)) * spread(exponent_, u));
  }

  // In pairs, so that few of the steps wait for each other.
  static Value combined(std::vector<Value> values, const Combine& combine) {
    for (size_t i = 0; i + 1 < values.size(); i += 2)
      values.push_back(combine(values[i], values[i + 1]));
    return values.back();
  }

  // With `start`, the step may reach past the end of the row.
  void take_in(Sums& sums, const Runs& runs, Value start) const {
    std::vector<Value> all, terms = {sums.logits};
    for (int run = 0; run < spec_.runs; ++run) {
      const Value values = values_of(runs[run]);
      for (int i = 0; i < spec_.width(); ++i) {
        const Value u = slice(values, i);
        const Value inside = start ? vocabulary_ - column_of(start, run) > i : Value();
        all.push_back(inside ? select(inside, u, -HUGE_VAL) : u);
        terms.push_back(inside ? select(inside, u, 0.0) : u);
      }
    }
    if (spec_.smooths) sums.logits = combined(terms, std::plus());
    const Value largest = max(combined(all, maximum), sums.largest);
    for (Value& each : all) each = power(each, largest);
    sums.powers = fma(sums.powers, power(sums.largest, largest), combined(all, std::plus()));
    sums.largest = largest;
  }

  Value scale_of(Value token) const {
    Value scale = p_["factor"];
    if (spec_.dloss.present) scale = scale * convert(p_.tensor("dloss").load({token}), DType::F32);
    return spec_.divides ? scale / element_at(p_["divisor"]) : scale;
  }

  Value gradient(const Row& row, Value u, Value term) const {
    const Value of_z = fma(power(u, row.largest), spread(row.of_power, u), spread(term, u));
    return spec_.caps ? of_z * fma(0.0 - u, u, 1.0) : of_z;
  }

  // A NaN need not win the maximum, since it reaches the sum.
  Row finish_sums(const Sums& own, Value token, Value target, Value scale) const {
    const Value ignored = equal(target, p_["ignore_index"]);
    const Value valid = (target >= 0) & (target < wide(vocabulary_));
    Row row = {.column = select(valid, convert(target, DType::I32), 0),
               .mask = select(ignored, zero_, -1),
               .exists = token < tokens_};
    const Value writes = row.exists & holds(row.column);
    const Value logit = read_if(writes, place(token, row.column));
    row.largest = reduce_team(team_, own.largest, maximum);
    const Value sum = reduce_team(team_, own.powers * power(own.largest, row.largest), std::plus());
    const Value chosen = capped(convert(logit, DType::F32));
    const Value smoothing = p_["smoothing"], count = convert(vocabulary_, DType::F32);
    Value below = row.largest - chosen;
    if (spec_.smooths)
      below = (1.0 - smoothing) * below +
              smoothing * (row.largest - reduce_team(team_, own.logits, std::plus()) / count);
    const Value loss = select(valid, fma(below, p_["unit"], ir::log(sum)), std::nan(""));
    write_if(writes, p_.tensor("losses").pointer({token}), select(ignored, 0.0, loss));

    scale = select(valid, scale, std::nan(""));
    row.of_power = scale / sum;
    row.of_all = spec_.smooths ? 0.0 - scale * smoothing / count : b_.real(0);
    row.of_target = gradient(row, chosen, row.of_all - scale * (1.0 - smoothing));
    return row;
  }

  void write_gradients(const Row& row, const Runs& runs, Value token, Value start) const {
    for (int run = 0; run < spec_.runs; ++run) {
      const Value column = column_of(start, run);
      const Value rounded = convert(gradient(row, values_of(runs[run]), row.of_all), spec_.dtype);
      write_if(column < vocabulary_, place(token, column),
               bitcast(rounded, words_) & splat(row.mask, words_.count));
    }
  }

  Builder& b_;
  const TokenLossSpec& spec_;
  const Team team_{b_, spec_.threads};
  const Parameters p_ = signature_of(spec_).declare(b_);
  const ir::Type words_ = ir::Type::vector(DType::I32, kChunkBytes / 4);
  const Value zero_ = b_.integer(0), tokens_ = p_["tokens"], vocabulary_ = p_["vocabulary"];
  const Value exponent_ = p_["unit"] * std::numbers::log2e;
  const Value lds_ = spec_.kept == 0
                         ? Value()
                         : b_.allocate_lds(int64_t{spec_.kept} * spec_.step() * bytes(spec_.dtype));
};

void check_token_loss(const TokenLossSpec& spec) {
  if (!is_power_of_two(spec.threads) || spec.threads < 64 || spec.threads > kMaxBlockSize)
    fail("threads is {}, but must be a power of two from 64 to {}.", spec.threads, kMaxBlockSize);
  check_range("runs", spec.runs, 1, 4);
  require_float("the logits", spec.dtype);
  require_float("dloss", spec.dloss.dtype);
  require_index("target", spec.target);
}

// The steps that fit in a workgroup's share of LDS, beside its exchange and what the GPU reserves.
int steps_in_lds(const TokenLossSpec& spec, const Target& target) {
  const int share = target.lds_bytes / kLossUnitThreads * spec.threads - 1280;
  return std::max(share, 0) / (spec.step() * bytes(spec.dtype));
}

ir::KernelDef build_token_loss(const Settings& settings, const Target& target) {
  const auto spec = settings.as<TokenLossSpec>(TokenLossSpec{{256, 2, 0}});
  check_token_loss(spec);
  check_range("kept", spec.kept, 0, steps_in_lds(spec, target));
  Builder b(format("token_loss_{}_{}x{}{}", name(spec.dtype), spec.threads, spec.runs,
                   spec.gradients ? "_gradients" : ""),
            &target);
  b.definition().block_size = spec.threads;
  if (target.has(Feature::Ptx)) b.definition().min_waves = 8;
  TokenLossKernel(b, spec).build();
  return std::move(b).finish();
}

}  // namespace

const Family& token_loss_family() {
  static const Family family{"token_loss", build_token_loss};
  return family;
}

void add_token_losses(Planner& planner, const TokenLossJob& job, TokenLossConfig config) {
  const Target& target = planner.machine.target;
  const int64_t tokens = job.logits.size(0), vocabulary = job.logits.size(1);
  TokenLossSpec spec{config,
                     job.logits.dtype,
                     job.target.dtype,
                     job.smoothing > 0,
                     job.softcap.has_value(),
                     job.factor.has_value(),
                     job.divisor.has_value()};
  if (job.dloss) spec.dloss = {true, job.dloss->dtype};
  if (config.threads < 0) spec.threads = 64;
  check_token_loss(spec);
  const auto later_steps = [&] { return (vocabulary - 1) / spec.step(); };
  while (config.threads < 0 && spec.threads < kLossUnitThreads &&
         later_steps() > steps_in_lds(spec, target))
    spec.threads *= 2;
  if (config.kept < 0)
    spec.kept = static_cast<int>(std::min<int64_t>(later_steps(), steps_in_lds(spec, target)));
  if (!spec.gradients) spec.kept = 0;

  NamedArguments arguments = {{"tokens", tokens},
                              {"vocabulary", vocabulary},
                              {"ignore_index", job.ignore_index},
                              {"logits", job.logits},
                              {"target", job.target},
                              {"losses", job.losses},
                              {"unit", job.softcap.value_or(job.logit_scale)},
                              {"inverse_cap", job.logit_scale / job.softcap.value_or(1)},
                              {"smoothing", job.smoothing},
                              {"factor", job.factor.value_or(1)}};
  if (job.dloss) arguments.set("dloss", *job.dloss);
  if (job.divisor) arguments.set("divisor", *job.divisor);
  const int64_t resident = planner.machine.compute_units * (kLossUnitThreads / spec.threads);
  const int64_t workgroups = ceil_div(tokens, ceil_div(tokens, resident));
  planner.add({.family = &token_loss_family(),
               .spec = Settings::of(spec, 4),
               .launch = {.grid = {static_cast<uint32_t>(workgroups)},
                          .block = {static_cast<uint32_t>(spec.threads)},
                          .arguments = signature_of(spec).pack(arguments)},
               .auxiliary = true});
}

}  // namespace rocke
