// What rocke-bundle and rocke-replay share: flags, files and exit codes.
#pragma once

#include <functional>

#include "recipe/bundle.h"

namespace rocke::command {

// The exit code is 2.
class UsageError : public Error {
 public:
  using Error::Error;
};

struct Flag {
  std::string name;  // "--arch"; empty for a word that is no flag
  std::string value;
};

// In the order given. `valued` take a value, as "--arch A" or "--arch=A"; `switches` take none.
std::vector<Flag> read_flags(std::span<char*> words, const std::vector<std::string_view>& valued,
                             const std::vector<std::string_view>& switches = {});

// Of --int NAME=VALUE or --str NAME=VALUE.
void add_argument(recipe::Arguments& arguments, const Flag& flag);

// Runs `read` on the value of a flag. If it refuses, that is bad usage.
void check_usage(const Flag& flag, const std::function<void()>& read);

// "-" is standard input or output.
recipe::Bytes read_input(const std::string& path);
recipe::Bundle open_bundle(const std::string& path);
void write_output(const std::string& path, std::span<const uint8_t> bytes);

// Handles --help and --version, and turns an error into a message and an exit code.
int run(std::string_view name, std::string_view usage, std::span<char*> argv,
        const std::function<void(std::span<char*>)>& body);

}  // namespace rocke::command
