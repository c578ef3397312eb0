// A list scheduler that follows one wave's clock. A product issues as soon as the matrix unit is
// free, and everything else fills the slots in between, the longest chain first.
#include <algorithm>
#include <numeric>

#include "machine/dual_issue.h"
#include "machine/passes.h"
#include "machine/passes/dependences.h"

namespace rocke::machine {
namespace {

using Kind = Instruction::Kind;
using Counts = std::array<int, 3>;  // by File
constexpr size_t kUnits = static_cast<size_t>(Unit::Control) + 1;
constexpr size_t kFlights = 11;  // wide accesses of one wave that the cache and its queue hold
constexpr int kCandidates = 6;   // of each unit, at each step
constexpr int kPartners = 24;    // that are looked at for the other half of a pair

size_t index_of(auto value) { return static_cast<size_t>(value); }

// Steps back over an instruction, keeping count of what is live.
void step_back(const Instruction& instruction, const Cells& cells, Bits& live, Counts& counts) {
  cells.each_written(instruction, [&](size_t cell) {
    counts[index_of(cells.file(cell))] -= live[cell];
    live.reset(cell);
  });
  cells.each_read(instruction, [&](size_t cell) {
    counts[index_of(cells.file(cell))] += !live[cell];
    live.set(cell);
  });
}

// The registers that would be live before each instruction, if those not yet placed followed in
// their written order. Moving one up changes that for those it passes, so it is known at once
// whether the rest can still be placed within the limits.
class Pressure {
 public:
  Pressure(const Dependences& graph, std::span<const Counts> written, Counts limits)
      : graph_(graph), limits_(limits) {
    for (size_t file = 0; file < 3; ++file)
      for (const Counts& counts : written)
        live_[file].push_back(static_cast<int16_t>(counts[file]));
    for (const Dependences::Value& value : graph.values)
      unread_.push_back(static_cast<int>(value.readers.size()) + value.outlives);
  }

  // Whether `node` may come before `first`, the first one not yet placed.
  bool allows(int node, int first) const {
    if (node - first > kReach) return false;
    Counts growth{};
    for (const int value : graph_.nodes[node].writes) ++growth[file_of(value)];
    for (const int value : graph_.nodes[node].reads) growth[file_of(value)] -= unread_[value] == 1;
    for (size_t file = 0; file < 3 && node > first; ++file) {
      if (growth[file] <= 0) continue;
      int16_t peak = 0;
      for (int i = first; i <= node; ++i) peak = std::max(peak, live_[file][i]);
      if (peak + growth[file] > limits_[file]) return false;
    }
    return true;
  }

  void place(int node, int first) {
    Counts growth{};
    for (const int value : graph_.nodes[node].writes) growth[file_of(value)] += unread_[value] > 0;
    for (const int value : graph_.nodes[node].reads) {
      if (--unread_[value] > 0) continue;
      --growth[file_of(value)];
      add(file_of(value), node + 1, graph_.values[value].readers.back(), -1);
    }
    for (size_t file = 0; file < 3; ++file)
      if (growth[file] != 0) add(file, first, node, growth[file]);
  }

 private:
  size_t file_of(int value) const { return index_of(graph_.values[value].file); }

  void add(size_t file, int first, int last, int change) {
    for (int i = first; i <= last; ++i)
      live_[file][i] = static_cast<int16_t>(live_[file][i] + change);
  }

  const Dependences& graph_;
  Counts limits_;
  std::array<std::vector<int16_t>, 3> live_;
  std::vector<int> unread_;
};

class Scheduler {
 public:
  Scheduler(const Kernel& kernel, std::span<const Instruction> code, Dependences& graph,
            Pressure& pressure, std::span<const Operand> pattern, Parities* parities)
      : code_(code),
        graph_(graph),
        nodes_(graph.nodes),
        pressure_(pressure),
        pattern_(pattern),
        parities_(parities),
        slot_(slot_cycles(kernel)),
        earliest_(code.size()),
        position_(code.size(), -1),
        ending_(code.size()) {
    for (int node = static_cast<int>(code.size()); node-- > 0;) {
      ++left_[index_of(nodes_[node].unit)];
      if (nodes_[node].predecessors == 0) make_ready(node);
      ending_[node] =
          is_synchronization(code[node]) &&
          std::ranges::all_of(nodes_[node].successors, [&](auto edge) { return ending_[edge.to]; });
    }
  }

