#include "emit/llvm.h"

#include <algorithm>
#include <array>
#include <span>

#include "emit/op_writer.h"
#include "passes/passes.h"
#include "support/numbers.h"
#include "support/text.h"

namespace rocke {
namespace {

using namespace ir;

constexpr std::string_view kPtxHeader =
    "target datalayout = \"e-p6:32:32-i64:64-i128:128-i256:256-v16:16-v32:32-n16:32:64\"\n"
    "target triple = \"nvptx64-nvidia-cuda\"\n";

// What AMD's hardware and runtime pass to a kernel unless it says that it has no use for them.
constexpr auto kAmdInputs = std::to_array<std::string_view>(
    {"completion-action", "default-queue", "dispatch-id", "dispatch-ptr", "flat-scratch-init",
     "heap-ptr", "hostcall-ptr", "implicitarg-ptr", "lds-kernel-id", "multigrid-sync-arg",
     "queue-ptr", "workgroup-id-x", "workgroup-id-y", "workgroup-id-z", "workitem-id-x",
     "workitem-id-y", "workitem-id-z"});

// A line table ends a name at a zero byte, and PTX has no escapes in its strings.
std::string file_node(std::string name, bool ptx) {
  for (char& c : name) {
    const auto byte = static_cast<unsigned char>(c);
    if (byte < ' ' || (ptx && (byte > '~' || c == '"' || c == '\\'))) c = '?';
  }
  return format(R"(!DIFile(filename: {}, directory: ""))", escaped(name));
}

class Emitter {
 public:
  Emitter(const KernelDef& kernel, const Target& target, const Flavor& flavor)
      : kernel_(kernel),
        target_(target),
        flavor_(flavor),
        ptx_(target.has(Feature::Ptx)),
        out_(kernel, target, flavor) {}

  std::string run() {
    const std::string parameters = define_parameters();
    label("entry");
    write_ops(kernel_.body);
    std::string text =
        ptx_ ? std::string(kPtxHeader)
             : format("target datalayout = \"{}\"\ntarget triple = \"amdgcn-amd-amdhsa\"\n",
                      flavor_.data_layout);
    if (kernel_.lds_bytes > 0)
      text += format("\n{} = {}, align 1024\n", out_.lds_symbol(), lds_definition());
    text += format("\ndefine {} void @{}({}) #0{} {{\n", ptx_ ? "ptx_kernel" : "amdgpu_kernel",
                   symbol_name(kernel_.name), parameters, lines_.empty() ? "" : " !dbg !3");
    text.append(out_.body) += "  ret void\n}\n\n";
    for (const auto& [intrinsic, declaration] : out_.declarations) text.append(declaration) += '\n';
    text += format("\nattributes #0 = {{ convergent nounwind \"target-cpu\"=\"{}\"{} }}\n",
                   target_.name, ptx_ ? ptx_attributes() : amd_attributes());
    return text + module_flags() + line_table();
  }

 private:
  using Values = std::span<const ValueId>;

  // CUDA 12 allows only 48 KiB of static shared memory.
  std::string lds_definition() const {
    if (ptx_) return "external addrspace(3) global [0 x i8]";
    return format("internal addrspace(3) global [{} x i8] undef", kernel_.lds_bytes);
  }

  std::string module_flags() const {
    if (ptx_) return lines_.empty() ? "" : "\n!llvm.module.flags = !{!1}\n";
    // Version 5 loads on every ROCm that rocke supports; LLVM's default needs ROCm 6.3.
    return format(
        "\n!llvm.module.flags = !{{!0{}}}\n!0 = !{{i32 1, !\"amdhsa_code_object_version\", i32 "
        "500}}\n",
        lines_.empty() ? "" : ", !1");
  }

  // What follows an instruction from this line: ", !dbg !7", or nothing.
  std::string line_suffix(Location location) {
    if (location.line == 0) return "";
    const std::string& name = kernel_.files[location.file];
    const auto [entry, added] = lines_.try_emplace({name, location.line}, lines_.size() + 4);
    if (added) {
      const std::string file = file_node(name, ptx_);
      if (first_file_.empty()) first_file_ = file;
      line_nodes_ += format(
          "!{} = !DILocation(line: {}, scope: !DILexicalBlockFile(scope: !3, file: {}, "
          "discriminator: 0))\n",
          entry->second, location.line, file);
    }
    return format(", !dbg !{}", entry->second);
  }

