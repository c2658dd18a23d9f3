"""Ending a server or a replica that cannot go on."""

import os
import threading
import time
from collections.abc import Callable

from magus.server.errors import log

_WATCH_S = 0.5
_LAST_WORDS_S = 2  # for /health and the requests in flight to say what happened


def watch(trouble: Callable[[], str | None]) -> None:
    """Ends the process after a fault that it cannot outlive, for its supervisor to start anew."""

    def run() -> None:
        while not (cause := trouble()):
            time.sleep(_WATCH_S)
        log.critical("%s; ending the process", cause)
        time.sleep(_LAST_WORDS_S)
        os._exit(1)  # a stalled thread cannot be joined

    threading.Thread(target=run, name="magus-watch", daemon=True).start()
