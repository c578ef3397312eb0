"""Times a sanitized fp16 GEMM in the emulator against NumPy's float32 product, both on one thread.

Fails if the emulator takes over 30 times as long at 1024³, if its time grows faster than the work,
or if the process grows by 500 MB.
"""

import os

for _library in ("OPENBLAS", "MKL", "OMP"):
    os.environ[f"{_library}_NUM_THREADS"] = "1"

import argparse  # noqa: E402
import resource  # noqa: E402
import sys  # noqa: E402
import time  # noqa: E402

import numpy as np  # noqa: E402

import rocke  # noqa: E402

MOST_RATIO, MOST_GROWTH, MOST_MEGABYTES = 30, 1.5, 500


def best_seconds(work, repeats):
    """CPU time, which other programs on the machine disturb least."""
    times = []
    for _ in range(repeats):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return min(times)


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


class Problem:
    def __init__(self, size):
        values = np.random.default_rng(0).standard_normal((2, size, size), np.float32)
        self.a, self.b = values.astype(np.float16)
        self.out = np.full((size, size), np.nan, np.float16)

    def numpy_seconds(self):
        a, b = self.a.astype(np.float32), self.b.astype(np.float32)
        return best_seconds(lambda: a @ b, 20)

    def emulator_seconds(self, device, repeats):
        def work():
            rocke.ops.gemm(self.a, self.b, out=self.out, device=device)

        self.out[:] = np.nan
        seconds = best_seconds(work, 1 + repeats)  # the first call also compiles
        expected = self.a[::37].astype(np.float32) @ self.b.astype(np.float32)
        np.testing.assert_allclose(self.out[::37], expected, rtol=2**-10, atol=1e-3)
        return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", nargs="+", default=["gfx942", "gfx950", "gfx1151", "gfx1201"])
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()

    small, large = Problem(1024), Problem(2048)
    before = peak_megabytes()
    reference = small.numpy_seconds()
    print(f"NumPy float32 1024³: {reference * 1e3:.1f} ms")
    print("target    1024³ ms   x NumPy   unsanitized ms   2048³ / (8 x 1024³)")
    passed = True
    for arch in args.arch:
        device = rocke.open_emulator(arch, threads=1)
        seconds = small.emulator_seconds(device, args.repeats)
        bare = small.emulator_seconds(rocke.open_emulator(arch, threads=1, sanitize=False), 1)
        growth = large.emulator_seconds(device, 1) / (8 * seconds)
        ratio = seconds / reference
        print(f"{arch:8} {seconds * 1e3:9.0f} {ratio:9.1f} {bare * 1e3:16.0f} {growth:21.2f}")
        passed &= ratio <= MOST_RATIO and growth <= MOST_GROWTH
    extra = peak_megabytes() - before
    print(f"peak memory beyond the tensors, with the compiler's: {extra:.0f} MB")
    return 0 if passed and extra < MOST_MEGABYTES else 1


if __name__ == "__main__":
    sys.exit(main())
