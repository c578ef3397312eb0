#include "analysis/inspect.h"

#include <algorithm>
#include <map>

#include "analysis/json.h"
#include "analysis/loops.h"
#include "emulator/program.h"
#include "runtime/code_object.h"
#include "support/error.h"
#include "support/text.h"

namespace rocke::analysis {
namespace {

using Code = std::vector<isa::Instruction>;

// Hand-written assembly may give its kernel no size, and then it ends where the next one starts.
Code decode_kernel(const CodeObject& object, const KernelMetadata& kernel) {
  const uint64_t entry = kernel.entry_address;
  uint64_t bytes = kernel.code_bytes;
  for (const KernelMetadata& other : object.kernels)
    if (other.entry_address > entry) bytes = std::min(bytes, other.entry_address - entry);
  return isa::decode(std::span(object.image).subspan(entry, bytes), entry, object.arch,
                     static_cast<int>(kernel.wave_size));
}

Json count_mix(const Code& code, const std::vector<uint32_t>& which) {
  std::map<std::string, int> kinds, mnemonics;
  for (const uint32_t i : which) {
    ++kinds[std::string(kind_of(code[i]))];
    ++mnemonics[code[i].mnemonic.empty() ? "(unknown)" : code[i].mnemonic];
  }
  Json mix = kinds;
  mix["mnemonics"] = mnemonics;
  return mix;
}

// With no trip counts to go by: the most matrix instructions of its own, then the most of any kind.
Json describe_main_loop(const Code& code, const std::vector<Loop>& loops) {
  if (loops.empty()) return nullptr;
  const Loop& loop = *std::ranges::max_element(loops, {}, [&](const Loop& candidate) {
    const auto matrix = std::ranges::count_if(candidate.own, [&](uint32_t i) {
      return kind_of(code[i]) == "mfma" || kind_of(code[i]) == "wmma";
    });
    return std::pair(matrix, candidate.own.size());
  });
  return {{"address", code[loop.head].address}, {"isa", count_mix(code, loop.body)}};
}

const emu::Arch* emulated_arch(const CodeObject& object) {
  const auto arch = std::ranges::find(emu::arches(), object.arch, &emu::Arch::name);
  return arch == emu::arches().end() ? nullptr : &*arch;
}

Json describe_unsupported(const CodeObject& object, const KernelMetadata& kernel) {
  const emu::Arch* arch = emulated_arch(object);
  if (!arch) return nullptr;
  const emu::Program program(object, kernel, *arch, {});
  Json found = Json::array();
  for (const auto& [index, reason] : program.refusals()) {
    const isa::Instruction& instruction = program.ops[index].instruction;
    found.push_back(
        {{"address", instruction.address}, {"text", instruction.text}, {"reason", reason}});
  }
  return found;
}

Json describe_occupancy(const CodeObject& object, const KernelMetadata& kernel, uint32_t block,
                        uint32_t shared_bytes) {
  const emu::Arch* arch = emulated_arch(object);
  if (!arch) return nullptr;
  const uint64_t lds_bytes = uint64_t{kernel.lds_bytes} + shared_bytes;
  return to_json(emu::find_occupancy(*arch, kernel, block, lds_bytes));
}

Json describe_kernel(const CodeObject& object, const KernelMetadata& kernel,
                     const InspectOptions& options) {
  const uint32_t block = options.block.value_or(kernel.max_block_size);
  if (options.block && (block == 0 || block > kernel.max_block_size))
    fail("kernel {} takes blocks of 1 to {} threads, not {}.", in_quotes(kernel.name),
         kernel.max_block_size, block);

  Json arguments = Json::array();
  for (const KernelParameter& p : kernel.parameters)
    arguments.push_back(
        {{"name", p.name}, {"value_kind", p.kind}, {"offset", p.offset}, {"size", p.size}});

  const Code code = decode_kernel(object, kernel);
  const ControlFlow flow = find_loops(code, 0);
  std::vector<uint32_t> reached;
  for (uint32_t i = 0; i < code.size(); ++i)
    if (flow.reached[i]) reached.push_back(i);

  return {{"name", kernel.name},
          {"arguments", arguments},
          {"resources",
           {{"vgpr_count", kernel.vgprs},
            {"agpr_count", kernel.agprs},
            {"sgpr_count", kernel.sgprs},
            {"vgpr_spills", kernel.vgpr_spills},
            {"sgpr_spills", kernel.sgpr_spills},
            {"lds_bytes", kernel.lds_bytes},
            {"scratch_bytes", kernel.scratch_bytes},
            {"wavefront_size", kernel.wave_size},
            {"max_flat_workgroup_size", kernel.max_block_size}}},
          {"block", block},
          {"shared_bytes", options.shared_bytes},
          {"occupancy", describe_occupancy(object, kernel, block, options.shared_bytes)},
          {"isa", count_mix(code, reached)},
          {"main_loop", describe_main_loop(code, flow.loops)},
          {"unsupported", describe_unsupported(object, kernel)}};
}

}  // namespace

std::string inspect_code_object(std::span<const uint8_t> file, const InspectOptions& options) {
  const CodeObject object = read_code_object(file);
  Json kernels = Json::array();
  for (const KernelMetadata& kernel : object.kernels)
    kernels.push_back(describe_kernel(object, kernel, options));
  return to_text({{"arch", object.arch}, {"version", object.version}, {"kernels", kernels}});
}

}  // namespace rocke::analysis
