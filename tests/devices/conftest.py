import pytest

from xeforge._backends import catalogue
from xeforge._compat import launches
from xeforge._execution.interpreter.execute import Observed, Options
from xeforge._execution.interpreter.launch import PreparedLaunch


class Interpreter(launches.Handler):
    def __init__(self):
        self.observed = Observed()

    def launch(self, launch):
        self.observed = Observed()
        PreparedLaunch(launch, catalogue.named("h100")).run(Options(watch=True), self.observed)


@pytest.fixture(scope="module")
def interpreter():
    handler = Interpreter()
    with launches.handled_by(handler):
        yield handler
