"""The servers' flags. Each field is one flag, and its group says which commands take it."""

from dataclasses import dataclass, replace
from typing import Self

from kvbaton.engine.options import flag
from kvbaton.server.protocol.timeouts import PEER_TIMEOUT_S, WATCHDOG_TIMEOUT_S
from kvbaton.text.options import TextOptions

_DEFAULT_HOST_TIER_BYTES = 250_000_000
_LEAST_DEFAULT_HOST_TIER_PAGES = 4


@dataclass(frozen=True)
class ServerOptions(TextOptions):
    host: str = flag("127.0.0.1", "network", "the address to listen on")
    port: int | None = flag(
        None, "network", "default: 30000 for HTTP, 8998 for bootstrap, any for a worker", low=0, high=65535
    )
    cluster_secret: str | None = flag(None, "network", "encrypts the control channels; or set KVBATON_CLUSTER_SECRET")
    drain_timeout: float = flag(30.0, "network", "seconds that SIGTERM or an update waits for running requests", low=0)
    peer_timeout: float = flag(
        PEER_TIMEOUT_S, "network", "silence after which another process is given up on", low=0, metavar="SECONDS"
    )
    log_level: str = flag(
        "info", "network", "the least that is logged", choices=("debug", "info", "warning", "error", "critical")
    )
    health_port: int | None = flag(None, "probes", "answer GET /health here, with 200 once ready", low=1, high=65535)
    otlp_traces_endpoint: str | None = flag(None, "tracing", "an OpenTelemetry collector's HTTP address", metavar="URL")
    bootstrap: str | None = flag(None, "cluster", "the bootstrap service", metavar="HOST:PORT")
    state_file: str | None = flag(
        None, "state", "keep the current weights' name and a pause here, to outlast every process", metavar="FILE"
    )

    prefill_workers: int = flag(1, "workers", "with 0, decode workers prefill for themselves", low=0, high=256)
    decode_workers: int = flag(1, "workers", "decode processes", low=1, high=256)

    prefill_tp_size: int | None = flag(None, "workers", "--tp-size for prefill workers", low=1, high=1024)
    decode_tp_size: int | None = flag(None, "workers", "--tp-size for decode workers", low=1, high=1024)
    prefill_dp_size: int | None = flag(None, "workers", "--dp-size for prefill workers", low=1, high=1024)
    decode_dp_size: int | None = flag(None, "workers", "--dp-size for decode workers", low=1, high=1024)
    prefill_pp_size: int | None = flag(None, "workers", "--pp-size for prefill workers", low=1, high=1024)
    decode_pp_size: int | None = flag(None, "workers", "--pp-size for decode workers", low=1, high=1024)

    node_rank: int = flag(0, "hosts", "which of those hosts this is", low=0)
    dist_init_addr: str | None = flag(None, "hosts", "where host 0 listens for the others", metavar="HOST:PORT")

    dry_run: bool = flag(False, "sizing", "print what each worker would need and hold, from the config alone")
    device_memory: float | None = flag(None, "sizing", "for each rank (default: this host's)", low=0.001, metavar="GB")
    prompt_rate: float = flag(10000.0, "sizing", "prompt tokens a second, for the link speed", low=0)

    disaggregation_mode: str | None = flag(None, "role", "this worker's role", choices=("prefill", "decode"))
    advertise_host: str | None = flag(None, "role", "the name or address at which others reach this worker")

    watchdog_timeout: float = flag(
        WATCHDOG_TIMEOUT_S,
        "scheduling",
        "a worker exits if a step or a transfer thread is stuck this long",
        low=0,
        high=86400,
        metavar="SECONDS",
    )
    served_model_name: str | None = flag(None, "model", "the name in replies (default: --model-path)")
    weight_version: str | None = flag(
        None, "weights", "names these weights; a name that is new to the deployment makes them current", metavar="NAME"
    )
    weight_copy_dir: str | None = flag(
        None, "weights", "keep a copy of each update here, for workers that restart", metavar="FOLDER"
    )
    update_weights_in_place: bool = flag(False, "weights", "drain before loading an update, even if two copies fit")
    disaggregation_transfer_backend: str = flag(
        "ucx",
        "transfer",
        "how pages travel; libfabric is for AWS's EFA",
        choices=("ucx", "libfabric", "tcp"),
        aliases={"nixl": "ucx"},
    )
    local_prefill_threshold: int = flag(
        0, "transfer", "decode prefills for itself up to this many missing tokens", low=0
    )
    disable_page_fetch: bool = flag(
        False, "transfer", "take no pages from another worker's cache, only from a hand-off"
    )
    hicache_size: float | None = flag(
        None, "memory", "host memory for pages that leave the pool (default: 0.25, or 4 pages)", low=0, metavar="GB"
    )
    hicache_storage: str | None = flag(
        None, "memory", "a page store that workers share: a folder or redis://", metavar="URL"
    )
    hicache_storage_size: float = flag(10.0, "memory", "the size limit of a folder store", low=1e-6, metavar="GB")
    hicache_storage_ttl: int = flag(
        86400, "memory", "Redis drops a page that has not been used for this long", low=1, high=10**9, metavar="SECONDS"
    )

    api_key: tuple[str, ...] = flag(
        (), "api", "require one of these bearer tokens, each with its own cache; or set KVBATON_API_KEY", metavar="KEY"
    )
    admin_api_key: str | None = flag(None, "api", "the bearer token of the admin routes; or set KVBATON_ADMIN_API_KEY")
    open_admin_routes: bool = flag(False, "api", "the admin routes need no key of their own; for a trusted network")
    allowed_origins: tuple[str, ...] = flag(
        (), "api", "web origins whose pages may call the API (CORS), or * for any", metavar="ORIGIN"
    )
    timeout_keep_alive: float = flag(
        120.0, "api", "an HTTP connection is closed after this long without a request", low=0.1, metavar="SECONDS"
    )
    auto_roles: bool = flag(False, "api", "switch workers between prefill and decode as the load changes")
    max_queued_requests: int = flag(1024, "api", "requests beyond the running ones, past which 429 is returned", low=0)
    min_workers: int = flag(
        1, "start", "report healthy only once this many workers, or data-parallel groups, have joined", low=1
    )

    @property
    def worker_roles(self) -> list[str]:
        """Lists the role of each worker that `serve` starts."""
        return ["decode"] * self.decode_workers + ["prefill"] * self.prefill_workers

    def host_tier_bytes(self, page_bytes: int) -> int:
        if self.hicache_size is None:
            return max(_DEFAULT_HOST_TIER_BYTES, _LEAST_DEFAULT_HOST_TIER_PAGES * page_bytes)
        return int(self.hicache_size * 1e9)

    def for_role(self, role: str) -> Self:
        """Returns the options of a worker of that role, with the parallel sizes that `serve` gives it."""
        return replace(
            self,
            disaggregation_mode=role,
            tp_size=getattr(self, f"{role}_tp_size") or self.tp_size,
            dp_size=getattr(self, f"{role}_dp_size") or self.dp_size,
            pp_size=getattr(self, f"{role}_pp_size") or self.pp_size,
        )
