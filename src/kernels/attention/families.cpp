#include "kernels/attention/families.h"

#include "support/format.h"

namespace rocke {
namespace {

using namespace attention;

template <ir::KernelDef (*build)(const Spec&, const Target&)>
const Family& family_of(const char* name) {
  static const Family family{name, [](const Settings& spec, const Target& target) {
                               return build(spec.as<Spec>(), target);
                             }};
  return family;
}

}  // namespace

const Family& attention_family() { return family_of<build_forward>("attention"); }
const Family& attention_lists_family() { return family_of<build_lists>("attention_lists"); }
const Family& attention_seen_family() { return family_of<build_seen>("attention_seen"); }
const Family& attention_merge_family() { return family_of<build_merge>("attention_merge"); }
const Family& attention_append_family() { return family_of<build_append>("attention_append"); }
const Family& attention_stats_family() { return family_of<build_stats>("attention_stats"); }
const Family& attention_backward_family() {
  return family_of<build_backward>("attention_backward");
}
const Family& attention_dq_family() { return family_of<build_dq>("attention_dq"); }

std::string attention::kernel_name(std::string_view stem, const Spec& spec) {
  return format("{}_{}_d{}_{}x{}", stem, name(spec.dtype()), spec.dims[0], spec.config.tile[0],
                spec.config.tile[1]);
}

}  // namespace rocke
