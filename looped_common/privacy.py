"""Taking paths, hosts and user names out of what is made to be shared: reports, pictures and model cards."""

import getpass
import re
import socket
from collections.abc import Iterable
from contextlib import suppress
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import urlsplit

_URL = r"\b[a-z][a-z0-9+]*://[^\s'\"]*[^\s'\":;,.)]"
# All but the last name of a path that does not start in the working directory. A folder's name may hold spaces.
_FOLDERS = r"(?<![\w.)/])(?:~\w*|\.\.)?/(?:[^/\n:;]*[^/\s:;]/)*(?=\S)"
_LOOPEDS_OWN_NAMES = re.compile(r"model|checkpoints|step-\d+|analysis(-\w+)?")


def user_name() -> str:
    with suppress(KeyError, OSError):  # a container's user may have no name
        return getpass.getuser()
    return "unknown"


def is_location(text: str) -> bool:
    """Whether `text` is a URL, or a path that does not start in the working directory."""
    return text.startswith(("/", "~", "../")) or bool(re.match(_URL, text))


def last_name(location: str) -> str:
    """The end of a path or URL, with as many names as say what it is: `qwen-4x7/model`, not only `model`."""
    path, names = PurePosixPath(urlsplit(location).path if re.match(_URL, location) else location), list[str]()
    for part in (path, *path.parents):
        names.insert(0, part.name)
        if not _LOOPEDS_OWN_NAMES.fullmatch(part.name):
            break
    return _without_names("/".join(filter(None, names)))


def without_locations(value: Any) -> Any:
    """A setting with each path or URL in it cut to its last name. One slash, as in a name on the Hub, may stay."""
    if isinstance(value, dict):
        return {without_locations(key): without_locations(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(without_locations, value))
    return last_name(value) if isinstance(value, str) and (is_location(value) or value.count("/") > 1) else value


def anonymous(message: str, hosts: Iterable[str] = ()) -> str:
    """An error message that is safe to share. `hosts` are the hosts that it may name, besides this one."""
    message = re.sub(r"\b(\w*(?:Error|Exception))\(.*", r"\1", message, flags=re.DOTALL)  # a repr may quote anything
    message = re.sub(_URL, lambda url: last_name(url[0]), message)
    message = re.sub(r"(process \d+) on [^\s;]+", r"\1", re.sub(_FOLDERS, "", message))
    return _without_names(re.sub(r"\b\d{1,3}(\.\d{1,3}){3}\b", "HOST", message), hosts)


def _without_names(text: str, hosts: Iterable[str] = ()) -> str:
    for name, stand_in in {**dict.fromkeys((*hosts, socket.gethostname()), "HOST"), user_name(): "USER"}.items():
        text = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", stand_in, text)
    return text
