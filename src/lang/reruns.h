// Why a program is run again. A run that has none of these reasons gives the kernel.
#pragma once

#include <array>
#include <cstdint>

namespace rocke::lang {

enum class Rerun : uint8_t {
  // The survey has made a plan, or a plan has failed and one of less effort is next: survey.h.
  Plan,
  // The workgroup is set up otherwise than the run assumed: waves(), or a pipeline's schedule. The
  // run stops there and then.
  Setup,
  // A loop's body was built for a type that the loop then widens, or for a fact, such as an
  // alignment, that its next round loses. Also a branch whose second side widens a type: merge.h.
  Types,
  // Which items of a list a loop or branch assigns, and whether it keeps the list: lists.h.
  Lists,
  // A Python float is needed with all its digits: wide.h.
  Digits,
  // Once for each plan: layout_sites.h.
  Layouts,
  // The run met an error in layouts that were not chosen yet, or a store by TMA found no LDS.
  Retreat,
  // What only the finished kernel shows, such as polls, and the atomics whose result is used.
  Accesses,
};

inline constexpr std::array kRerunNames = {"plan",   "setup",   "types",   "lists",
                                           "digits", "layouts", "retreat", "accesses"};

// What passes by arithmetic from one of a loop's variables to the next takes a run for each. After
// so many, loops assume no facts of their integers, which ends any such chain of those at once.
inline constexpr int kMostRunsForFacts = 6;
// For one plan. Most kernels take under five. Only a chain of variables that start as numbers, and
// become tiles one after another, comes near it.
inline constexpr int kMostRuns = 48;

// Thrown where a run has inferred something that it cannot go on without.
struct Restart {
  Rerun reason = Rerun::Setup;
};

}  // namespace rocke::lang
