import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from magus import InputError, MagusError
from magus_runtime.auxiliary.model_pool import MemoryNeed, ModelPool
from magus_runtime.core.memory_budget import WORKSPACE_BYTES, MemoryBudget


@pytest.fixture
def model_pool():
    return ModelPool(MemoryBudget(WORKSPACE_BYTES + 10, "the test allows"))


@pytest.fixture
def events():
    return []


@pytest.fixture
def use(model_pool, events):
    def use_model(name, *sizes_bytes):
        def load(resources):
            events.append(f"+{name}")
            resources.callback(events.append, f"-{name}")
            return name

        return model_pool.use(MemoryNeed(name, *sizes_bytes), load)

    return use_model


def test_the_model_used_longest_ago_makes_room(use, events):
    for name in "abacb":
        with use(name, 5) as model:
            assert model == name
    assert events == ["+a", "+b", "-b", "+c", "-a", "+b"]


def test_a_busy_model_is_waited_for(use, events):
    has_loaded = threading.Event()

    def second():
        with use("b", 6):
            has_loaded.set()

    with ThreadPoolExecutor(1) as thread, use("a", 6):
        thread.submit(second)
        assert not has_loaded.wait(0.1)
    assert events == ["+a", "-a", "+b"]


def test_a_model_that_can_never_fit_is_refused_and_unloads_nothing(model_pool, use, events):
    with use("a", 1):
        pass
    refusal = pytest.raises(InputError, match=r"activations.*main.*the test allows")
    with model_pool.reserve({"main": 4}), refusal, use("b", 4, 3):
        pass
    assert events == ["+a"]


def test_activations_hold_room_only_during_a_use(use, events):
    for name, working_bytes in [("a", 6), ("b", 2), ("a", 2), ("a", 3)]:
        with use(name, 4, working_bytes):
            pass
    assert events == ["+a", "+b", "-b"]


def test_a_second_user_waits_for_room_for_its_activations(use, events):
    has_begun = threading.Event()

    def second():
        with use("a", 4, 4):
            has_begun.set()

    with ThreadPoolExecutor(1) as thread, use("a", 4, 4):
        thread.submit(second)
        assert not has_begun.wait(0.1)
    assert has_begun.is_set()
    assert events == ["+a"]


def test_spare_room_is_what_nobody_holds(model_pool, use):
    sizes_bytes = [0, 2, 4, 6]
    with use("a", 3, 2):
        with model_pool.spare(sizes_bytes) as first, model_pool.spare(sizes_bytes) as second:
            assert (first, second) == (2, 0)
        with model_pool.spare(sizes_bytes) as again:
            assert again == 2


def test_a_failed_load_gives_its_memory_back(model_pool, use):
    with pytest.raises(ZeroDivisionError), model_pool.use(MemoryNeed("a", 10), lambda _: 1 / 0):
        pass
    with use("b", 10) as model:
        assert model == "b"


def test_closing_spares_a_model_until_its_user_is_done(model_pool, use, events):
    with use("a", 1):
        pass
    with use("b", 1):
        model_pool.close()
        assert events[2:] == ["-a"]
    assert events[3:] == ["-b"]
    with pytest.raises(MagusError, match="closed"), use("a", 1):
        pass
