"""`kvbaton bench` runs one workload at several loads, and reports latency, throughput, goodput and tokens."""

import json
import sys
from dataclasses import asdict, replace
from pathlib import Path

from kvbaton.tools.clients.bench import Figures, Workload, drive, summarize
from kvbaton.tools.clients.client import Client

_PLOTTED = {
    "goodput_per_s": "Goodput, requests/s",
    "ttft_p50_ms": "First token, median ms",
    "itl_p99_ms": "Pause, p99 ms",
}


def _plot(label: str, rows: list[Figures], workload: Workload, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 3.4), layout="constrained")
    targets = f"first token within {workload.ttft_target:g} s, then {1000 * workload.tpot_target:g} ms each"
    load = "rate" if "rate" in rows[0] else "concurrency"
    for axes, (name, title) in zip(figure.subplots(1, len(_PLOTTED)), _PLOTTED.items(), strict=True):
        axes.plot([row[load] for row in rows], [row[name] for row in rows], marker="o", label=label)
        axes.set(xlabel="arrivals per second" if load == "rate" else load)
        axes.set_title(f"{title}\n({targets})" if name == "goodput_per_s" else title, fontsize=10)
        axes.set_ylim(bottom=0)
        axes.legend()
    figure.savefig(path, dpi=110)


def _cell(value: float | None) -> str:
    if value is None:
        return "-"
    return str(value) if isinstance(value, int) else f"{value:.2f}"


def _warm_up(client: Client, workload: Workload) -> None:
    """Sends one request of the workload's kind, so that a mistake ends the sweep before it begins."""
    small = replace(workload, requests=1, new_tokens=2, turns=workload.turns and 1)
    failures = drive(client, small, load=1, poisson=False).failures
    if failures:
        raise OSError(failures[0])


def sweep(
    client: Client,
    workload: Workload,
    loads: list[float],
    poisson: bool,
    output: Path | None,
    picture: Path | None,
) -> bool:
    """Returns whether some request was answered, and none failed. A refusal is a result, and no failure."""
    model = client.model["id"]
    _warm_up(client, workload)
    rows = []
    for load in loads:
        run = drive(client, workload, load, poisson)
        figures: Figures = {"rate" if poisson else "concurrency": load}
        rows.append(figures | summarize(run, workload))
        for kind, errors in ("refusal", run.refusals), ("failure", run.failures):
            if errors:
                print(f"The first {kind} at load {load:g}: {errors[0]}", file=sys.stderr)
    print(f"Goodput counts a first token within {workload.ttft_target:g} s, then {workload.tpot_target:g} s per token.")
    for name in rows[0]:
        print(f"{name:20}" + "".join(f"{_cell(row[name]):>12}" for row in rows))
    if output:
        report = {"version": 1, "model": model, "workload": asdict(workload), "results": rows}
        output.write_text(json.dumps(report, indent=2) + "\n")
    if picture:
        _plot(client.url, rows, workload, picture)
    return any(row["completed"] for row in rows) and not any(row["failed"] for row in rows)
