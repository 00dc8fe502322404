"""Attention, and the fused operators of nn.MultiheadAttention and nn.TransformerEncoderLayer."""

import itertools
import math

from ragbag.graph.exported.context import Context
from ragbag.graph.exported.operators.activations import gelu, relu
from ragbag.graph.exported.operators.creation import lower_triangle
from ragbag.graph.exported.operators.joins import repeat_interleave
from ragbag.graph.exported.operators.norms import standardized
from ragbag.graph.exported.operators.products import linear, matmul
from ragbag.graph.exported.registry import lowers
from ragbag.graph.ir import BOOL, Node

# The mask_type of a mask that has one row for each sequence.
_KEY_PADDING = 1


def _scores(b: Context, query: Node, key: Node, scale: float | None) -> Node:
    width = query.shape[-1]
    if scale is None and not isinstance(width, int):
        return b.div(matmul(b, query, b.transposed(key)), b.apply("sqrt", b.floats(width)))
    return b.mul(matmul(b, query, b.transposed(key)), b.fixed(width) ** -0.5 if scale is None else scale)


@lowers("scaled_dot_product_attention")
def attention(
    b: Context,
    query: Node,
    key: Node,
    value: Node,
    /,
    attn_mask: Node | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Node:
    if enable_gqa:
        key, value = (
            repeat_interleave(b, x, repeats=query.shape[-3] // x.shape[-3], dim=-3) for x in (key, value)
        )
    scores = _scores(b, query, key, scale)
    bias = b.where(attn_mask, 0.0, -math.inf) if attn_mask and attn_mask.dtype == BOOL else attn_mask
    if is_causal:
        bias = b.where(lower_triangle(b, query.shape[-2], key.shape[-2]), bias or 0.0, -math.inf)
    result = matmul(b, b.make("softmax", b.affine(scores, None, bias)), value)
    if attn_mask is None or bias is None:
        return result
    # A query that may see no key gives zeros.
    return b.where(b.compare("eq", b.reduce("max", bias, bias.rank - 1), -math.inf), 0, result)


@lowers("_scaled_dot_product_flash_attention_for_cpu")
def flash_attention(
    b: Context,
    query: Node,
    key: Node,
    value: Node,
    /,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    attn_mask: Node | None = None,
    scale: float | None = None,
) -> tuple[Node, None]:
    return attention(
        b, query, key, value, attn_mask, 0.0, is_causal, scale, query.shape[1] != key.shape[1]
    ), None


@lowers("_native_multi_head_attention")
def multi_head(
    b: Context,
    query: Node,
    key: Node,
    value: Node,
    width: int,
    heads: int,
    /,
    qkv_weight: Node,
    qkv_bias: Node,
    proj_weight: Node,
    proj_bias: Node,
    mask: Node | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Node, Node | None]:
    """Here a query that may see no key gives NaN, and any mask that is not zero hides its key."""

    def projected(index: int, x: Node) -> Node:
        x = linear(b, x, *(b.slice(each, 0, index * width, width) for each in (qkv_weight, qkv_bias)))
        return b.swap_axes(b.reshape(x, (*x.shape[:2], heads, width // heads)), 1, 2)

    query, key, value = itertools.starmap(projected, enumerate((query, key, value)))
    scores = _scores(b, query, key, None)
    if mask is not None:
        if mask_type == _KEY_PADDING and mask.rank == 2:
            mask = b.reshape(mask, (mask.shape[0], 1, 1, mask.shape[1]))
        scores = b.where(mask, -math.inf, scores)
    weights = b.make("softmax", scores)
    result = linear(b, b.flatten(b.swap_axes(matmul(b, weights, value), 1, 2), 2), proj_weight, proj_bias)
    if not need_weights:
        return result, None
    return result, b.squeeze(b.mean(weights, [1]), [1]) if average_attn_weights else weights


@lowers("_transformer_encoder_layer_fwd")
def encoder_layer(
    b: Context,
    x: Node,
    width: int,
    heads: int,
    /,
    qkv_weight: Node,
    qkv_bias: Node,
    proj_weight: Node,
    proj_bias: Node,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    norm_weight_1: Node,
    norm_bias_1: Node,
    norm_weight_2: Node,
    norm_bias_2: Node,
    ffn_weight_1: Node,
    ffn_bias_1: Node,
    ffn_weight_2: Node,
    ffn_bias_2: Node,
    mask: Node | None = None,
    mask_type: int | None = None,
) -> Node:
    def attend(x: Node) -> Node:
        weights = (qkv_weight, qkv_bias, proj_weight, proj_bias)
        return multi_head(b, x, x, x, width, heads, *weights, mask, False, mask_type=mask_type)[0]

    def feed_forward(x: Node) -> Node:
        hidden = linear(b, x, ffn_weight_1, ffn_bias_1)
        return linear(b, gelu(b, hidden) if use_gelu else relu(b, hidden), ffn_weight_2, ffn_bias_2)

    for block, weight, bias in (
        (attend, norm_weight_1, norm_bias_1),
        (feed_forward, norm_weight_2, norm_bias_2),
    ):
        if norm_first:
            x = b.add(x, block(b.affine(standardized(b, x, 2, eps), weight, bias)))
        else:
            x = b.affine(standardized(b, b.add(x, block(x)), 2, eps), weight, bias)
    return x
