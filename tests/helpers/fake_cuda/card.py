"""Streams, events, and the record of what ran and who waited.

Work is done at once. Clocks say who may know that: a clock maps each stream to the number of its
launches that are sure to have ended. Every stream and event has one, and so has the host.
"""

import sys
import threading
import time
from collections import Counter, defaultdict
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import _disable_current_modes

DEVICE = torch.device("cuda", 0)
_NOT_CALLERS = (str(Path(torch.__file__).parent) + "/", str(Path(__file__).parent) + "/")


class Sighting(NamedTuple):
    """Something that happened, and the innermost code outside torch that caused it."""

    what: str
    file: str
    line: int
    function: str
    thread: str

    @classmethod
    def here(cls, what):
        frame = sys._getframe()
        while (code := frame.f_code).co_filename.startswith(_NOT_CALLERS) or (
            code.co_filename.endswith("contextlib.py")
        ):
            frame = frame.f_back
        thread = threading.current_thread().name
        return cls(what, code.co_filename, frame.f_lineno, code.co_name, thread)


@contextmanager
def on_the_host():
    """Plain torch, to which the card's tensors are the CPU tensors that they really are."""
    with ExitStack() as stack, _disable_current_modes():
        while torch._C._len_torch_function_stack():  # not disabled: the exporter needs its own
            stack.enter_context(torch.overrides._pop_mode_temporarily())
        yield


class Stream:
    device = DEVICE

    def __init__(self, device=None, priority=0):
        self.priority, self.cuda_stream = priority, id(self)
        self.clock = Counter()
        self.graph = None  # that is being captured

    @staticmethod
    def priority_range():
        return 0, -3

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        with card.lock:
            self.clock |= event.clock

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())

    def synchronize(self):
        card.wait("Stream.synchronize", self.clock)


class Event:
    def __init__(self, enable_timing=False, blocking=False):
        self.clock, self._is_timed, self._recorded_at = Counter(), enable_timing, None

    def record(self, stream=None):
        with card.lock:
            self.clock = (stream or card.stream).clock.copy()
        self._recorded_at = time.perf_counter()

    def wait(self, stream=None):
        (stream or card.stream).wait_event(self)

    def synchronize(self):
        card.wait("Event.synchronize", self.clock)

    def query(self):
        card.refuse_in_capture("Event.query")
        card.catch_up(self.clock)
        return True

    def elapsed_time(self, end):
        if not all(event._is_timed and event._recorded_at for event in (self, end)):
            raise RuntimeError("both events must be recorded, with enable_timing=True")
        if not self.clock | end.clock <= card.host_clock:
            raise RuntimeError("both events must be completed before calculating elapsed time")
        return 1000 * (end._recorded_at - self._recorded_at)


class Card:
    """What tests read, all since the last `reset`:

    syncs          a `Sighting` for each time that the host waited for the device
    num_launches   operators, copies and kernels outside graphs
    num_replays    of graphs
    num_captures
    priorities     by a thread's name, those of the streams that its work ran on

    `races` outlast a `reset`: uses of memory that nothing orders after another stream's write,
    and pinned memory that changed while an upload might still be reading it.
    """

    def __init__(self):
        self.is_plugged_in = False
        self.lock = threading.RLock()
        self.default_stream = Stream()
        self.host_clock = Counter()
        self.captures = []  # the graphs, in all threads
        self._device_clock = Counter()
        self._transfers = []  # (stream, launch, what to do once the host knows that it has ended)
        self._thread = threading.local()

    def reset(self):
        self.syncs, self.priorities = [], defaultdict(set)
        self.num_launches = self.num_replays = self.num_captures = 0

    @contextmanager
    def plugged_in(self):
        self.reset()
        self.races, self.is_plugged_in = [], True
        try:
            yield
        finally:
            self.is_plugged_in = False
            self.captures.clear()
            self.catch_up(self._device_clock)

    @property
    def stream(self):
        return getattr(self._thread, "stream", self.default_stream)

    @contextmanager
    def using(self, stream):
        before, self._thread.stream = self.stream, stream or self.stream
        try:
            yield
        finally:
            self._thread.stream = before

    def enqueue(self, what, used, written, is_replay=False):
        """Books one launch on the current stream. It is given storages."""
        stream = self.stream
        with self.lock:
            self.num_replays += is_replay
            self.num_launches += not is_replay
            self.priorities[threading.current_thread().name].add(stream.priority)
            self._device_clock[stream] = stream.clock[stream] = stream.clock[stream] + 1
            for storage in used:
                writer, launch = getattr(storage, "last_write", (stream, 0))
                if launch > max(stream.clock[writer], self.host_clock[writer]):
                    self.races.append(
                        Sighting.here(f"{what} may run before another stream's write")
                    )
            for storage in written:
                storage.last_write = stream, stream.clock[stream]

    def once_ended(self, finish):
        """Calls `finish` when the host first knows that the last launch has ended."""
        with self.lock:
            self._transfers.append((self.stream, self.stream.clock[self.stream], finish))

    def synchronize(self, device=None):
        for graph in self.captures:  # in any thread, since the device includes its stream
            graph.fail("torch.cuda.synchronize")
        self.wait("torch.cuda.synchronize", self._device_clock)

    def wait(self, what, clock=None):
        """The host waits, by default for the current stream."""
        self.refuse_in_capture(what)
        self.syncs.append(Sighting.here(what))
        self.catch_up(self.stream.clock if clock is None else clock)

    def refuse_in_capture(self, what):
        for graph in self.captures:
            if graph.thread is threading.current_thread() or graph.error_mode == "global":
                graph.fail(what)

    def catch_up(self, clock):
        with self.lock, on_the_host(), torch.inference_mode():
            self.host_clock |= clock
            transfers, self._transfers = self._transfers, []
            for stream, launch, finish in transfers:
                if launch <= self.host_clock[stream]:
                    finish()
                else:
                    self._transfers.append((stream, launch, finish))


card = Card()
