"""`ragbag serve`"""

import math
import os
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from ragbag.cli.options import progress_bar, with_load_options
from ragbag.cli.sources import parse_sources
from ragbag.core.errors import InvalidRequest, one_of, quoted
from ragbag.core.protocol import Engine
from ragbag.core.sizes import parse_size
from ragbag.loading.options import LoadOptions
from ragbag.server.hosts import ThisProcess
from ragbag.server.lifecycle import Interrupted, serve_models
from ragbag.server.logs import LEVELS, start_logging
from ragbag.server.pool import WorkerPool
from ragbag.server.reloading import ModelSource
from ragbag.server.settings import INLINE_COST, Settings
from ragbag.server.shared_model import SharedModel, share_model
from ragbag.server.transport import TRANSPORTS
from ragbag.wire.limits import LARGEST_MESSAGE_SIZE, Limits


def _flag(panel: str, name: str, help_text: str, metavar: str | None = None, **checks: Any) -> Any:
    variable = f"RAGBAG_{name.upper().replace('-', '_')}"
    return typer.Option(
        f"--{name}", help=help_text, metavar=metavar, envvar=variable, rich_help_panel=panel, **checks
    )


_serving, _batching, _limit, _tls, _shards = (
    partial(_flag, panel) for panel in ("Serving", "Batching", "Limits", "TLS", "Shards")
)


