// Lists, which every name that holds one sees change, as in Python.
//
// An item that a run-time loop or branch assigns is carried like a variable: see merge.h. A
// variable that such control flow may set to one list or another gets a copy. Then a change to the
// copy would be lost to a name that holds the original, and the other way round, so it is refused.
#pragma once

#include "lang/context.h"

namespace rocke::lang {

struct ListState {
  Key key;              // of its making
  size_t serial;        // in Context::lists
  bool outer = false;   // it is from outside the kernel
  int64_t changed = 0;  // the step of its last change
  // The serials of the lists that it may be at run time, its own among them.
  std::set<size_t> origins;
  // Copies with the same number, other than 0, are known to be different lists.
  int64_t apart = 0;
};

Object make_list(Context& context, Objects items, std::optional<Key> key = {});
// A list if `model` is one, and else a tuple.
Object sequence_like(Context& context, const Object& model, Objects items);
// Null if it is no list.
ListState* list_state(const Object& object);

void set_list_item(Context& context, const Object& list, size_t position, const Object& value);
// Replaces all its items.
void set_list_items(Context& context, const Object& list, Objects items);

// The lists in the objects, at any depth. One that is there twice is listed twice.
std::vector<ListState*> lists_in(const Objects& objects);
bool may_be_one(const ListState& a, const ListState& b);
// Notes a refusal if a name holds another list that `list` may be at run time. The `dead` names of
// the present function do not count.
void check_no_alias(Context& context, const ListState& list,
                    const std::set<std::string>& dead = {});

}  // namespace rocke::lang
