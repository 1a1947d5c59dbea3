"""Asynchronous parameter servers on Ray, and the table that lives on them."""

from ._cluster import LOOPBACK_ENVIRONMENT, start_on_loopback
from ._exchange import pull_from_servers, push_to_servers
from ._group import AsyncGroup
from ._remote_table import RemoteTable
