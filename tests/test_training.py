"""The shared training loop: devices, precision, progress, and the GPU's code path as far as a CPU can check it."""

import math
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from conftest import make_sensor_readings
from torch import nn
from tqdm.notebook import tqdm as notebook_tqdm

import ad_companion as adc
from ad_companion.core.settings import get_resource_path
from ad_companion.detectors.baselines.gdn import GDN
from ad_companion.detectors.baselines.timesnet import TimesBlock
from ad_companion.detectors.neural import training
from ad_companion.detectors.neural.training import (
    Objective,
    TrainingConfig,
    TrainingStep,
    get_weights,
    load_network,
    resolve_device,
    train_network,
    use_seed,
)
from ad_companion.detectors.neural.unit_range import UnitRangeScaler
from ad_companion.detectors.neural.windowed import Windowed
from ad_companion.studies.execution.runner import execute_notebook

WINDOWED_NAMES = [name for name in adc.list_detectors() if isinstance(adc.make_detector(name), Windowed)]


@pytest.mark.parametrize(
    "caller_setting",
    [
        "backends.fp32_precision = 'tf32'",
        "backends.fp32_precision = 'ieee'",
        "backends.cudnn.conv.fp32_precision = 'ieee'; backends.mkldnn.matmul.fp32_precision = 'bf16'",
        "backends.cudnn.allow_tf32 = False; torch.set_float32_matmul_precision('medium')",
    ],
)
def test_deterministic_float32_overrides_and_restores_precision(caller_setting):
    code = f"""
import torch
from torch import backends
from ad_companion.detectors.neural.training import use_deterministic_float32

def get_precisions():
    operations = [backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul, backends.mkldnn.matmul]
    return [operation.fp32_precision for operation in operations]

{caller_setting}
initial_precisions = get_precisions()
with use_deterministic_float32():
    assert get_precisions() == ["ieee"] * 4
    assert backends.cudnn.deterministic
assert get_precisions() == initial_precisions
assert not backends.cudnn.deterministic
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("name", ["latad", "dagmm"])
def test_float64_detector_rejects_mps(name, monkeypatch):
    monkeypatch.setattr(torch.mps, "device_count", lambda: 1)
    assert resolve_device("mps") == torch.device("mps")
    with pytest.raises(ValueError, match='device="mps" has no float64'):
        adc.make_detector(name, "smoke", device="mps").fit(make_sensor_readings(300))


@pytest.mark.parametrize("device", ["gpu", "cpus", "cuda:x", "cuda:99", "xpu:99", None])
def test_invalid_device_is_named_in_error(device):
    with pytest.raises(ValueError, match=f'device="{device}"'):
        adc.make_detector("gdn", "smoke", device=device).fit(make_sensor_readings(300))


def test_load_network_restores_weights_without_consuming_random_numbers():
    original = nn.Linear(3, 2)
    initial_state = torch.get_rng_state()
    loaded = load_network(lambda: nn.Linear(3, 2), get_weights(original), "cpu")
    assert torch.equal(torch.get_rng_state(), initial_state)
    assert not loaded.training
    torch.testing.assert_close(loaded.state_dict(), original.state_dict(), rtol=0, atol=0)


def test_progress_bar_shows_no_failure_after_early_stopping(monkeypatch):
    bars = []

    def make_notebook_bar(items, label, total):
        bars.append(notebook_tqdm(items, label, total, leave=False, display=False, disable=False))
        return bars[-1]

    monkeypatch.setattr(training, "make_progress_bar", make_notebook_bar)
    network = nn.Linear(1, 1)
    row_indices = torch.arange(8)
    config = TrainingConfig(epochs=50, patience=3)
    curve = train_network(network, lambda _: 0 * network.bias.sum(), row_indices, row_indices, config)
    assert curve.converged
    assert bars[0].n == bars[0].total == 4
    assert bars[0].container.children[1].bar_style != "danger"


@pytest.mark.parametrize(("epochs", "expected"), [(1, False), (5, True)])
def test_converged_reports_early_stopping(epochs, expected):
    detector = adc.make_detector("gdn", "smoke", epochs=epochs, patience=1, least_gain=1e9).fit(
        make_sensor_readings(150)
    )
    assert detector.converged_ is expected


@pytest.mark.parametrize("is_graphed", [False, True])
def test_training_step_applies_epoch_and_learning_rate(is_graphed):
    """A graphed step holds both as tensors, and an eager one as numbers."""
    weight = nn.Parameter(torch.tensor([2.0]))
    config = TrainingConfig(clip_norm=None, weight_decay=0.0, optimizer_factory=torch.optim.SGD)
    objective = Objective([weight], lambda _, epoch: weight.square().sum() / epoch)
    step = TrainingStep([objective], config, torch.device("cpu"), is_graphed)
    for epoch, learning_rate in [(1, 0.25), (2, 0.125)]:
        step.start_epoch(epoch, learning_rate)
        step(torch.arange(1))
    assert weight.item() == 0.875  # 2 - 0.25 × 4 = 1, then 1 - 0.125 × 1 = 0.875


@pytest.mark.parametrize("name", WINDOWED_NAMES)
def test_static_step_reads_no_tensor_values(name):
    """A tensor on the meta device has a shape and no values, so reading one, as a host synchronization does, fails."""
    detector = adc.make_detector(name, "smoke", epochs=1, device="cpu").fit(make_sensor_readings(150))
    assert detector._get_training_config().static_step
    network = detector._build_network(4).to("meta")
    input_count = 8 if name == "tranad" else 4  # TranAD's windows also hold the imputed readings
    batch = torch.empty(8, detector.warmup_ + 1, input_count, device="meta")
    epoch = torch.ones((), device="meta")
    losses = [objective.loss(batch, epoch) for objective in detector._training_objectives(network)]
    losses.append(detector._validation_loss(network, batch))
    for loss in losses:
        loss.backward()
        assert loss.is_meta
        assert loss.shape == ()


def test_static_step_is_not_inherited():
    class GDNSubclass(GDN):
        pass

    assert not GDNSubclass()._get_training_config().static_step


def test_range_scaler_copies_to_device_once_and_pickles_no_tensor():
    scaler = UnitRangeScaler(low=np.array([-1.0]), span=np.array([4.0]))
    assert scaler.transform(torch.tensor([1.0])) == 0.5
    device = torch.device("cpu")
    assert scaler._get_tensors(device) is scaler._get_tensors(device)
    pickled = pickle.dumps(scaler)
    assert b"torch" not in pickled
    assert pickle.loads(pickled).transform(torch.tensor([1.0])) == 0.5


@pytest.mark.parametrize("step_count", [3, 12, 31, 72])
def test_timesnet_unfolded_convolution_equals_folding_at_every_period(step_count):
    periods = torch.tensor([math.ceil(step_count / frequency) for frequency in range(1, step_count // 2 + 1)])
    with use_seed(step_count):
        block = TimesBlock(4, 3).double()
        series = torch.randn(len(periods), step_count, 4, dtype=torch.float64, requires_grad=True)
    expected = block.transform_by_period(series, periods)
    actual = block.transform_all_periods(series, periods)
    torch.testing.assert_close(actual, expected)

    inputs = [series, *block.first_inception.parameters(), *block.second_inception.parameters()]
    expected_gradients = torch.autograd.grad(expected.square().sum(), inputs)
    actual_gradients = torch.autograd.grad(actual.square().sum(), inputs)
    torch.testing.assert_close(actual_gradients, expected_gradients)


def test_triton_kernel_equals_torch_attention_in_interpreter(tmp_path):
    pytest.importorskip("triton")
    notebook = get_resource_path("nbs", "3_detectors", "nstnet", "04_triton_attention.ipynb")
    assert execute_notebook(notebook, {}, tmp_path / "executed.ipynb") is None
