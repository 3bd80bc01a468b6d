"""The manual's Python runs, its C++ compiles, its signatures are true and its links lead there."""

import inspect
import os
import re
import subprocess
from functools import partial
from pathlib import Path

import pytest
import torch

import softfuse
from tests.helpers import inputs
from tests.helpers.paging import deepseek_cache, paged

ROOT = Path(__file__).parents[2]
PAGES = {
    str(path.relative_to(ROOT)): path.read_text()
    for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
}
# The snippets' sizes are a real model's.
SMALLER = {"128256": "300", "4096": "64", "32, 128": "32, 2", "8, 128": "8, 2"}
SIGNATURE = re.compile(r"^softfuse\.(\w+)\(([^()]*\*,[^()]*)\)", re.MULTILINE)


def snippets(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page], re.MULTILINE | re.DOTALL)


def pages_with(language):
    return [page for page in PAGES if snippets(page, language)]


def test_signatures():
    found = dict(SIGNATURE.findall("".join(PAGES.values())))
    assert {"attention", "linear_cross_entropy", "write_kv_cache"} <= found.keys()
    for name, parameters in found.items():
        written = inspect.signature(eval(f"(lambda {parameters}: None)")).parameters.values()
        real = inspect.signature(getattr(softfuse, name)).parameters.values()
        assert [*written] == [own.replace(annotation=own.empty) for own in real], name


def for_attention(_):
    q, k, v = inputs.dense(64, 64)
    return {"q": q, "k": k, "v": v, "length": 64, "document_start": torch.arange(64) // 20 * 20}


def for_heads(_, dtype=torch.float32):
    tokens = torch.randint(300, (2, 9))
    return {
        "hidden": torch.randn(2, 9, 64, dtype=dtype), "weight": torch.randn(300, 64),
        "teacher_hidden": torch.randn(2, 9, 24), "teacher_weight": torch.randn(300, 24),
        "embedding": torch.nn.Embedding(300, 64, dtype=dtype), "ids": tokens[..., None],
        "old_log_probs": -torch.rand(2, 8), "advantages": torch.randn(2, 8),
        **dict.fromkeys(["tokens", "all_tokens", "input_ids", "labels", "targets"], tokens),
    }  # fmt: skip


def for_ranks(request):
    given = {"group": request.getfixturevalue("one_rank"), "start": 0, "stop": 300}
    return for_attention(request) | for_heads(request) | given | {"all_tokens": torch.ones(1, 64)}


def for_caches(_):
    q, latents, _, table, offsets, lengths = paged([(1, 20)], dims=(576, 8))
    k_cache, v_cache = latents.new_zeros(2, *latents.shape).to(torch.float8_e4m3fn)
    k, v = torch.randn(2, 20, 1, 576, dtype=q.dtype)
    return {
        "q": q, "k": k, "v": v, "k_cache": k_cache, "v_cache": v_cache, "block_table": table,
        "cu_seqlens_q": offsets, "seqlens_k": lengths, "cache": deepseek_cache(latents)[0],
        "slots": (16 * table[0, :, None] + torch.arange(16)).flatten()[:20],
        "pages": len(latents), "page_size": 16, "kv_heads": 1,
    }  # fmt: skip


def for_transformers(request):
    from transformers import AutoModelForCausalLM

    from tests.helpers.models import build

    model, folder = build("llama"), request.getfixturevalue("tmp_path")
    model.save_pretrained(folder)
    given = {"model": model, "name": folder, "AutoModelForCausalLM": AutoModelForCausalLM}
    return for_heads(request) | given


def for_trl(request):
    pytest.importorskip("trl")
    from tests.helpers.trainers import make_trainer

    usual = make_trainer("GRPO", request.getfixturevalue("tmp_path"), max_steps=1, beta=0.0)
    trainer = partial(type(usual), args=usual.args, processing_class=usual.processing_class)
    given = {"model": usual.model, "reward": usual.reward_funcs, "prompts": usual.train_dataset}
    return given | {"GRPOTrainer": trainer}


# What each page's snippets take as given.
GIVEN = {
    "README.md": for_transformers,
    "docs/api.md": lambda _: {},
    "docs/distributed.md": for_ranks,
    "docs/fp8.md": for_caches,
    "docs/loss.md": partial(for_heads, dtype=torch.bfloat16),
    "docs/masks.md": for_attention,
    "docs/post-training.md": for_heads,
    "docs/transformers.md": for_transformers,
    "docs/trl.md": for_trl,
}


@pytest.mark.parametrize("device", ["cpu"])
@pytest.mark.parametrize("page", pages_with("python"))
def test_python_gives_finite_results(page, device, request):
    names = {"torch": torch, "softfuse": softfuse} | GIVEN[page](request)
    for code in snippets(page, "python"):
        if SIGNATURE.match(code):
            for name in re.findall(r"softfuse\.([\w.]+)", code):
                assert eval(f"softfuse.{name}") is not None
            continue
        for size, smaller in SMALLER.items():
            code = re.sub(rf"\b{size}\b", smaller, code)
        exec(code.replace('"cuda"', f'"{device}"'), names)
        assert all(names[name].isfinite().all() for name in ("out", "loss") if name in names)


CPP_GIVEN = """
#include <softfuse/softfuse.h>
using namespace softfuse;
Tensor lse, residual, grad_out, grad_q, grad_k, grad_v, grid, hidden, weight, targets, loss, saved;
Tensor one, grad_hidden, grad_weight, out;
AttentionInputs inputs;
Context context;
"""


def test_cpp_compiles():
    first, *others = snippets("docs/cpp.md", "cpp")
    source = CPP_GIVEN + "".join(f"void f{i}() {{\n{code}}}\n" for i, code in enumerate(others))
    source += (
        f"void f(void* q, void* k, void* v, void* out, void* scratch, void* stream) {{\n{first}}}"
    )
    command = [os.environ.get("CXX", "c++"), "-std=c++20", "-fsyntax-only", "-xc++", "-"]
    run = subprocess.run(
        [*command, "-I", ROOT / "include"], input=source, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr


def anchors(text):
    headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)(?:#([^)]*))?\)", PAGES[page]):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists(), target
        assert not anchor or anchor in anchors(path.read_text()), f"{target}#{anchor}"
