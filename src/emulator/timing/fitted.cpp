// Written by tools/fit_gpu_model.py.
#include "emulator/timing/cards.h"

namespace rocke::emu {

const Calibration kFitted = {
    .launch_seconds = 7.661e-07,
    .code_bytes_a_second = 3.649e+09,
    .miss_seconds = 3.158e-07,
    .queue_seconds = 2.247e-07,
    .exposed_writes = 0.2909,
    .power_exponent = 2.564,
    .traffic_at_power_limit = 0.7545,
    .mi300x_flops_16 = 2.252e+14,
    .mi300x_flops_8 = 8.731e+14,
    .mi355x_flops_16 = 1.026e+15,
    .mi355x_flops_8 = 1.828e+15,
    .mi355x_flops_4 = 3.384e+15,
    .mi300x_atomics = 1.441e+12,
    .mi355x_atomics = 1.662e+12,
    .mi308x_flops_8 = 1.588e+14,
    .mi308x_integer_ops = 2.112e+14,
};

}  // namespace rocke::emu
