"""top_k by brute force in numpy, with the same order of sums as the kernel, so the bits must agree."""

import numpy as np


def _sum_in_kernel_order(products):
    padded = np.pad(products, [(0, 0), (0, -products.shape[1] % 8)])
    s = np.cumsum(padded.reshape(len(padded), padded.shape[1] // 8, 8), axis=1)[:, -1].T
    return ((s[0] + s[4]) + (s[2] + s[6])) + ((s[1] + s[5]) + (s[3] + s[7]))


def all_scores(rows, query, cosine, biases=None):
    rows, query = rows.astype(np.float64), query.astype(np.float64)
    scores = _sum_in_kernel_order(rows * query)
    if biases is not None:
        scores += biases.reshape(-1)
    if cosine:
        norms = np.sqrt(_sum_in_kernel_order(rows * rows) * np.cumsum(query * query)[-1])
        scores = np.divide(scores, norms, out=np.zeros_like(scores), where=norms > 0)
    with np.errstate(over="ignore"):
        return scores.astype(np.float32) + np.float32(0)


def brute_force(rows, queries, k, *, cosine=False, exclude=None, allow=None, biases=None):
    """Flat ids and scores, and one length a query. `allow` is ids."""
    ids, scores = [], []
    for position, query in enumerate(queries):
        scored = all_scores(rows, query, cosine, biases)
        order = np.argsort(-scored, kind="stable")
        if allow is not None:
            order = order[np.isin(order, allow)]
        ids.append(order[~np.isin(order, exclude[position] if exclude else [])][:k])
        scores.append(scored[ids[-1]])
    return np.concatenate(ids), np.concatenate(scores), np.array([len(best) for best in ids])


def assert_same_answer(got, wanted):
    """Each is a result with ids, scores and lengths, or a tuple of them."""
    got, wanted = ((x if isinstance(x, tuple) else (x.ids, x.scores, x.lengths)) for x in (got, wanted))
    np.testing.assert_array_equal(got[2], wanted[2])
    np.testing.assert_array_equal(got[0], wanted[0])
    assert got[1].tobytes() == wanted[1].tobytes()
