"""Prints the trips a second of commit 72fe57e's loop. `benchmarks.gpu` runs it with that commit on the import path.

python benchmarks/gpu_baseline.py CITY_DIRECTORY DEVICE TRIP_COUNT
"""

import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch
from mobility.routes.examples import Encoder, RouteTask, examples_of

from mobility import read_network
from mobility.routes.settings import RouteSettings
from mobility.routes.trips import Trips, clean_routes
from mobility.routes.usage import usage_of
from mobility.tables.schemas import ROUTES, conform
from mobility.training.loop import fit

city, device, trip_count = Path(sys.argv[1]), torch.device(sys.argv[2]), int(sys.argv[3])
network, settings = read_network(city / "network"), RouteSettings().updated({"loop": {"epochs": 3}})
trips = Trips.of(clean_routes(network, conform(pq.read_table(city / "routes/train.parquet"), ROUTES), 2))
trips = trips.sample(trip_count)
# The inputs' values do not affect the speed.
node_features = np.random.default_rng(0).standard_normal((network.node_count, settings.anchors), np.float32)
encoder = Encoder(network, settings, node_features, usage_of(network, trips).edges)
examples = (
    examples_of(network, part, np.zeros((len(part), settings.traffic_components), np.float32))
    for part in (trips, trips.sample(0))
)
history = fit(RouteTask(encoder, *examples), settings.loop, device=device).history
print(len(trips) / np.median([epoch["seconds"] for epoch in history[1:]]))
