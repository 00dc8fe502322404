"""What a server tells its operator about a model that it has loaded."""

import logging

from ragbag.core.description import Description
from ragbag.core.errors import listed, quoted
from ragbag.server.settings import Settings

log = logging.getLogger(__name__)


def report_placement(model: Description, earlier: Description | None) -> None:
    moved = earlier is not None and earlier.placement != model.placement
    if model.placement == "disk" and moved:
        log.warning(
            "the tables of revision %s are on disk, since they did not fit in memory beside the old ones. "
            "Lookups may be slower. Reload again once the old ones are freed, or add memory.",
            model.revision,
        )
    elif model.placement == "disk":
        log.info("the tables of revision %s are on disk", model.revision)
    elif moved:
        log.info("the tables of revision %s are in memory again", model.revision)


def report_graph(model: Description) -> None:
    graph = model.graph
    if graph is None:
        return
    if graph.fault:
        log.warning("revision %s serves its tables, but cannot score: %s", model.revision, graph.fault)
    else:
        log.info("score takes %s, and gives %s", listed(graph.inputs), listed(graph.outputs))
        if graph.runs_alone:
            log.warning("score requests cannot merge or be sliced, so each runs alone: %s", graph.runs_alone)


def start_up_line(name: str, model: Description, address: str, settings: Settings) -> str:
    security = "mutual TLS" if settings.tls_client_ca else "TLS" if settings.tls_cert else "no TLS"
    facts = [
        f"revision {model.revision}",
        f"ISA {model.isa}",
        f"reduce_range {'on' if model.reduce_range else 'off'}",
        f"{settings.workers} worker{'s' * (settings.workers != 1)}",
        security,
    ]
    line = f"serving {quoted(name)} on {address} ({', '.join(facts)})"
    assumed = [name for name in model.features if name in model.assumed_pooling]
    if assumed and not model.can_score:  # a score follows the graph
        line += f'; pooling "sum" is assumed for {listed(assumed)}: set it with --pooling'
    return line
