"""The immutable values that the stages pass on: `FitRequest`, then `Training`, `Selection` and `StoredFit`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from airflow_kmeans.algorithms.base import Algorithm
from airflow_kmeans.algorithms.convergence import Step
from airflow_kmeans.algorithms.pinned import PinnedSolution
from airflow_kmeans.algorithms.selection.scores import Candidate
from airflow_kmeans.algorithms.statistics import ClusterSummary, CrossTable
from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.clickhouse.leases import Lease
from airflow_kmeans.clickhouse.scratch import Scratch
from airflow_kmeans.features.preparation import Preparation
from airflow_kmeans.features.relation import PointRelation
from airflow_kmeans.features.sample import Sample
from airflow_kmeans.features.space import Space
from airflow_kmeans.model.assessment import Assessment
from airflow_kmeans.model.model import Model
from airflow_kmeans.model.partition_reuse import PartitionReuse
from airflow_kmeans.model.summaries import BatchSummary
from airflow_kmeans.model.table_state import TableState
from airflow_kmeans.period import Period
from airflow_kmeans.record import Record, StoredFloats
from airflow_kmeans.registry.name_state import NameState
from airflow_kmeans.registry.steps import Position
from airflow_kmeans.registry.store import Store
from airflow_kmeans.scans.sample import SampleScanner
from airflow_kmeans.scans.source import Source
from airflow_kmeans.spec import KMeansSpec

#: A run's id is its run group and a random suffix of this length.
RUN_SUFFIX_LENGTH = 6


@dataclass(frozen=True)
class FitRequest:
    """
    One model to fit.

    :param run_group: The prefix of the run's id, by which `end_runs` finds its tables even if it fails.
    :param warnings: Those that the caller has about the rows.
    :param spans_tasks: Other processes run the later stages, so the sample is stored.
    :param data_date: The date of the data. With a `period`, its end is used instead.
    :param allows_fewer_clusters: With fewer distinct points than every K, each point is a cluster. Otherwise it fails.
    """

    store: Store
    spec: KMeansSpec
    period: Period | None
    run_group: str
    warnings: Sequence[str] = ()
    spans_tasks: bool = False
    data_date: datetime | None = None
    allows_fewer_clusters: bool = False


class PartitionPlan(Record):
    """The `ids` of the source's partitions, and the `digest` and `state` of their listing before the scans."""

    digest: str
    state: TableState
    ids: tuple[str, ...]


class Plan(Record):
    """
    The stored result of `prepare`, from which any process can continue the run.

    :param origin: The user's table. With `snapshot`, the scans read a copy of it.
    :param given: The user's initial centroids, in scaled units.
    :param continues: The published version that this run continues, if it has the same features.
    :param pinned: The clusters to store, if they are settled before any step, as when the published ones are kept.
    :param batch: The statistics of the rows, and `recent_batches` those of the recent published versions.
    :param partitions: Set if the last scan is to store its statistics by partition.
    :param summary: That of the `pinned` clusters on all rows, if stored aggregates gave it. No scan then follows.
    """

    run_id: str
    started_at: datetime
    spec: KMeansSpec
    period: Period | None
    origin: Source
    snapshot: bool
    preparation: Preparation
    ks: tuple[int, ...]
    given: StoredFloats | None
    continues: int | None
    warnings: tuple[str, ...]
    sample_size: int = 0
    sample_is_complete: bool = False
    assessment: Assessment | None = None
    pinned: PinnedSolution | None = None
    data_date: datetime | None = None
    batch: BatchSummary | None = None
    recent_batches: tuple[BatchSummary, ...] = ()
    partitions: PartitionPlan | None = None
    partition_reuse: PartitionReuse | None = None
    summary: ClusterSummary | None = None

    @property
    def keeps_clusters(self) -> bool:
        """Whether the run keeps the clusters of the version that it continues."""
        return bool(self.assessment and self.assessment.clusters_kept)


@dataclass(frozen=True)
class Fit:
    """
    A prepared run.

    :param store: The stored tables, through a connection with the run's limits and tags.
    :param source: The table that the scans read: the plan's origin or its snapshot.
    :param published: The version that the plan continues.
    :param name_state: What `prepare` read about the model's name, if it ran in this process.
    :param uses_scratch: False if the run is known to create no scratch table.
    """

    store: Store
    plan: Plan
    source: Source
    published: Model | None
    name_state: NameState | None = None
    uses_scratch: bool = True

    @property
    def db(self) -> Connection:
        """The connection of `store`."""
        return self.store.db

    @property
    def spec(self) -> KMeansSpec:
        """The plan's spec."""
        return self.plan.spec

    @property
    def space(self) -> Space:
        """The plan's space."""
        return self.plan.preparation.space

    @property
    def scratch(self) -> Scratch:
        """The run's scratch tables."""
        return Scratch(self.db, self.store.database, self.plan.run_id)

    @property
    def relation(self) -> PointRelation:
        """Every usable row of `source`, as a weighted point."""
        return self.source.build_relation(self.space, self.spec.weight)


@dataclass(frozen=True)
class Trajectory:
    """
    The progress of one K.

    :param step: The step at `position`.
    :param summary: The statistics of that step's parameters, once they are known.
    :param candidate: Their scores, once they are known.
    """

    position: Position
    step: Step
    summary: ClusterSummary | None = None
    candidate: Candidate | None = None


@dataclass(frozen=True)
class Training:
    """
    A prepared run with its sample.

    :param scanner: Assigns the sample.
    :param trajectories: Those of the Ks that this process works on. There are none before `initialize`.
    """

    fit: Fit
    algorithm: Algorithm
    scanner: SampleScanner
    trajectories: tuple[Trajectory, ...] = ()

    @property
    def initial_positions(self) -> list[Position]:
        """A position for each K that is trained, before its start is chosen."""
        plan = self.fit.plan
        ks = self.algorithm.get_trained_ks(plan.ks)
        return [Position(database=self.fit.store.database, run_id=plan.run_id, k=k) for k in ks]

    @property
    def positions(self) -> list[Position]:
        """The position of each trajectory."""
        return [trajectory.position for trajectory in self.trajectories]

    def with_trajectories(self, changed: Sequence[Trajectory]) -> "Training":
        """Return this state with the `changed` trajectories in place of those with the same K."""
        by_k = {trajectory.position.k: trajectory for trajectory in (*self.trajectories, *changed)}
        return replace(self, trajectories=tuple(by_k.values()))


@dataclass(frozen=True)
class Selection:
    """
    A run that has chosen its model.

    :param model: It has no version yet, and the ids that a first version would have.
    :param name_state: What was stored under the model's name when `predecessor` was chosen.
    :param predecessor: The version whose ids it continues, and `cross_table` how their clusters share the rows.
    """

    fit: Fit
    model: Model
    sample: Sample
    predecessor: Model | None
    cross_table: CrossTable | None
    name_state: NameState


@dataclass(frozen=True)
class StoredFit:
    """
    A run that has stored its `model` as a version.

    :param overtaken_by: A version that another run published meanwhile. The model must be matched with it first.
    :param is_decided: The publish policy has accepted or rejected the version.
    """

    fit: Fit
    model: Model
    overtaken_by: Model | None = None
    is_decided: bool = False


#: A step that runs under the lease on the name, given the state that was read under it.
LeasedStep = Callable[[StoredFit, Lease, NameState], StoredFit]
