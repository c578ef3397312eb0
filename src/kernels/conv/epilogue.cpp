#include "kernels/conv/epilogue.h"

#include "ir/math.h"
#include "kernels/common/access.h"
#include "kernels/common/checks.h"
#include "kernels/elementwise/copy.h"
#include "kernels/gemm/spec.h"

namespace rocke {

using namespace tile;

void ConvFusions::pass_to(Planner& planner, NamedArguments& arguments) const {
  for (int i = 0; i < kConvTerms; ++i)
    if (const std::optional<TensorArg>& term = terms[i])
      arguments.set(std::string(kConvTermNames[i]), densified(planner, *term));
  arguments.set("norm_eps", norm_eps);
  if (residual) arguments.set("residual", densified(planner, *residual));
}

ConvEpilogue ConvEpilogue::of(const ConvFusions& fusions, const TensorArg& result) {
  ConvEpilogue made{.result_dtype = result.dtype,
                    .residual = fusions.residual.has_value(),
                    .residual_dtype = fusions.residual ? fusions.residual->dtype : DType::F32,
                    .activation = fusions.activation,
                    .function = fusions.function};
  for (int i = 0; i < kConvTerms; ++i) {
    const std::optional<TensorArg>& term = fusions.terms[i];
    made.terms[i] = term.has_value();
    if (term) made.term_dtypes[i] = term->dtype;
  }
  return made;
}

void ConvEpilogue::add_to(Signature& signature) const {
  const auto add = [&](std::string_view name, DType type) {
    require_float("a type of the result", type);
    signature.tensor(name, type);
  };
  add("result", result_dtype);
  for (int i = 0; i < kConvTerms; ++i)
    if (terms[i]) add(kConvTermNames[i], term_dtypes[i]);
  if (terms[kNormVariance]) signature.real("norm_eps");
  if (residual) add("residual", residual_dtype);
}

std::vector<Setting> ConvEpilogue::after(std::vector<Setting> others) {
  constexpr std::array<std::string_view, kConvTerms> kTypes = {
      "bias_dtype", "norm_mean_dtype", "norm_variance_dtype", "norm_weight_dtype",
      "norm_bias_dtype"};
  others.emplace_back("result_dtype", result_dtype);
  for (int i = 0; i < kConvTerms; ++i)
    others.insert(others.end(), {{kConvTermNames[i], terms[i]}, {kTypes[i], term_dtypes[i]}});
  others.insert(others.end(), {{"residual", residual},
                               {"residual_dtype", residual_dtype},
                               {"activation", activation},
                               hex_setting("epilogue", function)});
  return others;
}

Value Affine::operator()(Value sums) const {
  return scale && shift ? fma(sums, scale, shift)
         : scale        ? sums * scale
         : shift        ? sums + shift
                        : sums;
}

FilterTerms::FilterTerms(const Parameters& p, Value inside, Value first, int count)
    : eps_(p["norm_eps"]) {
  for (int i = 0; i < kConvTerms; ++i)
    if (const Value base = p[kConvTermNames[i]])
      loaded_[i] = read_if(inside, offset_by(base, first), count);
}

Affine FilterTerms::affine() const {
  std::array<Value, kConvTerms> terms = loaded_;
  for (Value& term : terms)
    if (term) term = convert(term, DType::F32);
  Affine made{terms[kNormWeight], terms[kConvBias]};
  if (const Value variance = terms[kNormVariance])
    made.scale = Affine{made.scale}(ir::rsqrt(variance + splat(eps_, variance.type().count)));
  if (const Value mean = terms[kNormMean]) made.shift = Affine{{}, made.shift}(mean * -1.0);
  made.shift = made.shift ? Affine{made.scale, terms[kNormBias]}(made.shift) : terms[kNormBias];
  return made;
}

AffineTable::AffineTable(const Team& team, int columns, int teams)
    : team_(team),
      columns_(columns),
      teams_(teams),
      lds_(team.builder().allocate_lds(int64_t{teams} * size_bytes(columns))) {
  if (teams > 1) lds_ = advance(lds_, team.thread() / team.threads() * size_bytes(columns));
}

void AffineTable::sync() const {
  constexpr int kFirstBarrier = 8;  // past those of the pipeline
  if (teams_ == 1) return team_.sync();
  team_.builder().op(Opcode::SyncNamed, {team_.group(team_.threads()) + kFirstBarrier},
                     {team_.threads()});
}

std::vector<FilterTerms> AffineTable::fetch(const Parameters& p, Value first, Value end) const {
  std::vector<FilterTerms> all;
  for (int i = 0; i < columns_; i += team_.threads()) {
    const Value column = team_.thread() % team_.threads() + i;
    all.emplace_back(p, column < min(end - first, columns_), first + column, 1);
  }
  return all;
}

// Two columns' scales are followed by their shifts, so that one read gives all four.
void AffineTable::fill(const std::vector<FilterTerms>& terms) {
  Builder& b = team_.builder();
  for (int i = 0; i < std::ssize(terms); ++i) {
    const Value column = team_.thread() % team_.threads() + i * team_.threads();
    b.when(column < columns_, [&] {
      const Affine own = terms[i].affine();
      const Value at = advance(lds_, column / 2 * 16 + column % 2 * 4);
      filled_ = {static_cast<bool>(own.scale), static_cast<bool>(own.shift)};
      b.op(Opcode::Store, {at, own.scale ? own.scale : b.real(1)}, {0, 4});
      b.op(Opcode::Store, {at, own.shift ? own.shift : b.real(0)}, {8, 4});
    });
  }
}

Tile AffineTable::applied(const Tile& sums, int column) const {
  Builder& b = team_.builder();
  const int run = sums.layout().run_length(1, 2);
  const Layout row = sums.layout().collapsed(0).with_runs_first(1, run);
  const Value first = team_.origin(row)[1] + column;
  std::array<std::vector<Value>, 2> read;
  for (int slot = 0; slot < row.slot_count(); slot += run) {
    const Value own = first + place(row.slots(), slot)[1];
    const Value four = b.op(Opcode::Load, {advance(lds_, (run == 2 ? own : own & -2) * 8)}, {0, 16},
                            ir::Type::vector(DType::F32, 4));
    for (const int i : {0, 1})
      read[i].push_back(
          run == 2 ? slice(four, 2 * i, 2)
                   : select(equal(own & 1, 0), slice(four, 2 * i), slice(four, 2 * i + 1)));
  }
  const auto spread = [&](const Tile& tile) { return tile.rearranged(sums.layout(), 1).chunks(); };
  const std::vector<Value> scales = spread({row, read[0]}), shifts = spread({row, read[1]});
  std::vector<Value> all = spread(sums);
  for (size_t i = 0; i < all.size(); ++i)
    all[i] = Affine{filled_[0] ? scales[i] : Value(), filled_[1] ? shifts[i] : Value()}(all[i]);
  return Tile(sums.layout(), std::move(all)).rearranged(sums.layout(), sums.width());
}

ConvActivation::ConvActivation(const ConvEpilogue& epilogue) : activation_(epilogue.activation) {
  if (!epilogue.function.empty()) function_.emplace(epilogue.function, 0);
}

Value ConvActivation::operator()(Value x, const std::function<Point()>& at) const {
  x = activate(activation_, x);
  if (!function_) return x;
  const Point first = at();
  std::vector<Value> all;
  for (int i = 0; i < x.type().count; ++i)
    all.push_back((*function_)(std::array{slice(x, i), first[0], first[1] + i}));
  return ir::pack(all);
}

Tile ConvActivation::operator()(const Team& team, const Tile& x,
                                const std::function<Point(const Point&)>& at) const {
  const Layout& layout = x.layout();
  int slot = 0;
  const Tile done = map(function_ ? x.rearranged(layout, 1) : x, [&](Value each) {
    return (*this)(each, [&] { return at(team.origin(layout) + place(layout.slots(), slot++)); });
  });
  return done.rearranged(layout, x.width());
}
}  // namespace rocke
