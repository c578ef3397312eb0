#include "recipe/document.h"

#include "recipe/bundle.h"
#include "support/error.h"
#include "support/json.h"
#include "support/parse.h"
#include "support/system.h"
#include "support/text.h"

namespace rocke::recipe {
namespace {

using Json = nlohmann::json;

constexpr uint8_t kCborMap = 0xA0;
// The last entry of the map: this key, then four bytes that check all before them.
constexpr std::string_view kChecksumKey =
    "\x65"
    "crc32"
    "\x44";

bool is_cbor_map(std::span<const uint8_t> bytes) {
  return !bytes.empty() && bytes[0] >> 5 == kCborMap >> 5;
}

void check_extent(size_t depth, size_t items) {
  if (depth > kMaxDocumentDepth)
    fail("the file nests deeper than the limit of {}.", kMaxDocumentDepth);
  if (items > kMaxDocumentItems)
    fail("the file has more than the limit of {} items.", kMaxDocumentItems);
}

// nlohmann's reader recurses, even inside a string of indefinite length, where no handler sees it.
// So the heads are walked first.
void check_cbor_extent(std::span<const uint8_t> rest) {
  const auto take = [&](uint64_t count) {
    if (count > rest.size()) fail("the file is cut short.");
    return std::exchange(rest, rest.subspan(count)).first(count);
  };
  size_t items = 0;
  for (std::vector<uint64_t> awaited = {1}; !awaited.empty();) {
    if (awaited.back()-- == 0) {
      awaited.pop_back();
      continue;
    }
    const uint8_t head = take(1)[0];
    const int major = head >> 5;
    const int minor = head & 31;
    if (minor > 27 || major == 6)
      fail("the file is damaged, or has a CBOR tag or an indefinite length.");
    const uint64_t number = minor < 24 ? minor : read_number(take(1 << (minor - 24)));
    if (major == 2 || major == 3) take(number);
    if (major == 4 || major == 5)
      awaited.push_back(std::min<uint64_t>(number, UINT32_MAX) * (major - 3));
    check_extent(awaited.size() - 1, ++items);
  }
  if (!rest.empty()) fail("the file is damaged: {} bytes follow its end.", rest.size());
}

Json parse(std::span<const uint8_t> bytes) {
  if (bytes.size() > kMaxDocumentBytes)
    fail("the file has {} bytes; the limit is {}.", bytes.size(), kMaxDocumentBytes);
  if (looks_like_bundle(bytes)) fail("this is a bundle. Open it as one, and name a key in it.");
  if (!looks_like_document(bytes))
    fail(
        "this is not a rocke kernel or recipe: it is neither a CBOR map nor a JSON object in "
        "UTF-8.");
  const uint8_t* first = bytes.data();
  if (!is_cbor_map(bytes)) {
    if (as_text(bytes).find('\0') != std::string_view::npos)
      fail("the file has a zero byte. JSON must be saved as UTF-8.");
    const JsonExtent extent(as_text(bytes));
    check_extent(extent.depth, extent.items);
    return Json::parse(first, first + bytes.size());
  }
  check_cbor_extent(bytes);
  Json root = Json::from_cbor(first, first + bytes.size());
  if (root.erase("crc32") > 0 && crc32(bytes.first(bytes.size() - 4)) != read_number(bytes.last(4)))
    fail("the file is damaged: its checksum does not match.");
  root.dump();  // refuses strings that are not UTF-8, which the CBOR reader lets by
  return root;
}

// Hands out the fields of a map, so that one which nobody asked for can be refused.
class Fields {
 public:
  Fields(Json map, std::string_view what) : map_(std::move(map)), what_(what) {
    if (!map_.is_object()) fail("{} must be a map.", what);
  }

  bool has(const char* key) const { return map_.contains(key); }
  Json take(const char* key) {
    if (!has(key)) fail("{} has no {}.", what_, in_quotes(key));
    Json value = std::move(map_[key]);
    map_.erase(key);
    return value;
  }
  std::string text(const char* key) {
    Json value = take(key);
    if (!value.is_string()) fail("in {}, {} must be a string.", what_, in_quotes(key));
    return std::move(value.get_ref<std::string&>());
  }
  int64_t integer(const char* key) {
    return whole_number<int64_t>(take(key), format("in {}, {}", what_, in_quotes(key)));
  }
  Value value(const char* key) {
    return has(key) && map_[key].is_string() ? Value(text(key)) : Value(integer(key));
  }
  void finish() const {
    if (!map_.empty()) fail("{} has an unknown field {}.", what_, in_quotes(map_.begin().key()));
  }

