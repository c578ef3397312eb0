// One run of a program, which builds one kernel.
//
// Much is known only after it is needed: which layout a tile's later users want, which type a loop
// gives a variable, whether the waves have roles. So a program runs a few times, and each run
// leaves Inferences for the next. reruns.h lists the reasons.
#pragma once

#include <deque>
#include <set>

#include "kernels/signature.h"
#include "lang/layout_inference.h"
#include "lang/loops.h"
#include "lang/reruns.h"
#include "lang/tensor_form.h"
#include "tile/pipeline.h"
#include "tile/writer.h"

namespace rocke::lang {

// What a variable holds where paths of control meet.
struct Form {
  enum class Kind : uint8_t { Constant, Scalar, Tile, Tuple, None };
  Kind kind = Kind::Constant;
  ir::Type type;
  Shape shape{1, 1};
  Rank rank;
  int multiple = 1;
  bool natural = false;
  bool python = false;  // a float that has no type of its own: see wide.h
  bool from_parameter = false;
  bool list = false;
  std::vector<Form> parts;
  bool operator==(const Form&) const = default;
};

// The one tile that a specialized pipeline's kernel stores by TMA.
struct TmaStore {
  size_t tensor;
  tile::WriterPlan plan;

  bool fits(Shape piece, DType dtype) const {
    return plan.piece == piece && plan.staging.dtype == dtype;
  }
};

// How a loop or branch carries a tile, beside its layout.
struct CarriedChunks {
  int width = 1;         // the widest that it is given: a matrix instruction takes them whole
  bool running = false;  // asynchronous products go on writing them
  bool operator==(const CarriedChunks&) const = default;
};

// The layouts, and all that follows from them. See layout_sites.h.
struct LayoutChoices {
  std::map<Key, Layout> sites;
  std::map<Key, CarriedChunks> chunks;
  std::map<Key, std::vector<Layout>> early_copies;  // by the loop, with the tile's name as its part
  std::map<Key, std::array<int, 6>> swizzles;
  std::optional<TmaStore> tma_store;
  std::set<size_t> changing;  // the tensors that no formula may read
  bool are_final = false;
};

struct Inferences {
  Shape waves{4, 0};  // rows and columns; no columns if the author gave only a count
  int min_waves = 0;
  int stages = -1;  // that the author asks for
  Effort effort = Effort::Survey;
  std::map<Key, Staging> stagings;
  std::vector<std::string> remarks;  // see Built
  LayoutChoices layouts;
  std::map<Key, std::variant<Form, Missing>> merges;
  int runs_for_types = 0;
  std::map<Key, std::set<std::pair<Key, size_t>>> merged_items;  // of lists, by their keys
  std::set<Key> kept_lists;   // variables that hold one list on all paths
  std::set<Key> wide_merges;  // variables whose Python floats are carried as f64
  std::set<size_t> wide_parameters;
  std::set<Key> unguarded;  // sides with collectives whose condition depends on the thread
  std::set<const Node*> spaced_pipelines;         // see tile::Consumer
  std::optional<tile::PipelinePlan> specialized;  // it is set up before the waves take their roles
  bool stores_in_order = false;                   // what TMA would store meets another access
  std::set<size_t> overwritten;   // tensors that a pipeline reads ahead, and the kernel writes
  std::set<size_t> polled;        // by memory_of
  std::set<Key> common_reads;     // of polled elements, which all threads make alike
  std::set<Key> own_reads;        // atomics whose old value is not handed to all threads
  std::set<Key> used_old_values;  // atomics on tiles whose result the kernel uses
};

struct TensorParameter {
  size_t declared;
  TensorForm form;
  int tile_accesses = 0;
  bool written = false;
  bool exposed = false;  // the author took its pointer
};

// One argument of a print: text, or what the kernel logs.
struct Printed {
  std::string text;
  std::string dtype;
  std::vector<int> shape;
  bool is_tile = false;
};

// a // b or a % b.
struct Division {
  ir::ValueId a, b;
  bool is_remainder;
};

// The pipeline whose body is being built.
struct Stage {
  const Node* call;
  tile::Pipeline* pipeline;
  tile::Schedule schedule;
  bool spaced;
  std::vector<size_t> sites;  // of its streams' readers
  std::vector<size_t> held;   // the streams that a spaced turn has yet to release
  int products = 0;           // in phases
  int depth = 0;              // of its body, in run-time loops and branches
  uint32_t product_line = 0;
  bool released_early = false;
  const Staging* staging = nullptr;  // if the pipeline is the compiler's
};

// Where some waves run behind others, so that only the pipeline's own barriers may stand.
struct Staggered {
  uint32_t line;  // of those
  size_t barriers;
};

// One side of the author's run-time branch, or the body of a loop.
struct Control {
  ir::ValueId key;  // a branch's condition, a for's index, or what a while tests
  bool otherwise;
  uint32_t line;
};

// A tile's way to or from memory, in which each thread moves its own elements.
struct Transfer {
  AccessKind kind;
  Layout layout;
  std::vector<Control> controls;   // outermost first
  std::vector<ir::ValueId> place;  // says where the tile lies
  std::string where;
};

// x[i] += operand, or its like, on one element of a tensor or a shared buffer.
struct ElementUpdate {
  std::vector<ir::ValueId> point;
  ir::ValueId operand;
  std::vector<Control> controls;
  std::string where;
};

// A run-time loop that is being built, and the tiles in registers that were there before it.
struct OpenLoop {
  Key key;
  std::map<std::string, Tile> tiles;
  std::multimap<std::string, Tile> copies;  // in other layouts
};

// A use of one of those.
struct InvariantUse {
  Key tile;  // as in LayoutChoices::early_copies
  TiedLayout has, needs;
  int element_bytes;
};

using Part = Signature::Parameter::Part;

class Merge;

class Context {
 public:
  Context(const Program& program, const Target* target, Inferences& inferences);
  ~Context();
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;

