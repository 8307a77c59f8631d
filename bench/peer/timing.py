"""Times PyTorch the way bench/harness/timing.mts times warpstep. Figures are microseconds per call."""

import itertools
import math
import statistics
import time

import torch

FEWEST_BATCHES = 3


class HostEvent:
    """Stands in for a CUDA event on the CPU, where every op finishes before it returns."""

    def __init__(self):
        self.seconds = time.perf_counter()

    def synchronize(self):
        pass

    def elapsed_time(self, end):
        return (end.seconds - self.seconds) * 1000


def record(on_gpu):
    if not on_gpu:
        return HostEvent()
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def time_batches(run, calls, batches, on_gpu):
    marks = [record(on_gpu)]
    for _ in range(batches):
        for _ in range(calls):
            run()
        marks.append(record(on_gpu))
    marks[-1].synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in itertools.pairwise(marks)) * 1000 / calls


def time_calls(run, pace, on_gpu):
    # The first call may load kernels or build optimizer state, so the warm-up starts after it.
    estimate = time_batches(run, 1, 1, on_gpu)
    deadline = time.perf_counter() + pace["warmUpMs"] / 1000
    calls = 1
    while time.perf_counter() < deadline:
        estimate = time_batches(run, calls, 1, on_gpu)
        calls *= 2
    calls_per_batch = pace["batchMs"] * 1000 / max(estimate, 1)
    batches = max(FEWEST_BATCHES, math.ceil(pace["batches"] * min(1, calls_per_batch)))
    return time_batches(run, max(1, math.ceil(calls_per_batch)), batches, on_gpu)


def time_replays(run, pace):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        run()
    return time_calls(graph.replay, pace, on_gpu=True)


def peak_bytes(run):
    """The most that is held during one call, with and without its inputs and state."""
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    peak = torch.cuda.max_memory_allocated()
    return {"peakBytes": peak, "extraBytes": peak - before}
