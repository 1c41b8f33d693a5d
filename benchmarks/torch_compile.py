"""A Llama's first training step under torch.compile: cold, warm, and on a machine that got its cache from elsewhere.

    python benchmarks/torch_compile.py [--device cuda] [--layers 8] [--width 1024] [--rounds 3] [--work DIR]

It needs transformers. The weights are random, so nothing is downloaded. Each step runs in a new process, and each new
machine has another path, the original being gone. Exits 1 if a seeded machine takes over 1.2 times the warm time, or
fails --strict.
"""

import argparse
import os
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

from measuring import print_table, work_directory

from cachectl import Selector, Store

MAX_RATIO = 1.2
WARM, SEEDED, SEEDED_STRICT = "Warm, without hooks", "Seeded, without hooks", "Seeded, under --strict"


def first_step(options):
    """Runs in the child, and prints its seconds."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": options.width, "intermediate_size": options.width * 4, "vocab_size": 8192}
    config = LlamaConfig(**sizes, num_hidden_layers=options.layers, num_attention_heads=8, use_cache=False)
    model = torch.compile(LlamaForCausalLM(config).to(options.device))
    tokens = torch.randint(8192, (2, 128), device=options.device)
    started = time.perf_counter()
    if options.load:
        torch.compiler.load_cache_artifacts(Path(options.load).read_bytes())
    model(tokens, labels=tokens).loss.backward()
    if options.device == "cuda":
        torch.cuda.synchronize()
    print(time.perf_counter() - started)
    if options.save:
        Path(options.save).write_bytes(torch.compiler.save_cache_artifacts()[0])


def seconds_of_step(root, *arguments, hooks=None):
    """`hooks` are the options of `cachectl run`."""
    (root / "tmp").mkdir(parents=True, exist_ok=True)
    variables = {name: value for name, value in Store(root).locations.environment().items() if value}
    command = [sys.executable, __file__, *sys.argv[1:], "--child", *arguments]
    prefix = [] if hooks is None else [sys.executable, "-m", "cachectl", "run", *hooks, "--"]
    environment = os.environ | variables | {"TMPDIR": str(root / "tmp")}
    done = subprocess.run([*prefix, *command], env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    seconds = float(done.stdout.splitlines()[0])
    print(f"{root.name}: {seconds:.1f} s", file=sys.stderr, flush=True)
    return seconds


def measure(scratch, rounds):
    first, bundle, artifacts = scratch / "first", scratch / "model.parquet", scratch / "artifacts"
    times = defaultdict(list)
    times["Cold, under the hooks"].append(seconds_of_step(first, f"--save={artifacts}", hooks=[]))
    Store(first).export(bundle, Selector(used_by="last"))
    for number in range(rounds):
        times[WARM].append(seconds_of_step(first))
        first.rename(scratch / "away")
        for name, hooks in ((SEEDED, None), (SEEDED_STRICT, ["--strict"])):
            Store(root := scratch / f"{name} {number}".replace(" ", "-").replace(",", "")).seed(bundle)
            times[name].append(seconds_of_step(root, hooks=hooks))
        if number == 0:  # torch's own copy writes under the old path, so that is deleted afterwards
            times["load_cache_artifacts"].append(seconds_of_step(scratch / "torch", f"--load={artifacts}"))
            if first.exists():
                first.rename(scratch / "written-by-torch")
        (scratch / "away").rename(first)
    return {name: median(own) for name, own in times.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cuda")
    for name, default in (("layers", 8), ("width", 1024), ("rounds", 3)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--work", type=Path, help="keep the caches in this new directory")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    for name in ("--save", "--load"):
        parser.add_argument(name, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        return first_step(options)
    with work_directory(options.work) as work:
        times = measure(work, options.rounds)
    rows = [[name, f"{seconds:.1f} s", f"{seconds / times[WARM]:.2f}"] for name, seconds in times.items()]
    print_table("The first step", ["Machine", "Time", "Ratio to warm"], rows)
    # On the CPU, only the hooks keep Inductor from building a header that nothing uses.
    judged = [SEEDED_STRICT] if options.device == "cpu" else [SEEDED_STRICT, SEEDED]
    sys.exit(any(times[name] > MAX_RATIO * times[WARM] for name in judged))


if __name__ == "__main__":
    main()
