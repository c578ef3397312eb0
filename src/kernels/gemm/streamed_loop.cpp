#include "kernels/gemm/streamed_loop.h"

#include <algorithm>

#include "support/numbers.h"
#include "tile/exchange.h"
#include "tile/reduce.h"

namespace rocke {

using namespace tile;

TokenReader token_reader(Value row, Value step, int width) {
  const DType type = row.type().element;
  const ir::Type held = width > 1 ? ir::Type::vector(DType::I32, width * bytes(type) / 4) : type;
  return {[=](Value k) {
            const Value first = advance(row, convert(k, DType::I64) * step);
            std::vector<Value> parts;
            for (int i = 0; i < kStreamPiece; i += width)
              parts.push_back(k.builder->op(Opcode::Load, {advance(first, step * i)},
                                            {0, width * bytes(type)}, held));
            return parts;
          },
          [=](std::span<const Value> parts) {
            return TokenValues{bitcast(pack(parts), ir::Type::vector(type, kStreamPiece))};
          }};
}

// The steps of one wave through one matrix.
class StreamLoop::Steps {
 public:
  // What is loaded for a step. The first two are by row, and then along k.
  struct Loaded {
    std::vector<std::vector<Value>> runs, factors, pieces, common;

    void add_to(Carried& carried) {
      for (auto* lists : {&runs, &factors, &pieces, &common})
        for (std::vector<Value>& list : *lists) carried.emplace_back(&list);
    }
    // It keeps the lists that are carried.
    void assign(const Loaded& other) {
      for (const auto list : {&Loaded::runs, &Loaded::factors, &Loaded::pieces, &Loaded::common})
        std::ranges::copy(other.*list, (this->*list).begin());
    }
  };

  Steps(const StreamLoop& loop, const StreamedMatrix& matrix, const TokenReaders& tokens, int waves)
      : loop_(loop),
        p_(loop.plan_),
        b_(loop.team_.builder()),
        weights_(p_.weights, p_.compute, matrix),
        last_weights_(p_.weights, p_.compute, matrix.of_run(matrix.first_rows.size() - 1)),
        k_(matrix.k),
        stride_(waves * p_.shape.step()) {
    const int each = p_.shape.rows() / static_cast<int>(matrix.first_rows.size());
    for (const Value first : matrix.first_rows) {
      const Value own = first + loop.lane_row();
      const Value last = (matrix.taken ? first + matrix.taken : matrix.rows) - 1;
      for (int row = 0; row < each; row += kStreamRows / p_.lane_rows)
        rows_.push_back(p_.weights.ragged[0] ? SplitIndex{min(own + row, last)}
                                             : SplitIndex{own, row});
    }
    // In LDS the lanes' first pieces of a run are side by side, then their second ones, and so on.
    const int across = p_.shape.step() / kStreamPiece, per_run = p_.run / kStreamPiece;
    for (int first = 0; first < p_.shape.tokens() * across; first += p_.target->wave_size) {
      const Value index = (loop.lane_ + first) % (p_.shape.tokens() * across);
      const Value token = index / across, piece = index % across;
      const Value at = piece / (p_.lanes * per_run) * (p_.lanes * per_run) +
                       piece % per_run * p_.lanes + piece / per_run % p_.lanes;
      const Value row = advance(loop.own_lds_, token * p_.token_pitch());
      pieces_.push_back(
          {tokens(token), piece * kStreamPiece, advance(row, at * kChunkBytes),
           advance(row, at / (kTokenGroup / kStreamPiece) * 4 + 2 * p_.shape.step())});
    }
    const Value column = loop.lane_row();
    for (int pass = 0; pass < p_.passes(); ++pass) {
      Value token = min(p_.apart ? column % p_.own + pass * p_.own : column + pass * p_.atom->n,
                        p_.shape.tokens() - 1);
      if (p_.apart)
        token = select(equal(column / p_.own, loop.lane_along_k()), token, p_.shape.tokens());
      operands_.push_back(
          advance(loop.own_lds_, token * p_.token_pitch() + loop.lane_along_k() * kChunkBytes));
    }
    // The row after the tokens' is of zeros.
    for (int first = 0; p_.apart && first < across; first += p_.target->wave_size)
      b_.op(Opcode::Store,
            {advance(loop.own_lds_, (loop.lane_ + first) % across * kChunkBytes),
             b_.zero(ir::Type::vector(DType::I32, 4))},
            {p_.shape.tokens() * p_.token_pitch(), kChunkBytes});
  }

