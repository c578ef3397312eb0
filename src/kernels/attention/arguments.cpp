#include "kernels/attention/arguments.h"

#include <algorithm>
#include <cmath>

#include "kernels/common/alignment.h"
#include "support/error.h"
#include "support/numbers.h"

namespace rocke::attention {
namespace {

using namespace tile;

// Only tensors that move as tiles have a form worth a kernel of its own.
MemoryForm form_for(Role role, const TensorArg& tensor) {
  if (role == Role::Stats) return {};
  if (role == Role::Cos || role == Role::Sin || role == Role::QNorm || role == Role::KNorm)
    return {1, form_of(tensor, 0, 1).width, true};
  const bool rows = role <= Role::VCache || role == Role::NewK || role == Role::NewV;
  return rows || role == Role::Parts ? form_of(tensor, 2, 3) : kAnyStrides;
}

// The axes whose extents a kernel is told.
std::vector<int> extents_for(Role role) {
  if (role == Role::WorkTable || role == Role::Merges) return {0};
  return role == Role::PartLse ? std::vector{2} : std::vector<int>();
}

// That share the axis of tokens.
double sequences_on_axis(const Problem& problem) {
  return problem.has(Role::StartsQ) ? std::max(static_cast<double>(problem.batch), 1.0) : 1;
}

std::string map_label(size_t ring) { return format("map{}", ring); }
std::string keep_label(int bit) { return format("keep{}", bit); }

Signature signature_of(const Spec& spec, const std::vector<Mapped>& maps) {
  Signature signature;
  signature.integers({"batch", "heads", "kv_heads", "length_q", "length_k", "left", "right",
                      "tiles", "splits", "fold", "pages", "bias_rows", "bias_columns", "unfolded"});
  if (spec.has(Role::Cos)) signature.integers({"table_rows"});
  if (spec.has(Role::QNorm) || spec.has(Role::KNorm))
    signature.real("norm_eps").real("norm_offset");
  for (const char* name : {"band", "band_units", "last_band", "job_heads", "job_splits", "group",
                           "page_size", "block_rows", "block_columns"})
    signature.divisor(name);
  if (spec.has(Role::DkParts)) signature.integers({"key_parts"});
  if (spec.config.balance != Balance::No)
    signature.integers({"least_rows", "most_rows", "workers"}).divisor("grain");
  if (spec.has(Role::Parts) && !spec.has(Role::K))
    signature.divisor("merge_groups").divisor("merge_blocks");
  if (spec.by_slot) signature.divisor("cache_rows");
  if (spec.has(Role::PageStarts)) signature.integers({"entries"});
  for (const char* name : {"scale", "softcap", "k_factor", "v_factor"}) signature.real(name);
  if (spec.dropout) {
    signature.integers({"seed", "offset"}, DType::I64).real("keep_scale");
    signature.integers({"shared_seed", "keep_rest"});
    for (int bit = 0; bit < kKeepBits; ++bit) signature.integers({keep_label(bit)});
  }
  for (size_t i = 0; i < kRoles; ++i) {
    const auto role = static_cast<Role>(i);
    if (const RoleForm& form = spec.tensors[role]; form.present)
      signature.tensor(name(role), form.dtype, rank(role), form.memory, extents_for(role));
  }
  for (size_t ring = 0; ring < maps.size(); ++ring) {
    const auto& [role, box] = maps[ring];
    signature.map(name(role), {{3, 2, 1, 0}, box, box[1] > 1, role == Role::Bias}, map_label(ring));
  }
  return signature;
}

void add_dropout(NamedArguments& all, const Problem& p) {
  constexpr int kBits = kKeepBits + 32;
  const int64_t keep =
      std::min<int64_t>(std::llround(std::ldexp(1 - p.dropout, kBits)), (int64_t{1} << kBits) - 1);
  const bool shared = !p.has(Role::Seeds) || p[Role::Seeds].stride(0) == 0;
  all.set("seed", p.seed).set("offset", p.offset).set("shared_seed", int64_t{shared});
  all.set("keep_scale", p.keep_scale()).set("keep_rest", int64_t{static_cast<int32_t>(keep)});
  for (int bit = 0; bit < kKeepBits; ++bit)
    all.set(keep_label(bit), -(keep >> (kBits - 1 - bit) & 1));
}

NamedArguments arguments_of(const Problem& p) {
  NamedArguments all = {{"batch", p.batch},
                        {"heads", p.heads},
                        {"kv_heads", p.kv_heads},
                        {"length_q", p.length_q},
                        {"length_k", p.length_k},
                        {"left", p.left},
                        {"right", p.right},
                        {"tiles", p.tiles},
                        {"splits", p.splits},
                        {"fold", p.fold},
                        {"unfolded", p.unfolded},
                        {"band", p.band},
                        {"band_units", p.band_units},
                        {"last_band", p.last_band},
                        {"job_heads", p.job_heads},
                        {"job_splits", p.splits},
                        {"pages", p.pages},
                        {"bias_rows", p.bias_rows},
                        {"bias_columns", p.bias_columns},
                        {"table_rows", p.positions},
                        {"norm_eps", p.norm_eps},
                        {"norm_offset", p.norm_offset},
                        {"group", p.group},
                        {"page_size", p.page_size},
                        {"block_rows", p.block_rows},
                        {"block_columns", p.block_columns},
                        {"key_parts", p.key_parts},
                        {"cache_rows", p.cache_rows},
                        {"least_rows", p.least_rows},
                        {"most_rows", p.most_rows},
                        {"grain", p.grain},
                        {"merge_groups", p.merge_groups},
                        {"merge_blocks", p.merge_blocks},
                        {"workers", p.workers},
                        {"scale", p.scale},
                        {"softcap", p.softcap},
                        {"k_factor", p.k_factor},
                        {"v_factor", p.v_factor}};
  for (size_t i = 0; i < kRoles; ++i)
    if (const auto role = static_cast<Role>(i); p.has(role))
      all.set(std::string(name(role)), p[role]);
  if (p.has(Role::PageStarts))
    all.set("entries", std::min<int64_t>(p[Role::Table].size(1), INT32_MAX));
  if (p.dropout > 0) add_dropout(all, p);
  return all;
}

}  // namespace

double Problem::mean_queries() const {
  return static_cast<double>(length_q) / sequences_on_axis(*this);
}

double Problem::mean_keys() const {
  return static_cast<double>(length_k) /
         (has(Role::Table) && !has(Role::PageStarts) ? 1 : sequences_on_axis(*this));
}

int64_t Problem::tiles_of(int64_t rows, int height) const {
  // Each ragged sequence may end in a partial tile, as may the tokens before and after them all.
  return has(Role::StartsQ) ? rows / height + batch + 2 : ceil_div<int64_t>(rows, height);
}

Spec Problem::spec(const Config& config) const {
  Spec result{.config = config,
              .dims = dims,
              .pairs = has(Role::Cos) ? static_cast<int>(pairs) : 0,
              .softcap = softcap != 0,
              .any_scale = !(scale * k_factor > 1e-30),
              .interleaved = interleaved,
              .by_slot = cache_rows > 0};
  result.invariant = invariant;
  result.dropout = dropout > 0;
  result.bias_by_key = has(Role::Bias) && !has(Role::StartsQ) && !invariant &&
                       (*this)[Role::Bias].stride(2) == 0 &&
                       (!config.pack || (*this)[Role::Bias].stride(1) == 0);
  result.config.splits = 1;
  result.config.few = 0;
  for (size_t i = 0; i < kRoles; ++i)
    if (const std::optional<TensorArg>& tensor = tensors.at(i))
      result.tensors.at(i) = {true, tensor->dtype, form_for(static_cast<Role>(i), *tensor)};
  return result;
}

Problem Problem::only(std::initializer_list<Role> roles) const {
  Problem fewer = *this;
  fewer.tensors = {};
  fewer.softcap = fewer.dropout = 0;
  for (const Role role : roles) fewer.tensors[role] = tensors[role];
  // It says how the table is read.
  if (fewer.has(Role::Table)) fewer.tensors[Role::PageStarts] = tensors[Role::PageStarts];
  // And this, where a block mask's tiles start.
  if (fewer.has(Role::Blocks)) fewer.tensors[Role::KeyRanges] = tensors[Role::KeyRanges];
  return fewer;
}

std::vector<Mapped> mapped_tensors(const PipelinePlan& plan, const std::vector<Role>& roles) {
  std::vector<Mapped> maps;
  for (size_t i = 0; plan.options.engine == CopyEngine::Tma && i < roles.size(); ++i)
    maps.push_back({roles[i], tma_box(plan.channels.at(i), 1)});
  return maps;
}

LaunchPlan plan_launch(const Problem& problem, const Spec& spec, double workgroups, int block_size,
                       const std::vector<Mapped>& maps) {
  // HIP cannot launch 2^32 threads along an axis.
  if (const uint32_t most = UINT32_MAX / block_size; workgroups > most)
    fail("it would take {:.0f} workgroups; the limit is {}. Split the batch.", workgroups, most);
  return {.grid = {static_cast<uint32_t>(workgroups)},
          .block = {static_cast<uint32_t>(block_size)},
          .arguments = signature_of(spec, maps).pack(arguments_of(problem))};
}

Arguments::Arguments(Builder& b, const Spec& spec, const std::vector<Mapped>& maps, bool waits)
    : p_(signature_of(spec, maps).declare(b, waits)) {
  for (int bit = 0; bit < kKeepBits; ++bit) keep_bits[bit] = p_[keep_label(bit)];
}

Value Arguments::map(size_t ring) const { return p_.tensor(map_label(ring)).map; }

Value Arguments::load(Role role, const Index& at) const {
  const Value value = (*this)[role].load(at);
  // No other tensor of attention is held as i8.
  return value.type() == DType::I8 ? convert(value, DType::I1) : value;
}

Value Arguments::clamped(Role role, const Index& at, ir::Term low, ir::Term high) const {
  Value value = load(role, at);
  if (value.type() == DType::I64)
    value = convert(max(min(value, INT32_MAX), INT32_MIN), DType::I32);
  return max(min(value, high), low);
}

}  // namespace rocke::attention
