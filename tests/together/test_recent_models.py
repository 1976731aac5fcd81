"""This year's looped models in one study, from a kill on two ranks to their exports."""

from pathlib import Path

import pytest
import torch

from pipeline import TextGenerator, load_model
from pipeline.runtime.scores import read_scores
from tests.commands import looped
from tests.convert.samples import load
from tests.ideas import UNEVEN
from tests.shards import make_data
from tests.tiny import RECENT, random_ids
from tests.together.projects import EXAMPLES, study, write_study
from tests.together.trainers import Killed

ARMS = {name: {"model": RECENT[name]} for name in ("lanes", "experts", "dory")}
ARMS |= {name: {"model.variant": name} for name in ("depth_attention", "uneven")}


def test_each_trains_on_two_ranks_resumes_on_one_and_goes_through_every_stage(tmp_path, trainers):
    Path("uneven.py").write_text(UNEVEN)
    plugins, arms = ["uneven.py", str(EXAMPLES / "depth_attention.py")], [{"name": name} | ARMS[name] for name in ARMS]
    changes = {"model.layout": "1+2x2+1", "train.checkpoint_every": 2, "train.validate_sequences": 8}
    stages = {"evaluate": {"tasks": "none", "loops": "1-3", "sequences": 8}, "analyze": {"loops": 4, "sequences": 2}}
    make_data(tmp_path)
    trainers.kill_after = 3
    for arm in arms:
        write_study(tmp_path / "data", changes, plugins=plugins, arms=[arm], **stages)
        with pytest.raises(Killed):
            study("--nproc", 2)
    trainers.kill_after, trainers.steps = None, []
    write_study(tmp_path / "data", changes, plugins=plugins, arms=arms, **stages)
    finished = study("--nproc", 1)
    assert [steps for _, steps in trainers.steps] == [2] * len(arms)
    assert all(name in (finished.report / "all_scores.csv").read_text() for name in ARMS)

    for member in finished.members:
        run, ids = member.run, random_ids()
        scores = {score.loops: score for score in read_scores(run.evaluation) if score.task == "validation"}
        *_, last = run.metrics()
        assert scores[2].value == pytest.approx(last["val_loss/r2"], abs=1e-5)
        assert scores[3].depth == (7 if member.arm == "uneven" else 8)
        assert ("expert_load/loop2/3" in last) == (member.arm == "experts")
        assert (run.analysis / "analysis.json").is_file()
        assert (
            TextGenerator(run.path, trust_code=True).generate("w1 w2", max_new_tokens=3, ignore_eos=True).loops
            == [2] * 3
        )
        assert looped("export", run.path, member.arm, "--trust-code") == 0
        torch.testing.assert_close(
            load(member.arm, loops=3)(ids).logits, load_model(run.path, trust_code=True)(ids, 3).logits
        )
