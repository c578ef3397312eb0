#include "lang/context.h"

#include "support/error.h"

namespace rocke::lang {

void Accesses::add(const Accesses& other) {
  read.insert(other.read.begin(), other.read.end());
  written.insert(other.written.begin(), other.written.end());
}

Context::Context(const Program& program, const Target* target, Lessons& lessons)
    : program(program), lessons(lessons), builder(program.name, target) {
  if (!target) return;
  const int threads = lessons.waves[0] * std::max(lessons.waves[1], 1) * target->wave_size;
  builder.definition().block_size = lessons.specialized ? lessons.specialized->block_size : threads;
  builder.definition().min_waves = lessons.min_waves;
  team_.emplace(builder, threads);
}

const Target& Context::target() const {
  if (!builder.target())
    fail("an epilogue works on one element: it has no target, threads, tiles or tensors.");
  return *builder.target();
}

const tile::Team& Context::team() {
  target();
  return *team_;
}

void Context::at(const Node& next) {
  constexpr int64_t kMostSteps = 1 << 19;
  constexpr size_t kMostValues = 1 << 19;
  node = &next;
  if (++steps > kMostSteps || builder.definition().types.size() > kMostValues)
    fail("the kernel is too large: building it may take {} steps and make {} values. Unroll less.",
         kMostSteps, kMostValues);
  builder.set_location(*frame->file, next.line);
}

Key Context::next_key() { return {node, occurrences_[{node, producing}]++, producing}; }

void Context::before_access(size_t memory, bool writes) {
  if (pending.written.contains(memory) || (writes && pending.read.contains(memory)))
    barrier(memory < Accesses::kFirstBuffer);
  for (Accesses* accesses : {&pending, &seen})
    (writes ? accesses->written : accesses->read).insert(memory);
}

void Context::barrier(bool global) {
  if (producing) return;
  // Only AMD has a cheaper barrier, which leaves global memory unordered.
  if (global && target().has(Feature::Amdgpu))
    builder.op(Opcode::Sync);
  else
    team().sync();
  for (std::set<size_t>* memories : {&pending.read, &pending.written})
    memories->erase(memories->lower_bound(global ? 0 : Accesses::kFirstBuffer), memories->end());
}

void Context::transfer(Transfer::Kind kind, const Object& tile) {
  const auto* block = tile.as<Block>();
  if (block && !producing && !controls.empty())
    transfers.push_back({kind, block->held.layout(), controls, *frame->file, node->line});
}

Value Context::withheld(ir::Type type) {
  if (!type.is_data()) fail("a pointer cannot change in a specialized pipeline's loop.");
  const Value start =
      builder.op(Opcode::LdsAddress, {}, {0}, ir::Type::pointer(DType::I8, ir::Space::Lds));
  const Value byte = builder.op(Opcode::Load, {start}, {kWithheldOffset, 1}, DType::I8);
  return ir::splat(convert(byte, type.element), type.count);
}

ir::Carried Context::ring() const {
  return specialized && !stage ? specialized->carried() : ir::Carried();
}

Value Context::parameter(std::string name, ir::Type type, Passed what) {
  passed.push_back(std::move(what));
  return parameters.emplace_back(builder.parameter(std::move(name), type));
}

}  // namespace rocke::lang
