// A modelled compute unit as a timeline.
#include <algorithm>

#include "analysis/json.h"
#include "analysis/profile.h"
#include "support/format.h"

namespace rocke::analysis {
namespace {

using emu::Cycle;

// Of all launches together: about 50 MB, which a browser still opens.
constexpr size_t kMostInstructions = 250'000;
constexpr int kMatrixTrack = 1, kFirstWaveTrack = 2, kTracks = 100;

class Writer {
 public:
  void name_process(int process, const std::string& name) {
    add(format(R"("ph":"M","name":"process_name","pid":{},"args":{{"name":{}}})", process,
               to_text(name)));
  }
  void name_track(int process, int track, const std::string& name) {
    add(format(R"("ph":"M","name":"thread_name","pid":{},"tid":{},"args":{{"name":{}}})", process,
               process * kTracks + track, to_text(name)));
  }
  // `fields` is JSON already.
  void slice(int process, int track, Cycle start, Cycle end, std::string_view fields) {
    add(format(R"("ph":"X","pid":{},"tid":{},"ts":{},"dur":{},{})", process,
               process * kTracks + track, start, end - start, fields));
  }
  std::string finish() const { return format("{{\"traceEvents\":[{}\n]}}\n", events_); }

 private:
  void add(const std::string& fields) {
    events_ += events_.empty() ? "\n{" : ",\n{";
    events_ += fields + "}";
  }

  std::string events_;
};

// The time by which `most` instructions have issued.
Cycle find_cut(const emu::UnitSchedule& schedule, size_t most) {
  std::vector<Cycle> starts;
  for (const emu::WaveSchedule& wave : schedule.waves)
    for (const emu::Slot& slot : wave.slots) starts.push_back(slot.start);
  if (starts.size() <= most) return schedule.cycles;
  const auto cut = starts.begin() + static_cast<ptrdiff_t>(most);
  std::ranges::nth_element(starts, cut);
  return *cut;
}

void write_wave(Writer& writer, int process, int track, const Profile& profile,
                const emu::WaveSchedule& wave, Cycle cut) {
  const emu::UnitSchedule& schedule = profile.schedule;
  const emu::WaveTrace& trace = profile.trace.waves[wave.wave];
  const std::string who = format("workgroup {}, wave {}", wave.workgroup, wave.wave);
  writer.name_track(process, track, who);
  const std::string user = format(R"("cat":"matrix","name":"{}")", who);
  Cycle free_since = 0;
  for (size_t i = 0; i < wave.slots.size(); ++i) {
    const emu::Slot& slot = wave.slots[i];
    if (slot.start >= cut)
      return writer.slice(process, track, free_since, free_since,
                          R"("cat":"mark","name":"the rest is left out")");
    if (slot.start > free_since)
      writer.slice(process, track, free_since, slot.start,
                   format(R"("cat":"stall","name":"stall: {}")", name(slot.stall)));
    free_since = slot.end();

    const uint32_t op = trace[i].op;
    const isa::Instruction& instruction = profile.trace.program->ops[op].instruction;
    const int conflicts = trace[i].banks.conflicts;
    writer.slice(
        process, track, slot.start, slot.end(),
        format(R"("cat":"issue","name":{},"args":{{"text":{}{}}})", to_text(instruction.mnemonic),
               to_text(format("{:#x}: {}", instruction.address, instruction.text)),
               conflicts > 0 ? format(R"(,"bank_conflicts":{})", conflicts) : ""));
    if (const int cycles = schedule.costs[op].matrix; cycles > 0)
      writer.slice(process, kMatrixTrack, slot.start, slot.start + cycles, user);
  }
}

}  // namespace

std::string to_timeline(std::span<const Profile* const> profiles) {
  Writer writer;
  int process = 0;
  for (const Profile* profile : profiles) {
    const emu::UnitSchedule& schedule = profile->schedule;
    const Cycle cut = find_cut(schedule, kMostInstructions / profiles.size());
    for (int simd = 0; simd < emu::kSimds; ++simd) {
      writer.name_process(++process, format("SIMD {}, {}: {}", simd, profile->trace.gpu.evidence(),
                                            profile->trace.kernel.name));
      writer.name_track(process, kMatrixTrack, "matrix unit");
      int track = kFirstWaveTrack;
      for (const emu::WaveSchedule& wave : schedule.waves)
        if (wave.simd == simd) write_wave(writer, process, track++, *profile, wave, cut);
    }
  }
  return writer.finish();
}

}  // namespace rocke::analysis