  Code run() {
    order_.reserve(code_.size());
    while (order_.size() < code_.size()) {
      const int node = pattern_.empty() ? choose() : follow_pattern();
      const int start = place(node);
      if (parities_ != nullptr && pattern_.empty()) add_partner(node, start);
    }
    return std::move(order_);
  }

 private:
  struct Choice {
    int node = -1, start = INT32_MAX, height = 0;

    void consider(const Choice& other) {
      if (std::tuple(other.start, -other.height, other.node) < std::tuple(start, -height, node))
        *this = other;
    }
  };

  void make_ready(int node) {
    auto& queue = ready_[index_of(nodes_[node].unit)];
    const std::pair entry(-nodes_[node].height, node);
    queue.insert(std::ranges::lower_bound(queue, entry), entry);
  }

  Choice timed(int node) const {
    const Dependences::Node& about = nodes_[node];
    int start = std::max({now_, earliest_[node], free_[index_of(about.unit)]});
    if (about.timing.vector > 0) start = std::max(start, vector_free_);
    // A read with time to spare leaves gaps for the other waves, and for loads into LDS.
    if (about.unit == Unit::Lds && !about.writes.empty() &&
        about.height + 2 * about.timing.busy < horizon_)
      start = std::max(start, free_[index_of(Unit::Lds)] + about.timing.busy);
    if (about.unit == Unit::Memory && flights_.size() >= kFlights)
      start = std::max(start, flights_[flights_.size() - kFlights]);
    return {node, start, about.height};
  }

  Choice best_of(Unit unit) const {
    Choice best;
    const auto& queue = ready_[index_of(unit)];
    for (size_t i = 0; i < std::min<size_t>(queue.size(), kCandidates) && best.start > now_; ++i) {
      const Choice choice = timed(queue[i].second);
      // A wait that nothing here follows goes as late as products can still hide it.
      if (ending_[choice.node] && left_[index_of(Unit::Matrix)] > 2) continue;
      if (choice.start < best.start && pressure_.allows(choice.node, first_)) best = choice;
    }
    if (nodes_[first_].unit == unit && !ending_[first_]) best.consider(timed(first_));
    return best;
  }

  // Whether a wait for a load will come before it, and take a slot.
  bool needs_wait(int node) const {
    return std::ranges::any_of(nodes_[node].reads, [&](int value) {
      const int writer = graph_.values[value].writer;
      return writer >= 0 && is_load(writer) &&
             position_[writer] >= awaited_[index_of(nodes_[writer].unit)];
    });
  }

  bool is_load(int node) const {
    return nodes_[node].unit == Unit::Lds || nodes_[node].unit == Unit::Memory;
  }

  // Other waves can make a wait for LDS last far longer than this clock knows.
  bool might_hold_up_a_load(const Choice& product) const {
    const Choice load = best_of(Unit::Memory);
    return load.node >= 0 && code_[load.node].form->to_lds && load.height > product.height &&
           needs_wait(product.node);
  }

  int choose() {
    const Choice product = best_of(Unit::Matrix);
    horizon_ = product.height;
    Choice other;
    for (size_t unit = 0; unit < kUnits; ++unit)
      if (unit != index_of(Unit::Matrix)) other.consider(best_of(static_cast<Unit>(unit)));
    if (product.node < 0) return other.node < 0 ? first_ : other.node;
    if (other.node < 0) return product.node;
    if (might_hold_up_a_load(product)) return other.node;
    if (other.start > product.start) return product.node;
    const int slots = needs_wait(other.node) + needs_wait(product.node);
    const bool fits =
        other.start + nodes_[other.node].timing.issue + slots * slot_ <= product.start;
    const bool leads = other.start == after_product_;
    const bool urgent =
        other.height > product.height && (slot_ == 1 || nodes_[other.node].timing.busy == 0);
    return fits || leads || urgent ? other.node : product.node;
  }