@with_load_options()
def serve(
    sources: Annotated[
        list[str],
        typer.Argument(
            metavar="SOURCE",
            help="A checkpoint's file or folder, or a bundle. Several models are each NAME=SOURCE.",
            show_default=False,
        ),
    ],
    options: LoadOptions,
    host: Annotated[
        str, _serving("host", "The address to listen on; 0.0.0.0 for all.", "HOST")
    ] = Settings.host,
    port: Annotated[
        int, _serving("port", "0 takes any free port.", "PORT", min=0, max=65535)
    ] = Settings.port,
    name: Annotated[
        str | None, _serving("name", "The model's name. Default: the file's stem.", "NAME")
    ] = None,
    workers: Annotated[
        int, _serving("workers", "Processes that share the port and tables.", "N", min=1, max=1024)
    ] = 1,
    watch: Annotated[
        bool, _serving("watch", "Reload when SOURCE or a key file changes, as on SIGHUP.")
    ] = False,
    strict_reload: Annotated[
        bool, _serving("strict-reload", "Refuse a reload that drops or reshapes what is served.")
    ] = False,
    http_port: Annotated[
        int | None, _serving("http-port", "Serve JSON over HTTP here too.", "PORT", min=0, max=65535)
    ] = None,
    metrics_port: Annotated[
        int | None, _serving("metrics-port", "Serve metrics and probes here.", "PORT", min=0, max=65535)
    ] = None,
    stop_delay: Annotated[
        float,
        _serving("stop-delay", "How long to answer after SIGTERM, while not ready.", "SECONDS"),
    ] = Settings.stop_delay,
    drain_timeout: Annotated[
        float, _serving("drain-timeout", "How long SIGTERM waits for accepted requests.", "SECONDS")
    ] = Settings.drain_timeout,
    log_level: Annotated[str, _serving("log-level", f"{', '.join(LEVELS)}.", "LEVEL")] = "info",
    transport: Annotated[
        str, _serving("transport", "queue, aio, or auto: queue if it works with this grpcio.", "NAME")
    ] = "auto",
    max_batch_cost: Annotated[
        float,
        _batching("max-batch-cost", "A batch's estimated time; more is sliced. 0 turns both off.", "SECONDS"),
    ] = Settings.max_batch_cost,
    max_delay: Annotated[
        float, _batching("max-delay", "How long a request may wait for others.", "SECONDS")
    ] = Settings.max_delay,
    max_message_size: Annotated[str, _limit("max-message-size", "The largest request.", "SIZE")] = "64MiB",
    max_reply_size: Annotated[str, _limit("max-reply-size", "The largest reply.", "SIZE")] = "64MiB",
    max_ids: Annotated[
        int, _limit("max-ids", "The most ids, or bags, a request.", "N", min=1)
    ] = Limits.max_ids,
    max_steps: Annotated[
        int, _limit("max-steps", "The most steps to encode in a request.", "N", min=1)
    ] = Limits.max_steps,
    max_queue: Annotated[
        int, _limit("max-queue", "The most unanswered requests a worker.", "N", min=1, max=1_000_000)
    ] = Settings.max_queue,
    max_queue_size: Annotated[
        str, _limit("max-queue-size", "The most bytes in those and their replies.", "SIZE")
    ] = "512MiB",
    max_wait: Annotated[
        float, _limit("max-wait", "The wait that a growing queue is cut back to. 0: no limit.", "SECONDS")
    ] = Settings.max_wait,
    tls_cert: Annotated[Path | None, _tls("tls-cert", "The server's PEM certificate chain.", "FILE")] = None,
    tls_key: Annotated[Path | None, _tls("tls-key", "Its private key.", "FILE")] = None,
    tls_client_ca: Annotated[
        Path | None, _tls("tls-client-ca", "Admit only clients that this authority signed.", "FILE")
    ] = None,
    shards: Annotated[
        int | None, _shards("shards", "Split the model over this many Ray actors.", "N", min=1)
    ] = None,
    replicas: Annotated[int, _shards("replicas", "Copies of each shard.", "N", min=1)] = 1,
    ray_address: Annotated[
        str | None, _shards("ray-address", "A Ray cluster to join. Default: start a local one.", "ADDRESS")
    ] = None,
) -> None:
    """Serve checkpoints or bundles over gRPC."""
    models = parse_sources(sources, name)
    settings = Settings(
        name=next(iter(models.paths)),
        names=tuple(models.paths) if models.is_labelled else (),
        host=host.strip("[]"),
        port=port,
        workers=workers,
        http_port=http_port,
        metrics_port=metrics_port,
        limits=Limits(
            max_message_size=_size("--max-message-size", max_message_size, LARGEST_MESSAGE_SIZE),
            max_reply_size=_size("--max-reply-size", max_reply_size, LARGEST_MESSAGE_SIZE),
            max_ids=min(max_ids, 2**62),
            max_steps=min(max_steps, 2**62),
        ),
        max_queue=max_queue,
        max_queue_size=_size("--max-queue-size", max_queue_size),
        max_wait=_seconds("--max-wait", max_wait),
        max_batch_cost=_seconds("--max-batch-cost", max_batch_cost),
        max_delay=_seconds("--max-delay", max_delay),
        strict_reload=strict_reload,
        stop_delay=_seconds("--stop-delay", stop_delay),
        drain_timeout=_seconds("--drain-timeout", drain_timeout),
        transport=one_of("--transport", transport, TRANSPORTS),
        tls_cert=tls_cert,
        tls_key=tls_key,
        tls_client_ca=tls_client_ca,
    )
    start_logging(one_of("--log-level", log_level.lower(), LEVELS))
    if shards is None and (replicas != 1 or ray_address is not None):
        raise InvalidRequest("--replicas and --ray-address need --shards.")
    shares = models.options(options)
    try:
        if shards is not None:
            from ragbag.cluster.serving import serve_sharded

            serve_sharded(
                {name: (path, shares[name]) for name, path in models.paths.items()},
                settings,
                shards=shards,
                replicas=replicas,
                ray_address=ray_address,
                watch=watch,
            )
            return
        local = replace(settings, max_inline_cost=INLINE_COST)
        loads = {
            name: ModelSource(path, partial(_load, path, shares[name], local), shares[name].key_files)
            for name, path in models.paths.items()
        }
        serve_models(loads, local, watch=watch, start_host=ThisProcess if workers == 1 else WorkerPool)
    except Interrupted:
        os._exit(0)


def _load(source: Path, options: LoadOptions, settings: Settings) -> Engine | SharedModel:
    # The bars of several models would overwrite each other.
    with nullcontext() if len(settings.names) > 1 else progress_bar("loading") as progress:
        if settings.workers > 1:
            return share_model(source, options, progress)
        return options.load(source, may_be_overwritten=True, progress=progress)._engine


def _size(flag: str, text: str, largest: float = math.inf) -> int:
    size = parse_size(text, flag)
    if not 1024 <= size <= largest:
        raise InvalidRequest(
            f"{flag} is {quoted(text)}, but must be at least 1KiB, and a message below 2GiB."
        )
    return size


def _seconds(flag: str, value: float) -> float:
    if not 0 <= value <= 86_400:
        raise InvalidRequest(f"{flag} is {value}, but must be from 0 to 86400 seconds.")
    return value
