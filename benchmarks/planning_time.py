"""The host's time to plan a shape that is new to the process. The status is 1 past 2 ms.

No GPU is needed. The problems are those of `python -m drawn`, and the time is the thread's own.
"""

import argparse
import importlib
import statistics
import sys
import time

from rocke import _native

LIMIT = 2e-3


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    seed = parser.parse_args().seed
    worst = 0.0
    print(f"{'ms':22} median 9 in 10    most")
    for name in ("gemm", "attention", "convolution", "rows"):
        draw = importlib.import_module(f"drawn.{name}").draw
        # Planning for another target gives the call's text, and leaves these targets' memos empty.
        earlier, calls = (
            [case.problem.plan("gfx90a").call for case in draw(each)] for each in (seed + 1, seed)
        )
        for arch in ("sm_90a", "gfx942", "gfx950"):
            # The first of a kind also builds its table and reads a ranker.
            for call in earlier[::5]:
                _native.plan_text(call, arch)
            times = []
            for call in calls:
                start = time.thread_time()
                _native.plan_text(call, arch)
                times.append(time.thread_time() - start)
            usual = statistics.quantiles(times, n=10)[-1]
            shown = (statistics.median(times), usual, max(times))
            print(f"{name:13} {arch:7}", *(f"{each * 1e3:7.2f}" for each in shown))
            worst = max(worst, *times)
    return 0 if worst < LIMIT else 1


if __name__ == "__main__":
    sys.exit(main())