  // The author's order holds wherever dependences allow it, whatever it costs.
  int follow_pattern() {
    for (size_t tried = 0; tried <= pattern_.size(); ++tried) {
      const Operand& group = pattern_[group_];
      if (taken_ < group.value && left_[group.id] > 0) {
        if (const auto& queue = ready_[group.id]; !queue.empty()) {
          ++taken_;
          return std::ranges::min(queue, {}, &std::pair<int, int>::second).second;
        }
        for (size_t unit = 0; unit < kUnits; ++unit)
          if (!ready_[unit].empty() &&
              std::ranges::count(pattern_, static_cast<int>(unit), &Operand::id) == 0)
            return ready_[unit].front().second;
      }
      group_ = (group_ + 1) % pattern_.size();
      taken_ = 0;
    }
    return choose();
  }

  // Gives the instruction just placed a second half, from those that could have taken its turn.
  void add_partner(int node, int start) {
    const Halves own(code_[node]);
    const auto& queue = ready_[index_of(Unit::Vector)];
    for (size_t i = 0; own && i < std::min<size_t>(queue.size(), kPartners); ++i) {
      const int other = queue[i].second;
      if (earliest_[other] > start || needs_wait(other)) continue;
      const Halves theirs(code_[other]);
      if (!theirs) continue;
      // X comes first, so that the allocator gives no source of Y to X's result.
      const bool swapped = !own.ways[0].may_be_x();
      if (swapped && std::ranges::count(nodes_[node].successors, other, &Dependences::Edge::to) > 0)
        continue;
      if (!pressure_.allows(other, first_) || !parities_->pair(own, theirs)) continue;
      now_ = vector_free_ = start;
      place(other);
      if (swapped) std::swap(order_.end()[-2], order_.back());
      order_.end()[-2].paired = true;
      return;
    }
  }

  // Gives the cycle at which it issues.
  int place(int node) {
    const Dependences::Node& about = nodes_[node];
    if (needs_wait(node)) now_ += slot_;
    for (const int value : about.reads)
      if (const int writer = graph_.values[value].writer; writer >= 0) {
        int& awaited = awaited_[index_of(nodes_[writer].unit)];
        awaited = std::max(awaited, position_[writer] + 1);
      }
    const int start = timed(node).start;
    now_ = start + about.timing.issue;
    free_[index_of(about.unit)] = start + about.timing.busy;
    if (about.timing.vector > 0) vector_free_ = start + about.timing.vector;
    if (about.unit == Unit::Matrix) after_product_ = now_;
    if (about.unit == Unit::Memory && about.timing.busy > 4 * slot_)
      flights_.push_back(start + about.timing.latency);

    pressure_.place(node, first_);
    position_[node] = static_cast<int>(order_.size());
    order_.push_back(code_[node]);
    --left_[index_of(about.unit)];
    auto& queue = ready_[index_of(about.unit)];
    queue.erase(std::ranges::lower_bound(queue, std::pair(-about.height, node)));
    for (const auto& [to, latency] : about.successors) {
      earliest_[to] = std::max(earliest_[to], start + latency);
      if (--nodes_[to].predecessors == 0) make_ready(to);
    }
    while (first_ < std::ssize(code_) && position_[first_] >= 0) ++first_;
    return start;
  }

