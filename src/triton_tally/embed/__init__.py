"""The models `embeddings` and `rerank`: from texts to vectors, and from a query and documents to scores."""
