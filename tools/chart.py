"""Draws docs/speed.svg, the README's chart, from the summary table of docs/performance.md."""

from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
AHEAD, BEHIND = "#2a6f97", "#c9772b"


def summary() -> list[tuple[str, float, float]]:
    table = (DOCS / "performance.md").read_text().partition("## Summary\n\n")[2].partition("\n\n")[0]
    rows = ([cell.strip(" `") for cell in line.split("|")[1:-1]] for line in table.splitlines()[2:])
    return [(f"{cases}, against {peer}", float(mean), float(worst)) for cases, peer, _, mean, worst in rows]


def main() -> None:
    labels, means, worsts = zip(*summary(), strict=True)
    figure = Figure(figsize=(9, 0.9 + 0.27 * len(labels)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(labels, means, 0.7, color=[AHEAD if mean >= 1 else BEHIND for mean in means])
    axes.bar_label(bars, fmt="%.2f", padding=5)
    axes.plot(worsts, labels, "o", color="white", markeredgecolor="black", markersize=4)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlim=(0, 1.12 * max(means)), ylim=(len(labels) - 0.4, -0.6))
    figure.suptitle("Their time over ours on an H100: the mean, and a dot at the worst case")
    axes.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "ridgeline"}):
        figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
