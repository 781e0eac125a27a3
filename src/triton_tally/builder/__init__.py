"""Building an engine directory from a model. It sits above both `store` and `engines`."""
