// What `sample` and `topk` share: they look for the large elements of long rows, in two launches.
//
//   row       | segment 0 | segment 1 | segment 2 | segment 3 | ...    128 elements each
//                   |           |           |           |              1. the whole GPU
//   maxima          7           2           9           4
//                   |                       |                          2. a workgroup a row
//   listed    | segment 0 |           | segment 2 |                    those that reach a bound
//
// The first launch reads every element, and leaves the key of each segment's largest. The second
// then reads only the segments that can matter. At least k elements reach the k-th largest of the
// maxima, so for the top k those are about k segments, however long the row is.
//
// Eight lanes read a segment. Which elements a lane holds depends on nothing but their columns, so
// a sum over a segment has the same bits for every batch, alignment and configuration.
#pragma once

#include "kernels/operation.h"
#include "kernels/signature.h"
#include "tile/reduce.h"

namespace rocke {

inline constexpr int kSegment = 128, kSegmentLanes = 8;

struct SearchConfig {
  int threads = 256;  // of the second launch's workgroups
};

struct SegmentSpec : SearchConfig {
  int stage = 1;
  DType dtype = DType::F32;
  int width = 1;         // elements of one load
  bool strided = false;  // along a row

  DType key_type() const { return bits(dtype) == 64 ? DType::I64 : DType::I32; }
};

std::vector<Setting> settings_of(SearchConfig& config);
std::vector<Setting> settings_of(SegmentSpec& spec);

// The host's side, for `x` of [rows, length].
class SegmentLaunches {
 public:
  SegmentLaunches(Planner& planner, const TensorArg& x, const Settings& config);
  // An array in the workspace with an entry for each segment of each row.
  TensorArg table(DType dtype) const;
  // `settings` and `signature` are those of a spec that extends `spec`, at stage 1 or 2.
  void add(const Family& family, int stage, Settings settings, const Signature& signature);

  SegmentSpec spec;
  NamedArguments arguments;

 private:
  Planner& planner_;
  int64_t rows_, segments_;
};

// The second launch reads so many segments of each row, and has so many steps that end in barriers.
std::vector<Candidate> search_candidates(const TensorArg& x, const Machine& machine, double read,
                                         double phases);

Signature segment_signature(const SegmentSpec& spec);

// A row, in a kernel of either launch.
class SegmentedRow {
 public:
  using Value = ir::Value;
  using Transform = std::function<Value(Value)>;

  // It sets the size of the workgroup and declares the signature.
  SegmentedRow(ir::Builder& builder, const SegmentSpec& spec, const Signature& signature);

  // `transform` of each of this thread's elements of a segment, or `fill` past the row's end.
  std::vector<Value> read(Value segment, const Transform& transform, Value fill) const;
  Value column(Value segment, int slot) const;
  Value element(Value column) const;
  // This row's entry for a segment in a table.
  Value entry(std::string_view table, Value segment) const;
  // Combines a segment's values, which its lanes hold, in a fixed order.
  static Value reduce(std::vector<Value> values, const tile::Combine& combine);
  // Whether this is the first of a segment's lanes.
  Value leads() const { return equal(lane_, 0); }

  const SegmentSpec spec;
  const tile::Team team;
  const Parameters p;
  Value row;
  Value own_segment;  // in the first launch
  // There, whether this thread writes the segment's results. In the second, whether the row exists.
  Value writes;

 private:
  Value start_, lane_;
};

// The workgroup of the second launch. All its threads call these, and all get the same results.
class RowSearch {
 public:
  using Value = ir::Value;
  // Calls its argument with each of this thread's keys, and whether that one counts.
  using Keys = std::function<void(const std::function<void(Value, Value)>&)>;

  // The keys from `key` up hold the k largest, and `surplus` more. The lowest bin of those holds
  // `wanted` of the k. With fewer than k keys, the surplus is negative.
  struct Cut {
    Value key, wanted, surplus;
  };

  explicit RowSearch(const SegmentedRow& row);

  Value largest() const { return largest_; }  // the row's largest key
  // Shares the segments among the threads. `body` gets one and the key of its maximum.
  void each_segment(const ir::Carried& carried,
                    const std::function<void(Value, Value)>& body) const;
  // Lists, in no order, the segments for which `wanted` holds. It is called as that body is,
  // and must hold for at least one.
  void list(const std::function<Value(Value, Value)>& wanted);
  // Shares those among groups of lanes. A group that has none left repeats one and is not `live`.
  void each_listed(const ir::Carried& carried,
                   const std::function<void(Value segment, Value live)>& body) const;
  // Hands out places, which count from zero after a restart. It calls `put` with the index and the
  // place of each item that is wanted, as long as there is room.
  void take_places(const std::vector<Value>& wanted, Value room,
                   const std::function<void(size_t, Value)>& put) const;
  void restart_places() const;

  // A radix selection among the keys from `least` to `most`. It ends once the surplus is at most
  // `slack`, or else when the lowest bin is a single key.
  Cut cut(Value k, Value least, Value most, int slack, const Keys& keys) const;
  // The exact cut of the row's elements from `least` up. It lists the segments that reach it.
  Cut cut_elements(Value k, Value least, const SegmentedRow::Transform& key_of, Value fill);

 private:
  const SegmentedRow& row_;
  const tile::Team& team_;
  ir::Builder& b_;
  Value bins_, found_, places_;  // in LDS
  Value largest_, listed_;
};

}  // namespace rocke
