"""Where bagtag's time goes on one workload."""

import cProfile
import pstats
from collections import defaultdict
from pathlib import Path
from statistics import median

import bagtag
from benchmarks import contenders
from benchmarks.processes import Runner

_OURS = f"{Path(bagtag.__file__).parent}/"
_ROUNDS = 41


def profile(workload, content, sampled):
    """Print the median round's time in bagtag and the SDK. The export, on its own thread, is not seen."""
    tracing = contenders.ours(content) if sampled else contenders.ours_unsampled()
    runner, samples = Runner(tracing, workload), defaultdict(list)
    runner.warm_up()
    for _ in range(_ROUNDS):
        with cProfile.Profile() as profiler:
            runner.run(workload.runs)
        runner.flush()
        for (file, line, name), (_, calls, own, total, _) in pstats.Stats(profiler).stats.items():
            if file.startswith(_OURS) or "opentelemetry" in file or "wrapt" in file:
                where = file.removeprefix(_OURS).rpartition("site-packages/")[2]
                samples[f"{where}:{line} {name}"].append((own * 1e6, total * 1e6, calls))
    rows = [
        (*(median(column) / workload.runs for column in zip(*each, strict=True)), where)
        for where, each in samples.items()
        if len(each) > _ROUNDS / 2 and not where.startswith("cli/demo/")
    ]
    lines = [
        f"{own:8.1f}{total:14.1f}{calls:8.1f}  {where}" for own, total, calls, where in sorted(rows)[::-1]
    ]
    print(f"{'own µs':>8}{'with callees':>14}{'calls':>8}  per run, slowed by the profiler")
    print("\n".join(lines[:60]))
