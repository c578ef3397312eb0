// Each product is the loop of gemm/streamed_loop.h. A choice is one entry of topk_ids.
//
//   Hidden    a workgroup for each expert and tile   x[token]       -> hidden[choice]
//   Results   the same                               hidden[choice] -> results[choice]
//   Sum       a thread for each element              results        -> out[token]
//   Down      a workgroup for each token and tile    hidden         -> out[token]
//
// A workgroup of the first two reads all the ids to find its expert's choices, and leaves if there
// are none. Where there are fewer choices than experts, the grid has the choices instead, and the
// first that names an expert stands for it. Down takes the place of Results and Sum where tokens
// seldom share an expert: its waves take the token's choices, and their sums meet in LDS.
//
// Beside float16, the hidden values are held in float32, with the largest of each 16. A power of
// two then brings each row to the top of float16's range on its way to the atom.
#include "kernels/moe/few_tokens_kernel.h"

#include <cmath>

#include "ir/math.h"
#include "ir/narrow.h"
#include "kernels/common/access.h"
#include "kernels/gemm/spec.h"
#include "kernels/moe/few_tokens.h"
#include "support/error.h"
#include "support/numbers.h"
#include "tile/exchange.h"

namespace rocke {
namespace {

using namespace tile;
using FewStage = FewTokensSpec::Stage;

constexpr int kLoadsAtOnce = 4;  // of peaks or results

bool is_there(DType type) { return type != DType::I1; }

Value largest_of_lanes(Value x, int lanes) {
  for (int bit = 1; bit < lanes; bit *= 2) x = max(x, exchange(x, bit));
  return x;
}

class FewTokensKernel {
 public:
  FewTokensKernel(Builder& b, const FewTokensSpec& spec)
      : b_(b),
        spec_(spec),
        p_(few_tokens_signature(spec).declare(b)),
        team_(b, b.definition().block_size),
        lanes_(team_.target().wave_size),
        lane_(team_.thread() % lanes_) {}

  void by_expert(const StreamPlan& plan) const {
    const StreamLoop loop(team_, plan);
    const int most = spec_.shape.tokens();
    const Value list =
        advance(b_.allocate_lds(int64_t{4} * most * spec_.shape.waves), team_.wave() * (4 * most));
    const Value slot = b_.op(Opcode::BlockIdY);
    const Value by_choice = p_["choices"] < p_["experts"];
    Value expert = slot;
    b_.branch(by_choice, {&expert}, [&] { expert = expert_of(id_of(slot)); });
    expert = uniform(expert);
    Value done = b_.integer(0), count = select(expert >= 0, b_.integer(1), 0);
    b_.loop_while(
        {&done, &count}, [&] { return done < count; },
        [&] {
          count = list_choices(expert, done, list);
          b_.branch(by_choice & equal(done, 0), {&count}, [&] {
            const Value first = b_.op(Opcode::Load, {list}, {0, 4}, DType::I32);
            count = select(equal(uniform(first), slot), count, 0);
          });
          b_.when(done < count, [&] {
            const Value taken = min(count - done, most);
            const Value choices =
                b_.op(Opcode::Load, {advance(list, min(lane_, taken - 1) * 4)}, {0, 4}, DType::I32);
            multiply_choices(loop, plan, expert, choices, taken);
          });
          done = done + most;
          b_.when(done < count, [&] { team_.sync(); });
        });
  }

  void by_token(const StreamPlan& plan) const {
    const StreamLoop loop(team_, plan);
    const Value token = b_.op(Opcode::BlockIdY), first = team_.wave() % spec_.waves_along_k;
    std::vector<Value> sums = loop.zeros(), biases(loop.lane_rows().size(), b_.real(0));
    b_.loop(team_.wave() / spec_.waves_along_k, p_["k"],
            b_.integer(spec_.shape.waves / spec_.waves_along_k), {&sums, &biases}, [&](Value j) {
              const Value expert = uniform(expert_at(token, j));
              const Value given = p_.tensor("weights").load({token, j});
              b_.branch(expert >= 0, {&sums, &biases}, [&] {
                const Value choice = token * p_["k"] + j;
                const std::vector<Value> own = biases_of(loop, expert);
                const Value factor = range_factors(choice, 1);
                const std::vector<Value> products = loop.multiply(
                    matrix_of(expert), [&](Value) { return reader(choice, factor); }, first,
                    spec_.waves_along_k);
                const Value weight = convert(given, DType::F32);
                for (size_t i = 0; i < sums.size(); ++i) {
                  const int count = sums[i].type().count;
                  sums[i] = fma(factor ? products[i] * splat(1.0 / factor, count) : products[i],
                                splat(weight, count), sums[i]);
                }
                for (size_t i = 0; i < own.size(); ++i)
                  biases[i] = select(equal(first, 0),
                                     fma(convert(own[i], DType::F32), weight, biases[i]), 0.0);
              });
            });
    loop.leave(sums, [&](int row, Value, Value sum) {
      return is_there(spec_.bias) ? sum + biases[row] : sum;
    });
    team_.sync();
    b_.loop(team_.thread(), min(p_["N"] - origin(), spec_.columns()), b_.integer(team_.threads()),
            {}, [&](Value column) {
              write_token(token, origin() + column, loop.sum(b_.integer(0), column));
            });
  }

