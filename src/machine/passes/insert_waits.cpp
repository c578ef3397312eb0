// A counter holds how many accesses are unfinished. Where they finish in order, one with n later
// ones behind it is done once the counter is at most n. So the state at each point is the list of
// unfinished accesses, each with the fewest later ones that it has on any path.
#include <algorithm>

#include "machine/flow.h"
#include "machine/passes.h"

namespace rocke::machine {
namespace {

// Unless the counters are split, Scalar counts with Lds. A combined one counts Store with Load.
enum Counter : uint8_t { kLoad, kStore, kLds, kScalar, kCounters };
constexpr int kNoWait = 255;
using Wait = std::array<int, kCounters>;
constexpr Wait kNothing = {kNoWait, kNoWait, kNoWait, kNoWait};

struct Access {
  enum class Is : uint8_t { Result, LoadToLds, ScalarLoad, Other };
  Is is;
  Counter counter;
  bool ordered;
  int16_t first, count;  // the cells of a result, or the buffer of a load to LDS
  int later = 0;

  bool same(const Access& other) const {
    return std::tie(is, counter, ordered, first, count) ==
           std::tie(other.is, other.counter, other.ordered, other.first, other.count);
  }
};

struct Pending {
  std::vector<Access> accesses;

  bool add(const Access& access) {
    const auto known =
        std::ranges::find_if(accesses, [&](const Access& a) { return a.same(access); });
    if (known == accesses.end()) {
      accesses.push_back(access);
      return true;
    }
    return std::exchange(known->later, std::min(known->later, access.later)) > access.later;
  }

  bool include(const Pending& other) {
    bool changed = false;
    for (const Access& access : other.accesses) changed = add(access) || changed;
    return changed;
  }
};

class Waiter {
 public:
  explicit Waiter(Kernel& kernel)
      : kernel_(kernel),
        split_(kernel.target->has(Feature::SplitCounters)),
        stores_(kernel.target->has(Feature::CombinedCounter) ? kLoad : kStore),
        scalars_(split_ ? kScalar : kLds) {}

  // What must have finished before the instruction.
  Wait needs(const Instruction& instruction, const Pending& pending) const {
    Wait wait = kNothing;
    // On gfx12 a store that the whole system sees must not start before earlier accesses finish.
    const bool drain = instruction.kind == Instruction::Kind::Drain ||
                       (split_ && instruction.on(Unit::Memory) && instruction.form->stores &&
                        instruction.form->modifiers.find("SCOPE_SYS") != std::string::npos);
    const unsigned roles = instruction.reads() | instruction.writes();
    for (const Access& access : pending.accesses) {
      bool needed = drain && (instruction.buffer < 0 ||
                              (access.counter == kLds && access.is == Access::Is::Other));
      if (access.is == Access::Is::LoadToLds &&
          (drain || instruction.on(Unit::Lds) || instruction.is("flat_")))
        needed = instruction.buffer < 0 || access.first < 0 || access.first == instruction.buffer;
      // It takes another way to memory, on which a store could overtake it.
      if (access.is == Access::Is::ScalarLoad && instruction.on(Unit::Memory))
        needed = instruction.form->stores && !instruction.form->to_lds;
      if (access.is == Access::Is::Result) {
        // Before gfx12, loads write their registers in order.
        const bool follows = !split_ && access.ordered && access.counter == kLoad &&
                             instruction.on(Unit::Memory) && !instruction.is("flat_");
        instruction.each(follows ? instruction.reads() : roles, [&](const Operand& reg) {
          const int first = cell_of(reg);
          needed =
              needed || (first < access.first + access.count && access.first < first + reg.count);
        });
        needed =
            needed || (access.first < 0 &&
                       ((instruction.named_reads() | instruction.named_writes()) & ~mc::kScc) != 0);
      }
      if (needed)
        wait[access.counter] = std::min(wait[access.counter], access.ordered ? access.later : 0);
    }
    return wait;
  }

  static void finish(const Wait& wait, Pending& pending) {
    if (wait == kNothing) return;
    std::erase_if(pending.accesses, [&](const Access& access) {
      return wait[access.counter] <= (access.ordered ? access.later : 0);
    });
  }

  void issue(const Instruction& instruction, Pending& pending) const {
    const Form* form = instruction.form;
    if (form == nullptr) return;
    if (form->is("s_wait")) finish(written_wait(instruction), pending);
    // A flat access may go to LDS or to memory, so it counts on both, in no order.
    const bool flat = form->unit == Unit::Memory && form->is("flat_");
    if (form->unit == Unit::ScalarMemory) start(instruction, scalars_, false, pending);
    if (form->unit == Unit::Lds || flat) start(instruction, kLds, !flat, pending);
    if (form->unit == Unit::Memory)
      start(instruction, form->writes != 0 || form->to_lds ? kLoad : stores_, !flat, pending);
  }

