// The variables that a run-time loop or branch assigns, as the values that the IR carries.
//
// A variable is carried if every path gives it the same type and shape; a Python number takes them
// from the other path. Otherwise reading it is an error that says why. An item of an older
// list that is assigned there counts as a variable.
#pragma once

#include "lang/lists.h"

namespace rocke::lang {

class Merge {
 public:
  // `statement` is the loop or branch. With `keeps_running`, products may run on through its end.
  Merge(Context& context, const Node& statement, bool keeps_running = false);
  ~Merge();
  Merge(const Merge&) = delete;
  Merge& operator=(const Merge&) = delete;

  // The number of lists that there were at its start.
  size_t lists_before() const { return lists_before_; }
  // This item of one of those is about to be assigned.
  void carry_item(const Object& list, size_t position);
  // Gives the items the values that they had at its start, for another side of a branch.
  void restore_items();

  // Notes the variables' present values as those of one path, and puts them in `values`.
  void leave();
  // Sets the variables from `values`.
  void enter();
  // As enter, after the last path. With `withhold`, a path was not built.
  void finish(bool withhold = false);

  std::vector<Value> values;

 private:
  // A tile among a variable's values.
  struct Leaf {
    size_t site = 0;
    CarriedChunks chunks, given;  // as it is carried, and as the paths have it
    LayoutPriority priority = LayoutPriority::Any;
    std::optional<Layout> foreseen;  // that a product or the like is about to make it take
  };
  struct Variable {
    std::string name;
    Key key;
    std::optional<std::variant<Form, Missing>> carried;  // in this run
    std::optional<std::variant<Form, Missing>> found;    // on the paths so far
    std::string first_seen;
    std::vector<Leaf> leaves;
    Object list;  // whose item it is, if it is no name
    size_t position = 0;
    Object entered, left;            // at the start and the end of the last path
    Object initial;                  // at the start
    std::vector<ListState*> held;    // the list that it holds on each path so far, or null
    std::vector<ListState*> copies;  // that the body of a loop starts with
    std::set<size_t> origins;        // of all lists in it
  };

  Variable& add(const std::string& name);
  Variable& add_item(const Object& list, size_t position);
  Object& place_of(const Variable& variable) const;
  bool is_kept(const Variable& variable) const;
  void note_lists();
  Object with_lists(Variable& variable, const Form& form, const Object& value);
  bool is_wide(const Variable& variable, const Form& form) const;
  Object with_digits(const Variable& variable, const Form& form, const Object& carried) const;

  std::variant<Form, Missing> unified(Variable& variable, const Object& value) const;
  std::optional<std::variant<Form, Missing>> guessed(const Variable& variable) const;
  void follow_moves();
  void flatten(Variable& variable, const Form& form, const Object& value, size_t& leaf);
  Tile flatten_tile(Variable& variable, const Form& form, const Object& value, size_t leaf);
  Block rebuild_tile(const Leaf& leaf, const Form& form, size_t& next) const;
  Object rebuild(const Variable& variable, const Form& whole, size_t& next) const;
  Object stand_in(const Form& whole, bool withhold) const;

  Context& context_;
  const Node& statement_;
  bool keeps_running_;
  Key key_;
  size_t inner_merges_, lists_before_;
  int64_t first_step_;
  int paths_ = 0;
  std::map<std::string, bool> assigned_otherwise_;  // by the second side of a branch
  bool lists_apart_ = true;                         // no path has had one list in two places
  std::vector<Variable> variables_;
};

}  // namespace rocke::lang
