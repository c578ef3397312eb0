#include "toolchain/compile.h"

#include <llvm/AsmParser/Parser.h>
#include <llvm/IR/DiagnosticInfo.h>
#include <llvm/IR/DiagnosticPrinter.h>
#include <llvm/IR/LLVMContext.h>
#include <llvm/IR/Module.h>
#include <llvm/IR/Verifier.h>
#include <llvm/MC/TargetRegistry.h>
#include <llvm/Support/SourceMgr.h>
#include <llvm/Support/raw_ostream.h>
#include <llvm/Target/TargetMachine.h>

#include <memory>

#include "support/error.h"
#include "toolchain/assembler.h"
#include "toolchain/errata.h"
#include "toolchain/lds_tracking.h"
#include "toolchain/llvm_setup.h"
#include "toolchain/machine_passes.h"
#include "toolchain/stopwatch.h"

namespace rocke {
namespace {

// A driver refuses PTX that is newer than itself, so a kernel declares the lowest version that has
// its instructions. sm_90a starts at 8.0.
std::string_view ptx_version(std::string_view text) {
  const auto has = [&](std::string_view part) { return text.find(part) != std::string_view::npos; };
  if (has("mma.sync.aligned.m16n8k32.row.col.f32.")) return "+ptx84";
  return has("red.global.add.v4.") ? "+ptx81" : "+ptx80";
}

std::unique_ptr<llvm::TargetMachine> make_machine(const Target& target, std::string_view features) {
  const bool ptx = target.has(Feature::Ptx);
  const llvm::Triple triple(ptx ? "nvptx64-nvidia-cuda" : "amdgcn-amd-amdhsa");
  std::string problem;
  const llvm::Target* back_end = llvm::TargetRegistry::lookupTarget(triple, problem);
  ensure(back_end != nullptr, problem);
  llvm::TargetOptions options;
  options.MCOptions.AsmVerbose = true;
  return std::unique_ptr<llvm::TargetMachine>(
      back_end->createTargetMachine(triple, target.name, features, options, llvm::Reloc::PIC_, {},
                                    llvm::CodeGenOptLevel::Default));
}

void collect_error(const llvm::DiagnosticInfo* info, void* errors) {
  if (info->getSeverity() != llvm::DS_Error) return;
  llvm::raw_string_ostream stream(*static_cast<std::string*>(errors));
  llvm::DiagnosticPrinterRawOStream printer(stream);
  info->print(printer);
  stream << '\n';
}

// rocke's own passes have already simplified the kernel, so it goes straight to the code generator.
llvm::SmallVector<char, 0> generate(const std::string& text, const Target& target,
                                    llvm::CodeGenFileType type, Stopwatch& watch, bool with_map,
                                    std::string_view feature = {}) {
  initialize_llvm();
  llvm::LLVMContext context;
  std::string errors;
  context.setDiagnosticHandlerCallBack(collect_error, &errors);

  llvm::SMDiagnostic syntax;
  const auto module = llvm::parseAssemblyString(text, syntax, context);
  if (!module)
    fail<CompileError>("LLVM IR, line {}: {}\n{}", syntax.getLineNo(), syntax.getMessage().str(),
                       syntax.getLineContents().str());
  llvm::raw_string_ostream complaints(errors);
  if (llvm::verifyModule(*module, &complaints)) fail<CompileError>("invalid LLVM IR: {}", errors);
  watch.lap("parse");

  const auto machine = make_machine(target, target.has(Feature::Ptx) ? ptx_version(text) : feature);
  module->setTargetTriple(machine->getTargetTriple());
  module->setDataLayout(machine->createDataLayout());
  llvm::SmallVector<char, 0> output;
  llvm::raw_svector_ostream stream(output);
  MachinePasses passes;
  if (with_map) track_lds_arrays(*module, passes);
  if (target.has(Feature::Amdgpu)) keep_divergent_values_in_vgprs(passes);
  if (pairs_lose_interlock(target)) pair_only_across_parities(passes);
  ensure(!machine->addPassesToEmitFile(passes, stream, nullptr, type), "no code generator");
  passes.check_all_placed();
  passes.run(*module);
  if (!errors.empty()) fail<CompileError>("LLVM cannot compile for {}: {}", target.name, errors);
  watch.lap("codegen");
  return output;
}

AssemblyWriter assembly_writer(const std::string& text, const Target& target, bool with_map) {
  return [&, with_map](const std::string& feature) {
    Stopwatch untimed(nullptr);
    const auto made =
        generate(text, target, llvm::CodeGenFileType::AssemblyFile, untimed, with_map, feature);
    return std::string(made.begin(), made.end());
  };
}

}  // namespace

std::vector<uint8_t> compile_llvm(const std::string& text, const Target& target, Timings* timings) {
  Stopwatch watch(timings);
  if (target.has(Feature::Ptx)) {
    const auto ptx = generate(text, target, llvm::CodeGenFileType::AssemblyFile, watch, false);
    return {ptx.begin(), ptx.end()};
  }
  const auto object = generate(text, target, llvm::CodeGenFileType::ObjectFile, watch, true);
  std::optional<std::string> mended;
  // Where the hardware interlocks, the built-in compiler leaves nothing to mend.
  if (target.isa->wait_states && may_meet_errata({object.data(), object.size()}, target)) {
    const AssemblyWriter write = assembly_writer(text, target, true);
    mended = mend_errata(write(""), target, write);
    watch.lap("errata");
  }
  std::vector<uint8_t> linked =
      mended ? assemble(*mended, target.name) : link_code_object({object.data(), object.size()});
  watch.lap("link");
  return linked;
}

std::string compile_llvm_to_assembly(const std::string& text, const Target& target) {
  // A listing may be edited and assembled, after which an LDS map would be wrong.
  const AssemblyWriter write = assembly_writer(text, target, false);
  std::string assembly = write("");
  if (!target.isa || !target.isa->wait_states) return assembly;
  return mend_errata(assembly, target, write).value_or(assembly);
}

}  // namespace rocke
