// What the kernels of training.h share.
#include <algorithm>

#include "ir/math.h"
#include "kernels/common/access.h"
#include "kernels/common/checks.h"
#include "kernels/delta/training.h"
#include "support/error.h"
#include "tile/arithmetic.h"
#include "tile/exchange.h"
#include "tile/scan.h"
#include "tile/widen.h"

namespace rocke::delta {

using namespace tile;

namespace {

// On AMD, LLVM would keep the parts of each address that a loop does not change, and a counter for
// the rest, and run out of scalar registers.
Value unhoisted(Value x) {
  Builder& b = *x.builder;
  const bool hides = b.target()->has(Feature::Amdgpu) && !b.constant_of(x);
  return hides ? b.op(ir::opcode("opaque_uniform"), {x}) : x;
}

// Where the atom allows it, a lane's sums are the elements that it needs of the next left operand.
MmaLayouts chained(const Atom& atom, Shape block, int depth, int across) {
  const auto with_runs = [&](int run) {
    return MmaLayouts(atom, block, depth, {block[0] / atom.m, across}, run);
  };
  const int run = with_runs(0).c().run_length(1, 16);
  return with_runs(run >= 4 ? std::min(run, 8) : 0);
}

Parameters declared(Builder& b, const TrainingSpec& spec, const Signature& signature) {
  Parameters p = signature.declare(b);
  p.replace("keys", {b.integer(spec.keys - spec.padding[0])});
  p.replace("values", {b.integer(spec.values - spec.padding[1])});
  return p;
}

}  // namespace

std::vector<Setting> settings_of(TrainingSpec& spec) {
  return {{"dtype", spec.dtype},         {"g", spec.g},
          {"beta", spec.beta},           {"keys", spec.keys},
          {"values", spec.values},       {"padding", std::span(spec.padding)},
          {"chunk", spec.chunk},         {"waves", spec.waves},

          {"backward", spec.backward},   {"packed", spec.packed},
          {"normalize", spec.normalize}, {"by_channel", spec.by_channel},
          {"initial", spec.initial},     {"final", spec.final},
          {"guarded", spec.guarded}};
}

TrainingSpec checked_spec(const Settings& settings, const Target& target, bool chunked) {
  const auto spec = settings.as<TrainingSpec>();
  for (const DType each : {spec.dtype, spec.g, spec.beta}) require_float("each type", each);
  check_range("keys", spec.keys, kHeadGrain, kMostKeys);
  check_range("values", spec.values, kHeadGrain, kMostTrainedValues);
  if (spec.keys % kHeadGrain != 0 || spec.values % kHeadGrain != 0)
    fail("keys and values must be multiples of {}.", kHeadGrain);
  for (const int each : spec.padding)
    if (each < 0 || each >= kHeadGrain || each % 8 != 0)
      fail("padding is a multiple of 8 below {}, not {}.", kHeadGrain, each);
  if (!chunked) return spec;
  atom_for(spec.dtype, target);
  const bool only_long = target.has(Feature::Wgmma);
  if (spec.chunk != 64 && (spec.chunk != 32 || only_long))
    fail("chunk is {}, but must be {}64 on {}.", spec.chunk, only_long ? "" : "32 or ",
         target.name);
  if (spec.waves != 4 && spec.waves != 8) fail("waves is {}, but must be 4 or 8.", spec.waves);
  return spec;
}

Signature training_signature(const TrainingSpec& spec, std::initializer_list<const char*> names,
                             std::initializer_list<const char*> maps, int factor_rows) {
  Signature signature;
  signature.integers({"sequences", "tokens", "places", "heads", "group"});
  signature.real("scale").integers({"key_heads", "slices", "terms"});
  if (spec.packed) signature.tensor("starts", DType::I32);
  if (spec.chunk > 0 || spec.guarded) signature.tensor("status", DType::I32);
  if (spec.initial) signature.tensor("initial", DType::F32);
  if (spec.initial && spec.backward) signature.tensor("dinitial", DType::F32);
  if (spec.final) signature.tensor(spec.backward ? "dfinal" : "final", DType::F32);
  const auto is_one_of = [](std::string_view name, std::initializer_list<std::string_view> list) {
    return std::ranges::count(list, name) > 0;
  };
  const auto is_absent = [&](std::string_view name) {
    if (name.ends_with("_unit")) return !spec.narrow() || !spec.normalize;
    const bool backward = name[0] == 'd' || is_one_of(name, {"errors", "states", "inverses"});
    return spec.backward ? name == "out" : backward;
  };
  for (const std::string_view name : names) {
    DType dtype = spec.dtype;
    if (is_one_of(name, {"g", "dg"})) dtype = spec.g;
    if (is_one_of(name, {"beta", "dbeta"})) dtype = spec.beta;
    if (name.ends_with("_parts") || is_one_of(name, {"factors", "inverses"}) ||
        (spec.chunk == 0 && is_one_of(name, {"errors", "dchanges"})))
      dtype = DType::F32;
    // Results and the workspace are dense, since AMD has too few scalar registers for all strides.
    const bool strided = is_one_of(name, {"q", "k", "v", "g", "beta", "dout"});
    if (!is_absent(name)) signature.tensor(name, dtype, strided ? 3 : 0);
  }
  for (const std::string_view name : maps) {
    if (is_absent(name)) continue;
    const bool by_chunk = is_one_of(name, {"matrices", "factors", "states", "dstates"});
    signature.map(name, {by_chunk ? std::vector{3, 2, 1, 0} : std::vector{3, 1, 2, 0},
                         name == "factors" ? std::array{32, factor_rows} : std::array{64, 64}});
  }
  return signature;
}

Operands::Operands(Builder& b, const TrainingSpec& its_spec, const Signature& signature)
    : spec(its_spec),
      p(declared(b, spec, signature)),
      all(p, std::max(spec.chunk, 1)),
      values(p["values"]),
      key_heads(p["key_heads"]),
      zero(b.integer(0)) {}

void Operands::go_to(Value sequence_index, Value its_key_head) {
  index = sequence_index;
  key_head = its_key_head;
  sequence = all.at(index);
}

Window Operands::of_tokens(const char* name, Value head, Value dim, const Point& origin,
                           Shape shape) const {
  TensorView tensor = p.tensor(name);

  if (tensor.strides.empty()) {
    const std::string_view title = name;
    const bool of_keys = title == "dq" || title == "dk" || title.ends_with("_unit") ||
                         (spec.chunk > 0 && (title == "dq_parts" || title == "dk_parts"));
    const Value pitch = wide(unhoisted(of_keys ? key_heads : all.heads) * dim);
    tensor.strides = {pitch * wide(all.tokens), pitch, wide(dim)};
    head = unhoisted(head);
  }
  Window window = sequence.rows(tensor, head, dim).window({unhoisted(origin[0]), origin[1]}, shape);
  window.map = tensor.map;
  window.map_origin = {origin[1], sequence.start + origin[0], head, sequence.batch};
  return window;
}

Window Operands::of_chunk(const char* name, Value head, Value chunk, const Point& extents,
                          const Point& origin, Shape shape) const {
  const TensorView& tensor = p.tensor(name);
  const Value at = sequence.first_place + unhoisted(chunk), columns = extents[1];
  const TensorView view{
      offset_by(tensor.base,
                (wide(unhoisted(head)) * wide(all.places) + wide(at)) * wide(extents[0] * columns)),
      {1, kChunkBytes / bytes(tensor.dtype())},
      {extents[0], columns},
      {wide(columns), wide(zero + 1)},
      tensor.map,
      {head, at}};
  return view.window(origin, shape);
}

Window Operands::of_state(const char* name, Value head, const Point& origin, Shape shape) const {
  // Else the addresses of the first state would be kept in registers for the last.
  const Value pitch = ir::uniform(zero.builder->op(Opcode::Opaque, {values}));
  const Value owner = wide(index) * wide(all.heads) + wide(head);
  const TensorView state{offset_by(p[name], owner * wide(all.keys * pitch)),
                         {0, 1},
                         {pitch, all.keys},
                         {wide(zero + 1), wide(pitch)}};
  return state.window(origin, shape);
}

Value Operands::gate(const char* name, Value token, Value head) const {
  return convert(read_if(token < sequence.length, sequence.address(p.tensor(name), token, head)),
                 DType::F32);
}

Value Operands::status(Status word) const {
  return offset_by(
      p["status"],
      (wide(index) * wide(key_heads) + wide(key_head)) * int{kStatusWords} + int{word});
}

void Operands::raise(Status word, Value bits) const {
  zero.builder->op(ir::opcode("atomic_smax"), {status(word), bits});
}

void Operands::flag_if(Value condition) const {
  zero.builder->when(condition, [&] { raise(kFlagged, zero + 1); });
}

// The largest becomes 4 to 8, which leaves room for the sums of products of both.
Value Operands::gain(Status word) const {
  if (!spec.narrow()) return {};
  const Value most = bitcast(ir::element_at(status(word)), DType::F32);
  return ir::inverse_power_of_two(min(max(most, 0x1p-50), 0x1p20)) * 4.0;
}

MmaLayouts Product::layouts(const Target& target, DType dtype, Shape block, int depth, int across) {
  const Atom& atom = target.has(Feature::Wgmma)
                         ? find_atom(target, dtype, 64, block[1] / across, 16)
                         : atom_for(dtype, target);
  return chained(atom, block, depth, across);
}

Product::Product(const Team& team, DType dtype, Shape block, int depth, int across)
    : Mma(team,
          layouts(team.target(), dtype, block, depth, across).with_copies_for(team.threads())),
      own_team_(team) {}

Product::Product(const Team& wave, DType dtype)
    : Mma(wave, chained(find_atom(wave.target(), dtype, 16,
                                  wave.target().has(Feature::Amdgpu) ? 16 : 8, 16),
                        {16, 16}, 16, 1)),
      own_team_(wave) {}

Tile Product::left(const Tile& sums) const {
  const Tile pairs = convert(sums.rearranged(sums.layout(), 2), atom().input);
  return relayout(own_team_, pairs, a_in_registers()).rearranged(a_in_registers(), 2);
}

Tile Product::add(const SharedTile& a, const SharedTile& b, int depth,
                  std::optional<Tile> sums) const {
  for (int k = 0; k < depth; k += k_) {
    const auto part = [&](const SharedTile& tile, const std::optional<Layout>& reader) {
      return reader ? Operand(load(own_team_, tile, *reader, {0, k})) : part_from(tile, {0, k});
    };
    const Operand x = part(a, this->a()), y = part(b, this->b());
    sums = sums ? (*this)(x, y, *sums) : (*this)(x, y);
    own_team_.fence_schedule();
  }
  return sums.value_or(Tile());
}

SharedLayout Product::shared(Shape shape, DType dtype) const {
  return atom().asynchronous ? SharedLayout::for_tma(shape, 1, dtype)
                             : SharedLayout::plain(shape, 1, dtype, 8);
}

void Product::publish() const {
  if (atom().asynchronous) own_team_.builder().op(Opcode::FenceAsync);
  own_team_.sync();
}

PipelinePlan training_pipeline(const Target& target, const Consumer& consumer,
                               const std::vector<Stream>& streams, int reserved) {
  // The sweep has no registers for a swizzle's addresses, and the gradients no LDS for padding.
  const bool swizzles = consumer.spaced;
  if (!target.has(Feature::Tma))
    return {target, consumer, {.stages = 1, .swizzle = swizzles, .pad = swizzles ? 0 : 8}, streams};
  for (int stages = 4;; --stages) {
    PipelinePlan plan(target, consumer, {Schedule::Specialized, CopyEngine::Tma, stages}, streams);
    if (stages == 1 || plan.lds_bytes + reserved <= target.lds_bytes) return plan;
  }
}

void clear_other_tokens(const Team& team, const TrainingSpec& spec, Value left,
                        const std::vector<SharedTile>& tiles) {
  if (!spec.packed || !team.target().has(Feature::Tma)) return;
  Builder& b = team.builder();
  b.when(left < spec.chunk, [&] {
    for (const SharedTile& tile : tiles)
      b.loop(team.thread() * kChunkBytes, b.integer(tile.layout.size_bytes()),
             b.integer(int64_t{team.threads()} * kChunkBytes), {}, [&](Value byte) {
               b.when(byte / tile.layout.row_bytes % spec.chunk >= left, [&] {
                 b.op(Opcode::Store,
                      {ir::advance(tile.start(), byte), b.zero(ir::Type::vector(DType::I32, 4))},
                      {0, kChunkBytes});
               });
             });
    b.op(Opcode::FenceAsync);
    team.sync();
  });
}

Window turned(Window window) {
  std::swap(window.shape[0], window.shape[1]);
  window.form.inner = 1 - window.form.inner;
  window.locate = [locate = window.locate](const Point& thread, Coord slot) {
    return locate({thread[1], thread[0]}, {slot[1], slot[0]});
  };
  return window;
}

SharedTile part_from(SharedTile tile, Coord origin) {
  tile.offset += tile.layout.offset(origin);
  return tile;
}

void copy_out(const Team& team, const SharedTile& from, const Window& to) {
  const int width = std::min(8, to.shape[0] * to.shape[1] / team.threads());
  store(team, to, load(team, from, Layout::spread(to.shape, 1, width, team.threads())));
}

Tile scaled_by(const Tile& tile, Value factor) {
  if (!factor) return tile;
  return map(tile, [&](Value x) { return x * splat(factor, x.type().count); });
}

Tile settled(const Tile& tile) {
  return map(tile, [](Value x) { return ir::pinned(x); });
}

Tile zeros_in(const Team& team, const Layout& layout) {
  return Tile::filled(layout, team.builder().real(0), 1);
}

Tile widened_to_f32(const Tile& tile) {
  if (tile.dtype() != DType::BF16 || tile.width() % 2 != 0) return convert(tile, DType::F32);
  return map(tile, [](Value halves) {
    const Value words = bitcast(halves, ir::Type::vector(DType::I32, halves.type().count / 2));
    return floats_in(words, DType::BF16);
  });
}

Tile lower_part(const Team& team, const Tile& tile, Value least) {
  const Point own = team.origin(tile.layout());
  const Value behind = own[0] - own[1] - least;
  int slot = 0;
  return map(tile.rearranged(tile.layout(), 1), [&](Value x) {
    const Coord at = tile.layout().at(0, slot++);
    return select(behind >= at[1] - at[0], x, 0.0);
  });
}

Tile factors_along(const Team& team, const SharedTile& factors, int row, const Layout& layout,
                   int axis) {
  if (axis == 1) return load(team, factors, layout.collapsed(0), {row, 0});
  return load(team, factors, layout.collapsed(1).transposed(), {row, 0}).transposed();
}

Tile decays_between(const Team& team, const SharedTile& factors, int row, const Layout& layout) {
  const Tile later = factors_along(team, factors, row, layout, 0).rearranged(layout, 1);
  return map(later - factors_along(team, factors, row, layout, 1),
             [](Value x) { return ir::each(Opcode::Exp2, x); });
}

Layout wave_of_tokens(const Team& team, int chunk) {
  const int lanes = std::min(chunk, team.target().wave_size);
  return {{{lanes, 1, chunk / lanes}, {team.threads() / lanes, 0, 0}}, {{chunk / lanes, 1, 1}}};
}

Tile running_sums(const Team& team, const Tile& row, bool reverse) {
  const auto add = [](const ElementParts& a, const ElementParts& b) {
    return ElementParts{a[0] + b[0]};
  };
  return scan(team, zip({row}), 1, reverse, add).part(0);
}

}  // namespace rocke::delta
