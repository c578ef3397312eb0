#include "kernels/gemm/blocks.h"

#include "support/error.h"
#include "support/text.h"

namespace rocke {

using namespace tile;

namespace {

// "none", or the settings of its parts with colons between them.
template <class Form>
Setting joined_setting(std::string_view key, std::optional<Form>& form, std::string_view example,
                       const std::function<std::vector<Setting>(Form&)>& parts_of) {
  const auto show = [=, &form] {
    return form ? join(parts_of(*form), ":", [](const Setting& part) { return part.show(); })
                : "none";
  };
  const auto read = [=, &form](std::string_view text) {
    form.reset();
    if (text == "none") return;
    const std::vector<std::string_view> words = split(text, ":");
    const std::vector<Setting> parts = parts_of(form.emplace());
    if (words.size() != parts.size())
      fail("{} is {}, but must be none, or like {}.", key, in_quotes(text), example);
    for (size_t i = 0; i < parts.size(); ++i) parts[i].read(words[i]);
  };
  return {key, show, read};
}

// In bytes, from the table's start. If it `repeats`, its last entry stands for those past it.
Value block_offset(const BlockView& view, int along, Value at, bool repeats) {
  const TensorView& table = view.table;
  if (view.form.block[along] == 0) return table.base.builder->integer(0);
  Value index = at / view.form.block[along];
  if (repeats) index = min(index, table.extents[along] - 1);
  return index * (convert(table.strides[along], DType::I32) * bytes(table.dtype()));
}

}  // namespace

Setting block_setting(std::string_view key, std::optional<BlockForm>& form) {
  return joined_setting<BlockForm>(key, form, "f32:r1:1x128:no", [key](BlockForm& own) {
    return std::vector<Setting>{
        {key, own.matrix.dtype}, {key, own.matrix.memory}, {key, own.block}, {key, own.uniform}};
  });
}

Setting matrix_setting(std::string_view key, std::optional<GemmMatrix>& matrix) {
  return joined_setting<GemmMatrix>(key, matrix, "f16:r8:no", [key](GemmMatrix& own) {
    return std::vector<Setting>{{key, own.dtype}, {key, own.memory}, packing_setting(key, own)};
  });
}

void check_blocks(const BlockForm& form, BlockIndex kind) {
  const DType type = form.matrix.dtype;
  const std::string_view what = std::array{"scale_a", "scale_b", "zero_b"}[kind];
  if (kind == kZeroB && !(is_integer(type) && (bits(type) == 4 || bits(type) == 8)))
    fail<TypeError>("zero_b must hold integers of 4 or 8 bits, not {}.", numpy_name(type));
  if (kind != kZeroB && !is_half(type) && !is_fp8(type) && type != DType::F32 &&
      type != DType::E8M0)
    fail<TypeError>(
        "{} must hold floats of 8 to 32 bits, not {}. View E8M0 bytes as float8_e8m0fnu.", what,
        numpy_name(type));
  check_form(what, form.matrix.memory, type);
  for (const int side : form.block) check_range("a side of a block", side, 0, kMaxExtent);
  if (form.block[1] % kBlockGrain != 0)
    fail(
        "each entry of {} would hold for {} elements along K, but that must be a multiple of {}, "
        "or all of K.",
        what, form.block[1], kBlockGrain);
}

Value BlockView::offset(Value row, Value k) const {
  return block_offset(*this, 0, row, true) + block_offset(*this, 1, k, true);
}

Layout BlockView::layout_for(const Layout& layout, int axis) const {
  const Layout held = layout.collapsed(1 - axis);
  return form.uniform ? held.collapsed(axis) : held;
}

Tile BlockView::fetch(const Team& team, const Layout& layout, int axis, Value first_row,
                      Value k) const {
  const Value column = advance(table.base, block_offset(*this, 1, k, true));
  return map(indices(team, layout_for(layout, axis), axis), [&](Value row) {
    return element_at(advance(column, block_offset(*this, 0, first_row + row, true)));
  });
}

Tile BlockView::outer_values(const Team& team, const Layout& layout, int axis,
                             Value first_row) const {
  if (axis == 0 || form.block[0] != 1 || !team.target().has(Feature::Ptx))
    return values(fetch(team, layout, axis, first_row, {}));
  // A thread has many columns, and with no scalar base an address for each takes two registers.
  const Layout held = layout_for(layout, axis);
  const Window window = table.window({first_row, team.builder().integer(0)}, {held.shape()[1], 1});
  const Tile loaded = load(team, window, held.transposed()).transposed().rearranged(held, 1);
  return map(values(loaded), indices(team, held, axis), [&](Value x, Value row) {
    return select(row < table.extents[0] - first_row, x, 1.0);
  });
}

Value BlockView::at(Value row, Value k) const {
  const Value offset = block_offset(*this, 0, row, false) + block_offset(*this, 1, k, false);
  return value_of(element_at(advance(table.base, offset)), form.matrix.dtype);
}

Tile BlockView::values(const Tile& fetched) const {
  return map(fetched, [&](Value stored) { return value_of(stored, form.matrix.dtype); });
}

}  // namespace rocke
