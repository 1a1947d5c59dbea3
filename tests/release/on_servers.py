"""Takes up a release's checkpoints on servers: `on_servers.py STATES RESULT`."""

import pickle
import sys
from pathlib import Path

import jaxkv
from tests.release import cases

if __name__ == "__main__":
    states, result = map(Path, sys.argv[1:])
    outcomes = {}
    for name in cases.ON_SERVERS:
        case = cases.on_servers(name, num_servers=3)  # One more than wrote them.
        outcomes[name] = case.finish(jaxkv.restore(states / name / "checkpoint", case.start()))
    result.write_bytes(pickle.dumps(outcomes))
