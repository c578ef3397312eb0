// Layouts, and the tables of targets and atoms.
#include "tile/layout.h"

#include "python/bindings.h"
#include "support/error.h"
#include "tile/shared_layout.h"

namespace rocke::python {
namespace {

using tile::Layout;
using Triples = std::vector<std::array<int, 3>>;
using Record = nb::typed<nb::dict, nb::str, nb::any>;

Digits to_digits(const Triples& triples) {
  Digits digits;
  for (const auto& [size, axis, step] : triples) digits.push_back({size, axis, step});
  return digits;
}

Triples to_triples(const Digits& digits) {
  Triples triples;
  for (const Digit& digit : digits) triples.push_back({digit.size, digit.axis, digit.step});
  return triples;
}

template <class... Fields>
Record record(Fields&&... fields) {
  return nb::borrow<Record>(
      nb::module_::import_("builtins").attr("dict")(std::forward<Fields>(fields)...));
}

Record lds_access(const Layout& layout, const Target& gpu, std::string_view dtype, int inner,
                  int pad, bool swizzle, bool store) {
  const DType type = parse_dtype(dtype);
  const auto access =
      plan_access(gpu, layout, inner, type, store ? tile::Direction::Store : tile::Direction::Load);
  auto shared = tile::SharedLayout::plain(layout.shape(), inner, type, pad);
  if (pad % access.width != 0)
    fail("a lane moves {0} elements at once, so pad must be a multiple of {0}, not {1}.",
         access.width, pad);
  if (swizzle) shared = swizzled_for(gpu, shared, {access});
  std::vector<int> offsets;
  for (int lane = 0; lane < std::min(gpu.wave_size, layout.thread_count()); ++lane)
    offsets.push_back(shared.offset(access.addresses.at(lane, 0)));
  return record("op"_a = ir::info(access.op).name, "lane_bytes"_a = access.width * bytes(type),
                "banks"_a = store ? 32 : gpu.lds_banks, "offsets"_a = offsets,
                "conflicts"_a = bank_conflicts(gpu, shared, access));
}

std::vector<Record> atom_table(const Target& gpu) {
  const auto layout = [](const Fragment& fragment) {
    return fragment.threads.empty() ? nb::none()
                                    : nb::cast(Layout(fragment.threads, fragment.slots));
  };
  std::vector<Record> rows;
  for (const Atom* atom : atoms_of(gpu))
    rows.push_back(record("op_id"_a = atom->op, "m"_a = atom->m, "n"_a = atom->n, "k"_a = atom->k,
                          "input"_a = name(atom->input), "accumulator"_a = name(atom->accumulator),
                          "threads"_a = atom->threads, "a"_a = layout(atom->a),
                          "b"_a = layout(atom->b), "c"_a = layout(atom->c)));
  return rows;
}

std::vector<Record> target_table() {
  std::vector<Record> rows;
  for (const Target& row : targets()) {
    std::vector<std::string_view> features;
    for (const Feature feature : row.features) features.push_back(name(feature));
    rows.push_back(record("gfx"_a = row.name, "aliases"_a = row.aliases,
                          "wave_size"_a = row.wave_size, "lds_capacity_bytes"_a = row.lds_bytes,
                          "lds_banks"_a = row.lds_banks, "max_registers"_a = row.max_registers,
                          "simds"_a = row.simds, "compute_units"_a = row.compute_units,
                          "buffer_flags"_a = row.buffer_flags, "features"_a = features));
  }
  return rows;
}

void bind_layout_part(nb::module_& m) {
  nb::class_<Layout>(m, "Layout")
      .def("__init__",
           [](Layout* self, const Triples& threads, const Triples& slots) {
             new (self) Layout(to_digits(threads), to_digits(slots));
           })
      .def_static("spread", &Layout::spread)
      .def_prop_ro("threads", [](const Layout& self) { return to_triples(self.threads()); })
      .def_prop_ro("slots", [](const Layout& self) { return to_triples(self.slots()); })
      .def_prop_ro("shape", &Layout::shape)
      .def("at", &Layout::at)
      .def("transposed", &Layout::transposed)
      .def("collapsed", &Layout::collapsed)
      .def("piece", &Layout::piece)
      .def("lds_access", lds_access);
  m.def("atom_table", atom_table);
  m.def("target_table", target_table);
}

const Part kLayoutPart(0, bind_layout_part);

}  // namespace
}  // namespace rocke::python
