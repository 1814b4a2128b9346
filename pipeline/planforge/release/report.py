"""`report.html`: one file that works offline."""

from collections.abc import Sequence

import jinja2

from planforge.runtime.manifest import Manifest
from planforge.trials.results import Trial


def render(manifest: Manifest, trials: Sequence[Trial]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("planforge.release", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["number"] = lambda value: "-" if value is None else f"{value:.4g}"
    defaults = trials[0].route
    environment.filters["changes"] = lambda route: (
        " ".join(f"{k}={v}" for k, v in route.items() if defaults.get(k) != v) or "default"
    )
    return environment.get_template("report.html.jinja").render(manifest=manifest, trials=trials)
