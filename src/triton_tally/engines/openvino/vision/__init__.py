"""The vision part of a model: a graph of its own, whose output takes the place of the placeholders' embeddings."""
