// The functions, methods and attributes that a program can name.
#pragma once

#include "lang/context.h"
#include "lang/interpreter.h"

namespace rocke::lang {

struct Verb {
  // "full(shape, value, dtype?)". An argument with a ? is None when left out, and one with a *
  // takes the rest. "Tile.sum(self, axis?)" is a method, and "Tile.shape" an attribute.
  std::string signature;
  std::function<Object(Context&, const Objects&)> run;
  bool in_f64 = false;  // it gives the same in f64, with more digits: see wide.h
};

using Verbs = std::vector<Verb>;

// Each is in a file of its own.
Verbs python_verbs();
Verbs math_verbs();
Verbs launch_verbs();
Verbs tile_verbs();
Verbs shape_verbs();
Verbs axis_verbs();
Verbs number_verbs();
Verbs scaled_product_verbs();
Verbs tensor_verbs();
Verbs atomic_verbs();
Verbs shared_verbs();
Verbs product_verbs();
Verbs pipeline_verbs();
Verbs print_verbs();

// By the name before the parenthesis.
const std::map<std::string, Verb, std::less<>>& all_verbs();

Object builtin(std::string_view name);
Object attribute(Context& context, const Object& object, const std::string& name);
Object call_verb(Context& context, const Verb& verb, Objects arguments, const Keywords& keywords);
// An op of the table. Attributes follow the operands or are named; `result` is its type.
Object call_op(Context& context, Opcode code, const Objects& arguments, const Keywords& keywords);

Object get_item(Context& context, const Object& object, const Object& index);
void set_item(Context& context, const Object& object, const Object& index, const Object& value);
// Of each kind of object.
Object tile_item(Context& context, const Block& block, const Objects& indices);
Object view_item(Context& context, const View& view, const Objects& indices);
void set_view_item(Context& context, const View& view, const Objects& indices, const Object& value);
Object buffer_item(Context& context, const Buffer& buffer, const Objects& indices,
                   const Object* value);

// A constant index, which counts from the end if it is negative.
size_t position_in(size_t size, const Object& index);
void refuse_step(const Slice& slice);
// A constant index or a slice with constant bounds, as its first position and its length.
std::pair<int, int> span_in(int size, const Object& index);

}  // namespace rocke::lang
