#include "emulator/timing/traffic.h"

#include <algorithm>

#include "emulator/wave.h"

namespace rocke::emu {
namespace {

uint64_t unit_of(const Op& op) {
  return is_write(op.memory) ? FirstCache::kTransfer : FirstCache::kLine;
}

uint64_t scramble(uint64_t place) {
  place *= 0x9e3779b97f4a7c15;
  return (place ^ place >> 29) * 0xbf58476d1ce4e5b9 >> 32;
}

void add_bytes(Traffic::Bytes& sum, const Traffic::Bytes& bytes, double weight) {
  sum.l2 += weight * bytes.l2;
  sum.fabric += weight * bytes.fabric;
  sum.memory += weight * bytes.memory;
}

// The sample does not see reuse from one round of workgroups to the next. An array that takes no
// more than half of a cache stays in it, and of a larger one that much does.
double without_refetches(double bytes, double array_bytes, double copies, double cache_bytes) {
  const double again = std::max(bytes - copies * array_bytes, 0.0);
  return bytes - again * std::min(cache_bytes / 2 / array_bytes, 1.0);
}

}  // namespace

const ArrayMap::Array* ArrayMap::find(uint64_t address) {
  const auto after = arrays_.upper_bound(address);
  if (after != arrays_.begin())
    if (const Array& array = std::prev(after)->second; address - array.address < array.bytes)
      return &array;
  const auto found = dispatch_.memory.try_find(address, 1, false);
  if (!found || dispatch_.is_argument(address)) return nullptr;
  const MemoryRange& range = found->owner->range;
  Array& array = arrays_[range.address];
  array = {range.address, range.bytes, array.number > 0 ? array.number : arrays_.size()};
  return &array;
}

void FirstCache::access(Wave& wave, const Op& op, ArrayMap& arrays, Requests& requests) {
  Addresses addresses;
  op.locate(wave, addresses);
  requests.count = 0;
  requests.bytes = addresses.scratch_count * op.bytes;
  requests.array = addresses.global_count > 0 ? arrays.find(addresses.global[0]) : nullptr;
  if (!requests.array) return;

  const bool cached = !is_write(op.memory) && !op.coherence.looks_atomic();
  const int shift = std::countr_zero(unit_of(op));
  uint64_t before = 0;
  const auto request = [&](uint64_t place) {
    if (std::exchange(before, place) == place) return;
    const std::span known(requests.places.data(), requests.count);
    if (cached && std::exchange(lines_[scramble(place) % lines_.size()], place) == place) return;
    if (std::ranges::find(known, place) == known.end()) requests.places[requests.count++] = place;
  };
  for (const uint64_t address : std::span(addresses.global).first(addresses.global_count)) {
    const uint64_t place = requests.array->place(address);
    request(place >> shift);
    request((place + op.bytes - 1) >> shift);
  }
  requests.bytes += requests.count << shift;
}

TrafficSample::TrafficSample(size_t ops, uint32_t visits, uint64_t sparseness)
    : visits_(visits), sparseness_(sparseness), ops_(ops) {}

void TrafficSample::add(int die, const Op& op, uint32_t visit,
                        const FirstCache::Requests& requests) {
  const auto weight = static_cast<double>(unit_of(op) * sparseness_);
  Traffic::Bytes bytes{.l2 = static_cast<double>(requests.bytes)};
  for (const uint64_t place : std::span(requests.places).first(requests.count)) {
    if (scramble(~place) % sparseness_ != 0) continue;
    uint64_t& dies = dies_[is_write(op.memory)][place];
    if (dies == 0) bytes.memory += weight;
    if ((dies >> die & 1) == 0) bytes.fabric += weight;
    dies |= uint64_t{1} << die;
  }
  fabric_bytes_ += bytes.fabric;
  OpSums& sums = ops_[op.index];
  if (requests.array) sums.array = requests.array;
  for (Sum* sum : {&sums.all, &sums.late}) {
    ++sum->accesses;
    add_bytes(sum->bytes, bytes, 1);
    if (2 * visit < visits_) break;
  }
}

Traffic TrafficSample::total(const Program& program, const Gpu& gpu,
                             std::span<const double> executed,
                             std::span<const double> by_a_wave) const {
  struct Use {
    double array_bytes = 0;
    Traffic::Bytes bytes;
  };
  Traffic traffic;
  std::map<std::pair<uint64_t, bool>, Use> uses;  // by array, and whether they write
  for (const Op& op : program.ops) {
    const auto& [all, late, array] = ops_[op.index];
    if (all.accesses == 0) continue;
    const double unseen =
        late.accesses > 0 ? 1 - visits_ / std::max<double>(by_a_wave[op.index], visits_) : 0;
    Traffic::Bytes bytes;
    add_bytes(bytes, all.bytes, executed[op.index] * (1 - unseen) / all.accesses);
    if (unseen > 0) add_bytes(bytes, late.bytes, executed[op.index] * unseen / late.accesses);
    if (op.memory == MemoryEffect::Atomic) traffic.atomic_bytes += bytes.l2;
    Use& use = uses[{array ? array->number : 0, is_write(op.memory)}];
    use.array_bytes = array ? static_cast<double>(array->bytes) : 1;
    add_bytes(use.bytes, bytes, 1);
  }
  for (auto& [key, use] : uses) {
    auto& [l2, fabric, memory] = use.bytes;
    fabric = without_refetches(std::min(fabric, l2), use.array_bytes, gpu.dies, gpu.card.l2_bytes);
    memory = without_refetches(std::min(memory, fabric), use.array_bytes, 1, gpu.card.cache_bytes);
    add_bytes(key.second ? traffic.written : traffic.read, use.bytes, 1);
  }
  return traffic;
}

void add_unshared(Traffic& traffic, const Op& op, double bytes) {
  add_bytes(is_write(op.memory) ? traffic.written : traffic.read, {1, 1, 1}, bytes);
  if (op.memory == MemoryEffect::Atomic) traffic.atomic_bytes += bytes;
}

}  // namespace rocke::emu
