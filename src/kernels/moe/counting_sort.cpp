// A stable counting sort in two launches. A workgroup takes a chunk of the ids, and a wave a share
// of that. The key is the expert, or the number of experts for an id that names none.
//
//   ids      | chunk 0: w0 w1 w2 w3 | chunk 1: w0 w1 w2 w3 | ...
//   order    | key 0: chunk 0, chunk 1, ... | key 1: chunk 0, chunk 1, ... | ...
//
// 1. Both launches count each wave's keys in LDS. The first writes its chunk's counts, and ends.
// 2. The second adds up all chunks' counts, which tells each wave where each of its keys starts.
// 3. Each wave reads its share again, in order. Ballots find the lanes that hold the same key, and
//    the first of them takes places for all from the wave's counter.
#include "kernels/moe/counting_sort.h"

#include "kernels/common/access.h"
#include "kernels/common/checks.h"
#include "support/error.h"
#include "support/numbers.h"
#include "tile/scan.h"

namespace rocke {

using namespace tile;

struct CountingSpec {
  DType ids = DType::I32;
  int keys = 256;  // a power of two above the number of experts
  bool places = false;
};

std::vector<Setting> settings_of(CountingSpec& spec) {
  return {{"ids", spec.ids}, {"keys", spec.keys}, {"places", spec.places}};
}

namespace {

constexpr int kCountingThreads = 256;

Signature counting_signature(const CountingSpec& spec) {
  Signature all = Signature().tensor("ids", spec.ids);
  for (const char* name : {"counts", "order", "rows", "sizes"}) all.tensor(name, DType::I32);
  return all.integers({"choices", "experts", "chunks"});
}

class CountingSort {
 public:
  CountingSort(Builder& b, const CountingSpec& spec) : b_(b), spec_(spec) {}

  void build() {
    for (int i = 0; i < keys_each_; ++i)
      for (int wave = 0; wave < waves_; ++wave) put(counter(b_.integer(wave), own_key(i)), zero_);
    team_.sync();
    for_each_choice([&](Value, Value key, Value exists) {
      b_.when(exists, [&] { b_.op(Opcode::AtomicAdd, {counter(wave_, key), b_.integer(1)}); });
    });
    team_.sync();
    if (!spec_.places) return write_counts();
    find_starts();
    team_.sync();
    for_each_choice([&](Value choice, Value key, Value exists) { place(choice, key, exists); });
  }

 private:
  Value own_key(int i) const { return team_.thread() * keys_each_ + i; }
  Value counter(Value wave, Value key) const { return offset_by(lds_, wave * spec_.keys + key); }
  Value counts_of(Value chunk) const {
    return offset_by(p_["counts"], chunk * spec_.keys + own_key(0));
  }
  void put(Value at, Value x) const { b_.op(Opcode::Store, {at, x}, {0, 4}); }

  void for_each_choice(const std::function<void(Value choice, Value key, Value exists)>& take) {
    constexpr int kLoads = 4;
    const Value choices = p_["choices"], per_wave = p_["chunks"] * waves_;
    const Value share = ir::ceil_div((choices + per_wave - 1) / per_wave, lanes_) * lanes_;
    const Value start = (chunk_ * waves_ + wave_) * share, end = min(start + share, choices);
    b_.loop(start, end, b_.integer(int64_t{kLoads} * lanes_), {}, [&](Value first) {
      const auto choice = [&](int i) { return first + lane_ + i * lanes_; };
      std::array<Value, kLoads> ids;
      for (int i = 0; i < kLoads; ++i)
        ids[i] = read_if(choice(i) < end, offset_by(p_["ids"], choice(i)));
      for (int i = 0; i < kLoads; ++i) {
        const Value key = b_.op(Opcode::Umin, {ids[i], convert(p_["experts"], spec_.ids)});
        take(choice(i), convert(key, DType::I32), choice(i) < end);
      }
    });
  }

  void write_counts() const {
    for (int i = 0; i < keys_each_; ++i) {
      Value sum = zero_;
      for (int wave = 0; wave < waves_; ++wave)
        sum = sum + element_at(counter(b_.integer(wave), own_key(i)));
      put(offset_by(counts_of(chunk_), b_.integer(i)), sum);
    }
  }

