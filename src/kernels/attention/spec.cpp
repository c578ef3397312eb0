#include "kernels/attention/spec.h"

#include <algorithm>
#include <numeric>

#include "kernels/pipeline_settings.h"
#include "support/error.h"
#include "support/numbers.h"
#include "support/text.h"
#include "tile/interleave.h"

namespace rocke::attention {
namespace {

using namespace tile;

constexpr int kWgmmaRows = 64;

// In the order of Role.
// clang-format off
constexpr std::array<std::string_view, kRoles> kRoleNames = {
    "q", "k", "v", "out", "dout", "dq", "dk", "dv", "dk_parts", "dv_parts", "k_cache", "v_cache",
    "lse", "stats", "bias", "block_mask", "alibi_slopes", "sinks", "k_scale", "v_scale",
    "cu_seqlens_q", "cu_seqlens_k", "seqlens_k", "block_table", "lists", "seen", "parts",
    "part_lse", "merges", "dq_sums", "cos", "sin", "q_scale", "k_token_scale", "v_token_scale", "kv_indptr",
    "indices", "slots", "key_ranges", "positions", "q_norm", "k_norm", "new_k", "new_v", "dlse",
    "seeds", "offsets", "key_lists", "bounds", "work"};
// clang-format on

bool may_hold(Role role, DType type, DType half) {
  using enum Role;
  const bool real = is_half(type) || type == DType::F32;
  switch (role) {
    case Out:
    case Dout:
    case Dq:
    case Dk:
    case Dv: return real && type == half;
    case NewK:
    case NewV:
    case Q:
    case K:
    case V:
    case KCache:
    case VCache: return (real && type == half) || is_fp8(type);
    case Bias: return real || type == DType::I1;
    case Blocks:
    case Seen: return type == DType::I1;
    case Slopes:
    case Sinks:
    case QScale:
    case KTokenScale:
    case VTokenScale:
    case KScale:
    case VScale:
    case QNorm:
    case KNorm:
    case Cos:
    case Sin: return real;
    case StartsQ:
    case StartsK:
    case Lengths:
    case PageStarts:
    case Indices:
    case Slots:
    case KeyRanges:
    case Positions:
    case Seeds:
    case Offsets:
    case Table: return type == DType::I32 || type == DType::I64;
    case WorkTable:
    case Merges:
    case KeyLists:
    case Lists: return type == DType::I32;
    default: return type == DType::F32;
  }
}

bool stays_raw(const Spec& spec, Role role) {
  return is_fp8(spec.tensors[role].dtype) && !spec.widens(role);
}

// A 32x32 MFMA gives a lane four consecutive columns. Reading the rows of b with two bits of their
// index exchanged makes that eight, so the next product reads its own b 16 bytes at a time.
struct LongRuns : MmaLayouts {
  explicit LongRuns(const MmaLayouts& plain) : MmaLayouts(plain) {
    c_ = exchanged(c_, 1);
    operands_[1] = exchanged(b().value_or(Layout()), 0);
  }

