"""The tables of GPU kernels, as src/arch/cuda/attention/variants.h describes them."""

import ast
import re
from pathlib import Path

ARCHITECTURES = Path(__file__).parents[2] / "src/arch"
SCORES = ("plain", "masked", "modified", "masked_modified", "biased", "general")


def rows(architecture, family):
    """Each row as nested lists. A name is a string without its scope, such as "kTensor"."""
    text = (ARCHITECTURES / architecture / family / "variants.h").read_text()
    found = re.findall(r"^ +Variant(\{.*\}),$", text, re.MULTILINE)
    assert 0 < len(found) == len(re.findall(r"^ +Variant\{", text, re.MULTILINE))
    quoted = (re.sub(r"(?:\w+::)*\b([A-Za-z]\w*)", r'"\1"', row) for row in found)
    return [ast.literal_eval(row.replace("{", "[").replace("}", "]")) for row in quoted]


def is_tf32(shape):
    """Of a fused sm90 forward kernel: floats need no staged columns."""
    return shape[7] == 0


def serves(budgets, scores):
    """A row without a general kernel leaves the kinds of scores that it lacks to a later row."""
    return budgets[SCORES.index(scores)] != "kNone" or budgets[-1] != "kNone"


def fused_head_dims(source, scores="plain"):
    """Of the fused sm90 forward kernels for 16-bit queries."""
    return tuple(
        tuple(shape[:2])
        for of, shape, budgets in rows("sm90", "attention")
        if of == source and not is_tf32(shape) and serves(budgets, scores)
    )
