// The backward pass a token at a time in f32, with no state ever stored. With a = exp(g):
//
//   forward    S = a S;      E = v - S' k;      S += k beta E'
//   backward   Z += q dO';   W = Z' k;          Z = a (Z - k beta W')
//
// E and W are sums along the state's columns, and the gradients of q, k and g are sums along its
// rows. Once E and W are known, the rows no longer affect each other. So there are three launches:
//
//        delta_columns                delta_rows                   delta_finish
//     +--+--+--+--+--+--+        +-----------------+        sums over the heads of a group and
//     |  |  |  |  |  |  |  keys  +-----------------+        the rows of a gate, the gradient of
//     +--+--+--+--+--+--+        +-----------------+        normalising, dv and dbeta
//     E forward, W backward      forward, then backward
//
// Some lanes share each line of the state, and keep it in registers.
#include <algorithm>
#include <cfloat>

#include "ir/math.h"
#include "kernels/common/access.h"
#include "kernels/delta/rule.h"
#include "kernels/delta/training.h"
#include "support/format.h"
#include "support/numbers.h"
#include "tile/arithmetic.h"
#include "tile/reduce.h"
#include "tile/tile_order.h"

namespace rocke::delta {
namespace {

using namespace tile;

constexpr int kLineThreads = 128;

// `lines` lines of `length` or a little more, in runs of four.
Layout layout_of_lines(int lines, int length) {
  const int lanes = std::max(length > 256 ? 32 : 16, kLineThreads / lines);
  const int each = lines * lanes / kLineThreads;
  return {{{lanes, 1, 4}, {kLineThreads / lanes, 0, each}},
          {{4, 1, 1}, {ceil_div(length, 4 * lanes), 1, 4 * lanes}, {each, 0, 1}}};
}

class LinesKernel {
  using Tiles = std::vector<Tile>;

 public:
  LinesKernel(Builder& b, const TrainingSpec& spec) : b_(b), spec_(spec) {}

  void columns() {
    const int ways = spec_.backward ? 2 : 1;
    take_lines(o_.values, spec_.keys, ways, [&](Value way) {
      if (!spec_.backward) return columns_forward();
      b_.branch(equal(way, 0), {}, [&] { columns_backward(); }, [&] { columns_forward(); });
    });
  }

  void rows() {
    take_lines(o_.all.keys, spec_.values, 1, [&](Value) { rows_both_ways(); });
  }

  void finish() {
    layout_ = layout_of_lines(kFinishTokens, spec_.keys);
    const Point job = divide(linear_workgroup(b_), o_.key_heads);
    const Point at = divide(job[0], o_.p["slices"]);
    b_.when(at[0] < o_.all.count, [&] {
      o_.go_to(at[0], job[1]);
      const auto for_tokens = [&](const std::function<void(Value)>& body) {
        b_.loop(at[1] * kFinishTokens, o_.sequence.length, o_.p["slices"] * kFinishTokens, {},
                body);
      };
      when_due([&] { for_tokens([&](Value token) { finish_tokens(token); }); });
      if (!spec_.packed || spec_.chunk > 0) return;
      // The tokens before the first sequence and after the last get zeros.
      const Sequence own = o_.sequence;
      b_.loop(o_.zero, b_.integer(2), b_.integer(1), {}, [&](Value side) {
        const Value before = equal(side, 0), end = own.start + own.length;
        const Value borders = equal(at[0], select(before, o_.zero, o_.all.count - 1));
        o_.sequence.start = select(before, 0, end);
        o_.sequence.length = select(borders, select(before, own.start, o_.all.tokens - end), 0);
        for_tokens([&](Value token) { clear_tokens(token); });
      });
    });
  }

 private:
  void when_due(const std::function<void()>& body) const {
    if (!spec_.guarded) return body();
    b_.when(ir::uniform(ir::element_at(o_.status(kFlagged))) > 0, body);
  }

  void take_lines(Value lines, int length, int ways, const std::function<void(Value way)>& body) {
    const int own = token_lines(length);
    layout_ = layout_of_lines(own, length);
    const Point job = divide(linear_workgroup(b_), ir::ceil_div(lines, own));
    const Point owner = divide(job[0] / ways, o_.all.heads);
    first_ = job[1] * own;
    head_ = owner[1];
    b_.when(owner[0] < o_.all.count, [&] {
      o_.go_to(owner[0], head_ / o_.all.group);
      when_due([&] { body(job[0] % ways); });
    });
  }

