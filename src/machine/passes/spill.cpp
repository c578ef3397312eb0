#include "machine/passes/spill.h"

#include <algorithm>
#include <numeric>

namespace rocke::machine {
namespace {

using Kind = Instruction::Kind;

// What the offset of a scratch access can reach on every target.
constexpr int kMaxScratchBytes = 4096;

class Spiller {
 public:
  Spiller(Kernel& kernel, const Liveness& liveness, const std::vector<Range>& ranges, File file)
      : kernel_(kernel),
        liveness_(liveness),
        ranges_(ranges),
        file_(file),
        about_(kernel.registers.size()) {
    for (const Block& block : liveness.blocks) {
      const double weight = 1 << std::min(3 * block.depth, 24);
      for (size_t i = block.begin; i < block.end; ++i) {
        const Instruction& instruction = kernel.code[i];
        for (const Operand& operand : instruction.operands())
          if (operand.kind == Operand::Kind::Virtual)
            about_[operand.id].cost += weight * operand.count;
        instruction.each(instruction.writes(), [&](const Operand& reg) {
          if (reg.kind != Operand::Kind::Virtual) return;
          About& about = about_[reg.id];
          const bool constant = instruction.kind == Kind::Copy && instruction.slots[1].is_integer();
          about.constant = constant && ++about.writes == 1 ? instruction.slots[1] : Operand();
          about.writes += !constant;
        });
      }
    }
  }

  bool choose(int limit) {
    std::vector<int> pressure = pressure_of(kernel_, liveness_.cells, ranges_, file_);
    std::vector<std::pair<double, size_t>> candidates;
    for (size_t id = 0; id < about_.size(); ++id) {
      const Register& reg = kernel_.registers[id];
      if (reg.file != file_ || reg.pin >= 0 || reg.whole_wave || reg.reloaded) continue;
      double relief = 0;
      each_time(id, [&](uint32_t time) { relief += pressure[time] > limit; });
      if (relief > 0)
        candidates.emplace_back(about_[id].cost / (about_[id].constant ? 4 : 1) / relief, id);
    }
    std::ranges::sort(candidates);
    const std::vector<int> agprs = pressure_of(kernel_, liveness_.cells, ranges_, File::Agpr);
    spare_agprs_ =
        std::min(kernel_.budget(File::Agpr), kernel_.vector_budget() - kernel_.budget(File::Vgpr)) -
        std::ranges::max(agprs);
    bool any = false;
    for (const auto& [cost, id] : candidates) {
      bool helps = false;
      each_time(id, [&](uint32_t time) { helps = helps || pressure[time] > limit; });
      if (!helps || !find_home(id)) continue;
      each_time(id, [&](uint32_t time) { --pressure[time]; });
      any = true;
    }
    return any;
  }

  void rewrite() {
    const Code code = std::exchange(kernel_.code, {});
    for (const Operand& lanes : lanes_)
      kernel_.code.push_back(Instruction::pseudo(Kind::Undefined, {lanes}));
    for (Instruction instruction : code) {
      const auto is_spilled = [&](const Operand& x) {
        return x.kind == Operand::Kind::Virtual && about_[x.id].spilled;
      };
      if (is_spilled(instruction.slots[0]) && instruction.form == nullptr &&
          (instruction.kind == Kind::Undefined || about_[instruction.slots[0].id].constant))
        continue;
      const Instruction before = instruction;
      for (size_t i = 0; i < before.size; ++i) {
        const Operand& reg = before.slots[i];
        if (!is_spilled(reg)) continue;
        size_t same = 0;
        while (before.slots[same].id != reg.id || before.slots[same].kind != reg.kind ||
               before.slots[same].value != reg.value || before.slots[same].count != reg.count)
          ++same;
        Operand& stand_in = instruction.slots[i];
        stand_in = same < i ? instruction.slots[same] : kernel_.add_register(file_, reg.count);
        stand_in.flags = reg.flags;
        kernel_.registers[stand_in.id].reloaded = true;
        if ((before.reads() >> i & 1) != 0) transfer(reg, stand_in, true, before.line);
      }
      kernel_.code.push_back(instruction);
      for (size_t i = 0; i < before.size; ++i)
        if (is_spilled(before.slots[i]) && (before.writes() >> i & 1) != 0)
          transfer(before.slots[i], instruction.slots[i], false, before.line);
    }
  }