  std::span<const Instruction> code_;
  const Dependences& graph_;
  std::vector<Dependences::Node>& nodes_;
  Pressure& pressure_;
  std::span<const Operand> pattern_;
  size_t group_ = 0;
  int taken_ = 0;
  Parities* parities_;  // if it plans pairs
  const int slot_;
  int now_ = 0, vector_free_ = 0, after_product_ = -1;
  int horizon_ = 0;           // the height of the next product
  std::vector<int> flights_;  // when each wide access to global memory ends
  int first_ = 0;             // not yet placed
  std::array<int, kUnits> free_{}, left_{}, awaited_{};
  std::array<std::vector<std::pair<int, int>>, kUnits> ready_;  // minus the height, and the node
  std::vector<int> earliest_, position_;
  std::vector<bool> ending_;
  Code order_;
};

// Whether the code ends by starting a wave's turn at the matrix unit, which another wave waits for.
bool raises_priority(std::span<const Instruction> code) {
  while (!code.empty() && code.back().kind == Kind::Fence) code = code.first(code.size() - 1);
  return !code.empty() && code.back().is("s_setprio") && code.back().slots[0].value > 0;
}

// What is live before each instruction.
std::vector<Counts> count_live(const Kernel& kernel, const Liveness& liveness) {
  std::vector<Counts> before(kernel.code.size());
  for (size_t at = 0; at < liveness.blocks.size(); ++at) {
    Bits live = liveness.out[at];
    Counts counts{};
    live.each([&](size_t cell) { ++counts[index_of(liveness.cells.file(cell))]; });
    for (size_t i = liveness.blocks[at].end; i-- > liveness.blocks[at].begin;) {
      step_back(kernel.code[i], liveness.cells, live, counts);
      before[i] = counts;
    }
  }
  return before;
}

Counts peak_of(std::span<const Counts> live) {
  Counts peak{};
  for (const Counts& counts : live)
    for (size_t file = 0; file < 3; ++file) peak[file] = std::max(peak[file], counts[file]);
  return peak;
}

// Using more registers than the written order does is free until it costs a wave of occupancy.
Counts limits_for(const Kernel& kernel, std::span<const Counts> written, int spare) {
  const Counts peak = peak_of(written);
  const int agprs = peak[index_of(File::Agpr)];
  const int allowance = kernel.vector_allowance(peak[index_of(File::Vgpr)] + agprs + 2);
  return {std::min(kernel.budget(File::Vgpr), allowance - agprs) - 4 - spare, agprs,
          kernel.budget(File::Sgpr) - 12 - spare};
}

}  // namespace

int vector_pressure(const Kernel& kernel) {
  const Counts peak = peak_of(count_live(kernel, Liveness(kernel)));
  return peak[index_of(File::Vgpr)] + peak[index_of(File::Agpr)];
}

void schedule(Kernel& kernel, int spare, bool pairs) {
  const Liveness liveness(kernel);
  const Cells& cells = liveness.cells;
  Code& code = kernel.code;
  const std::vector<Counts> written = count_live(kernel, liveness);
  const Counts limits = limits_for(kernel, written, spare);

  std::vector<int> current(cells.size(), -1);
  std::optional<Parities> parities;
  if (pairs) parities.emplace(kernel);
  // Inner loops have the first say in the parities.
  std::vector<size_t> order(liveness.blocks.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](size_t at) { return -liveness.blocks[at].depth; });
  for (const size_t at : order) {
    const Block& block = liveness.blocks[at];
    Bits live = liveness.out[at];
    for (size_t end = block.end; end > block.begin;) {
      size_t begin = end;
      while (begin > block.begin && !is_boundary(code[begin - 1])) --begin;
      if (end - begin > 2) {
        const std::span region = std::span(code).subspan(begin, end - begin);
        const bool manual = begin > 0 && code[begin - 1].kind == Kind::Interleave;
        Dependences graph(kernel, region, cells, live, current);
        graph.measure_heights(!raises_priority(std::span(code).first(begin)));
        Pressure pressure(graph, std::span(written).subspan(begin, end - begin), limits);
        const std::span<const Operand> pattern =
            manual ? code[begin - 1].operands() : std::span<Operand>();
        std::ranges::copy(
            Scheduler(kernel, region, graph, pressure, pattern, parities ? &*parities : nullptr)
                .run(),
            region.begin());
      }
      if (begin > block.begin) --begin;
      while (end > begin) cells.step_back(code[--end], live);
    }
  }
  if (parities) parities->store(kernel);
}

}  // namespace rocke::machine
