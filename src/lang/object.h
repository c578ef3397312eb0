// What an expression of a kernel's program gives. A Python number, string, tuple or type is known
// while the kernel is built: bool, int64_t, double, std::string, Tuple, ir::Type, tile::Layout.
#pragma once

#include <any>
#include <functional>
#include <map>
#include <memory>

#include "lang/program.h"
#include "lang/tied_layout.h"
#include "tile/view.h"

namespace rocke::lang {

using ir::Opcode;
using ir::Value;
using tile::Shape;
using tile::Tile;

// Only a list changes once it is made. With nothing in it, it is None.
class Object {
 public:
  Object() = default;
  template <class T>
  Object(T held)
      : held_(std::make_shared<const std::any>(std::move(held))) {
  }  // NOLINT(google-explicit-constructor)
  Object(int number) : Object(int64_t{number}) {}  // NOLINT(google-explicit-constructor)

  template <class T>
  const T* as() const {
    return std::any_cast<T>(held_.get());
  }
  bool is_none() const { return !held_; }

  // See wide.h.
  struct Wide;
  const Wide* wide() const { return wide_.get(); }
  Object with(std::shared_ptr<const Wide> wide) const {
    Object copy = *this;
    copy.wide_ = std::move(wide);
    return copy;
  }

  // Of an unsigned tensor's dtype, which is the wider type that its elements are loaded as.
  std::optional<DType> stored_as;

 private:
  std::shared_ptr<const std::any> held_;
  std::shared_ptr<const Wide> wide_;
};

using Objects = std::vector<Object>;

struct ListState;

// Or a list: see lists.h.
struct Tuple {
  explicit Tuple(Objects parts);
  mutable Objects items;
  size_t weight = 1;  // its items at all depths, when it was made
  int depth = 1;
  std::shared_ptr<ListState> list;
  // Of zip(), enumerate() or reversed(): item i as it is now, since a loop may change their lists.
  std::function<Object(size_t)> present;
  int follows = 0;  // how many such it is made of, one inside the other

  Object item(size_t i) const { return present ? present(i) : items[i]; }
};

// Refuses one whose lists have grown past the limits of a tuple, or hold themselves.
void check_size(const Object& object);

// An access is at most 16 elements wide, but its index may first be divided, as for packed weights.
inline constexpr int kMostMultiple = 128;

// A value of each thread at run time, and what is known of an integer.
struct Dynamic {
  Value value;
  int multiple = 1;      // a power of two that divides it
  bool natural = false;  // it is not negative, even if read as signed
  bool is_unsigned = false;
};

// Where two tiles meet, the result is tied to the one with the higher priority. A tile that is
// Fixed comes of a product, a reduction, a scan or the author's layout.
enum class LayoutPriority : uint8_t { Any, Loaded, Fixed };

// How a tile's rows and columns stand for its axes. A tile of one axis is a single row. One of
// three has its planes one below the other: 2x3x4 is 6 rows of 4.
struct Rank {
  // NOLINTBEGIN(google-explicit-constructor)
  Rank(int count = 0, int outer = 1) : axes(count), planes(outer) {}
  operator int() const { return axes; }
  // NOLINTEND(google-explicit-constructor)
  bool operator==(const Rank&) const = default;
  bool operator==(int count) const { return axes == count; }

