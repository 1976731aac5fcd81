"""Reading a transformers checkpoint from a folder or the Hub: only its JSON and safetensors, never its code."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from looped_common.errors import UserError
from looped_common.files import read_json


class Pretrained:
    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name, self.revision = name, revision
        self.is_local = Path(name).is_dir()
        if not self.is_local and (Path(name).exists() or name.startswith((".", "/", "~")) or name.count("/") > 1):
            raise UserError(f"{name}: no such folder; give a transformers checkpoint's folder or its name on the Hub")
        if self.is_local and revision is not None:
            raise UserError(f"--revision: applies to a Hub name, but {name} is a folder")
        path = self.file("config.json")
        if path is None and self.file("adapter_config.json"):
            raise UserError(
                f"{name}: holds only a PEFT adapter; save the result of its merge_and_unload(), and give that"
            )
        if path is None:
            raise UserError(f"{name}: has no config.json, so it is not a transformers checkpoint")
        self.settings = read_json(path)
        if not self.is_local:
            self.revision = path.parent.name  # the commit, so that all files come from the same one

    def file(self, name: str) -> Path | None:
        if self.is_local:
            return path if (path := Path(self.name, name)).is_file() else None
        from huggingface_hub import errors, hf_hub_download, is_offline_mode

        try:
            return Path(hf_hub_download(self.name, name, revision=self.revision))
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.GatedRepoError as error:
            raise UserError(f"{self.name}: is gated; accept its licence on the Hub and run `hf auth login`") from error
        except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError, errors.HFValidationError) as error:
            # A mirror's 404 does not say what is missing, so it comes as a failure to connect.
            status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
            if (is_offline_mode() or status == 404) and name != "config.json":
                return None
            reason = str(error).strip().splitlines()[0]
            raise UserError(f"{self.name}: not a folder, and the Hub did not give its {name} ({reason})") from error

    @cached_property
    def tensor_files(self) -> dict[str, Path]:
        """The file that holds each tensor."""
        single = self.file("model.safetensors")
        index = None if single else self.file("model.safetensors.index.json")
        if single is None and index is None:
            raise UserError(
                f"{self.name}: has no model.safetensors, and Looped never unpickles a .bin file; "
                "save it again with transformers' save_pretrained"
            )
        listed = read_json(index).get("weight_map") if index else {"": "model.safetensors"}
        if not (isinstance(listed, dict) and all(isinstance(name, str) for name in listed.values())):
            raise UserError(f"{index}: has no weight_map from tensors to files; download it again")
        files: dict[str, Path] = {}
        for name in sorted(set(listed.values())):
            path = self.file(name)
            if path is None:
                raise UserError(f"{self.name}: {name} is listed in model.safetensors.index.json, but is missing")
            with _opened(path) as file:
                files |= dict.fromkeys(file.keys(), path)
        return files

    def tensor(self, name: str) -> Tensor:
        """The named tensor, in fp32."""
        with _opened(self.tensor_files[name]) as file:
            tensor = file.get_tensor(name)
        if tensor.dtype not in (torch.float32, torch.bfloat16, torch.float16):
            raise UserError(f"{self.name}: {name} is stored as {tensor.dtype}; only fp32, bf16 and fp16 import")
        return tensor.float()


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt", backend="pread") as file:  # a mapped file would count as a second copy in memory
            yield file
    except SafetensorError as error:
        raise UserError(f"{path}: damaged ({error})") from error
