"""`looped data prepare` beside datatrove's DocumentTokenizer: whole commands, on the same two cores.

    python -m benchmarks.prepare_data --corpus FOLDER_OF_PARQUET

Prints a Markdown table. Both read the same files and tokenizer.json, and must count the same tokens. datatrove runs
without shuffling or metadata, in the fastest of three settings. Looped's time with GPT-2 is the median of three runs,
from starting Python to the manifest. Memory is the peak resident size of the largest process.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

CORES = 2
GPT2, SMOLLM2 = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"
EOS = "<|endoftext|>"
# Processes and documents a batch. The peer is timed with each, and then runs with its best.
PEER_SETTINGS = ((2, 10_000), (2, 250), (1, 1_000))

PEER = """
import sys
from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.readers import ParquetReader
from datatrove.pipeline.tokens import DocumentTokenizer

corpus, tokenizer, eos, out, processes, batch = sys.argv[1:]
steps = [
    ParquetReader(corpus, read_metadata=False),
    DocumentTokenizer(out, tokenizer, eos_token=eos, batch_size=int(batch), shuffle_documents=False),
]
LocalPipelineExecutor(steps, tasks=int(processes), logging_dir=f"{out}/logs", start_method="fork").run()
"""


class Run(NamedTuple):
    seconds: float
    peak_megabytes: float  # of the largest process
    tokens: int
    engine: str


def timed(command: list[object], log: Path, threads: int) -> tuple[float, float]:
    environment = os.environ | {"RAYON_NUM_THREADS": str(threads), "TOKENIZERS_PARALLELISM": str(threads > 1).lower()}
    with log.open("wb") as output:
        began = time.perf_counter()
        process = subprocess.Popen([str(word) for word in command], stdout=output, stderr=output, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - began
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"a run failed:\n{log.read_text()[-2000:]}")
    return seconds, usage.ru_maxrss / 1e3


def run_looped(corpus: Path, tokenizer: str, scratch: Path, repeats: int) -> Run:
    runs, out = [], scratch / "looped"
    for _ in range(repeats):
        options = ["--input", corpus, "--tokenizer", tokenizer, "--eos-token", EOS, "--out", out, "--workers", CORES]
        runs.append(timed([sys.executable, "-m", "pipeline", "data", "prepare", *options], scratch / "log", 1))
        manifest = json.loads((out / "manifest.json").read_text())
        shutil.rmtree(out)
    tokens = manifest["train"]["tokens"] + manifest["val"]["tokens"]
    seconds, peaks = zip(*runs, strict=True)
    return Run(statistics.median(seconds), max(peaks), tokens, manifest["encoder"]["name"])


def run_peer(corpus: Path, tokenizer: str, scratch: Path, processes: int, batch: int) -> Run:
    out = scratch / "datatrove"
    command = [sys.executable, "-c", PEER, corpus, tokenizer, EOS, out, processes, batch]
    seconds, peak = timed(command, scratch / "log", CORES // processes)
    tokens = sum(path.stat().st_size for path in out.glob("*.ds")) // 2
    shutil.rmtree(out)
    return Run(seconds, peak, tokens, f"{processes} process(es), batches of {batch:,}")


def copy_corpus(files: list[Path], folder: Path, times: int) -> Path:
    folder.mkdir()
    for number, file in enumerate(files * times):
        shutil.copyfile(file, folder / f"{number:05}.parquet")
    return folder


def download(name: str) -> str:
    """In another process, because a child's peak memory starts from its parent's."""
    code = "import sys, huggingface_hub as hub; print(hub.hf_hub_download(sys.argv[1], 'tokenizer.json'))"
    return subprocess.run(
        [sys.executable, "-c", code, name], check=True, stdout=subprocess.PIPE, text=True
    ).stdout.strip()


def print_row(label: str, ours: Run, peer: Run) -> None:
    if ours.tokens != peer.tokens:
        sys.exit(f"{label}: Looped made {ours.tokens:,} tokens and datatrove {peer.tokens:,}, so times do not compare")
    times = f"{ours.seconds:.1f} s | {peer.seconds:.1f} s | **{peer.seconds / ours.seconds:.1f}×**"
    memory = f"{ours.peak_megabytes:,.0f} MB | {peer.peak_megabytes:,.0f} MB"
    print(f"| {label} | {ours.engine} | {ours.tokens / 1e6:.1f}M | {times} | {memory} |", flush=True)


def write_long_document(files: list[Path], path: Path) -> Path:
    """20 MB of the corpus as one document. In another process, for the same reason."""
    code = (
        "import sys, pyarrow as pa, pyarrow.parquet as pq\n"
        "text = ' '.join(pq.read_table(sys.argv[2:], columns=['text'])['text'].drop_null().to_pylist()).encode()\n"
        "text = (text * (20_000_000 // len(text) + 1))[:20_000_000].decode(errors='ignore')\n"
        "pq.write_table(pa.table({'text': [text]}), sys.argv[1])"
    )
    subprocess.run([sys.executable, "-c", code, path, *files], check=True)
    return path


def print_memory(label: str, once: Run, many: Run, long: Run) -> None:
    peaks = [f"{run.peak_megabytes:,.0f} MB" for run in (once, many, long)]
    print(f"| {label} | {peaks[0]} | {peaks[1]} | {many.peak_megabytes / once.peak_megabytes:.2f}× | {peaks[2]} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    default = os.environ.get("LOOPED_TEST_DATA") and Path(os.environ["LOOPED_TEST_DATA"], "corpus")
    parser.add_argument("--corpus", type=Path, default=default, help="default: $LOOPED_TEST_DATA/corpus")
    parser.add_argument("--repeat", type=int, default=10, help="copies of the corpus in the large run")
    parser.add_argument("--memory", action="store_true", help="also measure memory on the fallback and a long document")
    arguments = parser.parse_args()
    files = sorted(arguments.corpus.glob("*.parquet")) if arguments.corpus else []
    if len(files) < CORES:
        parser.error(f"--corpus needs at least {CORES} Parquet files, as datatrove gives each process whole files")
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    gpt2, smollm2 = download(GPT2), download(SMOLLM2)

    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        once, many = copy_corpus(files, scratch / "once", 1), copy_corpus(files, scratch / "many", arguments.repeat)
        print("| Tokenizer, corpus | Encoder | Tokens | Looped | datatrove | Speed-up | Looped peak | datatrove peak |")
        print("|---|---|--:|--:|--:|--:|--:|--:|")
        trials = {settings: run_peer(once, gpt2, scratch, *settings) for settings in PEER_SETTINGS}
        best = min(trials, key=lambda settings: trials[settings].seconds)
        print_row("GPT-2, once", small := run_looped(once, gpt2, scratch, 3), trials[best])
        repeated = f"repeated {arguments.repeat} times"
        large = run_looped(many, gpt2, scratch, 3)
        print_row(f"GPT-2, {repeated}", large, run_peer(many, gpt2, scratch, *best))
        fallback = run_looped(once, smollm2, scratch, 1)
        print_row("SmolLM2, once", fallback, run_peer(once, smollm2, scratch, *best))
        print(f"\ndatatrove ran with its fastest setting: {trials[best].engine}.")
        growth = large.peak_megabytes / small.peak_megabytes
        print(f"With the corpus {repeated}, Looped's peak memory is {growth:.2f}× what it is for one copy.")
        if arguments.memory:
            long = write_long_document(files, scratch / "long.parquet")
            print(f"\n| Looped's peak | Once | {repeated.capitalize()} | Growth | One 20 MB document |")
            print("|---|--:|--:|--:|--:|")
            print_memory("GPT-2", small, large, run_looped(long, gpt2, scratch, 1))
            print_memory("SmolLM2", fallback, *(run_looped(corpus, smollm2, scratch, 1) for corpus in (many, long)))


if __name__ == "__main__":
    main()
