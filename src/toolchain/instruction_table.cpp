#include "toolchain/instruction_table.h"

#include <llvm/ADT/StringMap.h>
#include <llvm/MC/MCCodeEmitter.h>
#include <llvm/MC/MCContext.h>
#include <llvm/MC/MCInst.h>
#include <llvm/MC/MCInstPrinter.h>
#include <llvm/MC/MCObjectFileInfo.h>
#include <llvm/MC/MCParser/MCAsmParser.h>
#include <llvm/MC/MCParser/MCTargetAsmParser.h>
#include <llvm/MC/MCStreamer.h>
#include <llvm/Support/MemoryBuffer.h>
#include <llvm/Support/SourceMgr.h>

#include <algorithm>
#include <bit>
#include <map>
#include <mutex>
#include <set>

#include "toolchain/machine_code.h"
#include "toolchain/tokens.h"

namespace rocke::mc {
namespace {

using Kind = Operand::Kind;
constexpr int8_t kFixed = -1, kOffset = kMaxOperands;
constexpr size_t kMaxTextBytes = 400;

struct Entry : Form {
  std::string refusal;  // empty for a legal instruction
  llvm::MCInst sample;
  std::vector<int8_t> sources;  // of each of the sample's operands: an index, kOffset or kFixed
};

class Recorder : public llvm::MCStreamer {
 public:
  explicit Recorder(llvm::MCContext& context) : MCStreamer(context) {}
  void emitInstruction(const llvm::MCInst& inst, const llvm::MCSubtargetInfo&) override {
    seen.push_back(inst);
  }
  bool emitSymbolAttribute(llvm::MCSymbol*, llvm::MCSymbolAttr) override { return true; }
  void emitCommonSymbol(llvm::MCSymbol*, uint64_t, llvm::Align) override {}

  std::vector<llvm::MCInst> seen;
};

bool is_numbered(const Operand& operand) {
  return operand.kind == Kind::Virtual ||
         (operand.kind == Kind::Physical &&
          (operand.file != File::Sgpr || operand.value < kNamedSgprs));
}

bool is_number(const Operand& operand) {
  return operand.kind == Kind::Integer || operand.kind >= Kind::Label;
}

// Every field's range ends at a power of two, so numbers of one sign and length are legal
// together, and this one stands for them all. Small numbers may be inline constants, and stand for
// themselves.
int64_t representative(int64_t value) {
  if (value >= -16 && value < 128) return value;
  const int length = std::bit_width(static_cast<uint64_t>(value < 0 ? ~value : value));
  if (length > 32) return value;
  const int64_t largest = (int64_t{1} << length) - 4;
  return value < 0 ? -largest : length >= 16 ? largest - 0x100 : largest;
}

// The assembler counts a scalar register that a vector instruction reads twice only once.
size_t first_use(const Request& request, size_t index) {
  const Operand& operand = request.operands[index];
  if (!operand.in(File::Sgpr) || !request.name.starts_with("v_")) return index;
  for (size_t i = 1; i < index; ++i) {
    Operand other = request.operands[i];
    other.flags = operand.flags;
    if (other == operand) return i;
  }
  return index;
}

void write_key(const Request& request, bool exact, llvm::SmallVectorImpl<char>& key) {
  const auto add = [&](auto value) {
    const auto* bytes = reinterpret_cast<const char*>(&value);
    key.append(bytes, bytes + sizeof(value));
  };
  key.assign(request.name.begin(), request.name.end());
  key.append({'\0', exact, static_cast<char>(request.operands.size())});
  for (size_t i = 0; i < request.operands.size(); ++i) {
    const Operand& operand = request.operands[i];
    if (is_numbered(operand)) {
      key.append({'r', static_cast<char>(operand.file), static_cast<char>(first_use(request, i))});
    } else if (is_number(operand)) {
      key.push_back('n');
      add(exact ? operand.value : representative(operand.value));
    } else {
      key.push_back(operand.kind == Kind::Word ? 'w' : 's');
      add(operand.id + static_cast<int32_t>(operand.value));
    }
    key.append({static_cast<char>(operand.flags), static_cast<char>(operand.count)});
  }
  add(exact ? request.offset : representative(request.offset));
  key.append(request.modifiers.begin(), request.modifiers.end());
}

uint8_t named_bit(llvm::StringRef name) {
  if (name.starts_with("VCC") || name == "SRC_VCCZ") return kVcc;
  if (name.starts_with("EXEC") || name == "SRC_EXECZ") return kExec;
  if (name.starts_with("M0")) return kM0;
  return name == "SCC" || name == "SRC_SCC" ? kScc : 0;
}

Unit unit_of(const Form& form, const llvm::MCInstrDesc& about) {
  const auto any = [&](std::initializer_list<std::string_view> prefixes) {
    return std::ranges::any_of(prefixes, [&](std::string_view prefix) { return form.is(prefix); });
  };
  if (any({"v_mfma", "v_smfmac", "v_wmma", "v_swmmac"})) return Unit::Matrix;
  if (any({"v_exp", "v_log", "v_rcp", "v_rsq", "v_sqrt", "v_sin", "v_cos", "v_s_"}))
    return Unit::Transcendental;
  if (any({"v_nop", "buffer_gl", "buffer_inv", "buffer_wb", "global_inv", "global_wb", "s_getreg",
           "s_memtime", "s_memrealtime", "s_sendmsg", "s_barrier", "s_setreg"}))
    return Unit::Control;
  if (form.is("v_")) return Unit::Vector;
  if (form.is("ds_")) return Unit::Lds;
  if (!form.is("s_")) return Unit::Memory;
  if (any({"s_branch", "s_cbranch", "s_endpgm"})) return Unit::Branch;
  if (any({"s_load", "s_buffer_load"})) return Unit::ScalarMemory;
  return about.getNumDefs() > 0 || form.named_writes != 0 ? Unit::Scalar : Unit::Control;
}

}  // namespace

struct InstructionTable::State {
  explicit State(const Target& target)
      : mc(std::string(target.name), target.wave_size == 32 ? "+wavefrontsize32,-real-true16" : ""),
        context(mc.triple, mc.syntax.get(), mc.registers.get(), mc.subtarget.get()),
        emitter(mc.target->createMCCodeEmitter(*mc.instructions, context)),
        printer(mc.target->createMCInstPrinter(mc.triple, 0, *mc.syntax, *mc.instructions,
                                               *mc.registers)),
        numbers(3 * 33 * 256) {
    for (const auto& feature : mc.subtarget->getEnabledProcessorFeatures())
      features.insert(feature.Key);
    // Ranges have names such as VGPR4_VGPR5.
    for (unsigned reg = 1; reg < mc.registers->getNumRegs(); ++reg) {
      const llvm::StringRef name = mc.registers->getName(reg);
      const size_t file = std::string_view("VAS").find(name[0]);
      const size_t count = name.count('_') + 1;
      int first = 0;
      if (file < 3 && name.substr(1).starts_with("GPR") && !name.ends_with("_LO16") &&
          !name.ends_with("_HI16") && !name.substr(4).split('_').first.getAsInteger(10, first) &&
          first < 256 && count <= 32)
        numbers[(file * 33 + count) * 256 + first] = reg;
    }
  }