  // A round has several tokens, whose sums overlap, and reads those of the next round. Tokens past
  // the end read as zeros, which change nothing. AMD has scalar registers for one token only.
  void walk(bool reverse, Carried carried, const std::function<Tiles(Value token)>& fetch,
            const std::function<void(Value token, const Tiles&)>& body) const {
    const int each =
        team_.target().has(Feature::Ptx) ? std::clamp(512 / layout_.shape()[1], 1, 4) : 1;
    const Value rounds = ir::ceil_div(o_.sequence.length, each);
    const auto token_at = [&](Value round, int i) {
      return reverse ? max(rounds - 1 - round, 0) * each + (each - 1 - i) : round * each + i;
    };
    std::vector<Tiles> next(each);
    for (int i = 0; i < each; ++i) {
      next[i] = fetch(token_at(o_.zero, i));
      for (Tile& tile : next[i]) carried = carried + tile.carried();
    }
    b_.loop(o_.zero, rounds, b_.integer(1), carried, [&](Value round) {
      for (int i = 0; i < each; ++i) {
        Tiles now = next[i];
        for (Tile& tile : now) tile = widened_to_f32(tile);
        std::ranges::copy(fetch(token_at(round + 1, i)), next[i].begin());
        body(token_at(round, i), now);
      }
    });
  }

  Value head_in(std::string_view name) const {
    return name == "q" || name == "k" ? o_.key_head : head_;
  }

  // A token's elements along the lines, one for each line, or one for all.
  Tile along(const char* name, Value dim, Value token) const {
    const Layout row = layout_.collapsed(0);
    return load(team_, o_.of_tokens(name, head_in(name), dim, {token, o_.zero}, row.shape()), row);
  }
  Window of_lines(const char* name, Value dim, Value token) const {
    return turned(o_.of_tokens(name, head_in(name), dim, {token, first_}, {1, layout_.shape()[0]}));
  }
  Tile across(const char* name, Value dim, Value token) const {
    return load(team_, of_lines(name, dim, token), layout_.collapsed(1));
  }
  Tile single(Value x) const { return {layout_.collapsed(0).collapsed(1), {x}}; }
  Tile gate(const char* name, Value token) const { return single(o_.gate(name, token, head_)); }
  Window inverse_of(int which, Value token) const {
    return o_.of_tokens("inverses", head_, b_.integer(2), {token, b_.integer(which)}, {1, 1});
  }

  void write(const Window& to, const Tile& tile) const {
    store(team_, to, convert(tile, to.dtype));
  }

  // The sums along the lines of x times y, which may be one line.
  Tile dots(const Tile& x, const Tile& y) const {
    Tile sums = zeros_in(team_, x.layout().collapsed(1));
    add_products(sums, x, y.rearranged(x.layout(), 1));
    return reduce_threads(team_, sums, x.layout(), 1, std::plus());
  }

  // As inverse_lengths does, it falls back on smaller numbers where the squares overflow.
  Tile inverse_length(const Tile& x) const {
    if (!spec_.normalize) return Tile::filled(x.layout().collapsed(1), b_.real(1), 1);
    constexpr double kShrink = 0x1p-80;
    const Tile shrunk = scaled_by(x, b_.real(kShrink));
    return map(dots(x, x), dots(shrunk, shrunk), [&](Value squares, Value small) {
      return select(squares > double{FLT_MAX}, b_.op(Opcode::Rsqrt, {small}) * kShrink,
                    b_.op(Opcode::Rsqrt, {squares + 1e-6}));
    });
  }

  Tile state_from(const char* name, bool by_rows) const {
    if (!o_.p[name]) return zeros_in(team_, layout_);
    const Shape shape = layout_.shape();
    const Window from =
        by_rows ? turned(o_.of_state(name, head_, {o_.zero, first_}, {shape[1], shape[0]}))
                : o_.of_state(name, head_, {first_, o_.zero}, shape);
    return load(team_, from, layout_).rearranged(layout_, 1);
  }

  void write_state(const char* name, const Tile& state) const {
    if (o_.p[name]) write(o_.of_state(name, head_, {first_, o_.zero}, layout_.shape()), state);
  }

  // q, k, g, beta, and v or the output's gradient.
  Tiles fetch_for_columns(const char* given, Value token) const {
    return {along("q", o_.all.keys, token), along("k", o_.all.keys, token),
            spec_.by_channel ? along("g", o_.all.keys, token) : gate("g", token),
            gate("beta", token), across(given, o_.values, token)};
  }

  void columns_forward() const {
    Tile state = state_from("initial", false);
    walk(
        false, state.carried(), [&](Value token) { return fetch_for_columns("v", token); },
        [&](Value token, const Tiles& t) {
          const Tile k = t[1] * inverse_length(t[1]);
          state = state * map(t[2], ir::exp);
          const Tile errors = t[4] - dots(state, k);
          state = multiply_add(errors * t[3], k, state);
          if (spec_.backward) return write(of_lines("errors", o_.values, token), errors);
          write(of_lines("out", o_.values, token),
                scaled_by(dots(state, t[0] * inverse_length(t[0])), o_.p["scale"]));
        });
    write_state("final", state);
  }

