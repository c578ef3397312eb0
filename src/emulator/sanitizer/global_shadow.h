// The accesses that a launch has made to memory that it may write, shared by all its threads.
//
// Each line of 64 bytes that was touched has a list of records, newest first. A record has a bit
// for each byte, so what one instruction does to a line takes one record whatever its element size.
#pragma once

#include <array>
#include <cstdint>
#include <mutex>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "emulator/sanitizer/flags.h"
#include "emulator/sanitizer/vector_clock.h"

namespace rocke::emu {

struct AccessRecord {
  uint64_t bytes;
  uint32_t workgroup;
  uint32_t time;  // its number in its stream
  uint32_t op : 25, wave : 5;
  uint32_t after_store : 1;    // it read, or stored again, what the launch had already stored
  uint32_t scalar_cached : 1;  // it wrote to a line that a scalar load had read
  uint32_t older;              // in its page, from 1
};
static_assert(sizeof(AccessRecord) == 24);

class GlobalShadow {
  static constexpr uint64_t kPageLines = 64;
  struct Page {
    std::array<uint32_t, kPageLines> newest{};
    std::vector<AccessRecord> records;
    uint32_t free = 0;
    uint64_t scalar_cached = 0;  // a bit for each line
  };

 public:
  // The records of one line.
  class Line {
   public:
    Line(Page& page, uint64_t number) : page_(page), number_(number) {}

    struct Iterator {
      AccessRecord* records;
      uint32_t at;
      AccessRecord& operator*() const { return records[at - 1]; }
      void operator++() { at = records[at - 1].older; }
      bool operator==(const Iterator& other) const { return at == other.at; }
    };
    Iterator begin() const { return {page_.records.data(), page_.newest[number_]}; }
    static Iterator end() { return {nullptr, 0}; }
    bool empty() const { return page_.newest[number_] == 0; }

    void add(AccessRecord record);
    // Frees the records that have no bytes left.
    void sweep();

    bool scalar_cached() const { return page_.scalar_cached >> number_ & 1; }
    void set_scalar_cached() { page_.scalar_cached |= uint64_t{1} << number_; }

   private:
    Page& page_;
    uint64_t number_;
  };

  // Pages are spread over 64 shards. This keeps other threads out of some, and they are taken in
  // order, so a thread may have only one such lock.
  class Lock {
   public:
    Lock() = default;
    Lock(GlobalShadow& shadow, uint64_t shards);
    Lock(Lock&& other) noexcept;
    Lock& operator=(Lock&&) = delete;
    ~Lock();

   private:
    GlobalShadow* shadow_ = nullptr;
    uint64_t shards_ = 0;
  };

  explicit GlobalShadow(bool threaded) : threaded_(threaded) {}

  static unsigned shard_of(uint64_t line) { return line / kPageLines * 0x9e3779b97f4a7c15 >> 58; }
  // These need the lock of the line's shard.
  Line line(uint64_t line);
  Flags<VectorClock>& flags(uint64_t line) { return shards_[shard_of(line)].flags; }

  void set_running(uint32_t workgroup, bool running);
  bool is_running(uint32_t workgroup);

 private:
  struct Shard {
    std::mutex mutex;
    std::unordered_map<uint64_t, Page> pages;
    Page* last = nullptr;
    uint64_t last_number = 0;
    Flags<VectorClock> flags;
  };

  bool threaded_;
  std::array<Shard, 64> shards_;
  std::mutex running_mutex_;
  std::unordered_set<uint32_t> running_;
};

}  // namespace rocke::emu
