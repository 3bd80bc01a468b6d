PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
JOBS ?= $(shell nproc)
export PATH := $(abspath $(BIN)):$(PATH)

.PHONY: demo test build racecheck-build lint bench charts gpu-test differential soak sanitize \
  sanitize-cpu arm vllm-test packaging wheel cuda12 hip clean

# Without a GPU there is no reason to wait for nvcc.
demo: export PIP_DISABLE_PIP_VERSION_CHECK := 1
demo:
	@$(MAKE) --silent --no-print-directory $(VENV)/ready
	@cuda=$$($(BIN)/python -c 'import torch; print("ON" if torch.cuda.is_available() else "OFF")') && \
	$(BIN)/pip install --quiet --no-build-isolation . \
	  -C build-dir=build/demo -C cmake.define.SOFTFUSE_CUDA=$$cuda
	@$(BIN)/python examples/demo.py

test: build
	ctest --test-dir build/dev --output-on-failure --parallel $(JOBS) --no-tests=error
	$(BIN)/python -m pytest -q -n $(JOBS)

# Leaves the libraries in python/softfuse/lib, where the tests and the benchmark find them.
build: build/dev/build.ninja
	cmake --build build/dev --parallel $(JOBS)
	cmake --install build/dev --component python --prefix python

# Leaves its libraries there too, until the next `make build`.
racecheck-build: $(VENV)/ready
	cmake -S . -B build/racecheck -G Ninja -DSOFTFUSE_TORCH=ON -DSOFTFUSE_FOR_RACECHECK=ON \
	  -DSOFTFUSE_GPUS=90a -DPython_EXECUTABLE=$(abspath $(BIN))/python
	cmake --build build/racecheck --parallel $(JOBS)
	cmake --install build/racecheck --component python --prefix python

SOURCES = $(shell find include src tests examples -name '*.h' -o -name '*.cpp' -o -name '*.cu*')

lint: build/dev/build.ninja
	clang-format --dry-run -Werror $(SOURCES)
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	echo $(filter-out src/arch/cdna/%,$(filter %.cpp,$(SOURCES))) | \
	  xargs -n 1 -P $(JOBS) clang-tidy -p build/dev --quiet

# These six use the tree as `make build` left it, here or on another machine, and install nothing.
bench:
	PYTHONPATH=python $(PYTHON) -m bench $(ARGS)

charts:
	PYTHONPATH=python $(PYTHON) -m bench.chart results/bench.json

gpu-test:
	$(PYTHON) -m pytest -q -m 'gpu and not slow' -n 12 --require-gpu $(ARGS)

differential:
	$(PYTHON) -m pytest -q -m gpu -n 12 --require-gpu tests/api/test_differential.py --cases 10000 $(ARGS)

soak:
	$(PYTHON) -m pytest -q -m gpu --require-gpu tests/api/test_soak.py --soak-seconds 600 --timeout 900 $(ARGS)

# Only memcheck can follow the references' cuBLAS calls.
# Each shard has a sanitizer of its own, since xdist's workers never start under one.
# initcheck does not see TMA's stores, so it must pass over those that read them.
TOOL ?= memcheck
initcheck_options := --check-api-memory-access no \
  $(addprefix --kernel-name-exclude kns=,PrepareRows round_sums RoundSums SumColumns ConvertKept)
sanitize:
	seq $(JOBS) | PYTORCH_NO_CUDA_MEMORY_CACHING=1 xargs -P $(JOBS) -I SHARD \
	  compute-sanitizer --tool $(TOOL) --error-exitcode 1 --kernel-name kns=softfuse $($(TOOL)_options) \
	  $(PYTHON) -m pytest -q -m 'gpu and tiny' --shard SHARD/$(JOBS) --require-gpu $(ARGS) \
	  $(if $(filter memcheck,$(TOOL)),,tests/arch/test_every_variant.py)

# The C++ tests of a CPU-only build in folder $1, with options $2.
define test_on_cpu
	cmake -S . -B $1 -G Ninja -DSOFTFUSE_CUDA=OFF -DSOFTFUSE_TESTS=ON $2
	cmake --build $1 --parallel $(JOBS)
	ctest --test-dir $1 --output-on-failure --parallel $(JOBS) --no-tests=error -E Package
endef

