"""An objective: the last loop's loss, and a penalty on how far that loop moves the state.

looped check qwen/4x7 plugins=[examples/settle.py] train.objective=settle model.options.penalty=0.1
"""

from torch import Tensor

from pipeline.extend import OBJECTIVES, Batch, Objective


@OBJECTIVES.add("settle")
class Settle(Objective):
    def __call__(self, batch: Batch) -> dict[str, Tensor]:
        states = list(batch.states())
        last = states[-1]
        before = states[-2].hidden if len(states) > 1 else last.anchor
        loss, _ = batch.cross_entropy(batch.model.read_out(last))
        movement = batch.mean((last.hidden - before).square().sum(-1) / last.hidden.square().sum(-1))
        return {"loss": loss, "objective": loss + self.options.get("penalty", 0.1) * movement, "movement": movement}
