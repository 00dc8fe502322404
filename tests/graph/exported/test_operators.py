"""Each operator against torch. Export is slow, so a family's cases are the outputs of one module."""

import math

import pytest
import torch
from support.exported import Function, Lowered, differences, save_function
from torch import nn
from torch.nn import functional as F

from ragbag.loading.example.exporting import free_steps

EXAMPLE = (4, 7)
SIZES = [(1, 5), (7, 4), (6, 11)]


def tensors(rows, length):
    generator = torch.Generator().manual_seed(100 * rows + length)
    return {
        "x": torch.randn(rows, length, 6, generator=generator),
        "v": torch.randn(rows, 6, generator=generator),
        "ids": torch.randint(10, (rows, length), generator=generator),
        "k": torch.randint(4, (rows,), generator=generator),
    }


def arithmetic(m, x, v, ids, k):
    w, n, mask = v.flip(1), ids - 4, ids > 4
    unary = (
        "neg abs sign sqrt rsqrt exp exp2 expm1 log log2 log10 log1p tanh sigmoid erf erfc sin cos tan atan"
    )
    unary += " asin acos sinh cosh asinh atanh floor ceil round trunc frac reciprocal square logit"
    unary += " acosh arcsin arccos arctan arcsinh arccosh arctanh deg2rad rad2deg"
    binary = "add sub mul div fmod remainder floor_divide maximum minimum fmax fmin eq ne lt le gt ge"
    odd = torch.stack([v.log(), 1 / (v * 0), v])
    edges = torch.cat([v, v * 0, 1 / (v * 0), v * 1e30, v * 1e-30], 1)
    across, down = torch.cat([edges, v * math.nan], 1)[:, None], edges[:, :, None]
    return {
        **{name: getattr(torch, name)(down, across) for name in ("atan2", "arctan2", "hypot", "isclose")},
        "copysign": torch.copysign(across, down) + torch.copysign(across, -0.0),
        "loosely_close": torch.isclose(across.mT, across, rtol=0.3, atol=0.1, equal_nan=True),
        "int_atan2": torch.atan2(n, n.flip(1)),
        **{name: getattr(torch, name)(v) for name in unary.split()},
        **{name: getattr(torch, name)(v, w) for name in [*binary.split(), "logaddexp", "xlogy"]},
        **{f"int_{name}": getattr(torch, name)(n, 2 * n.flip(1) + 1) for name in binary.split()},
        **{
            name: getattr(torch, name)(odd)
            for name in ("isnan", "isinf", "isfinite", "isneginf", "nan_to_num")
        },
        **{f"pow{p}": v**p for p in (0, 1, 2, 3, 4, 0.5, -0.5, -1, -2, 1.5)},
        **{f"round{d}": (v * 100).round(decimals=d) for d in (1, -1)},
        **{f"{mode}": torch.div(v, 0.3, rounding_mode=mode) for mode in ("floor", "trunc")},
        "int_trunc": torch.div(n, 3, rounding_mode="trunc"),
        "int_scalars": n % 3 + n // -2 + n % -4 + n**3 + n.abs() + n.sign() + n.floor(),
        "powers": 2**v + v.abs() ** w,
        "alpha": torch.add(v, w, alpha=2) + torch.rsub(v, w, alpha=3) + (1 - v),
        "promotion": n * 0.5 + mask + (n < 0.5) + n / 2,
        "bools": (mask + (ids > 7)) ^ (mask * (ids < 8)) | ~mask & (ids == 1),
        "bits": (n & 6) + (n | 3) + (n ^ ids) + ~n + (n << 2) + (n >> 1),
        "logic": torch.logical_xor(torch.logical_and(n, mask), torch.logical_not(n)),
        "clamps": v.clamp(-0.5, 0.5) + v.clamp(min=w) + v.clamp_max(0.1) + v.clamp_min(0.2),
        "int_clamp": n.clamp(0, 3),
        "choices": torch.where(mask, n, 0.5) + torch.where(mask, 1, 2) + n.masked_fill(mask, 7),
        "mixes": torch.lerp(v, w, 0.3) + torch.addcmul(v, v, w, value=2) + torch.addcdiv(v, w, v),
        "casts": (v * 3).long() + v.bool().int() + v.double().float().type_as(ids),
        "narrow_casts": (n * 100).to(torch.int8).long() + (n * 100).to(torch.uint8) + (n * 2**30).int(),
        "narrow_sums": (n.int() * 2_000_000_011 % 1000).long() + (ids.to(torch.uint8) - 5) // 2,
        "sizes": x / x.size(1) + x.size(1) ** 0.5 + x.size(1) // 2 + x.size(0) % 2 + 1 / x.size(1),
    }


