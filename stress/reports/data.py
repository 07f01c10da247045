"""A run as JSON."""

import json
from dataclasses import asdict

from ftsafe.stress.runner.results import Run

FORMAT = 1


def render(run: Run) -> str:
    document = {
        "format": FORMAT,
        "versions": run.versions,
        "free_threaded": run.free_threaded,
        "gil": run.gil,
        "options": asdict(run.options),
        "selection": run.selection,
        "seconds": run.seconds,
        "counts": run.counts,
        "fixes": run.fixes,
        "scenarios": [
            {
                "name": result.scenario.name,
                "hazard": result.scenario.hazard,
                "shims": result.scenario.shims,
                "verdict": result.verdict,
                "fix": result.fix,
                **{
                    side: {key: value for key, value in asdict(outcome).items() if key != "loaded"}
                    for side, outcome in result.sides.items()
                },
            }
            for result in run.results
        ],
    }
    return json.dumps(document, indent=2) + "\n"
