#include "ops/device_copy.h"

#include <cstring>

namespace rocke {
namespace {

// Plans depend on the address modulo this. Keeping more of it would start most NumPy arrays, and so
// each of their rows, 16 bytes into a cache line.
constexpr uint64_t kAlignment = 16;
// A smaller gap holds no whole page, so reading across it touches only pages that are in use.
constexpr uint64_t kPageBytes = 4096;

uint8_t* host_pointer(uint64_t address) { return reinterpret_cast<uint8_t*>(address); }

}  // namespace

DeviceCopy::DeviceCopy(Device& device, Stream stream, const Tensor& host, Mirror* mirror)
    : footprint_(host), tensor_(host) {
  tensor_.gpu = GpuId{device.info().kind, device.info().index};
  if (footprint_.span() == 0) {
    tensor_.address = 0;
    return;
  }
  Mirror own{footprint_.start(), footprint_.start() + footprint_.span()};
  if (mirror == nullptr) mirror = &own;
  const uint64_t first = mirror->start - mirror->start % kAlignment;
  if (mirror->memory.address == 0) mirror->memory = device.allocate(mirror->end - first);
  memory_ = mirror->memory;
  start_ = memory_.address + (footprint_.start() - first);
  tensor_.address = start_ + (host.address - footprint_.start());

  const Footprint::Runs runs = footprint_.runs(kPageBytes);
  for_each_offset(runs.axes, [&](uint64_t run) {
    device.copy_to_device(start_ + run, host_pointer(footprint_.start() + run), runs.bytes, stream);
  });
}

void DeviceCopy::copy_back(Device& device, Stream stream) const {
  if (footprint_.span() == 0) return;
  const Footprint::Runs runs = footprint_.runs(kPageBytes);
  const bool dense = runs.piece_axes.empty();
  std::vector<uint8_t> buffer(dense ? 0 : runs.bytes);
  for_each_offset(runs.axes, [&](uint64_t run) {
    uint8_t* to = host_pointer(footprint_.start() + run);
    device.copy_to_host(dense ? to : buffer.data(), start_ + run, runs.bytes, stream);
    if (dense) return;
    for_each_offset(runs.piece_axes, [&](uint64_t piece) {
      std::memcpy(to + piece, buffer.data() + piece, runs.piece_bytes);
    });
  });
}

}  // namespace rocke