  // The metadata from which LLVM writes a line table: DWARF in a code object, .loc in PTX. Nodes !1
  // and up are the module flag, the unit, the kernel (!3), then the lines in order of use.
  std::string line_table() const {
    if (lines_.empty()) return "";
    // Anything more than directives marks PTX as a debug build, which ptxas does not optimise.
    return format(
        "!llvm.dbg.cu = !{{!2}}\n"
        "!1 = !{{i32 2, !\"Debug Info Version\", i32 3}}\n"
        "!2 = distinct !DICompileUnit(language: DW_LANG_Python, file: {0}, isOptimized: true, "
        "emissionKind: {1})\n"
        "!3 = distinct !DISubprogram(name: \"{2}\", file: {0}, type: !DISubroutineType(types: "
        "!{{}}), spFlags: DISPFlagDefinition, unit: !2)\n{3}",
        first_file_, ptx_ ? "DebugDirectivesOnly" : "LineTablesOnly", symbol_name(kernel_.name),
        line_nodes_);
  }

  std::string define_parameters() {
    size_t index = 0;
    return join(kernel_.body.arguments, ", ", [&](ValueId value) {
      // The prefix keeps the author's names apart from the emitter's.
      const std::string& label = kernel_.parameter_names[index++];
      out_.alias(value, is_identifier(label) && label.size() < 256 ? "%arg." + label
                                                                   : format("%arg{}", index - 1));
      const bool map = kernel_.types[value].space == Space::TensorMap;
      return format("{} {}{}", out_.type_of(value),
                    map ? "byval([128 x i8]) align 64 \"nvvm.grid_constant\" " : "",
                    out_.name(value));
    });
  }

  int block_size() const { return kernel_.block_size > 0 ? kernel_.block_size : kMaxBlockSize; }

  // Waves that one workgroup puts on each SIMD.
  int waves_of_block() const { return ceil_div(block_size(), target_.wave_size * target_.simds); }

  std::string ptx_attributes() const {
    // It takes several small workgroups to put a wave on each SIMD.
    const int sharing = std::max(target_.simds / ceil_div(block_size(), target_.wave_size), 1);
    std::string text = format(R"( "nvvm.maxntid"="{}" "nvvm.minctasm"="{}")", block_size(),
                              std::max(1, kernel_.min_waves * sharing / waves_of_block()));
    if (kernel_.cluster_size > 1)
      text += format(R"( "nvvm.cluster_dim"="{},1,1")", kernel_.cluster_size);
    return text;
  }

  std::string amd_attributes() const {
    std::string text = format(
        R"( "amdgpu-flat-work-group-size"="1,{}" "uniform-work-group-size"="true")", block_size());
    if (kernel_.min_waves > 0) text += format(R"( "amdgpu-waves-per-eu"="{}")", kernel_.min_waves);
    // With two waves on a SIMD each has 256 registers, so AGPRs would add none. A kernel that asks
    // for one wave has its products write VGPRs too, and LLVM 22 keeps other values in AGPRs.
    if (target_.has(Feature::Agprs) && (kernel_.min_waves > 0 || waves_of_block() >= 2))
      text += format(" {}", flavor_.no_agprs);
    for (const std::string_view input : kAmdInputs)
      if (!out_.inputs.contains(std::string(input))) text += format(" \"amdgpu-no-{}\"", input);
    return text;
  }

  void label(std::string name) {
    out_.body.append(name) += ":\n";
    block_ = std::move(name);
  }

  // Gives what the region yields.
  Values write_ops(const Region& region) {
    const std::string outer = out_.suffix;
    for (const Op& op : region.ops) {
      if (op.code != Opcode::Yield && op.code != Opcode::Const)
        out_.suffix = line_suffix(op.location);
      if (op.array != kNoArray && !ptx_) {
        const LdsArray& array = kernel_.arrays[op.array];
        out_.suffix += format(", !rocke.array !{{!{}, i32 {}, i32 {}}}", escaped(array.name),
                              array.start, array.bytes);
      }
      switch (op.code) {
        case Opcode::Yield: out_.suffix = outer; return op.operands;
        case Opcode::For: write_for(op); break;
        case Opcode::While: write_while(op); break;
        case Opcode::If: write_if(op); break;
        default: out_.write(op);
      }
    }
    return {};
  }

