// Written by tools/fit_gpu_model.py.
#include "emulator/timing/cards.h"

namespace rocke::emu {

const Calibration kFitted = {
    .launch_seconds = 7.559e-07,
    .code_bytes_a_second = 3.606e+09,
    .miss_seconds = 3.183e-07,
    .queue_seconds = 2.158e-07,
    .exposed_writes = 0.3019,
    .power_exponent = 2.582,
    .traffic_at_power_limit = 0.754,
    .mi300x_flops_16 = 2.228e+14,
    .mi300x_flops_8 = 8.674e+14,
    .mi355x_flops_16 = 1.015e+15,
    .mi355x_flops_8 = 1.837e+15,
    .mi355x_flops_4 = 3.373e+15,
    .mi300x_atomics = 1.431e+12,
    .mi355x_atomics = 1.65e+12,
    .mi308x_flops_8 = 1.582e+14,
    .mi308x_integer_ops = 2.11e+14,
};

}  // namespace rocke::emu
