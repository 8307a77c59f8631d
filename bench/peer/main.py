"""The PyTorch peer of bench/run.mts. Takes a device, then answers each line of JSON on stdin with one on stdout.

{"compile": [spec, ...]}      builds those workloads, runs their compiled variants once, and lists those that failed
{"measure": spec, "pace": p}  times every variant of one workload; with "eagerOnly", calls of those not compiled
"""

import gc
import json
import os
import sys

import torch

import workloads
from calls import call
from steps import step
from timing import peak_bytes, time_calls, time_replays

WORKLOADS = {
    "adam": workloads.adam,
    "focal": workloads.focal,
    "batchNorm": workloads.batch_norm,
    "copy": workloads.copy,
    "upload": workloads.upload,
    "example": workloads.example,
    "call": call,
    "step": step,
}


def is_compiled(variant):
    return variant.startswith("compile")


def describe(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


class Peer:
    def __init__(self, device):
        self.on_gpu = device != "cpu"
        self.device = device
        self.prepared = {}
        if self.on_gpu:
            torch.cuda.set_device(device)
            # The default stream cannot be captured, and autograd wants one stream for warm-up and capture.
            torch.cuda.set_stream(torch.cuda.Stream())
        # Saves every backward call a hand-over to another thread.
        torch.autograd.set_multithreading_enabled(False)
        torch.manual_seed(0)
        # warpstep's float32 convolutions do not round their inputs to TF32 either.
        torch.backends.cudnn.allow_tf32 = False

    def build(self, spec):
        return WORKLOADS[spec["op"]](spec, self.device)

    def compile(self, specs):
        failures = []
        for spec in specs:
            try:
                variants = self.prepared[json.dumps(spec)] = self.build(spec)
            except Exception as error:
                failures.append({"name": spec["op"], "error": describe(error)})
                continue
            for name in filter(is_compiled, list(variants)):
                try:
                    variants[name]()
                except Exception as error:
                    variants[name] = describe(error)
                    failures.append({"name": name, "error": variants[name]})
        return failures

    def measure(self, spec, pace, eager_only):
        variants = self.prepared.pop(json.dumps(spec), None) or self.build(spec)
        if eager_only:
            variants = {name: run for name, run in variants.items() if not is_compiled(name)}
        results = {name: {"name": name} for name in variants}
        # Replays come last, since a failed capture can spoil whatever follows it.
        measurements = [lambda run: {"calledUs": time_calls(run, pace, self.on_gpu)}]
        if self.on_gpu and not eager_only:
            measurements.append(peak_bytes)
            if spec["op"] != "upload":
                measurements.append(lambda run: {"replayedUs": time_replays(run, pace)})
        for measurement in measurements:
            for name, run in variants.items():
                if isinstance(run, str):
                    results[name]["error"] = run
                elif "error" not in results[name]:
                    try:
                        results[name].update(measurement(run))
                    except Exception as error:
                        results[name]["error"] = describe(error)
        return list(results.values())

    def answer(self, request):
        reply = {"version": torch.__version__, "variants": []}
        try:
            if "compile" in request:
                reply["variants"] = self.compile(request["compile"])
            else:
                reply["variants"] = self.measure(request["measure"], request["pace"], request["eagerOnly"])
        except Exception as error:
            reply["error"] = describe(error)
        return reply

    def become_idle(self):
        gc.collect()
        if self.on_gpu:
            torch.cuda.synchronize()
            torch.cuda.empty_cache()


def main():
    # Whatever a library prints goes to stderr, and so stays out of the answers.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    peer = Peer(sys.argv[1])
    for line in sys.stdin:
        request = json.loads(line)
        reply = peer.answer(request)
        try:
            # A collection takes longer than a case of the sweep, which has no other worker to make room for.
            if not request.get("eagerOnly"):
                peer.become_idle()
        finally:
            print(json.dumps(reply), file=answers, flush=True)


if __name__ == "__main__":
    main()
