"""Callers that behave, and the judge of what they get."""

import asyncio
from collections import Counter
from contextlib import AsyncExitStack

import tritonclient.grpc.aio as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import ragbag
from soak.cases import NAME, bits_of

PATIENCE = 30
ROUTES = "unary", "stream", "open inference"
SHORT_TIMEOUTS = 0.002, 0.02
# Otherwise all channels share one connection, and so one worker.
OWN_SOCKET = [("grpc.use_local_subchannel_pool", 1)]


class Judge:
    """Knows which revisions may answer, and which failures the soak has given cause for."""

    def __init__(self, models, first):
        self.models = models
        # Those from `settled` on may be serving.
        self.history, self.settled = [first], 0
        self.excused = set()
        self.tally = Counter()

    def answer(self, case, since, revision, bits):
        assert revision in self.history[since:], f"revision {revision} answered after it had been replaced"
        assert bits == case.bits(case.on(self.models[revision])), f"the bits differ for {case}"

    def failure(self, case, error, also_excused=()):
        """Returns the outcome's name."""
        if error.status in self.excused or error.status in also_excused:
            return error.status
        try:
            case.on(self.models[self.history[-1]])
        except ragbag.RagbagError as local:
            wanted = local.status, str(local)
        else:
            wanted = "an answer"
        assert (error.status, str(error)) == wanted, f"{case.operator} gave {error!r}, and not {wanted}"
        return "refused"


class Routes(AsyncExitStack):
    """A client for each route. None retries, since that would hide a failure."""

    def __init__(self, address, judge, connections):
        super().__init__()
        self._address, self._judge, self._connections = address, judge, connections

    async def __aenter__(self):
        options = {"retries": 0, "connections": self._connections}
        self._clients = {
            (route, timeout): await self.enter_async_context(
                ragbag.AsyncClient(self._address, timeout=timeout, stream=route == "stream", **options)
            )
            for route in ("unary", "stream")
            for timeout in (PATIENCE, *SHORT_TIMEOUTS)
        }
        self._tritons = [
            await self.enter_async_context(
                triton.InferenceServerClient(self._address, channel_args=OWN_SOCKET)
            )
            for _ in range(self._connections)
        ]
        return self

    async def call(self, rng, case):
        """Sends the case by some route, patiently or not, and has its outcome judged."""
        judge, route, manner = self._judge, ROUTES[rng.integers(len(ROUTES))], rng.random()
        timeout = rng.choice(SHORT_TIMEOUTS).item() if manner < 0.1 else PATIENCE
        cancel_after = 0.01 * rng.random() ** 2 if manner > 0.9 else None
        since = judge.settled
        try:
            async with asyncio.timeout(cancel_after):
                revision, bits = await self._send(route, case, timeout, rng.integers(len(self._tritons)))
        except TimeoutError:
            outcome = "cancelled"
        except ragbag.RagbagError as error:
            outcome = judge.failure(case, error, () if timeout == PATIENCE else ["DEADLINE_EXCEEDED"])
        else:
            judge.answer(case, since, revision, bits)
            outcome = case.operator
        judge.tally[route, outcome] += 1

    async def _send(self, route, case, timeout, connection):
        if route != "open inference":
            result = await case.on(self._clients[route, timeout])
            return result.revision, case.bits(result)
        inputs = [
            triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
            for name, array in case.tensors.items()
        ]
        try:
            result = await self._tritons[connection].infer(
                NAME, inputs, parameters=case.parameters, client_timeout=timeout
            )
        except InferenceServerException as failure:
            error = ragbag.RagbagError(failure.message())
            error.status = failure.status().removeprefix("StatusCode.")
            raise error from None
        response = result.get_response()
        arrays = {output.name: result.as_numpy(output.name) for output in response.outputs}
        return response.parameters["revision"].string_param, bits_of(arrays)
