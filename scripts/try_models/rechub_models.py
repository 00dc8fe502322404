"""torch-rechub's ranking, multi-task, matching and generative models."""

from functools import partial

import torch
from torch_rechub.basic.features import DenseFeature, SequenceFeature, SparseFeature
from torch_rechub.models import generative, matching, multi_task, ranking
from trial import LENGTH, Case, changed, histories

IDS, DIM, NEGATIVES = 50, 16, 4
TASKS = ["classification", "regression"]


def sparse(*names, dim=DIM, ids=IDS, **options):
    return [SparseFeature(name, ids, dim, **options) for name in names]


def sequence(name, pooling="concat", table="item"):
    return [SequenceFeature(name, IDS, DIM, pooling, shared_with=table, padding_idx=0)]


def fields():
    return sparse("user", "item", "genre")


def mixed():
    return [*fields(), DenseFeature("price"), *sequence("seq", "mean")]


def mlp():
    return {"dims": [32, DIM]}


def case(module, names="user item genre price seq", mode=None):
    def arguments(rows, length):
        inputs = {name: torch.randint(1, IDS, (rows,)) for name in ("user", "item", "genre", "other")}
        inputs |= {"price": torch.rand(rows), "negatives": torch.randint(1, IDS, (rows, NEGATIVES))}
        inputs |= dict.fromkeys(["seq", "neg_seq"], histories(rows, length, IDS))
        return ({name: inputs[name].clone() for name in names.split()},)

    if mode:
        module.mode = mode
    return Case(module, arguments)


def fields_case(module):
    return case(module, "user item genre")


def history_case(kind, *options, **named):
    return case(kind(sparse("user"), sequence("seq"), sparse("item"), *options, **named), "user item seq")


def retrieval_case(kind, *options):
    module = kind(sparse("user"), sequence("seq"), sparse("item"), sequence("negatives"), *options)
    return case(module, "user item seq negatives")


def field_aware(kind, *options):
    names = ("user", "item", "genre")
    return fields_case(kind(sparse(*names, dim=1), sparse(*names, ids=3 * IDS), DIM, *options, mlp()))


def session_case(kind, *options):
    return case(kind(sequence("seq", table=None)[0], *options), "seq")


def tokens_case(module):
    return Case(
        module, lambda rows, length: (histories(rows, length, IDS), 60 * histories(rows, length, 999))
    )


def towers(mode=None):
    user = [*sparse("user"), *sequence("seq", "mean")]
    module = matching.DSSM(user, sparse("item", "genre"), mlp(), mlp())
    return case(module, "user item genre seq", mode)


MODELS = {
    "AFM": lambda: fields_case(ranking.AFM(fields(), DIM)),
    "AutoInt": lambda: case(
        ranking.AutoInt(fields(), [DenseFeature("price")], 1, mlp_params=mlp()), "user item genre price"
    ),
    "BST": lambda: history_case(ranking.BST, mlp(), nhead=2),
    "DCN": lambda: case(ranking.DCN(mixed(), 2, mlp())),
    "DCNv2": lambda: case(ranking.DCNv2(mixed(), 2, mlp(), num_experts=2)),
    "DeepFFM": lambda: field_aware(ranking.DeepFFM),
    "FatDeepFFM": lambda: field_aware(ranking.FatDeepFFM, 1),
    "DeepFM": lambda: case(ranking.DeepFM(mixed(), fields(), mlp())),
    "DIEN": lambda: case(
        ranking.DIEN(sparse("user"), sequence("seq"), sequence("neg_seq"), sparse("item"), mlp()),
        "user item seq neg_seq",
    ),
    "DIN": lambda: history_case(ranking.DIN, mlp(), mlp()),
    "EDCN": lambda: fields_case(ranking.EDCN(fields(), 2, mlp(), "attention_pooling")),
    "FiBiNet": lambda: fields_case(ranking.FiBiNet(fields(), mlp())),
    "WideDeep": lambda: case(ranking.WideDeep([DenseFeature("price")], mixed(), mlp())),
    "AITM": lambda: case(multi_task.AITM(mixed(), 2, mlp(), [mlp(), mlp()])),
    "ESMM": lambda: fields_case(multi_task.ESMM(sparse("user"), sparse("item", "genre"), mlp(), mlp())),
    "MMOE": lambda: case(multi_task.MMOE(mixed(), TASKS, 2, mlp(), [mlp(), mlp()])),
    "PLE": lambda: case(multi_task.PLE(mixed(), TASKS, 2, 1, 1, {"dims": [DIM]}, [mlp(), mlp()])),
    "SharedBottom": lambda: case(multi_task.SharedBottom(mixed(), TASKS, mlp(), [mlp(), mlp()])),
    "ComirecDR": lambda: retrieval_case(matching.ComirecDR, LENGTH),
    "ComirecSA": lambda: retrieval_case(matching.ComirecSA),
    "DSSM": towers,
    "DSSM-user": partial(towers, "user"),
    "FaceBookDSSM": lambda: case(
        matching.FaceBookDSSM(sparse("user"), sparse("item"), sparse("other"), mlp(), mlp()),
        "user item other",
    ),
    "GRU4Rec": lambda: retrieval_case(matching.GRU4Rec, mlp()),
    "MIND": lambda: retrieval_case(matching.MIND, LENGTH),
    "NARM": lambda: session_case(matching.NARM, 16, 0.1, 0.1),
    "SASRec-user": lambda: case(matching.SASRec(sequence("seq", table=None), 12), "seq", "user"),
    "SINE": lambda: case(
        matching.SINE(["seq"], ["item"], ["negatives"], IDS, DIM, 16, 8, 2, LENGTH), "seq item negatives"
    ),
    "STAMP": lambda: session_case(matching.STAMP, 0.1, 0.1),
    "YoutubeDNN": lambda: case(
        matching.YoutubeDNN(
            [*sparse("user"), *sequence("seq", "mean")], sparse("item"), sequence("negatives"), mlp()
        ),
        "user item seq negatives",
    ),
    "YoutubeSBC-user": lambda: case(
        matching.YoutubeSBC(sparse("user"), sparse("item"), [DenseFeature("price")], mlp(), mlp(), 8),
        "user",
        "user",
    ),
    "HLLM": lambda: tokens_case(generative.HLLMModel(torch.randn(IDS, DIM), IDS, DIM, 2, 1, 12)),
    "HSTU": lambda: tokens_case(generative.HSTUModel(IDS, DIM, 2, 1, 8, 8, 12)),
}
MODELS |= {
    "MIND-changed": changed(MODELS["MIND"], "capsule.forward", ("randn", "zeros")),
    "NARM-changed": changed(
        MODELS["NARM"],
        "_compute_session_repr",
        (
            r"embs = rnn_utils.*pad_packed_sequence\(h, batch_first=True\)",
            "h = self.gru(self.item_emb(input).transpose(0, 1))[0].transpose(0, 1); "
            "h_t = h[torch.arange(h.size(0)), value_counts - 1][:, None]",
        ),
    ),
    "SASRec-user-changed": changed(
        MODELS["SASRec-user"],
        "seq_forward",
        (r"np\.tile[^\n]*", "torch.arange(x.size(1))"),
        (r"torch\.(Long|Bool)Tensor", ""),
        (r"\.squeeze\(\)", ""),
    ),
}
