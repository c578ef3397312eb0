// Finished kernels and recipes as files: CBOR, and its JSON view. docs/formats.md has the format.
#pragma once

#include "recipe/bytes.h"
#include "recipe/recipe.h"

namespace rocke::recipe {

inline constexpr int kFormatVersion = 1;
inline constexpr size_t kMaxDocumentBytes = size_t{64} << 20;
inline constexpr size_t kMaxDocumentDepth = 256;
inline constexpr size_t kMaxDocumentItems = size_t{1} << 21;

// Whether it starts as a map does, in CBOR or JSON.
bool looks_like_document(std::span<const uint8_t> bytes);

// The bytes are untrusted. Anything wrong with them is a ValueError.
Recipe read_document(std::span<const uint8_t> bytes);

// The same recipe always gives the same bytes.
Bytes to_cbor(const Recipe& recipe);
std::string to_json(const Recipe& recipe);

// `text` as a JSON string.
std::string json_string(std::string_view text);

// Refuses a format version that this release does not read.
void check_format_version(int64_t found, int newest);

}  // namespace rocke::recipe