  Loaded fetch(Value k, const std::function<void()>& before_tokens = {}) const {
    Loaded loaded;
    const auto from = [&](size_t row) -> const StreamedWeights& {
      return 2 * row < rows_.size() ? weights_ : last_weights_;
    };
    for (size_t row = 0; row < rows_.size(); ++row)
      for (int at = 0; at < p_.loads * p_.run; at += p_.run)
        loaded.runs.push_back(from(row).fetch_run(rows_[row], place_of(k, at, true)));
    for (size_t row = 0; row < rows_.size(); ++row)
      for (int at = 0; at < p_.loads * p_.run; at += p_.span)
        loaded.factors.push_back(
            from(row).fetch_factors(rows_[row], place_of(k, at, p_.apart || p_.scales_codes)));
    if (before_tokens) before_tokens();
    // A lane's pieces are at so many different k.
    const int places = ceil_div(p_.shape.step() / kStreamPiece, p_.target->wave_size);
    for (const Piece& piece : pieces_) {
      const Value at = p_.weights.ragged[1] ? min(k + piece.k, k_ - kStreamPiece) : k + piece.k;
      loaded.pieces.push_back(piece.reader.fetch(at));
      if (piece.reader.fetch_common && std::ssize(loaded.common) < places)
        loaded.common.push_back(piece.reader.fetch_common(at));
    }
    if (p_.prefetches)
      weights_.prefetch_step(loop_.lane_, p_.shape.rows(), k + stride_, p_.shape.step());
    loop_.team_.fence_schedule();
    return loaded;
  }

  void multiply(Value k, const Loaded& loaded, std::vector<Value>& sums) const {
    stage(k, loaded);
    if (p_.scales_codes) return multiply_weights(k, loaded, sums);
    if (!weights_.has_factors()) return multiply_codes(k, loaded, sums);
    const int spans = p_.loads * p_.run / p_.span;
    for (int span = 0; span < spans; ++span) {
      std::vector<Value> parts = loop_.zeros();
      if (weights_.is_biased()) parts.resize(parts.size() + p_.passes(), parts[0]);
      std::vector<PairFactors> centres;
      for (size_t row = 0; row < rows_.size(); ++row)
        if (const auto own = weights_.centring(loaded.factors[row * spans + span],
                                               place_of(k, span * p_.span, p_.apart)))
          centres.push_back(*own);
      add_products(k, loaded, span * p_.span, p_.span, centres, parts);
      std::vector<WeightFactors> factors;
      for (size_t row = 0; row < rows_.size(); ++row)
        factors.push_back(weights_.sum_factors(loaded.factors[row * spans + span],
                                               place_of(k, span * p_.span, p_.apart)));
      add_scaled(parts, factors, token_scales(span), sums);
    }
  }

 private:
  struct Piece {
    TokenReader reader;
    Value k, address, scale_address;
  };

  // The k of a lane's element `at` in the step from `k`, or that of the row's first lane. Past the
  // end it is in the last run, which meets zeros.
  SplitIndex place_of(Value k, int at, bool of_lane) const {
    if (of_lane) k = k + loop_.lane_along_k() * p_.run;
    const int run = at / p_.run * p_.run * p_.lanes;
    if (!p_.weights.ragged[1]) return {k, run + at % p_.run};
    return {min(k + run, k_ - p_.run), at % p_.run};
  }

  void stage(Value k, const Loaded& loaded) const {
    const ir::Type words = ir::Type::vector(DType::I32, 4);
    sync_wave(b_);
    for (size_t i = 0; i < pieces_.size(); ++i) {
      const Piece& piece = pieces_[i];
      std::vector<Value> parts = loaded.pieces[i];
      if (!loaded.common.empty())
        std::ranges::copy(loaded.common[i % loaded.common.size()], std::back_inserter(parts));
      const TokenValues values = piece.reader.values(parts);
      Value eight = bitcast(weights_.shuffled(values.eight), words);
      if (values.scale) b_.op(Opcode::Store, {piece.scale_address, values.scale}, {0, 4});
      if (p_.weights.ragged[1]) eight = select(k + piece.k < k_, eight, b_.zero(words));
      b_.op(Opcode::Store, {piece.address, eight}, {0, kChunkBytes});
    }
    sync_wave(b_);
  }

