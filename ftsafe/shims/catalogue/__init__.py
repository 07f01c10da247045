"""The record of every shim, one file per topic. Records only: these load with `import ftsafe.auto`."""
