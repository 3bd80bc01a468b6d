"""TRL's trainers on tiny models, with a tokenizer and data of their own."""

import datasets
import torch
import torch.distributed as dist
import trl
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.helpers.models import VOCAB_SIZE, build


def _tokenizer():
    words = ["<pad>", "<s>", "</s>", *(f"w{index}" for index in range(3, VOCAB_SIZE))]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<pad>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", bos_token="<s>", eos_token="</s>",
        model_input_names=["input_ids", "attention_mask"],
    )  # fmt: skip


def _texts(count=12):
    lengths = torch.randint(2, 9, (count,)).tolist()
    return [
        "".join(f" w{i}" for i in torch.randint(3, VOCAB_SIZE, (n,)).tolist()) + " "
        for n in lengths
    ]


def _reward(completion_ids, **_):
    return [sum(ids) % 7 / 7 for ids in completion_ids]


_SAMPLING = {"max_completion_length": 6, "temperature": 0.8}
_COLUMNS = {"SFT": ["completion"], "DPO": ["chosen", "rejected"], "KTO": ["completion"]}


def _save_models(folder, kind):
    """Once, since a model that is built after a ZeRO-3 trainer is partitioned."""
    is_saved = (folder / "teacher").exists()
    if dist.is_initialized():
        dist.barrier()
    for name, width in () if is_saved else (("model", 64), ("teacher", 48)):
        build(kind, eos_token_id=2, hidden_size=width).save_pretrained(folder / name)
    if dist.is_initialized():
        dist.barrier()


def make_trainer(name, folder, kind="llama", peft_config=None, **changes):
    """The same arguments give the same trainer. Models are loaded from `folder`, as users' are."""
    _save_models(folder, kind)
    torch.manual_seed(0)
    data = {column: _texts() for column in ("prompt", *_COLUMNS.get(name, []))}
    if name == "KTO":
        data["label"] = [index % 2 == 0 for index in range(12)]
    more = {"peft_config": peft_config} if peft_config else {}
    options = {
        "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 3,
        "learning_rate": 0.02, "optim": "sgd", "logging_steps": 1, "save_strategy": "no",
        "use_cpu": True, "bf16": False, "report_to": [], "disable_tqdm": True,
        "gradient_checkpointing": False, "model_init_kwargs": {"attn_implementation": "eager"},
    }  # fmt: skip
    if name in ("GRPO", "RLOO"):
        options |= _SAMPLING | {"num_generations": 2, "beta": 0.1}
        more["reward_funcs"] = _reward
    if name == "Distillation":
        options |= _SAMPLING | {"teacher_model_init_kwargs": {"attn_implementation": "eager"}}
        more["teacher_model"] = str(folder / "teacher")
    config = getattr(trl, f"{name}Config")(str(folder), **options | changes)
    return getattr(trl, f"{name}Trainer")(
        str(folder / "model"), args=config, processing_class=_tokenizer(),
        train_dataset=datasets.Dataset.from_dict(data), **more,
    )  # fmt: skip


def logs_of(trainer):
    """Every step's metrics, but for those about time."""
    steps = [entry for entry in trainer.state.log_history if "loss" in entry]
    return {
        (step, name): value
        for step, entry in enumerate(steps)
        for name, value in entry.items()
        if isinstance(value, float) and not any(word in name for word in ("time", "second", "mfu"))
    }
