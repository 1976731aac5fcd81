"""`train.trainable`: which parameters train. The rest are frozen, and every stage reads that from `requires_grad`."""

from collections.abc import Collection, Iterable, Sequence
from fnmatch import fnmatchcase

from torch import Tensor, nn

from looped_common.errors import UserError, suggest
from pipeline.model import LoopedLM


def freeze(model: LoopedLM, trainable: Sequence[str] | None) -> LoopedLM:
    """Freeze the parameters whose names match none of these shell patterns."""
    parameters = dict(model.named_parameters())
    for pattern in trainable or ():
        if not any(fnmatchcase(name, pattern) for name in parameters):
            raise UserError(f"train.trainable: {describe_no_match(pattern, parameters)}")
    for name, parameter in parameters.items():
        if trainable and not any(fnmatchcase(name, pattern) for pattern in trainable):
            parameter.requires_grad_(False)
    return model


def describe_no_match(pattern: str, names: Collection[str]) -> str:
    advice = suggest(pattern, sorted({name.partition(".")[0] + ".*" for name in names}))
    if pattern.startswith("lm_head") and "lm_head.weight" not in names:
        advice = "its head is tied to embed_tokens.weight, so name that"
    return f"'{pattern}' matches no parameter of this model; {advice}"


def trainable_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: each for name, each in model.named_parameters() if each.requires_grad}


def count_trainable(model: nn.Module) -> int:
    return sum(each.numel() for each in model.parameters() if each.requires_grad)


def hide_frozen(model: nn.Module) -> dict[str, Tensor]:
    """Turn the frozen parameters into buffers, and return them by name.

    DeepSpeed would broadcast them, and ZeRO-3 would shard them and gather them at every pass. It leaves buffers alone.
    """
    frozen = {each: (name, each.detach()) for name, each in model.named_parameters() if not each.requires_grad}
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter in frozen:
                delattr(module, name)
                module.register_buffer(name, frozen[parameter][1])
    return dict(frozen.values())


def as_patterns(names: Collection[str], among: Iterable[str]) -> list[str]:
    """`names` in brief: a module whose tensors are all in it is written as `module.*`."""
    others = {name[: at + 1] for name in among if name not in names for at, char in enumerate(name) if char == "."}

    def shortest(name: str) -> str:
        prefixes = (name[: at + 1] for at, char in enumerate(name) if char == ".")
        return next((f"{prefix}*" for prefix in prefixes if prefix not in others), name)

    return list(dict.fromkeys(map(shortest, names)))
