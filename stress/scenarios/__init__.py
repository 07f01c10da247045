"""One scenario per hazard, as `<library>/<hazard>.py`. `ftsafe.stress.trial` says what a scenario is."""
