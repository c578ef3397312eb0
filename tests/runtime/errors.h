#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <string_view>

namespace rocke::testing {

// Succeeds if `action` throws an E whose message contains `part`.
template <class E>
::testing::AssertionResult fails_with(std::string_view part, const std::function<void()>& action) {
  try {
    action();
  } catch (const E& error) {
    if (std::string_view(error.what()).find(part) != std::string_view::npos)
      return ::testing::AssertionSuccess();
    return ::testing::AssertionFailure() << "the message was: " << error.what();
  }
  return ::testing::AssertionFailure() << "nothing was thrown";
}

}  // namespace rocke::testing
