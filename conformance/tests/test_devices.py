"""--device gpu, on a machine that need not have one: a second logical CPU stands in."""

import ctypes
import importlib.util
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
from command_line import ROOT, python, trainspec
from numpy_adapters import Correct
from parameterized import parameterized

from trainspec.harness import devices, frameworks
from trainspec.harness.checker import Checker
from trainspec.harness.loading import load_target
from trainspec.harness.results import Results
from trainspec.harness.target import Target
from trainspec.spec.errors import UsageError
from trainspec.suite.behaviour.scenarios import scenario_of

NO_GPU = {"CUDA_VISIBLE_DEVICES": "-1"}


def test_without_a_gpu_the_command_says_so_in_one_line(tmp_path):
    done = trainspec("run", "--device", "gpu", cwd=tmp_path, **NO_GPU)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert done.stderr.startswith("trainspec: --device gpu needs an NVIDIA GPU")


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_without_a_gpu_the_script_says_so_in_one_line(tmp_path):
    environment = {**os.environ, **NO_GPU, "PYTHON": sys.executable, "RESULTS": str(tmp_path)}
    done = subprocess.run(["bash", str(ROOT / "ci/gpu.sh")], env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert "needs an NVIDIA GPU" in done.stderr


@pytest.mark.parametrize(("status", "count"), [(0, 1), (0, 0), (100, 0)])
def test_the_driver_is_asked_for_a_card(monkeypatch, status, count):
    def count_devices(reference):
        ctypes.cast(reference, ctypes.POINTER(ctypes.c_int))[0] = count
        return 0

    driver = SimpleNamespace(cuInit=lambda flags: status, cuDeviceGetCount=count_devices)
    monkeypatch.setattr(ctypes, "CDLL", lambda name: driver)
    if count:
        assert devices.require_driver_gpu() is None
    else:
        with pytest.raises(UsageError, match=f"finds none .status {status}"):
            devices.require_driver_gpu()


def test_a_gpu_run_sets_up_its_workers_and_takes_the_behaviour_tier(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import os\nfrom numpy_adapters import ClaimsTheGpu\n"
        "assert os.environ['TF_FORCE_GPU_ALLOW_GROWTH'] == 'true' and os.environ['NVIDIA_TF32_OVERRIDE'] == '0'\n"
    )
    script = "import sys; from trainspec import cli; from trainspec.harness import devices\n"
    script += "devices.require_driver_gpu = int; sys.exit(cli.main())"
    options = ["--target", "mine.py:ClaimsTheGpu", "--device", "gpu", "--json", "r.json"]
    cases = ["--", "--case", "STEP-001[sgd-mlp]", "--case", "DECAY-001"]
    done = python("-c", script, "run", *options, *cases, cwd=tmp_path, PYTHONPATH=str(ROOT / "conformance/tests"))
    assert done.returncode == 0, done.stdout + done.stderr
    results = Results.read(tmp_path / "r.json")
    assert (results.device, results.counts("core")) == ("gpu", {"passed": 1})


class TestNames:
    @parameterized.expand(
        [
            (["/job:localhost/replica:0/task:0/device:GPU:0"], "gpu"),
            (["cuda:0"], "gpu"),
            (["/device:GPU:0", "/device:CPU:0"], "cpu"),
            ([], "cpu"),
        ]
    )
    def test_all_of_the_work_must_be_on_the_gpu(self, names, kind):
        assert devices.kind_of(names) == kind


@pytest.fixture
def stand_in(monkeypatch):
    monkeypatch.setitem(devices.TENSORFLOW_NAMES, "gpu", "CPU:1")
    # Determinism, once on, would change the other tests of this process.
    monkeypatch.setattr(devices, "make_gpu_exact", lambda: None)


def test_an_adapter_that_ignores_the_device_fails(stand_in):
    with pytest.raises(AssertionError, match="was to run on the gpu, and ran on the cpu"):
        Checker(Target(Correct, "mine"), "gpu").run((scenario_of("mlp"), 1))


@pytest.mark.parametrize("loop", ["own_loop", "stock_loop"])
@pytest.mark.parametrize("case", ["adam-batch_norm-ref", "momentum-repeated_rows-clip_global"])
def test_a_graph_runs_where_it_is_asked_to(stand_in, case, loop):
    pytest.importorskip("tensorflow")
    names = dict(vars(pytest.importorskip("trainlib")))
    if loop == "stock_loop":
        del names["train"]
    steps = Checker(Target(SimpleNamespace(**names), "mine"), "gpu").follows_oracle((scenario_of(case), 2))
    assert [step.device for step in steps] == ["gpu", "gpu"]


def test_a_graph_that_falls_back_to_the_cpu_fails(stand_in, monkeypatch):
    pytest.importorskip("tensorflow")
    monkeypatch.setitem(devices.TENSORFLOW_NAMES, "gpu", "CPU:7")
    with pytest.raises(AssertionError, match="ran on the cpu"):
        Checker(load_target("trainlib"), "gpu").run((scenario_of("mlp"), 1))


def test_a_target_that_pins_its_gradients_to_the_cpu_fails(stand_in):
    tf = pytest.importorskip("tensorflow.compat.v1")

    def create_train_op(loss, optimizer, **_):
        with tf.device("/device:CPU:0"), tf.control_dependencies(
            [optimizer.minimize(loss, tf.train.get_global_step())]
        ):
            return tf.identity(loss)

    with pytest.raises(AssertionError, match="ran on the cpu"):
        Checker(Target(SimpleNamespace(create_train_op=create_train_op), "mine"), "gpu").run((scenario_of("mlp"), 1))


IN_A_NEW_PROCESS = """
import os, sys
from trainspec.harness import devices, frameworks
os.environ.update(devices.environment("gpu"))
from trainspec.harness.checker import Checker
from trainspec.spec.errors import UsageError
from trainspec.harness.loading import load_target
from trainspec.suite.behaviour.scenarios import scenario_of
"""
TENSORFLOW = """
import tensorflow as tf
settings = tf.config.experimental
cpu = settings.list_physical_devices("CPU")[0]
settings.set_virtual_device_configuration(cpu, [settings.VirtualDeviceConfiguration()] * 2)
scenario = scenario_of("momentum-sparse")
devices.TENSORFLOW_NAMES["gpu"] = "CPU:1"
for name in ["trainlib", "keras"] if hasattr(tf.keras, "ops") else ["trainlib"]:
    Checker(load_target(name), "gpu").follows_oracle((scenario, 2), (scenario, 3))
assert not getattr(settings, "tensor_float_32_execution_enabled", bool)()
"""
TORCH = """
import torch
devices.make_gpu_exact()
assert torch.are_deterministic_algorithms_enabled() and not torch.backends.cudnn.allow_tf32
Checker(load_target("torch")).follows_oracle((scenario_of("momentum-sparse"), 2))
"""


@pytest.mark.parametrize(("framework", "script"), [("tensorflow", TENSORFLOW), ("torch", TORCH)], ids=["tf", "torch"])
def test_frameworks_train_under_the_gpu_settings(tmp_path, framework, script):
    if not importlib.util.find_spec(framework):
        pytest.skip(f"needs {framework}")
    last = "try:\n    devices.require_framework_gpu()\nexcept UsageError as error:\n    print(error)"
    done = python("-c", IN_A_NEW_PROCESS + script + last, cwd=tmp_path, **NO_GPU)
    assert done.returncode == 0, done.stderr
    assert f"--device gpu needs a GPU, and {framework} " in done.stdout


def test_a_case_has_one_thread_and_gives_the_rest_back(monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    with frameworks.single_threaded():
        inside = torch.get_num_threads(), os.environ["OMP_NUM_THREADS"]
    after = torch.get_num_threads(), os.environ.get("OMP_NUM_THREADS")
    torch.set_num_threads(before)
    assert (inside, after) == ((1, "1"), (2, None))
