"""The figures as tables and as a plot."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from magus import terminal
from magus.benchmark.traffic import Figures, describe
from magus.benchmark.workloads import Load

FORMAT = 1
_PERCENTILES = ("p50", "p95", "p99")
_ENGINES = ("towers", "prefill", "decode")


def failures(results: Sequence[Figures]) -> list[str]:
    return [
        *(f"{_name(result)}: {result['error']}" for result in results if "error" in result),
        *(
            f"{name}, {load}: {count} failed: {cause}"
            for name, load, run in _runs(results)
            for cause, count in run["failures"].items()
        ),
    ]


def tables(results: Sequence[Figures]) -> str:
    speed, inside, ceilings = [], [], []
    for name, load, run in _runs(results):
        row = {"workload": name, "load": load}
        speed.append(
            row
            | {"done": f"{run['finished']}/{run['requests']}"}
            | {"first token, s: p50 p95 p99": _percentiles(run["first_token_s"])}
            | {"total, s: p50 p95 p99": _percentiles(run["total_s"])}
            | {"req/s": f"{run['requests_per_s']:.2f}", "tokens/s": f"{run['tokens_per_s']:.1f}"}
            | {"tokens in, out": _tokens_each(run)}
            | _cells(run, slowdown=("slowdown", "{:.2f}x"))
            | _cells(run, peak_gib=("peak GiB", "{:.2f}"), gpu_gib=("GPU GiB", "{:.2f}"))
        )
        if load != "cold" and (engines := run.get("engines")):
            shares = "{share_of_time:.0%} ({share_of_ceiling:.0%})"
            stages = ", ".join(f"{stage} {s:.3f}" for stage, s in run["stages_s"].items())
            inside.append(
                row
                | {e: shares.format(**engines[e]) if e in engines else "-" for e in _ENGINES}
                | _cells(run, share_outside_engines=("outside", "{:.1%}"))
                | {"stages, s a request": stages.replace("answer: ", "") or "-"}
            )
    for result in (result for result in results if "load_s" in result):
        rates = {"read_gb_s": ("read GB/s", "{:.1f}"), "matmul_gop_s": ("matmul GOP/s", "{:,.0f}")}
        loading = _cells(result, load_s=("loading, s", "{:.2f}"), **rates)
        ceilings.append({"workload": _name(result)} | loading)
    parts = [_table(speed)] if speed else []
    if inside:
        parts.append(f"Share of the time (and of the hardware's ceiling):\n{_table(inside)}")
    return "\n\n".join(parts + [_table(ceilings)] * bool(ceilings))


def plot(results: Sequence[Figures], title: str, path: Path) -> None:
    """Of the warm runs."""
    from matplotlib.figure import Figure

    warm = [row for row in _runs(results) if row[1] != "cold" and row[2]["finished"]]
    runs, rows = [run for _, _, run in warm], range(len(warm))
    has_engines = any("engines" in run for run in runs)
    figure = Figure((10 + 3 * has_engines, 1.8 + 0.4 * len(runs)), layout="constrained")
    latency, throughput, *inside = figure.subplots(1, 2 + has_engines, sharey=True)
    for key, label, offset in (("first_token_s", "first token", -0.2), ("total_s", "total", 0.2)):
        medians_s = [run[key]["p50"] for run in runs]
        tails_s = [[0.0] * len(runs), [max(0, run[key]["p99"] - run[key]["p50"]) for run in runs]]
        latency.barh([row + offset for row in rows], medians_s, 0.4, xerr=tails_s, label=label)
    latency.set_yticks(rows, [f"{name}, {load}" for name, load, _ in warm], parse_math=False)
    latency.set_xlabel("seconds: p50, and a line to p99")
    latency.invert_yaxis()
    throughput.barh(rows, [run["requests_per_s"] for run in runs], color="grey")
    throughput.set_xlabel("requests a second")
    for axes in inside:
        filled = [0.0] * len(runs)
        for engine, colour in zip(_ENGINES, ("C2", "C4", "C9"), strict=True):
            shares = [run["engines"].get(engine, {}).get("share_of_time", 0) for run in runs]
            axes.barh(rows, shares, left=filled, color=colour, label=engine)
            filled = [left + share for left, share in zip(filled, shares, strict=True)]
        axes.set(xlabel="share of the time", xlim=(0, 1))
    figure.legend(loc="outside lower center", ncols=5, frameon=False)
    figure.suptitle(title, parse_math=False)
    figure.savefig(path)


def _name(result: Figures) -> str:
    without = f" without {result['without']}" if result["without"] else ""
    return f"{result['workload']} on {result['runs_on']}{without}"


def _runs(results: Sequence[Figures]) -> Iterator[tuple[str, str, Figures]]:
    for result in (result for result in results if "error" not in result):
        yield _name(result), "cold", result["cold"]
        for run in result["warm"]:
            yield _name(result), describe(Load(*(run[key] for key in Load._fields))), run


def _percentiles(spread: Figures | None) -> str:
    return " ".join(f"{spread[key]:6.3f}" for key in _PERCENTILES) if spread else "-"


def _tokens_each(run: Figures) -> str:
    counts = (run["usage"][key] for key in ("prompt_tokens", "generated_tokens"))
    return " ".join(f"{count / max(1, run['finished']):.0f}" for count in counts)


def _cells(figures: Figures, **columns: tuple[str, str]) -> dict[str, str]:
    """Those of the columns, each a heading and a format, that there is a figure for."""
    return {head: form.format(figures[k]) for k, (head, form) in columns.items() if k in figures}


def _table(rows: list[dict[str, str]]) -> str:
    heads = list(dict.fromkeys(head for row in sorted(rows, key=len, reverse=True) for head in row))
    return terminal.table(heads, [[row.get(head, "-") for head in heads] for row in rows])
