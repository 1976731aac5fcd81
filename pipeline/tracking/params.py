"""A recipe as searchable parameters."""

import re
from typing import Any

_SHORT_NAMES = {
    "family": "model.family",
    "layout": "model.layout",
    "variant": "model.variant",
    "optimizer": "optim.name",
    "seed": "train.seed",
}


def searchable(recipe: dict[str, Any]) -> dict[str, Any]:
    """The recipe's dotted keys, and before them the short ones that tell arms apart."""
    short = {name: recipe[key] for name, key in _SHORT_NAMES.items() if key in recipe}
    # pipeline.model reads layouts too, but cannot be imported without torch.
    if layout := re.fullmatch(r"(\d+)\+(\d+)x(\d+)\+(\d+)", recipe.get("model.layout", "")):
        p, s, loops, c = map(int, layout.groups())
        short |= {"p": p, "s": s, "K": loops, "c": c, "physical_depth": p + s + c, "executed_depth": p + s * loops + c}
    schemes = {part: recipe.get(f"model.{part}", "none") for part in ("initial", "history", "time")}
    if "model.time" in recipe:
        used = [f"{part}:{scheme}" for part, scheme in schemes.items() if scheme != "none"]
        short["conditioning"] = "+".join(used) or "none"
    return short | recipe
