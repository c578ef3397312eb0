// A row job with its axes folded, and the spec that each configuration gives it.
#pragma once

#include <optional>

#include "kernels/rowwise/job.h"

namespace rocke {

struct ArrangedRows {
  explicit ArrangedRows(const RowJob& given);

  // All of the spec that depends on the access alone, if the tensors allow that access.
  const std::optional<RowSpec>& with(RowAccess access) const {
    return specs_.at(static_cast<size_t>(access));
  }
  // A configuration that the tensors do not allow is a ValueError.
  RowSpec configured(const RowConfig& config) const;

  // The one way to sum a row of an invariant job, and whether `config` sums it that way.
  RowConfig invariant_config() const;
  bool is_invariant(const RowConfig& config) const;

  int64_t spans(const RowSpec& spec) const;
  int64_t span_length(const RowSpec& spec) const;
  int64_t workgroups(const RowSpec& spec) const;
  // The most runs that a whole row has.
  int64_t runs(const RowSpec& spec) const;

  RowJob job;
  int64_t rows = 1;
  int64_t columns;

 private:
  std::array<std::optional<RowSpec>, 3> specs_;
};

// These two are in candidates.cpp.
std::vector<RowConfig> configs_for(const ArrangedRows& rows, const Machine& machine);
std::vector<Work> work_of(const ArrangedRows& rows, const RowSpec& spec, const Machine& machine);

}  // namespace rocke