# PyTorch's own threads are not instrumented, so ThreadSanitizer gets no Python tests.
sanitize-cpu: $(VENV)/ready
	$(call test_on_cpu,build/tsan,-DCMAKE_CXX_FLAGS='-g1 -fsanitize=thread')
	$(call test_on_cpu,build/asan,-DSOFTFUSE_TORCH=ON -DPython_EXECUTABLE=$(abspath $(BIN))/python \
	  -DCMAKE_CXX_FLAGS='-g1 -fsanitize=address -fsanitize=undefined -fno-sanitize-recover=all')
	cp -r python build/asan
	cmake --install build/asan --component python --prefix build/asan/python
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) libstdc++.so.6" ASAN_OPTIONS=detect_leaks=0 \
	  $(BIN)/python -m pytest -q -n $(JOBS) -o pythonpath='build/asan/python .' -m 'not slow' $(ARGS)

arm:
	$(call test_on_cpu,build/arm,--toolchain cmake/arm_under_qemu.cmake)

# vLLM pins its own PyTorch, so each version has an environment, of several GB.
VLLM ?= 0.26.0 0.36.0
vllm-test: build $(VLLM:%=build/vllm-%/ready)
	$(foreach version,$(VLLM),build/vllm-$(version)/bin/python -m pytest -q tests/integrations/test_vllm*.py &&) true

build/vllm-%/ready:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet vllm==$* hypothesis pytest pytest-timeout
	touch $@

packaging:
	tests/project/packaging.sh

# conda-forge's compilers for one version of CUDA, with the C library of manylinux_2_28.
build/cuda-%/ready:
	micromamba create --quiet --yes --prefix $(abspath $(@D)) --channel conda-forge \
	  gxx_linux-64=12 sysroot_linux-64=2.28 cuda-version=$* cuda-nvcc cuda-cudart-static cuda-driver-dev
	touch $@

conda_cxx = $(abspath $(<D))/bin/x86_64-conda-linux-gnu-g++
conda_compilers = CXX=$(conda_cxx) CUDAHOSTCXX=$(conda_cxx) CUDACXX=$(abspath $(<D))/bin/nvcc

# The C++ library of manylinux_2_28 is too old for C++20, so ours is linked in, and hidden.
wheel: build/cuda-13.0/ready $(VENV)/ready
	rm -rf dist
	$(conda_compilers) LDFLAGS='-static-libstdc++ -Wl,--exclude-libs,ALL' \
	  $(BIN)/pip wheel --quiet --no-deps --no-build-isolation --wheel-dir dist/plain . \
	  -C build-dir=build/wheel -C cmake.define.SOFTFUSE_CUDA=ON -C cmake.define.SOFTFUSE_GPUS=$(or $(GPUS),all)
	$(BIN)/auditwheel repair --plat manylinux_2_28_x86_64 --only-plat --exclude libtorch_cpu.so \
	  --wheel-dir dist dist/plain/*.whl
	rm -r dist/plain
	tests/project/packaging.sh dist/*.whl

portable_gpus := 80,90,100,120
cuda12: build/cuda-12.8/ready
	$(conda_compilers) cmake -S . -B build/cuda12 -G Ninja -DSOFTFUSE_CUDA=ON -DSOFTFUSE_GPUS=$(or $(GPUS),$(portable_gpus))
	cmake --build build/cuda12 --parallel $(JOBS)

build/rocm/ready:
	micromamba create --quiet --yes --prefix $(abspath $(@D)) --channel conda-forge --no-deps rocm-device-libs=6.4
	touch $@

# It needs Debian's clang-22, clang-tools-22, lld-22 and libamdhip64-dev, and no AMD GPU.
HIP_CXX ?= clang++-22
hip: build/rocm/ready
	cmake -S . -B build/hip -G Ninja -DSOFTFUSE_HIP=ON -DSOFTFUSE_WERROR=ON \
	  -DCMAKE_CXX_COMPILER=$(HIP_CXX) -DCMAKE_PREFIX_PATH=$(abspath $(<D))
	cmake --build build/hip --parallel $(JOBS)
	clang-tidy -p build/hip --quiet src/arch/cdna/*.cpp

clean:
	rm -rf build python/softfuse/lib

$(VENV)/ready: requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -r $<
	touch $@

build/dev/build.ninja: | $(VENV)/ready
	cmake -S . -B build/dev -G Ninja -DSOFTFUSE_TORCH=ON -DSOFTFUSE_TESTS=ON -DSOFTFUSE_WERROR=ON \
	  -DSOFTFUSE_GPUS=80,90a -DPython_EXECUTABLE=$(abspath $(BIN))/python
