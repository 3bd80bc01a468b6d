"""The build's choice of CUDA and of launchers, through CMake's configure step and stub programs."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import softfuse

ROOT = Path(__file__).parents[2]
CMAKE = shutil.which("cmake")
pytestmark = pytest.mark.skipif(CMAKE is None, reason="needs CMake")


def stub(path, output):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\necho '{output}'\n")
    path.chmod(0o755)
    return path


def stub_nvcc(folder, version="13.0"):
    return stub(folder / "bin/nvcc", f"Cuda compilation tools, release {version}, V{version}.1")


def stub_torch(folder, cuda, gpus):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "torch.py").write_text(
        f"class version: cuda = {cuda!r}\nclass cuda: device_count = lambda: {gpus}\n"
    )


def cmake(*arguments, environment):
    run = subprocess.run([CMAKE, *arguments], env=environment, capture_output=True, text=True)
    return run.returncode, " ".join((run.stdout + run.stderr).split())


@pytest.fixture
def choose(tmp_path):
    """Configures a project that only makes the choice. The PATH is `tmp_path / "bin"`."""
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.25)
        project(choice LANGUAGES NONE)
        set(SOFTFUSE_CUDA AUTO CACHE STRING "")
        include({ROOT}/cmake/choose_cuda.cmake)
        message(STATUS "Chose ${{SOFTFUSE_CUDA}}")
        if(DEFINED SOFTFUSE_GPUS)
          include({ROOT}/cmake/choose_gpus.cmake)
          message(STATUS "Compiles ${{portable_architectures}}, Hopper ${{with_hopper_kernels}}")
        endif()""")
    make = stub(tmp_path / "make", "")

    def run(*options, **environment):
        return cmake(
            "-S", tmp_path, "-B", tmp_path / "build", f"-DCMAKE_MAKE_PROGRAM={make}", *options,
            environment={"PATH": tmp_path / "bin", **environment},
        )  # fmt: skip

    return run


PLACES = ("CMAKE_CUDA_COMPILER", "CUDACXX", "CUDA_HOME", "CUDA_PATH", "PATH")


@pytest.mark.parametrize("first", PLACES)
def test_where_nvcc_is_looked_for(choose, tmp_path, first):
    given = {}
    for place in PLACES[PLACES.index(first) :]:
        nvcc = stub_nvcc(tmp_path / place)
        given[place] = {"CUDA_HOME": nvcc.parents[1], "CUDA_PATH": nvcc.parents[1]}.get(place, nvcc)
    given["PATH"] = given["PATH"].parent
    options = [f"-D{first}={given.pop(first)}"] if first == PLACES[0] else []
    status, output = choose(*options, **given)
    assert status == 0
    assert f"with {tmp_path / first}/bin/nvcc -- Chose ON" in output


def assert_fails_with(result, cause):
    status, output = result
    assert status != 0
    assert cause in output
    assert "pip install . -C cmake.define.SOFTFUSE_CUDA=OFF" in output
    assert "cmake -DSOFTFUSE_CUDA=OFF" in output


def test_a_gpu_without_nvcc_stops_the_build(choose, tmp_path):
    assert "Chose OFF" in choose()[1]
    stub(tmp_path / "bin/nvidia-smi", "GPU 0: NVIDIA H100")
    assert_fails_with(choose(CUDA_HOME=tmp_path), "has a GPU, but there is no nvcc")
    stub_nvcc(tmp_path / "cuda")
    assert "Chose ON" in choose(CUDA_HOME=tmp_path / "cuda")[1]


def test_the_switch_needs_no_nvcc_and_no_reason(choose, tmp_path):
    assert_fails_with(choose("-DSOFTFUSE_CUDA=ON"), "asked for, but there is no nvcc")
    stub(tmp_path / "bin/nvidia-smi", "GPU 0: NVIDIA H100")
    status, output = choose("-DSOFTFUSE_CUDA=OFF")
    assert status == 0
    assert "Chose OFF" in output


def test_an_old_or_wrong_nvcc_is_named(choose, tmp_path):
    assert_fails_with(choose(CUDACXX=tmp_path / "none"), "there is no such program")
    assert_fails_with(choose(CUDACXX=stub(tmp_path / "other", "")), "is not nvcc")
    stub_nvcc(tmp_path, "12.6")
    assert_fails_with(choose(), "is from CUDA 12.6, which is too old")
    stub_nvcc(tmp_path / "new")
    assert "Chose ON" in choose(CUDA_HOME=tmp_path / "new")[1]


EVERY_CARD = "80-real;90;100-real;120-real, Hopper ON"


