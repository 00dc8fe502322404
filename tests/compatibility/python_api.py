"""Observes the Python names, their arguments, and the attributes of what they return."""

import inspect
import os
from unittest import mock

import numpy as np
from compatibility.surface import REQUIRED, default

import ragbag

_PRIVATE_CONSTRUCTORS = ("Model", "LookupResult", "State", "TopK")
_PROTOCOLS = ("__enter__", "__exit__", "__aenter__", "__aexit__", "__getitem__", "__iter__", "__len__")


def arguments(function):
    members = {}
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for position, parameter in enumerate(parameters):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            members["*" if parameter.kind is parameter.VAR_POSITIONAL else "**"] = []
            continue
        traits = [] if parameter.kind is parameter.KEYWORD_ONLY else [f"#{position}"]
        traits.append(REQUIRED if parameter.default is parameter.empty else default(parameter.default))
        members[f"#{position}" if parameter.kind is parameter.POSITIONAL_ONLY else parameter.name] = traits
    return members


def names():
    for module in (ragbag, ragbag.kernels, ragbag.torch):
        yield module.__name__, {name: [] for name in module.__all__}
        for name in module.__all__:
            value = getattr(module, name)
            if isinstance(value, type) and issubclass(value, Exception):
                bases = [base for base in (ragbag.RagbagError, ValueError) if issubclass(value, base)]
                yield f"ragbag.{name} is caught as", {base.__name__: [] for base in bases}
            elif name not in _PRIVATE_CONSTRUCTORS:
                yield f"{module.__name__}.{name}()", arguments(value)


def cost_arguments():
    """`estimate_cost` takes these as `**`, so only a call shows them."""
    bags = ("rows", "dim", "ids", "weighted", "tables")
    for operator, sizes in {
        "ragged_gather": bags,
        "ragged_gather_reduce": (*bags, "bags"),
        "lstm": ("input_size", "hidden_size", "steps", "batch", "num_layers", "bidirectional", "proj_size"),
        "top_k": ("rows", "dim", "queries", "k"),
    }.items():
        shape = dict.fromkeys(sizes, 8) | {"dtype": "int8"}
        shape |= {name: False for name in ("weighted", "bidirectional") if name in shape}
        shape |= {"proj_size": 4} if "proj_size" in shape else {}
        ragbag.kernels.estimate_cost(operator, **shape)
        yield f"estimate_cost({operator})", {name: [] for name in shape}


def attributes(source, address, is_documented):
    """Taken from live objects, so that it does not matter how a class provides them, or what it is called."""
    model = ragbag.load(source)
    report = ragbag.check(source, model)
    objects = {
        "Model": model,
        "Client": ragbag.Client(address),
        "AsyncClient": ragbag.AsyncClient(address),
        "Feature": model.features["item"],
        "Ragged": ragbag.Ragged([1], lengths=[1]),
        "KeyedRagged": ragbag.KeyedRagged(["item"], [1], lengths=[1]),
        "LookupResult": model.lookup({"item": [1]}),
        "State": model.encode("rnn", [[1]], table="item"),
        "TopK": model.top_k("item", np.ones(8)),
        "describe()": model.describe(),
        "Model.tables[]": model.tables["item"],
        "Model.lstms[]": model.lstms["rnn"],
        "estimate_cost()": ragbag.kernels.estimate_cost("top_k", rows=9, dim=8, queries=1),
        "check()": report,
        "check().tables[]": report.tables["item"],
        "check().tables[].worst_rows[]": report.tables["item"].worst_rows[0],
        "check().features[]": report.features["item"],
        "check().lstms[]": report.lstms["rnn"],
        "check().lstms[].runs[]": report.lstms["rnn"].runs[0],
    }
    with objects["Client"]:
        for label, value in objects.items():
            methods = {name for name in dir(value) if inspect.isfunction(getattr(type(value), name, None))}
            public = [n for n in dir(value) if not n.startswith("_") and is_documented(n, n in methods)]
            protocols = [name for name in _PROTOCOLS if name in methods]
            yield f"attributes of {label}", {name: [] for name in public + protocols}
            for name in sorted(methods.intersection(public)):
                yield f"{label}.{name}()", arguments(getattr(value, name))


def variables():
    """Those that no flag declares. The commands observe RAGBAG_ISA, which a process reads only once."""
    environment = type(os.environ)
    with mock.patch.object(
        environment, "__getitem__", autospec=True, side_effect=environment.__getitem__
    ) as read:
        ragbag.load({"item.weight": np.ones((2**15, 64), np.float32)}, dtype="fp32")
    heeded = [call.args[1] for call in read.call_args_list if call.args[1].startswith("RAGBAG_")]
    with mock.patch.dict(os.environ, RAGBAG_GATHER_ALGORITHM="misspelt"):
        try:
            ragbag.kernels.gather(np.ones((2, 2)), 1, np.zeros((2, 2), np.int64))
        except ragbag.InvalidRequest:
            heeded.append("RAGBAG_GATHER_ALGORITHM")
    yield "variables", {name: [] for name in heeded}
