#include <lld/Common/Driver.h>
#include <llvm/Support/raw_ostream.h>

#include <array>
#include <mutex>

#include "support/error.h"
#include "support/system.h"
#include "toolchain/compile.h"
#include "toolchain/llvm_setup.h"

LLD_HAS_DRIVER(elf)

namespace rocke {

std::vector<uint8_t> link_code_object(std::span<const char> object) {
  initialize_llvm();
  const MemoryFile input(object);
  const std::string path = input.path();
  // "-o -" sends the result to the stream given here, so linking needs no writable folder.
  const std::array arguments = {"ld.lld", "-shared", "--threads=1", "--no-undefined",
                                "-o",     "-",       path.c_str()};
  std::string output, errors;
  llvm::raw_string_ostream output_stream(output), error_stream(errors);

  static std::mutex mutex;  // LLD keeps global state
  static bool usable = true;
  const std::scoped_lock lock(mutex);
  if (!usable) fail<CompileError>("the linker cannot run again after its last failure. Restart.");
  const lld::Result result =
      lld::lldMain(arguments, output_stream, error_stream, {{lld::Gnu, &lld::elf::link}});
  usable = result.canRunAgain;
  if (result.retCode != 0) fail<CompileError>("linking failed: {}", errors);
  return {output.begin(), output.end()};
}

}  // namespace rocke
