"""Loads files under a cap on memory and processor time, without torch. A crash or a hang ends the process.

capped.py load PATH...            prints what became of each
capped.py fuzz SAMPLES SEED COUNT  loads COUNT mutants of the samples in a folder
"""

import json
import random
import resource
import shutil
import signal
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

from support.mutants import mutate

import ragbag

MEMORY_BYTES = 1 << 30
SECONDS_A_FILE = 20


def outcome(path):
    signal.setitimer(signal.ITIMER_PROF, SECONDS_A_FILE)  # it has no handler, so it ends native code too
    try:
        model = ragbag.load(path, threads=1)
    except ragbag.CheckpointError as error:
        if "not enough memory" in str(error):
            raise
        return str(error)
    return sorted(model.tables)


def fuzz(samples, seed, count):
    counts, paths = Counter(), sorted(Path(samples).iterdir())
    for case in range(int(seed), int(seed) + int(count)):
        with tempfile.TemporaryDirectory() as folder:
            sample, rng = paths[case % len(paths)], random.Random(case)
            victim = mutant = Path(folder, sample.name)
            if sample.is_dir():
                victim = rng.choice(sorted(shutil.copytree(sample, mutant).iterdir()))
            victim.write_bytes(mutate((victim if sample.is_dir() else sample).read_bytes(), rng))
            print(f"seed {case}, of {sample.name}", file=sys.stderr)
            found = outcome(mutant)
        counts[
            "loaded" if isinstance(found, list) else "limit" if "past a limit" in found else "refused"
        ] += 1
    return counts


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    ragbag.load  # noqa: B018 (imports all that loading needs)
    if (status := Path("/proc/self/statm")).exists():
        cap = int(status.read_text().split()[0]) * resource.getpagesize() + MEMORY_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    command, *arguments = sys.argv[1:]
    print(json.dumps(fuzz(*arguments) if command == "fuzz" else [*map(outcome, arguments)]))
    assert "torch" not in sys.modules
