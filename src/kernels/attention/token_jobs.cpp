#include "kernels/attention/token_jobs.h"

#include "kernels/attention/masks.h"
#include "support/numbers.h"
#include "tile/reduce.h"

namespace rocke::attention {
namespace {

using namespace tile;

// A merge between clusters goes through memory, and takes this many times as long as one in LDS.
constexpr int kTicketsOverLds = 4;
// Each further cluster has at least this many steps for a wave.
constexpr int kLeastTurns = 2;

int steps_of_one_cluster(const Config& config) {
  const int size = config.pipeline.cluster;
  return config.slices * size * config.turns * (size > 1 ? kTicketsOverLds : 1);
}

Value within(Value word, int low, int high) {
  return convert(max(min(word, high), low), DType::I32);
}

class TokenDealer {
 public:
  TokenDealer(const Arguments& a, const Spec& spec) : a_(a), config_(spec.config) {}

  // The table's first lines then come beside the length, and not after it.
  void prefetch_table() const {
    constexpr int kEntriesApart = 16;
    const Value entry = b_.op(Opcode::ThreadIdX) * kEntriesApart;
    b_.when(entry < a_.page_size.quotient(a_.length_k),
            [&] { b_.op(ir::opcode("prefetch"), {a_[Role::Table].pointer({index_, entry})}); });
  }

  std::vector<Value> words(bool early) const {
    const auto read = [&](Role role, const Index& at) {
      return early ? read_past_caches(a_[role], at) : a_.load(role, at);
    };
    std::vector<Value> all = {read(Role::StartsQ, {index_}), read(Role::StartsQ, {index_ + 1}),
                              read(Role::Lengths, {index_})};
    if (a_[Role::Positions]) all.push_back(read(Role::Positions, {{}, token_}));
    return all;
  }

  Value is_unusual(const std::vector<Value>& words) const {
    const Value own = convert(token_, words[0].type().element);
    return (equal(words[0], own) & equal(words[1], own + 1) & (token_ < a_.batch)) ^ 1;
  }

  Value position(const std::vector<Value>& words) const {
    return a_[Role::Positions] ? within(words.back(), -1, INT32_MAX) : Value();
  }

  Sequence usual_sequence(const std::vector<Value>& words) const {
    const Value length = scalarized(within(words[2], 0, kMaxLength));
    return {index_,
            zero_,
            {token_, b_.integer(1), zero_, zero_},
            {zero_, min(length, a_.length_k), zero_, max(length - a_.length_k, 0)}};
  }

  Sequence sequence(const std::vector<Value>& words) const {
    const auto search = [&] {
      return find_sequence(a_, Side::Queries, token_, [](Value start, Value) { return start; })
          .first;
    };
    if (a_[Role::PageStarts]) return search();
    Sequence own = usual_sequence(words);
    const auto fields = [](Sequence& s) {
      return std::array{&s.index,
                        &s.queries.start,
                        &s.queries.length,
                        &s.queries.cut_before,
                        &s.queries.cut_after,
                        &s.keys.length,
                        &s.keys.cut_after};
    };
    const auto held = fields(own);
    b_.branch(seldom(any_lane(is_unusual(words))), {held.begin(), held.end()}, [&] {
      Sequence found = search();
      for (size_t i = 0; i < held.size(); ++i) *held.at(i) = *fields(found).at(i);
    });
    return own;
  }

  TokenJob job(const Sequence& sequence) const {
    const int size = config_.pipeline.cluster, waves = config_.slices * size;
    const Value head = b_.op(Opcode::BlockIdX) / size, rank = b_.op(Opcode::BlockIdX) % size;
    const Value cluster = b_.op(Opcode::BlockIdZ);
    const Value packed = config_.pack ? a_.group.value : b_.integer(1);
    const Value own = token_ - sequence.queries.start;
    const Band band(a_, sequence, Side::Queries);
    Job job{.sequence = sequence,
            .head = head * packed,
            .kv_head = config_.pack ? head : a_.group.quotient(head),
            .tile = place_[1],
            .first_tile = zero_,
            .first_row = own * packed + place_[1] * config_.tile[0],
            .rows = (own + 1) * packed,
            .split = zero_,
            .part = zero_,
            .first_key = band.first(own),
            .end_key = b_.integer(kMaxLength)};

    const Value steps = ir::ceil_div(max(band.end(own) - job.first_key, 1), config_.tile[1]);
    const Value shared = steps > config_.slices * config_.turns;
    const Value several = steps > steps_of_one_cluster(config_);
    const Value clusters =
        select(several, min(ir::ceil_div(steps, waves * kLeastTurns), a_.splits), 1);
    const Value workgroups = select(shared, clusters * size, 1), number = cluster * size + rank;
    if (a_[Role::Parts]) {
      job.first_slot = line_ * a_.splits;
      job.slot = job.first_slot + cluster;
      job.slot_row = zero_;
      job.slots = clusters;
      job.partial = clusters > 1;
    }
    const Value works = number < workgroups;
    const Value wave = ir::uniform(b_.op(Opcode::ThreadIdX) / b_.target()->wave_size);
    // The last workgroup has the fewest steps.
    return {job,
            {select(works, number * config_.slices + wave, steps), workgroups * config_.slices,
             equal(number, workgroups - 1)},
            {line_ * size + rank, works, size > 1 ? shared : Value(), rank},
            {}};
  }

 private:
  const Arguments& a_;
  const Config& config_;
  Builder& b_ = *a_.batch.builder;
  Value zero_ = b_.integer(0), line_ = b_.op(Opcode::BlockIdY);
  std::array<Value, 2> place_ = a_.grain.divide(line_);
  Value token_ = place_[0], index_ = min(token_, a_.batch - 1);
};

}  // namespace

int64_t most_clusters(const Config& config, int64_t steps) {
  return steps > steps_of_one_cluster(config)
             ? ceil_div<int64_t>(steps, config.slices * config.pipeline.cluster * kLeastTurns)
             : 1;
}

Value read_past_caches(const TensorView& view, const Index& at) {
  return view.base.builder->op(Opcode::AtomicLoad, {view.pointer(at)}, {}, view.dtype());
}

void for_own_token(const Arguments& a, const Spec& spec, const std::function<void()>& prepare,
                   const std::function<Value(const TokenJob&)>& work) {
  Builder& b = *a.batch.builder;
  const TokenDealer dealer(a, spec);
  const auto without_guess = [&] {
    const std::vector<Value> words = dealer.words(false);
    TokenJob own = dealer.job(dealer.sequence(words));
    own.guess.position = dealer.position(words);
    work(own);
  };
  if (spec.config.ahead == 0 || a[Role::PageStarts] || spec.by_slot) {
    prepare();
    wait_for_earlier_kernels(b);
    return without_guess();
  }
  // A loop would be less code. But this way the first copy knows that its sequence has one query.
  const std::vector<Value> words = dealer.words(true);
  if (b.target()->has(Feature::EarlyLaunch)) dealer.prefetch_table();
  prepare();
  TokenJob own = dealer.job(dealer.usual_sequence(words));
  own.guess = {words, [&] { return dealer.words(true); }, dealer.position(words),
               dealer.is_unusual(words)};
  b.when(seldom(work(own)), without_guess);
}

}  // namespace rocke::attention
