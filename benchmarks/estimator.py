"""The estimator's time beside the measured one, on problems of every family.

Each call is timed alone, on caches that hold none of its data, as in `rocke bench`. The
status is 1 if the median error is 15% or more.
"""

import argparse
import statistics
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from drawn.tensors import tensors_for
from drawn_problems import draw

import rocke
from rocke import timing

TARGET, ROUNDS, AT_ONCE = 0.15, 5, 48


def prepared(problem: Any, device: Any) -> tuple[timing.Call, float]:
    """A call that has been compiled, and its estimated seconds."""
    call = partial(problem.run, tensors_for(problem, device.arch), device)
    call()
    return call, rocke.ops.explain(call).candidates[0].cost


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=2)
    parser.add_argument("--count", type=int, default=400)
    parser.add_argument("--each", action="store_true", help="also print every problem")
    options = parser.parse_args()
    device = rocke.device("cuda:0")
    print(f"measured on {device.product}")
    problems = draw(options.seed, options.count, device.arch)
    errors: dict[str, list[float]] = defaultdict(list)
    for first in range(0, len(problems), AT_ONCE):
        some = problems[first : first + AT_ONCE]
        with ThreadPoolExecutor() as pool:
            ready = list(pool.map(partial(prepared, device=device), some))
        for problem, (call, estimated) in zip(some, ready):
            measured = statistics.median(timing.seconds(device, call) for _ in range(ROUNDS))
            errors[problem.op].append(abs(estimated / measured - 1))
            if options.each:
                print(f"{estimated * 1e6:8.1f} us {measured * 1e6:8.1f} us {problem.op} {problem}")
    every = [error for some in errors.values() for error in some]
    print(f"{'':20} problems  median  9 in 10")
    for op, own in [*sorted(errors.items()), ("all", every)]:
        most = sorted(own)[len(own) * 9 // 10]
        print(f"{op:20} {len(own):8} {statistics.median(own):7.1%} {most:8.1%}")
    return 0 if statistics.median(every) < TARGET else 1


if __name__ == "__main__":
    sys.exit(main())