  const Target& target() const;
  const tile::Team& team();
  // Moves on to a node: errors and ops from here on have its line.
  void at(const Node& node);
  // Its "file:line".
  std::string here() const;
  // Each `part` counts by itself.
  Key next_key(std::string_view part = {});
  // The run goes on, but its kernel is of no use.
  void request_rerun(Rerun reason) { rerun = rerun.value_or(reason); }

  int thread_count() const;
  // This wave's index, which may be used anywhere.
  Value wave() const { return wave_; }

  // Marks the place of an access that comes next. The caller may go on filling in the record.
  MemoryAccess& note(MemoryAccess access);
  const MemoryAccess* marked_by(const ir::Op& op) const;
  // Of a tensor or buffer: the first that overlaps it, and the first that is the very same view.
  size_t memory_of(size_t object) const;
  size_t view_of(size_t object) const;
  bool is_written(size_t object) const;
  // Whether the order of its accesses can matter.
  bool needs_order(size_t object) const { return fenced_ || is_written(object); }
  bool is_polled(size_t object) const { return inferences.polled.contains(memory_of(object)); }
  const std::string& name_of(size_t tensor) const;

  ir::Op barrier_op(bool global) const;
  void barrier(bool global);
  void fence();
  // Notes it for check_participation.
  void transfer(AccessKind kind, const Object& tile, std::vector<ir::ValueId> place = {});
  // Whether the op is on a line with sync() or a single op.
  bool is_by_hand(const ir::KernelDef& kernel, const ir::Op& op) const;

  // The waves that only copy run the program too, with no tiles. What would come of a tile is this
  // value, which must turn out to be unused.
  Value withheld(ir::Type type);
  // These, and then what control flow must carry for the specialized pipeline.
  ir::Carried with_ring(const ir::Carried& carried) const;

  Value parameter(Signature::Parameter parameter);
  Value address_of(size_t tensor) const;

  const Program& program;
  Inferences& inferences;
  ir::Builder builder;
  std::optional<Rerun> rerun;

