"""The main job on real data: train in PyTorch, serve at int8, recommend and rank, and check with fp32."""

import json
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

import dlrm
import movielens
import next_item
import numpy as np
import torch

import ragbag

CALLERS = 8
MAX_ERROR = 0.03
MIN_AUC_KEPT = 0.999  # what MLPerf asks of a quantized recommender
CANDIDATES = 500
SHOWN_USERS = (0, 100, 400)


def recommend(client: ragbag.Client, rated: np.ndarray) -> np.ndarray:
    """One user's next ten films, from one call. The server makes the query and searches with it."""
    return client.top_k("item", {"history": [rated[-next_item.WINDOW :]]}, k=10, exclude=[rated]).ids


def rank(client: ragbag.Client, user_id: int, rated: np.ndarray, films: dict[str, Any]) -> np.ndarray:
    """A logit for each film, from one call. The user is sent once, and their part of the model runs once."""
    shared = {"user": user_id, "count": len(rated), "history": rated[-dlrm.WINDOW :]}
    return client.score(films, shared=shared)["output"]


def with_movielens_ids(data: movielens.MovieLens, inputs: dict[str, Any]) -> dict[str, Any]:
    """The ranker's inputs as a backend would hold them. Only training needs row numbers."""
    ids = {"user": data.user_ids, "film": data.movie_ids, "history": data.movie_ids}
    return inputs | {name: [ids[name][rows] for rows in inputs[name]] for name in ids.keys() & inputs.keys()}


def key_options(data: movielens.MovieLens, **files: str) -> list[str]:
    """Writes the id of each row, and gives the options that name a file for each table."""
    for name, ids in (("movies", data.movie_ids), ("users", data.user_ids)):
        (movielens.BUILD / f"{name}.json").write_text(json.dumps(ids.tolist()))
    paths = {table: os.path.relpath(movielens.BUILD / f"{name}.json") for table, name in files.items()}
    return [word for table, path in paths.items() for word in ("--keys", f"{table}={path}")]


def command(*arguments: str) -> list[str]:
    print(f"\n$ {shlex.join(['ragbag', *arguments])}", flush=True)
    return [sys.executable, "-m", "ragbag", *arguments]


@contextmanager
def serving(checkpoint: str, *options: str) -> Iterator[str]:
    """Runs the server on a free port, and gives its address once it is ready."""
    with subprocess.Popen(
        command("serve", checkpoint, *options, "--port", "0"), stdout=subprocess.PIPE, text=True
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
        print(f"\nUser {data.user_ids[user]} last rated:")
        print_films(data, data.movie_ids[cases.histories[case][-3:]])
        print("  The server recommends:")
        print_films(data, recommended[case][:5])
        print("  They went on to rate:")
        print_films(data, [data.movie_ids[cases.answers[case]]])


def print_films(data: movielens.MovieLens, movie_ids: Iterable[int]) -> None:
    for movie_id in movie_ids:
        print(f"    movieId {movie_id:<7} {data.title(movie_id)}")


def recommend_next_films(data: movielens.MovieLens) -> None:
    """Serves a bundle, made from the live module: its tables, their keys, its LSTM and its graph."""
    cases = movielens.held_out_cases(data)
    if not next_item.CHECKPOINT.exists():
        print("Training a plain PyTorch model, which takes about a minute...", flush=True)
    model, bundle = next_item.trained_model(), os.path.relpath(movielens.BUILD / "movielens.ragbag")
    keys = {"item": data.movie_ids, "taste": data.movie_ids}
    ragbag.load(model, example=(torch.arange(6).reshape(2, 3),), keys=keys, dtype="int8").save(bundle)

    with serving(bundle) as address:
        with ragbag.Client(address, stream=True) as client, ThreadPoolExecutor(CALLERS) as callers:
            print(
                f"\n{CALLERS} concurrent callers ask for {len(cases.users):,} recommendations...", flush=True
            )
            rated = [data.movie_ids[history] for history in cases.histories]
            served = np.stack(list(callers.map(partial(recommend, client), rated)))
        show_recommendations(data, cases, served)
        # The state dict is the reference. It records neither the keys nor what feeds the LSTM.
        source = [os.path.relpath(next_item.CHECKPOINT), *key_options(data, item="movies", taste="movies")]
        options = ("--lstm-inputs", "rnn=item", "--max-error", str(MAX_ERROR))
        checked = subprocess.run(command("check", *source, "--server", address, *options), check=False)

    popular = cases.hits(movielens.most_popular(data.without_last(), cases)).mean()
    exact = cases.hits(next_item.recommend(model, cases.histories)).mean()
    quantized = (served == data.movie_ids[cases.answers, None]).any(axis=1).mean()
    print("\nHow often the held-out film is among the ten recommended:")
    print(f"  most popular films     {popular:6.2%}")
    print(f"  fp32, in PyTorch       {exact:6.2%}")
    print(f"  int8, on the server    {quantized:6.2%}")
    if checked.returncode:
        sys.exit("The server failed its check against fp32.")
    if min(exact, quantized) <= popular:
        sys.exit("The model does not beat the most popular films.")


def rank_candidates(data: movielens.MovieLens) -> None:
    """Serves an exported program: the whole model, from ids to scores."""
    print("\nTraining a ranker, and exporting it with torch.export...", flush=True)
    archive = os.path.relpath(dlrm.trained_archive())
    inputs, liked = dlrm.held_out(data)
    user = SHOWN_USERS[-1]
    popular = movielens.most_rated(data)
    unrated = popular[~np.isin(popular, data.histories[user])][:CANDIDATES]
    films = with_movielens_ids(data, dlrm.film_inputs(data, unrated))
    user_id, rated = data.user_ids[user], data.movie_ids[data.histories[user]]

    keys = key_options(data, user="users", film="movies", history="movies")
    with serving(archive, "--dtype", "int8", *keys) as address, ragbag.Client(address) as client:
        logits = rank(client, user_id, rated, films)
        served = movielens.auc(client.score(with_movielens_ids(data, inputs))["output"], liked)

    print(
        f"\nOne call scores {len(logits)} films that user {user_id} has not rated. The likeliest to be liked:"
    )
    for best in np.argsort(-logits)[:5]:
        movie_id = films["film"][best]
        print(f"  {1 / (1 + np.exp(-logits[best])):6.1%}  movieId {movie_id:<7} {data.title(movie_id)}")
    with torch.inference_mode():
        exact = movielens.auc(dlrm.trained_model()(**dlrm.as_tensors(inputs)).numpy(), liked)
    print(f"\nAUC of four stars or more, on the {len(liked):,} held-out ratings:")
    print(f"  fp32, in PyTorch              {exact:.4f}")
    print(f"  int8 tables, on the server    {served:.4f}")
    if not served >= MIN_AUC_KEPT * exact:
        sys.exit(f"The server keeps less than {MIN_AUC_KEPT:.1%} of PyTorch's AUC.")


def main() -> None:
    data = movielens.load()
    print(movielens.CREDIT)
    ratings = sum(map(len, data.histories))
    print(f"\n{ratings:,} ratings of {len(data.titles):,} films by {len(data.histories)} users.")
    print(f"Each user's last {movielens.HELD_OUT} are held out.")
    recommend_next_films(data)
    rank_candidates(data)


if __name__ == "__main__":
    main()
