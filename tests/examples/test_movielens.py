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
    training = movielens.MovieLens(list("abcd"), [], histories, [], np.arange(4), np.arange(3))
    cases = movielens.Cases(np.arange(2), [np.array([0]), np.array([2])], np.array([3, 3]))
    recommended = movielens.most_popular(training, cases, k=2)
    assert recommended.tolist() == [[2, 1], [1, 3]]
    assert cases.hits(recommended).tolist() == [False, True]


def test_one_call_with_keys_recommends_what_pytorch_does(example):
    next_item, demo = example("next_item"), example("demo")
    torch.manual_seed(0)
    model = next_item.NextItem(200).eval()
    histories = [np.random.default_rng(length).permutation(200)[:length] for length in (1, 20, 120)]
    ids = 7 * np.arange(200)[::-1]
    example = (torch.arange(6).reshape(2, 3),)
    served = ragbag.load(model, example=example, keys={"item": ids, "taste": ids}, dtype="fp32")
    expected = ids[next_item.recommend(model, histories)]
    assert [demo.recommend(served, ids[history]).tolist() for history in histories] == expected.tolist()


def test_auc_is_the_share_of_pairs_in_the_right_order_with_ties_as_half(example):
    auc = example("movielens").auc
    scores, liked = np.array([0.9, 0.5, 0.5, 0.1]), np.array([True, True, False, False])
    assert auc(scores, liked) == 3.5 / 4
    assert auc(scores, liked, np.array([[1, 0, 1, 1], [0, 1, 1, 0]])).tolist() == [1, 0.5]


@pytest.mark.parametrize("raw_count", [False, True])
def test_the_exported_ranker_scores_a_shared_user_as_pytorch_does(example, tmp_path, raw_count):
    dlrm, demo, data = example("dlrm"), example("demo"), example("movielens").load()
    torch.manual_seed(0)
    model = dlrm.Dlrm(data, raw_count)
    dlrm.export(model, dlrm.held_out(data)[0], tmp_path / "ranker.pt2")
    user, films = 7, np.arange(0, 9000, 300)
    inputs = dlrm.user_inputs([user] * len(films), [data.histories[user]] * len(films))
    expected = model(**dlrm.as_tensors(inputs | dlrm.film_inputs(data, films))).detach().numpy()
    keys = {"user": data.user_ids, "film": data.movie_ids, "history": data.movie_ids}
    served = ragbag.load(tmp_path / "ranker.pt2", dtype="fp32", keys=keys)
    candidates = demo.with_movielens_ids(data, dlrm.film_inputs(data, films))
    logits = demo.rank(served, data.user_ids[user], data.movie_ids[data.histories[user]], candidates)
    np.testing.assert_allclose(logits, expected, rtol=1e-4, atol=1e-5)


def test_a_movie_id_names_its_own_film(example):
    data = example("movielens").load()
    assert (data.title(1), data.title(2571)) == ("Toy Story (1995)", "Matrix, The (1999)")
