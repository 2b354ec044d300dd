"""Prints lists of versions, comparisons and predictions."""

from collections.abc import Mapping, Sequence

from airflow_kmeans.cli.display import create_console, create_table, escape_control_characters, print_events, print_json
from airflow_kmeans.features.encodings import format_number
from airflow_kmeans.model.comparison import Comparison
from airflow_kmeans.predictions.predict import Predictions
from airflow_kmeans.registry.publications import Publication
from airflow_kmeans.registry.registry import Version

_MAX_MOVES = 20


def print_versions(versions: Sequence[Version], detailed_versions: Sequence[Version], as_json: bool) -> None:
    """Print a table of `versions`, and the `kept_back` reason of each of `detailed_versions` that has one."""
    if as_json:
        print_json([version.model_dump(mode="json") for version in versions])
        return
    has_windows = any(version.window_end for version in versions)
    text_headers = ["name", "version", "created (UTC)"]
    if has_windows:
        text_headers.append("window (UTC)")
    table = create_table(*text_headers, "K", "rows", "SSE", text_columns=len(text_headers))
    for version in versions:
        label = str(version.version)
        if version.published:
            label += " (published)"
        elif version.kept_back:
            label += " (kept back)"
        cells = [escape_control_characters(version.name), label, f"{version.created_at:%Y-%m-%d %H:%M}"]
        if version.window_end:
            cells.append(f"{version.window_start:%Y-%m-%d %H:%M} to {version.window_end:%Y-%m-%d %H:%M}")
        elif has_windows:
            cells.append("")
        table.add_row(*cells, str(version.k), f"{version.rows:,}", format_number(version.sse))
    create_console().print(table if versions else "There are no models yet.")
    for version in detailed_versions:
        if version.kept_back and not version.published:
            print("\n" + escape_control_characters(f"{version.name}, version {version.version}: {version.kept_back}"))


def print_publications(publications: Sequence[Publication], as_json: bool) -> None:
    """Print a table with a row for each of `publications`."""
    if as_json:
        print_json([publication.model_dump(mode="json") for publication in publications])
        return
    table = create_table("time (UTC)", "version", "action", "actor", "reason", text_columns=5)
    for publication in publications:
        texts = map(escape_control_characters, (publication.action, publication.actor, publication.reason or ""))
        table.add_row(f"{publication.published_at:%Y-%m-%d %H:%M:%S}", str(publication.version), *texts)
    create_console().print(table if publications else "No publication is recorded.")


def print_comparison(comparison: Comparison, as_json: bool) -> None:
    """Print the cluster shares, the moved rows and the drift events of `comparison`."""
    if as_json:
        print_json(comparison.model_dump(mode="json"))
        return
    console = create_console()
    old, new = comparison.old_version, comparison.new_version
    names = comparison.names
    console.print(
        escape_control_characters(f"{comparison.name}, from version {old} to version {new}"), style="bold", end="\n\n"
    )
    table = create_table("cluster", f"share in {old}", f"share in {new}", "shift", text_columns=1)
    for cluster in comparison.clusters:
        shares = ("none" if share is None else f"{share:.1%}" for share in (cluster.share_before, cluster.share))
        shift = "" if cluster.shift is None else f"{cluster.shift:.3f}"
        table.add_row(escape_control_characters(f"{cluster.cluster_id} {cluster.name or ''}"), *shares, shift)
    console.print(table)
    if comparison.moves:
        moves = [(move.from_cluster, move.to_cluster, move.rows) for move in comparison.moves]
        changed = f"{comparison.changed_share or 0:.1%} of the ids in both versions changed cluster"
        _print_moves(f"Who moved: {changed}.", moves, names)
    drift = [(flow.source, flow.target, flow.rows) for flow in comparison.flows if flow.source != flow.target]
    if drift:
        _print_moves(f"The model's drift: the rows of version {new} that version {old} places elsewhere.", drift, names)
    if comparison.events:
        print_events(comparison.events, names)


def _print_moves(title: str, moves: Sequence[tuple[int | None, int | None, int]], names: Mapping[int, str]) -> None:
    """Print the largest moves, each given as the cluster before, the cluster after and a number of rows."""
    table = create_table("from cluster", "to cluster", "rows", text_columns=2)
    changes = [(source, target, row_count) for source, target, row_count in moves if source != target]
    for *cluster_ids, row_count in sorted(changes, key=lambda change: -change[2])[:_MAX_MOVES]:
        labels = [
            "none" if cluster_id is None else escape_control_characters(f"{cluster_id} {names.get(cluster_id, '')}")
            for cluster_id in cluster_ids
        ]
        table.add_row(*labels, f"{row_count:,}")
    create_console().print(f"\n{title}", soft_wrap=True)
    if changes:
        create_console().print(table, soft_wrap=True)


def print_predictions(predictions: Predictions, as_json: bool) -> None:
    """Print the row counts of `predictions`."""
    if as_json:
        print_json(predictions.model_dump())
        return
    counts = f"Outliers: {predictions.outliers:,}. Without a cluster: {predictions.skipped_rows:,}."
    subject = f"Version {predictions.version}" if predictions.version else f"The family {predictions.name}"
    text = f"{subject} labelled {predictions.rows:,} rows in {predictions.table}. {counts}"
    if predictions.rows_without_model:
        states = ", ".join(f"{count:,} {state}" for state, count in predictions.rows_without_model.items())
        text += f" Of those, in a group without a model: {states}."
    print(escape_control_characters(text))
