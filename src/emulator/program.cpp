#include "emulator/program.h"

#include <algorithm>
#include <cstring>

#include "emulator/control_flow.h"
#include "emulator/isa/binder.h"
#include "emulator/sanitizer/undefined.h"
#include "support/text.h"

namespace rocke::emu {
namespace {

constexpr size_t kRsrc3 = 44, kRsrc1 = 48, kRsrc2 = 52, kProperties = 56;

uint32_t field(const KernelMetadata& kernel, size_t offset, unsigned first_bit, unsigned bits) {
  uint32_t word = 0;
  std::memcpy(&word, kernel.descriptor.data() + offset, sizeof word);
  return static_cast<uint32_t>(word >> first_bit & low_bits(bits));
}

// Descriptor honours the other fields, but for those that only steer scheduling and prefetching.
void require_known_descriptor(const KernelMetadata& kernel, const Arch& arch) {
  const bool shares_vgprs = arch.has(Trait::Wave32) && !arch.has(Trait::NoIeeeMode);
  const std::pair<std::string_view, bool> features[] = {
      {"traps on arithmetic exceptions", field(kernel, kRsrc2, 24, 7) != 0},
      {"traps on memory exceptions", field(kernel, kRsrc2, 13, 2) != 0},
      {"a trap handler or dynamic VGPRs", field(kernel, kRsrc2, 6, 1) != 0},
      {"a privileged wave", field(kernel, kRsrc1, 20, 1) != 0},
      {"single steps", field(kernel, kRsrc1, 22, 1) != 0},
      {"shared VGPRs", shares_vgprs && field(kernel, kRsrc3, 0, 4) != 0},
      {"a fourth axis of thread ids", field(kernel, kRsrc2, 11, 2) == 3},
  };
  for (const auto& [feature, wanted] : features)
    if (wanted)
      unsupported(format("the kernel's descriptor asks for {}, which the emulator lacks", feature));
}

// The kernel's own code, or all of its segment if it calls functions.
std::vector<isa::Instruction> decode_kernel(const CodeObject& object, const KernelMetadata& kernel,
                                            int wave_size) {
  const uint64_t entry = kernel.entry_address;
  const auto segment = std::ranges::find_if(object.segments, [&](const Segment& s) {
    return s.executable && entry >= s.address && entry - s.address < s.bytes;
  });
  ensure(segment != object.segments.end(), "read_code_object checks where each kernel starts");
  const auto decode = [&](uint64_t first, uint64_t last) {
    return isa::decode(std::span(object.image).subspan(first, last - first), first, object.arch,
                       wave_size);
  };

  const uint64_t segment_end = segment->address + segment->bytes;
  uint64_t end = segment_end;
  for (const KernelMetadata& other : object.kernels)
    if (other.entry_address > entry) end = std::min(end, other.entry_address);
  auto code = decode(entry, end);
  const bool calls = std::ranges::any_of(code, [](const isa::Instruction& instruction) {
    return instruction.mnemonic == "s_swappc_b64" || instruction.mnemonic == "s_call_b64";
  });
  return calls ? decode(segment->address, segment_end) : code;
}

bool is_vector_alu(const Op& op) {
  using enum InstructionClass;
  return op.kind == Vector || op.kind == Transcendental || op.kind == Matrix;
}

// The instructions that may run after one that `starts` a mode, and before one that `ends` it.
template <class Starts, class Ends>
std::vector<bool> in_mode(const Program& program, Starts starts, Ends ends) {
  std::vector<uint32_t> first;
  for (const Op& op : program.ops)
    if (op.sets_mode && starts(op)) first.push_back(op.index);
  return reachable(program, std::move(first), ends);
}

void mark_modes(Program& program) {
  const auto named = [](std::string_view name) {
    return [name](const Op& op) { return op.instruction.mnemonic == name; };
  };
  const auto stops_skipping = [&](const Op& op) {
    if (!op.sets_mode || !named("s_setvskip")(op)) return false;
    const isa::Operand& bits = op.instruction.operands.front();
    return bits.kind == isa::OperandKind::Integer && bits.integer == 0;
  };
  const auto indexed = in_mode(program, named("s_set_gpr_idx_on"), named("s_set_gpr_idx_off"));
  const auto skipped = in_mode(program, named("s_setvskip"), stops_skipping);
  for (Op& op : program.ops) {
    op.skippable = skipped[op.index] && (is_vector_alu(op) || op.kind == InstructionClass::Lds ||
                                         op.kind == InstructionClass::VectorMemory);
    if (!indexed[op.index] || !is_vector_alu(op) || op.relative) continue;
    op.relative = true;
    op.reads.push_back({isa::kM0, 1, 3, Role::Implicit});
  }
}

// Code that never runs may hold anything, so a refusal waits until the instruction is executed.
void refuse_when_run(Op& op, const Finding& finding) {
  Op refusal;
  refusal.instruction = std::move(op.instruction);
  refusal.index = op.index;
  refusal.run = [finding](Wave&) { throw finding; };
  op = std::move(refusal);
}

// Sets Op::arrays and Op::widened, which keep each LDS access inside the array that it means. A map
// that does not fit the program is ignored.
void apply_lds_map(Program& program, LdsMap map) {
  if (map.entries.empty()) return;
  std::vector<Op*> ops;
  for (Op& op : program.ops)
    if (op.instruction.mnemonic.starts_with("ds_") || op.memory == MemoryEffect::LoadToLds)
      ops.push_back(&op);
  if (ops.size() != map.entries.size()) return;
  for (const LdsArray& array : map.arrays)
    if (uint64_t{array.start} + array.bytes > program.descriptor.lds_bytes) return;
  program.lds_arrays = std::move(map.arrays);
  for (size_t i = 0; i < ops.size(); ++i) {
    const auto [first, second, widened] = map.entries[i];
    ops[i]->widened = widened;
    if (first < 0 || second < 0) continue;
    const LdsArray *low = &program.lds_arrays[first], *high = &program.lds_arrays[second];
    // The lower of a pair's two offsets is in the lower array.
    const isa::Instruction& instruction = ops[i]->instruction;
    if ((low->start > high->start) != (instruction.value("offset0") > instruction.value("offset1")))
      std::swap(low, high);
    ops[i]->arrays = {low, high};
  }
}

}  // namespace

Descriptor::Descriptor(const KernelMetadata& kernel, const Arch& arch) {
  lds_bytes = field(kernel, 0, 0, 32);
  scratch_bytes = field(kernel, 4, 0, 32);
  wave_size = arch.has(Trait::Wave32) && field(kernel, kProperties, 10, 1) ? 32 : 64;
  const int granule = arch.has(Trait::Wave32) && wave_size == 64 ? 4 : 8;
  vgprs = static_cast<int>(field(kernel, kRsrc1, 0, 6) + 1) * granule;
  first_agpr =
      arch.has(Trait::Agprs) ? static_cast<int>(field(kernel, kRsrc3, 0, 6) + 1) * 4 : vgprs;
  mode = field(kernel, kRsrc1, 12, 8) | field(kernel, kRsrc1, 26, 1) * kModeSaturate;
  if (!arch.has(Trait::NoIeeeMode))
    mode |= field(kernel, kRsrc1, 21, 1) * kModeClampNan | field(kernel, kRsrc1, 23, 1) * kModeIeee;
  user_sgprs = field(kernel, kRsrc2, 1, 5);
  user_sgpr_enables = field(kernel, kProperties, 0, 7);
  preload_count = arch.has(Trait::KernargPreload) ? field(kernel, kProperties, 16, 7) : 0;
  preload_first = field(kernel, kProperties, 23, 9);
  for (unsigned axis = 0; axis < 3; ++axis)
    workgroup_id[axis] = field(kernel, kRsrc2, 7 + axis, 1) != 0;
  workgroup_info = field(kernel, kRsrc2, 10, 1) != 0;
  private_segment = field(kernel, kRsrc2, 0, 1) != 0;
  thread_id_axes = static_cast<int>(field(kernel, kRsrc2, 11, 2)) + 1;
  split_workgroups = (arch.has(Trait::WorkgroupProcessors) ? field(kernel, kRsrc1, 29, 1)
                                                           : field(kernel, kRsrc3, 16, 1)) != 0;
}

Program::Program(const CodeObject& object, const KernelMetadata& kernel, const Arch& arch,
                 LdsMap lds_map)
    : arch(arch), descriptor(kernel, arch) {
  std::vector<isa::Instruction> code = decode_kernel(object, kernel, descriptor.wave_size);
  ops.resize(code.size() + 1);
  ops.back().instruction.address =
      code.empty() ? kernel.entry_address : code.back().address + code.back().size;
  ops.back().instruction.text = "(end of the code)";
  for (uint32_t i = 0; i < ops.size(); ++i) {
    ops[i].index = i;
    if (i < code.size()) ops[i].instruction = std::move(code[i]);
  }
  refuse_when_run(ops.back(), {FaultKind::OutOfBounds, "the wave ran past the end of its code"});

  // Firmware that preloads arguments skips the 256 bytes of code that would load them.
  const auto start = index_of(kernel.entry_address + (descriptor.preload_count > 0 ? 256 : 0));
  if (!start)
    fail("the code object is damaged: kernel {} has no first instruction.", in_quotes(kernel.name));
  entry = *start;

  for (Op& op : std::span(ops).first(code.size())) {
    try {
      if (op.index == entry) require_known_descriptor(kernel, arch);
      bind_instruction(*this, op, op.instruction);
    } catch (const Finding& finding) {
      refuse_when_run(op, finding);
      refusals_.push_back({op.index, finding.what});
    }
  }
  mark_modes(*this);
  apply_memory_model(*this);
  apply_lds_map(*this, std::move(lds_map));
}

std::optional<uint32_t> Program::index_of(uint64_t address) const {
  const auto found = std::ranges::lower_bound(ops, address, {},
                                              [](const Op& op) { return op.instruction.address; });
  if (found == ops.end() || found->instruction.address != address) return std::nullopt;
  return found->index;
}

const Op* Program::resolve(const Op& op, const Wave& wave) const {
  if (op.skippable && (wave.mode & kModeSkip) != 0) return nullptr;
  if (!op.relative) return &op;
  const uint32_t bits = index_bits(op, wave, arch), m0 = wave.s[isa::kM0] & bits;
  if (wave.undefined[isa::kM0] & bits) report_undefined(wave, -1, "a register index");
  const std::scoped_lock lock(mutex_);
  const std::pair key(op.index, m0);
  if (const auto found = resolved_.find(key); found != resolved_.end()) return &found->second;
  Op resolved;
  resolved.index = op.index;
  resolved.instruction = with_index(op, m0, descriptor);
  bind_instruction(*this, resolved, resolved.instruction);
  return &resolved_.emplace(key, std::move(resolved)).first->second;
}

std::vector<Refusal> Program::refusals() const {
  const std::vector<bool> reached = reachable(*this, {entry}, [](const Op&) { return false; });
  std::vector<Refusal> found;
  for (const Refusal& refusal : refusals_)
    if (reached[refusal.index]) found.push_back(refusal);
  return found;
}

}  // namespace rocke::emu
