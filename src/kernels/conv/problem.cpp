#include "kernels/conv/problem.h"

#include <algorithm>

#include "kernels/common/views.h"
#include "support/error.h"

namespace rocke {
namespace {

const std::vector<std::string_view> kKernelNames = {"implicit", "depthwise", "grouped", "gemm",
                                                    "stem"};

ConvConfig::Kernel kernel_with(std::string_view setting) {
  using enum ConvConfig::Kernel;
  if (setting == "rows") return Stem;
  if (setting == "halo" || setting == "occupancy") return Grouped;
  for (const std::string_view key : {"width", "columns", "strips", "ahead"})
    if (setting == key) return Depthwise;
  return Implicit;
}

}  // namespace

int64_t ConvProblem::phases() const {
  int64_t product = 1;
  for (const PatchAxis& axis : phased) product *= axis.stride;
  return product;
}

ConvProblem ConvProblem::with_unit_axis(int axis) const {
  ConvProblem made = *this;
  made.patches.x = with_axis(patches.x, axis + 1);
  made.patches.axes.emplace(made.patches.axes.begin() + axis);
  made.w = with_axis(w, axis + 2);
  made.y = with_axis(y, axis + 1);
  if (residual) made.residual = with_axis(*residual, axis + 1);
  if (!phased.empty()) made.phased.emplace(made.phased.begin() + axis);
  return made;
}

void ConvConfig::check() const {
  for (const std::string_view key : named) {
    if (pixels && key != "pixels")
      fail(
          "pixels chooses the direct kernel, which has no other setting. Give it alone, or leave "
          "it out.");
    if (key != "kernel" && kernel_with(key) != kernel)
      fail("{} is a setting of kernel={}, not of kernel={}.", key,
           kKernelNames[static_cast<size_t>(kernel_with(key))],
           kKernelNames[static_cast<size_t>(kernel)]);
  }
}

std::vector<Setting> settings_of(ConvConfig& config) {
  std::vector<Setting> all = settings_of(config.loop);
  all.emplace_back(
      "pixels", [&config] { return config.pixels ? format("{}", *config.pixels) : ""; },
      [&config](std::string_view text) { Setting("pixels", config.pixels.emplace()).read(text); });
  all.insert(all.end(), {{"split_k", config.split_k},
                         {"kernel", config.kernel, kKernelNames},
                         {"width", config.width},
                         {"columns", config.columns},
                         {"strips", config.strips},
                         {"ahead", config.ahead},
                         {"halo", config.halo},
                         {"occupancy", config.occupancy},
                         {"rows", config.rows}});
  for (Setting& each : all)
    each.read = [&config, key = each.key, read = each.read](std::string_view text) {
      config.named.push_back(key);
      read(text);
    };
  return all;
}

Setting pass_setting(ConvPass& pass) { return {"pass", pass, {"forward", "data", "weights"}}; }

std::string_view suffix_of(ConvPass pass) {
  return std::array{"", "_data_grad", "_weight_grad"}.at(static_cast<size_t>(pass));
}

}  // namespace rocke