  void sum() const {
    const Value token = b_.op(Opcode::BlockIdY);
    const Value column = b_.op(Opcode::BlockIdX) * kSumThreads + team_.thread();
    b_.when(column < p_["N"], [&] {
      Value total = b_.real(0);
      b_.loop(b_.integer(0), p_["k"], b_.integer(2 * kLoadsAtOnce), {&total}, [&](Value first) {
        std::vector<std::array<Value, 3>> terms;
        for (int i = 0; i < 2 * kLoadsAtOnce; ++i) {
          const Value j = min(first + i, p_["k"] - 1);
          terms.push_back({(first + i < p_["k"]) & (expert_at(token, j) >= 0),
                           p_.tensor("weights").load({token, j}),
                           p_.tensor("from").load({token * p_["k"] + j, column})});
        }
        for (const auto& [counts, weight, result] : terms)
          total = select(counts, fma(result, convert(weight, DType::F32), total), total);
      });
      write_token(token, column, total);
    });
  }

 private:
  Value origin() const { return b_.op(Opcode::BlockIdX) * spec_.columns(); }

  Value id_of(Value choice) const {
    if (!is_there(spec_.ids)) return b_.integer(0);
    if (spec_.dense_ids) return element_at(offset_by(p_["ids"], choice));
    const auto [token, j] = p_.divisor("k").divide(choice);
    return p_.tensor("ids").load({token, j});
  }

  // It is -1 for an id that names none.
  Value expert_of(Value id) const {
    const Value count = convert(p_["experts"], id.type().element);
    return select(b_.op(Opcode::CmpUlt, {id, count}), convert(id, DType::I32), -1);
  }

  Value expert_at(Value token, Value j) const { return expert_of(id_of(token * p_["k"] + j)); }

  // Writes a tile of the expert's choices to the wave's list, from number `skipped` on, and gives
  // how many it has in all.
  Value list_choices(Value expert, Value skipped, Value list) const {
    const auto lanes_in = [&](Value mask) {
      return convert(b_.op(Opcode::Popcount, {mask}), DType::I32);
    };
    const Value lower = (b_.integer(1, DType::I64) << wide(lane_)) - 1;
    Value all = b_.integer(0);
    b_.loop(
        all, p_["choices"], b_.integer(int64_t{spec_.scans} * lanes_), {&all}, [&](Value first) {
          std::vector<Value> ids(spec_.scans);
          for (int i = 0; i < spec_.scans; ++i)
            ids[i] = id_of(min(first + lane_ + i * lanes_, p_["choices"] - 1));
          for (int i = 0; i < spec_.scans; ++i) {
            const Value choice = first + lane_ + i * lanes_;
            const Value names =
                equal(ids[i], convert(expert, ids[i].type().element)) & (choice < p_["choices"]);
            const Value mask = b_.op(Opcode::Ballot, {names});
            b_.branch(convert(mask, DType::I1), {&all}, [&] {
              const Value rank = all - skipped + lanes_in(mask & lower);
              b_.when(names & b_.op(Opcode::CmpUlt, {rank, b_.integer(spec_.shape.tokens())}),
                      [&] { b_.op(Opcode::Store, {advance(list, rank * 4), choice}, {0, 4}); });
              all = all + lanes_in(mask);
            });
          }
        });
    sync_wave(b_);
    return uniform(all);
  }

  Value of_lane(Value x, Value lane) const {
    return bitcast(b_.op(Opcode::Shuffle, {bitcast(x, DType::I32), lane}), x.type());
  }

