"""Training on a CUDA GPU. Without one these tests are skipped, and test_training.py checks what a CPU can."""

import numpy as np
import pytest
import torch
from conftest import make_sensor_readings

import ad_companion as adc
from ad_companion.detectors.neural import cuda_graphs, training
from ad_companion.detectors.neural.cuda_graphs import GraphedFunction, use_side_stream
from ad_companion.detectors.nstnet.network import compute_attention

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA GPU")
NETWORK_NAMES = [name for name in adc.list_detectors() if "device" in adc.make_detector(name).get_params()]
READINGS = make_sensor_readings(1500)
TRAINING_READINGS = READINGS[:1200]
TEST_READINGS = READINGS[1200:]


def fit_and_score(name):
    detector = adc.make_detector(name, "smoke", epochs=8)
    if "halve_after" in detector.get_params():
        detector.set_params(halve_after=1, least_gain=1.0)  # so that the learning rate changes between replays
    return detector.fit(TRAINING_READINGS).score(TEST_READINGS, history=TRAINING_READINGS)


@pytest.mark.parametrize("name", NETWORK_NAMES)
def test_every_step_is_captured_and_matches_eager_training(name, monkeypatch):
    attempts = []
    captures = []
    capture_graph = cuda_graphs.capture_graph

    def record_capture(function, batch):
        attempts.append(function)
        captures.append(capture_graph(function, batch))
        return captures[-1]

    monkeypatch.setattr(cuda_graphs, "capture_graph", record_capture)
    graphed_scores = fit_and_score(name)
    assert len(captures) == len(attempts) >= 2
    assert fit_and_score(name).equals(graphed_scores)
    monkeypatch.setattr(training, "GraphedFunction", lambda function: function)
    np.testing.assert_allclose(fit_and_score(name), graphed_scores, rtol=1e-4, atol=1e-5)


def test_synchronizing_function_runs_eagerly_and_later_captures_succeed():
    with use_side_stream(torch.device("cuda")):
        dynamic_function = GraphedFunction(lambda batch: (batch + 0 * torch.rand_like(batch)) * batch.sum().item())
        static_function = GraphedFunction(torch.sin)
        for batch in torch.rand(4, 8, device="cuda"):
            assert torch.equal(dynamic_function(batch), batch * batch.sum())
            assert torch.equal(static_function(batch), batch.sin())
    assert not dynamic_function.replays
    assert list(static_function.replays) == [8]
    assert torch.cuda.get_sync_debug_mode() == 0
    assert torch.rand(3, device="cuda").sum() > 0


@pytest.mark.parametrize(("variable_count", "head_size"), [(1, 4), (55, 8), (128, 16), (129, 8)])
def test_attention_matches_reference_in_float32_and_bfloat16(variable_count, head_size):
    with training.use_seed(0):
        projected = torch.randn(5, variable_count, 3, 2, head_size, device="cuda")
        expected = compute_attention(projected.double()).float()
        torch.testing.assert_close(compute_attention(projected), expected, rtol=1e-4, atol=1e-5)
        projected = projected.bfloat16().requires_grad_()
        outputs = [compute_attention(projected), compute_attention(projected.double())]
        gradients = [torch.autograd.grad(output.square().sum(), projected) for output in outputs]
    torch.testing.assert_close(*gradients, rtol=0.03, atol=0.05)


@pytest.mark.parametrize("name", NETWORK_NAMES)
def test_gpu_trained_detector_gives_same_scores_on_cpu(name, tmp_path):
    detector = adc.make_detector(name, "smoke").fit(TRAINING_READINGS)
    detector.save(tmp_path / "model.adc")
    cpu_detector = adc.load_detector(tmp_path / "model.adc").set_params(device="cpu")
    np.testing.assert_allclose(cpu_detector.score(TEST_READINGS), detector.score(TEST_READINGS), rtol=2e-3, atol=1e-4)
