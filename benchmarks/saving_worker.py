"""A rank of `python -m benchmarks.train_whole saving`: the ranks' pause for a checkpoint, and the whole save."""

import shutil
import sys
import time
from pathlib import Path
from threading import Thread

from looped_common.processes import exit_at_once
from pipeline.train.worker import import_deepspeed


def main(name: str, scratch: Path) -> int:
    import_deepspeed()
    from pipeline import LoopedLM
    from pipeline.study.lookup import load_config
    from pipeline.train.batches import BatchShape
    from pipeline.train.checkpoints import Saver
    from pipeline.train.engine import Engine, connect
    from pipeline.train.job import preflight

    changes = {"data.path": str(scratch / "data"), "run.dir": str(scratch / "saved"), "train.allow_repeats": True}
    job, ranks = preflight(load_config(name, changes), 1), connect(timeout_minutes=20)
    job.run.create({"id": name}, {})
    job.run.rewind(job.run.begin_attempt(1, ranks.device.type), 0)
    engine = Engine(LoopedLM(job.config.model), job.config, BatchShape.derive(job.config.train, 1), ranks)
    saver = Saver(job, engine, {}, job.vocabulary(None))

    began = time.perf_counter()
    saver.save(1, [], {})
    pause, stall = time.perf_counter() - began, 0.0
    (writer := Thread(target=saver.wait)).start()
    while writer.is_alive():  # the writer may hold Python's lock, and with it the thread that launches kernels
        before = time.perf_counter()
        time.sleep(0.001)
        stall = max(stall, time.perf_counter() - before)
    whole = time.perf_counter() - began
    print(f"{name}: a pause of {pause:.1f} s in a save of {whole:.1f} s; the longest later stall is {stall:.2f} s")
    shutil.rmtree(job.run.path)
    return 0


if __name__ == "__main__":
    exit_at_once(main(sys.argv[1], Path(sys.argv[2])))
