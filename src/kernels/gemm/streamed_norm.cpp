#include "kernels/gemm/streamed_norm.h"

#include <algorithm>
#include <bit>
#include <cfloat>

#include "ir/math.h"
#include "kernels/common/views.h"
#include "support/error.h"
#include "support/numbers.h"
#include "tile/reduce.h"

namespace rocke {

using namespace tile;

namespace {

constexpr std::array<std::string_view, 2> kAffineNames = {"norm_weight", "norm_bias"};
constexpr int kMostNormLoads = 8;
constexpr int kMomentsBytes = 16;

int threads_of_token(int tokens, int threads) {
  return static_cast<int>(std::bit_floor<uint32_t>(std::max(threads / tokens, 1)));
}

int64_t loads_of_row(const GemmProblem& problem, int tokens, int threads) {
  return ceil_div<int64_t>(problem.k / kStreamPiece, threads_of_token(tokens, threads));
}

}  // namespace

StreamedNormForm StreamedNormForm::of(const GemmProblem& problem, int tokens, int threads) {
  if (!problem.norm) return {};
  StreamedNormForm form{problem.norm->centred ? Kind::Layer : Kind::Rms};
  for (const int i : {0, 1}) {
    const std::optional<TensorArg>& vector = i == 0 ? problem.norm->weight : problem.norm->bias;
    if (!vector) continue;
    form.types[i] = vector->dtype;
    form.widths[i] = is_dense(*vector) ? kChunkBytes / bytes(vector->dtype) : 1;
  }
  form.loads = static_cast<int>(std::bit_ceil<uint32_t>(
      std::clamp<int64_t>(loads_of_row(problem, tokens, threads), 1, kMostNormLoads)));
  form.loops = loads_of_row(problem, tokens, threads) > form.loads;
  return form;
}

void StreamedNormForm::check() const {
  check_range("norm_loads", loads, 1, kMostNormLoads);
  for (const int i : {0, 1}) {
    require_float(kAffineNames[i], types[i]);
    if (widths[i] != 0) check_form(kAffineNames[i], {0, widths[i]}, types[i]);
  }
}

// Each token's moments, and then each wave's part of two sums.
int StreamedNormForm::lds(int tokens, int waves) const {
  return *this ? round_up(tokens * kMomentsBytes + 2 * 4 * waves, kChunkBytes) : 0;
}

void StreamedNormForm::add_settings(std::vector<Setting>& settings) {
  settings.insert(settings.end(), {{"norm", kind, {"none", "rms", "layer"}},
                                   {kAffineNames[0], types[0]},
                                   {kAffineNames[1], types[1]},
                                   {"norm_widths", widths},
                                   {"norm_loads", loads},
                                   {"norm_loops", loops}});
}

void StreamedNormForm::add_parameters(Signature& signature) const {
  if (!*this) return;
  signature.real("norm_eps").real("norm_offset");
  for (const int i : {0, 1})
    if (widths[i] > 0) signature.tensor(kAffineNames[i], types[i], 1);
}

void add_norm_arguments(NamedArguments& arguments, const GemmNorm& norm) {
  arguments.set("norm_eps", norm.eps).set("norm_offset", norm.offset);
  if (norm.weight) arguments.set(std::string(kAffineNames[0]), *norm.weight);
  if (norm.bias) arguments.set(std::string(kAffineNames[1]), *norm.bias);
}

double norm_round_trips(const GemmProblem& problem, int tokens, int threads) {
  if (!problem.norm) return 0;
  const int64_t later =
      ceil_div<int64_t>(loads_of_row(problem, tokens, threads), kMostNormLoads) - 1;
  return static_cast<double>(later) * (problem.norm->centred ? 2 : 1);
}

StreamedNorm::StreamedNorm(const Team& team, const StreamedNormForm& form,
                           const Parameters& parameters, DType type, int tokens, TokenReaders rows)
    : team_(team),
      b_(team.builder()),
      form_(form),
      p_(parameters),
      type_(type),
      tokens_(tokens),
      group_(threads_of_token(tokens, team.threads())),
      rows_(std::move(rows)),
      lds_(b_.allocate_lds(form.lds(tokens, team.threads() / team.target().wave_size))),
      // Threads that are left over repeat the last token's work.
      token_(min(team.thread() / group_, tokens - 1)) {}

void StreamedNorm::prefetch() const {
  constexpr int kWorkgroups = 8;  // that ask, so that each part of L2 is likely to get a copy
  if (!team_.target().has(Feature::EarlyLaunch)) return;
  b_.when(equal(team_.thread(), 0) & (b_.op(Opcode::BlockIdY) < kWorkgroups), [&] {
    for (const int i : {0, 1})
      if (form_.widths[i] * bytes(form_.types[i]) == kChunkBytes)
        b_.op(ir::opcode("bulk_prefetch"),
              {p_[kAffineNames[i]], min(p_["K"], 1 << 16) * bytes(form_.types[i])});
  });
}

StreamedNorm::Pieces StreamedNorm::fetched(Value first, int threads, int count) const {
  const TokenReader row = rows_(token_);
  Pieces pieces(count);
  for (int i = 0; i < count; ++i)
    pieces[i] = row.fetch(min(first + i * threads * kStreamPiece, p_["K"] - kStreamPiece));
  return pieces;
}

void StreamedNorm::fetch() {
  held_ = fetched(team_.thread() % group_ * kStreamPiece, group_, form_.loads);
}

Value StreamedNorm::average(int threads, const Pieces& held, int pass,
                            const std::function<Value(Value)>& term) const {
  const int wave = team_.target().wave_size, apart = threads * kStreamPiece;
  const int count = std::max<int>(std::ssize(held), 1);
  const TokenReader row = rows_(token_);
  const Value own = team_.thread() % threads * kStreamPiece, k = p_["K"];
  Value sum = b_.real(0);
  const auto add = [&](Value first, const Pieces& pieces) {
    for (int i = 0; i < std::ssize(pieces); ++i) {
      Value terms = term(convert(row.values(pieces[i]).eight, DType::F32));
      for (int half = kStreamPiece / 2; half > 0; half /= 2)
        terms = slice(terms, 0, half) + slice(terms, half, half);
      sum = sum + select(first + i * apart < k, terms, 0.0);
    }
  };
  add(own, held);
  if (form_.loops || held.empty())
    b_.loop(b_.integer(std::ssize(held) * apart), k, b_.integer(int64_t{count} * apart), {&sum},
            [&](Value first) { add(first + own, fetched(first + own, threads, count)); });
  sum = reduce_lanes(sum, std::min(threads, wave), std::plus());
  if (threads > wave) {
    const int first = tokens_ * kMomentsBytes + pass * team_.threads() / wave * 4;
    b_.when(equal(team_.thread() % wave, 0),
            [&] { b_.op(Opcode::Store, {advance(lds_, team_.wave() * 4), sum}, {first, 4}); });
    team_.sync();
    const Value parts = advance(lds_, token_ * (threads / wave * 4));
    sum = b_.real(0);
    for (int i = 0; i < threads / wave; ++i)
      sum = sum + b_.op(Opcode::Load, {parts}, {first + 4 * i, 4}, DType::F32);
  }
  return sum / convert(k, DType::F32);
}

std::array<Value, 2> StreamedNorm::mean_and_variance(int threads, const Pieces& held,
                                                     Value power) const {
  const bool centres = form_.kind == StreamedNormForm::Kind::Layer;
  const auto scaled = [&](Value x) { return power ? x * splat(power, kStreamPiece) : x; };
  const Value mean = centres ? average(threads, held, 0, scaled) : b_.real(0);
  return {mean, average(threads, held, 1, [&](Value x) {
            const Value centred = centres ? scaled(x) - splat(mean, kStreamPiece) : scaled(x);
            return centred * centred;
          })};
}

void StreamedNorm::measure() {
  // Above the first, squares that underflowed are lost in the rounding of the rest. The power
  // brings the squares of any other row into range.
  constexpr double kLeastVariance = 0x1p-100, kPower = 0x1p80;
  const Value eps = p_["norm_eps"];
  const std::array<Value, 2> usual = mean_and_variance(group_, held_, {});
  Value power = b_.real(1), mean = usual[0], total = usual[1] + eps;
  if (has_full_range(type_)) {
    const Value huge = ir::is_not_finite(total);
    // A row of large elements has a tiny variance only if it is constant.
    const Value tiny = (total < kLeastVariance) & (ir::magnitude(mean) < 1.0);
    b_.branch(b_.op(ir::opcode("seldom"), {any_lane(huge | tiny)}), {&power, &mean, &total}, [&] {
      power = select(huge, b_.real(1 / kPower), select(tiny, b_.real(kPower), 1.0));
      // Each wave does so by itself, since the others may not be here.
      const auto again = mean_and_variance(std::min(group_, team_.target().wave_size), {}, power);
      mean = again[0];
      // eps must not vanish, or a constant row would be 0 / 0.
      total = again[1] + max(eps * power * power, min(eps, double{FLT_TRUE_MIN}));
    });
  }
  own_ = {power, mean, ir::rsqrt(total)};
  if (tokens_ == 1) return;
  b_.when(equal(team_.thread(), token_ * group_), [&] {
    b_.op(
        Opcode::Store,
        {advance(lds_, token_ * kMomentsBytes), pack(std::array{power, mean, own_.factor, power})},
        {0, kMomentsBytes});
  });
  team_.sync();
}

StreamedNorm::Moments StreamedNorm::moments_of(Value token) const {
  if (tokens_ == 1) return own_;
  const Value all = b_.op(Opcode::Load, {advance(lds_, token * kMomentsBytes)}, {0, kMomentsBytes},
                          ir::Type::vector(DType::F32, 4));
  return {slice(all, 0), slice(all, 1), slice(all, 2)};
}

Value StreamedNorm::normalized(const Moments& moments, Value x, std::array<Value, 2> affine) const {
  const auto each = [count = x.type().count](Value one) {
    return count > 1 ? splat(one, count) : one;
  };
  x = convert(x, DType::F32);
  if (has_full_range(type_)) x = x * each(moments.power);
  if (form_.kind == StreamedNormForm::Kind::Layer) x = x - each(moments.mean);
  x = x * each(moments.factor);
  if (affine[0]) x = x * (convert(affine[0], DType::F32) + each(p_["norm_offset"]));
  if (affine[1]) x = x + convert(affine[1], DType::F32);
  return convert(x, type_);
}

TokenReader StreamedNorm::reader(Value token) const {
  const TokenReader row = rows_(token);
  std::array<TokenReader, 2> affine;
  for (const int i : {0, 1})
    if (const TensorView& view = p_.tensor(kAffineNames[i]))
      affine[i] = token_reader(view.base,
                               form_.widths[i] > 1 ? b_.integer(bytes(view.dtype()), DType::I64)
                                                   : view.strides[0] * bytes(view.dtype()),
                               form_.widths[i]);
  const auto values = [=, this](std::span<const Value> parts) {
    std::array<Value, 2> eights;
    for (const int i : {1, 0}) {
      if (!affine[i].fetch) continue;
      const size_t count = kStreamPiece / form_.widths[i];
      eights[i] = affine[i].values(parts.last(count)).eight;
      parts = parts.first(parts.size() - count);
    }
    return TokenValues{normalized(moments_of(token), row.values(parts).eight, eights)};
  };
  return {row.fetch, values, [=](Value k) {
            std::vector<Value> parts;
            for (const TokenReader& each : affine)
              if (each.fetch) std::ranges::copy(each.fetch(k), std::back_inserter(parts));
            return parts;
          }};
}

Value StreamedNorm::element(Value token, Value k, Value stored) const {
  std::array<Value, 2> affine;
  for (const int i : {0, 1})
    if (const TensorView& view = p_.tensor(kAffineNames[i]))
      affine[i] = element_at(
          advance(view.base, convert(k, DType::I64) * view.strides[0] * bytes(view.dtype())));
  return convert(normalized(moments_of(token), stored, affine), DType::F32);
}

}  // namespace rocke
