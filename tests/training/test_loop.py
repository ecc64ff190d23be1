import numpy as np
import pytest
import torch

from mobility import InputError
from mobility.training import loop
from mobility.training.checkpoints import load_checkpoint, save_checkpoint
from mobility.training.loop import train_module
from mobility.training.settings import LoopSettings
from mobility.training.task import ShardContext, shuffle_rows
from tests.training.linear_regression import LinearRegressionExamples, LinearRegressionTask, build_datasets
from tests.training.static_steps import assert_steps_are_static

SETTINGS = LoopSettings(epochs=8, batch_size=16, learning_rate=0.3, mixed_precision=False)


def test_training_recovers_the_coefficients():
    weights = train_module(LinearRegressionTask(), SETTINGS, build_datasets()).weights
    assert weights["line.weight"].numpy() == pytest.approx(np.array([[1, 2, 3]]), abs=0.05)


def test_training_stops_early_and_keeps_the_best_epoch():
    task, datasets, snapshots = LinearRegressionTask(), build_datasets(valid_slopes=(0.3, 0.6, 0.9)), []
    settings = SETTINGS.replace_values({"epochs": 50, "learning_rate": 0.02, "schedule": "constant", "patience": 3})
    fitted = train_module(
        task, settings, datasets, on_epoch=lambda progress: snapshots.append(progress.weights["line.weight"].clone())
    )
    assert len(fitted.history) == fitted.best_epoch + 3 < 50
    assert fitted.best_epoch == 1 + np.argmin([record["valid_loss"] for record in fitted.history]) > 1
    assert torch.equal(fitted.weights["line.weight"], snapshots[fitted.best_epoch - 1].cpu())


@pytest.mark.parametrize("optimizer", ["adamw", "amsgrad"])
def test_resuming_from_a_checkpoint_gives_the_same_weights(tmp_path, optimizer):
    settings = SETTINGS.replace_values({"optimizer": optimizer})
    uninterrupted = train_module(
        LinearRegressionTask(),
        settings,
        build_datasets(),
        on_epoch=lambda progress: len(progress.history) == 3 and save_checkpoint(progress, tmp_path),
    )
    resumed = train_module(LinearRegressionTask(), settings, build_datasets(), resume=load_checkpoint(tmp_path))
    assert resumed.history[2] == uninterrupted.history[2]
    assert torch.equal(resumed.weights["line.weight"], uninterrupted.weights["line.weight"])


def test_a_diverging_run_names_the_learning_rate():
    with pytest.raises(InputError, match="Lower the learning rate"):
        train_module(LinearRegressionTask(), SETTINGS.replace_values({"learning_rate": 1e30}), build_datasets())


def test_a_checkpoint_restores_the_gradient_scale(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "_select_half_dtype", lambda device: torch.float16)
    task, settings = LinearRegressionTask(), SETTINGS.replace_values({"mixed_precision": True, "epochs": 2})
    uninterrupted = train_module(
        task,
        settings,
        build_datasets(),
        on_epoch=lambda progress: len(progress.history) == 1 and save_checkpoint(progress, tmp_path),
    )
    checkpoint = load_checkpoint(tmp_path)
    # The first steps overflow float16. A run that lost the reduced scale would skip steps again.
    assert checkpoint.gradient_scaler["scale"] < torch.amp.GradScaler("cpu").get_scale()
    resumed = train_module(task, settings, build_datasets(), resume=checkpoint)
    assert torch.equal(resumed.weights["line.weight"], uninterrupted.weights["line.weight"])


def test_initial_weights_start_a_new_run_and_are_not_modified():
    initial_weights = {"line.weight": np.array([[1, 2, 3.5]], np.float32)}
    settings = SETTINGS.replace_values({"epochs": 2, "learning_rate": 1e-3})
    fitted = train_module(LinearRegressionTask(initial_weights), settings, build_datasets())
    assert [record["epoch"] for record in fitted.history] == [1, 2]
    assert 3.45 < fitted.weights["line.weight"][0, 2] < initial_weights["line.weight"][0, 2] == 3.5


@pytest.mark.parametrize(("row_count", "step_count"), [(12, 4), (13, 4), (2, 5)])
def test_an_epoch_visits_every_row_and_repeats_few(row_count, step_count):
    rows = shuffle_rows(row_count, ShardContext(torch.device("cpu"), step_count, is_training=True))
    assert set(rows.flatten().tolist()) == set(range(row_count))
    assert len(rows) == step_count > rows.numel() - row_count


@pytest.mark.parametrize(
    ("gpu_batch_factor", "example_count", "worker_count", "expected_factor"),
    [(4, 10**6, 1, 4), (4, 10**6, 4, 16), (4, 4000, 1, 2), (4, 100, 1, 1), (1, 10**6, 4, 1)],
)
def test_gpu_batches_grow_while_enough_steps_remain(gpu_batch_factor, example_count, worker_count, expected_factor):
    settings = SETTINGS.replace_values({"gpu_batch_factor": gpu_batch_factor})
    scaled = settings.scale_to_gpus(example_count, worker_count)
    assert scaled.batch_size == 16 * expected_factor
    assert scaled.learning_rate == pytest.approx(0.3 * expected_factor**0.5)


def test_the_static_step_check_rejects_a_data_dependent_shape(monkeypatch):
    table = build_datasets()["train"]
    assert_steps_are_static(LinearRegressionTask(), table)
    build_batch = LinearRegressionExamples.build_batch
    monkeypatch.setattr(LinearRegressionExamples, "build_batch", lambda self, rows: build_batch(self, rows[rows > 9]))
    with pytest.raises(RuntimeError, match="nonzero"):
        assert_steps_are_static(LinearRegressionTask(), table)
