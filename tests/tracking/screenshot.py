"""Compare a study's arms in MLflow's UI as a user does. It also takes the picture for the docs:

python -m tests.tracking.screenshot runs/studies/small eval/validation_loss docs/images/mlflow.png
"""

import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from pipeline.runtime.devices import free_port
from pipeline.runtime.study_folder import StudyFolder
from tests.browser import open_tab


@contextmanager
def looped_ui(folder):
    """Yields the process and the address that it printed."""
    command = [sys.executable, "-m", "pipeline", "ui", str(folder), f"--port={free_port()}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as ui:
        try:
            yield ui, ui.stdout.readline().split()[-1]
        finally:
            ui.terminate()


def compare(page, study, metric):
    """From the list of runs to the arms' overlaid curves."""
    page.set_default_timeout(180_000)
    for member in study.members:
        link = page.get_by_role("link", name=f"{member.arm}, seed {member.seed}", exact=True)
        page.get_by_role("row").filter(has=link).get_by_role("checkbox").check()
    page.get_by_role("button", name="Compare", exact=True).click()
    page.get_by_role("link", name=metric, exact=True).click()
    page.locator(".scatterlayer .trace").first.wait_for(state="attached")


if __name__ == "__main__":
    folder, metric, picture = sys.argv[1:]
    with looped_ui(folder) as (_, address), open_tab(address, width=1400, height=860) as tab:
        compare(tab.page, StudyFolder.open(Path(folder)), metric)
        tab.page.wait_for_timeout(3000)
        tab.page.screenshot(path=picture)
        print("Errors:", tab.errors)
