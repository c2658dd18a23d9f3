"""A peer gets its best settings, even if the machine slows down while they are tried."""

from itertools import count

import pytest

from bench.peers.trials import STEPS, Entrant

COST_S = {"first": 1.0, "best": 0.85, "second": 0.95, "far behind": 3.0}


@pytest.mark.parametrize("drift", [0.93, 1, 1.08])
def test_the_fastest_settings_win_whichever_way_the_machine_drifts(drift):
    runs, running = count(), []

    class Peer:
        def __init__(self, settings):
            self.cost_s = COST_S[settings["kind"]]
            running.append(self)
            assert len(running) <= 2

        def decode_s(self, prefix, calls):
            return self.cost_s * drift ** next(runs) * STEPS

        def close(self):
            running.remove(self)

    changes = [{"kind": kind} for kind in ("far behind", "best", "second")]
    entrant = Entrant(Peer, {"kind": "first"}, [], changes)
    entrant.fit_to_decoding(branches=1)
    assert (entrant.settings, running) == ({"kind": "best"}, [])
    assert set(entrant.trial_s) == {f"kind={kind}" for kind in COST_S}
