"""LatAD's components, its gates, and its ranking of large faults."""

import subprocess
import sys
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import load_real_dataset, make_sensor_readings
from hypothesis import example, given, settings
from hypothesis import strategies as st
from sklearn.covariance import LedoitWolf
from torch.func import functional_call

import ad_companion as adc
from ad_companion.detectors.latad.fusion import COMBINERS, compute_higher_criticism, compute_surprisal, fit_tail_knots
from ad_companion.detectors.latad.heads import Head, fit_whiteners
from ad_companion.detectors.latad.plain_vade import (
    compute_joint_loss,
    compute_pretraining_loss,
    compute_reconstruction_error,
    compute_regime_log_densities,
    extract_expert,
    make_vade_optimizer,
    select_expert_parameters,
)
from ad_companion.detectors.latad.vade import VaDE, VaDESizes, compute_vade_loss
from ad_companion.detectors.window_statistics import compute_window_statistics
from ad_companion.evaluation.metrics import ranking_metrics
from ad_companion.studies.latad.subsystems import evaluate_localization, select_targeted_events

WATER = adc.load_dataset("sim-water").cases[0]


def fit_latad(train, **parameters):
    return adc.make_detector("latad", "smoke", **parameters).fit(train)


@cache
def fit_on_water():
    return fit_latad(WATER.train)


def compute_trend(values):
    observed = values[~np.isnan(values)]
    return observed[-1] - observed[0]


@given(window=st.integers(1, 30), missing_fraction=st.sampled_from([0, 0.3]), seed=st.integers(0, 99))
def test_window_statistics_match_pandas(window, missing_fraction, seed):
    rng = np.random.default_rng(seed)
    readings = pd.DataFrame(rng.normal(50, 3, (60, 2))).mask(rng.random((60, 2)) < missing_fraction)
    statistics, counts = compute_window_statistics(np.asfortranarray(readings), np.arange(window - 1, 60), window)
    rolling = readings.rolling(window, min_periods=1)
    trend = rolling.apply(compute_trend, raw=True)
    value_range = rolling.max() - rolling.min()
    expected = np.stack([rolling.mean(), rolling.std(ddof=0), rolling.min(), rolling.max(), trend, value_range], 2)
    np.testing.assert_allclose(statistics, expected[window - 1 :], atol=1e-5)
    np.testing.assert_array_equal(counts, rolling.count()[window - 1 :])


def make_random_stack(sizes):
    """Return a float64 stack with distinct regimes, and padded inputs for it."""
    stack = VaDE(sizes).double()
    inputs = torch.randn(len(sizes.input_widths), 20, max(sizes.input_widths)).double() * stack.input_mask
    stack.initialize_prior(inputs)
    for index, regime_count in enumerate(sizes.regime_counts):
        stack.initial_prior[index, :regime_count, 0] = 0  # the stack leaves an empty regime out of the penalty
    torch.nn.init.normal_(stack.prior_offset, std=5)
    return stack, inputs


@settings(max_examples=15)
@given(
    expert_sizes=st.lists(st.tuples(st.integers(1, 9), st.integers(1, 4), st.integers(1, 5)), min_size=1, max_size=3),
    hidden_size=st.sampled_from([1, 7, 16]),
    beta=st.sampled_from([None, 0.0, 0.7]),
    is_training=st.booleans(),
)
@example(expert_sizes=[(9, 1, 3), (2, 4, 1), (5, 2, 5)], hidden_size=16, beta=0.7, is_training=True)
@example(expert_sizes=[(9, 1, 3), (2, 4, 1), (5, 2, 5)], hidden_size=16, beta=None, is_training=True)
def test_stack_has_the_loss_and_gradients_of_its_plain_experts(expert_sizes, hidden_size, beta, is_training):
    torch.manual_seed(0)
    stack, inputs = make_random_stack(VaDESizes(*map(list, zip(*expert_sizes, strict=True)), hidden_size))
    stack.train(is_training)
    torch.manual_seed(1)
    loss = compute_vade_loss(stack, inputs, beta)

    torch.manual_seed(1)
    noise = torch.randn(*inputs.shape[:2], stack.latent_size, dtype=torch.float64) * is_training
    compute_plain_loss = compute_pretraining_loss if beta is None else partial(compute_joint_loss, beta=beta)
    expected_loss = 0
    for index, (width, latent_size, _) in enumerate(expert_sizes):
        arguments = (inputs[index, :, :width], noise[index, :, :latent_size])
        output = functional_call(extract_expert(stack, index), select_expert_parameters(stack, index), arguments)
        expected_loss += compute_plain_loss(arguments[0], output)

    torch.testing.assert_close(loss, expected_loss)
    compute_gradients = partial(torch.autograd.grad, inputs=list(stack.parameters()), materialize_grads=True)
    torch.testing.assert_close(compute_gradients(loss), compute_gradients(expected_loss))


