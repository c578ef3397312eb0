// libFuzzer's view of the code object reader: any input is refused, or keeps the header's promises.
#include <algorithm>

#include "runtime/code_object.h"
#include "runtime/sample_kernels.h"
#include "support/error.h"

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t capacity);

// Starts from a real code object, so that no corpus of binaries is kept.
extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t capacity, unsigned) {
  static const std::vector<uint8_t> sample = rocke::testing::sample_code_object("gfx942");
  if (size >= sample.size() / 2 || capacity < sample.size())
    return LLVMFuzzerMutate(data, size, capacity);
  std::ranges::copy(sample, data);
  return sample.size();
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace rocke;
  try {
    const CodeObject object = read_code_object({data, size});
    for (const Relocation& relocation : object.relocations)
      ensure(relocation.address + 8 <= object.image.size(), "relocations lie in the image");
    for (const KernelMetadata& kernel : object.kernels) {
      ensure(kernel.entry_address + kernel.code_bytes <= object.image.size(), "so does the code");
      pack_launch(object, kernel, {.arguments = {Pointer{}, Scalar::of(int32_t{})}});
    }
  } catch (const ValueError&) {  // NOLINT(bugprone-empty-catch): a refusal is an answer
  } catch (const TypeError&) {   // NOLINT(bugprone-empty-catch)
  }
  return 0;
}
