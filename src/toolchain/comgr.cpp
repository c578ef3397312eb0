// ROCm's own compiler, libamd_comgr, opened at run time.
#include <charconv>
#include <mutex>

#include "support/error.h"
#include "support/system.h"
#include "toolchain/compiler.h"
#include "toolchain/errata.h"
#include "toolchain/stopwatch.h"

namespace rocke {
namespace {

using Handle = uint64_t;

enum class Kind : int { Source = 1, Log = 5, Bitcode = 6, Relocatable = 7, Executable = 8 };
constexpr int kNoLanguage = 0, kOpenCl = 1, kPreprocess = 0, kToBitcode = 2;

// What version 3 renumbered.
struct Numbers {
  int llvm_ir, to_relocatable, to_assembly, link, assemble;
};
constexpr Numbers kVersion2{5, 6, 7, 9, 10}, kVersion3{4, 4, 5, 7, 8};

struct Datum {
  Kind kind;
  const char* name;
  std::string bytes;
};

SharedLibrary open_comgr() {
  std::string why_not;
  if (const auto path = environment("ROCKE_COMGR_LIBRARY")) {
    if (const auto library = SharedLibrary::open(*path, why_not)) return *library;
    fail<CompileError>("cannot load ROCKE_COMGR_LIBRARY: {}", why_not);
  }
  std::vector<std::string> candidates;
  if (const auto loaded = SharedLibrary::find_loaded("libamd_comgr.so"))
    candidates.push_back(*loaded);
  const std::string rocm = environment("ROCM_PATH").value_or("/opt/rocm") + "/lib/";
  for (const std::string& folder : {std::string(), rocm})
    for (const char* name : {"libamd_comgr.so.3", "libamd_comgr.so.2"})
      candidates.push_back(folder + name);
  for (const std::string& candidate : candidates)
    if (const auto library = SharedLibrary::open(candidate, why_not)) return *library;
  fail<CompileError>(
      "cannot load libamd_comgr ({}). Install ROCm, name the library in ROCKE_COMGR_LIBRARY, or "
      "use the builtin compiler.",
      why_not);
}

class Comgr {
 public:
  Comgr() : library_(open_comgr()) {
    function<void, size_t*, size_t*>("get_version")(&major_, &minor_);
    if (major_ != 2 && major_ != 3)
      fail<CompileError>(
          "{} is comgr {}.{}, but rocke knows versions 2 and 3. Use the builtin compiler.",
          library_.path(), major_, minor_);
    numbers_ = major_ == 2 ? kVersion2 : kVersion3;
    ask_llvm_version();
  }

  std::string identity() const {
    return format("comgr {}.{} with LLVM {} from {}", major_, minor_, llvm_version_,
                  library_.path());
  }
  int llvm_major() const { return llvm_major_; }

  // As with the built-in compiler, rocke's passes stand in for LLVM's optimiser.
  std::vector<uint8_t> compile(const std::string& text, const Target& target, Timings* timings) {
    const std::scoped_lock lock(mutex_);
    const std::vector<const char*> options = {"-O3", "-Xclang", "-disable-llvm-passes",
                                              "-mcode-object-version=5"};
    Stopwatch watch(timings);
    const Datum bitcode{Kind::Bitcode, "kernel.bc",
                        run(kToBitcode, numbers_.llvm_ir, target.name, options,
                            {Kind::Source, "kernel.ll", text}, Kind::Bitcode)};
    watch.lap("parse");
    std::string bytes = run(numbers_.to_relocatable, numbers_.llvm_ir, target.name, options,
                            bitcode, Kind::Relocatable);
    watch.lap("codegen");
    // Only a step inside the code generator can prevent this fault, and comgr takes none.
    if (llvm_major_ >= 22 && may_shift_one_lane(bytes, target))
      return compile_llvm(text, target, timings);
    if (may_meet_errata(bytes, target)) {
      const AssemblyWriter write = [&](const std::string& feature) {
        std::vector<const char*> all = options;
        if (!feature.empty())
          all.insert(all.end(), {"-Xclang", "-target-feature", "-Xclang", feature.c_str()});
        return run(numbers_.to_assembly, numbers_.llvm_ir, target.name, all, bitcode, Kind::Source);
      };
      if (const auto mended = mend_errata(write(""), target, write))
        bytes = run(numbers_.assemble, kNoLanguage, target.name, {"-mcode-object-version=5"},
                    {Kind::Source, "kernel.s", *mended}, Kind::Relocatable);
      watch.lap("errata");
    }
    bytes = run(numbers_.link, numbers_.llvm_ir, target.name, {"-Wl,--no-undefined"},
                {Kind::Relocatable, "kernel.o", bytes}, Kind::Executable);
    watch.lap("link");
    return {bytes.begin(), bytes.end()};
  }

