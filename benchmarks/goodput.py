"""Goodput against arrival rate, disaggregated and colocated on the same cores. Draws `docs/reference/goodput.png`."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.servers import Peers, in_turn, serve, show
from kvbaton.tools.clients.bench import Workload, drive, summarize

RATES = (0.2, 0.35, 0.5, 0.7)
STEADY = Workload(requests=16, prompt_chars=1000, new_tokens=64, ttft_target=10, tpot_target=0.05)
QUICK = replace(STEADY, ttft_target=2.5, tpot_target=0.2)


def goodput(peers: Peers) -> None:
    """Both servers get the same arrivals, and each run is judged by both pairs of targets."""
    with serve("--prefill-workers=0") as colocated, serve("--threads=1") as split:
        clients = {"colocated": colocated.client, "disaggregated": split.client}
        in_turn(partial(drive, workload=replace(STEADY, requests=4), load=4, poisson=False), clients, 1)
        runs = [in_turn(partial(drive, workload=STEADY, load=rate, poisson=True), clients, 1) for rate in RATES]
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    for axes, workload in zip(figure.subplots(1, 2, sharey=True), (STEADY, QUICK), strict=True):
        targets = f"{workload.ttft_target:g} s, then {1000 * workload.tpot_target:g} ms"
        for name in clients:
            good = [summarize(run[name][0], workload)["goodput_per_s"] for run in runs]
            show(
                f"Goodput within {targets}: {name}",
                ", ".join(f"{g:.2f} at {r}" for g, r in zip(good, RATES, strict=True)),
            )
            axes.plot(RATES, good, marker="o", label=name)
        axes.set(
            title=f"First token within {targets} each", xlabel="arrivals a second", ylabel="goodput, requests a second"
        )
        axes.legend()
    axes.set_ylim(bottom=0)
    figure.savefig(Path(__file__).parents[1] / "docs/reference/goodput.png", dpi=100)
