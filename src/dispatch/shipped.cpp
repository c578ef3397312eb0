// The rankers that rocke ships. ShippedTuning.cmake compresses them.
#include <mutex>

#include "dispatch/store.h"
#include "support/gunzip.h"

namespace rocke {
namespace {

using namespace std::string_view_literals;

// A line of rankers.jsonl.
struct PackedRanker {
  std::string_view op;
  std::string_view arch;
  std::string_view line;
};

}  // namespace

const Ranker* shipped_ranker(const Call& call, const Target& target) {
  static const std::vector<PackedRanker> packed = {
#include "shipped_rankers.inc"
  };
  // Each is parsed when it is first needed. They are never destroyed, since another thread may
  // still plan while the process exits.
  static std::mutex mutex;
  static auto& stores = *new std::map<const PackedRanker*, TuningStore>;
  for (const PackedRanker& each : packed) {
    if (each.op != call.operation().name || each.arch != target.name) continue;
    const std::scoped_lock lock(mutex);
    if (!stores.contains(&each)) stores.emplace(&each, TuningStore(gunzip(each.line)));
    return stores.at(&each).ranker_for(call, target);
  }
  return nullptr;
}

}  // namespace rocke