@pytest.mark.parametrize(
    ("option", "cards", "compiled"),
    [
        ("native", "8.6", "80-real, Hopper OFF"),
        ("native", "9.0\n8.0\n9.0", "80-real;90, Hopper ON"),
        ("native", "12.1", "120, Hopper OFF"),
        ("native", "11.0", "90, Hopper OFF"),
        ("native", "7.5", EVERY_CARD),
        ("native", None, EVERY_CARD),
        ("all", "8.0", EVERY_CARD),
        ("120,100", "8.0", "100;120-real, Hopper OFF"),
        ("90;90a", None, "90, Hopper ON"),
    ],
)
def test_which_cards_are_compiled_for(choose, tmp_path, option, cards, compiled):
    stub_nvcc(tmp_path)
    if cards:
        stub(tmp_path / "bin/nvidia-smi", cards)
    assert f"Compiles {compiled}" in choose(f"-DSOFTFUSE_GPUS={option}")[1]


def test_a_choice_of_cards_that_cannot_be_built_is_named(choose, tmp_path):
    stub_nvcc(tmp_path, "12.8")
    for option, words in (("75", "names 75"), ("80,90a", "cmake -DSOFTFUSE_GPUS=80,90 ...")):
        status, output = choose(f"-DSOFTFUSE_GPUS={option}")
        assert status != 0
        assert words in output
    assert choose("-DSOFTFUSE_GPUS=80,90")[0] == 0


@pytest.mark.parametrize(
    ("users", "isolated", "stops"),
    [
        (("13.0", 1), None, True),
        (("13.0", 0), None, False),
        ((None, 1), None, False),
        (None, ("13.0", 1), True),
        ((None, 0), ("13.0", 1), False),
        (("12.6", 1), ("13.0", 0), True),
    ],
    ids=str,
)
def test_the_users_pytorch_decides(choose, tmp_path, users, isolated, stops):
    """Each PyTorch is (CUDA version, GPUs). pip puts an isolated build's on PYTHONPATH."""
    subprocess.check_call([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"])
    if users:
        stub_torch(next(tmp_path.glob("venv/lib/*/site-packages")), *users)
    if isolated:
        stub_torch(tmp_path / "overlay", *isolated)
    result = choose(
        "-DSOFTFUSE_TORCH=ON",
        f"-DPython_EXECUTABLE={tmp_path}/venv/bin/python",
        PYTHONPATH=tmp_path / "overlay",
    )
    if stops:
        assert_fails_with(result, "has a GPU, but there is no nvcc")
    else:
        assert "Chose OFF" in result[1]


@pytest.mark.slow
@pytest.mark.skipif(shutil.which("nvcc") is None, reason="needs nvcc")
@pytest.mark.parametrize("users", [None, "nice"])
def test_the_whole_project_configures(tmp_path, users):
    """With nvcc under CUDA_HOME alone, and with ccache or the user's own launcher."""
    folder = Path(shutil.which("nvcc")).parent
    ccache = stub(tmp_path / "bin/ccache", "")
    others = [entry for entry in os.environ["PATH"].split(":") if Path(entry) != folder]
    environment = {"PATH": ":".join([str(ccache.parent), *others]), "CUDA_HOME": folder.parent}
    if users:
        environment |= {f"CMAKE_{name}_COMPILER_LAUNCHER": users for name in ("CXX", "CUDA")}
    status, output = cmake("-S", ROOT, "-B", tmp_path / "build", environment=environment)
    assert status == 0, output

    launcher = re.escape(users or str(ccache))
    rules = (tmp_path / "build/src/arch/cuda/CMakeFiles/cuda.dir/build.make").read_text()
    assert re.search(rf"&& {launcher} \S+ \$\(CXX_DEFINES\)", rules)
    assert re.search(
        rf"&& sh \S+/refuse_slow_code.sh env CCACHE_DEPEND=1 {launcher} \S+nvcc", rules
    )
    versions = (tmp_path / "build/softfuse-config-version.cmake").read_text()
    assert f'set(PACKAGE_VERSION "{softfuse.__version__}")' in versions


@pytest.mark.slow
@pytest.mark.skipif(shutil.which("clang++-22") is None, reason="needs clang 22")
def test_ccache_hashes_the_headers_of_amds_kernels(tmp_path):
    ccache = stub(tmp_path / "bin/ccache", "")
    found = [f"-DSOFTFUSE_HIP_{part}={tmp_path}" for part in ("INCLUDE_DIR", "BITCODE_DIR")]
    options = "-DSOFTFUSE_HIP=ON", "-DSOFTFUSE_HIP_LIBRARY=m", *found
    environment = {"PATH": f"{ccache.parent}:{os.environ['PATH']}", "CXX": "clang++-22"}
    status, output = cmake("-S", ROOT, "-B", tmp_path / "build", *options, environment=environment)
    assert status == 0, output
    rules = (tmp_path / "build/src/arch/cdna/CMakeFiles/cdna.dir/build.make").read_text()
    assert rules.count(f"env CCACHE_DEPEND=1 {ccache} ") == rules.count(f"{ccache} ") > 0
