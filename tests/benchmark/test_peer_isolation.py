import os
from contextlib import closing

import psutil
import pytest

from bench.peers.isolation import Isolated


def test_a_peer_lives_in_its_own_process_until_it_is_closed():
    with closing(Isolated(os.getpid)) as peer:
        with pytest.raises(ZeroDivisionError):
            peer.run(divmod, 0)
        assert (pid := peer.run(int)) != os.getpid()
        assert psutil.pid_exists(pid)
    assert not psutil.pid_exists(pid)
