"""The memory that one rank needs at its peak, worked out from shapes. benchmarks/train_whole.py checks it."""

import math
from contextlib import suppress
from dataclasses import dataclass

import torch

from looped_common.errors import UserError
from looped_common.progress import format_bytes, warn
from pipeline.model import MAX_LOOPS, LoopedLM
from pipeline.model.block import hidden_matrices
from pipeline.model.cost import as_run, backward_work, count_parameters, skeleton
from pipeline.model.experts import expert_width
from pipeline.runtime.devices import Ranks, chunk_rows, usable_memory
from pipeline.train.batches import BatchShape
from pipeline.train.config import RunConfig
from pipeline.train.cost import varies_by_step
from pipeline.train.draws import Paths
from pipeline.train.freezing import count_trainable, trainable_parameters
from pipeline.train.fused import is_fusable
from pipeline.train.optimizers import assign_rules
from pipeline.train.teacher import has_teacher, open_teacher

BUCKET_ELEMENTS = 50_000_000
# Up to this size ZeRO-3 gathers the whole model once a pass, which can be compiled; beyond it, layer by layer.
GATHERED_AT_ONCE = 2_000_000_000
OVERESTIMATE = 1.1  # the most by which the estimate exceeds a GPU's peak, for the standard block
_STEPS_LOOKED_AT = 1_000_000
_FP32 = 4
_CPU_LIBRARIES = 600_000_000
_FRAGMENTATION = 0.075  # fragmentation on a GPU, as a share of the tensors
_SMALL_TENSORS = 100_000_000  # the allocator keeps tensors under 1 MB in blocks of their own
# Memory outside torch. 8 H100s are reported to hold 1.1 GB there, and 4.3 GB after their first all-to-all.
_LATE_KERNELS, _PROCESS_GROUP = 400_000_000, 1_100_000_000
_ALL_TO_ALL_PEER, _PEERS_ON_A_NODE = 460_000_000, 7


