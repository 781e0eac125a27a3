"""What crosses a boundary between processes or packages. Nothing here imports a step or an engine."""
