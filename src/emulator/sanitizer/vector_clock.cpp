#include "emulator/sanitizer/vector_clock.h"

#include <algorithm>
#include <array>

namespace rocke::emu {

// The digits of a workgroup's number, lowest first, lead from the root to its node.
struct VectorClock::Node {
  static constexpr uint32_t kBase = 4;
  Times times;
  std::array<Tree, kBase> children;
  bool operator==(const Node&) const = default;
};

void join_times(Times& times, const Times& other) {
  times.resize(std::max(times.size(), other.size()));
  for (size_t i = 0; i < other.size(); ++i) times[i] = std::max(times[i], other[i]);
}

VectorClock::VectorClock(uint32_t workgroup, Times times) {
  if (std::ranges::all_of(times, [](uint32_t time) { return time == 0; })) return;
  auto node = std::make_shared<Node>();
  root_ = node;
  for (; workgroup != 0; workgroup /= Node::kBase) {
    auto child = std::make_shared<Node>();
    node->children[workgroup % Node::kBase] = child;
    node = std::move(child);
  }
  node->times = std::move(times);
}

uint32_t VectorClock::at(uint32_t workgroup, uint32_t stream) const {
  const Node* node = root_.get();
  for (; node && workgroup != 0; workgroup /= Node::kBase)
    node = node->children[workgroup % Node::kBase].get();
  return node && stream < node->times.size() ? node->times[stream] : 0;
}

void VectorClock::join(const VectorClock& other) {
  if (other.root_ && other.root_ != root_) root_ = joined(root_, other.root_);
}

VectorClock::Tree VectorClock::joined(const Tree& a, const Tree& b) {
  if (!a || !b || a == b) return a ? a : b;
  Node both{a->times, {}};
  join_times(both.times, b->times);
  for (uint32_t i = 0; i < Node::kBase; ++i)
    both.children[i] = joined(a->children[i], b->children[i]);
  if (both == *b) return b;
  return both == *a ? a : std::make_shared<const Node>(std::move(both));
}

}  // namespace rocke::emu
