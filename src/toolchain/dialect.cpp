#include "toolchain/dialect.h"

#include <algorithm>
#include <array>
#include <vector>

#include "support/error.h"
#include "support/text.h"
#include "target/instruction_set.h"
#include "toolchain/decoder.h"

namespace rocke {
namespace {

constexpr size_t kNowhere = std::string_view::npos;
constexpr std::array<std::string_view, 2> kRenamed = {" ;@src0^1", " ;@src1^1"};

// The line is only a check, so it is made here.
std::string check_target(std::string_view line, const std::string& arch) {
  const size_t at = line.rfind("gfx");
  if (at == kNowhere) return std::string(line);
  const std::string_view named = line.substr(at, line.find_first_of(":\"", at) - at);
  if (named != arch)
    fail<CompileError>("this assembly is for {}, not {}. Assemble it for {}.", in_quotes(named),
                       arch, named);
  return "";
}

// instprefsize(bytes) counts lines of 128 bytes, as far as the descriptor's field can.
std::string expand_prefetch_size(std::string line, int most) {
  constexpr std::string_view kCall = "instprefsize(";
  const size_t call = line.find(kCall), last = line.find(')', call);
  if (last == kNowhere) return line;
  const std::string bytes = line.substr(call + kCall.size(), last - call - kCall.size());
  return line.replace(call, last + 1 - call, format("({0}-max({0}-({1}+127)/128,0))", most, bytes));
}

// On gfx12 both halves of a dual-issue instruction may read one register, which our LLVM takes for
// a clash of banks. The second half names that register's neighbour until it has been encoded.
std::string rename_shared_sources(std::string_view line) {
  const std::string_view code = line.substr(0, std::min(line.find(';'), line.find("//")));
  const isa::Instruction first = isa::parse_instruction(code);
  if (first.paired.empty()) return std::string(line);
  const isa::Instruction& second = first.paired.front();
  const auto pieces = split(second.text, ",");
  if (!first.modifiers.empty() || pieces.size() != second.operands.size()) return std::string(line);
  std::vector<std::string> operands(pieces.begin(), pieces.end());
  std::string marks;
  for (size_t i = 1; i < std::min({first.operands.size(), operands.size(), size_t{3}}); ++i) {
    const isa::Operand &x = first.operands[i], &y = second.operands[i];
    if (x.kind != isa::OperandKind::Vgpr || y.kind != x.kind || y.index != x.index) continue;
    operands[i] = format(" v{}", y.index ^ 1);
    marks += kRenamed[i - 1];
  }
  return format("{}:: {}{}", code.substr(0, code.find("::")), join(operands, ","), marks);
}

}  // namespace

std::string in_our_dialect(std::string_view text, const std::string& arch) {
  const InstructionSet& isa = instruction_set(arch);
  return join(split(text, "\n"), "\n",
              [&](std::string_view line) {
                const std::string_view start =
                    line.substr(std::min(line.find_first_not_of(" \t"), line.size()));
                if (start.starts_with(".amdgcn_target")) return check_target(line, arch);
                if (start.starts_with(".amdhsa_inst_pref_size"))
                  return expand_prefetch_size(std::string(line), isa.prefetch_lines);
                if (start.starts_with("v_dual_") && isa.dual_shares_sources)
                  return rename_shared_sources(line);
                return std::string(line);
              }) +
         "\n";
}

void restore_encoding(std::string_view line, std::span<char> bytes) {
  if (!line.starts_with("v_dual_") || bytes.size() < 8) return;
  // The second half's sources start at bits 0 and 9 of the second word.
  if (line.find(kRenamed[0]) != kNowhere) bytes[4] ^= 1;
  if (line.find(kRenamed[1]) != kNowhere) bytes[5] ^= 2;
}

}  // namespace rocke
