"""The process that keeps a job's Ray running, until its input closes."""

import sys
from pathlib import Path

from jaxkv.distributed import Mailbox
from jaxkv.servers import start_on_loopback

if __name__ == "__main__":
    mailbox = Mailbox(Path(sys.argv[1]))
    mailbox.post("ray", start_on_loopback(str(mailbox.path)))
    sys.stdin.read()
