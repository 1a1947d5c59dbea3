"""The process that keeps a job's Ray running, until its input closes."""

import signal
import sys
from pathlib import Path

from jaxkv.distributed import Mailbox
from jaxkv.store.servers import start_on_loopback

if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: None)  # The workers may yet want to save.
    mailbox = Mailbox(Path(sys.argv[1]))
    mailbox.post("ray", start_on_loopback(str(mailbox.path)))
    sys.stdin.read()
