"""Shuffled, interleaved rounds, and paired medians with their intervals."""

import random
from collections.abc import Callable
from statistics import median, quantiles
from time import monotonic
from typing import NamedTuple

Times = dict[int, float]
"""By the number of the round."""

FEWEST_ROUNDS = 5


class Estimate(NamedTuple):
    """A figure and its 95% interval."""

    value: float
    low: float
    high: float

    def __format__(self, spec):
        return f"{self.value:{spec}} ±{(self.high - self.low) / 2:{spec}}"


def interleave(timers: dict[object, Callable[[], float]], seconds: float, *, rest_slow=False):
    """The `Times` of each timer, from as many rounds as fit in `seconds`.

    With `rest_slow`, one that takes three times as long as the quickest joins every eighth round. So large
    a gap needs few rounds, and the time goes to the close comparisons.
    """
    times = {name: {} for name in timers}
    shuffler, deadline, number, slow = random.Random(0), monotonic() + seconds, 0, set()
    while number < FEWEST_ROUNDS or monotonic() < deadline:
        for name in shuffler.sample(list(timers), len(timers)):
            if name not in slow or number % 8 == 0:
                times[name][number] = timers[name]()
        number += 1
        if rest_slow and number == FEWEST_ROUNDS:
            medians = {name: median(each.values()) for name, each in times.items()}
            slow = {name for name in timers if medians[name] > 3 * min(medians.values())}
    return times


def minus(times: Times, baseline: Times) -> Times:
    return {number: time - baseline[number] for number, time in times.items()}


def plus(times: Times, constant: float) -> Times:
    return {number: time + constant for number, time in times.items()}


def typical(timer: Callable[[], float], seconds: float) -> float:
    """The median of as many calls as fit in `seconds`, and at least one."""
    deadline, results = monotonic() + seconds, [timer()]
    while monotonic() < deadline:
        results.append(timer())
    return median(results)


def estimate(*series: Times, of: Callable[..., float] = lambda value: value) -> Estimate:
    """`of` applied to the median of each series. The interval comes from resampling whole rounds."""
    numbers, chooser = sorted(set().union(*series)), random.Random(0)

    def figure(chosen):
        return of(*(median([each[n] for n in chosen if n in each] or each.values()) for each in series))

    cuts = quantiles((figure(chooser.choices(numbers, k=len(numbers))) for _ in range(400)), n=40)
    return Estimate(figure(numbers), cuts[0], cuts[-1])
