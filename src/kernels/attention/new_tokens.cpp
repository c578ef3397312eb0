#include "kernels/attention/new_tokens.h"

#include <limits>

#include "kernels/attention/decode_join.h"
#include "support/numbers.h"

namespace rocke::attention {
namespace {

using namespace tile;

constexpr double kUnseen = -std::numeric_limits<double>::infinity();

// Short runs make a short chain of instructions. Keys and values have the same lanes.
HeadShape decode_shape(const Spec& spec, const Target& target, int side) {
  constexpr int kRowsAtOnce = 8;
  const int spread = std::min(spec.config.slices * target.wave_size / kRowsAtOnce, 32);
  HeadShape shape(spec, target, side, spread);
  shape.lanes = std::max(shape.lanes, HeadShape(spec, target, 1 - side, spread).lanes);
  shape.chunks = ceil_div(shape.units, shape.lanes);
  return shape;
}

SharedLayout query_layout(const Spec& spec) {
  return SharedLayout::plain({spec.config.tile[0], spec.padded(spec.dims[0])}, 1, spec.dtype(),
                             kChunkBytes / bytes(spec.dtype()));
}

void store_run(Value at, Value run, Value wanted) {
  const int size = bytes(run.type().element),
            each = std::min<int>(run.type().count, kChunkBytes / size);
  at.builder->when(wanted, [&] {
    for (int i = 0; i < run.type().count; i += each)
      at.builder->op(Opcode::Store, {at, slice(run, i, each)},
                     {int64_t{i} * size, int64_t{each} * size});
  });
}

}  // namespace

int NewTokens::lds_bytes(const Spec& spec) {
  return spec.config.tile[0] * (query_layout(spec).pitch() + DecodeJoin::results(spec).pitch());
}

NewTokens::NewTokens(const Team& all, const Spec& spec, const Arguments& arguments,
                     const SharedLayout& results)
    : all_(all),
      spec_(spec),
      a_(arguments),
      results_(results),
      keys_(spec, a_, 0, decode_shape(spec, all.target(), 0)),
      values_(spec, a_, 1, decode_shape(spec, all.target(), 1)),
      own_row_(all.thread() % all.target().wave_size / lanes_),
      first_row_(all.wave() * (all.target().wave_size / lanes_)) {
  const int rows = spec.config.tile[0], size = rows * query_layout(spec).pitch();
  queries_ = {b_.allocate_lds(size), 0, query_layout(spec)};
  part_ = b_.allocate_lds(int64_t{rows} * results.pitch());
  // The products also read the rows and columns that no job writes.
  for (int first = 0; first < size; first += all.threads() * kChunkBytes) {
    const Value at = all.thread() * kChunkBytes + first;
    store_run(advance(queries_.base, at), b_.zero(ir::Type::vector(DType::I32, 4)), at < size);
  }
  b_.op(Opcode::SyncLds);
}

Value NewTokens::position_of(const Assignment& work, Value token, Value given) const {
  const Sequence& sequence = work.job.sequence;
  if (!a_[Role::Positions]) return sequence.shift() + token;
  return given ? given
               : a_.clamped(Role::Positions, {{}, sequence.queries.start + token}, -1, INT32_MAX);
}

// It also leaves the addresses computed.
void NewTokens::prefetch(const Assignment& work, Value position) {
  for (HeadRows* rows : {&keys_, &values_}) rows->set_prefetching(true);
  load(work, position);
  for (HeadRows* rows : {&keys_, &values_}) rows->set_prefetching(false);
}

NewTokens::Token NewTokens::read_token(const Assignment& work, Value token, Value position) const {
  const Sequence& sequence = work.job.sequence;
  const Index at = {{}, work.job.kv_head, sequence.queries.start + token};
  const Value key = max(min(sequence.shift() + token, sequence.keys.length - 1), 0);
  return {keys_.read(Role::NewK, at), values_.read(Role::NewV, at),
          keys_.angles(position_of(work, token, position)),
          table_entry(a_, sequence, a_.page_size.quotient(key))};
}

void NewTokens::load_rows(const Assignment& work, Value first, Value position) {
  const auto [token, head] = work.row(first + own_row_);
  q_ = keys_.read(Role::Q, {{}, head, work.job.sequence.queries.start + token});
  token_ = read_token(work, token, position);
}

void NewTokens::load(const Assignment& work, Value position) {
  load_rows(work, first_row_, position);
  q_weights_ = keys_.weights(Role::QNorm);
  k_weights_ = keys_.weights(Role::KNorm);
}

NewTokens::Seen NewTokens::see(const Assignment& work, const Logits& logits, Value row,
                               const Row& q, Value token, const Token& given) const {
  const Sequence& sequence = work.job.sequence;
  const Value kv_head = work.job.kv_head, key = sequence.shift() + token;
  const auto [own_token, own_head] = work.row(row);
  Seen seen{slot_of(a_, page_named(a_, given.entry), max(key, 0)),
            keys_.stored(keys_.transformed(given.k, k_weights_, given.angles), kv_head,
                         a_[Role::K].dtype()),
            values_.stored(HeadRows::converted(given.v), kv_head, a_[Role::V].dtype())};
  seen.slot.exists = seen.slot.exists & (key >= 0) & (key < sequence.keys.length);
  const Value shown =
      seen.slot.exists & (key >= work.band.first(own_token)) & (key < work.band.end(own_token));

  Value score = keys_.dot(q, HeadRows::converted(seen.k.runs));
  if (seen.k.scale) score = score * seen.k.scale;
  const Element element{own_token, own_head, key};
  const Tile logit = logits.apply(Tile(Layout(), {score}), [&](Coord) { return element; });
  seen.logit = select(shown, logit.slots(0, 1) * logits.unit(), kUnseen);

  Value scale = a_.v_factor;
  if (a_[Role::VScale]) scale = scale * a_.real(Role::VScale, {kv_head});
  for (Value run : HeadRows::converted(seen.v.runs)) {
    const int count = run.type().count;
    if (seen.v.scale) run = run * splat(seen.v.scale, count);
    seen.output.push_back(select(shown, run * splat(scale, count), b_.zero(run.type())));
  }
  return seen;
}

void NewTokens::leave_part(Value row, Value wanted, Value top, Value rest,
                           const Row& output) const {
  const Value line = advance(part_, row * results_.pitch());
  values_.each_run(output, [&](Value run, Value column, Value inside) {
    store_run(advance(line, column * 4), run, wanted & inside);
  });
  store_run(advance(line, results_.row_bytes), ir::pack(std::array{top, rest}),
            wanted & values_.is_first_lane());
}

void NewTokens::change(const Assignment& work, const Logits& logits, Value appends) {
  const Job& job = work.job;
  const Value rows = min(job.rows - job.first_row, spec_.config.tile[0]);
  const Value step = b_.integer(all_.threads() / lanes_), zero = b_.integer(0);
  // Padding has no keys, and may be long.
  const Value tokens = select(job.sequence.keys.length > 0, job.sequence.queries.length, 0);
  Carried loaded = {&q_, &token_.k, &token_.v, &token_.entry};
  if (token_.angles.listed)
    loaded = loaded + Carried{&token_.angles.cos, &token_.angles.sin, &token_.angles.listed};

  b_.loop(first_row_, rows, step, loaded, [&](Value first) {
    const Value row = first + own_row_, wanted = row < rows;
    const std::array<Value, 2> own = work.row(row);
    Row q = HeadRows::converted(keys_.transformed(q_, q_weights_, token_.angles), spec_.dtype());
    keys_.each_run(q, [&](Value run, Value column, Value inside) {
      store_run(queries_.address({row, column}), run, wanted & inside);
    });
    const auto take_keys = [&] {
      q = HeadRows::converted(q);
      if (const Value factor = logits.query_factor())
        for (Value& run : q) run = run * splat(factor, run.type().count);
      const Seen seen = see(work, logits, row, q, own[0], token_);
      Value top = seen.logit, rest = b_.real(0);
      Row output = seen.output;
      const auto take_others = [&] {
        Fold fold(b_);
        fold.add(std::array{Lse{top, rest}});
        b_.loop(zero, tokens, b_.integer(1), fold.carried() + Carried{&output}, [&](Value token) {
          const Seen other = see(work, logits, row, q, token, read_token(work, token, {}));
          const Value again = equal(token, own[0]);
          const std::vector<Value> factors =
              fold.add(std::array{Lse{select(again, kUnseen, other.logit), rest}});
          for (size_t i = 0; i < output.size(); ++i) {
            const int count = output[i].type().count;
            output[i] = select(again, output[i],
                               fma(other.output[i], splat(factors[1], count),
                                   output[i] * splat(factors[0], count)));
          }
        });
        const Lse lse = fold.lse();
        top = lse.top;
        rest = lse.rest;
      };
      if (b_.constant_of(job.sequence.queries.length) != 1)
        b_.branch(seldom(tokens > 1), {&top, &rest, &output}, take_others);
      leave_part(row, wanted, top, rest, output);
      const Value writes = wanted & equal(own[1], job.kv_head * a_.group.value);
      keys_.write(Role::K, seen.slot, job.kv_head, seen.k, writes);
      values_.write(Role::V, seen.slot, job.kv_head, seen.v, writes);
    };
    b_.branch(appends, {}, take_keys, [&] {
      const Row zeros(token_.v.size(), b_.zero(token_.v[0].type().with_element(DType::F32)));
      leave_part(row, wanted, b_.real(kUnseen), b_.real(0), zeros);
    });
    b_.branch(seldom(first + step < rows), loaded, [&] { load_rows(work, first + step, {}); });
  });
}

}  // namespace rocke::attention
