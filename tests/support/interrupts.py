"""Raises `KeyboardInterrupt` at a chosen line of a step."""

import sys


class Interrupter:
    """Raises KeyboardInterrupt at the nth call or return, which is where a signal's handler can run."""

    def __init__(self, countdown):
        self.countdown = countdown

    def __call__(self, frame, event, argument):
        if event != "c_call":
            self.countdown -= 1
            if self.countdown == 0:
                raise KeyboardInterrupt

    def run(self, work):
        try:
            sys.setprofile(self)
            work()
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
