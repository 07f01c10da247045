"""The machinery under the shims and scopes. Nothing here imports an ML library."""
