"""Settings of a destination model, importable without torch. None derives a value from the data's size.

Field names are public, and are the keys in stored models.
"""

import math
from typing import Literal, Self

from pydantic import Field, PositiveInt, field_validator

from mobility.settings import Settings
from mobility.training.settings import LoopSettings

# With fewer prefixes, a model has neither a sequence network nor a ranker.
MIN_PREFIX_COUNT = 100


class SketchSettings(Settings):
    dimensions: int = Field(default=128, ge=2)
    """The length of a Cleora vector."""
    iterations: tuple[PositiveInt, ...] = Field(default=(1, 3), min_length=1)
    """Cleora on the directed graph yields one embedding after each of these iteration counts."""
    directed_depth: int = Field(default=3, ge=1)
    """DLSH partitions for each directed embedding."""
    covisit_iterations: tuple[PositiveInt, ...] = (2, 4)
    """The iteration counts for the undirected graph of cities that share a trip."""
    covisit_depth: int = Field(default=6, ge=0)
    """DLSH partitions for each co-visit embedding."""
    random_depth: int = Field(default=6, ge=0)
    """Partitions with random codes, which distinguish similar cities."""
    width: int | None = Field(default=None, ge=2, le=1 << 16)
    """Buckets in a partition: a power of two."""
    decay: float = Field(default=0.9, gt=0, le=1)
    """A stay's weight in the sequence sketch, relative to the next stay's."""
    history: int = Field(default=24, ge=1)
    """The maximum number of a trip's stays in the sequence sketch."""
    whole_history: bool = True
    """Whether the sequence sketch includes the prefix's first and last stay."""
    normalize_partitions: bool = False
    """Whether a tied network's sketches are L2-normalised in each partition. Only models of formats 1 to 3 set it."""
    position_depth: int = Field(default=6, ge=0)
    """DLSH partitions of the cities' coordinates, if the stays have any. Categories then add two partitions."""

    @field_validator("width")
    @classmethod
    def _validate_power_of_two(cls, width: int | None) -> int | None:
        if width is not None and width & (width - 1):
            raise ValueError("must be a power of two")
        return width


class NetworkSettings(Settings):
    kind: Literal["tied", "paper"] = "tied"
    """`tied` shares the bucket embeddings between input and output, and trains with a sampled softmax over cities."""
    hidden: int = Field(default=128, ge=2)
    blocks: int = Field(default=1, ge=0)
    """Residual layers after the first layer."""
    dropout: float = Field(default=0.25, ge=0, lt=1)
    negatives: int = Field(default=1024, ge=1)
    """Negative samples in each step of the tied network."""
    normalize_first: bool = False
    """The paper network of formats 1 to 3, which normalises before the activation and lacks the last residual."""
    features: bool = True
    """Whether the network uses categorical and numeric features, besides the sketches and `is_final`."""
    examples: Literal["all", "final", "alternating"] = "all"
    """Train on every prefix, only on final destinations, or, with the paper network, on equally many of each kind."""
    missing: float = Field(default=0.5, ge=0, le=1)
    """The fraction of examples in which the target's dates, or the trip's end, are masked."""


class SequenceSettings(Settings):
    enabled: bool = True
    members: int | None = Field(default=None, ge=1)
    """Networks whose scores are averaged. Default: 1, or 2 on large data."""
    hidden: int | None = Field(default=None, ge=2)
    """The size of the GRU's state. A city's vector has half of it. Default: 128, or 256 on large data."""
    window: int = Field(default=24, ge=1)
    """The maximum number of a trip's stays that the GRU reads."""
    dropout: float = Field(default=0.25, ge=0, lt=1)
    negatives: int | None = Field(default=None, ge=1)
    """Negative samples in each step. Default: 512, or 1,536 on large data."""
    reversed_fraction: float = Field(default=0.4, ge=0, le=1)
    """The fraction of trips that are read backwards, except in the last quarter of training."""
    loop: LoopSettings = LoopSettings(
        epochs=8, batch_size=1536, learning_rate=5e-3, weight_decay=0.08, gpu_batch_factor=4
    )


