"""The report's page, as one file that holds everything it shows."""

import base64
import re
import struct
from pathlib import Path

import jinja2

from looped_common.files import read_text
from looped_common.plots import DPI
from looped_common.yaml_files import read_yaml

_PIXELS_PER_INCH = 100  # on the page, so that all figures' text has one size


def page_template(out: Path) -> jinja2.Template:
    """`out` has the figures and tables."""
    here = Path(__file__).parent
    terms = read_yaml(here / "terms.yaml")

    def embedded(name: str) -> str:
        """The page holds every file that it shows or links to, as it is often sent alone."""
        kind = {".png": "image/png", ".pdf": "application/pdf", ".csv": "text/csv"}.get(Path(name).suffix, "text/plain")
        return f"data:{kind};base64,{base64.b64encode((out / name).read_bytes()).decode()}"

    def width(name: str) -> int:
        (pixels,) = struct.unpack_from(">I", (out / name).read_bytes(), 16)  # where a PNG's header has it
        return round(pixels * _PIXELS_PER_INCH / DPI)

    def terms_in(*texts: str) -> dict[str, str]:
        return {name: term["means"] for name, term in terms.items() if re.search(term["matches"], " ".join(texts))}

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(here),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    helpers = {"embedded": embedded, "width": width, "terms_in": terms_in, "read": lambda name: read_text(out / name)}
    return environment.get_template("page.html", globals={"terms": terms, **helpers})
