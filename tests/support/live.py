"""Second processes for the tests of live weights. They do as they are told through a pipe."""

import hashlib
import multiprocessing
import os
import signal
import time
from contextlib import ExitStack

import torch

from packtrain import Engine, attach
from packtrain.engine.shared_weights import attached
from packtrain.engine.shared_weights.memory import tensors_of
from tests.support import tiny, warm

PATIENCE = 90


def digest(engine):
    found = hashlib.sha256()
    for name, tensor in tensors_of(engine.model).items():
        found.update(name.encode())
        found.update(tensor.detach().cpu().view(torch.uint8).numpy())
    return found.hexdigest()


def take_step(engine, seed=0):
    engine.forward_backward(tiny.documents([20, 9], seed))
    return engine.step()


class Actions:
    def attach(self, path, **options):
        self.engine, self.holds = attach(path, **options), ExitStack()

    def detach(self):
        self.engine.close()

    def hold(self, after=None):
        return self.holds.enter_context(self.engine.held(after))

    def release(self):
        self.holds.close()

    def look(self, after=None):
        with self.engine.held(after) as updates:
            return updates, digest(self.engine)

    def look_without_pause(self, until):
        seen = [self.look()]
        while seen[-1][0] < until:
            seen.append(self.look())
        return set(seen)

    def logprobs(self, examples):
        return torch.cat(self.engine.logprobs(examples)).tolist()

    def card(self):
        """Its free bytes, and the most that this process has allocated on it."""
        torch.zeros(1, device="cuda").cpu()  # the context is no copy
        return torch.cuda.mem_get_info()[0], torch.cuda.max_memory_allocated()

    def start_trainer(self, folder, path):
        self.engine = Engine(folder, share_weights=path, learning_rate=1e-2)
        self.engine.prepare()

    def fork_a_worker(self):
        if not (pid := os.fork()):
            time.sleep(PATIENCE)
            os._exit(0)
        return pid

    def die_in_an_update(self):
        def half_of_it(*_):
            next(self.engine.model.parameters()).data.add_(1)
            time.sleep(0.3)
            os.kill(os.getpid(), signal.SIGKILL)

        self.engine.optimizer.step = half_of_it
        take_step(self.engine)


def _obey(pipe, environment):
    warm.take_on(environment)
    torch.set_num_threads(1)
    attached.HEARTBEAT_SECONDS, actions = 0.05, Actions()
    while True:
        name, arguments, options = pipe.recv()
        try:
            pipe.send(getattr(actions, name)(*arguments, **options))
        except Exception as error:
            pipe.send(error)


class Other:
    """`other("look", after=1)` runs one of the `Actions` there, and returns or raises what that does."""

    def __init__(self, method):
        context = warm.context() if method == "forkserver" else multiprocessing.get_context(method)
        self._pipe, theirs = context.Pipe()
        self.process = context.Process(target=_obey, args=[theirs, dict(os.environ)], daemon=True)
        self.process.start()
        theirs.close()

    def __call__(self, name, *arguments, **options):
        self.start(name, *arguments, **options)
        return self.result()

    def start(self, name, *arguments, **options):
        self._pipe.send((name, arguments, options))

    def answers_within(self, seconds):
        return self._pipe.poll(seconds)

    def result(self):
        assert self.answers_within(PATIENCE)
        if isinstance(answer := self._pipe.recv(), Exception):
            raise answer
        return answer

    def kill(self):
        self.process.kill()
        self.process.join()
