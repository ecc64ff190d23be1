"""Settings for training a route model, importable without torch."""

from typing import Annotated, Literal

from pydantic import Field

from mobility.settings import Settings
from mobility.training.settings import LoopSettings

SearchMethod = Literal["exact", "greedy"]


class RouteSettings(Settings):
    lipschitz: bool = True
    """Describe nodes by their distances to anchors. Otherwise they start from random vectors."""
    fine_tune_nodes: bool = False
    """Also train each node's Lipschitz vector. A step then takes time in proportion to the network's size."""
    gcn: bool = True
    """Pass node vectors through the GCN. Otherwise each node's vector is trained by itself."""
    traffic: bool = True
    """Give the network the traffic before departure, if the routes have times."""
    learned_costs: bool = True
    """Also learn a cost for each turn, and blend it with the network in the way that scores best on validation."""
    extra_inputs: bool = True
    """Give the network turn angles, road kinds, the way to the destination, and vectors for busy edges."""
    anchors: int = Field(64, ge=1, le=1024)
    node_width: int = Field(32, ge=1, le=1024)
    """The width of both GCN layers."""
    hidden: tuple[Annotated[int, Field(ge=1, le=4096)], ...] = Field((128, 64), min_length=1)
    """The widths of the MLP's hidden layers."""
    traffic_components: int = Field(10, ge=1)
    min_edges: int = Field(2, ge=2)
    """Shorter routes are left out."""
    loops: Literal["split", "cut"] = "split"
    """Split a route at the midpoint of each loop, or remove the loop."""
    dropout: float = Field(0.25, ge=0, lt=1)
    """The share of first-layer units, and of edges' own vectors, hidden in a training step."""
    cut_share: float = Field(0.35, ge=0, le=1)
    """The share of trips that a training step ends early, at a random edge."""
    max_turns: int | None = Field(20_000_000, ge=1)
    """Run fewer epochs, but at least two, where they would pass over more turns than this."""
    loop: LoopSettings = LoopSettings(
        epochs=30, batch_size=64, learning_rate=0.01, weight_decay=0.2, patience=12, threads=1, gpu_batch_factor=8
    )
    """An example is a trip."""

    @property
    def trains_node_vectors(self) -> bool:
        return self.fine_tune_nodes or not (self.lipschitz and self.gcn)


PRESETS: dict[str, RouteSettings] = {
    "default": RouteSettings(),
    "paper": RouteSettings(
        fine_tune_nodes=True,
        learned_costs=False,
        extra_inputs=False,
        anchors=128,
        node_width=128,
        hidden=(256, 256, 256),
        min_edges=5,
        loops="cut",
        dropout=0,
        cut_share=0,
        max_turns=None,
        loop=LoopSettings(
            epochs=50,
            batch_size=32,
            learning_rate=0.001,
            optimizer="amsgrad",
            schedule="constant",
            patience=10,
            threads=1,
        ),
    ),
}
