import asyncio
import gc
import pickle
import sys
import threading
import traceback
import weakref

import pytest
import torch
from support import block, counts, echo, eventually, fail, open_gate

from gradwire import rpc


def bounce(depth):
    other = "w1" if rpc.get_worker_info().name == "w0" else "w0"
    return 1 + rpc.rpc_sync(other, bounce, (depth - 1,)) if depth else 0


def bounce_by_wait_all(depth):
    if not depth:
        return 0
    return 1 + torch.futures.wait_all([rpc.rpc_async("w1", bounce_by_wait_all, (depth - 1,))])[0]


def test_200_nested_calls_need_only_four_threads(group):
    def drive():
        assert rpc.rpc_sync("w1", bounce, (200,)) == 200
        assert rpc.rpc_sync("w1", bounce_by_wait_all, (20,)) == 20

    group(drive, num_worker_threads=4)


class TwoArguments(Exception):
    def __init__(self, code, place):
        super().__init__(f"{code} at {place}")
        self.code = code


class Reworded(Exception):
    def __init__(self, name):
        super().__init__(f"bad {name}")


def throw(kind, *arguments):
    raise kind(*arguments)


def throw_unpicklable():
    error = KeyError("lock")
    error.lock = threading.Lock()
    raise error


def throw_local():
    class Local(Exception):
        pass

    raise Local("only there")


def test_an_exception_keeps_its_type_its_attributes_and_its_traceback(group):
    def drive():
        def caught(kind, function, *arguments):
            with pytest.raises(kind) as raised:
                rpc.rpc_sync("w1", function, arguments)
            return raised.value

        printed = "".join(traceback.format_exception(caught(ValueError, fail)))
        assert "worker 'w1'" in printed and ", in fail\n" in printed
        error = caught(TwoArguments, throw, TwoArguments, 7, "home")
        assert (error.code, str(error)) == (7, "7 at home")
        assert str(caught(Reworded, throw, Reworded, "x")) == "bad x"
        assert caught(FileNotFoundError, open, "/no/such/file").errno == 2
        assert "lock" in str(caught(KeyError, throw_unpicklable))
        assert "Local: only there" in str(caught(RuntimeError, throw_local))
        assert "SystemExit" in str(caught(RuntimeError, sys.exit, 3))
        assert "lock" in str(caught(TypeError, threading.Lock))

    group(drive)


def test_a_timeout_names_the_function_and_the_worker(group):
    def drive():
        with pytest.raises(rpc.RpcError, match=r"`support\.block` on `w1`") as raised:
            rpc.rpc_sync("w1", block, timeout=0.2)
        assert raised.value.kind == "Timeout"
        rpc.rpc_sync("w1", open_gate)
        with pytest.raises(RuntimeError, match="nobody"):
            rpc.rpc_async("nobody", echo, (1,))

    group(drive)


def test_futures_work_with_those_of_torch(group):
    def drive():
        plain = torch.futures.Future()
        ours = [rpc.rpc_async("w1", echo, (number,)) for number in range(3)]
        collected = torch.futures.collect_all([*ours, plain])
        ours[0].then(lambda done: plain.set_result(done.value() + 9))
        assert [future.value() for future in collected.wait()] == [0, 1, 2, 9]
        # As code in C++ would wait.
        assert torch._C.Future.wait(rpc.rpc_async("w1", echo, (5,))) == 5
        failed = rpc.rpc_async("w1", fail)
        with pytest.raises(ValueError, match="on purpose"):
            torch.futures.wait_all([failed])
        with pytest.raises(RuntimeError, match="on purpose"):
            failed.then(lambda done: done.wait()).wait()

    group(drive)


def echo_by_wait_all(number):
    return torch.futures.wait_all([rpc.rpc_async("w0", echo, (number,))])[0]


def test_callbacks_run_however_many_handlers_wait_for_them(group):
    def drive():
        calls = [rpc.rpc_async("w1", echo_by_wait_all, (number,)) for number in range(2000)]
        assert [call.wait() for call in calls] == [*range(2000)]

    group(drive)


def test_a_callback_has_the_modes_of_the_code_that_added_it(group):
    def drive():
        def modes(_):
            return torch.is_grad_enabled(), (torch.ones(1, 1) @ torch.ones(1, 1)).dtype

        waiting = rpc.rpc_async("w1", block)
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
            inside = waiting.then(modes)
        outside = waiting.then(modes)
        rpc.rpc_sync("w1", open_gate)
        assert [inside.wait(), outside.wait()] == [(False, torch.bfloat16), (True, torch.float32)]

    group(drive)


def test_a_future_that_failed_is_freed(group):
    def drive():
        def attempt():
            future = rpc.rpc_async("w1", fail)
            with pytest.raises(ValueError, match="on purpose"):
                future.wait()
            return weakref.ref(future)

        future = attempt()
        eventually(lambda: gc.collect() >= 0 and future() is None)

    group(drive)


seen = []


def note(value):
    seen.append(value)


