import os

import pytest

from bpfsee.binaries import cache


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "location", lambda: str(tmp_path / "cache"))
    return tmp_path / "cache"


def twice():
    return [cache.cached("kind", "key", lambda each=each: each) for each in (b"1", b"2")]


def test_an_entry_is_computed_once_for_each_version_of_the_code(folder, monkeypatch):
    assert twice() == [b"1", b"1"]
    monkeypatch.setattr(cache, "_code_version", lambda: b"next")
    assert cache.load("kind", "key") is None


def test_a_folder_that_others_can_write_is_not_used(folder):
    twice()
    folder.chmod(0o777)
    assert twice() == [b"1", b"2"]


def test_a_link_is_not_followed(folder, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    folder.symlink_to("elsewhere")
    assert twice() == [b"1", b"2"]
    assert os.listdir(folder) == []


def test_a_torn_entry_is_computed_again(folder):
    cache.store("kind", "key", b"long enough to tear")
    os.truncate(next(folder.iterdir()), 8)
    assert twice() == [b"1", b"1"]


def test_a_failed_write_leaves_nothing(folder, monkeypatch):
    def fail(*_, **__):
        raise OSError("the disk is full")

    monkeypatch.setattr(os, "replace", fail)
    assert twice() == [b"1", b"2"]
    assert os.listdir(folder) == []


def test_the_size_is_bounded(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 1 << 20)
    for number in range(100):
        cache.store("kind", str(number), bytes(50_000))
        assert sum(entry.stat().st_size for entry in folder.iterdir()) <= 1 << 20
    assert cache.load("kind", "99") == bytes(50_000)
