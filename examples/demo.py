"""The main job on real data: train in PyTorch, serve at int8, recommend on the server, check with fp32."""

import os
import re
import shlex
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import movielens
import next_item
import numpy as np

import ragbag

CALLERS = 8
MAX_ERROR = 0.03
SHOWN_USERS = (0, 100, 400)


def recommend(client: ragbag.Client, history: np.ndarray) -> np.ndarray:
    """One user's next ten films. The client holds no weights: it only adds two vectors."""
    recent = next_item.recent([history])
    taste = client.lookup({"taste": recent})["taste"]
    state = client.encode("rnn", recent, table="item")
    return client.top_k("item", state.h[-1] + taste, k=10, exclude=[history]).ids


def command(*arguments: str) -> list[str]:
    print(f"\n$ {shlex.join(['ragbag', *arguments])}", flush=True)
    return [sys.executable, "-m", "ragbag", *arguments]


@contextmanager
def serving(checkpoint: str) -> Iterator[str]:
    """Runs the server on a free port, and gives its address once it is ready."""
    # A state dict does not record that `taste` is a mean.
    options = ("--dtype", "int8", "--pooling", "taste=mean", "--port", "0")
    with subprocess.Popen(
        command("serve", checkpoint, *options), stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            for line in server.stdout:
                print(line, end="")
                if ready := re.match(r"serving .* on (\S+) ", line):
                    break
            else:
                sys.exit("The server did not start.")
            yield ready[1]
        finally:
            server.terminate()


def show_recommendations(data: movielens.MovieLens, cases: movielens.Cases, recommended: np.ndarray) -> None:
    for user in SHOWN_USERS:
        case = np.flatnonzero(cases.users == user)[-1]
        print(f"\nUser {user} last rated:")
        print(*(f"       {data.titles[film]}" for film in cases.histories[case][-3:]), sep="\n")
        print("  The server recommends:")
        print(
            *(f"    {rank}. {data.titles[film]}" for rank, film in enumerate(recommended[case][:5], 1)),
            sep="\n",
        )
        print(f"  They went on to rate {data.titles[cases.answers[case]]}.")


def main() -> None:
    data = movielens.load()
    cases = movielens.held_out_cases(data)
    print(movielens.CREDIT)
    ratings = sum(map(len, data.histories))
    print(f"\n{ratings:,} ratings of {len(data.titles):,} films by {len(data.histories)} users.")
    print(f"Each user's last {movielens.HELD_OUT} are held out.")
    if not next_item.CHECKPOINT.exists():
        print("Training a plain PyTorch model, which takes about a minute...", flush=True)
    checkpoint = os.path.relpath(next_item.trained_checkpoint())

    with serving(checkpoint) as address:
        with ragbag.Client(address, stream=True) as client, ThreadPoolExecutor(CALLERS) as callers:
            print(
                f"\n{CALLERS} concurrent callers ask for {len(cases.users):,} recommendations...", flush=True
            )
            served = np.stack(list(callers.map(lambda history: recommend(client, history), cases.histories)))
        show_recommendations(data, cases, served)
        options = ("--server", address, "--lstm-inputs", "rnn=item", "--max-error", str(MAX_ERROR))
        checked = subprocess.run(command("check", checkpoint, *options), check=False)

    popular = cases.hits(movielens.most_popular(data.without_last(), cases)).mean()
    exact = cases.hits(next_item.recommend(next_item.trained_model(), cases.histories)).mean()
    quantized = cases.hits(served).mean()
    print("\nHow often the held-out film is among the ten recommended:")
    print(f"  most popular films     {popular:6.2%}")
    print(f"  fp32, in PyTorch       {exact:6.2%}")
    print(f"  int8, on the server    {quantized:6.2%}")
    if checked.returncode:
        sys.exit("The server failed its check against fp32.")
    if min(exact, quantized) <= popular:
        sys.exit("The model does not beat the most popular films.")


if __name__ == "__main__":
    main()
