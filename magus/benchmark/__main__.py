"""The process of one arm, which measures the plan in the file that it is given."""

import sys
from contextlib import suppress
from pathlib import Path

with suppress(KeyboardInterrupt):  # its parent reports that; the import alone takes seconds
    from magus.benchmark.local import carry_out

    carry_out(Path(sys.argv[1]))
