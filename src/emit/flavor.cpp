#include "emit/flavor.h"

#include <array>

#include "support/error.h"
#include "support/text.h"

namespace rocke {
namespace {

// clang-format off
#define ROCKE_NARROW_SPACES "p:64:64-p1:64:64-p2:32:32-p3:32:32-p4:64:64-p5:32:32-p6:32:32-p7:160:256:256:32-"
#define ROCKE_ALIGNMENTS "i64:64-v16:16-v24:32-v32:32-v48:64-v96:128-v192:256-v256:256-v512:512-" \
                         "v1024:1024-v2048:2048-n32:64-S32-A5-G1-ni:7:8:9"

constexpr auto kFlavors = std::to_array<Flavor>({
    {"llvm20", 20, "e-" ROCKE_NARROW_SPACES "p8:128:128-p9:192:256:256:32-" ROCKE_ALIGNMENTS,
     R"("amdgpu-no-agpr")", "p1", "bitcast", "i32", "amdgpu-as"},
    {"llvm22", 22, "e-m:e-" ROCKE_NARROW_SPACES "p8:128:128:128:48-p9:192:256:256:32-" ROCKE_ALIGNMENTS,
     R"("amdgpu-agpr-alloc"="0")", "p8.p1", "zext", "i64", "amdgpu-synchronize-as"},
    {"llvm23", 23, "e-m:e-" ROCKE_NARROW_SPACES "p8:128:128:128:48-p9:192:256:256:32-" ROCKE_ALIGNMENTS,
     R"("amdgpu-agpr-alloc"="0")", "p8.p1", "zext", "i64", "amdgpu-synchronize-as"},
});
// clang-format on

}  // namespace

const Flavor& llvm_flavor(std::string_view name) {
  const std::string wanted = normalized(name);
  for (const Flavor& flavor : kFlavors)
    if (flavor.name == wanted) return flavor;
  fail("unknown LLVM flavor {}. The flavors are {}.", in_quotes(name),
       join(kFlavors, ", ", [](const Flavor& flavor) { return flavor.name; }));
}

const Flavor& builtin_flavor() { return flavor_for_llvm(22); }

const Flavor& flavor_for_llvm(int major) {
  const Flavor* newest = kFlavors.data();
  for (const Flavor& flavor : kFlavors)
    if (flavor.llvm_major <= major) newest = &flavor;
  return *newest;
}

}  // namespace rocke
