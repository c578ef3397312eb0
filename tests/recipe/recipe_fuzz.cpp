// libFuzzer's view of kernels, recipes and bundles as files: any input is refused, or is saved and
// read back the same, and is then refused or lowered. A bundle is refused or upgraded.
#include "recipe/document.h"
#include "recipe/mutation.h"
#include "recipe/upgrade.h"

namespace {

using namespace rocke;
using namespace rocke::recipe;

void use(const Recipe& recipe) {
  const Bytes saved = to_cbor(recipe);
  ensure(to_cbor(read_document(saved)) == saved, "CBOR reads back the same");
  ensure(to_cbor(read_document(as_bytes(to_json(recipe)))) == saved, "and so does its JSON view");
  const Target& gpu = target_of(recipe, "");
  lower(replay(recipe, gpu), gpu, builtin_flavor());
  const Launcher launcher = launcher_of(recipe);
  if (!recipe.call.empty())
    plan_call(parse_call(recipe.call), {gpu, gpu.compute_units}, launcher.config);
}

void use(const Bundle& bundle) {
  bundle.to_json();
  std::vector<const Target*> targets;
  for (const std::string& arch : bundle.targets()) targets.push_back(&target(arch));
  const auto compiler = [](const Kernel&, const Target&) { return Bytes(1); };
  const Bytes once = upgrade(bundle, targets, compiler).file;
  ensure(upgrade(Bundle(Archive::of_memory(once)), targets, compiler).file == once,
         "a second upgrade changes nothing");
}

// A bundle with one more record, whose name is a changed one. Its checksums are right.
Bytes with_a_changed_record(unsigned seed) {
  static const std::map<std::string, Bytes> kept =
      Archive::of_file(KEPT_FILES "/v2/bundle.cbor").records();
  static const std::vector<std::string> names =
      Archive::owning(write_archive(kept)).names_after("");
  std::map<std::string, Bytes> records = kept;
  std::erase_if(records, [](const auto& each) { return each.first.starts_with("binary\n"); });
  const std::string& old = names[seed / 64 % names.size()];
  Bytes name(old.begin(), old.end());
  name.resize(1024);
  name.resize(testing::Mutator(names, seed).mutate(name.data(), old.size(), name.size()));
  records[std::string(as_text(name))] = kept.at(old);
  return write_archive(records);
}

}  // namespace

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t capacity,
                                          unsigned seed) {
  static const std::vector<std::string> seeds = [] {
    std::vector<std::string> files;
    for (const char* name : {"kernel.cbor", "kernel.json", "program.cbor", "program.json",
                             "library.cbor", "library.json", "bundle_without_code.cbor"})
      files.push_back(testing::kept_file(name));
    return files;
  }();
  if (const Bytes file = seed % 64 == 0 ? with_a_changed_record(seed) : Bytes();
      !file.empty() && file.size() <= capacity)
    return std::ranges::copy(file, data).out - data;
  size = testing::Mutator(seeds, seed).mutate(data, size, capacity);
  // With its checksum mended, the damage reaches what is behind it.
  if (size > 10 && as_text({data, size - 4}).ends_with("crc32\x44")) {
    Bytes checksum;
    append_number(checksum, crc32({data, size - 4}), 4);
    std::ranges::copy(checksum, data + size - 4);
  }
  return size;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  try {
    if (looks_like_bundle({data, size}))
      use(Bundle(Archive::of_memory({data, size})));
    else
      use(read_document({data, size}));
  } catch (const ValueError&) {  // NOLINT(bugprone-empty-catch): a refusal is an answer
  } catch (const TypeError&) {   // NOLINT(bugprone-empty-catch)
  }
  return 0;
}
