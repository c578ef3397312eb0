// The one place that turns work into seconds. A family states what a candidate's launches do, in
// counts that know nothing of any GPU's speed, and the target's table has the rates.
//
//   compute unit 0   | start | step | step | step | end | start | step | step | step | end |
//   compute unit 1   | start | step | step | step | end |
//   memory           |================ all the launch's bytes ================|
//
// The busiest unit takes its workgroups `occupancy` at a time. A step lasts as long as the slowest
// of its products, its vector work, its loads and the wait for them. The launch lasts as long as
// that unit or the memory, whichever is slower.
#pragma once

#include <span>
#include <string>

#include "support/dtype.h"
#include "target/target.h"

namespace rocke {

// The GPU that a call is planned for.
struct Machine {
  const Target& target;
  int compute_units;
  double memory_rate = target.rates.memory;  // see Rates

  // With the memory of the card that `product` names, as its driver or a user spells it.
  Machine on_card(std::string_view product) const;
};

// What one launch does.
struct Work {
  struct Step {
    double products = 0;    // multiply-adds on the matrix units
    double operations = 0;  // vector instructions, times the threads that run them
    double bytes = 0;       // loaded, from L2 or beyond
  };

  double bytes = 0;  // that must come from the device's memory or go to it
  double workgroups = 0;
  double occupancy = 1;  // workgroups that fit on a compute unit at once
  // Each workgroup runs a loop of these.
  double steps = 0;
  Step step = {};
  DType operands = DType::F16;  // of the products
  double efficiency = 1;        // the share of the matrix units' rate that the loop reaches
  double stages = 1;            // steps whose loads are in flight at once
  // Outside the loop: trips to memory, or their like, that each wait for the last; and bytes
  // stored.
  double round_trips = 1;
  double stored = 0;
  double launches = 1;  // of this same work
  // Every candidate has this very step. Rankers do not see it, or they would take it for a split.
  bool in_common = false;
};

// That of small kernels which only move data, such as a copy.
inline Work streaming(double bytes, double launches = 1) {
  return {.bytes = launches > 0 ? bytes / launches : 0, .launches = launches};
}

struct Estimate {
  enum class Bound : uint8_t { Launch, Memory, Products, Vector, Loads, Latency };
  double seconds = 0;
  Bound bound = Bound::Launch;  // what takes the most of them
};

// Of launches that run one after another, on caches that hold none of their data.
Estimate estimate(std::span<const Work> launches, const Machine& machine);

std::string_view name(Estimate::Bound bound);
// "estimated 12.3 us, bound by memory"
std::string to_string(const Estimate& estimate);

}  // namespace rocke
