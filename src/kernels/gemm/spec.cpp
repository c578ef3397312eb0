#include "kernels/gemm/spec.h"

#include <algorithm>

#include "support/error.h"
#include "support/numbers.h"
#include "support/text.h"

namespace rocke {
namespace {

using namespace tile;

void check_fields(const GemmSpec& spec) {
  const GemmConfig& config = spec.config;
  const GemmForm& form = spec.form;
  check_range("the name's length", std::ssize(spec.name), 0, ir::kMaxNameBytes);
  if (form.a.dtype != form.b.dtype || (form.a.dtype != DType::F16 && form.a.dtype != DType::BF16))
    fail("a and b must be both f16 or both bf16, not {} and {}.", name(form.a.dtype),
         name(form.b.dtype));
  const auto check_float = [](std::string_view what, DType type) {
    if (type != DType::F16 && type != DType::BF16 && type != DType::F32)
      fail("{} must be f16, bf16 or f32, not {}.", what, name(type));
  };
  check_float("the result", form.c.dtype);
  if (form.bias) check_float("the bias", form.bias->matrix.dtype);
  if (form.bias) check_form("bias", form.bias->matrix.memory, form.bias->matrix.dtype);
  if (form.arguments == GemmArguments::Packed && (form.bias || form.alpha || form.beta))
    fail("rocKE's arguments have no bias, alpha or beta.");
  if (form.arguments == GemmArguments::Packed &&
      (config.pipeline.engine == CopyEngine::Tma || config.store == StorePath::Tma))
    fail("rocKE's arguments have no tensor maps, which TMA needs.");
}

}  // namespace

std::vector<Setting> settings_of(GemmSpec& spec) {
  GemmForm& form = spec.form;
  // "f32:r4:n" varies along n alone, and "f32:r4:" is one number.
  const auto show_bias = [&form]() -> std::string {
    if (!form.bias) return "none";
    const auto [rows, columns] = form.bias->varies;
    return format("{}:{}:{}{}", name(form.bias->matrix.dtype),
                  Setting("bias", form.bias->matrix.memory).show(), rows ? "m" : "",
                  columns ? "n" : "");
  };
  const auto read_bias = [&form](std::string_view text) {
    form.bias.reset();
    if (text == "none") return;
    const std::vector<std::string_view> parts = split(text, ":");
    if (parts.size() != 3 || std::string_view("mn").find(parts[2]) == std::string_view::npos)
      fail("bias is {}, but must be none, or like f32:r4:n.", in_quotes(text));
    form.bias = {{parse_dtype(parts[0])}, {parts[2].starts_with('m'), parts[2].ends_with('n')}};
    Setting("bias", form.bias->matrix.memory).read(parts[1]);
  };
  std::vector<Setting> settings = {
      {"dtype", [&form] { return std::string(name(form.a.dtype)); },
       [&form](std::string_view text) { form.a.dtype = form.b.dtype = parse_dtype(text); }},
      {"out_dtype", form.c.dtype},
      {"a", form.a.memory},
      {"b", form.b.memory},
      {"c", form.c.memory},
      {"bias", show_bias, read_bias},
      {"alpha", form.alpha},
      {"beta", form.beta},
      {"activation", [&form] { return std::string(name(form.activation)); },
       [&form](std::string_view text) { form.activation = parse_activation(text); }},
      {"batched", form.batched},
      {"arguments", form.arguments, {"strided", "packed"}},
  };
  for (Setting& setting : settings_of(spec.config)) settings.push_back(std::move(setting));
  return settings;
}

std::string kernel_name(const GemmSpec& spec) {
  if (!spec.name.empty()) return ir::symbol_name(spec.name);
  const GemmForm& form = spec.form;
  // As in rocKE's layouts: R for row-major and C for column-major, of a, of b as K x N, and of c.
  return format("gemm_{}_{}_{}{}{}_{}", name(form.a.dtype), name(form.c.dtype),
                "cr"[form.a.memory.inner], "rc"[form.b.memory.inner], "cr"[form.c.memory.inner],
                join(spec.config.tile, "x"));
}

GemmPlan plan_gemm(const GemmSpec& spec, const Target& target) {
  try {
    check_fields(spec);
    return {spec, &target,
            plan_main_loop(spec.config, {spec.form.a, spec.form.b, spec.form.c}, target)};
  } catch (const ValueError& error) {
    fail("gemm spec {} on {}: {}",
         in_quotes(spec.name.empty() ? to_string(spec.config) : spec.name), target.name,
         error.what());
  }
}

}  // namespace rocke
