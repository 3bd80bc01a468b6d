"""Patched models and trainers under DeepSpeed's ZeRO and FSDP2, on two local processes."""

import copy
import os

import accelerate
import peft
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from softfuse.integrations import transformers, trl
from tests.helpers.losses import relative_error
from tests.helpers.models import VOCAB_SIZE, Seen, build, tokens
from tests.helpers.ranks import Ranks
from tests.helpers.trainers import logs_of, make_trainer


@pytest.fixture(scope="module")
def pair():
    """Its own processes, since DeepSpeed changes PyTorch for good."""
    ranks = Ranks(2)
    yield ranks
    ranks.stop()


def join_as_local_rank():
    """What a launcher would set. The process group exists already, so the port is not used."""
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", OMP_NUM_THREADS="1")
    os.environ.update(DS_ACCELERATOR="cpu", CUDA_VISIBLE_DEVICES="")


def zero_config(stage):
    join_as_local_rank()
    return {
        "train_micro_batch_size_per_gpu": 2,
        "zero_allow_untested_optimizer": True,
        "gradient_clipping": 0,
        # Or weights as small as these would never be partitioned.
        "zero_optimization": {
            "stage": stage,
            "stage3_param_persistence_threshold": 0,
            "stage3_max_reuse_distance": 0,
            "reduce_bucket_size": 100_000,
            "allgather_bucket_size": 100_000,
        },
    }


def whole_weights(model):
    import deepspeed

    with deepspeed.zero.GatheredParameters([*model.parameters()]):
        return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def model_under_zero(stage, head):
    config = zero_config(stage)
    import deepspeed

    eager = build("gemma2", tie_word_embeddings=head == "tied")
    if head != "tied":
        eager.lm_head = torch.nn.Linear(64, VOCAB_SIZE)
    if head in ("lora", "dora"):
        adapter = {"use_dora": head == "dora", "init_lora_weights": False}
        eager = peft.get_peft_model(
            eager, peft.LoraConfig(target_modules=["q_proj", "lm_head"], **adapter)
        )
    ours, before = transformers.patch(copy.deepcopy(eager)), whole_weights(eager)
    optimisers = [
        torch.optim.SGD([p for p in m.parameters() if p.requires_grad], 0.1) for m in (ours, eager)
    ]
    engine, *_ = deepspeed.initialize(model=ours, optimizer=optimisers[0], config=config)
    for _ in range(3):
        ids = tokens(4)
        own = ids.chunk(2)[dist.get_rank()]
        with Seen() as seen:
            engine.backward(engine(own, labels=own).loss)
        assert seen.calls("linear_cross_entropy") == 1
        assert (*own.shape, VOCAB_SIZE) not in seen.shapes
        engine.step()
        eager(ids, labels=ids).loss.backward()
        optimisers[1].step()
        optimisers[1].zero_grad()
    assert relative_error(whole_weights(ours) - before, whole_weights(eager) - before) < 1e-3
    engine.eval()
    with torch.no_grad():
        assert relative_error(engine(ids, labels=ids).loss, eager(ids, labels=ids).loss) < 1e-4


@pytest.mark.parametrize(
    ("stage", "head"), [(2, "tied"), (2, "lora"), (3, "tied"), (3, "own"), (3, "lora"), (3, "dora")]
)
def test_a_model_under_zero(pair, stage, head):
    pair.run(model_under_zero, stage, head)


def trainer_under_zero(name, folder):
    # Accelerate knows no back end for DeepSpeed on a CPU.
    accelerate.PartialState._prepare_backend = lambda *_: (
        "gloo",
        accelerate.DistributedType.MULTI_CPU,
    )
    config = zero_config(3) | {"gradient_accumulation_steps": 2}
    outcomes = []
    for is_patched in False, True:
        trainer = make_trainer(
            name, folder, "qwen3", deepspeed=copy.deepcopy(config), use_cpu=False, max_grad_norm=0
        )
        before = whole_weights(trainer.model)
        with Seen() as seen:
            (trl.patch(trainer) if is_patched else trainer).train()
        assert trainer.model.lm_head.weight.numel() == 0
        assert (seen.calls("linear") > 0) == is_patched
        outcomes.append((logs_of(trainer), whole_weights(trainer.model) - before))
    unset_hf_deepspeed_config()
    assert outcomes[1][0] == pytest.approx(outcomes[0][0], rel=1e-3, abs=2e-5)
    assert relative_error(outcomes[1][1], outcomes[0][1]) < 1e-3


@pytest.mark.parametrize("name", ["SFT", "DPO", "GRPO", "Distillation"])
def test_a_trainer_under_zero_3(pair, tmp_path, name):
    pair.run(trainer_under_zero, name, tmp_path)


def trainer_under_fsdp(name, folder):
    """Accelerate shards nothing on a CPU, so this takes one step by hand."""
    join_as_local_rank()
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    outcomes = []
    for is_patched in False, True:
        trainer = make_trainer(name, folder, "qwen3")
        model = (trl.patch(trainer) if is_patched else trainer).model.train()
        batch = trainer._prepare_inputs(next(iter(trainer.get_train_dataloader())))
        for module in (*model.model.layers, model.lm_head, model):
            fully_shard(module, mesh=mesh)
        with Seen() as seen:
            loss = trainer.compute_loss(model, batch)
        loss.backward()
        assert (seen.calls("linear") > 0) == is_patched
        outcomes.append([loss, *(parameter.grad.full_tensor() for parameter in model.parameters())])
    assert max(map(relative_error, *outcomes)) < 1e-3


def test_trainers_under_fsdp(tmp_path):
    ranks = Ranks(2)
    try:
        for name in "DPO", "Distillation":
            ranks.run(trainer_under_fsdp, name, tmp_path)
    finally:
        ranks.stop()
