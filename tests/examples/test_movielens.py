import importlib
from pathlib import Path

import numpy as np
import pytest
import torch

import ragbag


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return importlib.import_module


def test_no_held_out_event_is_in_training_or_in_its_own_history(example):
    movielens = example("movielens")
    data = movielens.load()
    cases, training = movielens.held_out_cases(data), data.without_last()
    assert sum(map(len, training.histories)) + len(cases.answers) == 100_004
    for user, history, answer in zip(cases.users, cases.histories, cases.answers, strict=True):
        assert answer not in training.histories[user]
        assert answer not in history


def test_the_baseline_ranks_unrated_films_by_their_training_counts(example):
    movielens = example("movielens")
    histories = [np.array(films) for films in ([2, 1, 3], [2, 1], [2])]
    training = movielens.MovieLens(list("abcd"), [], histories, [])
    cases = movielens.Cases(np.arange(2), [np.array([0]), np.array([2])], np.array([3, 3]))
    recommended = movielens.most_popular(training, cases, k=2)
    assert recommended.tolist() == [[2, 1], [1, 3]]
    assert cases.hits(recommended).tolist() == [False, True]


def test_lookup_encode_and_top_k_recommend_what_pytorch_does(example):
    next_item, demo = example("next_item"), example("demo")
    torch.manual_seed(0)
    model = next_item.NextItem(200).eval()
    histories = [np.random.default_rng(length).permutation(200)[:length] for length in (1, 20, 120)]
    served = ragbag.load(model, dtype="fp32")
    expected = next_item.recommend(model, histories)
    assert [demo.recommend(served, history).tolist() for history in histories] == expected.tolist()
