#include "recipe/replay.h"

#include "commands/command.h"
#include "ir/text.h"
#include "recipe/document.h"
#include "serve/compile.h"
#include "support/text.h"

namespace rocke::command {
namespace {

constexpr std::string_view kUsage =
    R"(usage: rocke-replay (--ir FILE | --recipe FILE | --bundle FILE --key KEY) [flags]

Builds a saved kernel, with no Python. A FILE of - is standard input.

  --ir FILE          a finished kernel, or the IR's text form
  --recipe FILE      a recipe, in CBOR or JSON
  --bundle FILE      a bundle, with the --key of an entry
  --arch ARCH        the target (default: the file's own, else gfx950)
  --flavor FLAVOR    llvm20, llvm22 or llvm23 (default: ROCKE_LLVM_FLAVOR, else llvm22)
  --int NAME=VALUE   an integer parameter; may be repeated
  --str NAME=VALUE   a string parameter; may be repeated
  --emit FORM        ll (default), binary, ir, or the recipe at these parameters as json or cbor
  -o FILE            default: standard output
)";

void replay(std::span<char*> words) {
  std::map<std::string, std::string> flags;
  recipe::Arguments arguments;
  for (const Flag& flag :
       read_flags(words, {"--ir", "--recipe", "--bundle", "--key", "--arch", "--flavor", "--int",
                          "--str", "--emit", "-o", "--output"})) {
    if (flag.name.empty())
      fail<UsageError>("unexpected {}. Put --ir, --recipe or --bundle before a file.",
                       in_quotes(flag.value));
    if (flag.name == "--arch") check_usage(flag, [&] { target(flag.value); });
    if (flag.name == "--flavor") check_usage(flag, [&] { llvm_flavor(flag.value); });
    if (flag.name == "--int" || flag.name == "--str")
      add_argument(arguments, flag);
    else if (!flags.emplace(flag.name == "--output" ? "-o" : flag.name, flag.value).second)
      fail<UsageError>("{} is given twice.", flag.name);
  }
  if (flags.count("--ir") + flags.count("--recipe") + flags.count("--bundle") != 1)
    fail<UsageError>("give one of --ir, --recipe and --bundle.");
  if (flags.count("--bundle") != flags.count("--key"))
    fail<UsageError>("--bundle and --key go together.");
  if (flags.contains("--ir") && !arguments.empty())
    fail<UsageError>("a finished kernel has no parameters.");
  flags.insert({{"--emit", "ll"}, {"-o", "-"}});
  const std::string form = normalized(flags["--emit"]);
  if (form != "ll" && form != "binary" && form != "ir" && form != "json" && form != "cbor")
    fail<UsageError>("--emit is {}, but must be ll, binary, ir, json or cbor.", in_quotes(form));
  const std::string& arch = flags["--arch"];

  const recipe::Recipe saved = recipe::with_arguments(
      flags.contains("--ir")       ? recipe::finish(recipe::read_kernel(read_input(flags["--ir"])))
      : flags.contains("--recipe") ? recipe::read_document(read_input(flags["--recipe"]))
                                   : open_bundle(flags["--bundle"]).recipe(flags["--key"], arch),
      arguments);
  const auto write = [&](std::span<const uint8_t> bytes) { write_output(flags["-o"], bytes); };
  if (form == "json") return write(recipe::as_bytes(recipe::to_json(saved)));
  if (form == "cbor") return write(recipe::to_cbor(saved));
  const Target& gpu = recipe::target_of(saved, arch);
  const recipe::Kernel kernel = recipe::replay(saved, gpu);
  if (form == "binary") return write(compile_as_flavor(kernel, gpu, flags["--flavor"]));
  if (form == "ir") return write(recipe::as_bytes(ir::print(kernel.definition)));
  write(recipe::as_bytes(recipe::lower(kernel, gpu, recipe::flavor_or_default(flags["--flavor"]))));
}

}  // namespace
}  // namespace rocke::command

int main(int count, char** words) {
  using namespace rocke::command;
  return run("rocke-replay", kUsage, {words, static_cast<size_t>(count)}, replay);
}
