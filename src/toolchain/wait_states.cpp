// The rules are LLVM's own, for the instructions that it selects from rocke's ops, so code that it
// got right lacks nothing. Those of one wait state are left out, since a branch is one.
#include "toolchain/wait_states.h"

#include <algorithm>
#include <set>

namespace rocke {
namespace {

using Operands = std::span<const isa::Operand>;

bool overlap(const isa::Operand& a, const isa::Operand& b) {
  const auto whole = isa::RegisterHalf::Whole;
  return a.kind == b.kind && a.index < b.index + b.count && b.index < a.index + a.count &&
         (a.half == b.half || a.half == whole || b.half == whole);
}

bool overlap(const isa::Operand& reg, Operands others) {
  return std::ranges::any_of(others, [&](const auto& other) { return overlap(reg, other); });
}

// An instruction, with what the rules ask of it worked out once.
struct Issued {
  explicit Issued(const isa::Instruction& given) : instruction(&given), all(given.operands) {
    valu = is({"v_"}) && !all.empty();
    mfma = is({"v_mfma"}) && all.size() > 3;
    vmem = is({"buffer_", "global_", "flat_", "scratch_"});
    memory = vmem || is({"ds_"});
    size_t results = valu && !is({"v_cmpx"}) ? 1 : 0;
    if (valu && mentions({"_co_", "div_scale", "mad_u64", "mad_i64", "_swap"})) results = 2;
    if (memory && mentions({"_load", "_read", "permute", "swizzle"}) && !given.has("lds"))
      results = 1;
    results = std::min(results, all.size());
    writes = all.first(results);
    const bool tied = valu && mentions({"mac", "dot2c", "dot4c", "2acc", "_swap", "_dpp"});
    reads = all.subspan(tied ? 0 : results);
  }

  bool is(std::initializer_list<std::string_view> prefixes) const {
    return std::ranges::any_of(prefixes, [&](auto text) { return name().starts_with(text); });
  }
  bool mentions(std::initializer_list<std::string_view> parts) const {
    return std::ranges::any_of(parts, [&](auto text) { return name().find(text) != text.npos; });
  }
  std::string_view name() const { return instruction->mnemonic; }

  const isa::Instruction* instruction;
  Operands all, reads, writes;
  bool valu, mfma, vmem, memory;
};

// Whether the MFMA `b` adds to the very registers that the MFMA `a` wrote.
bool chains(const Issued& a, const Issued& b) {
  return overlap(a.all[0], b.all[3]) && a.all[0].index == b.all[3].index &&
         a.all[0].count == b.all[3].count;
}

// `chained` says that an MFMA between the two wrote all that `b` adds to.
int after_mfma(const Issued& a, const Issued& b, bool chained, const WaitStates& rules) {
  const isa::Operand &result = a.all[0], &addend = a.all[3];
  if (!overlap(result, b.all) && !overlap(addend, b.writes)) return 0;
  const bool xdl = !a.name().ends_with("_f32");
  const bool eight_bit =
      a.name().ends_with("f8f6f4") && std::max(a.all[1].count, a.all[2].count) == 8;
  const int passes =
      (result.count == 16 ? 8 : 4) * (rules.one_matrix_unit || eight_bit || !xdl ? 2 : 1);
  const int latency = rules.until_written(passes, xdl);
  if (!b.mfma) return overlap(result, b.all) ? latency : xdl ? passes - 1 : 0;
  if (overlap(result, b.all.subspan(1, 2)) || overlap(result, b.all.subspan(4))) return latency;
  if (chained || !overlap(result, b.all[3])) return 0;
  const bool same_kind =
      a.name() == b.name() && a.all[1].count == b.all[1].count && a.all[2].count == b.all[2].count;
  if (chains(a, b) && (same_kind || rules.one_matrix_unit)) return 0;
  return same_kind && !xdl ? passes : passes + rules.sum;
}

// Of a register that the vector instruction `a` writes.
int after_valu(const Issued& a, const isa::Operand& reg, const Issued& b, const WaitStates& rules) {
  const bool read = overlap(reg, b.reads);
  if (reg.kind == isa::OperandKind::Sgpr) {
    if (reg.index == isa::kVcc && b.is({"v_div_fmas"})) return 4;
    if (!read) return 0;
    if (b.is({"v_readlane", "v_writelane"}) && overlap(reg, b.all.back())) return 4;
    return b.vmem ? 5 : b.valu && !b.mfma ? rules.early_access : 0;
  }
  if (!overlap(reg, b.all)) return 0;
  // Only the same dot product takes the sum of one without delay.
  if (a.is({"v_dot"}) && !b.mfma)
    return a.name() != b.name() || overlap(reg, b.all.subspan(1, 2)) ? 3 : 0;
  return read && (b.mfma || b.mentions({"_dpp", "v_permlane"})) ? 2 : 0;
}

int after_other(const Issued& a, const Issued& b, const WaitStates& rules) {
  int states = 0;
  if (a.valu)
    for (const isa::Operand& reg : a.writes)
      states = std::max(states, after_valu(a, reg, b, rules));
  // A store of more than 64 bits is still reading its data.
  if (a.vmem && b.valu)
    for (const isa::Operand& data : a.reads)
      if (data.count > 2 && data.kind != isa::OperandKind::Sgpr && overlap(data, b.writes))
        states = std::max(states, rules.early_access);
  return states;
}

// Whether gfx1100 waits here until the vector ALU has written all its results.
bool drains_valu(const Issued& step) {
  if (step.name() != "s_waitcnt_depctr") return step.memory;
  return step.all.empty() ? step.instruction->value("depctr_va_vdst", 1) == 0
                          : (step.all[0].integer & kPendingResults) == 0;
}

bool reads_vgpr(const Issued& step, const isa::Operand& reg) {
  const auto& paired = step.instruction->paired;
  return overlap(reg, step.reads) || (!paired.empty() && overlap(reg, Issued(paired[0]).reads));
}

// A path back from an instruction.
struct Walk {
  size_t at;       // what it met last
  int passed = 0;  // wait states, or vector instructions where the hardware interlocks
  int transcendentals = 0;
  bool chained = false;
  auto operator<=>(const Walk&) const = default;
};

class Search {
 public:
  Search(std::span<const isa::Instruction> code, const Branches& branches, const Target& target)
      : code_(code.begin(), code.end()),
        branches_(branches),
        rules_(target.isa->wait_states),
        missing_(code.size()) {}

