"""Stores the training state as a directory of safetensors and JSON files."""

import json
from pathlib import Path

from safetensors.torch import load_file, save_file

from mobility.training.loop import TrainingState


def save_checkpoint(progress: TrainingState, directory: Path) -> None:
    groups = {
        "best_weights": progress.best_weights,
        "weights": progress.weights,
        "optimizer": {
            f"{parameter}.{name}": value
            for parameter, state in progress.optimizer.items()
            for name, value in state.items()
        },
    }
    for group, tensors in groups.items():
        save_file(
            {name: value.cpu().contiguous() for name, value in tensors.items()}, directory / f"{group}.safetensors"
        )
    scalars = {name: getattr(progress, name) for name in ("history", "best_epoch", "gradient_scaler")}
    (directory / "progress.json").write_text(json.dumps(scalars))


def load_checkpoint(directory: Path) -> TrainingState:
    progress = TrainingState(
        **json.loads((directory / "progress.json").read_text()),
        best_weights=load_file(directory / "best_weights.safetensors"),
        weights=load_file(directory / "weights.safetensors"),
    )
    for key, value in load_file(directory / "optimizer.safetensors").items():
        parameter, name = key.split(".")
        progress.optimizer.setdefault(int(parameter), {})[name] = value
    return progress