  Wait everything() const {
    Wait wait = kNothing;
    wait[kLoad] = wait[stores_] = wait[kLds] = wait[scalars_] = 0;
    return wait;
  }

  void write(const Wait& wait, uint32_t line) const {
    if (split_) {
      for (size_t counter = 0; counter < kCounters; ++counter)
        if (wait[counter] != kNoWait)
          kernel_.append(line, kSplitWaits[counter], {number(wait[counter])});
      return;
    }
    std::string counts;
    if (wait[kLoad] != kNoWait) counts = format("vmcnt({})", wait[kLoad]);
    if (wait[kLds] != kNoWait)
      counts += format("{}lgkmcnt({})", counts.empty() ? "" : " ", wait[kLds]);
    if (!counts.empty()) kernel_.append(line, kernel_.make("s_waitcnt", {}, counts));
    if (wait[kStore] != kNoWait)
      kernel_.append(line, "s_waitcnt_vscnt", {Operand::word("null"), number(wait[kStore])});
  }

 private:
  static constexpr auto kSplitWaits = std::to_array<std::string_view>(
      {"s_wait_loadcnt", "s_wait_storecnt", "s_wait_dscnt", "s_wait_kmcnt"});

  static int cell_of(const Operand& reg) {
    return static_cast<int>(Cells::physical(reg.file) + reg.value);
  }

  // A wait in a form that is not read here only leads to one wait more.
  static Wait written_wait(const Instruction& instruction) {
    Wait wait = kNothing;
    const Form& form = *instruction.form;
    for (const auto& [name, counter] : {std::pair("vmcnt(", kLoad), std::pair("lgkmcnt(", kLds)}) {
      const size_t at = form.modifiers.find(name);
      if (at == std::string::npos) continue;
      char* end = nullptr;
      const long count = std::strtol(&form.modifiers[form.modifiers.find('(', at) + 1], &end, 0);
      if (*end == ')') wait[counter] = static_cast<int>(count);
    }
    const auto split = std::ranges::find(kSplitWaits, form.mnemonic);
    if (split != kSplitWaits.end() && instruction.slots[0].is_integer() &&
        instruction.slots[0].value >= 0)
      wait[split - kSplitWaits.begin()] = static_cast<int>(instruction.slots[0].value);
    return wait;
  }

  void start(const Instruction& instruction, Counter counter, bool ordered,
             Pending& pending) const {
    // A counter's largest value means no wait.
    const int most = counter == kLds ? kernel_.rules().lds_counter : 62;
    for (Access& access : pending.accesses)
      if (ordered && access.counter == counter) access.later = std::min(access.later + 1, most);
    instruction.each(instruction.writes(), [&](const Operand& reg) {
      pending.add(
          {Access::Is::Result, counter, ordered, static_cast<int16_t>(cell_of(reg)), reg.count});
    });
    if (instruction.named_writes() != 0) pending.add({Access::Is::Result, counter, ordered, -1, 0});
    if (instruction.form->to_lds)
      pending.add({Access::Is::LoadToLds, counter, ordered, instruction.buffer, 0});
    else if (instruction.on(Unit::ScalarMemory))
      pending.add({Access::Is::ScalarLoad, counter, ordered, 0, 0});
    else
      pending.add({Access::Is::Other, counter, ordered, 0, 0});
  }

  Kernel& kernel_;
  bool split_;
  Counter stores_, scalars_;
};

}  // namespace

void insert_waits(Kernel& kernel, bool infer) {
  const Waiter waiter(kernel);
  Code& code = kernel.code;
  std::vector<Wait> waits(code.size(), kNothing);
  flow_forward<Pending>(kernel, [&](size_t i, Pending& pending) {
    if (!infer) {
      if (code[i].kind == Instruction::Kind::Drain) waits[i] = waiter.everything();
      return;
    }
    waits[i] = waiter.needs(code[i], pending);
    Waiter::finish(waits[i], pending);
    waiter.issue(code[i], pending);
  });
  const Code written = std::exchange(code, {});
  code.reserve(written.size() * 5 / 4);
  for (size_t i = 0; i < written.size(); ++i) {
    const auto end = std::ssize(code);
    if (waits[i] != kNothing) waiter.write(waits[i], written[i].line);
    // A wait of the author's is likely the longer one, and hides a drain that goes before it.
    if (written[i].kind == Instruction::Kind::Drain && end > 0 && code[end - 1].is("s_waitcnt"))
      std::rotate(code.begin() + end - 1, code.begin() + end, code.end());
    if (written[i].kind != Instruction::Kind::Drain) code.push_back(written[i]);
  }
}

}  // namespace rocke::machine
