"""A run goes on from a checkpoint as if it had never stopped, and a bad one changes nothing."""

import hashlib
import itertools
import json
import os
import shutil
import tempfile
import threading
from pathlib import Path

import pytest
import torch
from torch import nn

from gradwire import autograd, checkpoint, rpc
from gradwire.checkpoint import CheckpointError
from gradwire.nn import RemoteModule
from gradwire.optim import DistributedOptimizer

MANIFEST = "gradwire-checkpoint.json"
X = torch.arange(8.0).reshape(4, 2).sin()


def layer(seed):
    module = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Tanh())
    with torch.no_grad():
        for index, parameter in enumerate(module.parameters()):
            parameter.copy_(torch.arange(parameter.numel()).view_as(parameter) / 4 + seed - index)
    return module


class Run:
    """Three layers, each on the given rank or else local, with an optimizer and a schedule."""

    def __init__(self, ranks=(None, None, None), seed=0):
        self.is_split = any(rank is not None for rank in ranks)
        self.model, parameters = nn.Sequential(), []
        for index, rank in enumerate(ranks, seed):
            if rank is None:
                self.model.append(layer(index))
                own = self.model[-1].parameters()
                parameters.append([rpc.RRef(each) if self.is_split else each for each in own])
            else:
                self.model.append(RemoteModule(f"rank:{rank}", layer, (index,)))
                parameters.append(self.model[-1].remote_parameters())
        groups = [{"params": parameters[0] + parameters[2]}, {"params": parameters[1], "lr": 0.3}]
        if self.is_split:
            self.optimizer = DistributedOptimizer(torch.optim.Adam, groups, lr=0.1)
        else:
            self.optimizer = torch.optim.Adam(groups, lr=0.1)
        scheduler = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [1, 2, 4], 0.5)
        self.parts = {"model": self.model, "optimizer": self.optimizer, "scheduler": scheduler}

    def train(self, steps):
        for _ in range(steps):
            if self.is_split:
                with autograd.context() as context_id:
                    autograd.backward(context_id, [(self.model(X) * X).sum()])
                    self.optimizer.step(context_id)
            else:
                self.optimizer.zero_grad()
                (self.model(X) * X).sum().backward()
                self.optimizer.step()
            self.parts["scheduler"].step()
        return self

    def weights(self):
        return checkpoint.state_dict(self.model)


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def folders(directory):
    return sorted(Path(directory).glob("save-*"))


def test_a_run_goes_on_exactly_however_it_is_split(group):
    def drive():
        expected = Run().train(5).model.state_dict()
        layouts = [(1, None, 2), (2, 1, 2), (None, None, None)]
        for before, after in itertools.product(layouts, layouts):
            with tempfile.TemporaryDirectory() as directory:
                assert not checkpoint.exists(directory)
                checkpoint.save(directory, Run(before).train(2).parts, {"steps": 2})
                assert checkpoint.exists(directory)
                resumed = Run(after, seed=7)
                assert checkpoint.load(directory, resumed.parts) == {"steps": 2}
                assert [group["lr"] for group in resumed.optimizer.param_groups] == [0.025, 0.075]
                assert_same(resumed.train(3).weights(), expected)

    group(drive, size=3)


class Tied(nn.Module):
    def __init__(self, seed, rank):
        super().__init__()
        self.first, self.last = layer(seed), layer(seed)
        self.last[0].weight = self.first[0].weight
        self.inner = layer(seed + 1) if rank is None else RemoteModule(rank, layer, (seed + 1,))
        self.note = [seed]

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, state):
        self.note = state


def is_tied(reference):
    module = reference.local_value()
    return module.first[0].weight is module.last[0].weight


def test_every_kind_of_part(group):
    def drive():
        def parts(seed):
            return {
                "nested": rpc.remote(1, Tied, (seed, "rank:2")),
                "tensors": [rpc.remote(2, torch.full, ((2,), seed)), rpc.RRef(torch.tensor(seed))],
                "by": {"name": nn.Parameter(torch.tensor(seed + 0.5))},
            }

        expected = {f"nested.{key}": value for key, value in Tied(1, None).state_dict().items()}
        expected |= {"tensors.0": [1, 1], "tensors.1": 1, "by.name": 1.5}
        expected |= {
            key: torch.tensor(expected[key]) for key in ("tensors.0", "tensors.1", "by.name")
        }
        with tempfile.TemporaryDirectory() as directory:
            checkpoint.save(directory, parts(1))
            assert len(list(folders(directory)[0].glob("part-*"))) == 3
            loaded = parts(5)
            checkpoint.load(directory, loaded)
        assert_same(checkpoint.state_dict(loaded), expected)
        assert rpc.rpc_sync(1, is_tied, (loaded["nested"],))

    group(drive, size=3)


def parts_of_a_trainer(steps):
    return Run((2, None, 0)).train(steps).parts


def rates(parts):
    return [group["lr"] for group in parts.local_value()["optimizer"].param_groups]


