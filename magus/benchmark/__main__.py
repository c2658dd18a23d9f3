"""The process of one arm, which measures the plan in the file that it is given."""

import signal
import sys
from pathlib import Path

if __name__ == "__main__":
    # Its parent tidies up after Ctrl-C, and this one ends in silence, even inside an import.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    from magus.benchmark.local import carry_out

    carry_out(Path(sys.argv[1]))
