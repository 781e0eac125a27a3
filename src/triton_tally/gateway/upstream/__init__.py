"""The one way to Triton: sending requests, finding the models, and asking whether they are well."""
