"""Measure what bagtag costs. With no arguments, every section runs, in about half an hour."""

import argparse
from functools import partial

from benchmarks import calls, chart, features, lookup, peers, processes, profiling, report, targets
from benchmarks.workloads import WORKLOADS

SECTIONS = ("peers", "frameworks", "options", "chunks", "growth", "start-up", "queues", "calls", "lookup")


def parse(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("sections", nargs="*", metavar="SECTION", help=f"any of: {', '.join(SECTIONS)}")
    add("-w", "--workload", action="append", choices=WORKLOADS, help="compare with the peers on this one")
    add("--content", choices=["off", "on"], help="compare or profile with content only off, or only on")
    add("--seconds", type=float, default=16, help="for each comparison; the other sections scale with it")
    add("--quick", action="store_true", help="few rounds and a small store: rough figures")
    add("--profile", choices=WORKLOADS, help="print where bagtag's time goes on this workload")
    add("--unsampled", action="store_true", help="profile runs that are not sampled")
    add("--write", action="store_true", help="put the results in docs/performance.md")
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.sections if name not in SECTIONS]:
        parser.error(f"there is no section {unknown[0]!r}; choose from {', '.join(SECTIONS)}")
    narrowed = options.workload or options.content
    if options.write and (narrowed or options.quick or options.profile):
        parser.error("--write needs whole sections: leave out --workload, --content, --quick and --profile")
    options.sections = options.sections or (["peers"] if narrowed else SECTIONS)
    return options


def _compare(options, seconds):
    results = []
    for content in [options.content == "on"] if options.content else [False, True]:
        for name in options.workload or WORKLOADS:
            results.append(peers.compare(name, content, seconds))
            print(peers.detail(results[-1]), end="\n\n", flush=True)
    if options.write:
        report.CHART.write_text(chart.draw(results), "utf-8")
    return peers.summary(results)


def main():
    options = parse()
    processes.isolate()
    if options.profile:
        profiling.profile(WORKLOADS[options.profile], options.content == "on", not options.unsampled)
        return
    seconds = 1 if options.quick else options.seconds
    texts = {"conditions": report.conditions()}
    measures = {
        "peers": partial(_compare, options, seconds),
        "frameworks": partial(features.frameworks, seconds),
        "options": partial(features.options, seconds),
        "chunks": partial(targets.chunks, seconds),
        "growth": partial(targets.growth, seconds),
        "start-up": partial(targets.start_up, seconds),
        "queues": partial(features.queues, seconds),
        "calls": partial(calls.calls, seconds),
        "lookup": partial(lookup.lookup, 20_000 if options.quick else 1_000_000),
    }
    print(texts["conditions"], end="\n\n", flush=True)
    for name in options.sections:
        texts[name] = measures[name]()
        print(texts[name], end="\n\n", flush=True)
        if options.write:
            report.write(texts)


if __name__ == "__main__":
    main()
