#include "kernels/rowwise/spec.h"

#include <algorithm>

#include "kernels/common/checks.h"
#include "support/error.h"
#include "support/numbers.h"
#include "support/text.h"

namespace rocke {
namespace {

Setting reach_setting(Reach& reach) {
  return {"an operand's reach", reach, {"run", "same", "apart", "number", "shifted", "block"}};
}

std::string show_operands(const std::vector<RowOperand>& operands) {
  return join(operands, "/", [](RowOperand each) {
    return format("{}:{}:{}", each.name, name(each.dtype), reach_setting(each.reach).show());
  });
}

std::vector<RowOperand> read_operands(std::string_view text) {
  std::vector<RowOperand> operands;
  for (const std::string_view word : split(text, "/")) {
    const std::vector<std::string_view> parts = split(word, ":");
    if (parts.size() != 3) fail("{} is no operand. Write one like x:bf16:run.", in_quotes(word));
    operands.push_back({std::string(parts[0]), parse_dtype(parts[1]), Reach::Run});
    reach_setting(operands.back().reach).read(parts[2]);
  }
  return operands;
}

void check_power(std::string_view what, int value, int most) {
  if (!is_power_of_two(value) || value > most)
    fail("{} is {}, but must be a power of two up to {}.", what, value, most);
}

}  // namespace

const RowOperand& RowSpec::anchor() const {
  const auto found = std::ranges::find(operands, Reach::Run, &RowOperand::reach);
  if (found == operands.end()) fail("access=peeled needs a tensor whose rows are contiguous.");
  return *std::ranges::min_element(found, operands.end(), {}, [](const RowOperand& each) {
    return each.reach == Reach::Run ? bytes(each.dtype) : 16;
  });
}

bool RowSpec::keeps_columns() const {
  return group > 0 || std::ranges::count(operands, DType::FP4E2M1X2, &RowOperand::dtype) > 0;
}

int RowSpec::margin() const {
  return std::ranges::count(operands, Reach::Shifted, &RowOperand::reach) > 0 ? width : 0;
}

int RowSpec::edge_chunks() const { return ceil_div(2 * (width + margin()), config.lanes); }

std::vector<Setting> settings_of(RowConfig& config) {
  return {{"lanes", config.lanes},
          {"rows", config.rows},
          {"chunks", config.chunks},
          {"loop", config.loop},
          {"split", config.split},
          {"access", config.access, {"plain", "peeled", "staged"}},
          {"early", config.early},
          {"parts", config.parts},
          {"kept", config.kept},
          {"resident", config.resident},
          {"ahead", config.ahead, {"none", "registers", "cache"}},
          {"lean", config.lean}};
}

std::vector<Setting> settings_of(RowSpec& spec) {
  std::vector<Setting> all = {
      {"function", [&spec] { return spec.function; },
       [&spec](std::string_view text) { spec.function = text; }},
      {"with", [&spec] { return show_operands(spec.operands); },
       [&spec](std::string_view text) { spec.operands = read_operands(text); }},
      {"width", spec.width},
      {"down", spec.down},
      {"axes", spec.axes},
      {"spans", spec.spans},
      {"filled", spec.filled},
      {"group", spec.group},
      {"stage", spec.stage}};
  for (Setting& each : settings_of(spec.config))
    if (each.key != "split") all.push_back(std::move(each));
  return all;
}

void check_row_spec(const RowSpec& spec, const Target& target) {
  const RowConfig& config = spec.config;
  check_range("the number of operands", std::ssize(spec.operands), 1, 24);
  check_range("axes", spec.axes, 1, kMostRowAxes);
  check_power("width", spec.width, 16);
  check_power("lanes", config.lanes, kMaxBlockSize);
  check_power("rows", config.rows, kMaxBlockSize);
  check_range("lanes times rows", int64_t{config.lanes} * config.rows, target.wave_size,
              kMaxBlockSize);
  check_range("chunks", config.chunks, 1, std::min(32, 64 / spec.width));
  check_range("split", config.split, 1, kMostSpans);
  check_range("parts", config.parts, 1, config.loop ? 1 : config.chunks);
  check_range("kept", config.kept, 0, config.loop && config.split == 1 ? 64 : 0);
  check_range("filled", spec.filled, 0, config.loop ? 0 : config.chunks);
  check_range("stage", spec.stage, 0, spec.spans ? 3 : 0);
  check_range("resident", config.resident, 0, 2 * kMaxBlockSize / (config.lanes * config.rows));
  if (config.resident == 0 && (config.ahead != RowAhead::None || config.lean))
    fail("ahead and lean are for rows that are taken in turns, so they need resident.");
  if (config.resident > 0 && (config.loop || config.split > 1 || config.parts > 1 || spec.spans ||
                              spec.down || config.access != RowAccess::Plain))
    fail(
        "resident holds whole rows that lie along memory, so it takes no loop, split, parts or "
        "access.");
  if (config.access != RowAccess::Plain && spec.down)
    fail("rows that lie across the lines of memory take only access=plain.");
  if (spec.keeps_columns() && (spec.down || config.access != RowAccess::Plain))
    fail("a result in groups or in pairs takes only access=plain, along its rows.");
  if (spec.group != 0) {
    check_power("group", spec.group, kMostGroup);
    check_range("width", spec.width, 1, spec.group);
    const int at_once = config.parts > 1 ? config.lanes * spec.width : spec.piece_columns();
    if ((config.loop || spec.spans || config.parts > 1) && at_once % spec.group != 0)
      fail(
          "a workgroup takes {} elements of a row at once, which cuts the groups of {}. Use {} "
          "lanes.",
          at_once, spec.group, spec.group / spec.width);
  }
  const bool staged = config.access == RowAccess::Staged;
  if (staged && (config.loop || config.split > 1 || spec.spans || config.parts > 1))
    fail("access=staged holds whole rows, so it takes no loop, split or parts.");
  for (const RowOperand& each : spec.operands) {
    if ((each.reach == Reach::Shifted && !spec.peeled()) || (each.reach == Reach::Block && !staged))
      fail("the reach of {} does not go with this access.", each.name);
    if (each.dtype == DType::FP4E2M1X2 && spec.width == 1)
      fail("{} holds pairs, so width must be 2 or more.", each.name);
    if (each.reach == Reach::Block && config.rows * bytes(each.dtype) < 16)
      fail("access=staged needs rows={} or more, so that each block is aligned.",
           16 / bytes(each.dtype));
  }
}

Signature signature_of(const RowSpec& spec) {
  Signature all = Signature().integers({"rows"}).integers({"columns"}, DType::I64);
  if (spec.spans) all.integers({"spans", "span_length"});
  for (int axis = spec.axes - 1; axis > 0; --axis) all.integers({format("size{}", axis)});
  for (const RowOperand& each : spec.operands) {
    if (each.reach == Reach::Number) {
      require_type(each.name, each.dtype, {DType::I32, DType::I64, DType::F32});
      all.real(each.name, each.dtype);
    } else {
      all.tensor(each.name, each.dtype, spec.axes + 1);
    }
  }
  return all;
}

}  // namespace rocke