  unsigned number_of(const Operand& reg) const {
    if (reg.count > 32 || reg.value < 0 || reg.value > 255) return 0;
    return numbers[(static_cast<size_t>(reg.file) * 33 + reg.count) * 256 + reg.value];
  }

  // Sets the sample, or the refusal.
  void parse(const std::string& text, Entry& entry) const {
    if (text.size() > kMaxTextBytes || !std::ranges::all_of(text, [](unsigned char c) {
          return std::isalnum(c) != 0 ||
                 std::string_view(" _,:.[]()|&+-\"").find(c) != std::string_view::npos;
        })) {
      entry.refusal = "it is too long, or has a character that no instruction has";
      return;
    }
    if (std::ranges::count(text, '"') % 2 != 0) {  // LLVM's parser might never return
      entry.refusal = "a string has no end";
      return;
    }
    llvm::SourceMgr sources;
    sources.AddNewSourceBuffer(llvm::MemoryBuffer::getMemBufferCopy(text), {});
    const auto complain = [](const llvm::SMDiagnostic& found, void* to) {
      std::string& refusal = *static_cast<std::string*>(to);
      if (found.getKind() == llvm::SourceMgr::DK_Error && refusal.empty())
        refusal = found.getMessage().str();
    };
    sources.setDiagHandler(complain, &entry.refusal);
    llvm::MCContext local(mc.triple, mc.syntax.get(), mc.registers.get(), mc.subtarget.get(),
                          &sources, &mc.options);
    local.setDiagnosticHandler([&](auto& found, auto&&...) { complain(found, &entry.refusal); });
    const std::unique_ptr<llvm::MCObjectFileInfo> sections(
        mc.target->createMCObjectFileInfo(local, /*PIC=*/true));
    local.setObjectFileInfo(sections.get());
    Recorder recorder(local);
    const std::unique_ptr<llvm::MCAsmParser> parser(
        llvm::createMCAsmParser(sources, local, recorder, *mc.syntax));
    const std::unique_ptr<llvm::MCTargetAsmParser> target_parser(
        mc.target->createMCAsmParser(*mc.subtarget, *parser, *mc.instructions, mc.options));
    parser->setTargetParser(*target_parser);
    parser->Run(/*NoInitialTextSection=*/false, /*NoFinalize=*/true);
    if (!entry.refusal.empty()) return;
    if (recorder.seen.size() != 1)
      entry.refusal = "it is not one instruction";
    else if (std::ranges::any_of(recorder.seen[0], &llvm::MCOperand::isExpr))
      entry.refusal = "an operand is neither a register nor a number";
    else
      entry.sample = recorder.seen[0];
  }

