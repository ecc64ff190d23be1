"""TensorBoard is tested with Ray Train, in test_training.py."""

import pickle

import pytest

from mobility.errors import InputError
from mobility.runtime.session import ComputeOptions
from mobility.runtime.tracking import open_trackers, write_metrics


@pytest.mark.filterwarnings("ignore::DeprecationWarning:mlflow")
def test_mlflow_gets_each_step_and_the_outcome_of_the_run(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    mlflow, options = pytest.importorskip("mlflow"), ComputeOptions(mlflow=(tmp_path / "runs").as_uri())
    with open_trackers(options) as trackers:
        for epoch in (1, 2):
            write_metrics(pickle.loads(pickle.dumps(trackers)), {"1-Route": {"train_loss": 1 / epoch}}, epoch)
    with pytest.raises(InputError, match="diverged"), open_trackers(options):
        raise InputError("diverged")
    client = mlflow.MlflowClient(options.mlflow)
    runs = {
        run.info.status: run for run in client.search_runs([client.get_experiment_by_name("mobility").experiment_id])
    }
    assert runs.keys() == {"FINISHED", "FAILED"}
    history = client.get_metric_history(runs["FINISHED"].info.run_id, "1-Route/train_loss")
    assert [(metric.step, metric.value) for metric in history] == [(1, 1.0), (2, 0.5)]


def test_an_unwritable_directory_fails_at_the_start_and_later_only_warns(tmp_path):
    options = ComputeOptions(tensorboard=str(tmp_path / "runs"))
    with open_trackers(options) as trackers:
        (tmp_path / "runs").rename(tmp_path / "moved")
        (tmp_path / "runs").touch()
        write_metrics(trackers, {"loss": 1.0})
    with pytest.raises(NotADirectoryError), open_trackers(options):
        pass
