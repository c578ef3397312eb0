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

#include "target/instruction_set.h"
#include "target/names.h"
#include "toolchain/assembly_limits.h"
#include "toolchain/compile.h"
#include "toolchain/dialect.h"
#include "toolchain/machine_code.h"

namespace rocke {
namespace {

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
