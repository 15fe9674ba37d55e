"""A second module of the user's. Each run of a program imports a fresh copy."""

SCALE = 2.0
TABLE = {"gain": 0.5}
calls = 0
value = None


def scaled(v):
    return v * SCALE + TABLE["gain"]


def count():
    global calls
    calls += 1
    return calls


class Options:
    shift = 1.5

    def shifted(self, v):
        return v + self.shift * SCALE
