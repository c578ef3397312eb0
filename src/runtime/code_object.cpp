#include "runtime/code_object.h"

#include <elf.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <utility>

#include "runtime/kernel_metadata.h"
#include "support/error.h"
#include "support/text.h"

namespace rocke {
namespace {

using Bytes = std::span<const uint8_t>;

constexpr uint64_t kMaxImageBytes = uint64_t{256} << 20;
constexpr size_t kMaxSegments = 64;
constexpr size_t kMaxNameBytes = size_t{64} << 10;

// AMD's additions to ELF, which <elf.h> lacks.
constexpr uint8_t kOsAbiHsa = 64;
constexpr uint32_t kNoteMetadata = 32;
constexpr uint32_t kRelocationNone = 0, kRelocationAbs64 = 3, kRelocationRelative64 = 13;
constexpr uint32_t kMachineMask = 0xff;
constexpr uint64_t kDescriptorEntryOffset = 16;

constexpr auto kMachines = std::to_array<std::pair<uint32_t, std::string_view>>({
    {0x2c, "gfx900"},
    {0x2f, "gfx906"},
    {0x30, "gfx908"},
    {0x3f, "gfx90a"},
    {0x4c, "gfx942"},
    {0x4f, "gfx950"},
    {0x36, "gfx1030"},
    {0x41, "gfx1100"},
    {0x46, "gfx1101"},
    {0x47, "gfx1102"},
    {0x44, "gfx1103"},
    {0x43, "gfx1150"},
    {0x4a, "gfx1151"},
    {0x48, "gfx1200"},
    {0x4e, "gfx1201"},
});

bool fits(uint64_t offset, uint64_t size, uint64_t limit) {
  return offset <= limit && size <= limit - offset;
}

Bytes slice(Bytes bytes, uint64_t offset, uint64_t size, std::string_view what) {
  if (!fits(offset, size, bytes.size()))
    fail("{} ({} bytes at offset {}) lies outside the {} bytes that should hold it", what, size,
         offset, bytes.size());
  return bytes.subspan(offset, size);
}

template <class T>
T read(Bytes bytes, uint64_t offset, std::string_view what) {
  T value;
  std::memcpy(&value, slice(bytes, offset, sizeof(T), what).data(), sizeof(T));
  return value;
}

template <class T>
std::vector<T> read_table(Bytes table) {
  std::vector<T> entries(table.size() / sizeof(T));
  if (!entries.empty()) std::memcpy(entries.data(), table.data(), entries.size() * sizeof(T));
  return entries;
}

std::string_view as_text(Bytes bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

Elf64_Ehdr read_header(Bytes file) {
  const std::string_view text = as_text(file);
  if (text.starts_with("__CLANG_OFFLOAD_BUNDLE__") || text.starts_with("CCOB"))
    fail("it is an offload bundle; take the code object out with clang-offload-bundler --unbundle");
  if (!text.starts_with(ELFMAG)) fail("it is not an ELF file");
  const auto header = read<Elf64_Ehdr>(file, 0, "the ELF header");
  if (header.e_ident[EI_CLASS] != ELFCLASS64 || header.e_ident[EI_DATA] != ELFDATA2LSB ||
      header.e_machine != EM_AMDGPU || header.e_ident[EI_OSABI] != kOsAbiHsa)
    fail("it is an ELF file for another platform than amdgcn-amd-amdhsa");
  if (header.e_type != ET_DYN) fail("it is not linked; link it with ld.lld -shared");
  if (header.e_phentsize != sizeof(Elf64_Phdr) || header.e_shentsize != sizeof(Elf64_Shdr))
    fail("its header tables have entries of the wrong size");
  if (header.e_phnum > kMaxSegments)
    fail("it has {} segments; the limit is {}", header.e_phnum, kMaxSegments);
  return header;
}

class Reader {
 public:
  explicit Reader(Bytes file) : file_(file), header_(read_header(file)) {}

  CodeObject read_all() && {
    object_.version = header_.e_ident[EI_ABIVERSION] + 2;
    if (object_.version < 4 || object_.version > 6)
      fail("it has format version {}; rocke reads versions 4 to 6", object_.version);
    const auto segments = read_table<Elf64_Phdr>(
        slice(file_, header_.e_phoff, header_.e_phnum * sizeof(Elf64_Phdr), "the segment table"));
    sections_ = read_table<Elf64_Shdr>(
        slice(file_, header_.e_shoff, header_.e_shnum * sizeof(Elf64_Shdr), "the section table"));
    // A driver is handed the file without its length, so even unused sections must lie inside it.
    for (const Elf64_Shdr& section : sections_) contents(section);

    for (const Elf64_Phdr& segment : segments)
      if (segment.p_type == PT_LOAD) load(segment);
    read_symbols();
    read_relocations();
    for (const Elf64_Phdr& segment : segments)
      if (segment.p_type == PT_NOTE)
        read_notes(slice(file_, segment.p_offset, segment.p_filesz, "a note segment"));
    if (!has_metadata_) fail("it has no kernel metadata; assembly needs an .amdgpu_metadata block");
    object_.arch = arch();
    return std::move(object_);
  }

 private:
  Bytes contents(const Elf64_Shdr& section) const {
    if (section.sh_type == SHT_NOBITS || section.sh_type == SHT_NULL) return {};
    return slice(file_, section.sh_offset, section.sh_size, "a section");
  }

  void load(const Elf64_Phdr& segment) {
    const Bytes stored = slice(file_, segment.p_offset, segment.p_filesz, "a segment");
    if (segment.p_filesz > segment.p_memsz) fail("a segment is larger in the file than in memory");
    if (!fits(segment.p_vaddr, segment.p_memsz, kMaxImageBytes))
      fail("it would take over {} MiB of memory, which is the limit", kMaxImageBytes >> 20);
    if (segment.p_vaddr < object_.image.size()) fail("its segments overlap or are out of order");
    object_.image.resize(segment.p_vaddr + segment.p_memsz);
    std::ranges::copy(stored, object_.image.data() + segment.p_vaddr);
    object_.segments.push_back({segment.p_vaddr, segment.p_memsz, (segment.p_flags & PF_W) != 0,
                                (segment.p_flags & PF_X) != 0});
  }

  const Segment* segment_at(uint64_t address, uint64_t bytes) const {
    for (const Segment& segment : object_.segments)
      if (address >= segment.address && fits(address - segment.address, bytes, segment.bytes))
        return &segment;
    return nullptr;
  }

  void read_symbols() {
    const auto table = std::ranges::find(sections_, uint32_t{SHT_DYNSYM}, &Elf64_Shdr::sh_type);
    if (table == sections_.end() || table->sh_link >= sections_.size())
      fail("it has no dynamic symbol table");
    const std::string_view names = as_text(contents(sections_[table->sh_link]));
    symbols_ = read_table<Elf64_Sym>(contents(*table));
    for (const Elf64_Sym& symbol : symbols_) {
      if (symbol.st_name >= names.size()) fail("a symbol's name lies outside the string table");
      if (symbol.st_shndx == SHN_UNDEF) continue;
      const std::string_view name = names.substr(symbol.st_name, kMaxNameBytes);
      addresses_.emplace(name.substr(0, name.find('\0')), symbol.st_value);
      if (ELF64_ST_TYPE(symbol.st_info) == STT_FUNC)
        function_bytes_.emplace(symbol.st_value, symbol.st_size);
    }
  }

  void read_relocations() {
    for (const Elf64_Shdr& section : sections_) {
      if (section.sh_type != SHT_RELA || (section.sh_flags & SHF_ALLOC) == 0) continue;
      for (const Elf64_Rela& entry : read_table<Elf64_Rela>(contents(section))) relocate(entry);
      if (object_.relocations.size() > file_.size() / sizeof(Elf64_Rela))
        fail("its relocation tables overlap");
    }
  }

  void relocate(const Elf64_Rela& entry) {
    const uint64_t type = ELF64_R_TYPE(entry.r_info), symbol = ELF64_R_SYM(entry.r_info);
    auto value = static_cast<uint64_t>(entry.r_addend);
    if (type == kRelocationAbs64) {
      if (symbol >= symbols_.size() || symbols_[symbol].st_shndx == SHN_UNDEF)
        fail("it refers to a symbol that it does not define; link it with --no-undefined");
      value += symbols_[symbol].st_value;
    } else if (type != kRelocationRelative64) {
      if (type == kRelocationNone) return;
      fail("it has a relocation of type {}; rocke applies ABS64 and RELATIVE64", type);
    }
    if (segment_at(entry.r_offset, sizeof(uint64_t)) == nullptr)
      fail("a relocation lies outside its segments");
    object_.relocations.push_back({entry.r_offset, value});
  }

  // Linking several objects leaves one metadata note for each.
  void read_notes(Bytes notes) {
    const auto padded = [](uint64_t size) { return (size + 3) / 4 * 4; };
    for (uint64_t at = 0; at < notes.size();) {
      const auto note = read<Elf64_Nhdr>(notes, at, "a note");
      const uint64_t name_at = at + sizeof(note), body_at = name_at + padded(note.n_namesz);
      const std::string_view owner = as_text(slice(notes, name_at, note.n_namesz, "a note's name"));
      const Bytes body = slice(notes, body_at, note.n_descsz, "a note's body");
      at = body_at + padded(note.n_descsz);
      if (note.n_type != kNoteMetadata || !owner.starts_with("AMDGPU")) continue;
      MetadataNote metadata = read_metadata_note(body);
      has_metadata_ = true;
      target_ = std::move(metadata.target);
      for (auto& [kernel, symbol] : metadata.kernels) add_kernel(std::move(kernel), symbol);
    }
  }

  void add_kernel(KernelMetadata kernel, const std::string& symbol) {
    const auto found = addresses_.find(symbol);
    if (found == addresses_.end() || segment_at(found->second, kernel.descriptor.size()) == nullptr)
      fail("kernel {} has no descriptor {}", in_quotes(kernel.name), in_quotes(symbol));
    kernel.descriptor_address = found->second;
    kernel.descriptor = read<decltype(kernel.descriptor)>(object_.image, found->second, symbol);
    // The offset is signed; unsigned addition wraps to the same address.
    kernel.entry_address =
        found->second + read<uint64_t>(kernel.descriptor, kDescriptorEntryOffset, symbol);
    const Segment* code = segment_at(kernel.entry_address, sizeof(uint32_t));
    if (code == nullptr || !code->executable || kernel.entry_address % sizeof(uint32_t) != 0)
      fail("kernel {} does not start at an instruction", in_quotes(kernel.name));
    // Assembly without a .size directive leaves the symbol's size at zero.
    kernel.code_bytes = code->address + code->bytes - kernel.entry_address;
    if (const auto size = function_bytes_.find(kernel.entry_address);
        size != function_bytes_.end() && size->second != 0)
      kernel.code_bytes = std::min(kernel.code_bytes, size->second);
    object_.kernels.push_back(std::move(kernel));
  }

  std::string arch() const {
    const uint32_t machine = header_.e_flags & kMachineMask;
    for (const auto& [number, name] : kMachines)
      if (number == machine) return std::string(name);
    const size_t start = target_.find("gfx");
    if (start == std::string::npos) fail("it is for an unknown GPU (machine {:#x})", machine);
    return target_.substr(start, target_.find(':', start) - start);
  }

  Bytes file_;
  Elf64_Ehdr header_;
  std::vector<Elf64_Shdr> sections_;
  std::vector<Elf64_Sym> symbols_;
  std::map<std::string_view, uint64_t> addresses_;
  std::map<uint64_t, uint64_t> function_bytes_;
  bool has_metadata_ = false;
  std::string target_;
  CodeObject object_;
};

}  // namespace

std::vector<std::string> CodeObject::kernel_names() const {
  std::vector<std::string> names(kernels.size());
  std::ranges::transform(kernels, names.begin(), &KernelMetadata::name);
  return names;
}

const KernelMetadata& CodeObject::kernel(std::string_view name) const {
  for (const KernelMetadata& candidate : kernels)
    if (candidate.name == name) return candidate;
  fail("the code object has no kernel {}. It has {}.", in_quotes(name),
       kernels.empty() ? "none" : join(kernel_names(), ", ", in_quotes));
}

CodeObject read_code_object(std::span<const uint8_t> bytes) {
  try {
    return Reader(bytes).read_all();
  } catch (const ValueError& error) {
    fail("cannot read these {} bytes as an AMD code object (HSACO): {}.", bytes.size(),
         error.what());
  }
}

}  // namespace rocke
