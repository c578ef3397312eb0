// The op contract: a sum of products of two tensors over named axes, as one batched GEMM.
//
// An axis is a batch axis, a row, a column or summed, by which tensors have it. Axes of one role
// that step through memory as one are joined. Further rows and columns become batch axes, and a
// tensor is copied only where that is not enough.
#include <algorithm>
#include <cctype>
#include <map>

#include "kernels/common/views.h"
#include "kernels/elementwise/copy.h"
#include "support/error.h"
#include "support/text.h"

namespace rocke {
namespace {

constexpr std::array<std::string_view, 3> kContractPorts = {"a", "b", "out"};
enum ContractRole : uint8_t { kBatched, kRows, kColumns, kSummed };

// A letter, or for the axes of an ellipsis their place from its end: -1, -2 and so on.
using Labels = std::vector<int>;

struct Equation {
  std::array<Labels, 3> labels;  // by port
  std::map<int, int64_t> sizes;

  bool has(size_t port, int label) const { return std::ranges::count(labels[port], label) > 0; }
};

size_t letters_in(std::string_view term) {
  return std::ranges::count_if(term, [](unsigned char c) { return std::isalpha(c) != 0; });
}

Labels labels_of(std::string_view term, int unnamed) {
  Labels labels;
  const size_t dots = term.find("...");
  for (size_t i = 0; i < term.size(); ++i) {
    if (i == dots) {
      for (int axis = -unnamed; axis < 0; ++axis) labels.push_back(axis);
      i += 2;
    } else if (letters_in(term.substr(i, 1)) == 1) {
      labels.push_back(term[i]);
    } else {
      fail("the term {} may hold only letters and one ellipsis.", in_quotes(term));
    }
  }
  return labels;
}

Equation read_equation(const Call& call) {
  std::string text = call.get<std::string>("equation");
  std::erase(text, ' ');
  const size_t arrow = text.find("->");
  std::vector<std::string_view> terms = split(std::string_view(text).substr(0, arrow), ",");
  if (arrow == std::string::npos || terms.size() != 2)
    fail("the equation is {}, but must be like \"bmk,bkn->bmn\".", in_quotes(text));
  terms.push_back(std::string_view(text).substr(arrow + 2));

  Equation equation;
  int most_unnamed = 0;
  for (const size_t port : {0, 1}) {
    const TensorArg& tensor = call[kContractPorts[port]];
    const int unnamed = tensor.rank() - static_cast<int>(letters_in(terms[port]));
    const Labels& labels = equation.labels[port] = labels_of(terms[port], unnamed);
    if (labels.size() != tensor.shape.size())
      fail("{} has shape {}, which does not fit the term {}.", kContractPorts[port],
           shape_text(tensor.shape), in_quotes(terms[port]));
    most_unnamed = std::max(most_unnamed, unnamed);
    for (size_t axis = 0; axis < labels.size(); ++axis) {
      const int64_t own = tensor.shape[axis];
      int64_t& size = equation.sizes.emplace(labels[axis], own).first->second;
      const auto first = std::ranges::find(labels, labels[axis]) - labels.begin();
      if (tensor.shape[first] != own || (size != own && size != 1 && own != 1))
        fail("a has shape {} and b has shape {}, so in {} one axis has two lengths.",
             shape_text(call["a"].shape), shape_text(call["b"].shape), in_quotes(text));
      if (size == 1) size = own;
    }
  }
  const Labels& out = equation.labels[2] = labels_of(terms[2], most_unnamed);
  if (most_unnamed > 0 && !equation.has(2, -1))
    fail("the result's term {} needs an ellipsis too.", in_quotes(terms[2]));
  for (const int label : out)
    if (!equation.sizes.contains(label) || std::ranges::count(out, label) > 1)
      fail("each letter of the result's term {} must be in a's or b's, and come once.",
           in_quotes(terms[2]));
  return equation;
}

Call gemm_with_options_of(const Call& call) {
  Call gemm(operation("gemm"));
  const std::vector<OptionInfo>& options = call.operation().options;
  for (size_t i = 1; i < options.size(); ++i)
    if (const std::optional<Option>& value = call.options[i])
      gemm.set_option(options[i].name, *value);
  return gemm;
}

class Contraction {
 public:
  explicit Contraction(const Call& call) : call_(call) {
    const Equation equation = read_equation(call);
    for (const auto& [label, size] : equation.sizes) {
      JointAxis axis{size, Extents(3)};
      for (size_t port = 0; port < 3; ++port) {
        const TensorArg& tensor = call[kContractPorts[port]];
        // A letter that comes twice takes the diagonal.
        for (int i = 0; i < tensor.rank(); ++i)
          if (equation.labels[port][i] == label && tensor.size(i) != 1)
            axis.strides[port] += tensor.stride(i);
      }
      const ContractRole role = !equation.has(2, label)   ? kSummed
                                : !equation.has(1, label) ? kRows
                                : !equation.has(0, label) ? kColumns
                                                          : kBatched;
      axes_[role].push_back(axis);
    }
    // Each role takes the order that the largest of its tensors has, which is then not copied.
    for (size_t role = 0; role < axes_.size(); ++role) {
      size_t leader = 0;
      for (size_t port = 0; port < 3; ++port)
        if (!holds(leader, role) || (holds(port, role) && size_of(port) > size_of(leader)))
          leader = port;
      std::ranges::stable_sort(axes_[role], std::greater(), [&](const JointAxis& axis) {
        return std::abs(axis.strides[leader]);
      });
    }
    for (size_t port = 0; port < 3; ++port) addresses_[port] = call[kContractPorts[port]].address;
  }

