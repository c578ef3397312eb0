// libFuzzer's view of the IR's text form: any input is refused, or prints as text that reads back
// the same, and is then refused or lowered.
#include "emit/llvm.h"
#include "ir/text.h"
#include "recipe/mutation.h"
#include "support/error.h"

namespace {

constexpr const char* kControlFlow = R"(
kernel "flow" arch=gfx942 block=64 lds=256 (%p "p": ptr<i32,global>, %n "n": i32) {
  %zero = const [0] : i32
  %one = const [0x1] : i32
  %lds = lds_address [16] : ptr<i32,lds>
  %sum = for %zero %n %one %zero : i32 (%i: i32, %so_far: i32) {
    %less = cmp_lt %i %so_far : i1
    %next = if %less : i32 () {
      %quotient = div %n %i : i32
      yield %quotient
    } () {
      %shifted = shl %i %one : i32
      yield %shifted
    }
    yield %next
  }
  %last = while %sum : i32 (%a: i32) {
    %more = cmp_gt %a %zero : i1
    yield %more
  } (%b: i32) {
    %c = sub %b %one : i32
    yield %c
  }
  %pair = pack %last %sum : i32x2
  %half = slice %pair [1] : i32
  %real = bitcast %pair : f16x4
  store %lds %half [0, 4]
  sync
  store %p %real [8, 8] @"flow.py":7
}
)";

}  // namespace

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t capacity,
                                          unsigned seed) {
  using namespace rocke;
  static const std::vector<std::string> seeds = {testing::kept_file("kernel.ir"),
                                                 ir::print(ir::parse(kControlFlow))};
  return testing::Mutator(seeds, seed).mutate(data, size, capacity);
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace rocke;
  std::string printed;
  try {
    const ir::KernelDef kernel = ir::parse(recipe::as_text({data, size}));
    printed = ir::print(kernel);
    lower_to_llvm(kernel, target_for(kernel, ""));
  } catch (const ValueError&) {  // NOLINT(bugprone-empty-catch): a refusal is an answer
  } catch (const TypeError&) {   // NOLINT(bugprone-empty-catch)
  }
  if (!printed.empty())
    ensure(ir::print(ir::parse(printed)) == printed, "text reads back the same");
  return 0;
}
