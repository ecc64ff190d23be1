import numpy as np
import pyarrow as pa
import pytest

from mobility.destinations import training
from mobility.destinations.emde.training import train_ensemble
from mobility.destinations.folds import plan_folds, select_training_trips
from mobility.destinations.settings import PRESETS, RankerSettings
from mobility.destinations.summary import summarize_examples
from mobility.execution.partitions import LocalPartitions
from tests.destinations.factories import QUICK_SETTINGS, build_examples, build_stays, build_vocabulary, train_model


@pytest.fixture(scope="module")
def examples(training_stays):
    return build_examples(training_stays)


def plan(examples, **values):
    return plan_folds(summarize_examples(LocalPartitions([examples])), RankerSettings(**values), 0)


def test_folds_hold_out_a_stay_once_and_train_only_on_earlier_trips(examples):
    roles = [fold.assign_roles(examples) for fold in plan(examples, holdout="latest")]
    days, is_first = examples["checkin_day"].to_numpy(), examples["prefix_length"].to_numpy() == 0
    assert np.sum([each.is_held_out for each in roles], axis=0).max() == 1
    assert [each.is_held_out.mean() for each in roles] == pytest.approx([0.15] * 3, abs=0.02)
    assert all(days[each.is_held_out & is_first].min() > days[each.is_training & is_first].max() for each in roles)


def test_on_large_data_some_trips_lose_only_their_final_city(examples):
    (fold,) = plan(examples, cases=500)
    roles, kept = fold.assign_roles(examples), select_training_trips(fold, examples)
    assert (roles.is_held_out & (examples["prefix_length"].to_numpy() > 0)).sum() == pytest.approx(500, rel=0.25)
    concealed = kept.filter(kept["city_id"].is_null())
    assert len(concealed) == (roles.is_held_out & roles.is_training).sum() == concealed["hotel_country"].null_count
    assert len(concealed) == pytest.approx(200, rel=0.2) and set(concealed["is_final"].to_pylist()) == {1}


def test_folds_and_the_vocabulary_do_not_depend_on_the_partitioning(examples):
    is_selected = np.isin(examples["trip_row"], np.unique(examples["trip_row"])[::3])
    partitions, fold = (examples.filter(is_selected), examples.filter(~is_selected)), plan(examples)[1]
    assert (fold.assign_roles(partitions[0]).is_held_out == fold.assign_roles(examples).is_held_out[is_selected]).all()
    whole, merged = build_vocabulary(examples), build_vocabulary(*partitions)
    assert merged.city_index.ids == whole.city_index.ids == examples["city_id"].unique()
    assert all(merged.labels[name].ids == index.ids for name, index in whole.labels.items())
    np.testing.assert_equal(merged.item_final_counts, whole.item_final_counts)
    np.testing.assert_allclose(merged.time_quantiles, whole.time_quantiles, atol=2)


@pytest.mark.parametrize(("holdout", "is_continued"), [("random", True), ("latest", False)])
def test_on_large_data_the_networks_learn_the_held_out_cities(training_stays, monkeypatch, holdout, is_continued):
    def train_and_record(data, *arguments):
        update_flags.append(data.is_update)
        return train_ensemble(data, *arguments)

    update_flags = []
    monkeypatch.setattr(training, "_MAX_LOCAL_PREFIXES", 0)
    monkeypatch.setattr(training, "train_ensemble", train_and_record)
    latest = build_stays(*[[901, 902]] * 30)
    latest = latest.set_column(0, "utrip_id", latest["utrip_id"].cast(pa.string()))
    stays = pa.concat_tables([training_stays.select(["utrip_id", "city_id"])[:3000], latest])
    settings = PRESETS["default"].replace_values(QUICK_SETTINGS)
    model = train_model(stays, settings.replace_values({"ranker": {"cases": 400, "holdout": holdout}}))
    assert update_flags == [False, is_continued]
    if holdout == "latest":
        assert model.city_ids[-2:].to_pylist() == [901, 902]
    assert set(model.city_ids.to_pylist()) == set(stays["city_id"].to_pylist())
    assert 902 in model.predict(build_stays([901]), 2).to_pylist()[0].values()
