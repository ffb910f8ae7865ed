import asyncio
import concurrent.futures
import itertools
import os
import pickle
import signal
import threading

import pytest
import torch
from support import block, counts, echo, eventually, open_gate
from torch.utils.data import DataLoader, TensorDataset

from gradwire import Stream, rpc

events = []


def seen():
    return events


def numbers(length, then=None):
    try:
        for number in itertools.count():
            if number == length and not (then and then()):
                return
            events.append(number)
            yield number
    finally:
        events.append("closed")


def count(length=None, then=None, **options):
    return Stream(numbers(length, then), **options)


def hold():
    block()
    return True


def run_out():
    raise KeyError("the data ran out")


def take(stream, length):
    return list(itertools.islice(stream, length)), stream


def batches():
    data = TensorDataset(torch.arange(60_000.0).view(6, -1), torch.arange(6))
    return {"train": Stream(DataLoader(data, batch_size=2))}


def test_any_iterable_goes_in_arguments_and_results(group):
    def drive():
        assert list(rpc.rpc_sync("w1", count, (50,))) == [*range(50)]
        assert list(rpc.remote("w1", count, (3,)).to_here()) == [0, 1, 2]
        for items in [], [None, "two", (3,)], range(40):
            assert rpc.rpc_async("w1", list, (Stream(items),)).wait() == list(Stream(items))
            assert list(Stream(items)) == list(items)
        inputs, labels = zip(*rpc.rpc_sync("w1", batches)["train"], strict=True)
        assert torch.equal(torch.cat(inputs).flatten(), torch.arange(60_000.0))
        assert torch.cat(labels).tolist() == [*range(6)]

    group(drive)


def parts():
    reused = torch.zeros(20_000)
    return Stream((reused.fill_(n), rpc.RRef(n), Stream(range(n))) for n in range(4))


def test_items_are_copies_and_may_hold_references_and_streams(group):
    def drive():
        items = list(rpc.rpc_sync("w1", parts))
        read = [(it.unique().item(), rref.to_here(), list(inner)) for it, rref, inner in items]
        assert read == [(n, n, [*range(n)]) for n in range(4)]
        items.clear()
        eventually(lambda: rpc.rpc_sync("w1", counts)["references.owned"] == 0)

    group(drive)


@pytest.mark.parametrize("ending", ["close", "drop"])
def test_the_producer_stays_a_window_ahead_and_stops_with_its_reader(group, ending):
    def drive():
        streams = [rpc.rpc_sync("w1", count, kwargs={"window": 3})]
        assert rpc.rpc_sync("w1", seen) == []
        assert next(streams[0]) == 0
        eventually(lambda: len(rpc.rpc_sync("w1", seen)) >= 3)
        streams[0].close() if ending == "close" else streams.clear()
        eventually(lambda: "closed" in rpc.rpc_sync("w1", seen))
        assert rpc.rpc_sync("w1", seen) in ([0, 1, 2, "closed"], [0, 1, 2, 3, "closed"])
        assert [list(stream) for stream in streams] in ([], [[]])

    group(drive)


def test_an_exception_comes_after_the_items_before_it(group):
    def drive():
        first, stream = take(rpc.rpc_sync("w1", count, (20, run_out)), 20)
        with pytest.raises(KeyError, match="the data ran out") as raised:
            next(stream)
        assert "Raised on worker 'w1'" in raised.value.__notes__[0]
        assert (first, list(stream)) == ([*range(20)], [])
        stream = Stream([1, threading.Lock(), 3])
        assert next(stream) == 1
        with pytest.raises(TypeError, match="cannot pickle"):
            next(stream)

    group(drive)


