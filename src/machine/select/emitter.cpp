#include "machine/select/emitter.h"

#include <algorithm>

namespace rocke::machine {
namespace {

using Kind = Instruction::Kind;

// Stands for a result until it is known to be new.
Operand placeholder(File file, int count) {
  return {Operand::Kind::Virtual, file, 0, static_cast<uint8_t>(count), -1};
}

// How many of the words are consecutive parts of one register.
int run_length(std::span<const Operand> words) {
  int length = 1;
  while (words[0].is_register() && length < std::ssize(words) &&
         words[length] == words[0].part(length))
    ++length;
  return length;
}

void append_copies(Operand to, std::span<const Operand> words, Code& code) {
  for (int done = 0; done < std::ssize(words);) {
    int length = run_length(words.subspan(done));
    const Operand first = words[done];
    while (!first.is_register() && done + length < std::ssize(words) &&
           words[done + length] == first)
      ++length;
    code.push_back(Instruction::pseudo(
        Kind::Copy, {to.part(done, length), first.is_register() ? first.part(0, length) : first}));
    done += length;
  }
}

}  // namespace

Operand Emitter::fresh(File file, int count) {
  if (kernel.registers.size() > 2 * kMaxInstructions)
    refuse(0, "it needs over {} instructions. Unroll less.", kMaxInstructions);
  const Operand reg = kernel.add_register(file, count);
  levels_.resize(kernel.registers.size(), scopes_.size() - 1);
  return reg;
}

size_t Emitter::home_of(std::span<const Operand> sources) const {
  const size_t loop = scopes_.back().loop;
  const bool invariant = std::ranges::all_of(sources, [&](const Operand& source) {
    return source.kind == Operand::Kind::Virtual ? levels_[source.id] < loop
                                                 : source.kind != Operand::Kind::Physical;
  });
  return loop > 0 && invariant ? loop - 1 : scopes_.size() - 1;
}

Operand Emitter::once(const void* tag, std::span<const Operand> sources, File file, int count,
                      const std::function<void(Operand, Code&)>& make) {
  key_.assign(reinterpret_cast<const char*>(&tag), sizeof(tag));
  key_ += static_cast<char>(file);
  key_.append(reinterpret_cast<const char*>(sources.data()), sources.size_bytes());
  for (const Scope& scope : scopes_)
    if (const auto found = scope.known.find(key_); found != scope.known.end()) return found->second;
  const size_t home = home_of(sources);
  const Operand result = fresh(file, count);
  levels_[result.id] = home;
  scopes_[home].known.emplace(key_, result);
  make(result, scopes_[home].code);
  return result;
}

Operand Emitter::pure(Instruction instruction) {
  Operand& result = instruction.slots[0];
  return once(instruction.form, instruction.operands().subspan(1), result.file, result.count,
              [&](Operand reg, Code& code) {
                result = reg;
                code.push_back(instruction);
              });
}

Operand Emitter::vector(std::string_view mnemonic, std::initializer_list<Operand> sources,
                        int count, std::string_view modifiers) {
  Operands operands = {placeholder(File::Vgpr, count)};
  operands.insert(operands.end(), sources);
  return pure(legal(mnemonic, std::move(operands), 1, modifiers,
                    mnemonic.starts_with("v_cndmask") ? 3 : mc::kMaxOperands));
}

Operand Emitter::compare(std::string_view mnemonic, Operand a, Operand b) {
  return pure(legal(mnemonic, {placeholder(File::Sgpr, kernel.mask_length()), a, b}));
}

Operand Emitter::scalar(std::string_view mnemonic, std::initializer_list<Operand> sources,
                        int count) {
  Operands operands = {placeholder(File::Sgpr, count)};
  operands.insert(operands.end(), sources);
  // An instruction has room for one literal.
  if (operands.size() == 3 && operands[1].is_integer() && operands[2].is_integer() &&
      !is_inline(operands[1]))
    operands[1] = in_sgpr(operands[1]);
  return pure(kernel.make(mnemonic, operands));
}

void Emitter::together(std::span<const Instruction> instructions) {
  Operands sources, results;
  for (const Instruction& instruction : instructions) {
    instruction.each(instruction.reads(), [&](const Operand& reg) {
      if (std::ranges::count(results, reg.id, &Operand::id) == 0) sources.push_back(reg);
    });
    instruction.each(instruction.writes(), [&](const Operand& reg) { results.push_back(reg); });
  }
  const size_t home = home_of(sources);
  for (const Operand& result : results) levels_[result.id] = home;
  // Selects that follow each other share one comparison.
  Code& to = scopes_[home].code;
  const Instruction& first = instructions.front();
  const auto last = std::find_if(to.rbegin(), to.rend(),
                                 [](const Instruction& before) { return !before.is("s_cselect"); });
  const bool known = first.is("s_cmp_") && last != to.rend() && last->form == first.form &&
                     last->slots == first.slots;
  to.insert(to.end(), instructions.begin() + known, instructions.end());
}

Instruction Emitter::legal(std::string_view mnemonic, Operands operands, size_t results,
                           std::string_view modifiers, size_t fixed) {
  const std::span sources =
      std::span(operands).first(std::min(fixed, operands.size())).subspan(results);
  const auto move = [](Operand& source, const auto& to_register) {
    const uint8_t flags = std::exchange(source.flags, 0);
    source = to_register(source);
    source.flags = flags;
  };
  const auto to_vgpr = [&](Operand source) { return in_vgpr(source); };
  const auto to_sgpr = [&](Operand source) { return in_sgpr(source); };
  // Some GPUs have a literal only in the short encoding, as its first source.
  const bool is_short = operands.size() <= 3 && operands[0].in(File::Vgpr) &&
                        (sources.size() == 1 || !is_scalar(sources[1]));
  const bool bus_is_free =
      fixed >= operands.size() &&
      std::ranges::none_of(sources, [](const Operand& x) { return x.in(File::Sgpr); });
  for (Operand& source : sources) {
    if (source.in(File::Agpr)) move(source, to_vgpr);
    if (kernel.rules().one_scalar_source && source.is_integer() && !is_inline(source) && !is_short)
      bus_is_free ? move(source, to_sgpr) : move(source, to_vgpr);
  }
  const mc::InstructionTable& table = mc::InstructionTable::of(*kernel.target);
  for (size_t next = sources.size(); next-- > 0;) {
    Operand& source = sources[next];
    if (!is_scalar(source) || (source.is_integer() && is_inline(source))) continue;
    if (table.find({mnemonic, operands, modifiers}) != nullptr) break;
    move(source, to_vgpr);
  }
  // What is inline as an f32 is a literal to a 16-bit operand.
  for (Operand& source : sources)
    if (source.is_integer() && source.value > 64 &&
        table.find({mnemonic, operands, modifiers}) == nullptr)
      move(source, to_vgpr);
  return kernel.make(mnemonic, operands, modifiers);
}

void Emitter::copy(Operand to, std::span<const Operand> words) {
  Operands sources(words.begin(), words.end());
  for (Operand& word : sources) {
    if (to.file == File::Sgpr && !is_scalar(word)) word = in_sgpr(word);
    if (to.file == File::Agpr && word.is_integer() && !is_small_integer(word)) word = in_vgpr(word);
  }
  append_copies(to, sources, code());
}

void Emitter::build(const std::function<void(Builder&)>& write, bool outermost) {
  write(builder_);
  Code& to = outermost ? scopes_[0].code : code();
  for (const Instruction& instruction : std::exchange(kernel.code, {})) {
    to.push_back(instruction);
    if (outermost)
      instruction.each(instruction.writes(), [&](const Operand& reg) { levels_[reg.id] = 0; });
  }
}

Operand Emitter::in_vgpr(Operand operand) {
  if (operand.in(File::Vgpr)) return operand;
  Operands words;
  for (int i = 0; i < std::max<int>(operand.count, 1); ++i)
    words.push_back(operand.is_register() ? operand.part(i) : operand);
  return range(words, File::Vgpr);
}

Operand Emitter::in_sgpr(Operand word) {
  if (is_scalar(word)) return range({&word, 1}, File::Sgpr);
  const Operand source = in_vgpr(word), result = fresh(File::Sgpr);
  op("v_readfirstlane_b32", {result, source});
  return result;
}

Operand Emitter::range(std::span<const Operand> words, File file) {
  const int count = static_cast<int>(words.size());
  if (words[0].in(file) && run_length(words) == count &&
      words[0].value % kernel.alignment(file, count) == 0)
    return words[0].part(0, count);
  Operands sources(words.begin(), words.end());
  for (Operand& word : sources) {
    if (file == File::Sgpr && !is_scalar(word)) word = in_sgpr(word);
    if (file == File::Agpr && word.is_integer()) word = in_vgpr(word);
  }
  return once(nullptr, sources, file, count, [&](Operand reg, Code& code) {
    if (file != File::Sgpr) return append_copies(reg, sources, code);
    // Of a descriptor that a loop moves, the other words are set once.
    for (int i = 0; i < count; ++i) {
      const std::span word = std::span(sources).subspan(i, 1);
      append_copies(reg.part(i), word, scopes_[home_of(word)].code);
    }
  });
}

Operand Emitter::data(std::span<const Operand> words) {
  const bool agprs =
      std::ranges::all_of(words, [](const Operand& word) { return word.in(File::Agpr); });
  return range(words, agprs ? File::Agpr : File::Vgpr);
}

void Emitter::open(bool loop) { scopes_.push_back({.loop = loop ? scopes_.size() : 0}); }

Code Emitter::close() {
  Code closed = std::move(code());
  scopes_.pop_back();
  return closed;
}

void Emitter::append(const Code& closed) {
  code().insert(code().end(), closed.begin(), closed.end());
}

}  // namespace rocke::machine