  // Gives each register a range of its own and each number a value of its own, and looks for them
  // in what the assembler made. The vector registers are high ones, which the short encodings of
  // 16-bit operands cannot name.
  void learn(const Request& request, bool exact, Entry& entry) const {
    std::vector<Operand> shown(request.operands.begin(), request.operands.end());
    std::array<int, 3> next = {128, 0, 8};
    for (size_t i = 0; i < shown.size(); ++i) {
      Operand& operand = shown[i];
      if (is_number(operand))
        operand = Operand::integer(exact ? operand.value : representative(operand.value));
      if (!is_numbered(operand)) continue;
      int& free = next[static_cast<size_t>(operand.file)];
      const size_t same = first_use(request, i);
      operand.kind = Kind::Physical;
      operand.value = same == i ? free : shown[same].value;
      free += (operand.count + 3) / 4 * 4;
    }
    const int64_t offset = exact ? request.offset : representative(request.offset);
    entry.name = request.name;
    entry.modifiers = request.modifiers;
    const std::string operands =
        join(shown, ", ", [](const Operand& each) { return to_string(each); });
    parse(spell(request.name, operands, request.modifiers, spell_offset(offset)), entry);
    if (!entry.refusal.empty()) return;

    entry.sources.assign(entry.sample.size(), kFixed);
    const auto locate = [&](int8_t source, int64_t value) {
      if (exact || (value >= -16 && value < 128)) return;
      const auto holds = [&](const llvm::MCOperand& field) {
        return field.isImm() && static_cast<int32_t>(field.getImm()) == static_cast<int32_t>(value);
      };
      if (std::ranges::count_if(entry.sample, holds) != 1)
        entry.refusal = "the number has no field of its own";
      else
        entry.sources[std::ranges::find_if(entry.sample, holds) - entry.sample.begin()] = source;
    };
    locate(kOffset, offset);
    for (size_t i = 0; i < shown.size(); ++i)
      if (shown[i].is_integer()) locate(static_cast<int8_t>(i), shown[i].value);
    describe(shown, entry);
  }

  void describe(std::span<const Operand> shown, Entry& entry) const {
    const llvm::MCInstrDesc& about = mc.instructions->get(entry.sample.getOpcode());
    for (unsigned at = 0; at < entry.sample.size(); ++at) {
      const llvm::MCOperand& field = entry.sample.getOperand(at);
      if (!field.isReg() || !field.getReg()) continue;
      const bool written = at < about.getNumDefs();
      const auto is_field = [&](const Operand& x) {
        return is_numbered(x) && number_of(x) == field.getReg().id();
      };
      if (llvm::StringRef(mc.registers->getName(field.getReg())).substr(1).starts_with("GPR") &&
          !llvm::StringRef(mc.registers->getName(field.getReg())).starts_with("SGPR_NULL") &&
          std::ranges::none_of(shown, is_field))
        entry.refusal = "a register is spelled in a way that the passes cannot follow";
      (written ? entry.named_writes : entry.named_reads) |=
          named_bit(mc.registers->getName(field.getReg()));
      for (size_t i = 0; i < shown.size(); ++i) {
        if (!is_field(shown[i])) continue;
        entry.sources[at] = static_cast<int8_t>(i);
        (written ? entry.writes : entry.reads) |= 1 << i;
      }
    }
    for (size_t i = 0; i < shown.size(); ++i)
      if (is_numbered(shown[i]) && ((entry.reads | entry.writes) >> i & 1) == 0)
        entry.refusal = format("operand {} is not a register that it takes", i + 1);
    for (const llvm::MCPhysReg reg : about.implicit_uses())
      entry.named_reads |= named_bit(mc.registers->getName(reg));
    for (const llvm::MCPhysReg reg : about.implicit_defs())
      entry.named_writes |= named_bit(mc.registers->getName(reg));

    std::string text;
    llvm::raw_string_ostream stream(text);
    printer->printInst(&entry.sample, 0, "", *mc.subtarget, stream);
    entry.spelling = llvm::StringRef(text).trim().split(' ').first;
    llvm::StringRef base = entry.spelling;
    for (const char* encoding : {"_dpp", "_sdwa", "_e32", "_e64"}) base.consume_back(encoding);
    entry.mnemonic = base;
    entry.unit = unit_of(entry, about);
    entry.stores = about.mayStore();
    entry.to_lds = entry.unit == Unit::Memory && entry.mentions("_load_") && entry.writes == 0;
    // LLVM's opcodes for LDS are shared with GPUs that bounded it by M0.
    if (entry.unit == Unit::Lds && !entry.mentions("addtid") && !entry.is("ds_append") &&
        !entry.is("ds_consume"))
      entry.named_reads &= ~kM0;
    if (entry.to_lds) entry.named_reads |= kM0;
    if (entry.unit >= Unit::Vector && entry.unit <= Unit::Memory) entry.named_reads |= kExec;
    // These keep their destination where they do not write it, which LLVM's real opcodes omit.
    if (entry.is("s_cmov") || entry.mentions("_d16")) entry.reads |= entry.writes;
    if (entry.unit != Unit::Matrix) return;
    // The passes of the mixed-format products depend on the formats: these are their most.
    const llvm::MCSchedClassDesc* timing =
        mc.subtarget->getSchedModel().getSchedClassDesc(about.getSchedClass());
    entry.passes = timing->isValid() && !timing->isVariant()
                       ? llvm::MCSchedModel::computeInstrLatency(*mc.subtarget, *timing)
                   : entry.mentions("16x16") ? 8
                                             : 16;
  }

