// What determines a kernel on the row skeleton, such as
//
//   function=rms with=x:bf16:run/weight:bf16:run/out:bf16:run/eps:f32:number width=8 lanes=128
#pragma once

#include "kernels/settings.h"
#include "kernels/signature.h"
#include "target/target.h"

namespace rocke {

inline constexpr int kMostRowAxes = 8;
inline constexpr int kMostSpans = 65536;  // of a reduction
inline constexpr int kMostGroup = 256;    // of the columns that share a scale within a row

inline constexpr int kSummaryFields = 4;  // the most that a span hands to the next launch

// How rows are moved. rows.h draws the last two, which suit rows that are not aligned.
enum class RowAccess : uint8_t {
  Plain,   // in the widest runs that every row allows
  Peeled,  // in runs of 16 bytes, but for a few elements at each end of a row
  Staged,  // a workgroup's rows as one block, through LDS
};

// Where the next turn's rows are brought during a turn.
enum class RowAhead : uint8_t { None, Registers, Cache };

// The part that is a matter of speed alone.
struct RowConfig {
  int lanes = 64;     // threads that share a row
  int rows = 4;       // such groups in a workgroup
  int chunks = 1;     // runs that a thread holds at once
  bool loop = false;  // a row is read again for each pass, a piece at a time
  int split = 1;      // workgroups that share a row
  RowAccess access = RowAccess::Plain;
  bool early = false;  // what only the last pass needs is loaded before the first
  int parts = 1;       // the last pass goes through a thread's chunks in so many parts
  int kept = 0;        // in a loop, the first pieces of a row wait in LDS for the later passes
  int resident = 0;    // workgroups on each compute unit, if they take the rows in turns
  RowAhead ahead = RowAhead::None;
  bool lean = false;  // in a turn, each pass unpacks 16-bit elements again, which saves registers
};

// How the elements of one thread's run lie in memory.
enum class Reach : uint8_t {
  Run,      // side by side, and aligned
  Same,     // all are one element
  Apart,    // at any stride
  Number,   // no tensor, but a parameter
  Shifted,  // side by side but not aligned, in a tensor that is only read
  Block,    // as Run, in dense rows that are staged
};

struct RowOperand {
  std::string name;
  DType dtype;
  Reach reach;
};

struct RowSpec {
  std::string function;  // which of its family's
  std::vector<RowOperand> operands;
  int width = 1;       // elements of a run
  bool down = false;   // a run is one column of neighbouring rows, and not part of one row
  int axes = 1;        // that number the rows
  bool spans = false;  // a row is cut into spans, each with a workgroup of its own
  RowConfig config;
  int filled = 0;  // the first chunks, which lie wholly inside every row
  int group = 0;   // the columns that share a scale, if that is not the whole row
  int stage = 0;   // of a split op with passes, which launch this is, from 1

  bool peeled() const { return config.access == RowAccess::Peeled; }
  // Whether a run must start at a multiple of its width: it is part of a group, or holds pairs.
  bool keeps_columns() const;
  // The operand whose runs decide where a peeled row's body starts.
  const RowOperand& anchor() const;
  // Elements that are peeled at each end beyond need, so that a shifted read stays in its row.
  int margin() const;
  // The most elements that are peeled from a row, over the lanes that share them.
  int edge_chunks() const;

  // The columns and rows that a workgroup holds at once.
  int piece_columns() const { return config.lanes * config.chunks * (down ? 1 : width); }
  int piece_rows() const { return config.rows * (down ? width : 1); }
};

std::vector<Setting> settings_of(RowConfig& config);
std::vector<Setting> settings_of(RowSpec& spec);

void check_row_spec(const RowSpec& spec, const Target& target);
// Each tensor has the axes that number the rows, and then the columns.
Signature signature_of(const RowSpec& spec);

}  // namespace rocke
