// Runs a program's statements and expressions, which builds the kernel.
#pragma once

#include "lang/context.h"

namespace rocke::lang {

using Keywords = std::vector<std::pair<std::string, Object>>;

void execute(Context& context, const Node& statement);
Object evaluate(Context& context, const Node& expression);
void assign(Context& context, const Node& target, const Object& value);
Object call(Context& context, const Object& function, Objects arguments,
            const Keywords& keywords = {});

// The items of a tuple, or of a range that is known while building.
Objects items_of(const Object& sequence);

// In control.cpp. Each decides while building what it can, and leaves the rest to run time.
void execute_if(Context& context, const Node& statement);
void execute_for(Context& context, const Node& statement);
void execute_while(Context& context, const Node& statement);

}  // namespace rocke::lang