  MachineCode mc;
  llvm::MCContext context;
  std::unique_ptr<llvm::MCCodeEmitter> emitter;
  std::unique_ptr<llvm::MCInstPrinter> printer;
  std::vector<unsigned> numbers;  // LLVM's for each range: by file, length and first register
  std::set<std::string_view> features;
  std::mutex mutex;
  llvm::StringMap<Entry> entries;
};

std::string spell(std::string_view mnemonic, std::string_view operands, std::string_view modifiers,
                  std::string_view offset) {
  // The assembler wants the offset after a buffer's addressing mode, and before all else.
  size_t split = 0;
  for (const std::string_view mode : {"idxen", "offen"})
    if (const size_t at = modifiers.find(mode); at != std::string_view::npos)
      split = std::max(split, at + mode.size());
  const std::string field = offset.empty() ? "" : format("offset:{}", offset);
  std::string text(mnemonic);
  for (const std::string_view part :
       {operands, modifiers.substr(0, split), {field}, trimmed(modifiers.substr(split))})
    if (!part.empty()) text.append(" ").append(part);
  return text;
}

InstructionTable::InstructionTable(const Target& target) : state_(new State(target)) {}
InstructionTable::~InstructionTable() = default;

const InstructionTable& InstructionTable::of(const Target& target) {
  if (!target.has(Feature::Amdgpu))
    fail("the machine IR is for AMD GPUs, and {} is not one.", target.name);
  static std::mutex mutex;
  static std::map<const Target*, std::unique_ptr<InstructionTable>> tables;
  const std::scoped_lock lock(mutex);
  std::unique_ptr<InstructionTable>& table = tables[&target];
  if (!table) table.reset(new InstructionTable(target));
  return *table;
}

const Form* InstructionTable::find(const Request& request, std::string* why) const {
  ensure(request.operands.size() <= kMaxOperands, "too many operands");
  const std::scoped_lock lock(state_->mutex);
  llvm::SmallVector<char, 128> key;
  for (const bool exact : {false, true}) {
    write_key(request, exact, key);
    const auto [found, added] = state_->entries.try_emplace({key.data(), key.size()});
    Entry& entry = found->second;
    if (added) state_->learn(request, exact, entry);
    if (entry.refusal.empty()) return &entry;
    if (why != nullptr) *why = entry.refusal;
  }
  return nullptr;
}

bool InstructionTable::has_erratum(std::string_view feature) const {
  return state_->features.contains(feature);
}

void InstructionTable::encode(const Form& form, std::span<const Operand> operands, int64_t offset,
                              std::string& code) const {
  const auto& entry = static_cast<const Entry&>(form);
  llvm::MCInst inst = entry.sample;
  for (unsigned at = 0; at < inst.size(); ++at) {
    const int8_t source = entry.sources[at];
    if (source == kFixed) continue;
    llvm::MCOperand& field = inst.getOperand(at);
    if (field.isImm()) {
      field.setImm(source == kOffset ? offset : operands[source].value);
      continue;
    }
    const unsigned reg = state_->number_of(operands[source]);
    ensure(reg != 0 && operands[source].kind == Kind::Physical, "no such register");
    field.setReg(reg);
  }
  llvm::SmallVector<char, 16> bytes;
  llvm::SmallVector<llvm::MCFixup, 1> fixups;
  state_->emitter->encodeInstruction(inst, bytes, fixups, *state_->mc.subtarget);
  code.append(bytes.data(), bytes.size());
}

}  // namespace rocke::mc
