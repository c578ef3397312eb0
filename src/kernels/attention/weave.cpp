#include "kernels/attention/weave.h"

#include <algorithm>

namespace rocke::attention {

void Weave::build(const std::vector<std::function<void()>>& products) {
  const int last = static_cast<int>(products.size());
  for (Strand& strand : strands_) {
    int due = last;
    for (auto task = strand.rbegin(); task != strand.rend(); ++task)
      task->due = due = std::min(due, task->due);
  }
  for (int gap = 0; gap <= last; ++gap) {
    std::vector<size_t> taken(strands_.size());
    const int all = gap == 0 ? 0 : slots_;
    const auto vector = [](const Task& task) { return task.vector < 0 ? task.slots : task.vector; };
    for (int room = all, vector_room = all;;) {
      const Task* next = nullptr;
      size_t from = 0;
      for (size_t i = 0; i < strands_.size(); ++i) {
        if (taken[i] == strands_[i].size()) continue;
        const Task& task = strands_[i][taken[i]];
        const bool fits = std::min(task.slots, slots_) <= room && vector(task) <= vector_room;
        if (task.due > gap && (task.ready > gap || !fits)) continue;
        if (next && next->due <= task.due) continue;
        next = &task;
        from = i;
      }
      if (!next) break;
      room -= next->slots;
      vector_room -= vector(*next);
      ++taken[from];
    }
    for (size_t i = 0; i < strands_.size(); ++i) {
      if (taken[i] == 0) continue;
      for (; taken[i] > 0; --taken[i], strands_[i].pop_front()) strands_[i].front().build();
      team_.fence_schedule();
    }
    if (gap < last) products[gap]();
    team_.fence_schedule();
  }
}

ir::Value here(ir::Value word) {
  word.builder->op(ir::Opcode::Keep, {bitcast(word, DType::I32)});
  return word;
}

ir::Value uniform_here(ir::Value words) { return ir::pinned(words, ir::opcode("opaque_uniform")); }

}  // namespace rocke::attention
