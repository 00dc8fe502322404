"""The feature names that TorchRec's collections record. See torchrec/README.md for the saved ones."""

import enum
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from support.checkpoints import T
from torch import nn

import ragbag
from ragbag import Feature

pytestmark = pytest.mark.filterwarnings("error")

SAVED = Path(__file__).with_name("torchrec") / "collections.pt"


def test_a_saved_collection_answers_to_its_feature_names():
    model = ragbag.load(SAVED, root="bags", dtype="fp32")
    assert {name: (f.table, f.pooling) for name, f in model.features.items() if name not in model.tables} == {
        "user": ("embedding_bags.user", "sum"),
        "item": ("embedding_bags.t_item", "mean"),
        "seen@t_item": ("embedding_bags.t_item", "mean"),
        "seen@user": ("embedding_bags.user", "sum"),
    }
    np.testing.assert_array_equal(model.lookup({"item": [[0, 2]]})["item"], [T[1]])


def test_a_sequence_collection_does_not_pool():
    assert ragbag.load(SAVED, root="sequences").features["history"] == Feature(
        "embeddings.t_item", pooling="none"
    )


def test_options_on_a_table_reach_its_features_even_by_a_name_that_they_share():
    features = ragbag.load(SAVED, root="bags", pooling={"user": "max"}, padding_id={"t_item": 0}).features
    assert {features[name].pooling for name in ("embedding_bags.user", "user", "seen@user")} == {"max"}
    assert (features["item"].padding_id, features["user"].padding_id) == (0, None)


def test_a_live_quantized_collection_takes_its_pooling_from_its_config():
    collection, holder = nn.Module(), nn.Module()
    holder.register_buffer("weight", torch.ops.quantized.embedding_bag_byte_prepack(torch.tensor(T)))
    collection.embedding_bags = nn.ModuleDict({"t_item": holder})
    mean = enum.Enum("PoolingType", {"MEAN": "MEAN"}).MEAN
    collection._embedding_bag_configs = [
        types.SimpleNamespace(name="t_item", feature_names=["item"], pooling=mean)
    ]
    model = ragbag.load(collection, layout="int8_prepack:2")
    np.testing.assert_allclose(model.lookup({"item": [[0, 2]]})["item"], [T[1]], rtol=1e-5)
