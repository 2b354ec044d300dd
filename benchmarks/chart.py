"""The chart of the product's speed relative to the fastest peer with a comparable SSE."""


def draw_chart(bars, path):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(9, 0.9 + 0.55 * len(bars)), layout="constrained")
    ratios = [peer_seconds / seconds for _, seconds, _, peer_seconds in bars]
    colors = ["#2a78d6" if ratio >= 1 else "#d1603d" for ratio in ratios]
    container = axes.barh([title for title, *_ in bars], ratios, 0.6, color=colors)
    labels = [
        f"{peer_seconds / seconds:.1f}x  ({seconds:.1f} s against {peer_seconds:.1f} s)\n{peer}"
        for _, seconds, peer, peer_seconds in bars
    ]
    axes.bar_label(container, labels, padding=4, fontsize=9, bbox={"color": "white", "pad": 0.5})
    axes.axvline(1, color="#888", linewidth=1, zorder=0)
    axes.set(
        xlim=(0, 1.7 * max(ratios)),
        xlabel="Speed against the fastest peer with a comparable SSE, with its export (1 is a tie)",
    )
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
