// Every op and family of the library.
#include <algorithm>

#include "kernels/operation.h"
#include "support/error.h"
#include "support/text.h"

namespace rocke {

// NAME_operation() is defined in the op's own source, and names its families.
// clang-format off
#define ROCKE_OPERATIONS(OP) \
  OP(gemm) OP(grouped_gemm) OP(contract) OP(tf32_probe) OP(pack_weight) \
  OP(attention) OP(paged_attention) OP(attention_backward) OP(append_kv) \
  OP(conv1d) OP(conv2d) OP(conv3d) OP(conv_data_grad) OP(conv_weight_grad) \
  OP(max_pool) OP(avg_pool) OP(im2col) \
  OP(topk_softmax) OP(moe_sort) OP(fused_moe) \
  OP(gated_delta_rule) OP(gated_delta_step) \
  OP(rms_norm) OP(layer_norm) OP(smooth_quant) OP(softmax) OP(reduce) OP(rotary) \
  OP(argmax) \
  OP(embedding) \
  OP(route) \
  OP(sample) \
  OP(penalize) \
  OP(topk) \
  OP(cumsum) \
  OP(causal_conv1d) \
  OP(write_kv) \
  OP(merge_attention) \
  OP(append_attention) \
  OP(causal_conv1d_backward) \
  OP(linear_cross_entropy) \
  OP(linear_cross_entropy_backward) \
  OP(rescale) \
  OP(embedding_backward) \
  OP(activation_backward) \
  OP(gemm_activation) \
  OP(gemm_activation_backward) \
  OP(rms_norm_backward) \
  OP(layer_norm_backward) \
  OP(softmax_backward) \
  OP(rotary_backward) \
  OP(route_backward) \
  OP(grouped_gemm_backward) \
  OP(fused_moe_forward) \
  OP(fused_moe_backward) \
  OP(gated_delta_rule_backward) \
  OP(attention_bias_backward) \
  OP(elementwise) OP(cast) OP(permute)
// clang-format on

#define ROCKE_DECLARE(name) Operation name##_operation();
#define ROCKE_LIST(name) kept<name##_operation>(),

ROCKE_OPERATIONS(ROCKE_DECLARE)

namespace {

template <Operation (*describe)()>
const Operation* kept() {
  static const Operation op = describe();
  return &op;
}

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
  static const std::vector<const Operation*> all = {ROCKE_OPERATIONS(ROCKE_LIST)};
  return all;
}

const std::vector<const Family*>& families() {
  static const std::vector<const Family*> all = [] {
    std::vector<const Family*> found = {&zero_family()};
    for (const Operation* op : operations())
      for (const Family* each : op->families)
        if (std::ranges::count(found, each) == 0) found.push_back(each);
    return found;
  }();
  return all;
}

const Operation& operation(std::string_view name) { return named(operations(), "op", name); }
const Family& family(std::string_view name) { return named(families(), "family", name); }

}  // namespace rocke
