"""32 requests at once: a looped export in vLLM, beside its unrolled export there and `looped generate`'s decoder.

    python -m benchmarks.serve --vllm /path/to/python

docs/export.md describes the method.
"""

import argparse
import json
import os
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import torch

from benchmarks.scaled import scaled_qwen
from pipeline import load_model
from pipeline.convert.exporting import export_model
from pipeline.generate.casting import cast_for_decoding
from pipeline.generate.decoding import Decoding, GenerationSettings
from pipeline.generate.text import choose_device

# It answers each line of prompts with the time taken. vLLM's layers may repack their weights, so sizes are counted.
_WORKER = """
import json, os, sys, time
answers = os.fdopen(os.dup(1), "w", buffering=1)
os.dup2(2, 1)
from vllm import LLM, SamplingParams
folder, options, new_tokens = json.loads(sys.argv[1])
llm = LLM(folder, trust_remote_code=True, skip_tokenizer_init=True, enable_prefix_caching=False, **options)
def count(model):
    layers = [each for each in model.modules() if hasattr(each, "input_size") and hasattr(each, "output_size")]
    repacked = sum(each.input_size * each.output_size for each in layers if not each.weight.numel())
    return repacked + sum({each.data_ptr(): each.numel() for each in model.parameters()}.values())
sampling = SamplingParams(max_tokens=new_tokens, temperature=0, ignore_eos=True, detokenize=False)
for line in sys.stdin:
    start = time.perf_counter()
    found = llm.generate([{"prompt_token_ids": ids} for ids in json.loads(line)], sampling, use_tqdm=False)
    seconds, tokens = time.perf_counter() - start, [list(each.outputs[0].token_ids) for each in found]
    print(json.dumps({"seconds": seconds, "tokens": tokens, "weights": llm.apply_model(count)[0]}), file=answers)
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--vllm", default=os.environ.get("LOOPED_TEST_VLLM"), help="a Python that has vLLM")
    parser.add_argument("--shrink", type=int, choices=(1, 2, 4, 8), default=2, help="1 is full size")
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--compile", action="store_true", help="let vLLM compile, as it does by default")
    arguments, device = parser.parse_args(), choose_device(None)
    model = scaled_qwen(arguments.shrink)
    prompts = [torch.randint(model.config.vocab_size, (16 + row,)).tolist() for row in range(32)]
    options = {"enforce_eager": not arguments.compile, "gpu_memory_utilization": 0.3}
    options |= {"dtype": "float32" if device.type == "cpu" else "bfloat16"}
    environment = os.environ | {"VLLM_NO_USAGE_STATS": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0", "PYTHONPATH": ""}

    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        model.save(source := Path(scratch, "model"))
        workers = {}
        for name, unroll in {"vLLM, unrolled": model.layout.loops, "vLLM, looped": None}.items():
            export_model(source, folder := Path(scratch, f"export{unroll}"), unroll)
            command = [arguments.vllm, "-I", "-c", _WORKER, json.dumps([str(folder), options, arguments.new_tokens])]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            workers[name] = stack.enter_context(subprocess.Popen(command, env=environment, text=True, **pipes))
        ours = cast_for_decoding(load_model(source, device), "auto")

        def run(name: str) -> dict[str, Any]:
            if worker := workers.get(name):
                print(json.dumps(prompts), file=worker.stdin, flush=True)
                return json.loads(worker.stdout.readline())
            start, tokens = perf_counter(), [[] for _ in prompts]
            for step in Decoding(ours, prompts, GenerationSettings(max_new_tokens=arguments.new_tokens)):
                tokens[step.prompt].append(step.choice.token)
            weights = sum(each.numel() for each in model.parameters())
            return {"seconds": perf_counter() - start, "tokens": tokens, "weights": weights}

        names = [*workers, "`looped generate`"]
        _, *rounds = [{name: run(name) for name in names} for _ in range(1 + arguments.repeats)]  # the first warms up

    print("| | New tokens/s | Of the unrolled export's | Weights | Same tokens |\n|---|--:|--:|--:|---|")
    for name in names:
        rate = len(prompts) * arguments.new_tokens / median(each[name]["seconds"] for each in rounds)
        ratio = median(each[names[0]]["seconds"] / each[name]["seconds"] for each in rounds)
        last, peer = rounds[-1][name], rounds[-1][names[0]]
        same = f"{sum(a == b for a, b in zip(last['tokens'], peer['tokens'], strict=True))} of {len(prompts)}"
        print(f"| {name} | {rate:.0f} | {ratio:.2f}× | {last['weights'] / 1e6:.1f}M | {same} |")


if __name__ == "__main__":
    main()
