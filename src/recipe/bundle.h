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
inline constexpr std::string_view kProducer = "producer";
std::string target(std::string_view arch);
// `arch` is empty for an entry that serves every target.
std::string entry(std::string_view key, std::string_view arch);
std::string config(std::string_view op, std::string_view arch, std::string_view config);
std::string binary(std::string_view number);
// These two hold the number of a binary.
// The code of a step of a library op, or of an entry's own op if `key` is given.
std::string code(std::string_view arch, const Step& step, std::string_view key = {});
// The code of an entry's kernel at its defaults.
std::string code(std::string_view arch, std::string_view key);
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

  bool has_key(std::string_view key) const;
  // With no `arch`: the entry for every target, else that for gfx950, else the first.
  Recipe recipe(std::string_view key, std::string_view arch) const;
  // The code of that entry, at its defaults.
  Bytes code(std::string_view key, const Target& target) const;

  // By the name that record::code gives.
  std::optional<Bytes> binary(std::string_view code) const;

  // A target that it has no code for is a NotInBundle.
  void require(const Target& target) const;

  // The JSON view: every entry, and the size of its code.
  std::string to_json() const;

  const Archive& archive() const { return archive_; }

 private:
  Archive archive_;
};

}  // namespace rocke::recipe
