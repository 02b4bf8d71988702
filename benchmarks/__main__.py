"""`python -m benchmarks --help`"""

import argparse

from benchmarks import peers, processes, profiling
from benchmarks.workloads import WORKLOADS


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("sections", nargs="*")
    parser.add_argument("-w", "--workload", action="append", choices=WORKLOADS)
    parser.add_argument("--content", choices=["off", "on"])
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--profile", choices=WORKLOADS)
    options = parser.parse_args()
    processes.isolate()
    if options.profile:
        return profiling.profile(WORKLOADS[options.profile], options.content == "on")
    results = []
    for content in [options.content == "on"] if options.content else [False, True]:
        for name in options.workload or WORKLOADS:
            results.append(peers.compare(name, content, options.seconds))
            print(peers.detail(results[-1]), end="\n\n", flush=True)
    print(peers.summary(results))


if __name__ == "__main__":
    main()
