// Writes new keys and values to a paged cache, and q to `out`. head_rows.h has the arithmetic. A
// workgroup has one token, and each of its waves takes a few heads of one tensor:
//
//   |     q      |     q      |  k   |  v   |
//   |   wave 0   |   wave 1   |  2   |  3   |
//
// A wave starts to load its heads, and meanwhile finds the token's slot: from its sequence,
// position and block table, or from `slots`. With neither, each sequence of a dense batch is a
// page, which is how queries are quantised.
#include "kernels/attention/append.h"

#include <algorithm>

#include "kernels/attention/families.h"
#include "kernels/attention/head_rows.h"
#include "kernels/attention/prepare.h"
#include "support/error.h"
#include "support/numbers.h"
#include "tile/tile_order.h"

namespace rocke::attention {
namespace {

using namespace tile;

constexpr std::array kAppended = {Role::Q, Role::K, Role::V};

int heads_of_wave(const Spec& spec, const Target& target, Role role) {
  return target.wave_size / HeadShape(spec, target, role == Role::V).lanes * spec.passes;
}

class AppendKernel {
 public:
  AppendKernel(Builder& b, const Spec& spec) : b_(b), spec_(spec), a_(b, spec) {
    if (!a_[Role::Table] && !a_[Role::Slots])
      std::tie(batch_, token_) = std::tuple_cat(divide(token_, a_.length_q));
  }

  void build() {
    const int lanes = b_.target()->wave_size;
    const Value waves = b_.op(Opcode::BlockDimX) / lanes;
    const Value own = b_.op(Opcode::BlockIdY) * waves + ir::uniform(thread_ / lanes);
    Value all = b_.integer(0);
    for (const Role role : kAppended)
      if (a_[role]) all = all + waves_of(role);
    b_.loop(own, all, b_.op(Opcode::GridDimY) * waves, {}, [&](Value wave) {
      for (const Role role : kAppended) {
        if (!a_[role]) continue;
        b_.when(b_.op(Opcode::CmpUlt, {wave, waves_of(role)}), [&] { copy(role, wave); });
        wave = wave - waves_of(role);
      }
    });
  }

 private:
  struct Token {
    Value position;
    Value counts;  // whether it is of a sequence
    Slot slot;
  };

  Value heads_of(Role role) const { return role == Role::Q ? a_.heads : a_.kv_heads; }
  Value waves_of(Role role) const {
    return ir::ceil_div(heads_of(role), heads_of_wave(spec_, *b_.target(), role));
  }

  Token find_token() const {
    const Value yes = b_.integer(1, DType::I1);
    Token token{token_, yes, {batch_, token_, yes}};
    const Value given = a_[Role::Positions]
                            ? a_.clamped(Role::Positions, {batch_, token_}, -1, INT32_MAX)
                            : Value();
    if (a_[Role::Table]) {
      const Sequence sequence =
          find_sequence(a_, Side::Queries, token_, [](Value start, Value) { return start; }).first;
      const Value key = sequence.shift() + (token_ - sequence.queries.start);
      const Value placed = (key >= 0) & (key < sequence.keys.length);
      token = {key, sequence.exists, slot_of(a_, sequence, select(placed, key, 0))};
      token.slot.exists = token.slot.exists & placed;
    } else if (a_[Role::Slots]) {
      const Value slot = a_.clamped(Role::Slots, {token_}, -1, INT32_MAX);
      const auto [page, row] = a_.page_size.divide(max(slot, 0));
      token.slot = {page, row, (slot >= 0) & (page < a_.pages)};
    }
    if (given) token.position = given;
    return token;
  }