  // The next kernel waits for the last step's products. Few sums would each be one long chain of
  // them, so those are taken in parts.
  void multiply_codes(Value k, const Loaded& loaded, std::vector<Value>& sums) const {
    const int length = p_.loads * p_.run;
    const int chains = p_.target->has(Feature::EarlyLaunch) && sums.size() == 1 ? 2 : 1;
    add_products(k, loaded, 0, length / chains, {}, sums);
    if (chains == 1) return;
    std::vector<Value> rest = loop_.zeros();
    add_products(k, loaded, length / 2, length / 2, {}, rest);
    sums[0] = sums[0] + rest[0];
  }

  void multiply_weights(Value k, const Loaded& loaded, std::vector<Value>& sums) const {
    const int spans = p_.loads * p_.run / p_.span;
    const auto multiply_all = [&](const Loaded& from, bool small) {
      for (int span = 0; span < spans; ++span) {
        std::vector<PairFactors> factors;
        for (size_t row = 0; row < rows_.size(); ++row) {
          const std::vector<Value>& own = loaded.factors[row * spans + span];
          factors.push_back(small ? weights_.pairs().small_scale(own[0])
                                  : weights_.pair_factors(own, place_of(k, span * p_.span, true)));
        }
        add_products(k, from, span * p_.span, p_.span, factors, sums);
      }
    };
    if (!weights_.has_small_scales()) return multiply_all(loaded, false);
    Value largest = loaded.factors[0][0];
    for (const std::vector<Value>& each : loaded.factors) largest = max(largest, each[0]);
    b_.branch(
        b_.op(ir::opcode("seldom"), {any_lane(largest > CodePairs::kLargestSmallScale)}), {&sums},
        [&] {
          // Compilers would hoist what the two paths share, and run out of registers.
          Loaded own = loaded;
          for (std::vector<Value>& run : own.runs)
            run[0] = run[0] ^ splat(b_.op(Opcode::Opaque, {largest}) >> 8, 4);
          multiply_all(own, false);
        },
        [&] { multiply_all(loaded, true); });
  }

  Value codes(Value k, const Loaded& loaded, size_t row, int at, const PairFactors* factors) const {
    const Value eight = weights_.eight(loaded.runs[row * p_.loads + at / p_.run],
                                       at % p_.run / kStreamPiece, factors);
    // An infinity that is read again past the end would turn its own sum into NaN.
    const DType type = p_.weights.matrix.dtype;
    if (!p_.weights.ragged[1] || !(is_half(type) || type == DType::BF8E5M2)) return eight;
    const Value own = k + loop_.lane_along_k() * p_.run + at / p_.run * p_.run * p_.lanes;
    const Value words = bitcast(eight, ir::Type::vector(DType::I32, 4));
    return bitcast(select(own < k_, words, b_.zero(words.type())), eight.type());
  }

  // `sums` are by 16 rows and then by pass. Any after those take the activations alone.
  void add_products(Value k, const Loaded& loaded, int from, int length,
                    const std::vector<PairFactors>& factors, std::vector<Value>& sums) const {
    const int depth = p_.atom->k / p_.lanes, together = std::max(depth, kStreamPiece);
    const ir::Type type = ir::Type::vector(p_.compute, kStreamPiece);
    const auto gathered = [&](int first, const std::function<Value(int)>& eight_at) {
      std::vector<Value> all;
      for (int at = first; at < first + together; at += kStreamPiece) all.push_back(eight_at(at));
      return pack(all);
    };
    for (int first = from; first < from + length; first += together) {
      std::vector<Value> tokens;
      for (const Value address : operands_)
        tokens.push_back(gathered(first, [&](int at) {
          return bitcast(b_.op(Opcode::Load, {address}, {2 * at * p_.lanes, kChunkBytes},
                               ir::Type::vector(DType::I32, 4)),
                         type);
        }));
      for (size_t tile = 0; tile < sums.size() / tokens.size(); ++tile) {
        std::vector<Value> rows;
        for (size_t row = tile * p_.lane_rows; row < (tile + 1) * p_.lane_rows; ++row)
          rows.push_back(gathered(first, [&](int at) {
            return row < rows_.size()
                       ? codes(k, loaded, row, at, factors.empty() ? nullptr : &factors[row])
                       : b_.real(1, type);
          }));
        for (int at = 0; at < together; at += depth)
          for (size_t pass = 0; pass < tokens.size(); ++pass) {
            Value& sum = sums[tile * tokens.size() + pass];
            sum = product(rows, slice(tokens[pass], at, depth), at, sum);
          }
      }
    }
  }

