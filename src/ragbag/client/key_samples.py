"""Keys that a server knows, for the load generator. No call lists them, but a search answers in them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ragbag.client.async_client import AsyncClient
from ragbag.core.description import Description
from ragbag.core.errors import InvalidRequest

MOST_KEYS = 65_536


async def sample_keys(
    client: AsyncClient, model: Description, random: np.random.Generator
) -> dict[str, NDArray[Any]]:
    """For each table with keys, those of the rows nearest to a random vector."""
    features = {feature.table: name for name, feature in model.features.items()}
    samples = {}
    for table in model.keys:
        query, count = random.standard_normal(model.tables[table].dim), MOST_KEYS
        while table not in samples:
            try:
                samples[table] = (await client.top_k(features[table], query, k=count, metric="cosine")).ids
            except InvalidRequest:  # the reply may be past the server's limit
                if not (count := count // 16):
                    raise
    return samples
