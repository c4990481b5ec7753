"""NST-Net against its equations, and its CPU kernel against torch."""

import math
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import make_sensor_readings
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import ad_companion as adc
from ad_companion.data.site.schema import Site
from ad_companion.detectors.kernels.simd import allocate_matrix
from ad_companion.detectors.kernels.threads import map_inference_in_threads
from ad_companion.detectors.nstnet.detector import (
    ABLATIONS,
    BASELINE_PREPROCESSING,
    CPU_TRAINING_CHUNK_SIZE,
    compute_trimmed_loss,
    compute_window_losses,
    split_into_chunks,
)
from ad_companion.detectors.nstnet.network import (
    NestedEncoder,
    NestedNetwork,
    Stage,
    VariableAttention,
    apply_fused_stage,
    window_statistics,
)
from ad_companion.detectors.nstnet.stage_kernel import fill_dropout_mask

READINGS = make_sensor_readings(800, step="30min")
TRAIN = READINGS[:600]
TEST = READINGS[600:]


@cache
def fit_detector(**parameters):
    return adc.make_detector("nstnet", "smoke", window=30, device="cpu", **parameters).fit(TRAIN)


def compute_output_and_gradients(output, inputs):
    """Return `output`, and the gradients of `inputs` for a fixed random gradient of `output`."""
    output_gradient = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    return [output.detach(), *torch.autograd.grad(output, inputs, output_gradient)]


def assert_all_close(actual_tensors, expected_tensors):
    for actual, expected in zip(actual_tensors, expected_tensors, strict=True):
        assert (actual - expected).abs().max() <= 2e-4 * expected.abs().max() + 1e-5


def test_paper_profile_has_25_922_parameters():
    detector = adc.make_detector("nstnet", "paper", epochs=1).fit(TRAIN[:100])
    assert sum(weights.size for weights in detector.weights_.values()) == 25_922


@given(
    shape=st.tuples(st.integers(1, 3), st.integers(1, 80), st.integers(1, 40)),
    hidden=st.sampled_from([16, 32, 48]),
    head_count=st.sampled_from([0, 1, 2, 4, 16]),
    use_convolution=st.booleans(),
    scale=st.sampled_from([0.01, 1, 10]),
)
def test_fused_encoder_matches_torch_outputs_and_gradients(shape, hidden, head_count, use_convolution, scale):
    torch.manual_seed(0)
    encoder = NestedEncoder(hidden, head_count, 0.3, use_convolution).eval()
    inputs = (scale * torch.randn(*shape, hidden)).requires_grad_()
    actual = compute_output_and_gradients(encoder(inputs), [inputs, *encoder.parameters()])
    with torch.no_grad():
        last_steps = encoder(inputs, output_steps=5)
    encoder.fused = False
    expected = compute_output_and_gradients(encoder(inputs), [inputs, *encoder.parameters()])
    assert_all_close([*actual, last_steps], [*expected, expected[0][:, -5:]])


@pytest.mark.parametrize("window_count", [1, 5])
def test_fused_encoder_is_independent_of_thread_count(window_count):
    encoder = NestedEncoder().eval()
    inputs = torch.randn(window_count, 72, 9, 32)
    original_thread_count = torch.get_num_threads()
    results = {}
    try:
        for thread_count in (1, 2, 8):
            torch.set_num_threads(thread_count)
            with torch.no_grad():
                last_steps = encoder(inputs, output_steps=23)
            output_and_gradients = compute_output_and_gradients(encoder(inputs), list(encoder.parameters()))
            results[thread_count] = [last_steps, *output_and_gradients]
    finally:
        torch.set_num_threads(original_thread_count)
    assert_all_close(results[2], results[1])
    assert_all_close(results[8], results[1])


class KernelMaskDropout(nn.Dropout):
    """Dropout with the masks that the kernel derives from `seeds`: offset 0 for attention, 1 for convolution."""

    def __init__(self, seeds, mask_offset):
        super().__init__(0.3)
        self.seeds = seeds
        self.mask_offset = mask_offset

    def forward(self, inputs):
        masks = np.zeros(inputs.shape, np.float32)
        for window, step in np.ndindex(inputs.shape[:2]):
            mask = allocate_matrix(*inputs.shape[2:])
            fill_dropout_mask(mask, self.seeds[window], 2 * step + self.mask_offset, self.p)
            masks[window, step] = mask
        return inputs * torch.from_numpy(masks)


