// What the library knows of an op and of a family of kernels. Everything else (Python, the C ABI,
// the commands, bundles, tuning) is written once, against these two.
//
// An op turns a call into launches, as a pure function of shapes, strides, types, the low four
// bits of addresses, options and the machine. So its plan is made once and used for later calls.
#pragma once

#include <functional>

#include "ir/kernel.h"
#include "kernels/call.h"
#include "kernels/estimator.h"
#include "kernels/settings.h"
#include "support/launch.h"

namespace rocke {

struct Family {
  std::string name;
  // A spec reads like "dtype=f16 tile=128x128x32". One that is not valid is a ValueError.
  std::function<ir::KernelDef(const Settings& spec, const Target& target)> build;
};

struct Candidate {
  Settings config;
  std::vector<Work> work;    // of each of its launches
  std::string obstacle;      // why it cannot run the call, if it cannot
  Estimate estimate;         // ranked() fills it in
  double tuned_seconds = 0;  // if a tuning store has its time
  // It was measured to be the best in a chain of kernels, which neither the estimator nor a shipped
  // ranker sees. Only the user's own tuning puts another first.
  bool settled = false;
};

struct Step {
  const Family* family;
  Settings spec;
  LaunchPlan launch;
  // It loops over the work, so its grid is cut along x to the clusters that the device holds.
  bool persistent = false;
  bool auxiliary = false;  // it prepares or finishes for another step
};

class Planner;

struct Port {
  enum class Role : uint8_t {
    Input,
    Output,   // made if the caller gives none
    Updated,  // the caller's own, read and written
  };
  std::string name;
  Role role = Role::Input;
  bool optional = false;
  bool in_place = false;  // an output may be the very same view
  // The op is told, as an Overlap, of an earlier input with this one's address, type and strides.
  bool aliases = false;
};

struct OptionInfo {
  std::string name;
  OptionKind kind;
};

// An op lists this option if a row's or a sequence's bits could depend on the rest of its batch.
// With it they do not, whichever candidate runs, and any other configuration is refused.
inline const OptionInfo kBatchInvariant = {"batch_invariant", OptionKind::Flag};
// False for an op that does not list it.
bool is_batch_invariant(const Call& call);
// Does nothing to a call of such an op.
void make_batch_invariant(Call& call);

struct Operation {
  std::string name;
  std::vector<Port> ports;
  std::vector<OptionInfo> options;
  // Refuses what is wrong, and states each output with Call::output. The op's name is put before
  // the message of an error from any of these functions.
  std::function<void(Call&)> check;
  // Every checked call has at least one with no obstacle. They are also what tuning searches.
  std::function<std::vector<Candidate>(const Call&, const Machine&)> candidates;
  // `config` is a candidate's, or the user's own. Not called if all that it would write is empty.
  std::function<void(const Call&, const Settings& config, Planner&)> plan;
  // The arithmetic that the call takes, for reports. May be left out.
  std::function<double(const Call&)> flops;
  // Those that its own planner launches. The ops and copies that it runs have theirs.
  std::vector<const Family*> families;
  // Calls in text form that between them reach each of the op's families, for the tests.
  std::vector<std::string> samples;
  // It is told which tensors overlap, and refuses by itself what it cannot then run.
  bool orders_overlaps = false;
};

// Collects the launches of one call. They run in order, on one stream.
class Planner {
 public:
  Planner(Machine machine, uint64_t workspace_address)
      : machine(machine), workspace_address_(workspace_address) {}

  void add(Step step) { steps.push_back(std::move(step)); }
  // Memory that lasts for the call, aligned to 256 bytes. It starts with anything in it.
  TensorArg workspace(DType dtype, Extents shape);
  // Adds a step that fills a dense tensor of the workspace with zeros.
  void zero(const TensorArg& tensor);
  // Adds the steps of a checked call's own op.
  void plan(const Call& call, const Settings& config);
  // Adds the steps of another op, whose outputs are given or else go in the workspace. Gives the
  // call with those outputs. It is batch-invariant if the call that is being planned is.
  Call run(Call call, const Settings& config = {});

  // The steps so far, taken as copies into the workspace.
  Work work_of_copies() const {
    return streaming(2 * static_cast<double>(workspace_bytes), static_cast<double>(steps.size()));
  }

  const Machine machine;
  std::vector<Step> steps;
  uint64_t workspace_bytes = 0;
  // What the user should know of the plan. It goes in the explanation.
  std::vector<std::string> notes;
  // Inputs that the steps write to after all, by port. Only a user's kernel has such.
  std::vector<size_t> written;

 private:
  uint64_t workspace_address_;
  bool batch_invariant_ = false;
};

// Checks that the ports which are not optional are there, then runs the op's own check.
void check_call(Call& call);
// Whether the checked call has outputs, and none of them has an element.
bool writes_nothing(const Call& call);
// With their estimates: the quickest first, and those with an obstacle last. The first has none.
std::vector<Candidate> ranked(std::vector<Candidate> candidates, const Machine& machine);
std::vector<Candidate> ranked_candidates(const Call& call, const Machine& machine);
// The first of those. It is remembered, as an op that calls a library op asks to estimate and to
// plan.
Candidate best_candidate(const Call& call, const Machine& machine);

// That of Planner::zero, which is no op's own.
const Family& zero_family();

// The registry. An unknown name is a ValueError that lists the known ones.
const std::vector<const Operation*>& operations();
const Operation& operation(std::string_view name);
const std::vector<const Family*>& families();
const Family& family(std::string_view name);

}  // namespace rocke