def test_another_workers_optimizer_is_a_part(group):
    def drive():
        with tempfile.TemporaryDirectory() as directory:
            checkpoint.save(directory, {"trainer": rpc.remote(1, parts_of_a_trainer, (2,))})
            trainer = rpc.remote(1, parts_of_a_trainer, (0,))
            checkpoint.load(directory, {"trainer": trainer})
        assert rpc.rpc_sync(1, rates, (trainer,)) == [0.025, 0.075]

    group(drive, size=3)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "is damaged: its checksum": flip_a_bit,
    "is damaged: it has 100 bytes": lambda path: os.truncate(path, 100),
    "is missing": Path.unlink,
}


def test_damage_to_any_file_is_named_and_changes_nothing(group):
    def drive():
        source, target = Run((1, None, 2)).train(1), Run((1, None, 2), seed=7)
        before = target.weights()
        for file in "state.pt", "part-0.pt", "part-1.pt", "part-2.pt":
            for words, damage in DAMAGE.items():
                with tempfile.TemporaryDirectory() as directory:
                    checkpoint.save(directory, source.parts)
                    damage(folders(directory)[0] / file)
                    with pytest.raises(CheckpointError, match=f"{file} {words}"):
                        checkpoint.load(directory, target.parts)
        assert_same(target.weights(), before)
        assert target.optimizer.state_dict()["state"] == {}

    group(drive, size=3)


class Trap(nn.Module):
    """Its worker fails, or dies, while it writes."""

    def __init__(self, is_fatal):
        super().__init__()
        self.is_fatal = is_fatal

    def get_extra_state(self):
        if self.is_fatal:
            os._exit(0)
        raise OSError("no space left")


def save_with_a_trap(is_fatal, error, words):
    run = Run((1, None, 1))
    with tempfile.TemporaryDirectory() as directory:
        checkpoint.save(directory, run.parts, "old")
        old, kept = run.weights(), folders(directory)
        parts = run.train(1).parts | {"trap": RemoteModule("rank:2", Trap, (is_fatal,))}
        with pytest.raises(error, match=words):
            checkpoint.save(directory, parts, "new")
        assert folders(directory) == kept
        assert checkpoint.load(directory, run.parts) == "old"
    assert_same(run.weights(), old)


def test_an_owners_failure_leaves_the_previous_checkpoint(group):
    def drive():
        save_with_a_trap(False, OSError, "no space left")

    group(drive, size=3)


def test_an_owners_death_leaves_the_previous_checkpoint(group):
    def drive():
        save_with_a_trap(True, RuntimeError, rpc.get_worker_info(2).name)

    group(drive, size=3, doomed=[2])


def test_a_load_leaves_an_open_graph_exact(group):
    def drive():
        weight, x = nn.Parameter(torch.tensor(2.0)), torch.tensor(1.0, requires_grad=True)
        DistributedOptimizer(torch.optim.SGD, [rpc.RRef(weight)])
        with tempfile.TemporaryDirectory() as directory, autograd.context() as context_id:
            checkpoint.save(directory, {"weight": torch.tensor(3.0)})
            loss = rpc.rpc_sync(0, times, (rpc.RRef(weight), x))
            checkpoint.load(directory, {"weight": weight})
            autograd.backward(context_id, [loss])
            assert (weight.item(), autograd.get_gradients(context_id)[x].item()) == (3, 2)

    group(drive, size=1)


def times(weight, x):
    return weight.local_value() * x


def test_a_crash_at_any_moment_leaves_a_whole_checkpoint(tmp_path, monkeypatch):
    directory, crashes = tmp_path / "run", []
    checkpoint.save(directory, {"weight": torch.tensor(1)}, 1)

    def with_a_copy_before(function):
        def wrapper(*args, **kwargs):
            crashes.append(shutil.copytree(directory, tmp_path / str(len(crashes))))
            return function(*args, **kwargs)

        return wrapper

    with monkeypatch.context() as patch:
        for name in "fsync", "replace", "unlink", "rmdir":
            patch.setattr(os, name, with_a_copy_before(getattr(os, name)))
        checkpoint.save(directory, {"weight": torch.tensor(2)}, 2)

    found = []
    for crashed in crashes:
        weight = torch.tensor(0)
        found.append(checkpoint.load(crashed, {"weight": weight}))
        assert weight == found[-1]
        checkpoint.save(crashed, {"weight": weight})
        assert len(folders(crashed)) == 1
    assert found == sorted(found)
    assert set(found) == {1, 2}


def test_saves_and_loads_take_turns(tmp_path):
    entered, release = threading.Event(), threading.Event()

    class Slow(nn.Module):
        def get_extra_state(self):
            entered.set()
            return release.wait(30)

    first = threading.Thread(target=checkpoint.save, args=(tmp_path, {"slow": Slow()}, "first"))
    first.start()
    assert entered.wait(30)
    for second in checkpoint.save, checkpoint.load:
        with pytest.raises(TimeoutError, match="another save or load"):
            second(tmp_path, {}, timeout=0.01)
    release.set()
    first.join()
    assert checkpoint.load(tmp_path, {}) == "first"


def sgd(run):
    return torch.optim.SGD(run.model.parameters())


