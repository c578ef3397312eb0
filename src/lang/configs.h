// The configurations of @rk.kernel(configs=...): which apply to a call, and how its tuning results
// are filed. A constant that the configurations set is called tuned.
#pragma once

#include <functional>

#include "lang/program.h"

namespace rocke::lang {

bool is_tuned(const Program& program, const std::string& name);

// The program's configurations with the tuned constants of `fixed` in place of their own, each
// once. Those that had these values anyway come first. A program with none has one that is empty.
std::vector<Arguments> configs_under(const Program& program, const Arguments& fixed);

// Tries the configurations in order until `attempt` accepts one, and gives the reason for each that
// it refused before. If it refuses all, the first one's error is thrown.
std::vector<std::string> refusals_before_first(
    const std::vector<Arguments>& configs, const std::function<void(const Arguments&)>& attempt);

// `arguments`, and the tuned constants that they leave out from the first configuration that builds
// on the target.
Arguments configured(const Program& program, const Target& target, const Arguments& arguments);

// The constants that a call of the program's op names.
Arguments constants_of(const Program& program, const Call& call);

// The call as text, with a digest of the program after its name: "add@3f2a... x=f32[64] EXACT=1".
// Run-time scalars are left out, and constants that are not tuned are all there. The digest covers
// the code, the parameters and the configurations, but no file name or line.
std::string tuning_key(const Program& program, const Call& call);

}  // namespace rocke::lang
