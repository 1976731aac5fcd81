"""The report's page, as one file that holds everything it shows."""

import base64
import re
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from looped_common.charts import Charts
from looped_common.files import read_text
from looped_common.plots import SHAPES
from looped_common.yaml_files import read_yaml


def page_template(out: Path) -> jinja2.Template:
    """`out` has the figures and tables."""
    here = Path(__file__).parent
    terms = read_yaml(here / "terms.yaml")

    def embedded(name: str) -> str:
        """The page holds every file that it shows or links to, as it is often sent alone."""
        kind = {".pdf": "application/pdf", ".csv": "text/csv"}.get(Path(name).suffix, "text/plain")
        return _address(kind, (out / name).read_bytes())

    def terms_in(*texts: str) -> dict[str, str]:
        return {name: term["means"] for name, term in terms.items() if re.search(term["matches"], " ".join(texts))}

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(here),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    helpers = {"embedded": embedded, "terms_in": terms_in, "live": _live, "vega": _vega}
    helpers["as_image"] = lambda svg: _address("image/svg+xml", svg.encode())
    helpers["source"] = lambda name: read_text(here / name)
    return environment.get_template("page.html", globals={"terms": terms, "shapes": SHAPES, **helpers})


def _address(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def _live(charts: Charts) -> dict[str, Any]:
    """What the page's script draws a figure from. Facts that have the same keys share one list of them."""
    keys: dict[tuple[str, ...], int] = {}
    facts = [[keys.setdefault(tuple(each), len(keys)), *each.values()] for each in charts.facts]
    return {"shared": charts.shared, "panels": charts.panels, "keys": list(keys), "facts": facts}


@cache
def _vega() -> str:
    import vl_convert

    return vl_convert.javascript_bundle("window.vegaEmbed = vegaEmbed;").replace("</script", r"<\/script")
