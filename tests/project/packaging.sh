#!/bin/bash
# Installs softfuse in each way that users do, outside the checkout, and runs an example on it.
# It checks the last commit. SOFTFUSE_CUDA=ON builds the GPU kernels too, four times over.
set -euo pipefail
repository=$(git rev-parse --show-toplevel)
cuda=SOFTFUSE_CUDA=${SOFTFUSE_CUDA:-OFF}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
git clone --quiet "$repository" source

run_demo() {
  "$1/bin/python" -c 'import torch; print("torch", torch.__version__)'
  "$1/bin/python" -c 'import importlib.metadata as m, softfuse
assert softfuse.__version__ == m.version("softfuse")'
  "$1/bin/python" source/examples/demo.py 2> noise || { cat noise; exit 1; }
  diff /dev/null noise
  "$1/bin/pip" uninstall --quiet --yes softfuse
}

for environment in oldest newest; do python3 -m venv $environment; done
oldest_torch=$(sed -n 's/^dependencies = \["torch>=\(.*\)"\]/\1/p' source/pyproject.toml)
oldest/bin/pip install --quiet --no-compile "torch==$oldest_torch.0" numpy scikit-build-core ninja
newest/bin/pip install --quiet --no-compile torch numpy

# One wheel must serve every version, whichever it was built against.
newest/bin/pip wheel --quiet --no-deps --wheel-dir wheels ./source -C "cmake.define.$cuda"
test "$(stat --format %s wheels/*.whl)" -lt 40000000
for environment in oldest newest; do
  $environment/bin/pip install --quiet wheels/*.whl
  run_demo $environment
done

from_git=(install --quiet "git+file://$scratch/source" -C "cmake.define.$cuda")
oldest/bin/pip "${from_git[@]}" --no-build-isolation
run_demo oldest
newest/bin/pip "${from_git[@]}"
run_demo newest

cmake -S source -B library "-D$cuda" > /dev/null
cmake --build library --parallel "$(nproc)" > /dev/null
cmake --install library --prefix installed > /dev/null
cmake -S source/examples/cpp -B program "-DCMAKE_PREFIX_PATH=$scratch/installed" > /dev/null
cmake --build program > /dev/null
program/decode
