// Every op and family of the library.
#include <algorithm>

#include "kernels/operation.h"
#include "support/error.h"
#include "support/text.h"

namespace rocke {

// One line for each. NAME_operation() and NAME_family() are defined in the family's own folder.
// clang-format off
#define ROCKE_REGISTRY(OPERATION, FAMILY) \
  FAMILY(zero) \
  OPERATION(gemm) OPERATION(grouped_gemm) FAMILY(gemm) FAMILY(gemm_finish) FAMILY(gemm_repack) \
  OPERATION(contract) OPERATION(tf32_probe) FAMILY(tf32_probe) \
  /* attention */ \
  OPERATION(attention) OPERATION(paged_attention) OPERATION(attention_backward) OPERATION(append_kv) \
  FAMILY(attention) FAMILY(attention_lists) FAMILY(attention_merge) FAMILY(attention_append) \
  FAMILY(attention_seen) FAMILY(attention_stats) FAMILY(attention_backward) FAMILY(attention_dq) \
  /* convolution and experts */ \
  OPERATION(conv1d) OPERATION(conv2d) OPERATION(conv3d) FAMILY(conv_implicit) FAMILY(conv_direct) \
  OPERATION(conv_data_grad) OPERATION(conv_weight_grad) \
  OPERATION(max_pool) OPERATION(avg_pool) OPERATION(im2col) FAMILY(pool) \
  OPERATION(topk_softmax) OPERATION(moe_sort) OPERATION(fused_moe) \
  FAMILY(topk_softmax) FAMILY(moe_sort) FAMILY(moe_rows) FAMILY(moe_combine) \
  /* linear attention */ \
  OPERATION(gated_delta_rule) FAMILY(delta_chunks) FAMILY(delta_scan) \
  OPERATION(gated_delta_step) FAMILY(delta_step) \
  /* rows and elements */ \
  OPERATION(rms_norm) OPERATION(layer_norm) OPERATION(smooth_quant) FAMILY(norm) \
  OPERATION(softmax) FAMILY(softmax) \
  OPERATION(reduce) FAMILY(reduce) \
  OPERATION(rotary) FAMILY(rotary) \
  OPERATION(elementwise) FAMILY(elementwise) \
  OPERATION(cast) OPERATION(permute) FAMILY(copy) FAMILY(transpose)

// clang-format on

#define ROCKE_DECLARE_OPERATION(name) const Operation& name##_operation();
#define ROCKE_DECLARE_FAMILY(name) const Family& name##_family();
#define ROCKE_LIST_OPERATION(name) &name##_operation(),
#define ROCKE_LIST_FAMILY(name) &name##_family(),
#define ROCKE_SKIP(name)

ROCKE_REGISTRY(ROCKE_DECLARE_OPERATION, ROCKE_DECLARE_FAMILY)

namespace {

template <class Entry>
const Entry& named(const std::vector<const Entry*>& entries, std::string_view what,
                   std::string_view name) {
  const auto found = std::ranges::find(entries, normalized(name), &Entry::name);
  if (found != entries.end()) return **found;
  fail("unknown {} {}. There are: {}.", what, in_quotes(name),
       join(entries, ", ", [](const Entry* e) { return e->name; }));
}

}  // namespace

const std::vector<const Operation*>& operations() {
  static const std::vector<const Operation*> all = {
      ROCKE_REGISTRY(ROCKE_LIST_OPERATION, ROCKE_SKIP)};
  return all;
}

const std::vector<const Family*>& families() {
  static const std::vector<const Family*> all = {ROCKE_REGISTRY(ROCKE_SKIP, ROCKE_LIST_FAMILY)};
  return all;
}

const Operation& operation(std::string_view name) { return named(operations(), "op", name); }
const Family& family(std::string_view name) { return named(families(), "family", name); }

}  // namespace rocke
