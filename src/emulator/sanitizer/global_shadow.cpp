#include "emulator/sanitizer/global_shadow.h"

#include <algorithm>
#include <utility>

#include "emulator/wave.h"

namespace rocke::emu {

void GlobalShadow::Line::add(AccessRecord record) {
  uint32_t place = page_.free;
  if (place != 0) {
    page_.free = page_.records[place - 1].older;
  } else {
    // A dense array that does not start on a line has a few more records than lines, which
    // doubling would meet with twice the room.
    constexpr size_t kDense = kPageLines + kPageLines / 8;
    if (const size_t size = page_.records.size(); size == page_.records.capacity())
      page_.records.reserve(size < kDense ? std::min(4 * size + 4, kDense) : 2 * size);
    page_.records.emplace_back();
    place = static_cast<uint32_t>(page_.records.size());
  }
  record.older = std::exchange(page_.newest[number_], place);
  page_.records[place - 1] = record;
}

void GlobalShadow::Line::sweep() {
  for (uint32_t* link = &page_.newest[number_]; *link != 0;) {
    AccessRecord& record = page_.records[*link - 1];
    if (record.bytes != 0) {
      link = &record.older;
    } else {
      const uint32_t place = std::exchange(*link, record.older);
      record.older = std::exchange(page_.free, place);
    }
  }
}

GlobalShadow::Lock::Lock(GlobalShadow& shadow, uint64_t shards)
    : shadow_(&shadow), shards_(shadow.threaded_ ? shards : 0) {
  for (const int shard : EachLane{shards_}) shadow.shards_[shard].mutex.lock();
}

GlobalShadow::Lock::Lock(Lock&& other) noexcept
    : shadow_(other.shadow_), shards_(std::exchange(other.shards_, 0)) {}

GlobalShadow::Lock::~Lock() {
  for (const int shard : EachLane{shards_}) shadow_->shards_[shard].mutex.unlock();
}

GlobalShadow::Line GlobalShadow::line(uint64_t line) {
  Shard& shard = shards_[shard_of(line)];
  const uint64_t number = line / kPageLines;
  if (!shard.last || shard.last_number != number) {
    shard.last = &shard.pages[number];
    shard.last_number = number;
  }
  return {*shard.last, line % kPageLines};
}

void GlobalShadow::set_running(uint32_t workgroup, bool running) {
  const std::scoped_lock lock(running_mutex_);
  if (running) {
    running_.insert(workgroup);
  } else {
    running_.erase(workgroup);
  }
}

bool GlobalShadow::is_running(uint32_t workgroup) {
  const std::scoped_lock lock(running_mutex_);
  return running_.contains(workgroup);
}

}  // namespace rocke::emu
