// Ops in which the lanes of a wave work together. None is shared or moved, since each depends on
// which lanes run it.
#include <algorithm>

#include "machine/select/selector.h"
#include "support/text.h"

namespace rocke::machine {
namespace {

using enum ir::Opcode;

// The instruction's spelling of a product's input types.
std::string input_name(DType a, DType b, bool wmma) {
  if (a == DType::TF32) return "xf32";
  if (a == DType::I8) return wmma ? "iu8" : "i8";
  return bits(a) == 8 ? format("{}_{}", eight_bit_name(a), eight_bit_name(b))
                      : std::string(name(a));
}

}  // namespace

bool Selector::select_cross_lane(const Op& op) {
  const auto lanes = [&](size_t operand) { return e_.in_vgpr(low(op.operands[operand])); };
  const auto give = [&](File file, std::string_view mnemonic, Operands operands,
                        std::string_view modifiers = {}, int64_t offset = 0) {
    operands.insert(operands.begin(), e_.fresh(file));
    // A move across lanes names its destination as a source too, for lanes that it would skip.
    if (mnemonic == "v_mov_b32_dpp" || mnemonic == "v_permlanex16_b32")
      e_.mark(Instruction::Kind::Undefined, {operands[0]});
    Instruction& made = e_.push(e_.kernel.make(mnemonic, operands, modifiers, offset));
    if (made.on(Unit::Lds)) made.buffer = lds_;
    result(op) = {{operands[0]}};
  };
  const auto dpp = [&](const std::string& pattern) {
    give(File::Vgpr, "v_mov_b32_dpp", {lanes(0)},
         pattern + " row_mask:0xf bank_mask:0xf bound_ctrl:1");
  };
  const int64_t attribute = op.attributes.empty() ? 0 : op.attributes[0];
  switch (op.code) {
    case Uniform: result(op) = {{e_.in_sgpr(low(op.operands[0]))}}; break;
    case ReadLane:
      give(File::Sgpr, "v_readlane_b32", {lanes(0), e_.in_sgpr(low(op.operands[1]))});
      break;
    case Shuffle:
      give(File::Vgpr, "ds_bpermute_b32",
           {e_.in_vgpr(i_.apply(Shl, low(op.operands[1]), 2)), lanes(0)});
      break;
    case Butterfly: give(File::Vgpr, "ds_swizzle_b32", {lanes(0)}, {}, attribute << 10 | 31); break;
    case PermuteQuads:
      dpp(format("quad_perm:[{},{},{},{}]", attribute & 3, attribute >> 2 & 3, attribute >> 4 & 3,
                 attribute >> 6));
      break;
    case RotateRows: dpp(format("row_ror:{}", attribute)); break;
    case SwapRows:
      give(File::Vgpr, "v_permlanex16_b32",
           {lanes(0), e_.in_sgpr(number(0x76543210)), number(0xfedcba98)});
      break;
    case SwapLanes:
      for (const ValueId operand : op.operands) {
        result(op).push_back({e_.fresh(File::Vgpr)});
        e_.copy(result(op).back().word, words(operand));
      }
      e_.op(format("v_permlane{}_swap_b32", attribute), {result(op)[0].word, result(op)[1].word});
      break;
    case Ballot: {
      const Operand condition = pieces(op.operands[0])[0].word, mask = e_.fresh_mask();
      const Op* change = made_by(op.operands[0], Xor);
      if (change != nullptr && pieces(change->operands[1])[0].word == number(-1))
        e_.op(e_.kernel.for_masks("s_andn2"),
              {mask, e_.kernel.exec(), pieces(change->operands[0])[0].word});
      else
        e_.op(e_.kernel.for_masks("s_and"), {mask, condition, e_.kernel.exec()});
      result(op) = {{mask.part(0)}, {mask.count == 2 ? mask.part(1) : number(0)}};
      break;
    }
    default: return false;
  }
  return true;
}

// The op's name gives the result type and the shape: mfma_f32_16x16x16_f16,
// wmma_rdna4_f32_16x16x16_fp8.
bool Selector::select_product(const Op& op) {
  const std::vector<std::string_view> parts = split(ir::info(op.code).name, "_");
  const bool wmma = parts[0] == "wmma", scaled = parts.size() > 1 && parts[1] == "scale";
  if (!wmma && parts[0] != "mfma") return false;
  const DType input = type_of(op.operands[0]).element;
  const size_t sum_type = wmma || scaled ? 2 : 1;
  std::string mnemonic = format(
      "v_{}{}_{}_{}_{}", parts[0], scaled ? "_scale" : "", parts[sum_type], parts[sum_type + 1],
      scaled ? "f8f6f4" : input_name(input, type_of(op.operands[1]).element, wmma));
  Operands operands = {{}, e_.data(words(op.operands[0])), e_.data(words(op.operands[1]))};
  const Operands sums = words(op.operands[2]);
  const bool zero = std::ranges::count(sums, number(0)) == std::ssize(sums);
  operands.push_back(zero ? number(0) : e_.data(sums));
  operands[0] = e_.fresh(zero ? File::Vgpr : operands[3].file, static_cast<int>(sums.size()));
  std::string modifiers = wmma && input == DType::I8 ? "neg_lo:[1,1,0]" : "";  // signed
  if (scaled) {
    const auto& at = op.attributes;
    for (const size_t scale : {3, 4}) operands.push_back(e_.in_vgpr(low(op.operands[scale])));
    modifiers = format("op_sel:[{},{},0] op_sel_hi:[{},{},0] cbsz:{} blgp:{}", at[2] & 1, at[3] & 1,
                       at[2] >> 1, at[3] >> 1, at[0], at[1]);
  }
  if (mc::InstructionTable::of(*e_.kernel.target).find({mnemonic, operands, modifiers}) == nullptr)
    return false;
  e_.push(e_.kernel.make(mnemonic, operands, modifiers));
  result(op) = unpack(operands[0], type_of(op.results[0]));
  return true;
}

}  // namespace rocke::machine
