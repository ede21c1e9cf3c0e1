"""Seeded text and requests, for writing logs with a known fault."""

import random

WORDS = """harbour ledger signal winter orchard engine marble ticket valley copper lantern meadow pilot quarry ribbon
saddle timber violet walnut anchor bridge candle desert falcon garden hammer island jacket kettle ladder mirror needle
carries follows measures repairs covers opens counts guards lifts marks before under beside without toward quiet
narrow golden early distant heavy plain rapid the a every some that its""".split()  # noqa: SIM905


class Writer:
    def __init__(self, seed=0):
        self.rng = random.Random(seed)

    def words(self, count):
        return " ".join(self.rng.choices(WORDS, k=count))

    def sentence(self):
        return self.words(self.rng.randint(8, 14)).capitalize() + "."

    def text(self, sentences, between=" "):
        return between.join(self.sentence() for _ in range(sentences))

    def question(self):
        return self.words(10).capitalize() + "?"

    def shuffled(self, items):
        return self.rng.sample(items, len(items))

    def tools(self, count):
        def schema():
            names = self.rng.sample(WORDS[:30], 4)
            return {"type": "object", "properties": {name: {"type": "string"} for name in names}, "required": names}

        functions = ({"name": f"tool_{at}", "description": self.text(2), "parameters": schema()} for at in range(count))
        return [{"type": "function", "function": function} for function in functions]

    def conversations(self, count, turns):
        """Each request's history, the conversations interleaved."""
        talks = [[] for _ in range(count)]
        for _ in range(turns):
            for talk in talks:
                talk.append(user(self.question()))
                yield list(talk)
                talk.append(assistant(self.text(5)))


def system(content):
    return {"role": "system", "content": content}


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def chat(*messages, **fields):
    return {"messages": list(messages), **fields}
