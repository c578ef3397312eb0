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
  std::string output, errors;
  llvm::raw_string_ostream output_stream(output), error_stream(errors);

  static std::mutex mutex;  // LLD keeps global state
  static bool usable = true;
  const std::scoped_lock lock(mutex);
  if (!usable) fail<CompileError>("the linker cannot run again after its last failure. Restart.");
  return capture_file([&](const std::string& linked) {
    const std::array arguments = {"ld.lld", "-shared",      "--threads=1", "--no-undefined",
                                  "-o",     linked.c_str(), path.c_str()};
    const lld::Result result =
        lld::lldMain(arguments, output_stream, error_stream, {{lld::Gnu, &lld::elf::link}});
    usable = result.canRunAgain;
    if (result.retCode != 0) fail<CompileError>("linking failed: {}", errors);
  });
}

}  // namespace rocke