def test_scaled_prior_offset_trains_like_a_slower_learning_rate():
    torch.manual_seed(0)
    stack, inputs = make_random_stack(VaDESizes([6, 9], [2, 3], [3, 4], 16))
    plain = extract_expert(stack.eval(), 0)
    initial_means = plain.regime_means.detach().clone()
    plain_inputs = inputs[0, :, :6]
    optimizers = [torch.optim.Adam(stack.parameters(), 0.01), make_vade_optimizer(plain, 0.01)]
    for _ in range(5):
        compute_vade_loss(stack, inputs, 1.0).backward()
        compute_joint_loss(plain_inputs, plain(plain_inputs)).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert (plain.regime_means - initial_means).abs().max().item() == pytest.approx(5 * 0.001, rel=0.1)
    torch.testing.assert_close(extract_expert(stack, 0).state_dict(), plain.state_dict(), atol=1e-6, rtol=0)


def test_trained_expert_has_the_heads_of_its_plain_copy():
    stack = fit_on_water().ensemble_.get_networks("cpu")[1]
    width = stack.sizes.input_widths[0]
    assert width < max(stack.sizes.input_widths)
    torch.manual_seed(0)
    inputs = torch.randn(len(stack.input_mask), 30, max(stack.sizes.input_widths)) * stack.input_mask
    with torch.no_grad():
        output = extract_expert(stack, 0)(inputs[0, :, :width])
        reconstruction_error = compute_reconstruction_error(inputs[0, :, :width], output.reconstruction)
        nearest_score = -compute_regime_log_densities(output.latents, output.prior).amax(1)
    heads = stack.compute_heads(inputs)[:, 0]
    np.testing.assert_allclose(heads[:, Head.RECONSTRUCTION], reconstruction_error, rtol=1e-4)
    np.testing.assert_allclose(heads[:, Head.NEAREST], nearest_score, rtol=1e-4, atol=1e-4)


def test_whiteners_match_the_mahalanobis_distance_and_pool_small_regimes():
    rng = np.random.default_rng(0)
    residuals = rng.normal(size=(300, 8)) @ rng.normal(size=(8, 8))
    regimes = np.arange(300) // 280
    projection, whiteners = fit_whiteners(residuals, regimes, regime_count=2)
    affine_inputs = np.column_stack([residuals @ projection, np.ones(300)])
    distances = np.square(np.einsum("nd,dkr->nkr", affine_inputs, whiteners)).sum(axis=2)
    np.testing.assert_allclose(distances[:, 0], LedoitWolf().fit(residuals[:280]).mahalanobis(residuals), rtol=1e-4)
    np.testing.assert_allclose(distances[:, 1], LedoitWolf().fit(residuals).mahalanobis(residuals), rtol=1e-4)


def test_higher_criticism_matches_hand_computed_values():
    assert compute_higher_criticism(-np.log([[0.6, 0.9, 0.7]])) == 0
    assert compute_higher_criticism(np.array([[50.0]])) == pytest.approx(np.sqrt(0.9999 / 1e-4))  # at MIN_P_VALUE
    weighted = COMBINERS["weighted_hc"](-np.log([[0.04, 0.9]]), np.array([1.0, 3.0]))  # 0.04 ** 0.5 = 0.2
    assert weighted == pytest.approx(np.sqrt(2) * (0.5 - 0.2) / 0.4)


@given(seed=st.integers(0, 99), has_ties=st.booleans())
def test_surprisal_is_increasing_and_calibrated(seed, has_ties):
    calibration_scores = np.random.default_rng(seed).normal(size=(1000, 1)).round(0 if has_ties else 9)
    knots = fit_tail_knots(calibration_scores)
    tail_surprisals = compute_surprisal(np.geomspace(3, 1e12, 50)[:, None], knots, 1000)[:, 0]
    assert (np.diff(tail_surprisals) > 0).all()
    assert (compute_surprisal(calibration_scores, knots, 1000) > -np.log(0.05)).mean() < 0.06


@pytest.mark.parametrize("parameters", [{"combiner": name} for name in COMBINERS] + [{"communities": False}], ids=str)
def test_score_increases_with_the_size_of_a_large_fault(parameters):
    readings = make_sensor_readings(1000)
    detector = fit_latad(readings[:900], **parameters)
    shifts = 10.0 ** np.arange(1, 6)[:, None] * [0, readings["s1"].std(), 0, 0]
    scores = [detector.score(readings[900:] + shift).mean() for shift in shifts]
    assert detector.threshold_ < scores[0]
    assert (np.diff(scores) > 0).all()


