"""What a check runs: the user's `score` requests, or made-up ones."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from ragbag.accuracy.keyed_graph import KeyedGraph
from ragbag.accuracy.made_up import made_up_requests
from ragbag.accuracy.records import Records, Requests, read_records
from ragbag.accuracy.request_file import SCORE_EXAMPLE, read_placed_score_requests, read_requests
from ragbag.accuracy.trials import Placed, Trials, bags_by_table
from ragbag.core.description import Description
from ragbag.core.errors import InvalidRequest, NotFound
from ragbag.core.ragged import Ragged, as_ragged
from ragbag.formats.checkpoint import Checkpoint
from ragbag.graph.arguments import conform
from ragbag.graph.executor import RemoteBags
from ragbag.graph.ir import INT, Node
from ragbag.graph.operators import VIEWS
from ragbag.kernels.keys import KeyMap

_HOW_TO_CHECK = "Pass real inputs of score with requests= (--requests)."
_IF_EXTRA = "To pass over a field, name it in ignore_fields= (--ignore-fields)."


@dataclass(frozen=True)
class Workload:
    # In rows. Empty if none could be made up.
    scored: Placed = field(default_factory=dict)
    # The same requests as the model takes them, in keys where it has any.
    sent: Placed = field(default_factory=dict)
    origin: str = "made up"
    # The real bags of each feature.
    bags: Mapping[str, Ragged] | None = None
    # The table that feeds each recurrent layer, and that table's real sequences.
    feeders: Mapping[str, str] = field(default_factory=dict)
    sequences: Mapping[str, Ragged] | None = None
    notes: tuple[str, ...] = ()


def choose_workload(
    source: Checkpoint,
    trials: Trials,
    requests: Requests | None,
    held: Description,
    maps: Mapping[str, KeyMap],
    seed: int,
) -> Workload:
    """Requests that are not inputs of `score` may be `{feature: ids}`, which try only the tables."""
    keyed = KeyedGraph(trials, maps)
    if requests is None:
        return _made_up(source, trials, keyed, seed)
    origin, placed = read_records(requests, SCORE_EXAMPLE)
    records = Records(origin, list(placed))
    try:
        return _real(trials, keyed, read_placed_score_requests(records, keyed.info))
    except (InvalidRequest, NotFound) as refusal:
        names = {name for _, record in records.placed if isinstance(record, Mapping) for name in record}
        # Where neither reading works, the names tell which was meant.
        meant_ids = len(names & held.features.keys()) > len(names & trials.info.inputs.keys())
        try:
            bags = read_requests(records, held, maps)
        except (InvalidRequest, NotFound) as error:
            fault = error if meant_ids else refusal
            raise (NotFound(f"{fault} {_IF_EXTRA}") if isinstance(fault, NotFound) else fault) from None
        note = f"The requests were read as {{feature: ids}}, for the tables, as score refuses them: {refusal}"
    made_up = _made_up(source, trials, keyed, seed)
    return replace(made_up, bags=bags, notes=(note, *made_up.notes))


def for_tables(
    requests: Requests | None, held: Description, maps: Mapping[str, KeyMap], fault: str | None
) -> Workload:
    """Where there is no graph to run. `fault` says why, if the source has one."""
    if requests is None:
        return Workload()
    try:
        return Workload(bags=read_requests(requests, held, maps))
    except NotFound as error:
        why = fault or "the source has no graph."
        form = f"Requests must be {{feature: ids}}, not inputs of score, as {why}"
        raise NotFound(f"{error} {_IF_EXTRA} {form}") from None


def _real(trials: Trials, keyed: KeyedGraph, sent: Placed) -> Workload:
    requests = keyed.in_rows(sent)
    fetched: list[RemoteBags] = []
    for _ in trials.run(requests, {}, fetched=fetched):
        pass
    fed = list(_recurrent_inputs(trials))
    histories = []
    for request in requests.values() if fed else ():
        own, shared = conform(request, trials.info.inputs, by_rows=True)
        for table, name in dict.fromkeys(each[1:] for each in fed):
            ids = own[name] if name in own else [shared[name]]
            histories.append(RemoteBags(table, "sum", as_ragged(ids, name)))
    feeders = {layer: table for layer, table, _ in fed}
    # A graph can also read rows that have no key, such as stored neighbours, and `lookup` cannot.
    bags = {
        table: some
        for table, some in bags_by_table(fetched).items()
        if table not in keyed.tables or keyed.tables[table].is_reached[some.values].all()
    }
    return Workload(requests, sent, "requests", bags, feeders, bags_by_table(histories))


def _recurrent_inputs(trials: Trials) -> Iterator[tuple[str, str, str]]:
    """Each recurrent layer that reads a table's rows for a matrix of ids, with that table and that input."""

    def origin(node: Node) -> Node:
        while node.op in VIEWS:
            node = node.inputs[0]
        return node

    for node in trials.graph.nodes:
        if node.op == "recurrent" and (rows := origin(node.inputs[0])).op == "lookup":
            ids = origin(rows.inputs[0])
            if ids.op == "input" and ids.rank == 2 and ids.dtype == INT:
                yield node.attrs["layer"], rows.attrs["table"], ids.attrs["name"]


def _made_up(source: Checkpoint, trials: Trials, keyed: KeyedGraph, seed: int) -> Workload:
    fault = "none has a size that the graph takes."
    for requests in made_up_requests(trials.graph, {n: t.rows for n, t in source.tables.items()}, seed):
        sent = {f"made-up request {number}": keyed.in_keys(each) for number, each in enumerate(requests, 1)}
        try:
            placed = keyed.in_rows(sent)
            if not any(np.isnan(each).any() for scores in trials.run(placed, {}) for each in scores.values()):
                note = (
                    f"The graph's inputs were made up, and real ones can give another error. {_HOW_TO_CHECK}"
                )
                return Workload(placed, sent, notes=(note,))
            fault = "they give NaN."
        except InvalidRequest as refusal:
            fault = str(refusal)
    note = f"The outputs went unchecked, as no valid inputs could be made up: {fault} {_HOW_TO_CHECK}"
    return Workload(notes=(note,))