ACTIVATIONS = [
    *(nn.ReLU(), nn.ReLU6(), nn.LeakyReLU(0.2), nn.PReLU(), nn.PReLU(6), nn.RReLU(), nn.ELU(0.7), nn.SELU()),
    *(nn.CELU(0.7), nn.GELU(), nn.GELU("tanh"), nn.SiLU(), nn.Mish(), nn.Softplus(2, 5), nn.Softsign()),
    *(
        nn.Hardtanh(-1, 2),
        nn.Hardsigmoid(),
        nn.Hardswish(),
        nn.Hardshrink(),
        nn.Softshrink(),
        nn.Tanhshrink(),
    ),
    *(nn.LogSigmoid(), nn.Sigmoid(), nn.Tanh(), nn.Threshold(0.1, 3), nn.GLU(), nn.Softmax(1), nn.Softmin(1)),
    *(nn.LogSoftmax(1), nn.Dropout(), nn.AlphaDropout(), nn.Identity()),
    *(kind(inplace=True) for kind in (nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.RReLU, nn.ELU, nn.SELU, nn.CELU)),
    *(
        kind(inplace=True)
        for kind in (nn.SiLU, nn.Mish, nn.Hardtanh, nn.Hardsigmoid, nn.Hardswish, nn.Dropout)
    ),
]


def activations(m, x, v, ids, k):
    found = {f"{index} {type(layer).__name__}": layer(v * 4) for index, layer in enumerate(m.layers)}
    return found | {"softmax_inside": x.softmax(1), "log_softmax_inside": x.log_softmax(1)}


def reductions(m, x, v, ids, k):
    edges, mask = torch.tensor([1, 4, 4, 8]), ids > 2
    plain = "sum mean prod amax amin argmax argmin var std logsumexp cumsum cumprod argsort norm"
    return {
        **{name: getattr(x, name)(dim=1) for name in plain.split()},
        **{f"all_{name}": getattr(v, name)() for name in ("sum", "mean", "max", "min", "argmax", "std")},
        **{
            f"norm{p}": torch.linalg.vector_norm(x, p, (1, 2), True)
            for p in (0, 1, 2, 3, math.inf, -math.inf)
        },
        **{f"{name}{i}": each for name in ("max", "min") for i, each in enumerate(getattr(x, name)(1, True))},
        **{f"sort{i}": each for i, each in enumerate(ids.sort(dim=1, descending=True, stable=True))},
        **{f"topk{i}": each for i, each in enumerate((*x.topk(3, 1), *v.topk(2, largest=False)))},
        **{f"var_mean{i}": each for i, each in enumerate(torch.var_mean(x, (1, 2), correction=0))},
        **{f"aminmax{i}": each for i, each in enumerate(x.aminmax(dim=1))},
        **{f"median{i}": each for i, each in enumerate((*x.median(1), *(x + 1.5).log().median(2, True)))},
        "int_median": ids.median(1).values,
        "all_median": v.median(),
        "several": x.sum((1, -1), keepdim=True) + x.mean((1, 2), keepdim=True),
        "biased": x.var(1, unbiased=False),
        "counts": mask.sum(1) + mask.any(1) + 2 * mask.all(1) + ids.count_nonzero(1) + mask.cumsum(1)[:, -1],
        "typed_sum": ids.sum(1, dtype=torch.float32),
        "nanmean": x.log().nanmean(1),
        "nansum": x.log().nansum(1),
        "empty_logsumexp": x.masked_fill(x < 1, -math.inf).logsumexp(1),
        "diff": x.diff(dim=1),
        "bucketize": torch.bucketize(ids, edges) + 10 * torch.bucketize(ids, edges, right=True),
        "searchsorted": torch.searchsorted(v.sort(1).values, x[:, 0].contiguous()),
        "isin": torch.isin(ids, edges),
        "linalg_norm": torch.linalg.norm(x, dim=(1, 2)) + torch.linalg.norm(v, 1, dim=1),
        "normalize": F.normalize(x, dim=-1),
        "cosine": F.cosine_similarity(x, v[:, None], -1),
        "distances": F.pairwise_distance(v, x[:, 0]) + torch.cdist(x, v[:, None]).sum((1, 2)),
    }


