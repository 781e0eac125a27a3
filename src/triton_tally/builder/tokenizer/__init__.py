"""The tokenizer.json that an engine directory gets: the model's own, or a conversion of the file that it has."""
