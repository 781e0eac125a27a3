"""Reranking, in the form that vLLM, Jina and Cohere share."""