def test_fused_dropout_matches_torch_with_equal_masks():
    torch.manual_seed(0)
    stage = Stage(32, 2, 0.3, True)
    attention = VariableAttention(32, 4, 0.3)
    states = torch.randn(2, 20, 7, 32).requires_grad_()
    inputs = [states, *stage.parameters(), *attention.parameters()]
    torch.manual_seed(5)
    actual = compute_output_and_gradients(apply_fused_stage(stage, states, attention), inputs)

    torch.manual_seed(5)
    seeds = torch.randint(2**32, (2,)).tolist()
    attention.dropout = KernelMaskDropout(seeds, 0)
    stage.dropout = KernelMaskDropout(seeds, 1)
    assert_all_close(actual, compute_output_and_gradients(stage(states, attention), inputs))


def test_variable_attention_matches_torch_multihead_attention():
    attention = VariableAttention(32, 4, 0.0)
    reference = nn.MultiheadAttention(32, 4, batch_first=True)
    reference.in_proj_weight = attention.input_projection.weight
    reference.in_proj_bias = attention.input_projection.bias
    reference.out_proj = attention.output_projection
    states = torch.randn(1, 5, 7, 32)
    expected, _ = reference(states[0], states[0], states[0])
    assert_all_close([attention(states)[0]], [expected])


def test_checkpointed_chunks_match_whole_batch_gradients():
    detector = fit_detector(dropout=0.0)
    network = detector._build_network(4)
    weights = list(network.parameters())
    batch = torch.randn(700, 31, 10, generator=torch.Generator().manual_seed(0))
    assert len(split_into_chunks(batch, 4, CPU_TRAINING_CHUNK_SIZE)) > 2

    readings, calendar = batch.tensor_split([4], dim=2)
    expected_loss = compute_trimmed_loss(compute_window_losses(network, readings, readings.isfinite(), calendar))
    actual_loss = detector._validation_loss(network, batch)
    actual_loss.backward()
    actual_gradients = [weight.grad for weight in weights]
    expected_gradients = torch.autograd.grad(expected_loss, weights)
    assert_all_close([actual_loss, *actual_gradients], [expected_loss, *expected_gradients])


def test_window_statistics_match_hand_calculation():
    readings = torch.tensor([1.0, 2.0, 500.0, 6.0]).view(1, 4, 1)
    center, scale = window_statistics(readings, readings < 100)
    assert center == 2
    assert scale.item() == pytest.approx(math.sqrt(14 / 3 + 1e-5))


@pytest.mark.parametrize("revin", [True, False])
@pytest.mark.parametrize("fill_value", [1e30, -7.0, math.nan, math.inf])
def test_masked_values_do_not_affect_outputs_losses_or_gradients(revin, fill_value):
    torch.manual_seed(0)
    network = NestedNetwork(revin=revin).eval()
    readings = torch.randn(4, 25, 5)
    calendar = torch.randn(4, 25, 6)
    alive = torch.rand(4, 25, 5) > 0.3
    alive[0, :, 2] = False
    alive[1] = False

    def run_network(values):
        losses = compute_window_losses(network, values, alive, calendar)
        return [*network(values, alive, calendar), *compute_output_and_gradients(losses, list(network.parameters()))]

    expected = run_network(readings)
    actual = run_network(readings.masked_fill(~alive, fill_value))
    assert all(map(torch.equal, actual, expected, strict=True))


def test_out_of_range_readings_do_not_affect_scores():
    def run_monitor(sentinel):
        raw = READINGS.copy()
        raw.iloc[200:260, 1] = sentinel
        raw.iloc[700:740, 2] = sentinel
        site = Site(variables={name: {"low": -500, "high": 1000} for name in READINGS})
        monitor = adc.Monitor(site, adc.make_detector("nstnet", "smoke")).fit(raw[:600])
        return monitor.detect(raw[600:], raw[:600]), monitor.detector_.curve_

    first_detections, first_curve = run_monitor(-9999)
    second_detections, second_curve = run_monitor(65_535)
    assert first_detections.equals(second_detections)
    assert first_curve == second_curve
    assert first_detections["score"].notna().all()


@pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])
def test_score_matches_equations_4_to_6(beta):
    detector = fit_detector(beta=beta)
    frame = TEST.copy()
    frame.iloc[50, 3] = np.nan
    record, _ = detector._make_record(frame, None)
    inputs = torch.tensor(detector._prepare_inputs(record))

    def predict_in_original_units(last_row):
        readings, calendar = inputs[None, last_row - 29 : last_row + 1].tensor_split([4], dim=2)
        with torch.no_grad():
            outputs = detector._network(readings, readings.isfinite(), calendar)
        return [output[0].numpy() * detector.standardizer_.scale + detector.standardizer_.center for output in outputs]

    reconstruction, _ = predict_in_original_units(50)
    _, forecast = predict_in_original_units(49)
    terms = []
    for column_index, name in enumerate(["s0", "s1", "s2"]):  # s3 is missing on this row
        errors = np.abs(frame[name].to_numpy()[21:51] - reconstruction[:, column_index])
        smoothed_error = errors[0]
        for error in errors[1:]:
            smoothed_error = 0.5 * error + 0.5 * smoothed_error
        forecast_error = abs(frame[name].iloc[50] - forecast[0, column_index])
        normal_span = np.ptp(np.percentile(TRAIN[name], [1, 99]))
        terms.append((beta * smoothed_error + (1 - beta) * forecast_error) / normal_span)
    assert detector.score(frame).iloc[50] == pytest.approx(np.mean(terms), rel=1e-4)
    np.testing.assert_allclose(detector.explain(frame).iloc[50].abs(), [*terms / np.sum(terms), 0], atol=1e-4)
    np.testing.assert_allclose(detector.expected(frame)["forecast"].iloc[50], forecast[0], rtol=1e-5)


def test_threshold_and_confidence_match_equations_7_and_9():
    detector = fit_detector()
    scores = detector.score(TRAIN).dropna().to_numpy()
    threshold = np.median(scores) + 3 * 1.4826 * np.median(np.abs(scores - np.median(scores)))
    assert detector.threshold_ == pytest.approx(threshold, rel=1e-4)
    tail_std = scores[scores > threshold].std()
    assert detector.confidence_scale_ == pytest.approx(tail_std, rel=1e-3)
    confidence = detector._compute_confidence(pd.Series([threshold, threshold + tail_std]))
    np.testing.assert_allclose(confidence, [0.5, 1 - 0.5 / math.e], atol=1e-3)


@pytest.mark.parametrize(
    "parameters", [*ABLATIONS.values(), BASELINE_PREPROCESSING, {"calendar": False}, {"trim": 0.0}], ids=str
)
def test_each_ablation_changes_scores(parameters):
    default_scores = fit_detector().score(TEST, TRAIN)
    assert not np.allclose(fit_detector(**parameters).score(TEST, TRAIN), default_scores, rtol=1e-3)


@pytest.mark.parametrize("attention", [True, False])
def test_forecast_depends_on_other_variables_only_with_attention(attention):
    detector = fit_detector(attention=attention)
    changed_test = TEST.assign(s0=TEST["s0"][::-1].to_numpy())
    original_forecast = detector.expected(TEST, TRAIN)["forecast"]["s1"]
    changed_forecast = detector.expected(changed_test, TRAIN)["forecast"]["s1"]
    assert original_forecast.equals(changed_forecast) != attention


def test_forecast_does_not_cross_a_break():
    rows_after_break = TEST[100:].set_axis(TEST.index[100:] + pd.Timedelta("30D"))
    forecast = fit_detector().expected(pd.concat([TEST[:100], rows_after_break]))["forecast"]
    assert forecast[100:130].isna().all(axis=None)


def test_calendar_features_require_a_week_of_timestamped_rows():
    assert fit_detector().uses_calendar_
    assert not adc.make_detector("nstnet", "smoke").fit(TRAIN[:200]).uses_calendar_
    with pytest.raises(ValueError, match="needs timestamps"):
        fit_detector().score(TEST.reset_index(drop=True))


@pytest.mark.parametrize(
    "parameters",
    [
        {"beta": 2},
        {"trim": 1},
        {"heads": 5},
        {"epoch_windows": 0},
        {"window": 700},
        {"device": "gpu"},
        {"seed": None},
        {"learning_rate": 0},
    ],
    ids=str,
)
def test_invalid_parameter_is_named_in_error(parameters):
    (name,) = parameters
    with pytest.raises(ValueError, match=f"{name}|needs 720 rows"):
        adc.make_detector("nstnet", "smoke", **parameters).fit(TRAIN)


def test_inference_threads_limit_torch_to_one_thread():
    """An OpenMP team started by a pool thread would outlive the call, and slow every later network."""
    original_thread_count = torch.get_num_threads()
    try:
        torch.set_num_threads(2)
        with ThreadPoolExecutor(1) as pool, patch("ad_companion.detectors.kernels.threads._get_pool", lambda _: pool):
            assert pool.submit(torch.get_num_threads).result() == 2
            assert map_inference_in_threads(lambda _: torch.get_num_threads(), 4) == [1] * 4
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(original_thread_count)
