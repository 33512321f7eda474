import gc
import os
import sys

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.support.npu_stand_in import StandIn

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

_NPU_FIXTURES = {"accelerator", "device", "install_npu", "real_torch_npu"}


def pytest_addoption(parser):
    parser.addoption(
        "--device", default="cpu", choices=("cpu", "cuda", "npu"), help="run the layer tests here"
    )
    parser.addoption("--null-cann", action="store_true", help="the NPU is that of `make test-npu`")


def pytest_configure(config):
    gc.set_threshold(20_000)  # at Python's 700, a tenth of the time goes to walking the imported modules
    if config.getoption("--device") == "npu":
        import torch_npu  # noqa: F401 - registers the device
    if config.getoption("--device") != "cuda":
        os.environ["TRITON_INTERPRET"] = "1"


def pytest_collection_modifyitems(config, items):
    """Under `--null-cann`, leave out the tests that would only repeat `make test` on the CPU."""
    if not config.getoption("--null-cann"):
        return
    others = [item for item in items if _NPU_FIXTURES.isdisjoint(item.fixturenames)]
    config.hook.pytest_deselected(items=others)
    items[:] = [item for item in items if not _NPU_FIXTURES.isdisjoint(item.fixturenames)]


def pytest_collection_finish():
    gc.freeze()


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        device = metafunc.config.getoption("--device")
        names = ["reference", "cpu", "cuda", "npu"] if device == "cpu" else ["reference", device]
        if metafunc.config.getoption("--null-cann"):
            names.remove("reference")  # it is reached anyway, wherever the vendor's operators refuse
        metafunc.parametrize("backend", names, indirect=True)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def null_device(request):
    """Under `--null-cann`, what computes for the NPU and counts its waits. Otherwise None."""
    if not request.config.getoption("--null-cann"):
        return None
    from tests.support.null_cann.device import NullDevice

    return NullDevice()


@pytest.fixture
def device(request):
    """Makes the device of `--device` the default one."""
    name = request.config.getoption("--device")
    if name == "cpu":
        yield name
    else:
        with torch.device(name):
            yield name


@pytest.fixture
def backend(request, device):
    """Each backend in turn. On a CPU, "npu" and "cuda" run on stand-ins, and Triton in its interpreter."""
    if request.param == "npu" and device == "cpu":
        request.getfixturevalue("install_npu")("A2")
    if request.param == "cuda":
        request.getfixturevalue("install_cuda")()
    return request.param


@pytest.fixture
def install_npu(request, monkeypatch, null_device):
    """Puts a new stand-in for `torch_npu` in place, as in a new process on the named chip.

    Under `--null-cann` it goes behind the real `torch_npu` instead, and the NPU becomes the default device.
    """
    if null_device:
        request.getfixturevalue("device")

    def install(chip, **options):
        stand_in = StandIn(chip, **options)
        if null_device:
            monkeypatch.setattr(null_device, "stand_in", stand_in)
            monkeypatch.setattr(torch.npu, "get_soc_version", stand_in.module.npu.get_soc_version)
            atb = null_device.around_atb(stand_in._npu_rotary_embedding)
            monkeypatch.setattr("torch_npu._npu_rotary_embedding", atb)
        else:
            monkeypatch.setitem(sys.modules, "torch_npu", stand_in.module)
        return stand_in

    return install


@pytest.fixture
def real_torch_npu(null_device):
    """Skips a test outside `make test-npu`. Inside, torch is as strict with graphs as under `CI=true`."""
    if not null_device:
        pytest.skip("needs make test-npu")
    # TorchAir cannot be imported once `npugraph_ex` has run.
    import tests.support.null_cann.torchair  # noqa: F401

    torch.compiler.reset()
    with torch._functorch.config.patch(error_on_custom_op_aliasing=True):
        yield


@pytest.fixture
def on_stand_ins(device, null_device):
    """Skips a test that asks a stand-in what ran, if the device is a real one."""
    if device != "cpu" and not null_device:
        pytest.skip("needs the stand-ins")


@pytest.fixture
def install_cuda(monkeypatch, device):
    """Puts stand-ins for CUDA's attention kernels in place. With `--device cuda` it leaves the real ones."""
    if device == "npu":
        return lambda **options: pytest.skip("needs a CPU or a GPU")
    from tests.support.cuda_stand_in import CudaStandIn

    return lambda **options: CudaStandIn(monkeypatch, **options) if device == "cpu" else None


@pytest.fixture
def graphs():
    """A `torch.compile` backend that runs each graph through AOTAutograd, and lists them in `.seen`."""
    torch.compiler.reset()

    def compiler(graph, inputs):
        compiler.seen.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiler.seen = []
    yield compiler
    torch.compiler.reset()
