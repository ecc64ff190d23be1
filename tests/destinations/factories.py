"""Small tables of stays, and settings that train in a second or two."""

import pyarrow as pa

from mobility.destinations.examples import add_row_numbers, build_trip_examples
from mobility.destinations.loading import add_file_order
from mobility.destinations.summary import summarize_examples
from mobility.destinations.training import fit_destination_model
from mobility.destinations.vocabulary import Vocabulary
from mobility.execution.partitions import LocalPartitions
from mobility.tables.conformance import conform_table
from mobility.tables.stays import STAYS

QUICK_SETTINGS = {
    "members": 1,
    "least_steps": 60,
    "network": {"hidden": 32},
    "loop": {"epochs": 2, "learning_rate": 0.02},
    "sequence": {"hidden": 32, "window": 6, "loop": {"epochs": 2, "learning_rate": 0.02}},
    "ranker": {"cases": 1300, "shortlist": 32, "hidden": 16},
}
SMALL_PAPER_SETTINGS = {
    "sketches": {"dimensions": 32, "directed_depth": 3, "random_depth": 6, "width": 32},
    "network": {"hidden": 48},
    "loop": {"learning_rate": 0.01, "momentum": 0.9},
    "members": 2,
    "popularity": 0.2,
}


def build_stays(*trips):
    """Trips given as lists of cities, numbered from 0."""
    trip_ids = [index for index, trip in enumerate(trips) for _ in trip]
    return pa.table({"utrip_id": trip_ids, "city_id": [city for trip in trips for city in trip]})


def conform_stays(stays):
    return add_row_numbers(conform_table(stays, STAYS))


def build_examples(stays):
    return add_file_order(build_trip_examples(conform_stays(stays)))


def build_vocabulary(*examples):
    """Each of `examples` is one partition."""
    summary = summarize_examples(LocalPartitions(examples))
    return Vocabulary.from_summary(summary, summary.infer_traits())


def encode_stays(stays):
    examples = build_examples(stays)
    vocabulary = build_vocabulary(examples)
    return vocabulary.encode_examples(examples)[0], vocabulary


def train_model(stays, settings):
    return fit_destination_model(build_trip_examples(conform_stays(stays)), settings)


def generate_trips(rng, trips=60, cities=12):
    return [rng.integers(1, cities + 1, rng.integers(1, 9)).tolist() for _ in range(trips)]


def build_booking_test_files(stays):
    """Simulated stays as the challenge's test set, and its ground truth, both as frames."""
    frame = stays.to_pandas()
    frame["row_num"] = frame.groupby("utrip_id").cumcount() + 1
    frame["total_rows"] = frame.groupby("utrip_id")["row_num"].transform("size")
    last = frame["row_num"] == frame["total_rows"]
    truth = frame.loc[last, ["utrip_id", "city_id", "hotel_country"]]
    frame.loc[last, ["city_id", "hotel_country"]] = [0, None]
    return frame, truth
