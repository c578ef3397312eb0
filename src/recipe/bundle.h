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

// The names of a bundle's records. Their fields are joined by newlines, which no key holds.
namespace record {
using Field = std::string_view;

inline constexpr const char* kProducer = "producer";
inline constexpr const char* kEngine = "engine";
inline std::string target(Field arch) { return format("target\n{}", arch); }
// `arch` is empty for an entry that serves every target.
inline std::string entry(Field key, Field arch) { return format("entry\n{}\n{}", key, arch); }
inline std::string config(Field op, Field arch, Field config) {
  return format("config\n{}\n{}\n{}", op, arch, config);
}
// A call and its configuration follow, on a line each.
inline std::string calls(Field arch) { return format("call\n{}\n", arch); }
// It holds the configuration that tuning chose for a problem of a Python kernel, by its tuning key.
inline std::string tuned(Field arch, Field key, Field problem) {
  return format("tuned\n{}\n{}\n{}", arch, key, problem);
}
inline std::string binary(Field number) { return format("binary\n{}", number); }
// It holds the stamp of a step of a library op, or of an entry's own op if `key` is not empty.
inline std::string code(Field arch, Field key, Field family, Field spec) {
  return format("code\n{}\n{}\n{}\n{}", arch, key, family, spec);
}
// These two hold the number of a binary: that of an entry at its defaults, which users launch by
// hand, and that of a stamp, which planners launch.
inline std::string code(Field arch, Field key) { return format("code\n{}\n{}", arch, key); }
inline std::string kernel(Field arch, Field stamp) { return format("kernel\n{}\n{}", arch, stamp); }
}  // namespace record

// A hash of the sources that kernels are built by, taken when rocke is built. Two engines with the
// same digest give every spec the same stamp.
std::string_view source_digest();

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
  std::string producer() const { return text(record::kProducer); }
  // Whether the engine that made it builds the same kernels as this one.
  bool is_current() const { return text(record::kEngine) == source_digest(); }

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
