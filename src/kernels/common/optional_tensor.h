// What a spec says of a tensor that a call may or may not have.
#pragma once

#include "kernels/settings.h"
#include "support/error.h"
#include "support/text.h"

namespace rocke {

struct OptionalTensor {
  bool present = false;
  DType dtype = DType::F32;
  tile::MemoryForm memory = {};
};

// "bf16:r8", or "none".
inline Setting tensor_setting(std::string_view key, OptionalTensor& form) {
  const auto show = [key, &form] {
    return form.present ? format("{}:{}", name(form.dtype), Setting(key, form.memory).show())
                        : "none";
  };
  const auto read = [key, &form](std::string_view text) {
    form = {.present = text != "none"};
    if (!form.present) return;
    const std::vector<std::string_view> words = split(text, ":");
    if (words.size() > 2)
      fail("{} is {}, but must be none, or like bf16:r8.", key, in_quotes(text));
    form.dtype = parse_dtype(words.empty() ? text : words[0]);
    if (words.size() == 2) Setting(key, form.memory).read(words[1]);
  };
  return {key, show, read};
}

}  // namespace rocke
