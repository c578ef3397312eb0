#include "commands/command.h"

#include <algorithm>
#include <csignal>
#include <cstdio>

#include "recipe/document.h"
#include "support/files.h"
#include "support/parse.h"
#include "support/system.h"
#include "support/text.h"

namespace rocke::command {

std::vector<Flag> read_flags(std::span<char*> words, const std::vector<std::string_view>& valued,
                             const std::vector<std::string_view>& switches) {
  std::vector<Flag> flags;
  for (size_t i = 0; i < words.size(); ++i) {
    const std::string word = words[i];
    const std::string name = word.substr(0, word.find('='));
    if (!word.starts_with('-') || word == "-")
      flags.push_back({"", word});
    else if (std::ranges::count(switches, word) > 0)
      flags.push_back({word, ""});
    else if (std::ranges::count(valued, name) == 0)
      fail<UsageError>("unknown flag {}.", in_quotes(word));
    else if (name == word && i + 1 == words.size())
      fail<UsageError>("{} needs a value.", name);
    else
      flags.push_back({name, name == word ? words[++i] : word.substr(name.size() + 1)});
  }
  return flags;
}

void add_argument(recipe::Arguments& arguments, const Flag& flag) {
  const size_t equals = flag.value.find('=');
  if (equals == 0 || equals == std::string::npos)
    fail<UsageError>("{} takes NAME=VALUE, not {}.", flag.name, in_quotes(flag.value));
  const std::string name = flag.value.substr(0, equals);
  const std::string text = flag.value.substr(equals + 1);
  const auto number = parse_number<int64_t>(text);
  if (flag.name == "--int" && !number)
    fail<UsageError>("--int {}: the value is not an integer of 64 bits.", in_quotes(flag.value));
  if (!arguments.emplace(name, flag.name == "--int" ? recipe::Value(*number) : recipe::Value(text))
           .second)
    fail<UsageError>("parameter {} is given twice.", in_quotes(name));
}

void check_usage(const Flag& flag, const std::function<void()>& read) {
  try {
    read();
  } catch (const ValueError& error) {
    fail<UsageError>("{}: {}", flag.name, error.what());
  }
}

recipe::Bytes read_input(const std::string& path) {
  return recipe::read_file(path == "-" ? "/dev/stdin" : path, recipe::kMaxDocumentBytes);
}

recipe::Bundle open_bundle(const std::string& path) {
  return recipe::Bundle(path == "-" ? recipe::Archive::owning(read_input(path))
                                    : recipe::Archive::of_file(path));
}

void write_output(const std::string& path, std::span<const uint8_t> bytes) {
  if (path != "-") return replace_file(path, bytes);
  const bool written = bytes.empty() || std::fwrite(bytes.data(), bytes.size(), 1, stdout) == 1;
  if (!written || std::fflush(stdout) != 0) recipe::fail_on_file("write", path);
}

int run(std::string_view name, std::string_view usage, std::span<char*> argv,
        const std::function<void(std::span<char*>)>& body) {
  const std::span<char*> words = argv.subspan(argv.empty() ? 0 : 1);
  const auto given = [&](std::string_view flag) { return std::ranges::count(words, flag) > 0; };
  // A write past the limit on file size then fails, and its temporary file is removed.
  std::signal(SIGXFSZ, SIG_IGN);
  try {
    if (given("--help") || given("-h"))
      write_output("-", recipe::as_bytes(usage));
    else if (given("--version"))
      write_output("-", recipe::as_bytes(format("{} {}\n", name, version())));
    else
      body(words);
    return 0;
  } catch (const UsageError& error) {
    std::fputs(format("{0}: {1}\nSee {0} --help.\n", name, error.what()).c_str(), stderr);
    return 2;
  } catch (const std::exception& error) {
    std::fputs(format("{}: {}\n", name, error.what()).c_str(), stderr);
    return 1;
  }
}

}  // namespace rocke::command