  // Lane i holds the choice of the tile's token i, and the first `taken` count.
  void multiply_choices(const StreamLoop& whole, const StreamPlan& plan, Value expert,
                        Value choices, Value taken) const {
    const int most = spec_.shape.tokens(), sharing = lanes_ / most;
    const Value factors =
        spec_.from == DType::F32 ? range_factors(of_lane(choices, lane_ / sharing), most) : Value();
    const Value rows =
        spec_.stage == FewStage::Hidden ? p_.divisor("k").quotient(choices) : choices;
    const auto factor_of = [&](Value token) {
      return factors ? of_lane(factors, token * sharing) : Value();
    };
    const std::vector<Value> biases = biases_of(whole, expert);
    // Most experts have fewer choices than the tile, and then take a shorter loop.
    const std::function<void(int)> multiply = [&](int tokens) {
      const auto with_all = [&] {
        const StreamLoop loop = whole.for_tokens(tokens);
        const auto readers = [&](Value token) {
          return reader(of_lane(rows, token), factor_of(token));
        };
        loop.leave(loop.multiply(matrix_of(expert), readers, team_.wave(), spec_.shape.waves),
                   [&](int row, Value token, Value sum) {
                     if (factors) sum = sum * (1.0 / factor_of(min(token, most - 1)));
                     return biases.empty() ? sum
                                           : sum + select(equal(team_.wave(), 0),
                                                          convert(biases[row], DType::F32), 0.0);
                   });
      };
      const bool stages_fewer =
          tokens * spec_.shape.step() > 8 * lanes_ * (is_there(spec_.quantized) ? 1 : 2);
      if (tokens == 1 || !(stages_fewer || (plan.apart && tokens > plan.own))) return with_all();
      b_.branch(taken > tokens / 2, {}, with_all, [&] { multiply(tokens / 2); });
    };
    multiply(most);
    team_.sync();
    write_choices(whole, choices, taken);
  }

  // A wave takes 16 columns of a few tokens at once.
  void write_choices(const StreamLoop& loop, Value choices, Value taken) const {
    const int tokens = lanes_ / kPeakColumns, across = spec_.columns() / kPeakColumns;
    b_.loop(team_.wave(), ir::ceil_div(taken, tokens) * across, b_.integer(spec_.shape.waves), {},
            [&](Value piece) {
              const Value wanted = piece / across * tokens + lane_ / kPeakColumns,
                          token = min(wanted, taken - 1);
              const Value own = piece % across * kPeakColumns + lane_ % kPeakColumns,
                          column = origin() + own;
              const Value choice = of_lane(choices, token);
              Value x = loop.sum(token, spec_.interleaved ? own * 2 : own);
              x = spec_.gated
                      ? activate_gated(spec_.activation, spec_.clamp, x,
                                       loop.sum(token, spec_.interleaved ? own * 2 + 1
                                                                         : own + spec_.columns()))
                      : activate(spec_.activation, x);
              const Value inside = (wanted < taken) & (column < p_["N"]);
              b_.when(inside, [&] { p_.tensor("to").store({choice, column}, x); });
              if (spec_.stage != FewStage::Hidden || spec_.to != DType::F32) return;
              const Value peak = largest_of_lanes(select(inside, magnitude(x), 0.0), kPeakColumns);
              b_.when(inside & equal(lane_ % kPeakColumns, 0),
                      [&] { p_.tensor("peaks").store({choice, column / kPeakColumns}, peak); });
            });
  }

  void write_token(Value token, Value column, Value sum) const {
    if (spec_.shared) {
      Value shared = p_.tensor("shared").load({token, column});
      if (is_there(spec_.shared_logits))
        shared = shared * sigmoid(convert(p_.tensor("shared_logits").load({token}), DType::F32));
      sum = sum + shared;
    }
    if (is_there(spec_.residual))
      sum = sum + convert(p_.tensor("residual").load({token, column}), DType::F32);
    p_.tensor("to").store({token, column}, sum);
  }

  StreamedMatrix matrix_of(Value expert) const {
    const auto own = [&](std::string_view name) {
      return p_.tensor(name) ? p_.tensor(name).at(0, expert) : TensorView();
    };
    StreamedMatrix matrix{own("codes"), own("scale"), own("zero"), p_["N"] * (spec_.gated ? 2 : 1),
                          p_["K"],      {origin()}};
    if (spec_.interleaved)
      matrix.first_rows = {origin() * 2};
    else if (spec_.gated)
      matrix.first_rows.push_back(origin() + p_["N"]);
    return matrix;
  }

