#include "kernels/gemm/spec.h"

#include <algorithm>
#include <charconv>

#include "kernels/gemm/exact_dot.h"
#include "kernels/gemm/function.h"
#include "kernels/gemm/universal.h"
#include "support/error.h"
#include "support/text.h"

namespace rocke {
namespace {

using namespace tile;

void check_pass(const GemmForm& form) {
  if (form.pass == GemmPass::Inference) return check_range("results", form.results, 0, 0);
  if (form.work != GemmWork::Tiles) fail("a fused activation of training does not split K.");
  if (!is_half(form.c.dtype) || form.beta || form.divisor || form.interleaved || form.rescues() ||
      !form.function.empty() || form.inputs[kResidual] || form.inputs[kScaleOut] ||
      (form.sections > 1 && !form.gated) || (form.pass == GemmPass::Backward && form.gated))
    fail("a pass of training has a 16-bit result, and no epilogue but a bias and its activation.");
  if (form.pass == GemmPass::Forward)
    return check_range("results", form.results, form.halves(), form.halves());
  check_range("the number of operands", form.operands(), 1, 2);
  check_range("results", form.results, form.operands() - 1, form.operands());
}

void check_fields(const GemmSpec& spec) {
  const GemmForm& form = spec.form;
  check_range("the name's length", std::ssize(spec.name), 0, ir::kMaxNameBytes);
  check_epilogue(form);
  if (!form.multiplies()) fail("work=finish belongs to the family gemm_finish.");
  if (form.work == GemmWork::Groups && !form.batched) fail("groups need batched=yes.");
  if ((form.listed || form.gathers) && form.work != GemmWork::Groups)
    fail("listed and gathers are for groups.");
  if (form.gathers &&
      (spec.config.pipeline.engine == CopyEngine::Tma ||
       spec.config.pipeline.engine == CopyEngine::Elements || form.a.memory.inner != 1))
    fail("only threads gather rows, and only contiguous ones. Use gathers=no.");
  if (form.interleaved && form.has_partials()) fail("an interleaved gate does not split K.");
  if (form.finishes && !form.has_partials()) fail("finishes is for split_k and stream_k.");
  if (form.has_partials() && spec.config.pipeline.cluster != 1)
    fail("split_k and stream_k need cluster=1.");
  if (spec.config.teams > 1 && (form.work != GemmWork::Tiles || !spec.config.persistent))
    fail("two teams need persistent=yes, and take neither groups nor a split K.");
  if (form.sections > 1 && form.section_axis == 0 && spec.config.pipeline.cluster > 1)
    fail("several b that are swapped need cluster=1.");
  if (spec.config.waves_load &&
      (form.work != GemmWork::Tiles || spec.config.pipeline.schedule != Schedule::Specialized))
    fail("waves_load needs the specialized schedule, and takes neither groups nor a split K.");
  check_pass(form);
  const bool plain_b = form.sections == 1 && form.work != GemmWork::Groups && !form.b.packed &&
                       form.blocks == GemmForm().blocks && !form.rescues();
  check_range("stacked", form.stacked, 1, plain_b ? 3 : 1);
  if (spec.arguments != GemmArguments::Strided) check_universal_spec(spec);
}

void check_given(const GemmForm& form) {
  if (form.given[1].has_value() != form.rescues()) fail("given_a and given_b go together.");
  for (const int side : {0, 1})
    if (const auto& matrix = form.given[side]) check_dot_operand(kGivenNames[side], *matrix);
  for (const BlockIndex kind : {kScaleA, kScaleB, kZeroB}) {
    const std::optional<BlockForm>& blocks = form.given_blocks[kind];
    if (!blocks) continue;
    if (!form.rescues()) fail("{} needs given_a and given_b.", kGivenBlockNames[kind]);
    check_blocks(*blocks, kind);
  }
}

// "f32:r4:n" varies along n alone, and "f32:r4:" is one number.
Setting input_setting(std::string_view key, std::optional<GemmInput>& input) {
  const auto show = [key, &input]() -> std::string {
    if (!input) return "none";
    return format("{}:{}:{}{}", name(input->matrix.dtype),
                  Setting(key, input->matrix.memory).show(), input->varies[0] ? "m" : "",
                  input->varies[1] ? "n" : "");
  };
  const auto read = [key, &input](std::string_view text) {
    input.reset();
    if (text == "none") return;
    const std::vector<std::string_view> parts = split(text, ":");
    if (parts.size() != 3 || std::string_view("mn").find(parts[2]) == std::string_view::npos)
      fail("{} is {}, but must be none, or like f32:r4:n.", key, in_quotes(text));
    input = {{parse_dtype(parts[0])}, {parts[2].starts_with('m'), parts[2].ends_with('n')}};
    Setting(key, input->matrix.memory).read(parts[1]);
  };
  return {key, show, read};
}

}  // namespace

Setting hex_setting(std::string_view key, std::string& text) {
  const auto show = [&text] {
    return join(text, "", [](char c) { return format("{:02x}", static_cast<uint8_t>(c)); });
  };
  const auto read = [key, &text](std::string_view digits) {
    text.clear();
    for (; !digits.empty(); digits.remove_prefix(2)) {
      uint8_t byte = 0;
      if (digits.size() < 2 ||
          std::from_chars(&digits[0], &digits[1] + 1, byte, 16).ptr != &digits[1] + 1)
        fail("{} must be pairs of hexadecimal digits.", key);
      text += static_cast<char>(byte);
    }
  };
  return {key, show, read};
}

int GemmForm::operands() const {
  return static_cast<int>(std::count_if(inputs.begin() + kFirstOperand, inputs.end(),
                                        [](const auto& input) { return input.has_value(); }));
}

bool GemmForm::is_like_c(int index) const {
  const std::optional<GemmInput>& input = inputs[index];
  return input && input->varies[0] && input->varies[1] && input->matrix.dtype == c.dtype &&
         input->matrix.is_aligned() && input->matrix.memory.inner == c.memory.inner &&
         work != GemmWork::Groups;
}

DType GemmForm::sum_type() const {
  const bool integers = compute == DType::I8 || compute == DType::I32;
  return integers && !in_loop(kScaleA) && !in_loop(kScaleB) ? DType::I32 : DType::F32;
}

MainLoopForm GemmForm::main_loop() const {
  MainLoopForm loop = *this;
  for (int kind = 0; kind < kBlockKinds; ++kind)
    if (!in_loop(kind)) loop.blocks[kind].reset();
  return loop;
}

void check_epilogue(const GemmForm& form) {
  const auto is_real = [](DType type) { return is_half(type) || type == DType::F32; };
  const DType out = form.c.dtype;
  if (!is_real(out) && !is_fp8(out) && out != DType::I8 && out != DType::I32)
    fail<TypeError>(
        "the result must be float16, bfloat16, float32, an 8-bit float, int8 or int32, not {}.",
        numpy_name(out));
  check_form("c", form.c.memory, out);
  check_given(form);
  check_range("slots_at_once", form.slots_at_once, 1, 16);
  check_range("sections", form.sections, 1, form.gated ? 2 : 3);
  check_range("section_axis", form.section_axis, form.gated ? 1 : 0, 1);
  if (form.sections > 1 && (form.work == GemmWork::Groups || form.interleaved || form.rescues()))
    fail("sections are not for groups, an interleaved gate or a rescue.");
  for (int i = 0; i < 32; ++i)
    if ((form.inputs_like_c >> i & 1) != 0 &&
        (i == kBias || i == kScaleOut || i >= kInputKinds || !form.is_like_c(i)))
      fail("inputs_like_c has bit {}, which is for no residual or operand that is like c.", i);
  bool exact = form.sum_type() == DType::I32 && !form.rescues() && !form.lifted && !form.alpha &&
               !form.beta && !form.divisor && !form.gated && form.function.empty() &&
               form.activation <= Activation::Relu;
  for (const BlockIndex kind : {kScaleA, kScaleB, kZeroB}) {
    if (const std::optional<BlockForm>& blocks = form.blocks[kind]) check_blocks(*blocks, kind);
    exact &= !form.blocks[kind];
  }
  for (int i = 0; i < kInputKinds; ++i) {
    const std::optional<GemmInput>& input = form.inputs[i];
    if (!input) continue;
    const DType type = input->matrix.dtype;
    if (!is_real(type) && type != DType::I32)
      fail<TypeError>("{} must be float16, bfloat16, float32 or int32, not {}.", kInputNames[i],
                      numpy_name(type));
    check_form(kInputNames[i], input->matrix.memory, type);
    if (i >= kFirstOperand + form.operands())
      fail("{} is given, but not every operand before it.", kInputNames[i]);
    exact &= type == DType::I32 && i <= kResidual;
  }
  if (out == DType::I32 && !exact)
    fail<TypeError>(
        "an int32 result is an exact sum of int8 products, and takes only an int32 bias, relu and "
        "an int32 residual. Give a float out_dtype.");
  if (form.interleaved && !form.gated) fail("interleaved is for a gated activation.");
  if (form.gated && form.beta)
    fail("beta does not go with a gated activation, which halves the columns. Use residual=.");
  if (form.function.empty() && form.operands() > 0 && form.pass != GemmPass::Backward)
    fail("operands are arguments of an epilogue, and there is none.");
  if (!form.function.empty()) static_cast<void>(ElementFunction(form.function, form.operands()));
}

Setting clamp_setting(GateClamp& clamp) {
  const auto show = [&clamp] { return format("{}:{}:{}", clamp.limit, clamp.slope, clamp.shift); };
  const auto read = [&clamp](std::string_view text) {
    const std::vector<std::string_view> parts = split(text, ":");
    const std::array numbers = {&clamp.limit, &clamp.slope, &clamp.shift};
    for (size_t i = 0; i < numbers.size(); ++i)
      if (parts.size() != numbers.size() || parts[i].empty() ||
          std::from_chars(&parts[i].front(), &parts[i].back() + 1, *numbers[i]).ptr !=
              &parts[i].back() + 1)
        fail("clamp is {}, but must be like 7:1.702:1.", in_quotes(text));
  };
  return {"clamp", show, read};
}

std::vector<Setting> settings_of(GemmSpec& spec) {
  GemmForm& form = spec.form;
  const auto own_type = [&form](std::string_view key, DType& type) {
    return Setting(
        key, [&] { return std::string(type == form.compute ? "same" : name(type)); },
        [&](std::string_view text) { type = text == "same" ? form.compute : parse_dtype(text); });
  };
  std::vector<Setting> settings = {
      {"dtype", [&form] { return std::string(name(form.compute)); },
       [&form](std::string_view text) {
         form.a.dtype = form.b.dtype = form.compute = parse_dtype(text);
       }},
      own_type("a_dtype", form.a.dtype),
      own_type("b_dtype", form.b.dtype),
      {"out_dtype", form.c.dtype},
      {"a", form.a.memory},
      {"b", form.b.memory},
      {"c", form.c.memory},
      {"a_packed", form.a.packed},
      packing_setting("b_packed", form.b),
      {"alpha", form.alpha},
      {"beta", form.beta},
      {"divisor", form.divisor},
      {"activation", form.activation},
      {"gated", form.gated},
      {"fast_sums", form.fast_sums},
      {"batched", form.batched},
      {"work", form.work, {"tiles", "groups", "split_k", "stream_k", "finish"}},
      {"arguments", spec.arguments, {"strided", "packed", "preshuffled"}},
  };
  for (size_t i = 0; i < kBlockKinds; ++i)
    settings.push_back(block_setting(kBlockNames[i], form.blocks[i]));
  for (size_t i = 0; i < kInputKinds; ++i)
    settings.push_back(input_setting(kInputNames[i], form.inputs[i]));
  for (Setting& setting : settings_of(spec.config)) settings.push_back(std::move(setting));
  for (const int side : {0, 1})
    settings.push_back(matrix_setting(kGivenNames[side], form.given[side]));
  for (size_t i = 0; i < kBlockKinds; ++i)
    settings.push_back(block_setting(kGivenBlockNames[i], form.given_blocks[i]));
  settings.insert(settings.end(), {{"lifted", form.lifted},
                                   {"wide_numbers", form.wide_numbers},
                                   {"finishes", form.finishes},
                                   {"slots_at_once", form.slots_at_once},
                                   {"paired_slots", form.paired_slots},
                                   {"interleaved", form.interleaved},
                                   clamp_setting(form.clamp),
                                   {"marks_underflow", form.marks_underflow},
                                   {"planar_scales", form.planar_scales},
                                   {"listed", form.listed},
                                   {"gathers", form.gathers},
                                   {"invariant", form.invariant},
                                   {"inputs_like_c", form.inputs_like_c},
                                   {"waves_store", form.waves_store},

                                   {"sections", form.sections},
                                   {"section_axis", form.section_axis},
                                   {"pass", form.pass, {"inference", "forward", "backward"}},
                                   {"results", form.results},
                                   {"stacked", form.stacked}});
  settings.push_back(hex_setting("epilogue", form.function));
  return settings;
}

std::string kernel_name(const GemmSpec& spec) {
  if (!spec.name.empty()) return ir::symbol_name(spec.name);
  const GemmForm& form = spec.form;
  const std::string tile = join(spec.config.tile, "x");
  if (!form.multiplies()) return format("gemm_finish_{}_{}", name(form.c.dtype), tile);
  std::string types(name(form.a.dtype));
  if (form.b.dtype != form.a.dtype) types += format("_{}", name(form.b.dtype));
  // As in rocKE's layouts: R for row-major and C for column-major, of a, of b as K x N, and of c.
  return format("{}gemm_{}_{}_{}{}{}_{}",
                std::array{"", "grouped_", "split_", "stream_"}[static_cast<size_t>(form.work)],
                types, name(form.c.dtype), "cr"[form.a.memory.inner], "rc"[form.b.memory.inner],
                "cr"[form.c.memory.inner], tile);
}

GemmPlan plan_gemm(const GemmSpec& spec, const Target& target) {
  const auto refuse = [&](const std::exception& error) {
    return format("gemm spec {} on {}: {}",
                  in_quotes(spec.name.empty() ? to_string(spec.config) : spec.name), target.name,
                  error.what());
  };
  try {
    check_fields(spec);
    MainLoopForm form = spec.form.main_loop();
    form.bounded = spec.arguments == GemmArguments::Strided;
    GemmPlan plan{spec, &target, plan_main_loop(spec.config, form, target)};
    if (spec.form.results > 0 && plan.loop.writer.path == StorePath::Tma)
      fail("TMA stores several results only with waves_store=yes.");
    return plan;
  } catch (const ValueError& error) {
    throw ValueError(refuse(error));
  } catch (const TypeError& error) {
    throw ValueError(refuse(error));
  }
}

}  // namespace rocke
