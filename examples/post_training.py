"""DPO and then distillation in TRL, on small pretrained models, with and without softfuse.

The text is Python's own language reference. DPO prefers a passage's true continuation to the same
words in reverse, and then a larger model teaches the result.
"""

import argparse
import copy
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import datasets
import torch
import transformers
import trl
from measuring import ON_GPU, peak_mib

from softfuse.integrations.trl import patch


def passages(count: int, words: int) -> datasets.Dataset:
    text = " ".join(topics.values()).split()
    rows = [text[start : start + 2 * words] for start in range(0, 2 * words * count, 2 * words)]
    return datasets.Dataset.from_dict(
        {
            "prompt": [" ".join(row[:words]) + "\n" for row in rows],
            "chosen": [" ".join(row[words:]) for row in rows],
            "rejected": [" ".join(reversed(row[words:])) for row in rows],
        }
    )


def train(name: str, make_trainer: Callable[[], Any], is_patched: bool) -> Any:
    """Prints what the run took and logged, and returns its model."""

    def prepared() -> Any:
        trainer = make_trainer()
        trainer.remove_callback(transformers.PrinterCallback)
        return patch(trainer) if is_patched else trainer

    # Watching the memory slows a CPU, so that is a run of its own, without Adam's state.
    trainer = prepared()
    trainer.args.max_steps, trainer.args.optim = 1, "sgd"
    peak = peak_mib(trainer.train)
    trainer = prepared()
    start = time.perf_counter()
    trainer.train()
    seconds = (time.perf_counter() - start) / trainer.args.max_steps
    steps = [entry for entry in trainer.state.log_history if "loss" in entry]
    print(
        f"{name}, {'softfuse' if is_patched else 'TRL alone'}: {seconds:.2f} s a step, "
        f"{peak:.0f} MiB at the peak, losses",
        *(f"{entry['loss']:.4f}" for entry in steps),
    )
    return trainer.model


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-360M")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--batch", type=int, default=8 if ON_GPU else 2)
    parser.add_argument(
        "--words", type=int, default=256 if ON_GPU else 48, help="of each prompt and answer"
    )
    options = parser.parse_args(arguments)
    datasets.disable_progress_bars()

    load = partial(transformers.AutoModelForCausalLM.from_pretrained, dtype=torch.float32)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token = tokenizer.eos_token
    data = passages(options.steps * options.batch, options.words)
    model = load(options.model)

    with tempfile.TemporaryDirectory() as folder:
        settings: dict[str, Any] = {
            "output_dir": folder, "max_steps": options.steps, "learning_rate": 1e-6,
            "per_device_train_batch_size": options.batch, "gradient_accumulation_steps": 1,
            "bf16": ON_GPU, "use_cpu": not ON_GPU, "logging_steps": 1, "save_strategy": "no",
            "report_to": [], "disable_tqdm": True,
        }  # fmt: skip

        def dpo() -> Any:
            return trl.DPOTrainer(
                load(options.model), load(options.model), trl.DPOConfig(**settings),
                train_dataset=data, processing_class=tokenizer,
            )  # fmt: skip

        def distillation() -> Any:
            config = trl.DistillationConfig(
                **settings, beta=0.5, max_completion_length=options.words
            )
            return trl.DistillationTrainer(
                copy.deepcopy(model), teacher_model=load(options.teacher), args=config,
                train_dataset=data.select_columns("prompt"), processing_class=tokenizer,
            )  # fmt: skip

        for is_patched in False, True:
            model.load_state_dict(train("DPO", dpo, is_patched).state_dict())
        for is_patched in False, True:
            train("distillation", distillation, is_patched)


if __name__ == "__main__":
    main()