 private:
  Json map_;
  std::string_view what_;
};

std::vector<Parameter> read_parameters(Json list) {
  if (!list.is_array()) fail("the file's parameters must be a list.");
  std::vector<Parameter> parameters;
  for (Json& item : list) {
    Fields fields(std::move(item), "a parameter");
    parameters.push_back({fields.text("name"), fields.value("default")});
    fields.finish();
  }
  return parameters;
}

Recipe read_fields(Fields fields) {
  const std::string format = fields.has("format") ? fields.text("format") : "";
  if (format == "rocke.bundle")
    fail("this is the JSON view of a bundle, which has no code. Use the bundle itself.");
  if (format != "rocke.kernel" && format != "rocke.recipe")
    fail(
        "this is not a rocke kernel or recipe: its format is {}. Files of AMD's rocKE cannot be "
        "read.",
        format.empty() ? "not given" : in_quotes(format));
  check_format_version(fields.integer("version"), kFormatVersion);
  Recipe recipe{.name = fields.text("name"), .arch = fields.text("arch")};
  if (format == "rocke.kernel") {
    recipe.text = fields.text("text");
  } else if (fields.has("program")) {
    recipe.parameters = read_parameters(fields.take("parameters"));
    recipe.kind = Recipe::Kind::Program;
    recipe.program = lang::read_program(fields.take("program").dump());
    if (fields.has("config")) recipe.config = fields.text("config");
  } else {
    recipe.parameters = read_parameters(fields.take("parameters"));
    recipe.kind = Recipe::Kind::Library;
    recipe.family = fields.text("family");
    recipe.spec = fields.text("spec");
    if (fields.has("call")) {
      recipe.call = fields.text("call");
      recipe.config = fields.text("config");
    }
  }
  fields.finish();
  check(recipe);
  return recipe;
}

// In the order in which they are written.
std::vector<std::pair<std::string_view, Json>> fields_of(const Recipe& recipe) {
  const bool finished = recipe.kind == Recipe::Kind::Finished;
  std::vector<std::pair<std::string_view, Json>> fields = {
      {"format", finished ? "rocke.kernel" : "rocke.recipe"},
      {"version", kFormatVersion},
      {"name", recipe.name},
      {"arch", recipe.arch}};
  if (finished) {
    fields.emplace_back("text", recipe.text);
    return fields;
  }
  Json parameters = Json::array();
  for (const Parameter& each : recipe.parameters) {
    Json& item = parameters.emplace_back();
    item["name"] = each.name;
    std::visit([&](const auto& value) { item["default"] = value; }, each.value);
  }
  fields.emplace_back("parameters", std::move(parameters));
  if (recipe.program) {
    fields.emplace_back("program", Json::parse(recipe.program->json));
    if (!recipe.config.empty()) fields.emplace_back("config", recipe.config);
    return fields;
  }
  fields.insert(fields.end(), {{"family", recipe.family}, {"spec", recipe.spec}});
  if (!recipe.call.empty())
    fields.insert(fields.end(), {{"call", recipe.call}, {"config", recipe.config}});
  return fields;
}

std::string dump(const Json& value) {
  return value.dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace

bool looks_like_document(std::span<const uint8_t> bytes) {
  const std::string_view text = without_bom(as_text(bytes));
  const size_t first = text.find_first_not_of(" \t\r\n");
  return is_cbor_map(bytes) || (first != std::string_view::npos && text[first] == '{');
}

void check_format_version(int64_t found, int newest) {
  if (found < 1 || found > newest)
    fail("the file has format version {}, and rocke {} reads up to version {}.{}", found, version(),
         newest, found > newest ? " Use a newer rocke." : "");
}

Recipe read_document(std::span<const uint8_t> bytes) {
  try {
    return read_fields({parse(bytes), "the file"});
  } catch (const Json::exception& error) {
    // What follows the library's code for the error, and comes before its copy of the input.
    const std::string_view message = split(error.what(), "; last read")[0];
    fail("the file is damaged: {}.", in_quotes(message.substr(message.find(']') + 2)));
  }
}

Bytes to_cbor(const Recipe& recipe) {
  const auto fields = fields_of(recipe);
  Bytes bytes = {static_cast<uint8_t>(kCborMap + fields.size() + 1)};
  for (const auto& [key, value] : fields) {
    Json::to_cbor(Json(key), bytes);
    Json::to_cbor(value, bytes);
  }
  append(bytes, as_bytes(kChecksumKey));
  append_number(bytes, crc32(bytes), 4);
  if (bytes.size() > kMaxDocumentBytes)
    fail("the file would have {} bytes; the limit is {}.", bytes.size(), kMaxDocumentBytes);
  return bytes;
}

std::string to_json(const Recipe& recipe) {
  const auto show = [](const std::pair<std::string_view, Json>& field) {
    const auto& [key, value] = field;
    const bool list = key == "parameters" && !value.empty();
    return format("  \"{}\": {}", key,
                  list ? format("[\n    {}\n  ]", join(value, ",\n    ", dump)) : dump(value));
  };
  return "{\n" + join(fields_of(recipe), ",\n", show) + "\n}\n";
}

std::string json_string(std::string_view text) { return dump(Json(text)); }

}  // namespace rocke::recipe