  // Either way round, a lane receives sums of the rows that it loaded.
  Value product(const std::vector<Value>& rows, Value tokens, int at, Value sum) const {
    const Opcode op = ir::opcode(p_.atom->op);
    const int depth = tokens.type().count;
    if (rows.size() == 1) return b_.op(op, {tokens, slice(rows[0], at, depth), sum});
    std::vector<Value> pairs;
    for (int i = at; i < at + depth; i += 2)
      for (const Value row : rows) pairs.push_back(slice(row, i, 2));
    return b_.op(op, {pack(pairs), tokens, sum});
  }

  // By pass and then by column. They follow a token's values in LDS.
  std::vector<Value> token_scales(int span) const {
    std::vector<Value> scales;
    for (int i = 0; p_.weights.token_scales && i < p_.passes() * p_.own; ++i) {
      const auto [first, ahead] = loop_.token_of(i / p_.own, i % p_.own);
      const Value token = min(first + ahead, p_.shape.tokens() - 1);
      scales.push_back(b_.op(
          Opcode::Load, {advance(loop_.own_lds_, token * p_.token_pitch())},
          {2 * p_.shape.step() + span * p_.span / p_.run * p_.run * p_.lanes / kTokenGroup * 4, 4},
          DType::F32));
    }
    return scales;
  }

  void add_scaled(const std::vector<Value>& parts, const std::vector<WeightFactors>& factors,
                  const std::vector<Value>& of_tokens, std::vector<Value>& sums) const {
    const int passes = p_.passes();
    for (int i = 0; i < std::ssize(sums); ++i) {
      std::vector<Value> slots;
      for (int slot = 0; slot < p_.own * p_.lane_rows; ++slot) {
        Value& sum = slots.emplace_back(slice(sums[i], slot));
        if (slot % p_.own >= p_.shape.tokens()) continue;
        const auto& [scale, zero, offset] = factors[i / passes * p_.lane_rows + slot / p_.own];
        Value part = slice(parts[i], slot);
        const auto less = [&](Value from, Value times) {
          return fma(b_.op(Opcode::Fneg, {times}), slice(parts[sums.size() + i % passes], slot),
                     from);
        };
        if (zero) part = less(part, zero);
        if (!of_tokens.empty()) part = part * of_tokens[i % passes * p_.own + slot % p_.own];
        sum = scale ? fma(part, scale, sum) : sum + part;
        if (offset) sum = less(sum, offset);
      }
      sums[i] = pack(slots);
    }
  }

