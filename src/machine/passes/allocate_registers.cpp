// Each physical register has a bit for every moment of the kernel. A virtual one takes the first
// aligned range in which each of its dwords finds its own moments free.
#include <algorithm>
#include <map>
#include <optional>

#include "machine/passes.h"
#include "machine/passes/dependences.h"
#include "machine/passes/spill.h"
#include "machine/text.h"
#include "support/numbers.h"

namespace rocke::machine {
namespace {

constexpr int kMaxSpillRounds = 24;
constexpr auto kFileTitles = std::to_array<std::string_view>({"VGPRs", "AGPRs", "SGPRs"});

class Allocator {
 public:
  explicit Allocator(Kernel& kernel)
      : kernel_(kernel),
        liveness_(kernel),
        ranges_(live_ranges(kernel, liveness_, false)),
        alignments_(alignments(kernel)),
        places_(kernel.registers.size()) {
    for (size_t id = 0; id < places_.size(); ++id) {
      const Register& reg = kernel.registers[id];
      places_[id] = reg.pin;
      if (reg.whole_wave) *ranges_of(id) = {{0, static_cast<uint32_t>(2 * kernel.code.size())}};
    }
  }

  // The file that does not fit, if any.
  std::optional<File> run() {
    for (const File file : {File::Sgpr, File::Agpr, File::Vgpr})
      if (!assign(file)) return file;
    for (Instruction& instruction : kernel_.code) {
      for (Operand& operand : instruction.operands()) {
        if (operand.kind != Operand::Kind::Virtual) continue;
        operand.kind = Operand::Kind::Physical;
        operand.value += places_[std::exchange(operand.id, 0)];
      }
    }
    kernel_.registers.clear();
    return std::nullopt;
  }

  bool spill(File file, int margin) {
    const int peak = std::ranges::max(pressure_of(kernel_, liveness_.cells, ranges_, file));
    return spill_registers(kernel_, liveness_, ranges_, file,
                           std::min(peak, budget(file)) - margin);
  }

  [[noreturn]] void report(File file) {
    const std::vector<int> pressure = pressure_of(kernel_, liveness_.cells, ranges_, file);
    const auto peak = static_cast<uint32_t>(std::ranges::max_element(pressure) - pressure.begin());
    const auto count_live = [&](size_t first, int count) {
      return std::count_if(&ranges_[first], &ranges_[first] + count, [&](const Range& range) {
        return std::ranges::any_of(range,
                                   [&](Segment s) { return s.begin <= peak && peak < s.end; });
      });
    };
    std::vector<std::pair<ptrdiff_t, std::string>> live;
    if (const auto fixed = count_live(Cells::physical(file), Cells::kPerFile); fixed > 0)
      live.emplace_back(fixed, "physical and pinned ones");
    for (int id = 0; id < std::ssize(places_); ++id) {
      const Register& reg = kernel_.registers[id];
      if (reg.file != file || reg.pin >= 0) continue;
      if (const auto count = count_live(liveness_.cells.first_of(id), reg.count); count > 0)
        live.emplace_back(count, print(kernel_, kernel_.whole(id)));
    }
    std::ranges::stable_sort(live, {}, [](const auto& entry) { return -entry.first; });
    const size_t shown = std::min<size_t>(live.size(), 24);
    const Instruction& at = kernel_.code[peak / 2];
    refuse(at.line,
           "kernel {} runs out of {}: it may use {}, and {} are live at `{}`{}: {}{}. Keep fewer "
           "values, raise the budget or lower the block size.",
           kernel_.name, kFileTitles[static_cast<size_t>(file)], budget(file), pressure[peak],
           print(kernel_, at),
           pressure[peak] > budget(file) ? "" : ", with gaps from alignment and pinning",
           join(std::span(live).first(shown), ", ",
                [](const auto& entry) { return format("{} ({})", entry.second, entry.first); }),
           shown < live.size() ? format(" and {} more", live.size() - shown) : "");
  }

