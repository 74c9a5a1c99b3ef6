"""The time that timings are read from. A simulated runtime brings its own, on which its steps are exact."""

import time


class Clock:
    real = True  # so the machine's own counters say something about what was timed

    def now_s(self) -> float:
        """Since some moment that is the same for all processes."""
        return time.perf_counter()

    def sleep(self, seconds: float) -> None:
        """No time at all, if it is negative."""
        time.sleep(max(seconds, 0.0))


REAL_TIME = Clock()
