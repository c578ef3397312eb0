// What the tuner needs of the engine: the store, the ranker's features, and tensors as plain spans.
#include <cstring>

#include "dispatch/store.h"
#include "ops/footprint.h"
#include "python/operation.h"
#include "python/tensor.h"
#include "support/error.h"

namespace rocke::python {
namespace {

std::string timing_text(const Timing& timing) {
  return format("<{}: {}>", timing.config,
                timing.failure.empty() ? format("{} s", timing.seconds) : timing.failure);
}

Call checked_call(std::string_view text) {
  Call call = parse_call(text);
  check_call(call);
  return call;
}

Machine machine_of(std::string_view arch, int compute_units) {
  return {target(arch), std::max(compute_units, 1)};
}

// The memory from a tensor's first element to its last, as vectors that a kernel can index.
std::vector<PyTensor> spans_of(const PyTensor& whole) {
  constexpr int64_t kMostElements = int64_t{1} << 30;
  const Footprint footprint(whole.tensor);
  const int size = bytes(whole.tensor.dtype);
  const auto elements = static_cast<int64_t>(footprint.span() / size);
  std::vector<PyTensor> spans;
  for (int64_t at = 0; at < elements; at += kMostElements) {
    Tensor& span = spans.emplace_back(whole).tensor;
    span.address = footprint.start() + at * size;
    span.shape = {std::min(kMostElements, elements - at)};
    span.strides = {1};
  }
  return spans;
}

// Another view of the memory in `bytes`. The offset is in bytes, and the strides in elements.
PyTensor view_into(const PyTensor& bytes, uint64_t offset, std::string_view dtype, Extents shape,
                   Extents strides) {
  if (shape.size() != strides.size()) fail("a view has a stride for each axis.");
  PyTensor view = bytes;
  view.tensor.address += offset;
  view.tensor.dtype = parse_dtype(dtype);
  view.tensor.shape = std::move(shape);
  view.tensor.strides = std::move(strides);
  const Footprint whole(bytes.tensor);
  const Footprint part(view.tensor);
  if (part.span() > 0 &&
      (part.start() < whole.start() || part.start() + part.span() > whole.start() + whole.span()))
    fail("a view must lie inside its memory.");
  return view;
}

void copy_span(Device& device, const PyTensor& from, const PyTensor& to, uintptr_t stream) {
  const Footprint source(from.tensor);
  const Footprint goal(to.tensor);
  if (to.tensor.gpu || !to.tensor.writable || source.span() != goal.span())
    fail("a span is copied to writable host memory of its own size.");
  if (source.span() == 0) return;
  void* host = reinterpret_cast<void*>(goal.start());
  if (from.tensor.gpu)
    device.copy_to_host(host, source.start(), source.span(), to_stream(stream));
  else
    std::memmove(host, reinterpret_cast<const void*>(source.start()), source.span());
}

void bind_store(nb::module_& m) {
  nb::class_<Timing>(m, "Timing", "How one configuration fared in tuning.")
      .def_ro("config", &Timing::config)
      .def_ro("seconds", &Timing::seconds)
      .def_ro("failure", &Timing::failure, "Why it has no time; empty if it has one.")
      .def("__repr__", timing_text);
  nb::class_<TunedProblem>(m, "TunedProblem", "The results of tuning one call on one device.")
      .def_ro("call", &TunedProblem::call)
      .def_ro("arch", &TunedProblem::arch)
      .def_ro("device", &TunedProblem::device)
      .def_ro("compute_units", &TunedProblem::compute_units)
      .def_ro("measured", &TunedProblem::measured, "False if the times are modelled.")
      .def_prop_ro(
          "timings", [](const TunedProblem& self) { return self.timings; },
          "Fastest first, then the failures.")
      .def("__repr__", [](const TunedProblem& self) {
        return format("<{} on {}: {}>", self.measured ? "measured" : "modelled", self.device,
                      join(self.timings, ", ", timing_text));
      });
  nb::class_<TuningStore>(m, "TuningStore")
      .def(nb::init<std::string_view>(), "text"_a)
      .def_static("open", [](const nb::bytes& path) { return TuningStore::open(path.c_str()); })
      .def_ro("notes", &TuningStore::notes)
      .def_prop_ro("problems",
                   [](const TuningStore& self) {
                     std::vector<TunedProblem> problems;
                     for (const auto& entry : self.problems) problems.push_back(entry.second);
                     return problems;
                   })
      .def(
          "find",
          [](const TuningStore& self, std::string_view call, std::string_view arch, int units) {
            const TunedProblem* found = self.find(checked_call(call), machine_of(arch, units));
            return found ? std::optional(*found) : std::nullopt;
          },
          "call"_a, "arch"_a, "compute_units"_a)
      .def(
          "find_plan",
          [](const TuningStore& self, const PyPlan& plan, int units) {
            const TunedProblem* found =
                self.find(plan.plan.call, {*plan.target, std::max(units, 1)});
            return found ? std::optional(*found) : std::nullopt;
          },
          "plan"_a, "compute_units"_a)
      .def(
          "untuned_choice",
          [](const TuningStore& self, std::string_view text, std::string_view arch, int units) {
            const Call call = checked_call(text);
            const Machine machine = machine_of(arch, units);
            std::vector<Candidate> ranking = ranked_candidates(call, machine);
            if (const Ranker* ranker = self.ranker_for(call, machine.target))
              ranker->reorder(call, machine, ranking);
            return ranking[0].config.text();
          },
          "call"_a, "arch"_a, "compute_units"_a, "By its ranker if it has one, else by cost.");
  m.attr("TUNING_FORMAT") = kTuningFormat;
  m.def("tuning_store_path", [] { return nb::bytes(tuning_store_path().c_str()); });
  m.def("reload_tuning", [] {
    forget_users_tuning();
    Executor::forget_plans();
  });
}

void bind_tuning_part(nb::module_& m) {
  bind_store(m);
  m.def("call_kind", [](std::string_view call) { return call_kind(checked_call(call)); }, "call"_a);
  m.def(
      "call_features", [](std::string_view call) { return call_features(checked_call(call)); },
      "call"_a);
  m.def(
      "candidate_features",
      [](std::string_view text, std::string_view arch, int units, size_t most) {
        const Call call = checked_call(text);
        const Machine machine = machine_of(arch, units);
        const std::vector<Candidate> ranking = ranked_candidates(call, machine);
        std::vector<std::pair<std::string, Features>> all;
        for (Features& features : candidate_features(call, machine, ranking, most))
          all.emplace_back(ranking[all.size()].config.text(), std::move(features));
        return all;
      },
      "call"_a, "arch"_a, "compute_units"_a, "most"_a,
      "The estimator's best configurations, with what a ranker sees of each.");
  m.def("spans_of", spans_of, "tensor"_a);
  m.def("view_into", view_into, "memory"_a, "offset"_a, "dtype"_a, "shape"_a, "strides"_a);
  m.def("copy_span", copy_span, "device"_a, "source"_a, "host"_a, "stream"_a);
}

const Part kTuningPart(2, bind_tuning_part);

}  // namespace
}  // namespace rocke::python
