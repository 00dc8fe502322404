import dataclasses
import re
from html.parser import HTMLParser

import numpy as np
import pytest
from support.recommender import small_state

import ragbag
from ragbag.accuracy.page import render

HOSTILE = '<img src=x onerror="alert(1)"></title></svg>&amp;'


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.texts = [], [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.texts.append(data)


def test_names_stay_text_and_nothing_is_fetched():
    state = {
        key.replace("item", HOSTILE).replace("rnn", "<script>"): value for key, value in small_state().items()
    }
    text = render(ragbag.check(state, ragbag.load(state, tables=[HOSTILE])))
    page = Page(text)
    assert {HOSTILE, "<script>"} <= set(page.texts)
    assert not {"img", "script", "link"} & set(page.tags)
    assert not {"src", "href", "onerror"} & dict(page.attributes).keys()
    assert "url(" not in text


def test_each_table_and_lstm_has_a_plot_and_the_limit_sets_the_verdict():
    report = ragbag.check(small_state())
    assert Page(render(report)).tags.count("svg") == 3
    assert "Passed" in render(report, 0.1)
    assert "FAILED" in render(report, 1e-4)


def test_the_verdict_is_green_only_within_a_limit_and_with_nothing_assumed():
    def tone(report, limit):
        return re.search('class="verdict (.*?)"', render(report, limit))[1]

    state = small_state()
    assumed = ragbag.check(state)
    stated = dataclasses.replace(assumed, assumed=())
    assert [tone(stated, limit) for limit in (None, 0.1, 1e-4)] == ["neutral", "passed", "failed"]
    assert tone(assumed, 0.1) == "neutral"


def test_only_a_long_name_may_break():
    long = "sparse_arch.embedding_bag_collection.embedding_bags.t_cat_0"
    page = render(ragbag.check({name: np.ones((3, 2), np.float32) for name in (long, "item")}))
    assert set(re.findall('<td class="name">(.*?)<', page)) == {long}


@pytest.mark.parametrize("dtype", ["fp32", "fp16", "int4"])
@pytest.mark.parametrize("same_model", [True, False])
def test_plots_stay_in_their_frames(dtype, same_model):
    state = small_state()
    model = ragbag.load(state if same_model else small_state(1), dtype=dtype)
    state["user.weight"][0] *= same_model  # a zero row that is answered wrongly has an infinite error
    attributes = Page(render(ragbag.check(state, model, requests=[{"item": 1}]))).attributes
    geometry = " ".join(value for key, value in attributes if key in ("x", "y", "width", "height", "points"))
    numbers = np.array(re.split("[ ,]", geometry), float)
    assert ((numbers >= 0) & (numbers <= 480)).all()