  // As they are stored, for each of the lane's rows.
  std::vector<Value> biases_of(const StreamLoop& loop, Value expert) const {
    if (!is_there(spec_.bias)) return {};
    const StreamedMatrix matrix = matrix_of(expert);
    std::vector<Value> biases = loop.lane_rows();
    for (Value& row : biases)
      row = p_.tensor("bias").load({expert, matrix.row_at(row, spec_.shape.rows())});
    return biases;
  }

  // What brings a row of float32 to the top of float16's range. The wave's lanes take `rows` of
  // them, in equal runs.
  Value range_factors(Value choice, int rows) const {
    if (spec_.from != DType::F32) return {};
    const int sharing = lanes_ / rows;
    const Value count = ir::ceil_div(p_["K"], kPeakColumns);
    Value peak = b_.real(0x1p-100);
    b_.loop(b_.integer(0), count, b_.integer(kLoadsAtOnce * sharing), {&peak}, [&](Value first) {
      for (int i = 0; i < kLoadsAtOnce; ++i)
        peak = max(peak, p_.tensor("peaks").load(
                             {choice, min(first + lane_ % sharing + i * sharing, count - 1)}));
    });
    return inverse_power_of_two(largest_of_lanes(peak, sharing)) * 0x1p14;
  }

  TokenReader reader(Value row, Value factor) const {
    const TensorView& from = p_.tensor("from");
    TokenReader made = token_reader(from.pointer({row}), from.step(1), spec_.width);
    if (!factor && !is_there(spec_.quantized)) return made;
    made.values = [this, factor, given = made.values](std::span<const Value> loaded) {
      const Value x = convert(given(loaded).eight, DType::F32);
      return factor ? TokenValues{convert(x * splat(factor, x.type().count), spec_.compute)}
                    : quantized(x);
    };
    return made;
  }

  // Eight values as the grouped products' rows are quantised. bfloat16 holds them exactly, and also
  // their product with a scale of E8M0.
  TokenValues quantized(Value x) const {
    const int count = x.type().count;
    const DType type = spec_.quantized;
    const bool micro = !spec_.weights.token_scales;
    // Magnitudes are in the order of their bits, and there NaN is the largest.
    Value bits = bitcast(b_.real(0x1p-100), DType::I32);
    for (int i = 0; i < count; ++i) bits = max(bits, bitcast(slice(x, i), DType::I32) & INT32_MAX);
    bits = largest_of_lanes(bits, (micro ? kMicroBlock : kTokenGroup) / count);
    const double limit = type == DType::I8 ? 127 : ir::minifloat(type).largest();
    const Value scale = bitcast(micro ? bits & 0x7F800000 : bits, DType::F32) /
                        (micro ? std::ldexp(1.0, std::ilogb(limit)) : limit);
    x = x * splat(1.0 / scale, count);
    x = is_sub_byte(type) ? unpacked(ir::encode(x, ir::minifloat(type), true), type)
                          : convert(saturate(x, type), DType::F32);
    if (micro) return {convert(x * splat(scale, count), spec_.compute)};
    return {convert(x, spec_.compute), scale};
  }

