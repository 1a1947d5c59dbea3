"""Asynchronous parameter servers on Ray, and the table that lives on them.

The `Partitioner` gives each of `S` servers every `S`-th row of a table, as a `Shard`. A server
takes one call at a time. Each call that changes something has a ticket, so it does no harm if Ray
sends it twice. The `Client` holds a push for a moment, to send it with a pull.
"""

from ._cluster import given_address, private_environment, start_on_loopback
from ._exchange import pull_from_servers, push_to_servers
from ._group import AsyncGroup
from ._remote_table import RemoteTable
