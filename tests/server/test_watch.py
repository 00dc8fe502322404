"""Which files count as a model's, for `--watch` and for a change during a load."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from safetensors.numpy import save
from support.processes import checkpoint_of, first_checkpoint
from support.server import ServerProcess, wait_until

import ragbag
from ragbag.server.watch import Watch

SHARDS = {"a": "model-00001-of-00002.safetensors", "b": "model-00002-of-00002.safetensors"}
INDEX = "model.safetensors.index.json"


def put_shard(path, table, value):
    """Under a hidden name at first, as rsync does."""
    path.with_name(".next").write_bytes(save({f"{table}.weight": np.full((2, 2), value, np.float32)}))
    path.with_name(".next").replace(path)


def put_index(folder, shards):
    (folder / INDEX).write_text(
        json.dumps({"weight_map": {f"{t}.weight": name for t, name in shards.items()}})
    )


@pytest.fixture
def folder(tmp_path):
    for table, name in SHARDS.items():
        put_shard(tmp_path / name, table, 1)
    return tmp_path


def load(watch, source, meanwhile=lambda: None):
    with watch.loading():
        ragbag.load(source, pooling="sum")
        meanwhile()


def loaded(source):
    load(watch := Watch(source), source)
    assert not settles_on_news(watch)
    return watch


def settles_on_news(watch):
    watch.has_news()
    return watch.has_news()


@contextmanager
def growing(log):
    done = threading.Event()

    def write():
        with log.open("ab", buffering=0) as file:
            while not done.wait(0.0002):
                file.write(b"a line\n")

    with ThreadPoolExecutor(1) as threads:
        threads.submit(write)
        try:
            yield
        finally:
            done.set()


@pytest.mark.parametrize("source", [SHARDS["a"], "."])
def test_a_server_follows_each_shard_beside_a_growing_log(folder, source):
    with (
        growing(folder / "train.log"),
        ServerProcess(folder / source, "--watch") as server,
        server.client() as client,
    ):
        put_shard(folder / SHARDS["b"], "b", 2)
        wait_until(lambda: client.lookup({"a": [0], "b": [0]}).matrix.tolist() == [[1, 1, 2, 2]])
    assert "reload failed" not in server.output


def test_a_change_is_news_once_it_has_settled(tmp_path):
    watch = loaded(path := first_checkpoint(tmp_path))
    for rows in (2, 3):
        path.write_bytes(checkpoint_of(2, rows))
        assert not watch.has_news()
    assert watch.has_news()
    load(watch, path)
    assert not settles_on_news(watch)
    path.unlink()
    assert not settles_on_news(watch)


def test_a_switched_link_and_a_renamed_checkpoint_are_news(tmp_path):
    for version in ("v1", "v2"):
        (tmp_path / version).mkdir()
        path = first_checkpoint(tmp_path / version)
    (link := tmp_path / "current").symlink_to("v1")
    watch = loaded(link)
    link.unlink()
    link.symlink_to("v2")
    assert settles_on_news(watch)
    load(watch, link)
    path.rename(path.with_name("other.safetensors"))
    assert settles_on_news(watch)


def test_an_index_is_followed_to_a_shard_that_comes_late_and_to_no_other_file(folder):
    put_index(folder, SHARDS)
    watch = loaded(folder / INDEX)
    put_shard(folder / "unused.safetensors", "b", 2)
    assert not settles_on_news(watch)
    put_index(folder, SHARDS | {"b": "late.bin"})
    with pytest.raises(ragbag.CheckpointError, match="is missing"):
        load(watch, folder / INDEX)
    assert not settles_on_news(watch)
    put_shard(folder / "late.bin", "b", 2)
    assert settles_on_news(watch)


def test_only_a_file_that_was_read_spoils_a_load_by_changing(folder):
    watch = Watch(folder)
    load(watch, folder, meanwhile=lambda: (folder / "train.log").write_text("a line"))
    assert not settles_on_news(watch)
    with pytest.raises(ragbag.CheckpointError, match="changed while it was read"):
        load(watch, folder, meanwhile=lambda: put_shard(folder / SHARDS["b"], "b", 2))
    assert settles_on_news(watch)