def shapes(m, x, v, ids, k):
    rows, length, _ = x.shape
    channels = x.transpose(1, 2)
    return {
        "views": x.view(rows, -1, 2, 3).permute(0, 3, 1, 2).flatten(2).unsqueeze(-1).squeeze(-1),
        "merged": x.reshape(-1, 6).unflatten(1, (2, -1)).view_as(x),
        "squeeze": v[:, None, :, None].squeeze((1, 2, 3)),
        "transposes": x.mT.movedim(1, 2).swapaxes(0, 1)[0].T.t(),
        "expand": v[:, None].expand(-1, length, -1) + v[:, None].expand_as(x),
        "repeat": x.repeat(1, 2, 3) + v[:, None].repeat(1, 2 * length, 3) + x.tile(2, 3),
        "interleave": x.repeat_interleave(2, 1),
        "interleave_each": v.repeat_interleave(torch.tensor([1, 0, 2, 1, 3, 1]), 1, output_size=8),
        **{f"slice{i}": x[:, cut] for i, cut in enumerate(map(slice, (1, None, -2, 1), (None, -1, None, 3)))},
        "strided": x[:, 1::2, ::4],
        "past_the_end": v[:, 2:100],
        "empty": v[:, 4:2],
        "by_size": m.positions[:length] + x[:, length - 1 :] + x[:, : length // 2].sum(1, keepdim=True),
        "select": x[:, 0] + x[:, -1] + x[:, length - 2] + x.narrow(1, -2, 1)[:, 0],
        "split": torch.cat([*x.split(4, 2)[::-1], *x.split([1, 5], -1), *x.chunk(4, 2)[::-1]], 2),
        "tensor_split": torch.cat([*v.tensor_split(4, 1)[::-1], *v.tensor_split([1, 4], 1)[::-1]], 1),
        "stack": torch.stack(v.unbind(1)[::-1], -1),
        "mixed_cat": torch.cat([ids, v, torch.empty(0)], 1),
        "stacks": torch.hstack([v, torch.column_stack([k, v])]),
        "flip": x.flip(1, 2),
        "roll": x.roll((1, -8), (1, 2)),
        "pad": F.pad(x, (1, -2, 2, 1), value=3),
        **{mode: F.pad(channels, (2, 1), mode) for mode in ("reflect", "replicate", "circular")},
        "diagonal": (x @ channels).diagonal(1, 1, 2),
        "fixed_diagonal": (channels @ x).diagonal(-2, 1, 2),
        "unfold": x.unfold(2, 3, 2),
        "triangles": (x @ channels).tril(-1) + 2 * (x @ channels).triu(1) + x.new_ones(length, length).triu(),
        "filled": torch.zeros(rows, 6)
        + torch.full((rows, 1), 2.5)
        + torch.ones_like(v)
        + v.new_full((6,), 3),
        "full_like": torch.full_like(ids, 3),
        "arange": torch.arange(length) + torch.arange(length, 0, -1) + torch.arange(1, 2 * length, 2) + ids,
        "steps": torch.arange(0, 1.5, 0.25) + torch.linspace(-1, 1, 6) + v,
        "eye": torch.eye(6) + torch.diag_embed(v),
        "one_hot": F.one_hot(ids, 10),
    }


def indexing(m, x, v, ids, k):
    rows, length, _ = x.shape
    each, square, columns = torch.arange(rows), x.mT @ x, ids % 6
    first, second = torch.triu_indices(6, 6, 1)
    cells, steps = ((each.repeat_interleave(length), places.flatten()) for places in (columns, ids % 4))
    return {
        "flat_cells": x[steps].view(rows, length, 6),
        "flat_put": v.index_put(cells, x[..., 0].flatten(), accumulate=True),
        "flat_fill": x.index_put(steps, m.positions[0]) + x.index_put(steps, x.new_ones(())),
        "last_step": x[each, k],
        "from_end": x[each, -1 - k],
        "own_steps": x[each[:, None], ids % 4],
        "own_cells": x[each[:, None], torch.arange(length), columns],
        "apart": x[each, :, k],
        "pairs": square[:, first, second],
        "negative_pairs": square[:, first - 6, -second],
        "listed": x[:, :, [4, 0, -1]],
        "grid": square[:, torch.tensor([[0], [3]]), torch.tensor([1, 2, 5])],
        "other_rows": v[k * 0],
        "index_select": x.index_select(2, first),
        "gather": x.gather(1, k.view(-1, 1, 1).expand(-1, 1, 6)),
        "smaller_gather": x.gather(2, columns[:, :2, None]),
        "take_along": v + m.positions.take_along_dim(first[None, :6], 0),
        "scatter": v.scatter(1, k[:, None], 9.0) + v.scatter(1, k[:, None], x[:, 0]),
        "scatter_add": v.scatter_add(1, columns, x[..., 0]),
        "index_add": v.index_add(1, first[:6], v, alpha=2) + v.index_fill(1, second[:2], 1),
        "index_copy": v.index_copy(1, second[:2], v[:, :2]),
        "index_put": x.index_put((each, k), x.new_ones(6)),
        "accumulate": v.index_put((each[:, None], columns), x.new_ones(()), accumulate=True),
        "slice_scatter": x.slice_scatter(x[..., :3], 2, 1, None, 2).select_scatter(v, 1, -1),
        "rows_of_a_weight": m.positions[ids - 5] + m.positions.index_select(0, k)[:, None],
        "computed_table": F.embedding(ids, m.positions.tanh()),
        "computed_bags": F.embedding_bag(ids, m.positions.tanh(), mode="mean", padding_idx=2),
        "computed_max": F.embedding_bag(ids % 2, m.positions.tanh(), mode="max", padding_idx=1),
        "weighted_bags": F.embedding_bag(ids, m.positions, mode="sum", per_sample_weights=x[..., 0]),
        "padded_bags": F.embedding_bag(ids, m.positions, mode="mean", padding_idx=3),
        "tied_head": v @ m.positions.T,
    }


def in_place(m, x, v, ids, k):
    rows = x.shape[0]
    whole = x * 1
    early_view, early_copy = whole[:, 1], whole[:, 1].clone()
    whole[:, :, 1:3] *= 2
    whole.transpose(1, 2)[:, 0].add_(1).relu_()
    whole.view(rows, -1)[:, ::5] = 7
    whole[:, -1] = v
    filled = torch.zeros(rows, 3, 6)
    for index, part in enumerate(filled.unbind(1)):
        part.copy_(v + index)
    written = v.clone()
    written[written < 0] = 0.5
    written[torch.arange(rows), k] = -1
    written[:, [0, 2]] += v[:, :2]
    aliased = v + 1
    F.dropout(aliased.float().contiguous().detach(), training=False).mul_(3)
    apart = x.mT + 1
    apart.double().zero_()
    counts = ids.clone()
    counts &= 6
    counts //= 2
    counts.masked_fill_(ids == 1, 9).clamp_(max=8).unsqueeze_(1)
    with torch.no_grad():
        frozen = v * 2
        frozen[:, 0].fill_(4)
    return {
        **{"whole": whole, "early_view": early_view, "early_copy": early_copy, "filled": filled},
        **{"written": written, "aliased": aliased, "apart": apart, "counts": counts, "frozen": frozen + 1},
        "scatter_": torch.zeros_like(v).scatter_(1, k[:, None], 1).scatter_add_(1, ids % 6, x[..., 0]),
    }


def products(m, x, v, ids, k):
    matrix, cube = m.linear.weight, m.bilinear.weight
    equations = {
        "bld,bd->bl": (x, v),
        "bld,bmd->blm": (x, x),
        "bld,be->blde": (x, v),
        "...d,od": (x, matrix),
        "bi,oij,bj->bo": (v, cube, v),
        "bld->db": (x,),
        "bld,bld->b": (x, x[:, :1]),
    }
    return {
        **{equation: torch.einsum(equation, *operands) for equation, operands in equations.items()},
        "linear": m.linear(x) + m.linear(v)[:, None] + F.linear(x, matrix[0])[..., None],
        "bilinear": m.bilinear(v, v.flip(1)),
        "weight_norm": m.normed(v),
        "vectors": v @ matrix[0]
        + (matrix[1] @ x.mT).sum(1)
        + torch.mv(v, matrix[2])
        + matrix[0].dot(matrix[1]),
        "broadcast": x[:, None] @ cube,
        "integers": ids[:, :, None] @ ids[:, None],
        "addmm": torch.addmm(m.linear.bias, v, matrix.T, beta=0.5, alpha=2),
        "baddbmm": torch.baddbmm(x[..., :1], x, x.mT) + torch.baddbmm(x[..., :1].log(), x, x.mT, beta=0),
        "tensordot": torch.tensordot(x, cube, ([2], [1])),
        "outer": torch.outer(v[:, 0], matrix[0]) + torch.inner(v, cube[0]),
    }


def channel_layers():
    return [
        *(nn.Conv1d(6, 4, 1), nn.Conv1d(6, 4, 3, 2, 1), nn.Conv1d(6, 4, 2, padding="same", dilation=3)),
        *(nn.Conv1d(6, 4, 2, groups=2), nn.Conv1d(6, 6, 3, padding=1, groups=6, bias=False)),
        *(nn.AvgPool1d(3, 1, 1), nn.AdaptiveAvgPool1d(1)),
        *(
            nn.BatchNorm1d(6),
            nn.BatchNorm1d(6, affine=False),
            nn.GroupNorm(2, 6),
            nn.InstanceNorm1d(6, affine=True),
        ),
    ]


def image_layers():
    return [
        *(nn.Conv2d(2, 3, (2, 3), (1, 2), (1, 0)), nn.BatchNorm2d(2), nn.LayerNorm((6, 6)), nn.RMSNorm(6)),
        *(
            nn.MaxPool2d(3, 2, ceil_mode=True),
            nn.AvgPool2d(3, 2, 1, True),
            nn.AvgPool2d(3, 2, 1, True, False),
        ),
        *(nn.AdaptiveAvgPool2d((4, 1)), nn.AdaptiveMaxPool2d((2, 4)), nn.LayerNorm(6, bias=False)),
    ]


def layers(m, x, v, ids, k):
    image = torch.stack([v[:, None] * v[..., None], v[:, None] - v[..., None]], 1)
    cases = [*((layer, x.mT) for layer in m.channels), *((layer, image) for layer in m.images)]
    cases += [(nn.MaxPool1d(2), image[:, 0]), (nn.MaxPool1d(3, 1, 1), image[:, 0])]
    return {f"{index} {type(layer).__name__}": layer(given) for index, (layer, given) in enumerate(cases)}


def attention(m, x, v, ids, k):
    heads, hidden = x.unflatten(2, (2, 3)).transpose(1, 2), ids < 3
    # Some rows hide every key.
    hidden = hidden | (k == 0)[:, None]
    seen, causal = ~hidden[:, None, None], x.new_ones(x.size(1), x.size(1), dtype=torch.bool).triu(1)
    attend = F.scaled_dot_product_attention
    weighted, weights = m.attention(v[:, None], x, x, key_padding_mask=hidden)
    return {
        "plain": attend(heads, heads, heads, scale=0.3),
        "causal": attend(heads[:, :, :2], heads, heads, is_causal=True),
        "masked": attend(heads, heads, heads, seen),
        "biased": attend(heads, heads, heads, torch.where(seen, 0.1 * ids[:, None, None], -math.inf)),
        "grouped": attend(heads, heads[:, :1], heads[:, :1], enable_gqa=True),
        "weighted": weighted,
        "weights": weights,
        "self": m.attention(x, x, x, attn_mask=causal, need_weights=False)[0],
        "encoder": m.encoder(x, src_key_padding_mask=hidden),
    }


def fused_attention(m, x, v, ids, k):
    layer, hidden = m.encoder.layers[0], (ids < 3) & (torch.arange(ids.size(1)) > 0)
    own = layer.self_attn
    weights = (6, 2, own.in_proj_weight, own.in_proj_bias, own.out_proj.weight, own.out_proj.bias)
    others = [
        w for part in (layer.norm1, layer.norm2, layer.linear1, layer.linear2) for w in part.parameters()
    ]
    attended, shares = torch._native_multi_head_attention(x, x, x, *weights, hidden, True, True, 1)
    return {
        "attended": attended,
        "shares": shares,
        "post_norm": torch._transformer_encoder_layer_fwd(
            x, *weights, False, False, 1e-5, *others, hidden, 1
        ),
        "pre_norm": torch._transformer_encoder_layer_fwd(x, *weights, True, True, 1e-5, *others),
    }


def recurrent(m, x, v, ids, k):
    output, (h, c) = m.lstm(x)
    steps, last = m.gru(x.transpose(0, 1), v[None, :, :5].contiguous())
    cell_h, cell_c = m.lstm_cell(v, (v[:, :4], v[:, 2:]))
    found = {
        "output": output,
        "h": h,
        "c": c,
        "steps": steps,
        "last": last,
        "cell_h": cell_h,
        "cell_c": cell_c,
    }
    return found | {"gru_cell": m.gru_cell(v), "rnn_cell": m.rnn_cell(v, v)}


def decomposable(m, x, v, ids, k):
    written = x * 2
    written[:, 1:3, ::2] = 5
    written[:, 0] += v
    heads = x[:, None]
    return {
        "written": written,
        "dense": m.dense(v),
        "channels": m.channels(x.mT),
        "attention": F.scaled_dot_product_attention(heads, heads, heads, (ids > 6)[:, None, None]),
        "one_hot": F.one_hot(k, 4).float(),
        "repeats": v.repeat_interleave(torch.tensor([1, 0, 2, 1, 3, 1]), 1, output_size=8),
    }


def positions():
    return {"positions": nn.Parameter(torch.empty(20, 6))}


def attention_parts():
    layer = nn.TransformerEncoderLayer(6, 2, 8, batch_first=True)
    return {
        "attention": nn.MultiheadAttention(6, 2, batch_first=True),
        "encoder": nn.TransformerEncoder(layer, 1),
    }


PARTS = {
    arithmetic: dict,
    activations: lambda: {"layers": nn.ModuleList(ACTIVATIONS)},
    reductions: dict,
    shapes: positions,
    indexing: positions,
    in_place: dict,
    products: lambda: {
        "linear": nn.Linear(6, 5),
        "bilinear": nn.Bilinear(6, 6, 3),
        "normed": nn.utils.parametrizations.weight_norm(nn.Linear(6, 2)),
    },
    layers: lambda: {"channels": nn.ModuleList(channel_layers()), "images": nn.ModuleList(image_layers())},
    decomposable: lambda: {
        "dense": nn.Sequential(
            nn.Linear(6, 5), nn.BatchNorm1d(5), nn.LayerNorm(5), nn.Dropout(), nn.LogSoftmax(1)
        ),
        "channels": nn.Sequential(
            nn.Conv1d(6, 4, 2), nn.GroupNorm(2, 4), nn.PReLU(), nn.AdaptiveAvgPool1d(1)
        ),
    },
    attention: attention_parts,
    fused_attention: attention_parts,
    recurrent: lambda: {
        "lstm": nn.LSTM(6, 5, 2, batch_first=True, bidirectional=True, proj_size=3),
        "gru": nn.GRU(6, 5, bias=False),
        "lstm_cell": nn.LSTMCell(6, 4),
        "gru_cell": nn.GRUCell(6, 4),
        "rnn_cell": nn.RNNCell(6, 6),
    },
}
# The outputs that mix rows, use the batch size as a value, or have no row for each row of the inputs.
ALONE = {
    arithmetic: {"sizes", "isnan", "isinf", "isfinite", "isneginf", "nan_to_num"},
    reductions: {"all_sum", "all_mean", "all_max", "all_min", "all_argmax", "all_std", "all_median"},
    indexing: {"other_rows"},
    products: {"bld->db"},
    recurrent: {"h", "c", "steps", "last"},
}


def build(family):
    torch.manual_seed(0)
    net = Function(family, **PARTS[family]()).eval()
    for name, tensor in net.state_dict().items():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 2) if name.endswith("running_var") else tensor.normal_(std=0.5)
    return net


def check(net, tmp_path, decomposed=False):
    example = tensors(*EXAMPLE)
    with free_steps():
        path = save_function(tmp_path / "m.pt2", net, example, lengths=("x", "ids"), decomposed=decomposed)
    lowered = Lowered(path)
    for size in SIZES:
        inputs = tensors(*size)
        assert differences(lowered(inputs), net(inputs)) == [], size
    return lowered


@pytest.mark.parametrize(
    "family", [each for each in PARTS if each is not decomposable], ids=lambda family: family.__name__
)
def test_operators_answer_as_torch_does_and_keep_rows_independent(family, tmp_path):
    net = build(family).requires_grad_(family is not fused_attention)
    lowered = check(net, tmp_path)
    assert {name for name in lowered.graph.outputs if lowered.runs_alone(name)} == ALONE.get(family, set())


def test_core_aten_forms_answer_as_torch_does(tmp_path):
    check(build(decomposable), tmp_path, decomposed=True)
