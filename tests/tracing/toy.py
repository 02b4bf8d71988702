"""A framework of a few lines, with the two shapes that are hardest to wrap."""

import bagtag


class Reply:
    """A stream with a method of its own."""

    def __init__(self, question):
        self._words = (f"{word}:{bagtag.current().user_id}" for word in question.split())

    def __iter__(self):
        return self

    def __next__(self):
        return next(self._words)

    def text(self):
        return " ".join(self._words)


class Toy:
    name = "toy"

    @classmethod
    def ask(cls, question):
        return Reply(question).text()

    def stream(self, question):
        return Reply(question)