  static Layout exchanged(const Layout& layout, int axis) {
    const auto moved = [&](const Digits& digits) {
      Digits bits;
      for (Digit digit : digits) {
        for (; digit.axis == axis && digit.size % 2 == 0; digit.size /= 2, digit.step *= 2)
          bits.push_back({2, axis, digit.step == 4 ? 8 : digit.step == 8 ? 4 : digit.step});
        bits.push_back(digit);
      }
      return bits;
    };
    return {moved(layout.threads()), moved(layout.slots())};
  }
};

// Deals the columns of b to a wave's atoms in turn. A lane then has up to 16 neighbours in each row
// of values, which it reads at once, and no byte needs to pass between lanes.
struct LongRows : MmaLayouts {
  explicit LongRows(const MmaLayouts& plain) : MmaLayouts(plain) {
    const int all = std::gcd(repeats_[1], atom_->input == DType::F32 ? 4 : kChunkBytes) * atom_->n;
    c_ = interleaved(c_, 1, 1, atom_->n, all);
    operands_[1] = interleaved(b().value_or(Layout()), 0, 1, atom_->n, all);
  }
};

}  // namespace

std::string_view name(Role role) { return kRoleNames.at(static_cast<size_t>(role)); }

int rank(Role role) {
  using enum Role;
  const auto among = [&](std::initializer_list<Role> all) {
    return std::ranges::count(all, role) > 0;
  };
  if (among({Sinks, KScale, VScale, StartsQ, StartsK, Lengths, PageStarts, Slots, Seeds, Offsets}))
    return 1;
  if (among({Slopes, Table, Cos, Sin, Indices, KeyRanges, Positions, QNorm, KNorm, WorkTable,
             Merges}))
    return 2;
  return among({Seen, KTokenScale, VTokenScale}) ? 3 : 4;
}

bool Spec::widens(Role role) const {
  return is_fp8(tensors[role].dtype) && !config.raw &&
         (role == Role::V || !is_fp8(tensors[Role::Q].dtype));
}

int Spec::padded(int dim) const { return round_up(dim, specialized() || dim > 256 ? 64 : 32); }
int Spec::multiplied(int dim) const { return specialized() ? round_up(dim, 16) : padded(dim); }
int Spec::part(int dim) const {
  return config.part == 0 ? padded(dim) : std::min(config.part, padded(dim));
}
int Spec::parts(int dim) const { return ceil_div(padded(dim), part(dim)); }

int Spec::threads(const Target& target) const {
  return config.tile[0] / config.atom * target.wave_size * (config.atom == kWgmmaRows ? 4 : 1);
}

std::string kernel_name(std::string_view stem, const Spec& spec) {
  return format("{}_{}_d{}_{}x{}", stem, rocke::name(spec.dtype()), spec.dims[0],
                spec.config.tile[0], spec.config.tile[1]);
}

std::vector<Setting> settings_of(Config& c) {
  return with_pipeline({{"tile", c.tile}, {"atom", c.atom}}, c.pipeline,
                       {{"part", c.part},
                        {"in_lds", c.in_lds},
                        {"persistent", c.persistent},
                        {"band", c.band},
                        {"min_waves", c.min_waves},
                        {"waves", c.waves},
                        {"pack", c.pack},
                        {"splits", c.splits},
                        {"balance", c.balance, {"no", "shares", "whole", "list", "tokens"}},
                        {"few", c.few},
                        {"slices", c.slices},
                        {"one_launch", c.one_launch},
                        {"speculate", c.speculate},
                        {"hold", c.hold},
                        {"tma_store", c.tma_store},
                        {"raw", c.raw},
                        {"latent", c.latent},
                        {"fused", c.fused},
                        {"separate", c.separate},
                        {"together", c.together},
                        {"woven", c.woven},
                        {"appends", c.appends},
                        {"ahead", c.ahead},
                        {"turns", c.turns},
                        {"ordered", c.ordered},
                        {"bias_ring", c.bias_ring}});
}

std::vector<Setting> settings_of(Spec& spec) {
  std::vector<Setting> settings = settings_of(spec.config);
  settings.insert(settings.end(), {{"dims", spec.dims},
                                   {"softcap", spec.softcap},
                                   {"any_scale", spec.any_scale},
                                   {"interleaved", spec.interleaved},
                                   {"by_slot", spec.by_slot},
                                   {"invariant", spec.invariant},
                                   {"redo", spec.redo},
                                   {"pairs", spec.pairs},
                                   {"passes", spec.passes},
                                   {"bias_by_key", spec.bias_by_key},
                                   {"dropout", spec.dropout}});
  for (size_t i = 0; i < kRoles; ++i)
    settings.push_back(tensor_setting(kRoleNames.at(i), spec.tensors.at(i)));
  return settings;
}

void check_spec(const Spec& spec, const Target& target, std::initializer_list<Role> needed) {
  const Config& config = spec.config;
  for (const Role role : needed)
    if (!spec.has(role)) fail("this kernel needs the tensor {}.", name(role));
  for (size_t i = 0; i < kRoles; ++i) {
    const auto role = static_cast<Role>(i);
    const RoleForm& form = spec.tensors[role];
    if (!form.present) continue;
    if (!may_hold(role, form.dtype, spec.has(Role::Q) ? spec.dtype() : spec.tensors[Role::K].dtype))
      fail("{} cannot hold {} here.", name(role), rocke::name(form.dtype));
    if (form.memory.inner != 1) fail("{} is read by rows, not by columns.", name(role));
    check_form(name(role), form.memory, form.dtype);
  }
  if (spec.has(Role::Table) != spec.has(Role::Lengths) ||
      spec.has(Role::StartsQ) != (spec.has(Role::StartsK) || spec.has(Role::Table)))
    fail("cu_seqlens_q goes with cu_seqlens_k, or with block_table and seqlens_k.");
  for (const int dim : spec.dims) check_range("a head size", dim, 1, kMaxDim);
  if (is_fp8(spec.tensors[Role::Q].dtype) && spec.has(Role::K) &&
      spec.tensors[Role::K].dtype != spec.tensors[Role::Q].dtype)
    fail("queries of 8 bits need keys of the same type.");
  check_range("splits", config.splits, 1, config.balance == Balance::No ? kMaxSplits : kMaxShares);
  if ((config.raw || config.latent) && spec.has(Role::Dout))
    fail("raw and latent are settings of the forward pass.");
  if ((config.appends || config.balance == Balance::Tokens) &&
      (config.slices == 0 || config.latent))
    fail("appends and balance=tokens need slices.");
  if ((config.ahead != 0 || config.turns != 0) && config.balance != Balance::Tokens)
    fail("ahead and turns go with balance=tokens.");
  if (spec.dropout && (config.pack || config.latent || spec.has(Role::Table)))
    fail("dropout takes neither pack=yes nor a cache.");
  if (config.latent) return;  // that kernel has rules of its own
  if (config.waves != 0) fail("waves goes with latent=yes.");
  if (spec.has(Role::Q) && spec.dtype() == DType::F32) {
    if (config.atom != 16 || config.pipeline.engine == CopyEngine::Tma)
      fail("float32 needs atom=16, and does not take copy=tma.");
    if (is_fp8(spec.tensors[Role::K].dtype) || is_fp8(spec.tensors[Role::V].dtype))
      fail("queries in float32 need keys and values in float32.");
  }
  if (config.raw && config.atom != 16) fail("raw needs atom=16.");
  if (config.atom != 16 && config.atom != 32 && config.atom != kWgmmaRows)
    fail("atom is {}, but must be 16, 32 or 64.", config.atom);
  if (spec.specialized() != (config.atom == kWgmmaRows))
    fail("atom=64 and the specialized schedule work only with each other.");
  check_range("the tile's height", config.tile[0], config.atom,
              spec.specialized() && spec.has(Role::Dout) ? 192 : 256);
  check_range("the tile's width", config.tile[1], 16, 256);
  if (config.tile[0] % config.atom != 0 || config.tile[1] % 16 != 0)
    fail("a {}x{} tile is no multiple of {}x16.", config.tile[0], config.tile[1], config.atom);
  check_range("part", config.part, 0, 512);
  if (config.part != spec.padded(config.part))
    fail("part is {}, but must be a multiple of {}.", config.part, spec.padded(1));
  check_range("band", config.band, 1, 64);
  // The specialized schedule hands registers over, and would wait for ever for any that are not
  // there.
  check_range("min_waves", config.min_waves, 0,
              !spec.specialized()            ? 8
              : config.tile[0] == kWgmmaRows ? 4
                                             : 0);
  if (spec.specialized() && config.min_waves == 3)
    fail("min_waves is 3, but this workgroup has two waves on a SIMD.");
  check_range("few", config.few, 0, 256);
  if (config.one_launch && (config.slices == 0 || config.balance != Balance::Shares))
    fail("one_launch needs slices and balance=shares.");
  check_range("slices", config.slices, 0, 16);
  if ((config.balance != Balance::No || config.few > 0 || config.slices > 0) && spec.has(Role::K) &&
      !spec.has(Role::Table))
    fail("balance, few and slices are settings of paged_attention.");
  check_range("the number of threads", spec.threads(target), 1, kMaxBlockSize);
  if (config.speculate && spec.has(Role::Dout)) fail("speculate is a setting of the forward pass.");
  if (config.hold && !spec.specialized())
    fail("hold needs the specialized schedule. The others hold the queries unless in_lds=yes.");
  if (config.persistent && !spec.specialized())
    fail("only the specialized schedule can be persistent.");
  const CopyEngine engine = config.pipeline.engine;
  if (engine == CopyEngine::Tma && (spec.has(Role::StartsQ) || config.pack))
    fail("TMA cannot gather packed heads, pages or ragged sequences. Use copy=async.");
  for (const Role role : {Role::Q, Role::K, Role::V, Role::Dout})
    if (const int piece = kChunkBytes / bytes(spec.tensors[role].dtype);
        engine == CopyEngine::Tma && spec.has(role) && spec.tensors[role].memory.width < piece)
      fail("TMA needs the rows of {} in aligned pieces of {} elements.", name(role), piece);
  if ((spec.widens(Role::K) || spec.widens(Role::V)) && engine != CopyEngine::Registers)
    fail("only copy=registers can widen an 8-bit cache. With raw=yes it is widened later.");
  if ((engine == CopyEngine::Direct || engine == CopyEngine::Elements) &&
      (spec.has(Role::Table) || std::ranges::max(spec.dims) > kMaxTileExtent))
    fail("direct and elements cannot gather pages, or rows longer than {}. Use copy=registers.",
         kMaxTileExtent);
}

void check_lds(int bytes, const Target& target) {
  if (bytes > target.lds_bytes)
    fail("it needs {} bytes of LDS; {} has {}. Use fewer stages or a smaller tile.", bytes,
         target.name, target.lds_bytes);
}

const Atom& atom_for(const Spec& spec, const Target& target, DType type, int n, int k) {
  if (type == DType::F32) return float32_atom(target);
  const Atom* best = nullptr;
  for (const Atom* atom : atoms_of(target))
    if (atom->input == type && atom->m == spec.config.atom && n % atom->n == 0 &&
        k % atom->k == 0 && (!best || atom->n * atom->k > best->n * best->k))
      best = atom;
  if (!best)
    fail("{} has no atom of {} rows for {} that divides {} columns and a depth of {}.", target.name,
         spec.config.atom, rocke::name(type), n, k);
  return *best;
}

MmaLayouts score_product(const Spec& spec, const Target& target, int dim) {
  const Config& config = spec.config;
  const DType type = spec.tensors[Role::Q].dtype;
  const int depth = round_up(spec.multiplied(dim), is_fp8(type) ? 32 : 16);
  const Atom& atom = atom_for(spec, target, type, config.tile[1], depth);
  // A lane reads as many bytes of a key at once as the depth allows.
  const int run = stays_raw(spec, Role::K) && !atom.asynchronous && !atom.scaled
                      ? std::gcd(depth * count(atom.b.slots) / atom.k, kChunkBytes)
                  : type == DType::F32 && target.has(Feature::Ptx) ? kChunkBytes / bytes(type)
                                                                   : 0;
  const MmaLayouts plain(atom, config.tile, depth, {config.tile[0] / config.atom, 1}, run);
  return config.atom == 32 && !atom.scaled ? MmaLayouts(LongRuns(plain)) : plain;
}

MmaLayouts weighted_product(const Spec& spec, const Target& target, const Layout& scores,
                            int columns) {
  const auto [rows, depth] = spec.config.tile;
  // NVIDIA widens two bytes to f16 in one instruction, and to bf16 in four.
  const bool in_f16 = target.has(Feature::Ptx) && spec.has(Role::Table) &&
                      is_fp8(spec.tensors[Role::V].dtype) && !spec.has(Role::VTokenScale);
  const MmaLayouts plain(atom_for(spec, target, in_f16 ? DType::F16 : spec.dtype(), columns, depth),
                         {rows, columns}, depth, {rows / spec.config.atom, 1},
                         scores.run_length(1, 8));
  const bool past_lds =
      spec.config.slices > 0 && spec.config.pipeline.engine == CopyEngine::Registers;
  // No read of LDS transposes f32.
  const bool wide = spec.dtype() == DType::F32 && !target.has(Feature::Wmma);
  return stays_raw(spec, Role::V) || past_lds || wide ? MmaLayouts(LongRows(plain)) : plain;
}

Stream stream_of(const Spec& spec, Role role, Shape shape, std::optional<Layout> reader,
                 Supply supply) {
  const bool raw = stays_raw(spec, role);
  return {.shape = shape,
          .dtype = role == Role::Stats ? DType::F32
                   : raw               ? spec.tensors[role].dtype
                                       : spec.dtype(),
          .form = spec.tensors[role].memory,
          .reader = std::move(reader),
          .supply = supply,
          .vector = role == Role::Stats,
          .narrow_panels = raw};
}

Stream passing_stream(const Spec& spec, Role role, const MmaLayouts& scores, int dim) {
  return stream_of(spec, role, {spec.config.tile[1], spec.padded(dim)}, scores.b(),
                   Supply::EachStep);
}

Stream kept_stream(const Spec& spec, Role role, const MmaLayouts& scores, int dim) {
  const Config& config = spec.config;
  const bool in_lds =
      config.in_lds || spec.specialized() || config.pipeline.engine == CopyEngine::Tma;
  return stream_of(spec, role, {config.tile[0], spec.padded(dim)}, scores.a(),
                   in_lds ? Supply::Once : Supply::OnceInRegisters);
}

Stream weighted_stream(const Spec& spec, Role role, const MmaLayouts& product, Supply supply) {
  std::optional<Layout> reader = product.b();
  if (reader) reader = reader->transposed();
  Stream stream = stream_of(
      spec, role,
      {spec.config.tile[1], reader ? product.c().shape()[1] : spec.padded(product.c().shape()[1])},
      reader, supply);
  if (spec.widens(role)) stream.dtype = product.atom().input;
  return stream;
}

PipelinePlan plan_pipeline(const Spec& spec, const Target& target, std::vector<Stream> streams) {
  for (size_t i = 0; i < streams.size(); ++i) streams[i].ring = i;
  PipelinePlan plan(target, {.threads = spec.threads(target), .spaced = true}, spec.config.pipeline,
                    streams);
  // Producers keep their registers for what they widen.
  for (Channel& channel : plan.channels)
    if (spec.specialized() && channel.engine == CopyEngine::Registers &&
        is_fp8(channel.stream.dtype) && channel.stream.form.width >= 4)
      channel.engine = CopyEngine::Async;
  return plan;
}

}  // namespace rocke::attention
