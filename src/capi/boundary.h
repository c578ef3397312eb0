// What the C functions share: no exception leaves them, and no null pointer is followed.
//
// base/ is in every library, core/ and runtime/ in those that have the header of that name, lean/
// in rocke::runtime alone and full/ in rocke::rocke alone.
#pragma once

#include <memory>
#include <span>

#include "kernels/common/memo.h"
#include "recipe/bundle.h"
#include "rocke/base.h"
#include "support/fork.h"

// NOLINTBEGIN(readability-identifier-naming)
struct rocke_bytes {
  std::string contents;
};
struct rocke_bundle {
  std::shared_ptr<const rocke::recipe::Bundle> bundle;
  // What the full library has made of it for each target, if another release wrote it.
  std::shared_ptr<rocke::Memo<rocke::recipe::Bundle>> upgraded =
      std::make_shared<rocke::Memo<rocke::recipe::Bundle>>();
};
// NOLINTEND(readability-identifier-naming)

namespace rocke::capi {

// Keeps the message of the exception being handled, and gives its status.
rocke_status record_failure() noexcept;

template <class Work>
rocke_status guarded(const Work& work) noexcept {
  const DelayFork delay;
  try {
    work();
    return ROCKE_OK;
  } catch (...) {
    return record_failure();
  }
}

template <class T>
T& required(T* pointer, std::string_view name) {
  if (pointer == nullptr) fail("{} is NULL.", name);
  return *pointer;
}

// Sets `*handle` to a new one that holds what `make` gives, or to null if that fails.
template <class Handle, class Make>
rocke_status create(Handle** handle, const Make& make) noexcept {
  return guarded([&] {
    required(handle, "the place for the result") = nullptr;
    *handle = new Handle{make()};
  });
}

inline std::string_view text(const char* string, std::string_view name) {
  return &required(string, name);
}
inline std::string_view text_or_empty(const char* string) { return string ? string : ""; }

template <class T>
std::span<T> items(T* first, size_t count, std::string_view name) {
  return count == 0 ? std::span<T>() : std::span<T>(&required(first, name), count);
}

inline std::span<const uint8_t> memory(const void* data, size_t size) {
  return items(static_cast<const uint8_t*>(data), size, "data");
}

}  // namespace rocke::capi
