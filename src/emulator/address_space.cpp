#include "emulator/address_space.h"

#include <algorithm>
#include <cstdlib>

#include "emulator/workgroup.h"

namespace rocke::emu {
namespace {

uint64_t distance(const MemoryRange& range, uint64_t address) {
  if (address < range.address) return range.address - address;
  return address - range.address < range.bytes ? 0 : address - range.address - range.bytes + 1;
}

bool holds(uint64_t first, uint64_t size, uint64_t address, uint32_t bytes) {
  return bytes <= size && address - first <= size - bytes;
}

}  // namespace

StridedRange::StridedRange(MemoryRange given) : range(std::move(given)), run_bytes_(range.bytes) {
  if (range.shape.empty()) return;
  for (size_t i = 0; i < range.shape.size(); ++i)
    if (range.shape[i] > 1 && range.strides[i] != 0)
      axes_.push_back({i, static_cast<uint64_t>(range.shape[i]),
                       static_cast<uint64_t>(std::abs(range.strides[i])) * range.element_bytes, 0});
  std::ranges::sort(axes_, {}, &Axis::stride);
  uint64_t span = run_bytes_ = range.element_bytes;
  for (Axis& axis : axes_) {
    axis.inner = span;
    span += (axis.size - 1) * axis.stride;
    if (axis.stride > run_bytes_) continue;
    run_bytes_ = span;
    ++dense_axes_;
  }
}

// What is left of `offset` after steps along the axes from `first` up to `end`, if that falls in
// the span of the axes before them. Only axes that interleave need more than one try.
std::optional<uint64_t> StridedRange::search(size_t first, size_t end, uint64_t offset,
                                             std::vector<int64_t>* index) const {
  if (first == end) return offset;
  const Axis& axis = axes_[end - 1];
  for (uint64_t steps = std::min(axis.size - 1, offset / axis.stride) + 1; steps-- > 0;) {
    const uint64_t rest = offset - steps * axis.stride;
    if (rest >= axis.inner) break;
    if (index)
      (*index)[axis.number] =
          static_cast<int64_t>(range.strides[axis.number] < 0 ? axis.size - 1 - steps : steps);
    if (const auto found = search(first, end - 1, rest, index)) return found;
  }
  return std::nullopt;
}

std::optional<StridedRange::Run> StridedRange::run_at(uint64_t address) const {
  if (address - range.address >= range.bytes) return std::nullopt;
  const auto within = search(dense_axes_, axes_.size(), address - range.address, nullptr);
  if (!within) return std::nullopt;
  return Run{address - *within, run_bytes_};
}

std::string StridedRange::describe(uint64_t address) const {
  if (range.shape.empty()) return format("byte {} of {}", address - range.address, range.label);
  std::vector<int64_t> index(range.shape.size());
  search(0, axes_.size(), address - range.address, &index);
  return format("element [{}] of {}", join(index), range.label);
}

void AddressSpace::add(MemoryRange range) {
  StridedRange& added = ranges_.emplace_back(std::move(range));
  for (StridedRange& other : ranges_) {
    if (!spans_meet(added.range, other.range)) continue;
    added.may_change |= other.range.writable;
    other.may_change |= added.range.writable;
  }
}

std::optional<AddressSpace::Found> AddressSpace::find_in_one(uint64_t address, uint32_t bytes,
                                                             bool write) const {
  for (const StridedRange& each : ranges_) {
    if (address - each.range.address >= each.range.bytes || (write && !each.range.writable))
      continue;
    const auto run = each.run_at(address);
    if (run && holds(run->address, run->bytes, address, bytes))
      return Found{*run, &each, each.may_change};
  }
  return std::nullopt;
}

std::optional<AddressSpace::Found> AddressSpace::try_find(uint64_t address, uint32_t bytes,
                                                          bool write) const {
  if (const auto found = find_in_one(address, bytes, write)) return found;
  // Runs may touch: those of two views of one array, or of a view whose axes interleave.
  Found joined{{address, bytes}, nullptr, false};
  for (uint64_t done = 0; done < bytes;) {
    const auto part = find_in_one(address + done, 1, write);
    if (!part) return std::nullopt;
    joined.may_change |= part->may_change;
    done = part->run.address + part->run.bytes - address;
  }
  return joined;
}

Finding AddressSpace::explain_miss(uint64_t address, uint32_t bytes, bool write, int lane) const {
  const MemoryRange* nearest = nullptr;
  for (const StridedRange& each : ranges_)
    if (!nearest || distance(each.range, address) < distance(*nearest, address))
      nearest = &each.range;
  std::string what = format("{} {} bytes at {:#x}, ", write ? "writes" : "reads", bytes, address);
  if (write && try_find(address, bytes, false)) {
    while (find_in_one(address, 1, true)) ++address;
    what +=
        format("inside {}, which is read-only", find_in_one(address, 1, false)->owner->range.label);
  } else if (!nearest || distance(*nearest, address) > 1U << 20) {
    what += "far from every array that the kernel was given";
  } else {
    what += format("at offset {} of {}, ", static_cast<int64_t>(address - nearest->address),
                   nearest->label);
    what += holds(nearest->address, nearest->bytes, address, bytes)
                ? format("in a gap between its elements: it has shape ({}) and strides ({})",
                         join(nearest->shape), join(nearest->strides))
                : format("which has {} bytes", nearest->bytes);
  }
  return {FaultKind::OutOfBounds, what, lane};
}

bool AddressSpace::is_near(uint64_t address, uint32_t bytes) const {
  const MemoryRange access{address, bytes};
  return std::ranges::any_of(
      ranges_, [&](const StridedRange& each) { return spans_meet(each.range, access); });
}

std::string AddressSpace::describe(uint64_t address) const {
  return find_in_one(address, 1, true).value().owner->describe(address);
}

CheckedAccess::CheckedAccess(const Wave& wave, bool write)
    : wave_(wave), space_(wave.group->dispatch.memory), write_(write) {}

bool CheckedAccess::move_to(uint64_t address, uint32_t bytes, int lane) {
  if (const auto run = owner_ ? owner_->run_at(address) : std::nullopt) {
    run_ = *run;
    if (inside(address, bytes)) return true;
  }
  const auto found = space_.try_find(address, bytes, write_);
  if (!found) {
    wave_.group->report(wave_, FaultKind::OutOfBounds,
                        [&] { return space_.explain_miss(address, bytes, write_, lane); });
    return false;
  }
  run_ = found->run;
  owner_ = found->owner;
  may_change_ |= found->may_change;
  return true;
}

uint16_t CheckedAccess::bytes_inside(uint64_t address, uint32_t bytes) {
  if (!space_.is_near(address, bytes)) return 0;
  uint16_t present = 0;
  for (uint32_t i = 0; i < bytes; ++i) {
    const auto found = space_.try_find(address + i, 1, write_);
    if (!found) continue;
    present |= 1U << i;
    may_change_ |= found->may_change;
  }
  return present;
}

}  // namespace rocke::emu
