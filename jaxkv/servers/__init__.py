"""Asynchronous parameter servers on Ray, and the table that lives on them."""

from jaxkv.servers._cluster import LOOPBACK_ENVIRONMENT, start_on_loopback
from jaxkv.servers._exchange import pull_from_servers, push_to_servers
from jaxkv.servers._group import AsyncGroup
from jaxkv.servers._remote_table import RemoteTable
