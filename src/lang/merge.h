// The variables that a run-time loop or branch assigns, as the values that the IR carries.
//
// A variable is carried if every path gives it the same type and shape; a Python number takes them
// from the other path. Otherwise reading it is an error that says why.
#pragma once

#include "lang/context.h"

namespace rocke::lang {

class Merge {
 public:
  // `statement` is the loop or branch. With `keeps_running`, products may run on through its end.
  Merge(Context& context, const Node& statement, bool keeps_running = false);

  // Notes the variables' present values as those of one path, and puts them in `values`.
  void leave();
  // Sets the variables from `values`.
  void enter();
  // As enter, after the last path. With `withhold`, a path was not built.
  void finish(bool withhold = false);

  std::vector<Value> values;

 private:
  struct Leaf {
    size_t site = 0;
    int width = 0;
    Firmness firmness = Firmness::Any;
    std::vector<SiteUse> sites;
  };
  struct Variable {
    std::string name;
    Key key;
    std::optional<std::variant<Form, Missing>> carried;  // in this run
    std::optional<std::variant<Form, Missing>> found;    // on the paths so far
    std::string first_seen;
    std::vector<Leaf> leaves;
  };

  std::variant<Form, Missing> unified(Variable& variable, const Object& value) const;
  void flatten(Variable& variable, const Form& form, const Object& value, size_t& leaf);
  Tile flatten_tile(Variable& variable, const Form& form, const Object& value, size_t leaf);
  Object rebuild(const Variable& variable, const Form& form, size_t& leaf, size_t& next) const;
  Object stand_in(const Form& form, bool withhold) const;

  Context& context_;
  const Node& statement_;
  bool keeps_running_;
  size_t inner_merges_;
  std::vector<Variable> variables_;
};

}  // namespace rocke::lang
