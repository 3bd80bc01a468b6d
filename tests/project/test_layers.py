"""Includes point one way: base, ops, arch, api, torch."""

import os
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PUBLIC = "include/softfuse/"
_OPS = (PUBLIC, "src/base/", "src/ops/")
# What each layer may include, apart from its own files and the standard library.
MAY_INCLUDE = {
    PUBLIC: (),
    "src/base/": (PUBLIC,),
    "src/ops/": (PUBLIC, "src/base/"),
    "src/arch/cpu/": _OPS,
    "src/arch/cuda/": _OPS,
    # AMD's GPUs run the portable kernels.
    "src/arch/cdna/": (*_OPS, "src/arch/cuda/", "src/arch/sm80/"),
    "src/api/": (*_OPS, "src/arch/"),
    "src/torch/": (PUBLIC, "src/api/for_binding.h", "<PyTorch>"),
}
# Every other folder of src/arch is a generation of GPUs, which knows no other generation.
GENERATION = (*_OPS, "src/arch/cuda/")


def resolve(source, name):
    """The included file's path from the root. None for a header of the system or of CUDA."""
    if re.match(r"(torch|ATen|c10|pybind11)/", name):
        return "<PyTorch>"
    for folder in (ROOT / source).parent, ROOT / "src", ROOT / "include":
        if (folder / name).is_file():
            return os.path.relpath(folder / name, ROOT)
    return None


def included_names(text):
    return re.findall(r'^\s*#\s*include\s*["<](.+?)[">]', text, re.MULTILINE)


def forbidden_includes(source, text):
    layer = re.match(r"src/arch/\w+/|\w+/\w+/", source)[0]
    others = MAY_INCLUDE.get(layer, GENERATION) if "/arch/" in layer else MAY_INCLUDE[layer]
    paths = {name: resolve(source, name) for name in included_names(text)}
    return [name for name, path in paths.items() if path and not path.startswith((layer, *others))]


def test_includes_point_one_way():
    sources = {
        path.relative_to(ROOT).as_posix(): path.read_text()
        for folder in ("include", "src")
        for path in (ROOT / folder).rglob("*")
        if path.suffix in (".h", ".cpp", ".cuh", ".cu")
    }
    assert all(any(source.startswith(layer) for source in sources) for layer in MAY_INCLUDE)
    found = {source: forbidden_includes(source, text) for source, text in sources.items()}
    assert {source: names for source, names in found.items() if names} == {}


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("include/softfuse/new.h", "base/errors.h"),
        ("src/base/new.h", "ops/architecture.h"),
        ("src/base/new.h", "../ops/architecture.h"),
        ("src/ops/new.h", "arch/cpu/architecture.h"),
        ("src/arch/cpu/new.h", "arch/cuda/device.h"),
        ("src/arch/cuda/new.h", "arch/sm80/architecture.h"),
        ("src/arch/sm80/new.h", "arch/sm90/architecture.h"),
        ("src/arch/sm80/new.h", "arch/cdna/warps.cuh"),
        ("src/arch/sm90/new.h", "arch/sm80/architecture.h"),
        ("src/arch/sm90/new.h", "api/registry.h"),
        ("src/api/new.h", "torch/csrc/stable/tensor.h"),
        ("src/torch/new.h", "api/registry.h"),
        ("src/torch/new.h", "base/errors.h"),
    ],
)
def test_an_include_the_wrong_way_is_found(source, name):
    assert forbidden_includes(source, f'#include <array>\n#include "{name}"\n') == [name]


def test_kernels_that_are_compiled_many_times_include_no_large_standard_header():
    """Each of those objects would parse it three times."""
    large = {"algorithm", "functional", "memory", "sstream", "string", "variant", "vector"}
    pending = [os.path.relpath(path, ROOT) for path in ROOT.glob("src/arch/*/*/kernel.cu")]
    names_in = {}
    while pending:
        if (source := pending.pop()) and source not in names_in:
            names_in[source] = included_names((ROOT / source).read_text())
            pending += [resolve(source, name) for name in names_in[source]]
    assert "src/ops/attention/problem.h" in names_in
    assert [source for source, names in names_in.items() if large.intersection(names)] == []
