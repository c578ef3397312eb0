// The registers that the hardware and the command processor fill before a wave's first instruction.
#include <algorithm>
#include <cstring>

#include "emulator/workgroup.h"

namespace rocke::emu {
namespace {

void set_scalar(Wave& wave, uint32_t reg, uint32_t value) {
  wave.s[reg] = value;
  wave.undefined[reg] = 0;
}

void clear_state(Wave& wave, const Dispatch& dispatch) {
  const Program& program = dispatch.program;
  const bool sanitize = dispatch.options.sanitize;
  wave.lanes = program.descriptor.wave_size;
  wave.all_lanes = low_bits(wave.lanes);
  wave.state = Wave::State::Running;
  wave.next = program.entry;
  wave.op = &program.ops[program.entry];
  wave.mode = program.descriptor.mode;
  wave.barriers_signalled = wave.barriers_passed = wave.repeated_loads = 0;
  wave.recent_loads = {};
  wave.cached_store = nullptr;
  wave.counters.reset(program.arch);
  wave.hazards.reset(program.descriptor, program.arch);

  Row poison{}, shadow{};
  poison.fill(kPoison);
  std::fill_n(shadow.begin(), wave.lanes, sanitize ? ~0U : 0);
  wave.s.fill(kPoison);
  wave.s[kScc] = 0;
  wave.vector.assign(program.descriptor.vgprs, poison);
  wave.vector_shadow.assign(program.descriptor.vgprs, shadow);
  if (sanitize) {
    std::fill_n(wave.undefined.begin(), kScc, ~0U);
    wave.undefined[kScc] = 1;
    std::fill_n(wave.undefined.begin() + kFirstVector, wave.vector.size(), wave.all_lanes);
  }
}

void load_user_sgprs(Wave& wave, const Dispatch& dispatch) {
  const Descriptor& descriptor = dispatch.program.descriptor;
  // Swizzled, with the lane number added to the index: the mark of a scratch descriptor.
  constexpr uint64_t kScratchBase = 1ULL << 63, kScratchSize = 0xffffffffULL | 1ULL << 55;
  const struct {
    uint32_t dwords;
    uint64_t low, high;
  } kinds[] = {
      {4, kScratchBase, kScratchSize},
      {2, dispatch.packet_address, 0},
      {2, 0, 0},  // the queue, which a kernel cannot read here
      {2, reinterpret_cast<uint64_t>(dispatch.arguments.data()), 0},
      {2, 0, 0},  // the dispatch's id
      {2, 0, 0},  // the base of flat scratch
      {1, dispatch.scratch_bytes, 0},
  };
  uint32_t reg = 0;
  for (const int kind : EachLane{descriptor.user_sgpr_enables}) {
    for (uint32_t i = 0; i < kinds[kind].dwords; ++i) {
      const uint64_t pair = i < 2 ? kinds[kind].low : kinds[kind].high;
      set_scalar(wave, reg++, static_cast<uint32_t>(pair >> (i % 2 * 32)));
    }
  }
  for (uint32_t i = 0; i < descriptor.preload_count && reg < descriptor.user_sgprs; ++i) {
    const size_t offset = size_t{4} * (descriptor.preload_first + i);
    uint32_t word = 0;
    if (offset + 4 <= dispatch.arguments.size()) std::memcpy(&word, &dispatch.arguments[offset], 4);
    set_scalar(wave, reg++, word);
  }
}

void load_system_sgprs(Wave& wave, const Dispatch& dispatch, Dim3 id) {
  const Descriptor& descriptor = dispatch.program.descriptor;
  const Arch& arch = dispatch.program.arch;
  const auto index = static_cast<uint32_t>(wave.index);
  const std::array ids = {id.x, id.y, id.z};
  uint32_t reg = descriptor.user_sgprs;
  for (size_t axis = 0; axis < 3; ++axis)
    if (descriptor.workgroup_id[axis]) set_scalar(wave, reg++, ids[axis]);
  if (descriptor.workgroup_info)
    set_scalar(wave, reg++, uint32_t{index == 0} << 31 | index << 20 | dispatch.waves());
  if (descriptor.private_segment && arch.has(Trait::ScratchInBuffer)) set_scalar(wave, reg, 0);
  if (arch.has(Trait::IdsInTtmp)) {
    set_scalar(wave, isa::kTtmp + 7, (id.y & 0xffff) | id.z << 16);
    set_scalar(wave, isa::kTtmp + 8, index << 25);
    set_scalar(wave, isa::kTtmp + 9, id.x);
  }
}

// v0 holds x, y and z in ten bits each.
void load_thread_ids(Wave& wave, const Dispatch& dispatch) {
  const Dim3 block = dispatch.block;
  const auto kept =
      static_cast<uint32_t>(low_bits(10 * dispatch.program.descriptor.thread_id_axes));
  const uint32_t first = wave.index * wave.lanes;
  for (int lane = 0; lane < wave.lanes; ++lane) {
    const uint32_t thread = first + lane, row = thread / block.x;
    wave.v(kFirstVector)[lane] =
        (thread % block.x | row % block.y << 10 | row / block.y << 20) & kept;
  }
  wave.define(kFirstVector, wave.all_lanes);
  const uint64_t exec = low_bits(dispatch.threads() - first) & wave.all_lanes;
  set_scalar(wave, isa::kExec, static_cast<uint32_t>(exec));
  set_scalar(wave, isa::kExec + 1, static_cast<uint32_t>(exec >> 32));
}

}  // namespace

void initialize_wave(Wave& wave, const Dispatch& dispatch, Dim3 workgroup, bool fresh_scratch) {
  clear_state(wave, dispatch);
  const size_t scratch_bytes = size_t{dispatch.scratch_bytes} * wave.lanes;
  if (fresh_scratch || wave.scratch.size() != scratch_bytes)
    wave.scratch.reset(scratch_bytes, dispatch.options.sanitize);
  load_user_sgprs(wave, dispatch);
  load_system_sgprs(wave, dispatch, workgroup);
  load_thread_ids(wave, dispatch);
}

}  // namespace rocke::emu