  void copy(Role role, Value wave) const {
    using enum Role;
    const Target& target = *b_.target();
    const HeadRows rows(spec_, a_, role == V, HeadShape(spec_, target, role == V));
    const int lanes = rows.shape().lanes, passes = spec_.passes;
    const Value first =
        wave * heads_of_wave(spec_, target, role) + thread_ % target.wave_size / lanes;
    const auto head = [&](int pass) { return first + pass * (target.wave_size / lanes); };
    const auto wanted = [&](int pass) { return head(pass) < heads_of(role); };
    std::vector<HeadRows::Row> given;
    for (int pass = 0; pass < passes; ++pass)
      given.push_back(rows.read(role, {batch_, head(pass), token_}, wanted(pass)));
    const HeadRows::Row weights = rows.weights(role == Q ? QNorm : KNorm);
    const Token token = find_token();
    const HeadRows::Angles angles = rows.angles(token.position);
    const Role to = role == Q ? Out : role == K ? KCache : VCache;
    const auto change = [&] {
      for (int pass = 0; pass < passes; ++pass) {
        const HeadRows::Row row = rows.transformed(given[pass], weights, angles);
        if (role == Q)
          rows.write(to, {batch_, head(pass), token_}, HeadRows::converted(row, a_[to].dtype()),
                     wanted(pass));
        else
          rows.write(to, token.slot, head(pass),
                     rows.stored(row, min(head(pass), a_.kv_heads - 1), a_[to].dtype()),
                     wanted(pass));
      }
    };
    b_.branch(token.counts, {}, change, [&] {
      for (int pass = 0; role == Q && pass < passes; ++pass)
        rows.write(to, {batch_, head(pass), token_}, given[pass], wanted(pass));
    });
  }

  Builder& b_;
  const Spec& spec_;
  Arguments a_;
  Value thread_ = b_.op(Opcode::ThreadIdX), token_ = b_.op(Opcode::BlockIdX), batch_;
};

struct AppendLaunch {
  AppendLaunch(const Problem& problem, const Target& target)
      : spec(problem.spec({})),
        tokens(static_cast<double>(problem[problem.has(Role::K) ? Role::K : Role::Q].size(0)) *
               static_cast<double>(problem.length_q)) {
    // With fewer tokens the time is that of one wave, and not that of the memory.
    constexpr int kManyTokens = 256;
    const int64_t at_once = heads_of_wave(spec, target, Role::Q);
    const int64_t heads = problem.has(Role::K) ? problem.kv_heads : problem.heads;
    if (tokens >= kManyTokens && HeadShape(spec, target, 0).chunks == 1)
      spec.passes = heads > at_once ? 2 : 1;
    for (const Role role : kAppended)
      if (problem.has(role))
        waves += ceil_div<int64_t>(role == Role::Q ? problem.heads : problem.kv_heads,
                                   heads_of_wave(spec, target, role));
  }

  Spec spec;
  double tokens;
  int64_t waves = 0;  // of a token
};

}  // namespace

Work append_work(const Problem& problem, const Machine& machine) {
  const AppendLaunch launch(problem, machine.target);
  const auto threads = static_cast<double>(launch.waves * machine.target.wave_size);
  return {.bytes = 2 * bytes_of(problem, {Role::Q, Role::K, Role::V}),
          .workgroups = std::max(launch.tokens, 1.0),
          .occupancy = 8,
          .steps = 1,
          .step = {.operations = (150 + 100.0 * launch.spec.passes) * threads},
          .round_trips = problem.has(Role::Table) ? 3.0 : 1.0};
}

void add_append(Planner& planner, const Problem& problem) {
  constexpr int64_t kLongestAxis = 65535;
  const int lanes = planner.machine.target.wave_size;
  const AppendLaunch shape(problem, planner.machine.target);
  if (shape.tokens == 0 || shape.waves == 0) return;
  check_range("the number of tokens", problem.length_q, 1, kMaxLength);
  const int64_t workgroups = ceil_div<int64_t>(shape.waves, kRowThreads / lanes);
  LaunchPlan launch = plan_launch(problem, shape.spec, shape.tokens,
                                  static_cast<int>(ceil_div(shape.waves, workgroups)) * lanes);
  launch.grid.y = static_cast<uint32_t>(std::min(workgroups, kLongestAxis));
  planner.add({&append_family(), Settings::of(shape.spec), std::move(launch)});
}

ir::KernelDef build_append(const Spec& spec, const Target& target) {
  using enum Role;
  check_spec(spec, target, {spec.has(Q) ? Q : K});
  check_changes(spec);
  if (spec.has(Q) != spec.has(Out) || spec.has(K) != spec.has(KCache) ||
      spec.has(V) != spec.has(VCache))
    fail("q goes with out, k with k_cache, and v with v_cache.");
  check_range("passes", spec.passes, 1, 4);
  Builder b("attention_append", &target);
  b.definition().block_size = kRowThreads;
  AppendKernel(b, spec).build();
  return std::move(b).finish();
}

}  // namespace rocke::attention
