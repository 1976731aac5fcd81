"""Run as a script: load exports where Looped cannot be imported, and store what they compute."""

import sys
from pathlib import Path

sys.modules.update(dict.fromkeys(["pipeline", "data_prep", "looped_common"]))
sys.path.insert(0, "first")  # another version of transformers may be there

import torch  # noqa: E402
import transformers  # noqa: E402
from safetensors.torch import save_file  # noqa: E402
from transformers import AutoModelForCausalLM, AutoTokenizer  # noqa: E402

text, *folders = sys.argv[1:]
for folder in map(Path, folders):
    is_stock = folder.name == "stock"
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=not is_stock)
    model = AutoModelForCausalLM.from_pretrained(
        folder, trust_remote_code=not is_stock, **{} if is_stock else {"loops": 6}
    )
    inputs = tokenizer(text, return_tensors="pt")
    with torch.no_grad():
        results = {"logits": model(**inputs).logits, "generated": model.generate(**inputs, max_new_tokens=5)}
    save_file(results, folder / "results.safetensors")
    (folder / "version").write_text(transformers.__version__)