  // The interpreter's.
  std::deque<Frame> frames;
  Frame* frame = nullptr;
  const Node* node = nullptr;
  std::vector<std::string> callers;  // "file:line", outermost first
  int depth = 0;
  int64_t steps = 0;
  int run_time_depth = 0;   // loops and branches that are open
  int64_t effects = 0;      // the author's writes, raw reads, prints and while loops so far
  Value guard;              // in a side of a condition that is computed anyway: whether it counts
  int64_t collectives = 0;  // the tiles and exchanges between lanes so far
  std::map<Key, ir::ValueId> collective_guards;  // of the sides that have some
  std::vector<Key> merges_met;
  Objects iterated;                   // the tuples that loops are going over
  std::vector<Merge*> merges;         // that are open
  std::vector<const Frame*> calling;  // the frames that wait for the present one
  std::deque<std::map<std::string, Object>> defaults;
  Objects lists;
  std::map<Key, Object> lists_by_key;
  size_t lists_before_guard = 0, lists_before_windows = 0;
  bool lists_copied = false;
  // It stands only if to keep these variables' lists, and not copy them, is nothing new.
  std::string list_refusal;
  std::set<Key> keepable_lists;
  // A loop has taken a variable for a Python float that is none. That matters only to digits.
  bool mistook_floats = false, asked_for_digits = false;

  // For choosing layouts.
  struct Site {
    Key key;
    Layout used;
    bool released = false;  // of a pipeline's tile
  };
  // One that TMA could make.
  struct AlignedStore {
    size_t tensor;
    TiedLayout layout;
    DType dtype;
  };
  std::vector<Site> sites;
  std::vector<LayoutUse> layout_uses;
  std::vector<InvariantUse> invariant_uses;
  std::vector<OpenLoop> open_loops;  // outermost first
  std::vector<AlignedStore> aligned_stores;
  bool is_sketch = false;  // a tile may have wrong values, since its layout is about to change

  struct SharedBuffer {
    Key key;
    tile::SharedTile tile;
    bool swizzled;
    std::vector<std::pair<TiedLayout, tile::Direction>> accesses;
  };
  std::vector<TensorParameter> tensors;
  std::vector<SharedBuffer> buffers;

  // For ordering the accesses.
  std::vector<ElementUpdate> updates;
  std::map<ir::ValueId, MemoryAccess> accesses;  // by the result of their markers
  bool in_windows = false;                       // a pipeline's function is being called
  MemoryAccess::Timing timing = MemoryAccess::Timing::InOrder;  // of what it reads
  bool noting = true;                          // false while it is called for the copies themselves
  std::map<ir::ValueId, Division> divisions;   // by their results
  std::set<size_t> prefetched;                 // the tensors that it reads
  std::map<ir::ValueId, Staggered> staggered;  // by the keys of their loops or branches
  // By the index of a persistent loop over tiles: the row and column, which no two rounds share.
  std::map<ir::ValueId, std::array<ir::ValueId, 2>> tile_places;

  std::unique_ptr<tile::Pipeline> specialized;
  std::optional<tile::Writer> writer;
  bool producing = false;
  bool specialized_met = false, waves_met = false;
  Stage* stage = nullptr;

  // For the survey, and for staging.
  const bool names_threads;  // see survey.h
  bool stages_met = false, has_pipeline = false, skipped_products = false;
  std::deque<Loop> loops;
  Loop* loop = nullptr;  // the innermost loop, if it is over a range
  std::vector<LoopProduct> products;

  // For the launch.
  Signature signature;
  std::vector<Value> parameters;  // in its order
  std::vector<Value> grid;
  bool persistent = false;
  bool writes_by_pointer = false;
  std::vector<std::vector<Printed>> prints;
  Value log, log_size;
  std::set<ir::ValueId> scalar_atomics;
  std::set<ir::ValueId> shared_bounds;  // tests of an index, which are dropped if they always hold

  // For check_participation.
  std::vector<Control> controls;  // that are open
  std::set<ir::ValueId> control_keys, carried_tiles;
  std::set<ir::ValueId> team_uniform;  // results of `uniform` that are the same in all waves
  std::set<std::pair<std::string, uint32_t>> by_hand;  // the lines with sync() or a single op
  std::vector<Transfer> transfers;
  std::set<ir::ValueId> own_values;  // the author's, that differ among threads by nature

  static constexpr int64_t kWithheldOffset = INT32_MIN + 1;

 private:
  std::optional<tile::Team> team_;
  Value wave_;
  MemoryAccess unnoted_{};
  bool fenced_ = false;
  std::map<std::tuple<const Node*, bool, std::string_view>, int> occurrences_;
};

}  // namespace rocke::lang
