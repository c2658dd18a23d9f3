"""Adds a stage that has ended to the four files of the output folder.

A copy of the results stays in the work folder, for hosts that empty the other between calls.

    python -m bench.gpu.results WORK OUT STAGE STATUS SECONDS
"""

import fcntl
import json
import sys
import time
from pathlib import Path
from typing import Any

from bench.gpu import targets

_LOG_LINES = 2000  # of each stage


def add(work: Path, out: Path, stage: str, status: str, seconds: int) -> None:
    copies = [work / "results.json", out / "results.json"]
    earlier = [item for path in copies for item in _read(path).items()]
    results = dict(sorted(earlier, key=lambda item: item[1]["ended_at"]))
    record = {"status": status, "seconds": seconds, "ended_at": time.time()}
    if not status.startswith("not run"):
        results.pop(stage, None)
        results[stage] = _read(work / "stages" / f"{stage}.json") | record
    else:  # which must not cost an earlier result
        results.setdefault(stage, record)
    for path in copies:
        _write(path, json.dumps(results, indent=2))

    # A target may compare two stages, so only those count that ran as the latest did.
    ran_on = {name: _ran_on(entry) for name, entry in results.items() if "setup" in entry}
    latest = next(reversed(ran_on.values()), "nothing")
    verdicts = dict(targets.verdicts({k: results[k] for k in ran_on if ran_on[k] == latest}))
    _write(out / "targets.json", json.dumps(verdicts, indent=2))
    lines = [f"{name}: {entry['status']} ({entry['seconds']} s)" for name, entry in results.items()]
    words = {True: "met", False: "missed", None: "not measured"}
    lines += [
        f"\nThe targets for an H100, on {latest}:",
        *(f"{k}: {words[v['met']]} ({v['value']} for {v['target']})" for k, v in verdicts.items()),
    ]
    _write(out / "summary.txt", "\n".join(lines))

    lines = []
    for log in sorted((work / "stages").glob("*.log")):
        lines += [f"==== {log.stem}", *log.read_text(errors="replace").splitlines()[-_LOG_LINES:]]
    _write(out / "log.txt", "\n".join(lines))


def _ran_on(entry: dict[str, Any]) -> str:
    return (entry["setup"]["gpu"] or "a CPU") + " at tiny sizes" * entry["tiny"]


def _read(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text()) if path.exists() else {}


def _write(path: Path, text: str) -> None:
    (draft := path.with_suffix(".part")).write_text(text + "\n")
    draft.replace(path)


if __name__ == "__main__":
    work, out, stage, status, seconds = sys.argv[1:]
    with Path(work, "results.lock").open("w") as lock:  # some stages run side by side
        fcntl.flock(lock, fcntl.LOCK_EX)
        add(Path(work), Path(out), stage, status, int(seconds))