 private:
  // One of comgr's objects, and the call that frees it.
  struct Owned {
    Owned(const Comgr& comgr, const char* release) : free(comgr.function<int, Handle>(release)) {}
    Owned(const Owned&) = delete;
    Owned& operator=(const Owned&) = delete;
    ~Owned() {
      if (handle != 0) free(handle);
    }
    int (*free)(Handle);
    Handle handle = 0;
  };

  template <class Result, class... Args>
  auto function(const char* name) const -> Result (*)(Args...) {
    void* symbol = library_.symbol(format("amd_comgr_{}", name).c_str());
    if (!symbol)
      fail<CompileError>("{} is not comgr: it lacks amd_comgr_{}.", library_.path(), name);
    return reinterpret_cast<Result (*)(Args...)>(symbol);
  }

  template <class... Args>
  void call(const char* name, Args... args) const {
    if (const int status = function<int, Args...>(name)(args...); status != 0)
      fail<CompileError>("amd_comgr_{} failed with status {}.", name, status);
  }

  // The first datum of this kind; empty if there is none.
  std::string read(Handle set, Kind kind) const {
    size_t size = 0;
    call("action_data_count", set, kind, &size);
    if (size == 0) return "";
    Owned datum(*this, "release_data");
    call("action_data_get_data", set, kind, size_t{0}, &datum.handle);
    call("get_data", datum.handle, &size, static_cast<char*>(nullptr));
    std::string bytes(size, '\0');
    call("get_data", datum.handle, &size, bytes.data());
    return bytes;
  }

  std::string run(int action, int language, std::string_view arch,
                  const std::vector<const char*>& options, const Datum& input, Kind wanted) const {
    Owned info(*this, "destroy_action_info"), datum(*this, "release_data");
    Owned inputs(*this, "destroy_data_set"), outputs(*this, "destroy_data_set");
    call("create_action_info", &info.handle);
    const std::string isa = format("amdgcn-amd-amdhsa--{}", arch);
    if (function<int, Handle, const char*>("action_info_set_isa_name")(info.handle, isa.c_str()) !=
        0)
      fail<CompileError>("comgr {}.{} does not know {}. Use a later ROCm, or the builtin compiler.",
                         major_, minor_, arch);
    call("action_info_set_language", info.handle, language);
    call("action_info_set_logging", info.handle, true);
    call("action_info_set_option_list", info.handle, options.data(), options.size());
    call("create_data", input.kind, &datum.handle);
    call("set_data", datum.handle, input.bytes.size(), input.bytes.data());
    call("set_data_name", datum.handle, input.name);
    call("create_data_set", &inputs.handle);
    call("create_data_set", &outputs.handle);
    call("data_set_add", inputs.handle, datum.handle);
    const int status = function<int, int, Handle, Handle, Handle>("do_action")(
        action, info.handle, inputs.handle, outputs.handle);
    std::string result = status == 0 ? read(outputs.handle, wanted) : "";
    if (result.empty())
      fail<CompileError>("comgr cannot compile {} for {}:\n{}", input.name, arch,
                         read(outputs.handle, Kind::Log));
    return result;
  }

  // comgr's version says little about its LLVM's, but its preprocessor knows.
  void ask_llvm_version() {
    constexpr std::string_view kMark = "rocke_llvm ";
    const std::string text =
        run(kPreprocess, kOpenCl, "gfx90a", {"-nogpulib", "-cl-no-stdinc"},
            {Kind::Source, "version.cl", format("{}__clang_version__\n", kMark)}, Kind::Source);
    const size_t open = text.find('"', text.rfind(kMark));
    if (open != std::string::npos)
      llvm_version_ = text.substr(open + 1, text.find('"', open + 1) - open - 1);
    llvm_version_.erase(llvm_version_.find_last_not_of(' ') + 1);
    std::from_chars(llvm_version_.data(), llvm_version_.data() + llvm_version_.size(), llvm_major_);
    if (llvm_major_ < 19)
      fail<CompileError>("{} is too old: rocke needs LLVM 19 or later. Use the builtin compiler.",
                         identity());
  }

  SharedLibrary library_;
  size_t major_ = 0, minor_ = 0;
  Numbers numbers_{};
  std::string llvm_version_;
  int llvm_major_ = 0;
  std::mutex mutex_;
};

}  // namespace

const Compiler& comgr_compiler() {
  static Comgr comgr;
  static const Compiler compiler{
      "comgr", comgr.identity(), &flavor_for_llvm(comgr.llvm_major()),
      [](const std::string& text, const Target& target, Timings* timings) {
        return comgr.compile(text, target, timings);
      }};
  return compiler;
}

}  // namespace rocke
