// Where the results of loads go. Compilers read more than the source says in two ways, and neither
// is a fault.
#pragma once

#include <cstdint>
#include <vector>

namespace rocke::emu {

struct Op;
struct Program;

// A scalar load of three dwords is rounded up to four, and so on. This gives an instruction's
// bytes, less the last dwords of such a load if nothing reads them.
uint8_t used_bytes(const Program& program, const Op& op);

// A loop of compare-and-swap starts from a guess, which LLVM and most authors read with a plain
// load. This gives the loads of global memory whose results may be what a swap compares with.
std::vector<uint32_t> loads_of_guesses(const Program& program);

}  // namespace rocke::emu
