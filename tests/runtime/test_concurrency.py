import asyncio
import gc
import threading

from magus_runtime.concurrency import check_cancelled, in_own_thread


def test_cancelled_work_logs_nothing_though_the_loop_stops_as_it_ends(caplog):
    threads, has_begun, may_end = [], threading.Event(), threading.Event()

    def work():
        threads.append(threading.current_thread())
        has_begun.set()
        may_end.wait()
        check_cancelled()

    async def abandon():
        task = asyncio.create_task(in_own_thread(work))
        await asyncio.sleep(0)
        has_begun.wait()
        while not task.done():
            task.cancel()
            await asyncio.sleep(0)

    loop = asyncio.new_event_loop()
    loop.run_until_complete(abandon())
    may_end.set()
    threads[0].join()
    loop.stop()
    loop.run_forever()  # one turn, in which the thread's end arrives
    loop.close()
    gc.collect()
    assert not caplog.records
