"""RecBole's models, through `predict`, on a small made-up data set."""

import contextlib
import logging
import random
import tempfile
from functools import partial
from pathlib import Path

import torch
from recbole.config import Config
from recbole.data import create_dataset
from recbole.utils import ModelType, get_model
from scipy.sparse import dok_matrix
from trial import LENGTH, Case, changed, histories

USERS, ITEMS, DIM = 12, 30, 16
COLUMNS = {
    "inter": ["user_id:token", "item_id:token", "rating:float", "timestamp:float"],
    "user": ["user_id:token", "job:token", "age:float"],
    "item": ["item_id:token", "year:token", "class:token_seq"],
}
SETTINGS = {
    "load_col": {kind: [name.partition(":")[0] for name in names] for kind, names in COLUMNS.items()},
    "threshold": {"rating": 3},
    "numerical_features": ["age"],
    "MAX_ITEM_LIST_LENGTH": LENGTH,
    "train_neg_sample_args": None,
    "use_gpu": False,
    "n_layers": 1,
    **dict.fromkeys(("embedding_size", "hidden_size", "inner_size", "attention_size"), DIM),
    "mlp_hidden_size": [32, DIM],
}
SPECIAL = {
    "DSSM": {"double_tower": True},
    "Caser": {"nh": 2, "nv": 2},
    "ConvNCF": {"cnn_channels": [1, 4, 4], "cnn_kernels": [4, 4], "cnn_strides": [4, 4]},
    "FEARec": {"n_layers": 2},
    "SHAN": {"INVERSE_ITEM_SEQ": "item_id_list"},
    "NextItNet": {"block_num": 1},
}

# RecBole uses names that numpy and scipy no longer have.
Config.compatibility_settings = lambda self: None
dok_matrix._update = lambda self, values: self._dict.update(values)


def write_data(folder):
    pick = random.Random(0).randrange
    rows = {
        "inter": [(step % USERS, step // 4 % ITEMS, pick(1, 6), step) for step in range(4 * ITEMS)],
        "user": [(user, pick(4), pick(18, 70) / 70) for user in range(USERS)],
        "item": [(item, pick(5), " ".join("abcd"[: pick(1, 5)])) for item in range(ITEMS)],
    }
    folder.mkdir()
    for kind, table in rows.items():
        lines = ("\t".join(map(str, row)) for row in [COLUMNS[kind], *table])
        (folder / f"tiny.{kind}").write_text("\n".join(lines) + "\n")


def case(name, method="predict"):
    logging.getLogger().setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        write_data(Path("tiny"))
        config = Config(name, "tiny", config_dict=SETTINGS | SPECIAL.get(name, {}) | {"data_path": "."})
        data = create_dataset(config).build()[0]
        module = get_model(name)(config, data)

    def arguments(rows, length):
        inputs = {"user_id": torch.randint(1, USERS, (rows,)), "item_id": torch.randint(1, ITEMS, (rows,))}
        if config["MODEL_TYPE"] == ModelType.CONTEXT:
            inputs = dict(data[torch.randint(len(data), (rows,))].interaction)
            del inputs["label"]
        elif config["MODEL_TYPE"] == ModelType.SEQUENTIAL:
            history = histories(rows, length, ITEMS)
            inputs |= {"item_id_list": history, "item_length": (history > 0).sum(1)}
            inputs |= {"neg_item_id_list": history.clone()} if name == "DIEN" else {}
        return (inputs,)

    return Case(module, arguments, method)


def propagated(name):
    """A graph model that holds the embeddings that it would propagate for each call."""
    built = case(name)
    module = built.module.eval()
    with torch.no_grad():
        module.final_users, module.final_items = (torch.nn.Parameter(x.clone()) for x in module.forward())
    module.forward = lambda: (module.final_users, module.final_items)
    return built


_CONTEXT = "AFM AutoInt DCN DCNV2 DeepFM DSSM EulerNet FFM FiGNN FM FNN FwFM LR NFM PNN WideDeep xDeepFM"
_SEQUENTIAL = """BERT4Rec Caser CORE DIEN DIN FDSA FEARec FOSSIL FPMC GCSAN GRU4Rec GRU4RecF HGN HRM
    LightSANs NARM NextItNet NPE RepeatNet SASRec SASRecF SHAN SINE SRGNN STAMP TransRec"""
_GENERAL = """BPR CDAE ConvNCF DMF ENMF FISM GCMC LightGCN LINE MacridVAE MultiDAE MultiVAE NAIS NeuMF NGCF
    NNCF RecVAE SimpleX SpectralCF"""
MODELS = {name: partial(case, name) for name in f"{_CONTEXT} {_SEQUENTIAL} {_GENERAL}".split()}
MODELS |= {
    **{f"{name}-all-items": partial(case, name, "full_sort_predict") for name in ("BPR", "SASRec")},
    **{
        f"{name}-changed": changed(MODELS[name], "predict", (r"len\((\w+)\)", r"\1.size(0)"))
        for name in ("CDAE", "MultiDAE", "MultiVAE", "RecVAE")
    },
    **{f"{name}-changed": partial(propagated, name) for name in ("LightGCN", "NGCF", "SpectralCF")},
    "BERT4Rec-changed": changed(
        MODELS["BERT4Rec"],
        "reconstruct_test_data",
        (r"for batch_id.*\[last_position\]", "item_seq[torch.arange(item_seq.size(0)), item_seq_len]"),
    ),
    "HRM-changed": changed(
        MODELS["HRM"],
        "inverse_seq_item",
        (
            r"seq_item = seq_item\.cpu.*",
            "steps = seq_item.size(1); "
            "return seq_item.gather(1, (torch.arange(steps) + seq_item_len[:, None]) % steps)",
        ),
    ),
}