  const StreamLoop& loop_;
  const StreamPlan& p_;
  Builder& b_;
  StreamedWeights weights_, last_weights_;  // the second is for loads from the last run of rows
  Value k_;
  int stride_;
  std::vector<SplitIndex> rows_;
  std::vector<Piece> pieces_;    // that this lane brings to LDS
  std::vector<Value> operands_;  // where it reads them, for each pass
};

StreamLoop::StreamLoop(const Team& team, const StreamPlan& plan)
    : team_(team),
      plan_(plan),
      wave_lds_(plan.wave_lds()),
      lds_(team.builder().allocate_lds(int64_t{plan.shape.waves} * wave_lds_, kChunkBytes)),
      own_lds_(advance(lds_, team.wave() * wave_lds_)),
      lane_(team.thread() % team.target().wave_size) {}

StreamLoop StreamLoop::for_tokens(int tokens) const {
  StreamLoop fewer = *this;
  fewer.plan_.shape.tile[0] = tokens;
  return fewer;
}

Value StreamLoop::lane_row() const { return place(plan_.atom->b.threads, lane_)[0]; }

SplitIndex StreamLoop::token_of(int pass, int column) const {
  if (plan_.apart) return {team_.builder().integer(0), pass * plan_.own + column};
  const int axis = plan_.lane_rows > 1 ? 1 : 0;
  const Fragment& sums = plan_.atom->c;
  return {place(sums.threads, lane_)[axis], pass * plan_.atom->n + place(sums.slots, column)[axis]};
}

Value StreamLoop::lane_along_k() const {
  return (plan_.lane_rows > 1 ? lane_ : lane_ / kStreamRows) % plan_.lanes;
}

// The lanes of AMD's waves never part.
void sync_wave(Builder& builder) {
  if (builder.target()->has(Feature::Ptx)) builder.op(ir::opcode("sync_wave"));
}

std::vector<Value> StreamLoop::lane_rows() const {
  std::vector<Value> rows;
  for (int row = 0; row < plan_.shape.rows(); row += kStreamRows / plan_.lane_rows)
    rows.push_back(lane_row() + row);
  return rows;
}

void StreamLoop::prefetch(const StreamedMatrix& weights) const {
  const StreamShape& shape = plan_.shape;
  if (team_.target().has(Feature::EarlyLaunch))
    StreamedWeights(plan_.weights, plan_.compute, weights)
        .prefetch_start(team_, shape.rows(), shape.waves * shape.step());
}

std::vector<Value> StreamLoop::zeros() const {
  return std::vector(
      plan_.shape.rows() / kStreamRows * plan_.passes(),
      team_.builder().zero(ir::Type::vector(DType::F32, plan_.own * plan_.lane_rows)));
}

std::vector<Value> StreamLoop::multiply(const StreamedMatrix& weights, const TokenReaders& tokens,
                                        Value first, int waves, const FirstStep& first_step) const {
  Builder& b = team_.builder();
  const Steps steps(*this, weights, tokens, waves);
  const Value stride = b.integer(int64_t{waves} * plan_.shape.step());
  Value k = first * plan_.shape.step();
  std::vector<Value> sums = zeros();
  const bool peels = first_step.before_tokens || first_step.meanwhile;
  if (plan_.shape.stages == 1 && !peels) {
    b.loop(k, weights.k, stride, {&sums},
           [&](Value at) { steps.multiply(at, steps.fetch(at), sums); });
    return sums;
  }
  std::optional<Steps::Loaded> early;
  if (peels) {
    // A wave with no step loads the last.
    early = steps.fetch(plan_.weights.ragged[1] ? k : min(k, weights.k - plan_.shape.step()),
                        first_step.before_tokens);
    if (first_step.meanwhile) first_step.meanwhile();
  }
  b.branch(k < weights.k, {&sums}, [&] {
    Steps::Loaded loaded = early ? *early : steps.fetch(k);
    Carried carried = {&sums, &k};
    loaded.add_to(carried);
    b.loop(k + stride, weights.k, stride, carried, [&](Value at) {
      if (plan_.shape.stages == 1) steps.multiply(k, loaded, sums);
      const Steps::Loaded next = steps.fetch(at);
      if (plan_.shape.stages > 1) steps.multiply(k, loaded, sums);
      k = at;
      loaded.assign(next);
    });
    steps.multiply(k, loaded, sums);
  });
  return sums;
}

void StreamLoop::leave(const std::vector<Value>& sums, const Change& change) const {
  Builder& b = team_.builder();
  const StreamPlan& p = plan_;
  const Value first_token = token_of(0, 0).value;
  const Value first = advance(own_lds_, (first_token * p.shape.rows() + lane_row()) * 4);
  sync_wave(b);
  for (int column = 0; column < p.passes() * p.own; ++column) {
    const int pass = column / p.own, slot = column % p.own;
    const int token = token_of(pass, slot).constant;
    if (token >= p.shape.tokens()) continue;
    std::vector<Value> rows;
    for (int row = 0; row < p.shape.rows() / kStreamRows * p.lane_rows; ++row) {
      Value sum =
          slice(sums[row / p.lane_rows * p.passes() + pass], row % p.lane_rows * p.own + slot);
      for (int bit = 1; p.apart && bit < p.lanes; bit *= 2)
        sum = sum + exchange(sum, p.lane_rows > 1 ? bit : bit * kStreamRows);
      rows.push_back(change ? change(row, first_token + token, sum) : sum);
    }
    b.when(p.apart ? equal(lane_along_k(), 0) : first_token < p.shape.tokens() - token, [&] {
      for (int row = 0; row < std::ssize(rows); ++row)
        b.op(Opcode::Store, {first, rows[row]},
             {4 * (token * p.shape.rows() + row * kStreamRows / p.lane_rows), 4});
    });
  }
}

Value StreamLoop::sum(Value token, Value row) const {
  const Value first = advance(lds_, (token * plan_.shape.rows() + row) * 4);
  Value total;
  for (int wave = 0; wave < plan_.shape.waves; ++wave) {
    const Value part = team_.builder().op(Opcode::Load, {first}, {wave * wave_lds_, 4}, DType::F32);
    total = total ? total + part : part;
  }
  return total;
}

}  // namespace rocke
