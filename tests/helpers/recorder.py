"""Notes the calls of softfuse's operators that compute something."""

from torch.utils._python_dispatch import TorchDispatchMode


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, _, arguments=(), keywords=None):
        if operator.namespace == "softfuse" and "loans" not in operator.name():
            self.calls.append((operator, arguments))
        return operator(*arguments, **keywords or {})