 private:
  struct About {
    double cost = 0;
    int writes = 0;
    Operand constant;
    bool spilled = false;
    Operand agprs;
    int place = 0;  // its first lane, or its byte of scratch memory
  };

  template <class Visit>
  void each_time(size_t id, const Visit& visit) const {
    for (int i = 0; i < kernel_.registers[id].count; ++i)
      for (const Segment segment : ranges_[liveness_.cells.first_of(id) + i])
        for (uint32_t time = segment.begin; time < segment.end; ++time) visit(time);
  }

  bool find_home(size_t id) {
    About& about = about_[id];
    const int count = kernel_.registers[id].count;
    if (about.constant) return about.spilled = true;
    if (file_ == File::Sgpr) {
      about.place = std::exchange(lanes_used_, lanes_used_ + count);
      while (std::ssize(lanes_) * kernel_.target->wave_size < lanes_used_) {
        lanes_.push_back(kernel_.add_register(File::Vgpr));
        kernel_.registers.back().whole_wave = true;
      }
      kernel_.spilled_sgprs += count;
    } else if (count <= spare_agprs_ && file_ == File::Vgpr) {
      spare_agprs_ -= count;
      about.agprs = kernel_.add_register(File::Agpr, count);
      kernel_.registers.back().reloaded = true;
    } else {
      if (kernel_.scratch_bytes + 4 * count > kMaxScratchBytes) return false;
      about.place = std::exchange(kernel_.scratch_bytes, kernel_.scratch_bytes + 4 * count);
      kernel_.spilled_vgprs += count;
    }
    return about.spilled = true;
  }

  void transfer(const Operand& reg, Operand stand_in, bool loading, uint32_t line) {
    const About& about = about_[reg.id];
    const int first = static_cast<int>(reg.value);
    stand_in.flags = 0;
    if (about.constant || about.agprs) {
      const Operand home = about.constant ? about.constant : about.agprs.part(first, reg.count);
      return kernel_.append(line, Instruction::pseudo(Kind::Copy, {loading ? stand_in : home,
                                                                   loading ? home : stand_in}));
    }
    const int wave = kernel_.target->wave_size;
    for (int i = 0; i < reg.count && file_ == File::Sgpr; ++i) {
      const int place = about.place + first + i;
      const Operand lanes = lanes_[place / wave], lane = Operand::integer(place % wave);
      kernel_.append(line, loading
                               ? kernel_.make("v_readlane_b32", {stand_in.part(i), lanes, lane})
                               : kernel_.make("v_writelane_b32", {lanes, stand_in.part(i), lane}));
    }
    const Operand off = Operand::word("off");
    for (int i = 0; i < reg.count && file_ != File::Sgpr; i += 4) {
      const Operand data = stand_in.part(i, std::min(4, reg.count - i));
      kernel_.append(line, kernel_.make(format("scratch_{}_dword{}", loading ? "load" : "store",
                                               data.count > 1 ? format("x{}", data.count) : ""),
                                        {loading ? data : off, loading ? off : data, off}, {},
                                        about.place + 4 * (first + i)));
    }
  }

  Kernel& kernel_;
  const Liveness& liveness_;
  const std::vector<Range>& ranges_;
  File file_;
  std::vector<About> about_;
  std::vector<Operand> lanes_;
  int lanes_used_ = 0, spare_agprs_ = 0;
};

}  // namespace

std::vector<int> pressure_of(const Kernel& kernel, const Cells& cells,
                             const std::vector<Range>& ranges, File file) {
  std::vector<int> pressure(2 * kernel.code.size() + 1);
  for (size_t cell = 0; cell < cells.size(); ++cell) {
    if (cells.file(cell) != file) continue;
    for (const Segment segment : ranges[cell]) {
      ++pressure[segment.begin];
      --pressure[segment.end];
    }
  }
  std::partial_sum(pressure.begin(), pressure.end(), pressure.begin());
  return pressure;
}

bool spill_registers(Kernel& kernel, const Liveness& liveness, const std::vector<Range>& ranges,
                     File file, int limit) {
  Spiller spiller(kernel, liveness, ranges, file);
  if (!spiller.choose(limit)) return false;
  spiller.rewrite();
  return true;
}

}  // namespace rocke::machine