  Builder& b_;
  const FewTokensSpec& spec_;
  const Parameters p_;
  const Team team_;
  const int lanes_;
  const Value lane_;
};

ir::KernelDef build_few_tokens(const Settings& settings, const Target& target) {
  const auto spec = settings.as<FewTokensSpec>();
  const StreamPlan plan = checked_few_tokens(spec, target);
  const std::array names = {"hidden", "results", "sum", "down"};
  Builder b(format("moe_few_{}", names.at(static_cast<size_t>(spec.stage))), &target);
  b.definition().block_size =
      spec.stage == FewStage::Sum ? kSumThreads : spec.shape.waves * target.wave_size;
  b.definition().min_waves = spec.shape.min_waves;
  const FewTokensKernel kernel(b, spec);
  if (spec.stage == FewStage::Sum)
    kernel.sum();
  else if (spec.stage == FewStage::Down)
    kernel.by_token(plan);
  else
    kernel.by_expert(plan);
  return std::move(b).finish();
}

}  // namespace

std::vector<Setting> settings_of(FewTokensSpec& s) {
  return {{"stage", s.stage, {"hidden", "results", "sum", "down"}},
          {"w_dtype", s.weights.matrix.dtype},
          {"w", s.weights.matrix.memory},
          packing_setting("packed", s.weights.matrix),
          block_setting("scale", s.weights.scale),
          block_setting("zero", s.weights.zero),
          {"ragged_n", s.weights.ragged[0]},
          {"ragged_k", s.weights.ragged[1]},
          {"tile", s.shape.tile},
          {"waves", s.shape.waves},
          {"stages", s.shape.stages},

          {"min_waves", s.shape.min_waves},
          {"waves_along_k", s.waves_along_k},
          {"compute", s.compute},
          {"from", s.from},
          {"to", s.to},
          {"width", s.width},
          {"scans", s.scans},
          {"dense_ids", s.dense_ids},
          {"ids", s.ids},
          {"weights", s.choice_weights},
          {"bias", s.bias},
          {"shared_logits", s.shared_logits},
          {"residual", s.residual},
          {"shared", s.shared},
          {"quantized", s.quantized},
          {"token_scales", s.weights.token_scales},
          {"activation", s.activation},
          {"gated", s.gated},
          {"interleaved", s.interleaved},
          clamp_setting(s.clamp)};
}

Signature few_tokens_signature(const FewTokensSpec& spec) {
  Signature signature;
  signature.integers({"N", "K", "experts", "choices"}).divisor("k");
  signature.tensor("from", spec.from, 2, {1, spec.width, true}).tensor("to", spec.to, 2);
  const auto optional = [&](std::string_view name, DType type, int rank) {
    if (is_there(type)) signature.tensor(name, type, rank);
  };
  optional("ids", spec.ids, 2);
  optional("weights", spec.choice_weights, 2);
  optional("bias", spec.bias, 2);
  optional("shared_logits", spec.shared_logits, 1);
  optional("residual", spec.residual, 2);
  if (spec.shared) signature.tensor("shared", DType::F32, 2);
  if (spec.stage == FewStage::Sum) return signature;
  if (spec.hidden() == DType::F32) signature.tensor("peaks", DType::F32, 2);
  const auto& [matrix, scale, zero, ragged, token_scales, rescued] = spec.weights;
  signature.tensor("codes", matrix.dtype, 3, matrix.memory);
  if (scale) signature.tensor("scale", scale->matrix.dtype, 3, scale->matrix.memory);
  if (zero) signature.tensor("zero", zero->matrix.dtype, 3, zero->matrix.memory);
  return signature;
}

StreamPlan checked_few_tokens(const FewTokensSpec& spec, const Target& target) {
  const auto refuse = [](std::string_view why) {
    if (!why.empty()) fail("few_tokens cannot run this layer: {}.", why);
  };
  refuse(spec.weights.obstacle(spec.compute));
  if (spec.weights.scale) check_blocks(*spec.weights.scale, kScaleB);
  if (spec.weights.zero) check_blocks(*spec.weights.zero, kZeroB);
  check_range("scans", spec.scans, 1, 8);
  check_form("the rows", {1, spec.width}, spec.from);
  StreamPlan plan(spec.weights, spec.compute, spec.shape, target);
  plan.other_lds = 4 * spec.shape.tokens() * spec.shape.waves;
  refuse(plan.obstacle());
  if (spec.weights.token_scales && !is_there(spec.quantized))
    refuse("only quantised rows have scales");
  if (spec.columns() % kPeakColumns != 0)
    refuse("with a gate, a tile's second side must be a multiple of 32");
  const bool sums = spec.stage >= FewStage::Sum;
  if (sums && spec.shape.tokens() != 1)
    refuse("with by_token, the down tile's first side must be 1");
  if (spec.waves_along_k < 1 || spec.shape.waves % spec.waves_along_k != 0)
    refuse("waves_along_k must divide the waves");
  if (sums != is_there(spec.choice_weights))
    refuse("only the stages that add choices take weights");
  if (spec.stage != FewStage::Sum && spec.hidden() != spec.compute &&
      (spec.hidden() != DType::F32 || spec.compute != DType::F16))
    refuse("hidden values have the product's type, or are float32 beside float16");
  return plan;
}

const Family& moe_few_tokens_family() {
  static const Family family{"moe_few_tokens", build_few_tokens};
  return family;
}

}  // namespace rocke
