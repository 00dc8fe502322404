"""Both clients on both transports, behind one interface."""

import asyncio

import ragbag

KINDS = "sync-unary", "sync-stream", "async-unary", "async-stream"


class Blocking:
    """An AsyncClient behind Client's methods, so that one test covers both."""

    def __init__(self, address, **options):
        self._runner = asyncio.Runner()
        self._client = ragbag.AsyncClient(address, **options)

    def __getattr__(self, name):
        return lambda *args, **kwargs: self._runner.run(getattr(self._client, name)(*args, **kwargs))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
        self._runner.close()


def make_client(kind, address, **options):
    return (Blocking if "async" in kind else ragbag.Client)(address, stream="stream" in kind, **options)
