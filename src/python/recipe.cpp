// Finished kernels, recipes and bundles.
#include "python/operation.h"
#include "recipe/bundle_writer.h"
#include "recipe/document.h"
#include "serve/compile.h"
#include "support/text.h"

namespace rocke::python {
namespace {

using namespace recipe;

Bytes write_bundle(const std::map<std::string, Recipe>& entries,
                   const std::vector<std::string>& calls, const std::vector<std::string>& arches,
                   const std::map<std::string, std::vector<std::string>>& problems,
                   size_t candidates) {
  std::vector<const Target*> targets;
  for (const std::string& arch : arches) targets.push_back(&target(arch));
  BundleWriter writer(targets, compile_replayed);
  for (const auto& [key, entry] : entries) {
    check_key(key);
    writer.add(key, entry);
  }
  for (const auto& [key, texts] : problems) {
    if (!entries.contains(key))
      fail("there are problems for {}, but no such entry.", in_quotes(key));
    for (const std::string& text : texts)
      writer.add_problem(key, entries.at(key), text, candidates);
  }
  for (const std::string& call : calls) writer.add_call("", call, "", candidates);
  return writer.bytes();
}

void bind_recipe(nb::module_& m) {
  nb::class_<Recipe>(m, "Recipe")
      .def_static("read", read_document, "file"_a)
      .def_static(
          "of_plan", [](const PyPlan& plan) { return from_plan(plan.plan, *plan.target); },
          "plan"_a)
      .def_static(
          "of_spec",
          [](std::string_view name, std::string_view spec, const Target& gpu) {
            return from_spec(family(name), spec, gpu);
          },
          "family"_a, "spec"_a, "arch"_a)
      .def_static(
          "of_program",
          [](std::string_view json, const Arguments& given) {
            return from_program(lang::read_program(json), given);
          },
          "program"_a, "arguments"_a)
      .def_static(
          "of_kernel", [](const ir::KernelDef& kernel) { return finish({kernel}); }, "kernel"_a,
          WithoutGil())
      .def_prop_ro("finished",
                   [](const Recipe& self) { return self.kind == Recipe::Kind::Finished; })
      .def_ro("name", &Recipe::name)
      .def_ro("arch", &Recipe::arch)
      .def_ro("text", &Recipe::text)
      .def_prop_ro("parameters", defaults_of)
      .def("with_arguments", with_arguments, "arguments"_a)
      .def(
          "build",
          [](const Recipe& self, std::string_view arch) {
            return replay(self, target_of(self, arch)).definition;
          },
          "arch"_a, WithoutGil())
      .def("to_cbor", to_cbor)
      .def("to_json", to_json);
  m.def(
      "finished_kernel",
      [](std::string name, std::string arch, std::string text) {
        return Recipe{.name = std::move(name), .arch = std::move(arch), .text = std::move(text)};
      },
      "name"_a, "arch"_a, "text"_a);
}

void bind_recipe_part(nb::module_& m) {
  bind_recipe(m);
  nb::class_<Bundle>(m, "Bundle")
      .def_static(
          "of_file", [](const nb::bytes& path) { return Bundle(Archive::of_file(path.c_str())); },
          "path"_a)
      .def_static(
          "of_bytes",
          [](std::span<const uint8_t> file) {
            return Bundle(Archive::owning({file.begin(), file.end()}));
          },
          "file"_a)
      .def_prop_ro("keys",
                   [](const Bundle& self) {
                     std::vector<std::string> keys;
                     for (Bundle::Entry& entry : self.entries())
                       if (keys.empty() || keys.back() != entry.key)
                         keys.push_back(std::move(entry.key));
                     return keys;
                   })
      .def_prop_ro("targets", &Bundle::targets)
      .def("has_key", &Bundle::has_key, "key"_a)
      .def("recipe", &Bundle::recipe, "key"_a, "arch"_a)
      .def("code", &Bundle::code, "key"_a, "arch"_a)
      .def("to_json", &Bundle::to_json);
  m.def("write_bundle", write_bundle, "entries"_a, "calls"_a, "arches"_a, "problems"_a,
        "candidates"_a, WithoutGil());
}

const Part kRecipePart(2, bind_recipe_part);

}  // namespace
}  // namespace rocke::python
