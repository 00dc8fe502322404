"""Clients with the same methods, arguments and errors as a local model."""

from ragbag.client.async_client import AsyncClient
from ragbag.client.sync_client import Client

__all__ = ["AsyncClient", "Client"]
