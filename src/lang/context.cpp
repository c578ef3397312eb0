#include "lang/context.h"

#include <algorithm>

#include "lang/survey.h"
#include "support/error.h"

namespace rocke::lang {

Context::Context(const Program& program, const Target* target, Inferences& inferences)
    : program(program),
      inferences(inferences),
      builder(program.name, target),
      names_threads(lang::names_threads(program)) {
  if (!target) return;
  const int threads = thread_count();
  builder.definition().block_size =
      inferences.specialized ? inferences.specialized->block_size : threads;
  builder.definition().min_waves = inferences.min_waves;
  // In PTX it takes the whole wave, so it cannot wait for its first use.
  wave_ = team_.emplace(builder, threads).wave();
  own_values.insert(wave_.id);
}

// Lists may hold each other, in a ring or in a chain too long to free by recursion.
Context::~Context() {
  for (const Object& list : lists) list.as<Tuple>()->items.clear();
}

int Context::thread_count() const {
  return inferences.waves[0] * std::max(inferences.waves[1], 1) * target().wave_size;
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

std::string Context::here() const { return format("{}:{}", *frame->file, node->line); }

Key Context::next_key(std::string_view part) {
  return {node, occurrences_[{node, producing, part}]++, producing, std::string(part)};
}

MemoryAccess& Context::note(MemoryAccess access) {
  if (producing || !noting) return unnoted_ = std::move(access);
  if (in_windows) access.timing = timing;
  if (guard) access.guard = guard.id;
  return accesses[builder.op(Opcode::Opaque, {builder.integer(0)}).id] = std::move(access);
}

const MemoryAccess* Context::marked_by(const ir::Op& op) const {
  const auto found = op.code == Opcode::Opaque ? accesses.find(op.results[0]) : accesses.end();
  return found == accesses.end() ? nullptr : &found->second;
}

size_t Context::memory_of(size_t object) const {
  if (object >= tensors.size()) return object;
  const std::optional<Overlap>& overlap = tensors[object].form.overlap;
  return overlap ? memory_of(overlap->port) : object;
}

size_t Context::view_of(size_t object) const {
  if (object >= tensors.size()) return object;
  const std::optional<Overlap>& overlap = tensors[object].form.overlap;
  return overlap && overlap->same_view ? overlap->port : object;
}

bool Context::is_written(size_t object) const {
  for (size_t i = 0; i < tensors.size(); ++i)
    if (memory_of(i) == memory_of(object) && tensors[i].written) return true;
  return object >= MemoryAccess::kFirstBuffer;
}

const std::string& Context::name_of(size_t tensor) const {
  return program.declared[tensors[tensor].declared].name;
}

ir::Op Context::barrier_op(bool global) const {
  // The waves that copy for a specialized pipeline take no part.
  if (inferences.specialized) return {Opcode::SyncSome, {}, {1, thread_count()}};
  // Only AMD has a cheaper barrier, which leaves global memory unordered.
  return {global && target().has(Feature::Amdgpu) ? Opcode::Sync : Opcode::SyncLds};
}

void Context::barrier(bool global) {
  const ir::Op op = barrier_op(global);
  if (!producing) builder.op(op.code, {}, op.attributes);
}

void Context::fence() {
  if (producing) return;
  fenced_ = true;
  note({AccessKind::Fence});
  builder.op(Opcode::Fence);
}

void Context::transfer(AccessKind kind, const Object& tile, std::vector<ir::ValueId> place) {
  const auto* block = tile.as<Block>();
  if (!block || producing) return;
  ++collectives;
  if (!controls.empty() || !place.empty())
    transfers.push_back({kind, block->held.layout(), controls, std::move(place), here()});
}

bool Context::is_by_hand(const ir::KernelDef& kernel, const ir::Op& op) const {
  return op.location.line != 0 &&
         by_hand.contains({kernel.files[op.location.file], op.location.line});
}

Value Context::withheld(ir::Type type) {
  if (!type.is_data()) fail("a pointer cannot change in a specialized pipeline's loop.");
  const Value start =
      builder.op(Opcode::LdsAddress, {}, {0}, ir::Type::pointer(DType::I8, ir::Space::Lds));
  const Value byte = builder.op(Opcode::Load, {start}, {kWithheldOffset, 1}, DType::I8);
  return ir::splat(convert(byte, type.element), type.count);
}

ir::Carried Context::with_ring(const ir::Carried& carried) const {
  return specialized && !stage ? tile::operator+(carried, specialized->carried()) : carried;
}

Value Context::parameter(Signature::Parameter parameter) {
  return parameters.emplace_back(signature.declare(builder, std::move(parameter)));
}

Value Context::address_of(size_t tensor) const {
  const std::vector<Signature::Parameter>& all = signature.parameters();
  return parameters.at(std::ranges::find(all, name_of(tensor), &Signature::Parameter::argument) -
                       all.begin());
}

}  // namespace rocke::lang
