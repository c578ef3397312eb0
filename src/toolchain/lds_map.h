// Tells the emulator which array each LDS instruction of a kernel means. The map is a string in the
// code object's .comment section, which a GPU never loads.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "support/lds_array.h"

namespace rocke {

struct LdsMap {
  struct Entry {
    // Indices into `arrays`; -1 where it is not known. They differ only for the two addresses of a
    // ds_read2 or ds_write2, and are in no order.
    int first = -1, second = -1;
    bool widened = false;  // a load that may also read the padding after its array
  };

  std::vector<LdsArray> arrays;
  std::vector<Entry> entries;  // one for each ds_ instruction and load into LDS, in order
};

std::string to_comment(const LdsMap& map);

// Empty where the code object has no map, or a damaged one.
LdsMap read_lds_map(std::span<const uint8_t> code_object);

}  // namespace rocke
