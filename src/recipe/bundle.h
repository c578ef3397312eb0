// Many kernels and recipes in one file, by key, with code objects for any number of targets.
#pragma once

#include "recipe/archive.h"
#include "recipe/recipe.h"
#include "support/error.h"

namespace rocke::recipe {

// The bundle is sound, but lacks what was asked for.
class NotInBundle : public ValueError {
 public:
  using ValueError::ValueError;
};

// The names of a bundle's records.
namespace record {
inline constexpr const char* kProducer = "producer";
inline constexpr const char* kEngine = "engine";
std::string target(std::string_view arch);
// `arch` is empty for an entry that serves every target.
std::string entry(std::string_view key, std::string_view arch);
std::string config(std::string_view op, std::string_view arch, std::string_view config);
// A call and its configuration follow, on a line each.
std::string calls(std::string_view arch);
std::string binary(std::string_view number);
// It holds the stamp of a step of a library op, or of an entry's own op if `key` is not empty.
std::string code(std::string_view arch, std::string_view key, std::string_view family,
                 std::string_view spec);
// These two hold the number of a binary: that of an entry at its defaults, which users launch by
// hand, and that of a stamp, which planners launch.
std::string code(std::string_view arch, std::string_view key);
std::string kernel(std::string_view arch, std::string_view stamp);
}  // namespace record

// 1 to 1024 bytes, with no control character.
void check_key(std::string_view key);

class Bundle {
 public:
  explicit Bundle(Archive archive) : archive_(std::move(archive)) {}

  struct Entry {
    std::string key, arch;
  };
  std::vector<Entry> entries() const;
  // Those that it has code for.
  std::vector<std::string> targets() const;
  // The release of rocke that made it.
  std::string producer() const;
  // Whether the engine that made it builds the same kernels as this one.
  bool is_current() const;

  bool has_key(std::string_view key) const;
  // With no `arch`: the entry for every target, else that for gfx950, else the first.
  Recipe recipe(std::string_view key, std::string_view arch) const;
  // The code of that entry, at its defaults.
  Bytes code(std::string_view key, const Target& target) const;

  // By the name of a record that holds its number.
  std::optional<Bytes> binary(std::string_view name) const;
  // A record's value, or nothing if there is no such record.
  std::string text(std::string_view name) const;

  // A target that it has no code for is a NotInBundle.
  void require(const Target& target) const;

  // The JSON view: every entry, and the size of its code.
  std::string to_json() const;

  const Archive& archive() const { return archive_; }

 private:
  Archive archive_;
};

}  // namespace rocke::recipe