def test_shutdown_waits_for_dropped_futures_and_their_callbacks(forked, tmp_path):
    def worker(rank):
        options = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{tmp_path}/store")
        rpc.init_rpc(f"w{rank}", rank=rank, world_size=2, rpc_backend_options=options)
        for number in range(50 * (rank == 0)):
            first = rpc.rpc_async("w1", echo, (number,))
            first.then(lambda done: rpc.rpc_async("w1", note, (done.value(),)))
        rpc.shutdown()
        assert sorted(seen) == [*range(50 * rank)]

    forked(worker, 2)


arrivals = []
everyone = asyncio.Event()


async def meet(number, size):
    arrivals.append(number)
    if len(arrivals) == size:
        everyone.set()
    await everyone.wait()
    return await rpc.rpc_async("w0", echo, (number,))


async def fail_later():
    await asyncio.sleep(0)
    fail()


def test_calls_can_be_awaited_and_handlers_can_be_async(group):
    async def main():
        # More wait for each other than there are threads.
        calls = [rpc.rpc_async("w1", meet, (number, 40)) for number in range(40)]
        assert await asyncio.gather(*calls) == [*range(40)]
        with pytest.raises(ValueError, match="on purpose"):
            await rpc.rpc_async("w1", fail_later)
        assert rpc.remote("w1", meet, (7, 0)).to_here() == 7

    group(lambda: asyncio.run(main()), num_worker_threads=2)


batch = []


@rpc.functions.async_execution
def join_batch(size):
    batch.append(future := torch.futures.Future())
    if len(batch) == size:
        for waiting in batch:
            waiting.set_result(size)
    return future


@rpc.functions.async_execution
def forget():
    return rpc.Future()


def test_async_execution_holds_no_thread_and_a_lost_future_is_an_error(group):
    def drive():
        calls = [rpc.rpc_async("w1", join_batch, (30,)) for _ in range(30)]
        assert torch.futures.wait_all(calls) == [30] * 30
        with pytest.raises(RuntimeError, match="dropped unfinished"):
            rpc.rpc_sync("w1", forget, timeout=0)

    group(drive, num_worker_threads=1)


def first_element(tensor):
    return tensor.view(-1)[0].item()


def test_arguments_are_sent_as_they_were_and_a_full_queue_only_delays(group):
    def drive():
        # 800 MiB, of which 512 fit in the queue.
        tensor, calls = torch.zeros(4 << 20), []
        for number in range(50):
            calls.append(rpc.rpc_async("w1", first_element, (tensor.fill_(number),)))
        assert torch.futures.wait_all(calls) == [*range(50)]

    group(drive)


class Counter:
    alive = 0

    def __init__(self):
        Counter.alive += 1
        self.total = 0

    def __del__(self):
        Counter.alive -= 1

    def add(self, amount, method=None):
        self.total += amount
        return self.total, method


def counters_alive():
    return Counter.alive


def add_through(rref):
    return rref.rpc_sync().add(10)[0]


def test_a_reference_has_proxies_travels_and_frees_its_value(group):
    def drive():
        counter = rpc.remote("w1", Counter)
        assert counter.rpc_sync().add(1, method="m") == (1, "m")
        assert counter.rpc_async().add(1).wait()[0] == 2
        assert counter.remote().add(1).to_here()[0] == 3
        assert rpc.rpc_sync("w2", add_through, (counter,)) == 13
        with pytest.raises(RuntimeError, match="owner"):
            counter.local_value()
        with pytest.raises(RuntimeError, match="only travel in a call"):
            pickle.dumps(counter)
        assert rpc.rpc_sync("w1", counters_alive) == 1
        del counter
        gc.collect()
        eventually(lambda: rpc.rpc_sync("w1", counters_alive) == 0)
        eventually(lambda: counts()["references.held"] == 0)

    group(drive, size=3)


def test_an_argument_that_is_named_twice_arrives_once(group):
    def drive():
        tensor, value = torch.ones(2), rpc.remote("w1", echo, (3,))
        assert not rpc.rpc_sync("w1", are_same, (tensor, tensor.clone()))
        assert rpc.rpc_sync("w1", are_same, (tensor, tensor))
        assert rpc.rpc_sync("w1", are_same, (value, value))
        assert rpc.rpc_sync("w1", tensor.add, (torch.ones(2),)).tolist() == [2, 2]

    group(drive)


def are_same(first, second):
    return first is second


def test_a_programs_own_pickler_encodes_its_requests(group):
    class Doubling(rpc.internal._InternalRPCPickler):
        def serialize(self, call):
            return super().serialize(call._replace(args=(call.args * 2,)))

    def drive():
        with rpc.api._use_rpc_pickler(Doubling()):
            assert rpc.rpc_sync("w1", echo, (torch.tensor(4),)) == (4, 4)
        assert rpc.rpc_sync("w1", torch.ops.aten.neg.default, (torch.tensor(4),)) == -4

    group(drive)


def test_some_workers_can_gather(group):
    def drive():
        if (me := rpc.get_worker_info()).id != 1:
            gathered = rpc.api._all_gather(torch.tensor(me.id), {"w0", "w2"})
            assert gathered == {"w0": 0, "w2": 2}

    group(drive, size=3, everywhere=True)
