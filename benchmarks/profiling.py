"""Where bagtag's time goes on one workload."""

import cProfile
import pstats
from pathlib import Path

import bagtag
from benchmarks import contenders
from benchmarks.processes import Runner

_OURS = str(Path(bagtag.__file__).parent)


def profile(workload, content):
    """Print the calls per run of bagtag, the SDK and the encoder. Other threads are not seen."""
    runner, runs = Runner(contenders.ours(content), workload), workload.runs
    runner.warm_up()
    with cProfile.Profile() as profiler:
        for _ in range(30):
            runner.run(runs)
    rows = [
        (own, total, calls, f"{file.rpartition('site-packages/')[2].removeprefix(_OURS + '/')}:{line} {name}")
        for (file, line, name), (_, calls, own, total, _) in pstats.Stats(profiler).stats.items()
        if file.startswith(_OURS) or "opentelemetry" in file or "wrapt" in file
    ]
    print(f"{'own µs':>8}{'with callees':>14}{'calls':>8}  per run, slowed by the profiler")
    for own, total, calls, where in sorted(rows, reverse=True)[:70]:
        print(f"{own / 30 / runs * 1e6:8.1f}{total / 30 / runs * 1e6:14.1f}{calls / 30 / runs:8.1f}  {where}")
