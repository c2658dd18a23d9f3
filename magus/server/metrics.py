"""What /metrics shows."""

from collections.abc import Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from magus.server.worker_protocol import Backend

_BUCKETS_S = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)
_BATCH_BUCKETS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
_OF_WORKERS = {
    "running_calls": (GaugeMetricFamily, "Model calls in the batch."),
    "waiting_calls": (GaugeMetricFamily, "Model calls that wait for room in the KV pool."),
    "pinned_tokens": (GaugeMetricFamily, "KV that running calls hold."),
    "pool_tokens": (GaugeMetricFamily, "The size of the KV pool."),
    "preemptions": (CounterMetricFamily, "Calls that gave up their KV for a while."),
    "encoded_pieces": (CounterMetricFamily, "Misses of the encoder cache."),
}


class Metrics(Collector):
    def __init__(self, backend: Backend) -> None:
        self._backend, self.registry = backend, CollectorRegistry()
        ours: dict[str, Any] = {"namespace": "magus", "registry": self.registry}
        timed: dict[str, Any] = ours | {"labelnames": ["model"], "buckets": _BUCKETS_S}
        self.responses = Counter("responses", "Ended requests.", ["route", "status"], **ours)
        self.first_token = Histogram("first_token_seconds", "To the first of the text.", **timed)
        self.latency = Histogram("request_seconds", "To the end of the answer.", **timed)
        self.running = Gauge("running_requests", "Requests at work.", **ours)
        self.queued = Gauge("queued_requests", "Requests that wait for their turn.", **ours)
        self._depth = Histogram("search_depth", "Of the deepest node.", buckets=range(9), **ours)
        self._tokens = {
            f"{kind}_tokens": Counter(f"{kind}_tokens", meaning, **ours)
            for kind, meaning in [
                ("prompt", "Of the calls of answered requests."),
                ("cached", "Prompt tokens whose KV was already there."),
                ("generated", "Of the calls of answered requests."),
            ]
        }
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def count(self, reply: dict[str, Any]) -> None:
        for name, counter in self._tokens.items():
            counter.inc(reply["usage"][name])
        depths: list[int] = []
        for node in reply["trace"]["nodes"] if "trace" in reply else ():
            depths.append(0 if node["parent"] is None else 1 + depths[node["parent"]])
        if depths:
            self._depth.observe(max(depths))

    def collect(self) -> Iterator[Metric]:
        workers = self._backend.gauges()
        for name, (kind, meaning) in _OF_WORKERS.items():
            family = kind(f"magus_{name}", meaning, labels=["replica"])
            for replica, gauges in workers.items():
                family.add_metric([replica], getattr(gauges, name))
            yield family
        batch = HistogramMetricFamily("magus_batch_size", "Calls in a step.", labels=["replica"])
        for replica, gauges in workers.items():
            steps = gauges.steps_by_size.items()
            buckets = [(str(b), sum(n for size, n in steps if size <= b)) for b in _BATCH_BUCKETS]
            buckets.append(("+Inf", sum(n for _, n in steps)))
            batch.add_metric([replica], buckets, sum(size * n for size, n in steps))
        yield batch
