"""accelerate and DeepSpeed, set up the same way on a CPU and on GPUs."""

import os
import warnings
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from accelerate import Accelerator, PartialState
from accelerate.state import AcceleratorState
from accelerate.utils import DeepSpeedPlugin
from torch import Tensor, nn

from data_prep import IGNORE
from looped_common.errors import UserError
from pipeline.inference.batches import MicroBatch
from pipeline.model import LoopedLM
from pipeline.runtime.devices import Ranks, autocast, claim_device, resolve_precision
from pipeline.train import fused
from pipeline.train.batches import BatchShape
from pipeline.train.config import RunConfig
from pipeline.train.draws import Paths
from pipeline.train.freezing import count_trainable, hide_frozen
from pipeline.train.memory import BUCKET_ELEMENTS, GATHERED_AT_ONCE
from pipeline.train.objectives import Losses, measure
from pipeline.train.profiling import phase
from pipeline.train.sharding import ShardedOptimizer


def connect(timeout_minutes: float) -> Ranks:
    """Join the ranks that `accelerate launch` started."""
    on_gpu = claim_device().type == "cuda"
    if not on_gpu:  # keep DeepSpeed from spending a minute compiling an op that only inference uses
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    # DeepSpeed warns of any optimizer but its own. `looped doctor` tests ours.
    deepspeed.utils.logger.addFilter(lambda record: "untested optimizer" not in record.getMessage())
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated")  # in DeepSpeed's calls, not ours
    backend, timeout = "nccl" if on_gpu else "gloo", timedelta(minutes=timeout_minutes)
    deepspeed.init_distributed(backend, auto_mpi_discovery=False, timeout=timeout, verbose=False)
    # Left to itself on a CPU, accelerate tells every rank that it is rank 0 of 1.
    state = PartialState(cpu=not on_gpu)
    if (state.process_index, state.num_processes) != (int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])):
        raise RuntimeError(f"accelerate sees {state.num_processes} ranks of {os.environ['WORLD_SIZE']}")
    return Ranks.join()


def deepspeed_config(config: RunConfig, shape: BatchShape, parameters: int) -> dict[str, Any]:
    """DeepSpeed sees plain fp32. Its bf16 mode would round every parameter, and a gate of 1.003 would become 1."""
    stage = config.train.zero_stage
    bucket = min(BUCKET_ELEMENTS, parameters + parameters % 2)
    return {
        "train_batch_size": config.train.global_batch,
        "train_micro_batch_size_per_gpu": shape.micro_batch,
        "gradient_accumulation_steps": shape.accumulation,
        "gradient_clipping": config.optim.clip if stage else 0.0,  # at stage 0, ShardedOptimizer clips
        "communication_data_type": "fp32",
        "timers": {"throughput": {"enabled": False}},  # the timer waits for the GPU at every micro-batch
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": bucket,
            "allgather_bucket_size": bucket,
            "sub_group_size": 2 * parameters,  # one shard, as at the other stages
        },
    }


class _Runner(nn.Module):
    """Runs any function of the model inside DeepSpeed's hooks."""

    def __init__(self, model: LoopedLM) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(self.model, *arguments)


class Engine:
    def __init__(
        self, model: LoopedLM, config: RunConfig, shape: BatchShape, ranks: Ranks, teacher: LoopedLM | None = None
    ) -> None:
        self.model, self.shape, self.ranks, self._objective = model, shape, ranks, config.objective()
        self.precision = resolve_precision(config.train.precision, ranks.device)
        stage, parameters = config.train.zero_stage, count_trainable(model)
        self.deepspeed_config = deepspeed_config(config, shape, parameters)
        if config.train.compile and stage < 3:  # ZeRO-3's hooks cannot be compiled
            fused.compile_the_rest(model)
        runner = _Runner(model.to(ranks.device).train())
        self._teacher = None if teacher is None else teacher.to(ranks.device)
        if config.train.compile and teacher is not None:
            fused.compile_the_rest(teacher)
        for each in filter(None, (model, teacher)) if config.train.compile else ():
            if difference := fused.find_difference(each):
                raise UserError(f"train.compile: {difference}")
        self.optimizer = ShardedOptimizer(model, config)
        self.frozen = hide_frozen(model)

        AcceleratorState._reset_state()  # otherwise a second engine in this process would get the first one's config
        plugin = DeepSpeedPlugin(hf_ds_config=self.deepspeed_config, zero3_init_flag=False)
        self._accelerator = Accelerator(
            deepspeed_plugin=plugin, mixed_precision="no", gradient_accumulation_steps=shape.accumulation
        )
        self._engine, _ = self._accelerator.prepare(runner, self.optimizer)
        if not isinstance(self._engine, deepspeed.DeepSpeedEngine):
            raise RuntimeError("accelerate did not start DeepSpeed; launch with launch/accelerate.sh")
        if stage == 3:
            # These parameters are read outside their own module's forward, where ZeRO-3 would not gather them.
            for module in [model] if parameters <= GATHERED_AT_ONCE else [model.lm_head, *model.adapters]:
                for parameter in module.parameters():
                    deepspeed.zero.register_external_parameter(runner, parameter)
        self.optimizer.attach(self._engine)

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """`function(model, *arguments)` at the training precision. Under ZeRO-3 every rank must call it."""
        return self._engine(self._in_autocast, function, *arguments)

    def step(self, batches: Sequence[MicroBatch], paths: Paths, lr: float) -> tuple[Losses, Tensor | None]:
        """One update. Returns this rank's mean of each loss, and the gradient's norm unless it was not finite."""
        self.optimizer.lr = lr
        targets = self.sum(torch.stack([(batch.labels != IGNORE).sum() for batch in batches]).sum())
        targets = targets.clamp(min=1) / (self.ranks.size * len(batches))
        rows = []
        for count, batch in enumerate(batches, 1):
            with phase("forward"):
                losses = self.run(self._measure, batch, paths, targets)
            rows.append(torch.stack([loss.detach().float() for loss in losses.values()]))
            self._accelerator.sync_gradients = count == len(batches)
            with phase("backward and gradient exchange"):
                self._accelerator.backward(losses.get("objective", losses["loss"]))  # the last call clips and steps
        means = dict(zip(losses, torch.stack(rows).mean(0), strict=True))
        if self._engine.optimizer.overflow:
            return means, None
        self.optimizer.updates += 1
        return means, self._engine.get_global_grad_norm()

    def sum(self, values: Tensor) -> Tensor:
        """The sum over all ranks."""
        if self.ranks.size > 1:
            dist.all_reduce(values)
        return values

    def _measure(self, model: LoopedLM, batch: MicroBatch, paths: Paths, targets: Tensor) -> Losses:
        losses = measure(model, self._objective, batch, paths, targets, self._teacher)
        if not losses[key := "objective" if "objective" in losses else "loss"].requires_grad:
            # A step of few loops may reach nothing that trains. Its gradient is zero, and DeepSpeed must still see one.
            name, _ = next(model.named_parameters())
            losses[key] = losses[key] + 0 * model.get_parameter(name).sum()
        return losses

    def _in_autocast(self, model: LoopedLM, function: Callable[..., Any], *arguments: Any) -> Any:
        # Enter autocast inside the engine's forward, which switches off any autocast around it.
        with autocast(self.precision, self.ranks.device):
            return function(model, *arguments)