class UpdateSettings(Settings):
    """How trained networks continue on further trips."""

    epochs: int = Field(default=2, ge=1)
    learning_rate_factor: float = Field(default=0.25, gt=0)
    """The peak learning rate, relative to that of training."""
    replay: float = Field(default=1.0, ge=0)
    """The number of earlier stays that are trained on again, for each new one."""
    seed: int = Field(default=0, ge=0)
    """Added to the seeds of training."""


class RankerSettings(Settings):
    enabled: bool = True
    shortlist: int = Field(default=64, ge=8, le=1024)
    """The length of the candidate list."""
    diffusion: bool = True
    """Whether candidates and features include the ends of random walks over co-visits."""
    hidden: int = Field(default=64, ge=2)
    cases: int = Field(default=120_000, ge=1)
    """Hold out trips, one fold at a time, until they have about this many prefixes."""
    holdout: Literal["random", "latest"] | None = None
    """Which trips to hold out. By default both kinds if stays have dates, else `latest`: those at the file's end."""
    loop: LoopSettings = LoopSettings(
        epochs=5, batch_size=128, learning_rate=5e-3, weight_decay=0.05, gpu_batch_factor=4, threads=1
    )


class DestinationSettings(Settings):
    sketches: SketchSettings = SketchSettings()
    network: NetworkSettings = NetworkSettings()
    loop: LoopSettings = LoopSettings(
        epochs=5, batch_size=1024, learning_rate=6e-3, weight_decay=0.1, gpu_batch_factor=4
    )
    """EMDE's training loop. Its `seed` applies to the whole model."""
    sequence: SequenceSettings = SequenceSettings()
    least_steps: int = Field(default=300, ge=0)
    """On small data, the batch size is reduced until training has about this many steps."""
    fine_tune_epochs: int = Field(default=0, ge=0)
    """Additional epochs on final destinations only, at a tenth of the learning rate."""
    members: int | None = Field(default=None, ge=1)
    """EMDE networks in the ensemble, each with its own item codes."""
    popularity: float | None = None
    """EMDE's scores are multiplied by log(2 + trips that ended at the city) to this power. None fits it."""
    ranker: RankerSettings = RankerSettings()
    update: UpdateSettings = UpdateSettings()
    cell_resolution: int = Field(default=8, ge=0, le=15)
    """The H3 resolution for stays that have coordinates and no `city_id`. A cell of resolution 8 covers 0.7 km²."""

    def resolve_sizes(self, item_count: int, example_count: int) -> Self:
        """A copy with the sizes and thread counts derived from the data where they are None."""
        # Items in one bucket share parameters, so a small width regularises when there are few examples.
        bucket_count = min(2048, max(16, min(example_count**0.65 / 5.2, item_count)))
        width = self.sketches.width or 1 << round(math.log2(bucket_count))
        members = self.members or max(1, min(3, 150_000 // max(example_count, 1), 30_000 // max(item_count, 1)))
        is_small = self.network.kind == "tied" and example_count < 200_000
        threads = self.loop.threads or (1 if is_small else None)
        sequence = {
            "enabled": self.sequence.enabled and example_count >= MIN_PREFIX_COUNT,
            "members": self.sequence.members or (1 if is_small else 2),
            "hidden": self.sequence.hidden or (128 if is_small else 256),
            "negatives": self.sequence.negatives or (512 if is_small else 1536),
            "loop": {"threads": self.sequence.loop.threads or threads},
        }
        return self.replace_values(
            {"sketches": {"width": width}, "members": members, "loop": {"threads": threads}, "sequence": sequence}
        )


PRESETS = {
    "default": DestinationSettings(),
    "paper": DestinationSettings(
        sketches=SketchSettings(
            dimensions=1024,
            directed_depth=40,
            covisit_depth=0,
            random_depth=80,
            width=128,
            decay=0.95,
            history=256,
            whole_history=False,
            position_depth=0,
        ),
        network=NetworkSettings(kind="paper", hidden=3000, blocks=3, dropout=0, examples="alternating", missing=0),
        loop=LoopSettings(
            epochs=2, batch_size=128, learning_rate=5e-4, momentum=0.99, weight_decay=0.01, schedule="constant"
        ),
        sequence=SequenceSettings(enabled=False),
        least_steps=0,
        fine_tune_epochs=1,
        members=1,
        popularity=1.0,
        ranker=RankerSettings(enabled=False),
    ),
}