@dataclass(frozen=True)
class Memory:
    """In bytes."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    runtime: int  # on a GPU, what the allocator holds beyond its tensors; on a CPU, the libraries
    gathers: int = 0  # ZeRO-3's buffers, which are on streams of their own
    outside_torch: int = 0  # NCCL's buffers, and the kernels that load later

    @property
    def total(self) -> int:
        return sum(vars(self).values())


@dataclass(frozen=True)
class Fit:
    shape: BatchShape
    memory: Memory
    paths: Paths  # of the step that needs the most

    def describe_excess(self, capacity: float) -> str:
        return (
            f"train.micro_batch: {self.shape.micro_batch} sequences need about {format_bytes(self.memory.total)} at "
            f"{self.paths.loops} loops, the most that this run takes, and a device has {format_bytes(capacity)}; lower "
            "it or set it to auto, or set train.recompute to loop or block: none of them changes the experiment"
        )


def fit_batch(config: RunConfig, seq_len: int, steps: int, ranks: int, device: str, capacity: float) -> Fit:
    """The micro-batch that `train.micro_batch` asks for. With `auto`, the largest that fits, or else the smallest."""
    model, paths = config.skeleton(), heaviest_paths(config, steps)
    for shape in BatchShape.choices(config.train, ranks):
        memory = estimate_memory(model, config, shape, seq_len, paths, device)
        if config.train.micro_batch != "auto" or memory.total <= capacity:
            break
    return Fit(shape, memory, paths)


def choose_batch(config: RunConfig, seq_len: int, steps: int, ranks: Ranks) -> BatchShape:
    """Choose the shape on the ranks, for the smallest of their devices. Refuse a batch that cannot fit a GPU."""
    device = ranks.device.type
    if device != "cuda" and config.train.micro_batch != "auto":
        return BatchShape.derive(config.train, ranks.size)
    capacity = min(ranks.gather(usable_memory(ranks.device)))
    fit = fit_batch(config, seq_len, steps, ranks.size, device, capacity)
    if fit.memory.total > capacity and device == "cuda":
        problem = fit.describe_excess(capacity)
        if fit.memory.total > OVERESTIMATE * capacity and is_fusable(config.model):
            raise UserError(problem)
        if ranks.is_main:
            warn(problem)
    return fit.shape


def heaviest_paths(config: RunConfig, steps: int) -> Paths:
    """The step with the most loops. Draws are known in advance, so a rare deep one need not kill a run days in."""
    drawn = range(max(steps - _STEPS_LOOKED_AT, 0) + 1, steps + 1) if varies_by_step(config) else [steps]
    return max(config.paths(drawn, steps), key=lambda paths: paths.loops + len(paths.shortcut))


def optimizer_state_bytes(model: LoopedLM, config: RunConfig) -> int:
    rules = assign_rules(model, config.optim, config.codes)
    return _FP32 * sum(model.get_parameter(name).numel() * len(rule.optimizer.moments) for name, rule in rules.items())


def is_compiled(config: RunConfig, parameters: int, device: str) -> bool:
    """Whether training compiles a model with so many trainable `parameters`, given a working compiler."""
    wanted = device == "cuda" if config.train.compile is None else config.train.compile
    return wanted and (config.train.zero_stage < 3 or (is_fusable(config.model) and parameters <= GATHERED_AT_ONCE))


def estimate_memory(
    model: LoopedLM, config: RunConfig, shape: BatchShape, seq_len: int, paths: Paths, device: str
) -> Memory:
    whole, stage = _FP32 * count_trainable(model), config.train.zero_stage
    shard, bucket = whole // shape.ranks, min(_FP32 * BUCKET_ELEMENTS, whole)
    state = optimizer_state_bytes(model, config)
    parts = {
        # ZeRO steps a copy of this rank's shard. Frozen weights and a teacher are whole on every rank.
        "weights": _FP32 * (count_parameters(model) + _teacher_parameters(config)) + (shard if stage else 0),
        "gradients": whole if stage == 0 else bucket + (whole if stage == 1 else shard),
        # At stages 1 and 2 a rank's shard may be all AdamW's.
        "optimizer": {0: state, 3: state // shape.ranks}.get(stage, min(state, 2 * shard)),
        "activations": _activations(model, config, shape.micro_batch * seq_len, seq_len, paths, device),
    }
    if device == "cpu":
        return Memory(**parts, runtime=_CPU_LIBRARIES)
    return Memory(
        **parts,
        runtime=int(_FRAGMENTATION * sum(parts.values())) + _SMALL_TENSORS,
        gathers=_gathers(model) if stage == 3 else 0,
        outside_torch=_outside_torch(model, config, shape.ranks),
    )


def _teacher_parameters(config: RunConfig) -> int:
    """With room for the rounded copy that each pass makes."""
    return 3 * count_parameters(skeleton(open_teacher(config).config)) // 2 if has_teacher(config) else 0


def _gathers(model: LoopedLM) -> int:
    """ZeRO-3's buffers: flat ones that receive the ranks' shards, and two through which the gradients leave."""
    largest = max(BUCKET_ELEMENTS, *(parameter.numel() for parameter in trainable_parameters(model).values()))
    return _FP32 * (min(count_trainable(model), GATHERED_AT_ONCE) + 2 * largest)


def _outside_torch(model: LoopedLM, config: RunConfig, ranks: int) -> int:
    groups = 2 if ranks > 1 else 1  # DeepSpeed makes one beside torch's
    rules = assign_rules(model, config.optim, config.codes).values()
    exchanges_matrices = config.train.zero_stage > 0 and any(rule.optimizer.matrices_only for rule in rules)
    peers = min(ranks - 1, _PEERS_ON_A_NODE) if exchanges_matrices else 0
    return _LATE_KERNELS + groups * _PROCESS_GROUP + peers * _ALL_TO_ALL_PEER


def reserve(memory: Memory) -> None:
    """Give the GPU's allocator all that a step needs as one block, which every phase then shares.

    Otherwise the allocator takes a block for each large tensor, and the update's tensors do not fit the blocks of the
    passes. For Llama 4x5 that reserves 7 GB more than the tensors need.
    """
    torch.cuda.empty_cache()
    with suppress(torch.OutOfMemoryError):  # the run may still fit, and the user has been warned
        # A block serves only the stream that it was taken on.
        size = memory.total - memory.gathers - memory.outside_torch - _SMALL_TENSORS - torch.cuda.memory_reserved()
        torch.empty(max(size, 0), dtype=torch.uint8, device="cuda")
    torch.cuda.reset_peak_memory_stats()


def _activations(model: LoopedLM, config: RunConfig, tokens: int, seq_len: int, paths: Paths, device: str) -> int:
    """What the backward pass keeps, and the larger of the loss's and one block's working space."""
    widths, train, layout = model.config, config.train, model.layout
    size = 2 if train.precision == "bf16" or (train.precision == "auto" and device == "cuda") else _FP32
    compiled = is_compiled(config, count_trainable(model), device)
    is_fused = compiled and is_fusable(widths)
    queries, keys = (heads * widths.head_dim for heads in (widths.num_attention_heads, widths.num_key_value_heads))
    width, inner, state = widths.hidden_size, widths.intermediate_size, tokens * widths.hidden_size * _FP32
    matrices = sum(matrix.numel() for matrix in hidden_matrices(model.core[0]))

    if experts := widths.extensions.get("experts"):  # each pick also has a copy of the token, and of its output
        inner = experts["active"] * (expert_width(widths) + width)
    core = math.ceil((as_run(widths).executed_depth(paths.loops) - layout.executed_depth(0)) / paths.loops)

    # One execution of a block: the inputs of its products, of attention and of SwiGLU, and what its norms need.
    block = tokens * size * (2 * width + 2 * queries + 2 * keys + 3 * inner)
    if is_fused:
        block += tokens * size * (queries + keys)
        block += (
            2
            * state
            * (widths.time not in ("none", "loop_gate") or model.variant.trains_short_path or widths.branch_scale != 1)
        )
    else:
        block += (2 if is_fusable(widths) else 4) * state + size * (size < _FP32) * matrices
        block += tokens * (queries + keys) * (size if compiled else _FP32) * widths.qk_norm
        block += 0 if compiled else tokens * size * inner
        block += 2 * tokens * size * queries * (widths.variant == "dory")  # the output gate, and what it passes
    if size == _FP32 and device == "cuda":  # the kernel for fp32 takes no grouped heads
        block += 2 * tokens * size * (queries - keys)
    if config.data.mask_documents and not (compiled and device == "cuda"):  # attention keeps a dense mask
        block += tokens * seq_len * size

    passes = [min(loops, train.backprop_loops or loops) for loops in (paths.loops, len(paths.shortcut)) if loops]
    loops, read_outs = (
        sum(passes),
        sum(config.objective().read_outs(each) for each in (paths.loops, len(paths.shortcut)) if each),
    )
    prelude, coda = layout.prelude, layout.coda
    if train.trainable:  # the backward pass stops where nothing below it trains
        work = backward_work(widths, seq_len, trainable_parameters(model))
        loops -= len(passes) * min(next((at for at, macs in enumerate(work.loops) if macs), MAX_LOOPS), *passes)
        prelude, coda = prelude * bool(work.prelude), coda * bool(any(work.loops) or count_trainable(model.coda))
    outer = len(passes) * prelude + read_outs * coda
    adapters = state * ((model.initial is not None) + 2 * (widths.time == "loop_gate") + model.norms_each_loop)
    adapters += state * widths.history_window * (model.history is not None)
    streams = state * widths.extensions.get("lanes", 0)
    adapters += 2 * streams
    kept = {
        "none": (outer + loops * core) * block + loops * adapters,
        "loop": (outer + loops) * state + loops * streams,
        "block": (outer + loops * core) * state + loops * adapters,
    }[train.recompute]
    kept += is_fused * size * matrices * layout.physical_depth
    head = widths.vocab_size * width
    logits = min(chunk_rows(widths.vocab_size, torch.device(device)), tokens * read_outs) * widths.vocab_size
    in_loss = logits * (size if compiled or size == _FP32 else size + _FP32) + head * size * (size < _FP32)
    head_gradient = _FP32 * head * bool(count_trainable(model.lm_head))
    in_loss += len(passes) * head_gradient * (1 if model.head_matrix() is model.lm_head.weight else 3)
    in_loss += 4 * read_outs * state
    replayed = {"none": 0, "loop": core * block + adapters, "block": block}[train.recompute]
    return kept + max(in_loss, replayed + block + head_gradient * widths.tie_word_embeddings)
