"""`LruCache`, against a plain list of its entries."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from distfuse.lru import LruCache


@pytest.mark.parametrize("capacity", [0, 1, 4])
def test_random_operations_agree_with_a_list(capacity):
    rng, evicted, expected_evicted = random.Random(capacity), [], []
    cache, entries = LruCache(capacity, lambda *entry: evicted.append(entry)), []
    for step in range(2000):
        key, operation = rng.randrange(8), rng.choice(["get", "peek", "put", "make", "pop"])
        old = dict(entries).get(key)
        others = [entry for entry in entries if entry[0] != key]
        if operation == "peek":
            assert cache.peek(key) == old
        elif operation == "pop":
            assert cache.pop(key) == old
            entries = others
        elif operation == "get":
            assert cache.get(key) == old
            entries = others if old is None else [*others, (key, old)]
        elif operation == "put":
            assert cache.put(key, step) == step
            entries = [*others, (key, step)]
        else:
            value = step if old is None else old
            assert cache.get_or_make(key, lambda step=step: step) == value
            entries = [*others, (key, value)]
        if len(entries) > capacity:
            expected_evicted.append(entries.pop(0))
        assert (cache.items(), len(cache), evicted) == (entries, len(entries), expected_evicted)
    cache.clear()
    assert (cache.items(), len(cache), evicted) == ([], 0, expected_evicted)


def test_a_hit_hashes_its_key_once():
    class Key:
        hashes = 0

        def __hash__(self):
            self.hashes += 1
            return 0

    cache, key = LruCache(2), Key()
    cache.put(key, "value")
    key.hashes = 0
    assert (cache.get(key), key.hashes) == ("value", 1)


@pytest.mark.usefixtures("hasty_threads")
def test_threads_share_a_cache():
    cache = LruCache(4)

    def work(seed):
        for key in random.Random(seed).choices(range(8), k=3000):
            assert cache.get_or_make(key, lambda key=key: -key) == -key
            assert all(value == -k for k, value in cache.items())

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert len(cache) <= 4
