// Written by tools/fit_gpu_model.py.
#include "emulator/timing/cards.h"

namespace rocke::emu {

const Calibration kFitted = {
    .launch_seconds = 6.538e-07,
    .code_bytes_a_second = 3.584e+09,
    .miss_seconds = 3.065e-07,
    .queue_seconds = 2.42e-07,
    .exposed_writes = 0.3236,
    .power_exponent = 2.534,
    .traffic_at_power_limit = 0.7363,
    .mi300x_flops_16 = 2.565e+14,
    .mi300x_flops_8 = 9.138e+14,
    .mi355x_flops_16 = 1.031e+15,
    .mi355x_flops_8 = 1.81e+15,
    .mi355x_flops_4 = 3.463e+15,
    .mi300x_atomics = 1.539e+12,
    .mi355x_atomics = 1.666e+12,
    .mi308x_flops_8 = 3.3e14,
    .mi308x_integer_ops = 4.6e14,
};

}  // namespace rocke::emu