def test_residual_head_is_disabled_only_if_held_out_rows_differ():
    stationary = make_sensor_readings(3000)
    expert = fit_latad(stationary).experts().loc["whole plant"]
    assert expert["residual on"]
    assert expert["residual ratio"] < 1.5

    changed = stationary.copy()
    changed.iloc[2400:, 0] += 3 * stationary["s0"].std() * np.sin(np.arange(600))
    expert = fit_latad(changed).experts().loc["whole plant"]
    assert not expert["residual on"]
    assert expert["residual ratio"] > 1.5


def test_basin_head_is_enabled_only_if_regimes_overlap():
    rng = np.random.default_rng(0)
    one_cluster = pd.DataFrame(rng.normal(size=(2000, 2)))
    with_basin = fit_latad(one_cluster, window=1, regimes=30, latent=2)
    without_basin = fit_latad(one_cluster, window=1, regimes=30, latent=2, basin=False)
    expert = with_basin.experts().loc["whole plant"]
    assert expert["basin weight"] == pytest.approx(2.5 * (expert["ambiguous share"] - 0.15))
    assert expert["basin weight"] > 0.5
    assert not np.allclose(with_basin.score(one_cluster), without_basin.score(one_cluster))

    two_clusters = one_cluster + 40 * (rng.random((2000, 1)) < 0.5)
    assert fit_latad(two_clusters, window=1, regimes=2, latent=2).experts()["basin weight"]["whole plant"] == 0


def test_regimes_do_not_collapse():
    ensemble = fit_on_water().ensemble_
    prior = ensemble.get_networks("cpu")[0].get_prior()
    assert prior.variances.min() >= 0.05
    assert (prior.log_weights.exp() > 0.01).sum() >= 6
    assert all(curve.validation[-1] < 1.05 * curve.validation[0] for curve in ensemble.curves)


def test_top_community_contains_the_target_of_most_attacks():
    results = evaluate_localization(fit_on_water(), WATER.test, WATER.causes)
    assert results["subsystem hit"].mean() > max(0.7, 2 * results["by luck"].mean())


def test_start_of_an_idle_pump_alarms_and_is_attributed_to_the_idle_expert():
    alarms = fit_on_water().detect(WATER.test)["alarm"]
    subsystems = fit_on_water().explain_subsystems(WATER.test)
    for attack in WATER.causes.query("fault == 'standby start'").itertuples():
        interval = slice(attack.start, attack.end)
        assert alarms[interval].all()
        assert set(subsystems["subsystem"][interval]) == {"idle channels"}
        assert attack.variables[0] in subsystems["channels"][interval].iloc[0]


def test_whole_plant_is_the_subsystem_without_communities():
    readings = make_sensor_readings(600, columns=2).assign(pump=0.0)
    subsystems = fit_latad(readings[:500]).explain_subsystems(readings[500:].add([900, 0, 0]))
    assert set(subsystems["subsystem"].dropna()) == {"whole plant"}


def test_targeted_events_exclude_the_training_period():
    training_event = WATER.causes[:1].assign(start=WATER.train.index[5], end=WATER.train.index[9])
    case = replace(WATER, causes=pd.concat([training_event, WATER.causes]))
    assert len(select_targeted_events(case)) == len(WATER.causes)


@pytest.mark.parametrize(("name", "value"), [("combiner", "mean"), ("clip", 0), ("latent", 0)])
def test_invalid_parameter_is_named_in_the_error(name, value):
    with pytest.raises(ValueError, match=name):
        fit_latad(WATER.train, **{name: value})


@pytest.mark.slow
@pytest.mark.usefixtures("unrounded_batadal")
def test_batadal_average_precision_matches_the_authors_vade():
    cases = load_real_dataset("batadal").cases
    detector = adc.make_detector("latad", window=6, stride=1).fit(cases[0].train)
    assert np.mean([ranking_metrics(detector.score(case.test), case.labels)["AP"] for case in cases]) > 0.768 - 0.05


@pytest.mark.slow
def test_batadal_has_few_false_alarms_and_mostly_correct_subsystems():
    cases = load_real_dataset("batadal").cases
    detector = adc.make_detector("latad", window=6, stride=1).fit(cases[0].train)
    false_alarm_rate = np.mean([detector.detect(case.test)["alarm"][~case.labels].mean() for case in cases])
    hit_rate = pd.concat(evaluate_localization(detector, case.test, case.causes) for case in cases)[
        "subsystem hit"
    ].mean()
    assert false_alarm_rate < 0.05
    assert hit_rate > 0.5


@pytest.mark.slow
def test_record_of_the_size_of_hai_needs_under_two_gigabytes():
    code = """
import ad_companion as adc
from ad_companion.studies.bench.timing import get_peak_megabytes
from conftest import make_sensor_readings
readings = make_sensor_readings(550_000, columns=59, step="1s")
assert adc.make_detector("latad").fit(readings).detect(readings)["score"][59:].notna().all()
assert get_peak_megabytes() < 2000, f"{get_peak_megabytes()} MB"
"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parent)
