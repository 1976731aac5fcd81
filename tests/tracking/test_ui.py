import socket
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import requests

from looped_common.errors import UserError
from looped_common.lock import WriterLock
from pipeline.runtime.devices import free_port
from pipeline.tracking import serve_ui
from pipeline.tracking.store import find_store
from tests.browser import open_tab
from tests.tracking.folders import evaluate_run, finished_run, write_study
from tests.tracking.screenshot import compare, looped_ui
from tests.tracking.server import answers, process_group, wait_for


def test_the_ui_says_why_it_cannot_start(runs):
    with pytest.raises(UserError, match="nowhere: holds no runs"):
        serve_ui(Path("nowhere"))
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(UserError, match="another with --port"):
        serve_ui(runs, taken.getsockname()[1])
    for host, message in ((socket.gethostname(), "another `looped ui`"), ("login2", "`looped ui` on login2")):
        with WriterLock(find_store(runs).ui_lock(host)), pytest.raises(UserError, match=message):
            serve_ui(runs)


def test_the_ui_admits_only_its_owner(runs, data, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    finished_run(runs / "arm", data)
    port, log = free_port(), tmp_path / "ui.log"
    command = [sys.executable, "-m", "pipeline", "ui", f"--port={port}"]
    with log.open("w") as output, process_group(command, stdout=output, stderr=subprocess.STDOUT) as ui:
        wait_for(lambda: "token=" in log.read_text() or ui.poll() is not None)
        address = next(word for word in log.read_text().split() if "token=" in word)
        home, token = address.split("?token=")
        search = f"{home}api/2.0/mlflow/experiments/search?max_results=9"
        delete = {"url": f"{home}api/2.0/mlflow/experiments/delete", "json": {"experiment_id": "1"}}

        strangers = [requests.get(url) for url in (home, search, f"{home}health", f"{home}?token=é{token[1:]}")]
        strangers += [requests.post(**delete), requests.get(search, cookies={f"looped-ui-{port}": ""})]
        assert {answer.status_code for answer in strangers} == {403}

        for tunnel in ({}, {"Host": "localhost:8123"}):  # ssh -L may give it any port
            welcome = requests.get(address, headers=tunnel, allow_redirects=False)
            cookie, *flags = welcome.headers["set-cookie"].split("; ")
            assert "HttpOnly" in flags
            assert "looped" in requests.get(search, headers=tunnel | {"Cookie": cookie}).text
        from_another_page = tunnel | {"Cookie": cookie, "Origin": "http://localhost:9000"}
        assert requests.post(**delete, headers=from_another_page).status_code == 403
        assert requests.get(search, headers={"Authorization": f"Bearer {token}"}).ok

        shown = [Path(f"/proc/{ui.pid}/cmdline"), *(path for path in tmp_path.rglob("*") if path.is_file())]
        assert [path for path in shown if token.encode() in path.read_bytes()] == [log]
        assert log.stat().st_mode & 0o077 == 0


@pytest.mark.slow
def test_compare_overlays_two_arms_by_depth(runs, store, data):
    base, gated = finished_run(runs / "base", data), finished_run(runs / "gated", data, **{"model.time": "loop_gate"})
    evaluate_run(base, {1: 0.25, 4: 0.5, 8: 0.125})
    evaluate_run(gated, {1: 0.25, 4: 0.625, 8: 0.75})
    study = write_study(runs, "demo", {"base": base, "gated": gated})

    with looped_ui(runs) as (ui, address):
        finished_run(runs / "late", data)
        server = urlsplit(address)
        with open_tab(address) as tab:
            tab.page.get_by_text("2 matching runs").wait_for(timeout=180_000)
            assert not tab.page.locator('[data-component-id="mlflow.assistant.chat_panel.close"]').count()
            compare(tab.page, study, "eval/overall")
            curves = "document.querySelector('.js-plotly-plot').data.map(curve => [curve.name, curve.x, curve.y])"
            tab.page.wait_for_function(f"new Set({curves}.filter(c => c[1].length).map(c => c[0])).size == 2")
            assert {name: (x, y) for name, x, y in tab.page.evaluate(curves)} == {
                "base, seed 42": ([4, 10, 18], [0.25, 0.5, 0.125]),
                "gated, seed 42": ([4, 10, 18], [0.25, 0.625, 0.75]),
            }
            assistant = f"http://{server.netloc}/ajax-api/3.0/mlflow/assistant/sessions/none/stream"
            assert "turns the assistant off" in tab.page.request.get(assistant).text()
        # Chromium's notice that a layout took two frames is no fault.
        assert [error for error in tab.errors if "ResizeObserver" not in error] == []
        assert {urlsplit(url).hostname for url in tab.requests if url.startswith("http")} == {"127.0.0.1"}
        wait_for(lambda: store.runs("attributes.run_name = 'late' and attributes.status = 'FINISHED'"))
    assert (ui.returncode, answers(server.port)) == (0, False)
