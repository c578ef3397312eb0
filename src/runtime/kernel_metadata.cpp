#include "runtime/kernel_metadata.h"

#include <algorithm>
#include <array>
#include <limits>
#include <nlohmann/json.hpp>
#include <utility>

#include "support/error.h"
#include "support/text.h"

namespace rocke {
namespace {

constexpr size_t kMaxNoteBytes = size_t{64} << 20;
constexpr size_t kMaxDepth = 16;
constexpr size_t kMaxKernels = 1 << 16;
constexpr size_t kMaxParameters = 4096;
constexpr uint32_t kMaxKernargBytes = 1 << 20;

// How many containers are open while a field of each object is read.
constexpr size_t kRootDepth = 1, kKernelDepth = 3, kParameterDepth = 5;

using Count = std::pair<std::string_view, uint32_t KernelMetadata::*>;
constexpr auto kCounts = std::to_array<Count>({
    {".kernarg_segment_size", &KernelMetadata::delivered_bytes},
    {".group_segment_fixed_size", &KernelMetadata::lds_bytes},
    {".private_segment_fixed_size", &KernelMetadata::scratch_bytes},
    {".wavefront_size", &KernelMetadata::wave_size},
    {".max_flat_workgroup_size", &KernelMetadata::max_block_size},
    {".vgpr_count", &KernelMetadata::vgprs},
    {".agpr_count", &KernelMetadata::agprs},
    {".sgpr_count", &KernelMetadata::sgprs},
    {".vgpr_spill_count", &KernelMetadata::vgpr_spills},
    {".sgpr_spill_count", &KernelMetadata::sgpr_spills},
});

// Keeps the fields that rocke uses and skips the rest. The parser recurses once per container, so
// the depth limit is what protects the stack.
class NoteReader final : public nlohmann::json_sax<nlohmann::json> {
 public:
  explicit NoteReader(MetadataNote& note) : note_(note) {}

  bool null() override { return true; }
  bool binary(binary_t&) override { return true; }
  bool number_float(number_float_t, const string_t&) override { return store(kNotACount); }
  bool number_integer(number_integer_t value) override {
    return store(value < 0 ? kNotACount : static_cast<uint64_t>(value));
  }
  bool number_unsigned(number_unsigned_t value) override { return store(value); }

  bool boolean(bool value) override {
    if (in_kernel() && field() == ".uses_dynamic_stack") kernel().dynamic_stack = value;
    return true;
  }

  bool string(string_t& value) override {
    if (path_.size() == kRootDepth && field() == "amdhsa.target") note_.target = value;
    if (in_kernel() && field() == ".name") kernel().name = value;
    if (in_kernel() && field() == ".symbol") note_.kernels.back().symbol = value;
    if (in_parameter() && field() == ".name") parameter().name = value;
    if (in_parameter() && field() == ".value_kind") parameter().kind = value;
    return true;
  }

  bool key(string_t& name) override {
    path_.back().key = name;
    return true;
  }

  bool start_object(size_t) override {
    open(true);
    if (in_kernel()) {
      if (note_.kernels.size() == kMaxKernels) fail("it has over {} kernels", kMaxKernels);
      note_.kernels.emplace_back();
    } else if (in_parameter()) {
      if (kernel().parameters.size() == kMaxParameters)
        fail("a kernel has over {} arguments", kMaxParameters);
      kernel().parameters.emplace_back();
    }
    return true;
  }
  bool start_array(size_t) override { return open(false); }
  bool end_object() override { return close(); }
  bool end_array() override { return close(); }

  bool parse_error(size_t position, const std::string&, const nlohmann::json::exception&) override {
    fail("its metadata is not valid MessagePack (byte {})", position);
  }

 private:
  struct Container {
    bool is_object;
    std::string key;
  };
  static constexpr uint64_t kNotACount = std::numeric_limits<uint64_t>::max();

  bool open(bool is_object) {
    if (path_.size() == kMaxDepth) fail("its metadata nests deeper than {} levels", kMaxDepth);
    path_.push_back({is_object, {}});
    return true;
  }
  bool close() {
    path_.pop_back();
    return true;
  }

  // Whether the path at `depth` runs through an object in the list named `list`.
  bool through(size_t depth, std::string_view list) const {
    return path_[depth - 3].key == list && !path_[depth - 2].is_object &&
           path_[depth - 1].is_object;
  }
  bool in_kernel() const {
    return path_.size() == kKernelDepth && through(kKernelDepth, "amdhsa.kernels");
  }
  bool in_parameter() const {
    return path_.size() == kParameterDepth && through(kKernelDepth, "amdhsa.kernels") &&
           through(kParameterDepth, ".args");
  }
  const std::string& field() const { return path_.back().key; }
  KernelMetadata& kernel() { return note_.kernels.back().metadata; }
  KernelParameter& parameter() { return kernel().parameters.back(); }

  uint32_t* destination() {
    if (in_parameter() && field() == ".offset") return &parameter().offset;
    if (in_parameter() && field() == ".size") return &parameter().size;
    if (in_kernel())
      for (const auto& [name, member] : kCounts)
        if (field() == name) return &(kernel().*member);
    return nullptr;
  }

  bool store(uint64_t value) {
    uint32_t* to = destination();
    if (to == nullptr) return true;
    if (value > std::numeric_limits<uint32_t>::max())
      fail("the metadata field {} is not a 32-bit count", field());
    *to = static_cast<uint32_t>(value);
    return true;
  }

  MetadataNote& note_;
  std::vector<Container> path_;
};

void complete(MetadataNote::Kernel& entry) {
  KernelMetadata& kernel = entry.metadata;
  if (kernel.name.empty() || entry.symbol.empty()) fail("a kernel has no .name or no .symbol");
  const std::string name = in_quotes(kernel.name);
  if (kernel.wave_size != 32 && kernel.wave_size != 64)
    fail("kernel {} has waves of {} lanes", name, kernel.wave_size);
  uint64_t bytes = kernel.delivered_bytes;
  for (const KernelParameter& parameter : kernel.parameters)
    bytes = std::max(bytes, uint64_t{parameter.offset} + parameter.size);
  if (bytes > kMaxKernargBytes)
    fail("kernel {} takes {} bytes of arguments; the limit is {}", name, bytes, kMaxKernargBytes);
  kernel.kernarg_bytes = static_cast<uint32_t>(bytes);
}

}  // namespace

MetadataNote read_metadata_note(std::span<const uint8_t> bytes) {
  if (bytes.size() > kMaxNoteBytes)
    fail("its metadata takes {} bytes; the limit is {}", bytes.size(), kMaxNoteBytes);
  MetadataNote note;
  NoteReader reader(note);
  const auto* text = reinterpret_cast<const char*>(bytes.data());
  nlohmann::json::sax_parse(text, text + bytes.size(), &reader,
                            nlohmann::json::input_format_t::msgpack, /*strict=*/false);
  for (MetadataNote::Kernel& kernel : note.kernels) complete(kernel);
  return note;
}

}  // namespace rocke