 private:
  struct Item {
    size_t id;
    int count;
    uint32_t begin, length;
    bool is_long;  // lives through more than one block
  };

  Range* ranges_of(size_t id) { return &ranges_[liveness_.cells.first_of(id)]; }

  // AGPRs follow the VGPRs in one file, from a multiple of four.
  int budget(File file) const {
    if (file != File::Vgpr || agprs_ == 0) return kernel_.budget(file);
    return std::min(kernel_.budget(file), (kernel_.vector_budget() - agprs_) / 4 * 4);
  }

  std::vector<Item> items_of(File file) {
    Bits crossing(liveness_.cells.size());
    for (const Bits& live : liveness_.out) crossing.include(live);
    std::vector<Item> items;
    for (size_t id = 0; id < places_.size(); ++id) {
      const Register& reg = kernel_.registers[id];
      if (reg.file != file || reg.pin >= 0) continue;
      const size_t first = liveness_.cells.first_of(id);
      Item item{id, reg.count, UINT32_MAX, 0,
                reg.whole_wave || crossing.any(first, first + reg.count)};
      for (const Range& range : std::span(ranges_of(id), reg.count)) {
        if (!range.empty()) item.begin = std::min(item.begin, range[0].begin);
        for (const Segment segment : range) item.length += segment.end - segment.begin;
      }
      if (item.length > 0) items.push_back(item);
    }
    return items;
  }

  // On gfx12, an SGPR that the vector ALU has ever read costs a wait after each later write. So the
  // values that it reads keep to the upper half of the file, away from scalar arithmetic.
  std::vector<bool> kept_apart(File file) const {
    std::vector<bool> apart(places_.size());
    if (file != File::Sgpr || !kernel_.target->isa->sgpr_read_hazard) return apart;
    for (const Instruction& instruction : kernel_.code) {
      if (unit_of(instruction) < Unit::Vector || unit_of(instruction) > Unit::Matrix) continue;
      instruction.each(instruction.reads(), [&](const Operand& reg) {
        if (reg.kind == Operand::Kind::Virtual) apart[reg.id] = true;
      });
    }
    return apart;
  }

  // How many registers that takes, or more than the budget. The parities that dual issue asks for
  // are kept within the first `for_pairs` registers.
  int first_fit(File file, const std::vector<Item>& items, const std::vector<bool>& apart,
                int for_pairs, std::vector<int>& places) {
    const int most = budget(file);
    std::vector<Bits> taken(Cells::kPerFile, Bits(2 * kernel_.code.size() + 1));
    int used = 0;
    const auto take = [&](int reg, const Range& range) {
      for (const Segment segment : range) taken[reg].set(segment.begin, segment.end);
      if (!range.empty()) used = std::max(used, reg + 1);
    };
    for (int reg = 0; reg < std::ssize(taken); ++reg)
      take(reg, ranges_[Cells::physical(file) + reg]);
    std::map<int, bool> odd_groups = {{0, false}};
    for (const Item& item : items) {
      const Range* ranges = ranges_of(item.id);
      const auto fits = [&](int first) {
        for (int i = 0; i < item.count; ++i)
          for (const Segment segment : ranges[i])
            if (taken[first + i][segment.begin] || taken[first + i].any(segment.begin, segment.end))
              return false;
        return true;
      };
      const auto search = [&](int from) {
        int first = from + alignments_[item.id].phase;
        while (first + item.count <= most && !fits(first)) first += alignments_[item.id].step;
        return first;
      };
      int first = search(apart[item.id] ? most / 8 * 4 : 0);
      if (first + item.count > most) return most + 1;
      if (const Register& reg = kernel_.registers[item.id];
          for_pairs > 0 && reg.parity_group >= 0) {
        const auto group = odd_groups.emplace(reg.parity_group, (first % 2 != 0) != reg.odd).first;
        int other = first + ((first % 2 != 0) != (group->second != reg.odd) ? 1 : 0);
        while (other != first && other + item.count <= for_pairs && !fits(other)) other += 2;
        if (other + item.count <= for_pairs) first = other;
      }
      for (int i = 0; i < item.count; ++i) take(first + i, ranges[i]);
      places[item.id] = first;
    }
    return used;
  }