  // Adds the copies that must come first, and gives the GEMM.
  Call prepare(Planner& planner) {
    constexpr size_t kKernelAxes = 5;  // two batch axes, and M, N and K
    size_t count = 0;
    for (size_t role = 0; role < axes_.size(); ++role)
      count += std::max<size_t>(folded(axes_[role]).size(), role == kBatched ? 0 : 1);
    for (size_t port = 0; port < 3; ++port) {
      const bool needed = count > kKernelAxes || (port < 2 && !joins(port, kSummed));
      bool tidy = true;
      for (size_t role = 0; role < axes_.size(); ++role) tidy &= joins(port, role);
      if (needed && !tidy) stage(planner, port);
    }
    return as_gemm();
  }

  void finish(Planner& planner) const {
    if (result_) add_copy(planner, view(2), *result_);
  }

 private:
  Call as_gemm() const {
    std::vector<JointAxis> batch = folded(axes_[kBatched]);
    std::array<JointAxis, 4> inner;
    for (const ContractRole role : {kRows, kColumns, kSummed}) {
      std::vector<JointAxis> axes = folded(axes_[role]);
      if (axes.empty()) axes.push_back({1, Extents(3)});
      inner[role] = axes.back();
      batch.insert(batch.end(), axes.begin(), axes.end() - 1);
    }
    Call gemm = gemm_with_options_of(call_);
    for (size_t port = 0; port < 3; ++port) {
      std::vector<JointAxis> axes = batch;
      axes.push_back(inner[port == 1 ? kSummed : kRows]);
      axes.push_back(inner[port == 0 ? kSummed : kColumns]);
      gemm.set(kContractPorts[port], view(port, axes));
    }
    return gemm;
  }

  static bool holds(size_t port, size_t role) {
    return role != std::array<size_t, 3>{kColumns, kRows, kSummed}[port];
  }

  int64_t size_of(size_t port) const { return call_[kContractPorts[port]].elements(); }

  bool joins(size_t port, size_t role) const {
    std::vector<JointAxis> own;
    for (const JointAxis& axis : axes_[role]) own.push_back({axis.size, {axis.strides[port]}});
    return folded(own).size() < 2;
  }

  TensorArg view(size_t port, const std::vector<JointAxis>& axes) const {
    TensorArg tensor{addresses_[port], call_[kContractPorts[port]].dtype};
    for (const JointAxis& axis : axes) {
      tensor.shape.push_back(axis.size);
      tensor.strides.push_back(axis.strides[port]);
    }
    return tensor;
  }

  // With its axes in the order of their roles.
  TensorArg view(size_t port) const {
    std::vector<JointAxis> axes;
    for (size_t role = 0; role < axes_.size(); ++role)
      if (holds(port, role)) axes.insert(axes.end(), axes_[role].begin(), axes_[role].end());
    return view(port, axes);
  }

  // Puts a dense tensor of the workspace in a port's place.
  void stage(Planner& planner, size_t port) {
    const TensorArg given = view(port);
    const TensorArg dense = planner.workspace(given.dtype, given.shape);
    if (port < 2 || call_.get<double>("beta") != 0) add_copy(planner, given, dense);
    if (port == 2) result_ = given;
    addresses_[port] = dense.address;
    size_t index = 0;
    for (size_t role = 0; role < axes_.size(); ++role)
      for (JointAxis& axis : axes_[role])
        if (holds(port, role)) axis.strides[port] = dense.strides[index++];
  }

  const Call& call_;
  std::array<std::vector<JointAxis>, 4> axes_;  // by role
  std::array<uint64_t, 3> addresses_{};
  std::optional<TensorArg> result_;  // the caller's, if the GEMM writes to the workspace
};

// The GEMM's own check decides the types, on matrices of one element.
DType contraction_type(const Call& call) {
  Call gemm = gemm_with_options_of(call);
  for (const std::string_view port : kContractPorts)
    if (call.has(port)) gemm.set(port, TensorArg::dense(call[port].dtype, {1, 1}));
  check_call(gemm);
  return gemm["out"].dtype;
}

void check_contract(Call& call) {
  const Equation equation = read_equation(call);
  Extents shape;
  for (const int label : equation.labels[2]) shape.push_back(equation.sizes.at(label));
  call.output("out", contraction_type(call), shape);
}

std::vector<Candidate> contract_candidates(const Call& call, const Machine& machine) {
  Planner unused(machine, 0);
  Call gemm = Contraction(call).prepare(unused);
  check_call(gemm);
  return gemm.operation().candidates(gemm, machine);
}

void plan_contract(const Call& call, const Settings& config, Planner& planner) {
  Contraction contraction(call);
  planner.run(contraction.prepare(planner), config);
  contraction.finish(planner);
}

double contract_flops(const Call& call) {
  double flops = 2;
  for (const auto& [label, size] : read_equation(call).sizes) flops *= static_cast<double>(size);
  return flops;
}

}  // namespace

Operation contract_operation() {
  using enum OptionKind;
  return {
      .name = "contract",
      .ports = {{"a"}, {"b"}, {"out", Port::Role::Output}},
      // All but the first go to the GEMM.
      .options = {{"equation", Text},
                  {"out_dtype", Type},
                  {"alpha", Real},
                  {"beta", Real},
                  {"tf32", Flag},
                  {"fast_sums", Flag},
                  {"split_k", Integer}},
      .check = check_contract,
      .candidates = contract_candidates,
      .plan = plan_contract,
      .flops = contract_flops,
      .samples = {"a=f16[2,40,4,32] b=f16[2,24,4,32] equation=bqhd,bkhd->bhqk"},
  };
}

}  // namespace rocke
