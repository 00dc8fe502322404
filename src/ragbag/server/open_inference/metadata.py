"""How a model describes itself: the protocol's metadata, and Triton's configuration."""

from collections.abc import Iterator

from ragbag.core.description import Description
from ragbag.server.open_inference.scoring import described_tensors
from ragbag.server.open_inference.search import output_names, search_inputs, search_output_tensors
from ragbag.server.open_inference.tensors import Described, id_datatype
from ragbag.wire.generated import open_inference_pb2 as pb

VERSION = "1"
_PLATFORM = "ragbag"


def model_metadata(model: Description, name: str) -> pb.ModelMetadataResponse:
    response = pb.ModelMetadataResponse(name=name, versions=[VERSION], platform=_PLATFORM)
    for listed, tensors in (response.inputs, _inputs(model)), (response.outputs, _outputs(model)):
        for key, datatype, shape in _each_name_once(tensors):
            listed.add(name=key, datatype=datatype, shape=shape)
    return response


def model_config(model: Description, name: str) -> pb.ModelConfigResponse:
    """Every input is optional, since a request may be for any one part of the model.

    `max_batch_size` stays 0, which tells Triton's tools that shapes are whole: flat ids have no batch axis.
    """
    config = pb.ModelConfig(name=name, platform=_PLATFORM)
    for key, datatype, shape in _each_name_once(_inputs(model)):
        config.input.add(name=key, data_type=_config_type(datatype), dims=shape, optional=True)
    for key, datatype, shape in _each_name_once(_outputs(model)):
        config.output.add(name=key, data_type=_config_type(datatype), dims=shape)
    return pb.ModelConfigResponse(config=config)


def listed_outputs(model: Description) -> Iterator[str]:
    """The names in the metadata. A request may need them, so this spends nothing on types and shapes."""
    if model.graph is not None:
        yield from model.graph.outputs
    for name in model.features:
        yield name
        yield from output_names(name)
    for name, rnn in model.rnns.items():
        yield from (f"{name}.{part}" for part in (*rnn.state_sizes, "output"))


def _config_type(datatype: str) -> str:
    return "TYPE_STRING" if datatype == "BYTES" else f"TYPE_{datatype}"


def _each_name_once(tensors: Iterator[Described]) -> list[Described]:
    """A name that the graph shares with a table is listed as the graph's."""
    first: dict[str, Described] = {}
    for tensor in tensors:
        first.setdefault(tensor[0], tensor)
    return list(first.values())


def _inputs(model: Description) -> Iterator[Described]:
    if model.graph is not None:
        yield from described_tensors(model.graph.inputs, model.keys)
    rnns = model.rnns
    for name in {**model.features, **rnns}:
        yield f"{name}.ids", id_datatype(model, name) if name in model.features else "INT64", [-1]
        yield f"{name}.lengths", "INT64", [-1]
        if name in model.features:
            yield f"{name}.weights", "FP32", [-1]
            yield from search_inputs(name, model)
        if rnn := rnns.get(name):
            yield f"{name}.vectors", "FP32", [-1, rnn.input_size]
            if not rnn.bidirectional:
                for part, size in rnn.state_sizes.items():
                    yield f"{name}.initial_{part}", "FP32", [rnn.num_layers, -1, size]


def _outputs(model: Description) -> Iterator[Described]:
    if model.graph is not None:
        yield from described_tensors(model.graph.outputs, {})
    rnns = model.rnns
    for name in {**model.features, **rnns}:
        if feature := model.features.get(name):
            yield name, "FP32", [-1, model.tables[feature.table].dim]
            yield from search_output_tensors(name, model)
        if rnn := rnns.get(name):
            for part, size in rnn.state_sizes.items():
                yield f"{name}.{part}", "FP32", [rnn.num_layers * rnn.directions, -1, size]
            yield f"{name}.output", "FP32", [-1, rnn.directions * rnn.output_size]
