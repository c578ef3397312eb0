// Kernels and recipes.
#include "capi/core/handles.h"
#include "emit/llvm.h"
#include "ir/text.h"
#include "recipe/document.h"
#include "support/text.h"
#include "target/names.h"

using namespace rocke;
using namespace rocke::capi;

const char* rocke_target_name(size_t index) {
  const DelayFork delay;
  static const std::vector<std::string> names = known_arches();
  return index < names.size() ? names[index].c_str() : nullptr;
}

const char* rocke_family_name(size_t index) {
  const DelayFork delay;
  return index < families().size() ? families()[index]->name.c_str() : nullptr;
}

const char* rocke_op_name(size_t index) {
  const DelayFork delay;
  return index < operations().size() ? operations()[index]->name.c_str() : nullptr;
}

rocke_status rocke_kernel_from_spec(const char* name, const char* spec, const char* arch,
                                    rocke_kernel** kernel) {
  return create(kernel, [&] {
    return recipe::Kernel{family(text(name, "family"))
                              .build(text(spec, "spec"), target_for({}, text_or_empty(arch)))};
  });
}

rocke_status rocke_kernel_read(const void* data, size_t size, rocke_kernel** kernel) {
  return create(kernel, [&] { return recipe::read_kernel(memory(data, size)); });
}

const char* rocke_kernel_symbol(const rocke_kernel* kernel) {
  return kernel ? kernel->symbol.c_str() : "";
}

rocke_status rocke_kernel_print(const rocke_kernel* kernel, rocke_bytes** printed) {
  return create(printed, [&] { return ir::print(required(kernel, "kernel").kernel.definition); });
}

rocke_status rocke_kernel_save(const rocke_kernel* kernel, rocke_bytes** file) {
  return create(file, [&] {
    return std::string(
        recipe::as_text(recipe::to_cbor(recipe::finish(required(kernel, "kernel").kernel))));
  });
}

rocke_status rocke_kernel_lower(const rocke_kernel* kernel, const char* arch, const char* flavor,
                                rocke_bytes** llvm_ir) {
  return create(llvm_ir, [&] {
    const recipe::Kernel& held = required(kernel, "kernel").kernel;
    return recipe::lower(held, target_for(held.definition, text_or_empty(arch)),
                         recipe::flavor_or_default(text_or_empty(flavor)));
  });
}

void rocke_kernel_free(rocke_kernel* kernel) { delete kernel; }

rocke_recipe::rocke_recipe(recipe::Recipe read) : recipe(std::move(read)) {
  for (const auto& [name, value] : recipe.parameters) {
    const auto* string = std::get_if<std::string>(&value);
    parameters.push_back(
        {name.c_str(), string ? string->c_str() : nullptr, string ? 0 : std::get<int64_t>(value)});
  }
}

recipe::Recipe rocke_recipe::at(const rocke_parameter* given, size_t count) const {
  recipe::Arguments arguments;
  for (const rocke_parameter& each : items(given, count, "parameters")) {
    const std::string_view name = text(each.name, "a parameter's name");
    if (!arguments.emplace(name, each.text ? recipe::Value(each.text) : recipe::Value(each.integer))
             .second)
      fail("parameter {} is given twice.", in_quotes(name));
  }
  return recipe::with_arguments(recipe, arguments);
}

rocke_status rocke_recipe_read(const void* data, size_t size, rocke_recipe** recipe) {
  return create(recipe, [&] { return recipe::read_document(memory(data, size)); });
}

rocke_status rocke_recipe_read_file(const char* path, rocke_recipe** recipe) {
  return create(recipe, [&] {
    return recipe::read_document(
        recipe::read_file(&required(path, "path"), recipe::kMaxDocumentBytes));
  });
}

rocke_status rocke_recipe_from_bundle(const rocke_bundle* bundle, const char* key, const char* arch,
                                      rocke_recipe** recipe) {
  return create(recipe, [&] {
    return required(bundle, "bundle").bundle->recipe(text(key, "key"), text_or_empty(arch));
  });
}

const rocke_parameter* rocke_recipe_parameters(const rocke_recipe* recipe, size_t* count) {
  if (count) *count = recipe ? recipe->parameters.size() : 0;
  return recipe ? recipe->parameters.data() : nullptr;
}

rocke_status rocke_recipe_replay(const rocke_recipe* recipe, const char* arch,
                                 const rocke_parameter* parameters, size_t count,
                                 rocke_kernel** kernel) {
  return create(kernel, [&] {
    const recipe::Recipe bound = required(recipe, "recipe").at(parameters, count);
    return recipe::replay(bound, recipe::target_of(bound, text_or_empty(arch)));
  });
}

void rocke_recipe_free(rocke_recipe* recipe) { delete recipe; }
