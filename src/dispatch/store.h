// Tuning results and rankers, as one JSON object a line. docs/tuning.md describes the format.
#pragma once

#include <memory>

#include "dispatch/ranker.h"

namespace rocke {

inline constexpr int kTuningFormat = 1;

struct Timing {
  std::string config;
  double seconds = 0;
  std::string failure;  // why it has no time
};

struct TunedProblem {
  std::string call, arch, device;
  int compute_units = 0;
  bool measured = false;
  std::vector<Timing> timings;  // fastest first, then the failures
};

class TuningStore {
 public:
  TuningStore() = default;
  // A line that cannot be used gets a note, and costs no other line.
  explicit TuningStore(std::string_view text);
  // A missing file is an empty store. One that cannot be read, or is too large, is a ValueError.
  static TuningStore open(const std::string& path);

  // Among several, measured comes before modelled, and then later before earlier.
  const TunedProblem* find(const Call& call, const Machine& machine) const;
  const Ranker* ranker_for(const Call& call, const Target& target) const;

  std::map<std::string, TunedProblem> problems;
  std::vector<Ranker> rankers;
  std::vector<std::string> notes;

 private:
  void add(std::string_view line);
};

// ROCKE_TUNING, else rocke/tuning.jsonl among the user's data. Empty if that variable is "none".
std::string tuning_store_path();

// The store at that path, read at first use.
std::shared_ptr<const TuningStore> users_tuning();
void forget_users_tuning();

// The one that rocke ships for the call's op on a target, if any.
const Ranker* shipped_ranker(const Call& call, const Target& target);

}  // namespace rocke