  void columns_backward() const {
    Tile state = state_from("dfinal", false);
    walk(
        true, state.carried(), [&](Value token) { return fetch_for_columns("dout", token); },
        [&](Value token, const Tiles& t) {
          const std::array inverses = {inverse_length(t[0]), inverse_length(t[1])};
          for (const int i : {0, 1})
            store_where(team_, inverse_of(i, token), inverses[i],
                        single(equal(first_ + team_.thread(), 0)));
          const Tile k = t[1] * inverses[1];
          state = multiply_add(scaled_by(t[4], o_.p["scale"]), t[0] * inverses[0], state);
          const Tile dchanges = dots(state, k);
          write(of_lines("dchanges", o_.values, token), dchanges);
          state =
              multiply_add(dchanges * scaled_by(t[3], b_.real(-1)), k, state) * map(t[2], ir::exp);
        });
    write_state("dinitial", state);
  }

  // dg[t] is the sum of S Z, with S just decayed and Z just about to be. From one token to the one
  // before, that sum changes by three terms, which all have a decay among their factors.
  void rows_both_ways() const {
    enum : uint8_t { kQ, kK, kNq, kNk, kG, kStrength, kDo, kE, kW, kDk, kDg };
    const Value keys = o_.all.keys, scale = o_.p["scale"];
    const auto fetch = [&](Value token) {
      const Layout one = layout_.collapsed(0).collapsed(1);
      return Tiles{across("q", keys, token),
                   across("k", keys, token),
                   load(team_, inverse_of(0, token), one),
                   load(team_, inverse_of(1, token), one),
                   spec_.by_channel ? across("g", keys, token) : gate("g", token),
                   gate("beta", token),
                   along("dout", o_.values, token),
                   along("errors", o_.values, token),
                   along("dchanges", o_.values, token)};
    };
    const auto but_last = [&](Value token, const Tile& tile) {
      return map(tile, [&](Value x) {
        return select(token + 1 < o_.sequence.length, x, b_.zero(x.type()));
      });
    };
    const auto scalars = [](const Tile& tile) { return tile.rearranged(tile.layout(), 1); };

    Tile state = state_from("initial", true);
    walk(false, state.carried(), fetch, [&](Value token, const Tiles& t) {
      const Tile q = scaled_by(t[kQ] * t[kNq], scale), k = scalars(t[kK] * t[kNk]);
      state = state * map(t[kG], ir::exp);
      const Tile read = dots(state, t[kDo]), undone = dots(state, t[kW]) * t[kStrength];
      const Tile own = dots(t[kE], t[kDo]) * t[kStrength];
      write(of_lines("dq_parts", keys, token),
            scaled_by(multiply_add(k, own, read), scale) * t[kNq]);
      write(of_lines("dk_parts", keys, token), q * own - undone);
      write(of_lines("dg_parts", keys, token), q * read - k * undone);
      state = multiply_add(but_last(token, k * t[kStrength]), t[kE], state);
    });
    b_.op(Opcode::Sync);

    Tile dstate = state_from("dfinal", true);
    Tile dg = spec_.final ? dots(dstate, state) : zeros_in(team_, layout_.collapsed(1));
    const auto fetch_more = [&](Value token) {
      Tiles t = fetch(token);
      for (const char* name : {"dk_parts", "dg_parts"}) t.push_back(across(name, keys, token));
      return t;
    };
    walk(true, dstate.carried() + dg.carried(), fetch_more, [&](Value token, const Tiles& t) {
      const Tile q = scaled_by(t[kQ] * t[kNq], scale), k = t[kK] * t[kNk],
                 decay = map(t[kG], ir::exp);
      const Tile written = dots(dstate, t[kE]) * t[kStrength];
      // Where nothing passes, no rounding of the later terms does either.
      dg = map(dg + t[kDg] - but_last(token, written * k), decay,
               [](Value sum, Value a) { return select(equal(a, 0.0), sum * 0.0, sum); });
      write(of_lines("dk_parts", keys, token), (written + t[kDk]) * t[kNk]);
      write(of_lines("dg_parts", keys, token), dg);
      dstate = multiply_add(q, t[kDo], dstate);
      dstate = multiply_add(k * scaled_by(t[kStrength], b_.real(-1)), t[kW], dstate) * decay;
    });
  }

  Window of_block(const char* name, Value head, Value dim, Value token, Value column) const {
    return o_.of_tokens(name, head, dim, {token, column}, layout_.shape());
  }
  Window of_gate(const char* name, Value head, Value token) const {
    return o_.of_tokens(name, head, o_.zero + 1, {token, o_.zero}, {kFinishTokens, 1});
  }
  void for_heads(const Carried& carried, const std::function<void(Value)>& body) const {
    const Value first = o_.key_head * o_.all.group;
    b_.loop(first, first + o_.all.group, b_.integer(1), carried, body);
  }
  void for_columns(Value dim, const Carried& carried,
                   const std::function<void(Value)>& body) const {
    b_.loop(o_.zero, dim, b_.integer(layout_.shape()[1]), carried, body);
  }

