import random

CONTEXT, SIZE = 64, 16
WORDS = ["cat", "dog", "sun", "sea", "red", "fox", "run", "sit"]
QUERY = "How many people live in Zürich?"
DOCUMENTS = ["Zürich lies on a lake.", "", "About 440,000 people live in Zürich.", "🦊 Foxes hunt at night."]


def words(count, seed=0):
    """A text of so many tokens."""
    return " ".join(random.Random(seed).choices(WORDS, k=count))


def outputs_of(model, **values):
    work = model.prepare(values)
    while not work.is_counted:
        model.count(work)
    while not work.is_done:
        model.run([work])
    return work.outputs()
