"""Fits the networks of a `Correction` by quantile regression."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mobility.kernels.arrays import FloatArray
from mobility.routes.travel_time.duration_model import QUANTILES, Correction
from mobility.routes.travel_time.features import (
    HAS_TIME,
    LOG_HOUR_FACTOR,
    MATRIX_FEATURE_COUNT,
    NETWORK_CONGESTION,
    ROUTE,
    ZONE_FRACTIONS,
)
from mobility.training.threads import limit_torch_threads

_HIDDEN_WIDTHS, _MATRIX_HIDDEN_WIDTH = (64, 32), 32
_EPOCH_COUNT, _MIN_STEP_COUNT, _BATCH_SIZE, _LEARNING_RATE = 32, 100, 1024, 0.005
# Weight decay acts as a prior, so it is this divided by the number of trips, up to a limit.
_PRIOR_TRIPS, _MAX_WEIGHT_DECAY = 100_000, 30.0
# The fractions of a batch whose time, and whose congestion, are hidden, as they may be in a query.
_UNTIMED_FRACTION, _UNOBSERVED_FRACTION = 0.06, 0.3
# A feature is clipped to these quantiles of its training values, so that the networks do not extrapolate.
_CLIP_QUANTILES = (0.002, 0.998)
# The fixed scales of the features that are not standardised.
_LOG_RATIO_SCALE, _ZONE_FRACTION_SCALE = 8.0, 3.0


class Examples(NamedTuple):
    features: FloatArray
    # The sum of the out-of-fold edge times, times the mean hourly factor.
    base_s: FloatArray
    duration_s: FloatArray

    def merge(self, other: Examples) -> Examples:
        return Examples(*map(np.concatenate, zip(self, other, strict=True)))


def fit_correction(examples: Examples, previous: Correction | None, new_weight: float = 1.0) -> Correction:
    """Continues from `previous`, if given, and returns the weighted average of the old and the new layers.

    The average keeps what the new trips say nothing about, such as the other days of the week.
    """
    scaling = _compute_scaling(examples.features) if previous is None else previous.scaling
    lower, upper, mean, scale = scaling
    inputs = torch.from_numpy((examples.features.clip(lower, upper) - mean) * scale)
    base_s, duration_s = (torch.tensor(values, dtype=torch.float32)[:, None] for values in examples[1:])
    generator = torch.Generator().manual_seed(0)
    with limit_torch_threads(1):
        if previous is None:
            ratios = examples.duration_s / examples.base_s / np.exp(examples.features[:, LOG_HOUR_FACTOR])
            biases = np.log(np.quantile(ratios, QUANTILES))
            layers = _create_layers((inputs.shape[1], *_HIDDEN_WIDTHS), biases, generator)
            matrix_layers = _create_layers((MATRIX_FEATURE_COUNT, _MATRIX_HIDDEN_WIDTH), biases[1:2], generator)
        else:
            layers, matrix_layers = ([torch.tensor(each) for each in part] for part in (previous[1:4], previous[4:]))
        weight_decay = min(_PRIOR_TRIPS * new_weight / len(inputs), _MAX_WEIGHT_DECAY)
        _train_layers(layers, matrix_layers, inputs, base_s, duration_s, weight_decay, generator)
    fitted = [layer.detach().numpy() for layer in layers + matrix_layers]
    if previous is not None:
        fitted = [old + np.float32(new_weight) * (new - old) for old, new in zip(previous[1:], fitted, strict=True)]
    return Correction(scaling, *fitted)


def _compute_scaling(features: FloatArray) -> FloatArray:
    """Features of time and zones are 0 where they do not apply, so they are not centred."""
    sample = features[:: 1 + len(features) // 20_000]
    lower, upper = np.quantile(sample, _CLIP_QUANTILES, axis=0)
    mean, scale = sample.mean(axis=0), 1 / np.maximum(sample.std(axis=0), 0.01)
    for columns, fixed_scale in ((slice(HAS_TIME, ROUTE), 1.5), (slice(ZONE_FRACTIONS, None), _ZONE_FRACTION_SCALE)):
        lower[columns], upper[columns], mean[columns], scale[columns] = -np.inf, np.inf, 0, fixed_scale
    scale[LOG_HOUR_FACTOR], scale[NETWORK_CONGESTION:ROUTE] = _LOG_RATIO_SCALE, 2 * _LOG_RATIO_SCALE
    return np.array([lower, upper, mean, scale], np.float32)


def _create_layers(widths: tuple[int, ...], output_biases: FloatArray, generator: torch.Generator) -> list[Tensor]:
    """An MLP that at first outputs `output_biases` for every input."""
    layers = [
        (2 * torch.rand(input_width + 1, width, generator=generator) - 1) / input_width**0.5
        for input_width, width in pairwise(widths)
    ]
    output_layer = torch.zeros(widths[-1] + 1, len(output_biases))
    output_layer[-1] = torch.from_numpy(output_biases)
    return [*layers, output_layer]


def _train_layers(
    layers: list[Tensor],
    matrix_layers: list[Tensor],
    inputs: Tensor,
    base_s: Tensor,
    duration_s: Tensor,
    weight_decay: float,
    generator: torch.Generator,
) -> None:
    """Minimises the pinball loss in seconds, in place. The matrix network learns the other's median."""
    # Views of the layers, so that only the route network's weights decay.
    route, matrix = (
        [(layer[:-1].requires_grad_(), layer[-1].requires_grad_()) for layer in part]
        for part in (layers, matrix_layers)
    )
    groups = [
        {"params": [weights for weights, _ in route], "weight_decay": weight_decay},
        {"params": [biases for _, biases in route], "weight_decay": 0.0},
        {"params": [weights for weights, _ in matrix], "weight_decay": weight_decay / 10},
        {"params": [biases for _, biases in matrix], "weight_decay": 0.0},
    ]
    batch_size, quantiles = min(_BATCH_SIZE, 2 * len(inputs)), torch.tensor(QUANTILES)
    step_count = max(_EPOCH_COUNT * len(inputs) // _BATCH_SIZE, _MIN_STEP_COUNT)
    optimizer = torch.optim.AdamW(groups, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, _LEARNING_RATE, step_count, pct_start=0.1)
    mean_s = base_s.mean()
    for _ in range(step_count):
        rows = torch.randint(len(inputs), (batch_size,), generator=generator)
        batch = inputs.index_select(0, rows)
        batch[: round(_UNTIMED_FRACTION * batch_size), HAS_TIME:ROUTE] = 0
        batch[: round(_UNOBSERVED_FRACTION * batch_size), NETWORK_CONGESTION:ROUTE] = 0
        log_ratios = _apply_layers(route, batch)
        errors_s = (
            duration_s[rows] - base_s[rows] * (batch[:, LOG_HOUR_FACTOR, None] / _LOG_RATIO_SCALE + log_ratios).exp()
        )
        loss = (errors_s * (quantiles - (errors_s < 0).float())).mean() / mean_s
        matrix_errors = _apply_layers(matrix, batch[:, :MATRIX_FEATURE_COUNT])[:, 0] - log_ratios[:, 1].detach()
        optimizer.zero_grad()
        (loss + matrix_errors.abs().mean()).backward()
        optimizer.step()
        schedule.step()


def _apply_layers(layers: list[tuple[Tensor, Tensor]], values: Tensor) -> Tensor:
    for index, (weights, biases) in enumerate(layers):
        values = torch.addmm(biases, values.relu() if index else values, weights)
    return values
