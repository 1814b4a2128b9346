"""Filling in the report's template."""

import math
from collections.abc import Mapping, Sequence

import jinja2

from planforge.backends.protocol import Layer
from planforge.precision.sensitivity.ladder import Ladder
from planforge.release import attention_fusion, findings, rebuilds, wording
from planforge.release.report import charts
from planforge.release.report.layers import is_fused, node_rows, telling_ladder
from planforge.release.report.serving_chart import throughput_against_p99
from planforge.routes.route import Route
from planforge.runtime.manifest import Manifest
from planforge.tuning.trials.results import Trial


def render(
    manifest: Manifest,
    trials: Sequence[Trial],
    ladders: Mapping[str, Ladder],
    layers: Mapping[str, Sequence[Layer]],
) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("planforge.release.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )

    default = findings.default_route(trials)

    def changes(route: Mapping[str, str]) -> str:
        own = route == manifest.route  # a replay has no default route to compare with
        return repr(Route(manifest.changes if own else findings.difference(default, route)))

    environment.filters |= {
        "number": lambda value: "-" if value is None else f"{value:.4g}",
        "percent": lambda value: "-" if value is None else f"{100 * value:.3g}%",
        "changes": changes,
        "gate_name": wording.gate_name,
        "plain_name": wording.plain_name,
        "rate": wording.rate,
        "served": wording.served,
        "inputs_from": wording.inputs_from,
        "log": math.log,
        "attention_fusion": attention_fusion.read,
    }
    environment.tests["fused"] = is_fused
    simulated, ladder = telling_ladder(manifest, ladders)
    serving, rival = manifest.serving, wording.serving_rival(manifest)
    return environment.get_template("page.html.jinja").render(
        manifest=manifest,
        trials=trials,
        default=default,
        not_refuted=wording.NOT_REFUTED,
        rebuild=rebuilds.rebuild_account(manifest),
        searched=rebuilds.was_searched(manifest),
        no_default=rebuilds.why_no_default(manifest),
        frame=charts,
        scatter=charts.latency_against_error(trials),
        progress=charts.progress(trials),
        serving=serving,
        rival=rival,
        serving_chart=serving and throughput_against_p99(serving, bool(rival)),
        worth=findings.knob_worth(trials),
        simulated=simulated,
        nodes=node_rows(manifest, ladder),
        layers=layers,
    )
