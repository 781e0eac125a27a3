"""The `embeddings` model: from texts to vectors."""