  // No one order packs every kernel best, so others are tried until one costs no occupancy.
  bool assign(File file) {
    const int peak = std::ranges::max(pressure_of(kernel_, liveness_.cells, ranges_, file));
    if (peak > budget(file)) return false;
    if (peak == 0) return true;
    const int enough =
        file == File::Vgpr
            ? std::min(budget(file), kernel_.vector_allowance(peak + agprs_) - agprs_)
            : budget(file);
    std::vector<Item> items = items_of(file);
    std::vector<int> places = places_;
    int best = budget(file) + 1;
    const bool paired = std::ranges::any_of(
        items, [&](const Item& item) { return kernel_.registers[item.id].parity_group >= 0; });
    for (int order = paired ? -1 : 0; order < 4 && best > enough; ++order) {
      std::ranges::sort(items, {}, [&](const Item& item) {
        const int64_t length = item.length, begin = item.begin;
        switch (order) {
          case -1:
          case 0: return std::tuple(int64_t{-item.is_long}, -item.count, begin, item.id);
          case 1: return std::tuple(int64_t{0}, -item.count, begin, item.id);
          case 2: return std::tuple(-length / item.count, -item.count, begin, item.id);
          default: return std::tuple(int64_t{0}, -item.count, -length, item.id);
        }
      });
      const std::vector<bool> apart =
          order == 0 ? kept_apart(file) : std::vector<bool>(places.size());
      if (const int used = first_fit(file, items, apart, order < 0 ? enough : 0, places);
          used < best) {
        best = used;
        places_ = places;
      }
    }
    if (file == File::Agpr) agprs_ = best > budget(file) ? 0 : best;
    return best <= budget(file);
  }

  Kernel& kernel_;
  Liveness liveness_;
  std::vector<Range> ranges_;
  std::vector<Alignment> alignments_;
  std::vector<int> places_;
  int agprs_ = 0;
};

void check_registers(const Kernel& kernel) {
  std::vector<bool> written(kernel.registers.size());
  for (const bool writing : {true, false}) {
    for (const Instruction& instruction : kernel.code) {
      instruction.each(
          writing ? instruction.writes() : instruction.reads(), [&](const Operand& reg) {
            const int pin = reg.kind == Operand::Kind::Virtual ? kernel.registers[reg.id].pin : 0;
            if (pin >= 0 && pin + reg.value + reg.count > kernel.budget(reg.file))
              refuse(instruction.line,
                     "{} lies past the {} {} that the kernel may use. Raise the budget or lower "
                     "the block size.",
                     print(kernel, reg), kernel.budget(reg.file),
                     kFileTitles[static_cast<size_t>(reg.file)]);
            if (pin >= 0) return;
            if (!writing && !written[reg.id])
              refuse(instruction.line, "{} is read, but nothing writes it.", print(kernel, reg));
            written[reg.id] = true;
          });
    }
  }
}

bool allocate(Kernel& kernel, bool spill_scalars, bool spill_vectors, bool must) {
  check_registers(kernel);
  std::array<int, 3> margins{};
  for (int round = 0;; ++round) {
    Allocator allocator(kernel);
    const std::optional<File> full = allocator.run();
    if (!full) return true;
    int& margin = margins[static_cast<size_t>(*full)];
    margin = std::min(margin + 4, 12);
    const bool allowed = *full == File::Sgpr ? spill_scalars : spill_vectors;
    if (allowed && round < kMaxSpillRounds && allocator.spill(*full, margin)) continue;
    if (must) allocator.report(*full);
    return false;
  }
}

}  // namespace

void allocate_registers(Kernel& kernel, bool spill) { allocate(kernel, spill, spill, true); }

bool try_to_allocate(Kernel& kernel, bool spill_scalars, bool spill_vectors) {
  return allocate(kernel, spill_scalars, spill_vectors, false);
}

}  // namespace rocke::machine
