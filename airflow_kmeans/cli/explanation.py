"""Formats a model's suggested names, rules and feature importances for the terminal."""

from airflow_kmeans.model.explanation.rules import MAX_K
from airflow_kmeans.model.model import Model

_MAX_FEATURES = 10


def format_explanation(model: Model) -> list[str]:
    """Return the lines that explain `model`. A rule ends its line, so that it can be copied."""
    lines = []
    suggested_names = model.suggested_names if model.k <= MAX_K else {}
    for cluster_id in model.cluster_ids:
        rules = [rule for rule in model.rules if rule.cluster_id == cluster_id]
        if cluster_id in suggested_names:
            lines.append(f"Cluster {cluster_id} (suggested name: {suggested_names[cluster_id]})")
        elif rules:
            lines.append(f"Cluster {cluster_id} {model.names.get(cluster_id, '')}".rstrip())
        lines += [f"  precision {rule.precision:4.0%}  recall {rule.recall:4.0%}  {rule.sql}" for rule in rules]
    if len(model.feature_importances) > 1:
        ranked = sorted(model.feature_importances.items(), key=lambda entry: -entry[1])
        listed = ", ".join(f"{label} {share:.0%}" for label, share in ranked[:_MAX_FEATURES])
        lines.append(f"Feature importances: {listed}{', ...' if len(ranked) > _MAX_FEATURES else ''}")
    return ["", *lines, ""] if lines else []
