#include "kernels/gemm/problem.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "support/error.h"
#include "support/numbers.h"

namespace rocke {

using namespace tile;

namespace {

bool has_atom(const Target& target, DType input) {
  return std::ranges::count(atoms_of(target), input, &Atom::input) > 0;
}

// Tiles along `axis` start at any multiple of `start`.
void allow_start(MemoryForm& form, int axis, int64_t start) {
  if (form.inner == axis) form.width = static_cast<int>(std::gcd<int64_t>(form.width, start));
}

// Weakens the form to what also holds for `matrix`, which has the same inner axis.
void allow_also(MemoryForm& form, const TensorArg& matrix) {
  const MemoryForm own = matrix_form(matrix);
  form.width = std::min(form.width, own.width);
  form.far |= own.far;
}

// A scale is applied while its operand is widened only where that is exact, or is what the format
// means: a weight of integers in groups stands for a 16-bit one.
bool folds(const GemmProblem& problem, int side, DType to) {
  const std::optional<BlockArgument>& scale = problem.blocks[side];
  const DType from = problem.side(side).dtype;
  return scale && scale->block[1] > 0 &&
         (is_int4(from) || (problem.rounded[side] && is_half(problem.side(1 - side).dtype)) ||
          (scale->matrix.dtype == DType::E8M0 && to == DType::BF16));
}

// How an operand is copied before the main loop reads it, if it is.
std::optional<Repacking> repacking_for(const GemmProblem& problem, int side,
                                       const GemmChoice& choice, const Target& target) {
  const TensorArg& from = problem.side(side);
  const DType compute = compute_type(problem, target);
  const bool tma = choice.loop.pipeline.engine == CopyEngine::Tma;
  const bool reads_lds = choice.loop.atom[0] == 64;
  Repacking job{{}, problem.packed[side], problem.k, from.dtype, problem.packed[side]};
  if (side == 1 && problem.nested != Nested::None) {
    // Its weights are multiples of float16's least step, so only an atom that flushes loses any.
    const bool flushes = compute == DType::F16 && target.has(Feature::FlushesSubnormalFactors);
    return Repacking{.from = from,
                     .from_packed = true,
                     .k = problem.k,
                     .dtype = compute,
                     .marks_underflow = flushes && choice.rescue,
                     .nested = problem.nested};
  }
  if (uses_micro_scales(problem, target)) {
    if (bits(from.dtype) == 6) job.dtype = DType::FP8E4M3;
    job.packed = bits(from.dtype) == 4;
  } else if (is_narrow(from.dtype) && is_half(compute) && (choice.repack || reads_lds)) {
    job.dtype = compute;
    job.packed = false;
    if (folds(problem, side, compute)) job.scale = problem.blocks[side];
    job.marks_underflow = job.scale && choice.rescue;
    if (side == 1) job.zero = problem.blocks[kZeroB];
  }

  const MemoryForm form = matrix_form(from);
  const int size = bytes(from.dtype);
  const int64_t start = side == 0       ? (problem.group_sizes ? 1 : 0)
                        : problem.gated ? problem.c.shape[1]
                                        : 0;
  const bool starts_aligned = form.inner == 1 || start * size % kChunkBytes == 0;
  bool readable = form.inner == 1 || size == 2 || (size == 4 && !tma);
  // wgmma reads rows of 32 bytes or more.
  const int rows = choice.loop.tile[side] / (side == 1 && problem.gated ? 2 : 1);
  if (tma)
    readable &= matrix_fits_tma(from) && starts_aligned &&
                (form.inner == 1 || rows * size % (reads_lds ? 32 : 16) == 0);
  else if (choice.repack || choice.sliced)
    readable &= GemmMatrix{from.dtype, form}.is_aligned() && starts_aligned;
  if (choice.sliced) readable &= form.inner == 1;
  if (readable && job.dtype == from.dtype && job.packed == job.from_packed) return std::nullopt;
  job.from = from;
  return job;
}

}  // namespace

std::vector<TensorArg*> GemmProblem::matrices() {
  std::vector<TensorArg*> all = {&b, &a, &c};
  for (std::optional<BlockArgument>& each : blocks)
    if (each) all.push_back(&each->matrix);
  for (std::optional<TensorArg>& each : inputs)
    if (each) all.push_back(&*each);
  for (GemmPart& part : more) {
    all.push_back(&part.b);
    if (part.bias) all.push_back(&*part.bias);
  }
  if (a_columns) all.push_back(&*a_columns);
  return all;
}

int64_t GemmProblem::n() const {
  int64_t columns = b.shape[0];
  if (side_of_more == 0) return columns;
  for (const GemmPart& part : more) columns += part.b.shape[0];
  return columns;
}

std::vector<GemmPart> GemmProblem::parts() const {
  std::vector<GemmPart> all = {{side(side_of_more), inputs[kBias]}};
  all.insert(all.end(), more.begin(), more.end());
  return all;
}

std::optional<TensorArg> GemmProblem::any_bias() const {
  std::optional<TensorArg> bias = inputs[kBias];
  for (const GemmPart& part : more)
    if (!bias) bias = part.bias;
  return bias;
}

GemmMatrix GemmProblem::format(int index) const {
  const TensorArg& matrix = side(index);
  MemoryForm memory = matrix_form(matrix);
  for (const GemmPart& part : more)
    if (index == side_of_more) allow_also(memory, part.b);
  for (const TensorArg& each : below)
    if (index == 1) allow_also(memory, each);
  return {matrix.dtype, memory, packed[index], index == 1 ? nested : Nested::None,
          rounded[index] && matrix.dtype == DType::I8};
}

bool GemmProblem::can_swap() const {
  return !gated && !group_sizes && function.empty() && !blocks[kZeroB] && !a_columns &&
         nested == Nested::None && !norm && below.empty() && pass == GemmPass::Inference;
}

bool GemmProblem::is_symmetric() const { return can_swap() && more.empty(); }

GemmProblem GemmProblem::swapped() const {
  GemmProblem other = *this;
  std::swap(other.a, other.b);
  std::swap(other.packed[0], other.packed[1]);
  std::swap(other.rounded[0], other.rounded[1]);
  std::swap(other.prepacked[0], other.prepacked[1]);
  std::swap(other.blocks[kScaleA], other.blocks[kScaleB]);
  other.constant_b = false;
  other.c = transposed(c);
  for (std::optional<TensorArg>& each : other.inputs)
    if (each) each = transposed(*each);
  for (GemmPart& part : other.more)
    if (part.bias) part.bias = transposed(*part.bias);
  if (!more.empty()) other.side_of_more = 1 - side_of_more;
  return other;
}

GemmProblem GemmProblem::normalized() const {
  if (std::max({m(), n(), k}) > kMaxExtent)
    fail("M, N and K are {}, {} and {}; each may be at most {}.", m(), n(), k, kMaxExtent);
  const bool by_columns = m() > 1 && n() > 1 && matrix_form(c).inner == 0;
  // Which side a narrow weight is on decides which kernels can run it, so M must not change that.
  const bool stays = invariant && is_narrow(a.dtype) != is_narrow(b.dtype);
  GemmProblem tidy = is_symmetric() && by_columns && !stays ? swapped() : *this;
  if (k == 0) {
    tidy.blocks = {};
    tidy.a_columns = {};
    tidy.norm = {};
  }
  for (TensorArg* matrix : tidy.matrices()) normalize_strides(*matrix);
  for (TensorArg& matrix : tidy.below) normalize_strides(matrix);
  return tidy;
}

GemmForm GemmProblem::form(DType compute) const {
  const auto of = [](const TensorArg& matrix) {
    return GemmMatrix{matrix.dtype, matrix_form(matrix)};
  };
  GemmForm form{{format(0), format(1), of(c), compute}};
  if (compute == DType::TF32) form.a.dtype = form.b.dtype = compute;
  // A group starts at any row, and the second half of a gated product at any column.
  const int64_t row = group_sizes ? 1 : 0;
  const int64_t column = gated ? c.shape[1] : 0;
  allow_start(form.a.memory, 0, row);
  allow_start(form.b.memory, 0, column);
  allow_start(form.c.memory, 0, row);
  for (size_t i = 0; i < kBlockKinds; ++i)
    if (const auto& each = blocks[i])
      allow_start(form.blocks[i].emplace(each->form()).matrix.memory, 0,
                  i == kScaleA ? row : column);
  if (auto& scale = form.blocks[kScaleA]; scale && planar_scales) scale->matrix.memory = {1, 4};
  for (size_t i = 0; i < kInputKinds; ++i) {
    const std::optional<TensorArg> each = i == kBias ? any_bias() : inputs[i];
    if (!each) continue;
    GemmInput& input =
        form.inputs[i].emplace(GemmInput{of(*each), {each->shape[0] > 1, each->shape[1] > 1}});
    allow_start(input.matrix.memory, 0, row);
    if (i == kBias) allow_start(input.matrix.memory, 1, column);
  }
  int64_t start = side(side_of_more).shape[0];
  for (const GemmPart& part : more) {
    if (auto& bias = form.inputs[kBias]; bias && part.bias)
      allow_also(bias->matrix.memory, *part.bias);
    allow_start(form.c.memory, side_of_more, start);
    for (std::optional<GemmInput>& input : form.inputs)
      if (input) allow_start(input->matrix.memory, side_of_more, start);
    if (auto& scale = form.blocks[side_of_more]) allow_start(scale->matrix.memory, 0, start);
    start += part.b.shape[0];
  }
  for (const TensorArg& result : results) allow_also(form.c.memory, result);
  form.stacked = 1 + static_cast<int>(below.size());
  form.pass = pass;
  form.results = static_cast<int>(results.size());
  form.alpha = static_cast<float>(alpha) != 1;
  form.beta = beta != 0;
  form.divisor = static_cast<float>(divisor) != 1;
  form.activation = activation;
  form.gated = gated;
  form.interleaved = interleaved;
  form.clamp = clamp;
  form.planar_scales = planar_scales;
  form.invariant = invariant;
  form.function = function;
  form.fast_sums = fast_sums && is_fp8(compute);
  form.batched = batches()[0] > 1 || batches()[1] > 1 || group_sizes;
  return form;
}

bool GemmProblem::c_fits_tma(const GemmForm& form) const {
  return matrix_fits_tma(c) && std::ranges::all_of(results, matrix_fits_tma) &&
         form.c.memory.width * bytes(c.dtype) == kChunkBytes;
}

bool uses_micro_scales(const GemmProblem& problem, const Target& target) {
  const auto fits = [&](int side) {
    const DType type = problem.side(side).dtype;
    const std::optional<BlockArgument>& scale = problem.blocks[side];
    const bool ocp = are_akin(type, DType::FP8E4M3) || (is_float(type) && bits(type) < 8);
    return ocp && scale && scale->form().is_micro();
  };
  return fits(0) && fits(1) && std::ranges::any_of(atoms_of(target), &Atom::scaled);
}

DType compute_type(const GemmProblem& problem, const Target& target) {
  const DType a = problem.a.dtype;
  const DType b = problem.b.dtype;
  if (a == DType::F32) return problem.tf32 && has_atom(target, DType::TF32) ? DType::TF32 : a;
  if (is_half(a) || is_half(b)) return is_half(a) ? a : b;
  if (uses_micro_scales(problem, target)) return DType::FP8E4M3;
  // An 8-bit atom sums 32 products, and microscaled values are exact in bf16 with their scales.
  const bool plain =
      std::ranges::all_of(problem.blocks, [](const std::optional<BlockArgument>& each) {
        return !each || (each->block[1] % 32 == 0 && !each->form().is_micro());
      });
  return plain && are_akin(a, b) && has_atom(target, a) ? a : DType::BF16;
}

std::vector<Setting> settings_of(GemmChoice& choice) {
  std::vector<Setting> settings = settings_of(choice.loop);
  settings.insert(settings.end(), {{"split_k", choice.split_k},
                                   {"stream_k", choice.stream_k},
                                   {"repack", choice.repack},
                                   {"rescue", choice.rescue},
                                   {"split_last", choice.split_last},
                                   {"one_launch", choice.one_launch},
                                   {"swap", choice.swap},
                                   {"ragged", choice.ragged},
                                   {"gathers", choice.gathers},
                                   {"repack_scales", choice.repack_scales},
                                   {"sliced", choice.sliced},
                                   {"streamed", choice.streamed},
                                   {"decoding", choice.decoding},
                                   {"joined", choice.joined},
                                   {"normalizes", choice.normalizes}});
  return settings;
}

std::optional<Repacking> scale_repacking_for(const GemmProblem& problem, int side) {
  const std::optional<BlockArgument>& scale = problem.blocks[side];
  if (!scale || scale->block[0] != 1 || scale->matrix.shape[0] < 2 || scale->matrix.shape[1] < 2)
    return std::nullopt;
  if (side == 0 && problem.planar_scales) return std::nullopt;
  const TensorArg& table = scale->matrix;
  const MemoryForm form = matrix_form(table);
  // A packed table of any length stays, so that the other operand's can still be copied.
  const bool in_words = form.width * bytes(table.dtype) >= 4;
  if (form.inner == 0 && !form.far && (in_words || problem.prepacked[side])) return std::nullopt;
  return Repacking{transposed(table), false, table.shape[0], table.dtype};
}

void gather_columns(GemmProblem& problem, const std::function<TensorArg(const Repacking&)>& copy) {
  if (!problem.a_columns) return;
  problem.a = copy({.from = problem.a,
                    .k = problem.k,
                    .dtype = problem.a.dtype,
                    .columns = std::exchange(problem.a_columns, std::nullopt),
                    .group_sizes = problem.group_sizes});
}

bool repack_operands(GemmProblem& problem, const GemmChoice& choice, const Target& target,
                     const std::function<TensorArg(const Repacking&)>& copy) {
  gather_columns(problem, copy);
  bool prepacked = false;
  // A copy can change the type that is multiplied, so both are decided first.
  const std::array jobs = {repacking_for(problem, 0, choice, target),
                           repacking_for(problem, 1, choice, target)};
  // One launch reads several b where they are, or not at all.
  std::vector<TensorArg> others = problem.below;
  for (const GemmPart& part : problem.more) others.push_back(part.b);
  for (const TensorArg& each : others) {
    GemmProblem other = problem;
    (problem.side_of_more == 0 ? other.a : other.b) = each;
    if (jobs[problem.side_of_more] || repacking_for(other, problem.side_of_more, choice, target))
      return true;
  }
  for (const int side : {0, 1}) {
    const std::optional<Repacking>& job = jobs[side];
    if (!job) continue;
    (side == 0 ? problem.a : problem.b) = copy(*job);
    problem.packed[side] = job->packed;
    if (side == 1) problem.nested = Nested::None;
    if (job->scale) problem.blocks[side].reset();
    if (job->zero) problem.blocks[kZeroB].reset();
    prepacked |= problem.prepacked[side];
  }
  for (int side = 0; choice.repack_scales && side < 2; ++side) {
    const std::optional<Repacking> job = scale_repacking_for(problem, side);
    if (!job) continue;
    problem.blocks[side].value().matrix = transposed(copy(*job));
    prepacked |= problem.prepacked[side];
  }
  return prepacked;
}

bool needs_rescue(const GemmProblem& problem, const Target& target) {
  if (problem.k == 0) return false;
  if (problem.nested != Nested::None && problem.a.dtype == DType::F16) return true;
  bool scaled = problem.alpha != 1;
  // The scaled atoms add the scales' exponents to those of the products.
  if (uses_micro_scales(problem, target)) return scaled;
  for (const int side : {0, 1}) {
    const std::optional<BlockArgument>& scale = problem.blocks[side];
    if (scale && scale->block[1] > 0) return true;
    scaled |= scale.has_value();
  }
  const DType a = problem.a.dtype;
  const DType b = problem.b.dtype;
  // Packed arithmetic subtracts zero points in the activations' type; bf16 does not hold them all.
  if (problem.blocks[kZeroB] && a != DType::F16 && target.has(Feature::PackedBf16)) return true;
  // Quantised values are larger than what they stand for.
  return scaled && a != b && (a == DType::BF16 || b == DType::BF16);
}

int64_t gemm_workgroups(const GemmProblem& problem, const GemmConfig& config) {
  const int64_t cluster = config.pipeline.cluster;
  const std::array<int64_t, 2> size = {config.tile[0] * cluster,
                                       std::max(config.tile[1] / (problem.gated ? 2 : 1), 1)};
  std::array counts = {ceil_div(problem.m(), size[0]), ceil_div(problem.c.shape[1], size[1])};
  if (const int axis = problem.side_of_more; !problem.more.empty() && !problem.gated) {
    counts[axis] = ceil_div(problem.side(axis).shape[0], size[axis]);
    for (const GemmPart& part : problem.more) counts[axis] += ceil_div(part.b.shape[0], size[axis]);
  }
  std::array<int64_t, 2> batches = problem.batches();
  if (problem.group_sizes)
    counts[0] = std::min(counts[0] + std::exchange(batches[1], 1), problem.m());
  int64_t total = counts[0] * cluster;
  for (const int64_t factor : {counts[1], batches[0], batches[1]})
    if (__builtin_mul_overflow(total, factor, &total)) return INT64_MAX;
  return total;
}

WorkSplit split_work(const GemmProblem& problem, const GemmChoice& choice, int compute_units) {
  check_range("split_k", choice.split_k, 1, kMaxSplitK);
  check_range("split_last", choice.split_last, 1, kMaxSplitK);
  const int ways = (choice.split_k > 1) + choice.stream_k + (choice.split_last > 1);
  if (ways > 1) fail("choose one of split_k and stream_k, or split_last.");
  if (ways > 0 && problem.group_sizes)
    fail("groups take neither split_k nor stream_k, nor split_last.");
  const int64_t tiles = gemm_workgroups(problem, choice.loop);
  const int64_t steps = ceil_div<int64_t>(problem.k, choice.loop.tile[2]);
  WorkSplit split{problem.group_sizes ? GemmWork::Groups : GemmWork::Tiles, tiles, tiles};
  if (steps < 2 || tiles > INT32_MAX) return split;
  const int64_t rest = choice.split_k > 1 ? tiles : tiles % compute_units;
  if (const int wanted = std::max(choice.split_k, choice.split_last); wanted > 1 && rest > 0) {
    const int64_t share = ceil_div<int64_t>(steps, wanted);
    const int64_t slices = ceil_div(steps, share);
    split = {rest == tiles ? GemmWork::SplitK : GemmWork::StreamK,
             tiles,
             tiles - rest,
             share * slices,
             share,
             rest * slices};
  } else if (choice.stream_k && rest > 0) {
    split = {GemmWork::StreamK,
             tiles,
             tiles - rest,
             steps,
             ceil_div<int64_t>(rest * steps, compute_units),
             compute_units};
  }
  if (split.runs > INT32_MAX / 2 / split.share)
    fail("it has too many tiles to split K as well. Use split_k=1.");
  return split;
}

}  // namespace rocke
