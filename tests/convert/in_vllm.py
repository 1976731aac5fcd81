"""Run by the Python that has vLLM and nothing of Looped: serve each case, and store its log-probabilities."""

import json
import sys
from pathlib import Path

sys.modules.update(dict.fromkeys(["pipeline", "data_prep", "looped_common"]))

from vllm import LLM, SamplingParams  # noqa: E402
from vllm.distributed import cleanup_dist_env_and_memory  # noqa: E402

# So few tokens in a step that every longer prompt is cut into chunks.
OPTIONS = {"dtype": "float32", "enforce_eager": True, "max_num_batched_tokens": 48, "max_num_seqs": 4}


def serve(folder, prompts, options):
    llm = LLM(folder, trust_remote_code=True, enable_prefix_caching=True, **OPTIONS | options)
    found = []
    for prompt_logprobs in (0, None):  # only a request that asks for none may reuse a prefix
        sampling = SamplingParams(
            max_tokens=3, temperature=0, logprobs=0, prompt_logprobs=prompt_logprobs, ignore_eos=True
        )
        for request in llm.generate([{"prompt_token_ids": ids} for ids in prompts], sampling, use_tqdm=False):
            (new,) = request.outputs
            scored = [*(request.prompt_logprobs or [None])[1:], *new.logprobs]
            ids = [*request.prompt_token_ids, *new.token_ids]
            logprobs = [each[token].logprob for each, token in zip(scored, ids[-len(scored) :], strict=True)]
            found.append({"ids": ids, "logprobs": logprobs, "cached": request.num_cached_tokens})
    llm.llm_engine.engine_core.shutdown()
    return found


if __name__ == "__main__":
    path, results = Path(sys.argv[1]), []
    for case in json.loads(path.read_text()):
        try:
            results.append(serve(**case))
        except Exception as error:
            results.append(repr(error))
        cleanup_dist_env_and_memory()
    path.write_text(json.dumps(results))
