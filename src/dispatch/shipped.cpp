// The rankers that rocke ships. ShippedTuning.cmake packs them.
#include <mutex>

#include "dispatch/store.h"
#include "support/format.h"

namespace rocke {
namespace {

// A line of rankers.jsonl.
struct PackedRanker {
  std::string_view before;
  const char* trees;  // two characters to a byte, the first in its high bits
  size_t length;      // of the trees, in characters
  std::string_view after;

  std::string text() const {
    constexpr std::string_view kCharacters = "0123456789[],.e-";
    std::string line(before);
    for (size_t i = 0; i < length; ++i)
      line += kCharacters[static_cast<uint8_t>(trees[i / 2]) >> (i % 2 == 0 ? 4 : 0) & 15];
    return line += after;
  }
};

}  // namespace

const Ranker* shipped_ranker(const Call& call, const Target& target) {
  static const std::vector<PackedRanker> packed = {
#include "shipped_rankers.inc"
  };
  // Each is parsed when it is first needed. They are never destroyed, since another thread may
  // still plan while the process exits.
  static std::mutex mutex;
  static auto& stores = *new std::map<std::string, TuningStore>;
  const std::string key =
      format(R"("ranker":"{}","arch":"{}")", call.operation().name, target.name);
  const std::scoped_lock lock(mutex);
  const auto [found, is_new] = stores.try_emplace(key);
  for (const PackedRanker& each : packed)
    if (is_new && each.before.find(key) != std::string_view::npos)
      found->second = TuningStore(each.text());
  return found->second.ranker_for(call, target);
}

}  // namespace rocke
