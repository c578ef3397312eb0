"""A missing barrier, which a GPU may hide for months and the sanitizer finds at once."""

import numpy as np

import rocke
import rocke.lang as rk


@rk.kernel
def reverse(x: rk.Tensor1, out: rk.Tensor1, BARRIER: rk.Const[bool]) -> None:
    # Tiles get their barriers placed for them. Single elements, as here, do not.
    count, thread = rk.thread_count(), rk.thread_id()
    staged = rk.shared(count, x.dtype)
    staged[thread] = x[thread]
    if BARRIER:
        rk.sync()
    out[thread] = staged[count - 1 - thread]


if __name__ == "__main__":
    x, out = np.arange(256, dtype=np.float32), np.empty(256, np.float32)
    try:
        reverse(x, out, BARRIER=False, device="emu:gfx942")
    except rocke.KernelFault as fault:
        assert fault.kind == "race"
        print(f"The sanitizer names both sides, with their lines:\n{fault}\n")
    else:
        raise AssertionError("the race was not found")

    reverse(x, out, BARRIER=True, device="emu:gfx942")
    np.testing.assert_array_equal(out, x[::-1])
    print("With the barrier it is right.")
