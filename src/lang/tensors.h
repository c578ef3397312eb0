// What the verbs on tiles of a tensor share with those on its single elements.
#pragma once

#include <span>

#include "lang/context.h"

namespace rocke::lang {

const TensorForm& form_of(const Context& context, const View& view);
// The letter of TensorForm::axes.
char kind_of(const Context& context, const View& view, size_t axis);
View transposed(View view);
// An origin, as an i32.
Dynamic to_coordinate(Context& context, const Object& given);
bool any_tile(const Objects& objects);

// A negative constant counts from the end.
Object from_start(Context& context, const Object& index, Dynamic extent);
Value is_inside(Value index, Value extent);
// The coordinates in the whole tensor of the view's element `at`.
std::vector<ir::ValueId> point_in(Context& context, const View& view, std::span<const Value> at);

// The values that say where the view, or the piece, starts.
std::vector<ir::ValueId> place_of(const View& view);
std::vector<ir::ValueId> place_of(const Piece& piece);

Value from_memory(Value stored, DType dtype);
// The value as the tensor holds it. Notes that the tensor is written.
Object for_memory(Context& context, const View& view, const Object& value);

// In elements.cpp. An index is one integer or a tile of them; `stored` is from for_memory.
Object read_elements(Context& context, const View& view, const Objects& indices);
void write_elements(Context& context, const View& view, const Objects& indices,
                    const Object& stored);

// Where the condition fails, the piece is outside its tensor.
Piece only_if(Piece piece, Value condition);
// Notes an access to the piece, of which each thread moves the elements that `layout` gives it.
MemoryAccess& note_tile(Context& context, AccessKind kind, const Source& source,
                        const Layout& layout);

}  // namespace rocke::lang
