"""The clusters' colors. A color depends on the id alone, so a cluster keeps it in every version."""

# Visible in the light and the dark theme. From the 13th, each is the farthest in Oklab from all before it.
_PALETTE = (
    "#3b7dd8", "#ef8a1f", "#22a07a", "#dd4b5f", "#8d66d6", "#2bb3cf", "#c9a800", "#e377c2", "#9a6a4b", "#7fb53a",
    "#7a8ba3", "#b23a8f", "#007000", "#206878", "#b00000", "#a0a0f8", "#6038c0", "#d8a0a0", "#785070", "#808800",
    "#705800", "#0858b0", "#90b898", "#b09060", "#009808", "#b070a0", "#00d090", "#c078f8", "#d06818", "#507850",
    "#882898", "#f87878", "#008898", "#a80058", "#a84858", "#48a0f8", "#6860a8", "#d050b8", "#904010", "#b890c0",
    "#b84800", "#8088d8", "#6058e0", "#c87878", "#f85890", "#9840c0", "#80a060", "#0898c8",
)  # fmt: skip


def get_cluster_color(cluster_id: int) -> str:
    """Return the color of `cluster_id` as #rrggbb."""
    return _PALETTE[cluster_id % len(_PALETTE)]