  std::vector<int> run() && {
    for (size_t i = 0; i < code_.size(); ++i)
      if (code_[i].valu || (rules_ && code_[i].memory)) missing_[i] = missing_before(i);
    return std::move(missing_);
  }

 private:
  int missing_before(size_t index) const {
    int most = 0;
    std::set<Walk> seen;
    std::vector<Walk> paths = {{index}};
    while (!paths.empty()) {
      Walk path = paths.back();
      paths.pop_back();
      do {
        for (auto [from, end] = branches_.equal_range(path.at); from != end; ++from)
          if (Walk taken = path;
              extend(from->second, index, taken, most) && seen.insert(taken).second)
            paths.push_back(taken);
      } while (path.at > 0 && !code_[path.at - 1].is({"s_branch", "s_setpc", "s_endpgm"}) &&
               extend(path.at - 1, index, path, most));
    }
    return most;
  }

  // Extends the path by one instruction, and says whether anything before that can matter.
  bool extend(size_t earlier, size_t later, Walk& path, int& most) const {
    const Issued &a = code_[earlier], &b = code_[later];
    path.at = earlier;
    if (a.name().empty()) return true;
    if (rules_) {
      if (a.mfma) {
        most = std::max(most, after_mfma(a, b, path.chained, *rules_) - path.passed);
        path.chained = path.chained || (b.mfma && chains(a, b));
      } else if (path.passed < kShortWait) {
        most = std::max(most, after_other(a, b, *rules_) - path.passed);
      }
      path.passed += 1 + missing_[earlier];
      if (a.name() == "s_nop") path.passed += static_cast<int>(a.all[0].integer);
      return path.passed < kLongestWait;
    }
    if (a.is({"v_exp", "v_log", "v_rcp", "v_rsq", "v_sqrt", "v_sin", "v_cos"})) {
      if (reads_vgpr(b, a.all[0])) most = 1;
      ++path.transcendentals;
    }
    path.passed += a.is({"v_"}) ? 1 : 0;
    return path.passed < kVectorDistance && path.transcendentals < kTranscendentalDistance &&
           missing_[earlier] == 0 && !drains_valu(a);
  }

  std::vector<Issued> code_;
  const Branches& branches_;
  const std::optional<WaitStates>& rules_;
  std::vector<int> missing_;
};

}  // namespace

std::vector<int> missing_wait_states(std::span<const isa::Instruction> code,
                                     const Branches& branches, const Target& target) {
  return Search(code, branches, target).run();
}

}  // namespace rocke
