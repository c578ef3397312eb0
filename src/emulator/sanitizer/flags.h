// What atomic writes have released at each place, for the atomic reads that will see them.
#pragma once

#include <cstdint>
#include <unordered_map>
#include <vector>

namespace rocke::emu {

// Some bytes of an aligned line of global memory.
struct LineBytes {
  static constexpr uint64_t kSize = 64;
  uint64_t line;   // the address over kSize
  uint64_t bytes;  // a bit for each
};

// A Clock has `join`.
template <class Clock>
class Flags {
 public:
  void clear() { lines_.clear(); }

  // A store hides what was released there before. A read-modify-write passes it on.
  void release(LineBytes place, const Clock& clock, bool keeps_earlier) {
    std::vector<Flag>& flags = lines_[place.line];
    uint64_t fresh = place.bytes;
    for (size_t i = 0, count = flags.size(); i < count; ++i) {
      const uint64_t shared = flags[i].bytes & place.bytes;
      flags[i].bytes &= ~shared;
      if (shared == 0 || !keeps_earlier) continue;
      flags.push_back({shared, flags[i].clock});
      flags.back().clock.join(clock);
      fresh &= ~shared;
    }
    std::erase_if(flags, [](const Flag& flag) { return flag.bytes == 0; });
    if (fresh != 0) flags.push_back({fresh, clock});
  }

  void acquire(LineBytes place, Clock& clock) const {
    const auto found = lines_.find(place.line);
    if (found == lines_.end()) return;
    for (const Flag& flag : found->second)
      if ((flag.bytes & place.bytes) != 0) clock.join(flag.clock);
  }

 private:
  struct Flag {
    uint64_t bytes;
    Clock clock;
  };
  std::unordered_map<uint64_t, std::vector<Flag>> lines_;
};

}  // namespace rocke::emu
