#include <algorithm>
#include <cstdio>

#include "commands/command.h"
#include "recipe/document.h"
#include "recipe/upgrade.h"
#include "serve/compile.h"
#include "support/parse.h"
#include "support/text.h"

namespace rocke::command {
namespace {

constexpr std::string_view kUsage =
    R"(usage: rocke-bundle create -o FILE [--arch ARCH[,ARCH]...]... [--candidates N|all] ENTRY...
       rocke-bundle list FILE [--json]
       rocke-bundle upgrade FILE -o FILE

upgrade makes a bundle of an earlier release fit this one. It keeps every entry, and compiles the
kernels that have changed. The two files may be the same.

create compiles every entry for every --arch; with none, the bundle holds no code. The same
entries always give the same bytes. An entry is one of

  --call 'OP PROBLEM'   the kernels of a call, such as 'gemm a=f16[64,32] b=f16[32,16]'
  --calls FILE          a call on each line; # starts a comment
  --spec 'FAMILY SPEC'  one kernel of a family, such as 'gemm tile=64x64x32'
  --recipe FILE         a recipe
  --ir FILE             a finished kernel, or the IR's text form

and after it may come

  --key KEY             its key (default: a call's or spec's text, or the kernel's name)
  --config TEXT         a call's configuration, in place of the best --candidates (default: 1)
  --int NAME=VALUE      a new default of a recipe's parameter; --str likewise
  --problem TEXT        a problem that a recipe's launch plan must serve; may be repeated
)";

struct Entry {
  Flag source;
  std::string key, config;
  recipe::Arguments arguments;
  std::vector<std::string> problems;
};

void qualify(Entry& entry, const Flag& flag) {
  const std::string& kind = entry.source.name;
  const bool allowed = flag.name == "--key"      ? kind != "--calls"
                       : flag.name == "--config" ? kind.starts_with("--call")
                                                 : kind == "--recipe";
  if (!allowed) fail<UsageError>("{} does not go with {}.", flag.name, kind);
  if (flag.name == "--key") {
    check_usage(flag, [&] { recipe::check_key(flag.value); });
    entry.key = flag.value;
  } else if (flag.name == "--config") {
    entry.config = flag.value;
  } else if (flag.name == "--problem") {
    entry.problems.push_back(flag.value);
  } else {
    add_argument(entry.arguments, flag);
  }
}

void add_calls(recipe::BundleWriter& writer, std::string_view text, std::string_view config,
               size_t candidates) {
  if (text.find('\0') != std::string_view::npos) fail("it has a zero byte. Save it as UTF-8.");
  const std::vector<std::string_view> lines =
      split(text, text.find('\n') == std::string_view::npos ? "\r" : "\n");
  bool any = false;
  for (size_t i = 0; i < lines.size(); ++i) {
    const std::string_view call = lines[i].substr(0, lines[i].find('#'));
    if (normalized(call).empty()) continue;
    any = true;
    try {
      writer.add_call("", call, config, candidates);
    } catch (const Error& error) {
      fail("line {}: {}", i + 1, error.what());
    }
  }
  if (!any) fail("it has no calls.");
}

void add(recipe::BundleWriter& writer, const Entry& entry, const Target& first, size_t candidates) {
  const auto& [kind, value] = entry.source;
  if (kind == "--call") return writer.add_call(entry.key, value, entry.config, candidates);
  if (kind == "--spec") {
    const size_t space = std::min(value.find(' '), value.size());
    return writer.add(
        entry.key.empty() ? value : entry.key,
        recipe::from_spec(family(value.substr(0, space)), value.substr(space), first));
  }
  const recipe::Bytes file = read_input(value);
  if (kind == "--ir") return writer.add(entry.key, recipe::finish(recipe::read_kernel(file)));
  if (kind == "--recipe") {
    const recipe::Recipe saved =
        recipe::with_arguments(recipe::read_document(file), entry.arguments);
    writer.add(entry.key, saved);
    for (const std::string& problem : entry.problems)
      writer.add_problem(entry.key, saved, problem, candidates);
    return;
  }
  add_calls(writer, without_bom(recipe::as_text(file)), entry.config, candidates);
}

size_t read_candidates(const std::string& text) {
  if (text == "all") return SIZE_MAX;
  const size_t count = parse_number<size_t>(text).value_or(0);
  if (count == 0)
    fail<UsageError>("--candidates is {}, but must be a positive number or all.", in_quotes(text));
  return count;
}

void create(std::span<char*> words) {
  std::string output;
  std::vector<const Target*> arches;
  std::vector<Entry> entries;
  size_t candidates = 1;
  for (const Flag& flag : read_flags(
           words, {"-o", "--output", "--arch", "--candidates", "--call", "--calls", "--spec",
                   "--recipe", "--ir", "--key", "--config", "--int", "--str", "--problem"})) {
    const std::string& name = flag.name;
    if (name.empty())
      fail<UsageError>("unexpected {}. Put --recipe or --ir before a file.", in_quotes(flag.value));
    if (name == "-o" || name == "--output") {
      output = flag.value;
    } else if (name == "--arch") {
      for (const std::string_view arch : split(flag.value, ","))
        check_usage(flag, [&] { arches.push_back(&target(arch)); });
    } else if (name == "--candidates") {
      candidates = read_candidates(flag.value);
    } else if (name.starts_with("--call") || name == "--spec" || name == "--recipe" ||
               name == "--ir") {
      entries.push_back({flag});
    } else {
      if (entries.empty()) fail<UsageError>("{} comes after the entry that it is for.", name);
      qualify(entries.back(), flag);
    }
  }
  if (output.empty() || entries.empty())
    fail<UsageError>("create needs -o FILE and at least one entry.");
  std::ranges::sort(arches, {}, &Target::name);
  recipe::BundleWriter writer(arches, compile_replayed);
  for (const Entry& entry : entries) {
    try {
      add(writer, entry, arches.empty() ? recipe::target_of({}, "") : *arches[0], candidates);
    } catch (const Error& error) {
      fail("{} {}: {}", entry.source.name, in_quotes(entry.source.value), error.what());
    }
  }
  write_output(output, writer.bytes());
}

void list(std::span<char*> words) {
  std::vector<Flag> flags = read_flags(words, {}, {"--json"});
  const bool json =
      std::erase_if(flags, [](const Flag& flag) { return flag.name == "--json"; }) > 0;
  if (flags.size() != 1) fail<UsageError>("list takes one file.");
  const recipe::Bundle bundle = open_bundle(flags[0].value);
  if (json) return write_output("-", recipe::as_bytes(bundle.to_json()));
  const std::vector<std::string> arches = bundle.targets();
  std::string text = format("made by rocke {}, with code for {}\n", in_quotes(bundle.producer()),
                            arches.empty() ? "no target" : join(arches));
  for (const auto& [key, arch] : bundle.entries()) {
    const bool finished = bundle.recipe(key, arch).kind == recipe::Recipe::Kind::Finished;
    text +=
        format("{}  {:8} {}\n", finished ? "kernel" : "recipe", arch.empty() ? "any" : arch, key);
  }
  write_output("-", recipe::as_bytes(text));
}

void upgrade(std::span<char*> words) {
  std::vector<Flag> flags = read_flags(words, {"-o", "--output"});
  std::ranges::sort(flags, {}, &Flag::name);
  if (flags.size() != 2 || !flags[0].name.empty() || flags[1].name.empty())
    fail<UsageError>("upgrade takes one file and -o FILE.");
  const recipe::Bundle old = open_bundle(flags[0].value);
  std::vector<const Target*> targets;
  for (const std::string& arch : old.targets()) targets.push_back(&target(arch));
  const recipe::Upgraded upgraded = recipe::upgrade(old, targets, compile_replayed);
  for (const std::string& refusal : upgraded.refused)
    std::fputs(format("rocke-bundle: note: this release refuses {}\n", refusal).c_str(), stderr);
  write_output(flags[1].value, upgraded.file);
}

void dispatch(std::span<char*> words) {
  const std::string_view verb = words.empty() ? "" : words[0];
  if (verb == "create") return create(words.subspan(1));
  if (verb == "list") return list(words.subspan(1));
  if (verb == "upgrade") return upgrade(words.subspan(1));
  fail<UsageError>("the first word must be create, list or upgrade.");
}

}  // namespace
}  // namespace rocke::command

int main(int count, char** words) {
  using namespace rocke::command;
  return run("rocke-bundle", kUsage, {words, static_cast<size_t>(count)}, dispatch);
}
