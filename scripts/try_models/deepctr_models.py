"""deepctr-torch's models. Each takes one matrix of floats, with columns for ids, lengths and values."""

import inspect
from functools import partial

import torch
from deepctr_torch import models
from deepctr_torch.inputs import DenseFeat, SparseFeat, VarLenSparseFeat
from trial import Case, histories

IDS, DIM, STEPS = 50, 8, 7
FIELDS = [SparseFeat(name, IDS, DIM) for name in ("user", "item", "genre")]
PRICE = DenseFeat("price", 2)
TAGS = VarLenSparseFeat(SparseFeat("tags", IDS, DIM), STEPS, "mean")
HISTORY = VarLenSparseFeat(
    SparseFeat("hist_item", IDS, DIM, embedding_name="item"), STEPS, length_name="steps"
)


def case(name, columns=(*FIELDS, PRICE, TAGS), **options):
    kind = getattr(models, name)
    for parameter in inspect.signature(kind).parameters:
        if parameter in ("linear_feature_columns", "dnn_feature_columns", "region_feature_columns"):
            options[parameter] = list(columns)
        elif parameter.endswith("hidden_units"):
            options[parameter] = (32, 16)
        elif parameter.endswith("use_bn"):
            options[parameter] = True
    module = kind(**options)

    def arguments(rows, _):
        history = histories(rows, STEPS, IDS)
        parts = {field.name: torch.randint(IDS, (rows, 1)) for field in FIELDS}
        parts |= {"price": torch.rand(rows, 2), "steps": (history > 0).sum(1, keepdim=True)}
        parts |= {"tags": history, "hist_item": history}
        return (torch.cat([parts[column].float() for column in module.feature_index], 1),)

    return Case(module, arguments)


_PLAIN = "AutoInt DCN DCNMix DeepFM DIFM FiBiNET IFM MLR NFM WDL ESMM MMOE PLE SharedBottom"
MODELS = {
    **{name: partial(case, name) for name in _PLAIN.split()},
    "AFM": partial(case, "AFM", [*FIELDS, TAGS]),
    "AFN": partial(case, "AFN", ltl_hidden_size=16),
    "CCPM": partial(case, "CCPM", [*FIELDS, TAGS], conv_kernel_width=(3, 2)),
    "ONN": partial(case, "ONN", [*FIELDS, PRICE]),
    "PNN": partial(case, "PNN", use_outter=True),
    "DCN-matrix": partial(case, "DCN", cross_parameterization="matrix", dnn_activation="prelu"),
    "DeepFM-lengths": partial(case, "DeepFM", [*FIELDS, HISTORY._replace(combiner="sum")]),
    "xDeepFM": partial(case, "xDeepFM", cin_layer_size=(16, 8)),
    **{
        name: partial(case, name, [*FIELDS, PRICE, HISTORY], history_feature_list=["item"])
        for name in ("DIN", "DIEN")
    },
}
