// What needs LLVM: the functions of rocke/rocke.h, and the emulator.
#include "capi/core/handles.h"
#include "capi/runtime/handles.h"
#include "emit/llvm.h"
#include "ops/devices.h"
#include "recipe/upgrade.h"
#include "rocke/rocke.h"
#include "serve/compile.h"

using namespace rocke;
using namespace rocke::capi;

namespace {

rocke_op compiling(const recipe::Launcher& launcher, bool registered) {
  const auto executor = registered ? Executor::of(launcher.operation->name)
                                   : std::make_shared<Executor>(launcher.operation);
  return {launcher, std::bind_front(&Executor::prepare, executor)};
}

}  // namespace

std::shared_ptr<Device> capi::device_named(std::string_view name) {
  return name.empty() ? default_device().device : open_device(name);
}

std::optional<Upgrader> capi::upgrader_of(const rocke_bundle& bundle) {
  const auto upgraded = [bundle](const Target& target) {
    return bundle.upgraded->get("", target, [&] {
      const auto later = [](const recipe::Kernel&, const Target&) { return recipe::Bytes(); };
      return recipe::Bundle(
          recipe::Archive::owning(recipe::upgrade(*bundle.bundle, {&target}, later).file));
    });
  };
  return Upgrader{upgraded, compile_replayed};
}

rocke_status rocke_kernel_compile(const rocke_kernel* kernel, const char* arch,
                                  rocke_bytes** binary) {
  return create(binary, [&] {
    const recipe::Kernel& held = required(kernel, "kernel").kernel;
    return std::string(
        recipe::as_text(compile_replayed(held, target_for(held.definition, text_or_empty(arch)))));
  });
}

rocke_status rocke_op_find(const char* name, rocke_op** op) {
  return create(
      op, [&] { return compiling(recipe::launcher_of(operation(text(name, "name"))), true); });
}

rocke_status rocke_op_from_recipe(const rocke_recipe* recipe, const rocke_parameter* parameters,
                                  size_t count, rocke_op** op) {
  return create(op, [&] {
    const recipe::Recipe bound = required(recipe, "recipe").at(parameters, count);
    return compiling(recipe::launcher_of(bound), bound.kind == recipe::Recipe::Kind::Library);
  });
}
