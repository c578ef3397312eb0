// The host's side of the row skeleton: from tensors to a spec and a launch.
#pragma once

#include "kernels/operation.h"
#include "kernels/rowwise/spec.h"

namespace rocke {

struct RowJob {
  enum class Kind : uint8_t {
    Elements,   // no element needs another, so rows may be cut anywhere
    Whole,      // each element needs all of its row
    Reduction,  // under `split`, each span gives a result of its own
  };
  struct Tensor {
    std::string name;
    TensorArg view;
    bool full;          // it has an element for each column
    int64_t pitch = 0;  // between the rows of a table
    bool table = false;
    bool shared = false;  // by all rows, as a norm's weights are
  };

  const Family* family;
  Kind kind;
  Extents shape;  // the last axis runs along a row
  std::string function;
  int passes = 1;     // over a row
  int summaries = 0;  // passes before the last where its rows stream, if they may be split
  bool auxiliary = false;
  bool invariant = false;       // the order of a row's sums follows from its length and types alone
  int group = 0;                // as in RowSpec
  double effort = 1;            // its arithmetic in a pass, as a multiple of a norm's
  int held = 1;                 // registers that it keeps for each element between passes
  bool sums_columns = false;    // its workgroups take the rows in turns
  std::vector<Tensor> tensors;  // the first decides the order of work
  std::vector<RowOperand> numbers;
  NamedArguments values;  // of the numbers

  // A tensor that broadcasts to the shape.
  void add(std::string name, const TensorArg& tensor);
  // Those of these ports that the call has.
  void add_ports(const Call& call, std::initializer_list<std::string_view> names);
  // One with a last axis of its own: for RowKernel::read_one, write_one and write_groups, or a
  // result in pairs of 4-bit floats.
  void add_beside(std::string name, const TensorArg& tensor);
  // One with a first axis of its own, for RowKernel::look_up and redirect.
  void add_table(const std::string& name, const TensorArg& table);
  void add_real(const std::string& name, double value);
  void add_integer(const std::string& name, int64_t value, DType dtype = DType::I32);

  // For elements that do not know their column: the same work in the fewest and longest rows.
  RowJob flattened() const;
};

std::vector<Candidate> row_candidates(const RowJob& job, const Machine& machine);
// For a norm's backward pass that sums columns. There is none if its rows do not fit in registers.
std::vector<Candidate> turn_candidates(const RowJob& job);
int64_t resident_workgroups(int64_t rows, const RowConfig& config, const Machine& machine);
// `given`, or if that is empty the cheapest.
RowConfig row_config(const RowJob& job, const Machine& machine, const Settings& given = {});
void add_rows(Planner& planner, const RowJob& job, const RowConfig& config);
void add_rows(Planner& planner, const RowJob& job, const Settings& config = {});

// `op` with the candidates of this job and, unless it has its own, the plan of this job alone.
Operation row_operation(Operation op, RowJob (*describe)(const Call&));

}  // namespace rocke