  int axes, planes;
};

// A tile's extent along each of the author's axes.
using Lengths = std::vector<int>;

// A tile as the author sees it.
struct Block {
  Shape shape;
  Rank rank;
  DType dtype;  // may be unsigned, which the values that hold it cannot say
  Tile held;    // in registers,
  std::function<Tile(const TiedLayout&)> make;  // or else made afresh in any layout
  int cost = 1;                                 // of make, in steps
  LayoutPriority priority = LayoutPriority::Fixed;
  LayoutTie tie;         // of `held`, or of the reader of a pipeline's window
  bool running = false;  // asynchronous products still write it
  // Of a pipeline's stream: where it is, or under ping-pong, which stream it is.
  std::optional<tile::SharedTile> staged;
  int phased = -1;
  // Of a row or column of integers that count up by one: the first of them.
  std::optional<Dynamic> first;
  // Of one that is made of tiles in registers: the layout in which no element changes its thread.
  std::optional<TiedLayout> cheapest;
  // See formulas.h. A formula's `make` needs no other tile: only numbers, indices and tensors.
  bool is_formula = false;
  std::shared_ptr<const Block> formula;
};

inline TiedLayout layout_of(const Block& held) { return {held.held.layout(), held.tie}; }

Lengths lengths_of(Shape shape, Rank rank);
inline Lengths lengths_of(const Block& block) { return lengths_of(block.shape, block.rank); }
// The reverse. It refuses more axes or elements than a tile can have.
std::pair<Shape, Rank> as_matrix(const Lengths& lengths);

// The type of the IR that holds it.
DType signless(DType dtype);
// The bits of a run-time value or tile as `dtype`, from which its type differs at most in sign.
Object with_sign(const Object& object, DType dtype);
// The `dtype` of a tensor of these elements.
Object tensor_dtype(DType stored);

// A tensor, or part of one, with where it lies in the whole for the checks of order.
struct View {
  struct Axis {
    int index;     // in the tensor
    int multiple;  // a power of two that divides its extent
  };
  size_t tensor;  // in Context::tensors
  // Of its form, only the width holds. A tile gets the rest from the two axes that it spans.
  tile::TensorView memory;
  std::vector<Axis> axes;
  Value exists;  // false if an index was out of range; nothing if none can have been
  std::map<int, Value> indices;  // of the axes that are gone
  bool sliced = false;
  std::map<int, Value> corner;  // by the tensor's axis: where the view starts, if not at 0

  Dynamic extent(size_t axis) const { return {memory.extents[axis], axes[axis].multiple, true}; }
};

// A tile's worth of a view.
struct Piece {
  View view;
  std::array<Dynamic, 2> origin;
  Shape shape;
};

// The author's own LDS.
struct Buffer {
  size_t index;  // in Context::buffers
  int rank;
};

struct Frame;
struct Closure {
  const Node* code;
  const std::string* file;
  const Frame* outer;
  size_t defaults = 0;  // in Context::defaults, from 1, if they were computed where it was defined
};

struct Verb;
struct Callable {
  const Verb* verb;
  Objects first;  // the object whose method it is
};

struct RawOp {
  Opcode code;
};

// `target` and `op`.
struct Namespace {
  std::string name;
};

struct Slice {
  Object first, end, step;
};

struct Range {
  Object first, end, step;
  bool reversed = false;

  bool is_constant() const {
    return !first.as<Dynamic>() && !end.as<Dynamic>() && !step.as<Dynamic>();
  }
};

// What a `for` runs at run time. `run` calls the body at most once, while it builds the loop.
struct Iteration {
  using Body = std::function<void(const Object& item)>;
  std::function<void(const ir::Carried&, const Body&)> run;
  bool repeats = true;
  bool is_pipeline = false;
};

// A variable that cannot be read, and why.
struct Missing {
  std::string why;
};

struct Frame {
  std::map<std::string, Object> variables;
  const Frame* outer = nullptr;
  const std::string* file = nullptr;
};

// Of Python's, and so known while building.
inline bool is_number(const Object& x) { return x.as<int64_t>() || x.as<double>() || x.as<bool>(); }
inline bool is_run_time(const Object& x) { return x.as<Dynamic>() || x.as<Block>(); }

// For messages: "the integer 3", "a 64x64 tile of f32".
std::string describe(const Object& object);
// As Python would print it, if it is known while building.
std::optional<std::string> constant_text(const Object& object);

[[noreturn]] void wrong_kind(std::string_view what, std::string_view wanted, const Object& given);

// Each takes what is known while building, or refuses in terms of `what`.
int64_t to_integer(const Object& object, std::string_view what);
int to_count(const Object& object, std::string_view what, int low, int high);
bool to_flag(const Object& object, std::string_view what);
const std::string& to_text(const Object& object, std::string_view what);
// It may be unsigned.
ir::Type to_type(const Object& object, std::string_view what);
DType to_dtype(const Object& object, std::string_view what);
const Block& to_block(const Object& object, std::string_view what);
// A tuple's items, or else the one object.
Objects to_list(const Object& object);
// One or two extents, as a shape and its rank.
std::pair<Shape, int> to_shape(const Object& object);
// One to three.
Lengths to_lengths(const Object& object);

// Its truth, if that is known while building.
std::optional<bool> constant_truth(const Object& object);

}  // namespace rocke::lang
