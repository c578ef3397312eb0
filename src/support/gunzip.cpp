#include "support/gunzip.h"

#include <cstring>

#define ZLIB_CONST
#include <zlib.h>

#include "support/error.h"

namespace rocke {

std::string gunzip(std::string_view compressed) {
  uint32_t size = 0;
  std::memcpy(&size, compressed.data() + compressed.size() - sizeof size, sizeof size);
  std::string text(size, '\0');
  z_stream stream{};
  stream.next_in = reinterpret_cast<const Bytef*>(compressed.data());
  stream.avail_in = static_cast<uInt>(compressed.size());
  stream.next_out = reinterpret_cast<Bytef*>(text.data());
  stream.avail_out = size;
  constexpr int kGzipHeader = 16;
  const bool whole = inflateInit2(&stream, MAX_WBITS + kGzipHeader) == Z_OK &&
                     inflate(&stream, Z_FINISH) == Z_STREAM_END;
  inflateEnd(&stream);
  ensure(whole, "a table of rocke's own cannot be read");
  return text;
}

}  // namespace rocke
