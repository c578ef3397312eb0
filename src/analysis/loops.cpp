#include "analysis/loops.h"

#include <algorithm>
#include <utility>

#include "support/numbers.h"

namespace rocke::analysis {
namespace {

using Edges = std::vector<std::vector<uint32_t>>;

Edges find_successors(std::span<const isa::Instruction> code) {
  Edges successors(code.size());
  for (uint32_t i = 0; i < code.size(); ++i) {
    const std::string& name = code[i].mnemonic;
    const bool jumps = name == "s_branch";
    if (jumps || name.starts_with("s_cbranch_")) {
      const uint64_t address =
          code[i].address + code[i].size + 4 * sign_extend(code[i].words[0], 16);
      const auto target = std::ranges::lower_bound(code, address, {}, &isa::Instruction::address);
      if (target != code.end() && target->address == address)
        successors[i].push_back(static_cast<uint32_t>(target - code.begin()));
    }
    const bool stops = jumps || name.starts_with("s_endpgm") || name == "s_setpc_b64";
    if (!stops && i + 1 < code.size()) successors[i].push_back(i + 1);
  }
  return successors;
}

// Times of entry and exit in a depth-first walk; zero for an instruction that it never reaches.
struct Walk {
  std::vector<uint32_t> entered, left;
  Edges predecessors;

  bool leads_to(uint32_t ancestor, uint32_t i) const {
    return entered[ancestor] <= entered[i] && left[i] <= left[ancestor];
  }
};

Walk walk_from(uint32_t entry, const Edges& successors) {
  const size_t count = successors.size();
  Walk walk{std::vector<uint32_t>(count), std::vector<uint32_t>(count), Edges(count)};
  uint32_t clock = 0;
  walk.entered[entry] = ++clock;
  std::vector<std::pair<uint32_t, size_t>> stack = {{entry, 0}};
  while (!stack.empty()) {
    const auto [from, edge] = stack.back();
    if (edge == successors[from].size()) {
      walk.left[from] = ++clock;
      stack.pop_back();
      continue;
    }
    ++stack.back().second;
    const uint32_t to = successors[from][edge];
    walk.predecessors[to].push_back(from);
    if (walk.entered[to] != 0) continue;
    walk.entered[to] = ++clock;
    stack.emplace_back(to, 0);
  }
  return walk;
}

// All that comes after `head` and leads back to it.
std::vector<uint32_t> find_body(uint32_t head, const Walk& walk) {
  std::vector<uint32_t> body = {head};
  std::vector<bool> inside(walk.entered.size());
  inside[head] = true;
  for (size_t i = 0; i < body.size(); ++i) {
    for (const uint32_t from : walk.predecessors[body[i]]) {
      if (inside[from] || !walk.leads_to(head, from)) continue;
      inside[from] = true;
      body.push_back(from);
    }
  }
  std::ranges::sort(body);
  return body;
}

}  // namespace

ControlFlow find_loops(std::span<const isa::Instruction> code, uint32_t entry) {
  ControlFlow flow{std::vector<bool>(code.size()), {}};
  if (entry >= code.size()) return flow;
  const Walk walk = walk_from(entry, find_successors(code));
  for (uint32_t i = 0; i < code.size(); ++i) {
    flow.reached[i] = walk.entered[i] != 0;
    const auto goes_back = [&](uint32_t from) { return walk.leads_to(i, from); };
    if (std::ranges::any_of(walk.predecessors[i], goes_back))
      flow.loops.push_back({i, find_body(i, walk), {}});
  }
  std::ranges::stable_sort(flow.loops, {}, [](const Loop& loop) { return loop.body.size(); });
  std::vector<bool> owned(code.size());
  for (Loop& loop : flow.loops) {
    for (const uint32_t i : loop.body) {
      if (!owned[i]) loop.own.push_back(i);
      owned[i] = true;
    }
  }
  return flow;
}

std::string_view kind_of(const isa::Instruction& instruction) {
  // The first prefix that matches decides.
  static constexpr std::pair<std::string_view, std::string_view> kPrefixes[] = {
      {"v_mfma", "mfma"},
      {"v_smfmac", "mfma"},
      {"v_wmma", "wmma"},
      {"v_swmmac", "wmma"},
      {"v_", "valu"},
      {"ds_read", "ds_read"},
      {"ds_load", "ds_read"},
      {"ds_write", "ds_write"},
      {"ds_store", "ds_write"},
      {"ds_", "ds_other"},
      {"buffer_load", "buffer_load"},
      {"buffer_store", "buffer_store"},
      {"buffer_atomic", "atomic"},
      {"global_load_lds", "global_load_lds"},
      {"global_load", "global_load"},
      {"global_store", "global_store"},
      {"global_atomic", "atomic"},
      {"flat_load", "global_load"},
      {"flat_store", "global_store"},
      {"flat_atomic", "atomic"},
      {"scratch_load", "scratch_load"},
      {"scratch_store", "scratch_store"},
      {"s_load", "smem"},
      {"s_buffer_load", "smem"},
      {"s_barrier", "s_barrier"},
      {"s_wait_alu", "s_wait_alu"},
      {"s_waitcnt_depctr", "s_wait_alu"},
      {"s_wait", "s_waitcnt"},
      {"s_branch", "branch"},
      {"s_cbranch", "branch"},
      {"s_nop", "s_nop"},
      {"s_setprio", "hint"},
      {"s_delay_alu", "hint"},
      {"s_clause", "hint"},
      {"s_endpgm", "other"},
      {"s_", "salu"},
  };
  const std::string& name = instruction.mnemonic;
  if (name.starts_with("buffer_load") && instruction.has("lds")) return "buffer_load_lds";
  // The two halves of a split barrier are one barrier.
  if (name.starts_with("s_barrier_signal")) return "other";
  for (const auto& [prefix, kind] : kPrefixes)
    if (name.starts_with(prefix)) return kind;
  return "other";
}

}  // namespace rocke::analysis
