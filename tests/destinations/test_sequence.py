"""Lanes, the sampled softmax, the sequence network, and the static shapes of all three training steps."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mobility import DestinationModel, update_destination_model
from mobility.destinations.emde.examples import build_example_table
from mobility.destinations.emde.training import EmdeTask
from mobility.destinations.encoding import IS_FINAL, build_prefixes
from mobility.destinations.lanes import build_array_table, pack_lanes
from mobility.destinations.ranking.ranker import RankerTask
from mobility.destinations.sampled_softmax import NegativeSampler, compute_sampled_losses
from mobility.destinations.sequence.steps import FINAL_COLUMN, describe_stays, reverse_trips
from mobility.destinations.sequence.training import SequenceTask, build_sequence_lanes
from mobility.destinations.settings import PRESETS
from mobility.training.task import ShardContext
from tests.destinations.factories import QUICK_SETTINGS, build_examples, encode_stays, train_model
from tests.training.static_steps import assert_steps_are_static

CPU = torch.device("cpu")


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(sizes=st.lists(st.integers(1, 12), max_size=12), length=st.integers(1, 7))
def test_lanes_hold_each_target_once_after_its_predecessor(sizes, length):
    prefix_lengths = np.array([index for size in sizes for index in range(size)], np.int32)
    rows, depths = pack_lanes(prefix_lengths, length)
    assert sorted(rows[rows >= 0]) == np.flatnonzero(prefix_lengths).tolist()
    assert (depths[rows >= 0] == (prefix_lengths[rows[rows >= 0]] - 1) % length).all()
    assert (np.diff(rows)[depths[:, 1:] > 0] == 1).all() and not depths[:, 0].any()


def test_negatives_are_distinct_and_have_the_stated_probabilities():
    torch.manual_seed(0)
    sampler = NegativeSampler(np.array([900, 1, 30, 4, 2, 60, 1, 9]), 4, CPU)
    samples = torch.stack([sampler.append_negatives(torch.empty(0).long())[0] for _ in range(2000)])
    assert (samples.diff() > 0).all()
    np.testing.assert_allclose(samples.flatten().bincount() / 2000, sampler.log_probs.exp(), atol=0.03)
    assert sampler.log_probs[0] == 0 and sampler.log_probs[1] < sampler.log_probs[3] < sampler.log_probs[7]


def test_the_sampled_loss_is_least_at_the_true_probabilities():
    """Item 1 is rarely sampled, but is a probable target."""
    torch.manual_seed(0)
    sampler = NegativeSampler(np.array([900, 1, 30, 4, 2, 60, 1, 9] * 5), 8, CPU)
    probs = torch.tensor([0.4, 0.3, 0.2] + [0.1 / 37] * 37)
    logits = probs.log()[:, None].requires_grad_()
    for _ in range(500):
        items, log_probs = sampler.append_negatives(probs.multinomial(200, replacement=True))
        (compute_sampled_losses(torch.ones(200, 1), logits[items], items, log_probs).mean() / 500).backward()
    assert logits.grad.abs().max() < 0.02


def test_a_reversed_trip_has_the_same_durations_and_ends_at_the_first_stay():
    checkin, checkout = ["2016-02-01", "2016-02-04", "2016-02-20"], ["2016-02-02", "2016-02-11", "2016-02-23"]
    stays = encode_stays({"utrip_id": [1] * 3, "city_id": [7, 8, 9], "checkin": checkin, "checkout": checkout})[0]
    forward, backward = (describe_stays(each, np.arange(3)) for each in (stays, reverse_trips(stays)))
    assert reverse_trips(stays).items.tolist() == [2, 1, 0]
    assert backward[:, 3].tolist() == forward[::-1, 3].tolist() != forward[:, 3].tolist()
    assert backward[1:, 4].tolist() == forward[:0:-1, 4].tolist() != forward[1:, 4].tolist()
    assert (backward[:, FINAL_COLUMN] == IS_FINAL).tolist() == [False, False, True]


def test_the_loss_of_lanes_is_the_log_probability_that_the_scorer_gives(default_model, training_stays, monkeypatch):
    scorer = default_model.generator.sequence
    frame = training_stays[:300].to_pandas().groupby("utrip_id").head(scorer.settings.window + 1)
    vocabulary, examples = scorer.vocabulary, build_examples(frame)
    task = SequenceTask(
        vocabulary, scorer.members[0]["frequencies"], scorer.settings.replace_values({"negatives": 1000})
    )
    table = build_sequence_lanes((vocabulary, scorer.settings.window), examples)
    # No random number is below a probability of masking.
    monkeypatch.setattr(torch, "rand", torch.ones)
    batch = task.load_examples(table, ShardContext(CPU, 1, True)).build_batch(2 * torch.arange(len(table)))

    stays = vocabulary.encode_examples(examples)[0]
    prefixes = build_prefixes(stays, stays.target_rows, with_details=True, with_final_flag=True)
    scores, targets = scorer.score_prefixes(stays, prefixes), stays.items[prefixes.rows, None]
    matrix = scores.score_all()
    np.testing.assert_allclose(scores.score_candidates(targets), np.take_along_axis(matrix, targets, 1), atol=1e-4)
    losses = -np.take_along_axis(torch.from_numpy(matrix).log_softmax(1).numpy(), targets, 1)[:, 0]
    weights = 1 + (prefixes.categorical[:, -1] == IS_FINAL)
    assert scorer._networks[0](*batch).item() == pytest.approx(np.average(losses, weights=weights), rel=1e-4)


def test_an_ensemble_gives_the_mean_of_distinct_networks_after_saving_and_updating(training_stays, tmp_path):
    settings = PRESETS["default"].replace_values(QUICK_SETTINGS)
    settings = settings.replace_values({"sequence": {"members": 2}, "ranker": {"enabled": False}, "popularity": 0})
    train_model(training_stays[:1000], settings).save(tmp_path / "model")
    loaded = DestinationModel.load(tmp_path / "model")
    generator = update_destination_model(loaded, training_stays[1000:1200]).generator
    stays = generator.vocabulary.encode_examples(build_examples(training_stays[:50]))[0]
    prefixes = build_prefixes(stays, stays.target_rows, with_details=True, with_final_flag=True)
    first, second = (
        replace(generator.sequence, members=[weights]).score_prefixes(stays, prefixes).score_all()
        for weights in generator.sequence.members
    )
    assert np.abs(first - second).mean() > 0.01
    scores, targets = generator.score_prefixes(stays, prefixes)["sequence"], stays.items[prefixes.rows, None]
    expected = (first + second) / 2
    np.testing.assert_allclose(scores.score_all(), expected, atol=1e-5)
    np.testing.assert_allclose(scores.score_candidates(targets), np.take_along_axis(expected, targets, 1), atol=1e-4)


def test_the_sequence_step_is_static(default_model, training_stays):
    scorer = default_model.generator.sequence
    task = SequenceTask(scorer.vocabulary, np.ones((3, 2), np.float32), scorer.settings)
    assert_steps_are_static(task, build_sequence_lanes((scorer.vocabulary, 2), build_examples(training_stays[:100])))


def test_the_emde_step_is_static(model, training_stays):
    emde = model.generator.emde
    table = build_example_table((emde.vocabulary, model.settings, 3), build_examples(training_stays[:100]))
    assert_steps_are_static(EmdeTask(emde.vocabulary, emde.members[0]["codes"], model.settings), table)


def test_the_ranker_step_is_static():
    standardization = {"item_encoder.mean": np.zeros(3, np.float32), "prefix_encoder.mean": np.zeros(2, np.float32)}
    arrays = {
        "items": np.ones((8, 5), np.int32),
        "item_features": np.ones((8, 5, 3), np.float16),
        "prefix_features": np.ones((8, 2), np.float32),
        "target_indices": np.arange(8) % 6,
    }
    assert_steps_are_static(RankerTask(standardization, 4), build_array_table(arrays))


def test_inference_keeps_every_tensor_on_the_models_device(model, test_stays, monkeypatch):
    """A meta tensor stands in for a GPU's: an operation that mixes it with a CPU tensor raises."""
    vectors = [each and each._vectors for each in (model.generator.emde, model.generator.sequence)]
    moved = replace(model).move_to_device("meta")
    for scorer, arrays in zip((moved.generator.emde, moved.generator.sequence), vectors, strict=True):
        if scorer is not None:
            vars(scorer)["_vectors"] = arrays
    copied_devices = []

    def copy_to_host(tensor):
        copied_devices.append(tensor.device.type)
        return torch.zeros(tensor.shape)

    monkeypatch.setattr(torch.Tensor, "cpu", copy_to_host)
    # Without values, the meta device cannot compute the size of this operation's result.
    monkeypatch.setattr(torch.Tensor, "repeat_interleave", lambda tensor, counts: tensor.new_zeros(1))
    assert moved.predict(test_stays[:20])["city_id_1"].null_count == 0
    assert set(copied_devices) == {"meta"}
