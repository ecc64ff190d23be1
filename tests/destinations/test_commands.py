import json
from collections import Counter
from itertools import pairwise

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import yaml
from typer.testing import CliRunner

from mobility.cli.main import app
from mobility.destinations.evaluation import (
    GroundTruth,
    compute_calibration,
    compute_rank_metrics,
    compute_target_ranks,
    score_submission,
)
from mobility.destinations.model import DestinationModel
from mobility.errors import InputError
from tests.destinations.factories import QUICK_SETTINGS, build_booking_test_files, build_stays, conform_stays


def run_command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).output


def run_line(line):
    return run_command(*line.split())


def read_metrics(directory):
    return json.loads((directory / "metrics.json").read_text())


def test_booking_challenge_files_train_predict_and_evaluate(tmp_path, test_stays, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_command("simulate", "stays", "--trips", 600, "--cities", 150, "--out", "simulated.csv")
    train = pd.read_csv("simulated.csv").replace("Country 1", "<b>$x^$")
    train.to_csv("train_set.csv", index=True)
    for frame, name in zip(build_booking_test_files(test_stays), ("test_set.csv", "truth.csv"), strict=True):
        frame.to_csv(name, index=False)
    (tmp_path / "quick.yaml").write_text(yaml.safe_dump(QUICK_SETTINGS))

    run_line("destinations train --stays train_set.csv --unlabelled test_set.csv --config quick.yaml --out model")
    model = DestinationModel.load("model")
    assert model.metadata["stays"] == len(train) + len(test_stays)
    assert 0 not in model.generator.vocabulary.city_index.ids.to_pylist()

    run_line("destinations predict model --stays test_set.csv --out submission.csv")
    assert list(pd.read_csv("submission.csv")) == ["utrip_id", *(f"city_id_{rank}" for rank in (1, 2, 3, 4)), "status"]
    run_line("destinations evaluate --submission submission.csv --truth truth.csv --out scored")
    run_line("destinations evaluate model --stays test_set.csv --truth truth.csv --out report")
    scored, evaluated = read_metrics(tmp_path / "scored"), read_metrics(tmp_path / "report")
    assert scored["cases"] == evaluated["cases"] == sum(g["cases"] for g in evaluated["by_trip_length"].values()) == 300
    assert (
        scored["methods"]["submission"]["hit_rate_at_4"] == evaluated["methods"]["model_informed"]["hit_rate_at_4"] > 50
    )
    report = (tmp_path / "report" / "report.html").read_text()
    assert report.count("data:image/png") == 4
    assert "http://" not in report and "https://" not in report

    with pytest.raises(InputError, match="give --truth"):
        run_line("destinations evaluate model --stays test_set.csv --out report")
    assert read_metrics(tmp_path / "report") == evaluated
    with pytest.raises(InputError, match="would replace the input"):
        run_line("destinations predict model --stays test_set.csv --out test_set.csv")


def test_evaluate_needs_a_model_or_a_submission():
    with pytest.raises(InputError, match="Give either"):
        run_command("destinations", "evaluate", "--stays", "stays.csv")


def test_the_sample_submission_scores_as_published(real_data):
    directory = real_data / "formats" / "booking"
    files = "--submission", directory / "submission.csv.gz", "--truth", directory / "ground_truth.csv.gz"
    assert "0.0527" in run_command("destinations", "evaluate", *files)


def test_rank_metrics_match_known_values():
    metrics = compute_rank_metrics(pa.array([1, 4, 5, 0]).to_numpy())
    assert metrics == pytest.approx(
        {"hit_rate_at_1": 25, "hit_rate_at_4": 50, "hit_rate_at_5": 75, "hit_rate_at_20": 75, "mrr": 36.25}
    )


def test_calibration_matches_known_values():
    calibration = compute_calibration(np.array([0.2, 0.28, 1.0]), np.array([True, False, True]))
    assert [tuple(each.values()) for each in calibration["bins"]] == [pytest.approx((2, 24, 50)), (1, 100, 100)]
    assert calibration["error"] == pytest.approx(2 * 26 / 3)


def test_a_missing_trip_is_a_miss_and_a_repeated_one_is_rejected():
    truth = GroundTruth.from_stays(build_stays([5], [6], [6]), "truth")
    submission = pa.table({"utrip_id": ["1", "0"], "city_id_1": [5, 5], "city_id_2": [6, None]})
    scored = score_submission(submission, truth, "file")
    assert (scored["missing_trips"], scored["methods"]["submission"]["mrr"]) == (1, 50)
    with pytest.raises(InputError, match="twice"):
        score_submission(submission.take([0, 0]), truth, "file")


def test_successors_rank_by_count(default_model, training_stays, test_stays):
    def list_transitions(stays):
        return [pair for _, trip in stays.to_pandas().groupby("utrip_id")["city_id"] for pair in pairwise(trip)]

    seen = Counter(list_transitions(training_stays))
    ranks = compute_target_ranks(default_model, conform_stays(test_stays), "all")["successors"].to_pylist()
    for move, rank in zip(list_transitions(test_stays), ranks, strict=True):
        successor_counts = [times for (origin, _), times in seen.items() if origin == move[0]]
        ahead, tied = sum(times > seen[move] for times in successor_counts), successor_counts.count(seen[move])
        assert ahead < (rank or 10**6)
        if tied and ahead + tied <= 20:
            assert 0 < rank <= ahead + tied
