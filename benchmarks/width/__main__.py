"""Time and memory of every command and call, on Linux: python -m benchmarks.width DIRECTORY"""

import functools
import sys
from pathlib import Path

from benchmarks.caching import compute_cached
from benchmarks.width import startup
from benchmarks.width.jobs import CASES
from benchmarks.width.measurement import measure_case


def format_count(count):
    return next(f"{count // unit}{letter}" for unit, letter in ((10**6, "M"), (1_000, "k"), (1, "")) if count >= unit)


def main(directory):
    (input_path := directory / "files").mkdir(parents=True, exist_ok=True)
    print("| Job | Varied | Sizes | Seconds | Growth | Peak MB |\n|---|---|---|--:|--:|--:|")
    for case in CASES:
        path = directory / f"{case.job.__name__}-{case.dimension}.json"
        seconds, peaks = zip(*compute_cached(path, functools.partial(measure_case, case, input_path)), strict=True)
        times = ", ".join(f"{value:.2g}" if value < 10 else f"{value:.0f}" for value in seconds)
        cells = (
            case.name,
            case.dimension,
            ", ".join(map(format_count, case.sizes)),
            times,
            f"{seconds[2] / seconds[1]:.1f}×",
        )
        print("|", " | ".join([*cells, ", ".join(f"{peak:.0f}" for peak in peaks)]), "|", flush=True)

    print("\n| Command | First run, seconds | Later runs | Against the first row |\n|---|--:|--:|--:|")
    startup_times = compute_cached(directory / "start-up.json", startup.measure_startup)
    (_, baseline_seconds), *_ = startup_times.values()
    for name, (first, later) in startup_times.items():
        print(f"| {name} | {first:.1f} | {later:.2f} | {later / baseline_seconds:.2f}× |")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
