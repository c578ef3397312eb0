// What the interpreter records of each access to a tensor or a shared buffer. It leaves a marker in
// the kernel just before the access, and ordering.cpp puts barriers at those that need one.
#pragma once

#include "lang/object.h"

namespace rocke::lang {

// One moment of a run, the same from run to run: a node, and how often it has been met.
struct Key {
  const Node* node;
  int occurrence;
  bool producing;
  std::string part;
  auto operator<=>(const Key&) const = default;
};

enum class AccessKind : uint8_t { Read, Write, Atomic, Fence };

struct MemoryAccess {
  enum class Timing : uint8_t {
    InOrder,
    Prefetched,  // a pipeline makes it in an earlier round of the loop that it stands in
    Detached,    // TMA makes it, and no barrier waits for that
  };
  // Tensors are numbered from 0, and shared buffers from here.
  static constexpr size_t kFirstBuffer = 1024;

  AccessKind kind;
  size_t object = 0;
  // The elements that a thread names, each with a coordinate for every axis of the whole tensor.
  // For a tile, its origin. With none, it may be anywhere.
  std::vector<std::vector<ir::ValueId>> points;
  std::optional<Layout> layout;          // of a tile,
  std::array<int, 2> tile_axes{-1, -1};  // whose rows and columns lie along these axes
  bool by_any_thread = false;            // threads move other elements than the layout gives them
  Timing timing = Timing::InOrder;
  Opcode atomic = Opcode::AtomicAdd;  // or of a Read or Write, AtomicLoad or AtomicStore if it is
  std::vector<ir::ValueId> results;
  // Of the read of a single element, or of an atomic that was built to give no old values.
  std::optional<Key> key;
  std::optional<ir::ValueId> guard;
  bool of_tile = false;  // its points come of tiles of indices

  bool is_global() const { return object < kFirstBuffer; }
  bool writes() const { return kind == AccessKind::Write || kind == AccessKind::Atomic; }
};

}  // namespace rocke::lang
