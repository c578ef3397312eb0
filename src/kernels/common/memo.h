// Remembers what a spec gave on a target, for work that every new shape would repeat.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "target/target.h"

namespace rocke {

template <class Result, class Spec = std::string>
class Memo {
 public:
  template <class Make>
  std::shared_ptr<const Result> get(const Spec& spec, const Target& target, const Make& make) {
    constexpr size_t kMostEntries = 4096;
    std::unique_lock lock(mutex_);
    if (const auto found = results_.find({&target, spec}); found != results_.end())
      return found->second;
    lock.unlock();
    auto result = std::make_shared<const Result>(make());
    lock.lock();
    if (results_.size() >= kMostEntries) results_.clear();
    return results_[{&target, spec}] = result;
  }

 private:
  std::mutex mutex_;
  std::map<std::pair<const Target*, Spec>, std::shared_ptr<const Result>> results_;
};

}  // namespace rocke