def test_a_stream_moves_with_what_has_not_been_read(group):
    def drive():
        first, stream = take(rpc.rpc_sync("w1", count, (30,)), 2)
        second, rest = rpc.rpc_sync("w2", take, (stream, 3))
        with pytest.raises(rpc.RpcError, match="has been sent"):
            rpc.rpc_sync("w2", list, (stream,))
        with pytest.raises(rpc.RpcError, match="has been sent"):
            next(stream)
        assert [*first, *second, *rest] == [*range(30)]

    group(drive, size=3)


def modes():
    with torch.inference_mode():
        while True:
            yield threading.get_ident(), torch.is_inference_mode_enabled()


def stream_modes():
    return Stream(modes(), window=1)


def test_a_generator_keeps_its_thread_and_its_modes_to_itself(group):
    def drive():
        with rpc.rpc_sync("w1", stream_modes) as stream:
            first = next(stream)
            for _ in range(5):
                assert not rpc.rpc_sync("w1", torch.is_inference_mode_enabled)
                assert next(stream) == (first[0], True)

    group(drive, num_worker_threads=1)


async def add_up(stream):
    return sum([number async for number in stream])


def test_reads_can_be_awaited_shared_and_timed_out(group):
    async def wait_in_vain(stream):
        with pytest.raises(TimeoutError, match="from 'w1'"):
            await anext(stream)

    def drive():
        assert rpc.rpc_sync("w1", add_up, (Stream(range(100), window=2),)) == 4950
        stream = rpc.rpc_sync("w1", count, (0, hold), {"timeout": 0.01})
        with pytest.raises(TimeoutError, match="from 'w1'"):
            next(stream)
        asyncio.run(wait_in_vain(stream))
        stream.timeout = 0
        with concurrent.futures.ThreadPoolExecutor() as pool:
            shares = [pool.submit(take, stream, 20) for _ in range(3)]
            rpc.rpc_sync("w1", open_gate)
        assert sorted(n for share in shares for n in share.result()[0]) == [*range(60)]

    group(drive)


kept = []


def keep(stream):
    kept.append(stream)
    return next(stream), os.getpid()


def test_a_death_ends_the_other_side(group):
    def drive():
        stream = rpc.rpc_sync("w1", count, (1, hold))
        first, victim = rpc.rpc_sync("w1", keep, (sent := count(),))
        assert (first, next(stream)) == (0, 0)
        os.kill(victim, signal.SIGKILL)
        with pytest.raises(rpc.RpcError, match=r"stream from `w1`.* at item 1"):
            next(stream)
        eventually(lambda: "closed" in events and not any(counts().values()))
        del sent

    group(drive, doomed=[1])


def test_shutdown_and_exit_wait_for_no_stream(script, port):
    program = f"""
    import itertools, threading
    from gradwire import Stream, rpc

    def stuck():
        yield 1
        threading.Event().wait()

    options = rpc.TensorPipeRpcBackendOptions(init_method="gradwire://127.0.0.1:{port}")
    rpc.init_rpc("alone", rank=0, world_size=1, rpc_backend_options=options)
    streams = [Stream(stuck()), Stream(itertools.count(2))]
    print(*map(next, streams))
    rpc.shutdown()
    try:
        next(streams[0])
    except rpc.RpcError:
        print("ended")
    """
    result = script(program)
    assert (result.returncode, result.stdout, result.stderr) == (0, "1 2\nended\n", "")


def test_mistakes_are_named(group):
    def drive():
        with pytest.raises(TypeError, match="a function is none"):
            Stream(numbers)
        with pytest.raises(ValueError, match="`window` cannot be 0"):
            Stream([], window=0)
        with pytest.raises(ValueError, match="`timeout` cannot be -1"):
            Stream([], timeout=-1)
        with pytest.raises(RuntimeError, match="only be pickled as part of a call"):
            pickle.dumps(stream := Stream([]))
        stream.close()
        with pytest.raises(rpc.RpcError, match="has been closed"):
            rpc.rpc_sync("w0", echo, (stream,))

    with pytest.raises(RuntimeError, match="call `init_rpc` first"):
        Stream([])
    group(drive, size=1)
