"""Cost of tracing, as a ratio to plain PyTorch in the same run, on one thread.

[BENCH_DEVICE=cuda] python benchmarks/bench.py [WORK ...]

WORK is a row of the table, "scaling" or "load". Times are of alternating runs in one process, and
the ratio is the median over the pairs: CPU time on the CPU, and elapsed time on a GPU.
A long loop takes turns with a plain twin every 20 steps, as a shared machine's speed drifts.
Peak memory needs a process for each tool, and so does torchlens, which leaves torch patched.
"""

import contextlib
import importlib.util
import json
import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
import time
import warnings

os.environ["OMP_NUM_THREADS"] = "1"
os.environ["GRADMAGIC_STRICT"] = "1"

import torch
import workloads

import gradmagic

ROUNDS = {"transformer": 15, "mlp": 25, "tiny_ops": 25, "distilgpt2": 5}
LONG = {"long_mlp": 2000, "small_model": 2000, "clipped": 2000, "rollouts": 400}  # steps
WORKS = ["transformer", "mlp", "tiny_ops", *LONG, "distilgpt2"]
WITH_TORCHLENS = ("transformer", "mlp")
ON_GPU = workloads.DEVICE == "cuda"
if ON_GPU:  # the other rows leave it idle most of the time
    WORKS.append("large_distilgpt2")
    ROUNDS |= {"distilgpt2": 15, "large_distilgpt2": 3}


def plain(run):
    run()


def traced(run, every=1):
    with gradmagic.trace(every=every) as trace:
        run()
    alarms = [finding for finding in trace.findings if finding.severity != "note"]
    assert not alarms, str(trace)


def sampled(run):
    traced(run, every=100)


def anomaly(run):
    with torch.autograd.detect_anomaly():
        run()


def torchlens(run):
    import torchlens

    def call(model, x, loss_of):
        log = torchlens.trace(model, x, capture=torchlens.options.CaptureOptions(save_grads=True))
        log.log_backward(loss_of(log[log.output_layers[0]].out))

    run(call)


TOOLS = {tool.__name__: tool for tool in (plain, traced, sampled, anomaly, torchlens)}


def clock():
    if not ON_GPU:
        return time.process_time()
    torch.cuda.synchronize()
    return time.perf_counter()


def seconds(tool, run):
    start = clock()
    TOOLS[tool](run)
    return clock() - start


def time_work(work, *tools):
    run = getattr(workloads, work)()
    for tool in ("plain", *tools):
        seconds(tool, run)
    rounds = [{tool: seconds(tool, run) for tool in ("plain", *tools)} for _ in range(ROUNDS[work])]
    ratios = {
        tool: statistics.median(each[tool] / each["plain"] for each in rounds) for tool in tools
    }
    return {"plain": statistics.median(each["plain"] for each in rounds), **ratios}


def time_long_loop(work, *tools):
    """One process for each tool. Only one of them runs at any time, and all on the same core.

    They are forks: processes that start apart differ in speed by some percent, by their layout.
    """
    pipes, fork = [], multiprocessing.get_context("fork")
    if hasattr(os, "sched_setaffinity") and not ON_GPU:
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    for tool in ("plain", *tools):
        ours, theirs = fork.Pipe()
        fork.Process(target=take_turns, args=(work, tool, theirs), daemon=True).start()
        theirs.close()
        pipes.append(ours)
    answers = [pipe.recv() for pipe in pipes]
    while answers[0] is None:
        for index, pipe in enumerate(pipes):
            pipe.send(None)
            answers[index] = pipe.recv()
    base, *others = answers
    return {"plain": base, **{tool: each / base for tool, each in zip(tools, others, strict=True)}}


def take_turns(work, tool, pipe):
    waited = 0.0

    def wait():
        nonlocal waited
        start = clock()
        pipe.send(None)
        pipe.recv()
        waited += clock() - start

    build = getattr(workloads, work)
    run = build(LONG[work], wait)
    seconds(tool, build(10))
    pipe.send(seconds(tool, run) - waited)


def time_torchlens(work):
    run = getattr(workloads, work)()
    base = statistics.median(seconds("plain", run) for _ in range(5))
    return statistics.median(seconds("torchlens", run) for _ in range(3)) / base


def peak_memory(work, tool, *size):
    run = getattr(workloads, work)(*map(int, size))
    if work not in LONG:
        run()  # the optimizer's state exists from the second step on
    TOOLS[tool](run)
    if ON_GPU:
        return torch.cuda.max_memory_allocated() / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def time_per_op(ops):
    run = workloads.tiny_ops(int(ops) // 3)
    traced(workloads.tiny_ops(10))
    return [seconds(tool, run) / int(ops) * 1e6 for tool in ("plain", "traced")]


def command_for(function, *args):
    return [sys.executable, __file__, "--call", function.__name__, *map(str, args)]


def apart(function, *args):
    """Call a function of this file in a fresh process."""
    output = subprocess.check_output(command_for(function, *args), text=True)
    return json.loads(output.splitlines()[-1])


def table(works):
    print("| Work | Plain | Full | every=100 | Anomaly mode | torchlens | Peak memory | Full |")
    print("|---" * 8 + "|")
    for work in works:
        tools, lens = ("traced", "anomaly"), ""
        if work in LONG:
            times = apart(time_long_loop, work, "sampled", *tools)
        else:
            times = apart(time_work, work, *tools)
        every = f"{times['sampled']:.3f}×" if work in LONG else ""
        if work in WITH_TORCHLENS and importlib.util.find_spec("torchlens"):
            lens = "failed"
            with contextlib.suppress(subprocess.CalledProcessError):
                lens = f"{apart(time_torchlens, work):.1f}×"
        base, peak = (apart(peak_memory, work, tool) for tool in ("plain", "traced"))
        print(
            f"| {work} | {times['plain'] * 1e3:,.0f} ms | {times['traced']:.2f}× | {every} | "
            f"{times['anomaly']:.2f}× | {lens} | {base:,.0f} MiB | {peak / base:.2f}× |",
            flush=True,
        )


def scaling():
    for ops in (5_000, 50_000, 500_000):
        base, cost = apart(time_per_op, ops)
        print(f"{ops:,} ops: {cost:.0f} µs each, plain {base:.0f} µs", flush=True)
    short, long = (apart(peak_memory, "mlp", "traced", steps) for steps in (200, 2000))
    print(f"peak memory: {short:.0f} MiB for 200 steps, {long:.0f} MiB for 2,000")
    short, long = (apart(peak_memory, "small_model", "sampled", n) for n in (10_000, 100_000))
    print(f"with every=100: {short:.0f} MiB for 10,000 steps, {long:.0f} MiB for 100,000")


def load():
    code = (
        "import time, torch, IPython; shell = IPython.InteractiveShell.instance(); "
        "start = time.perf_counter(); shell.run_line_magic('load_ext', 'gradmagic'); "
        "print(time.perf_counter() - start)"
    )
    runs = [float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(5)]
    print(f"%load_ext gradmagic: {statistics.median(runs):.2f} s")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    if sys.argv[1:2] == ["--call"]:
        print(json.dumps(globals()[sys.argv[2]](*sys.argv[3:])))
    else:
        chosen = sys.argv[1:] or [*WORKS, "scaling", "load"]
        if works := [work for work in chosen if work in WORKS]:
            table(works)
        for extra in (scaling, load):
            if extra.__name__ in chosen:
                extra()
