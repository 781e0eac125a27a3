"""What any server needs. Nothing here knows of tokens, requests or Triton's models."""
