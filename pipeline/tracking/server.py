"""`python -m pipeline.tracking.server PORT ARTIFACTS`: MLflow's server on MLFLOW_TRACKING_URI, in one process.

`mlflow server` would add a second process that outlives a kill, and has no switch for its assistant, which runs shell
commands for whoever reaches the port: on a login node, every user.
"""

import os
import sys
from typing import Any

from looped_common.processes import die_with_parent
from pipeline.tracking.ui import HOST

# What the page asks on loading. Answering "there is none" keeps errors out of the browser's console.
_EMPTY_ANSWERS: dict[str, dict[str, Any]] = {
    "/ajax-api/3.0/mlflow/assistant/config": {"providers": {}, "projects": {}},
    "/ajax-api/3.0/mlflow/assistant/providers": {"providers": [], "resolved": None, "gateway_vendor_options": {}},
    "/ajax-api/2.0/mlflow/users/current": {},
}


def main(port: int, artifacts: str) -> None:
    die_with_parent()
    os.environ |= {
        # As `mlflow server` tells its workers.
        "_MLFLOW_SERVER_FILE_STORE": os.environ["MLFLOW_TRACKING_URI"],
        "_MLFLOW_SERVER_ARTIFACT_ROOT": artifacts,
        "_MLFLOW_SGI_NAME": "uvicorn",
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "MLFLOW_ENABLE_AI_GATEWAY": "false",
        "MLFLOW_MODEL_CATALOG_URI": "",  # or it fetches price lists
    }
    import uvicorn
    from mlflow.server.fastapi_app import app
    from starlette.responses import JSONResponse

    async def without_assistant(scope: Any, receive: Any, send: Any) -> None:
        path, handler = scope.get("path", ""), app
        if path in _EMPTY_ANSWERS and scope.get("method") == "GET":
            handler = JSONResponse(_EMPTY_ANSWERS[path])
        elif "/mlflow/assistant" in path:
            handler = JSONResponse({"detail": "`looped ui` turns the assistant off"}, status_code=403)
        await handler(scope, receive, send)

    uvicorn.run(without_assistant, host=HOST, port=port, log_level="warning", timeout_graceful_shutdown=2)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
