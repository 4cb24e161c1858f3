"""Counts what torch is asked to do, which on a GPU would be launches and waits."""

from collections import Counter

from torch.utils._python_dispatch import TorchDispatchMode


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = Counter()

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        self.calls[operator.overloadpacket.__name__] += 1
        return operator(*arguments, **(options or {}))

    def count(self, *names):
        return sum(self.calls[name] for name in names)