  // After chunks, the parts are those of the blocks of keys, and each head of k has one.
  void finish_tokens(Value token) const {
    const Value keys = o_.all.keys;
    const auto read = [&](const char* name, Value head, Value dim, Value column) {
      Window from = of_block(name, head, dim, token, column);
      if (spec_.chunk > 0 && std::string_view(name) == "dg_parts") from.form.width = 1;
      return widened_to_f32(load(team_, from, layout_));
    };
    for (const auto& [given, parts, result] :
         {std::array{"q", "dq_parts", "dq"}, std::array{"k", "dk_parts", "dk"}}) {
      Tile sum =
          spec_.chunk > 0 ? read(parts, o_.key_head, keys, o_.zero) : zeros_in(team_, layout_);
      const char* name = parts;
      if (spec_.chunk == 0)
        for_heads(sum.carried(), [&](Value head) { sum = sum + read(name, head, keys, o_.zero); });
      if (spec_.normalize) {
        const Tile x = read(given, o_.key_head, keys, o_.zero), unit = x * inverse_length(x);
        sum = sum - unit * dots(sum, unit);
      }
      write(of_block(result, o_.key_head, keys, token, o_.zero), sum);
    }
    for_heads({}, [&](Value head) {
      const Tile terms = read("dg_parts", head, o_.p["terms"], o_.zero);
      if (spec_.by_channel)
        write(of_block("dg", head, keys, token, o_.zero), terms);
      else
        write(of_gate("dg", head, token), reduce(team_, terms, 1, std::plus()));
      if (spec_.chunk > 0) return;
      const Tile beta = map(indices(team_, layout_.collapsed(1), 0),
                            [&](Value row) { return o_.gate("beta", token + row, head); });
      Tile dbeta = zeros_in(team_, layout_.collapsed(1));
      for_columns(o_.values, dbeta.carried(), [&](Value column) {
        const Tile dchanges = read("dchanges", head, o_.values, column);
        dbeta = dbeta + dots(dchanges, read("errors", head, o_.values, column));
        write(of_block("dv", head, o_.values, token, column), dchanges * beta);
      });
      write(of_gate("dbeta", head, token), dbeta);
    });
  }

  void clear_tokens(Value token) const {
    const Tile zeros = zeros_in(team_, layout_), zero = zeros_in(team_, layout_.collapsed(1));
    for (const char* name : {"dq", "dk"})
      write(of_block(name, o_.key_head, o_.all.keys, token, o_.zero), zeros);
    for_heads({}, [&](Value head) {
      for_columns(o_.values, {}, [&](Value column) {
        write(of_block("dv", head, o_.values, token, column), zeros);
      });
      write(of_gate("dbeta", head, token), zero);
      if (spec_.by_channel) return write(of_block("dg", head, o_.all.keys, token, o_.zero), zeros);
      write(of_gate("dg", head, token), zero);
    });
  }

  Builder& b_;
  const TrainingSpec& spec_;
  Operands o_{b_, spec_, tokens_shape(spec_).signature};
  Team team_{b_, kLineThreads};
  Layout layout_;  // of the lines
  Value head_, first_;
};

Family family_of_lines(const char* title, void (LinesKernel::*build)()) {
  return {title, [=](const Settings& settings, const Target& target) {
            TrainingSpec spec = checked_spec(settings, target, false);
            spec.backward |= build != &LinesKernel::columns;
            if (build != &LinesKernel::finish) spec.chunk = 0;
            Builder b(format("{}_{}_{}x{}", title, name(spec.dtype), spec.keys, spec.values),
                      &target);
            b.definition().block_size = kLineThreads;
            LinesKernel kernel(b, spec);
            (kernel.*build)();
            return std::move(b).finish();
          }};
}

}  // namespace

int token_lines(int length) { return length > 256 ? 4 : length > 128 ? 8 : 16; }

Shaped tokens_shape(const TrainingSpec& spec) {
  return {training_signature(
              spec, {"q", "k", "v", "g", "beta", "dout", "out", "errors", "dchanges", "inverses",
                     "dq_parts", "dk_parts", "dg_parts", "dq", "dk", "dv", "dg", "dbeta"}),
          kLineThreads};
}

const Family& columns_family() {
  static const Family family = family_of_lines("delta_columns", &LinesKernel::columns);
  return family;
}

const Family& rows_family() {
  static const Family family = family_of_lines("delta_rows", &LinesKernel::rows);
  return family;
}

const Family& finish_family() {
  static const Family family = family_of_lines("delta_finish", &LinesKernel::finish);
  return family;
}

}  // namespace rocke::delta
