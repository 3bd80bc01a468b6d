#!/bin/bash
# Installs softfuse in each way that users do, outside the checkout, and runs an example on it.
# It checks the last commit. SOFTFUSE_CUDA=ON builds the GPU kernels too.
# Given a wheel, it checks only that.
set -euo pipefail
wheel=${1:+$(realpath "$1")}
repository=$(git rev-parse --show-toplevel)
cuda=SOFTFUSE_CUDA=${SOFTFUSE_CUDA:-OFF}
scratch=$(realpath "$(mktemp -d)")
trap 'wait; rm -rf "$scratch"' EXIT
cd "$scratch"
git clone --quiet "$repository" source

# Each way runs its own build, but only the first compiles the library: ccache serves the others.
# For that their commands must be alike. So all use one compiler and Ninja, and build two folders
# below their copy of the sources, which lies under the folder whose paths ccache makes relative.
# The binding is compiled each time, against that build's PyTorch.
mkdir tmp
export TMPDIR=$scratch/tmp CCACHE_BASEDIR=$scratch CCACHE_STATSLOG=$scratch/ccache.log
export CXX=${CXX:-c++}
settings=(-C "cmake.define.$cuda" -C build-dir=build/wheel -C ninja.make-fallback=false)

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
oldest/bin/pip install --quiet --no-compile "torch==$oldest_torch.0" numpy scikit-build-core ninja &
oldest_install=$!
newest/bin/pip install --quiet --no-compile torch numpy

# One wheel must serve every version, whichever it was built against.
if [ -z "$wheel" ]; then
  newest/bin/pip wheel --quiet --no-deps --wheel-dir wheels ./source "${settings[@]}"
  wheel=$(realpath wheels/*.whl)
fi
wait $oldest_install
test "$(stat --format %s "$wheel")" -lt 60000000
for environment in oldest newest; do
  $environment/bin/pip install --quiet "$wheel"
  run_demo $environment
done
if [ $# -gt 0 ]; then exit; fi

from_git=(install --quiet "git+file://$scratch/source" "${settings[@]}")
oldest/bin/pip "${from_git[@]}" --no-build-isolation
run_demo oldest
newest/bin/pip "${from_git[@]}"
run_demo newest

library=source/build/library
cmake -S source -B $library -G Ninja "-DCMAKE_MAKE_PROGRAM=$scratch/oldest/bin/ninja" "-D$cuda" \
  > /dev/null
cmake --build $library --parallel "$(nproc)" > /dev/null
cmake --install $library --prefix installed > /dev/null
cmake -S source/examples/cpp -B program "-DCMAKE_PREFIX_PATH=$scratch/installed" > /dev/null
cmake --build program > /dev/null
program/decode

if command -v ccache > /dev/null; then ccache --show-log-stats; fi
