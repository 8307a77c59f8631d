"""The PyTorch peer of bench/run.mts. Takes a device, then answers each line of JSON on stdin with one on stdout.

{"compile": [spec, ...]}      builds those workloads and runs their compiled variants once
{"measure": spec, "pace": p}  times every variant of one workload
"""

import gc
import json
import os
import sys

# Workers already fill the cores, and a pool of compiler processes would disturb the timings after them.
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")

import torch

from timing import peak_extra_bytes, time_calls, time_replays
from workloads import WORKLOADS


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

    def build(self, spec):
        return WORKLOADS[spec["op"]](spec, self.device)

    def compile(self, specs):
        for spec in specs:
            try:
                variants = self.prepared[json.dumps(spec)] = self.build(spec)
            except Exception:
                continue  # measure() builds it again, and reports why that fails.
            for name in [name for name in variants if name.startswith("compile")]:
                try:
                    variants[name]()
                except Exception as error:
                    variants[name] = describe(error)
        return []

    def measure(self, spec, pace):
        variants = self.prepared.pop(json.dumps(spec), None) or self.build(spec)
        results = {name: {"name": name} for name in variants}
        # Replays come last, since a failed capture can spoil whatever follows it.
        steps = [("calledUs", lambda run: time_calls(run, pace, self.on_gpu))]
        if self.on_gpu:
            steps.append(("extraBytes", peak_extra_bytes))
            if spec["op"] != "upload":
                steps.append(("replayedUs", lambda run: time_replays(run, pace)))
        for key, step in steps:
            for name, run in variants.items():
                if isinstance(run, str):
                    results[name]["error"] = run
                elif "error" not in results[name]:
                    try:
                        results[name][key] = step(run)
                    except Exception as error:
                        results[name]["error"] = describe(error)
        return list(results.values())

    def answer(self, request):
        reply = {"version": torch.__version__, "variants": []}
        try:
            if "compile" in request:
                self.compile(request["compile"])
            else:
                reply["variants"] = self.measure(request["measure"], request["pace"])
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
        reply = peer.answer(json.loads(line))
        try:
            peer.become_idle()
        finally:
            print(json.dumps(reply), file=answers, flush=True)


if __name__ == "__main__":
    main()
