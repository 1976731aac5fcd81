import sys

import pytest


@pytest.fixture(autouse=True, scope="module")
def modules_cache(tmp_path_factory):
    """Keeps the code that transformers copies out of the user's cache."""
    path = tmp_path_factory.mktemp("modules")
    with pytest.MonkeyPatch.context() as patch:
        for module in ("utils", "dynamic_module_utils"):
            patch.setattr(f"transformers.{module}.HF_MODULES_CACHE", str(path))
        patch.setenv("HF_MODULES_CACHE", str(path))
        patch.syspath_prepend(path)
        forget_modules()
        yield path
        forget_modules()


def forget_modules():
    for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
        del sys.modules[name]
