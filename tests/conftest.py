import pytest
import torch
from hypothesis import HealthCheck, settings
from torch import distributed

from tests.helpers.checks import require_backend
from tests.helpers.inputs import TUNED_HEADS, WIDE_HEADS
from tests.helpers.ranks import Ranks

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[*HealthCheck]
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail where there is no GPU")
    parser.addoption("--cases", type=int, default=120, help="of each differential test")
    parser.addoption("--soak-seconds", type=float, default=3, help="how long the soak test runs")
    parser.addoption("--shard", default="1/1", help="as in 3/12: run every 12th test, from the 3rd")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    shard, shards = map(int, config.getoption("--shard").split("/"))
    items[:] = items[shard - 1 :: shards]


def pytest_configure(config):
    if hasattr(config, "workerinput"):
        torch.set_num_threads(1)
    if config.getoption("--require-gpu") and not torch.cuda.is_available():
        raise pytest.UsageError("--require-gpu: PyTorch finds no GPU")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    torch.manual_seed(0)


def pytest_runtest_teardown():
    # Several processes share the GPU.
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2 << 30:
        torch.cuda.empty_cache()


def _as_default(name):
    with torch.device(name):
        yield name


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Runs a test on each device, which is the default for the tensors that it makes."""
    yield from _as_default(request.param)


@pytest.fixture(params=[pytest.param("cuda", marks=pytest.mark.gpu)])
def gpu(request):
    yield from _as_default(request.param)


GPU_BACKENDS = [pytest.param(name, marks=pytest.mark.gpu) for name in ("sm90", "sm80")]


@pytest.fixture(params=GPU_BACKENDS)
def backend_name(request):
    """Each back end of this GPU, for the test to force. It leaves the default device alone."""
    require_backend(request.param)
    return request.param


@pytest.fixture(params=["cpu", *GPU_BACKENDS])
def backend(request):
    """Like `device`, but for each back end. It gives the option that forces it."""
    on_cpu = request.param == "cpu"
    if not on_cpu:
        require_backend(request.param)
    with torch.device("cpu" if on_cpu else "cuda"):
        yield {} if on_cpu else {"backend": request.param}


def _shape_for(request):
    dims, arithmetic = request.param
    if arithmetic == "tf32" and torch.get_default_device().type == "cpu":
        pytest.skip("the CPU has no TF32")
    torch.set_float32_matmul_precision("high" if arithmetic == "tf32" else "highest")
    yield {"dims": dims, "dtype": getattr(torch, arithmetic, torch.float32)}
    torch.set_float32_matmul_precision("highest")


def _shape_fixture(shapes):
    """Gives `dims` and `dtype`, and sets PyTorch's precision. It follows the device's fixture."""
    return pytest.fixture(params=shapes, ids=lambda shape: "{}v{}-{}".format(*shape[0], shape[1]))


@_shape_fixture([*((dims, "bfloat16") for dims in TUNED_HEADS), *WIDE_HEADS])
def shape(request):
    yield from _shape_for(request)


@_shape_fixture(WIDE_HEADS)
def wide_shape(request):
    yield from _shape_for(request)


@_shape_fixture(
    [((64, 64), "bfloat16"), ((64, 264), "bfloat16"), ((64, 64), "fp32"), ((64, 264), "tf32")]
)
def family_shape(request):
    """One shape for each family of kernels, which handle scores and results differently."""
    yield from _shape_for(request)


@pytest.fixture(scope="session", params=[2, 3, 4], ids="{}-ranks".format)
def ranks(request):
    ranks = Ranks(request.param)
    yield ranks
    ranks.stop()


@pytest.fixture
def one_rank(device):
    """A group of this process alone: NCCL on the GPU."""
    backend = "nccl" if device == "cuda" else "gloo"
    distributed.init_process_group(backend, store=distributed.HashStore(), rank=0, world_size=1)
    yield distributed.group.WORLD
    distributed.destroy_process_group()
