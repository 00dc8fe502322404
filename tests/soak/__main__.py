"""Soaks a real server with mixed requests, through reloads, killed workers, stalled readers and bad messages.

The seed fixes the model, each caller's requests and the disturbances, but not how they interleave.
"""

import argparse
import tempfile
from pathlib import Path

from soak.cases import make_revisions
from soak.rounds import Soak


def main():
    parser = argparse.ArgumentParser(prog="soak", description=__doc__)
    parser.add_argument("--seconds", type=float, default=15, help="for each transport")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--transport", choices=["queue", "aio"], help="only this one")
    parser.add_argument("--workers", type=int, default=2, help="with 1, none is killed")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        revisions = make_revisions(Path(folder), options.seed)
        for transport in [options.transport] if options.transport else ["queue", "aio"]:
            print(
                f"Soaking the {transport} transport for {options.seconds:g} s, with seed {options.seed}",
                flush=True,
            )
            soak = Soak(revisions, Path(folder), options.seed, transport, options.workers)
            soak.run(options.seconds)
            print(*(f"  {line}" for line in soak.report()), sep="\n")


main()
