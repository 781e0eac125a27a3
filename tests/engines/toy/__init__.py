"""A fourth engine, which counts up from the last id of the prompt by a step that its build chose."""