  // Turns each count in LDS into the first place of those choices.
  void find_starts() const {
    constexpr int kLoads = 16;
    const Value chunks = p_["chunks"];
    Value earlier = b_.zero(ir::Type::vector(DType::I32, keys_each_)), all = earlier;
    b_.loop(zero_, chunks, b_.integer(kLoads), {&earlier, &all}, [&](Value first) {
      std::array<Value, kLoads> counts;
      for (int i = 0; i < kLoads; ++i)
        counts[i] = read_if(first + i < chunks, counts_of(first + i), keys_each_);
      for (int i = 0; i < kLoads; ++i) {
        all = all + counts[i];
        earlier = select(first + i < chunk_, all, earlier);
      }
    });
    const Layout layout({{kCountingThreads, 1, keys_each_}}, {{keys_each_, 1, 1}});
    const Zipped ends = scan(
        team_, zip({Tile(layout, {all})}), 1, false,
        [](const ElementParts& x, const ElementParts& y) -> ElementParts { return {x[0] + y[0]}; });
    for (int i = 0; i < keys_each_; ++i) {
      const Value key = own_key(i), size = slice(all, i);
      write_if(equal(chunk_, 0) & (key < p_["experts"]), offset_by(p_["sizes"], key), size);
      Value next = ends.slots[i][0] - size + slice(earlier, i);
      for (int wave = 0; wave < waves_; ++wave) {
        const Value at = counter(b_.integer(wave), key), count = element_at(at);
        put(at, next);
        next = next + count;
      }
    }
  }

  void place(Value choice, Value key, Value exists) const {
    const auto ballot = [&](Value holds) {
      return convert(b_.op(Opcode::Ballot, {holds}), lanes_ > 32 ? DType::I64 : DType::I32);
    };
    const auto count = [&](Opcode what, Value x) { return convert(b_.op(what, {x}), DType::I32); };
    Value peers = ballot(exists);
    for (int bit = 1; bit < spec_.keys; bit *= 2) {
      const Value set = (key & bit) > 0, others = ballot(set);
      peers = peers & select(set, others, others ^ -1);
    }
    const Value rank =
        count(Opcode::Popcount, peers & ((1 << convert(lane_, peers.type().element)) - 1));
    Value first = zero_;
    b_.branch(exists & equal(rank, 0), {&first}, [&] {
      first = b_.op(Opcode::AtomicAdd, {counter(wave_, key), count(Opcode::Popcount, peers)});
    });
    const Value leader = select(exists, count(Opcode::TrailingZeros, peers), 0);
    const Value row = b_.op(Opcode::Shuffle, {first, leader}) + rank;
    write_if(exists, offset_by(p_["order"], row), choice);
    write_if(exists, offset_by(p_["rows"], choice), select(key < p_["experts"], row, -1));
  }

  Builder& b_;
  const CountingSpec& spec_;
  Team team_{b_, kCountingThreads};
  Parameters p_ = counting_signature(spec_).declare(b_);
  int lanes_ = team_.target().wave_size, waves_ = kCountingThreads / lanes_;
  int keys_each_ = spec_.keys / kCountingThreads;
  Value zero_ = b_.integer(0), chunk_ = b_.op(Opcode::BlockIdX);
  Value wave_ = team_.wave(), lane_ = team_.thread() % lanes_;
  Value lds_ = b_.allocate_lds(int64_t{4} * waves_ * spec_.keys, 16, DType::I32);
};

ir::KernelDef build_counting_sort(const Settings& settings, const Target& target) {
  const auto spec = settings.as<CountingSpec>();
  require_index("ids", spec.ids);
  if (!is_power_of_two(spec.keys) || spec.keys < kCountingThreads ||
      spec.keys > kMostCountedExperts + 1)
    fail("keys is {}, but must be 256, 512 or 1024.", spec.keys);
  Builder b(format("moe_{}_{}_{}", spec.places ? "place" : "count", name(spec.ids), spec.keys),
            &target);
  b.definition().block_size = kCountingThreads;
  CountingSort(b, spec).build();
  return std::move(b).finish();
}

}  // namespace

const Family& moe_counting_sort_family() {
  static const Family family{"moe_counting_sort", build_counting_sort};
  return family;
}

void add_counting_sort(Planner& planner, DType ids, int64_t experts, int chunks,
                       NamedArguments arguments) {
  if (experts > kMostCountedExperts)
    fail("a sort by chunks takes at most {} experts, not {}.", kMostCountedExperts, experts);
  const int keys = std::max(power_of_two_from(static_cast<int>(experts) + 1), kCountingThreads);
  arguments.set("chunks", int64_t{chunks})
      .set("counts", planner.workspace(DType::I32, {chunks, keys}));
  for (const bool places : {false, true}) {
    const CountingSpec spec{ids, keys, places};
    planner.add({.family = &moe_counting_sort_family(),
                 .spec = Settings::of(spec),
                 .launch = {.grid = {static_cast<uint32_t>(chunks)},
                            .block = {kCountingThreads},
                            .arguments = counting_signature(spec).pack(arguments)},
                 .auxiliary = !places});
  }
}

}  // namespace rocke