MISFITS = {
    "'model.3.weight' is not in the checkpoint": lambda run: run.model.append(nn.Linear(1, 1)),
    "'model.2.0.bias' is in the checkpoint, but not": lambda run: run.model.pop(2),
    r"'model.2.0.bias' was saved with shape \[2\], and now has \[3\]": lambda run: setattr(
        run.model[2][0], "bias", nn.Parameter(torch.ones(3))
    ),
    "dtype torch.float32, and now has torch.float64": lambda run: run.model[2].double(),
    "class Adam, and now has SGD": lambda run: run.parts.update(optimizer=sgd(run)),
    "class MultiStepLR, and now has StepLR": lambda run: run.parts.update(
        scheduler=torch.optim.lr_scheduler.StepLR(sgd(run), 1)
    ),
    "'scheduler' was not saved from a tensor": lambda run: run.parts.update(scheduler=X),
}


@pytest.mark.parametrize("words", MISFITS)
def test_a_misfit_is_named_and_changes_nothing(tmp_path, words):
    checkpoint.save(tmp_path, Run().parts)
    target = Run(seed=7)
    MISFITS[words](target)
    before = target.weights()
    with pytest.raises(CheckpointError, match=words):
        checkpoint.load(tmp_path, target.parts)
    assert_same(target.weights(), before)


def test_saved_parts_may_be_left_out(tmp_path):
    source, target = Run(), Run(seed=7)
    checkpoint.save(tmp_path, source.parts | {"model2": layer(0)})
    checkpoint.load(tmp_path, {"model": target.model})
    assert_same(target.weights(), source.weights())


class RunsCode:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_code_is_neither_saved_nor_run(tmp_path):
    witness = tmp_path / "witness"
    checkpoint.save(tmp_path, {}, "old")
    for state in RunsCode(witness), lambda: 1:
        with pytest.raises(TypeError, match="the state may hold only"):
            checkpoint.save(tmp_path, {}, state)
    assert checkpoint.load(tmp_path, {}) == "old"

    path = folders(tmp_path)[0] / "state.pt"
    torch.save(RunsCode(witness), path)
    manifest = json.loads((tmp_path / MANIFEST).read_text())
    digest = hashlib.sha256(path.read_bytes()).hexdigest()
    manifest["files"]["state.pt"].update(size=path.stat().st_size, sha256=digest)
    (tmp_path / MANIFEST).write_text(json.dumps(manifest))
    with pytest.raises(CheckpointError, match="holds more than plain data"):
        checkpoint.load(tmp_path, {})
    assert not witness.exists()


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"version": 1', '"version": 2', "version 2, and needs a newer gradwire"),
        ('"version": 1', '"version": ', "json is damaged"),
        ('"save-', '"../save-', "json is damaged"),
        ('"part-0.pt"', '"../part-0.pt"', "json is damaged"),
        ('"size"', '"length"', "json is damaged"),
        ('"a"', '"b"', "misstates the entries of part-0.pt"),
    ],
)
def test_a_bad_manifest_is_named(tmp_path, old, new, words):
    checkpoint.save(tmp_path, {"a": X})
    path = tmp_path / MANIFEST
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(CheckpointError, match=words):
        checkpoint.load(tmp_path, {"b": X.clone()})


def test_a_checkpoint_of_the_rust_library_is_refused(tmp_path):
    rust = Path(__file__).parents[2] / "autograd/candle/tests/models/format-2"
    directory = shutil.copytree(rust, tmp_path / "run")
    for path in directory, directory / "checkpoint-000001":
        for use in checkpoint.load, checkpoint.save, lambda path, _: checkpoint.exists(path):
            with pytest.raises(CheckpointError, match="Rust library"):
                use(path, {})


def test_mistakes_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="holds no checkpoint"):
        checkpoint.load(tmp_path / "absent", {})
    with pytest.raises(TypeError, match="must be a dict from names"):
        checkpoint.save(tmp_path, layer(0))
    with pytest.raises(TypeError, match=r"'epoch' is a int.*belong in the state"):
        checkpoint.save(tmp_path, {"epoch": 3})
    with pytest.raises(ValueError, match=r"same names:\n  'a\.0'"):
        checkpoint.save(tmp_path, {"a": [X], "a.0": X})
    loop = []
    loop.append(loop)
    with pytest.raises(ValueError, match="contain itself"):
        checkpoint.save(tmp_path, {"loop": loop})
    with pytest.raises(TypeError, match="'optimizer' is neither a module nor a tensor"):
        checkpoint.state_dict(Run().parts)
    assert not checkpoint.exists(tmp_path)


def test_version_1_opens():
    """It was saved from `Run((1, None, 2)).train(2)`, and must never be written again."""
    run = Run(seed=7)
    state = checkpoint.load(Path(__file__).parent / "checkpoint-1", run.parts)
    assert state["steps"] == 2
    assert_same(run.weights(), state["weights"])
    assert run.parts["scheduler"].last_epoch == 2
    assert [group["lr"] for group in run.optimizer.param_groups] == [0.025, 0.075]
    moments = [run.optimizer.state[each]["exp_avg"] for each in run.model[1].parameters()]
    assert_same(moments, state["moments"])
