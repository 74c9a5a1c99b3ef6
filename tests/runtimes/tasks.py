"""Tasks for workers that misbehave."""

import os
import signal
import sys
import time


def abort():
    yield os.getpid()
    print("GGML_ASSERT(rows > 0) failed", file=sys.stderr, flush=True)
    os.abort()


def meet_an_unknown_instruction():
    yield os.getpid()
    signal.raise_signal(signal.SIGILL)


def hang():
    yield os.getpid()
    time.sleep(600)
