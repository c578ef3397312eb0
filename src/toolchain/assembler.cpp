#include "toolchain/assembler.h"

#include <llvm/MC/MCAsmBackend.h>
#include <llvm/MC/MCAssembler.h>
#include <llvm/MC/MCCodeEmitter.h>
#include <llvm/MC/MCContext.h>
#include <llvm/MC/MCInst.h>
#include <llvm/MC/MCObjectFileInfo.h>
#include <llvm/MC/MCObjectStreamer.h>
#include <llvm/MC/MCObjectWriter.h>
#include <llvm/MC/MCParser/MCAsmParser.h>
#include <llvm/MC/MCParser/MCTargetAsmParser.h>
#include <llvm/Support/MemoryBuffer.h>
#include <llvm/Support/SourceMgr.h>
#include <llvm/Support/raw_ostream.h>

#include <algorithm>
#include <array>
#include <vector>

#include "support/error.h"
#include "support/text.h"
#include "target/instruction_set.h"
#include "target/names.h"
#include "toolchain/assembly_limits.h"
#include "toolchain/compile.h"
#include "toolchain/decoder.h"
#include "toolchain/machine_code.h"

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

struct Errors {
  // Stops the parser, which would follow a macro that calls itself down every branch.
  struct TooMany {};
  static constexpr int kShown = 5;
  static constexpr int kMost = 1000;
  std::string text;
  int count = 0;
  bool parsing = true;

  void add(const llvm::SMDiagnostic& found) {
    if (found.getKind() != llvm::SourceMgr::DK_Error) return;
    if (++count > kMost && parsing) throw TooMany();
    if (count > kShown) return;
    text += found.getLineNo() > 0
                ? format("\nline {}: {}\n  {}", found.getLineNo(), found.getMessage().str(),
                         found.getLineContents().trim().take_front(200).str())
                : "\n" + found.getMessage().str();
  }
};

// The features that the text's own target line names, such as ":xnack-".
std::string features(std::string_view text) {
  std::string list;
  if (const size_t start = text.find(".amdgcn_target"); start != std::string_view::npos) {
    const std::string_view line = text.substr(start, text.find('\n', start) - start);
    for (const char* feature : {"sramecc", "xnack"})
      for (const char sign : {'+', '-'})
        if (line.find(format(":{}{}", feature, sign)) != std::string_view::npos)
          list += format("{}{},", sign, feature);
  }
  if (text.find(".amdhsa_wavefront_size32 0") != std::string_view::npos) list += "+wavefrontsize64";
  return list;
}

// Undoes the renaming of registers that got an instruction past the parser.
class RestoringEmitter : public llvm::MCCodeEmitter {
 public:
  explicit RestoringEmitter(llvm::MCCodeEmitter* inner) : inner_(inner) {}

  void encodeInstruction(const llvm::MCInst& inst, llvm::SmallVectorImpl<char>& bytes,
                         llvm::SmallVectorImpl<llvm::MCFixup>& fixups,
                         const llvm::MCSubtargetInfo& subtarget) const override {
    const size_t first = bytes.size();
    inner_->encodeInstruction(inst, bytes, fixups, subtarget);
    if (const char* line = inst.getLoc().getPointer())
      restore_encoding({line, std::strcspn(line, "\n")}, {bytes.begin() + first, bytes.end()});
  }

 private:
  std::unique_ptr<llvm::MCCodeEmitter> inner_;
};

// The object, or nothing if there were errors.
llvm::SmallVector<char, 0> assemble_object(std::string_view text, const MachineCode& mc,
                                           Errors& errors) {
  llvm::SourceMgr sources;
  sources.AddNewSourceBuffer(llvm::MemoryBuffer::getMemBufferCopy(text, "assembly"), {});
  sources.setDiagHandler(
      [](const llvm::SMDiagnostic& found, void* to) { static_cast<Errors*>(to)->add(found); },
      &errors);
  llvm::MCContext context(mc.triple, mc.syntax.get(), mc.registers.get(), mc.subtarget.get(),
                          &sources, &mc.options);
  context.setDiagnosticHandler(
      [&](const llvm::SMDiagnostic& found, auto&&...) { errors.add(found); });
  const std::unique_ptr<llvm::MCObjectFileInfo> sections(
      mc.target->createMCObjectFileInfo(context, /*PIC=*/true));
  context.setObjectFileInfo(sections.get());

  llvm::SmallVector<char, 0> object;
  llvm::raw_svector_ostream stream(object);
  std::unique_ptr<llvm::MCAsmBackend> back_end(
      mc.target->createMCAsmBackend(*mc.subtarget, *mc.registers, mc.options));
  auto writer = back_end->createObjectWriter(stream);
  auto emitter =
      std::make_unique<RestoringEmitter>(mc.target->createMCCodeEmitter(*mc.instructions, context));
  const std::unique_ptr<llvm::MCStreamer> streamer(
      mc.target->createMCObjectStreamer(mc.triple, context, std::move(back_end), std::move(writer),
                                        std::move(emitter), *mc.subtarget));
  const std::unique_ptr<llvm::MCAsmParser> parser(
      llvm::createMCAsmParser(sources, context, *streamer, *mc.syntax));
  const std::unique_ptr<llvm::MCTargetAsmParser> target_parser(
      mc.target->createMCAsmParser(*mc.subtarget, *parser, *mc.instructions, mc.options));
  parser->setTargetParser(*target_parser);
  const ExpansionLimits limits(*parser);
  try {
    if (const char* open = find_unclosed(sources.getMemoryBuffer(1)->getBuffer(), *mc.syntax))
      context.reportError(llvm::SMLoc::getFromPointer(open), "this string or comment has no end");
    else
      parser->Run(/*NoInitialTextSection=*/false, /*NoFinalize=*/true);
  } catch (const Errors::TooMany&) {
    return {};
  }
  if (errors.count > 0) return {};
  check_sections(static_cast<llvm::MCObjectStreamer&>(*streamer).getAssembler());

  errors.parsing = false;
  streamer->finish();
  if (errors.count > 0) return {};
  return object;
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

std::vector<uint8_t> assemble(std::string_view text, std::string_view arch) {
  const std::string spelled = normalized(arch);
  const std::string name = find_arch(arch).value_or(spelled.substr(0, spelled.find(':')));
  const InstructionSet& isa = instruction_set(name);
  if (text.size() > kMaxAssemblyBytes)
    fail("the assembly has {} bytes; the limit is {} MiB.", text.size(), kMaxAssemblyBytes >> 20);
  const std::string source = in_our_dialect(text, name);

  // LLVM reads one spelling of 16-bit operands at a time. Compilers differ in which they print.
  std::vector<std::string> dialects = {""};
  if (isa.true16) dialects = {"+real-true16,", "-real-true16,"};
  Errors fewest;
  for (const std::string& dialect : dialects) {
    Errors errors;
    const auto object =
        assemble_object(source, MachineCode(name, dialect + features(text)), errors);
    if (!object.empty()) return link_code_object({object.data(), object.size()});
    if (fewest.count == 0 || errors.count < fewest.count) fewest = errors;
  }
  if (fewest.count > Errors::kMost)
    fewest.text += "\nand many more errors";
  else if (fewest.count > Errors::kShown)
    fewest.text += format("\nand {} more errors", fewest.count - Errors::kShown);
  fail<CompileError>("cannot assemble for {}:{}", name, fewest.text);
}

}  // namespace rocke
