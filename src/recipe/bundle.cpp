#include "recipe/bundle.h"

#include <algorithm>

#include "recipe/document.h"
#include "support/text.h"
#include "target/names.h"

namespace rocke::recipe {

void check_key(std::string_view key) {
  constexpr size_t kLongest = 1024;
  const auto control = [](char c) { return static_cast<uint8_t>(c) < ' ' || c == '\x7f'; };
  if (key.empty() || key.size() > kLongest || std::ranges::any_of(key, control))
    fail("{} cannot be a key, which has 1 to {} bytes and no control character.", in_quotes(key),
         kLongest);
}

std::vector<Bundle::Entry> Bundle::entries() const {
  std::vector<Entry> all;
  for (const std::string& name : archive_.names_after("entry\n")) {
    const std::vector<std::string_view> parts = split(name, "\n");
    if (parts.size() != 2 || !(parts[1].empty() || is_identifier(parts[1])))
      fail("the bundle is damaged: {} is not the name of an entry.", in_quotes(name));
    check_key(parts[0]);
    all.push_back({std::string(parts[0]), std::string(parts[1])});
  }
  return all;
}

std::vector<std::string> Bundle::targets() const {
  std::vector<std::string> arches = archive_.names_after(record::target(""));
  if (!std::ranges::all_of(arches, is_identifier))
    fail("the bundle is damaged: a target's name is broken.");
  return arches;
}

std::string Bundle::text(std::string_view name) const {
  return std::string(as_text(archive_.find(name).value_or(Bytes())));
}

bool Bundle::has_key(std::string_view key) const {
  return !archive_.names_after(record::entry(key, "")).empty();
}

Recipe Bundle::recipe(std::string_view key, std::string_view arch) const {
  check_key(key);
  const std::vector<std::string> held = archive_.names_after(record::entry(key, ""));
  if (held.empty())
    fail<NotInBundle>("the bundle has no key {}. `rocke-bundle list` shows its keys.",
                      in_quotes(key));
  std::vector<std::string> wanted = {"", "gfx950", held[0]};
  if (!arch.empty()) wanted = {canonical_arch(arch), ""};
  for (const std::string& each : wanted)
    if (const std::optional<Bytes> file = archive_.find(record::entry(key, each)))
      return read_document(*file);
  fail<NotInBundle>("the bundle has {} for {}, but not for {}.", in_quotes(key), join(held),
                    wanted[0]);
}

void Bundle::require(const Target& target) const {
  if (archive_.contains(record::target(target.name))) return;
  const std::vector<std::string> held = targets();
  fail<NotInBundle>(
      "the bundle has no code for {0}; it has code for {1}. Create it with --arch {0}.",
      target.name, held.empty() ? "no target" : join(held));
}

Bytes Bundle::code(std::string_view key, const Target& target) const {
  require(target);
  if (std::optional<Bytes> found = binary(record::code(target.name, key))) return std::move(*found);
  recipe(key, target.name);  // says so, if it is the key that is missing
  fail<NotInBundle>("the bundle has no code of {} for {}.", in_quotes(key), target.name);
}

std::optional<Bytes> Bundle::binary(std::string_view name) const {
  const std::optional<Bytes> number = archive_.find(name);
  return number ? archive_.find(record::binary(as_text(*number))) : std::nullopt;
}

std::string Bundle::to_json() const {
  const std::vector<std::string> arches = targets();
  const auto show = [&](const Entry& entry) {
    const Recipe held = recipe(entry.key, entry.arch);
    std::vector<std::string> sizes;
    for (const std::string& arch : entry.arch.empty() ? arches : std::vector{entry.arch})
      if (const std::optional<Bytes> code = binary(record::code(arch, entry.key)))
        sizes.push_back(format("{}: {}", json_string(arch), code->size()));
    std::string document = recipe::to_json(held);
    document.pop_back();
    return format("\n    {{\"key\": {}, \"arch\": {}, \"code_bytes\": {{{}}}, \"document\": {}}}",
                  json_string(entry.key), json_string(entry.arch), join(sizes),
                  join(split(document, "\n"), "\n    "));
  };
  return format(
      "{{\n  \"format\": \"rocke.bundle\",\n  \"version\": {},\n  \"producer\": {},\n  "
      "\"targets\": [{}],\n"
      "  \"entries\": [{}\n  ]\n}}\n",
      archive_.version(), json_string(producer()), join(arches, ", ", json_string),
      join(entries(), ",", show));
}

}  // namespace rocke::recipe
