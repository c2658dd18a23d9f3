import asyncio
from concurrent.futures import ThreadPoolExecutor

from bench.serving.launch import wait_for
from magus_runtime.auxiliary.fifo_lock import FifoLock
from magus_runtime.concurrency import cancel_all, in_own_thread


def test_who_asks_again_at_once_comes_after_those_who_wait():
    lock, order = FifoLock(), []

    def take(name):
        with lock.turn():
            order.append(name)

    with ThreadPoolExecutor(3) as threads:
        with lock.turn():
            for number in range(3):
                threads.submit(take, number)
                wait_for(lambda number=number: len(lock._tickets) == number + 2)
        take("again")
    assert order == [0, 1, 2, "again"]


def test_a_cancelled_waiter_leaves_the_queue():
    lock = FifoLock()

    async def wait_and_leave():
        task = asyncio.create_task(in_own_thread(lock.turn().__enter__))
        await asyncio.to_thread(wait_for, lambda: len(lock._tickets) == 2)
        await cancel_all([task])

    with lock.turn():
        asyncio.run(wait_and_leave())
        wait_for(lambda: len(lock._tickets) == 1)