  std::string phis(Values results, Values a, const std::string& from_a, Values b,
                   const std::string& from_b) {
    std::string text;
    for (size_t i = 0; i < results.size(); ++i)
      text += format("  {} = phi {} [{}, %{}], [{}, %{}]\n", out_.name(results[i]),
                     out_.type_of(results[i]), out_.name(a[i]), from_a, out_.name(b[i]), from_b);
    return text;
  }

  void define(Values values) {
    for (const ValueId value : values) out_.define(value);
  }

  void write_if(const Op& op) {
    const std::string name = format("if{}", next_label_++);
    out_.line("br i1 {0}, label %{1}.then, label %{1}.else", out_.name(op.operands[0]), name);
    std::array<Values, 2> yields;
    std::array<std::string, 2> ends;
    for (size_t i = 0; i < 2; ++i) {
      label(name + (i == 0 ? ".then" : ".else"));
      yields[i] = write_ops(op.regions[i]);
      ends[i] = block_;
      out_.line("br label %{}.end", name);
    }
    label(name + ".end");
    define(op.results);
    out_.body += phis(op.results, yields[0], ends[0], yields[1], ends[1]);
  }

  // The test is at the bottom, behind a guard: the form that LLVM's back ends expect. It compares
  // the distance left with the step, so an index near the largest integer cannot wrap.
  void write_for(const Op& op) {
    const std::string name = format("for{}", next_label_++);
    const Region& region = op.regions[0];
    const std::string type = out_.type_of(op.operands[0]);
    const std::string& lower = out_.name(op.operands[0]);
    const std::string& upper = out_.name(op.operands[1]);
    const std::string& step = out_.name(op.operands[2]);
    const std::string before = block_;
    out_.line("%{}.any = icmp slt {} {}, {}", name, type, lower, upper);
    out_.line("br i1 %{0}.any, label %{0}, label %{0}.end", name);
    label(name);
    const size_t top = out_.body.size();
    define(region.arguments);
    const Values yields = write_ops(region);
    const std::string& index = out_.name(region.arguments[0]);
    out_.line("%{}.left = sub {} {}, {}", name, type, upper, index);
    out_.line("%{0}.more = icmp ugt {1} %{0}.left, {2}", name, type, step);
    out_.line("%{}.next = add {} {}, {}", name, type, index, step);
    out_.line("br i1 %{0}.more, label %{0}, label %{0}.end", name);
    const std::string last = block_;
    const Values initial = Values(op.operands).subspan(3);
    out_.body.insert(
        top, format("  {} = phi {} [{}, %{}], [%{}.next, %{}]\n", index, type, lower, before, name,
                    last) +
                 phis(Values(region.arguments).subspan(1), initial, before, yields, last));
    label(name + ".end");
    define(op.results);
    out_.body += phis(op.results, initial, before, yields, last);
  }

  void write_while(const Op& op) {
    const std::string name = format("while{}", next_label_++);
    const std::string before = block_;
    out_.line("br label %{}", name);
    label(name);
    const size_t top = out_.body.size();
    define(op.results);
    for (const Region& region : op.regions)
      for (size_t i = 0; i < op.results.size(); ++i)
        out_.alias(region.arguments[i], out_.name(op.results[i]));
    const ValueId condition = write_ops(op.regions[0])[0];
    out_.line("br i1 {0}, label %{1}.body, label %{1}.end", out_.name(condition), name);
    label(name + ".body");
    const Values yields = write_ops(op.regions[1]);
    out_.line("br label %{}", name);
    out_.body.insert(top, phis(op.results, op.operands, before, yields, block_));
    label(name + ".end");
  }

  const KernelDef& kernel_;
  const Target& target_;
  const Flavor& flavor_;
  bool ptx_;
  emit::OpWriter out_;
  std::map<std::pair<std::string_view, uint32_t>, size_t> lines_;  // the node of each source line
  std::string first_file_, line_nodes_;
  std::string block_;
  int next_label_ = 0;
};

}  // namespace

std::string emit_llvm(const KernelDef& kernel, const Target& target, const Flavor& flavor) {
  return Emitter(ready_to_emit(kernel, target, true), target, flavor).run();
}

std::string lower_to_llvm(KernelDef kernel, const Target& target, const Flavor& flavor) {
  return Emitter(ready_to_emit(std::move(kernel), target), target, flavor).run();
}

const Target& target_for(const KernelDef& kernel, std::string_view arch) {
  if (!arch.empty()) return target(arch);
  return target(kernel.arch.empty() ? "gfx950" : kernel.arch);
}

}  // namespace rocke
