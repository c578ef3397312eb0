// Every op, through one door.
#include <array>

#include "lang/configs.h"
#include "python/operation.h"
#include "python/tensor.h"
#include "support/error.h"

namespace rocke::python {
namespace {

// The name, shape and type of each tensor.
using Forms = std::vector<std::tuple<std::string, Extents, std::string_view>>;

// In the order of Port::Role and of OptionKind.
constexpr std::array kRoleNames = {"input", "output", "updated"};
constexpr std::array kKindNames = {"flag", "integer", "real", "text", "integers", "type"};

int64_t to_integer(nb::handle value, std::string_view name) {
  int overflow = 0;
  const nb::object whole = nb::steal(PyNumber_Index(value.ptr()));
  if (!whole.is_valid()) throw nb::python_error();
  const int64_t result = PyLong_AsLongLongAndOverflow(whole.ptr(), &overflow);
  if (overflow != 0)
    fail("{} is {}, which does not fit in 64 bits.", name, nb::repr(value).c_str());
  return result;
}

template <class Entry>
size_t index_of(const Operation& op, const std::vector<Entry>& entries, nb::handle key) {
  const size_t index = find_entry(entries, key);
  if (index == entries.size())
    fail<TypeError>("{} takes no argument {}.", op.name, nb::cast<std::string_view>(key));
  return index;
}

PyRequest make_request(std::shared_ptr<Executor> executor, const nb::dict& tensors,
                       const nb::dict& options, std::optional<std::string> config,
                       std::string codegen) {
  const Operation& op = executor->operation();
  PyRequest self{std::move(executor), {{}, {}, config.value_or(""), std::move(codegen)}};
  self.request.tensors.resize(op.ports.size());
  for (const auto [name, tensor] : tensors) {
    self.request.tensors[index_of(op, op.ports, name)] = &nb::cast<const PyTensor&>(tensor).tensor;
    self.owners.push_back(nb::borrow(tensor));
  }
  self.request.options.resize(op.options.size());
  for (const auto [name, value] : options) {
    if (value.is_none()) continue;
    const size_t index = index_of(op, op.options, name);
    self.request.options[index] = to_option(op.options[index], value);
  }
  return self;
}

// (tensors, options). What names no port goes with the options, so that `request` refuses it.
std::tuple<nb::dict, nb::dict> split(const Executor& self, const nb::dict& arguments) {
  const std::vector<Port>& ports = self.operation().ports;
  nb::dict tensors, options;
  for (const auto [name, value] : arguments)
    if (!value.is_none())
      (find_entry(ports, name) < ports.size() ? tensors : options)[name] = value;
  return {tensors, options};
}

Forms checked_outputs(const Executor& self, const Forms& tensors, const nb::dict& options) {
  const Operation& op = self.operation();
  Call call(op);
  for (const auto& [port, shape, dtype] : tensors)
    call.set(port, TensorArg::dense(parse_dtype(dtype), shape));
  for (const auto [key, value] : options) {
    const OptionInfo& info = op.options[index_of(op, op.options, key)];
    call.set_option(info.name, to_option(info, value));
  }
  const Call given = call;
  check_call(call);
  Forms outputs;
  for (size_t i = 0; i < op.ports.size(); ++i)
    if (const std::optional<TensorArg>& made = call.tensors[i]; made && !given.tensors[i])
      outputs.emplace_back(op.ports[i].name, made->shape, name(made->dtype));
  return outputs;
}

std::tuple<nb::dict, nb::dict> read_problem(const Executor& self, std::string_view problem) {
  const Operation& op = self.operation();
  const Call call = parse_call(op, problem);
  nb::dict tensors, options;
  for (const Port& port : op.ports) {
    const TensorArg* tensor = call.find(port.name);
    if (!tensor) continue;
    if (tensor->overlap && !tensor->overlap->same_view)
      fail("the text does not say where {} overlaps another tensor. Pass real arrays.", port.name);
    tensors[port.name.c_str()] = nb::make_tuple(
        name(tensor->dtype), as_tuple(tensor->shape), as_tuple(tensor->strides), tensor->address,
        tensor->overlap ? op.ports[tensor->overlap->port].name : port.name);
  }
  for (size_t i = 0; i < op.options.size(); ++i)
    if (const std::optional<Option>& value = call.options[i])
      options[op.options[i].name.c_str()] = std::visit(
          [](const auto& each) {
            if constexpr (std::is_same_v<decltype(each), const DType&>)
              return nb::cast(name(each));
            else
              return nb::cast(each);
          },
          *value);
  return {tensors, options};
}

Forms outputs_to_make(const Plan& plan) {
  Forms outputs;
  for (const size_t port : plan.made) {
    const std::string& label = plan.call.operation().ports[port].name;
    outputs.emplace_back(label, plan.call[label].shape, name(plan.call[label].dtype));
  }
  return outputs;
}

std::vector<std::string> written_ports(const Plan& plan) {
  std::vector<std::string> names;
  for (size_t i = 0; i < plan.writes.size(); ++i)
    if (plan.writes[i]) names.push_back(plan.call.operation().ports[i].name);
  return names;
}

// `device` is one of that target. Without it, the plan is for the card that `arch` names.
PyPlan make_plan(std::shared_ptr<Executor> executor, Call call, std::string_view arch,
                 const Device* device, std::string_view config) {
  const Target& gpu = target(arch);
  const Machine machine =
      device ? Machine{gpu, device->info().compute_units}.on_card(device->info().product)
             : Machine{gpu, gpu.compute_units}.on_card(arch);
  Plan plan = plan_call(std::move(call), machine, config);
  if (!config.empty() && !plan.steps.empty() && !lang::program_of(plan.call.operation()))
    for (const Candidate& each : plan.call.operation().candidates(plan.call, machine))
      if (each.config.text() == config)
        plan.reason += format(" ({})", to_string(estimate(each.work, machine)));
  return {std::move(executor), &gpu, std::move(plan)};
}

ir::KernelDef main_kernel(const PyPlan& self) {
  const Step& step = main_step(self.plan);
  return step.family->build(step.spec, *self.target);
}

void bind_plan(nb::module_& m) {
  nb::class_<Candidate>(m, "Candidate", "A configuration that the dispatcher weighed.")
      .def_prop_ro("config", [](const Candidate& self) { return self.config.text(); })
      .def_prop_ro(
          "cost", [](const Candidate& self) { return self.estimate.seconds; },
          "The estimator's seconds.")
      .def_prop_ro(
          "bound", [](const Candidate& self) { return name(self.estimate.bound); },
          "What takes the most of them.")
      .def_ro("obstacle", &Candidate::obstacle, "Why it cannot run the call; empty if it can.");
  nb::class_<PyPlan>(m, "Plan", "The kernels that a call would run, and why.")
      .def_prop_ro("call", [](const PyPlan& self) { return to_string(self.plan.call); })
      .def_prop_ro(
          "tuning_call",
          [](const PyPlan& self) {
            const lang::Program* program = lang::program_of(self.executor->operation());
            return program ? lang::tuning_key(*program, self.plan.call) : to_string(self.plan.call);
          },
          "The call as the tuning store has it.")
      .def_prop_ro("arch", [](const PyPlan& self) { return self.target->name; })
      .def_prop_ro("config", [](const PyPlan& self) { return self.plan.config; })
      .def_prop_ro("explanation", [](const PyPlan& self) { return explain(self.plan); })
      .def_prop_ro("candidates", [](const PyPlan& self) { return self.plan.ranking; })
      .def_prop_ro(
          "outputs", [](const PyPlan& self) { return outputs_to_make(self.plan); },
          "The name, shape and type of each result that the call would allocate.")
      .def_prop_ro(
          "written", [](const PyPlan& self) { return written_ports(self.plan); },
          "The tensors that the call writes to.")
      .def_prop_ro("workspace_bytes", [](const PyPlan& self) { return self.plan.workspace_bytes; })
      .def_prop_ro("flops",
                   [](const PyPlan& self) {
                     const Operation& op = self.executor->operation();
                     return op.flops ? op.flops(self.plan.call) : 0;
                   })
      .def_prop_ro(
          "specs",
          [](const PyPlan& self) {
            std::vector<std::tuple<std::string, std::string>> specs;
            for (const Step& step : self.plan.steps)
              specs.emplace_back(step.family->name, step.spec.text());
            return specs;
          },
          "The family and spec of each launch.")
      .def_prop_ro("kernels",
                   [](const PyPlan& self) {
                     std::vector<ir::KernelDef> kernels;
                     for (const Step& step : self.plan.steps)
                       kernels.push_back(step.family->build(step.spec, *self.target));
                     return kernels;
                   })
      .def_prop_ro("kernel", main_kernel, "The one that does the main work.")
      .def("__str__", [](const PyPlan& self) {
        return to_string(self.plan.call) + '\n' + explain(self.plan);
      });
  m.def(
      "plan_text",
      [](std::string_view text, std::string_view arch, std::string_view config) {
        Call call = parse_call(text);
        auto executor = Executor::of(call.operation().name);
        return make_plan(std::move(executor), std::move(call), arch, {}, config);
      },
      "call"_a, "arch"_a, "config"_a = "", WithoutGil());
}

void run(PyRequest& self, const std::vector<const PyTensor*>& made, const PyTensor* workspace,
         uintptr_t stream) {
  if (!self.prepared || made.size() != self.prepared->plan.made.size())
    fail("prepare comes before run, and says what to make.");
  std::vector<const Tensor*> tensors = self.request.tensors;
  for (size_t i = 0; i < made.size(); ++i) tensors[self.prepared->plan.made[i]] = &made[i]->tensor;
  self.prepared->run(tensors, to_stream(stream), workspace ? &workspace->tensor : nullptr);
}

void bind_operation_part(nb::module_& m) {
  bind_plan(m);
  nb::class_<PyRequest>(m, "Request")
      .def(
          "prepare",
          [](PyRequest& self, const std::shared_ptr<Device>& device) {
            self.prepared = self.executor->prepare(self.request, device);
            return std::tuple(outputs_to_make(self.prepared->plan),
                              self.prepared->plan.workspace_bytes);
          },
          "device"_a, WithoutGil())
      .def_prop_ro("written",
                   [](const PyRequest& self) {
                     if (!self.prepared) fail("prepare comes first, and finds what is written.");
                     return written_ports(self.prepared->plan);
                   })
      .def_prop_ro("call",
                   [](const PyRequest& self) {
                     return to_string(to_call(self.executor->operation(), self.request));
                   })
      .def(
          "take_scratch",
          [](const PyRequest& self) {
            return self.prepared ? self.prepared->unreported_scratch.exchange(0) : 0;
          },
          "The scratch bytes of a user's kernel that prepare compiled. Later calls give 0.")
      .def("run", run, "made"_a, "workspace"_a.none(), "stream"_a, WithoutGil())
      .def(
          "plan",
          [](const PyRequest& self, std::string_view arch, const Device* device) {
            return make_plan(self.executor, to_call(self.executor->operation(), self.request), arch,
                             device, self.request.config);
          },
          "arch"_a, "device"_a.none(), WithoutGil());
  nb::class_<Port>(m, "Port", "A tensor of an op.")
      .def_ro("name", &Port::name)
      .def_ro("optional", &Port::optional)
      .def_prop_ro(
          "role", [](const Port& self) { return kRoleNames.at(static_cast<size_t>(self.role)); },
          "input, output or updated.");
  nb::class_<Executor>(m, "Operation")
      .def_prop_ro("name", [](const Executor& self) { return self.operation().name; })
      .def_prop_ro("ports", [](const Executor& self) { return self.operation().ports; })
      .def_prop_ro(
          "options",
          [](const Executor& self) {
            std::vector<std::tuple<std::string, std::string_view>> options;
            for (const OptionInfo& each : self.operation().options)
              options.emplace_back(each.name, kKindNames.at(static_cast<size_t>(each.kind)));
            return options;
          },
          "The name and kind of each: flag, integer, real, text, integers or type.")
      .def_prop_ro(
          "program",
          [](const Executor& self) {
            const lang::Program* program = lang::program_of(self.operation());
            return program ? std::optional(program->json) : std::nullopt;
          },
          "The JSON of a user's kernel; None for a library op.")
      .def(
          "plan",
          [](const std::shared_ptr<Executor>& self, std::string_view problem, std::string_view arch,
             const Device* device, std::string_view config) {
            return make_plan(self, parse_call(self->operation(), problem), arch, device, config);
          },
          "problem"_a, "arch"_a, "device"_a.none(), "config"_a, WithoutGil())
      .def("read", read_problem, "problem"_a,
           "The tensors and options in a call's text. A tensor is its type, shape, strides, offset "
           "and the tensor whose view it is.")
      .def_prop_ro("samples", [](const Executor& self) { return self.operation().samples; })
      .def("split", split, "arguments"_a, "Its tensors and its options. None is left out.")
      .def("check", checked_outputs, "tensors"_a, "options"_a,
           "Refuses a wrong call, or gives the name, shape and type of each result to allocate.")
      .def("request", make_request, "tensors"_a, "options"_a, "config"_a.none(), "codegen"_a);
  m.def("operation", Executor::of, "name"_a);
  m.def("operation_names", [] {
    std::vector<std::string> names;
    for (const Operation* op : operations()) names.push_back(op->name);
    return names;
  });
  m.def("family_names", [] {
    std::vector<std::string> names;
    for (const Family* each : families()) names.push_back(each->name);
    return names;
  });
  m.def(
      "build_family",
      [](std::string_view name, std::string_view spec, std::string_view arch) {
        return family(name).build(spec, target(arch));
      },
      "family"_a, "spec"_a, "arch"_a, WithoutGil());
}

const Part kOperationPart(1, bind_operation_part);

}  // namespace

// A value of no kind becomes one of another kind, which Call::set_option refuses by name.
Option to_option(const OptionInfo& info, nb::handle value) {
  PyObject* object = value.ptr();
  if (PyFloat_Check(object)) return PyFloat_AS_DOUBLE(object);
  if (PyUnicode_Check(object)) return nb::cast<std::string>(value);
  // Asking a list for an attribute that it lacks takes longer than reading it.
  const bool is_list = PyList_CheckExact(object) || PyTuple_CheckExact(object);
  if (info.kind == OptionKind::Type)
    return nb::cast<std::string>(load_module("rocke._arrays").attr("dtype_name")(value));
  // A NumPy vector is on the host, so reading it waits for no GPU.
  if (info.kind == OptionKind::Integers && !PyLong_Check(object) && !is_list &&
      !PyTuple_Check(object) &&
      (PyRange_Check(object) ||
       (nb::hasattr(value, "__array_interface__") && PySequence_Check(object) &&
        nb::getattr(value, "ndim", nb::none()).equal(nb::int_(1)))))
    return to_option(info, nb::tuple(value));
  if (!PyLong_Check(object) && !is_list && nb::hasattr(value, "shape")) {
    for (const nb::handle extent : value.attr("shape"))
      if (!extent.equal(nb::int_(1))) return DType::I1;  // an array is no option's value
  }
  if (info.kind == OptionKind::Flag && (PyBool_Check(object) || nb::hasattr(value, "dtype")))
    return nb::cast<bool>(nb::bool_(value));
  if (info.kind == OptionKind::Real && !PyComplex_Check(object) &&
      nb::hasattr(value, "__float__")) {
    if (!PyLong_Check(object) && nb::hasattr(value, "requires_grad"))
      return nb::cast<double>(load_module("rocke._arrays").attr("as_number")(value, info.name));
    return nb::cast<double>(nb::float_(value));
  }
  if (PyList_Check(object) || PyTuple_Check(object)) {
    Extents numbers;
    for (const nb::handle item : value) {
      if (!PyIndex_Check(item.ptr())) return 0.5;
      numbers.push_back(to_integer(item, info.name));
    }
    return numbers;
  }
  if (PyIndex_Check(object)) return to_integer(value, info.name);
  return DType::I1;
}

}  // namespace rocke::python
